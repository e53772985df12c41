//! `solo5-nabla`, and under those names `solo5-spt` and `solo5-hvt`.

// Rust's own start-up reads /proc/self/maps and ignores SIGPIPE. The first is slow, and the guest would inherit the second.
#![no_main]

use std::ffi::{c_char, c_int};

#[unsafe(no_mangle)]
extern "C" fn main(_: c_int, _: *const *const c_char) -> c_int {
    open_missing_streams();
    launcher::main(&std::env::args_os().collect::<Vec<_>>()).into()
}

/// Otherwise a disk could be opened as descriptor 1, and get the console's output.
fn open_missing_streams() {
    for descriptor in 0..3 {
        // SAFETY: neither call touches our memory, and `open` takes the lowest free number.
        unsafe {
            if libc::fcntl(descriptor, libc::F_GETFD) < 0 && libc::open(c"/dev/null".as_ptr(), libc::O_RDWR) < 0 {
                libc::_exit(1);
            }
        }
    }
}

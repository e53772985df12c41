//! `solo5-nabla`, and under those names `solo5-spt` and `solo5-hvt`.

// Rust's own start-up reads /proc/self/maps and ignores SIGPIPE. The first is slow, and the guest would inherit the second.
#![no_main]

use std::ffi::{c_char, c_int};

#[unsafe(no_mangle)]
extern "C" fn main(_: c_int, _: *const *const c_char) -> c_int {
    launcher::open_missing_streams();
    launcher::main(&std::env::args_os().collect::<Vec<_>>()).into()
}

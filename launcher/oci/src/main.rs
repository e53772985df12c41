//! `solo5-nabla-oci`.

// Rust's own start-up is slow, and ignores SIGPIPE, which the guest would inherit.
#![no_main]

use std::ffi::{c_char, c_int};

#[unsafe(no_mangle)]
extern "C" fn main(_: c_int, _: *const *const c_char) -> c_int {
    launcher::open_missing_streams();
    oci::main(&std::env::args_os().skip(1).collect::<Vec<_>>()).into()
}

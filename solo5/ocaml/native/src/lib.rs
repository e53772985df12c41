//! What OCaml guests take from Rust libraries, behind a C interface: the allocator and TCP.

#![no_std]

extern crate alloc;

mod heap;
mod tcp;

#[cfg(not(test))]
solo5::panic_handler!();

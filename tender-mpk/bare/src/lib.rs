//! What the core, the shim and the init process need to run without libc: the memory functions, and their own relocation.

#![no_std]

core::arch::global_asm!(include_str!("runtime.s"), options(raw));

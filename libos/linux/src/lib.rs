//! The Linux system call interface as a library.
//!
//! [`calls`] is a thin table over subsystems that know nothing of call numbers. They reach their state through
//! [`kernel()`], and the world through [`platform`].
//!
//! One thread at a time runs in here, until it blocks. So state is plain `Rc`, `Cell` and `RefCell`, with one rule:
//! hold no `RefCell` borrow while blocking.

#![cfg_attr(not(test), no_std)]
#![allow(
    clippy::cast_possible_truncation,
    clippy::cast_possible_wrap,
    clippy::cast_sign_loss,
    reason = "Linux's interface is defined by C's conversions between registers, ints and longs"
)]

extern crate alloc;

pub mod arch;
pub mod boot;
pub mod calls;
mod clock;
mod code;
pub mod descriptors;
pub mod driver;
pub mod errno;
mod exec;
pub mod file;
pub mod fs;
mod futex;
mod host;
mod ipc;
pub mod kernel;
pub mod log;
pub mod memory;
pub mod net;
pub mod platform;
pub mod ready;
mod run;
pub mod sched;
mod seccomp;
pub mod signal;
pub mod task;
#[cfg(test)]
pub mod testing;
pub mod time;
pub mod user;
pub mod wait;

pub use errno::{Errno, Result};
pub use kernel::kernel;
pub use libos_launch::RELEASE;

pub const VERSION: &str = "#1 solo5-nabla";

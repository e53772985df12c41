//! The Linux system call interface as a library.
//!
//! # Layers
//!
//! Each folder is a layer, and imports only the layers before it. `ci/lint layers` reads the order from this list.
//!
//! 1. `platform`: the gate to the tender, assembly, error numbers and integer conversions.
//! 2. `sched`: locks, waiting, time, device drivers, and the scheduler.
//! 3. `memory`: the account against `--mem`, pages, and copies to and from the program.
//! 4. `security`: credentials, resource limits, seccomp filters and sandboxes.
//! 5. `fs`: open files, descriptors, the tree of names, and the file systems.
//! 6. `mm`: address spaces, mappings of files, and patches to the program's code.
//! 7. `net`: sockets.
//! 8. `task`: threads, processes, signals and futexes.
//! 9. `ipc`: System V's objects, and POSIX message queues.
//! 10. `tty`: terminals.
//! 11. `exec`: loading programs, and starting them for the host.
//! 12. `procfs`: `/proc` and `/sys`.
//! 13. `calls`: the system calls, as methods of the calling task.
//! 14. `boot`: puts the layers together, mounts the file systems, and starts the first program.
//!
//! A function reaches state only through its last argument, the `Context` of its layer, which gives access to that
//! layer and those below. Where a layer needs something from above, it declares a small trait, such as `fs::Tasks`, and
//! `boot` supplies the implementation. Only the entry points from assembly find the kernel from a static.
//!
//! # Locking
//!
//! **No lock is held while blocking**, and the types enforce that:
//!
//! - Shared state lies in a [`sched::Lock`], whose guards borrow the context as `&Context`.
//! - Whatever may block takes `&mut Context`, so it can't be called while a guard lives.
//! - Drivers, timers, watchers and destructors get only `&Context`. They pass work that blocks to [`sched::defer`].
//! - A [`sched::wait::Mutex`] is the one kind of lock that is held while blocking. Its waiters sleep.
//!
//! Locks are taken in this order:
//!
//! 1. Mutexes, by the ranks in [`sched::order`].
//! 2. The kernel lock of `sched::vcpu`, which is let go whenever a thread blocks, in one of two modes.
//! 3. In the exclusive mode, any `Lock`. One thread at a time runs in that mode, so a `Lock` only detects reentry.
//!    In the shared mode, the latch of a [`sched::Latched`] or of a mutex. A latch is only ever tried, so
//!    latches need no order.
//!
//! The shared mode is for the calls in `calls::parallel`. Their context is a [`sched::Parallel`], which leads to no
//! `Context`. A debug build checks the ranks, and that the shared mode uses neither a `Lock` nor the heap. The unit
//! tests there also catch any store to the heap, as to a `Cell` or an `Rc`'s count, while no latch is held. So give each
//! new path a test, and read what it does under a latch with care.
//!
//! # Where a change belongs
//!
//! - A system call is a method of `Task`, and a line in the `calls!` table, both in its family's file in `calls`.
//! - A file system implements `fs::filesystem::FileSystem`. A kind of mount is an arm of `boot::mounts::mount_one`.
//! - A kind of open file implements `fs::file::File`. Its `*_in_parallel` methods must agree with the ordinary ones.
//!
//! Overflow checks are on in every profile, so arithmetic on a value that a program, an image or a disk chooses must be
//! bounded first, or be `checked_*` or `saturating_*`. [`platform::convert`] has the conversions between integers.

#![cfg_attr(not(test), no_std)]

extern crate alloc;

pub mod boot;
mod calls;
mod exec;
mod fs;
mod ipc;
mod memory;
mod mm;
mod net;
pub mod platform;
mod procfs;
pub mod sched;
mod security;
mod task;
#[cfg(test)]
mod testing;
mod tty;

use platform::errno::{Errno, Result};

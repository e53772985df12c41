//! Starts, confines, watches, restarts and ends processes. No other host code forks.
//!
//! A process that forks must have one thread, so that the child's copy of it is whole.

mod fork;
mod helper;
mod program;
mod sharing;
mod standby;
mod supervisor;
mod table;

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

pub use fork::{fork, fork_and_continue, fork_into, fork_orphan, succeeds_in_child};
pub use helper::{ConfineError, Helper};
pub use program::{exec, inherit_channel, spawn};
use rustix::io::{Errno, retry_on_intr};
pub use rustix::process::Pid;
use rustix::process::{PidfdFlags, WaitOptions, getpid, pidfd_open, waitpid};
pub use sharing::keep_one_for_each_memory;
pub use supervisor::{Role, Supervisor, Watch, was_killed};
pub use table::{Stat, Table};

/// A descriptor that becomes readable when this process ends. A helper watches it to end with its guest.
pub fn own_pidfd() -> io::Result<OwnedFd> {
    Ok(pidfd_open(getpid(), PidfdFlags::empty())?)
}

/// Waits for a child to end. It fails where SIGCHLD is ignored, since the kernel then keeps no status.
pub fn wait(child: Pid) -> io::Result<ExitStatus> {
    let (_, status) = retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()))?.ok_or(Errno::CHILD)?;
    Ok(ExitStatus::from_raw(status.as_raw()))
}

/// The exit code, or 128 plus the signal that killed the process.
pub fn shell_status(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).and_then(|it| it.try_into().ok()).unwrap_or(1)
}

/// Ends this process at once. Rust's own way out makes calls that a filter refuses, and would flush a parent's buffers.
pub fn exit(status: u8) -> ! {
    // SAFETY: always sound.
    unsafe { libc::_exit(status.into()) }
}

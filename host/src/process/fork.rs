//! The ways to make a child that is a copy of this process.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::Errno;

use super::{Pid, exit, wait};
use crate::signals;

/// Returns in both processes: the child's id in the parent, and `None` in the child.
#[expect(clippy::disallowed_methods, reason = "this is the one place for it")]
pub fn fork_and_continue() -> io::Result<Option<Pid>> {
    // SAFETY: the process has one thread.
    outcome(unsafe { libc::fork() }.into())
}

/// The same, with flags of clone(2) that leave the child its own memory.
pub(super) fn clone(flags: i32) -> io::Result<Option<Pid>> {
    assert_eq!(flags & libc::CLONE_VM, 0);
    // SAFETY: the process has one thread, whose stack the child gets a copy of.
    outcome(unsafe { libc::syscall(libc::SYS_clone, u64::from((flags | libc::SIGCHLD).cast_unsigned()), 0, 0, 0, 0) })
}

fn outcome(result: i64) -> io::Result<Option<Pid>> {
    match result.try_into() {
        Ok(child @ 0..) => Ok(Pid::from_raw(child)),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Runs `work` in a child, which then exits with the result.
pub fn fork(work: impl FnOnce() -> u8) -> io::Result<Pid> {
    Ok(fork_and_continue()?.unwrap_or_else(|| exit(work())))
}

/// Runs `work` in a process that is nobody's child here, and out of reach of the terminal's signals.
pub fn fork_orphan(work: impl FnOnce()) -> io::Result<()> {
    let middle = fork(|| {
        _ = rustix::process::setsid();
        let orphan = fork(|| {
            work();
            0
        });
        orphan.is_err().into()
    })?;
    match wait(middle) {
        Ok(status) if !status.success() => Err(Errno::AGAIN.into()),
        // It fails only where SIGCHLD is ignored.
        _ => Ok(()),
    }
}

/// As [`fork`], into the new namespaces that `flags` names, such as `CLONE_NEWPID`.
///
/// A child that starts in its `cgroup` spares Linux the wait of moving it there. `work` is told whether it did.
pub fn fork_into(flags: i32, cgroup: Option<BorrowedFd>, work: impl FnOnce(bool) -> u8) -> io::Result<Pid> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    assert_eq!(flags & libc::CLONE_VM, 0);
    let in_cgroup = cgroup.and_then(|cgroup| {
        let flags = u64::from(flags.cast_unsigned()) | CLONE_INTO_CGROUP;
        let (on_exit, folder) = (libc::SIGCHLD as u64, cgroup.as_raw_fd().cast_unsigned().into());
        let arguments: [u64; 11] = [flags, 0, 0, 0, on_exit, 0, 0, 0, 0, 0, folder];
        // SAFETY: that is a `struct clone_args`. The process has one thread, whose stack the child gets a copy of.
        outcome(unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments)) }).ok()
    });
    let child = in_cgroup.map_or_else(|| clone(flags), Ok)?;
    Ok(child.unwrap_or_else(|| exit(work(in_cgroup.is_some()))))
}

/// Tries a step that can't be undone, such as entering a namespace, in a child. SIGCHLD is no longer ignored afterwards.
pub fn succeeds_in_child(step: impl FnOnce() -> bool) -> bool {
    signals::set_ignored(libc::SIGCHLD, false);
    fork(|| (!step()).into()).and_then(wait).is_ok_and(|status| status.success())
}

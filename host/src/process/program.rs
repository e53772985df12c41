//! Starts a helper that is a program of its own. Both sides are here.

use std::convert::Infallible;
use std::ffi::{OsStr, c_int, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::fs::{Access, AtFlags, CWD, accessat};

use super::{Pid, exit, fork_and_continue, wait};
use crate::channel::Channel;
use crate::descriptors::close_all_but;
use crate::text::{Shown, say};

const STACK_SIZE: usize = 64 << 10;

/// Starts `program` as an orphan, since a sealed guest can't reap a child, and in a session of its own, out of reach
/// of the terminal's signals. It gets the other end of the result from [`inherit_channel`].
///
/// A guest's start doesn't wait for the exec. If that fails though the program is there, the orphan says so.
#[expect(clippy::disallowed_methods, reason = "this is the one place for it")]
pub fn spawn(program: &Path, words: &[impl AsRef<OsStr>]) -> io::Result<Channel> {
    accessat(CWD, program, Access::EXEC_OK, AtFlags::EACCESS)?;
    let (channel, mut command) = with_channel(program, words)?;
    let mut stack = Box::<[u128]>::new_uninit_slice(STACK_SIZE / size_of::<u128>());
    let top: *mut MaybeUninit<u128> = stack.as_mut_ptr_range().end;
    // The process in the middle borrows our memory, which is so copied only once.
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // SAFETY: this thread sleeps until it has exited, and it does nothing there but fork, on a stack of its own.
    let middle = unsafe { libc::clone(fork_and_exec, top.cast(), flags, (&raw mut command).cast()) };
    let middle = Pid::from_raw(middle.max(0)).ok_or_else(io::Error::last_os_error)?;
    // This fails only where SIGCHLD is ignored, and then there is nothing to reap.
    match wait(middle).ok().and_then(|status| status.code()) {
        Some(errno @ 1..) => Err(io::Error::from_raw_os_error(errno)),
        _ => Ok(channel),
    }
}

/// As [`spawn`], but this process becomes `program`. That finds on its channel what `send` has sent, and then the end.
pub fn exec(program: &Path, words: &[&str], send: impl FnOnce(&Channel) -> io::Result<()>) -> io::Result<Infallible> {
    let (channel, mut command) = with_channel(program, words)?;
    send(&channel)?;
    Err(command.exec())
}

fn with_channel(program: &Path, words: &[impl AsRef<OsStr>]) -> io::Result<(Channel, Command)> {
    let (channel, theirs) = Channel::pair()?;
    let mut command = Command::new(program);
    command.args(words).env_clear().stdin(theirs).stdout(Stdio::null());
    Ok((channel, command))
}

/// Exits with the error number of a failed fork.
extern "C" fn fork_and_exec(command: *mut c_void) -> c_int {
    // Before the fork, so that the orphan is out of the terminal's reach by the time that `spawn` returns.
    _ = rustix::process::setsid();
    match fork_and_continue() {
        Ok(Some(_)) => 0,
        Ok(None) => {
            // SAFETY: it is `spawn`'s command, in this process's own copy of the memory.
            let command = unsafe { &mut *command.cast::<Command>() };
            let cause = command.exec();
            say(format_args!("can't start {}: {cause}", Shown(command.get_program())));
            exit(1)
        }
        Err(cause) => cause.raw_os_error().unwrap_or(libc::EAGAIN),
    }
}

/// Takes standard input as the channel to the parent, and closes what else was inherited by accident.
///
/// # Safety
/// Nothing in this process owns descriptor 0, or any from 3 up.
pub unsafe fn inherit_channel() -> Channel {
    // SAFETY: the caller's promise.
    unsafe {
        close_all_but(&[0, 1, 2]);
        OwnedFd::from_raw_fd(0).into()
    }
}

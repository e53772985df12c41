//! Starts a helper that is a program of its own. Both sides are here.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use super::exit;
use super::fork::clone;
use crate::channel::Channel;
use crate::descriptors::close_all_but;

/// Starts `program` as an orphan, since a sealed guest can't reap a child, and in a session of its own, out of reach
/// of the terminal's signals. It gets the other end of the result from [`inherit_channel`].
pub fn spawn(program: &Path, words: &[impl AsRef<OsStr>]) -> io::Result<Channel> {
    let (channel, theirs) = Channel::pair()?;
    let mut command = Command::new(program);
    command.args(words).env_clear().stdin(theirs).stdout(Stdio::null());
    // SAFETY: between fork and exec this makes only system calls. `spawn` still hears of a failed exec, through a
    // descriptor that the grandchild inherits.
    unsafe {
        command.pre_exec(|| match clone(0)? {
            Some(_) => exit(0),
            None => Ok(rustix::process::setsid().map(drop)?),
        })
    };
    // This fails only where SIGCHLD is ignored, and then there is nothing to reap.
    _ = command.spawn()?.wait();
    Ok(channel)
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

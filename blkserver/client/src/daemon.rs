//! Starts a process that serves a guest from outside it: a private server, a service or a keeper. Both sides are here.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use serde::de::DeserializeOwned;

use crate::channel::Channel;
use crate::ring::Ends;

/// Starts `program` as an orphan, since a sealed guest can't reap a child, and in a session of its own, out of reach
/// of the terminal's signals. Its standard input is the other end of the result.
pub(crate) fn start(program: &Path, words: &[impl AsRef<OsStr>]) -> io::Result<Channel> {
    let (channel, theirs) = Channel::pair()?;
    let mut command = Command::new(program);
    command.args(words).env_clear().stdin(theirs).stdout(Stdio::null());
    // SAFETY: between fork and exec this makes only system calls. `spawn` still hears of a failed exec, through a
    // descriptor that the grandchild inherits.
    unsafe {
        command.pre_exec(|| match libc::syscall(libc::SYS_fork) {
            -1 => Err(io::Error::last_os_error()),
            0 => Ok(rustix::process::setsid().map(drop)?),
            _ => libc::_exit(0),
        })
    };
    // This fails only where SIGCHLD is ignored, and then there is nothing to reap.
    let _ = command.spawn()?.wait();
    Ok(channel)
}

/// Takes standard input as the channel to the parent, and closes what else was inherited by accident.
///
/// # Safety
/// Nothing in this process owns descriptor 0, or any from 3 up.
pub unsafe fn inherit_channel() -> Channel {
    // SAFETY: the caller's promise.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        OwnedFd::from_raw_fd(0).into()
    }
}

/// Receives the ring of a [`Source::Service`](crate::Source::Service).
pub fn take_ring(parent: &Channel) -> io::Result<Ends> {
    let ((), descriptors) = parent.receive()?.ok_or(io::ErrorKind::UnexpectedEof)?;
    let [ring, kick, wake] = descriptors.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
    Ok(Ends { ring, kick, wake })
}

/// Receives all that [`attach`](crate::attach) hands over: each message with its descriptor and its ring.
pub fn take_over<T: DeserializeOwned>(parent: &Channel) -> io::Result<Vec<(T, OwnedFd, Ends)>> {
    // A working directory would keep its file system from being unmounted.
    std::env::set_current_dir("/")?;
    let mut work = Vec::new();
    while let Some((message, descriptors)) = parent.receive()? {
        let [first, ring, kick, wake] = descriptors.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
        work.push((message, first, Ends { ring, kick, wake }));
    }
    Ok(work)
}

//! Replaces the server when it is killed.
//!
//! The keeper and each server share one table of descriptors. So the guest's files stay open, deleted ones too, and its
//! locks stay held. The keeper reads nothing that a guest or a server wrote.

use std::io;

use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::thread::{name, set_name};

use crate::end;

/// A server that a guest has crashed is not replaced, or the guest could try its attack until it works.
const CRASHES: [i32; 7] =
    [libc::SIGABRT, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGSEGV, libc::SIGSYS, libc::SIGTRAP];

/// Returns only in a new server. There must be one thread.
pub fn run() -> io::Result<()> {
    // SAFETY: always sound. If the signal were ignored, there would be no status to wait for.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    let server_name = name()?;
    set_name(c"filekeeper")?;
    loop {
        // SAFETY: as a fork with one thread. From here on, the keeper neither uses nor closes a descriptor of its own.
        let server = match unsafe { libc::syscall(libc::SYS_clone, libc::CLONE_FILES | libc::SIGCHLD, 0, 0, 0, 0) } {
            0 => return Ok(set_name(&server_name)?),
            server @ 1.. => Pid::from_raw(i32::try_from(server).map_err(io::Error::other)?),
            _ => return Err(io::Error::last_os_error()),
        };
        let ended = retry_on_intr(|| waitpid(server, WaitOptions::empty()))?;
        if ended.and_then(|(_, status)| status.terminating_signal()).is_none_or(|signal| CRASHES.contains(&signal)) {
            end(0);
        }
    }
}

//! Gives up root and every capability.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;

use rustix::fs::{CWD, Mode, OFlags, openat, readlinkat};
use rustix::io::Errno;
use rustix::process::{self, Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

/// Neither Debian nor systemd hands out the ids from here up, and no process id is large enough to leave that range.
pub const FIRST_PRIVATE_ID: u32 = 0x7000_0000;
const NOBODY: u32 = 65534;

#[derive(Debug, thiserror::Error)]
#[error("can't give up root: {0}; start it as another user")]
pub struct Error(io::Error);

/// Leaves the calling thread, which must be the only one, with no capability, and not as the host's root.
///
/// Root becomes a user and group of this process's own, so that no other unprivileged process can signal or trace it.
/// In a user namespace that lacks that id, it becomes `nobody`.
pub fn give_up() -> Result<(), Error> {
    give_up_with_proc(CWD, "/proc/")
}

/// As [`give_up`], but those of `kept` that the thread has stay, until an exec. Root also keeps `group`.
pub fn give_up_but(kept: CapabilitySet, group: Option<u32>) -> Result<(), Error> {
    if kept.is_empty() && group.is_none() {
        return give_up();
    }
    let attempt = || {
        let kept = kept & thread::capabilities(None)?.permitted;
        thread::set_keep_capabilities(true)?;
        leave_root(CWD, "/proc/", group.map(Gid::from_raw).as_slice()).and_then(|()| limit_capabilities(kept))
    };
    attempt().map_err(|errno| Error(errno.into()))
}

/// As [`give_up`], where the host's `/proc` is at `prefix` from `folder`.
pub fn give_up_with_proc(folder: BorrowedFd, prefix: &str) -> Result<(), Error> {
    leave_root(folder, prefix, &[])
        .and_then(|()| limit_capabilities(CapabilitySet::empty()))
        .map_err(|errno| Error(errno.into()))
}

fn leave_root(folder: BorrowedFd, prefix: &str, groups: &[Gid]) -> Result<(), Errno> {
    if !process::getuid().is_root() && !process::geteuid().is_root() {
        return Ok(());
    }
    // A change of user clears this signal, which the caller may rely on.
    let on_parent_death = process::parent_process_death_signal()?;
    // In a container, `getpid` gives every guest the same number.
    let on_host = readlinkat(folder, format!("{prefix}self"), []).ok().and_then(|pid| pid.to_str().ok()?.parse().ok());
    let private = FIRST_PRIVATE_ID + on_host.unwrap_or_else(|| process::getpid().as_raw_pid().unsigned_abs());
    match become_user(private, groups).or_else(|_| become_user(NOBODY, groups)) {
        Err(_) if root_is_an_ordinary_user(folder, prefix) => Ok(()),
        result => result,
    }?;
    on_parent_death.map_or(Ok(()), |signal| process::set_parent_process_death_signal(Some(signal)))
}

fn become_user(id: u32, groups: &[Gid]) -> Result<(), Errno> {
    let (user, group) = (Uid::from_raw(id), Gid::from_raw(id));
    thread::set_thread_res_gid(group, group, group)?;
    thread::set_thread_groups(groups)?;
    thread::set_thread_res_uid(user, user, user)
}

/// True in a user namespace such as `unshare -r` makes for a user who isn't root.
fn root_is_an_ordinary_user(folder: BorrowedFd, prefix: &str) -> bool {
    let maps_root_to_a_user = |line: &str| {
        let mut ids = line.split_whitespace();
        ids.next() == Some("0") && ids.next() != Some("0")
    };
    let map = openat(folder, format!("{prefix}self/uid_map"), OFlags::CLOEXEC, Mode::empty()).map(File::from);
    map.is_ok_and(|map| io::read_to_string(map).is_ok_and(|map| map.lines().any(maps_root_to_a_user)))
}

fn limit_capabilities(kept: CapabilitySet) -> Result<(), Errno> {
    let none = CapabilitySet::empty();
    thread::set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable: none })?;
    // Without this, an exec as a namespace's root would bring them all back.
    thread::set_no_new_privs(true)
}

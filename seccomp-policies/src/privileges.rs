//! Gives up root and every capability.

use std::fs;

use rustix::io::Errno;
use rustix::process::{self, Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::Error;

/// Neither Debian nor systemd hands out the ids from here up, and no process id is large enough to leave that range.
const FIRST_PRIVATE_ID: u32 = 0x7000_0000;
const NOBODY: u32 = 65534;

/// Leaves the calling thread, which must be the only one, with no capability, and not as the host's root.
///
/// Root becomes a user and group of this process's own, so that no other unprivileged process can signal or trace it.
/// In a user namespace that lacks that id, it becomes `nobody`.
pub fn give_up() -> Result<(), Error> {
    leave_root().and_then(|()| clear_capabilities()).map_err(|errno| Error::Privileges(errno.into()))
}

fn leave_root() -> Result<(), Errno> {
    if !process::getuid().is_root() && !process::geteuid().is_root() {
        return Ok(());
    }
    // A change of user clears this signal, which the caller may rely on.
    let on_parent_death = process::parent_process_death_signal()?;
    let private = FIRST_PRIVATE_ID + process::getpid().as_raw_nonzero().get().unsigned_abs();
    match become_user(private).or_else(|_| become_user(NOBODY)) {
        Err(_) if root_is_an_ordinary_user() => Ok(()),
        result => result,
    }?;
    on_parent_death.map_or(Ok(()), |signal| process::set_parent_process_death_signal(Some(signal)))
}

fn become_user(id: u32) -> Result<(), Errno> {
    let (user, group) = (Uid::from_raw(id), Gid::from_raw(id));
    thread::set_thread_res_gid(group, group, group)?;
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_uid(user, user, user)
}

/// True in a user namespace such as `unshare -r` makes for a user who isn't root.
fn root_is_an_ordinary_user() -> bool {
    let maps_root_to_a_user = |line: &str| {
        let mut ids = line.split_whitespace();
        ids.next() == Some("0") && ids.next() != Some("0")
    };
    fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.lines().any(maps_root_to_a_user))
}

fn clear_capabilities() -> Result<(), Errno> {
    let none = CapabilitySet::empty();
    thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    // Without this, an exec as a namespace's root would bring them all back.
    thread::set_no_new_privs(true)
}

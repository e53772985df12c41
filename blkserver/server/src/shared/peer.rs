//! Who is at the other end of a connection, by the kernel's word, and what they may do.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use blk_client::control::Principal;
use nabla_host::channel::Channel;

use crate::store::table::Record;

pub struct Peer {
    pub user: u32,
    groups: Vec<u32>,
}

impl Peer {
    pub fn of(client: &Channel) -> io::Result<Self> {
        // The process id is 0 for a client in another namespace.
        let [_process, user, group] = option(client, libc::SO_PEERCRED)?[..] else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let mut groups = option(client, libc::SO_PEERGROUPS)?;
        groups.push(group);
        Ok(Self { user, groups })
    }

    /// Root, and the user that the server runs as.
    pub fn is_administrator(&self) -> bool {
        self.user == 0 || self.user == rustix::process::geteuid().as_raw()
    }

    pub fn may_write(&self, volume: &Record) -> bool {
        self.is_administrator() || self.is_among(&volume.writers)
    }

    pub fn may_read(&self, volume: &Record) -> bool {
        self.may_write(volume) || self.is_among(&volume.readers)
    }

    fn is_among(&self, principals: &[Principal]) -> bool {
        principals.iter().any(|principal| match principal {
            Principal::User(user) => *user == self.user,
            Principal::Group(group) => self.groups.contains(group),
        })
    }
}

/// Reads a socket option that is a row of 32-bit numbers.
fn option(socket: &Channel, name: i32) -> io::Result<Vec<u32>> {
    let mut size: u32 = 256;
    loop {
        let mut numbers = vec![0_u32; size as usize / 4];
        let socket = socket.as_fd().as_raw_fd();
        // SAFETY: the kernel stores at most `size` bytes, and then the size that it used or needs.
        if unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, name, numbers.as_mut_ptr().cast(), &raw mut size) } == 0
        {
            numbers.truncate(size as usize / 4);
            return Ok(numbers);
        }
        let error = io::Error::last_os_error();
        if error.raw_os_error() != Some(libc::ERANGE) {
            return Err(error);
        }
    }
}

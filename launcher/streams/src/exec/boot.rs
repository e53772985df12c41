//! Tells whoever starts a guest in the background whether its first process was started.

use std::io;
use std::os::fd::OwnedFd;

use libos_launch::exec::{FromGuest, LARGEST_PACKET};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::{Error, Session};

pub struct BootWatch(Session);

impl BootWatch {
    /// The socket is for [`offer`](super::offer).
    pub fn new() -> io::Result<(Self, OwnedFd)> {
        let (socket, theirs) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((Self(Session { socket, has_terminal: false }), theirs))
    }

    /// It succeeds too if the other socket is closed without a word, as for a guest that takes no `exec`.
    pub fn wait(self) -> Result<(), Error> {
        let text = |why| String::from_utf8_lossy(why).into();
        match self.0.receive(&mut vec![0; LARGEST_PACKET]) {
            Some(FromGuest::Errors(why)) => Err(Error::SetUp(text(why))),
            Some(FromGuest::Refused(why)) => Err(Error::Refused(text(why))),
            Some(FromGuest::NotFound(why)) => Err(Error::NotFound(text(why))),
            _ => Ok(()),
        }
    }
}

//! A Unix packet socket that carries one JSON value a packet, with descriptors.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::descriptors;

pub const LONGEST_MESSAGE: usize = 64 << 10;

#[derive(Debug)]
pub struct Channel(OwnedFd);

impl Channel {
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((Self(ours), theirs))
    }

    /// A socket still to be bound or connected.
    pub fn unconnected() -> io::Result<Self> {
        Ok(Self(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?))
    }

    /// Makes connecting, sending and receiving each fail with `WouldBlock` after `limit`.
    pub fn set_timeout(&self, limit: Option<Duration>) -> io::Result<()> {
        set_socket_timeout(self, Timeout::Send, limit)?;
        Ok(set_socket_timeout(self, Timeout::Recv, limit)?)
    }

    pub fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd]) -> io::Result<()> {
        let bytes = serde_json::to_vec(message)?;
        if bytes.len() > LONGEST_MESSAGE {
            return Err(Errno::MSGSIZE.into());
        }
        descriptors::send(self, &bytes, descriptors)
    }

    /// `None` once the other end has closed.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
        let mut bytes = vec![0; LONGEST_MESSAGE];
        match descriptors::receive(self, &mut bytes)? {
            (0, _) => Ok(None),
            (length, descriptors) => Ok(Some((serde_json::from_slice(&bytes[..length])?, descriptors))),
        }
    }
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket)
    }
}

impl From<Channel> for OwnedFd {
    fn from(channel: Channel) -> Self {
        channel.0
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

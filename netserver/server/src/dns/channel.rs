//! A socket that carries DNS messages: one in each datagram, or on a stream each after its length.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::budget::Ticket;

/// For a guest that doesn't read its answers.
const MOST_UNSENT: usize = 128 << 10;

pub struct Channel {
    socket: OwnedFd,
    is_stream: bool,
    unread: Vec<u8>,
    unsent: Vec<u8>,
    _ticket: Ticket,
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Channel {
    pub fn new(socket: OwnedFd, is_stream: bool, _ticket: Ticket) -> Self {
        Self { socket, is_stream, unread: Vec::new(), unsent: Vec::new(), _ticket }
    }

    /// What finds no room goes at a later [`flush`](Self::flush).
    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        let length =
            u16::try_from(message.len()).ok().filter(|_| self.unsent.len() < MOST_UNSENT).ok_or(Errno::NOBUFS)?;
        self.unsent.extend(length.to_be_bytes().iter().filter(|_| self.is_stream).chain(message));
        self.flush()
    }

    pub fn flush(&mut self) -> Result<()> {
        while !self.unsent.is_empty() {
            match send(&self.socket, &self.unsent, SendFlags::NOSIGNAL) {
                Ok(count) => _ = self.unsent.drain(..count),
                Err(Errno::AGAIN) => break,
                Err(errno) => return Err(errno),
            }
        }
        Ok(())
    }

    pub fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    /// `AGAIN` until one is whole, and `PIPE` at a stream's end. `buffer` holds any datagram.
    pub fn receive(&mut self, buffer: &mut [u8]) -> Result<Vec<u8>> {
        loop {
            if let Some((length, rest)) = self.unread.split_first_chunk()
                && let Some(message) = rest.get(..u16::from_be_bytes(*length).into()).map(<[u8]>::to_vec)
            {
                self.unread.drain(..2 + message.len());
                return Ok(message);
            }
            match recv(&self.socket, &mut *buffer, RecvFlags::empty())?.0 {
                length if !self.is_stream => return Ok(buffer[..length].into()),
                0 => return Err(Errno::PIPE),
                length => self.unread.extend(&buffer[..length]),
            }
        }
    }
}

//! This process's stdout or stderr, written without waiting, so that signals and input pass while a reader is slow.

use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nabla_host::descriptors;
use rustix::io::{Errno, write};
use rustix::net::{SendFlags, send};

use super::{Peer, Stream};

pub struct Sink {
    stream: Stream,
    shared: BorrowedFd<'static>,
    /// The same pipe or terminal, where it can be had without blocking.
    own: Option<OwnedFd>,
    is_terminal: bool,
    may_be_socket: bool,
    has_reader: bool,
}

pub enum Progress {
    Wrote(usize),
    NoReader,
}

impl Sink {
    pub fn new(stream: Stream, shared: BorrowedFd<'static>) -> Self {
        let own = descriptors::reopen_without_blocking(shared);
        Self { stream, shared, may_be_socket: own.is_none(), own, is_terminal: shared.is_terminal(), has_reader: true }
    }

    pub fn has_reader(&self) -> bool {
        self.has_reader
    }

    pub fn lose_reader(&mut self, peer: &mut impl Peer) {
        if std::mem::take(&mut self.has_reader) {
            peer.report_reader_gone(self.stream);
        }
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<Progress> {
        if !self.has_reader {
            return Ok(Progress::NoReader);
        }
        match if self.may_be_socket { send(&*self, bytes, SendFlags::DONTWAIT) } else { write(&*self, bytes) } {
            Ok(count) => Ok(Progress::Wrote(count)),
            Err(Errno::NOTSOCK) if std::mem::take(&mut self.may_be_socket) => self.write(bytes),
            Err(Errno::AGAIN | Errno::INTR) => Ok(Progress::Wrote(0)),
            Err(Errno::PIPE | Errno::CONNRESET) => Ok(Progress::NoReader),
            // It has hung up.
            Err(Errno::IO) if self.is_terminal => Ok(Progress::NoReader),
            Err(errno) => Err(errno.into()),
        }
    }
}

impl AsFd for Sink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.own.as_ref().map_or(self.shared, AsFd::as_fd)
    }
}

//! The master of a guest's terminal, as the peer of a relay.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, ioctl_fionbio, read, write};

use super::Size;
use crate::relay::{Peer, Relay, Stream};

/// What a terminal holds at once.
const PIECE: usize = 4096;

struct Master<F> {
    terminal: OwnedFd,
    unsent: Vec<u8>,
    is_closed: bool,
    on_signal: F,
}

/// Joins `master` to this process's streams until every slave is closed. Our signals go to `on_signal`.
pub fn relay_master(master: OwnedFd, on_signal: impl FnMut(i32)) -> Result<(), crate::relay::Error> {
    ioctl_fionbio(&master, true).map_err(io::Error::from)?;
    let signals = Relay::most_signals();
    Relay { has_input: true, has_terminal: true, signals, watches_readers: false, helper: None }.run(&mut Master {
        terminal: master,
        unsent: Vec::new(),
        is_closed: false,
        on_signal,
    })
}

impl<F> AsFd for Master<F> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.terminal.as_fd()
    }
}

impl<F: FnMut(i32)> Peer for Master<F> {
    type End = ();

    fn end(&mut self, _: bool) -> Option<()> {
        self.is_closed.then_some(())
    }

    fn receive(&mut self) -> Option<(Stream, Vec<u8>)> {
        let mut buffer = [0; PIECE];
        match read(&self.terminal, &mut buffer) {
            Ok(count @ 1..) => return Some((Stream::Output, buffer[..count].into())),
            Err(Errno::AGAIN | Errno::INTR) => {}
            _ => self.is_closed = true,
        }
        None
    }

    fn input_room(&self) -> usize {
        if self.unsent.is_empty() { PIECE } else { 0 }
    }

    fn send_input(&mut self, bytes: &[u8]) {
        self.unsent.extend(bytes);
    }

    fn resize(&mut self, size: Size) {
        _ = size.apply(&self.terminal);
    }

    fn signal(&mut self, signal: i32) {
        (self.on_signal)(signal);
    }

    /// As under runc, the guest goes on, and its output is dropped.
    fn report_reader_gone(&mut self, _: Stream) {}

    fn flush(&mut self) -> bool {
        match (!self.unsent.is_empty()).then(|| write(&self.terminal, &self.unsent)) {
            Some(Ok(count)) => drop(self.unsent.drain(..count)),
            None | Some(Err(Errno::AGAIN | Errno::INTR)) => {}
            Some(Err(_)) => self.unsent.clear(),
        }
        !self.unsent.is_empty()
    }
}

//! Stands for a process in a guest: its streams are ours, our signals are its, and its status becomes ours.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use libos_launch::exec::{FromGuest, LARGEST_PACKET, PIECE, ToGuest, WINDOW};
use nabla_host::helpers::{EXEC_CLIENT, STREAM_RELAY};
use nabla_host::process;
use nabla_host::text::say;

use super::{Error, Session};
use crate::relay::{Peer, Relay, Stream};
use crate::terminal::Size;

/// What a process comes to when its guest ends.
const KILLED: u8 = 128 + 9;

/// How long to go on for the output of others, such as a process's children, once it has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Linger {
    For(Duration),
    UntilClosed,
    /// The same, but in a child, so that the status is known at once.
    InChild,
}

struct Process {
    session: Session,
    linger: Linger,
    buffer: Vec<u8>,
    /// Packets of input that the guest has yet to acknowledge.
    on_their_way: usize,
    readers: usize,
    /// `Some` once the process has ended, though others may hold its streams still.
    status: Option<u8>,
    deadline: Option<Instant>,
    is_over: bool,
}

impl Session {
    /// Returns the process's status, as a shell shows it. It blocks the signals that it passes on, for good.
    ///
    /// Without `has_input`, the process finds its input empty. With it and a terminal, ours is raw meanwhile.
    pub fn relay(self, has_input: bool, linger: Linger) -> Result<u8, Error> {
        self.relay_as(None, has_input, linger)
    }

    /// The same for a process that no user waits for. It is confined, and exits with that status.
    pub fn relay_in_background(self, has_input: bool, linger: Linger) -> ! {
        let helper = if linger == Linger::InChild { &EXEC_CLIENT } else { &STREAM_RELAY };
        process::exit(self.relay_as(Some(helper), has_input, linger).unwrap_or_else(|error| {
            say(&error);
            error.status()
        }))
    }

    fn relay_as(self, helper: Option<&'static process::Helper>, has_input: bool, linger: Linger) -> Result<u8, Error> {
        if !has_input {
            self.send(ToGuest::Input(&[]));
        }
        let (has_terminal, signals) = (self.has_terminal, Relay::most_signals());
        Ok(Relay { has_input, has_terminal, signals, watches_readers: true, helper }.run(&mut Process {
            session: self,
            linger,
            buffer: vec![0; LARGEST_PACKET],
            on_their_way: 0,
            readers: 2,
            status: None,
            deadline: None,
            is_over: false,
        })?)
    }
}

impl Process {
    fn note_exit(&mut self, status: u8) {
        self.status = Some(status);
        self.session.send(ToGuest::Input(&[]));
        match self.linger {
            Linger::For(length) => self.deadline = Some(Instant::now() + length),
            Linger::UntilClosed => {}
            Linger::InChild => self.is_over |= process::fork_and_continue().is_ok_and(|child| child.is_some()),
        }
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.session.socket.as_fd()
    }
}

impl Peer for Process {
    type End = u8;

    fn end(&mut self, is_idle: bool) -> Option<u8> {
        let is_late = is_idle && self.deadline.is_some_and(|deadline| deadline <= Instant::now());
        self.status.filter(|_| self.is_over || is_late || self.readers == 0)
    }

    fn receive(&mut self) -> Option<(Stream, Vec<u8>)> {
        match self.session.receive(&mut self.buffer) {
            Some(FromGuest::Output(bytes)) => return Some((Stream::Output, bytes.into())),
            Some(FromGuest::Errors(bytes)) => return Some((Stream::Errors, bytes.into())),
            Some(FromGuest::InputTaken) => self.on_their_way = self.on_their_way.saturating_sub(1),
            Some(FromGuest::Exited(status)) if self.status.is_none() => self.note_exit(status),
            Some(FromGuest::Ended(status)) => (self.status, self.is_over) = (Some(status), true),
            _ => (self.status, self.is_over) = (self.status.or(Some(KILLED)), true),
        }
        None
    }

    fn acknowledge_output(&mut self) {
        self.session.send(ToGuest::OutputTaken);
    }

    fn input_room(&self) -> usize {
        if self.status.is_none() && self.on_their_way < WINDOW { PIECE } else { 0 }
    }

    fn send_input(&mut self, bytes: &[u8]) {
        self.session.send(ToGuest::Input(bytes));
        self.on_their_way += 1;
    }

    fn resize(&mut self, size: Size) {
        self.session.resize(size);
    }

    fn signal(&mut self, signal: i32) {
        match self.status {
            None => self.session.send(ToGuest::Signal(signal.to_le_bytes()[0])),
            // The end of our parent, which led the terminal's session, brings one.
            Some(_) if self.linger == Linger::InChild && signal == libc::SIGHUP => {}
            Some(_) => self.is_over = true,
        }
    }

    fn report_reader_gone(&mut self, stream: Stream) {
        self.readers -= 1;
        self.session.send(ToGuest::ReaderGone(stream as u8));
    }

    fn deadline(&self) -> Option<Instant> {
        self.deadline
    }
}

//! The commands that are connected to a monitor. None of them can make it wait.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags};

use crate::log::MAX_ENTRY;
use crate::message::Message;

pub struct Client {
    socket: UnixStream,
    received: Vec<u8>,
    unsent: Vec<u8>,
    pub is_attached: bool,
    pub has_logger: bool,
    /// It is a `run` in the foreground, whose guest ends with it.
    pub is_owner: bool,
    /// It has been told of its guest's end.
    is_finished: bool,
    has_gone: bool,
}

impl Client {
    pub fn new(socket: UnixStream) -> Self {
        let has_gone = socket.set_nonblocking(true).is_err();
        let (received, unsent) = (Vec::new(), Vec::new());
        Self {
            socket,
            received,
            unsent,
            is_attached: false,
            has_logger: false,
            is_owner: false,
            is_finished: false,
            has_gone,
        }
    }

    pub fn tell(&mut self, message: &Message) {
        if !self.is_finished {
            self.is_finished = matches!(message, Message::Ended(_) | Message::Failed(_));
            self.is_owner &= !self.is_finished;
            if !self.has_logger {
                self.unsent.extend(message.encode());
                self.flush();
            }
        }
    }

    fn flush(&mut self) {
        match (&self.socket).write(&self.unsent) {
            Ok(count) => drop(self.unsent.drain(..count)),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
            // Its last words may be still to read.
            Err(_) => self.unsent.clear(),
        }
    }

    /// Returns its socket, once, if it wants the guest's output. All that it is told from then on comes from a logger.
    pub fn give_to_logger(&mut self) -> Option<BorrowedFd<'_>> {
        let is_due = self.is_attached && !self.has_logger && !self.is_finished && self.unsent.is_empty();
        self.has_logger |= is_due;
        is_due.then(|| self.socket.as_fd())
    }

    pub fn is_done(&self) -> bool {
        self.has_gone || (self.is_finished && self.unsent.is_empty())
    }

    pub fn interest(&self, listen: bool) -> PollFd<'_> {
        let mut events = PollFlags::empty();
        events.set(PollFlags::IN, listen);
        events.set(PollFlags::OUT, !self.unsent.is_empty());
        PollFd::new(&self.socket, events)
    }

    /// Returns what it has said about the guest's input and terminal.
    pub fn serve(&mut self, events: PollFlags) -> Vec<Message> {
        if events.contains(PollFlags::OUT) {
            self.flush();
        }
        if events.intersects(!PollFlags::OUT) {
            let mut buffer = vec![0; MAX_ENTRY];
            match (&self.socket).read(&mut buffer) {
                Ok(count @ 1..) => self.received.extend(&buffer[..count]),
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
                _ => self.has_gone = true,
            }
        }
        let mut requests = Vec::new();
        loop {
            let mut rest = &self.received[..];
            match Message::read(&mut rest) {
                Ok(Message::Attach) => self.is_attached = true,
                Ok(Message::Detach) => self.is_owner = false,
                Ok(request) => requests.extend((!self.is_finished).then_some(request)),
                Err(cause) => {
                    self.has_gone |= cause.kind() != ErrorKind::UnexpectedEof;
                    return requests;
                }
            }
            self.received.drain(..self.received.len() - rest.len());
        }
    }
}

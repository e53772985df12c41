//! Joins this command's streams, terminal and signals to a running instance.

use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use nabla_host::helpers::STREAM_RELAY;
use nabla_host::signals::{self, Set};
use nabla_streams::relay::{self, Peer, Relay};
use nabla_streams::terminal::Size;
use rustix::io::Errno;
use rustix::net::{SendFlags, send};

use crate::Error;
use crate::instance::Instance;
use crate::log::{MAX_ENTRY, Stream};
use crate::message::Message;
use crate::process::Process;
use crate::record::Record;

/// For a command that has no terminal of its own.
pub const DEFAULT_SIZE: Size = Size { rows: 24, columns: 80 };
const CONTROL_P: u8 = 0x10;
const CONTROL_Q: u8 = 0x11;
const FORWARDED: [i32; 6] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGUSR1, libc::SIGUSR2, libc::SIGTERM];

#[derive(Clone, Copy)]
pub struct Session {
    pub input: bool,
    pub forward_signals: bool,
}

/// A guest's terminal takes input only from another.
pub fn check_input(has_input: bool, has_terminal: bool) -> Result<(), Error> {
    let is_fit = !has_input || !has_terminal || io::stdin().is_terminal();
    is_fit.then_some(()).ok_or(Error::InputIsNoTerminal)
}

impl Session {
    pub fn check(self, record: &Record) -> Result<(), Error> {
        check_input(self.input, record.terminal)
    }

    pub fn join(self, instance: &Instance) -> Result<u8, Error> {
        self.check(&instance.record)?;
        let monitor = instance.connect().map_err(|_| instance.not_running())?;
        Message::Attach.send(&monitor).map_err(|_| instance.not_running())?;
        self.follow(instance, monitor)
    }

    /// For a guest that ends with this command. If the output's reader goes, the guest's writers get `SIGPIPE`.
    pub fn run(self, instance: &Instance, monitor: UnixStream) -> Result<u8, Error> {
        self.relay(instance, &monitor, OnReaderGone::TellAnew(instance))
    }

    /// For one that goes on without it. If the output's reader goes, this command ends.
    pub fn follow(self, instance: &Instance, monitor: UnixStream) -> Result<u8, Error> {
        self.relay(instance, &monitor, OnReaderGone::End)
    }

    /// Returns the guest's status, or 0 if the user has detached.
    fn relay(self, instance: &Instance, monitor: &UnixStream, on_reader_gone: OnReaderGone) -> Result<u8, Error> {
        let has_terminal = instance.record.terminal;
        let signals: Vec<_> = FORWARDED.into_iter().filter(|it| !signals::is_ignored(*it)).collect();
        let signals = Set::of(&signals);
        // Finding the guest may take a question to the monitor, and a signal that comes meanwhile is for the guest.
        signals.block();
        let mut connection = Connection {
            guest: instance.live_guest(),
            forwards_signals: self.forward_signals,
            has_terminal,
            ..Connection::new(monitor, on_reader_gone)
        };
        let relay = Relay { has_input: self.input, has_terminal, signals, watches_readers: false, helper: None };
        match relay.run(&mut connection) {
            Ok(Some(status)) => Ok(status),
            // The monitor has been killed, and the guest with it.
            Ok(None) => Ok(instance.wait_for_end().status.to_le_bytes()[0]),
            Err(relay::Error::Output(cause)) => Err(Error::Output(cause)),
            Err(cause) => Err(instance.cannot("attach to")(io::Error::other(cause))),
        }
    }
}

/// Returns the guest's status, unless the connection ends first.
pub fn await_status(monitor: &UnixStream) -> Option<i32> {
    loop {
        if let Message::Ended(status) = Message::read(monitor).ok()? {
            return Some(status);
        }
    }
}

/// Prints the guest's output until its end, for an owner that has become the guest. It confines this process.
pub fn relay_output(monitor: &UnixStream) {
    let helper = Some(&STREAM_RELAY);
    let relay = Relay { has_input: false, has_terminal: false, signals: Set::of(&[]), watches_readers: false, helper };
    relay.run(&mut Connection::new(monitor, OnReaderGone::Tell)).map_or_else(nabla_host::text::say, drop);
}

pub fn write(stream: Stream, bytes: &[u8]) -> io::Result<()> {
    match stream {
        Stream::Output => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
        Stream::Errors => io::stderr().write_all(bytes),
    }
}

enum OnReaderGone<'a> {
    /// The command ends, as if by `SIGPIPE`.
    End,
    /// The monitor is told.
    Tell,
    /// The same on a connection of its own, since input that the guest doesn't take may have filled ours.
    TellAnew(&'a Instance),
}

/// The way to an instance's guest.
struct Connection<'a> {
    socket: &'a UnixStream,
    unsent: Vec<u8>,
    on_reader_gone: OnReaderGone<'a>,
    guest: Option<Process>,
    /// Otherwise a signal detaches.
    forwards_signals: bool,
    has_terminal: bool,
    /// The last key was Ctrl-P, which isn't passed on until the next shows what it meant.
    holds_prefix: bool,
    is_detaching: bool,
    is_closed: bool,
    status: Option<u8>,
}

impl<'a> Connection<'a> {
    fn new(socket: &'a UnixStream, on_reader_gone: OnReaderGone<'a>) -> Self {
        Self {
            socket,
            unsent: Vec::new(),
            on_reader_gone,
            guest: None,
            forwards_signals: false,
            has_terminal: false,
            holds_prefix: false,
            is_detaching: false,
            is_closed: false,
            status: None,
        }
    }

    fn send(&mut self, message: &Message) {
        self.unsent.extend(message.encode());
    }
}

impl AsFd for Connection<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Peer for Connection<'_> {
    /// The command's status. There is none if the connection has ended without one.
    type End = Option<u8>;

    fn end(&mut self, _: bool) -> Option<Self::End> {
        let status = self.status.or((self.is_detaching && self.unsent.is_empty()).then_some(0));
        (status.is_some() || self.is_closed).then_some(status)
    }

    fn receive(&mut self) -> Option<(Stream, Vec<u8>)> {
        match Message::read(self.socket) {
            Ok(Message::Output(stream, bytes)) => return Some((stream, bytes)),
            Ok(Message::Ended(status)) => self.status = Some(status.to_le_bytes()[0]),
            Ok(_) => {}
            Err(_) => self.is_closed = true,
        }
        None
    }

    fn input_room(&self) -> usize {
        if self.unsent.is_empty() { MAX_ENTRY } else { 0 }
    }

    /// On a terminal, Ctrl-P and then Ctrl-Q detach.
    fn send_input(&mut self, typed: &[u8]) {
        if typed.is_empty() {
            return self.send(&Message::EndOfInput);
        }
        let mut bytes = [&[CONTROL_P][..usize::from(self.holds_prefix)], typed].concat();
        let keys = bytes.windows(2).position(|pair| pair == [CONTROL_P, CONTROL_Q]).filter(|_| self.has_terminal);
        self.holds_prefix = self.has_terminal && bytes.last() == Some(&CONTROL_P);
        bytes.truncate(keys.unwrap_or(bytes.len() - usize::from(self.holds_prefix)));
        self.send(&Message::Input(bytes));
        if keys.is_some() {
            self.send(&Message::Detach);
            self.is_detaching = true;
        }
    }

    fn resize(&mut self, size: Size) {
        self.send(&Message::Resize(size));
    }

    fn signal(&mut self, signal: i32) {
        match self.forwards_signals {
            true => _ = self.guest.as_ref().map(|guest| guest.signal(signal)),
            false => self.status = Some(0),
        }
    }

    fn report_reader_gone(&mut self, stream: Stream) {
        let message = Message::ReaderGone(stream);
        match self.on_reader_gone {
            OnReaderGone::End => self.status = Some(128 + 13),
            OnReaderGone::Tell => self.send(&message),
            OnReaderGone::TellAnew(instance) => _ = instance.connect().map(|monitor| message.send(&monitor)),
        }
    }

    fn flush(&mut self) -> bool {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        match (!self.unsent.is_empty()).then(|| send(self.socket, &self.unsent, flags)) {
            Some(Ok(count)) => drop(self.unsent.drain(..count)),
            None | Some(Err(Errno::AGAIN | Errno::INTR)) => {}
            Some(Err(_)) => self.unsent.clear(),
        }
        !self.unsent.is_empty()
    }
}

//! Joins this command's streams, terminal and signals to a running instance.

use std::io::{self, IsTerminal, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use nabla_host::signals::{self, Set, SignalFd};
use nabla_streams::terminal::{RawMode, Size};

use crate::Error;
use crate::instance::Instance;
use crate::log::{MAX_ENTRY, Stream};
use crate::message::Message;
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

pub fn terminal_size() -> Option<Size> {
    Size::of(io::stdout()).or_else(|| Size::of(io::stdin()))
}

/// A guest's terminal takes input only from another.
pub fn check_input(has_input: bool, has_terminal: bool) -> Result<(), Error> {
    let is_fit = !has_input || !has_terminal || io::stdin().is_terminal();
    is_fit.then_some(()).ok_or(Error::InputIsNoTerminal)
}

/// The socket's sending side, which two threads share.
struct Sender {
    socket: Mutex<UnixStream>,
    has_detached: AtomicBool,
}

impl Sender {
    fn send(&self, message: &Message) -> io::Result<()> {
        message.send(&self.socket.lock().unwrap_or_else(PoisonError::into_inner))
    }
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
        // On a connection of its own, since input that the guest doesn't take may have filled ours.
        self.relay(instance, monitor, |stream| {
            _ = instance.connect().map(|monitor| Message::ReaderGone(stream).send(&monitor));
            Ok(())
        })
    }

    /// For one that goes on without it. If the output's reader goes, this command ends.
    pub fn follow(self, instance: &Instance, monitor: UnixStream) -> Result<u8, Error> {
        self.relay(instance, monitor, |_| Err(io::ErrorKind::BrokenPipe.into()))
    }

    /// Returns the guest's status, or 0 if the user has detached.
    fn relay(
        self,
        instance: &Instance,
        monitor: UnixStream,
        on_reader_gone: impl Fn(Stream) -> io::Result<()>,
    ) -> Result<u8, Error> {
        let failed = || instance.cannot("attach to");
        let has_terminal = instance.record.terminal;
        let socket = Mutex::new(monitor.try_clone().map_err(failed())?);
        let sender = Arc::new(Sender { socket, has_detached: AtomicBool::new(false) });
        // One that `nohup` ignores would arrive even so, once it is blocked.
        let signals: Vec<_> =
            FORWARDED.into_iter().filter(|it| !signals::is_ignored(*it)).chain([libc::SIGWINCH]).collect();
        let signals = SignalFd::new(Set::of(&signals)).map_err(failed())?;
        let raw_mode =
            (self.input && has_terminal).then(|| RawMode::enter(io::stdin())).transpose().map_err(failed())?;

        let (guest, to_monitor, reader) = (instance.live_guest(), sender.clone(), monitor.try_clone());
        let reader = reader.map_err(failed())?;
        let resize =
            move |to: &Sender| _ = terminal_size().filter(|_| has_terminal).map(|it| to.send(&Message::Resize(it)));
        resize(&sender);
        thread::spawn(move || {
            while let Ok(signal) = signals.next() {
                match signal {
                    libc::SIGWINCH => resize(&to_monitor),
                    _ if self.forward_signals => _ = guest.as_ref().map(|guest| guest.signal(signal)),
                    _ => {
                        to_monitor.has_detached.store(true, Ordering::SeqCst);
                        _ = reader.shutdown(Shutdown::Read);
                    }
                }
            }
        });
        if self.input {
            let sender = sender.clone();
            thread::spawn(move || send_input(&sender, has_terminal));
        }

        let ending = print(&monitor, on_reader_gone);
        drop(raw_mode);
        match ending {
            Ok(Some(status)) => Ok(status.to_le_bytes()[0]),
            Ok(None) if sender.has_detached.load(Ordering::SeqCst) => Ok(0),
            // The monitor has been killed, and the guest with it.
            Ok(None) => Ok(instance.wait_for_end().status.to_le_bytes()[0]),
            Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(141),
            Err(cause) => Err(Error::Output(cause)),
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

/// The same for the guest's owner, if it has no input to send, and prints the guest's output meanwhile.
pub fn print_output(monitor: &UnixStream) -> io::Result<Option<i32>> {
    print(monitor, |stream| Message::ReaderGone(stream).send(monitor).or(Ok(())))
}

fn print(monitor: &UnixStream, on_reader_gone: impl Fn(Stream) -> io::Result<()>) -> io::Result<Option<i32>> {
    signals::set_ignored(libc::SIGPIPE, true);
    let mut unread = Vec::new();
    loop {
        match Message::read(monitor) {
            Ok(Message::Output(stream, bytes)) if !unread.contains(&stream) => match write(stream, &bytes) {
                Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => {
                    unread.push(stream);
                    on_reader_gone(stream)?;
                }
                written => written?,
            },
            Ok(Message::Ended(status)) => return Ok(Some(status)),
            Ok(_) => {}
            Err(_) => return Ok(None),
        }
    }
}

pub fn write(stream: Stream, bytes: &[u8]) -> io::Result<()> {
    match stream {
        Stream::Output => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
        Stream::Errors => io::stderr().write_all(bytes),
    }
}

/// On a terminal, Ctrl-P and then Ctrl-Q detach.
fn send_input(sender: &Sender, has_terminal: bool) -> io::Result<()> {
    let (mut buffer, mut holds_prefix) = (vec![0; MAX_ENTRY], false);
    while let Ok(count @ 1..) = io::stdin().read(&mut buffer) {
        let mut bytes = [&[CONTROL_P][..usize::from(holds_prefix)], &buffer[..count]].concat();
        let keys = bytes.windows(2).position(|pair| pair == [CONTROL_P, CONTROL_Q]).filter(|_| has_terminal);
        holds_prefix = has_terminal && bytes.last() == Some(&CONTROL_P);
        bytes.truncate(keys.unwrap_or(bytes.len() - usize::from(holds_prefix)));
        sender.send(&Message::Input(bytes))?;
        if keys.is_some() {
            sender.has_detached.store(true, Ordering::SeqCst);
            sender.send(&Message::Detach)?;
            return sender.socket.lock().unwrap_or_else(PoisonError::into_inner).shutdown(Shutdown::Read);
        }
    }
    sender.send(&Message::EndOfInput)
}

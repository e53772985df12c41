//! Stands for a process in a guest: its streams are ours, our signals are its, and its status becomes ours.

use std::io::{self, ErrorKind};
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};
use std::path::Path;

use libos_launch::exec::{FromGuest, LARGEST_PACKET, LARGEST_REQUEST, PIECE, Request, ToGuest, WINDOW};
use nabla_terminal::{RawMode, Size};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, read, retry_on_intr, write};
use rustix::net::{self, SendFlags};
use rustix::stdio::{stderr, stdin, stdout};

use crate::{Error, socket_in};

/// What a process comes to when its guest ends.
const KILLED: u8 = 128 + 9;
const BROKEN_PIPE: u8 = 13;

/// If it is dropped, or this process is killed, the guest kills the process.
pub struct Session {
    socket: OwnedFd,
    has_terminal: bool,
}

impl Session {
    /// Returns once the guest whose folder that is has executed the program. `size` is that of its terminal, if any.
    pub fn start(folder: &Path, request: &Request, size: Size) -> Result<Self, Error> {
        let bytes = request.encode();
        if bytes.len() > LARGEST_REQUEST {
            return Err(Error::TooLarge);
        }
        let socket = socket_in(folder, |socket, address| net::connect(socket, address));
        let socket = socket.map_err(|cause| match cause.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => Error::NotOffered,
            _ => cause.into(),
        })?;
        let session = Self { socket, has_terminal: request.terminal };
        bytes.chunks(PIECE).for_each(|piece| session.send(ToGuest::Request(piece)));
        session.resize(size);
        session.send(ToGuest::Start);
        match session.receive(&mut vec![0; LARGEST_PACKET]) {
            Some(FromGuest::Started) => Ok(session),
            Some(FromGuest::Refused(why)) => Err(Error::Refused(String::from_utf8_lossy(why).into())),
            _ => Err(Error::Gone),
        }
    }

    /// If the guest is gone, the next `receive` says so.
    fn send(&self, packet: ToGuest) {
        _ = retry_on_intr(|| net::send(&self.socket, &packet.encode(), SendFlags::NOSIGNAL));
    }

    fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<FromGuest<'a>> {
        // A reset only says that the relay left packets of ours unread. Its own last ones follow.
        let mut attempt = || retry_on_intr(|| read(&self.socket, &mut *buffer));
        let length = attempt().or_else(|_| attempt()).ok()?;
        FromGuest::decode(&buffer[..length])
    }

    fn resize(&self, Size { rows, columns }: Size) {
        self.send(ToGuest::Resize { rows, columns });
    }

    /// Returns the process's status, as a shell shows it. It blocks the signals that it passes on, for good.
    ///
    /// Without `has_input`, the process finds its input empty. With it and a terminal, ours is raw meanwhile.
    pub fn attend(self, has_input: bool) -> Result<u8, Error> {
        let signals = take_signals()?;
        let _raw = (self.has_terminal && has_input).then(|| RawMode::enter(stdin()).ok());
        let follow_size = || Size::of(stdout()).or_else(|| Size::of(stdin())).map(|size| self.resize(size));
        follow_size();
        let (mut is_open, mut on_their_way, mut buffer) = (has_input, 0_usize, vec![0; LARGEST_PACKET]);
        if !is_open {
            self.send(ToGuest::Input(&[]));
        }
        loop {
            let mut watched = [
                PollFd::new(&self.socket, PollFlags::IN),
                PollFd::new(&signals, PollFlags::IN),
                PollFd::from_borrowed_fd(stdin(), PollFlags::IN),
            ];
            let count = if is_open && on_their_way < WINDOW { 3 } else { 2 };
            retry_on_intr(|| poll(&mut watched[..count], None)).map_err(io::Error::from)?;
            let [has_packet, has_signal, has_input] = watched.map(|watch| !watch.revents().is_empty());
            if has_signal && read(&signals, &mut buffer[..size_of::<libc::signalfd_siginfo>()]).is_ok() {
                match buffer[0] {
                    number if i32::from(number) == libc::SIGWINCH => _ = follow_size(),
                    number => self.send(ToGuest::Signal(number)),
                }
            }
            if has_input && let Some(length) = read_input(&mut buffer[..PIECE]) {
                self.send(ToGuest::Input(&buffer[..length]));
                (is_open, on_their_way) = (length != 0, on_their_way + 1);
            }
            match has_packet.then(|| self.receive(&mut buffer)) {
                None => {}
                Some(Some(FromGuest::Output(bytes))) => self.show(stdout(), bytes),
                Some(Some(FromGuest::Errors(bytes))) => self.show(stderr(), bytes),
                Some(Some(FromGuest::InputTaken)) => on_their_way = on_their_way.saturating_sub(1),
                Some(Some(FromGuest::Ended(status))) => return Ok(status),
                Some(_) => return Ok(KILLED),
            }
        }
    }

    fn show(&self, stream: BorrowedFd, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            match write(stream, bytes) {
                Ok(count) => bytes = &bytes[count..],
                Err(Errno::AGAIN | Errno::INTR) => _ = poll(&mut [PollFd::new(&stream, PollFlags::OUT)], None),
                Err(_) => {
                    self.send(ToGuest::Signal(BROKEN_PIPE));
                    break;
                }
            }
        }
        self.send(ToGuest::OutputTaken);
    }
}

/// None if there is nothing yet.
fn read_input(buffer: &mut [u8]) -> Option<usize> {
    match read(stdin(), buffer) {
        Err(Errno::AGAIN | Errno::INTR) => None,
        outcome => Some(outcome.unwrap_or(0)),
    }
}

/// All but those of job control, which are for this process.
fn take_signals() -> io::Result<OwnedFd> {
    use libc::{SIGCHLD, SIGCONT, SIGPIPE, SIGTSTP, SIGTTIN, SIGTTOU};
    let bit = |signal: i32| 1_u64 << (signal - 1);
    let blocked = ![SIGCHLD, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU].map(bit).iter().sum::<u64>();
    let taken = blocked & !bit(SIGPIPE);
    // SAFETY: the kernel reads 8 bytes of each set, and returns a new descriptor or -1.
    unsafe {
        libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_BLOCK, &blocked, 0, 8);
        match i32::try_from(libc::syscall(libc::SYS_signalfd4, -1, &taken, 8, libc::SFD_CLOEXEC)) {
            Ok(descriptor @ 0..) => Ok(OwnedFd::from_raw_fd(descriptor)),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

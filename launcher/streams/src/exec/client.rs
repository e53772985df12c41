//! Stands for a process in a guest: its streams are ours, our signals are its, and its status becomes ours.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use libos_launch::exec::{FromGuest, LARGEST_PACKET, LARGEST_REQUEST, PIECE, Request, ToGuest, WINDOW};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, read, retry_on_intr, write};
use rustix::net::{self, SendFlags};
use rustix::stdio::{stderr, stdin, stdout};

use super::{Error, socket_in};
use crate::terminal::{RawMode, Size};

/// What a process comes to when its guest ends.
const KILLED: u8 = 128 + 9;
const LARGEST_ACCOUNTS: usize = 8 << 20;

/// How long to go on for the output of others, such as a process's children, once it has ended.
#[derive(Clone, Copy)]
pub enum Linger {
    For(Duration),
    UntilClosed,
    /// The same, but in a child, so that the status is known at once.
    InBackground,
}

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

    /// The guest's `/etc/passwd` and `/etc/group`, as they are now.
    pub fn accounts(folder: &Path) -> Result<[String; 2], Error> {
        let session = Self::start(folder, &Request::default(), Size::default())?;
        let (mut files, mut buffer) = ([Vec::new(), Vec::new()], vec![0; LARGEST_PACKET]);
        while files.iter().all(|file| file.len() <= LARGEST_ACCOUNTS) {
            match session.receive(&mut buffer).ok_or(Error::Gone)? {
                FromGuest::Output(bytes) => files[0].extend(bytes),
                FromGuest::Errors(bytes) => files[1].extend(bytes),
                FromGuest::Ended(_) => return Ok(files.map(|file| String::from_utf8_lossy(&file).into())),
                _ => continue,
            }
            session.send(ToGuest::OutputTaken);
        }
        Err(Error::TooManyAccounts)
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
    pub fn attend(self, has_input: bool, linger: Linger) -> Result<u8, Error> {
        let signals = take_signals()?;
        let _raw = (self.has_terminal && has_input).then(|| RawMode::enter(stdin()).ok());
        let follow_size = || Size::of(stdout()).or_else(|| Size::of(stdin())).map(|size| self.resize(size));
        follow_size();
        let (mut is_open, mut on_their_way, mut buffer) = (has_input, 0_usize, vec![0; LARGEST_PACKET]);
        if !is_open {
            self.send(ToGuest::Input(&[]));
        }
        let (mut has_reader, mut status, mut deadline) = ([true; 2], None, None::<Instant>);
        loop {
            let wanted = [true, true, is_open && on_their_way < WINDOW, has_reader[0], has_reader[1]];
            let sources = [self.socket.as_fd(), signals.as_fd(), stdin()].map(|it| (it, PollFlags::IN));
            let all = sources.into_iter().chain([stdout(), stderr()].map(|it| (it, PollFlags::empty())));
            let left = deadline.map(|it| it.saturating_duration_since(Instant::now()));
            if let Some(status) = status.filter(|_| left.is_some_and(|it| it.is_zero()) || has_reader == [false; 2]) {
                return Ok(status);
            }
            let [has_packet, has_signal, has_input, mut has_lost @ ..] = wait(all, wanted, left)?;
            if has_signal && read(&signals, &mut buffer[..size_of::<libc::signalfd_siginfo>()]).is_ok() {
                match (buffer[0], status) {
                    (number, _) if i32::from(number) == libc::SIGWINCH => _ = follow_size(),
                    (number, None) => self.send(ToGuest::Signal(number)),
                    // The end of our parent, which led the terminal's session, brings one.
                    _ if matches!(linger, Linger::InBackground) && i32::from(buffer[0]) == libc::SIGHUP => {}
                    (_, Some(status)) => return Ok(status),
                }
            }
            if has_input && let Some(length) = read_input(&mut buffer[..PIECE]) {
                self.send(ToGuest::Input(&buffer[..length]));
                (is_open, on_their_way) = (length != 0, on_their_way + 1);
            }
            match has_packet.then(|| self.receive(&mut buffer)) {
                None => {}
                Some(Some(FromGuest::Output(bytes))) => has_lost[0] |= !self.show(stdout(), bytes)?,
                Some(Some(FromGuest::Errors(bytes))) => has_lost[1] |= !self.show(stderr(), bytes)?,
                Some(Some(FromGuest::InputTaken)) => on_their_way = on_their_way.saturating_sub(1),
                Some(Some(FromGuest::Exited(its))) if status.is_none() => {
                    (status, is_open) = (Some(its), false);
                    self.send(ToGuest::Input(&[]));
                    match linger {
                        Linger::For(length) => deadline = Some(Instant::now() + length),
                        // SAFETY: the callers have one thread.
                        Linger::InBackground if unsafe { libc::fork() } > 0 => return Ok(its),
                        _ => {}
                    }
                }
                Some(Some(FromGuest::Ended(its))) => return Ok(its),
                Some(_) => return Ok(status.unwrap_or(KILLED)),
            }
            for (number, (has_reader, has_lost)) in (1..).zip(has_reader.iter_mut().zip(has_lost)) {
                if has_lost && std::mem::take(has_reader) {
                    self.send(ToGuest::ReaderGone(number));
                }
            }
        }
    }

    /// False if the stream's reader has gone.
    fn show(&self, stream: BorrowedFd, mut bytes: &[u8]) -> Result<bool, Error> {
        let mut outcome = Ok(());
        while !bytes.is_empty() && outcome.is_ok() {
            match write(stream, bytes) {
                Ok(count) => bytes = &bytes[count..],
                Err(Errno::AGAIN | Errno::INTR) => _ = poll(&mut [PollFd::new(&stream, PollFlags::OUT)], None),
                Err(errno) => outcome = Err(errno),
            }
        }
        self.send(ToGuest::OutputTaken);
        match outcome {
            Err(cause @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) => Err(Error::Output(cause.into())),
            _ => Ok(outcome.is_ok()),
        }
    }
}

/// Returns which of those that are `wanted` have an event or an error.
fn wait<'a, const COUNT: usize>(
    all: impl Iterator<Item = (BorrowedFd<'a>, PollFlags)>,
    wanted: [bool; COUNT],
    limit: Option<Duration>,
) -> io::Result<[bool; COUNT]> {
    let chosen = all.zip(wanted).filter(|(_, is_wanted)| *is_wanted);
    let mut watched: Vec<_> = chosen.map(|((it, events), _)| PollFd::from_borrowed_fd(it, events)).collect();
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    retry_on_intr(|| poll(&mut watched, limit.as_ref()))?;
    let mut outcomes = watched.iter().map(|watch| !watch.revents().is_empty());
    Ok(wanted.map(|is_wanted| is_wanted && outcomes.next() == Some(true)))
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

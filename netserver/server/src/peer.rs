//! A TCP socket of the host's, and what is known of it.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use libos_net::Time;
use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, Shutdown, SocketFlags, SocketType, sockopt};

use crate::journal::Kept;
use crate::timers::{MILLISECOND, SECOND};

/// What an ended guest wrote is given up when its peer takes none of it for this long, about as Linux does.
pub const LINGER: Time = 120 * SECOND;
/// No event says that a peer has acknowledged all, so the connections of an ended guest are looked at this often.
pub const LINGER_STEP: Time = 20 * MILLISECOND;
/// The marks that the journal keeps. The kernel tells of a failure only once.
const FAILED: u8 = 1;
const SHUT: u8 = 2;
/// All that it sent has been read, up to its FIN.
const ENDED: u8 = 4;
const HAS_USER_TIMEOUT: u8 = 8;
const TCP_CLOSE: u8 = 7;
/// Linux's limit for `TCP_KEEPCNT`. It is the guest that decides when to give up.
const MOST_PROBES: u32 = 127;
/// Linux's limit for `TCP_KEEPIDLE`, and its default for `TCP_KEEPINTVL`.
const LONGEST_IDLE: Duration = Duration::from_secs(32767);
const LONGEST_INTERVAL: Duration = Duration::from_secs(75);

/// How a stream has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Whole,
    Cut,
}

/// Closing it is a reset until it is [shut](Peer::shut), so that a stream that we lose doesn't look whole.
pub struct Peer {
    socket: OwnedFd,
    marks: &'static Kept<u8>,
    is_readable: bool,
    is_writable: bool,
    /// A short read may not have emptied it.
    has_news: bool,
    has_had_urgent_data: bool,
    /// What arrived before it can still be read.
    failure: Option<Errno>,
    /// Set when all that came has been read.
    end: Option<End>,
    keeps_alive: bool,
    /// In milliseconds, or 0, if this worker has set it.
    user_timeout: Option<u32>,
}

impl AsFd for Peer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

pub fn open(to: SocketAddr, kind: SocketType, protocol: Option<net::Protocol>) -> Result<OwnedFd> {
    let family = if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, protocol)?;
    match net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(errno) => Err(errno),
    }
}

pub fn is_connected_stream(socket: BorrowedFd) -> bool {
    sockopt::socket_type(socket) == Ok(SocketType::STREAM) && net::getpeername(socket).is_ok()
}

/// Starts to connect.
pub fn call(to: SocketAddr) -> Result<OwnedFd> {
    let socket = open(to, SocketType::STREAM, None)?;
    prepare(&socket).map(|()| socket)
}

/// A listener's clients inherit it.
pub fn prepare(socket: &OwnedFd) -> Result<()> {
    // The guest has already gathered what it wanted to.
    sockopt::set_tcp_nodelay(socket, true)?;
    sockopt::set_socket_oobinline(socket, true)?;
    sockopt::set_socket_linger(socket, Some(Duration::ZERO))
}

impl Peer {
    /// The socket has been [`prepare`]d. Watching it tells what it is ready for.
    pub fn new(socket: OwnedFd, marks: &'static Kept<u8>) -> Self {
        Self {
            socket,
            marks,
            is_readable: false,
            is_writable: false,
            has_news: false,
            has_had_urgent_data: false,
            failure: None,
            end: None,
            keeps_alive: false,
            user_timeout: None,
        }
    }

    /// `was_interrupted` says that the last worker may have taken its error, and not marked it.
    pub fn resume(socket: OwnedFd, marks: &'static Kept<u8>, was_interrupted: bool) -> Self {
        let mut peer = Self::new(socket, marks);
        if peer.has(FAILED) || (was_interrupted || !peer.is_shut()) && peer.info().tcpi_state == TCP_CLOSE {
            peer.fail(Errno::CONNRESET);
        }
        peer.end = peer.has(ENDED).then_some(End::Whole);
        if peer.is_shut() {
            peer.send_fin();
        }
        peer
    }

    fn has(&self, mark: u8) -> bool {
        self.marks.get() & mark != 0
    }

    fn mark(&self, mark: u8) {
        self.marks.set(self.marks.get() | mark);
    }

    pub fn fail(&mut self, errno: Errno) {
        self.mark(FAILED);
        (self.failure, self.is_readable, self.has_news) = (self.failure.or(Some(errno)), true, true);
    }

    pub fn notice(&mut self, flags: EventFlags) {
        self.has_news |= flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR | EventFlags::PRI);
        self.has_had_urgent_data |= flags.contains(EventFlags::PRI);
        self.is_readable |= self.has_news || flags.contains(EventFlags::IN);
        self.is_writable |= flags.contains(EventFlags::OUT);
        if flags.contains(EventFlags::ERR) {
            let before = self.marks.get();
            self.mark(FAILED);
            match sockopt::socket_error(&self.socket) {
                Ok(Err(errno)) => self.fail(errno),
                _ => self.marks.set(before),
            }
        }
    }

    /// Whether a call has been answered. `None` until then.
    pub fn answer(&self) -> Option<Result<()>> {
        match self.failure {
            // It was answered, and has been reset since.
            Some(Errno::CONNRESET | Errno::PIPE) => Some(Ok(())),
            Some(errno) => Some(Err(errno)),
            None => (self.is_writable && net::getpeername(&self.socket).is_ok()).then_some(Ok(())),
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn end(&self) -> Option<End> {
        self.end
    }

    pub fn may_have_data(&self) -> bool {
        self.is_readable && self.end.is_none()
    }

    /// Whether the next byte is an urgent one. A read stops before it.
    pub fn is_at_mark(&self) -> bool {
        const SIOCATMARK: libc::c_ulong = 0x8905;
        let mut answer: libc::c_int = 0;
        if self.has_had_urgent_data {
            // SAFETY: it writes one int.
            unsafe { libc::ioctl(self.socket.as_raw_fd(), SIOCATMARK, &raw mut answer) };
        }
        answer != 0
    }

    /// Has `read` ask for `wanted` bytes. Returns 0 if there is nothing now, or at the [`end`](Self::end).
    pub fn receive(&mut self, wanted: usize, mut read: impl FnMut(BorrowedFd) -> Result<usize>) -> usize {
        while self.may_have_data() {
            match read(self.socket.as_fd()) {
                // Linux says EPIPE for a reset that followed a FIN.
                Ok(0) if self.failure.is_none_or(|it| it == Errno::PIPE) => {
                    self.mark(ENDED);
                    self.end = Some(End::Whole);
                }
                Ok(0) => self.end = Some(End::Cut),
                Ok(length) => {
                    self.is_readable = length == wanted || self.has_news;
                    return length;
                }
                Err(Errno::AGAIN) => self.is_readable = false,
                Err(_) if self.has_failed() => self.end = Some(End::Cut),
                // `recvmmsg` tells of it before the data that came first.
                Err(errno) => self.fail(errno),
            }
        }
        0
    }

    /// Whether a byte waits. If none does, it finds the end.
    pub fn peek(&mut self) -> bool {
        let read = |socket: BorrowedFd| Ok(net::recv(socket, &mut [0], RecvFlags::PEEK)?.0);
        self.receive(1, read) != 0
    }

    pub fn takes_data(&self) -> bool {
        self.is_writable && self.failure.is_none()
    }

    /// Returns how many bytes `write` has sent.
    pub fn send(&mut self, write: impl FnOnce(BorrowedFd) -> Result<usize>) -> usize {
        match write(self.socket.as_fd()) {
            Ok(length) => return length,
            Err(Errno::AGAIN) => self.is_writable = false,
            Err(errno) => self.fail(errno),
        }
        0
    }

    /// Sends a FIN after the data, once.
    pub fn shut(&mut self) {
        if !self.is_shut() {
            self.mark(SHUT);
            self.send_fin();
        }
    }

    fn send_fin(&self) {
        _ = sockopt::set_socket_linger(&self.socket, None);
        // It fails only after a reset, which an event tells of.
        _ = net::shutdown(&self.socket, Shutdown::Write);
    }

    pub fn is_shut(&self) -> bool {
        self.has(SHUT)
    }

    /// Decides what its closing will say.
    pub fn conclude(&mut self, end: End) {
        match end {
            End::Whole => self.shut(),
            End::Cut => _ = sockopt::set_socket_linger(&self.socket, Some(Duration::ZERO)),
        }
    }

    fn info(&self) -> libc::tcp_info {
        // SAFETY: it is all numbers, and the kernel writes at most `length` bytes of it.
        unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let mut length = libc::socklen_t::try_from(size_of_val(&info)).unwrap_or(0);
            let (socket, into) = (self.socket.as_raw_fd(), (&raw mut info).cast());
            libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, into, &raw mut length);
            info
        }
    }

    /// Whether a reset would lose nothing that was sent.
    pub fn has_all(&self) -> bool {
        let info = self.info();
        info.tcpi_unacked == 0 && info.tcpi_notsent_bytes == 0
    }

    /// Has the kernel probe it after each `idle` time of silence, unless it does already.
    pub fn keep_alive(&mut self, idle: Duration) {
        if !std::mem::replace(&mut self.keeps_alive, true) {
            let interval = (idle / 4).clamp(Duration::from_secs(1), LONGEST_INTERVAL);
            _ = sockopt::set_tcp_keepcnt(&self.socket, MOST_PROBES);
            _ = sockopt::set_tcp_keepintvl(&self.socket, interval);
            _ = sockopt::set_socket_keepalive(&self.socket, true);
            // Last, so that the silence so far counts.
            _ = sockopt::set_tcp_keepidle(&self.socket, idle.min(LONGEST_IDLE));
        }
    }

    /// Has the kernel probe it, and give up by itself. These are a [`Notice`](libos_net::Notice)'s times.
    pub fn probe_as(&self, keep_alive: Option<[u16; 3]>) {
        _ = sockopt::set_socket_keepalive(&self.socket, keep_alive.is_some());
        if let Some([idle, interval, count]) = keep_alive {
            _ = sockopt::set_tcp_keepcnt(&self.socket, count.into());
            _ = sockopt::set_tcp_keepintvl(&self.socket, Duration::from_secs(interval.into()));
            // Last, so that the silence so far counts.
            _ = sockopt::set_tcp_keepidle(&self.socket, Duration::from_secs(idle.into()));
        }
    }

    pub fn set_user_timeout(&mut self, milliseconds: u32) {
        if self.user_timeout.replace(milliseconds) != Some(milliseconds) {
            self.marks.set(self.marks.get() & !HAS_USER_TIMEOUT | if milliseconds == 0 { 0 } else { HAS_USER_TIMEOUT });
            // It fails only for a limit that no program can set.
            _ = sockopt::set_tcp_user_timeout(&self.socket, milliseconds);
        }
    }

    pub fn is_lost(&self) -> bool {
        self.failure == Some(Errno::TIMEDOUT)
    }

    /// Whether the user's time-out has ended it.
    pub fn has_timed_out(&self) -> bool {
        self.has(HAS_USER_TIMEOUT) && self.is_lost()
    }

    /// One probe may only be under way. Those of a closed window count too, and an answer clears the count.
    pub fn ignores_probes(&self) -> bool {
        self.keeps_alive && self.info().tcpi_probes > 1
    }
}

//! A TCP socket of the host's, and what is known of it.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType, sockopt};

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

/// Closing it is a reset until it is [shut](Peer::shut), so that a stream cut by our own death doesn't look whole.
pub struct Peer {
    socket: OwnedFd,
    is_readable: bool,
    is_writable: bool,
    /// A short read may not have emptied it.
    has_news: bool,
    has_had_urgent_data: bool,
    /// The kernel tells it only once. What arrived before it can still be read.
    failure: Option<Errno>,
    /// Set when all that came has been read.
    end: Option<End>,
    is_shut: bool,
    keeps_alive: bool,
    /// In milliseconds, or 0.
    user_timeout: u32,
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

/// A listener's clients inherit it.
pub fn prepare(socket: &OwnedFd) -> Result<()> {
    // The guest has already gathered what it wanted to.
    sockopt::set_tcp_nodelay(socket, true)?;
    sockopt::set_socket_oobinline(socket, true)?;
    sockopt::set_socket_linger(socket, Some(Duration::ZERO))
}

impl Peer {
    /// The socket has been [`prepare`]d.
    pub fn new(socket: OwnedFd) -> Self {
        Self {
            socket,
            is_readable: false,
            is_writable: false,
            has_news: false,
            has_had_urgent_data: false,
            failure: None,
            end: None,
            is_shut: false,
            keeps_alive: false,
            user_timeout: 0,
        }
    }

    pub fn call(to: SocketAddr) -> Result<Self> {
        let socket = open(to, SocketType::STREAM, None)?;
        prepare(&socket)?;
        Ok(Self::new(socket))
    }

    pub fn notice(&mut self, flags: EventFlags) {
        self.has_news |= flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR | EventFlags::PRI);
        self.has_had_urgent_data |= flags.contains(EventFlags::PRI);
        self.is_readable |= self.has_news || flags.contains(EventFlags::IN);
        self.is_writable |= flags.contains(EventFlags::OUT);
        if flags.contains(EventFlags::ERR) {
            self.failure = self.failure.or(sockopt::socket_error(&self.socket).ok().and_then(Result::err));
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

    /// Returns 0 if there is nothing now, or at the [`end`](Self::end).
    pub fn receive(&mut self, buffer: &mut [u8], flags: RecvFlags) -> usize {
        if !self.may_have_data() || buffer.is_empty() {
            return 0;
        }
        match net::recv(&self.socket, &mut *buffer, flags) {
            // Linux says EPIPE for a reset that followed a FIN.
            Ok((0, _)) if self.failure.is_none_or(|it| it == Errno::PIPE) => self.end = Some(End::Whole),
            Ok((0, _)) => self.end = Some(End::Cut),
            Ok((length, _)) => {
                self.is_readable = length == buffer.len() || self.has_news || flags.contains(RecvFlags::PEEK);
                return length;
            }
            Err(Errno::AGAIN) => self.is_readable = false,
            Err(errno) => (self.failure, self.end) = (Some(errno), Some(End::Cut)),
        }
        0
    }

    pub fn takes_data(&self) -> bool {
        self.is_writable && self.failure.is_none()
    }

    /// Returns how many bytes it took.
    pub fn send(&mut self, parts: &[IoSlice], is_urgent: bool) -> usize {
        let flags = SendFlags::NOSIGNAL | if is_urgent { SendFlags::OOB } else { SendFlags::empty() };
        match net::sendmsg(&self.socket, parts, &mut Default::default(), flags) {
            Ok(length) => return length,
            Err(Errno::AGAIN) => self.is_writable = false,
            Err(errno) => (self.failure, self.is_readable, self.has_news) = (self.failure.or(Some(errno)), true, true),
        }
        0
    }

    /// Sends a FIN after the data, once.
    pub fn shut(&mut self) {
        if !std::mem::replace(&mut self.is_shut, true) {
            _ = sockopt::set_socket_linger(&self.socket, None);
            // It fails only after a reset, which an event tells of.
            _ = net::shutdown(&self.socket, Shutdown::Write);
        }
    }

    pub fn is_shut(&self) -> bool {
        self.is_shut
    }

    pub fn close(mut self, end: End) {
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
        if std::mem::replace(&mut self.user_timeout, milliseconds) != milliseconds {
            // It fails only for a limit that no program can set.
            _ = sockopt::set_tcp_user_timeout(&self.socket, milliseconds);
        }
    }

    pub fn is_lost(&self) -> bool {
        self.failure == Some(Errno::TIMEDOUT)
    }

    /// Whether the user's time-out has ended it.
    pub fn has_timed_out(&self) -> bool {
        self.user_timeout != 0 && self.is_lost()
    }

    /// One probe may only be under way. Those of a closed window count too, and an answer clears the count.
    pub fn ignores_probes(&self) -> bool {
        self.keeps_alive && self.info().tcpi_probes > 1
    }
}

//! What a family of sockets supplies.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::{POLLIN, POLLOUT};
use linux_raw_sys::net::{MSG_PEEK, MSG_TRUNC, SOCK_STREAM, SOL_TCP};

use super::Context;
use super::control::Control;
use super::options::{Name, Settings};
use crate::fs::parallel::Transfer;
use crate::memory::user::{Sink, Source};
use crate::sched::Layer;
use crate::sched::time::{self, Nanos};
use crate::sched::wait::{Events, READABLE, WaitQueue};
use crate::{Errno, Result};

/// Addresses are `struct sockaddr`s. Only `connect` waits for a peer; the others give `EAGAIN`.
#[allow(unused_variables)]
pub trait Socket: core::any::Any {
    fn common(&self) -> &Common;
    fn bind(&self, address: &[u8], cx: &mut Context) -> Result<()>;
    fn connect(&self, address: &[u8], timeout: Timeout, cx: &mut Context) -> Result<()>;

    fn listen(&self, backlog: usize, cx: &mut Context) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Also returns the peer's address.
    fn accept(&self, cx: &Context) -> Result<(Rc<dyn Socket>, Vec<u8>)> {
        Err(Errno::EOPNOTSUPP)
    }

    fn shutdown(&self, reading: bool, writing: bool, cx: &Context) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }

    fn name(&self, cx: &Context) -> Vec<u8>;
    fn peer_name(&self, cx: &Context) -> Result<Vec<u8>>;
    /// A stream takes what it has room for. Control messages that have gone are taken out of `message`.
    fn send(&self, data: &mut Source, message: &mut Outgoing, cx: &mut Context) -> Result<usize>;
    fn receive(&self, room: &mut Sink, message: &mut Incoming, cx: &Context) -> Result<usize>;

    /// For a call with no address, no control messages and no flags. See [`crate::fs::parallel`].
    fn send_in_parallel(&self, data: &mut Source, cx: &Transfer) -> Option<usize> {
        None
    }

    fn receive_in_parallel(&self, room: &mut Sink, cx: &Transfer) -> Option<Result<usize>> {
        None
    }

    fn readiness_in_parallel(&self, cx: &crate::sched::Parallel) -> Option<Events> {
        None
    }

    /// `MSG_OOB`. It never waits.
    fn receive_urgent(&self, room: &mut Sink, message: &mut Incoming, cx: &Context) -> Result<usize> {
        Err(Errno::EOPNOTSUPP)
    }

    /// `MSG_ERRQUEUE`. It never waits.
    fn receive_failure(&self, room: &mut Sink, message: &mut Incoming, cx: &Context) -> Result<usize> {
        Err(Errno::EAGAIN)
    }

    /// `SIOCATMARK`.
    fn is_at_mark(&self, cx: &Context) -> bool {
        false
    }

    fn readiness(&self, cx: &Context) -> Events;
    /// `FIONREAD`.
    fn unread(&self, cx: &Context) -> Result<usize>;
    /// `SIOCOUTQ`: written, and still on its way.
    fn undelivered(&self, cx: &Context) -> usize {
        0
    }

    /// `SIOCOUTQNSD`.
    fn unsent(&self, cx: &Context) -> Result<usize> {
        Err(Errno::ENOTTY)
    }

    fn option(&self, name: Name, cx: &Context) -> Result<Vec<u8>> {
        self.common().option(name, cx)
    }

    fn set_option(&self, name: Name, value: &[u8], cx: &Context) -> Result<()> {
        self.common().set_option(name, value, cx)
    }

    /// One descriptor is about to go.
    fn descriptor_closed(&self, cx: &Context) {}

    /// The last descriptor is gone.
    fn close(self: Rc<Self>, cx: &Context) {}
}

/// What every socket has.
pub struct Common {
    pub family: u32,
    pub kind: u32,
    pub protocol: u32,
    pub inode: u64,
    /// The user and the group.
    pub owner: (u32, u32),
    /// Those that `bind` gives its node in the file system, before the umask.
    pub permissions: Cell<u32>,
    pub queue: WaitQueue,
    /// Woken with one event at a time, and only for what the program didn't do itself. They become `SIGIO`.
    pub signals: WaitQueue,
    /// A write has found no room since that was last signalled.
    pub was_full: Cell<bool>,
    pub settings: Settings,
    /// When the datagram that was read last had arrived.
    pub last_arrival: Cell<Option<Nanos>>,
}

impl Common {
    pub fn new(family: u32, kind: u32, protocol: u32, cx: &Context) -> Self {
        let (last, credentials) = (&cx.net().last_inode, cx.credentials());
        // netstat takes an inode of one digit for no socket's.
        last.set(last.get().max(9) + 1);
        let owner = (credentials.user.files, credentials.group.files);
        let (queue, signals, was_full, settings) = Default::default();
        Self {
            family,
            kind,
            protocol,
            inode: last.get(),
            owner,
            permissions: Cell::new(0o777),
            queue,
            signals,
            was_full,
            settings,
            last_arrival: Cell::new(None),
        }
    }

    /// For a connection that this listener accepts.
    pub fn inherit(&self, cx: &Context) -> Self {
        Self { settings: self.settings.clone(), ..Self::new(self.family, self.kind, self.protocol, cx) }
    }

    pub fn is_stream(&self) -> bool {
        self.kind == SOCK_STREAM
    }

    pub fn is_tcp(&self) -> bool {
        self.is_stream() && self.protocol == SOL_TCP
    }

    pub fn announce_arrival(&self, cx: &Context) {
        self.queue.wake(READABLE, cx);
        self.signals.wake(POLLIN, cx);
    }

    pub fn signal_room(&self, cx: &crate::sched::Context) {
        if self.was_full.take() {
            self.signals.wake(POLLOUT, cx);
        }
    }
}

#[derive(Default)]
pub struct Outgoing {
    /// `MSG_*`.
    pub flags: u32,
    pub name: Option<Vec<u8>>,
    pub control: Vec<Control>,
    /// A cache's buffer in which the data lies. Holding it keeps the data as it is.
    pub buffer: Option<Rc<[u8]>>,
}

#[derive(Default)]
pub struct Incoming {
    /// `MSG_*`, as asked and as reported.
    pub flags: u32,
    pub outcome: u32,
    pub name: Vec<u8>,
    pub control: Vec<Control>,
}

impl Incoming {
    pub fn peeks(&self) -> bool {
        self.flags & MSG_PEEK != 0
    }

    /// Copies what fits of a datagram, and returns what the call should.
    pub fn take_datagram(&mut self, bytes: &[u8], room: &mut Sink) -> Result<usize> {
        let length = room.write(bytes)?;
        if length < bytes.len() {
            self.outcome |= MSG_TRUNC;
        }
        Ok(if self.flags & MSG_TRUNC != 0 { bytes.len() } else { length })
    }
}

/// How long a call may wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Timeout {
    None,
    Until(Nanos),
    Endless,
}

impl Timeout {
    /// `timeout` is as `SO_RCVTIMEO` has it: 0 is no limit.
    pub fn new(nonblocking: bool, timeout: Nanos, cx: &Context) -> Self {
        match timeout {
            _ if nonblocking => Self::None,
            0 => Self::Endless,
            _ => Self::Until(time::monotonic(cx).saturating_add(timeout)),
        }
    }

    pub fn retry<C: Layer, T>(
        self,
        queue: &WaitQueue,
        cx: &mut C,
        mut attempt: impl FnMut(&mut C) -> Result<T>,
    ) -> Result<T> {
        match self {
            Self::None => attempt(cx),
            Self::Until(deadline) => queue.retry(Some(deadline), cx, attempt),
            Self::Endless => queue.retry(None, cx, attempt),
        }
    }
}

/// An address's `sa_family`.
pub fn family_of(address: &[u8]) -> Result<u32> {
    address.first_chunk().map(|family| u16::from_ne_bytes(*family).into()).ok_or(Errno::EINVAL)
}

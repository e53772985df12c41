//! TCP, UDP, ping and raw sockets: Linux's structures and flags, over `libos-net`.

pub mod address;
mod datagram;
mod multicast;
mod network;
mod options;
mod raw;
mod shortcut;

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;
use core::net::{Ipv4Addr, SocketAddr};

use libos_net::{Bytes, Error, Family, Loan, Protocol, Push, SocketId, Stack, events};
use linux_raw_sys::general::{CAP_NET_BIND_SERVICE, CAP_NET_RAW, POLLERR, POLLHUP, POLLIN, POLLOUT, POLLPRI};
use linux_raw_sys::net::{
    AF_INET, AF_INET6, AF_UNSPEC, IPPROTO_MAX, MSG_MORE, MSG_OOB, MSG_TRUNC, SOCK_DGRAM, SOCK_RAW, SOCK_STREAM,
    SOL_TCP, SOL_UDP,
};

use super::Context;
use super::options::Name;
use super::socket::{Common, Incoming, Outgoing, Socket, Timeout, family_of};
use crate::fs::parallel::Transfer;
use crate::memory::user::{Sink, Source};
use crate::platform::convert::Integer;
use crate::sched::time;
use crate::sched::wait::Events;
use crate::{Errno, Result, sched};

pub use network::{Listed, Network, flush, list, network, receive_if_busy, start};
pub use options::tcp_info;
pub use shortcut::close_shortcuts;

const PORT_ATTEMPTS: usize = 16;

impl From<Error> for Errno {
    fn from(error: Error) -> Self {
        Self(error as u16)
    }
}

pub struct Inet {
    common: Common,
    id: SocketId,
    multicast: Cell<multicast::Choice>,
    corked: Cell<Option<Box<datagram::Corked>>>,
    /// `None` unless it is a raw socket.
    raw: Option<Box<Cell<raw::Settings>>>,
    shortcuts: shortcut::Shortcuts,
}

/// Tells a copy that faulted before it moved anything from one that had nothing to move.
fn unless_faulted(outcome: libos_net::Result<usize>, fault: Option<Errno>) -> Result<usize> {
    match (outcome?, fault) {
        (0, Some(error)) => Err(error),
        (length, _) => Ok(length),
    }
}

impl Inet {
    pub fn new(family: u32, kind: u32, protocol: u32, cx: &Context) -> Result<Rc<Self>> {
        let (number, transport) = match (kind, protocol) {
            _ if protocol >= IPPROTO_MAX as u32 => return Err(Errno::EINVAL),
            (SOCK_STREAM, 0 | SOL_TCP) => (SOL_TCP, Protocol::Tcp),
            (SOCK_DGRAM, 0 | SOL_UDP) => (SOL_UDP, Protocol::Udp),
            (SOCK_DGRAM, _) if protocol == raw::icmp_of(family) && raw::may_ping(cx) => (protocol, Protocol::Ping),
            (SOCK_DGRAM, _) if protocol == raw::icmp_of(family) => return Err(Errno::EACCES),
            (SOCK_STREAM | SOCK_DGRAM, _) | (SOCK_RAW, 0 | 256..) => return Err(Errno::EPROTONOSUPPORT),
            (SOCK_RAW, _) if cx.credentials().can(CAP_NET_RAW) => (protocol, Protocol::Raw(protocol.low_bits::<u8>())),
            (SOCK_RAW, _) => return Err(Errno::EPERM),
            _ => return Err(Errno::ESOCKTNOSUPPORT),
        };
        let id = network(cx)
            .look(cx, |stack| stack.open(if family == AF_INET { Family::V4 } else { Family::V6 }, transport));
        if kind == SOCK_RAW {
            close_shortcuts(cx);
        }
        let socket = Self::adopt(Common::new(family, kind, number, cx), id, cx);
        if matches!(transport, Protocol::Ping | Protocol::Raw(_)) {
            socket.set_first_options(cx)?;
        }
        Ok(socket)
    }

    fn adopt(common: Common, id: SocketId, cx: &Context) -> Rc<Self> {
        let raw = (common.kind == SOCK_RAW).then(|| Box::new(Cell::new(raw::Settings::new(&common))));
        let (multicast, corked, shortcuts) = Default::default();
        let socket = Rc::new(Self { common, id, multicast, corked, raw, shortcuts });
        network(cx).direct_events(id, Some(socket.clone()), cx);
        socket
    }

    /// Tells the owner of the one thing that it should see to first.
    #[cold]
    fn signal(&self, stack: &mut Stack, changed: u32, cx: &sched::Context) {
        let (signals, ready) = (&self.common.signals, stack.poll(self.id));
        if changed & events::RDBAND != 0 {
            signals.wake(POLLPRI, cx);
        }
        match changed & events::ALL {
            events::SHUT => {}
            events::ERR => signals.wake(POLLERR, cx),
            events::ALL => {
                let first = [POLLERR, POLLHUP, POLLIN, POLLOUT].into_iter().find(|event| ready & event != 0);
                first.into_iter().for_each(|event| signals.wake(event, cx));
            }
            _ => {
                if changed & ready & POLLIN != 0 {
                    signals.wake(POLLIN, cx);
                }
                if changed & ready & POLLOUT != 0 {
                    self.common.signal_room(cx);
                }
            }
        }
    }

    /// For a call that takes a port.
    fn claiming(&self, call: impl FnOnce(&mut Stack) -> libos_net::Result<()>, cx: &mut Context) -> Result<()> {
        network(cx).look(cx, call)?;
        Ok(network(cx).claim(self.id, if self.common.family == AF_INET { Family::V4 } else { Family::V6 }, cx)?)
    }

    fn is_udp(&self) -> bool {
        self.common.has_level(SOL_UDP)
    }

    /// Where a datagram goes. Without a family, IPv4 takes the address all the same, and IPv6 takes none.
    fn destination(&self, bytes: &[u8]) -> Result<Option<SocketAddr>> {
        match (family_of(bytes)?, self.common.family) {
            (AF_UNSPEC, AF_INET6) => Ok(None),
            (AF_UNSPEC, _) => self.peer(&[&AF_INET.low_bits::<u16>().to_ne_bytes(), &bytes[2..]].concat()).map(Some),
            _ => self.peer(bytes).map(Some),
        }
    }

    /// An IPv6 UDP socket takes IPv4's addresses too.
    fn peer(&self, bytes: &[u8]) -> Result<SocketAddr> {
        let foreign = self.is_udp() && family_of(bytes)? == AF_INET;
        address::decode(if foreign { AF_INET } else { self.common.family }, bytes)
    }

    fn encode(&self, address: SocketAddr) -> Vec<u8> {
        address::encode(self.common.family, address)
    }

    fn linger(&self, time: time::Nanos, cx: &mut Context) {
        self.shortcuts.close(cx);
        if network(cx).act(cx, |stack| stack.unread(self.id) == Ok(0) && stack.shutdown(self.id, false, true).is_ok()) {
            _ = self.common.queue.retry(time::after(time, cx), cx, |cx| {
                if self.undelivered(cx) == 0 { Ok(()) } else { Err(Errno::EAGAIN) }
            });
        }
    }

    fn forget(&self, cx: &Context) {
        self.shortcuts.close(cx);
        network(cx).direct_events(self.id, None, cx);
        network(cx).act(cx, |stack| stack.close(self.id));
    }
}

/// What `sendfile` takes from the root image or from a volume's cache needs no copy.
fn loan_of(data: &Source, message: &Outgoing, cx: &Context) -> Option<Loan> {
    let Some(buffer) = &message.buffer else { return data.next_within(cx.machine().root).map(Loan::Lasting) };
    let bytes = data.next_within(buffer)?;
    let start = bytes.as_ptr().addr() - buffer.as_ptr().addr();
    Some(Loan::Shared(buffer.clone(), start..start + bytes.len()))
}

impl Socket for Inet {
    fn common(&self) -> &Common {
        &self.common
    }

    fn bind(&self, bytes: &[u8], cx: &mut Context) -> Result<()> {
        let address = match (self.common.family, bytes.first_chunk::<16>()) {
            // Old programs leave the family out.
            (AF_INET, Some(&[0, 0, high, low, 0, 0, 0, 0, ..])) => {
                (Ipv4Addr::UNSPECIFIED, u16::from_be_bytes([high, low])).into()
            }
            (family, _) => address::decode(family, bytes)?,
        };
        let is_privileged =
            (1..cx.machine().launch.restrictions.first_unprivileged_port).contains(&address.port().into());
        if is_privileged && (self.common.is_stream() || self.is_udp()) && !cx.credentials().can(CAP_NET_BIND_SERVICE) {
            return Err(Errno::EACCES);
        }
        // Another container may have the port that is chosen.
        let attempts = if address.port() == 0 { PORT_ATTEMPTS } else { 1 };
        let mut outcomes = (0..attempts).map(|_| self.claiming(|stack| stack.bind(self.id, address), cx));
        outcomes.find(|outcome| *outcome != Err(Errno::EADDRINUSE)).unwrap_or(Err(Errno::EADDRINUSE))
    }

    fn connect(&self, bytes: &[u8], timeout: Timeout, cx: &mut Context) -> Result<()> {
        if family_of(bytes)? == AF_UNSPEC {
            self.shortcuts.close(cx);
            network(cx).act(cx, |stack| stack.disconnect(self.id));
            return Ok(());
        }
        let remote = self.peer(bytes)?;
        let attempt = |cx: &Context| network(cx).act(cx, |stack| stack.connect(self.id, remote));
        match attempt(cx) {
            Err(unfinished @ (Error::InProgress | Error::Already)) if timeout != Timeout::None => {
                let again = |cx: &mut Context| {
                    attempt(cx).map_err(|error| if error == Error::Already { Errno::EAGAIN } else { error.into() })
                };
                timeout
                    .retry(&self.common.queue, cx, again)
                    .map_err(|error| if error == Errno::EAGAIN { unfinished.into() } else { error })
            }
            outcome => Ok(outcome?),
        }
    }

    fn listen(&self, backlog: usize, cx: &mut Context) -> Result<()> {
        self.claiming(|stack| stack.listen(self.id, backlog), cx)
    }

    fn accept(&self, cx: &Context) -> Result<(Rc<dyn Socket>, Vec<u8>)> {
        let (id, peer) = network(cx).look(cx, |stack| stack.accept(self.id))?;
        Ok((Self::adopt(self.common.inherit(cx), id, cx), self.encode(peer)))
    }

    fn shutdown(&self, reading: bool, writing: bool, cx: &Context) -> Result<()> {
        self.shortcuts.close(cx);
        Ok(network(cx).act(cx, |stack| stack.shutdown(self.id, reading, writing))?)
    }

    fn name(&self, cx: &Context) -> Vec<u8> {
        self.encode(network(cx).look(cx, |stack| stack.local_address(self.id)))
    }

    fn peer_name(&self, cx: &Context) -> Result<Vec<u8>> {
        Ok(self.encode(network(cx).look(cx, |stack| stack.peer_address(self.id))?))
    }

    fn send(&self, data: &mut Source, message: &mut Outgoing, cx: &mut Context) -> Result<usize> {
        if !self.common.is_stream() {
            return self.send_datagram(data, message, cx);
        }
        self.shortcuts.close_outgoing(cx);
        let push = match message.flags & (MSG_MORE | MSG_OOB) {
            0 => Push::Soon,
            MSG_MORE => Push::WithMore,
            _ => Push::Urgent,
        };
        if let Some(loan) = loan_of(data, message, cx).filter(|loan| !loan.is_empty()) {
            let sent = network(cx).act(cx, |stack| stack.write(self.id, loan.len(), push, Bytes::Lent(loan)))?;
            data.skip(sent);
            return Ok(sent);
        }
        let (length, mut fault) = (data.remaining(), None);
        let mut source = |space: &mut [u8]| data.read(space).inspect_err(|&error| fault = Some(error)).unwrap_or(0);
        let outcome = network(cx).act(cx, |stack| stack.write(self.id, length, push, Bytes::Copied(&mut source)));
        unless_faulted(outcome, fault)
    }

    fn receive(&self, room: &mut Sink, message: &mut Incoming, cx: &Context) -> Result<usize> {
        if !self.common.is_stream() {
            return self.receive_datagram(room, message, cx);
        }
        self.shortcuts.close_incoming(cx);
        let (length, mut fault) = (room.remaining(), None);
        let mut sink = |piece: &[u8]| {
            if message.flags & MSG_TRUNC != 0 {
                room.skip(piece.len());
                return piece.len();
            }
            room.write(piece).inspect_err(|&error| fault = Some(error)).unwrap_or(0)
        };
        let outcome = network(cx).act(cx, |stack| stack.read(self.id, length, message.peeks(), &mut sink));
        self.shortcuts.note_read(self.id, outcome.is_ok(), cx);
        unless_faulted(outcome, fault)
    }

    fn send_in_parallel(&self, data: &mut Source, cx: &Transfer) -> Option<usize> {
        self.shortcuts.send(data, cx)
    }

    fn receive_in_parallel(&self, room: &mut Sink, cx: &Transfer) -> Option<Result<usize>> {
        self.shortcuts.receive(room, cx)
    }

    fn receive_urgent(&self, room: &mut Sink, message: &mut Incoming, cx: &Context) -> Result<usize> {
        if !self.common.is_stream() {
            return Err(Errno::EOPNOTSUPP);
        }
        let byte = network(cx).look(cx, |stack| stack.take_urgent_byte(self.id, message.peeks()))?;
        message.outcome = byte.map_or(0, |_| MSG_OOB);
        message.take_datagram(byte.as_slice(), room)
    }

    fn receive_failure(&self, room: &mut Sink, message: &mut Incoming, cx: &Context) -> Result<usize> {
        self.receive_bounced(room, message, cx)
    }

    fn is_at_mark(&self, cx: &Context) -> bool {
        network(cx).look(cx, |stack| stack.is_at_mark(self.id))
    }

    fn readiness(&self, cx: &Context) -> Events {
        let more = if self.shortcuts.unread(cx) == 0 { 0 } else { POLLIN };
        network::widen(network(cx).look(cx, |stack| stack.poll(self.id)) | more)
    }

    fn unread(&self, cx: &Context) -> Result<usize> {
        Ok(network(cx).look(cx, |stack| stack.unread(self.id))? + self.shortcuts.unread(cx))
    }

    fn undelivered(&self, cx: &Context) -> usize {
        network(cx).look(cx, |stack| stack.info(self.id)).queued
    }

    fn unsent(&self, cx: &Context) -> Result<usize> {
        self.common.is_stream().then(|| network(cx).look(cx, |stack| stack.info(self.id)).unsent).ok_or(Errno::ENOTTY)
    }

    fn option(&self, name: Name, cx: &Context) -> Result<Vec<u8>> {
        self.live_option(name, cx)
    }

    fn set_option(&self, name: Name, value: &[u8], cx: &Context) -> Result<()> {
        self.shortcuts.close(cx);
        self.apply_option(name, value, cx)
    }

    fn close(self: Rc<Self>, cx: &Context) {
        match self.common.settings.linger() {
            Some(time @ 1..) => sched::defer(cx, move |cx| {
                self.linger(time, cx);
                self.forget(cx);
            }),
            _ => self.forget(cx),
        }
    }
}

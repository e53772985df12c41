//! TCP and UDP sockets: Linux's structures and flags, over `libos-net`.

pub mod address;
mod datagram;
mod multicast;
mod network;
mod options;

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;
use core::net::{Ipv4Addr, SocketAddr};

use libos_net::{Bytes, Error, Family, Loan, Protocol, Push, SocketId, Stack, events};
use linux_raw_sys::general::{CAP_NET_BIND_SERVICE, POLLERR, POLLHUP, POLLIN, POLLOUT, POLLPRI};
use linux_raw_sys::net::{AF_INET, AF_UNSPEC, MSG_MORE, MSG_OOB, MSG_TRUNC, SOCK_DGRAM, SOCK_RAW, SOCK_STREAM};
use linux_raw_sys::net::{SOL_TCP, SOL_UDP};

pub use network::{Listed, Network, flush, list, network, receive_if_busy, start};

use super::options::Name;
use super::socket::{Common, Incoming, Outgoing, Patience, Socket, family_of};
use crate::user::{Sink, Source};
use crate::wait::Events;
use crate::{Errno, Result, kernel, task, time};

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
}

/// Tells a copy that faulted before it moved anything from one that had nothing to move.
fn unless_faulted(outcome: libos_net::Result<usize>, fault: Option<Errno>) -> Result<usize> {
    match (outcome?, fault) {
        (0, Some(error)) => Err(error),
        (length, _) => Ok(length),
    }
}

impl Inet {
    pub fn new(family: u32, kind: u32, protocol: u32) -> Result<Rc<Self>> {
        let (number, transport) = match (kind, protocol) {
            (SOCK_STREAM, 0 | SOL_TCP) => (SOL_TCP, Protocol::Tcp),
            (SOCK_DGRAM, 0 | SOL_UDP) => (SOL_UDP, Protocol::Udp),
            (SOCK_STREAM | SOCK_DGRAM, _) => return Err(Errno::EPROTONOSUPPORT),
            (SOCK_RAW, _) => return Err(Errno::EPERM),
            _ => return Err(Errno::ESOCKTNOSUPPORT),
        };
        let id = network().look(|stack| stack.open(if family == AF_INET { Family::V4 } else { Family::V6 }, transport));
        Ok(Self::adopt(Common::new(family, kind, number), id))
    }

    fn adopt(common: Common, id: SocketId) -> Rc<Self> {
        let socket = Rc::new(Self { common, id, multicast: Cell::default(), corked: Cell::default() });
        network().direct_events(id, Some(socket.clone()));
        socket
    }

    /// Tells the owner of the one thing that it should see to first.
    #[cold]
    fn signal(&self, stack: &mut Stack, news: u32) {
        let (signals, ready) = (&self.common.signals, stack.poll(self.id));
        if news & events::RDBAND != 0 {
            signals.wake(POLLPRI);
        }
        match news & events::ALL {
            events::SHUT => {}
            events::ERR => signals.wake(POLLERR),
            events::ALL => {
                let first = [POLLERR, POLLHUP, POLLIN, POLLOUT].into_iter().find(|event| ready & event != 0);
                first.into_iter().for_each(|event| signals.wake(event));
            }
            _ => {
                if news & ready & POLLIN != 0 {
                    signals.wake(POLLIN);
                }
                if news & ready & POLLOUT != 0 {
                    self.common.signal_room();
                }
            }
        }
    }

    /// An IPv6 datagram socket takes IPv4's addresses too.
    fn peer(&self, bytes: &[u8]) -> Result<SocketAddr> {
        let foreign = !self.common.is_stream() && family_of(bytes)? == AF_INET;
        address::decode(if foreign { AF_INET } else { self.common.family }, bytes)
    }

    fn encode(&self, address: SocketAddr) -> Vec<u8> {
        address::encode(self.common.family, address)
    }

    fn linger(&self, time: time::Nanos) {
        if network().act(|stack| stack.unread(self.id) == Ok(0) && stack.shutdown(self.id, false, true).is_ok()) {
            _ = self
                .common
                .queue
                .retry(time::after(time), || if self.undelivered() == 0 { Ok(()) } else { Err(Errno::EAGAIN) });
        }
    }
}

/// What `sendfile` takes from the root image or from a volume's cache needs no copy.
fn loan_of(data: &Source, message: &Outgoing) -> Option<Loan> {
    let Some(buffer) = &message.buffer else { return data.next_within(kernel().machine.root).map(Loan::Lasting) };
    let bytes = data.next_within(buffer)?;
    let start = bytes.as_ptr().addr() - buffer.as_ptr().addr();
    Some(Loan::Shared(buffer.clone(), start..start + bytes.len()))
}

impl Socket for Inet {
    fn common(&self) -> &Common {
        &self.common
    }

    fn bind(&self, bytes: &[u8]) -> Result<()> {
        let address = match (self.common.family, bytes.first_chunk::<16>()) {
            // Old programs leave the family out.
            (AF_INET, Some(&[0, 0, high, low, 0, 0, 0, 0, ..])) => {
                (Ipv4Addr::UNSPECIFIED, u16::from_be_bytes([high, low])).into()
            }
            (family, _) => address::decode(family, bytes)?,
        };
        let is_privileged =
            (1..kernel().machine.launch.restrictions.first_unprivileged_port).contains(&address.port().into());
        if is_privileged && !task::credentials().can(CAP_NET_BIND_SERVICE) {
            return Err(Errno::EACCES);
        }
        Ok(network().look(|stack| stack.bind(self.id, address))?)
    }

    fn connect(&self, bytes: &[u8], patience: Patience) -> Result<()> {
        if family_of(bytes)? == AF_UNSPEC {
            network().act(|stack| stack.disconnect(self.id));
            return Ok(());
        }
        let remote = self.peer(bytes)?;
        let attempt = || network().act(|stack| stack.connect(self.id, remote));
        match attempt() {
            Err(unfinished @ (Error::InProgress | Error::Already)) if patience != Patience::None => {
                let again =
                    || attempt().map_err(|error| if error == Error::Already { Errno::EAGAIN } else { error.into() });
                patience
                    .retry(&self.common.queue, again)
                    .map_err(|error| if error == Errno::EAGAIN { unfinished.into() } else { error })
            }
            outcome => Ok(outcome?),
        }
    }

    fn listen(&self, backlog: usize) -> Result<()> {
        Ok(network().look(|stack| stack.listen(self.id, backlog))?)
    }

    fn accept(&self) -> Result<(Rc<dyn Socket>, Vec<u8>)> {
        let (id, peer) = network().look(|stack| stack.accept(self.id))?;
        Ok((Self::adopt(self.common.inherit(), id), self.encode(peer)))
    }

    fn shutdown(&self, reading: bool, writing: bool) -> Result<()> {
        Ok(network().act(|stack| stack.shutdown(self.id, reading, writing))?)
    }

    fn name(&self) -> Vec<u8> {
        self.encode(network().look(|stack| stack.local_address(self.id)))
    }

    fn peer_name(&self) -> Result<Vec<u8>> {
        Ok(self.encode(network().look(|stack| stack.peer_address(self.id))?))
    }

    fn send(&self, data: &mut Source, message: &mut Outgoing) -> Result<usize> {
        if !self.common.is_stream() {
            return self.send_datagram(data, message);
        }
        let push = match message.flags & (MSG_MORE | MSG_OOB) {
            0 => Push::Soon,
            MSG_MORE => Push::WithMore,
            _ => Push::Urgent,
        };
        if let Some(loan) = loan_of(data, message).filter(|loan| !loan.is_empty()) {
            let sent = network().act(|stack| stack.write(self.id, loan.len(), push, Bytes::Lent(loan)))?;
            data.skip(sent);
            return Ok(sent);
        }
        let (length, mut fault) = (data.remaining(), None);
        let mut source = |space: &mut [u8]| data.read(space).inspect_err(|&error| fault = Some(error)).unwrap_or(0);
        let outcome = network().act(|stack| stack.write(self.id, length, push, Bytes::Copied(&mut source)));
        unless_faulted(outcome, fault)
    }

    fn receive(&self, room: &mut Sink, message: &mut Incoming) -> Result<usize> {
        if !self.common.is_stream() {
            return self.receive_datagram(room, message);
        }
        let (length, mut fault) = (room.remaining(), None);
        let mut sink = |piece: &[u8]| {
            if message.flags & MSG_TRUNC != 0 {
                room.skip(piece.len());
                return piece.len();
            }
            room.write(piece).inspect_err(|&error| fault = Some(error)).unwrap_or(0)
        };
        let outcome = network().act(|stack| stack.read(self.id, length, message.peeks(), &mut sink));
        unless_faulted(outcome, fault)
    }

    fn receive_urgent(&self, room: &mut Sink, message: &mut Incoming) -> Result<usize> {
        if !self.common.is_stream() {
            return Err(Errno::EOPNOTSUPP);
        }
        let byte = network().look(|stack| stack.take_urgent_byte(self.id, message.peeks()))?;
        message.outcome = byte.map_or(0, |_| MSG_OOB);
        message.take_datagram(byte.as_slice(), room)
    }

    fn receive_failure(&self, room: &mut Sink, message: &mut Incoming) -> Result<usize> {
        self.receive_bounced(room, message)
    }

    fn is_at_mark(&self) -> bool {
        network().look(|stack| stack.is_at_mark(self.id))
    }

    fn readiness(&self) -> Events {
        network::widen(network().look(|stack| stack.poll(self.id)))
    }

    fn unread(&self) -> Result<usize> {
        Ok(network().look(|stack| stack.unread(self.id))?)
    }

    fn undelivered(&self) -> usize {
        network().look(|stack| stack.info(self.id)).queued
    }

    fn unsent(&self) -> Result<usize> {
        self.common.is_stream().then(|| network().look(|stack| stack.info(self.id)).unsent).ok_or(Errno::ENOTTY)
    }

    fn option(&self, name: Name) -> Result<Vec<u8>> {
        self.live_option(name)
    }

    fn set_option(&self, name: Name, value: &[u8]) -> Result<()> {
        self.apply_option(name, value)
    }

    fn close(&self) {
        if let Some(time @ 1..) = self.common.settings.linger() {
            self.linger(time);
        }
        network().direct_events(self.id, None);
        network().act(|stack| stack.close(self.id));
    }
}

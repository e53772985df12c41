//! UDP.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};

use smoltcp::wire::{IpProtocol, UdpPacket};

use crate::events::{ALL, HUP, IN, OUT, RDHUP};
use crate::link::{Envelope, Packet, Problem, Transport};
use crate::sockets::{Protocol, Role};
use crate::stack::{Ends, SocketId, Stack};
use crate::{Error, Result, field, icmp};

const HEADER: usize = 8;
const RECEIVE_BUFFER: usize = 212_992;
/// What a queued datagram costs beyond its bytes.
const OVERHEAD: usize = 256;

#[derive(Clone, Debug)]
pub struct Datagram {
    pub source: SocketAddr,
    pub destination: IpAddr,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub bytes: Vec<u8>,
}

/// What one datagram may have differently from its socket.
#[derive(Clone, Copy, Debug, Default)]
pub struct Overrides {
    /// One of our addresses.
    pub source: Option<IpAddr>,
    pub hop_limit: Option<u8>,
    pub traffic_class: Option<u8>,
}

#[derive(Default)]
pub struct Datagrams {
    pub peer: Option<SocketAddr>,
    pub queue: VecDeque<Datagram>,
    pub charged: usize,
    reading_shut: bool,
    writing_shut: bool,
}

impl Datagrams {
    /// As on Linux, it takes effect even when it fails.
    pub fn shutdown(&mut self, reading: bool, writing: bool) -> Result<()> {
        self.reading_shut |= reading;
        self.writing_shut |= writing;
        self.peer.map(drop).ok_or(Error::NotConnected)
    }

    pub fn poll(&self) -> u32 {
        match (self.reading_shut, self.writing_shut) {
            (true, true) => OUT | IN | RDHUP | HUP,
            (true, false) => OUT | IN | RDHUP,
            _ if self.queue.is_empty() => OUT,
            _ => OUT | IN,
        }
    }
}

impl Stack {
    fn datagrams(&mut self, id: SocketId) -> Result<&mut Datagrams> {
        match &mut self.sockets[id.0].role {
            Role::Datagrams(datagrams) => Ok(datagrams),
            _ => Err(Error::NotSupported),
        }
    }

    /// Also gives the socket a port if it has none.
    fn route_datagram(&mut self, id: SocketId, remote: SocketAddr) -> Result<Ends> {
        if !self.sockets[id.0].holds_port {
            self.take_port(id, self.sockets[id.0].bound, None)?;
        }
        let ends = self.route(id, remote)?;
        if self.link.is_broadcast(remote.ip()) && !self.options(id).broadcast { Err(Error::Denied) } else { Ok(ends) }
    }

    pub(crate) fn connect_datagrams(&mut self, id: SocketId, remote: SocketAddr) -> Result<()> {
        let ends = self.route_datagram(id, remote)?;
        self.sockets[id.0].local = ends.local;
        self.datagrams(id)?.peer = Some(ends.remote);
        Ok(())
    }

    pub fn send_datagram(
        &mut self,
        id: SocketId,
        to: Option<SocketAddr>,
        overrides: Overrides,
        bytes: &[u8],
    ) -> Result<()> {
        if to.is_some_and(|to| to.port() == 0) {
            return Err(Error::Invalid);
        }
        let remote = to.or(self.datagrams(id)?.peer).ok_or(Error::NoDestination)?;
        let Ends { local, remote } = self.route_datagram(id, remote)?;
        let source = overrides.source.filter(|it| !it.is_unspecified()).unwrap_or(local.ip());
        if source.is_ipv4() != remote.is_ipv4() || !self.link.is_local(source) {
            return Err(Error::Invalid);
        }
        let length = HEADER + bytes.len();
        if length > if remote.is_ipv4() { 65515 } else { 65535 } {
            return Err(Error::TooLong);
        }
        if let Some(error) = self.take_error(id) {
            return Err(error);
        }
        if self.datagrams(id)?.writing_shut {
            return Err(Error::BrokenPipe);
        }

        let mut packet = UdpPacket::new_unchecked(self.link.payload(length));
        packet.set_src_port(local.port());
        packet.set_dst_port(remote.port());
        packet.set_len(field(length));
        packet.set_checksum(0);
        packet.payload_mut().copy_from_slice(bytes);
        let mut envelope = Envelope::new(source, remote.ip(), IpProtocol::Udp).with(self.options(id));
        envelope.hop_limit = overrides.hop_limit.unwrap_or(envelope.hop_limit);
        envelope.traffic_class = overrides.traffic_class.unwrap_or(envelope.traffic_class);
        self.link.send(&envelope, length, Transport::Udp);
        self.run_loopback();
        Ok(())
    }

    /// `None` if there is none and reading is shut down.
    pub fn take_datagram(&mut self, id: SocketId, peek: bool) -> Result<Option<Datagram>> {
        if let Some(error) = self.take_error(id) {
            return Err(error);
        }
        let datagrams = self.datagrams(id)?;
        let Some(datagram) = (if peek { datagrams.queue.front().cloned() } else { datagrams.queue.pop_front() }) else {
            return if datagrams.reading_shut { Ok(None) } else { Err(Error::WouldBlock) };
        };
        if !peek {
            datagrams.charged -= datagram.bytes.len() + OVERHEAD;
            self.pool.refund(datagram.bytes.len() + OVERHEAD);
        }
        Ok(Some(datagram))
    }

    pub(crate) fn receive_datagram(&mut self, packet: &Packet) -> Option<()> {
        let Envelope { source, destination, hop_limit, traffic_class, .. } = packet.envelope;
        let udp = UdpPacket::new_checked(&*packet.payload).ok()?;
        if !(udp.checksum() == 0 && source.is_ipv4() || packet.is_intact(udp.len().into())) {
            return None;
        }
        let source = SocketAddr::new(source, udp.src_port());
        let ends = Ends { local: SocketAddr::new(destination, udp.dst_port()), remote: source };
        let datagram = || Datagram { source, destination, hop_limit, traffic_class, bytes: udp.payload().to_vec() };
        if self.link.is_group(destination) {
            for (_, id) in self.takers(Protocol::Udp, &ends).collect::<Vec<_>>() {
                self.queue_datagram(id, datagram());
            }
        } else if let Some(id) = self.best_taker(Protocol::Udp, &ends) {
            self.queue_datagram(id, datagram());
        } else {
            icmp::refuse(&mut self.link, packet);
        }
        Some(())
    }

    fn queue_datagram(&mut self, id: SocketId, datagram: Datagram) {
        let limit = if self.pool.is_spent() { 0 } else { self.options(id).receive_buffer.unwrap_or(RECEIVE_BUFFER) };
        let cost = datagram.bytes.len() + OVERHEAD;
        if let Ok(datagrams) = self.datagrams(id)
            && datagrams.charged <= limit
        {
            datagrams.charged += cost;
            datagrams.queue.push_back(datagram);
            self.pool.charge(cost);
            self.events.push_back((id, IN));
        }
    }

    /// As on Linux, only a connected socket hears of it, and only of a closed port.
    pub(crate) fn bounce_datagram(&mut self, ends: &Ends, problem: Problem) {
        if let Problem::Failed(Error::Refused) = problem
            && let Some(id) = self.best_taker(Protocol::Udp, ends)
            && self.peer_address(id).is_ok()
        {
            self.sockets[id.0].error = Some(Error::Refused);
            self.events.push_back((id, ALL));
        }
    }
}

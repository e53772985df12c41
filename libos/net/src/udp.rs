//! UDP.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};

use smoltcp::wire::{IpProtocol, UdpPacket};

use crate::events::{ERR, HUP, IN, OUT, RDHUP};
use crate::link::{IpHeader, Packet, Transport, header_length};
use crate::sockets::{Protocol, Role};
use crate::stack::{Ends, SocketId, Stack};
use crate::{Error, Failure, MtuDiscovery, Result, Via, field, icmp};

const HEADER: usize = 8;
const RECEIVE_BUFFER: usize = 212_992;
/// What a queued datagram costs beyond its bytes.
const OVERHEAD: usize = 256;

#[derive(Clone, Debug)]
pub struct Datagram {
    pub source: SocketAddr,
    pub destination: IpAddr,
    /// Our address for an answer, which is the destination unless that is a group.
    pub local: IpAddr,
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
    /// The interface, if it goes to a group.
    pub via: Option<Via>,
    pub dont_route: bool,
}

#[derive(Default)]
pub struct Datagrams {
    pub peer: Option<SocketAddr>,
    pub queue: VecDeque<Datagram>,
    pub failures: VecDeque<Failure>,
    /// For both queues.
    pub charged: usize,
    pub drops: u64,
    pub groups: Vec<(Via, IpAddr)>,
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
        let ready = match (self.reading_shut, self.writing_shut) {
            (true, true) => OUT | IN | RDHUP | HUP,
            (true, false) => OUT | IN | RDHUP,
            _ if self.queue.is_empty() => OUT,
            _ => OUT | IN,
        };
        ready | if self.failures.is_empty() { 0 } else { ERR }
    }
}

impl Stack {
    pub(crate) fn datagrams(&mut self, id: SocketId) -> Result<&mut Datagrams> {
        match &mut self.sockets[id.0].role {
            Role::Datagrams(datagrams) => Ok(datagrams),
            _ => Err(Error::NotSupported),
        }
    }

    /// Also gives the socket a port if it has none.
    fn route_datagram(&mut self, id: SocketId, remote: SocketAddr, via: Option<Via>) -> Result<Ends> {
        if !self.sockets[id.0].holds_port {
            self.take_port(id, self.sockets[id.0].bound, None)?;
        }
        let ends = self.route(id, remote, via)?;
        if self.link.is_broadcast(remote.ip()) && !self.options(id).broadcast { Err(Error::Denied) } else { Ok(ends) }
    }

    pub(crate) fn connect_datagrams(&mut self, id: SocketId, remote: SocketAddr) -> Result<()> {
        let ends = self.route_datagram(id, remote, None)?;
        if !self.link.is_group(self.local_address(id).ip()) {
            self.sockets[id.0].local = ends.local;
        }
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
        let Ends { local, remote } = self.route_datagram(id, remote, overrides.via)?;
        if overrides.dont_route && remote.is_ipv4() && self.link.needs_gateway(remote.ip()) {
            return Err(Error::NetworkUnreachable);
        }
        let source = overrides.source.filter(|it| !it.is_unspecified()).unwrap_or(local.ip());
        if source.is_ipv4() != remote.is_ipv4() || !self.link.is_local(source) {
            return Err(Error::Invalid);
        }
        let length = HEADER + bytes.len();
        self.check_length(id, remote, length)?;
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
        let mut ip_header = IpHeader::new(source, remote.ip(), IpProtocol::Udp).with(self.options(id));
        ip_header.hop_limit = overrides.hop_limit.unwrap_or(ip_header.hop_limit);
        ip_header.traffic_class = overrides.traffic_class.unwrap_or(ip_header.traffic_class);
        self.link.send(&ip_header, length, Transport::Udp);
        self.run_loopback();
        Ok(())
    }

    fn check_length(&mut self, id: SocketId, destination: SocketAddr, length: usize) -> Result<()> {
        let ip = destination.ip();
        let longest = match self.options(id).mtu_discovery.of(ip) {
            MtuDiscovery::Do => self.link.path_mtu(ip) - header_length(ip),
            MtuDiscovery::Probe => self.link.mtu(ip) - header_length(ip),
            _ if ip.is_ipv4() => 65515,
            _ => 65535,
        };
        if length <= longest {
            return Ok(());
        }
        let (error, mtu) = (Error::TooLong, self.link.path_mtu(ip));
        self.queue_failure(id, Failure { error, destination, report: None, mtu, bytes: Vec::new() });
        Err(error)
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
            self.refund(id, &datagram.bytes);
        }
        Ok(Some(datagram))
    }

    pub(crate) fn receive_datagram(&mut self, packet: &Packet) -> Option<()> {
        let IpHeader { source, destination, hop_limit, traffic_class, .. } = packet.ip_header;
        let udp = UdpPacket::new_checked(&*packet.payload).ok()?;
        if !(udp.checksum() == 0 && source.is_ipv4() || packet.is_intact(udp.len().into())) {
            return None;
        }
        let source = SocketAddr::new(source, udp.src_port());
        let ends = Ends { local: SocketAddr::new(destination, udp.dst_port()), remote: source };
        let datagram =
            |local| Datagram { source, destination, local, hop_limit, traffic_class, bytes: udp.payload().to_vec() };
        if self.link.is_group(destination) {
            let (via, local) = (Via::of(source.ip()), self.link.source_for(source.ip()));
            let local = local.or_else(|_| self.link.source_for(destination)).unwrap_or(destination);
            let hearers = self.candidates(Protocol::Udp, &ends).filter(|&(_, id)| self.hears(id, via, destination));
            for (_, id) in hearers.collect::<Vec<_>>() {
                self.queue_datagram(id, datagram(local));
            }
        } else if let Some(id) = self.best_candidate(Protocol::Udp, &ends) {
            self.queue_datagram(id, datagram(destination));
        } else {
            icmp::refuse(&mut self.link, packet);
        }
        Some(())
    }

    fn queue_datagram(&mut self, id: SocketId, datagram: Datagram) {
        if let Some(datagrams) = self.charge(id, &datagram.bytes) {
            datagrams.queue.push_back(datagram);
            self.events.push_back((id, IN));
        } else if let Ok(datagrams) = self.datagrams(id) {
            datagrams.drops += 1;
        }
    }

    /// Takes room in the socket's buffer for something that is about to be queued. `None` if it has none.
    pub(crate) fn charge(&mut self, id: SocketId, bytes: &[u8]) -> Option<&mut Datagrams> {
        let limit = if self.pool.is_spent() { 0 } else { self.options(id).receive_buffer.unwrap_or(RECEIVE_BUFFER) };
        match &mut self.sockets[id.0].role {
            Role::Datagrams(datagrams) if datagrams.charged <= limit => {
                datagrams.charged += bytes.len() + OVERHEAD;
                self.pool.charge(bytes.len() + OVERHEAD);
                Some(datagrams)
            }
            _ => None,
        }
    }

    pub(crate) fn refund(&mut self, id: SocketId, bytes: &[u8]) {
        if let Ok(datagrams) = self.datagrams(id) {
            datagrams.charged -= bytes.len() + OVERHEAD;
            self.pool.refund(bytes.len() + OVERHEAD);
        }
    }
}

//! What UDP, ping and raw sockets share: their queue, their routing, and the checks on what they send.

use alloc::collections::VecDeque;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};

use smoltcp::wire::IpProtocol;

use crate::events::{ERR, HUP, IN, OUT, RDHUP};
use crate::link::{IpHeader, header_length};
use crate::sockets::{Protocol, Role};
use crate::stack::{Ends, SocketId, Stack};
use crate::{Error, Failure, MtuDiscovery, Result, Time, Via, icmp, raw, udp};

const RECEIVE_BUFFER: usize = 212_992;
/// What a queued datagram costs beyond its bytes.
const OVERHEAD: usize = 256;
/// The most datagrams that one call sends.
const MOST_SEGMENTS: usize = 128;

#[derive(Clone, Debug)]
pub struct Datagram {
    pub source: SocketAddr,
    pub destination: IpAddr,
    /// Our address for an answer, which is the destination unless that is a group.
    pub local: IpAddr,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub arrived: Time,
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
    /// Unless it is 0, UDP sends the bytes as several datagrams of this length.
    pub segment: usize,
}

/// Says how many of a packet's bytes to keep. With none, the packet is dropped.
pub type Filter = Rc<dyn Fn(&[u8]) -> usize>;

/// The options that no TCP socket has.
#[derive(Clone, Default)]
pub struct DatagramOptions {
    pub filter: Option<Filter>,
    /// What a raw socket sends starts with its IP header.
    pub header_included: bool,
    /// Where a raw IPv6 socket's packets have their checksum, which is then written and verified.
    pub checksum_offset: Option<usize>,
    /// A bit for each type of ICMP message that a raw socket doesn't want.
    pub blocked_types: [u32; 8],
}

#[derive(Default)]
pub struct Datagrams {
    pub protocol: Protocol,
    pub options: DatagramOptions,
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
    pub fn new(protocol: Protocol) -> Self {
        Self { protocol, ..Self::default() }
    }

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

    pub fn set_datagram_options(&mut self, id: SocketId, options: DatagramOptions) -> Result<()> {
        self.datagrams(id).map(|datagrams| datagrams.options = options)
    }

    /// Also gives the socket a port if it needs one.
    fn route_datagram(&mut self, id: SocketId, remote: SocketAddr, via: Option<Via>) -> Result<Ends> {
        let socket = &self.sockets[id.0];
        if socket.protocol() != Protocol::Udp && remote.is_ipv4() != socket.local.is_ipv4() {
            return Err(Error::Invalid);
        }
        if !socket.holds_port && !socket.is_raw() {
            self.take_port(id, socket.bound, None)?;
        }
        let ends = self.route(id, remote, via)?;
        if self.link.is_broadcast(remote.ip()) && !self.options(id).broadcast { Err(Error::Denied) } else { Ok(ends) }
    }

    pub(crate) fn connect_datagrams(&mut self, id: SocketId, remote: SocketAddr) -> Result<()> {
        let ends = self.route_datagram(id, remote, None)?;
        if !self.link.is_group(self.local_address(id).ip()) {
            self.sockets[id.0].local.set_ip(ends.local.ip());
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
        let protocol = self.sockets[id.0].protocol();
        let is_valid = match protocol {
            Protocol::Udp => to.is_none_or(|to| to.port() != 0),
            Protocol::Ping => raw::is_echo_request(self.local_address(id).ip(), bytes),
            _ => true,
        };
        if !is_valid {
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
        let (number, header) = match protocol {
            Protocol::Ping => (icmp::protocol(source), 0),
            Protocol::Raw(number) => (number.into(), 0),
            _ => (IpProtocol::Udp, udp::HEADER),
        };
        let is_whole = self.datagrams(id)?.options.header_included;
        let is_cut = protocol == Protocol::Udp && (1..bytes.len()).contains(&overrides.segment);
        let longest = if is_cut { overrides.segment } else { bytes.len() };
        self.check_length(id, remote, header + longest, is_whole)?;
        if is_cut && bytes.len() > MOST_SEGMENTS * longest {
            return Err(Error::Invalid);
        }
        if is_cut && header_length(source) + header + longest > self.link.path_mtu(remote.ip()) {
            return Err(Error::TooLong);
        }
        // A raw or ping socket hears of an error only when it receives.
        if let Some(error) = self.sockets[id.0].error.take_if(|_| protocol == Protocol::Udp) {
            return Err(error);
        }
        if protocol == Protocol::Udp && self.datagrams(id)?.writing_shut {
            return Err(Error::BrokenPipe);
        }

        let mut ip_header = IpHeader::new(source, remote.ip(), number).with(self.options(id));
        ip_header.hop_limit = overrides.hop_limit.unwrap_or(ip_header.hop_limit);
        ip_header.traffic_class = overrides.traffic_class.unwrap_or(ip_header.traffic_class);
        match protocol {
            Protocol::Ping => raw::send_echo_request(&mut self.link, &ip_header, local.port(), bytes),
            Protocol::Raw(_) if is_whole => self.link.send_whole(&ip_header, bytes)?,
            Protocol::Raw(_) => {
                let checksum_offset = self.datagrams(id)?.options.checksum_offset;
                raw::send(&mut self.link, &ip_header, checksum_offset, bytes)?;
            }
            _ => (0..bytes.len().max(1)).step_by(longest.max(1)).for_each(|start| {
                let part = &bytes[start..bytes.len().min(start + longest)];
                udp::send(&mut self.link, &ip_header, [local.port(), remote.port()], part);
            }),
        }
        self.run_loopback();
        Ok(())
    }

    /// `is_whole` says that the length includes the IP header. Such a packet is never cut up.
    fn check_length(&mut self, id: SocketId, destination: SocketAddr, length: usize, is_whole: bool) -> Result<()> {
        let ip = destination.ip();
        let longest = match self.options(id).mtu_discovery.of(ip) {
            _ if is_whole => self.link.mtu(ip),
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

    /// Queues a copy of `bytes` without their first `header`, which only the socket's filter sees.
    pub(crate) fn queue_datagram(
        &mut self,
        id: SocketId,
        ip_header: &IpHeader,
        port: u16,
        bytes: &[u8],
        header: usize,
    ) {
        let IpHeader { source, destination, hop_limit, traffic_class, .. } = *ip_header;
        let local = if self.link.is_group(destination) {
            self.link.source_for(source).or_else(|_| self.link.source_for(destination)).unwrap_or(destination)
        } else {
            destination
        };
        let (source, arrived) = (SocketAddr::new(source, port), self.link.now);
        let filter = self.datagrams(id).ok().and_then(|datagrams| datagrams.options.filter.as_ref());
        let kept = filter.map_or(usize::MAX, |filter| filter(bytes));
        let bytes = &bytes[header..kept.clamp(header, bytes.len())];
        if kept != 0
            && let Some(datagrams) = self.charge(id, bytes)
        {
            let bytes = bytes.to_vec();
            datagrams.queue.push_back(Datagram {
                source,
                destination,
                local,
                hop_limit,
                traffic_class,
                arrived,
                bytes,
            });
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

//! Everything below TCP and UDP: addresses, routes, loopback, IP and Ethernet.

mod capture;
mod flow;
mod fragments;
mod groups;
mod input;
mod neighbours;
mod output;
mod paths;
mod port;

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::vec;
use alloc::vec::Vec;
use core::cmp::Reverse;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV4};

use smoltcp::wire::{IpCidr, IpProtocol, Ipv4Packet, checksum};

use crate::{Error, Marks, MtuDiscovery, Options, Result, Time};
pub use capture::Captured;
pub use flow::flow_of;
pub use input::{Packet, quoted};
pub use neighbours::Neighbour;
pub use output::Transport;

/// The bytes of `struct virtio_net_hdr`.
pub const OFFLOAD_HEADER: usize = 10;
const ETHERNET_HEADER: usize = 14;
const IPV4_HEADER: usize = 20;
const IPV6_HEADER: usize = 40;
const FRAGMENT_HEADER: usize = 8;
const HEADROOM: usize = 128;
const LONGEST_PAYLOAD: usize = 65535;
const LOOPBACK_MTU: usize = 65535;
/// The room that reading a frame needs.
pub const LONGEST_FRAME: usize = HEADROOM + LONGEST_PAYLOAD;

pub trait Device {
    /// May drop the frame.
    fn transmit(&mut self, frame: &[u8]);
}

/// One of the two interfaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Via {
    Loopback,
    Ethernet,
}

impl Via {
    /// The one that carries packets from this address.
    pub fn of(source: IpAddr) -> Self {
        if source.is_loopback() { Self::Loopback } else { Self::Ethernet }
    }
}

/// What has crossed an interface in one direction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub packets: u64,
    pub bytes: u64,
}

impl Traffic {
    fn count(&mut self, bytes: usize) {
        self.packets += 1;
        self.bytes += bytes as u64;
    }
}

/// One of our addresses, and the length of its network's prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet {
    pub address: IpAddr,
    pub prefix: u8,
}

impl Subnet {
    pub fn contains(&self, address: IpAddr) -> bool {
        IpCidr::new(self.address.into(), self.prefix).contains_addr(&address.into())
    }

    pub fn broadcast(&self) -> Option<Ipv4Addr> {
        match self.address {
            IpAddr::V4(address) if self.prefix < 31 => Some((address.to_bits() | u32::MAX >> self.prefix).into()),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Interface {
    pub mac: [u8; 6],
    pub mtu: usize,
    /// Frames start with a virtio header, may be 64 KiB long, and may lack checksums.
    pub offloads: bool,
    pub subnets: Vec<Subnet>,
    pub gateways: Vec<IpAddr>,
    /// Networks, each with its gateway unless it is on the link. Among equal prefixes the first wins, also over a subnet.
    pub routes: Vec<(Subnet, Option<IpAddr>)>,
    /// Neighbours whose MAC is known without asking.
    pub neighbours: Vec<(IpAddr, [u8; 6])>,
    /// Nobody on the link can remember another MAC for these addresses.
    pub is_new: bool,
    /// Where the network server takes [notices](crate::Notice) of the connections that it makes from that address.
    pub proxy: Option<SocketAddrV4>,
    /// The network server is at the link's other end, and the two exchange [messages](crate::Message).
    pub has_router: bool,
    /// Other guests have the same addresses and loopback, in a [pod](crate::pod).
    pub is_shared: bool,
    /// They are a network namespace's, where the server must [claim](crate::claims) each port that is bound.
    pub claims_ports: bool,
}

/// What an IP header says.
#[derive(Clone, Copy, Debug)]
pub struct IpHeader {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: IpProtocol,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub dont_fragment: bool,
    /// Of an IPv4 packet that has arrived.
    pub identifier: u16,
    /// Sent to a group, it also goes to our own members.
    pub loops: bool,
}

impl IpHeader {
    pub fn new(source: IpAddr, destination: IpAddr, protocol: IpProtocol) -> Self {
        let (hop_limit, traffic_class, identifier) = (64, 0, 0);
        Self { source, destination, protocol, hop_limit, traffic_class, dont_fragment: false, identifier, loops: false }
    }

    pub fn with(self, options: &Options) -> Self {
        let hop_limit = if self.destination.is_multicast() { options.multicast_hop_limit } else { options.hop_limit };
        let dont_fragment = match options.mtu_discovery.of(self.destination) {
            MtuDiscovery::Dont => false,
            MtuDiscovery::Want => self.protocol == IpProtocol::Tcp,
            MtuDiscovery::Do | MtuDiscovery::Probe => true,
        };
        let loops = options.multicast_loop.of(self.destination);
        let [hop_limit, traffic_class] = [hop_limit, options.traffic_class].map(|it| it.of(self.destination));
        Self { hop_limit, traffic_class, dont_fragment, loops, ..self }
    }

    /// As it would be before a payload of this length.
    pub fn encode(&self, length: usize) -> Vec<u8> {
        let (class, protocol) = (self.traffic_class, self.protocol.into());
        match (self.source, self.destination) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                let [[a, b], [c, d]] = [crate::field(IPV4_HEADER + length), self.identifier].map(u16::to_be_bytes);
                let start =
                    [0x45, class, a, b, c, d, u8::from(self.dont_fragment) << 6, 0, self.hop_limit, protocol, 0, 0];
                let mut header = [&start[..], &source.octets(), &destination.octets()].concat();
                Ipv4Packet::new_unchecked(&mut header).fill_checksum();
                header
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                let [a, b] = crate::field(length).to_be_bytes();
                let start = [0x60 | class >> 4, class << 4, 0, 0, a, b, protocol, self.hop_limit];
                [&start[..], &source.octets(), &destination.octets()].concat()
            }
            _ => unreachable!("both ends of a packet are of one family"),
        }
    }

    /// The checksum's share for the addresses. ICMP on IPv4 has none.
    fn pseudo_header(&self, length: usize) -> u16 {
        if self.protocol == IpProtocol::Icmp && self.source.is_ipv4() {
            return 0;
        }
        let length = crate::field(length).into();
        checksum::pseudo_header(&self.source.into(), &self.destination.into(), self.protocol, length)
    }

    fn sum(&self, payload: &[u8]) -> u16 {
        checksum::combine(&[self.pseudo_header(payload.len()), checksum::data(payload)])
    }
}

pub struct Link {
    pub now: Time,
    pub interface: Interface,
    pub loopback_subnets: Vec<Subnet>,
    /// Set in a router, which takes packets for any address, and sends all to its guest.
    pub guest_mac: Option<[u8; 6]>,
    /// For the next packet.
    pub marks: Marks,
    /// Such packets count as the loopback's.
    pub has_passed_on: bool,
    pub port: Option<port::Port>,
    pub neighbours: neighbours::Neighbours,
    fragments: fragments::Fragments,
    groups: groups::Groups,
    paths: paths::Paths,
    /// `Some` while there are packet sockets.
    pub capture: Option<capture::Capture>,
    /// Packets are built here, with the payload at [`HEADROOM`].
    frame: Vec<u8>,
    /// For the next packet that may be fragmented.
    identifier: u16,
    pub looped: VecDeque<Packet<'static>>,
    pub received: Traffic,
    pub sent: Traffic,
    pub sent_to_self: Traffic,
}

pub fn header_length(address: IpAddr) -> usize {
    if address.is_ipv4() { IPV4_HEADER } else { IPV6_HEADER }
}

fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local() || address.segments()[0] & 0xff0f == 0xff02)
}

impl Link {
    pub fn new(identifier: u16) -> Self {
        Self {
            now: 0,
            interface: Interface::default(),
            loopback_subnets: Vec::new(),
            guest_mac: None,
            marks: Marks::default(),
            has_passed_on: false,
            port: None,
            neighbours: neighbours::Neighbours::default(),
            fragments: fragments::Fragments::default(),
            groups: groups::Groups::default(),
            paths: paths::Paths::default(),
            capture: None,
            frame: Vec::new(),
            identifier,
            looped: VecDeque::new(),
            received: Traffic::default(),
            sent: Traffic::default(),
            sent_to_self: Traffic::default(),
        }
    }

    pub fn attach(&mut self, mut interface: Interface, device: Box<dyn Device>) {
        let [a, b, c, d, e, f] = interface.mac;
        let link_local = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f];
        interface.subnets.push(Subnet { address: link_local.into(), prefix: 64 });
        interface.mtu = interface.mtu.clamp(576, LOOPBACK_MTU);
        self.port = Some(port::Port::new(device, interface.has_router));
        self.interface = interface;
    }

    pub fn is_attached(&self) -> bool {
        self.port.is_some()
    }

    /// Where a transport builds what it will [`send`](Self::send).
    pub fn payload(&mut self, length: usize) -> &mut [u8] {
        if self.frame.len() < HEADROOM + length {
            self.frame = vec![0; (HEADROOM + length).next_power_of_two().clamp(2048, LONGEST_FRAME)];
        }
        &mut self.frame[HEADROOM..HEADROOM + length]
    }

    fn owns(&self, address: IpAddr) -> bool {
        self.interface.subnets.iter().any(|subnet| subnet.address == address)
            // As on Linux, the whole of an IPv4 network on the loopback is ours.
            || self.loopback_subnets.iter().any(|it| it.address == address || address.is_ipv4() && it.contains(address))
    }

    pub fn is_local(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.owns(address)
    }

    pub fn is_broadcast(&self, address: IpAddr) -> bool {
        let IpAddr::V4(address) = address else { return false };
        address.is_broadcast() || self.interface.subnets.iter().any(|subnet| subnet.broadcast() == Some(address))
    }

    /// Whether it names many hosts.
    pub fn is_group(&self, address: IpAddr) -> bool {
        address.is_multicast() || self.is_broadcast(address)
    }

    pub fn next_hop(&self, destination: IpAddr) -> Option<IpAddr> {
        if self.is_group(destination) {
            return Some(destination);
        }
        let own = self.interface.subnets.iter().map(|subnet| (*subnet, None));
        let routes = self.interface.routes.iter().copied().chain(own).filter(|(to, _)| to.contains(destination));
        if let Some((_, gateway)) = routes.min_by_key(|(to, _)| Reverse(to.prefix)) {
            return Some(gateway.unwrap_or(destination));
        }
        self.interface.gateways.iter().copied().find(|gateway| gateway.is_ipv4() == destination.is_ipv4())
    }

    pub fn needs_gateway(&self, destination: IpAddr) -> bool {
        !self.is_local(destination) && self.next_hop(destination) != Some(destination)
    }

    /// The address that packets to `destination` come from, unless a socket is bound to another.
    pub fn source_for(&self, destination: IpAddr) -> Result<IpAddr> {
        match destination {
            IpAddr::V4(address) if address.is_loopback() => return Ok(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(Ipv6Addr::LOCALHOST) => return Ok(destination),
            _ if self.owns(destination) => return Ok(destination),
            _ => {}
        }
        let hop = self.next_hop(destination).ok_or(Error::NetworkUnreachable)?;
        let candidates = self.interface.subnets.iter().filter(|it| it.address.is_ipv4() == destination.is_ipv4());
        let best =
            candidates.min_by_key(|it| (is_link_local(it.address) != is_link_local(destination), !it.contains(hop)));
        best.map(|subnet| subnet.address).ok_or(Error::NetworkUnreachable)
    }

    pub fn mtu(&self, destination: IpAddr) -> usize {
        // Without a device, a group can still be reached over loopback.
        if self.is_local(destination) || !self.is_attached() { LOOPBACK_MTU } else { self.interface.mtu }
    }

    pub fn deadline(&self) -> Time {
        self.neighbours.deadline
    }
}

//! The interfaces as programs see them: `lo` and `eth0`.

pub mod changes;
mod ioctl;

use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub use ioctl::ioctl;
use libos_net::{Neighbour, Subnet, Traffic, Via};

use super::Context;
use super::inet::network;
use crate::platform::convert::Integer;
use crate::{Errno, Result};

/// The interfaces' indexes.
pub const LOOPBACK: u32 = 1;
pub const ETHERNET: u32 = 2;

/// `IFF_UP`, `IFF_RUNNING` and `IFF_LOWER_UP`.
const WORKING: u32 = 0x1 | 0x40 | 0x1_0000;
const IFF_BROADCAST: u32 = 0x2;
const IFF_LOOPBACK: u32 = 0x8;
const IFF_MULTICAST: u32 = 0x1000;
const ARPHRD_ETHER: u16 = 1;
const ARPHRD_LOOPBACK: u16 = 772;
pub const QUEUE_LENGTH: u32 = 1000;
const LOOPBACK_SUBNETS: [Subnet; 2] = [
    Subnet { address: IpAddr::V4(Ipv4Addr::LOCALHOST), prefix: 8 },
    Subnet { address: IpAddr::V6(Ipv6Addr::LOCALHOST), prefix: 128 },
];

pub struct Interface {
    pub index: u32,
    pub via: Via,
    pub name: &'static str,
    pub flags: u32,
    /// `ARPHRD_*`.
    pub hardware: u16,
    pub mac: [u8; 6],
    pub mtu: u32,
    pub subnets: Vec<Subnet>,
    pub routes: Vec<Route>,
}

/// Its address has no bits beyond the prefix.
#[derive(Clone, Copy)]
pub struct Route {
    pub to: Subnet,
    pub gateway: Option<IpAddr>,
    /// The address of ours that it comes with, if it does.
    pub source: Option<IpAddr>,
}

pub fn index_of(via: Via) -> u32 {
    if via == Via::Loopback { LOOPBACK } else { ETHERNET }
}

pub fn via_of(index: u32) -> Option<Via> {
    [Via::Loopback, Via::Ethernet].into_iter().find(|&via| index_of(via) == index)
}

pub fn hardware_of(via: Via) -> u16 {
    if via == Via::Loopback { ARPHRD_LOOPBACK } else { ARPHRD_ETHER }
}

pub fn netmask(prefix: u8) -> Ipv4Addr {
    Ipv4Addr::from_bits(!u32::MAX.unbounded_shr(prefix.into()))
}

pub fn broadcast(subnet: &Subnet) -> Option<Ipv4Addr> {
    subnet.broadcast().filter(|_| !subnet.address.is_loopback())
}

/// The prefix that leaves one address.
pub fn full_prefix(address: IpAddr) -> u8 {
    if address.is_ipv4() { 32 } else { 128 }
}

/// Without the bits beyond the prefix.
pub fn network_of(Subnet { address, prefix }: Subnet) -> Subnet {
    let address = match address {
        IpAddr::V4(ip) => (ip & netmask(prefix)).into(),
        IpAddr::V6(ip) => (ip & Ipv6Addr::from_bits(!u128::MAX.unbounded_shr(prefix.into()))).into(),
    };
    Subnet { address, prefix }
}

impl Route {
    /// As Linux chooses it.
    pub fn metric(&self) -> u32 {
        match self.source {
            _ if self.to.address.is_ipv4() => 0,
            Some(_) => 256,
            None => 1024,
        }
    }
}

/// The default routes first.
fn routes(interface: &libos_net::Interface) -> Vec<Route> {
    let defaults = interface.gateways.iter().map(|&address| (Subnet { address, prefix: 0 }, Some(address)));
    let listed = defaults.chain(interface.routes.iter().copied());
    let mut routes = Vec::from_iter(listed.map(|(to, gateway)| Route { to: network_of(to), gateway, source: None }));
    for subnet in interface.subnets.iter().filter(|it| it.address.is_ipv6() || it.prefix != 32) {
        let (to, source) = (network_of(*subnet), Some(subnet.address));
        match routes.iter_mut().find(|it| it.to == to && it.gateway.is_none()) {
            Some(same) => same.source = same.source.or(source),
            None => routes.push(Route { to, gateway: None, source }),
        }
    }
    routes.sort_by_key(|route| route.to.prefix != 0);
    routes
}

/// Those on `eth0`.
pub fn neighbours(cx: &Context) -> Vec<Neighbour> {
    network(cx).act(cx, |stack| stack.neighbours())
}

pub fn all(cx: &Context) -> Vec<Interface> {
    let loopback = Interface {
        index: LOOPBACK,
        via: Via::Loopback,
        name: "lo",
        flags: WORKING | IFF_LOOPBACK,
        hardware: ARPHRD_LOOPBACK,
        mac: [0; 6],
        mtu: 65536,
        subnets: network(cx).look(cx, |stack| [&LOOPBACK_SUBNETS[..], stack.loopback_subnets()].concat()),
        routes: Vec::new(),
    };
    let ethernet = network(cx).look(cx, |stack| stack.interface().cloned()).map(|it| Interface {
        index: ETHERNET,
        via: Via::Ethernet,
        name: "eth0",
        flags: WORKING | IFF_BROADCAST | IFF_MULTICAST,
        hardware: ARPHRD_ETHER,
        mac: it.mac,
        mtu: it.mtu.saturate::<u32>(),
        routes: routes(&it),
        subnets: it.subnets,
    });
    [loopback].into_iter().chain(ethernet).collect()
}

pub fn by_index(index: u32, cx: &Context) -> Result<Interface> {
    all(cx).into_iter().find(|it| it.index == index).ok_or(Errno::ENODEV)
}

/// The name may be followed by a zero and more.
pub fn by_name(name: &[u8], cx: &Context) -> Result<Interface> {
    all(cx).into_iter().find(|it| it.is_named(name)).ok_or(Errno::ENODEV)
}

impl Interface {
    pub fn is_named(&self, name: &[u8]) -> bool {
        name.split(|&byte| byte == 0).next() == Some(self.name.as_bytes())
    }

    pub fn terminated_name(&self) -> Vec<u8> {
        [self.name.as_bytes(), &[0]].concat()
    }

    /// What it has received and sent.
    pub fn traffic(&self, cx: &Context) -> [Traffic; 2] {
        super::inet::close_shortcuts(cx);
        network(cx).look(cx, |stack| stack.traffic(self.via))
    }

    /// The multicast groups that sockets have joined, each with their number.
    pub fn groups(&self, cx: &Context) -> Vec<(IpAddr, usize)> {
        network(cx).look(cx, |stack| stack.groups(self.via))
    }

    /// The MAC that reaches everyone.
    pub fn everyone(&self) -> [u8; 6] {
        [if self.index == LOOPBACK { 0 } else { 0xff }; 6]
    }
}

//! The interfaces as programs see them, `lo` and `eth0`, and the ioctls that ask about them. They can't be changed.

use alloc::vec;
use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use libos_net::{Subnet, Traffic, Via};
use linux_raw_sys::ioctl::*;
use linux_raw_sys::net::AF_INET;

use super::Context;
use super::inet::{address, network};
use crate::memory::user::UserPtr;
use crate::platform::convert::Integer;
use crate::platform::plain;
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
pub struct Route {
    pub to: Subnet,
    pub gateway: Option<IpAddr>,
}

pub fn index_of(via: Via) -> u32 {
    if via == Via::Loopback { LOOPBACK } else { ETHERNET }
}

pub fn netmask(prefix: u8) -> Ipv4Addr {
    Ipv4Addr::from_bits(!u32::MAX.unbounded_shr(prefix.into()))
}

/// The default routes first.
fn routes(interface: &libos_net::Interface) -> Vec<Route> {
    let defaults = interface.gateways.iter().map(|&address| (Subnet { address, prefix: 0 }, Some(address)));
    let direct = interface.subnets.iter().map(|&subnet| (subnet, None));
    let route = |(Subnet { address, prefix }, gateway)| {
        let address = match address {
            IpAddr::V4(ip) => (ip & netmask(prefix)).into(),
            IpAddr::V6(ip) => (ip & Ipv6Addr::from_bits(!u128::MAX.unbounded_shr(prefix.into()))).into(),
        };
        Route { to: Subnet { address, prefix }, gateway }
    };
    defaults.chain(interface.routes.iter().copied()).chain(direct).map(route).collect()
}

/// The addresses on `eth0` whose MACs are known.
pub fn neighbours(cx: &Context) -> Vec<(IpAddr, [u8; 6])> {
    network(cx).look(cx, |stack| stack.neighbours())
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
        subnets: vec![
            Subnet { address: Ipv4Addr::LOCALHOST.into(), prefix: 8 },
            Subnet { address: Ipv6Addr::LOCALHOST.into(), prefix: 128 },
        ],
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

/// Linux's `struct ifreq`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Request {
    name: [u8; 16],
    value: [u8; 24],
}

/// Linux's `struct ifconf`.
#[derive(Clone, Copy)]
#[repr(C)]
struct List {
    length: i32,
    padding: i32,
    requests: UserPtr<Request>,
}
plain!(Request, List);

impl Interface {
    /// What it has received and sent.
    pub fn traffic(&self, cx: &Context) -> [Traffic; 2] {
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

    fn answer(&self, value: &[u8]) -> Request {
        let mut request = Request::default();
        request.name[..self.name.len()].copy_from_slice(self.name.as_bytes());
        request.value[..value.len()].copy_from_slice(value);
        request
    }

    fn answer_address(&self, choose: fn(&Subnet) -> IpAddr) -> Result<Request> {
        let subnet = self.subnets.iter().find(|it| it.address.is_ipv4()).ok_or(Errno::EADDRNOTAVAIL)?;
        Ok(self.answer(&address::encode(AF_INET, (choose(subnet), 0).into())))
    }
}

pub fn ioctl(request: u32, argument: UserPtr<Request>, cx: &Context) -> Result<()> {
    let named = || {
        let name = argument.read(cx)?.name;
        all(cx)
            .into_iter()
            .find(|it| name.split(|&byte| byte == 0).next() == Some(it.name.as_bytes()))
            .ok_or(Errno::ENODEV)
    };
    let number = |choose: fn(&Interface) -> u32| named().map(|it| it.answer(&choose(&it).to_ne_bytes()));
    argument.write(
        match request {
            SIOCGIFCONF => return list(argument.cast(), cx),
            SIOCGIFNAME => {
                let value = argument.read(cx)?.value;
                all(cx)
                    .iter()
                    .find(|it| value.starts_with(&it.index.to_ne_bytes()))
                    .ok_or(Errno::ENODEV)?
                    .answer(&value)
            }
            SIOCGIFINDEX => number(|it| it.index)?,
            SIOCGIFFLAGS => number(|it| it.flags & 0xffff)?,
            SIOCGIFMTU => number(|it| it.mtu)?,
            SIOCGIFMETRIC | SIOCGIFMAP => number(|_| 0)?,
            SIOCGIFTXQLEN => number(|_| QUEUE_LENGTH)?,
            SIOCGIFHWADDR => named().map(|it| it.answer(&[&it.hardware.to_ne_bytes()[..], &it.mac].concat()))?,
            SIOCGIFADDR | SIOCGIFDSTADDR => named()?.answer_address(|subnet| subnet.address)?,
            SIOCGIFNETMASK => named()?.answer_address(|subnet| netmask(subnet.prefix).into())?,
            SIOCGIFBRDADDR => {
                named()?.answer_address(|subnet| broadcast(subnet).unwrap_or(Ipv4Addr::UNSPECIFIED).into())?
            }
            SIOCSIFFLAGS | SIOCSIFADDR | SIOCSIFNETMASK | SIOCSIFMTU | SIOCSIFHWADDR | SIOCADDRT | SIOCDELRT => {
                return Err(Errno::EPERM);
            }
            _ => return Err(Errno::ENOTTY),
        },
        cx,
    )
}

pub fn broadcast(subnet: &Subnet) -> Option<Ipv4Addr> {
    subnet.broadcast().filter(|_| !subnet.address.is_loopback())
}

fn list(argument: UserPtr<List>, cx: &Context) -> Result<()> {
    let list = argument.read(cx)?;
    let mut answers: Vec<_> = all(cx).iter().filter_map(|it| it.answer_address(|subnet| subnet.address).ok()).collect();
    if !list.requests.is_null() {
        answers.truncate(list.length.max(0).saturate::<usize>() / size_of::<Request>());
        list.requests.write_slice(&answers, cx)?;
    }
    argument.write(List { length: size_of_val(answers.as_slice()).saturate::<i32>(), ..list }, cx)
}

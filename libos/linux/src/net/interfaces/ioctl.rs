//! The ioctls of `ifconfig` and `route`.

use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr};

use libos_net::Subnet;
use linux_raw_sys::ioctl::*;
use linux_raw_sys::net::AF_INET;

use super::{ETHERNET, Interface, QUEUE_LENGTH, all, broadcast, by_index, by_name, changes, netmask};
use crate::memory::user::UserPtr;
use crate::net::Context;
use crate::net::inet::address;
use crate::platform::convert::Integer;
use crate::platform::plain;
use crate::{Errno, Result};

const SIOCETHTOOL: u32 = 0x8946;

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

/// The start of Linux's `struct rtentry`.
#[derive(Clone, Copy)]
#[repr(C)]
struct RouteEntry {
    padding: u64,
    to: [u8; 16],
    gateway: [u8; 16],
    mask: [u8; 16],
    flags: u16,
    unused: [u8; 22],
    /// One more than the metric, or 0.
    metric: u16,
    more_padding: [u8; 6],
    device: UserPtr,
}
plain!(Request, List, RouteEntry);

impl Interface {
    fn answer(&self, value: &[u8]) -> Request {
        let mut request = Request::default();
        request.name[..self.name.len()].copy_from_slice(self.name.as_bytes());
        request.value[..value.len()].copy_from_slice(value);
        request
    }

    fn answer_address(&self, address: impl Into<IpAddr>) -> Request {
        self.answer(&address::encode(AF_INET, (address, 0).into()))
    }

    fn first_ipv4(&self) -> Result<Subnet> {
        self.subnets.iter().copied().find(|it| it.address.is_ipv4()).ok_or(Errno::EADDRNOTAVAIL)
    }

    /// Of several, the one that the request names, or else the first.
    fn named_ipv4(&self, value: &[u8]) -> Result<Subnet> {
        let named = self.subnets.iter().find(|it| ipv4(value).is_ok_and(|address| it.address == address));
        named.copied().map_or_else(|| self.first_ipv4(), Ok)
    }

    fn replace_address(&self, new: Subnet, cx: &Context) -> Result<()> {
        match self.first_ipv4() {
            Ok(old) if old == new => Ok(()),
            Ok(_) if self.index != ETHERNET => Err(Errno::EOPNOTSUPP),
            // In this order, the old one stays if the new one is refused.
            Ok(old) => changes::add_address(self, new, cx).and_then(|()| changes::remove_address(self, old, cx)),
            Err(_) => changes::add_address(self, new, cx),
        }
    }
}

fn ipv4(name: &[u8]) -> Result<Ipv4Addr> {
    match address::decode(AF_INET, name).map(|it| it.ip()) {
        Ok(IpAddr::V4(address)) => Ok(address),
        _ => Err(Errno::EINVAL),
    }
}

fn prefix_of(mask: Ipv4Addr) -> Result<u8> {
    Some(mask.to_bits().leading_ones().low_bits::<u8>()).filter(|&prefix| netmask(prefix) == mask).ok_or(Errno::EINVAL)
}

pub fn ioctl(family: u32, request: u32, argument: UserPtr<Request>, cx: &Context) -> Result<()> {
    let named = || by_name(&argument.read(cx)?.name, cx);
    let number = |choose: fn(&Interface) -> u32| named().map(|it| it.answer(&choose(&it).to_ne_bytes()));
    let address = |choose: fn(Subnet) -> IpAddr| {
        named().and_then(|it| Ok(it.answer_address(choose(it.named_ipv4(&argument.read(cx)?.value)?))))
    };
    let answer = match request {
        SIOCGIFCONF => return list(argument.cast(), cx),
        SIOCGIFNAME => {
            let value @ [a, b, c, d, ..] = argument.read(cx)?.value;
            by_index(u32::from_ne_bytes([a, b, c, d]), cx)?.answer(&value)
        }
        SIOCGIFINDEX => number(|it| it.index)?,
        SIOCGIFFLAGS => number(|it| it.flags & 0xffff)?,
        SIOCGIFMTU => number(|it| it.mtu)?,
        SIOCGIFMETRIC | SIOCGIFMAP => number(|_| 0)?,
        SIOCGIFTXQLEN => number(|_| QUEUE_LENGTH)?,
        SIOCGIFHWADDR => named().map(|it| it.answer(&[&it.hardware.to_ne_bytes()[..], &it.mac].concat()))?,
        SIOCGIFADDR | SIOCGIFDSTADDR => address(|subnet| subnet.address)?,
        SIOCGIFNETMASK => address(|subnet| netmask(subnet.prefix).into())?,
        SIOCGIFBRDADDR => address(|subnet| broadcast(&subnet).unwrap_or(Ipv4Addr::UNSPECIFIED).into())?,
        SIOCETHTOOL => return named().and(Err(Errno::EOPNOTSUPP)),
        SIOCADDRT | SIOCDELRT if family == AF_INET => return change_route(request, argument.cast().read(cx)?, cx),
        SIOCSIFADDR if family != AF_INET => return changes::check_permission(cx).and(Err(Errno::EOPNOTSUPP)),
        SIOCSIFFLAGS | SIOCSIFMTU | SIOCSIFADDR | SIOCSIFNETMASK | SIOCSIFBRDADDR => {
            return change(request, argument.read(cx)?, cx);
        }
        SIOCADDRT | SIOCDELRT | SIOCDIFADDR | SIOCSIFDSTADDR | SIOCSIFHWADDR | SIOCSIFNAME | SIOCSIFTXQLEN
        | SIOCSARP | SIOCDARP => {
            return changes::check_permission(cx).and(Err(Errno::EOPNOTSUPP));
        }
        _ => return Err(Errno::ENOTTY),
    };
    argument.write(answer, cx)
}

fn change(request: u32, Request { name, value }: Request, cx: &Context) -> Result<()> {
    changes::check_permission(cx)?;
    let (it, [a, b, c, d, ..]) = (by_name(&name, cx)?, value);
    match request {
        SIOCSIFFLAGS => changes::set_flags(&it, u16::from_ne_bytes([a, b]).into()),
        SIOCSIFMTU => changes::set_mtu(&it, u32::from_ne_bytes([a, b, c, d]), cx),
        SIOCSIFNETMASK => it.replace_address(Subnet { prefix: prefix_of(ipv4(&value)?)?, ..it.first_ipv4()? }, cx),
        SIOCSIFBRDADDR => (it.first_ipv4()?.broadcast() == Some(ipv4(&value)?)).then_some(()).ok_or(Errno::EOPNOTSUPP),
        _ => match ipv4(&value)? {
            same if it.first_ipv4().is_ok_and(|old| old.address == same) => Ok(()),
            Ipv4Addr::UNSPECIFIED => it.first_ipv4().map_or(Ok(()), |old| changes::remove_address(&it, old, cx)),
            // The prefix is that of the address's class.
            address => match address.octets()[0].leading_ones().low_bits::<u8>() {
                class @ 0..3 => it.replace_address(Subnet { address: address.into(), prefix: 8 * (class + 1) }, cx),
                _ => Err(Errno::EINVAL),
            },
        },
    }
}

fn change_route(request: u32, entry: RouteEntry, cx: &Context) -> Result<()> {
    const RTF_UP: u16 = 1;
    const RTF_GATEWAY: u16 = 2;
    const RTF_HOST: u16 = 4;
    changes::check_permission(cx)?;
    let [_, _, _, _, a, b, c, d, ..] = entry.mask;
    let prefix = if entry.flags & RTF_HOST != 0 { 32 } else { prefix_of([a, b, c, d].into())? };
    let to = Subnet { address: ipv4(&entry.to).or(Err(Errno::EAFNOSUPPORT))?.into(), prefix };
    let gateway = ipv4(&entry.gateway).ok().filter(|it| !it.is_unspecified()).map(IpAddr::V4);
    let is_elsewhere =
        !entry.device.is_null() && by_name(&entry.device.read_vec(b"eth0\0".len(), cx)?, cx)?.index != ETHERNET;
    match request {
        _ if is_elsewhere || entry.metric > 1 || entry.flags & !(RTF_UP | RTF_GATEWAY | RTF_HOST) != 0 => {
            Err(Errno::EOPNOTSUPP)
        }
        SIOCADDRT if gateway.is_none() && entry.device.is_null() => Err(Errno::ENODEV),
        SIOCADDRT => changes::add_route(to, gateway, false, cx),
        _ => changes::remove_route(changes::find_route(to, gateway, cx)?, cx),
    }
}

fn list(argument: UserPtr<List>, cx: &Context) -> Result<()> {
    let (list, mut answers) = (argument.read(cx)?, Vec::new());
    for it in all(cx) {
        answers.extend(it.subnets.iter().filter(|own| own.address.is_ipv4()).map(|own| it.answer_address(own.address)));
    }
    if !list.requests.is_null() {
        answers.truncate(list.length.max(0).saturate::<usize>() / size_of::<Request>());
        list.requests.write_slice(&answers, cx)?;
    }
    argument.write(List { length: size_of_val(answers.as_slice()).saturate::<i32>(), ..list }, cx)
}

//! `struct sockaddr_in` and `struct sockaddr_in6`.

use alloc::vec::Vec;
use core::net::{IpAddr, Ipv6Addr, SocketAddr};

use linux_raw_sys::net::{AF_INET, AF_INET6};

use crate::net::interfaces::ETHERNET;
use crate::net::socket::family_of;
use crate::platform::convert::Integer;
use crate::{Errno, Result};

/// A mapped address becomes the IPv4 address that it stands for.
pub fn decode(family: u32, bytes: &[u8]) -> Result<SocketAddr> {
    let (port, ip): (_, IpAddr) = if family == AF_INET {
        let &[_, _, high, low, a, b, c, d, ..] = bytes.first_chunk::<16>().ok_or(Errno::EINVAL)?;
        ([high, low], [a, b, c, d].into())
    } else {
        let &[_, _, high, low, _, _, _, _, ip @ ..] = bytes.first_chunk::<24>().ok_or(Errno::EINVAL)?;
        ([high, low], ip.into())
    };
    if family_of(bytes)? != family {
        return Err(Errno::EAFNOSUPPORT);
    }
    Ok(SocketAddr::new(ip.to_canonical(), u16::from_be_bytes(port)))
}

pub fn as_v6(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

pub fn encode(family: u32, address: SocketAddr) -> Vec<u8> {
    let (head, port) = (family.low_bits::<u16>().to_ne_bytes(), address.port().to_be_bytes());
    match address.ip() {
        IpAddr::V4(ip) if family != AF_INET6 => [&head[..], &port, &ip.octets(), &[0; 8]].concat(),
        ip => {
            let scope = if as_v6(ip).is_unicast_link_local() { ETHERNET } else { 0 };
            [&head[..], &port, &[0; 4], &as_v6(ip).octets(), &scope.to_ne_bytes()].concat()
        }
    }
}

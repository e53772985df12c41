//! Reads rtnetlink's requests for changes. One that asks for anything that the stack lacks is refused whole.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use libos_net::Subnet;
use linux_raw_sys::net::AF_INET;
use linux_raw_sys::netlink::rt_class_t::RT_TABLE_MAIN;
use linux_raw_sys::netlink::rtattr_type_t::*;
use linux_raw_sys::netlink::*;

use super::message::{Request, octets};
use super::route::{ADDRESS, DELETE, LINK, NEIGHBOUR, NEW, ROUTE, SET, index_in, named_link};
use crate::net::Context;
use crate::net::interfaces::{self, ETHERNET, Route, changes};
use crate::{Errno, Result};

fn require(is_supported: bool) -> Result<()> {
    if is_supported { Ok(()) } else { Err(Errno::EOPNOTSUPP) }
}

pub fn make(thing: u32, action: u32, request: &Request, cx: &Context) -> Result<()> {
    changes::check_permission(cx)?;
    match (thing, action) {
        (LINK, NEW | SET) => link(request, cx),
        (LINK, DELETE) => named_link(request, cx).and(Err(Errno::EOPNOTSUPP)),
        (ADDRESS, NEW | DELETE) => address(action, request, cx),
        (ROUTE, NEW | DELETE) => route(action, request, cx),
        (NEIGHBOUR, NEW | DELETE) => neighbour(action, request, cx),
        _ => Err(Errno::EOPNOTSUPP),
    }
}

fn link(request: &Request, cx: &Context) -> Result<()> {
    let interface = match named_link(request, cx) {
        Err(Errno::ENODEV) if request.flags & NLM_F_CREATE != 0 => return Err(Errno::EOPNOTSUPP),
        Ok(_) if request.flags & NLM_F_EXCL != 0 => return Err(Errno::EEXIST),
        found => found?,
    };
    let (head, attributes) = request.split::<16>()?;
    let [flags, mask] = [2, 3].map(|word| u32::from_ne_bytes(head.as_chunks().0[word]));
    attributes.allow_only(&[IFLA_IFNAME as u32, IFLA_MTU as u32])?;
    require(attributes.get(IFLA_IFNAME as u32).is_none_or(|name| interface.is_named(name)))?;
    let mask = if mask == 0 && flags != 0 { u32::MAX } else { mask };
    changes::set_flags(&interface, flags & mask | interface.flags & !mask)?;
    attributes.number(IFLA_MTU as u32)?.map_or(Ok(()), |mtu| changes::set_mtu(&interface, mtu, cx))
}

fn address(action: u32, request: &Request, cx: &Context) -> Result<()> {
    let ([family, prefix, flags, ..], attributes) = request.split::<8>()?;
    let interface = interfaces::by_index(index_in(request), cx)?;
    let [local, peer] = [IFA_LOCAL, IFA_ADDRESS].map(|kind| attributes.address(kind as u32, family));
    let subnet = Subnet { address: local?.or(peer?).ok_or(Errno::EINVAL)?, prefix };
    if action == DELETE {
        // For IPv4, a request with only the local address leaves the prefix open.
        let is_open = subnet.address.is_ipv4() && peer?.is_none();
        let meant = interface.subnets.iter().find(|it| is_open && it.address == subnet.address);
        return changes::remove_address(&interface, *meant.unwrap_or(&subnet), cx);
    }
    attributes.allow_only(
        &[IFA_LOCAL, IFA_ADDRESS, IFA_BROADCAST, IFA_LABEL, IFA_FLAGS, IFA_CACHEINFO].map(|it| it as u32),
    )?;
    let broadcast = subnet.broadcast().map(|it| octets(it.into()));
    require(
        peer?.is_none_or(|peer| peer == subnet.address)
            && attributes.number(IFA_FLAGS as u32)?.unwrap_or(flags.into()) & !(IFA_F_NODAD | IFA_F_PERMANENT) == 0
            && attributes.get(IFA_BROADCAST as u32).is_none_or(|it| Some(it) == broadcast.as_deref())
            && attributes.get(IFA_LABEL as u32).is_none_or(|label| interface.is_named(label))
            && attributes.get(IFA_CACHEINFO as u32).is_none_or(|lifetimes| lifetimes.starts_with(&[0xff; 8])),
    )?;
    match changes::add_address(&interface, subnet, cx) {
        Err(Errno::EEXIST) if request.flags & NLM_F_REPLACE != 0 && interface.subnets.contains(&subnet) => Ok(()),
        outcome => outcome,
    }
}

fn route(action: u32, request: &Request, cx: &Context) -> Result<()> {
    let ([family, prefix, source_prefix, service, table, _, _, kind, flags, ..], attributes) = request.split::<12>()?;
    let any: IpAddr =
        if u32::from(family) == AF_INET { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let to = Subnet { address: attributes.address(RTA_DST as u32, family)?.unwrap_or(any), prefix };
    let gateway = attributes.address(RTA_GATEWAY as u32, family)?;
    let index =
        attributes.number(RTA_OIF as u32)?.map(|index| interfaces::by_index(index, cx).map(|_| index)).transpose()?;
    let table = attributes.number(RTA_TABLE as u32)?.unwrap_or(table.into());
    let is_ours = [0, RT_TABLE_MAIN as u32].contains(&table) && index.is_none_or(|index| index == ETHERNET);
    if action == DELETE {
        return if is_ours {
            changes::remove_route(changes::find_route(to, gateway, cx)?, cx)
        } else {
            Err(Errno::ESRCH)
        };
    }
    attributes.allow_only(&[RTA_DST, RTA_GATEWAY, RTA_OIF, RTA_TABLE, RTA_PRIORITY].map(|it| it as u32))?;
    let metric = Route { to, gateway, source: None }.metric();
    let has_usual_metric = attributes.number(RTA_PRIORITY as u32)?.is_none_or(|it| it == 0 || it == metric);
    require(is_ours && kind == RTN_UNICAST as u8 && [source_prefix, service] == [0; 2] && has_usual_metric)?;
    let is_on_link = u32::from(flags) & RTNH_F_ONLINK != 0;
    match changes::find_route(to, None, cx) {
        _ if gateway.is_none() && index.is_none() => Err(Errno::ENODEV),
        Ok(_) if request.flags & NLM_F_EXCL != 0 => Err(Errno::EEXIST),
        Ok(old) if request.flags & NLM_F_REPLACE != 0 && old.gateway == gateway => Ok(()),
        Ok(old) if request.flags & NLM_F_REPLACE != 0 => {
            require(old.source.is_none())?;
            changes::add_route(to, gateway, is_on_link, cx).and_then(|()| changes::remove_route(old, cx))
        }
        Ok(_) if request.flags & NLM_F_APPEND != 0 => Err(Errno::EOPNOTSUPP),
        Err(_) if request.flags & NLM_F_CREATE == 0 => Err(Errno::ENOENT),
        _ => changes::add_route(to, gateway, is_on_link, cx),
    }
}

fn neighbour(action: u32, request: &Request, cx: &Context) -> Result<()> {
    let ([family, .., state, _, flags, _], attributes) = request.split::<12>()?;
    let address = attributes.address(NDA_DST as u32, family)?.ok_or(Errno::EINVAL)?;
    require(interfaces::by_index(index_in(request), cx)?.index == ETHERNET && flags == 0)?;
    if action == DELETE {
        return changes::remove_neighbour(address, cx);
    }
    attributes.allow_only(&[NDA_DST as u32, NDA_LLADDR as u32])?;
    require(u32::from(state) == NUD_PERMANENT)?;
    let mac = attributes.get(NDA_LLADDR as u32).and_then(|mac| mac.try_into().ok()).ok_or(Errno::EINVAL)?;
    match changes::find_neighbour(address, cx) {
        Ok(_) if request.flags & NLM_F_EXCL != 0 => Err(Errno::EEXIST),
        Err(error) if request.flags & NLM_F_CREATE == 0 => Err(error),
        _ => changes::fix_neighbour(address, mac, cx),
    }
}

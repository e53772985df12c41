//! What rtnetlink tells of interfaces, addresses, routes and neighbours.

use alloc::vec::Vec;
use core::net::IpAddr;

use libos_net::{Neighbour, Subnet, Via};
use linux_raw_sys::net::{AF_INET, AF_INET6};
use linux_raw_sys::netlink::rt_class_t::{RT_TABLE_DEFAULT, RT_TABLE_LOCAL, RT_TABLE_MAIN};
use linux_raw_sys::netlink::rt_scope_t::{RT_SCOPE_HOST, RT_SCOPE_LINK, RT_SCOPE_UNIVERSE};
use linux_raw_sys::netlink::rtattr_type_t::*;
use linux_raw_sys::netlink::rtnetlink_groups::*;
use linux_raw_sys::netlink::*;

use super::message::{Attributes, Body, Reply, Request, family_of, octets};
use super::{broadcast, route_changes};
use crate::net::Context;
use crate::net::inet::network;
use crate::net::interfaces::{
    self, ETHERNET, Interface, LOOPBACK, QUEUE_LENGTH, Route, changes, full_prefix, network_of,
};
use crate::platform::convert::Integer;
use crate::{Errno, Result};

/// The types of messages come in fours, for each kind of thing: to make, to delete, to get and to set one.
pub const LINK: u32 = RTM_NEWLINK as u32;
pub const ADDRESS: u32 = RTM_NEWADDR as u32;
pub const ROUTE: u32 = RTM_NEWROUTE as u32;
pub const NEIGHBOUR: u32 = RTM_NEWNEIGH as u32;
const RULE: u32 = RTM_NEWRULE as u32;
pub const NEW: u32 = 0;
pub const DELETE: u32 = 1;
const GET: u32 = 2;
pub const SET: u32 = 3;

const OPERATIONAL: u8 = 6;
const AF_BRIDGE: u8 = 7;

pub enum Change<'a> {
    Link(&'a Interface),
    Address(&'a Interface, Subnet),
    Route(Route),
    Neighbour(Neighbour),
}

/// Tells the sockets that listen for it that something is there now, or has gone.
pub fn announce(change: Change, is_there: bool, cx: &Context) {
    let either = |address: IpAddr, v4, v6| if address.is_ipv4() { v4 } else { v6 };
    let (group, thing, body) = match change {
        Change::Link(it) => (RTNLGRP_LINK, LINK, link(it, cx)),
        Change::Address(it, own) => {
            (either(own.address, RTNLGRP_IPV4_IFADDR, RTNLGRP_IPV6_IFADDR), ADDRESS, address(it, own))
        }
        Change::Route(it) => (either(it.to.address, RTNLGRP_IPV4_ROUTE, RTNLGRP_IPV6_ROUTE), ROUTE, route(it)),
        Change::Neighbour(it) => (RTNLGRP_NEIGH, NEIGHBOUR, neighbour(it)),
    };
    broadcast(group as u32, thing + if is_there { NEW } else { DELETE }, &body, cx);
}

/// `is_strict` lets a request for a dump name one interface or one table.
pub fn answer(request: &Request, is_strict: bool, cx: &Context) -> Result<Reply> {
    let Some(&family) = request.body().first() else { return Ok(Reply::Done) };
    let body = match (request.kind & !3, request.kind & 3) {
        (thing, GET) if request.is_dump() => {
            let mut bodies = dump(thing, family, is_strict.then_some(request), cx)?;
            bodies.retain(|body| thing == LINK || body[0] == family || !matches!(family.into(), AF_INET | AF_INET6));
            bodies.sort_by_key(|body| body[0]);
            return Ok(Reply::Dump(thing, bodies));
        }
        (LINK, GET) => link(&named_link(request, cx)?, cx),
        (ROUTE, GET) => look_up_route(request.split::<12>()?.1, family, cx)?,
        (NEIGHBOUR, GET) => {
            let wanted = request.split::<12>()?.1.address(NDA_DST as u32, family)?.ok_or(Errno::EINVAL)?;
            neighbour(changes::find_neighbour(wanted, cx)?)
        }
        (_, GET) => return Err(Errno::EOPNOTSUPP),
        (thing, action) => return route_changes::make(thing, action, request, cx).map(|()| Reply::Done),
    };
    Ok(Reply::One(request.kind & !3, body))
}

/// The index that follows the first four bytes of a link's, an address's or a neighbour's message.
pub fn index_in(request: &Request) -> u32 {
    request.body().as_chunks().0.get(1).copied().map_or(0, u32::from_ne_bytes)
}

pub fn named_link(request: &Request, cx: &Context) -> Result<Interface> {
    match (index_in(request), request.split::<16>()?.1.get(IFLA_IFNAME as u32)) {
        (0, Some(name)) => interfaces::by_name(name, cx),
        (index, _) => interfaces::by_index(index, cx),
    }
}

fn dump(thing: u32, family: u8, filter: Option<&Request>, cx: &Context) -> Result<Vec<Vec<u8>>> {
    let attribute = |kind| filter.and_then(|it| it.split::<12>().ok()?.1.number(kind).ok()?);
    let index = match thing {
        ADDRESS => filter.map(index_in),
        ROUTE => attribute(RTA_OIF as u32),
        NEIGHBOUR => attribute(NDA_IFINDEX as u32),
        _ => None,
    };
    let all = match index {
        None | Some(0) => interfaces::all(cx),
        Some(index) => alloc::vec![interfaces::by_index(index, cx)?],
    };
    Ok(match thing {
        _ if family == AF_BRIDGE => Vec::new(),
        LINK => all.iter().map(|it| link(it, cx)).collect(),
        ADDRESS => all.iter().flat_map(|it| it.subnets.iter().map(|own| address(it, *own))).collect(),
        ROUTE => {
            let table =
                attribute(RTA_TABLE as u32).or_else(|| filter?.body().get(4).copied().map(u32::from)).unwrap_or(0);
            let main = all.iter().flat_map(|it| it.routes.iter().copied().map(route));
            let local = all.iter().flat_map(|it| it.subnets.iter().map(|own| local_route(it, *own)));
            main.chain(local).filter(|body| table == 0 || table == u32::from(body[4])).collect()
        }
        NEIGHBOUR if all.iter().all(|it| it.index != ETHERNET) => Vec::new(),
        NEIGHBOUR => interfaces::neighbours(cx).into_iter().map(neighbour).collect(),
        RULE => rules(),
        _ => return Err(Errno::EOPNOTSUPP),
    })
}

fn link(it: &Interface, cx: &Context) -> Vec<u8> {
    let [received, sent] = it.traffic(cx);
    let mut counts = [0; size_of::<rtnl_link_stats64>() / 8];
    counts[..4].copy_from_slice(&[received.packets, sent.packets, received.bytes, sent.bytes]);
    let body = Body([u32::from(it.hardware) << 16, it.index, it.flags, 0].map(u32::to_ne_bytes).concat())
        .with(IFLA_IFNAME as u32, it.terminated_name())
        .with(IFLA_TXQLEN as u32, QUEUE_LENGTH.to_ne_bytes())
        .with(IFLA_OPERSTATE as u32, [if it.index == LOOPBACK { 0 } else { OPERATIONAL }])
        .with(IFLA_LINKMODE as u32, [0])
        .with(IFLA_MTU as u32, it.mtu.to_ne_bytes())
        .with(IFLA_GROUP as u32, [0; 4])
        .with(IFLA_PROMISCUITY as u32, [0; 4])
        .with(IFLA_QDISC as u32, b"noqueue\0")
        .with(IFLA_CARRIER as u32, [1])
        .with(IFLA_ADDRESS as u32, it.mac)
        .with(IFLA_BROADCAST as u32, it.everyone())
        .with(IFLA_STATS64 as u32, counts.map(u64::to_ne_bytes).as_flattened())
        .with(IFLA_STATS as u32, counts.map(|count| count.low_bits::<u32>().to_ne_bytes())[..24].as_flattened());
    body.0
}

fn address(it: &Interface, subnet: Subnet) -> Vec<u8> {
    let scope = match subnet.address {
        ip if ip.is_loopback() => RT_SCOPE_HOST,
        IpAddr::V6(ip) if ip.is_unicast_link_local() => RT_SCOPE_LINK,
        _ => RT_SCOPE_UNIVERSE,
    };
    let head = [family_of(subnet.address), subnet.prefix, IFA_F_PERMANENT.low_bits::<u8>(), scope as u8];
    let (bytes, is_ipv4) = (octets(subnet.address), subnet.address.is_ipv4());
    let body = Body([head, it.index.to_ne_bytes()].concat())
        .with(IFA_ADDRESS as u32, &bytes)
        .with_any(IFA_LOCAL as u32, is_ipv4.then_some(&bytes))
        .with_any(IFA_BROADCAST as u32, subnet.broadcast().filter(|_| it.via == Via::Ethernet).map(|ip| ip.octets()))
        .with_any(IFA_LABEL as u32, is_ipv4.then(|| it.terminated_name()))
        .with(IFA_FLAGS as u32, IFA_F_PERMANENT.to_ne_bytes())
        // Its two lifetimes are endless, and it is as old as the guest.
        .with(IFA_CACHEINFO as u32, [[0xff; 8], [0; 8]].as_flattened());
    body.0
}

/// `class` is its table, protocol, scope and type.
fn any_route(Route { to, gateway, source }: Route, class: [u8; 4], flags: u32, index: u32) -> Body {
    Body([[family_of(to.address), to.prefix, 0, 0], class, flags.to_ne_bytes()].concat())
        .with(RTA_TABLE as u32, u32::from(class[0]).to_ne_bytes())
        .with_any(RTA_DST as u32, (to.prefix != 0).then(|| octets(to.address)))
        .with_any(RTA_PREFSRC as u32, source.map(octets))
        .with_any(RTA_GATEWAY as u32, gateway.map(octets))
        .with(RTA_OIF as u32, index.to_ne_bytes())
}

fn route(it: Route) -> Vec<u8> {
    let is_ipv4 = it.to.address.is_ipv4();
    let protocol = if it.source.is_some() { RTPROT_KERNEL } else { RTPROT_BOOT }.low_bits::<u8>();
    let scope = if it.gateway.is_none() && is_ipv4 { RT_SCOPE_LINK } else { RT_SCOPE_UNIVERSE };
    let class = [RT_TABLE_MAIN as u8, protocol, scope as u8, RTN_UNICAST as u8];
    let body = any_route(Route { source: it.source.filter(|_| is_ipv4), ..it }, class, 0, ETHERNET);
    body.with_any(RTA_PRIORITY as u32, (!is_ipv4).then(|| it.metric().to_ne_bytes()))
        .with_any(RTA_PREF as u32, (!is_ipv4).then_some([0]))
        .0
}

fn local_route(it: &Interface, own: Subnet) -> Vec<u8> {
    let source = Some(own.address).filter(IpAddr::is_ipv4);
    let prefix = if it.via == Via::Loopback && source.is_some() { own.prefix } else { full_prefix(own.address) };
    let scope = if source.is_some() { RT_SCOPE_HOST } else { RT_SCOPE_UNIVERSE };
    let class = [RT_TABLE_LOCAL as u8, RTPROT_KERNEL.low_bits::<u8>(), scope as u8, RTN_LOCAL as u8];
    any_route(Route { to: network_of(Subnet { prefix, ..own }), gateway: None, source }, class, 0, it.index).0
}

fn look_up_route(attributes: Attributes, family: u8, cx: &Context) -> Result<Vec<u8>> {
    let address = attributes.address(RTA_DST as u32, family)?.ok_or(Errno::EINVAL)?;
    let (source, hop) = network(cx).look(cx, |stack| stack.route_to(address))?;
    let (table, kind, index) = match hop {
        None => (RT_TABLE_LOCAL, RTN_LOCAL, LOOPBACK),
        Some(_) if address.is_multicast() => (RT_TABLE_MAIN, RTN_MULTICAST, ETHERNET),
        Some(_) => (RT_TABLE_MAIN, RTN_UNICAST, ETHERNET),
    };
    // Linux's IPv4 tells no table apart here, and calls the answer a cached route.
    let (table, flags) = if address.is_ipv4() { (RT_TABLE_MAIN, RTM_F_CLONED) } else { (table, 0) };
    let to = Subnet { address, prefix: full_prefix(address) };
    let found = Route { to, gateway: hop.filter(|hop| *hop != address), source: Some(source) };
    let body =
        any_route(found, [(table as u32).low_bits::<u8>(), 0, RT_SCOPE_UNIVERSE as u8, kind as u8], flags, index);
    Ok(body.with_any(RTA_UID as u32, address.is_ipv4().then(|| cx.credentials().user.real.to_ne_bytes())).0)
}

fn neighbour(it: Neighbour) -> Vec<u8> {
    let state = match it {
        Neighbour { is_fixed: true, .. } => NUD_PERMANENT,
        Neighbour { is_stale: true, .. } => NUD_STALE,
        _ => NUD_REACHABLE,
    };
    let head = [family_of(it.address).into(), ETHERNET, state | (RTN_UNICAST as u32) << 24];
    Body(head.map(u32::to_ne_bytes).concat()).with(NDA_DST as u32, octets(it.address)).with(NDA_LLADDR as u32, it.mac).0
}

/// Those that Linux starts with.
fn rules() -> Vec<Vec<u8>> {
    const TO_TABLE: u8 = 1;
    const FRA_PRIORITY: u32 = 6;
    let rule = |(family, priority, table): (u32, u32, rt_class_t)| {
        let head = [family.low_bits::<u8>(), 0, 0, 0, (table as u32).low_bits::<u8>(), 0, 0, TO_TABLE, 0, 0, 0, 0];
        Body(head.into()).with(FRA_PRIORITY, priority.to_ne_bytes()).0
    };
    let both = [AF_INET, AF_INET6].map(|family| [(family, 0, RT_TABLE_LOCAL), (family, 32766, RT_TABLE_MAIN)]);
    both.into_iter().flatten().chain([(AF_INET, 32767, RT_TABLE_DEFAULT)]).map(rule).collect()
}

//! What a program with `CAP_NET_ADMIN` can change. Each change is told to the netlink sockets that listen for it.
//!
//! They change only the guest's own stack. What it may send is still decided outside.

use alloc::vec::Vec;
use core::net::IpAddr;

use libos_net::{Neighbour, Stack, Subnet, Via};
use linux_raw_sys::general::CAP_NET_ADMIN;

use super::{ETHERNET, Interface, LOOPBACK_SUBNETS, Route, by_index, full_prefix, neighbours, network_of};
use crate::net::Context;
use crate::net::inet::network;
use crate::net::netlink::{Change, announce};
use crate::{Errno, Result};

/// Of addresses on an interface, of routes, and of fixed neighbours. A packet that is sent goes through them all.
const MOST_ENTRIES: usize = 256;
/// IPv6 needs this much.
const SMALLEST_MTU: u32 = 1280;
/// `IFF_UP`, `IFF_DEBUG`, `IFF_NOTRAILERS`, `IFF_NOARP`, `IFF_PROMISC`, `IFF_ALLMULTI`, and `IFF_MULTICAST` upwards.
const SETTABLE_FLAGS: u32 = 0xf3a5;

pub fn check_permission(cx: &Context) -> Result<()> {
    if cx.credentials().can(CAP_NET_ADMIN) { Ok(()) } else { Err(Errno::EPERM) }
}

fn change_ethernet<T>(cx: &Context, change: impl FnOnce(&mut libos_net::Interface) -> Result<T>) -> Result<T> {
    network(cx).look(cx, |stack| change(stack.interface_mut().ok_or(Errno::ENODEV)?))
}

fn push<T>(list: &mut Vec<T>, entry: T) -> Result<()> {
    (list.len() < MOST_ENTRIES).then(|| list.push(entry)).ok_or(Errno::ENOBUFS)
}

fn subnets_of(via: Via, stack: &mut Stack) -> Result<&mut Vec<Subnet>> {
    match via {
        Via::Loopback => Ok(stack.loopback_subnets()),
        Via::Ethernet => Ok(&mut stack.interface_mut().ok_or(Errno::ENODEV)?.subnets),
    }
}

/// An interface is always up, and keeps its other flags too.
pub fn set_flags(interface: &Interface, flags: u32) -> Result<()> {
    if (flags ^ interface.flags) & SETTABLE_FLAGS == 0 { Ok(()) } else { Err(Errno::EOPNOTSUPP) }
}

pub fn set_mtu(interface: &Interface, mtu: u32, cx: &Context) -> Result<()> {
    match interface.via {
        _ if mtu == interface.mtu => Ok(()),
        Via::Loopback => Err(Errno::EOPNOTSUPP),
        Via::Ethernet if mtu < SMALLEST_MTU || mtu as usize > network(cx).largest_mtu(cx) => Err(Errno::EINVAL),
        Via::Ethernet => {
            change_ethernet(cx, |ethernet| Ok(core::mem::replace(&mut ethernet.mtu, mtu as usize)))?;
            announce(Change::Link(&by_index(ETHERNET, cx)?), true, cx);
            Ok(())
        }
    }
}

pub fn add_address(interface: &Interface, subnet: Subnet, cx: &Context) -> Result<()> {
    let Subnet { address, prefix } = subnet;
    if prefix > full_prefix(address) {
        return Err(Errno::EINVAL);
    }
    if interface.subnets.iter().any(|it| it.address == address && (address.is_ipv6() || it.prefix == prefix)) {
        return Err(Errno::EEXIST);
    }
    let is_misplaced = address.is_loopback() && interface.via != Via::Loopback;
    if address.is_unspecified() || address.is_multicast() || address.to_canonical() != address || is_misplaced {
        return Err(Errno::EADDRNOTAVAIL);
    }
    network(cx).look(cx, |stack| push(subnets_of(interface.via, stack)?, subnet))?;
    announce(Change::Address(interface, subnet), true, cx);
    Ok(())
}

/// The routes through gateways that only this address reached go with it.
pub fn remove_address(interface: &Interface, subnet: Subnet, cx: &Context) -> Result<()> {
    if !interface.subnets.contains(&subnet) {
        return Err(Errno::EADDRNOTAVAIL);
    }
    if interface.via == Via::Loopback && LOOPBACK_SUBNETS.contains(&subnet) {
        return Err(Errno::EOPNOTSUPP);
    }
    network(cx).look(cx, |stack| subnets_of(interface.via, stack).map(|all| all.retain(|it| *it != subnet)))?;
    announce(Change::Address(interface, subnet), false, cx);
    let now = by_index(interface.index, cx)?;
    let is_lost = |gateway| subnet.contains(gateway) && !is_on_link(&now, gateway);
    now.routes.iter().filter(|it| it.gateway.is_some_and(is_lost)).try_for_each(|it| remove_route(*it, cx))
}

fn is_on_link(interface: &Interface, address: IpAddr) -> bool {
    interface.routes.iter().any(|route| route.gateway.is_none() && route.to.contains(address))
}

/// It goes before the other routes to that network. `is_known_on_link` vouches for a gateway that no route leads to.
pub fn add_route(to: Subnet, gateway: Option<IpAddr>, is_known_on_link: bool, cx: &Context) -> Result<()> {
    let ethernet = by_index(ETHERNET, cx).map_err(|error| gateway.map_or(error, |_| Errno::ENETUNREACH))?;
    let is_unfit = |it: IpAddr| it.is_ipv4() != to.address.is_ipv4() || it.is_multicast() || it.is_unspecified();
    if to.prefix > full_prefix(to.address) || network_of(to) != to || gateway.is_some_and(is_unfit) {
        return Err(Errno::EINVAL);
    }
    if gateway.is_some_and(|gateway| !is_known_on_link && !is_on_link(&ethernet, gateway)) {
        return Err(if to.address.is_ipv4() { Errno::ENETUNREACH } else { Errno::EHOSTUNREACH });
    }
    if ethernet.routes.iter().any(|it| (it.to, it.gateway) == (to, gateway)) {
        return Err(Errno::EEXIST);
    }
    change_ethernet(cx, |it| push(&mut it.routes, (to, gateway)).map(|()| it.routes.rotate_right(1)))?;
    announce(Change::Route(Route { to, gateway, source: None }), true, cx);
    Ok(())
}

/// The first route to that network, through `gateway` if one is given.
pub fn find_route(to: Subnet, gateway: Option<IpAddr>, cx: &Context) -> Result<Route> {
    let routes = by_index(ETHERNET, cx).map(|it| it.routes).unwrap_or_default();
    routes.into_iter().find(|it| it.to == to && (gateway.is_none() || it.gateway == gateway)).ok_or(Errno::ESRCH)
}

/// The route to an address's own network goes only with that address.
pub fn remove_route(route @ Route { to, .. }: Route, cx: &Context) -> Result<()> {
    if route.source.is_some() {
        return Err(Errno::EOPNOTSUPP);
    }
    change_ethernet(cx, |ethernet| {
        ethernet.routes.retain(|&(other, gateway)| (network_of(other), gateway) != (to, route.gateway));
        ethernet.gateways.retain(|&gateway| to.prefix != 0 || Some(gateway) != route.gateway);
        Ok(())
    })?;
    announce(Change::Route(route), false, cx);
    Ok(())
}

pub fn find_neighbour(address: IpAddr, cx: &Context) -> Result<Neighbour> {
    neighbours(cx).into_iter().find(|it| it.address == address).ok_or(Errno::ENOENT)
}

fn forget_neighbour(address: IpAddr, cx: &Context) -> Result<()> {
    network(cx).look(cx, |stack| stack.forget_neighbour(address));
    change_ethernet(cx, |it| Ok(it.neighbours.extract_if(.., |(other, _)| *other == address).count())).map(drop)
}

pub fn fix_neighbour(address: IpAddr, mac: [u8; 6], cx: &Context) -> Result<()> {
    forget_neighbour(address, cx)?;
    change_ethernet(cx, |ethernet| push(&mut ethernet.neighbours, (address, mac)))?;
    announce(Change::Neighbour(find_neighbour(address, cx)?), true, cx);
    Ok(())
}

pub fn remove_neighbour(address: IpAddr, cx: &Context) -> Result<()> {
    let neighbour = find_neighbour(address, cx)?;
    forget_neighbour(address, cx)?;
    announce(Change::Neighbour(neighbour), false, cx);
    Ok(())
}

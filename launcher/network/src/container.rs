//! Gives a guest the interface of the network namespace that the caller is in, which must be a container's.
//!
//! The interface keeps its settings. Two filters pass every frame between it and a tap.

use std::net::IpAddr;

use libos_launch::{Addressing, Neighbour, Network, Route, Subnet};

use crate::guard::MOST_ADDRESSES;
use crate::routing::{Interface, Routing};
use crate::tap::{GUARD, Tap};
use crate::{DEVICE, Error, Link, cannot};

/// Having it open is what makes a guest the namespace's only one.
const TAP: &str = "nabla";
/// The place of our filter on the container's interface: before any that another runtime left.
const FIRST: u16 = 1;
/// What container networks are made of. Anything else is probably the host's own.
const KINDS: [&str; 4] = ["veth", "tun", "macvlan", "ipvlan"];
const READ: &str = "read the container's network settings";
const REDIRECT: &str = "join the tap to the container's interface with the kernel's cls_u32 and act_mirred";

/// `None` if the namespace has only loopback. Only the library OS understands `offloads`.
pub fn attach(offloads: bool) -> Result<Option<Link>, Error> {
    let netlink = Routing::open().map_err(cannot(READ))?;
    let interfaces = netlink.interfaces().map_err(cannot(READ))?;
    let addresses = netlink.addresses().map_err(cannot(READ))?;
    let Some((interface, mac)) = choose(&interfaces, &addresses)? else { return Ok(None) };
    let settings = describe(&netlink, interface, addresses)?;

    let tap = open_tap(&netlink, &interfaces, offloads)?;
    netlink.redirect(tap.index, GUARD + 1, interface.index).map_err(cannot(REDIRECT))?;
    let (index, mtu) = (tap.index, u16::try_from(interface.mtu).unwrap_or(u16::MAX).min(65521));
    let link = tap.start(&netlink, mac, mtu, settings)?;
    if let Err(cause) = netlink.redirect(interface.index, FIRST, index) {
        _ = netlink.remove_filter(interface.index, FIRST);
        return Err(cannot(REDIRECT)(cause));
    }
    Ok(Some(link))
}

/// Gives the interface back to the namespace once its guest has ended. While a guest runs there, it does nothing.
pub fn release() -> Result<(), Error> {
    let netlink = Routing::open().map_err(cannot(READ))?;
    let interfaces = netlink.interfaces().map_err(cannot(READ))?;
    if !interfaces.iter().any(|it| it.name == TAP)
        && let Ok(Some((interface, _))) = choose(&interfaces, &netlink.addresses().map_err(cannot(READ))?)
    {
        // There is none if `attach` never got that far.
        _ = netlink.remove_filter(interface.index, FIRST);
    }
    Ok(())
}

fn choose<'a>(all: &'a [Interface], addresses: &[(u32, Subnet)]) -> Result<Option<(&'a Interface, [u8; 6])>, Error> {
    let is_in_use = |it: &&Interface| !it.is_loopback && it.name != TAP && addresses.iter().any(|a| a.0 == it.index);
    let in_use: Vec<_> = all.iter().filter(is_in_use).collect();
    match in_use[..] {
        [] => Ok(None),
        [only] if !only.is_up => Err(Error::InterfaceDown(only.name.clone())),
        [only @ &Interface { mac: Some(mac), .. }] if KINDS.contains(&only.kind.as_str()) => Ok(Some((only, mac))),
        [only] => Err(Error::InterfaceKind(only.name.clone())),
        _ => Err(Error::SeveralInterfaces(in_use.iter().map(|it| it.name.clone()).collect())),
    }
}

fn open_tap(netlink: &Routing, interfaces: &[Interface], offloads: bool) -> Result<Tap, Error> {
    let mut opened = Tap::open(TAP, offloads);
    // Something else has its name.
    if opened.as_ref().is_err_and(|cause| cause.raw_os_error() == Some(libc::EINVAL))
        && let Some(leftover) = interfaces.iter().find(|it| it.name == TAP)
    {
        opened = netlink.delete_interface(leftover.index).and_then(|()| Tap::open(TAP, offloads));
    }
    opened.map_err(|cause| match cause.raw_os_error() {
        Some(libc::EBUSY) => Error::Occupied,
        _ => cannot("make a tap with /dev/net/tun")(cause),
    })
}

fn describe(netlink: &Routing, interface: &Interface, addresses: Vec<(u32, Subnet)>) -> Result<Network, Error> {
    fn on<T>(interface: &Interface, all: Vec<(u32, T)>) -> Vec<T> {
        all.into_iter().filter(|(index, _)| *index == interface.index).map(|(_, it)| it).collect()
    }

    let (subnets, routes) = (on(interface, addresses), on(interface, netlink.routes().map_err(cannot(READ))?));
    if subnets.len() > MOST_ADDRESSES {
        return Err(Error::TooManyAddresses(subnets.len()));
    }
    let neighbours = netlink.fixed_neighbours(interface.index).map_err(cannot(READ))?;
    let neighbours = neighbours.into_iter().map(|(address, mac)| Neighbour { address, mac }).collect();
    let mut network = Network { device: DEVICE.into(), neighbours, ..Network::default() };
    for Subnet { address, prefix } in subnets {
        match address {
            IpAddr::V4(address) if network.ipv4.is_none() => {
                network.ipv4 = Some(Addressing { address, prefix, gateway: None });
            }
            IpAddr::V6(address) if network.ipv6.is_none() => {
                network.ipv6 = Some(Addressing { address, prefix, gateway: None });
            }
            address => network.more_addresses.push(Subnet { address, prefix }),
        }
    }
    for route @ Route { to, gateway } in routes {
        match (to.prefix, gateway, &mut network.ipv4, &mut network.ipv6) {
            (0, Some(IpAddr::V4(gateway)), Some(ours), _) => _ = ours.gateway.get_or_insert(gateway),
            (0, Some(IpAddr::V6(gateway)), _, Some(ours)) => _ = ours.gateway.get_or_insert(gateway),
            _ => network.routes.push(route),
        }
    }
    Ok(network)
}

//! Connects a guest to the network namespace that the caller is in, which must be a container's.
//!
//! A guest that is alone there takes the interface, which keeps its settings: two filters pass every frame between it and
//! a tap. Any other [shares the namespace](crate::namespace).

use std::net::IpAddr;

use libos_launch::{Addressing, Neighbour, Network, Route, Subnet};

use crate::guard::MOST_ADDRESSES;
use crate::namespace::{self, Namespace};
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

/// How a Linux guest is to use its namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// It takes over the interface.
    Direct,
    /// It leaves the interface to the namespace's kernel, and uses that through a network server.
    Server,
}

#[derive(Debug)]
pub enum Attachment {
    Direct(Box<Link>),
    Server(Box<Namespace>),
}

/// `None` if the namespace has only loopback, or no more yet, unless `is_last_chance` and that is worth sharing.
///
/// Without a `mode`, a Linux guest takes the interface if there is only one and no guest shares it.
pub fn attach(is_linux: bool, mode: Option<Mode>, is_last_chance: bool) -> Result<Option<Attachment>, Error> {
    let netlink = Routing::open().map_err(cannot(READ))?;
    let interfaces = netlink.interfaces().map_err(cannot(READ))?;
    let addresses = netlink.addresses().map_err(cannot(READ))?;
    let (in_use, may_share) = (in_use(&interfaces, &addresses)?, is_linux && mode != Some(Mode::Direct));
    if in_use.is_empty() && !is_last_chance {
        return Ok(None);
    }
    let (settings, is_shared) = (describe(&netlink, &in_use, addresses)?, namespace::is_shared());
    if may_share && (mode.is_some() || is_shared || in_use.len() > 1) {
        if interfaces.iter().any(|it| it.name == TAP) {
            open_tap(&netlink, &interfaces, true)?;
        }
        // A guest that was killed may have left its filter.
        in_use.iter().filter(|_| !is_shared).for_each(|(it, _)| _ = netlink.remove_filter(it.index, FIRST));
        return Ok(Some(Attachment::Server(Namespace::join(settings, in_use.first().map(|it| it.1))?.into())));
    }
    let (&(interface, mac), offloads) = match &in_use[..] {
        [] => return Ok(None),
        _ if is_shared => return Err(Error::Occupied),
        [only] => (only, is_linux),
        _ => return Err(Error::SeveralInterfaces(in_use.iter().map(|it| it.0.name.clone()).collect())),
    };

    let tap = open_tap(&netlink, &interfaces, offloads)?;
    netlink.redirect(tap.index, GUARD + 1, interface.index).map_err(cannot(REDIRECT))?;
    let (index, mtu) = (tap.index, u16::try_from(interface.mtu).unwrap_or(u16::MAX).min(65521));
    let link = tap.start(&netlink, mac, mtu, settings)?;
    if let Err(cause) = netlink.redirect(interface.index, FIRST, index) {
        _ = netlink.remove_filter(interface.index, FIRST);
        return Err(cannot(REDIRECT)(cause));
    }
    Ok(Some(Attachment::Direct(link.into())))
}

/// Gives the interface back to the namespace once its guest has ended. While a guest runs there, it does nothing.
pub fn release() -> Result<(), Error> {
    let netlink = Routing::open().map_err(cannot(READ))?;
    let interfaces = netlink.interfaces().map_err(cannot(READ))?;
    if !interfaces.iter().any(|it| it.name == TAP)
        && !namespace::is_shared()
        && let Ok([(interface, _)]) = in_use(&interfaces, &netlink.addresses().map_err(cannot(READ))?).as_deref()
    {
        // There is none if `attach` never got that far.
        _ = netlink.remove_filter(interface.index, FIRST);
    }
    Ok(())
}

/// Each with its MAC.
fn in_use<'a>(all: &'a [Interface], addresses: &[(u32, Subnet)]) -> Result<Vec<(&'a Interface, [u8; 6])>, Error> {
    let is_in_use = |it: &&Interface| !it.is_loopback && it.name != TAP && addresses.iter().any(|a| a.0 == it.index);
    let check = |it: &'a Interface| match it.mac {
        _ if !it.is_up => Err(Error::InterfaceDown(it.name.clone())),
        Some(mac) if KINDS.contains(&it.kind.as_str()) => Ok((it, mac)),
        _ => Err(Error::InterfaceKind(it.name.clone())),
    };
    all.iter().filter(is_in_use).map(check).collect()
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

/// The guest has one interface, with the addresses and routes of them all.
fn describe(
    netlink: &Routing,
    in_use: &[(&Interface, [u8; 6])],
    addresses: Vec<(u32, Subnet)>,
) -> Result<Network, Error> {
    fn on<T>(in_use: &[(&Interface, [u8; 6])], all: Vec<(u32, T)>) -> Vec<T> {
        all.into_iter().filter(|(index, _)| in_use.iter().any(|it| it.0.index == *index)).map(|(_, it)| it).collect()
    }

    let (subnets, routes) = (on(in_use, addresses), on(in_use, netlink.routes().map_err(cannot(READ))?));
    if subnets.len() > MOST_ADDRESSES {
        return Err(Error::TooManyAddresses(subnets.len()));
    }
    let neighbours = in_use.first().map(|it| netlink.fixed_neighbours(it.0.index)).transpose().map_err(cannot(READ))?;
    let neighbours = neighbours.into_iter().flatten().map(|(address, mac)| Neighbour { address, mac }).collect();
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

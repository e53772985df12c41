//! `--network bridge`: gives a guest an address, published ports and a way out, through a tap or the network server.

use std::net::Ipv4Addr;
use std::path::Path;

use libos_launch::{Addressing, Network};
use nabla_spec::{Bridge, NetworkPath};
use net_job::{Access, IPV6_PREFIX, Segment, Way};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::names::Resolver;
use crate::{DEVICE, Error, Link, Port, cannot, ports, routed, served};

/// The addresses that QEMU and slirp give.
const LINUX: (Ipv4Addr, u8, Ipv4Addr) = (Ipv4Addr::new(10, 0, 2, 15), 24, Ipv4Addr::new(10, 0, 2, 2));
/// Those of Solo5's and MirageOS's examples.
const UNIKERNEL: (Ipv4Addr, u8) = (Ipv4Addr::new(10, 0, 0, 2), 24);
const ETHERNET_MTU: u16 = 1500;

pub struct Connection {
    pub link: Link,
    pub ports: Vec<Port>,
    /// None leaves the image's.
    pub resolv_conf: Option<String>,
}

/// The guest that this process is about to become.
pub struct Caller<'a> {
    pub is_unikernel: bool,
    pub instance: Option<Instance<'a>>,
    /// What a network knows it as, besides its name and the aliases that it was given.
    pub aliases: &'a [String],
    /// Those that this process had before the guest's limit.
    pub cpus: &'a [usize],
}

#[derive(Clone, Copy)]
pub struct Instance<'a> {
    pub id: &'a str,
    pub name: &'a str,
    /// Where its server's door is.
    pub folder: &'a Path,
}

/// Finds the mistakes that only the home can tell of. It changes nothing.
pub fn check(bridge: &Bridge) -> Result<(), Error> {
    bridge.membership.iter().try_for_each(|membership| served::check(bridge, membership).map(drop))
}

/// All that it sets up ends with the calling process, which must have one thread.
pub fn connect(bridge: &Bridge, caller: &Caller) -> Result<Connection, Error> {
    let (ports, is_unikernel) = (ports::bind(&bridge.ports)?, caller.is_unikernel);
    let (resolver, mut segment) = (Resolver::of_host(&bridge.name_servers), segment(bridge, is_unikernel)?);
    let needs_server = bridge.membership.is_some() || !bridge.allowed_out.is_empty();
    let (name_servers, forwarders) = match needs_server {
        true => (Vec::new(), resolver.servers().into()),
        false => (resolver.in_reach(), vec![resolver.behind_gateway()]),
    };
    let access =
        Access { allows_host: bridge.allows_host, name_servers, forwarders, allowed_out: bridge.allowed_out.clone() };
    // A tap takes longer to make and to remove than a short command runs. And a unikernel's usual address may be in use
    // on the host's own network.
    let is_worth_a_tap = !ports.is_empty() && (!is_unikernel || bridge.address.is_some());
    let needs_address = bridge.address.is_none() && !is_unikernel;
    let link = match (bridge.path, &bridge.membership) {
        (_, Some(membership)) => served::on_network((bridge, membership), (segment, access), &ports, caller)?,
        _ if needs_server => served::alone(segment, access, &ports, caller)?,
        (Some(NetworkPath::Tap), _) => {
            routed::connect(needs_address, &mut segment, (&access, &resolver), &ports, caller)?
        }
        (None, _) if is_worth_a_tap && routed::is_open() => {
            let mut on_tap = segment;
            let link = routed::connect(needs_address, &mut on_tap, (&access, &resolver), &ports, caller);
            link.inspect(|_| segment = on_tap).or_else(|_| served::alone(segment, access, &ports, caller))?
        }
        _ => served::alone(segment, access, &ports, caller)?,
    };
    let resolv_conf = if needs_server { resolver.through_server() } else { resolver.for_guest(segment.gateway) };
    Ok(Connection { link, ports: ports.into_iter().map(|(port, _)| port).collect(), resolv_conf: Some(resolv_conf) })
}

/// For a sidecar of `owner`.
pub fn share(owner: Instance, caller: &Caller) -> Result<Connection, Error> {
    let (mut link, way) = served::as_sidecar((owner.id, owner.name, owner.folder), caller)?;
    let Way::Tap(uplink) = way else {
        return Ok(Connection { link, ports: Vec::new(), resolv_conf: Some(Resolver::of_host(&[]).through_server()) });
    };
    (link.settings.ipv4, link.settings.ipv6) = (uplink.ipv4, uplink.ipv6);
    Ok(Connection { link, ports: Vec::new(), resolv_conf: uplink.resolv_conf })
}

pub(crate) fn random_mac() -> Result<[u8; 6], Error> {
    let mut mac = [2; 6];
    getrandom(&mut mac[1..], GetRandomFlags::empty()).map_err(cannot("choose a MAC"))?;
    Ok(mac)
}

fn segment(bridge: &Bridge, is_unikernel: bool) -> Result<Segment, Error> {
    let first_other = |address: Ipv4Addr, prefix: u8| {
        let first = (address.to_bits() & !u32::MAX.unbounded_shr(prefix.into())) + 1;
        (address, prefix, Ipv4Addr::from(first + u32::from(first == address.to_bits())))
    };
    let (guest, prefix, gateway) = match bridge.address {
        Some(Addressing { address, prefix, gateway: Some(gateway) }) => (address, prefix, gateway),
        Some(Addressing { address, prefix, gateway: None }) => first_other(address, prefix),
        None if is_unikernel => first_other(UNIKERNEL.0, UNIKERNEL.1),
        None => LINUX,
    };
    let mac = random_mac()?;
    let has_default_route = !is_unikernel || bridge.address.is_some_and(|it| it.gateway.is_some());
    // Only the library OS understands them.
    let offloads = !is_unikernel;
    Ok(Segment { mac, mtu: ETHERNET_MTU, offloads, guest, prefix, gateway, ipv6: None, has_default_route })
}

pub(crate) fn settings(segment: &Segment) -> Network {
    let ipv4 = Some(Addressing { address: segment.guest, prefix: segment.prefix, gateway: Some(segment.gateway) });
    let gateway = segment.on_ipv6(segment.gateway);
    let ipv6 = segment.on_ipv6(segment.guest).map(|address| Addressing { address, prefix: IPV6_PREFIX, gateway });
    Network { device: DEVICE.into(), ipv4, ipv6, is_new: true, ..Network::default() }
}

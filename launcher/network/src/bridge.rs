//! `--network bridge`: gives a guest an address, published ports and a way out, through a tap or the network server.

use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsRawFd, OwnedFd};

use libos_launch::{Addressing, Network};
use nabla_spec::{Bridge, NetworkPath};
use net_job::{Access, Job, Segment};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair, sockopt};
use rustix::rand::{GetRandomFlags, getrandom};
use tender_loader::Wire;

use crate::names::Resolver;
use crate::{DEVICE, Error, Link, Port, cannot, ports, routed, server};

/// The addresses that QEMU and slirp give.
const LINUX: (Ipv4Addr, u8, Ipv4Addr) = (Ipv4Addr::new(10, 0, 2, 15), 24, Ipv4Addr::new(10, 0, 2, 2));
/// Those of Solo5's and MirageOS's examples.
const UNIKERNEL: (Ipv4Addr, u8) = (Ipv4Addr::new(10, 0, 0, 2), 24);
const ETHERNET_MTU: u16 = 1500;
/// A frame costs the same two system calls however long it is.
const SERVER_MTU: u16 = 65520;

pub struct Connection {
    pub link: Link,
    pub ports: Vec<Port>,
    pub resolv_conf: String,
}

/// All that it sets up ends with the calling process, which must have one thread.
pub fn connect(bridge: &Bridge, is_unikernel: bool) -> Result<Connection, Error> {
    let ports = ports::bind(&bridge.ports)?;
    let resolver = Resolver::of_host(&bridge.name_servers);
    let mut segment = segment(bridge, is_unikernel, resolver.behind_gateway())?;
    let access = Access { allows_host: bridge.allows_host, name_servers: resolver.in_reach() };
    // A tap takes longer to make and to remove than a short command runs. And a unikernel's usual address may be in use
    // on the host's own network.
    let is_worth_a_tap = !ports.is_empty() && (!is_unikernel || bridge.address.is_some());
    let needs_address = bridge.address.is_none() && !is_unikernel;
    let link = match bridge.path {
        Some(NetworkPath::Tap) => routed::connect(needs_address, &mut segment, &access, &ports)?,
        None if is_worth_a_tap && routed::is_open() => {
            let mut on_tap = segment;
            let link = routed::connect(needs_address, &mut on_tap, &access, &ports);
            link.inspect(|_| segment = on_tap).or_else(|_| through_server(segment, access, &ports))?
        }
        _ => through_server(segment, access, &ports)?,
    };
    let ports = ports.into_iter().map(|(port, _)| port).collect();
    Ok(Connection { link, ports, resolv_conf: resolver.for_guest(segment.gateway) })
}

fn segment(bridge: &Bridge, is_unikernel: bool, name_server: IpAddr) -> Result<Segment, Error> {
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
    let mut mac = [2; 6];
    getrandom(&mut mac[1..], GetRandomFlags::empty()).map_err(cannot("choose a MAC"))?;
    let has_default_route = !is_unikernel || bridge.address.is_some_and(|it| it.gateway.is_some());
    // Only the library OS understands them.
    let offloads = !is_unikernel;
    Ok(Segment { mac, mtu: ETHERNET_MTU, offloads, guest, prefix, gateway, name_server, has_default_route })
}

fn through_server(mut segment: Segment, access: Access, ports: &[(Port, OwnedFd)]) -> Result<Link, Error> {
    // With a connected kind of socket, a guest whose server was killed would be woken for ever.
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let (descriptor, far) =
        socketpair(AddressFamily::UNIX, SocketType::DGRAM, flags, None).map_err(cannot("make a socket"))?;
    _ = sockopt::set_socket_send_buffer_size(&descriptor, 1 << 20);
    if segment.offloads {
        segment.mtu = SERVER_MTU;
    }
    let link = net_job::Link::Frames([far.as_raw_fd(), descriptor.as_raw_fd()], access);
    server::start(&Job { segment, link }, ports)?;
    let wire = if segment.offloads { Wire::RelayWithOffloads } else { Wire::Relay };
    Ok(Link { descriptor, mac: segment.mac, mtu: segment.mtu, settings: settings(&segment), wire, rules: None })
}

pub(crate) fn settings(segment: &Segment) -> Network {
    let ipv4 = Some(Addressing { address: segment.guest, prefix: segment.prefix, gateway: Some(segment.gateway) });
    Network { device: DEVICE.into(), ipv4, is_new: true, ..Network::default() }
}

//! Root's path: a tap of the guest's own, which the host's kernel routes and translates.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use libos_launch::Route;
use nabla_host::process::own_pidfd;
use net_job::{Access, Segment, TAP_PREFIX, TapJob};
use rustix::net::netdevice::index_to_name;

use crate::bridge::{Caller, settings};
use crate::names::Resolver;
use crate::routing::Routing;
use crate::tap::Tap;
use crate::{Error, Link, Port, Protocol, cannot, conntrack, nat, own_tap, server};

/// Set aside for benchmarks by RFC 2544, so no real host has one. Each guest gets a /30.
const BLOCK: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 0);
pub const MOST_TAPS: u32 = 1 << 14;
/// The guest may send to the first that is free, even after the server's death. So they are ports that no service has
/// been assigned, and that nobody gets by chance.
const NOTICE_PORTS: [u16; 5] = [4, 6, 8, 10, 12];
const PATIENCE: Duration = Duration::from_secs(3);
const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";

fn is_forwarding() -> bool {
    fs::read(FORWARDING).is_ok_and(|setting| setting.starts_with(b"1"))
}

/// Whether the host already passes packets on, with no firewall that could stop ours.
pub fn is_open() -> bool {
    let has_old_firewall = || fs::read_to_string("/proc/net/ip_tables_names").is_ok_and(|all| all.contains("filter"));
    is_forwarding() && nat::has_firewall().is_ok_and(|has| !has) && !has_old_firewall()
}

/// It sets the addresses of `segment`, unless the user chose them.
pub fn connect(
    needs_address: bool,
    segment: &mut Segment,
    (access, resolver): (&Access, &Resolver),
    ports: &[(Port, OwnedFd)],
    caller: &Caller,
) -> Result<Link, Error> {
    if let Some((port, _)) = ports.iter().find(|(port, _)| port.protocol == Protocol::Udp && port.address.is_ipv6()) {
        return Err(Error::PortOnTap(*port));
    }
    if access.forwarders[0].is_ipv6() {
        return Err(Error::NameServerOnTap);
    }
    let netlink = Routing::open().map_err(cannot("open a netlink socket"))?;
    let (number, tap) = open_tap(segment.offloads)?;
    if needs_address {
        let network = BLOCK.to_bits() + 4 * number;
        (segment.gateway, segment.guest, segment.prefix) = ((network + 1).into(), (network + 2).into(), 30);
    }
    await_free_route(&netlink, segment)?;

    let index = tap.index;
    let mut link = tap.start(&netlink, segment.mac, segment.mtu, settings(segment))?;
    netlink.add_address(index, segment.gateway, segment.prefix).map_err(cannot("give the tap its address"))?;
    netlink.route_loopback(index).map_err(cannot("set the tap's route_localnet"))?;
    let published: Vec<_> = ports.iter().map(|(port, _)| *port).collect();
    let is_proxied = segment.offloads && published.iter().any(|port| port.address.is_ipv6());
    // Root without the capability for low ports goes without.
    let notices = is_proxied.then(|| open_for_notices(segment));
    let notices = notices.filter(|it| !it.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::PermissionDenied));
    let (notices, proxy_port) = notices.transpose().map_err(cannot("make the network server's socket"))?.unzip();
    link.settings.proxy_port = proxy_port.map(u32::from);
    let rules = nat::install(index, segment, access, &published, proxy_port)
        .map_err(cannot("add the guest's rules to nftables"))?;
    let own = netlink.addresses().map_err(cannot("read the host's addresses"))?;
    let is_local = |address: Ipv4Addr| address.is_loopback() || own.iter().any(|(_, it)| it.address == address);
    conntrack::forget_datagrams(&published, is_local).map_err(cannot("clear the published ports' old flows"))?;
    // Whoever closes a tap last waits for the kernel to remove it, and that shouldn't delay the guest's exit status.
    let held = vec![rules.as_fd().as_raw_fd(), link.descriptor.as_raw_fd()];
    let notices = notices.as_ref().map(AsRawFd::as_raw_fd);
    let (pidfd, listeners) = (own_pidfd().map_err(cannot("watch the guest"))?, server::listeners(ports));
    let proxy = TapJob { address: segment.guest, pidfd: pidfd.as_raw_fd(), listeners, held, notices };
    own_tap::start_server(&mut link, Some(proxy), Some(resolver.for_guest(segment.gateway)), caller)?;
    link.held = Some(rules.into());
    if !is_forwarding() {
        fs::write(FORWARDING, "1").map_err(cannot("turn on net.ipv4.ip_forward"))?;
        eprintln!("solo5-nabla: turned on net.ipv4.ip_forward for --network=tap; it stays on");
    }
    Ok(link)
}

/// A guest's tap goes only after its exit status, so the next guest with that address may find the route still there.
fn await_free_route(netlink: &Routing, segment: &Segment) -> Result<(), Error> {
    let start = Instant::now();
    loop {
        let routes = netlink.routes().map_err(cannot("read the host's routes"))?;
        let Some((index, _)) = routes.iter().find(|(_, route)| overlaps(route, segment)) else { return Ok(()) };
        let is_ours = index_to_name(&netlink.0, *index).map_or(true, |name| name.starts_with(TAP_PREFIX));
        if !is_ours || start.elapsed() > PATIENCE {
            return Err(Error::RouteInUse { address: segment.guest, prefix: segment.prefix });
        }
        thread::sleep(Duration::from_millis(5));
    }
}

/// Also returns its port, which the guest uses too.
fn open_for_notices(segment: &Segment) -> io::Result<(UdpSocket, u16)> {
    let socket = UdpSocket::bind(&NOTICE_PORTS.map(|port| SocketAddr::from((segment.gateway, port)))[..])?;
    let port = socket.local_addr()?.port();
    socket.connect((segment.guest, port))?;
    socket.set_nonblocking(true)?;
    Ok((socket, port))
}

/// The name settles who gets an address. It starts from the process's id, since the kernel remembers a dead guest's
/// flows for a while.
fn open_tap(offloads: bool) -> Result<(u32, Tap), Error> {
    for number in (0..MOST_TAPS).map(|step| (std::process::id() + step) % MOST_TAPS) {
        match Tap::open(&format!("{TAP_PREFIX}{number}"), offloads) {
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EBUSY | libc::EINVAL)) => {}
            result => return Ok((number, result.map_err(cannot("make a tap with /dev/net/tun"))?)),
        }
    }
    Err(Error::TooManyTaps)
}

/// Routes as wide as a VPN's two halves of the Internet don't count.
fn overlaps(Route { to, .. }: &Route, segment: &Segment) -> bool {
    let IpAddr::V4(address) = to.address else { return false };
    to.prefix >= 8
        && (address.to_bits() ^ segment.guest.to_bits()).leading_zeros() >= to.prefix.min(segment.prefix).into()
}

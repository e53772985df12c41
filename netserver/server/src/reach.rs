//! Decides where a guest's traffic may go.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;

use ipnet::Ipv6Net;
use libos_net::{Ends, RESOLVER, Report, Time};
use nabla_netlink::Netlink;
use net_job::{Access, DNS, IPV6_PREFIX, METADATA_SERVICES, Network, Segment, TAP_PREFIX};
use netlink_bindings::rt_route::{Request, Rtmsg};
use rustix::io::Errno;
use rustix::net::netdevice::index_to_name;
use smoltcp::wire::IpProtocol;

use crate::egress::{Egress, Permit};
use crate::log::Log;

const fn net(head: [u16; 3], prefix: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(head[0], head[1], head[2], 0, 0, 0, 0, 0), prefix)
}

/// As [`METADATA_SERVICES`]: the networks of Amazon's, Google's, Alibaba's, Oracle's, Akamai's and Scaleway's.
const METADATA_NETWORKS: [Ipv6Net; 6] = [
    net([0xfd00, 0xec2, 0], 64),
    net([0xfd20, 0xce, 0], 64),
    net([0xfd00, 0x100, 0], 64),
    net([0xfd00, 0xc1, 0], 64),
    net([0xfd00, 0xa9fe, 0xa9fe], 64),
    Ipv6Net::new_assert(Ipv6Addr::new(0xfd00, 0x42, 0, 0, 0, 0, 0, 0x42), 128),
];
/// A translator takes these to the address of IPv4 that they end in (RFC 6052).
const TRANSLATED: Ipv6Net = net([0x64, 0xff9b, 0], 96);

/// What the guest is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Closed,
    NetworkUnreachable,
    HostUnreachable,
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::NETUNREACH | Errno::NETDOWN | Errno::AFNOSUPPORT | Errno::ADDRNOTAVAIL => Self::NetworkUnreachable,
            Errno::CONNREFUSED => Self::Closed,
            _ => Self::HostUnreachable,
        }
    }
}

impl Refusal {
    /// The gateway's ICMP error for a packet with these ends.
    pub fn report(self, segment: &Segment, ends: &Ends) -> Report {
        let from = match ends.remote.ip() {
            _ if segment.gateway.is_unspecified() => ends.local.ip(),
            from if from.is_loopback() => from,
            IpAddr::V4(_) => segment.gateway.into(),
            IpAddr::V6(_) => segment.on_ipv6(segment.gateway).map_or(ends.local.ip(), Into::into),
        };
        match self {
            Self::Closed => Report::closed_port(from),
            Self::NetworkUnreachable => Report::no_route(from),
            Self::HostUnreachable => Report::no_host(from),
        }
    }
}

/// Where the host's routes lead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// With what the host is to call.
    Outside(SocketAddr),
    Host,
    /// Another guest's tap, or a whole network.
    Forbidden,
}

pub type Locate = Rc<dyn Fn(SocketAddr) -> Result<Place, Errno>>;

pub struct Reach {
    pub segment: Segment,
    pub access: Access,
    /// In a container's namespace, the engine decides.
    pub is_open: bool,
    pub network: Option<Rc<Network>>,
    pub egress: Option<Egress>,
    pub log: Log,
    pub locate: Locate,
}

impl Reach {
    /// Whether the guest's packets for it would come to the gateway, to be passed on.
    pub fn is_outside(&self, address: IpAddr) -> bool {
        match address {
            IpAddr::V4(address) => {
                !matches!(address.octets(), [0 | 127 | 224.., ..])
                    && ![self.segment.gateway, self.segment.guest].contains(&address)
                    && self.network.as_ref().is_none_or(|it| !it.subnet.contains(&address))
            }
            IpAddr::V6(address) => {
                let own = self.segment.ipv6.map(|prefix| Ipv6Net::new_assert(prefix, IPV6_PREFIX));
                (matches!(address.octets(), [0x20..0x40 | 0xfc | 0xfd, ..]) || TRANSLATED.contains(&address))
                    && own.is_some_and(|own| !own.contains(&address))
            }
        }
    }

    /// A client's own address, if the guest could answer to it.
    pub fn visible_address(&self, client: SocketAddr) -> Option<SocketAddr> {
        let is_usable = client.is_ipv4() && client.port() != 0 && self.segment.has_default_route;
        (is_usable && self.is_outside(client.ip())).then_some(client)
    }

    /// Whether questions about names go there.
    pub fn is_resolver(&self, to: SocketAddr) -> bool {
        to == RESOLVER.into() || to.port() == DNS && self.segment.is(self.segment.gateway, to.ip())
    }

    /// Whether the server must read those questions, and can't just pass them on.
    pub fn reads_questions(&self) -> bool {
        self.network.is_some() || self.egress.is_some()
    }

    pub fn is_internal(&self) -> bool {
        self.network.as_ref().is_some_and(|it| it.is_internal)
    }

    /// Turns the address that a guest named into the one that the host is to call. A ping has port 0.
    pub fn decide(&mut self, to: SocketAddr, protocol: IpProtocol, now: Time) -> Result<SocketAddr, Refusal> {
        if self.is_open {
            return Ok(to);
        }
        if self.is_resolver(to) {
            return self.access.forwarders.first().map(|server| (*server, DNS).into()).ok_or(Refusal::Closed);
        }
        if self.is_internal() {
            return Err(Refusal::NetworkUnreachable);
        }
        let permit = self.egress.as_ref().map_or(Some(Permit::Listed), |egress| egress.permit(to));
        let outcome = permit.ok_or(Refusal::Closed).and_then(|permit| self.judge(to, permit));
        match protocol {
            _ if self.egress.is_none() || outcome != Err(Refusal::Closed) => {}
            IpProtocol::Tcp => self.log.refusal(format_args!("a connection to {to}"), now),
            IpProtocol::Udp => self.log.refusal(format_args!("a datagram to {to}"), now),
            _ => self.log.refusal(format_args!("a ping to {}", to.ip()), now),
        }
        outcome
    }

    fn judge(&self, to: SocketAddr, permit: Permit) -> Result<SocketAddr, Refusal> {
        let is_closed = match to.ip() {
            address if !self.is_outside(address) => true,
            IpAddr::V4(address) if to.port() == DNS && self.access.name_servers.contains(&address) => return Ok(to),
            IpAddr::V4(address) => address.is_link_local() || METADATA_SERVICES.contains(&address),
            IpAddr::V6(address) if TRANSLATED.contains(&address) => {
                let [.., a, b, c, d] = address.octets();
                self.judge((Ipv4Addr::new(a, b, c, d), to.port()).into(), permit) == Err(Refusal::Closed)
            }
            IpAddr::V6(address) => METADATA_NETWORKS.iter().any(|it| it.contains(&address)),
        };
        match if is_closed { Place::Forbidden } else { (self.locate)(to)? } {
            Place::Outside(to) => Ok(to),
            Place::Host if self.access.allows_host && permit == Permit::Listed => Ok(to),
            Place::Host | Place::Forbidden => Err(Refusal::Closed),
        }
    }
}

/// The kernel is asked each time, so an address that the host gains later counts.
pub fn locate(netlink: &Netlink, to: SocketAddr) -> Result<Place, Errno> {
    const IPV4: (u8, u8) = (2, 32);
    const IPV6: (u8, u8) = (10, 128);
    let (rtm_family, rtm_dst_len) = if to.is_ipv4() { IPV4 } else { IPV6 };
    let mut request = Request::new().op_getroute_do(&Rtmsg { rtm_family, rtm_dst_len, ..Rtmsg::new() });
    request.encode().push_dst(to.ip());
    let replies = netlink.ask(&request, |(header, route)| Some((header.rtm_type, route.get_oif().ok())));
    let (kind, interface) =
        replies.map_err(|cause| Errno::from_io_error(&cause).unwrap_or(Errno::IO))?.pop().ok_or(Errno::IO)?;
    match kind {
        libc::RTN_LOCAL => Ok(Place::Host),
        libc::RTN_UNICAST => {
            let name = index_to_name(netlink, interface.ok_or(Errno::IO)?)?;
            let is_guests = name.strip_prefix(TAP_PREFIX).is_some_and(|number| number.parse::<u32>().is_ok());
            Ok(if is_guests { Place::Forbidden } else { Place::Outside(to) })
        }
        _ => Ok(Place::Forbidden),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::SEGMENT;
    use crate::journal::Journal;

    /// With `is_host`, every address is the host's own.
    fn reach(allows_host: bool, is_host: bool) -> Reach {
        let name_servers = vec![Ipv4Addr::new(169, 254, 0, 53), Ipv4Addr::new(192, 0, 2, 53)];
        let forwarders = vec![[127, 0, 0, 53].into()];
        let access = Access { allows_host, name_servers, forwarders, allowed_out: Vec::new() };
        let locate = Rc::new(move |to| Ok(if is_host { Place::Host } else { Place::Outside(to) }));
        Reach { segment: SEGMENT, access, is_open: false, network: None, egress: None, log: Log::default(), locate }
    }

    fn decide(reach: &mut Reach, to: &str) -> Option<String> {
        reach.decide(to.parse().unwrap(), IpProtocol::Tcp, 0).ok().map(|it| it.to_string())
    }

    #[test]
    fn link_local_addresses_are_closed_whatever_is_allowed() {
        for to in ["169.254.169.254:80", "169.254.169.254:53", "169.254.0.0:0", "169.254.0.53:80", "[fe80::1]:80"] {
            for (allows_host, is_host) in [(false, false), (true, false), (true, true)] {
                assert_eq!(decide(&mut reach(allows_host, is_host), to), None, "{to}");
            }
        }
        for to in ["169.253.255.255:80", "169.255.0.0:80", "[2001:db8::1]:80", "[64:ff9b::c000:201]:80"] {
            assert_eq!(decide(&mut reach(false, false), to).as_deref(), Some(to));
        }
    }

    #[test]
    fn metadata_services_elsewhere_are_closed_whatever_is_allowed() {
        let ipv4 = ["100.80.80.80", "100.96.0.96", "100.100.100.200", "168.63.129.16", "192.0.0.192"];
        let ipv6 = ["[fd00:ec2::254]", "[fd00:ec2::23]", "[fd20:ce::254]", "[fd00:42::42]", "[fd00:c1::a9fe:a9fe]"];
        let disguised = ["[::ffff:169.254.169.254]", "[64:ff9b::a9fe:a9fe]", "[::a9fe:a9fe]"];
        for address in ipv4.iter().chain(&ipv6).chain(&disguised) {
            for (allows_host, port) in [(false, 80), (true, 80), (true, 32526), (true, 53), (true, 0)] {
                assert_eq!(decide(&mut reach(allows_host, false), &format!("{address}:{port}")), None, "{address}");
            }
        }
        for to in ["100.100.100.100:80", "168.63.129.17:80", "[fd00:42::43]:80"] {
            assert_eq!(decide(&mut reach(false, false), to).as_deref(), Some(to));
        }
    }

    #[test]
    fn a_name_server_is_open_wherever_it_is_but_only_for_names() {
        assert_eq!(decide(&mut reach(false, false), "169.254.0.53:53").as_deref(), Some("169.254.0.53:53"));
        let on_host = &mut reach(false, true);
        assert_eq!(decide(on_host, "192.0.2.53:53").as_deref(), Some("192.0.2.53:53"));
        assert_eq!(decide(on_host, "10.0.2.2:53").as_deref(), Some("127.0.0.53:53"));
        for to in ["192.0.2.53:54", "192.0.2.53:0", "192.0.2.1:53", "10.0.2.2:80", "127.0.0.11:80"] {
            assert_eq!(decide(on_host, to), None, "{to}");
        }
    }

    #[test]
    fn allowing_the_host_opens_neither_its_loopback_nor_other_guests() {
        let reach = &mut reach(true, true);
        assert_eq!(decide(reach, "192.0.2.1:80").as_deref(), Some("192.0.2.1:80"));
        for to in ["127.0.0.1:80", "127.0.0.53:53", "0.0.0.0:80", "224.0.0.1:80", "255.255.255.255:80", "10.0.2.2:80"] {
            assert_eq!(decide(reach, to), None, "{to}");
        }
        for to in ["[::1]:80", "[::]:80", "[ff02::1]:80", "[::ffff:127.0.0.1]:80"] {
            assert_eq!(decide(reach, to), None, "{to}");
        }
        reach.locate = Rc::new(|_| Ok(Place::Forbidden));
        assert_eq!(decide(reach, "198.19.0.2:80"), None);
    }

    #[test]
    fn a_name_opens_no_address_of_the_host_and_no_list_opens_a_metadata_service() {
        let allowed = ["a.test", "192.0.2.1", "169.254.0.0/16"].map(|it| it.parse().unwrap());
        for is_host in [false, true] {
            let mut egress = Egress::recover(allowed.to_vec(), &Journal::new(1).unwrap().areas[0]);
            let named = ["192.0.2.2", "169.254.169.254", "127.0.0.1", "100.100.100.200"];
            named.iter().for_each(|address| egress.open("a.test", address.parse().unwrap()));
            let reach = &mut Reach { egress: Some(egress), ..reach(true, is_host) };
            let is_open =
                ["192.0.2.1", "192.0.2.3"].iter().chain(&named).map(|it| decide(reach, &format!("{it}:80")).is_some());
            assert_eq!(is_open.collect::<Vec<_>>(), [true, false, !is_host, false, false, false]);
        }
    }
}

//! Decides where a guest's traffic may go.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::rc::Rc;

use nabla_netlink::Netlink;
use net_job::{Access, DNS, METADATA_SERVICES, Segment, TAP_PREFIX};
use netlink_bindings::rt_route::{Request, Rtmsg};
use rustix::io::Errno;
use rustix::net::netdevice::index_to_name;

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
            Errno::NETUNREACH | Errno::NETDOWN => Self::NetworkUnreachable,
            Errno::CONNREFUSED => Self::Closed,
            _ => Self::HostUnreachable,
        }
    }
}

/// Turns the address that a guest named into the one that the host is to call. A ping has port 0.
pub type Reach = Rc<dyn Fn(SocketAddrV4) -> Result<SocketAddr, Refusal>>;

/// Where the host's routes lead an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    Outside,
    Host,
    /// Another guest's tap, or a whole network.
    Forbidden,
}

pub struct Rules {
    pub segment: Segment,
    pub access: Access,
}

/// Whether the guest's packets for it would come to the gateway, to be passed on.
pub fn is_outside(segment: &Segment, address: Ipv4Addr) -> bool {
    !matches!(address.octets(), [0 | 127 | 224.., ..]) && address != segment.gateway && address != segment.guest
}

impl Rules {
    /// The kernel is asked each time, so an address that the host gains later counts.
    pub fn on_this_host(self) -> io::Result<Reach> {
        let netlink = Netlink::routing()?;
        Ok(Rc::new(move |to| self.decide(to, |address| locate(&netlink, address))))
    }

    fn decide(
        &self,
        to: SocketAddrV4,
        locate: impl FnOnce(Ipv4Addr) -> Result<Place, Errno>,
    ) -> Result<SocketAddr, Refusal> {
        let (address, is_question) = (*to.ip(), to.port() == DNS);
        if is_question && address == self.segment.gateway {
            return Ok((self.segment.name_server, DNS).into());
        }
        let is_open = is_outside(&self.segment, address)
            && (is_question && self.access.name_servers.contains(&address)
                || !address.is_link_local()
                    && !METADATA_SERVICES.contains(&address)
                    && match locate(address)? {
                        Place::Outside => true,
                        Place::Host => self.access.allows_host,
                        Place::Forbidden => false,
                    });
        if is_open { Ok(to.into()) } else { Err(Refusal::Closed) }
    }
}

fn locate(netlink: &Netlink, address: Ipv4Addr) -> Result<Place, Errno> {
    const IPV4: u8 = 2;
    let mut request = Request::new().op_getroute_do(&Rtmsg { rtm_family: IPV4, rtm_dst_len: 32, ..Rtmsg::new() });
    request.encode().push_dst(address.into());
    let replies = netlink.ask(&request, |(header, route)| Some((header.rtm_type, route.get_oif().ok())));
    let (kind, interface) =
        replies.map_err(|cause| Errno::from_io_error(&cause).unwrap_or(Errno::IO))?.pop().ok_or(Errno::IO)?;
    match kind {
        libc::RTN_LOCAL => Ok(Place::Host),
        libc::RTN_UNICAST => {
            let name = index_to_name(netlink, interface.ok_or(Errno::IO)?)?;
            let is_guests = name.strip_prefix(TAP_PREFIX).is_some_and(|number| number.parse::<u32>().is_ok());
            Ok(if is_guests { Place::Forbidden } else { Place::Outside })
        }
        _ => Ok(Place::Forbidden),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hostile::SEGMENT;

    fn decide(allows_host: bool, to: &str, place: Place) -> Option<String> {
        let name_servers = vec![Ipv4Addr::new(169, 254, 0, 53), Ipv4Addr::new(192, 0, 2, 53)];
        let rules = Rules { segment: SEGMENT, access: Access { allows_host, name_servers } };
        rules.decide(to.parse().unwrap(), |_| Ok(place)).ok().map(|it| it.to_string())
    }

    #[test]
    fn link_local_addresses_are_closed_whatever_is_allowed() {
        for to in ["169.254.169.254:80", "169.254.169.254:53", "169.254.0.0:0", "169.254.255.255:1", "169.254.0.53:80"]
        {
            for (allows_host, place) in [(false, Place::Outside), (true, Place::Outside), (true, Place::Host)] {
                assert_eq!(decide(allows_host, to, place), None, "{to}");
            }
        }
        for to in ["169.253.255.255:80", "169.255.0.0:80"] {
            assert_eq!(decide(false, to, Place::Outside).as_deref(), Some(to));
        }
    }

    #[test]
    fn metadata_services_elsewhere_are_closed_whatever_is_allowed() {
        for address in ["100.80.80.80", "100.96.0.96", "100.100.100.200", "168.63.129.16", "192.0.0.192"] {
            for (allows_host, port) in [(false, 80), (true, 80), (true, 32526), (true, 53), (true, 0)] {
                assert_eq!(decide(allows_host, &format!("{address}:{port}"), Place::Outside), None, "{address}");
            }
        }
        for to in ["100.100.100.100:80", "168.63.129.17:80"] {
            assert_eq!(decide(false, to, Place::Outside).as_deref(), Some(to));
        }
    }

    #[test]
    fn a_name_server_is_open_wherever_it_is_but_only_for_names() {
        assert_eq!(decide(false, "169.254.0.53:53", Place::Outside).as_deref(), Some("169.254.0.53:53"));
        assert_eq!(decide(false, "192.0.2.53:53", Place::Host).as_deref(), Some("192.0.2.53:53"));
        assert_eq!(decide(false, "10.0.2.2:53", Place::Host).as_deref(), Some("127.0.0.53:53"));
        for to in ["192.0.2.53:54", "192.0.2.53:0", "192.0.2.1:53", "10.0.2.2:80"] {
            assert_eq!(decide(false, to, Place::Host), None, "{to}");
        }
    }

    #[test]
    fn allowing_the_host_opens_neither_its_loopback_nor_other_guests() {
        assert_eq!(decide(true, "192.0.2.1:80", Place::Host).as_deref(), Some("192.0.2.1:80"));
        for to in ["127.0.0.1:80", "127.0.0.53:53", "0.0.0.0:80", "224.0.0.1:80", "255.255.255.255:80", "10.0.2.2:80"] {
            assert_eq!(decide(true, to, Place::Host), None, "{to}");
        }
        assert_eq!(decide(true, "198.19.0.2:80", Place::Forbidden), None);
    }
}

//! The interfaces, addresses and routes of this network namespace, through rtnetlink.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use libos_launch::{Route, Subnet};
use nabla_netlink::Netlink;
use netlink_bindings::rt_addr::Ifaddrmsg;
use netlink_bindings::rt_link::{Ifinfomsg, OpSetlinkDo};
use netlink_bindings::rt_neigh::Ndmsg;
use netlink_bindings::rt_route::Rtmsg;
use netlink_bindings::{rt_addr, rt_link, rt_neigh, rt_route, utils};

const IPV4: u8 = 2;
const IPV6: u8 = 10;
const UP: u32 = 1;

pub struct Interface {
    pub index: u32,
    pub name: String,
    /// Such as `veth`. Empty for hardware.
    pub kind: String,
    pub is_up: bool,
    pub is_loopback: bool,
    /// `None` unless it is Ethernet.
    pub mac: Option<[u8; 6]>,
    pub mtu: u32,
}

fn link_header(index: u32) -> Ifinfomsg {
    Ifinfomsg { ifi_index: index.cast_signed(), ..Ifinfomsg::new() }
}

/// Sets the flags in `raised`.
fn set_link(index: u32, raised: u32) -> OpSetlinkDo<'static> {
    rt_link::Request::new().op_setlink_do(&Ifinfomsg { ifi_flags: raised, ifi_change: raised, ..link_header(index) })
}

pub struct Routing(pub Netlink);

impl Routing {
    pub fn open() -> io::Result<Self> {
        Netlink::routing().map(Self)
    }

    pub fn interfaces(&self) -> io::Result<Vec<Interface>> {
        self.0.ask(&rt_link::Request::new().op_getlink_dump(&Ifinfomsg::new()), |(header, link)| {
            let kind = link.get_linkinfo().and_then(|information| information.get_kind()).unwrap_or_default();
            let address = link.get_address().ok().filter(|_| header.ifi_type == libc::ARPHRD_ETHER);
            Some(Interface {
                index: header.ifi_index.cast_unsigned(),
                name: link.get_ifname().ok()?.to_string_lossy().into(),
                kind: kind.to_string_lossy().into(),
                is_up: header.ifi_flags & UP != 0,
                is_loopback: header.ifi_type == libc::ARPHRD_LOOPBACK,
                mac: address.and_then(|address| address.try_into().ok()),
                mtu: link.get_mtu().ok()?,
            })
        })
    }

    /// Each with its interface's index. IPv6's link-local ones are left out.
    pub fn addresses(&self) -> io::Result<Vec<(u32, Subnet)>> {
        self.0.ask(&rt_addr::Request::new().op_getaddr_dump(&Ifaddrmsg::new()), |(header, found)| {
            let address = found.get_local().or_else(|_| found.get_address()).ok()?;
            let is_link_local = matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
            (!is_link_local).then_some((header.ifa_index, Subnet { address, prefix: header.ifa_prefixlen }))
        })
    }

    /// The main table, each with its interface's index. Of two routes to one network, the preferred comes first.
    pub fn routes(&self) -> io::Result<Vec<(u32, Route)>> {
        self.0.ask(&rt_route::Request::new().op_getroute_dump(&Rtmsg::new()), |(header, route)| {
            let anywhere = match (header.rtm_family, header.rtm_table, header.rtm_type) {
                (IPV4, libc::RT_TABLE_MAIN, libc::RTN_UNICAST) => Ipv4Addr::UNSPECIFIED.into(),
                (IPV6, libc::RT_TABLE_MAIN, libc::RTN_UNICAST) => Ipv6Addr::UNSPECIFIED.into(),
                _ => return None,
            };
            let to = Subnet { address: route.get_dst().unwrap_or(anywhere), prefix: header.rtm_dst_len };
            Some((route.get_oif().ok()?, Route { to, gateway: route.get_gateway().ok() }))
        })
    }

    /// The neighbours on an interface whose MAC was set by hand, since they answer no question.
    pub fn fixed_neighbours(&self, interface: u32) -> io::Result<Vec<(IpAddr, [u8; 6])>> {
        self.0.ask(&rt_neigh::Request::new().op_getneigh_dump(&Ndmsg::new()), |(header, found)| {
            (header.ndm_ifindex.cast_unsigned() == interface && header.ndm_state & libc::NUD_PERMANENT != 0)
                .then_some((found.get_dst().ok()?, found.get_lladdr().ok()?.try_into().ok()?))
        })
    }

    /// Brings a tap up, with room for `queue` frames. The host gets no IPv6 address on it, and so stays silent.
    pub fn raise(&self, index: u32, mtu: u16, queue: u32) -> io::Result<()> {
        const NO_ADDRESS: u8 = 1;
        let (mut silence, mut raise) = (set_link(index, 0), set_link(index, UP));
        silence.encode().nested_af_spec().nested_inet6().push_addr_gen_mode(NO_ADDRESS);
        // This fails on a host without IPv6.
        _ = self.0.change(&silence);
        raise.encode().push_mtu(mtu.into()).push_txqlen(queue);
        self.0.change(&raise)
    }

    pub fn add_address(&self, index: u32, address: Ipv4Addr, prefix: u8) -> io::Result<()> {
        let header = Ifaddrmsg { ifa_family: IPV4, ifa_prefixlen: prefix, ifa_index: index, ..Ifaddrmsg::new() };
        let mut request = rt_addr::Request::new().set_create().op_newaddr_do(&header);
        request.encode().push_local(address.into());
        self.0.change(&request)
    }

    /// Lets replies from this interface be translated back to the loopback address that the request came from.
    pub fn route_loopback(&self, index: u32) -> io::Result<()> {
        const ROUTE_LOCALNET: u16 = 26;
        // The kernel shows these settings as an array, which is what the bindings know, but takes them as attributes.
        let mut settings = Vec::new();
        utils::push_header(&mut settings, ROUTE_LOCALNET, 4);
        settings.extend(1_u32.to_ne_bytes());
        let mut request = set_link(index, 0);
        request.encode().nested_af_spec().nested_inet().push_conf(&settings);
        self.0.change(&request)
    }

    pub fn delete_interface(&self, index: u32) -> io::Result<()> {
        self.0.change(&rt_link::Request::new().op_dellink_do(&link_header(index)))
    }
}

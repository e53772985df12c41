//! The interfaces, addresses and routes of this network namespace, through rtnetlink.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use libc::{IFA_ADDRESS, IFA_LOCAL, IFLA_ADDRESS, IFLA_IFNAME, IFLA_INFO_KIND, IFLA_LINKINFO, IFLA_MTU};
use libos_launch::{Route, Subnet};
use nabla_netlink::{Attributes, CREATE, Netlink, attribute, nest};

const IPV4: u8 = 2;
const IPV6: u8 = 10;
const UP: u32 = 1;
const PERMANENT: u8 = 0x80;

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

fn address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

/// `struct ifinfomsg`, which sets the flags in `raised`.
fn link_header(index: u32, raised: u32) -> Vec<u8> {
    [0, index, raised, raised].map(u32::to_ne_bytes).concat()
}

pub struct Routing(pub Netlink);

impl Routing {
    pub fn open() -> io::Result<Self> {
        Netlink::open(None).map(Self)
    }

    pub fn interfaces(&self) -> io::Result<Vec<Interface>> {
        let read = |body: &Vec<u8>| {
            let (&[_, _, h0, h1, i0, i1, i2, i3, flags, ..], rest) = body.split_first_chunk::<16>()?;
            let (hardware, found) = (u16::from_ne_bytes([h0, h1]), Attributes(rest));
            Some(Interface {
                index: u32::from_ne_bytes([i0, i1, i2, i3]),
                name: found.text(IFLA_IFNAME)?,
                kind: found.inside(IFLA_LINKINFO).and_then(|it| it.text(IFLA_INFO_KIND)).unwrap_or_default(),
                is_up: u32::from(flags) & UP != 0,
                is_loopback: hardware == libc::ARPHRD_LOOPBACK,
                mac: found.array(IFLA_ADDRESS).filter(|_| hardware == libc::ARPHRD_ETHER),
                mtu: found.number(IFLA_MTU)?,
            })
        };
        Ok(self.0.dump(libc::RTM_GETLINK, &[0; 16])?.iter().filter_map(read).collect())
    }

    /// Each with its interface's index. IPv6's link-local ones are left out.
    pub fn addresses(&self) -> io::Result<Vec<(u32, Subnet)>> {
        let read = |body: &Vec<u8>| {
            let (&[_, prefix, _, _, index @ ..], rest) = body.split_first_chunk::<8>()?;
            let address = address(Attributes(rest).get(IFA_LOCAL).or(Attributes(rest).get(IFA_ADDRESS))?)?;
            let is_link_local = matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
            (!is_link_local).then_some((u32::from_ne_bytes(index), Subnet { address, prefix }))
        };
        Ok(self.0.dump(libc::RTM_GETADDR, &[0; 8])?.iter().filter_map(read).collect())
    }

    /// The main table, each with its interface's index. Of two routes to one network, the preferred comes first.
    pub fn routes(&self) -> io::Result<Vec<(u32, Route)>> {
        let read = |body: &Vec<u8>| {
            let (&[family, prefix, _, _, table, _, _, kind, ..], rest) = body.split_first_chunk::<12>()?;
            let anywhere = match (family, table, kind) {
                (IPV4, libc::RT_TABLE_MAIN, libc::RTN_UNICAST) => Ipv4Addr::UNSPECIFIED.into(),
                (IPV6, libc::RT_TABLE_MAIN, libc::RTN_UNICAST) => Ipv6Addr::UNSPECIFIED.into(),
                _ => return None,
            };
            let found = Attributes(rest);
            let to = Subnet { address: found.get(libc::RTA_DST).and_then(address).unwrap_or(anywhere), prefix };
            let route = Route { to, gateway: found.get(libc::RTA_GATEWAY).and_then(address) };
            Some((found.number(libc::RTA_OIF)?, route))
        };
        Ok(self.0.dump(libc::RTM_GETROUTE, &[0; 12])?.iter().filter_map(read).collect())
    }

    /// The neighbours on an interface whose MAC was set by hand, since they answer no question.
    pub fn fixed_neighbours(&self, interface: u32) -> io::Result<Vec<(IpAddr, [u8; 6])>> {
        let read = |body: &Vec<u8>| {
            let (&[_, _, _, _, i0, i1, i2, i3, state, ..], rest) = body.split_first_chunk::<12>()?;
            let found =
                (u32::from_ne_bytes([i0, i1, i2, i3]) == interface && state & PERMANENT != 0).then_some(rest)?;
            Some((address(Attributes(found).get(libc::NDA_DST)?)?, Attributes(found).array(libc::NDA_LLADDR)?))
        };
        Ok(self.0.dump(libc::RTM_GETNEIGH, &[0; 12])?.iter().filter_map(read).collect())
    }

    /// Brings a tap up, with room for `queue` frames. The host gets no IPv6 address on it, and so stays silent.
    pub fn raise(&self, index: u32, mtu: u16, queue: u32) -> io::Result<()> {
        const ADDRESS_GENERATION: u16 = 8;
        const NONE: u8 = 1;
        let silent = nest(libc::IFLA_AF_SPEC, &[nest(IPV6.into(), &[attribute(ADDRESS_GENERATION, [NONE])])]);
        // This fails on a host without IPv6.
        _ = self.0.change(libc::RTM_SETLINK, 0, &[link_header(index, 0), silent]);
        let mtu = attribute(IFLA_MTU, u32::from(mtu).to_ne_bytes());
        let queue = attribute(libc::IFLA_TXQLEN, queue.to_ne_bytes());
        self.0.change(libc::RTM_SETLINK, 0, &[link_header(index, UP), mtu, queue])
    }

    pub fn add_address(&self, index: u32, address: Ipv4Addr, prefix: u8) -> io::Result<()> {
        let header = [[IPV4, prefix, 0, 0], index.to_ne_bytes()].concat();
        self.0.change(libc::RTM_NEWADDR, CREATE, &[header, attribute(IFA_LOCAL, address.octets())])
    }

    /// Lets replies from this interface be translated back to the loopback address that the request came from.
    pub fn route_loopback(&self, index: u32) -> io::Result<()> {
        const SETTINGS: u16 = 1;
        const ROUTE_LOCALNET: u16 = 26;
        let settings = nest(IPV4.into(), &[nest(SETTINGS, &[attribute(ROUTE_LOCALNET, 1_u32.to_ne_bytes())])]);
        self.0.change(libc::RTM_SETLINK, 0, &[link_header(index, 0), nest(libc::IFLA_AF_SPEC, &[settings])])
    }

    pub fn delete_interface(&self, index: u32) -> io::Result<()> {
        self.0.change(libc::RTM_DELLINK, 0, &[link_header(index, 0)])
    }
}

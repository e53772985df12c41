//! The multicast groups that the interfaces are in. Switches and routers hear of them by IGMPv2 and MLDv1.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use smoltcp::wire::{EthernetProtocol, IpProtocol, checksum};

use super::input::ALL_NODES;
use super::neighbours::solicited_node;
use super::{HEADROOM, IpHeader, Link, Packet, Via};
use crate::{Error, Result, SECOND, Time};

const MOST_GROUPS: usize = 1024;
const ALL_HOSTS: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 1);
const ALL_ROUTERS: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 2);
const ALL_ROUTERS_V6: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 2);

#[derive(Default)]
pub struct Groups {
    /// Each with the number of its sockets.
    joined: BTreeMap<(Via, IpAddr), usize>,
    /// Until then a query for all groups gets no answer, so that a flood of them isn't multiplied.
    quiet_until: Time,
}

/// Every interface is in these groups, and never says so.
fn is_all_hosts(group: IpAddr) -> bool {
    group == ALL_HOSTS || group == ALL_NODES
}

pub fn group_mac(group: IpAddr) -> [u8; 6] {
    match group {
        IpAddr::V4(group) => {
            let [_, a, b, c] = group.octets();
            [1, 0, 0x5e, a & 0x7f, b, c]
        }
        IpAddr::V6(group) => {
            let [.., a, b, c, d] = group.octets();
            [0x33, 0x33, a, b, c, d]
        }
    }
}

impl Link {
    pub fn is_member(&self, via: Via, group: IpAddr) -> bool {
        is_all_hosts(group) || self.groups.joined.contains_key(&(via, group))
    }

    pub fn groups(&self) -> impl Iterator<Item = (Via, IpAddr, usize)> {
        self.groups.joined.iter().map(|(&(via, group), &sockets)| (via, group, sockets))
    }

    pub fn join(&mut self, via: Via, group: IpAddr) -> Result<()> {
        if let Some(sockets) = self.groups.joined.get_mut(&(via, group)) {
            *sockets += 1;
        } else if self.groups.joined.len() < MOST_GROUPS {
            self.groups.joined.insert((via, group), 1);
            self.report(via, group, true);
        } else {
            return Err(Error::NoBuffers);
        }
        Ok(())
    }

    pub fn leave(&mut self, via: Via, group: IpAddr) {
        match self.groups.joined.get_mut(&(via, group)) {
            Some(sockets @ 2..) => *sockets -= 1,
            _ => {
                self.groups.joined.remove(&(via, group));
                self.report(via, group, false);
            }
        }
    }

    /// Takes IGMP or ICMPv6, and ignores all but queries.
    pub fn receive_query(&mut self, packet: &Packet) -> Option<()> {
        let asked: IpAddr = match (packet.ip_header.source, &*packet.payload) {
            (IpAddr::V4(_), all @ &[0x11, _, _, _, a, b, c, d, ..]) if checksum::data(all) == u16::MAX => {
                [a, b, c, d].into()
            }
            (IpAddr::V6(_), [130, _, _, _, _, _, _, _, rest @ ..]) => (*rest.first_chunk::<16>()?).into(),
            _ => return None,
        };
        if asked.is_unspecified() {
            if self.now < self.groups.quiet_until {
                return None;
            }
            self.groups.quiet_until = self.now + SECOND / 10;
        }
        let solicited = self.interface.subnets.iter().filter_map(|subnet| match subnet.address {
            IpAddr::V6(ours) => Some(solicited_node(ours).into()),
            IpAddr::V4(_) => None,
        });
        let ours = self.groups().filter(|(via, ..)| *via == Via::Ethernet).map(|(_, group, _)| group).chain(solicited);
        let is_meant = |group: &IpAddr| *group == asked || asked.is_unspecified() && group.is_ipv4() == asked.is_ipv4();
        for group in ours.filter(is_meant).collect::<Vec<_>>() {
            self.report(Via::Ethernet, group, true);
        }
        Some(())
    }

    /// Its IP header has the router alert, which no other packet of ours needs.
    fn report(&mut self, via: Via, group: IpAddr, is_member: bool) {
        if via == Via::Loopback || is_all_hosts(group) {
            return;
        }
        let on_link = if group.is_ipv4() { group } else { Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0).into() };
        let (to, kind, packet): (IpAddr, _, _) = match (self.source_for(on_link), group) {
            (Ok(IpAddr::V4(source)), IpAddr::V4(group)) => {
                let (kind, to) = if is_member { (0x16, group) } else { (0x17, ALL_ROUTERS) };
                let mut header = [0x46, 0xc0, 0, 32, 0, 0, 0x40, 0, 1, IpProtocol::Igmp.into(), 0, 0].to_vec();
                header.extend([source.octets(), to.octets(), [0x94, 4, 0, 0]].as_flattened());
                let mut message = [[kind, 0, 0, 0], group.octets()].concat();
                for (part, at) in [(&mut header, 10), (&mut message, 2)] {
                    let sum = !checksum::data(part);
                    part[at..at + 2].copy_from_slice(&sum.to_be_bytes());
                }
                (to.into(), EthernetProtocol::Ipv4, [header, message].concat())
            }
            (Ok(IpAddr::V6(source)), IpAddr::V6(group)) => {
                let (kind, to) = if is_member { (131, group) } else { (132, ALL_ROUTERS_V6) };
                let mut message = [&[kind, 0, 0, 0, 0, 0, 0, 0], &group.octets()[..]].concat();
                let sum = !IpHeader::new(source.into(), to.into(), IpProtocol::Icmpv6).sum(&message);
                message[2..4].copy_from_slice(&sum.to_be_bytes());
                let header = [0x60, 0, 0, 0, 0, 32, IpProtocol::HopByHop.into(), 1];
                let alert = [IpProtocol::Icmpv6.into(), 0, 5, 2, 0, 0, 1, 0];
                let packet = [&header[..], &source.octets(), &to.octets(), &alert, &message].concat();
                (to.into(), EthernetProtocol::Ipv6, packet)
            }
            _ => return,
        };
        self.payload(packet.len()).copy_from_slice(&packet);
        let start = self.prepend_ethernet(HEADROOM, group_mac(to), kind, Default::default());
        self.transmit(start..HEADROOM + packet.len());
    }
}

//! The options that join and leave multicast groups, and choose the interface for sending to them.

use alloc::vec::Vec;
use core::net::IpAddr;

use libos_net::{PerFamily, Via};
use linux_raw_sys::net::*;

use super::{Inet, address, network};
use crate::net::options::Name;
use crate::net::{Context, interfaces};
use crate::{Errno, Result};

/// The size of `struct group_req`, and where its address lies.
const GROUP_REQUEST: usize = 136;
const GROUP_OFFSET: usize = 8;

/// The interface that a socket has chosen.
#[derive(Clone, Copy, Default)]
pub struct Choice {
    pub via: PerFamily<Option<Via>>,
    /// The address by which IPv4's was named, if it was.
    address: [u8; 4],
}

pub fn is_membership(name: Name) -> bool {
    matches!(
        name,
        (SOL_IP, IP_ADD_MEMBERSHIP | IP_DROP_MEMBERSHIP)
            | (SOL_IPV6, IPV6_ADD_MEMBERSHIP | IPV6_DROP_MEMBERSHIP)
            | (SOL_IP | SOL_IPV6, MCAST_JOIN_GROUP | MCAST_LEAVE_GROUP)
    )
}

/// The interface with this index, or else this address. Zeroes name none.
pub fn find_interface(index: [u8; 4], address: [u8; 4], cx: &Context) -> Result<Option<Via>> {
    let (index, address) = (u32::from_ne_bytes(index), IpAddr::from(address));
    let is_meant = |it: &interfaces::Interface| match index {
        0 => it.subnets.iter().any(|own| own.address == address || own.address.is_loopback() && own.contains(address)),
        _ => it.index == index,
    };
    if index == 0 && address.is_unspecified() {
        return Ok(None);
    }
    interfaces::all(cx).into_iter().find(is_meant).map(|it| Some(it.via)).ok_or(Errno::ENODEV)
}

impl Inet {
    pub(super) fn change_membership(&self, (level, option): Name, value: &[u8], cx: &Context) -> Result<()> {
        if self.common.is_stream() {
            return Err(Errno::EPROTO);
        }
        let (group, index, address): (IpAddr, _, _) = match (level, option, value.as_chunks::<4>().0) {
            (_, MCAST_JOIN_GROUP | MCAST_LEAVE_GROUP, &[index, ..]) if value.len() >= GROUP_REQUEST => {
                let family = if level == SOL_IP { AF_INET } else { AF_INET6 };
                (address::decode(family, &value[GROUP_OFFSET..]).or(Err(Errno::EINVAL))?.ip(), index, [0; 4])
            }
            (_, MCAST_JOIN_GROUP | MCAST_LEAVE_GROUP, _) => return Err(Errno::EINVAL),
            (SOL_IP, _, &[group, address]) => (group.into(), [0; 4], address),
            (SOL_IP, _, &[group, address, index, ..]) => (group.into(), index, address),
            (SOL_IPV6, _, &[_, _, _, _, index, ..]) => (value.as_chunks::<16>().0[0].into(), index, [0; 4]),
            _ => return Err(Errno::EINVAL),
        };
        let via = find_interface(index, address, cx);
        if matches!(option, IP_ADD_MEMBERSHIP | IPV6_ADD_MEMBERSHIP | MCAST_JOIN_GROUP) {
            via.and_then(|via| Ok(network(cx).act(cx, |stack| stack.join(self.id, via, group))?))
        } else {
            let via = via.or(Err(Errno::EADDRNOTAVAIL))?;
            Ok(network(cx).act(cx, |stack| stack.leave(self.id, via, group))?)
        }
    }

    pub(super) fn choose_multicast_interface(&self, level: u32, value: &[u8], cx: &Context) -> Result<()> {
        let mut choice = self.multicast.get();
        match (level, value.as_chunks::<4>().0) {
            (SOL_IP, _) if self.common.is_stream() => return Err(Errno::EINVAL),
            _ if self.common.is_stream() => return Err(Errno::ENOPROTOOPT),
            (SOL_IP, words @ (&[address] | &[_, address, ..])) => {
                let index = words.get(2).copied().unwrap_or_default();
                (choice.via.v4, choice.address) =
                    (find_interface(index, address, cx).or(Err(Errno::EADDRNOTAVAIL))?, address);
            }
            (SOL_IPV6, &[index, ..]) => choice.via.v6 = find_interface(index, [0; 4], cx)?,
            _ => return Err(Errno::EINVAL),
        }
        self.multicast.set(choice);
        Ok(())
    }

    /// `IPV6_PKTINFO` as an option. As on Linux, only its interface counts, and only a group leaves that open.
    pub(super) fn choose_interface_by_packet_info(&self, value: &[u8], cx: &Context) -> Result<()> {
        let (index, mut choice) = (value.as_chunks().0.get(4).ok_or(Errno::EINVAL)?, self.multicast.get());
        choice.via.v6 = find_interface(*index, [0; 4], cx)?.or(choice.via.v6);
        self.multicast.set(choice);
        Ok(())
    }

    pub(super) fn multicast_interface(&self, level: u32) -> Vec<u8> {
        let Choice { via, address } = self.multicast.get();
        if level == SOL_IP { address } else { via.v6.map_or(0, interfaces::index_of).to_ne_bytes() }.into()
    }
}

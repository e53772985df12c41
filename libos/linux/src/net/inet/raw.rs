//! Who may open ping sockets, and the options of raw sockets.

use alloc::vec::Vec;

use libos_net::{DatagramOptions, Filter};
use linux_raw_sys::net::*;

use super::{Inet, network};
use crate::net::options::{Name, integers, number};
use crate::net::socket::Common;
use crate::net::{Context, ping_groups};
use crate::{Errno, Result};

/// `ICMP_FILTER` and `ICMPV6_FILTER`.
const TYPE_FILTER: u32 = 1;

#[derive(Clone, Copy)]
pub struct Settings {
    /// Negative for none.
    checksum_offset: i32,
    blocked_types: [u32; 8],
}

impl Settings {
    pub fn new(common: &Common) -> Self {
        let is_icmpv6 = (common.family, common.protocol) == (AF_INET6, SOL_ICMPV6);
        Self { checksum_offset: if is_icmpv6 { 2 } else { -1 }, blocked_types: [0; 8] }
    }
}

pub fn icmp_of(family: u32) -> u32 {
    if family == AF_INET { IPPROTO_ICMP as u32 } else { IPPROTO_ICMPV6 }
}

pub fn may_ping(cx: &Context) -> bool {
    let ([first, last], credentials) = (ping_groups(cx), cx.credentials());
    credentials.groups.iter().chain([&credentials.group.effective]).any(|group| (first..=last).contains(group))
}

impl Inet {
    fn header_option(&self) -> Name {
        if self.common.family == AF_INET { (SOL_IP, IP_HDRINCL) } else { (SOL_IPV6, IPV6_HDRINCL) }
    }

    /// Those that a ping or raw socket starts with.
    pub(super) fn set_first_options(&self, cx: &Context) -> Result<()> {
        if self.common.protocol == IPPROTO_RAW as u32 {
            self.common.settings.set(self.header_option(), 1, cx)?;
        }
        self.apply_option((SOL_SOCKET, SO_REUSEADDR), &number(1)?, cx)
    }

    pub(super) fn is_raw_option(&self, name: Name) -> bool {
        self.raw.is_some()
            && self.common.has_level(name.0)
            && matches!(name, (SOL_RAW | SOL_ICMPV6, _) | (SOL_IPV6, IPV6_CHECKSUM))
    }

    /// The size of the filter of ICMP's types, if `name` names that.
    fn type_filter_size(&self, name: Name) -> Result<usize> {
        match (self.common.family, name) {
            (AF_INET, (SOL_RAW, TYPE_FILTER)) | (AF_INET6, (SOL_ICMPV6, TYPE_FILTER))
                if self.common.protocol != icmp_of(self.common.family) =>
            {
                Err(Errno::EOPNOTSUPP)
            }
            (AF_INET, (SOL_RAW, TYPE_FILTER)) => Ok(4),
            (AF_INET6, (SOL_ICMPV6, TYPE_FILTER)) => Ok(32),
            _ => Err(Errno::ENOPROTOOPT),
        }
    }

    pub(super) fn raw_option(&self, name: Name) -> Result<Vec<u8>> {
        let settings = self.raw.as_ref().ok_or(Errno::ENOPROTOOPT)?.get();
        match (self.common.family, name) {
            (AF_INET6, (SOL_RAW | SOL_IPV6, IPV6_CHECKSUM)) => number(settings.checksum_offset),
            _ => Ok(settings.blocked_types.map(u32::to_ne_bytes).as_flattened()[..self.type_filter_size(name)?].into()),
        }
    }

    pub(super) fn set_raw_option(&self, name: Name, value: &[u8]) -> Result<()> {
        let raw = self.raw.as_ref().ok_or(Errno::ENOPROTOOPT)?;
        let mut settings = raw.get();
        match (self.common.family, name) {
            (AF_INET6, (level @ (SOL_RAW | SOL_IPV6), IPV6_CHECKSUM)) => {
                let offset = i32::from_ne_bytes(integers::<4, 1>(value)?[0]);
                if offset % 2 == 1 || level == SOL_IPV6 && self.common.protocol == SOL_ICMPV6 {
                    return Err(Errno::EINVAL);
                }
                settings.checksum_offset = offset.max(-1);
            }
            _ => {
                let words = value[..value.len().min(self.type_filter_size(name)?)].as_chunks().0;
                settings.blocked_types.iter_mut().zip(words).for_each(|(bits, word)| *bits = u32::from_ne_bytes(*word));
            }
        }
        raw.set(settings);
        Ok(())
    }

    pub(super) fn pass_datagram_options(&self, cx: &Context) -> Result<()> {
        let (settings, raw) = (&self.common.settings, self.raw.as_ref().map(|raw| raw.get()));
        let options = DatagramOptions {
            filter: settings
                .filter
                .get()
                .map(|it| alloc::rc::Rc::new(move |packet: &[u8]| it.run_on_packet(packet)) as Filter),
            header_included: settings.is_on(self.header_option(), cx),
            checksum_offset: raw.and_then(|it| it.checksum_offset.try_into().ok()),
            blocked_types: raw.map(|it| it.blocked_types).unwrap_or_default(),
        };
        Ok(network(cx).look(cx, |stack| stack.set_datagram_options(self.id, options))?)
    }
}

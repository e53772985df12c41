//! ARP and IPv6's neighbour discovery.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use smoltcp::wire::{ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetProtocol, IpProtocol};

use super::{ETHERNET_HEADER, HEADROOM, IpHeader, Link, Transport, Via, quoted};
use crate::{NEVER, Report, SECOND, Time, icmp};

const MOST_NEIGHBOURS: usize = 1024;
/// For all the frames that wait for an answer.
const MOST_HELD_BYTES: usize = 1 << 20;
/// After this long an address is still used, but asked for again.
const FRESH: Time = 30 * SECOND;
const QUESTIONS: u8 = 3;

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const SOURCE_MAC: u8 = 1;
const TARGET_MAC: u8 = 2;
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;

/// One whose MAC is known.
#[derive(Clone, Copy, Debug)]
pub struct Neighbour {
    pub address: IpAddr,
    pub mac: [u8; 6],
    /// It was set, and not learnt.
    pub is_fixed: bool,
    pub is_stale: bool,
}

#[derive(Default)]
struct Entry {
    mac: Option<[u8; 6]>,
    heard: Time,
    /// When the next question is due, and how many went before it.
    asking: Option<(Time, u8)>,
    /// The frames that wait for the answer.
    held: Vec<Vec<u8>>,
}

pub struct Neighbours {
    table: BTreeMap<IpAddr, Entry>,
    held_bytes: usize,
    pub deadline: Time,
}

impl Default for Neighbours {
    fn default() -> Self {
        Self { table: BTreeMap::new(), held_bytes: 0, deadline: NEVER }
    }
}

impl Neighbours {
    pub fn known(&self, now: Time) -> impl Iterator<Item = Neighbour> {
        self.table.iter().filter_map(move |(&address, entry)| {
            Some(Neighbour { address, mac: entry.mac?, is_fixed: false, is_stale: now > entry.heard + FRESH })
        })
    }

    pub fn forget(&mut self, address: IpAddr) -> bool {
        self.table.get(&address).is_some_and(|entry| entry.mac.is_some()) && self.table.remove(&address).is_some()
    }

    pub fn find(&mut self, address: IpAddr, now: Time) -> Option<[u8; 6]> {
        let neighbour = self.table.get_mut(&address)?;
        if neighbour.asking.is_none() && now > neighbour.heard + FRESH {
            neighbour.asking = Some((now, 0));
            self.deadline = now;
        }
        neighbour.mac
    }

    /// `None` if the table is full of open questions.
    fn entry(&mut self, address: IpAddr) -> Option<&mut Entry> {
        if self.table.len() >= MOST_NEIGHBOURS && !self.table.contains_key(&address) {
            let (&oldest, _) = self.table.iter().filter(|(_, it)| it.mac.is_some()).min_by_key(|(_, it)| it.heard)?;
            self.table.remove(&oldest);
        }
        Some(self.table.entry(address).or_default())
    }
}

pub fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    (Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0).to_bits() | address.to_bits() & 0xff_ffff).into()
}

impl Link {
    /// Keeps a frame until `hop` tells its address.
    pub(super) fn hold_for(&mut self, hop: IpAddr, frame: Vec<u8>) {
        let (length, room) = (frame.len(), MOST_HELD_BYTES - self.neighbours.held_bytes);
        let Some(neighbour) = self.neighbours.entry(hop) else { return };
        let first = neighbour.asking.is_none();
        neighbour.asking.get_or_insert((self.now + SECOND, 1));
        if length <= room {
            neighbour.held.push(frame);
            self.neighbours.held_bytes += length;
        }
        if first {
            self.neighbours.deadline = self.neighbours.deadline.min(self.now + SECOND);
            self.ask(hop);
        }
    }

    pub fn run_timers(&mut self) {
        if self.neighbours.deadline > self.now {
            return;
        }
        let (mut due, mut undelivered) = (Vec::new(), Vec::new());
        self.neighbours.deadline = NEVER;
        self.neighbours.table.retain(|&address, neighbour| {
            let Some((next, asked)) = &mut neighbour.asking else { return true };
            if *next <= self.now && *asked == QUESTIONS {
                undelivered.append(&mut neighbour.held);
                return false;
            }
            if *next <= self.now {
                (*next, *asked) = (self.now + SECOND, *asked + 1);
                due.push(address);
            }
            self.neighbours.deadline = self.neighbours.deadline.min(*next);
            true
        });
        due.into_iter().for_each(|address| self.ask(address));
        // As on Linux, the senders get an ICMP error from ourselves.
        for frame in undelivered {
            self.neighbours.held_bytes -= frame.len();
            let packet = &frame[self.ethernet_offset() + ETHERNET_HEADER..];
            if let Some((IpHeader { source, .. }, _)) = quoted(packet).filter(|(it, _)| self.is_local(it.source)) {
                icmp::send_quoting(self, Report::no_host(source), source, packet);
            }
        }
    }

    /// Tells the link who has our addresses: an earlier guest may have had them, with another MAC.
    pub fn announce(&mut self) {
        if self.interface.is_new {
            return;
        }
        let mut subnets = self.interface.subnets.clone();
        // The link-local address goes with the MAC.
        subnets.pop();
        for subnet in subnets {
            match subnet.address {
                IpAddr::V4(ours) => self.send_arp(ArpOperation::Request, ours, ours, [0xff; 6]),
                IpAddr::V6(ours) => self.send_discovery(ADVERTISEMENT, OVERRIDE, ours, ours, super::input::ALL_NODES),
            }
        }
    }

    fn ask(&mut self, address: IpAddr) {
        let on_link = self.interface.subnets.iter().find(|it| it.contains(address)).map(|it| it.address);
        match (on_link.or_else(|| self.source_for(address).ok()), address) {
            (Some(IpAddr::V4(ours)), IpAddr::V4(theirs)) => {
                self.send_arp(ArpOperation::Request, ours, theirs, [0xff; 6])
            }
            (Some(IpAddr::V6(ours)), IpAddr::V6(theirs)) => {
                self.send_discovery(SOLICITATION, 0, theirs, ours, solicited_node(theirs));
            }
            _ => {}
        }
    }

    /// Only a neighbour that we talk to, or that asks for us, is remembered.
    fn learn(&mut self, address: IpAddr, mac: [u8; 6], asks_for_us: bool) {
        let wanted = asks_for_us || self.neighbours.table.contains_key(&address);
        if !wanted || !EthernetAddress(mac).is_unicast() || address.is_unspecified() {
            return;
        }
        let offset = self.ethernet_offset();
        let Some(neighbour) = self.neighbours.entry(address) else { return };
        let known = Entry { mac: Some(mac), heard: self.now, asking: None, held: Vec::new() };
        for mut frame in core::mem::replace(neighbour, known).held {
            self.neighbours.held_bytes -= frame.len();
            frame[offset..offset + 6].copy_from_slice(&mac);
            self.sent.count(frame.len() - offset);
            self.capture.iter_mut().for_each(|capture| capture.add(Via::Ethernet, true, &frame[offset..]));
            self.port.iter_mut().for_each(|port| port.transmit(&frame, self.now));
        }
    }

    pub(super) fn receive_arp(&mut self, bytes: &[u8]) {
        let Ok(ArpRepr::EthernetIpv4 {
            operation,
            source_hardware_addr: EthernetAddress(mac),
            source_protocol_addr: theirs,
            target_protocol_addr: ours,
            ..
        }) = ArpPacket::new_checked(bytes).and_then(|packet| ArpRepr::parse(&packet))
        else {
            return;
        };
        // A host asks for its own address to learn whether another has it.
        let is_behind_us = self.guest_mac.is_some() && ours != theirs && !theirs.is_unspecified();
        let asks_for_us = operation == ArpOperation::Request && (self.owns(ours.into()) || is_behind_us);
        if asks_for_us {
            self.send_arp(ArpOperation::Reply, ours, theirs, mac);
        }
        self.learn(theirs.into(), mac, asks_for_us);
    }

    fn send_arp(&mut self, operation: ArpOperation, ours: Ipv4Addr, theirs: Ipv4Addr, to: [u8; 6]) {
        let message = ArpRepr::EthernetIpv4 {
            operation,
            source_hardware_addr: EthernetAddress(self.interface.mac),
            source_protocol_addr: ours,
            target_hardware_addr: EthernetAddress(if operation == ArpOperation::Reply { to } else { [0; 6] }),
            target_protocol_addr: theirs,
        };
        message.emit(&mut ArpPacket::new_unchecked(self.payload(message.buffer_len())));
        let start = self.prepend_ethernet(HEADROOM, to, EthernetProtocol::Arp, Default::default());
        self.transmit(start..HEADROOM + message.buffer_len());
    }

    /// Takes any ICMPv6 message, and ignores all but solicitations and advertisements.
    pub fn receive_discovery(&mut self, ip_header: &IpHeader, message: &[u8]) -> Option<()> {
        let (&[kind, code, _, _, _, _, _, _, target @ ..], options) = message.split_first_chunk::<24>()?;
        // A router would have lowered the hop limit.
        let (IpAddr::V6(source), 0, 255) = (ip_header.source, code, ip_header.hop_limit) else { return None };
        let target = Ipv6Addr::from(target);
        // As for ARP.
        let is_behind_us = self.guest_mac.is_some() && source != target && !source.is_unspecified();
        match kind {
            ADVERTISEMENT => self.learn(target.into(), mac_option(options, TARGET_MAC)?, false),
            SOLICITATION if self.owns(target.into()) && source.is_unspecified() => {
                self.send_discovery(ADVERTISEMENT, OVERRIDE, target, target, super::input::ALL_NODES);
            }
            SOLICITATION if self.owns(target.into()) || is_behind_us => {
                if let Some(mac) = mac_option(options, SOURCE_MAC) {
                    self.learn(source.into(), mac, true);
                }
                self.send_discovery(ADVERTISEMENT, SOLICITED | OVERRIDE, target, target, source);
            }
            _ => {}
        }
        Some(())
    }

    fn send_discovery(&mut self, kind: u8, flags: u8, target: Ipv6Addr, from: Ipv6Addr, to: Ipv6Addr) {
        let mac = self.interface.mac;
        let message = self.payload(32);
        message[..8].copy_from_slice(&[kind, 0, 0, 0, flags, 0, 0, 0]);
        message[8..24].copy_from_slice(&target.octets());
        message[24..26].copy_from_slice(&[if kind == SOLICITATION { SOURCE_MAC } else { TARGET_MAC }, 1]);
        message[26..].copy_from_slice(&mac);
        let ip_header = IpHeader { hop_limit: 255, ..IpHeader::new(from.into(), to.into(), IpProtocol::Icmpv6) };
        self.send(&ip_header, 32, Transport::ICMP);
    }
}

fn mac_option(mut options: &[u8], wanted: u8) -> Option<[u8; 6]> {
    loop {
        match *options.first_chunk::<8>()? {
            [_, 0, ..] => return None,
            [kind, 1, mac @ ..] if kind == wanted => return Some(mac),
            [_, length, ..] => options = options.get(8 * usize::from(length)..)?,
        }
    }
}

//! Puts headers and checksums on a payload and sends it.

use core::net::IpAddr;
use core::ops::Range;

use smoltcp::wire::{EthernetAddress, EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet, Ipv6Packet};

use super::groups::group_mac;
use super::{ETHERNET_HEADER, FRAGMENT_HEADER, HEADROOM, IpHeader, Link, OFFLOAD_HEADER, Packet, Via, header_length};
use crate::{Error, Marks, Message, Result, field};

const NEEDS_CHECKSUM: u8 = 1;
const DATA_VALID: u8 = 2;
const SEGMENT_TCP4: u8 = 1;
const SEGMENT_TCP6: u8 = 4;
const TCP_CHECKSUM: usize = 16;
const UDP_CHECKSUM: usize = 6;

#[derive(Clone, Copy)]
pub enum Transport {
    /// The device may cut it into segments with `segment` bytes of data each.
    Tcp {
        header: usize,
        segment: usize,
    },
    Udp,
    /// With where its checksum goes, unless its sender has seen to that.
    Other {
        checksum: Option<usize>,
    },
}

impl Transport {
    pub const ICMP: Self = Self::Other { checksum: Some(2) };
}

#[derive(Clone, Copy)]
struct Fragment {
    offset: usize,
    more: bool,
}

impl Link {
    /// Sends the first `length` bytes of the [`payload`](Self::payload), whose checksum field is zero.
    pub fn send(&mut self, ip_header: &IpHeader, length: usize, transport: Transport) {
        // TCP and UDP need no checksum on the loopback, but programs verify those of the other protocols.
        if let Transport::Other { checksum: Some(offset) } = transport {
            let sum = !ip_header.sum(self.payload(length));
            self.frame[HEADROOM + offset..][..2].copy_from_slice(&sum.to_be_bytes());
        }
        if self.guest_mac.is_some() || self.loop_or_leave(ip_header, length, transport) {
            self.send_out(ip_header, length, transport);
        }
    }

    /// Queues the packet for ourselves if it is for us, and says whether it is for others.
    fn loop_or_leave(&mut self, ip_header: &IpHeader, length: usize, transport: Transport) -> bool {
        let looped = self.is_local(ip_header.destination);
        let (via, is_multicast) = (Via::of(ip_header.source), ip_header.destination.is_multicast());
        if looped || via == Via::Loopback {
            self.sent_to_self.count(header_length(ip_header.source) + length);
        }
        if looped
            || self.is_broadcast(ip_header.destination)
            || is_multicast && (ip_header.loops || via == Via::Loopback) && self.is_member(via, ip_header.destination)
        {
            let checked = !matches!(transport, Transport::Other { checksum: None });
            let payload = self.payload(length).to_vec().into();
            self.looped.push_back(Packet { ip_header: *ip_header, payload, checked });
        }
        !(looped || via == Via::Loopback || is_multicast && ip_header.hop_limit == 0)
    }

    fn send_out(&mut self, ip_header: &IpHeader, length: usize, transport: Transport) {
        let payload = HEADROOM..HEADROOM + length;
        let mut offload = [0; OFFLOAD_HEADER];
        let checksum = match transport {
            Transport::Tcp { header, segment } if self.interface.offloads => {
                offload = offload_header(ip_header, length, header, segment);
                Some((TCP_CHECKSUM, ip_header.pseudo_header(length)))
            }
            Transport::Tcp { .. } => Some((TCP_CHECKSUM, !ip_header.sum(&self.frame[payload.clone()]))),
            // To UDP zero means no checksum, so the other form of zero stands for it.
            Transport::Udp => match !ip_header.sum(&self.frame[payload.clone()]) {
                0 => Some((UDP_CHECKSUM, u16::MAX)),
                sum => Some((UDP_CHECKSUM, sum)),
            },
            Transport::Other { .. } => None,
        };
        if let Some((offset, sum)) = checksum {
            self.frame[HEADROOM + offset..][..2].copy_from_slice(&sum.to_be_bytes());
        }
        self.marks.put_in(&mut offload);

        let is_whole = ip_header.dont_fragment || matches!(transport, Transport::Tcp { .. });
        let room =
            if is_whole { length } else { self.path_mtu(ip_header.destination) - header_length(ip_header.source) };
        if length <= room {
            return self.send_packet(ip_header, payload, None, offload);
        }
        // Each fragment's headers overwrite the end of the one before, which has gone.
        let step = (room - FRAGMENT_HEADER) & !7;
        self.identifier = self.identifier.wrapping_add(1);
        for offset in (0..length).step_by(step) {
            let part = HEADROOM + offset..payload.end.min(HEADROOM + offset + step);
            self.send_packet(ip_header, part, Some(Fragment { offset, more: offset + step < length }), offload);
        }
    }

    /// Gives the network server a packet that was addressed to us.
    pub fn pass_on(&mut self, Packet { ip_header, payload, checked }: &Packet, marks: Marks) {
        // Fragments can add up to more than an IPv4 header can say.
        if ip_header.source.is_ipv4() && header_length(ip_header.source) + payload.len() > usize::from(u16::MAX) {
            return;
        }
        let mut offload = [0; OFFLOAD_HEADER];
        offload[0] = if *checked { DATA_VALID } else { 0 };
        marks.put_in(&mut offload);
        self.payload(payload.len()).copy_from_slice(payload);
        let end = HEADROOM + payload.len();
        let (start, kind) = self.prepend_ip(ip_header, HEADROOM..end, None);
        let start = self.prepend_ethernet(start, [0xff; 6], kind, offload);
        self.has_passed_on = true;
        self.port.iter_mut().for_each(|port| port.transmit(&self.frame[start..end], self.now));
    }

    /// Sends a packet whose IP header a program wrote, along `route`. As on Linux, it gets what that leaves out.
    pub fn send_whole(&mut self, route: &IpHeader, bytes: &[u8]) -> Result<()> {
        if bytes.len() < header_length(route.source) {
            return Err(Error::Invalid);
        }
        self.identifier = self.identifier.wrapping_add(1);
        let identifier = self.identifier;
        let copy = self.payload(bytes.len());
        copy.copy_from_slice(bytes);
        if let IpAddr::V4(source) = route.source {
            let mut packet = Ipv4Packet::new_unchecked(copy);
            if !(header_length(route.source)..=bytes.len()).contains(&packet.header_len().into()) {
                return Err(Error::Invalid);
            }
            if packet.src_addr().is_unspecified() {
                packet.set_src_addr(source);
            }
            if packet.ident() == 0 {
                packet.set_ident(identifier);
            }
            packet.set_total_len(field(bytes.len()));
            packet.fill_checksum();
        }
        let packet = HEADROOM..HEADROOM + bytes.len();
        let kind = if route.source.is_ipv4() { EthernetProtocol::Ipv4 } else { EthernetProtocol::Ipv6 };
        if self.is_local(route.destination) || route.source.is_loopback() {
            self.sent_to_self.count(bytes.len());
            let copy = self.frame[packet].to_vec();
            self.loop_back(kind, &copy);
        } else {
            self.send_towards(route.destination, packet, kind, [0; OFFLOAD_HEADER]);
        }
        Ok(())
    }

    fn send_packet(
        &mut self,
        ip_header: &IpHeader,
        payload: Range<usize>,
        fragment: Option<Fragment>,
        offload: [u8; OFFLOAD_HEADER],
    ) {
        let (start, kind) = self.prepend_ip(ip_header, payload.clone(), fragment);
        self.send_towards(ip_header.destination, start..payload.end, kind, offload);
    }

    fn send_towards(
        &mut self,
        to: IpAddr,
        packet: Range<usize>,
        kind: EthernetProtocol,
        offload: [u8; OFFLOAD_HEADER],
    ) {
        let Some(hop) = self.guest_mac.map(|_| to).or_else(|| self.next_hop(to)) else { return };
        let mac = match hop {
            _ if self.is_broadcast(hop) => Some([0xff; 6]),
            _ if hop.is_multicast() => Some(group_mac(hop)),
            _ if self.guest_mac.is_some() => self.guest_mac,
            _ => match self.interface.neighbours.iter().find(|(address, _)| *address == hop) {
                Some((_, mac)) => Some(*mac),
                None => self.neighbours.find(hop, self.now),
            },
        };
        let frame = self.prepend_ethernet(packet.start, mac.unwrap_or_default(), kind, offload)..packet.end;
        if mac.is_some() {
            self.transmit(frame);
        } else {
            self.hold_for(hop, self.frame[frame].to_vec());
        }
    }

    /// Returns where the packet starts.
    fn prepend_ip(
        &mut self,
        ip_header: &IpHeader,
        payload: Range<usize>,
        fragment: Option<Fragment>,
    ) -> (usize, EthernetProtocol) {
        let mut start = payload.start - header_length(ip_header.source);
        match (ip_header.source, ip_header.destination) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                let whole = ip_header.dont_fragment;
                if fragment.is_none() && !whole {
                    self.identifier = self.identifier.wrapping_add(1);
                }
                self.frame[start..start + 2].copy_from_slice(&[0x45, ip_header.traffic_class]);
                let mut packet = Ipv4Packet::new_unchecked(&mut self.frame[start..payload.end]);
                packet.set_total_len(field(payload.end - start));
                packet.set_ident(if whole { 0 } else { self.identifier });
                packet.clear_flags();
                packet.set_dont_frag(whole);
                packet.set_more_frags(fragment.is_some_and(|it| it.more));
                packet.set_frag_offset(fragment.map_or(0, |it| field(it.offset)));
                packet.set_hop_limit(ip_header.hop_limit);
                packet.set_next_header(ip_header.protocol);
                packet.set_src_addr(source);
                packet.set_dst_addr(destination);
                packet.fill_checksum();
                (start, EthernetProtocol::Ipv4)
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                let mut next = ip_header.protocol;
                if let Some(Fragment { offset, more }) = fragment {
                    let [a, b] = (field(offset) | u16::from(more)).to_be_bytes();
                    let [c, d] = self.identifier.to_be_bytes();
                    self.frame[payload.start - FRAGMENT_HEADER..payload.start].copy_from_slice(&[
                        next.into(),
                        0,
                        a,
                        b,
                        0,
                        0,
                        c,
                        d,
                    ]);
                    (start, next) = (start - FRAGMENT_HEADER, IpProtocol::Ipv6Frag);
                }
                let mut packet = Ipv6Packet::new_unchecked(&mut self.frame[start..payload.end]);
                packet.set_version(6);
                packet.set_traffic_class(ip_header.traffic_class);
                packet.set_flow_label(0);
                packet.set_payload_len(field(payload.end - start - packet.header_len()));
                packet.set_next_header(next);
                packet.set_hop_limit(ip_header.hop_limit);
                packet.set_src_addr(source);
                packet.set_dst_addr(destination);
                (start, EthernetProtocol::Ipv6)
            }
            _ => unreachable!("both ends of a packet are of one family"),
        }
    }

    /// Returns where the frame starts.
    pub(super) fn prepend_ethernet(
        &mut self,
        packet: usize,
        to: [u8; 6],
        kind: EthernetProtocol,
        offload: [u8; OFFLOAD_HEADER],
    ) -> usize {
        let start = packet - ETHERNET_HEADER;
        let mut frame = EthernetFrame::new_unchecked(&mut self.frame[start..packet]);
        frame.set_dst_addr(EthernetAddress(to));
        frame.set_src_addr(EthernetAddress(self.interface.mac));
        frame.set_ethertype(kind);
        self.frame[start - OFFLOAD_HEADER..start].copy_from_slice(&offload);
        start - self.ethernet_offset()
    }

    /// Where the Ethernet header lies in a frame.
    pub(super) fn ethernet_offset(&self) -> usize {
        if self.interface.offloads { OFFLOAD_HEADER } else { 0 }
    }

    /// For what is no Ethernet frame, and so isn't counted.
    pub fn tell(&mut self, message: &Message) {
        self.port.iter_mut().for_each(|port| port.transmit(&message.encode(), self.now));
    }

    pub(super) fn transmit(&mut self, frame: Range<usize>) {
        let offset = self.ethernet_offset();
        self.sent.count(frame.len() - offset);
        if let Some(capture) = &mut self.capture {
            capture.add(Via::Ethernet, true, &self.frame[frame.start + offset..frame.end]);
        }
        if let Some(port) = &mut self.port {
            port.transmit(&self.frame[frame], self.now);
        }
    }
}

fn offload_header(ip_header: &IpHeader, length: usize, header: usize, segment: usize) -> [u8; OFFLOAD_HEADER] {
    let transport = ETHERNET_HEADER + header_length(ip_header.source);
    let (kind, segment) = match ip_header.source {
        _ if length - header <= segment => (0, 0),
        IpAddr::V4(_) => (SEGMENT_TCP4, segment),
        IpAddr::V6(_) => (SEGMENT_TCP6, segment),
    };
    let [[a, b], [c, d], [e, f], [g, h]] =
        [transport + header, segment, transport, TCP_CHECKSUM].map(|it| field(it).to_le_bytes());
    [NEEDS_CHECKSUM, kind, a, b, c, d, e, f, g, h]
}

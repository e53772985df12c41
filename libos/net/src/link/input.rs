//! Takes a frame apart. Every byte of it is hostile.

use alloc::borrow::Cow;
use core::net::{IpAddr, Ipv6Addr, SocketAddr};

use smoltcp::wire::{EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet, Ipv6Packet};

use super::fragments::Piece;
use super::neighbours::solicited_node;
use super::{IPV4_HEADER, IPV6_HEADER, IpHeader, Link, Via};
use crate::{Ends, Marks};

/// `VIRTIO_NET_HDR_F_NEEDS_CSUM` and `DATA_VALID`: the packet never crossed a wire, or the host has checked it.
const CHECKED_BY_HOST: u8 = 1 | 2;
pub const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

/// A whole packet that is addressed to us.
pub struct Packet<'a> {
    pub ip_header: IpHeader,
    pub payload: Cow<'a, [u8]>,
    /// Its transport checksum needn't be verified.
    pub checked: bool,
}

impl Packet<'_> {
    /// As its receiver has them, if it is TCP or UDP.
    pub fn ends(&self) -> Option<Ends> {
        let IpHeader { source, destination, protocol, .. } = self.ip_header;
        let &[a, b, c, d] =
            self.payload.first_chunk().filter(|_| matches!(protocol, IpProtocol::Tcp | IpProtocol::Udp))?;
        let end = |address, port| SocketAddr::new(address, u16::from_be_bytes(port));
        Some(Ends { local: end(destination, [c, d]), remote: end(source, [a, b]) })
    }

    /// Whether the transport's checksum holds for the payload's first `length` bytes.
    pub fn is_intact(&self, length: usize) -> bool {
        self.checked || self.ip_header.sum(&self.payload[..length]) == u16::MAX
    }
}

impl Link {
    pub fn receive<'a>(&mut self, frame: &'a [u8]) -> Option<Packet<'a>> {
        let (offload, frame) = frame.split_at_checked(self.ethernet_offset())?;
        self.received.count(frame.len());
        if let Some(capture) = &mut self.capture {
            capture.add(Via::Ethernet, false, frame);
        }
        let frame = EthernetFrame::new_checked(frame).ok()?;
        if frame.dst_addr().is_unicast() && frame.dst_addr().0 != self.interface.mac {
            return None;
        }
        let (ip_header, payload, piece) = match frame.ethertype() {
            EthernetProtocol::Ipv4 => ipv4(frame.payload())?,
            EthernetProtocol::Ipv6 => ipv6(frame.payload())?,
            EthernetProtocol::Arp => {
                self.receive_arp(frame.payload());
                return None;
            }
            EthernetProtocol::Unknown(_) => return None,
        };
        let is_acceptable = match self.interface.has_router && Marks::of(offload).is_looped {
            _ if self.guest_mac.is_some() => true,
            true => self.is_local(ip_header.destination),
            false => self.is_for_us(ip_header.destination) && !self.is_forged(&ip_header),
        };
        if !is_acceptable {
            return None;
        }
        let Some(piece) = piece else {
            let checked = offload.first().is_some_and(|flags| flags & CHECKED_BY_HOST != 0);
            return Some(Packet { ip_header, payload: payload.into(), checked });
        };
        self.reassemble(ip_header, piece, payload)
    }

    /// Takes a packet that a program wrote for the loopback, under whichever source it chose.
    pub(super) fn loop_back(&mut self, kind: EthernetProtocol, bytes: &[u8]) -> Option<()> {
        let (ip_header, payload, piece) = if kind == EthernetProtocol::Ipv4 { ipv4(bytes) } else { ipv6(bytes) }?;
        let packet = match piece {
            _ if !self.is_local(ip_header.destination) || self.is_group(ip_header.source) => return None,
            Some(piece) => self.reassemble(ip_header, piece, payload)?,
            None => Packet { ip_header, payload: payload.to_vec().into(), checked: false },
        };
        self.looped.push_back(packet);
        Some(())
    }

    fn reassemble(&mut self, mut ip_header: IpHeader, piece: Piece, payload: &[u8]) -> Option<Packet<'static>> {
        let whole = self.fragments.add(&ip_header, piece, payload, self.now)?;
        let mut payload = whole.as_slice();
        if ip_header.source.is_ipv6() {
            skip_options(&mut ip_header.protocol, &mut payload)?;
        }
        Some(Packet { ip_header, payload: payload.to_vec().into(), checked: false })
    }

    fn is_for_us(&self, destination: IpAddr) -> bool {
        let asks_for = |ours| matches!(ours, IpAddr::V6(ours) if destination == solicited_node(ours));
        self.owns(destination)
            || self.is_broadcast(destination)
            || self.is_member(Via::Ethernet, destination)
            || self.interface.subnets.iter().any(|subnet| asks_for(subnet.address))
    }

    /// Programs trust a loopback peer, so no packet from outside may claim to be one.
    fn is_forged(&self, ip_header: &IpHeader) -> bool {
        let source = ip_header.source;
        self.is_local(source)
            || self.is_group(source)
            || source.to_canonical() != source
            || (source.is_unspecified() && !matches!(ip_header.protocol, IpProtocol::Icmpv6 | IpProtocol::Igmp))
    }
}

type Parsed<'a> = (IpHeader, &'a [u8], Option<Piece>);

fn ipv4(bytes: &[u8]) -> Option<Parsed<'_>> {
    let packet = Ipv4Packet::new_checked(bytes).ok().filter(|it| it.version() == 4 && it.verify_checksum())?;
    let piece =
        Piece { identifier: packet.ident().into(), offset: packet.frag_offset().into(), more: packet.more_frags() };
    Some((ipv4_header(&packet), packet.payload(), piece.unless_whole()))
}

fn ipv6(bytes: &[u8]) -> Option<Parsed<'_>> {
    let packet = Ipv6Packet::new_checked(bytes).ok().filter(|it| it.version() == 6)?;
    let (mut ip_header, mut payload) = (ipv6_header(&packet), packet.payload());
    skip_options(&mut ip_header.protocol, &mut payload)?;
    if ip_header.protocol != IpProtocol::Ipv6Frag {
        return Some((ip_header, payload, None));
    }
    let (&[next, _, a, b, identifier @ ..], payload) = payload.split_first_chunk::<8>()?;
    ip_header.protocol = next.into();
    let offset = u16::from_be_bytes([a, b & !7]).into();
    Some((
        ip_header,
        payload,
        Piece { identifier: u32::from_be_bytes(identifier), offset, more: b & 1 != 0 }.unless_whole(),
    ))
}

fn skip_options(protocol: &mut IpProtocol, payload: &mut &[u8]) -> Option<()> {
    while matches!(protocol, IpProtocol::HopByHop | IpProtocol::Ipv6Opts) {
        let &[next, length] = payload.first_chunk()?;
        (*protocol, *payload) = (next.into(), payload.get(8 + 8 * usize::from(length)..)?);
    }
    Some(())
}

fn ipv4_header(packet: &Ipv4Packet<&[u8]>) -> IpHeader {
    let ip_header = IpHeader::new(packet.src_addr().into(), packet.dst_addr().into(), packet.next_header());
    let (traffic_class, dont_fragment) = (packet.dscp() << 2 | packet.ecn(), packet.dont_frag());
    IpHeader { hop_limit: packet.hop_limit(), traffic_class, dont_fragment, identifier: packet.ident(), ..ip_header }
}

fn ipv6_header(packet: &Ipv6Packet<&[u8]>) -> IpHeader {
    let ip_header = IpHeader::new(packet.src_addr().into(), packet.dst_addr().into(), packet.next_header());
    IpHeader { hop_limit: packet.hop_limit(), traffic_class: packet.traffic_class(), ..ip_header }
}

/// The header of the packet that an ICMP error quotes, and what follows it. `None` for a fragment but the first.
pub fn quoted(bytes: &[u8]) -> Option<(IpHeader, &[u8])> {
    match bytes.first()? >> 4 {
        4 => {
            let packet = Ipv4Packet::new_unchecked(bytes.get(..IPV4_HEADER)?);
            (packet.frag_offset() == 0).then_some((ipv4_header(&packet), bytes.get(packet.header_len().into()..)?))
        }
        6 => {
            let (header, payload) = bytes.split_at_checked(IPV6_HEADER)?;
            let ip_header = ipv6_header(&Ipv6Packet::new_unchecked(header));
            match (ip_header.protocol, payload) {
                (IpProtocol::Ipv6Frag, [next, _, 0, 0..8, _, _, _, _, rest @ ..]) => {
                    Some((IpHeader { protocol: (*next).into(), ..ip_header }, rest))
                }
                (IpProtocol::Ipv6Frag, _) => None,
                _ => Some((ip_header, payload)),
            }
        }
        _ => None,
    }
}

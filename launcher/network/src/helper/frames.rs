//! Decides what becomes of each of the guest's frames, every byte of which is hostile, and makes the frames for it.

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};

use nabla_network::job::Segment;
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetFrame, EthernetProtocol, Icmpv4Packet, IpProtocol,
    Ipv4Packet, Ipv4Repr, TcpPacket, UdpPacket,
};

pub const GATEWAY_MAC: [u8; 6] = [2, 0x6e, 0x61, 0x62, 0x6c, 0x61];
pub const DNS: u16 = 53;
const DHCP: u16 = 67;
const ETHERNET: usize = 14;
const IPV4: usize = 20;
const UDP: usize = 8;
const TCP: u8 = 20;

#[derive(Debug, PartialEq, Eq)]
pub enum Fate<'a> {
    Answer(Vec<u8>),
    ToPasst(&'a [u8]),
    /// With the guest's port.
    Datagram(u16, SocketAddrV4, &'a [u8]),
}

/// Debian 12's passt would connect to any address that a frame names, the host's loopback included.
pub fn is_outside(segment: &Segment, address: Ipv4Addr) -> bool {
    !matches!(address.octets(), [0 | 127 | 224.., ..]) && address != segment.gateway && address != segment.guest
}

/// `None` drops it.
pub fn from_guest<'a>(segment: &Segment, frame: &'a mut [u8]) -> Option<Fate<'a>> {
    match EthernetFrame::new_checked(&*frame).ok()?.ethertype() {
        EthernetProtocol::Arp => return answer_arp(segment, &frame[ETHERNET..]).map(Fate::Answer),
        EthernetProtocol::Ipv4 => {}
        _ => return None,
    }
    let packet = Ipv4Packet::new_checked(&frame[ETHERNET..]).ok()?;
    let (source, destination, protocol) = (packet.src_addr(), packet.dst_addr(), packet.next_header());
    let (header, length) = (usize::from(packet.header_len()), ETHERNET + usize::from(packet.total_len()));
    if packet.version() != 4 || header < IPV4 || packet.more_frags() || packet.frag_offset() != 0 {
        return None;
    }
    let frame = &mut frame[..length];
    match protocol {
        IpProtocol::Udp => {
            let frame = &*frame;
            let datagram = UdpPacket::new_checked(&frame[ETHERNET + header..]).ok()?;
            if datagram.dst_port() == DHCP && (destination.is_broadcast() || destination == segment.gateway) {
                return Some(Fate::ToPasst(frame));
            }
            let to = SocketAddrV4::new(destination, datagram.dst_port());
            (source == segment.guest).then(|| Fate::Datagram(datagram.src_port(), to, datagram.payload()))
        }
        _ if source != segment.guest => None,
        IpProtocol::Tcp | IpProtocol::Icmp if is_outside(segment, destination) => Some(Fate::ToPasst(frame)),
        IpProtocol::Tcp if destination == segment.gateway => {
            let tcp = TcpPacket::new_checked(&frame[ETHERNET + header..]).ok()?;
            match segment.name_server {
                IpAddr::V4(server) if tcp.dst_port() == DNS && server.is_loopback() => {
                    readdress(&mut frame[ETHERNET..], source, server)
                }
                // The host's own clients seem to be the gateway, so it may be answered, but not called.
                _ if tcp.syn() && !tcp.ack() => return Some(Fate::Answer(refusal(segment, &frame[ETHERNET..]))),
                _ => {}
            }
            Some(Fate::ToPasst(frame))
        }
        _ => None,
    }
}

/// The answer to a frame for passt, if that is a SYN-ACK. Debian 12's passt acknowledges one only with the client's
/// first data, so a server that speaks first would never get its connection.
pub fn end_of_handshake(segment: &Segment, frame: &[u8]) -> Option<Vec<u8>> {
    let packet =
        Ipv4Packet::new_checked(frame.get(ETHERNET..)?).ok().filter(|it| it.next_header() == IpProtocol::Tcp)?;
    let theirs = TcpPacket::new_checked(packet.payload()).ok().filter(|it| it.syn() && it.ack())?;
    let mut ours = TcpPacket::new_unchecked([0; TCP as usize]);
    ours.set_src_port(theirs.dst_port());
    ours.set_dst_port(theirs.src_port());
    ours.set_seq_number(theirs.ack_number());
    ours.set_ack_number(theirs.seq_number() + 1);
    ours.set_header_len(TCP);
    ours.set_ack(true);
    // 64 KiB, in the units that passt's SYN has named.
    ours.set_window_len(256);
    ours.fill_checksum(&packet.dst_addr().into(), &packet.src_addr().into());
    Some(for_guest(segment, &ipv4(packet.dst_addr(), packet.src_addr(), IpProtocol::Tcp, &ours.into_inner())))
}

/// False drops it.
pub fn from_passt(segment: &Segment, frame: &mut [u8]) -> bool {
    let Some((header, bytes)) = frame.split_first_chunk_mut::<ETHERNET>().filter(|(it, _)| it[12..] == [8, 0]) else {
        return false;
    };
    header[..6].copy_from_slice(&segment.mac);
    let Ok(mut packet) = Ipv4Packet::new_checked(&mut *bytes) else { return false };
    let (source, is_tcp) = (packet.src_addr(), packet.next_header() == IpProtocol::Tcp);
    let Some(mut tcp) = TcpPacket::new_checked(packet.payload_mut()).ok().filter(|_| is_tcp) else { return true };
    let is_answer = source.is_loopback() && source == segment.name_server && tcp.src_port() == DNS;
    if is_answer || tcp.rst() {
        // Debian 12's passt leaves this out of a reset, which a guest that is still connecting must then ignore.
        tcp.set_ack(true);
        readdress(bytes, if is_answer { segment.gateway } else { source }, segment.guest);
    }
    true
}

/// The packet holds a whole TCP header.
fn readdress(bytes: &mut [u8], source: Ipv4Addr, destination: Ipv4Addr) {
    let mut packet = Ipv4Packet::new_unchecked(bytes);
    packet.set_src_addr(source);
    packet.set_dst_addr(destination);
    packet.fill_checksum();
    TcpPacket::new_unchecked(packet.payload_mut()).fill_checksum(&source.into(), &destination.into());
}

fn arp(operation: ArpOperation, [from, to]: [([u8; 6], Ipv4Addr); 2]) -> Vec<u8> {
    let message = ArpRepr::EthernetIpv4 {
        operation,
        source_hardware_addr: EthernetAddress(from.0),
        source_protocol_addr: from.1,
        target_hardware_addr: EthernetAddress(to.0),
        target_protocol_addr: to.1,
    };
    let mut frame = [&to.0[..], &from.0, &[8, 6], &vec![0; message.buffer_len()]].concat();
    message.emit(&mut ArpPacket::new_unchecked(&mut frame[ETHERNET..]));
    frame
}

/// What the guest would ask first.
pub fn ask_for_gateway(segment: &Segment) -> Vec<u8> {
    arp(ArpOperation::Request, [(segment.mac, segment.guest), ([0xff; 6], segment.gateway)])
}

/// Every address but the guest's own is behind the gateway.
fn answer_arp(segment: &Segment, bytes: &[u8]) -> Option<Vec<u8>> {
    let question = ArpRepr::parse(&ArpPacket::new_checked(bytes).ok()?).ok()?;
    let ArpRepr::EthernetIpv4 { operation, source_protocol_addr: asker, target_protocol_addr: wanted, .. } = question
    else {
        return None;
    };
    (operation == ArpOperation::Request && asker == segment.guest && wanted != asker)
        .then(|| arp(ArpOperation::Reply, [(GATEWAY_MAC, wanted), (segment.mac, asker)]))
}

fn ipv4(src_addr: Ipv4Addr, dst_addr: Ipv4Addr, next_header: IpProtocol, payload: &[u8]) -> Vec<u8> {
    let mut packet = [&[0; IPV4][..], payload].concat();
    let header = Ipv4Repr { src_addr, dst_addr, next_header, payload_len: payload.len(), hop_limit: 64 };
    header.emit(&mut Ipv4Packet::new_unchecked(&mut packet), &ChecksumCapabilities::default());
    packet
}

fn for_guest(segment: &Segment, packet: &[u8]) -> Vec<u8> {
    [&segment.mac[..], &GATEWAY_MAC, &[8, 0], packet].concat()
}

/// It has no checksum, which IPv4 allows.
fn udp(from: SocketAddrV4, to: SocketAddrV4, payload: &[u8]) -> Vec<u8> {
    let header = [from.port(), to.port(), u16::try_from(UDP + payload.len()).unwrap_or(0), 0].map(u16::to_be_bytes);
    ipv4(*from.ip(), *to.ip(), IpProtocol::Udp, &[header.as_flattened(), payload].concat())
}

/// `None` if it is too long for the guest.
pub fn datagram(segment: &Segment, from: SocketAddrV4, port: u16, payload: &[u8]) -> Option<Vec<u8>> {
    (IPV4 + UDP + payload.len() <= segment.mtu.into())
        .then(|| for_guest(segment, &udp(from, SocketAddrV4::new(segment.guest, port), payload)))
}

/// ICMP's "port unreachable", for a packet of the guest's.
fn refusal(segment: &Segment, packet: &[u8]) -> Vec<u8> {
    let mut message = [&[3, 3, 0, 0, 0, 0, 0, 0], &packet[..packet.len().min(128)]].concat();
    Icmpv4Packet::new_unchecked(&mut message).fill_checksum();
    for_guest(segment, &ipv4(segment.gateway, segment.guest, IpProtocol::Icmp, &message))
}

pub fn refuse_datagram(segment: &Segment, port: u16, to: SocketAddrV4) -> Vec<u8> {
    refusal(segment, &udp(SocketAddrV4::new(segment.guest, port), to, &[]))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::RngSeed;

    use super::*;

    const SEGMENT: Segment = Segment {
        mac: [2; 6],
        mtu: 1500,
        guest: Ipv4Addr::new(10, 0, 2, 15),
        prefix: 24,
        gateway: Ipv4Addr::new(10, 0, 2, 2),
        name_server: IpAddr::V4(Ipv4Addr::new(127, 0, 0, 53)),
        has_default_route: true,
    };

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 4000, ..ProptestConfig::default() })]
        #[test]
        fn passt_is_never_asked_for_the_loopback_but_for_names(
            to in select(&[[127, 0, 0, 1], [127, 0, 0, 53], [0; 4], [10, 0, 2, 2], [192, 0, 2, 1]][..]),
            port in select(&[53, 80][..]),
            changes in prop::collection::vec(any::<(Index, u8)>(), 0..4),
            length in prop_oneof![Just(54_usize), 0..80_usize],
        ) {
            let syn = [0, 9, 0, port, 0, 0, 0, 0, 0, 0, 0, 0, 0x50, 2, 0, 0, 0, 0, 0, 0];
            let mut frame = for_guest(&SEGMENT, &ipv4(SEGMENT.guest, to.into(), IpProtocol::Tcp, &syn));
            changes.iter().for_each(|(at, byte)| *at.get_mut(&mut frame) = *byte);
            frame.resize(length, 0);
            from_passt(&SEGMENT, &mut frame.clone());
            if let Some(Fate::ToPasst(frame)) = from_guest(&SEGMENT, &mut frame) {
                end_of_handshake(&SEGMENT, frame);
                let packet = Ipv4Packet::new_checked(&frame[ETHERNET..]).unwrap();
                let is_question = packet.dst_addr() == SEGMENT.name_server && packet.payload()[2..4] == [0, 53];
                prop_assert!(is_question || !matches!(packet.dst_addr().octets(), [0 | 127, ..]));
            }
        }
    }
}

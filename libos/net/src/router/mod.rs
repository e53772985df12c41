//! The network server's end of a guest's link. It stands in for every host behind it, and has no sockets.

mod bundle;
mod message;

use alloc::boxed::Box;
use core::net::IpAddr;

pub use bundle::Bundle;
pub use message::{Marks, Message, address_in, octets};
use smoltcp::wire::{IpProtocol, TcpPacket};

use crate::link::{Device, Interface, IpHeader, Link, Packet, Transport, header_length};
use crate::tcp::segment::{self, Data, Segment};
use crate::{Ends, Options, Report, Time, icmp, udp};

/// The extension headers of IPv6.
const EXTENSIONS: [u8; 8] = [0, 43, 44, 51, 60, 135, 139, 140];
const UDP_CHECKSUM: core::ops::Range<usize> = 6..8;

pub struct Router {
    link: Link,
    options: Options,
}

impl Router {
    /// `interface` has its MAC, MTU and offloads. It answers ARP and neighbour discovery for every address.
    pub fn new(interface: Interface, guest_mac: [u8; 6], device: Box<dyn Device>) -> Self {
        let mut link = Link::new(0);
        link.attach(interface, device);
        link.guest_mac = Some(guest_mac);
        Self { link, options: Options::default() }
    }

    /// Returns the packet that a frame holds or completes, whatever its addresses.
    pub fn unpack<'a>(&mut self, frame: &'a [u8], now: Time) -> Option<Packet<'a>> {
        const DISCOVERY: core::ops::RangeInclusive<u8> = 130..=143;
        (self.link.now, self.link.marks) = (now, Marks::default());
        let packet = self.link.receive(frame)?;
        let IpHeader { source, destination, protocol, .. } = packet.ip_header;
        // Another header could hide a message of neighbour discovery from us, and not from the guest that gets it.
        if source.is_ipv6() && EXTENSIONS.contains(&protocol.into())
            || [source, destination].iter().any(|address| address.to_canonical() != *address)
        {
            return None;
        }
        if protocol == IpProtocol::Icmpv6 && DISCOVERY.contains(packet.payload.first()?) {
            self.link.receive_discovery(&packet.ip_header, &packet.payload);
            return None;
        }
        // Memory corrupts no packet, and whoever passes it on makes new checksums.
        Some(Packet { checked: true, ..packet })
    }

    /// What is sent next has these.
    pub fn marked(&mut self, marks: Marks) -> &mut Self {
        self.link.marks = marks;
        self
    }

    pub fn tell(&mut self, message: &Message) {
        self.link.tell(message);
    }

    /// `urgent` is how far it is to the end of the urgent data, or 0.
    pub fn send_segment(&mut self, ends: &Ends, segment: &Segment, urgent: usize, data: &[u8]) {
        let fill = |into: &mut [u8]| into.copy_from_slice(data);
        let data = Data { length: data.len(), segment: data.len(), urgent, fill };
        segment::send(&mut self.link, ends, &self.options, segment, data);
    }

    /// Answers a segment that belongs to no connection.
    pub fn reset(&mut self, ends: &Ends, segment: &Segment) {
        segment::refuse(&mut self.link, ends, segment);
    }

    pub fn send_datagram(&mut self, Ends { local, remote }: &Ends, bytes: &[u8]) {
        if fits(local.ip(), udp::HEADER + bytes.len()) {
            let ip_header = IpHeader::new(local.ip(), remote.ip(), IpProtocol::Udp);
            udp::send(&mut self.link, &ip_header, [local.port(), remote.port()], bytes);
        }
    }

    /// The remote port is the ping's identifier, and `rest` its sequence number and data.
    pub fn send_echo_reply(&mut self, Ends { local, remote }: &Ends, rest: &[u8]) {
        let ([_, reply], [a, b]) = (icmp::echo_types(local.ip()), remote.port().to_be_bytes());
        let head = [reply, 0, 0, 0, a, b];
        if fits(local.ip(), head.len() + rest.len()) {
            self.fill([&head, rest]);
            let ip_header = IpHeader::new(local.ip(), remote.ip(), icmp::protocol(local.ip()));
            self.link.send(&ip_header, head.len() + rest.len(), Transport::ICMP);
        }
    }

    /// Tells the guest what became of its packet, whose payload began with `head`.
    pub fn report(&mut self, report: Report, about: &IpHeader, head: &[u8]) {
        icmp::send_error(&mut self.link, report, about, head);
    }

    /// Passes on another guest's packet, in the sizes and with the checksums that this one needs.
    pub fn forward(&mut self, Packet { ip_header, payload, .. }: &Packet) -> Option<()> {
        if !fits(ip_header.source, payload.len()) {
            return None;
        }
        let transport = match ip_header.protocol {
            IpProtocol::Tcp => return self.forward_segment(ip_header, payload),
            IpProtocol::Udp => {
                self.fill([payload, &[]]).get_mut(UDP_CHECKSUM)?.fill(0);
                Transport::Udp
            }
            _ => {
                self.fill([payload, &[]]);
                Transport::Other { checksum: None }
            }
        };
        self.link.send(&IpHeader { dont_fragment: false, ..*ip_header }, payload.len(), transport);
        Some(())
    }

    fn forward_segment(&mut self, ip_header: &IpHeader, bytes: &[u8]) -> Option<()> {
        let whole = TcpPacket::new_checked(bytes).ok()?;
        let (header, data) = bytes.split_at(whole.header_len().into());
        let Interface { offloads, mtu, .. } = self.link.interface;
        let step = if offloads { bytes.len() } else { mtu - header_length(ip_header.source) - header.len() };
        for offset in (0..data.len().max(1)).step_by(step) {
            let end = data.len().min(offset + step);
            let mut piece = TcpPacket::new_unchecked(self.fill([header, &data[offset..end]]));
            piece.set_checksum(0);
            piece.set_seq_number(whole.seq_number() + offset);
            piece.set_fin(whole.fin() && end == data.len());
            let urgent_at = whole.urgent_at().saturating_sub(crate::field(offset));
            piece.set_urg(whole.urg() && urgent_at != 0);
            piece.set_urgent_at(urgent_at);
            let transport = Transport::Tcp { header: header.len(), segment: step };
            self.link.send(ip_header, header.len() + end - offset, transport);
        }
        Some(())
    }

    fn fill(&mut self, [head, rest]: [&[u8]; 2]) -> &mut [u8] {
        let payload = self.link.payload(head.len() + rest.len());
        payload[..head.len()].copy_from_slice(head);
        payload[head.len()..].copy_from_slice(rest);
        payload
    }
}

/// IPv4's length counts its header, and IPv6's doesn't.
fn fits(source: IpAddr, length: usize) -> bool {
    length + if source.is_ipv4() { header_length(source) } else { 0 } <= usize::from(u16::MAX)
}

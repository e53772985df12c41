//! UDP.

use alloc::vec::Vec;
use core::net::SocketAddr;

use smoltcp::wire::UdpPacket;

use crate::link::{IpHeader, Link, Packet, Transport};
use crate::sockets::Protocol;
use crate::stack::{Ends, Stack};
use crate::{Notice, Report, Via, field, icmp};

pub const HEADER: usize = 8;

pub fn send(link: &mut Link, ip_header: &IpHeader, [from, to]: [u16; 2], bytes: &[u8]) {
    let length = HEADER + bytes.len();
    let mut packet = UdpPacket::new_unchecked(link.payload(length));
    packet.set_src_port(from);
    packet.set_dst_port(to);
    packet.set_len(field(length));
    packet.set_checksum(0);
    packet.payload_mut().copy_from_slice(bytes);
    link.send(ip_header, length, Transport::Udp);
}

impl Stack {
    pub(crate) fn receive_datagram(&mut self, packet: &Packet) -> Option<()> {
        let ip_header @ &IpHeader { source, destination, .. } = &packet.ip_header;
        let udp = UdpPacket::new_checked(&*packet.payload).ok()?;
        if !(udp.checksum() == 0 && source.is_ipv4() || packet.is_intact(udp.len().into())) {
            return None;
        }
        let (port, bytes) = (udp.src_port(), &packet.payload[..udp.len().into()]);
        let ends = Ends { local: SocketAddr::new(destination, udp.dst_port()), remote: SocketAddr::new(source, port) };
        if self.link.interface.proxy.is_some_and(|proxy| ends.remote == proxy.into() && udp.dst_port() == port) {
            self.receive_notice(&Notice::decode(&bytes[HEADER..])?);
        } else if self.link.is_group(destination) {
            let via = Via::of(source);
            let hearers = self.candidates(Protocol::Udp, &ends).filter(|&(_, id)| self.hears(id, via, destination));
            for (_, id) in hearers.collect::<Vec<_>>() {
                self.queue_datagram(id, ip_header, port, bytes, HEADER);
            }
        } else if let Some(id) = self.best_candidate(Protocol::Udp, &ends) {
            self.queue_datagram(id, ip_header, port, bytes, HEADER);
        } else {
            icmp::send_error(&mut self.link, Report::closed_port(destination), ip_header, &packet.payload);
        }
        Some(())
    }
}

//! Answers pings, and reads and writes ICMP's errors.

use core::net::IpAddr;

use smoltcp::wire::IpProtocol;

use crate::Error;
use crate::link::{IpHeader, Link, Packet, Transport, header_length, quoted};
use crate::stack::Stack;

pub const HEADER: usize = 8;
/// An error is no longer than every link can carry.
const LONGEST_QUOTE: usize = 548;

/// An ICMP error's sender, type and code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Report {
    pub from: IpAddr,
    pub kind: u8,
    pub code: u8,
    /// The rest of its header: an MTU, or the place of a bad field.
    pub info: u32,
}

#[derive(Clone, Copy)]
pub enum Problem {
    Failed(Error),
    /// With the path's MTU.
    TooBig(usize),
}

impl Report {
    fn new(from: IpAddr, on_ipv4: [u8; 2], on_ipv6: [u8; 2]) -> Self {
        let [kind, code] = if from.is_ipv4() { on_ipv4 } else { on_ipv6 };
        Self { from, kind, code, info: 0 }
    }

    pub fn no_route(from: IpAddr) -> Self {
        Self::new(from, [3, 0], [1, 0])
    }

    pub fn no_host(from: IpAddr) -> Self {
        Self::new(from, [3, 1], [1, 3])
    }

    pub fn closed_port(from: IpAddr) -> Self {
        Self::new(from, [3, 3], [1, 4])
    }

    pub fn time_exceeded(from: IpAddr) -> Self {
        Self::new(from, [11, 0], [3, 0])
    }

    pub fn unknown_protocol(from: IpAddr) -> Self {
        const NEXT_HEADER: u32 = 6;
        Self { info: if from.is_ipv4() { 0 } else { NEXT_HEADER }, ..Self::new(from, [3, 2], [4, 1]) }
    }

    /// What Linux makes of it, and whether it takes that to last. `None` if it is no error.
    pub(crate) fn problem(&self) -> Option<(Problem, bool)> {
        use IpAddr::{V4, V6};
        let (error, is_lasting) = match (self.from, self.kind, self.code) {
            (V4(_), 3, 4) | (V6(_), 2, _) => return Some((Problem::TooBig(self.info as usize & 0xffff), true)),
            (V4(_), 3, 0 | 11) | (V6(_), 1, 0) => (Error::NetworkUnreachable, false),
            (V4(_), 3, 6 | 9) => (Error::NetworkUnreachable, true),
            (V4(_), 3, 2) => (Error::NoProtocol, true),
            (V4(_), 3, 3) | (V6(_), 1, 4) => (Error::Refused, true),
            (V4(_), 3, 5) => (Error::NotSupported, false),
            (V4(_), 3, 7) => (Error::HostDown, true),
            (V4(_), 3, 8) => (Error::NoNetwork, true),
            (V4(_), 3, 10 | 13..=15) => (Error::HostUnreachable, true),
            (V6(_), 1, 1 | 5 | 6) => (Error::Denied, true),
            (V4(_), 3 | 11, _) | (V6(_), 1 | 3, _) => (Error::HostUnreachable, false),
            (V4(_), 12, _) | (V6(_), 4, _) => (Error::WrongProtocol, true),
            _ => return None,
        };
        Some((Problem::Failed(error), is_lasting))
    }
}

pub fn protocol(address: IpAddr) -> IpProtocol {
    if address.is_ipv4() { IpProtocol::Icmp } else { IpProtocol::Icmpv6 }
}

/// Those of a request and of a reply.
pub fn echo_types(address: IpAddr) -> [u8; 2] {
    if address.is_ipv4() { [8, 0] } else { [128, 129] }
}

/// Whether it is ICMP's word about another packet.
pub fn is_error(Packet { ip_header, payload, .. }: &Packet) -> bool {
    let report = |&[kind, code]: &[u8; 2]| Report { from: ip_header.source, kind, code, info: 0 };
    ip_header.protocol == protocol(ip_header.source)
        && payload.first_chunk().and_then(|it| report(it).problem()).is_some()
}

/// Whether it is an error about a packet that wasn't for its sender. Only a router has cause for that.
pub fn is_about_another(packet: &Packet) -> bool {
    let about = || Some(quoted(packet.payload.get(HEADER..)?)?.0.destination);
    is_error(packet) && about() != Some(packet.ip_header.source)
}

impl Stack {
    pub(crate) fn receive_icmp(&mut self, packet: &Packet) -> Option<()> {
        const LISTENER_QUERY: u8 = 130;
        let (ip_header, message) = (&packet.ip_header, &*packet.payload);
        let (&[kind, code, _, _, rest @ ..], body) = message.split_first_chunk::<HEADER>()?;
        if !packet.is_intact(message.len()) {
            return None;
        }
        let report = Report { from: ip_header.source, kind, code, info: u32::from_be_bytes(rest) };
        let [request, reply] = echo_types(report.from);
        if report.problem().is_some() {
            let (ours, payload) = quoted(body).filter(|(ours, _)| ours.source == ip_header.destination)?;
            self.take_icmp_error(report, &ours, body, payload)
        } else if kind == request && code == 0 {
            echo(&mut self.link, ip_header, message, reply)
        } else if kind == reply {
            let id = self.ping_socket(u16::from_be_bytes([rest[0], rest[1]]), ip_header.destination, report.from)?;
            self.queue_datagram(id, ip_header, 0, message, 0);
            Some(())
        } else if report.from.is_ipv4() {
            None
        } else if kind == LISTENER_QUERY {
            self.link.receive_query(packet)
        } else {
            self.link.receive_discovery(ip_header, message)
        }
    }
}

/// As on Linux, a request to a group is answered only on IPv6.
fn echo(link: &mut Link, request: &IpHeader, message: &[u8], kind: u8) -> Option<()> {
    let ours = match request.destination {
        IpAddr::V6(group) if group.is_multicast() => link.source_for(request.source).ok()?,
        ours => ours,
    };
    if link.is_group(ours) || request.source.is_unspecified() || message.len() > 65535 - header_length(ours) {
        return None;
    }
    let reply = link.payload(message.len());
    reply.copy_from_slice(message);
    reply[..4].copy_from_slice(&[kind, 0, 0, 0]);
    let ip_header = IpHeader::new(ours, request.source, request.protocol);
    link.send(&IpHeader { traffic_class: request.traffic_class, ..ip_header }, message.len(), Transport::ICMP);
    Some(())
}

/// Tells a packet's sender what became of it, unless it was for a group. Both are of one family.
pub fn send_error(link: &mut Link, report: Report, about: &IpHeader, payload: &[u8]) {
    if !link.is_group(about.destination) && !about.source.is_unspecified() {
        let packet = [&about.encode(payload.len()), &payload[..payload.len().min(LONGEST_QUOTE)]].concat();
        send_quoting(link, report, about.source, &packet);
    }
}

pub fn send_quoting(link: &mut Link, report: Report, to: IpAddr, packet: &[u8]) {
    let quote = &packet[..packet.len().min(LONGEST_QUOTE)];
    let (header, rest) = link.payload(HEADER + quote.len()).split_at_mut(HEADER);
    header.copy_from_slice([[report.kind, report.code, 0, 0], report.info.to_be_bytes()].as_flattened());
    rest.copy_from_slice(quote);
    link.send(&IpHeader::new(report.from, to, protocol(to)), HEADER + quote.len(), Transport::ICMP);
}

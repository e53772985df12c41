//! Answers pings, and reads and writes ICMP's errors.

use core::net::IpAddr;

use smoltcp::wire::{IpProtocol, checksum};

use crate::link::{IcmpError, IpHeader, Link, Packet, Problem, Transport, header_length, quoted};
use crate::{Error, Report, field};

const HEADER: usize = 8;
/// An error is no longer than every link can carry.
const LONGEST_QUOTE: usize = 500;

pub fn receive(link: &mut Link, packet: &Packet) -> Option<()> {
    let (ip_header, message) = (&packet.ip_header, &*packet.payload);
    let (&[kind, code, _, _, rest @ ..], body) = message.split_first_chunk::<HEADER>()?;
    if ip_header.protocol != protocol(ip_header.source) || !packet.is_intact(message.len()) {
        return None;
    }
    let problem = match (ip_header.source, kind, code) {
        (IpAddr::V4(_), 8, 0) => return echo(link, ip_header, message, 0),
        (IpAddr::V6(_), 128, 0) => return echo(link, ip_header, message, 129),
        (IpAddr::V4(_), 3, 3) | (IpAddr::V6(_), 1, 4) => Problem::Failed(Error::Refused),
        (IpAddr::V4(_), 3, 0) | (IpAddr::V6(_), 1, 0) => Problem::Failed(Error::NetworkUnreachable),
        (IpAddr::V4(_), 3, 4) | (IpAddr::V6(_), 2, _) => Problem::TooBig(u16::from_be_bytes([rest[2], rest[3]]).into()),
        (IpAddr::V4(_), 3 | 11, _) | (IpAddr::V6(_), 1 | 3, _) => Problem::Failed(Error::HostUnreachable),
        (IpAddr::V6(_), 130, _) => return link.receive_query(packet),
        (IpAddr::V6(_), ..) => return link.receive_discovery(ip_header, message),
        _ => return None,
    };
    let (ours, head, rest) = quoted(body).filter(|(ours, ..)| ours.source == ip_header.destination)?;
    let report = Report { from: ip_header.source, kind, code };
    link.icmp_errors.push(IcmpError { ip_header: ours, head, rest: rest.into(), problem, report });
    Some(())
}

fn protocol(address: IpAddr) -> IpProtocol {
    if address.is_ipv4() { IpProtocol::Icmp } else { IpProtocol::Icmpv6 }
}

fn echo(link: &mut Link, request: &IpHeader, message: &[u8], kind: u8) -> Option<()> {
    if link.is_group(request.destination)
        || request.source.is_unspecified()
        || message.len() > 65535 - header_length(request.source)
    {
        return None;
    }
    let reply = link.payload(message.len());
    reply.copy_from_slice(message);
    reply[..4].copy_from_slice(&[kind, 0, 0, 0]);
    link.send(&IpHeader::new(request.destination, request.source, request.protocol), message.len(), Transport::Icmp);
    Some(())
}

/// Tells the sender of a datagram that no socket has its port.
pub fn refuse(link: &mut Link, packet: &Packet) {
    let IpHeader { source, destination, hop_limit, .. } = packet.ip_header;
    if link.is_group(destination) {
        return;
    }
    let quote = &packet.payload[..packet.payload.len().min(LONGEST_QUOTE)];
    let length = HEADER + header_length(source) + quote.len();
    let message = link.payload(length);
    message.fill(0);
    let (header, rest) = message[HEADER..].split_at_mut(header_length(source));
    rest.copy_from_slice(quote);
    let udp = IpProtocol::Udp.into();
    match (source, destination) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            let [a, b] = field(header.len() + packet.payload.len()).to_be_bytes();
            header[..10].copy_from_slice(&[0x45, 0, a, b, 0, 0, 0, 0, hop_limit, udp]);
            header[12..].copy_from_slice([source.octets(), destination.octets()].as_flattened());
            let sum = !checksum::data(header);
            header[10..12].copy_from_slice(&sum.to_be_bytes());
            message[..2].copy_from_slice(&[3, 3]);
        }
        (IpAddr::V6(source), IpAddr::V6(destination)) => {
            let [a, b] = field(packet.payload.len()).to_be_bytes();
            header[..8].copy_from_slice(&[0x60, 0, 0, 0, a, b, udp, hop_limit]);
            header[8..].copy_from_slice([source.octets(), destination.octets()].as_flattened());
            message[..2].copy_from_slice(&[1, 4]);
        }
        _ => return,
    }
    link.send(&IpHeader::new(destination, source, protocol(source)), length, Transport::Icmp);
}

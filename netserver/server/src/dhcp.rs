//! Tells a unikernel that asks what its address is (RFC 2131).

use std::net::Ipv4Addr;

use net_job::Segment;
use smoltcp::wire::{DhcpMessageType, DhcpPacket, DhcpRepr};

/// In seconds. Renewing is cheap, and not every client knows the number that means for ever.
const LEASE: u32 = 24 * 60 * 60;
/// As long as a BOOTP message, which some clients insist on.
const SHORTEST: usize = 300;

/// The reply, and the address to send it to.
pub fn answer(segment: &Segment, message: &[u8]) -> Option<(Vec<u8>, Ipv4Addr)> {
    let packet = DhcpPacket::new_checked(message).ok()?;
    let request = DhcpRepr::parse(&packet).ok()?;
    let message_type = match request.message_type {
        _ if request.server_identifier.is_some_and(|server| server != segment.gateway) => return None,
        DhcpMessageType::Discover => DhcpMessageType::Offer,
        DhcpMessageType::Request if request.requested_ip.unwrap_or(request.client_ip) == segment.guest => {
            DhcpMessageType::Ack
        }
        DhcpMessageType::Request => DhcpMessageType::Nak,
        _ => return None,
    };
    let is_granted = message_type != DhcpMessageType::Nak;
    let reply = DhcpRepr {
        message_type,
        secs: 0,
        your_ip: if is_granted { segment.guest } else { Ipv4Addr::UNSPECIFIED },
        server_ip: Ipv4Addr::UNSPECIFIED,
        server_identifier: Some(segment.gateway),
        router: is_granted.then_some(segment.gateway),
        subnet_mask: is_granted.then_some((!u32::MAX.unbounded_shr(segment.prefix.into())).into()),
        dns_servers: is_granted.then(|| [segment.gateway].into_iter().collect()),
        lease_duration: is_granted.then_some(LEASE),
        requested_ip: None,
        parameter_request_list: None,
        max_size: None,
        renew_duration: None,
        rebind_duration: None,
        additional_options: &[],
        ..request
    };
    let mut bytes = vec![0; reply.buffer_len().max(SHORTEST)];
    reply.emit(&mut DhcpPacket::new_unchecked(&mut bytes)).ok()?;
    let has_address = is_granted && reply.client_ip == segment.guest;
    Some((bytes, if has_address { segment.guest } else { Ipv4Addr::BROADCAST }))
}

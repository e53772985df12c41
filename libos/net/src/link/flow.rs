//! Which conversation a frame belongs to.

use smoltcp::wire::{EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet, Ipv6Packet};

use super::OFFLOAD_HEADER;
use crate::Message;

/// A number made of the two ports, if the frame holds TCP or UDP and is no fragment.
pub fn flow_of(frame: &[u8], has_offloads: bool) -> Option<usize> {
    if has_offloads && !matches!(Message::decode(frame), Some(Message::Frame(_))) {
        return None;
    }
    let frame = EthernetFrame::new_checked(frame.get(if has_offloads { OFFLOAD_HEADER } else { 0 }..)?).ok()?;
    let (protocol, payload) = match frame.ethertype() {
        EthernetProtocol::Ipv4 => {
            let packet = Ipv4Packet::new_checked(frame.payload()).ok();
            let packet = packet.filter(|it| !it.more_frags() && it.frag_offset() == 0)?;
            (packet.next_header(), packet.payload())
        }
        EthernetProtocol::Ipv6 => {
            Ipv6Packet::new_checked(frame.payload()).map(|it| (it.next_header(), it.payload())).ok()?
        }
        _ => return None,
    };
    let &[a, b, c, d] = payload.first_chunk().filter(|_| matches!(protocol, IpProtocol::Tcp | IpProtocol::Udp))?;
    // Linux gives its connections even ports.
    let [source, destination] = [[a, b], [c, d]].map(|port| usize::from(u16::from_be_bytes(port).rotate_right(1)));
    Some(source + destination)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(protocol: u8, fragment: u8, port: u8) -> alloc::vec::Vec<u8> {
        let header = [0x45, 0, 0, 28, 0, 0, fragment, 0, 64, protocol, 0, 0, 10, 0, 0, 1, 10, 0, 0, 2];
        [&[0; 12][..], &[8, 0], &header, &[0, 80, 200, port, 0, 8, 0, 0]].concat()
    }

    #[test]
    fn only_whole_segments_and_datagrams_have_a_flow_and_it_follows_the_ports() {
        let flow = flow_of(&frame(6, 0, 2), false);
        assert!(flow.is_some() && flow != flow_of(&frame(6, 0, 4), false));
        assert_eq!(flow_of(&[&[0; OFFLOAD_HEADER][..], &frame(17, 0, 2)].concat(), true), flow);
        for other in [frame(1, 0, 2), frame(17, 0x20, 2), alloc::vec![0; 16]] {
            assert_eq!(flow_of(&other, false), None);
        }
    }
}

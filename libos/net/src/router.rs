//! The stack as a guest's gateway, which stands in for every host behind it.
//!
//! Its owner looks at each packet first. TCP's segments then go to [`Stack::relay`], and the rest is the owner's to carry.

use core::net::IpAddr;

use smoltcp::wire::IpProtocol;

use crate::link::{IpHeader, OFFLOAD_HEADER, Packet, Transport};
use crate::stack::Stack;

/// A guest that is about to end sends this to its router, which sends it back once the guest may go. It is only an
/// offload header, which a tap refuses.
pub const FAREWELL: [u8; OFFLOAD_HEADER] = [0; OFFLOAD_HEADER];

impl Stack {
    /// From now on it answers ARP for every address but the asker's own.
    pub fn become_router(&mut self) {
        self.link.is_router = true;
    }

    /// Returns the packet that a frame holds or completes, whatever its addresses.
    pub fn unpack<'a>(&mut self, frame: &'a [u8]) -> Option<Packet<'a>> {
        self.link.receive(frame)
    }

    /// Sends UDP or ICMP under any address, in fragments if need be. The checksum field of its header is zero.
    pub fn send_as(&mut self, source: IpAddr, destination: IpAddr, protocol: IpProtocol, parts: [&[u8]; 2]) {
        let length = parts[0].len() + parts[1].len();
        if crate::link::header_length(source) + length > usize::from(u16::MAX) {
            return;
        }
        let (header, body) = self.link.payload(length).split_at_mut(parts[0].len());
        header.copy_from_slice(parts[0]);
        body.copy_from_slice(parts[1]);
        let transport = if protocol == IpProtocol::Udp { Transport::Udp } else { Transport::ICMP };
        self.link.send(&IpHeader::new(source, destination, protocol), length, transport);
        self.run_loopback();
    }
}

//! Raw sockets, which get a copy of every packet of their protocol, and ping sockets, whose port is an echo's identifier.

use alloc::vec::Vec;
use core::net::IpAddr;

use crate::link::{IpHeader, Link, Packet, Transport};
use crate::sockets::{Protocol, Role, Socket};
use crate::stack::{SocketId, Stack};
use crate::{Error, Result, Via, icmp};

pub fn is_echo_request(ours: IpAddr, message: &[u8]) -> bool {
    message.len() >= icmp::HEADER && message[..2] == [icmp::echo_types(ours)[0], 0]
}

pub fn send_echo_request(link: &mut Link, ip_header: &IpHeader, identifier: u16, bytes: &[u8]) {
    let message = link.payload(bytes.len());
    message.copy_from_slice(bytes);
    message[2..6].copy_from_slice(&u32::from(identifier).to_be_bytes());
    link.send(ip_header, bytes.len(), Transport::ICMP);
}

pub fn send(link: &mut Link, ip_header: &IpHeader, checksum: Option<usize>, bytes: &[u8]) -> Result<()> {
    let payload = link.payload(bytes.len());
    payload.copy_from_slice(bytes);
    if let Some(offset) = checksum {
        payload.get_mut(offset..).and_then(<[u8]>::first_chunk_mut::<2>).ok_or(Error::Invalid)?.fill(0);
    }
    link.send(ip_header, bytes.len(), Transport::Other { checksum });
    Ok(())
}

impl Socket {
    /// Whether a ping or raw socket's address and interface let it have packets between these two.
    fn is_between(&self, ours: IpAddr, theirs: IpAddr) -> bool {
        let bound = self.local.ip();
        (bound == ours || bound.is_unspecified() && bound.is_ipv4() == ours.is_ipv4())
            && self.is_on_device(ours, theirs)
    }
}

impl Stack {
    pub(crate) fn ping_socket(&self, identifier: u16, ours: IpAddr, theirs: IpAddr) -> Option<SocketId> {
        let holders = self.ports.holders(Protocol::Ping, identifier);
        holders.iter().copied().rfind(|id| self.sockets[id.0].is_between(ours, theirs))
    }

    pub(crate) fn raw_sockets_for(&self, number: u8, ours: IpAddr, theirs: IpAddr) -> Vec<SocketId> {
        let is_meant = |id: &SocketId| {
            let socket = &self.sockets[id.0];
            socket.is_between(ours, theirs)
                && matches!(&socket.role, Role::Datagrams(it)
                    if it.protocol == Protocol::Raw(number) && it.peer.is_none_or(|peer| peer.ip() == theirs))
        };
        self.raw_sockets.iter().copied().filter(is_meant).collect()
    }

    /// Returns whether any socket is there for the packet. On IPv4 they get its header too, without options.
    #[cold]
    pub(crate) fn copy_to_raw_sockets(&mut self, packet: &Packet) -> bool {
        let (ip_header @ &IpHeader { source, destination, protocol, .. }, payload) =
            (&packet.ip_header, &*packet.payload);
        let sockets = self.raw_sockets_for(protocol.into(), destination, source);
        if sockets.is_empty() {
            return false;
        }
        let header = if source.is_ipv4() { ip_header.encode(payload.len()) } else { Vec::new() };
        let bytes = [&header, payload].concat();
        let kind = payload.first().filter(|_| protocol == icmp::protocol(source));
        for id in sockets {
            let Role::Datagrams(datagrams) = &self.sockets[id.0].role else { continue };
            let options = &datagrams.options;
            let is_blocked =
                kind.is_some_and(|kind| options.blocked_types[usize::from(kind / 32)] >> (kind % 32) & 1 != 0);
            let is_intact = options.checksum_offset.is_none() || packet.is_intact(payload.len());
            if !is_blocked && is_intact && self.hears(id, Via::of(source), destination) {
                self.queue_datagram(id, ip_header, 0, &bytes, 0);
            }
        }
        true
    }
}

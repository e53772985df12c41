//! A guest's part in a pod, whose guests share their addresses and their loopback.
//!
//! No guest knows another's sockets. A packet on the loopback that none of ours wants goes to the network server, which
//! offers it to each other guest in turn, as it does with a packet from outside. The last one answers as usual.

use core::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};

use smoltcp::wire::{IpProtocol, TcpPacket};

use crate::link::Packet;
use crate::sockets::{Protocol, Role};
use crate::stack::{Ends, SocketId, Stack};
use crate::tcp::Connection;
use crate::{Marks, icmp};

/// Where Docker answers questions about names, and so does the network server.
pub const RESOLVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, 11), 53);

impl Stack {
    /// Takes a packet that we sent on the loopback. True if it is now the network server's alone.
    pub(crate) fn passes_on(&mut self, packet: &Packet) -> bool {
        let marks = Marks { is_looped: true, offered_to: None };
        let is_shared = self.link.interface.is_shared;
        if is_shared && icmp::is_error(packet) {
            self.link.pass_on(packet, marks);
            return false;
        }
        let is_others = (is_shared || packet.ip_header.destination == *RESOLVER.ip())
            && packet
                .ends()
                .is_some_and(|ends| ends.local == RESOLVER.into() || is_shared && self.lacks_socket(packet));
        if is_others {
            self.link.pass_on(packet, marks);
        }
        is_others
    }

    /// Takes a packet from the network server. True if it has gone back.
    pub(crate) fn declines(&mut self, packet: &Packet, marks: Marks) -> bool {
        let declines = marks.offered_to.is_some() && self.lacks_socket(packet);
        if declines {
            self.link.pass_on(packet, marks);
        }
        declines
    }

    /// Whether it is a segment or a datagram for one socket, and not for one of ours.
    fn lacks_socket(&self, packet: &Packet) -> bool {
        let Some(ends) = packet.ends().filter(|ends| !self.link.is_group(ends.local.ip())) else { return false };
        if packet.ip_header.protocol == IpProtocol::Udp {
            return self.best_candidate(Protocol::Udp, &ends).is_none();
        }
        let Ok(segment) = TcpPacket::new_checked(&*packet.payload) else { return false };
        let is_taken_by = |id: SocketId| match &self.sockets[id.0].role {
            Role::Listener(listener) => !segment.ack() && segment.syn() || self.link.now < listener.cookies_end,
            _ => false,
        };
        !self.tcp.knows(&ends) && !self.best_candidate(Protocol::Tcp, &ends).is_some_and(is_taken_by)
    }

    /// Whether the other end of a connection is in another guest, or outside.
    pub(crate) fn is_remote(&self, Ends { local, remote }: Ends) -> bool {
        !self.link.is_local(remote.ip())
            || remote == SocketAddr::from(RESOLVER)
            || self.link.interface.is_shared && !self.tcp.knows(&Ends { local: remote, remote: local })
    }

    /// A guest with this address has ended. If a connection's other end was there, a reset answers this. 0.0.0.0
    /// stands for any address.
    pub(crate) fn check_peers(&mut self, address: IpAddr) {
        let is_ours = self.link.is_local(address);
        let mut suspects = alloc::vec::Vec::new();
        for (index, socket) in &self.sockets {
            if let Role::Stream(connection) = &socket.role
                && let peer = connection.ends.remote.ip()
                && (peer == address || address.is_unspecified() || is_ours && peer.is_loopback())
                && connection.is_connected()
                && self.is_remote(connection.ends)
            {
                suspects.push(SocketId(index));
            }
        }
        suspects.into_iter().for_each(|id| _ = self.drive(id, Connection::send_acknowledgement));
    }
}

//! What the stack holds, for `/proc/net`.

use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};

use crate::sockets::{Owner, Protocol, Role};
use crate::stack::{SocketId, Stack};
use crate::{Traffic, Via};

/// Linux's numbers for the states that the stack doesn't keep as a connection's.
const ESTABLISHED: u8 = 1;
const TIME_WAIT: u8 = 6;

pub struct Listed {
    /// `None` unless the program holds it.
    pub id: Option<SocketId>,
    /// The program has closed it.
    pub is_orphan: bool,
    pub protocol: Protocol,
    /// As Linux numbers them.
    pub state: u8,
    pub local: SocketAddr,
    pub remote: Option<SocketAddr>,
    /// Written and not yet acknowledged.
    pub outgoing: usize,
    /// The bytes that wait to be read, or the connections that wait to be accepted.
    pub incoming: usize,
    /// The datagrams that found no room.
    pub drops: u64,
}

impl Stack {
    /// As on Linux, TCP's sockets that listen or have a connection, and UDP's that have a port.
    pub fn list(&self) -> Vec<Listed> {
        let sockets = self.sockets.iter().filter_map(|(index, socket)| {
            let info = self.info(SocketId(index));
            let (state, remote, incoming, drops) = match &socket.role {
                Role::Listener(it) => (info.state, None, it.queue.len(), 0),
                Role::Stream(it) if !it.is_closed() => (info.state, Some(it.ends.remote), it.unread(), 0),
                Role::Datagrams(it) if socket.holds_port => {
                    (it.peer.map_or(info.state, |_| ESTABLISHED), it.peer, it.charged, it.drops)
                }
                _ => return None,
            };
            let (id, protocol) = ((socket.owner == Owner::Program).then_some(SocketId(index)), socket.protocol());
            let (is_orphan, local, outgoing) = (socket.owner == Owner::Nobody, socket.local, info.queued);
            Some(Listed { id, is_orphan, protocol, state, local, remote, outgoing, incoming, drops })
        });
        let time_wait = self.tcp.in_time_wait(self.link.now).map(|ends| Listed {
            id: None,
            is_orphan: false,
            protocol: Protocol::Tcp,
            state: TIME_WAIT,
            local: ends.local,
            remote: Some(ends.remote),
            outgoing: 0,
            incoming: 0,
            drops: 0,
        });
        sockets.chain(time_wait).collect()
    }

    /// What an interface has received and sent.
    pub fn traffic(&self, via: Via) -> [Traffic; 2] {
        if via == Via::Loopback { [self.link.sent_to_self; 2] } else { [self.link.received, self.link.sent] }
    }

    pub fn neighbours(&self) -> Vec<(IpAddr, [u8; 6])> {
        self.link.interface.neighbours.iter().copied().chain(self.link.neighbours.known()).collect()
    }

    /// The groups that sockets have joined on an interface, each with their number.
    pub fn groups(&self, via: Via) -> Vec<(IpAddr, usize)> {
        self.link.groups().filter(|(on, ..)| *on == via).map(|(_, group, sockets)| (group, sockets)).collect()
    }
}

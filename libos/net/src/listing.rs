//! What the stack holds, for `/proc/net`.

use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};

use crate::sockets::{Owner, Protocol, Role};
use crate::stack::{SocketId, Stack};
use crate::{Info, Neighbour, Traffic, Via};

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
    pub info: Info,
    pub v6_only: bool,
    pub device: Option<Via>,
}

impl Stack {
    /// As on Linux, TCP's sockets that listen or have a connection, raw sockets, and the others that have a port.
    pub fn list(&self) -> Vec<Listed> {
        let sockets = self.sockets.iter().filter_map(|(index, socket)| {
            let info = self.info(SocketId(index));
            let (state, remote, incoming, drops) = match &socket.role {
                Role::Listener(it) => (info.state, None, it.queue.len(), 0),
                Role::Stream(it) if !it.is_closed() => (info.state, Some(it.ends.remote), it.unread(), 0),
                Role::Datagrams(it) if socket.holds_port || socket.is_raw() => {
                    (it.peer.map_or(info.state, |_| ESTABLISHED), it.peer, it.charged, it.drops)
                }
                _ => return None,
            };
            let (id, protocol) = ((socket.owner == Owner::Program).then_some(SocketId(index)), socket.protocol());
            let (is_orphan, local, outgoing) = (socket.owner == Owner::Nobody, socket.local, info.queued);
            let (v6_only, device) = (socket.options.v6_only, socket.options.device);
            Some(Listed {
                id,
                is_orphan,
                protocol,
                state,
                local,
                remote,
                outgoing,
                incoming,
                drops,
                info,
                v6_only,
                device,
            })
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
            info: Info::default(),
            v6_only: false,
            device: None,
        });
        sockets.chain(time_wait).collect()
    }

    /// What an interface has received and sent.
    pub fn traffic(&self, via: Via) -> [Traffic; 2] {
        if via == Via::Loopback { [self.link.sent_to_self; 2] } else { [self.link.received, self.link.sent] }
    }

    /// For what has gone round the stack. See [`Self::idle_peer`].
    pub fn count_on_loopback(&mut self, more: Traffic) {
        self.link.sent_to_self.packets += more.packets;
        self.link.sent_to_self.bytes += more.bytes;
    }

    pub fn neighbours(&self) -> Vec<Neighbour> {
        let fixed = self.link.interface.neighbours.iter();
        let fixed = fixed.map(|&(address, mac)| Neighbour { address, mac, is_fixed: true, is_stale: false });
        fixed.chain(self.link.neighbours.known(self.link.now)).collect()
    }

    /// The groups that sockets have joined on an interface, each with their number.
    pub fn groups(&self, via: Via) -> Vec<(IpAddr, usize)> {
        self.link.groups().filter(|(on, ..)| *on == via).map(|(_, group, sockets)| (group, sockets)).collect()
    }
}

//! The calls that all sockets share.

use alloc::boxed::Box;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::datagrams::Datagrams;
use crate::events::{ERR, HUP, IN, OUT, SHUT};
use crate::stack::{Ends, SocketId, Stack};
use crate::tcp::{Connection, Listener};
use crate::{Error, NEVER, Options, Result, Time, Via};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub(crate) fn any(self) -> IpAddr {
        if self == Self::V4 { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    Tcp,
    #[default]
    Udp,
    Ping,
    /// With its number in the IP header, which Linux also shows as its port.
    Raw(u8),
}

pub enum Role {
    /// A TCP socket that neither listens nor has begun to connect.
    Fresh,
    Listener(Listener),
    Stream(Box<Connection>),
    Datagrams(Box<Datagrams>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Program,
    /// In the handshake: for which listener, and since when.
    Handshake(SocketId, Time),
    /// In a listener's queue.
    Queue,
    /// Closed, but with a connection to finish.
    Nobody,
}

pub struct Socket {
    pub role: Role,
    pub owner: Owner,
    pub options: Options,
    /// What `bind` asked for, which is what remains after a disconnection.
    pub bound: SocketAddr,
    pub local: SocketAddr,
    pub holds_port: bool,
    pub error: Option<Error>,
    /// Its entry in the timers.
    pub scheduled: Time,
}

impl Socket {
    pub fn new(role: Role, owner: Owner, options: Options, local: SocketAddr) -> Self {
        Self { role, owner, options, bound: local, local, holds_port: false, error: None, scheduled: NEVER }
    }

    pub fn protocol(&self) -> Protocol {
        if let Role::Datagrams(datagrams) = &self.role { datagrams.protocol } else { Protocol::Tcp }
    }

    pub fn is_raw(&self) -> bool {
        matches!(self.protocol(), Protocol::Raw(_))
    }

    /// Whether it may have packets between these two, if it is bound to an interface.
    pub fn is_on_device(&self, ours: IpAddr, theirs: IpAddr) -> bool {
        self.options.device.is_none_or(|device| device == Via::of(if ours.is_multicast() { theirs } else { ours }))
    }
}

impl Stack {
    pub fn open(&mut self, family: Family, protocol: Protocol) -> SocketId {
        let role = match protocol {
            Protocol::Tcp => Role::Fresh,
            _ => Role::Datagrams(Box::new(Datagrams::new(protocol))),
        };
        let local = SocketAddr::new(family.any(), if let Protocol::Raw(number) = protocol { number.into() } else { 0 });
        let id = SocketId(self.sockets.insert(Socket::new(role, Owner::Program, Options::default(), local)));
        self.raw_sockets.extend(self.sockets[id.0].is_raw().then_some(id));
        id
    }

    /// A connection goes on until its data is delivered.
    pub fn close(&mut self, id: SocketId) {
        self.sockets[id.0].owner = Owner::Nobody;
        if matches!(self.sockets[id.0].role, Role::Stream(_)) {
            self.drive(id, Connection::close);
        } else {
            self.stop_listening(id);
            self.free(id);
        }
        self.run_loopback();
    }

    pub(crate) fn free(&mut self, id: SocketId) {
        self.release_port(id);
        let socket = self.sockets.remove(id.0);
        if socket.scheduled != NEVER {
            self.timers.remove(&(socket.scheduled, id));
        }
        match socket.role {
            Role::Stream(mut connection) => connection.release(&mut self.pool),
            Role::Datagrams(datagrams) => {
                self.raw_sockets.retain(|&raw| raw != id);
                self.pool.refund(datagrams.charged);
                datagrams.groups.into_iter().for_each(|(via, group)| self.link.leave(via, group));
            }
            Role::Fresh | Role::Listener(_) => {}
        }
    }

    pub fn options(&self, id: SocketId) -> &Options {
        &self.sockets[id.0].options
    }

    pub fn set_options(&mut self, id: SocketId, options: Options) {
        let before = core::mem::replace(&mut self.sockets[id.0].options, options);
        self.drive(id, |connection, context| connection.apply_options(context, &before));
        self.run_loopback();
    }

    pub fn bind(&mut self, id: SocketId, address: SocketAddr) -> Result<()> {
        let (socket, ip) = (&self.sockets[id.0], address.ip());
        if ip.is_ipv4() && socket.options.v6_only {
            return Err(Error::Invalid);
        }
        let is_ours = ip.is_unspecified() || self.link.is_local(ip) || socket.options.free_bind;
        let is_possible = match socket.protocol() {
            Protocol::Ping | Protocol::Raw(_) if ip.is_ipv4() != socket.local.is_ipv4() => false,
            Protocol::Ping => is_ours,
            _ => is_ours || self.link.is_group(ip),
        };
        if !is_possible {
            return Err(Error::NoSuchAddress);
        }
        if socket.is_raw() {
            if self.datagrams(id)?.peer.is_some() {
                return Err(Error::Invalid);
            }
            let socket = &mut self.sockets[id.0];
            socket.local.set_ip(ip);
            socket.bound = socket.local;
            return Ok(());
        }
        if socket.holds_port || matches!(&socket.role, Role::Stream(connection) if !connection.is_closed()) {
            return Err(Error::Invalid);
        }
        if address.port() == 0 && socket.options.bind_without_port {
            self.sockets[id.0].local = address;
        } else {
            self.take_port(id, address, None)?;
        }
        self.sockets[id.0].bound = address;
        Ok(())
    }

    /// For TCP the first call returns `InProgress`, and later ones `Already` until they can tell the outcome.
    pub fn connect(&mut self, id: SocketId, remote: SocketAddr) -> Result<()> {
        match self.sockets[id.0].protocol() {
            Protocol::Tcp => self.connect_stream(id, remote),
            _ => self.connect_datagrams(id, remote),
        }
    }

    /// The ends of a conversation with `remote`. The local port is 0 if the socket has none yet.
    ///
    /// `via` is the interface for a group, if it isn't the socket's own.
    pub(crate) fn route(&self, id: SocketId, mut remote: SocketAddr, via: Option<Via>) -> Result<Ends> {
        let socket = &self.sockets[id.0];
        let bound = socket.local.ip();
        if remote.is_ipv4() && bound.is_ipv6() && (socket.options.v6_only || !bound.is_unspecified()) {
            return Err(Error::NetworkUnreachable);
        }
        if remote.is_ipv6() && bound.is_ipv4() {
            return Err(Error::WrongFamily);
        }
        match remote.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) if self.link.is_local(bound) => remote.set_ip(bound),
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => remote.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => remote.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        let device = socket.options.device;
        let via = via.or(device).or(socket.options.multicast_via.of(remote.ip())).unwrap_or(Via::of(bound));
        let source = match remote.ip() {
            group if group.is_multicast() && via == Via::Loopback && bound.is_loopback() => bound,
            IpAddr::V4(group) if group.is_multicast() && via == Via::Loopback => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(group) if group.is_multicast() && via == Via::Loopback => Ipv6Addr::LOCALHOST.into(),
            ip @ IpAddr::V4(_) if socket.options.dont_route && self.link.needs_gateway(ip) => {
                return Err(Error::NetworkUnreachable);
            }
            ip if device == Some(Via::Loopback) && !self.link.is_local(ip) => return Err(Error::NetworkUnreachable),
            ip if device == Some(Via::Ethernet) && ip.is_loopback() => return Err(Error::NetworkUnreachable),
            ip => match self.link.source_for(ip)? {
                _ if bound.is_loopback() && !self.link.is_local(ip) => return Err(Error::Invalid),
                _ if self.link.is_local(bound) => bound,
                // It was bound freely, or has lost its address.
                _ if !bound.is_unspecified() && !self.link.is_group(bound) => return Err(Error::NetworkUnreachable),
                usual => usual,
            },
        };
        Ok(Ends { local: SocketAddr::new(source, if socket.holds_port { socket.local.port() } else { 0 }), remote })
    }

    /// What `connect` to `AF_UNSPEC` does.
    pub fn disconnect(&mut self, id: SocketId) {
        self.stop_listening(id);
        self.drive(id, Connection::abort);
        if self.sockets[id.0].bound.port() == 0 {
            self.release_port(id);
        }
        let socket = &mut self.sockets[id.0];
        socket.local = socket.bound;
        match &mut socket.role {
            Role::Datagrams(datagrams) => datagrams.peer = None,
            Role::Stream(connection) => {
                connection.release(&mut self.pool);
                socket.role = Role::Fresh;
            }
            Role::Fresh | Role::Listener(_) => {}
        }
        self.run_loopback();
    }

    pub fn shutdown(&mut self, id: SocketId, reading: bool, writing: bool) -> Result<()> {
        self.events.push_back((id, SHUT));
        let outcome = match &mut self.sockets[id.0].role {
            Role::Fresh => Err(Error::NotConnected),
            Role::Datagrams(datagrams) => datagrams.shutdown(reading, writing),
            Role::Listener(_) if !reading => Ok(()),
            Role::Listener(_) => {
                self.stop_listening(id);
                Ok(())
            }
            Role::Stream(_) => self.drive(id, |it, context| it.shutdown(context, reading, writing)).unwrap_or(Ok(())),
        };
        self.run_loopback();
        outcome
    }

    pub fn local_address(&self, id: SocketId) -> SocketAddr {
        self.sockets[id.0].local
    }

    pub fn peer_address(&self, id: SocketId) -> Result<SocketAddr> {
        match &self.sockets[id.0].role {
            Role::Stream(connection) if connection.is_connected() => Ok(connection.ends.remote),
            Role::Datagrams(datagrams) => datagrams.peer.filter(|peer| peer.port() != 0).ok_or(Error::NotConnected),
            _ => Err(Error::NotConnected),
        }
    }

    /// `IP_MTU`.
    pub fn path_mtu(&self, id: SocketId) -> Result<usize> {
        Ok(self.link.path_mtu(self.peer_address(id)?.ip()))
    }

    /// `SO_ERROR`.
    pub fn take_error(&mut self, id: SocketId) -> Option<Error> {
        self.sockets[id.0].error.take()
    }

    /// The [`events`](crate::events) that hold now.
    pub fn poll(&mut self, id: SocketId) -> u32 {
        let socket = &mut self.sockets[id.0];
        let ready = match &mut socket.role {
            Role::Fresh => OUT | HUP,
            Role::Listener(listener) if listener.queue.is_empty() => 0,
            Role::Listener(_) => IN,
            Role::Stream(connection) => connection.poll(&socket.options, &self.pool),
            Role::Datagrams(datagrams) => datagrams.poll(),
        };
        ready | if socket.error.is_some() { ERR } else { 0 }
    }

    /// `FIONREAD`.
    pub fn unread(&self, id: SocketId) -> Result<usize> {
        match &self.sockets[id.0].role {
            Role::Fresh => Ok(0),
            Role::Listener(_) => Err(Error::Invalid),
            Role::Stream(connection) => Ok(connection.unread_before_mark(self.options(id))),
            Role::Datagrams(datagrams) => Ok(datagrams.queue.front().map_or(0, |first| first.bytes.len())),
        }
    }
}

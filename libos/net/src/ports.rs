//! Which socket has which port.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};

use crate::sockets::{Protocol, Role, Socket};
use crate::stack::{Ends, SocketId, Stack};
use crate::{Error, Result};

pub struct Ports {
    holders: BTreeMap<(Protocol, u16), Vec<SocketId>>,
    chosen: u64,
    /// The first, and how many.
    pub ephemeral: (u16, u32),
}

impl Default for Ports {
    fn default() -> Self {
        Self { holders: BTreeMap::new(), chosen: 0, ephemeral: (32768, 28232) }
    }
}

impl Ports {
    pub fn holders(&self, protocol: Protocol, port: u16) -> &[SocketId] {
        self.holders.get(&(protocol, port)).map_or(&[], Vec::as_slice)
    }
}

impl Socket {
    /// Whether being bound to `bound` would give it the packets for `address`.
    fn covers(&self, bound: IpAddr, address: IpAddr) -> bool {
        bound == address
            || bound.is_unspecified()
                && (bound.is_ipv4() == address.is_ipv4() || bound.is_ipv6() && !self.options.v6_only)
    }

    fn may_share_with(&self, other: &Self) -> bool {
        self.options.device.zip(other.options.device).is_some_and(|(ours, theirs)| ours != theirs)
            || self.options.reuse_port && other.options.reuse_port
            || self.options.reuse_address && other.options.reuse_address && !matches!(other.role, Role::Listener(_))
    }
}

impl Stack {
    pub(crate) fn check_port(&self, id: SocketId, address: SocketAddr) -> Result<()> {
        let socket = &self.sockets[id.0];
        let others = self.ports.holders(socket.protocol(), address.port()).iter().filter(|&&other| other != id);
        let clash = others.map(|other| &self.sockets[other.0]).any(|other| {
            let (ours, theirs) = (address.ip(), other.local.ip());
            (socket.covers(ours, theirs) || other.covers(theirs, ours)) && !socket.may_share_with(other)
        });
        if clash { Err(Error::AddressInUse) } else { Ok(()) }
    }

    /// Binds the socket, to a random free port if `address` has none. That port has no past with `remote`.
    pub(crate) fn take_port(
        &mut self,
        id: SocketId,
        mut address: SocketAddr,
        remote: Option<SocketAddr>,
    ) -> Result<()> {
        let protocol = self.sockets[id.0].protocol();
        if address.port() == 0 {
            self.ports.chosen += 1;
            let (first, count) = self.ports.ephemeral;
            let start = self.secret.mix(self.ports.chosen) % count;
            let ports = (start..count).chain(0..start).map(|n| first + crate::field(n as usize));
            let free = ports.map(|port| SocketAddr::new(address.ip(), port)).find(|&local| {
                self.ports.holders(protocol, local.port()).is_empty()
                    && remote.is_none_or(|remote| remote != local && !self.tcp.knows(&Ends { local, remote }))
            });
            address = free.ok_or(if remote.is_some() { Error::NoSuchAddress } else { Error::AddressInUse })?;
        } else {
            self.check_port(id, address)?;
        }
        self.ports.holders.entry((protocol, address.port())).or_default().push(id);
        let socket = &mut self.sockets[id.0];
        (socket.local, socket.holds_port) = (address, true);
        Ok(())
    }

    pub(crate) fn release_port(&mut self, id: SocketId) {
        self.release_claim(id);
        let socket = &mut self.sockets[id.0];
        let key = (socket.protocol(), socket.local.port());
        if core::mem::take(&mut socket.holds_port)
            && let Some(holders) = self.ports.holders.get_mut(&key)
        {
            holders.retain(|&holder| holder != id);
            if holders.is_empty() {
                self.ports.holders.remove(&key);
            }
        }
    }

    /// The listeners or datagram sockets that could take a packet, each with how closely it fits.
    pub(crate) fn candidates(&self, protocol: Protocol, ends: &Ends) -> impl Iterator<Item = (u8, SocketId)> {
        self.ports.holders(protocol, ends.local.port()).iter().filter_map(|&id| {
            let socket = &self.sockets[id.0];
            let connected = match &socket.role {
                Role::Listener(_) => false,
                Role::Datagrams(it) if it.peer.is_none_or(|peer| peer == ends.remote) => it.peer.is_some(),
                _ => return None,
            };
            let (bound, address) = (socket.local.ip(), ends.local.ip());
            let fit = 4 * u8::from(connected) + 2 * u8::from(bound == address) + u8::from(bound.is_ipv4());
            (socket.covers(bound, address) && socket.is_on_device(address, ends.remote.ip())).then_some((fit, id))
        })
    }

    /// Of equals, `SO_REUSEPORT` picks one by the peer's address; otherwise the last to bind wins.
    pub(crate) fn best_candidate(&self, protocol: Protocol, ends: &Ends) -> Option<SocketId> {
        let lot = |id: SocketId| if self.sockets[id.0].options.reuse_port { self.secret.mix((ends, id.0)) } else { 0 };
        self.candidates(protocol, ends).max_by_key(|&(fit, id)| (fit, lot(id))).map(|(_, id)| id)
    }
}

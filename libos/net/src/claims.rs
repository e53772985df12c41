//! The ports of a guest that shares a network namespace with other containers.
//!
//! The network server takes each port that a program binds in that namespace too, so the host's kernel decides who has
//! it, and brings its clients to the server.

use alloc::collections::BTreeMap;
use core::net::SocketAddr;

use crate::sockets::{Family, Protocol, Role};
use crate::stack::{SocketId, Stack};
use crate::{Error, MILLISECOND, Message, Result, Time};

/// A claim is lost if the server's worker is killed.
const REPEAT_AFTER: Time = 200 * MILLISECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Binding {
    pub is_udp: bool,
    pub address: SocketAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub binding: Binding,
    pub is_listening: bool,
    pub is_v6_only: bool,
    /// Other sockets may have it too.
    pub is_shared: bool,
}

enum Stage {
    Asked(Time),
    Answered(Result<()>),
}

#[derive(Default)]
pub struct Claims {
    by_socket: BTreeMap<SocketId, (Claim, Stage)>,
    /// The number of sockets with each.
    held: BTreeMap<Binding, usize>,
}

impl Stack {
    /// Follows `bind` and `listen`, and gives `WouldBlock` until the server has answered. After any other error, the
    /// caller [undoes](Self::undo_claim) that call.
    pub fn claim(&mut self, id: SocketId) -> Result<()> {
        let (socket, now) = (&self.sockets[id.0], self.link.now);
        let is_udp = socket.protocol() == Protocol::Udp;
        if !(self.link.interface.claims_ports && socket.holds_port && (is_udp || socket.protocol() == Protocol::Tcp)) {
            return Ok(());
        }
        let claim = Claim {
            binding: Binding { is_udp, address: socket.local },
            is_listening: matches!(socket.role, Role::Listener(_)),
            is_v6_only: socket.options.v6_only,
            is_shared: socket.options.reuse_port || is_udp && socket.options.reuse_address,
        };
        match self.claims.by_socket.get(&id).filter(|(known, _)| *known == claim) {
            Some((_, Stage::Asked(time))) if now - time < REPEAT_AFTER => return Err(Error::WouldBlock),
            Some((_, Stage::Answered(outcome))) => return *outcome,
            _ => {}
        }
        *self.claims.held.entry(claim.binding).or_default() += 1;
        self.release_claim(id);
        self.claims.by_socket.insert(id, (claim, Stage::Asked(now)));
        self.link.tell(&Message::Claim(claim));
        self.send_bundle();
        Err(Error::WouldBlock)
    }

    /// Takes back the `listen`, or else the `bind`.
    pub fn undo_claim(&mut self, id: SocketId, family: Family) {
        if matches!(self.sockets[id.0].role, Role::Listener(_)) {
            return self.stop_listening(id);
        }
        self.release_port(id);
        let socket = &mut self.sockets[id.0];
        socket.local = (family.any(), 0).into();
        socket.bound = socket.local;
    }

    pub(crate) fn release_claim(&mut self, id: SocketId) {
        let Some((Claim { binding, .. }, _)) = self.claims.by_socket.remove(&id) else { return };
        match self.claims.held.remove(&binding) {
            Some(count @ 2..) => _ = self.claims.held.insert(binding, count - 1),
            _ => self.link.tell(&Message::Release(binding)),
        }
    }

    /// A new worker answers again for each that it has, since the last one may have lost a release.
    pub(crate) fn take_answer(&mut self, answered: Claim, errno: u8) {
        let known = [Error::Denied, Error::AddressInUse, Error::NoSuchAddress]
            .into_iter()
            .find(|it| *it as u16 == errno.into());
        let outcome = if errno == 0 { Ok(()) } else { Err(known.unwrap_or(Error::NoBuffers)) };
        for (claim, stage) in self.claims.by_socket.values_mut() {
            if *claim == answered && matches!(stage, Stage::Asked(_)) {
                *stage = Stage::Answered(outcome);
            }
        }
        if errno == 0 && !self.claims.held.contains_key(&answered.binding) {
            self.link.tell(&Message::Release(answered.binding));
        }
    }
}

//! The guest's TCP connections: how they begin, which have work to do, and how they end.

use std::collections::HashMap;
use std::net::{SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;

use libos_net::{Ends, PendingSyn, SocketId, Time};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use slab::Slab;

use crate::guest::Guest;
use crate::listeners::MOST_CONNECTIONS;
use crate::peer::{End, Peer};
use crate::poller::{Poller, Token};
use crate::reach::{Reach, Refusal};
use crate::stream::{self, BUFFER, Outcome, Stream};

/// What a guest can hand over as it ends, beyond the buffers.
const MOST_HANDED_OVER: usize = 256 << 20;

enum Stage {
    /// The guest's SYN gets no answer until the peer has given one.
    Connecting(PendingSyn, SocketAddrV4),
    Joined(Stream),
}

struct Connection {
    peer: Peer,
    stage: Stage,
    is_due: bool,
}

pub struct Streams {
    poller: Poller,
    reach: Reach,
    all: Slab<Connection>,
    /// The place in `all` of each call, and of each of the stack's sockets.
    connecting: HashMap<Ends, usize>,
    joined: Vec<usize>,
    due: Vec<usize>,
    /// `Some` once the guest has said that it is ending: how much more it may hand over.
    handover: Option<usize>,
    scratch: Vec<u8>,
}

impl Streams {
    pub fn new(reach: Reach, poller: &Poller) -> Self {
        Self {
            poller: poller.clone(),
            reach,
            all: Slab::new(),
            connecting: HashMap::new(),
            joined: Vec::new(),
            due: Vec::new(),
            handover: None,
            scratch: vec![0; BUFFER],
        }
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    fn watch_next(&self, peer: &Peer) -> Result<(), Errno> {
        self.poller.watch(peer, Token::Peer(self.all.vacant_key()))
    }

    fn join(&mut self, id: SocketId, place: usize) {
        self.joined.resize(self.joined.len().max(id.0 + 1), usize::MAX);
        self.joined[id.0] = place;
    }

    /// Takes the guest's SYN for `to`.
    pub fn call(&mut self, guest: &mut Guest, call: PendingSyn, to: SocketAddrV4) {
        if let Some(&place) = self.connecting.get(&call.ends) {
            self.all[place].stage = Stage::Connecting(call, to);
            return;
        }
        let dial = || {
            if self.all.len() >= MOST_CONNECTIONS {
                return Err(Refusal::Closed);
            }
            let peer = Peer::call((self.reach)(to)?)?;
            self.watch_next(&peer)?;
            Ok(peer)
        };
        match dial() {
            Ok(peer) => {
                self.connecting.insert(call.ends, self.all.vacant_key());
                self.all.insert(Connection { peer, stage: Stage::Connecting(call, to), is_due: false });
            }
            Err(refusal) => guest.refuse_call(&call, to, refusal),
        }
    }

    /// Takes a client of a published port.
    pub fn admit(&mut self, guest: &mut Guest, socket: OwnedFd, client: SocketAddr, port: u16, now: Time) {
        let peer = Peer::new(socket);
        let Some(id) = self.watch_next(&peer).ok().and_then(|()| guest.connect(client, port, stream::options())) else {
            return;
        };
        let place = self.all.insert(Connection { peer, stage: Stage::Joined(Stream::new(id, now)), is_due: false });
        self.join(id, place);
    }

    fn make_due(&mut self, place: usize) {
        if self.all.get_mut(place).is_some_and(|it| !std::mem::replace(&mut it.is_due, true)) {
            self.due.push(place);
        }
    }

    pub fn notice(&mut self, place: usize, flags: EventFlags) {
        self.all.get_mut(place).into_iter().for_each(|it| it.peer.notice(flags));
        self.make_due(place);
    }

    /// Something has happened to one of the stack's sockets.
    pub fn touch(&mut self, id: SocketId) {
        self.make_due(self.joined[id.0]);
    }

    pub fn touch_all(&mut self) {
        self.all.iter_mut().for_each(|(_, it)| it.is_due = true);
        self.due = self.all.iter().map(|(place, _)| place).collect();
    }

    pub fn probe(&mut self, guest: &mut Guest, id: SocketId, now: Time) {
        if let Connection { peer, stage: Stage::Joined(stream), .. } = &mut self.all[self.joined[id.0]] {
            stream.probe(&mut guest.stack, peer, now);
        }
    }

    pub fn set_user_timeout(&mut self, id: SocketId, milliseconds: u32) {
        self.all[self.joined[id.0]].peer.set_user_timeout(milliseconds);
    }

    /// The guest is about to end, and won't wait for slow peers.
    pub fn take_over(&mut self) {
        if self.handover.is_none() {
            self.handover = Some(MOST_HANDED_OVER);
            self.touch_all();
        }
    }

    /// Whether the host's kernel has all that the guest has written, up to each stream's end.
    pub fn are_handed_on(&self) -> bool {
        self.all.iter().all(|(_, it)| matches!(it.stage, Stage::Connecting(..)) || it.peer.is_shut())
    }

    pub fn lose_guest(&mut self, guest: &mut Guest, now: Time) {
        // So that a reset among its last frames counts.
        self.work(guest, now);
        self.connecting.clear();
        self.all.retain(|_, connection| match &mut connection.stage {
            Stage::Joined(stream) if !guest.stack.status(stream.id).is_in_handshake => {
                stream.lose_guest(&mut guest.stack, now);
                true
            }
            _ => false,
        });
    }

    pub fn work(&mut self, guest: &mut Guest, now: Time) {
        loop {
            while let Some((id, _)) = guest.stack.take_event() {
                self.touch(id);
            }
            if self.due.is_empty() {
                return;
            }
            for place in std::mem::take(&mut self.due) {
                if let Outcome::Ended(end) = self.advance(guest, place, now) {
                    self.remove(guest, place, end);
                }
            }
        }
    }

    fn advance(&mut self, guest: &mut Guest, place: usize, now: Time) -> Outcome {
        let Connection { peer, stage, is_due } = &mut self.all[place];
        *is_due = false;
        match stage {
            Stage::Joined(stream) => {
                let outcome = stream.pump(&mut guest.stack, peer, &mut self.scratch, now);
                self.handover.iter_mut().for_each(|left| *left -= stream.drain(&mut guest.stack, *left));
                outcome
            }
            Stage::Connecting(call, to) => {
                let Some(answer) = peer.answer() else { return Outcome::Continues };
                self.connecting.remove(&call.ends);
                // The guest keeps its own time, and sends its SYN again if it is more patient than the host.
                if answer == Err(Errno::TIMEDOUT) {
                    return Outcome::Ended(End::Cut);
                }
                // The host may have gained that address during the handshake.
                if let Err(refusal) = answer.map_err(Refusal::from).and_then(|()| (self.reach)(*to)) {
                    guest.refuse_call(call, *to, refusal);
                    return Outcome::Ended(End::Cut);
                }
                let Some(id) = guest.stack.answer(call, stream::options()) else { return Outcome::Ended(End::Cut) };
                *stage = Stage::Joined(Stream::new(id, now));
                self.join(id, place);
                Outcome::Continues
            }
        }
    }

    fn remove(&mut self, guest: &mut Guest, place: usize, end: End) {
        let Connection { peer, stage, .. } = self.all.remove(place);
        let has_timed_out = peer.has_timed_out();
        peer.close(end);
        if let Stage::Joined(stream) = stage {
            if has_timed_out {
                guest.stack.report_timeout(stream.id);
            }
            guest.stack.disconnect(stream.id);
            guest.stack.close(stream.id);
            self.joined[stream.id.0] = usize::MAX;
        }
    }
}

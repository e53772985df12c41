//! Serves a guest on a tap. The kernel takes IPv4's clients to it, so only IPv6's TCP connections are passed on here.

use std::collections::HashMap;
use std::io::{self, IoSlice};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;

use libos_net::{Ends, NEVER, Notice, Time};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, getsockname, recv, send};
use slab::Slab;

use crate::peer::{End, Peer};
use crate::poller::{Poller, Token};
use crate::service::{LINGER, LINGER_STEP, Service};

const CHUNK: usize = 256 << 10;
/// The most chunks that go one way before the others get a turn.
const BATCH: usize = 16;

struct Pair {
    /// The client, and the guest.
    sides: [Peer; 2],
    moved: Time,
    /// Those of our call to the guest.
    ends: Ends,
    /// What the guest has asked for.
    keep_alive: Option<[u16; 3]>,
}

pub struct Proxy {
    guest: Ipv4Addr,
    poller: Poller,
    /// The tap, its rules and the UDP ports. `None` once the guest has ended.
    held: Option<Vec<OwnedFd>>,
    notices: Option<OwnedFd>,
    has_notices: bool,
    pairs: Slab<Pair>,
    places: HashMap<Ends, usize>,
    due: Vec<usize>,
    scratch: Vec<u8>,
}

/// Returns how many chunks went. Bytes stay in the kernel until `to` has taken them.
fn pass(from: &mut Peer, to: &mut Peer, scratch: &mut [u8]) -> usize {
    let mut chunks = 0;
    while chunks < BATCH
        && to.takes_data()
        && let is_urgent = from.is_at_mark()
        && let length @ 1.. = from.receive(scratch, RecvFlags::PEEK)
    {
        let sent = to.send(&[IoSlice::new(&scratch[..if is_urgent { 1 } else { length }])], is_urgent);
        from.receive(&mut scratch[..sent], RecvFlags::empty());
        chunks += usize::from(sent != 0);
    }
    // Before a call is answered, that would end it.
    if from.end() == Some(End::Whole) && to.takes_data() {
        to.shut();
    }
    chunks
}

impl Pair {
    /// A reset follows the data that came before it, as far as the other side takes that at once.
    fn end(&mut self, is_orphan: bool, now: Time) -> Option<End> {
        let [client, guest] = &mut self.sides;
        let is_over = |it: &Peer, other: &Peer| it.has_failed() && (it.end().is_some() || !other.takes_data());
        if is_over(client, guest) || is_over(guest, client) {
            Some(End::Cut)
        } else if client.is_shut() && (guest.is_shut() || is_orphan) {
            Some(End::Whole)
        } else {
            let is_spent = !guest.may_have_data() && client.has_all();
            (is_orphan && (is_spent || now - self.moved > LINGER)).then_some(End::Cut)
        }
    }
}

impl Proxy {
    pub fn new(guest: Ipv4Addr, held: Vec<OwnedFd>, notices: Option<OwnedFd>, poller: &Poller) -> io::Result<Self> {
        notices.iter().try_for_each(|socket| poller.watch(socket, Token::Datagrams))?;
        let (has_notices, pairs, places, due) = Default::default();
        let (poller, scratch) = (poller.clone(), vec![0; CHUNK]);
        Ok(Self { guest, poller, held: Some(held), notices, has_notices, pairs, places, due, scratch })
    }

    /// `None` if none is left.
    fn take_notice(&mut self) -> Option<()> {
        let length = match recv(self.notices.as_ref()?, &mut self.scratch[..], RecvFlags::empty()) {
            Err(Errno::AGAIN) => return None,
            outcome => outcome.map_or(0, |(length, _)| length),
        };
        if let Some(Notice { ends, user_timeout, keep_alive }) = Notice::decode(&self.scratch[..length])
            && let Some(&place) = self.places.get(&ends)
        {
            let pair = &mut self.pairs[place];
            pair.sides[0].set_user_timeout(user_timeout);
            if std::mem::replace(&mut pair.keep_alive, keep_alive) != keep_alive {
                pair.sides[0].probe_as(keep_alive);
            }
        }
        Some(())
    }

    fn remove(&mut self, place: usize, end: End) {
        let Pair { sides, ends, .. } = self.pairs.remove(place);
        // After a reset by the guest, a newer call may have the same ends.
        if self.places.get(&ends) == Some(&place) {
            self.places.remove(&ends);
        }
        if let (true, Some(socket)) = (sides[0].is_lost(), &self.notices)
            && let Some(notice) = Notice::expired(ends).encode()
        {
            // Without it, the guest still gets the reset.
            _ = send(socket, &notice, SendFlags::empty());
        }
        sides.into_iter().for_each(|side| side.close(end));
    }
}

impl Service for Proxy {
    fn notice(&mut self, token: Token, flags: EventFlags) {
        self.has_notices |= token == Token::Datagrams;
        if let Token::Peer(side) = token
            && let Some(pair) = self.pairs.get_mut(side / 2)
        {
            pair.sides[side % 2].notice(flags);
            self.due.push(side / 2);
        }
    }

    fn connections(&self) -> usize {
        self.pairs.len()
    }

    fn admit(&mut self, socket: OwnedFd, _: SocketAddr, guest_port: u16, now: Time) {
        let (client, first) = (Peer::new(socket), 2 * self.pairs.vacant_key());
        let remote = (self.guest, guest_port).into();
        let call = Peer::call(remote).and_then(|guest| {
            self.poller.watch(&client, Token::Peer(first))?;
            self.poller.watch(&guest, Token::Peer(first + 1))?;
            Ok((Ends { local: getsockname(&guest)?.try_into()?, remote }, guest))
        });
        if let Ok((ends, guest)) = call {
            self.places
                .insert(ends, self.pairs.insert(Pair { sides: [client, guest], moved: now, ends, keep_alive: None }));
        }
    }

    fn work(&mut self, now: Time) -> io::Result<Time> {
        if std::mem::take(&mut self.has_notices) {
            (0..BATCH).try_for_each(|_| self.take_notice());
        }
        let is_orphan = self.held.is_none();
        let mut due = std::mem::take(&mut self.due);
        if is_orphan {
            due = self.pairs.iter().map(|(place, _)| place).collect();
        }
        due.sort_unstable();
        due.dedup();
        for place in due {
            let pair = &mut self.pairs[place];
            let [client, guest] = &mut pair.sides;
            let chunks = pass(client, guest, &mut self.scratch).max(pass(guest, client, &mut self.scratch));
            if chunks != 0 {
                pair.moved = now;
            }
            match pair.end(is_orphan, now) {
                Some(end) => self.remove(place, end),
                None if chunks == BATCH => self.due.push(place),
                None => {}
            }
        }
        Ok(match (self.due.is_empty(), is_orphan) {
            (false, _) => now,
            (true, true) => now + LINGER_STEP,
            (true, false) => NEVER,
        })
    }

    fn lose_guest(&mut self, now: Time) {
        self.held = None;
        self.notices.take().inspect(|socket| self.poller.forget(socket));
        for (_, pair) in &mut self.pairs {
            // Its last segments may have come after the events of this turn.
            pair.sides[1].notice(EventFlags::IN);
            pair.moved = now;
        }
    }
}

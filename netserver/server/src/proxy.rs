//! Serves a guest on a tap. The kernel takes IPv4's clients to it, so only IPv6's TCP connections are passed on here.

use std::io::{self, IoSlice};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;

use libos_net::{NEVER, Time};
use rustix::event::epoll::EventFlags;
use rustix::net::RecvFlags;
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
}

pub struct Proxy {
    guest: Ipv4Addr,
    poller: Poller,
    /// The tap, its rules and the UDP ports. `None` once the guest has ended.
    held: Option<Vec<OwnedFd>>,
    pairs: Slab<Pair>,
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
    pub fn new(guest: Ipv4Addr, held: Vec<OwnedFd>, poller: &Poller) -> Self {
        let (pairs, due) = Default::default();
        Self { guest, poller: poller.clone(), held: Some(held), pairs, due, scratch: vec![0; CHUNK] }
    }
}

impl Service for Proxy {
    fn notice(&mut self, token: Token, flags: EventFlags) {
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
        let guest = Peer::call((self.guest, guest_port).into()).and_then(|guest| {
            self.poller.watch(&client, Token::Peer(first))?;
            self.poller.watch(&guest, Token::Peer(first + 1))?;
            Ok(guest)
        });
        if let Ok(guest) = guest {
            self.pairs.insert(Pair { sides: [client, guest], moved: now });
        }
    }

    fn work(&mut self, now: Time) -> io::Result<Time> {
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
                Some(end) => self.pairs.remove(place).sides.into_iter().for_each(|side| side.close(end)),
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
        for (_, pair) in &mut self.pairs {
            // Its last segments may have come after the events of this turn.
            pair.sides[1].notice(EventFlags::IN);
            pair.moved = now;
        }
    }
}

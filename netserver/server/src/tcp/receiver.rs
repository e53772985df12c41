//! The guest's bytes, from its segments to the peer's socket.

use libos_net::Ranges;
use libos_net::segment::{Numbering, Segment};
use smoltcp::wire::TcpControl;

use super::BUFFER;
use crate::journal::{Entry, Pool, Queue, Side};
use crate::peer::Peer;

/// Our window scale.
pub const SCALE: u8 = 7;
/// The window while slow peers hold much of the memory.
const SMALL_BUFFER: usize = 64 << 10;
/// So much goes to the socket at once. Less waits for the end of the turn, when more may have come.
const WORTH_A_CALL: usize = 8 << 10;

pub struct Receiver {
    pub queue: Queue,
    /// What has come after a gap. A kill loses it, and the guest sends it again (RFC 2018, 8).
    early: Ranges,
    /// How far the guest has been told that it may send.
    window_end: usize,
    /// How far it has been seen to send.
    furthest: usize,
    pub owes_acknowledgement: bool,
}

impl Receiver {
    pub fn new(queue: Queue) -> Self {
        Self { window_end: queue.end(), furthest: 0, queue, early: Ranges::default(), owes_acknowledgement: false }
    }

    pub fn numbering(&self) -> Numbering {
        Numbering { first: self.queue.lane.first.get() }
    }

    /// The position that the guest is to send next.
    pub fn next(&self, entry: &Entry) -> usize {
        self.queue.end() + usize::from(entry.has_fin.get())
    }

    /// How far the guest may send now. One that is ending hands over all that the pool can hold.
    fn limit(&self, is_ending: bool, pool: &Pool) -> usize {
        let start = if is_ending { self.queue.end() } else { self.queue.start() };
        self.window_end.max(start + if pool.is_tight() && !is_ending { SMALL_BUFFER } else { BUFFER })
    }

    /// Whether the window has grown enough for the guest to be waiting for the news.
    pub fn has_reopened(&self, is_ending: bool, entry: &Entry, pool: &Pool) -> bool {
        let [told, room] = [self.window_end, self.limit(is_ending, pool)].map(|it| it.saturating_sub(self.queue.end()));
        let room = if entry.scale.get() == 0 { room.min(u16::MAX.into()) } else { room };
        told < BUFFER / 4 && room >= (2 * told).max(WORTH_A_CALL)
    }

    /// Fills in what a segment of ours says of the guest's.
    pub fn describe(&mut self, segment: &mut Segment, is_ending: bool, entry: &Entry, pool: &Pool) {
        let is_scaled = entry.scale.get() != 0 && segment.control != TcpControl::Syn;
        let (shift, end) = (if is_scaled { SCALE } else { 0 }, self.queue.end());
        segment.window_len = (self.limit(is_ending, pool).saturating_sub(end) >> shift).try_into().unwrap_or(u16::MAX);
        self.window_end = self.window_end.max(end + (usize::from(segment.window_len) << shift));
        segment.ack_number = Some(self.numbering().wire(self.next(entry)));
        self.owes_acknowledgement = false;
    }

    /// For a segment without data, which has room for it.
    pub fn describe_gaps(&self, segment: &mut Segment) {
        for (field, range) in segment.sack_ranges.iter_mut().zip(self.early.as_slice().iter().rev()) {
            *field = Some((self.numbering().number(range.start), self.numbering().number(range.end)));
        }
    }

    /// Takes a segment's data and FIN. False if it wasn't the next, which the guest must hear of at once.
    pub fn accept(
        &mut self,
        position: usize,
        segment: &Segment,
        peer: &mut Peer,
        entry: &Entry,
        pool: &mut Pool,
    ) -> bool {
        let (end, lane, payload) = (self.queue.end(), self.queue.lane, segment.payload);
        (self.owes_acknowledgement, self.furthest) = (true, self.furthest.max(position + payload.len()));
        let from = position.max(end);
        let until = (position + payload.len()).min(self.window_end.max(self.queue.start() + BUFFER));
        if entry.has_fin.get() == 0 && from < until {
            let (mut from, mut bytes) = (from, &payload[from - position..until - position]);
            let is_next = from == self.queue.start() && self.early.is_empty() && lane.urgent.get() <= from;
            if is_next && (bytes.len() >= WORTH_A_CALL || pool.is_tight()) && peer.takes_data() {
                let sent = peer.send(|socket| entry.send(Side::Peer, socket, bytes, false));
                (from, bytes) = (from + sent, &bytes[sent..]);
                lane.end.set(from);
            }
            let stored = from..from + self.queue.write(from, bytes, pool);
            if stored.start == self.queue.end() {
                lane.end.set(stored.end)
            } else {
                self.early.insert(stored)
            }
            self.early.forget_before(self.queue.end());
            self.early.as_slice().first().filter(|it| it.start == self.queue.end()).inspect(|it| lane.end.set(it.end));
            self.early.forget_before(self.queue.end());
        }
        if segment.control == TcpControl::Fin && position + payload.len() == self.queue.end() {
            self.early = Ranges::default();
            entry.has_fin.set(1);
        }
        position == end && self.early.is_empty()
    }

    /// Whether the peer has taken all that the guest is known to have sent.
    pub fn has_passed_all(&self) -> bool {
        self.furthest <= self.queue.start() && self.queue.is_empty()
    }

    /// Returns how many bytes the peer has taken.
    pub fn drain(&mut self, peer: &mut Peer, entry: &Entry, pool: &mut Pool) -> usize {
        let count = self.queue.drain_to(peer, entry);
        self.queue.tidy(!self.early.is_empty(), pool);
        count
    }
}

//! The bytes of a connection that one side has sent and the other hasn't taken, in chunks of the journal.

use std::cell::UnsafeCell;
use std::collections::{BTreeMap, VecDeque};

use libos_net::{NEVER, Time};

use super::records::Lane;
use super::{Area, Entry, Kept, give_back};
use crate::peer::Peer;
use crate::timers::SECOND;

/// The most whole pages that fit in one frame.
pub const CHUNK: usize = 15 << 12;
pub const CHUNKS: usize = 8192;
/// Slow peers can't take the rest, so the guest can always be sent more.
const MOST_FOR_PEERS: usize = CHUNKS / 4 * 3;
/// From here on, windows are small.
const PLENTY_FOR_PEERS: usize = CHUNKS / 8;
/// The free chunks beyond these go back to the host after a while.
const SPARE: usize = 4;
const TRIM_AFTER: Time = 5 * SECOND;

#[repr(C, align(4096))]
pub struct Chunk(UnsafeCell<[u8; CHUNK]>);

#[repr(C)]
pub struct Owner {
    /// One more than twice the record plus the side, or 0 while it is free.
    lane: Kept<usize>,
    /// The position of the chunk's first byte.
    position: Kept<usize>,
}

/// Whom a lane's bytes are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Guest,
    Peer,
}

pub struct Pool {
    area: &'static Area,
    /// The last to be freed is used first, since it is in the cache.
    free: Vec<usize>,
    /// How many of those, from the first on, hold no memory.
    trimmed: usize,
    next_trim: Time,
    for_peers: usize,
    /// What the last worker had in use, by lane and position.
    left: BTreeMap<(usize, usize), usize>,
}

impl Pool {
    pub fn recover(area: &'static Area) -> Self {
        area.chunks_used.set(area.chunks_used.get().min(CHUNKS));
        let (mut free, mut left) = (Vec::new(), BTreeMap::new());
        for (chunk, Owner { lane, position }) in area.owners[..area.chunks_used.get()].iter().enumerate() {
            free.extend(if lane.get() == 0 { Some(chunk) } else { left.insert((lane.get(), position.get()), chunk) });
        }
        Self { area, free, trimmed: 0, next_trim: NEVER, for_peers: 0, left }
    }

    /// Frees what no [`Queue`] has resumed with. It comes before the first new one.
    pub fn end_recovery(&mut self) {
        self.free.extend(std::mem::take(&mut self.left).into_values());
        self.free.iter().for_each(|chunk| self.area.owners[*chunk].lane.set(0));
    }

    pub fn is_tight(&self) -> bool {
        self.for_peers >= PLENTY_FOR_PEERS
    }

    fn take(&mut self, side: Side) -> Option<usize> {
        let used = self.area.chunks_used.get();
        if side == Side::Peer && self.for_peers >= MOST_FOR_PEERS || self.free.is_empty() && used == CHUNKS {
            return None;
        }
        self.for_peers += usize::from(side == Side::Peer);
        let chunk = self.free.pop().unwrap_or_else(|| {
            self.area.chunks_used.set(used + 1);
            used
        });
        self.trimmed = self.trimmed.min(self.free.len());
        Some(chunk)
    }

    fn give(&mut self, chunk: usize, side: Side) {
        self.area.owners[chunk].lane.set(0);
        self.for_peers -= usize::from(side == Side::Peer);
        self.free.push(chunk);
    }

    /// Returns when it is next due.
    pub fn trim(&mut self, now: Time) -> Time {
        let surplus = self.trimmed..self.free.len().saturating_sub(SPARE);
        if surplus.is_empty() {
            self.next_trim = NEVER;
        } else if now >= self.next_trim {
            (self.trimmed, self.next_trim) = (surplus.end, NEVER);
            self.free[surplus].iter().for_each(|chunk| give_back(&self.area.chunks[*chunk]));
        } else {
            self.next_trim = self.next_trim.min(now + TRIM_AFTER);
        }
        self.next_trim
    }
}

pub struct Queue {
    area: &'static Area,
    pub lane: &'static Lane,
    /// As an [`Owner`] has it.
    number: usize,
    side: Side,
    chunks: VecDeque<usize>,
    /// The position of the first chunk.
    base: usize,
}

impl Queue {
    pub fn new(entry: &Entry, side: Side) -> Self {
        let (lane, number) = (&entry.record().lanes[side as usize], 2 * entry.place + side as usize + 1);
        Self { area: entry.area, lane, number, side, chunks: VecDeque::new(), base: 0 }
    }

    /// None if bytes are missing.
    pub fn resume(entry: &Entry, side: Side, pool: &mut Pool) -> Option<Self> {
        let mut queue = Self::new(entry, side);
        // Bytes that went straight to the socket have moved only the start.
        queue.lane.end.set(queue.end().max(queue.start()));
        if !queue.is_empty() {
            queue.base = pool.left.range((queue.number, 0)..=(queue.number, queue.start())).next_back()?.0.1;
            let positions = (queue.base..queue.end()).step_by(CHUNK).map(|position| (queue.number, position));
            positions.clone().all(|it| pool.left.contains_key(&it)).then_some(())?;
            queue.chunks.extend(positions.filter_map(|it| pool.left.remove(&it)));
            pool.for_peers += if side == Side::Peer { queue.chunks.len() } else { 0 };
        }
        Some(queue)
    }

    pub fn start(&self) -> usize {
        self.lane.start.get()
    }

    pub fn end(&self) -> usize {
        self.lane.end.get()
    }

    pub fn len(&self) -> usize {
        self.end() - self.start()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// As many of those from `position` on as lie together.
    pub fn bytes(&self, position: usize) -> &[u8] {
        if position >= self.end() {
            return &[];
        }
        let offset = position - self.base;
        // SAFETY: the chunk is this queue's alone.
        let rest = &unsafe { &*self.area.chunks[self.chunks[offset / CHUNK]].0.get() }[offset % CHUNK..];
        &rest[..rest.len().min(self.end() - position)]
    }

    /// The rest of the chunk for `position`, which is at the end or beyond. None if the pool has run out.
    fn room(&mut self, position: usize, pool: &mut Pool) -> Option<&mut [u8]> {
        if self.chunks.is_empty() {
            self.base = self.end();
        }
        let offset = position - self.base;
        while self.chunks.len() <= offset / CHUNK {
            let chunk = pool.take(self.side)?;
            self.area.owners[chunk].position.set(self.base + CHUNK * self.chunks.len());
            self.area.owners[chunk].lane.set(self.number);
            self.chunks.push_back(chunk);
        }
        // SAFETY: as above.
        Some(&mut unsafe { &mut *self.area.chunks[self.chunks[offset / CHUNK]].0.get() }[offset % CHUNK..])
    }

    /// Stores as many as it can at the end or beyond, and returns how many. They count once the lane's end is moved.
    pub fn write(&mut self, position: usize, bytes: &[u8], pool: &mut Pool) -> usize {
        let mut done = 0;
        while done < bytes.len()
            && let Some(room) = self.room(position + done, pool)
        {
            let count = room.len().min(bytes.len() - done);
            room[..count].copy_from_slice(&bytes[done..][..count]);
            done += count;
        }
        done
    }

    /// Frees the chunks before the lane's start, and all if it is empty and `awaits_more` is false.
    pub fn tidy(&mut self, awaits_more: bool, pool: &mut Pool) {
        if self.is_empty() && !awaits_more {
            return self.clear(pool);
        }
        while self.base + CHUNK <= self.start()
            && let Some(chunk) = self.chunks.pop_front()
        {
            pool.give(chunk, self.side);
            self.base += CHUNK;
        }
    }

    pub fn clear(&mut self, pool: &mut Pool) {
        self.chunks.drain(..).for_each(|chunk| pool.give(chunk, self.side));
    }

    /// Reads once, and up to `most` bytes. Returns how many, or None if the pool has run out.
    pub fn fill_from(&mut self, peer: &mut Peer, entry: &Entry, most: usize, pool: &mut Pool) -> Option<usize> {
        if most == 0 || !peer.may_have_data() {
            return Some(0);
        }
        let (side, end, lane) = (self.side, self.end(), self.lane);
        let room = self.room(end, pool)?;
        let is_urgent = peer.is_at_mark();
        if is_urgent {
            lane.urgent.set(end + 1);
        }
        let most = if is_urgent { 1 } else { most.min(room.len()) };
        let count = peer.receive(most, |socket| entry.receive(side, socket, &mut room[..most]));
        self.tidy(false, pool);
        Some(count)
    }

    /// Writes as much as `peer` takes, and returns how much. The caller [tidies](Self::tidy).
    pub fn drain_to(&mut self, peer: &mut Peer, entry: &Entry) -> usize {
        let before = self.start();
        while peer.takes_data() && !self.is_empty() {
            let (bytes, to_mark) = (self.bytes(self.start()), self.lane.urgent.get().saturating_sub(self.start()));
            let count = if to_mark == 0 { bytes.len() } else { bytes.len().min(to_mark - 1).max(1) };
            peer.send(|socket| entry.send(self.side, socket, &bytes[..count], to_mark == 1));
        }
        self.start() - before
    }
}

//! The incoming half of a connection: reassembly and the window.

use super::segment::Numbering;
use super::{FIRST_BUFFER, LARGEST_BUFFER, ORIGIN};
use crate::Options;
use crate::pages::{Buffer, Pool};
use crate::ranges::Ranges;

/// Lets a window reach 8 MiB.
pub const SCALE: u8 = 7;

pub struct Receiver {
    pub numbering: Numbering,
    pub scale: u8,
    buffer: Buffer,
    /// The position of the buffer's start: the program has read all before it.
    pub read: usize,
    /// All data before it has arrived.
    pub arrived: usize,
    /// What has arrived beyond that, and a position in the latest of it.
    early: Ranges,
    latest: usize,
    /// The position of the FIN, once it is known.
    end: Option<usize>,
    /// The furthest that a window has ever reached.
    pub window_end: usize,
    /// Where the last one ended, which is less only when memory is short.
    pub offered_end: usize,
    /// What the last acknowledgement said.
    pub acknowledged: usize,
    capacity: usize,
    /// When the program has read this far, the buffer grows.
    growth_mark: usize,
}

impl Receiver {
    pub fn new() -> Self {
        let start = ORIGIN + 1;
        Self {
            numbering: Numbering::default(),
            scale: SCALE,
            buffer: Buffer::default(),
            read: start,
            arrived: start,
            early: Ranges::default(),
            latest: 0,
            end: None,
            window_end: start,
            offered_end: start,
            acknowledged: start,
            capacity: FIRST_BUFFER,
            growth_mark: start + FIRST_BUFFER,
        }
    }

    pub fn unread(&self) -> usize {
        self.arrived - self.read
    }

    pub fn is_finished(&self) -> bool {
        self.end == Some(self.arrived)
    }

    pub fn has_gaps(&self) -> bool {
        !self.early.is_empty()
    }

    /// The position that we acknowledge.
    pub fn next(&self) -> usize {
        self.arrived + usize::from(self.is_finished())
    }

    pub fn capacity(&self, options: &Options) -> usize {
        options.receive_buffer.unwrap_or(self.capacity)
    }

    /// Takes what of a segment lies in the window and finds memory.
    pub fn accept(&mut self, pool: &mut Pool, position: usize, bytes: &[u8], fin: bool) {
        let end = position + bytes.len();
        let limit = if pool.is_spent() { self.read + pool.allowance() } else { usize::MAX };
        let span = position.max(self.arrived)..end.min(self.end.unwrap_or(self.window_end)).min(limit);
        let in_order = span.start == self.arrived;
        if !span.is_empty() && (in_order || !self.early.is_full()) {
            let wanted = &bytes[span.start - position..span.end - position];
            let stored = span.start..span.start + self.buffer.write(pool, span.start - self.read, wanted);
            if in_order {
                self.arrived = stored.end;
            } else {
                self.latest = stored.start;
                self.early.insert(stored);
            }
            if self.has_gaps() {
                self.arrived = self.early.first_gap(self.arrived..usize::MAX).map_or(self.arrived, |gap| gap.start);
                self.early.forget_before(self.arrived);
            }
        }
        if fin && self.end.is_none() && (self.early.end().unwrap_or(self.arrived)..=self.window_end).contains(&end) {
            self.end = Some(end);
        }
    }

    /// Up to `length` unread bytes.
    pub fn pieces(&self, length: usize) -> impl Iterator<Item = &[u8]> {
        self.buffer.pieces(0, length.min(self.unread()))
    }

    /// Shows the unread bytes from `offset` on to `sink`, which returns how many it took, until it takes less than it is shown.
    pub fn show(&self, offset: usize, length: usize, sink: &mut dyn FnMut(&[u8]) -> usize) -> usize {
        let mut done = 0;
        for piece in self.buffer.pieces(offset, length.min(self.unread() - offset)) {
            let taken = sink(piece);
            done += taken;
            if taken < piece.len() {
                break;
            }
        }
        done
    }

    pub fn consume(&mut self, pool: &mut Pool, length: usize) {
        self.read += length;
        if self.unread() == 0 && !self.has_gaps() {
            self.buffer.clear(pool);
        } else {
            self.buffer.advance(pool, length);
        }
        // Only a reader that keeps up gains from a larger window.
        if self.read >= self.growth_mark && self.unread() == 0 && pool.allowance() > self.capacity {
            self.capacity = LARGEST_BUFFER.min(2 * self.capacity);
            self.growth_mark = self.read + self.capacity;
        }
    }

    pub fn release(&mut self, pool: &mut Pool) {
        self.early = Ranges::default();
        self.read = self.arrived;
        self.buffer.clear(pool);
    }

    /// What is left of the window that the peer knows.
    fn promised(&self) -> usize {
        self.offered_end.saturating_sub(self.arrived)
    }

    /// The window that we could offer now. It doesn't open by less than a segment.
    fn room(&self, options: &Options, pool: &Pool, segment: usize) -> usize {
        let capacity = self.capacity(options).min(pool.allowance());
        let room = capacity.saturating_sub(self.unread());
        if room < segment.min(capacity / 2) {
            0
        } else {
            room.min(usize::from(u16::MAX) << self.scale).min(options.window_clamp.unwrap_or(usize::MAX))
        }
    }

    /// Whether reading has opened the window far enough to say so at once.
    pub fn has_news(&self, options: &Options, pool: &Pool, segment: usize) -> bool {
        self.end.is_none() && self.room(options, pool, segment) > 2 * self.promised()
    }

    /// The window field of a segment that is about to go. A SYN's isn't scaled.
    pub fn advertise(&mut self, options: &Options, pool: &Pool, segment: usize, syn: bool) -> u16 {
        let scale = if syn { 0 } else { self.scale };
        let least = if pool.is_spent() { 0 } else { self.promised() };
        let window = crate::field(self.room(options, pool, segment).max(least) >> scale);
        self.offered_end = self.arrived + (usize::from(window) << scale);
        self.window_end = self.window_end.max(self.offered_end);
        self.acknowledged = self.next();
        window
    }

    /// The latest range first, and then the highest others.
    pub fn selective_acknowledgements(&self) -> [Option<(u32, u32)>; 3] {
        let ranges = self.early.as_slice();
        let latest = ranges.iter().filter(|it| it.contains(&self.latest));
        let mut chosen = latest.chain(ranges.iter().rev().filter(|it| !it.contains(&self.latest)));
        core::array::from_fn(|_| {
            chosen.next().map(|it| (self.numbering.number(it.start), self.numbering.number(it.end)))
        })
    }
}

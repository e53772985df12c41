//! Room on the host. A volume may be a sparse file, and a write into one of its holes fails when the host's disk is
//! full. By then the program has been told that its write succeeded. So room is taken before a block is first changed.

use alloc::collections::BTreeMap;
use core::ops::Range;

use crate::queue::Queue;
use crate::{BLOCK_BYTES, Error, Result};

/// In blocks. Each request holds up the guest, so it asks for more than is needed, and for more still as a run grows.
const UNIT: u64 = 256;
const MOST_AHEAD: u64 = 2048;

/// Each run's end, by its start. No two touch.
#[derive(Default)]
struct Runs(BTreeMap<u64, u64>);

impl Runs {
    fn overlap(&self, blocks: &Range<u64>) -> bool {
        self.0.range(..blocks.end).next_back().is_some_and(|(_, end)| *end > blocks.start)
    }

    /// Takes out the runs that touch `blocks`, and returns all that they and `blocks` cover.
    fn take_around(&mut self, Range { mut start, mut end }: Range<u64>) -> Range<u64> {
        while let Some((&first, &last)) = self.0.range(..=end).next_back().filter(|(_, last)| **last >= start) {
            self.0.remove(&first);
            (start, end) = (start.min(first), end.max(last));
        }
        start..end
    }

    fn insert(&mut self, blocks: Range<u64>) {
        let Range { start, end } = self.take_around(blocks);
        self.0.insert(start, end);
    }

    fn remove(&mut self, blocks: Range<u64>) {
        let Range { start, end } = self.take_around(blocks.clone());
        self.0.extend([(start, blocks.start), (blocks.end, end)].into_iter().filter(|(start, end)| start < end));
    }
}

#[derive(Default)]
pub struct Room {
    /// The blocks that are known to have room.
    taken: Runs,
    /// The run that was found last, which saves most writes the search.
    recent: Range<u64>,
    /// While the queue has discards, room that was taken for these could still be lost.
    discarded: Runs,
}

impl Room {
    /// Fails with `NoSpace` unless `blocks` have room. Those up to `likely_end` may be wanted next.
    pub fn take(&mut self, queue: &Queue, blocks: Range<u64>, likely_end: u64) -> Result<()> {
        if self.recent.start <= blocks.start && blocks.end <= self.recent.end {
            return Ok(());
        }
        let before = self.taken.0.range(..=blocks.start).next_back().filter(|(_, end)| **end >= blocks.start);
        let (start, known) = before.map_or((blocks.start, blocks.start), |(start, end)| (*start, *end));
        if known >= blocks.end {
            self.recent = start..known;
            return Ok(());
        }
        let ahead = (known - start).max(likely_end.saturating_sub(blocks.end)).min(MOST_AHEAD);
        let wide_end = (blocks.end + ahead).next_multiple_of(UNIT).min(queue.host.capacity() / BLOCK_BYTES);
        let ask = |it: Range<u64>| match queue.is_discarding() && self.discarded.overlap(&it) {
            true => Err(Error::NoSpace),
            false => queue.host.allocate(it.start * BLOCK_BYTES, (it.end - it.start) * BLOCK_BYTES).map(|()| it),
        };
        let taken = match ask(known - known % UNIT..wide_end.max(blocks.end)) {
            Err(Error::NoSpace) => ask(known..blocks.end),
            result => result,
        };
        taken.map(|taken| self.taken.insert(taken))
    }

    /// The caller then queues their discard.
    pub fn give_up(&mut self, queue: &Queue, blocks: Range<u64>) {
        if !queue.is_discarding() {
            self.discarded = Runs::default();
        }
        self.taken.remove(blocks.clone());
        self.discarded.insert(blocks);
        self.recent = 0..0;
    }
}

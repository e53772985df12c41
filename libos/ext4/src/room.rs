//! Room on the host. A volume may be a sparse file, and a write into one of its holes fails when the host's disk is
//! full. By then the program has been told that its write succeeded. So room is taken before a block is first changed.

use alloc::collections::BTreeMap;
use core::ops::Range;

use crate::queue::Queue;
use crate::{BLOCK_BYTES, Error, Result};

/// In blocks. Each request holds up the guest, so it asks for more than is needed, and for more still as a run grows.
const UNIT: u64 = 256;
const MOST_AHEAD: u64 = 2048;

#[derive(Default)]
pub struct Room {
    /// The runs of blocks that are known to have room: each one's end, by its start. No two touch.
    runs: BTreeMap<u64, u64>,
    /// The run that was found last, which saves most writes the search.
    recent: Range<u64>,
}

impl Room {
    /// Fails with `NoSpace` unless `blocks` have room. Those up to `likely_end` may be wanted next.
    pub fn take(&mut self, queue: &Queue, blocks: Range<u64>, likely_end: u64) -> Result<()> {
        if self.recent.start <= blocks.start && blocks.end <= self.recent.end {
            return Ok(());
        }
        let before = self.runs.range(..=blocks.start).next_back().filter(|(_, end)| **end >= blocks.start);
        let (start, known) = before.map_or((blocks.start, blocks.start), |(start, end)| (*start, *end));
        if known >= blocks.end {
            self.recent = start..known;
            return Ok(());
        }
        if queue.is_discarding() {
            return Err(Error::NoSpace);
        }
        let ahead = (known - start).max(likely_end.saturating_sub(blocks.end)).min(MOST_AHEAD);
        let wide_end = (blocks.end + ahead).next_multiple_of(UNIT).min(queue.host.capacity() / BLOCK_BYTES);
        let ask = |it: Range<u64>| queue.host.allocate(it.start * BLOCK_BYTES, (it.end - it.start) * BLOCK_BYTES);
        let wide = known - known % UNIT..wide_end.max(blocks.end);
        let taken = match ask(wide.clone()) {
            Err(Error::NoSpace) => ask(known..blocks.end).map(|()| known..blocks.end),
            result => result.map(|()| wide),
        };
        taken.map(|taken| self.note(taken))
    }

    fn note(&mut self, Range { mut start, mut end }: Range<u64>) {
        while let Some((&first, &last)) = self.runs.range(..=end).next_back().filter(|(_, last)| **last >= start) {
            self.runs.remove(&first);
            (start, end) = (start.min(first), end.max(last));
        }
        self.runs.insert(start, end);
    }
}

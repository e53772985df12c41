//! Commits, checkpoints and replay. The log never wraps: a checkpoint empties it, and it starts again at its first block.
//!
//! Nothing here waits. Each step queues writes and flushes, and the queue keeps their order.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::Range;

use crate::cache::Cache;
use crate::layout::{self, NEEDS_RECOVERY, SUPERBLOCK_AT, get, put};
use crate::{BLOCK, BLOCK_BYTES, Block, Error, Result, index, log};

/// The log is emptied when it has grown this long, which bounds the time of a replay.
const LONGEST_LOG: usize = 4096;
/// Or when it is this many times what a checkpoint may write. A short log soon comes back to blocks that the host has
/// allocated, and flushing those takes half as long as flushing a hole.
const LOG_PER_CHECKPOINT: usize = 8;
/// Bounds both the metadata that awaits a commit and the blocks that await a checkpoint.
const MOST_PENDING: usize = 512;

pub struct Journal {
    /// The disk's blocks that hold it.
    runs: Vec<Range<u64>>,
    first_block: Block,
    length: usize,
    /// How many of its first blocks have room on the host.
    room: usize,
    /// Where the next transaction goes; 0 while the volume is marked clean.
    head: usize,
    sequence: u32,
}

impl Journal {
    pub fn open(runs: Vec<Range<u64>>, cache: &mut Cache) -> Result<Self> {
        let first_block = *cache.get(runs.first().ok_or(Error::Damaged("journal"))?.start)?;
        let it = log::Superblock::read(&first_block)?;
        if runs.iter().map(|run| run.end - run.start).sum::<u64>() < it.length.get().into() {
            return Err(Error::Damaged("journal"));
        }
        let [length, head] = [it.length, it.start].map(|number| number.get() as usize);
        Ok(Self { runs, first_block, length, room: 0, head, sequence: it.sequence.get() })
    }

    pub fn is_active(&self) -> bool {
        self.head != 0
    }

    pub fn most_pending(&self) -> usize {
        MOST_PENDING.min(self.length / 4)
    }

    /// Makes sure that the host has room for the next transaction, should `more` blocks be added to it.
    pub fn take_room(&mut self, cache: &mut Cache, more: usize) -> Result<()> {
        if self.length.min(1 + log::length(cache.largest_transaction() + more)) <= self.room {
            return Ok(());
        }
        self.take_room_until(cache, 1 + log::length(cache.largest_after_checkpoint() + more))
    }

    fn take_room_until(&mut self, cache: &mut Cache, end: usize) -> Result<()> {
        let end = end.min(self.length);
        if end > self.room {
            let mut left = end as u64;
            for run in &self.runs {
                let count = left.min(run.end - run.start);
                cache.take_room(run.start..run.start + count, 0)?;
                left -= count;
            }
            self.room = end;
        }
        Ok(())
    }

    /// Empties the log, and queues its blocks to their places.
    pub fn checkpoint(&mut self, cache: &mut Cache) {
        if self.head > 1 {
            self.restart(cache, 1);
        }
    }

    /// Reads the committed transactions into the cache. It writes nothing, so it serves a read-only volume too.
    pub fn replay(&mut self, cache: &mut Cache, superblock: &layout::Superblock) -> Result<()> {
        // Only a transaction that frees blocks in very many groups outgrows the usual length. Another guest may have
        // crafted a log of any length, and all of it is held in memory.
        let (host, longest) = (cache.queue.host.clone(), LONGEST_LOG + 2 * index(superblock.groups()));
        let mut places = self.runs.iter().cloned().flatten().take(self.length).enumerate().skip(1);
        let mut read = |(count, place): (usize, u64)| {
            if count > LONGEST_LOG && (count > longest || host.is_short_of_memory()) {
                return Err(Error::Damaged("journal, which is too long"));
            }
            let mut block = [0; BLOCK];
            host.read(place * BLOCK_BYTES, &mut block).map(|()| block)
        };
        let mut next = || places.next().map(&mut read).transpose();
        while let Some(transaction) = log::decode(self.sequence, &mut next)? {
            if transaction.iter().any(|(block, _)| *block >= superblock.blocks()) {
                return Err(Error::Damaged("journal"));
            }
            cache.note_logged(transaction);
            self.sequence = self.sequence.wrapping_add(1);
        }
        // Parts of the transaction that was cut short may remain, so its number is not used again.
        self.sequence = self.sequence.wrapping_add(1);
        cache.clear();
        Ok(())
    }

    /// Tells `e2fsck` and Linux to look in the journal. The cached superblock must be as it was last committed.
    pub fn activate(&mut self, cache: &mut Cache) -> Result<()> {
        if !self.is_active() {
            mark(cache, NEEDS_RECOVERY)?;
            self.restart(cache, 1);
        }
        Ok(())
    }

    /// Leaves a volume that needs no replay. Nothing may be dirty.
    pub fn close(&mut self, cache: &mut Cache) -> Result<()> {
        // A crash between the two steps of `activate`, or of this, leaves only the mark.
        let is_marked = get::<layout::Superblock>(cache.get(0)?, SUPERBLOCK_AT).incompatible & NEEDS_RECOVERY != 0;
        if self.is_active() || is_marked {
            self.restart(cache, 0);
            mark(cache, 0)?;
        }
        Ok(())
    }

    /// A checkpoint. Without the last flush, new transactions could overwrite the end of a log that is then replayed.
    fn restart(&mut self, cache: &mut Cache, head: u8) {
        cache.place_logged();
        cache.queue.flush();
        let mut it: log::Superblock = get(&self.first_block, 0);
        (it.start, it.sequence, it.features) = (u32::from(head).into(), self.sequence.into(), log::FEATURES);
        put(&mut self.first_block, 0, &it);
        self.write(cache, 0, &Rc::from(&self.first_block[..]));
        cache.queue.flush();
        self.head = head.into();
    }

    /// Queues all that is dirty, and a flush.
    pub fn commit(&mut self, cache: &mut Cache) -> Result<()> {
        let end = self.head + log::length(cache.largest_transaction());
        let longest = self.length.min(LONGEST_LOG).min(LOG_PER_CHECKPOINT * cache.largest_transaction());
        if end > longest || cache.logged_blocks() > self.most_pending() || self.take_room_until(cache, end).is_err() {
            self.checkpoint(cache);
        }
        let transaction = cache.take_transaction();
        if !transaction.is_empty() {
            if self.head + log::length(transaction.len()) > self.length {
                return Err(Error::Unsupported("a journal that is too small for its size"));
            }
            self.take_room_until(cache, self.head + log::length(transaction.len())).or(Err(Error::Device))?;
            if cache.new_data_written_by > cache.queue.last_flush {
                cache.queue.flush();
            }
            self.write(cache, self.head, &log::encode(self.sequence, &transaction));
            self.head += log::length(transaction.len());
            self.sequence = self.sequence.wrapping_add(1);
            cache.note_logged(transaction);
        }
        cache.queue.flush();
        Ok(())
    }

    fn write(&self, cache: &mut Cache, mut skip: usize, bytes: &Rc<[u8]>) {
        let mut done = 0;
        for run in &self.runs {
            let blocks = index(run.end - run.start);
            let length = (blocks.saturating_sub(skip) * BLOCK).min(bytes.len() - done);
            if length > 0 {
                cache.queue.write(run.start + skip as u64, bytes, done..done + length);
            }
            (done, skip) = (done + length, skip.saturating_sub(blocks));
        }
    }
}

fn mark(cache: &mut Cache, flag: u32) -> Result<()> {
    let mut block = *cache.get(0)?;
    let mut superblock: layout::Superblock = get(&block, SUPERBLOCK_AT);
    superblock.incompatible = superblock.incompatible & !NEEDS_RECOVERY | flag;
    superblock.write(&mut block);
    cache.write_through(0, &block);
    cache.queue.flush();
    Ok(())
}

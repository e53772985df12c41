//! The page cache: the disk's blocks, data and metadata alike, in aligned chunks so that I/O is large.
//!
//! A chunk's bytes are copied on write while a request or a loan holds them, so nobody ever waits to change a block.
//!
//! The dirty table has each dirty chunk as it was at the last publication. Until the next, the buffer that it names is
//! kept alive, and the bytes of a block that it names go to the undo log before they are changed.

use alloc::collections::{BTreeMap, BTreeSet, VecDeque};
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::iter::repeat_n;
use core::mem;
use core::ops::Range;

use libos_dirty::{Entry, Table};

use crate::queue::{Job, Queue, Ticket};
use crate::room::Room;
use crate::undo::UndoLog;
use crate::unsaved::Unsaved;
use crate::{BLOCK, BLOCK_BYTES, Block, Error, Loan, Result, index};

pub const CHUNK_BLOCKS: u64 = Mask::BITS as u64;
pub const CHUNK: usize = index(CHUNK_BLOCKS) * BLOCK;
/// However short of memory the guest is.
const FEWEST_CHUNKS: usize = 16;
const MOST_SPARES: usize = 16;
/// With no more new data than this, a commit puts it in the journal, which saves a flush.
const MOST_JOURNALED_DATA: usize = 32;

/// A bit for each block of a chunk.
pub type Mask = u16;

/// How a changed block must reach the disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WriteMode {
    /// In place, at any time.
    Data,
    /// No later than the metadata that makes it part of a file.
    NewData,
    /// Through the journal.
    Metadata,
    /// Likewise, but `fdatasync` needn't wait for it.
    Times,
}

struct Chunk {
    bytes: Rc<[u8]>,
    valid: Mask,
    reading: Mask,
    dirty: Mask,
    /// Both are parts of `dirty`.
    new_data: Mask,
    metadata: Mask,
    /// Until then the disk has older bytes.
    written_by: Ticket,
    referenced: bool,
    listed: Option<(Unsaved, Entry)>,
    /// The dirty blocks in `listed` that aren't in the undo log whole.
    needs_undo: Mask,
    /// It is in [`Cache::touched`].
    is_touched: bool,
}

impl Chunk {
    fn new(bytes: Rc<[u8]>) -> Self {
        let (valid, reading, dirty, new_data, metadata, written_by, listed, needs_undo) = Default::default();
        let (referenced, is_touched) = (true, false);
        Self {
            bytes,
            valid,
            reading,
            dirty,
            new_data,
            metadata,
            written_by,
            referenced,
            listed,
            needs_undo,
            is_touched,
        }
    }

    fn touch(&mut self, number: u64, touched: &mut Vec<u64>) {
        if !mem::replace(&mut self.is_touched, true) {
            touched.push(number);
        }
    }

    fn bytes_mut(&mut self, number: u64, table: &Table, touched: &mut Vec<u64>) -> &mut [u8] {
        if self.listed.is_some() && Rc::strong_count(&self.bytes) > 1 {
            table.keep(self.bytes.clone());
            self.touch(number, touched);
        }
        Rc::make_mut(&mut self.bytes)
    }

    fn list(&mut self, number: u64, table: &Table) {
        let Self { dirty, new_data, metadata, .. } = *self;
        let record = Unsaved::Chunk { number, at: table.offset_of(self.bytes.as_ptr()), dirty, new_data, metadata };
        if self.listed.as_ref().is_none_or(|(listed, _)| *listed != record) {
            self.listed = (dirty != 0).then(|| (record, table.add(record.encode())));
        }
        (self.needs_undo, self.is_touched) = (dirty, false);
    }
}

/// A block whose latest committed bytes are in the journal.
struct Logged {
    bytes: Rc<[u8]>,
    /// Set once it is on its way to its place.
    placed_by: Option<Ticket>,
}

pub struct Cache {
    /// It is dropped first, and withdraws the table that refers to the rest.
    pub queue: Queue,
    room: Room,
    chunks: BTreeMap<u64, Chunk>,
    /// Every chunk's number, in the order of eviction.
    clock: VecDeque<u64>,
    most_chunks: usize,
    spares: Vec<Rc<[u8]>>,
    zeroes: Rc<[u8]>,
    dirty: BTreeSet<u64>,
    pub dirty_metadata: usize,
    dirty_new_data: usize,
    /// Whether more than times has changed in the metadata.
    pub structure_changed: bool,
    /// The last write of new data, which the next commit must not overtake.
    pub new_data_written_by: Ticket,
    /// A replay would overwrite these blocks, so until a checkpoint they are written only through the journal, whatever
    /// they hold by then. That is why we need no revoke records.
    logged: BTreeMap<u64, Logged>,
    /// The last write of each checkpoint that is under way.
    placing: VecDeque<Ticket>,
    /// The chunks that the table may be wrong about.
    touched: Vec<u64>,
    undo: UndoLog,
}

fn locate(block: u64) -> (u64, Mask) {
    (block / CHUNK_BLOCKS, 1 << (block % CHUNK_BLOCKS))
}

fn bytes_of(blocks: Range<u64>) -> Range<usize> {
    index(blocks.start * BLOCK_BYTES)..index(blocks.end * BLOCK_BYTES)
}

fn within_chunk(block: u64) -> Range<usize> {
    bytes_of(block % CHUNK_BLOCKS..block % CHUNK_BLOCKS + 1)
}

/// Each chunk that `blocks` touches, with their bits.
fn by_chunk(blocks: Range<u64>) -> impl Iterator<Item = (u64, Mask)> {
    (blocks.start / CHUNK_BLOCKS..blocks.end.div_ceil(CHUNK_BLOCKS)).map(move |number| {
        let first = number * CHUNK_BLOCKS;
        let (before, after) = (blocks.start.saturating_sub(first), (first + CHUNK_BLOCKS).saturating_sub(blocks.end));
        (number, (Mask::MAX << before) & (Mask::MAX >> after))
    })
}

/// The runs of set bits.
fn runs(mut mask: Mask) -> impl Iterator<Item = Range<u64>> {
    core::iter::from_fn(move || {
        let start = Some(mask.trailing_zeros()).filter(|_| mask != 0)?;
        let end = start + (mask >> start).trailing_ones();
        mask &= Mask::MAX.checked_shl(end).unwrap_or(0);
        Some(start.into()..end.into())
    })
}

fn count(mask: Mask) -> usize {
    mask.count_ones() as usize
}

fn new_buffer() -> Rc<[u8]> {
    repeat_n(0, CHUNK).collect()
}

impl Cache {
    /// `limit` is in bytes.
    pub fn new(queue: Queue, limit: usize) -> Self {
        Self {
            queue,
            room: Room::default(),
            chunks: BTreeMap::new(),
            clock: VecDeque::new(),
            most_chunks: (limit / CHUNK).max(FEWEST_CHUNKS),
            spares: Vec::new(),
            zeroes: new_buffer(),
            dirty: BTreeSet::new(),
            dirty_metadata: 0,
            dirty_new_data: 0,
            structure_changed: false,
            new_data_written_by: 0,
            logged: BTreeMap::new(),
            placing: VecDeque::new(),
            touched: Vec::new(),
            undo: UndoLog::default(),
        }
    }

    pub fn limit(&self) -> usize {
        self.most_chunks * CHUNK
    }

    /// Whether a file of this size could be held whole, and nothing need be evicted yet.
    pub fn has_room_for(&self, size: u64) -> bool {
        size < self.limit() as u64 && self.chunks.len() < self.most_chunks && !self.queue.host.is_short_of_memory()
    }

    /// The memory that can't be given back before a write.
    pub fn dirty_bytes(&self) -> usize {
        self.dirty.len() * CHUNK
    }

    fn evict_one(&mut self) -> bool {
        for _ in 0..2 * self.clock.len() {
            let Some(number) = self.clock.pop_front() else { break };
            let Some(chunk) = self.chunks.get_mut(&number) else { continue };
            if mem::take(&mut chunk.referenced)
                || chunk.dirty | chunk.reading != 0
                || !self.queue.is_done(chunk.written_by)
            {
                self.clock.push_back(number);
                continue;
            }
            let bytes = self.chunks.remove(&number).map(|chunk| chunk.bytes);
            self.spares.extend(bytes.filter(|bytes| Rc::strong_count(bytes) == 1 && self.spares.len() < MOST_SPARES));
            return true;
        }
        false
    }

    /// Frees about this many bytes, if that many are clean.
    pub fn shrink(&mut self, bytes: usize) {
        let wanted = self.chunks.len().saturating_sub(bytes.div_ceil(CHUNK));
        while self.chunks.len() > wanted && self.evict_one() {}
        self.spares.clear();
    }

    pub fn bytes(&self) -> usize {
        self.chunks.len() * CHUNK
    }

    fn make_room_for(&mut self, number: u64) {
        if !self.chunks.contains_key(&number) {
            if self.chunks.len() >= FEWEST_CHUNKS && self.queue.host.is_short_of_memory() {
                self.evict_one();
            }
            while self.chunks.len() >= self.most_chunks && self.evict_one() {}
            self.clock.push_back(number);
        }
    }

    /// The caller has made room for it.
    fn chunk(&mut self, number: u64) -> &mut Chunk {
        let chunk = self.chunks.entry(number).or_insert_with(|| Chunk::new(self.zeroes.clone()));
        chunk.referenced = true;
        chunk
    }

    /// The block's place in the cache, which counts as valid from now on. The caller has made room for it, and changes
    /// only `part`.
    fn claim(&mut self, block: u64, part: Range<usize>, mode: Option<WriteMode>) -> &mut Block {
        let ((number, bit), table) = (locate(block), &self.queue.table);
        let chunk = self.chunks.entry(number).or_insert_with(|| Chunk::new(self.zeroes.clone()));
        if chunk.valid == 0
            && let Some(spare) = self.spares.pop()
        {
            chunk.bytes = spare;
        }
        (chunk.valid, chunk.referenced) = (chunk.valid | bit, true);
        let before = [chunk.dirty, chunk.new_data, chunk.metadata, chunk.needs_undo];
        if chunk.needs_undo & bit != 0 {
            if part.len() == BLOCK {
                chunk.needs_undo &= !bit;
            }
            self.undo.save(table, block, part.start, &chunk.bytes[within_chunk(block)][part]);
        }
        if let Some(mode) = mode {
            if chunk.dirty == 0 {
                self.dirty.insert(number);
            }
            chunk.dirty |= bit;
            let add = |mask: &mut Mask| usize::from(mem::replace(mask, *mask | bit) & bit == 0);
            match mode {
                WriteMode::Data => {}
                WriteMode::NewData => self.dirty_new_data += add(&mut chunk.new_data),
                WriteMode::Metadata | WriteMode::Times => self.dirty_metadata += add(&mut chunk.metadata),
            }
            self.structure_changed |= mode == WriteMode::Metadata;
        }
        if before != [chunk.dirty, chunk.new_data, chunk.metadata, chunk.needs_undo] {
            chunk.touch(number, &mut self.touched);
        }
        &mut chunk.bytes_mut(number, table, &mut self.touched).as_chunks_mut().0[index(block % CHUNK_BLOCKS)]
    }

    /// Caches bytes that need no writing.
    fn insert(&mut self, block: u64, bytes: &Block) {
        self.make_room_for(block / CHUNK_BLOCKS);
        *self.claim(block, 0..BLOCK, None) = *bytes;
    }

    pub fn holds(&self, block: u64) -> bool {
        let (number, bit) = locate(block);
        self.chunks.get(&number).is_some_and(|chunk| chunk.valid & bit != 0)
    }

    /// Whether a queued read is bringing it.
    pub fn expects(&self, block: u64) -> bool {
        let (number, bit) = locate(block);
        self.chunks.get(&number).is_some_and(|chunk| chunk.reading & !chunk.valid & bit != 0)
    }

    /// For a block that isn't here. The whole guest waits for the disk.
    #[cold]
    fn load(&mut self, block: u64) -> Result<()> {
        let mut bytes = [0; BLOCK];
        match self.logged.get(&block) {
            Some(logged) => bytes.copy_from_slice(&logged.bytes),
            None => self.queue.host.read(block * BLOCK_BYTES, &mut bytes)?,
        }
        self.insert(block, &bytes);
        Ok(())
    }

    fn ensure_held(&mut self, block: u64) -> Result<()> {
        if self.holds(block) { Ok(()) } else { self.load(block) }
    }

    pub fn get(&mut self, block: u64) -> Result<&Block> {
        self.ensure_held(block)?;
        Ok(&self.chunk(block / CHUNK_BLOCKS).bytes.as_chunks().0[index(block % CHUNK_BLOCKS)])
    }

    /// As many of `most` bytes from `skip` bytes into `block` as lie together.
    pub fn lend(&mut self, block: u64, skip: usize, most: usize) -> Result<Loan> {
        self.ensure_held(block)?;
        let chunk = self.chunk(block / CHUNK_BLOCKS);
        let (start, blocks) = (within_chunk(block).start, (chunk.valid >> (block % CHUNK_BLOCKS)).trailing_ones());
        let length = most.min(blocks as usize * BLOCK - skip);
        Ok(Loan { buffer: chunk.bytes.clone(), range: start + skip..start + skip + length })
    }

    /// The bytes from `block` on that lie together, if they need no new mark of use to stay.
    #[inline]
    pub fn recently_used(&self, block: u64) -> Option<&[u8]> {
        let chunk = self.chunks.get(&(block / CHUNK_BLOCKS)).filter(|chunk| chunk.referenced)?;
        let blocks = (chunk.valid >> (block % CHUNK_BLOCKS)).trailing_ones() as usize;
        (blocks > 0).then(|| &chunk.bytes[within_chunk(block).start..][..blocks * BLOCK])
    }

    /// Where the block lies, if a change needs no more than the bytes: the table lists it, and nothing else holds it.
    #[inline]
    pub fn dirty_in_place(&self, block: u64) -> Option<*mut Block> {
        let (number, bit) = locate(block);
        let chunk = self.chunks.get(&number)?;
        (chunk.dirty & bit != 0 && !chunk.is_touched && Rc::strong_count(&chunk.bytes) == 1)
            .then(|| Rc::as_ptr(&chunk.bytes).cast::<Block>().cast_mut().wrapping_add(index(block % CHUNK_BLOCKS)))
    }

    pub fn zeroes(&self) -> &[u8] {
        &self.zeroes
    }

    pub fn lend_zeroes(&self, most: usize) -> Loan {
        Loan { buffer: self.zeroes.clone(), range: 0..most.min(CHUNK) }
    }

    pub fn change(&mut self, block: u64, mode: WriteMode) -> Result<&mut Block> {
        self.ensure_held(block)?;
        Ok(self.claim(block, 0..BLOCK, Some(mode)))
    }

    /// Cheaper than [`Self::change`], as only `part` goes to the undo log.
    pub fn change_part(&mut self, block: u64, part: Range<usize>, mode: WriteMode) -> Result<&mut [u8]> {
        self.ensure_held(block)?;
        Ok(&mut self.claim(block, part.clone(), Some(mode))[part])
    }

    /// The caller writes every byte.
    pub fn replace(&mut self, block: u64, mode: WriteMode) -> &mut Block {
        self.make_room_for(block / CHUNK_BLOCKS);
        self.claim(block, 0..BLOCK, Some(mode))
    }

    pub fn replace_with_zeroes(&mut self, block: u64, mode: WriteMode) -> &mut Block {
        let bytes = self.replace(block, mode);
        bytes.fill(0);
        bytes
    }

    fn clean(&mut self, number: u64, mask: Mask) {
        let Some(chunk) = self.chunks.get_mut(&number) else { return };
        self.dirty_new_data -= count(chunk.new_data & mask);
        self.dirty_metadata -= count(chunk.metadata & mask);
        for bits in [&mut chunk.dirty, &mut chunk.new_data, &mut chunk.metadata] {
            *bits &= !mask;
        }
        if chunk.dirty == 0 {
            self.dirty.remove(&number);
        }
        if chunk.listed.is_some() {
            chunk.touch(number, &mut self.touched);
            if chunk.dirty == 0 {
                // It may be evicted now.
                self.queue.table.keep(chunk.bytes.clone());
            }
        }
    }

    /// These blocks have been freed, and need no writing.
    pub fn forget(&mut self, blocks: Range<u64>) {
        by_chunk(blocks).for_each(|(number, mask)| self.clean(number, mask));
    }

    /// Queues reads of those that are neither here nor on their way.
    pub fn fetch(&mut self, blocks: Range<u64>) {
        for (number, mut wanted) in by_chunk(blocks) {
            let first = number * CHUNK_BLOCKS;
            // `get` has these without the disk.
            self.logged.range(first..first + CHUNK_BLOCKS).for_each(|(block, _)| wanted &= !locate(*block).1);
            self.make_room_for(number);
            let chunk = self.chunk(number);
            wanted &= !(chunk.valid | chunk.reading);
            if wanted != 0 {
                chunk.reading |= wanted;
                let span = wanted.trailing_zeros().into()..CHUNK_BLOCKS - u64::from(wanted.leading_zeros());
                let buffer = self.spares.pop().unwrap_or_else(new_buffer);
                self.queue.read(first + span.start, buffer, bytes_of(span), wanted);
            }
        }
    }

    /// The cached blocks are consistent: from now on, the guest's death would keep them as they are.
    pub fn publish(&mut self) {
        if self.queue.failed {
            return;
        }
        for number in self.touched.drain(..) {
            self.chunks.get_mut(&number).into_iter().for_each(|chunk| chunk.list(number, &self.queue.table));
        }
        self.queue.table.publish();
        self.undo.clear();
    }

    /// Takes in what the disk has finished, and gives it what is queued. The cached blocks must be consistent.
    pub fn advance(&mut self) {
        let table = self.queue.table.clone();
        self.queue.collect(|Job { request, buffer, note: wanted }, succeeded| {
            let number = request.offset / CHUNK as u64;
            let Some((chunk, buffer)) = self.chunks.get_mut(&number).zip(buffer) else { return };
            chunk.reading &= !wanted;
            // After a failure, `get` tries again and reports it.
            let arrived = if succeeded { wanted & !chunk.valid } else { 0 };
            if chunk.valid == 0 {
                chunk.bytes = buffer;
            } else {
                for range in runs(arrived).map(bytes_of) {
                    chunk.bytes_mut(number, &table, &mut self.touched)[range.clone()].copy_from_slice(&buffer[range]);
                }
            }
            chunk.valid |= arrived;
        });
        // The disk is given nothing that the table lacks, nor anything that a finished request in it would undo.
        self.publish();
        self.queue.submit(|Job { request, note: wanted, .. }, _| {
            self.chunks.entry(request.offset / CHUNK as u64).and_modify(|chunk| chunk.reading &= !wanted);
        });
        // Once a block is in its place, newer bytes can follow it there, though a later checkpoint has yet to end.
        if let ended @ 1.. = self.placing.partition_point(|ticket| self.queue.is_done(*ticket)) {
            self.placing.drain(..ended);
            self.logged.retain(|_, logged| logged.placed_by.is_none_or(|ticket| !self.queue.is_done(ticket)));
        }
    }

    /// See [`Room::take`].
    pub fn take_room(&mut self, blocks: Range<u64>, likely_end: u64) -> Result<()> {
        self.room.take(&self.queue, blocks, likely_end)
    }

    pub fn take_room_for(&mut self, block: u64) -> Result<()> {
        self.take_room(block..block + 1, 0)
    }

    /// Gives the room of these blocks back to the host. None may be dirty, or in the journal.
    pub fn discard(&mut self, blocks: Range<u64>) {
        self.room.give_up(&self.queue, blocks.clone());
        self.queue.discard(blocks);
    }

    pub fn check(&self) -> Result<()> {
        if self.queue.failed { Err(Error::Device) } else { Ok(()) }
    }

    /// Those of `blocks` that are in the journal, and that no checkpoint has sent to their places.
    pub fn unplaced(&self, blocks: Range<u64>) -> impl Iterator<Item = u64> {
        self.logged.range(blocks).filter(|(_, logged)| logged.placed_by.is_none()).map(|(block, _)| *block)
    }

    fn in_journal(&self, number: u64) -> Mask {
        self.unplaced(number * CHUNK_BLOCKS..(number + 1) * CHUNK_BLOCKS).fold(0, |mask, block| mask | locate(block).1)
    }

    /// For a new file system, which has no journal yet: writes all that is dirty to its place.
    pub fn write_back_all(&mut self) {
        self.chunks.values_mut().for_each(|chunk| chunk.metadata = 0);
        (self.dirty_metadata, self.structure_changed) = (0, false);
        self.write_back();
    }

    /// Writes the dirty data that may go straight to its place. Returns false if some may not.
    pub fn write_back(&mut self) -> bool {
        self.write_back_except(false)
    }

    fn write_back_except(&mut self, new_data: bool) -> bool {
        let mut is_all = true;
        for number in self.dirty.clone() {
            let in_journal = self.in_journal(number);
            let Some(chunk) = self.chunks.get_mut(&number) else { continue };
            let mask = chunk.dirty & !(chunk.metadata | in_journal | if new_data { chunk.new_data } else { 0 });
            is_all &= chunk.dirty & in_journal & !chunk.metadata == 0;
            for run in runs(mask) {
                chunk.written_by = self.queue.write(number * CHUNK_BLOCKS + run.start, &chunk.bytes, bytes_of(run));
            }
            if mask & chunk.new_data != 0 {
                self.new_data_written_by = chunk.written_by;
            }
            self.clean(number, mask);
        }
        is_all
    }

    /// The most blocks that [`Self::take_transaction`] can return.
    pub fn largest_transaction(&self) -> usize {
        self.dirty_metadata + MOST_JOURNALED_DATA + self.logged_blocks()
    }

    /// The same, without the blocks that a checkpoint has already sent to their places.
    pub fn largest_after_checkpoint(&self) -> usize {
        let unplaced = self.logged.values().filter(|logged| logged.placed_by.is_none()).count();
        self.dirty_metadata + MOST_JOURNALED_DATA + unplaced
    }

    /// Writes back what needn't go through the journal, and returns the rest. Nothing is dirty afterwards.
    pub fn take_transaction(&mut self) -> Vec<(u64, Rc<[u8]>)> {
        self.write_back_except(self.dirty_new_data <= MOST_JOURNALED_DATA);
        let mut transaction = Vec::new();
        for number in mem::take(&mut self.dirty) {
            let Some(chunk) = self.chunks.get(&number) else { continue };
            for block in runs(chunk.dirty).flatten().map(|bit| number * CHUNK_BLOCKS + bit) {
                transaction.push((block, Rc::from(&chunk.bytes[within_chunk(block)])));
            }
            self.clean(number, Mask::MAX);
        }
        self.structure_changed = false;
        transaction
    }

    pub fn note_logged(&mut self, transaction: Vec<(u64, Rc<[u8]>)>) {
        self.logged.extend(transaction.into_iter().map(|(block, bytes)| (block, Logged { bytes, placed_by: None })));
    }

    /// After a replay, when what was read before it may be out of date.
    pub fn clear(&mut self) {
        self.chunks.clear();
        self.clock.clear();
    }

    pub fn logged_blocks(&self) -> usize {
        self.logged.len()
    }

    /// Writes every block of the journal to its place.
    pub fn place_logged(&mut self) {
        let mut last = None;
        for (block, logged) in self.logged.iter_mut().filter(|(_, logged)| logged.placed_by.is_none()) {
            logged.placed_by = Some(self.queue.write(*block, &logged.bytes, 0..BLOCK));
            last = logged.placed_by;
        }
        self.placing.extend(last);
    }

    /// Writes a clean block that is not in the journal, at once and in place.
    pub fn write_through(&mut self, block: u64, bytes: &Block) {
        self.insert(block, bytes);
        let ticket = self.queue.write(block, &Rc::from(&bytes[..]), 0..BLOCK);
        self.chunk(block / CHUNK_BLOCKS).written_by = ticket;
    }
}

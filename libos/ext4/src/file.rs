//! A regular file's contents. Blocks are allocated as they are written, so a write is what meets a full volume.

use core::ops::Range;

use crate::cache::{CHUNK, WriteMode};
use crate::disk::Disk;
use crate::extents::{END, Extent, Run};
use crate::inode::Node;
use crate::{BLOCK, BLOCK_BYTES, Error, Loan, Result, index};

pub const MAX_SIZE: u64 = END * BLOCK_BYTES;

impl Node {
    /// Queues reads of those of these bytes that aren't cached.
    pub fn fetch(&self, disk: &mut Disk, bytes: Range<u64>) {
        let (mut block, end) = (bytes.start / BLOCK_BYTES, bytes.end.min(self.size()).div_ceil(BLOCK_BYTES));
        while block < end {
            block += match self.extents.find(block) {
                Run::Hole(length) | Run::Mapped(Extent { length, is_written: false, .. }) => length,
                Run::Mapped(Extent { physical, length, .. }) => {
                    disk.cache.fetch(physical..physical + length.min(end - block));
                    length
                }
            };
        }
    }

    pub fn lend(&self, disk: &mut Disk, offset: u64, most: usize) -> Result<Loan> {
        let (most, skip) = (most.min(index(self.size().saturating_sub(offset))), index(offset % BLOCK_BYTES));
        let within = |blocks: u64| most.min(index(blocks) * BLOCK - skip);
        match self.extents.find(offset / BLOCK_BYTES) {
            Run::Mapped(it) if it.is_written && most > 0 => disk.cache.lend(it.physical, skip, within(it.length)),
            Run::Mapped(Extent { length, .. }) | Run::Hole(length) => Ok(disk.cache.lend_zeroes(within(length))),
        }
    }

    /// Writes as much as fits one extent and a few chunks, which is at least a byte.
    pub fn write_some(&mut self, disk: &mut Disk, offset: u64, bytes: &[u8]) -> Result<usize> {
        let (size, bytes) = (self.size(), &bytes[..bytes.len().min(4 * CHUNK)]);
        let end = offset.saturating_add(bytes.len() as u64).min(MAX_SIZE);
        if offset >= end {
            return Err(Error::FileTooLarge);
        }
        let first = offset / BLOCK_BYTES;
        let wanted = end.div_ceil(BLOCK_BYTES) - first;
        if offset > size {
            self.take_room_to_clear(disk, size)?;
            self.clear_tail(disk, WriteMode::NewData)?;
        }
        let run = self.extents.find(first);
        if let Run::Mapped(Extent { physical, length, .. }) = run {
            // A copy of the volume may have holes where its files have zeroes.
            disk.cache.take_room(physical..physical + length.min(wanted), physical + length)?;
        }
        let (extent, is_new) = match run {
            Run::Hole(length) => (self.allocate(disk, first, length.min(wanted), true)?, true),
            Run::Mapped(extent) if extent.is_written => (extent, false),
            Run::Mapped(extent) => {
                disk.ensure_room_for_tree()?;
                let extent = Extent { length: extent.length.min(wanted), is_written: true, ..extent };
                self.extents.insert(first, extent);
                self.write_extents(disk).map(|()| (extent, true))?
            }
        };
        let end = end.min((first + extent.length) * BLOCK_BYTES);
        let (mut rest, mut skip) = (&bytes[..index(end - offset)], index(offset % BLOCK_BYTES));
        for (block, start) in extent.blocks().zip((first * BLOCK_BYTES..end).step_by(BLOCK)) {
            let part = rest.split_off(..rest.len().min(BLOCK - skip)).unwrap_or_default();
            let mode = if is_new || end.min(start + BLOCK_BYTES) > size { WriteMode::NewData } else { WriteMode::Data };
            let within = skip..skip + part.len();
            let place = match part.len() {
                BLOCK => disk.cache.replace(block, mode),
                _ if is_new || start >= size => &mut disk.cache.replace_with_zeroes(block, mode)[within],
                _ => disk.cache.change_part(block, within, mode)?,
            };
            place.copy_from_slice(part);
            skip = 0;
        }
        self.set_size(size.max(end));
        self.write_modified(disk, if is_new || end > size { WriteMode::Metadata } else { WriteMode::Times })?;
        Ok(index(end - offset))
    }

    /// Must come before a change that zeroes up to `offset`, or from it.
    fn take_room_to_clear(&self, disk: &mut Disk, offset: u64) -> Result<()> {
        let cut = self.extents.written(offset / BLOCK_BYTES).filter(|_| !offset.is_multiple_of(BLOCK_BYTES));
        cut.map_or(Ok(()), |extent| disk.cache.take_room_for(extent.physical))
    }

    /// Zeroes `bytes`, which lie in one block.
    fn clear(&self, disk: &mut Disk, bytes: Range<u64>, mode: WriteMode) -> Result<()> {
        if let Some(extent) = self.extents.written(bytes.start / BLOCK_BYTES).filter(|_| !bytes.is_empty()) {
            let skip = index(bytes.start % BLOCK_BYTES);
            disk.cache.change_part(extent.physical, skip..skip + index(bytes.end - bytes.start), mode)?.fill(0);
        }
        Ok(())
    }

    /// After a crash, the last block may hold bytes of a write whose size was never committed.
    fn clear_tail(&self, disk: &mut Disk, mode: WriteMode) -> Result<()> {
        self.clear(disk, self.size()..self.size().next_multiple_of(BLOCK_BYTES), mode)
    }

    pub fn truncate(&mut self, disk: &mut Disk, size: u64) -> Result<()> {
        if size > MAX_SIZE {
            return Err(Error::FileTooLarge);
        }
        self.take_room_to_clear(disk, size.min(self.size()))?;
        if size <= self.size() {
            self.set_size(size);
            self.free_blocks(disk, size.div_ceil(BLOCK_BYTES)..END)?;
        }
        // Through the journal, so that the bytes vanish only together with the size.
        self.clear_tail(disk, WriteMode::Metadata)?;
        self.set_size(size);
        self.write_modified(disk, WriteMode::Metadata)
    }

    /// Sets aside the start of `blocks`, and returns how many are now there.
    pub fn reserve_some(&mut self, disk: &mut Disk, blocks: Range<u64>) -> Result<u64> {
        match self.extents.find(blocks.start) {
            Run::Mapped(Extent { physical, length, .. }) => {
                disk.cache.take_room(physical..physical + length.min(blocks.end - blocks.start), 0).map(|()| length)
            }
            Run::Hole(length) => {
                let extent = self.allocate(disk, blocks.start, length.min(blocks.end - blocks.start), false)?;
                self.write_changed(disk).map(|()| extent.length)
            }
        }
    }

    pub fn punch(&mut self, disk: &mut Disk, bytes: Range<u64>) -> Result<()> {
        disk.ensure_room_for_tree()?;
        let (start, end) = (bytes.start.min(MAX_SIZE), bytes.end.min(MAX_SIZE));
        [start, end].into_iter().try_for_each(|offset| self.take_room_to_clear(disk, offset))?;
        let whole_start = start.next_multiple_of(BLOCK_BYTES).min(end);
        let whole_end = (end - end % BLOCK_BYTES).max(whole_start);
        self.clear(disk, start..whole_start, WriteMode::Metadata)?;
        self.clear(disk, whole_end..end, WriteMode::Metadata)?;
        if whole_start < whole_end {
            self.free_blocks(disk, whole_start / BLOCK_BYTES..whole_end / BLOCK_BYTES)?;
        }
        self.write_modified(disk, WriteMode::Metadata)
    }

    /// The first offset from `offset` that holds data, or that doesn't.
    pub fn seek(&self, mut offset: u64, data: bool) -> Option<u64> {
        while offset < self.size() {
            let (length, is_data) = match self.extents.find(offset / BLOCK_BYTES) {
                Run::Mapped(extent) => (extent.length, extent.is_written),
                Run::Hole(length) => (length, false),
            };
            if is_data == data {
                return Some(offset);
            }
            offset = (offset / BLOCK_BYTES + length) * BLOCK_BYTES;
        }
        None
    }
}

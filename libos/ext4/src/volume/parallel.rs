//! Reads and overwrites of cached blocks, which several threads can make at once because they change nothing else.

use alloc::boxed::Box;
use core::cell::UnsafeCell;

use libos_dirty::Switch;

use super::{State, Volume};
use crate::extents::{Extent, Run};
use crate::inode::{Attributes, Node};
use crate::unsaved::Unsaved;
use crate::{BLOCK, BLOCK_BYTES, Block, Ino, index, low16, low32};

/// One writer's undo log, which has room for a block.
#[repr(C, align(64))]
pub(super) struct Writer {
    former: UnsafeCell<Block>,
    record: Switch,
}

/// A file of a volume on which no other kind of call runs.
#[derive(Clone, Copy)]
pub struct CachedFile<'a> {
    volume: &'a Volume,
    state: &'a State,
    node: &'a Node,
}

impl Volume {
    /// Makes ready for [`CachedFile::overwrite`] with this number.
    pub fn expect_writer(&self, number: usize) {
        let writers = &mut self.state.borrow_mut().writers;
        if writers.len() <= number {
            writers.resize_with(number + 1, || None);
        }
        let new = || Box::new(Writer { former: UnsafeCell::new([0; BLOCK]), record: self.table.add_switch() });
        writers[number].get_or_insert_with(new);
    }

    /// # Safety
    /// While the result lives, nothing uses the volume but this method.
    #[inline]
    pub unsafe fn cached_file(&self, ino: Ino) -> Option<CachedFile<'_>> {
        // SAFETY: the caller's promise.
        let state = unsafe { self.state.try_borrow_unguarded() }.ok()?;
        Some(CachedFile { volume: self, state, node: state.tree.cached(ino)? })
    }
}

impl<'a> CachedFile<'a> {
    pub fn attributes(self) -> Attributes {
        self.node.attributes()
    }

    /// Whether a read from here continues one for which the disk had to read ahead. [`Volume::read`] keeps that going.
    pub fn is_reading_ahead(self, offset: u64) -> bool {
        let (ino, size) = (self.node.ino, self.node.size());
        self.state.readers.iter().any(|it| it.is_cold && it.is_continued_by(ino, offset) && it.fetched_to < size)
    }

    /// The bytes from `offset` that lie together; none only at the end of the file.
    #[inline]
    pub fn bytes(self, offset: u64) -> Option<&'a [u8]> {
        let (left, skip) = (self.node.size().saturating_sub(offset), index(offset % BLOCK_BYTES));
        let cache = &self.state.tree.disk.cache;
        let (bytes, blocks) = match self.node.extents.find(offset / BLOCK_BYTES) {
            _ if left == 0 => return Some(&[]),
            Run::Mapped(it) if it.is_written => (&cache.recently_used(it.physical)?[skip..], it.length),
            Run::Mapped(Extent { length, .. }) | Run::Hole(length) => (cache.zeroes(), length),
        };
        Some(&bytes[..bytes.len().min(index(left)).min(index(blocks) * BLOCK - skip)])
    }

    /// Replaces `length` bytes inside the file, if all their blocks are dirty already. `fill` is given each block's part
    /// in turn. It leaves the times as they are. If the guest dies meanwhile, each block is as before or as after.
    ///
    /// # Safety
    /// No other call at the same time has this file, or this `writer`.
    #[inline]
    pub unsafe fn overwrite(self, offset: u64, length: usize, writer: usize, mut fill: impl FnMut(&mut [u8])) -> bool {
        let (end, cache) = (offset.saturating_add(length as u64), &self.state.tree.disk.cache);
        let place = |number| {
            let block = self.node.extents.written(number)?.physical;
            Some((block, cache.dirty_in_place(block)?))
        };
        let numbers = offset / BLOCK_BYTES..end.div_ceil(BLOCK_BYTES);
        let Some(Some(Writer { former, record })) = self.state.writers.get(writer).map(Option::as_deref) else {
            return false;
        };
        let is_writable = self.state.write_error.is_none() && cache.check().is_ok();
        if !is_writable || end > self.node.size() || numbers.clone().skip(1).any(|number| place(number).is_none()) {
            return false;
        }
        for number in numbers {
            let Some((block, bytes)) = place(number) else { return false };
            let start = number * BLOCK_BYTES;
            let part = index(offset.saturating_sub(start))..index(end - start).min(BLOCK);
            let [skip, length] = [part.start, part.len()].map(|it| low16(low32(it as u64)));
            // SAFETY: the caller's promise, and no request or loan has the block.
            let (former, bytes) = unsafe { (&mut (&mut *former.get())[..part.len()], &mut (&mut *bytes)[part]) };
            former.copy_from_slice(bytes);
            let at = self.volume.table.offset_of(former.as_ptr());
            record.turn_on(Unsaved::Undo { order: 0, block, skip, length, at }.encode());
            fill(bytes);
            record.turn_off();
        }
        true
    }
}

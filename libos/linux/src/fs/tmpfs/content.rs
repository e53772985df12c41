//! A regular file in memory: the pages that were written.

use alloc::collections::BTreeMap;
use alloc::collections::btree_map::Entry;
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Release};

use crate::fs::filesystem::Loan;
use crate::fs::{Context, parallel};
use crate::memory::user::{Sink, Source};
use crate::memory::{PAGE_SIZE, Page};
use crate::platform::convert::to_usize;
use crate::{Errno, Result};

pub const PAGE: u64 = PAGE_SIZE as u64;
static ZEROES: [u8; PAGE_SIZE] = [0; PAGE_SIZE];

/// The page's index, and the offset within it.
fn split(offset: u64) -> (u64, usize) {
    (offset / PAGE, to_usize(offset) % PAGE_SIZE)
}

/// Bytes past `size` are zeroes, unless a mapping was used to write there.
#[derive(Default)]
pub struct Content {
    /// A write in the shared mode raises it, once the bytes are there.
    size: AtomicU64,
    pages: BTreeMap<u64, Page>,
}

impl Content {
    pub fn size(&self) -> u64 {
        self.size.load(Acquire)
    }

    pub fn set_size(&mut self, size: u64) {
        *self.size.get_mut() = size;
    }

    /// In units of 512 bytes.
    pub fn blocks(&self) -> u64 {
        self.page_count() * (PAGE / 512)
    }

    pub fn page_count(&self) -> u64 {
        self.pages.len() as u64
    }

    /// How many of these pages are not in memory.
    pub fn missing(&self, pages: Range<u64>) -> u64 {
        pages.end - pages.start - self.pages.range(pages).count() as u64
    }

    /// Up to `length` bytes from `offset` that lie together. None, from the end on.
    pub fn lend(&self, offset: u64, length: usize) -> Loan {
        let (index, within) = split(offset);
        let length = length.min(to_usize(self.size().saturating_sub(offset)));
        match self.pages.get(&index) {
            Some(page) => Loan::Page(page.clone(), within..PAGE_SIZE.min(within + length)),
            None => Loan::Image(&ZEROES[..length.min(PAGE_SIZE - within)]),
        }
    }

    /// For the shared mode, which can't count a reference to a page. `None` after a fault.
    pub fn read(&self, offset: u64, to: &mut Sink) -> Option<usize> {
        to.limit(to_usize(self.size().saturating_sub(offset)));
        parallel::in_steps(to.remaining(), |done| {
            let (index, within) = split(offset + done as u64);
            match self.pages.get(&index) {
                Some(page) => page.read(within..PAGE_SIZE, to).ok(),
                None => to.write(&ZEROES[within..]).ok(),
            }
        })
    }

    /// `None` unless all the bytes have pages. No other write runs at the same time.
    pub fn write_in_place(&self, offset: u64, from: &mut Source) -> Option<()> {
        let end = offset + from.remaining() as u64;
        let indices = offset / PAGE..end.div_ceil(PAGE);
        indices.clone().skip(1).all(|index| self.pages.contains_key(&index)).then_some(())?;
        for index in indices {
            self.pages.get(&index)?.write(split(offset.max(index * PAGE)).1..PAGE_SIZE, from).ok()?;
        }
        if end > self.size() {
            self.size.store(end, Release);
        }
        Some(())
    }

    /// Makes the page if there is none.
    pub fn page(&mut self, index: u64, cx: &Context) -> Result<&Page> {
        match self.pages.entry(index) {
            Entry::Occupied(entry) => Ok(entry.into_mut()),
            Entry::Vacant(entry) => {
                super::check_room(PAGE_SIZE, cx)?;
                Ok(entry.insert(Page::new(cx).map_err(|_| Errno::ENOSPC)?))
            }
        }
    }

    pub fn truncate(&mut self, size: u64) {
        // In growing too, for what a mapping wrote past the end.
        self.clear(
            size.min(self.size()),
            if size > self.size() { self.size().next_multiple_of(PAGE) } else { u64::MAX },
        );
        self.set_size(size);
    }

    /// All or nothing.
    pub fn reserve(&mut self, start: u64, end: u64, cx: &Context) -> Result<()> {
        let range = start / PAGE..end.div_ceil(PAGE);
        super::check_room(to_usize(self.missing(range.clone())) * PAGE_SIZE, cx)?;
        range.into_iter().try_for_each(|index| self.page(index, cx).map(drop))
    }

    /// Zeroes what pages hold of the range, and frees those that nothing needs.
    pub fn clear(&mut self, start: u64, end: u64) {
        let mut unneeded = Vec::new();
        for (&index, page) in self.pages.range(start / PAGE..end.div_ceil(PAGE)) {
            let from = split(start.max(index * PAGE)).1;
            let to = if end / PAGE == index { split(end).1 } else { PAGE_SIZE };
            if to - from == PAGE_SIZE && !page.is_shared() {
                unneeded.push(index);
            } else {
                page.zero(from..to);
            }
        }
        for index in unneeded {
            self.pages.remove(&index);
        }
    }

    pub fn next_data(&self, offset: u64) -> Option<u64> {
        let (index, _) = self.pages.range(offset / PAGE..).next()?;
        Some(offset.max(index * PAGE)).filter(|&data| data < self.size())
    }

    pub fn next_hole(&self, offset: u64) -> u64 {
        let first = offset / PAGE;
        let filled = self.pages.range(first..).zip(first..).take_while(|((index, _), next)| *index == next).count();
        ((first + filled as u64) * PAGE).max(offset).min(self.size())
    }
}

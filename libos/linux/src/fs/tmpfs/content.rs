//! A regular file in memory: the pages that were written, over what the image holds of it.

use alloc::collections::BTreeMap;
use alloc::collections::btree_map::Entry;
use alloc::vec::Vec;
use core::ops::Range;

use libos_erofs::Data;

use crate::fs::Context;
use crate::fs::filesystem::Loan;
use crate::memory::user::Source;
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
    pub size: u64,
    pages: BTreeMap<u64, Page>,
    /// Shows where there is no page. It is never longer than `size`.
    image: Data<'static>,
}

impl Content {
    pub fn over(image: Data<'static>) -> Self {
        Self { size: image.len() as u64, pages: BTreeMap::new(), image }
    }

    /// What the image holds of it, if that is all.
    pub fn untouched(&self) -> Option<Data<'static>> {
        (self.pages.is_empty() && self.size == self.image.len() as u64).then_some(self.image)
    }

    /// In units of 512 bytes.
    pub fn blocks(&self) -> u64 {
        let in_image = self.image_pages();
        let beyond = if in_image == 0 { self.pages.len() } else { self.pages.range(in_image..).count() };
        (in_image + beyond as u64) * (PAGE / 512)
    }

    /// Those in memory.
    pub fn page_count(&self) -> u64 {
        self.pages.len() as u64
    }

    /// How many of these pages are not in memory.
    pub fn missing(&self, pages: Range<u64>) -> u64 {
        pages.end - pages.start - self.pages.range(pages).count() as u64
    }

    fn image_pages(&self) -> u64 {
        (self.image.len() as u64).div_ceil(PAGE)
    }

    fn image_run(&self, offset: u64) -> &'static [u8] {
        self.image.run(to_usize(offset))
    }

    /// Up to `length` bytes from `offset` that lie together. None, from the end on.
    pub fn lend(&self, offset: u64, length: usize) -> Loan {
        let (index, within) = split(offset);
        let length = length.min(to_usize(self.size.saturating_sub(offset)));
        match self.pages.range(index..).next() {
            Some((&found, page)) if found == index => Loan::Page(page.clone(), within..PAGE_SIZE.min(within + length)),
            next => {
                let length = next.map_or(length, |(found, _)| length.min(to_usize(found * PAGE - offset)));
                let run = Some(self.image_run(offset)).filter(|run| !run.is_empty()).unwrap_or(&ZEROES);
                Loan::Image(&run[..run.len().min(length)])
            }
        }
    }

    /// Makes the page if there is none.
    pub fn page(&mut self, index: u64, cx: &Context) -> Result<&Page> {
        let original = self.image_run(index * PAGE);
        match self.pages.entry(index) {
            Entry::Occupied(entry) => Ok(entry.into_mut()),
            Entry::Vacant(entry) => {
                super::check_room(PAGE_SIZE, cx)?;
                let page = Page::new(cx).map_err(|_| Errno::ENOSPC)?;
                page.write(0..PAGE_SIZE, &mut Source::slice(original))?;
                Ok(entry.insert(page))
            }
        }
    }

    pub fn truncate(&mut self, size: u64) {
        // In growing too, for what a mapping wrote past the end.
        self.clear(size.min(self.size), if size > self.size { self.size.next_multiple_of(PAGE) } else { u64::MAX });
        let length = to_usize(size);
        let Data { body, tail, .. } = &mut self.image;
        *tail = &tail[..tail.len().min(length.saturating_sub(body.len()))];
        *body = &body[..body.len().min(length)];
        self.size = size;
    }

    /// All or nothing.
    pub fn reserve(&mut self, start: u64, end: u64, cx: &Context) -> Result<()> {
        let range = start / PAGE..end.div_ceil(PAGE);
        super::check_room(to_usize(self.missing(range.clone())) * PAGE_SIZE, cx)?;
        range.into_iter().try_for_each(|index| self.page(index, cx).map(drop))
    }

    pub fn punch(&mut self, start: u64, end: u64, cx: &Context) -> Result<()> {
        // Only a page can hide the image.
        let hidden = end.min(self.image.len() as u64);
        if start < hidden {
            self.reserve(start, hidden, cx)?;
        }
        self.clear(start, end);
        Ok(())
    }

    /// Zeroes what pages hold of the range, and frees those that nothing needs.
    fn clear(&mut self, start: u64, end: u64) {
        let hides_image = if end == u64::MAX { 0 } else { self.image_pages() };
        let mut unneeded = Vec::new();
        for (&index, page) in self.pages.range(start / PAGE..end.div_ceil(PAGE)) {
            let from = split(start.max(index * PAGE)).1;
            let to = if end / PAGE == index { split(end).1 } else { PAGE_SIZE };
            if to - from == PAGE_SIZE && !page.is_shared() && index >= hides_image {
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
        if offset / PAGE < self.image_pages() {
            return Some(offset);
        }
        let (index, _) = self.pages.range(offset / PAGE..).next()?;
        Some(offset.max(index * PAGE)).filter(|&data| data < self.size)
    }

    pub fn next_hole(&self, offset: u64) -> u64 {
        let first = (offset / PAGE).max(self.image_pages());
        let filled = self.pages.range(first..).zip(first..).take_while(|((index, _), next)| *index == next).count();
        ((first + filled as u64) * PAGE).max(offset).min(self.size)
    }
}

//! The pages of a volume's files that are in shared mappings. While a page is here, it is the truth, and the volume
//! gets its bytes at `fsync`, and whenever the mappings save their stores. If the guest dies first, the flusher
//! saves those that could take stores.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use libos_dirty::Entry;
use libos_ext4::Ino;

use super::device::Volume;
use crate::Result;
use crate::fs::Context;
use crate::memory::user::{Sink, Source};
use crate::memory::{PAGE_SIZE, Page};
use crate::platform::convert::to_usize;
use crate::sched::{Lock, Parallel};

const PAGE: u64 = PAGE_SIZE as u64;
pub const WHOLE_FILE: Range<u64> = 0..u64::MAX;

#[derive(Default)]
pub struct MappedPages {
    pages: Lock<BTreeMap<(Ino, u64), Page>>,
    /// Those that the program has been let store to. An entry is dropped before its page.
    listed: Lock<BTreeMap<(Ino, u64), Entry>>,
}

impl MappedPages {
    fn within(&self, ino: Ino, indices: Range<u64>, cx: &Context) -> Vec<(u64, Page)> {
        let pages = self.pages.read(cx);
        pages.range((ino, indices.start)..(ino, indices.end)).map(|((_, index), page)| (*index, page.clone())).collect()
    }

    /// Whether any holds the byte at `offset`, or a later one.
    pub fn has_any_from(&self, ino: Ino, offset: u64) -> bool {
        let keys = (ino, offset / PAGE)..(ino, u64::MAX);
        self.pages.inspect(move |pages| !pages.is_empty() && pages.range(keys).next().is_some())
    }

    #[inline]
    pub fn has_none_of(&self, ino: Ino, cx: &Parallel) -> bool {
        let pages = self.pages.peek(cx);
        pages.is_empty() || pages.range((ino, 0)..(ino, u64::MAX)).next().is_none()
    }

    /// The first from `index`.
    pub fn next(&self, ino: Ino, index: u64, cx: &Context) -> Option<(u64, Page)> {
        self.pages.read(cx).range((ino, index)..(ino, u64::MAX)).next().map(|((_, index), page)| (*index, page.clone()))
    }

    pub fn share(&self, volume: &Volume, ino: Ino, indices: Range<u64>, cx: &mut Context) -> Result<Vec<Page>> {
        let mut fetch = |index| {
            if let Some(page) = self.pages.read(cx).get(&(ino, index)) {
                return Ok(page.clone());
            }
            let page = Page::new(cx)?;
            // Asking for all of the rest makes one request to the disk of it.
            let loan = volume.blocking(cx).read(ino, index * PAGE, to_usize(indices.end - index) * PAGE_SIZE)?;
            page.write(0..PAGE_SIZE, &mut Source::slice(&loan.buffer[loan.range]))?;
            // Another thread may have come first during the read.
            Ok(self.pages.write(cx).entry((ino, index)).or_insert(page).clone())
        };
        indices.clone().map(&mut fetch).collect()
    }

    pub fn expect_stores(&self, volume: &Volume, ino: Ino, indices: Range<u64>, cx: &Context) {
        for (index, page) in self.within(ino, indices, cx) {
            self.listed.write(cx).entry((ino, index)).or_insert_with(|| volume.note_mapped(ino, index, page.as_ptr()));
        }
    }

    pub fn save_all(&self, volume: &Volume, cx: &mut Context) -> Result<()> {
        let mut files: Vec<_> = self.listed.read(cx).keys().map(|(ino, _)| *ino).collect();
        files.dedup();
        files.into_iter().try_for_each(|ino| self.save(volume, ino, WHOLE_FILE, cx))
    }

    /// While the result lives, none is dropped for having left its mappings.
    pub fn hold_all(&self, cx: &Context) -> Vec<Page> {
        self.pages.read(cx).values().cloned().collect()
    }

    /// For the guest's end: leaves the flusher nothing to do, unless it fails.
    pub fn save_for_good(&self, volume: &Volume, cx: &mut Context) -> Result<()> {
        self.save_all(volume, cx).map(|()| self.listed.write(cx).clear())
    }

    /// Writes those that differ from the volume. The host doesn't tell us which the program has written.
    pub fn save(&self, volume: &Volume, ino: Ino, indices: Range<u64>, cx: &mut Context) -> Result<()> {
        let mut bytes = Vec::new();
        let listed: Vec<_> =
            self.listed.read(cx).range((ino, indices.start)..(ino, indices.end)).map(|it| it.0.1).collect();
        for index in listed {
            let Some(page) = self.pages.read(cx).get(&(ino, index)).cloned() else { continue };
            let loan = volume.blocking(cx).read(ino, index * PAGE, PAGE_SIZE)?;
            bytes.resize(loan.range.len(), 0);
            page.read(0..bytes.len(), &mut Sink::slice(&mut bytes))?;
            if bytes != loan.buffer[loan.range] {
                volume.blocking(cx).write(ino, index * PAGE, &bytes)?;
            }
        }
        Ok(())
    }

    /// Calls `change` with each page's part of `bytes`: the page, the range in it, and how far into `bytes` that is.
    fn change(&self, ino: Ino, bytes: Range<u64>, cx: &Context, change: impl Fn(&Page, Range<usize>, usize)) {
        if bytes.is_empty() || self.pages.read(cx).is_empty() {
            return;
        }
        for (index, page) in self.within(ino, bytes.start / PAGE..bytes.end.div_ceil(PAGE), cx) {
            let (first, start) = (index * PAGE, bytes.start.max(index * PAGE));
            let end = bytes.end.min(first + PAGE);
            change(&page, to_usize(start - first)..to_usize(end - first), to_usize(start - bytes.start));
        }
    }

    /// Writes to the volume, and to the pages.
    pub fn write(&self, volume: &Volume, ino: Ino, offset: u64, bytes: &[u8], cx: &mut Context) -> Result<usize> {
        // Else a kill could leave the file longer, and the flusher fill the new part with the page's zeroes.
        let is_listed = self.listed.read(cx).range((ino, offset / PAGE)..(ino, u64::MAX)).next().is_some();
        let size = if is_listed { volume.blocking(cx).attributes(ino)?.size } else { u64::MAX };
        let inside = bytes.len().min(to_usize(size.saturating_sub(offset)));
        self.copy(ino, offset + inside as u64, &bytes[inside..], cx);
        let written = volume.blocking(cx).write(ino, offset, bytes);
        let count = written.unwrap_or(0);
        self.copy(ino, offset, &bytes[..count], cx);
        self.zero(ino, offset + count.max(inside) as u64..offset + bytes.len() as u64, cx);
        Ok(written?)
    }

    fn copy(&self, ino: Ino, offset: u64, bytes: &[u8], cx: &Context) {
        let copy = |page: &Page, range, skip| _ = page.write(range, &mut Source::slice(&bytes[skip..]));
        self.change(ino, offset..offset + bytes.len() as u64, cx, copy);
    }

    pub fn zero(&self, ino: Ino, bytes: Range<u64>, cx: &Context) {
        self.change(ino, bytes, cx, |page, range, _| page.zero(range));
    }

    pub fn forget(&self, ino: Ino, cx: &Context) {
        for (index, _) in self.within(ino, WHOLE_FILE, cx) {
            self.listed.write(cx).remove(&(ino, index));
            self.pages.write(cx).remove(&(ino, index));
        }
    }

    /// Drops those that have left every mapping, and so have been saved.
    pub fn shrink(&self, cx: &Context) {
        if let (Some(mut listed), Some(mut pages)) = (self.listed.try_write(cx), self.pages.try_write(cx)) {
            listed.retain(|key, _| pages.get(key).is_some_and(Page::is_shared));
            pages.retain(|_, page| page.is_shared());
        }
    }
}

//! The pages of a volume's files that are in shared mappings. While a page is here, it is the truth, and the volume
//! gets its bytes at `fsync`, and whenever the mappings save their stores.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::cell::RefCell;
use core::ops::Range;

use libos_ext4::{Ino, Volume};

use crate::Result;
use crate::memory::{PAGE_SIZE, Page};
use crate::user::{Sink, Source};

const PAGE: u64 = PAGE_SIZE as u64;
pub const WHOLE_FILE: Range<u64> = 0..u64::MAX;

#[derive(Default)]
pub struct MappedPages(RefCell<BTreeMap<(Ino, u64), Page>>);

impl MappedPages {
    fn within(&self, ino: Ino, indices: Range<u64>) -> Vec<(u64, Page)> {
        let pages = self.0.borrow();
        pages.range((ino, indices.start)..(ino, indices.end)).map(|((_, index), page)| (*index, page.clone())).collect()
    }

    /// The first from `index`.
    pub fn next(&self, ino: Ino, index: u64) -> Option<(u64, Page)> {
        self.0.borrow().range((ino, index)..(ino, u64::MAX)).next().map(|((_, index), page)| (*index, page.clone()))
    }

    pub fn files(&self) -> Vec<Ino> {
        let mut files: Vec<_> = self.0.borrow().keys().map(|(ino, _)| *ino).collect();
        files.dedup();
        files
    }

    pub fn share(&self, volume: &Volume, ino: Ino, indices: Range<u64>) -> Result<Vec<Page>> {
        let known = |index| self.0.borrow().get(&(ino, index)).cloned();
        let fetch = |index| {
            let page = Page::new()?;
            // Asking for all of the rest makes one request to the disk of it.
            let loan = volume.read(ino, index * PAGE, (indices.end - index) as usize * PAGE_SIZE)?;
            page.write(0..PAGE_SIZE, &mut Source::slice(&loan.buffer[loan.range]))?;
            // Another thread may have come first during the read.
            Ok(self.0.borrow_mut().entry((ino, index)).or_insert(page).clone())
        };
        indices.clone().map(|index| known(index).map_or_else(|| fetch(index), Ok)).collect()
    }

    /// Writes those that differ from the volume. The host doesn't tell us which the program has written.
    pub fn save(&self, volume: &Volume, ino: Ino, indices: Range<u64>) -> Result<()> {
        let mut bytes = Vec::new();
        for (index, page) in self.within(ino, indices) {
            let loan = volume.read(ino, index * PAGE, PAGE_SIZE)?;
            bytes.resize(loan.range.len(), 0);
            page.read(0..bytes.len(), &mut Sink::slice(&mut bytes))?;
            if bytes != loan.buffer[loan.range] {
                volume.write(ino, index * PAGE, &bytes)?;
            }
        }
        Ok(())
    }

    /// Calls `change` with each page's part of `bytes`: the page, the range in it, and how far into `bytes` that is.
    fn change(&self, ino: Ino, bytes: Range<u64>, change: impl Fn(&Page, Range<usize>, usize)) {
        for (index, page) in self.within(ino, bytes.start / PAGE..bytes.end.div_ceil(PAGE)) {
            let (first, start) = (index * PAGE, bytes.start.max(index * PAGE));
            let end = bytes.end.min(first + PAGE);
            change(&page, (start - first) as usize..(end - first) as usize, (start - bytes.start) as usize);
        }
    }

    pub fn write(&self, ino: Ino, offset: u64, bytes: &[u8]) {
        let copy = |page: &Page, range, skip| _ = page.write(range, &mut Source::slice(&bytes[skip..]));
        self.change(ino, offset..offset + bytes.len() as u64, copy);
    }

    pub fn zero(&self, ino: Ino, bytes: Range<u64>) {
        self.change(ino, bytes, |page, range, _| page.zero(range));
    }

    pub fn forget(&self, ino: Ino) {
        self.within(ino, WHOLE_FILE).into_iter().for_each(|(index, _)| _ = self.0.borrow_mut().remove(&(ino, index)));
    }

    /// Drops those that have left every mapping, and so have been saved.
    pub fn shrink(&self) {
        if let Ok(mut pages) = self.0.try_borrow_mut() {
            pages.retain(|_, page| page.is_shared());
        }
    }
}

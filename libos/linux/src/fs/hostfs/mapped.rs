//! The pages of a host's file that are in shared mappings.
//!
//! One that may be stored to has a twin with the bytes that the host last had. Only where they differ has the program
//! written, and only that is sent, so a mapping never undoes what the host wrote elsewhere in the page. If the guest
//! dies first, the server finds both in a dirty table.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::OnceCell;
use core::ops::Range;

use file_protocol::{MappedPage, mapped_pages_of};
use libos_dirty::{Entry, Table};

use super::{Folder, STEP};
use crate::fs::Context;
use crate::fs::filesystem::Ino;
use crate::memory::user::Source;
use crate::memory::{PAGE, PAGE_SIZE, Page};
use crate::platform::convert::to_usize;
use crate::sched::Lock;
use crate::{Errno, Result};

pub const EVERY_PAGE: Range<u64> = 0..u64::MAX;

#[derive(Clone)]
struct Pair {
    /// It is dropped before the pages that it refers to.
    _listed: Option<Rc<Entry>>,
    mapped: Page,
    twin: Option<Page>,
}

type Bytes = [u8; PAGE_SIZE];

impl Pair {
    /// The program may write to the first at any time, from another process, if there is a second.
    fn with_bytes<T>(&self, action: impl FnOnce(&mut Bytes, Option<&mut Bytes>) -> T) -> T {
        // SAFETY: they are two pages that we hold, and no action blocks or depends on a byte's staying as it is.
        unsafe { action(&mut *self.mapped.as_ptr(), self.twin.as_ref().map(|twin| &mut *twin.as_ptr())) }
    }

    fn is_unsent(&self) -> bool {
        self.with_bytes(|mapped, twin| twin.is_some_and(|twin| mapped != twin))
    }
}

#[derive(Default)]
pub struct MappedPages {
    pairs: Lock<BTreeMap<(Ino, u64), Pair>>,
    table: OnceCell<Table>,
}

pub fn pages_of(offset: u64, length: u64) -> Range<u64> {
    offset / PAGE..offset.saturating_add(length).div_ceil(PAGE)
}

impl MappedPages {
    fn within(&self, ino: Ino, indices: Range<u64>, cx: &Context) -> Vec<(u64, Pair)> {
        let pages = self.pairs.read(cx);
        pages.range((ino, indices.start)..(ino, indices.end)).map(|((_, index), pair)| (*index, pair.clone())).collect()
    }

    pub fn files(&self, cx: &Context) -> Vec<Ino> {
        let mut files: Vec<_> = self.pairs.read(cx).keys().map(|(ino, _)| *ino).collect();
        files.dedup();
        files
    }

    /// Calls `change` with each page's part of `bytes`: in the page, in its twin, and how far into `bytes` that is.
    fn change(&self, ino: Ino, bytes: Range<u64>, cx: &Context, change: impl Fn(&mut [u8], Option<&mut [u8]>, usize)) {
        for (index, pair) in self.within(ino, pages_of(bytes.start, bytes.end - bytes.start), cx) {
            let (first, start) = (index * PAGE, bytes.start.max(index * PAGE));
            let part = to_usize(start - first)..to_usize(bytes.end.min(first + PAGE) - first);
            let skip = to_usize(start - bytes.start);
            pair.with_bytes(|mapped, twin| change(&mut mapped[part.clone()], twin.map(|twin| &mut twin[part]), skip));
        }
    }

    /// The host has these bytes now. What the program has written and not yet sent stays.
    pub fn learn(&self, ino: Ino, offset: u64, bytes: &[u8], cx: &Context) {
        self.change(ino, offset..offset + bytes.len() as u64, cx, |mapped, twin, skip| {
            let Some(twin) = twin else { return mapped.copy_from_slice(&bytes[skip..][..mapped.len()]) };
            for ((mapped, twin), &new) in mapped.iter_mut().zip(twin).zip(&bytes[skip..]) {
                if *twin != new {
                    if *mapped == *twin {
                        *mapped = new;
                    }
                    *twin = new;
                }
            }
        });
    }

    /// The program has written the bytes of `from` by a call, which overrides what it wrote to a mapping before.
    pub fn overwrite(&self, ino: Ino, bytes: Range<u64>, from: &Source, cx: &Context) {
        self.change(ino, bytes, cx, |mapped, twin, skip| {
            let mut from = from.clone();
            from.skip(skip);
            let Some(twin) = twin else { return from.read(mapped).map_or((), drop) };
            _ = from.read(twin);
            mapped.copy_from_slice(twin);
        });
    }

    pub fn zero(&self, ino: Ino, bytes: Range<u64>, cx: &Context) {
        self.change(ino, bytes, cx, |mapped, twin, _| twin.into_iter().chain([mapped]).for_each(|part| part.fill(0)));
    }

    pub fn forget(&self, ino: Ino, cx: &Context) {
        self.within(ino, EVERY_PAGE, cx)
            .into_iter()
            .for_each(|(index, _)| _ = self.pairs.write(cx).remove(&(ino, index)));
    }

    /// Drops those that have left every mapping, and have been sent.
    pub fn shrink(&self, cx: &Context) {
        if let Some(mut pages) = self.pairs.try_write(cx) {
            pages.retain(|_, pair| pair.mapped.is_shared() || pair.is_unsent());
        }
    }

    /// Gives each its twin. They are in a mapping.
    pub fn expect_stores(&self, share: u32, ino: Ino, indices: Range<u64>, cx: &Context) -> Result<()> {
        let table = self.table.get_or_init(|| cx.machine().dirty_table(mapped_pages_of(share)));
        for (index, pair) in self.within(ino, indices, cx).into_iter().filter(|(_, pair)| pair.twin.is_none()) {
            let twin = Page::new(cx)?;
            let listed =
                MappedPage { node: ino, offset: index * PAGE, mapped_at: pair.mapped.offset(), twin_at: twin.offset() };
            let mut pair = Pair { twin: Some(twin), ..pair };
            pair.with_bytes(|mapped, twin| twin.map(|twin| *twin = *mapped));
            pair._listed = Some(Rc::new(table.add_at_once(listed.into())));
            self.pairs.write(cx).insert((ino, index), pair);
        }
        Ok(())
    }
}

impl Folder {
    pub(super) fn map_pages(&self, ino: Ino, indices: Range<u64>, cx: &mut Context) -> Result<Vec<Page>> {
        let mut pages = Vec::new();
        for first in indices.clone().step_by(STEP / PAGE_SIZE) {
            let step = first..indices.end.min(first + (STEP / PAGE_SIZE) as u64);
            let answer = self.read_once(ino, first * PAGE, to_usize(step.end - first) * PAGE_SIZE, cx)?;
            for index in step {
                let known = self.mapped.pairs.read(cx).get(&(ino, index)).cloned();
                let pair =
                    known.map_or_else(|| Page::new(cx).map(|mapped| Pair { _listed: None, mapped, twin: None }), Ok)?;
                pages.push(pair.mapped.clone());
                self.mapped.pairs.write(cx).insert((ino, index), pair);
            }
            let (start, length) = (first * PAGE, answer.payload().len());
            self.mapped.learn(ino, start, answer.payload(), cx);
            // The host may have cut the file short since the last page was read.
            self.mapped.learn(
                ino,
                start + length as u64,
                &alloc::vec![0; length.next_multiple_of(PAGE_SIZE) - length],
                cx,
            );
        }
        Ok(pages)
    }

    /// Sends what the program has written to these pages.
    pub(super) fn save(&self, ino: Ino, indices: Range<u64>, cx: &mut Context) -> Result<()> {
        for (index, pair) in self.mapped.within(ino, indices, cx) {
            if !pair.is_unsent() {
                continue;
            }
            // Two threads that both saved a page could leave the older bytes on the host.
            let _turn = self.saving.lock(cx);
            // Bytes between two that have changed are sent too, so they must be the host's newest.
            let answer = self.read_once(ino, index * PAGE, PAGE_SIZE, cx)?;
            self.mapped.learn(ino, index * PAGE, answer.payload(), cx);
            let changed = pair.with_bytes(|mapped, twin| {
                let twin = twin?;
                let differs = |at: &usize| mapped[*at] != twin[*at];
                let mut in_file = 0..answer.payload().len();
                let first = in_file.find(differs)?;
                Some((first, mapped[first..=in_file.rfind(differs).unwrap_or(first)].to_vec()))
            });
            let Some((first, bytes)) = changed else { continue };
            let mut from = Source::slice(&bytes);
            while from.remaining() != 0 {
                let start = first + bytes.len() - from.remaining();
                let (count, _) = self.write_once(ino, Some(index * PAGE + start as u64), &from, cx)?;
                from.skip(Some(count).filter(|count| *count != 0).ok_or(Errno::EIO)?);
            }
            pair.with_bytes(|_, twin| twin.map(|twin| twin[first..][..bytes.len()].copy_from_slice(&bytes)));
        }
        Ok(())
    }
}

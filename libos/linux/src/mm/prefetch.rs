//! Fetches the pages of mapped files that a system call will copy to or from, and holds them until it ends.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::Range;

use super::area::{Area, Content, overlap, whole_pages};
use super::file::largest_window;
use super::footprint::with_oom_killer;
use super::space::length_of;
use super::{AddressSpace, Context};
use crate::fs::file::Sharing;
use crate::fs::inode::Inode;
use crate::memory::{Access, PAGE};
use crate::platform::convert::to_usize;
use crate::sched::Lock;

/// What one thread's call has to do with mapped files.
#[derive(Default)]
struct Prefetch {
    held: Vec<Range<u64>>,
    missed: Option<(u64, Access)>,
    stored_to: Vec<Rc<Inode>>,
    /// How many bytes of its buffer earlier attempts have moved.
    done: usize,
}

#[derive(Default)]
pub struct Prefetches(Lock<BTreeMap<usize, Prefetch>>);

fn thread_key(cx: &Context) -> usize {
    Rc::as_ptr(&cx.current()).addr()
}

impl Prefetches {
    fn update(&self, change: impl FnOnce(&mut Prefetch), cx: &Context) {
        change(self.0.write(cx).entry(thread_key(cx)).or_default());
    }

    fn take(&self, cx: &Context) -> Option<Prefetch> {
        let mut prefetches = self.0.write(cx);
        if prefetches.is_empty() { None } else { prefetches.remove(&thread_key(cx)) }
    }

    /// The current thread's.
    pub(super) fn forget(&self, cx: &Context) {
        self.take(cx);
    }

    pub(super) fn held(&self, cx: &Context) -> Vec<Range<u64>> {
        self.0.read(cx).values().flat_map(|visit| visit.held.iter().cloned()).collect()
    }

    pub(super) fn clear(&self) {
        drop(self.0.take());
    }
}

/// A page that a copy needed, and that has to be fetched.
pub struct Miss {
    address: u64,
    access: Access,
    held: Vec<Range<u64>>,
}

impl Miss {
    /// The next attempt doesn't need the pages that the last one used.
    pub fn release_held(&mut self) {
        self.held.clear();
    }
}

impl AddressSpace {
    /// Before a call whose arguments may be these addresses.
    pub fn begin_call(&self, addresses: &[u64], cx: &mut Context) {
        // A copy between calls, such as one for a patch, may have missed a page.
        self.prefetches.forget(cx);
        let span = cx.memory().fetched_span;
        for &address in addresses.iter().filter(|it| span.get().contains(it)) {
            self.fetch_for_call(&(address..address + PAGE), Access::Read, cx);
            self.leave_image(&(address..address + PAGE), cx);
        }
    }

    /// After each attempt at a call.
    pub fn end_attempt(&self, cx: &mut Context) -> Option<Miss> {
        let Prefetch { held, missed, stored_to, .. } = self.prefetches.take(cx)?;
        stored_to.iter().for_each(|inode| inode.mark_modified(cx));
        missed.map(|(address, access)| Miss { address, access, held })
    }

    /// Returns whether the call is worth another attempt, which leaves out the first `done` bytes of its buffer.
    pub fn fetch_missed(&self, Miss { address, access, mut held }: Miss, done: usize, cx: &mut Context) -> bool {
        let page = super::fault::page_of(address);
        held.push(page.start..page.start + largest_window(cx));
        self.prefetches.update(|visit| *visit = Prefetch { held, done, ..Prefetch::default() }, cx);
        with_oom_killer(cx, |cx| self.touch(&page, cx, |_| Some(access))).is_ok()
    }

    /// The same in the midst of an attempt.
    pub(super) fn fetch_missed_in_call(&self, keeps_held: bool, cx: &mut Context) -> bool {
        let done = self.bytes_transferred(cx);
        if self.prefetches.0.read(cx).get(&thread_key(cx)).is_none_or(|prefetch| prefetch.missed.is_none()) {
            return false;
        }
        let Some(mut miss) = self.end_attempt(cx) else { return false };
        if !keeps_held {
            miss.release_held();
        }
        self.fetch_missed(miss, done, cx)
    }

    pub(super) fn bytes_transferred(&self, cx: &Context) -> usize {
        self.prefetches.0.read(cx).get(&thread_key(cx)).map_or(0, |visit| visit.done)
    }
    pub(super) fn note_miss(&self, address: u64, access: Access, cx: &Context) {
        cx.memory().fetched_span.extend(&(address..address + 1));
        self.prefetches.update(|visit| visit.missed = Some((address, access)), cx);
    }

    pub(super) fn note_store(&self, inode: &Rc<Inode>, cx: &Context) {
        self.prefetches.update(|visit| visit.stored_to.push(inode.clone()), cx);
    }

    /// Fetches and holds what the range has of files. Returns how many bytes that is. The copy meets any failure.
    pub(super) fn fetch_for_call(&self, range: &Range<u64>, access: Access, cx: &mut Context) -> u64 {
        let range = overlap(range, &cx.memory().fetched_span.get());
        let of_file = |area: &Area| area.file.is_some().then(|| length_of(&overlap(&area.range, &range)));
        let length =
            if range.is_empty() { 0 } else { self.areas.read(cx).overlapping(&range).filter_map(of_file).sum() };
        if length != 0 && cx.has_memory() {
            self.prefetches.update(|visit| visit.held.push(whole_pages(&range)), cx);
            // A private page becomes the process's own only if the call does store to it.
            let access_for = |area: &Area| if area.sharing == Sharing::Private { Access::Read } else { access };
            _ = self.touch(&range, cx, |area| area.file.as_ref().map(|_| access_for(area)));
        }
        length
    }

    /// Gives a writable shared mapping the file's own pages in place of the image's, since a copy can't ask for them.
    fn leave_image(&self, range: &Range<u64>, cx: &mut Context) {
        for address in whole_pages(range).step_by(to_usize(PAGE)) {
            if cx.has_memory()
                && let Some(page) = self.parts(&(address..address + PAGE)).next()
                && page.sharing == Sharing::Shared
                && Access::Write.is_allowed_by(page.rights)
                && matches!(page.content, Content::Root { .. })
                && self.empty(&page, cx).is_ok()
            {
                _ = self.fetch(page.with(Content::Absent), &page.range, Access::Write, cx);
            }
        }
    }
}

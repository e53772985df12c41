//! Counts the pages that processes share after a fork once, until they are stored to.
//!
//! The host does the copying, and doesn't say when. So these pages are read-only there, and the first store faults.

use alloc::boxed::Box;
use alloc::rc::Rc;
use core::cell::Cell;
use core::ops::Range;

use super::area::{Area, overlap};
use super::fault::LARGEST_GRANT;
use super::{AddressSpace, Context, EVERYTHING, Inheritance};
use crate::Result;
use crate::memory::PAGE;
use crate::platform::convert::to_usize;

/// What was one area at a fork. Its pages keep their addresses in every process, since a move copies them.
pub struct CowPages {
    start: u64,
    /// For each page, how many tables have it. It is charged while any has.
    users: Box<[Cell<u16>]>,
}

impl CowPages {
    fn new(range: &Range<u64>) -> Self {
        Self { start: range.start, users: (0..(range.end - range.start) / PAGE).map(|_| Cell::new(0)).collect() }
    }

    fn users(&self, range: &Range<u64>) -> &[Cell<u16>] {
        &self.users[to_usize((range.start - self.start) / PAGE)..to_usize((range.end - self.start) / PAGE)]
    }

    /// The bytes of the pages that have exactly that many users.
    pub fn bytes_with(&self, count: u16, range: &Range<u64>) -> u64 {
        self.users(range).iter().filter(|users| users.get() == count).count() as u64 * PAGE
    }

    /// Each page's size divided by its users.
    pub fn proportional_bytes(&self, range: &Range<u64>) -> u64 {
        self.users(range).iter().map(|users| PAGE / u64::from(users.get().max(1))).sum()
    }

    /// Returns the bytes that had no user before.
    pub fn acquire(&self, range: &Range<u64>) -> u64 {
        self.users(range).iter().filter(|users| users.replace(users.get() + 1) == 0).count() as u64 * PAGE
    }

    /// Returns the bytes that have no user now.
    pub fn release(&self, range: &Range<u64>) -> u64 {
        self.users(range).iter().filter(|users| users.replace(users.get() - 1) == 1).count() as u64 * PAGE
    }

    /// The pages around `address`, among those `within`, that one table alone has.
    fn unshared_run(&self, address: u64, within: &Range<u64>) -> Range<u64> {
        let is_alone = |users: &&Cell<u16>| users.get() == 1;
        let after = self.users(&(address..within.end)).iter().take_while(is_alone).count() as u64;
        let before = self.users(&(within.start..address)).iter().rev().take_while(is_alone).count() as u64;
        address - before * PAGE..address + after * PAGE
    }
}

/// Whether a child would be charged for a copy of it.
pub(super) fn is_copied_by_fork(area: &Area) -> bool {
    area.is_own() && area.traits.inheritance == Inheritance::Copy
}

impl AddressSpace {
    /// Before a fork. An area that the host has no mapping left for stays as it is, and the child pays for it in full.
    pub(super) fn make_copy_on_write(&self, cx: &Context) {
        let mut rest = EVERYTHING;
        loop {
            let next = self.areas.read(cx).overlapping(&rest).find(|area| is_copied_by_fork(area)).cloned();
            let Some(area) = next else { return };
            rest.start = area.range.end;
            let shared = Area { cow: Some(Rc::new(CowPages::new(&area.range))), ..area.clone() };
            _ = self.change_without_rewriting(&area, shared, cx);
        }
    }

    /// Makes the pages of a copy-on-write area the process's own.
    pub(super) fn unshare(&self, area: &Area, cx: &Context) -> Result<()> {
        self.change_without_rewriting(area, Area { cow: None, ..area.clone() }, cx)
    }
}

impl Area {
    /// The pages near `address` that can be taken back for nothing, since the other processes have let go of them.
    pub(super) fn no_longer_shared(&self, address: u64) -> Option<Range<u64>> {
        let start = address & !(LARGEST_GRANT - 1);
        let run = self.cow.as_ref()?.unshared_run(address, &overlap(&(start..start + LARGEST_GRANT), &self.range));
        run.contains(&address).then_some(run)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_charged_from_its_first_user_to_its_last() {
        let pages = |range: Range<u64>| (100 + range.start) * PAGE..(100 + range.end) * PAGE;
        let shared = CowPages::new(&pages(0..8));
        assert_eq!([0, 1].map(|_| shared.acquire(&pages(0..8))), [8 * PAGE, 0]);
        assert_eq!(shared.release(&pages(2..6)), 0);
        assert_eq!(shared.proportional_bytes(&pages(0..8)), 6 * PAGE);
        assert_eq!(shared.unshared_run(103 * PAGE, &pages(0..8)), pages(2..6));
        assert_eq!(shared.release(&pages(0..2)) + shared.release(&pages(0..4)), 4 * PAGE);
    }
}

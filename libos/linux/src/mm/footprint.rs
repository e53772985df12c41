//! Each process's part of the account, and what happens when there is no more.

use core::cell::Cell;
use core::ops::Range;

use super::area::{Area, Areas, overlap};
use super::page_tables::PageTables;
use super::space::length_of;
use super::{AddressSpace, Context, EVERYTHING, Fault};
use crate::platform::convert::to_usize;
use crate::sched::time::{self, MILLISECOND, SECOND};
use crate::sched::{self, Lock, usage};
use crate::{Errno, Result, memory};

/// What a host process takes besides the program's memory: the core's and our own private pages, and the host's records.
pub(super) const HOST_PROCESS_COST: u64 = 96 << 10;

/// The sums over all address spaces.
#[derive(Default)]
pub struct Totals {
    private: Cell<u64>,
    doubled: Cell<u64>,
    /// The processes that have been killed for their memory and have yet to end, and what they map of shared memory.
    dying: Cell<u32>,
    shared_by_dying: Cell<u64>,
}

impl Totals {
    /// The bytes of private memory, with each copy-on-write page once.
    pub fn private(&self) -> u64 {
        self.private.get()
    }

    fn settle(&self, more: u64, less: u64, cx: &Context) {
        self.private.update(|bytes| bytes + more - less);
        memory::refund(to_usize(less.saturating_sub(more)), cx);
        memory::charge_unchecked(to_usize(more.saturating_sub(less)), cx);
    }

    /// Whether a child may be charged for that many bytes which it still shares. That saves a trap at each first store.
    pub(super) fn may_double(&self, bytes: u64, cx: &Context) -> bool {
        let most = (memory::limit(cx) as u64 / 32).min(64 << 20);
        self.doubled.get() + bytes <= most && bytes <= memory::available(cx) as u64 / 2
    }

    /// Shared memory is freed only when its process has ended, and a copy can't wait for that.
    fn lend_for_dying(&self, cx: &Context) {
        memory::set_overdraft(to_usize(self.shared_by_dying.get()).min(memory::limit(cx) / 16), cx);
    }
}

#[derive(Default)]
pub struct Footprint {
    /// What it is charged, apart from copy-on-write pages, which are nobody's in particular.
    charged: Cell<u64>,
    tables: Lock<PageTables>,
    resident: Cell<u64>,
    peak: Cell<u64>,
    /// What it was charged at its fork for pages that its parent was charged for too.
    doubled: Cell<u64>,
    /// Its process has been killed, and its bytes count as free already: whoever needs them may be unable to wait. This
    /// has the bytes of shared memory that it had then.
    written_off: Cell<Option<u64>>,
    is_closed: Cell<bool>,
}

impl Footprint {
    /// For a child's copy, whose room has been checked.
    pub(super) fn of_copy(areas: &Areas, cx: &Context) -> Self {
        let footprint = Self::default();
        for area in areas.overlapping(&EVERYTHING).filter(|it| it.is_on_host()) {
            footprint.add(area, cx);
            footprint.note_on_host(&area.range, true, cx);
        }
        footprint.add_host_process(cx);
        footprint.peak.set(footprint.resident.get());
        footprint.doubled.set(areas.overlapping(&EVERYTHING).map(Area::own_bytes).sum());
        cx.mm().totals.doubled.update(|bytes| bytes + footprint.doubled.get());
        footprint
    }

    /// Linux's resident set, as far as it is known: the image's pages are left out.
    pub fn resident(&self) -> u64 {
        self.resident.get()
    }

    pub fn peak(&self) -> u64 {
        self.peak.get()
    }

    pub fn is_written_off(&self) -> bool {
        self.written_off.get().is_some()
    }

    pub(super) fn page_table_bytes(&self, cx: &Context) -> u64 {
        self.tables.read(cx).bytes()
    }

    /// What to unmap on the host for this range, so that its page tables go too.
    pub(super) fn with_gaps(&self, range: &Range<u64>, cx: &Context) -> Range<u64> {
        self.tables.read(cx).with_gaps(range)
    }

    /// Settles the charge for page tables. The host may lose whatever isn't noted here.
    pub(super) fn note_on_host(&self, range: &Range<u64>, is_mapped: bool, cx: &Context) {
        let before = self.page_table_bytes(cx);
        self.tables.write(cx).set(range, is_mapped);
        let after = self.page_table_bytes(cx);
        if before != after && !self.is_written_off() {
            self.charged.update(|bytes| bytes + after - before);
            cx.mm().totals.settle(after, before, cx);
        }
    }

    pub(super) fn add_host_process(&self, cx: &Context) {
        self.charged.update(|bytes| bytes + HOST_PROCESS_COST);
        cx.mm().totals.settle(HOST_PROCESS_COST, 0, cx);
    }

    fn add(&self, area: &Area, cx: &Context) {
        let charged = area.own_bytes();
        self.charged.update(|bytes| bytes + charged);
        self.resident.update(|bytes| bytes + area.resident_bytes());
        cx.mm().totals.settle(charged + area.cow.as_ref().map_or(0, |cow| cow.acquire(&area.range)), 0, cx);
    }

    fn remove(&self, area: &Area, cx: &Context) {
        let charged = area.own_bytes();
        self.charged.update(|bytes| bytes - charged);
        self.resident.update(|bytes| bytes - area.resident_bytes());
        cx.mm().totals.settle(0, charged + area.cow.as_ref().map_or(0, |cow| cow.release(&area.range)), cx);
    }

    /// For areas that have left the table, and one that takes their place.
    pub(super) fn exchange(&self, old: &[Area], new: Option<&Area>, cx: &Context) {
        match new.filter(|new| new.is_on_host()) {
            Some(new) => self.note_on_host(&new.range, true, cx),
            None => old.iter().filter(|it| it.is_on_host()).for_each(|it| self.note_on_host(&it.range, false, cx)),
        }
        if self.is_written_off() {
            return;
        }
        old.iter().for_each(|area| self.remove(area, cx));
        let Some(new) = new else { return };
        self.add(new, cx);
        self.peak.update(|peak| peak.max(self.resident.get()));
        if new.is_own() {
            let was_own: u64 = old.iter().map(Area::own_bytes).sum();
            if was_own != new.len() {
                usage::count_new_pages((new.len() - was_own) / memory::PAGE, cx);
            }
        }
    }

    /// The process has nothing left of what it had at its fork.
    pub(super) fn forget_fork(&self, cx: &Context) {
        cx.mm().totals.doubled.update(|bytes| bytes - self.doubled.take());
    }

    /// The process has ended, and what it had open is closed.
    pub fn close(&self, cx: &Context) {
        let totals = &cx.mm().totals;
        totals.settle(0, self.charged.take(), cx);
        if let (false, Some(shared)) = (self.is_closed.replace(true), self.written_off.get()) {
            totals.dying.update(|count| count - 1);
            totals.shared_by_dying.update(|bytes| bytes - shared);
            totals.lend_for_dying(cx);
        }
    }
}

impl AddressSpace {
    /// Fails with `ENOMEM` unless the area fits in the place of what the table has for its range.
    pub(super) fn ensure_room_for(&self, new: &Area, cx: &Context) -> Result<()> {
        if !new.is_on_host() {
            return Ok(());
        }
        let (mut owned, mut on_host) = (0, 0);
        for old in self.areas.read(cx).overlapping(&new.range).filter(|old| old.is_on_host()) {
            let range = overlap(&old.range, &new.range);
            on_host += length_of(&range);
            owned += match &old.cow {
                Some(cow) => cow.bytes_with(1, &range),
                None => old.own_bytes().min(length_of(&range)),
            };
        }
        let (pages, table_entries) = (new.own_bytes().saturating_sub(owned), (new.len() - on_host) / memory::PAGE);
        let bytes = to_usize(pages + table_entries * size_of::<u64>() as u64);
        match bytes {
            0 => Ok(()),
            _ if self.footprint.is_written_off() => Err(Errno::ENOMEM),
            _ if pages == 0 => memory::ensure_room_for_records(bytes, cx),
            _ => memory::ensure_room(bytes, cx),
        }
    }

    /// For a process that has been killed for its memory.
    pub fn write_off(&self, cx: &Context) {
        let (footprint, totals, areas) = (&self.footprint, &cx.mm().totals, self.areas.read(cx));
        if footprint.is_written_off() || footprint.is_closed.get() {
            return;
        }
        areas.overlapping(&EVERYTHING).for_each(|area| footprint.remove(area, cx));
        let shared = areas.overlapping(&EVERYTHING).filter(|area| area.has_pages()).map(Area::len).sum();
        footprint.written_off.set(Some(shared));
        totals.settle(0, footprint.charged.take(), cx);
        totals.dying.update(|count| count + 1);
        totals.shared_by_dying.update(|bytes| bytes + shared);
        totals.lend_for_dying(cx);
    }
}

/// Repeats `attempt`, and kills a process each time that it finds no memory. It fails once that was the current one.
pub(super) fn with_oom_killer(
    cx: &mut Context,
    mut attempt: impl FnMut(&mut Context) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let mut deadline = None;
    loop {
        let outcome = attempt(cx);
        if outcome != Err(Fault::OutOfMemory) {
            return outcome;
        }
        // The last victim's end may free enough. The wait is bounded, since it may itself be waiting for the caller.
        let now = time::monotonic(cx);
        let may_wait = cx.mm().totals.dying.get() != 0 && !cx.address_space().footprint.is_written_off();
        if may_wait && now < *deadline.get_or_insert(now + SECOND) {
            sched::sleep_uninterruptibly(Some(now + MILLISECOND), cx);
        } else if !cx.mm().tasks.kill_for_memory(cx) {
            return outcome;
        }
    }
}

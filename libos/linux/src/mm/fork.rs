//! Which address space a process has, and what a child gets of its parent's.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, OnceCell};
use core::ops::{Deref, Range};

use super::area::{Area, Areas, Content, Traits};
use super::cow::is_copied_by_fork;
use super::footprint::{Footprint, HOST_PROCESS_COST, with_oom_killer};
use super::space::host_map;
use super::{AddressSpace, Context, EVERYTHING, Fault};
use crate::fs::file::Sharing;
use crate::platform::PageSource;
use crate::platform::convert::to_usize;
use crate::sched::Lock;
use crate::{Errno, Result, memory};

/// What the child of a fork finds in a mapping.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Inheritance {
    /// The same bytes: a copy of them, unless the mapping is shared.
    #[default]
    Copy,
    Zeroes,
    Nothing,
}

/// A process's address space. Until it has a host process of its own, it runs in one that holds another's.
#[derive(Default)]
pub struct ProcessMemory {
    own: Rc<AddressSpace>,
    lent: OnceCell<Rc<AddressSpace>>,
    shares_vcpu: Cell<bool>,
    /// What a child has yet to wipe from the host's copy.
    withheld: Cell<Vec<Range<u64>>>,
}

impl Deref for ProcessMemory {
    type Target = AddressSpace;

    #[inline]
    fn deref(&self) -> &AddressSpace {
        self.in_use()
    }
}

impl ProcessMemory {
    #[inline]
    pub(super) fn in_use(&self) -> &Rc<AddressSpace> {
        if self.shares_vcpu.get() { self.lent.get().unwrap_or(&self.own) } else { &self.own }
    }

    /// For a process that has yet to execute its first program.
    pub(crate) fn none() -> Self {
        let memory = Self { shares_vcpu: Cell::new(true), ..Self::default() };
        memory.note_lost();
        memory
    }

    /// For a child that runs in this memory, as that of a `vfork` does.
    pub(crate) fn lend(&self) -> Self {
        Self { lent: self.in_use().clone().into(), shares_vcpu: Cell::new(true), ..Self::default() }
    }

    /// Makes room for [`Self::copy`] and for `more` bytes. The caller must not block between the two.
    pub(crate) fn prepare_copy(&self, more: usize, cx: &mut Context) -> Result<()> {
        let attempt = |cx: &mut Context| {
            let copied =
                self.areas.read(cx).overlapping(&EVERYTHING).filter(|it| is_copied_by_fork(it)).map(Area::len).sum();
            if !cx.mm().totals.may_double(copied, cx) {
                self.make_copy_on_write(cx);
            }
            // The nodes of the table of areas may be half empty.
            let cost = |area: &Area| area.own_bytes() + 2 * size_of::<Area>() as u64;
            let is_inherited = |area: &&Area| area.traits.inheritance == Inheritance::Copy;
            let bytes: u64 = self.areas.read(cx).overlapping(&EVERYTHING).filter(is_inherited).map(cost).sum();
            let bytes = bytes + self.footprint.page_table_bytes(cx) + HOST_PROCESS_COST;
            memory::ensure_room(to_usize(bytes) + more, cx).or(Err(Fault::OutOfMemory))
        };
        with_oom_killer(cx, attempt).or(Err(Errno::ENOMEM))
    }

    /// For the child of a fork, whose host process has just been made.
    pub(crate) fn copy(&self, cx: &Context) -> Self {
        let mut areas: Areas = self.areas.get();
        let mut withheld = Vec::new();
        let differs = |it: &&Area| it.traits.inheritance != Inheritance::Copy || it.traits.is_locked;
        for area in self.areas.read(cx).overlapping(&EVERYTHING).filter(differs) {
            areas.remove(&area.range);
            let unlocked = Area { traits: Traits { is_locked: false, ..area.traits }, ..area.clone() };
            match area.traits.inheritance {
                Inheritance::Copy => areas.insert(unlocked),
                Inheritance::Zeroes => areas.insert(unlocked.with(Content::Reserved)),
                Inheritance::Nothing => {}
            }
            withheld.extend((area.traits.inheritance != Inheritance::Copy).then(|| area.range.clone()));
        }
        let own = AddressSpace {
            footprint: Footprint::of_copy(&areas, cx),
            areas: Lock::new(areas),
            floor: self.floor.clone(),
            heap: self.heap.clone(),
            patches: self.patches.for_child(),
            ..AddressSpace::default()
        };
        Self { own: Rc::new(own), withheld: Cell::new(withheld), ..Self::default() }
    }

    /// Before the child of a fork runs its first instruction. It fails if the child can't be kept from what it isn't to
    /// have.
    pub(crate) fn withhold_in_child(&self, cx: &Context) -> Result<()> {
        self.withheld.take().iter().try_for_each(|range| host_map(range, 0, PageSource::Zeroes, cx))
    }

    /// What the processes that run in one address space have in common.
    pub(crate) fn identity(&self) -> usize {
        Rc::as_ptr(self.in_use()).addr()
    }

    /// It errs towards yes.
    pub(crate) fn is_lent(&self) -> bool {
        !self.shares_vcpu.get() && Rc::strong_count(&self.own) > 1
    }

    pub(crate) fn shares_vcpu(&self) -> bool {
        self.shares_vcpu.get()
    }

    /// Whether it is still the one that its parent lent.
    pub(crate) fn is_borrowed(&self) -> bool {
        self.shares_vcpu.get() && self.lent.get().is_some()
    }

    /// From here on it is an empty one, in a host process of its own.
    pub(crate) fn become_own(&self, cx: &Context) {
        self.prefetches.forget(cx);
        self.shares_vcpu.set(false);
        self.own.is_lost.set(false);
        self.own.footprint.add_host_process(cx);
    }

    /// For the current process, which ends. Its host process is about to, so nothing there is unmapped.
    pub(crate) fn give_up(&self, cx: &mut Context) {
        self.shares_vcpu.set(false);
        self.note_lost();
        cx.note_memory_gone();
        self.unmap(&EVERYTHING, cx);
    }
}

impl AddressSpace {
    pub(crate) fn is_on_a_host(&self) -> bool {
        !self.is_lost.get()
    }

    pub(crate) fn note_lost(&self) {
        self.is_lost.set(true);
    }

    /// `MADV_DONTFORK`, `MADV_WIPEONFORK` and their opposites. Only what `applies` to is changed.
    pub fn set_inheritance(
        &self,
        range: &Range<u64>,
        to: Inheritance,
        cx: &Context,
        applies: impl Fn(Inheritance) -> bool,
    ) -> Result<()> {
        for area in self.parts(range).filter(|area| applies(area.traits.inheritance)) {
            if to == Inheritance::Zeroes && (area.file.is_some() || area.sharing != Sharing::Private) {
                return Err(Errno::EINVAL);
            }
            self.record(Area { traits: Traits { inheritance: to, ..area.traits }, ..area }, cx)?;
        }
        self.ensure_mapped(range, cx)
    }
}

/// Removes what a new host process has of the memory of the one that it was forked from.
pub(crate) fn clear_host(cx: &Context) {
    cx.memory().fetched_span.clear();
    host_map(&EVERYTHING, 0, PageSource::Zeroes, cx).expect("the host can unmap");
}

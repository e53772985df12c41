//! Which address space a process has, and what a child gets of its parent's.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, OnceCell, RefCell};
use core::ops::{Deref, Range};

use super::area::{Area, Areas, Content, Traits};
use super::footprint::Footprint;
use super::space::host_map;
use super::{AddressSpace, EVERYTHING};
use crate::file::Sharing;
use crate::kernel::local;
use crate::platform::PageSource;
use crate::{Errno, Result};

/// What the child of a fork finds in a mapping.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Inheritance {
    /// The same bytes: a copy of them, unless the mapping is shared.
    #[default]
    Copy,
    Zeroes,
    Nothing,
}

/// A process's address space. A lodger runs in a host process that holds another's.
#[derive(Default)]
pub struct ProcessMemory {
    own: Rc<AddressSpace>,
    lent: OnceCell<Rc<AddressSpace>>,
    is_lodger: Cell<bool>,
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
    fn in_use(&self) -> &Rc<AddressSpace> {
        if self.is_lodger.get() { self.lent.get().unwrap_or(&self.own) } else { &self.own }
    }

    /// For a process that has yet to execute its first program.
    pub(crate) fn none() -> Self {
        let memory = Self { is_lodger: Cell::new(true), ..Self::default() };
        memory.note_lost();
        memory
    }

    /// For the child of a `vfork`.
    pub(crate) fn lend(&self) -> Self {
        Self { lent: self.in_use().clone().into(), is_lodger: Cell::new(true), ..Self::default() }
    }

    /// How much of the account [`Self::copy`] will take. If that doesn't fit, pages of files are dropped first.
    pub(crate) fn inherited_bytes(&self) -> usize {
        if self.bytes_for_child() > super::available() {
            super::evict::unmap_all();
        }
        self.bytes_for_child()
    }

    /// We can't see which pages the host goes on sharing, so all count.
    fn bytes_for_child(&self) -> usize {
        let areas = self.areas.borrow();
        areas
            .overlapping(&EVERYTHING)
            .filter(|it| it.traits.inheritance == Inheritance::Copy)
            .map(Area::charged)
            .sum::<u64>() as usize
    }

    /// For the child of a fork, whose host process has just been made.
    pub(crate) fn copy(&self) -> Self {
        let footprint = Footprint::of_copy(self.bytes_for_child());
        let mut areas: Areas = self.areas.borrow().clone();
        let mut withheld = Vec::new();
        let differs = |it: &&Area| it.traits.inheritance != Inheritance::Copy || it.traits.is_locked;
        for area in self.areas.borrow().overlapping(&EVERYTHING).filter(differs) {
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
            areas: RefCell::new(areas),
            footprint,
            floor: self.floor.clone(),
            heap: self.heap.clone(),
            patches: self.patches.for_child(),
            explained_writable_code: self.explained_writable_code.clone(),
            ..AddressSpace::default()
        };
        Self { own: Rc::new(own), withheld: Cell::new(withheld), ..Self::default() }
    }

    /// Before the child of a fork runs its first instruction. One that can't be kept from what it isn't to have, ends.
    pub(crate) fn settle_in_child(&self) {
        if self.withheld.take().iter().any(|range| host_map(range, 0, PageSource::Zeroes).is_err()) {
            crate::task::exit_process(127);
        }
    }

    pub(crate) fn is_lodger(&self) -> bool {
        self.is_lodger.get()
    }

    /// Whether it is still the one that a `vfork` lent.
    pub(crate) fn is_borrowed(&self) -> bool {
        self.is_lodger.get() && self.lent.get().is_some()
    }

    /// From here on it is an empty one, in a host process of its own.
    pub(crate) fn become_own(&self) {
        self.visits.forget();
        self.is_lodger.set(false);
        self.own.is_lost.set(false);
    }

    /// For the current process, which ends. Its host process is about to, so nothing there is unmapped.
    pub(crate) fn give_up(&self) {
        self.is_lodger.set(false);
        self.note_lost();
        local().has_memory.set(false);
        self.unmap(&EVERYTHING);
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
        applies: impl Fn(Inheritance) -> bool,
    ) -> Result<()> {
        for area in self.parts(range).filter(|area| applies(area.traits.inheritance)) {
            if to == Inheritance::Zeroes && (area.file.is_some() || area.sharing != Sharing::Private) {
                return Err(Errno::EINVAL);
            }
            self.record(Area { traits: Traits { inheritance: to, ..area.traits }, ..area })?;
        }
        self.ensure_mapped(range)
    }
}

/// Whether this host process holds the current thread's memory. If not, its addresses are somebody else's.
#[inline]
pub fn is_here() -> bool {
    local().has_memory.get()
}

/// Removes what a new host process has of the memory of the one that it was forked from.
pub(crate) fn clear_host() {
    local().fetched_span.clear();
    host_map(&EVERYTHING, 0, PageSource::Zeroes).expect("the host can unmap");
}

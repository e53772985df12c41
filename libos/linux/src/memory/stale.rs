//! Takes pages and rights from any process's mappings.
//!
//! The table changes at once. Only the host process that holds the memory can change what the host has, so it is left a
//! note, and acts on it when it next takes the lock: before it runs the program or copies to it. One that computes takes
//! the lock at its next tick.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::ops::Range;

use linux_raw_sys::general::PROT_EXEC;

use super::area::{Area, Content};
use super::{AddressSpace, EVERYTHING};
use crate::fs::inode::Inode;
use crate::host::{self, Host};
use crate::platform::PageSource;
use crate::task::Process;
use crate::time::{self, MILLISECOND};
use crate::{kernel, sched};

enum Note {
    /// What was there is kept for as long as the program may be using it.
    Unmap(Range<u64>, Content),
    Protect(Range<u64>, u32),
}

/// What one host process has yet to do.
#[derive(Default)]
pub struct Stale {
    notes: RefCell<Vec<Note>>,
    is_due: Cell<bool>,
    /// How often it has caught up.
    rounds: Cell<u64>,
}

impl Stale {
    #[inline]
    pub fn catch_up(&self) {
        if self.is_due.get() {
            self.follow_notes();
        }
    }

    #[cold]
    fn follow_notes(&self) {
        self.is_due.set(false);
        self.rounds.update(|rounds| rounds + 1);
        self.notes.take().into_iter().for_each(Note::follow);
    }
}

impl Note {
    fn follow(self) {
        let platform = kernel().platform;
        let outcome = match self {
            Self::Unmap(range, content) => {
                platform.map(range, 0, PageSource::Zeroes).inspect_err(|_| core::mem::forget(content))
            }
            Self::Protect(range, rights) => platform.protect(range, rights),
        };
        // The host's count of mappings is used up, and the program would go on with what it must not have.
        if outcome.is_err()
            && let Some(owner) = host::this().owner.borrow().upgrade()
        {
            crate::log!("process {} was killed: it has more mappings than the host's vm.max_map_count", owner.id);
            crate::task::end_process(&owner, crate::task::Ending::Killed(linux_raw_sys::general::SIGKILL));
        }
    }
}

/// An address space, with the host process that holds it.
pub(super) struct Holder {
    host: Rc<Host>,
    owner: Rc<Process>,
}

pub(super) fn holders() -> impl Iterator<Item = Holder> {
    let holder = |host: Rc<Host>| {
        let owner = host.owner.borrow().upgrade()?;
        Some(Holder { host, owner })
    };
    host::all().into_iter().filter_map(holder)
}

impl Holder {
    pub fn space(&self) -> &AddressSpace {
        &self.owner.memory
    }

    pub fn is_this(&self) -> bool {
        self.host.serial == host::this().serial
    }

    /// Copies of the areas of this file that are `wanted`.
    pub fn areas_of(&self, inode: &Inode, mut wanted: impl FnMut(&Area) -> bool) -> Vec<Area> {
        let is_its = |area: &Area| area.inode().is_some_and(|it| core::ptr::eq(&**it, inode));
        self.space().areas.borrow().overlapping(&EVERYTHING).filter(|it| is_its(it) && wanted(it)).cloned().collect()
    }

    /// Makes a part of a file's mapping absent.
    pub fn withdraw(&self, area: Area) {
        _ = self.space().record(area.with(Content::Absent));
        if area.rights & PROT_EXEC != 0 {
            self.space().patches.forget(&area.range);
        }
        // One that is aside runs no program before it has followed the note.
        let kept = if self.host.is_aside.get() { Content::Absent } else { area.content };
        self.leave(Note::Unmap(area.range, kept));
    }

    /// Records an area that keeps its pages, and is no code on the host.
    pub fn restrict(&self, area: Area) {
        self.leave(Note::Protect(area.range.clone(), area.host_rights()));
        _ = self.space().record(area);
    }

    /// So that it gives the memory back to the host soon, though it sleeps.
    pub fn alert(&self) {
        host::alert(&self.host);
    }

    fn leave(&self, note: Note) {
        if self.is_this() {
            return note.follow();
        }
        self.host.stale.notes.borrow_mut().push(note);
        self.host.stale.is_due.set(true);
    }
}

/// Returns when no program can use what has been taken so far.
pub(super) fn wait_for_holders() {
    let is_behind = |host: &Rc<Host>| host.stale.is_due.get() && !host.is_aside.get();
    let behind = host::all().into_iter().filter(is_behind).map(|host| (host.serial, host.stale.rounds.get()));
    for (serial, rounds) in behind.collect::<Vec<_>>() {
        while host::all().iter().any(|host| host.serial == serial && host.stale.rounds.get() == rounds) {
            sched::sleep_uninterruptibly(time::after(MILLISECOND / 2));
        }
    }
}

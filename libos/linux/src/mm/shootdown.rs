//! Takes pages and rights from any process's mappings.
//!
//! The table changes at once. Only the host process that holds the memory can change what the host has, so that part is
//! left to it.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::PROT_EXEC;

use super::area::{Area, Content};
use super::{AddressSpace, Context, EVERYTHING, Process, stale};
use crate::fs::inode::Inode;
use crate::fs::log;
use crate::platform::PageSource;
use crate::sched::vcpu::{self, HostProcess};

enum HostChange {
    /// What was there is kept for as long as the program may be using it.
    Unmap {
        range: Range<u64>,
        with_gaps: Range<u64>,
        content: Content,
    },
    Protect(Range<u64>, u32),
}

impl HostChange {
    fn apply(self, cx: &Context) {
        let outcome = match self {
            Self::Unmap { range, with_gaps, content } => {
                let unmap = |range| stale::map(range, 0, PageSource::Zeroes, cx);
                unmap(with_gaps).or_else(|_| unmap(range)).inspect_err(|_| core::mem::forget(content))
            }
            Self::Protect(range, rights) => stale::protect(range, rights, cx),
        };
        // The host's count of mappings is used up, and the program would go on with what it must not have.
        if outcome.is_err()
            && let Some(owner) = cx.mm().tasks.owner_of(&cx.vcpu().host)
        {
            log!(cx, "process {} was killed: it has more mappings than the host's vm.max_map_count", owner.id());
            owner.kill(cx);
        }
    }
}

/// An address space, with the host process that holds it.
pub(super) struct Holder {
    host: Rc<HostProcess>,
    owner: Rc<dyn Process>,
}

pub(super) fn holders(cx: &Context) -> impl Iterator<Item = Holder> + use<> {
    let tasks = cx.mm().tasks;
    vcpu::hosts(cx).into_iter().filter_map(|host| Some(Holder { owner: tasks.owner_of(&host)?, host }))
}

impl Holder {
    pub fn space(&self) -> &AddressSpace {
        self.owner.memory()
    }

    pub fn is_this(&self, cx: &Context) -> bool {
        self.host.is_this(cx)
    }

    /// Copies of the areas of this file that are `wanted`.
    pub fn areas_of(&self, inode: &Inode, cx: &Context, mut wanted: impl FnMut(&Area) -> bool) -> Vec<Area> {
        let is_its = |area: &Area| area.inode().is_some_and(|it| core::ptr::eq(&**it, inode));
        self.space().areas.read(cx).overlapping(&EVERYTHING).filter(|it| is_its(it) && wanted(it)).cloned().collect()
    }

    /// Makes a part of a file's mapping absent.
    pub fn withdraw(&self, area: Area, cx: &Context) {
        _ = self.space().record(area.with(Content::Absent), cx);
        if area.rights & PROT_EXEC != 0 {
            self.space().patches.forget(&area.range, cx);
        }
        // One that is idle runs no program before it has made the change.
        let content = if self.host.is_idle(cx) { Content::Absent } else { area.content };
        let with_gaps = self.space().footprint.with_gaps(&area.range, cx);
        self.request(HostChange::Unmap { range: area.range, with_gaps, content }, cx);
    }

    /// Records an area that keeps its pages, and is no code on the host.
    pub fn restrict(&self, area: Area, cx: &Context) {
        self.limit_on_host(area.range.clone(), area.host_rights(cx), cx);
        _ = self.space().record(area, cx);
    }

    /// Leaves pages with fewer rights, and not the one to run. The table doesn't change.
    pub fn limit_on_host(&self, range: Range<u64>, rights: u32, cx: &Context) {
        self.request(HostChange::Protect(range, rights), cx);
    }

    /// So that it gives the memory back to the host soon, though it sleeps.
    pub fn alert(&self, cx: &Context) {
        self.host.alert(cx);
    }

    fn request(&self, change: HostChange, cx: &Context) {
        self.host.run(cx, |cx| change.apply(cx));
    }
}

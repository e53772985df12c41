//! Makes every mapping of a file follow its changes: what no longer holds is taken away, and is fetched anew when it is
//! touched. The callers hold the file's content.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::any::Any;
use core::cell::Cell;
use core::ops::Range;

use linux_raw_sys::general::PROT_READ;

use super::area::{Area, Content, hull, overlap, whole_pages};
use super::shootdown::{Holder, holders};
use super::space::protect_without_rewriting;
use super::{AddressSpace, Context, EVERYTHING};
use crate::fs::file::Sharing;
use crate::fs::inode::Inode;
use crate::fs::mapping::Mappings;
use crate::memory::user::UserPtr;
use crate::memory::{PAGE, PAGE_SIZE, Page};
use crate::platform::convert::to_usize;
use crate::sched::order;
use crate::sched::time::{self, MILLISECOND, Nanos};
use crate::sched::wait::Mutex;
use crate::sched::{Lock, vcpu};
use crate::{Result, fs, sched};

/// An inode's part. It errs towards yes, so that a file without mappings needn't look for any.
#[derive(Default)]
pub struct MappedFile {
    may_be_mapped: Cell<bool>,
    /// The offsets among which mappings may have copies.
    copied: Cell<(u64, u64)>,
    pub(super) may_take_stores: Cell<bool>,
    /// Whether code has been run from a shared mapping of it.
    pub(super) is_run_shared: Cell<bool>,
    /// By index, the pages that may hold stores which the file system hasn't been told of, and when each was opened.
    pub(super) unsaved: Lock<BTreeMap<u64, (Page, u64)>>,
    pub(super) saving: Mutex<(), { order::WRITE_BACK }>,
    /// In a host's folder: whether the host has been asked to report changes, and has reported one that is yet to be
    /// followed, and whether a thread sees to that.
    is_watched: Cell<bool>,
    has_changed: Cell<bool>,
    has_follower: Cell<bool>,
}

impl MappedFile {
    pub(super) fn note_mapping(&self) {
        self.may_be_mapped.set(true);
    }

    pub(super) fn note_copy(&self, offsets: &Range<u64>) {
        let (start, end) = self.copied.get();
        let all = hull(&(start..end), offsets);
        self.copied.set((all.start, all.end));
    }

    #[inline]
    fn may_have_copies(&self, offsets: &Range<u64>) -> bool {
        let (start, end) = self.copied.get();
        offsets.start < end && start < offsets.end
    }

    /// `offsets` are whole pages.
    pub(super) fn forget_unsaved(&self, offsets: &Range<u64>, cx: &Context, is_forgotten: impl Fn(u64) -> bool) {
        let indices = offsets.start / PAGE..offsets.end / PAGE;
        self.unsaved.write(cx).extract_if(indices, |_, (_, opened)| is_forgotten(*opened)).for_each(drop);
    }
}

pub(super) fn mapped(inode: &Inode) -> &MappedFile {
    let mappings: &dyn Any = &**inode.mappings.get_or_init(|| Box::new(MappedFile::default()));
    mappings.downcast_ref().expect("only this function makes them")
}

impl Mappings for MappedFile {
    fn note_written(&self, inode: &Inode, bytes: Range<u64>, cx: &mut fs::Context) {
        if self.may_have_copies(&bytes) {
            drop_copies(inode, &bytes, Context::of(cx), |_, _| true);
            vcpu::wait_for_pending(cx);
        }
    }

    /// As on Linux, even private pages that were stored to go with the end of the file.
    fn prepare_truncation(&self, inode: &Inode, size: u64, cx: &mut fs::Context) {
        let cx = Context::of_mut(cx);
        remove(inode, size..u64::MAX, cx, Area::is_on_host);
        self.forget_unsaved(&pages_inside(&(size..u64::MAX)), cx, |_| true);
    }

    fn prepare_hole(&self, inode: &Inode, bytes: Range<u64>, cx: &mut fs::Context) {
        let cx = Context::of_mut(cx);
        remove(inode, bytes.clone(), cx, Area::has_pages);
        self.forget_unsaved(&pages_inside(&bytes), cx, |_| true);
    }

    /// Private copies stay, so a program that runs from the volume needs no turn.
    fn withdraw_shared(&self, inode: &Inode, cx: &mut fs::Context) {
        let cx = Context::of_mut(cx);
        for holder in holders(cx).filter(|_| self.may_be_mapped.get()) {
            let is_shared = |area: &Area| area.has_pages() || area.is_copy() && area.sharing != Sharing::Private;
            holder.areas_of(inode, cx, is_shared).into_iter().for_each(|area| holder.withdraw(area, cx));
        }
        vcpu::wait_for_pending(cx);
        self.unsaved.take();
    }

    fn note_changed_by_host(&self, inode: &Rc<Inode>, cx: &fs::Context) {
        self.has_changed.set(self.is_watched.get());
        if self.has_changed.get() && !self.has_follower.get() {
            let inode = inode.clone();
            self.has_follower.set(sched::spawn(Context::of(cx), move |cx| follow_host(&inode, cx)).is_ok());
        }
    }
}

/// Before a file's pages are fetched. A host that has no watch left to give reports nothing.
pub(super) fn watch(inode: &Inode, cx: &mut Context) {
    if !mapped(inode).is_watched.replace(true) {
        _ = inode.watch_on_host(cx);
    }
}

fn follow_host(inode: &Inode, cx: &mut Context) {
    /// So that the program gets on, though the host never stops writing.
    const PAUSE: Nanos = 10 * MILLISECOND;
    while mapped(inode).has_changed.replace(false) {
        let content = inode.hold_content(cx);
        remove(inode, 0..u64::MAX, cx, Area::has_pages);
        drop(content);
        sched::sleep_uninterruptibly(time::after(PAUSE, cx), cx);
    }
    mapped(inode).has_follower.set(false);
}

fn pages_inside(bytes: &Range<u64>) -> Range<u64> {
    let start = bytes.start.next_multiple_of(PAGE);
    start..(bytes.end & !(PAGE - 1)).max(start)
}

/// Takes from every process its copies of these bytes, and the whole pages among them of the areas that `is_removed`.
fn remove(inode: &Inode, bytes: Range<u64>, cx: &mut Context, is_removed: fn(&Area) -> bool) {
    if !mapped(inode).may_be_mapped.replace(false) {
        return;
    }
    let inside = pages_inside(&bytes);
    drop_copies(inode, &bytes, cx, |_, _| true);
    for holder in holders(cx) {
        let wanted = |area: &Area| {
            mapped(inode).note_mapping();
            is_removed(area) && !area.addresses_of(&inside).is_empty()
        };
        holder
            .areas_of(inode, cx, wanted)
            .iter()
            .for_each(|area| holder.withdraw(area.part(&area.addresses_of(&inside)), cx));
    }
    vcpu::wait_for_pending(cx);
}

/// Takes the copies of these bytes from the areas that are `chosen`.
pub(super) fn drop_copies(inode: &Inode, bytes: &Range<u64>, cx: &Context, chosen: impl Fn(&Holder, &Area) -> bool) {
    if !mapped(inode).may_have_copies(bytes) {
        return;
    }
    let pages = whole_pages(bytes);
    mapped(inode).copied.take();
    for holder in holders(cx) {
        let wanted = |area: &Area| {
            if area.is_copy() {
                mapped(inode).note_copy(&area.offsets());
            }
            area.is_copy() && !overlap(&area.offsets(), &pages).is_empty() && chosen(&holder, area)
        };
        for area in holder.areas_of(inode, cx, wanted) {
            let part = area.part(&area.addresses_of(&pages));
            match area.content {
                Content::Root { start, charged: true } => holder.restrict(part.with(Content::Unverified { start }), cx),
                // A patch of ours may lie across two pages.
                _ if area.may_be_patched() => holder.withdraw(area, cx),
                _ => holder.withdraw(part, cx),
            }
        }
    }
}

/// Whether a mapping can store to the file, or could be given the right to.
pub fn is_mapped_for_stores(inode: &Inode, cx: &Context) -> bool {
    holders(cx).any(|holder| !holder.areas_of(inode, cx, |area| area.sharing == Sharing::Shared).is_empty())
}

impl AddressSpace {
    pub(super) fn verify_against_image(&self, address: u64, cx: &mut Context) -> Result<()> {
        for stored in self.drop_unchanged_pages(address, cx)? {
            self.change(&stored, stored.with(Content::Private), cx)?;
        }
        Ok(())
    }

    /// The host doesn't say which pages of the image the program has stored to, so they are compared with it. Returns
    /// those that differ, for the caller to make private.
    pub(super) fn drop_unchanged_pages(&self, address: u64, cx: &Context) -> Result<Vec<Area>> {
        let (area, mut stored) = (self.part_at(address, &EVERYTHING, cx), Vec::new());
        let Content::Unverified { start } = area.content else { return Ok(stored) };
        protect_without_rewriting(&area.range, PROT_READ, cx)?;
        for address in area.range.clone().step_by(PAGE_SIZE) {
            let page = area.part(&(address..address + PAGE));
            let original = cx.machine().root.get(to_usize(start + page.offsets().start)..).unwrap_or_default();
            let bytes = UserPtr::<u8>::new(address).read_vec(original.len().min(PAGE_SIZE), cx)?;
            if original.starts_with(&bytes) {
                self.empty(&page, cx)?;
            } else {
                stored.push(page);
            }
        }
        Ok(stored)
    }
}

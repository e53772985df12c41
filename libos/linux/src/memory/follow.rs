//! Makes every mapping of a file follow its changes: what no longer holds is taken away, and is fetched anew when it is
//! touched. The callers hold the file's content.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use core::cell::{Cell, RefCell};
use core::ops::Range;

use linux_raw_sys::general::{PROT_EXEC, PROT_READ};

use super::area::{Area, Content, hull, overlap, whole_pages};
use super::stale::{Holder, holders, wait_for_holders};
use super::{AddressSpace, EVERYTHING, PAGE, PAGE_SIZE, Page};
use crate::file::Sharing;
use crate::fs::inode::Inode;
use crate::time::{self, MILLISECOND, Nanos};
use crate::user::UserPtr;
use crate::wait::Mutex;
use crate::{Result, kernel, sched};

/// An inode's part. It errs towards yes, so that a file without mappings needn't look for any.
#[derive(Default)]
pub struct MappedFile {
    may_be_mapped: Cell<bool>,
    /// The offsets among which mappings may have copies.
    copied: Cell<(u64, u64)>,
    pub(super) may_take_stores: Cell<bool>,
    /// By index, the pages that may hold stores which the file system hasn't been told of, and when each was opened.
    pub(super) unsaved: RefCell<BTreeMap<u64, (Page, u64)>>,
    pub(super) saving: Mutex<()>,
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

    /// The host has changed a file in one of its folders, and doesn't say where. It doesn't block.
    pub fn note_changed_by_host(inode: &Rc<Inode>) {
        let mapped = &inode.mapped;
        mapped.has_changed.set(mapped.is_watched.get());
        if mapped.has_changed.get() && !mapped.has_follower.get() {
            let inode = inode.clone();
            mapped.has_follower.set(sched::spawn(move || follow_host(&inode)).is_ok());
        }
    }

    /// `offsets` are whole pages.
    pub(super) fn forget_unsaved(&self, offsets: &Range<u64>, is_forgotten: impl Fn(u64) -> bool) {
        let indices = offsets.start / PAGE..offsets.end / PAGE;
        self.unsaved.borrow_mut().extract_if(indices, |_, (_, opened)| is_forgotten(*opened)).for_each(drop);
    }
}

/// These bytes have been written by a call.
#[inline]
pub fn note_written(inode: &Inode, bytes: Range<u64>) {
    if inode.mapped.may_have_copies(&bytes) {
        drop_copies(inode, &bytes, |_| true);
        wait_for_holders();
    }
}

/// Before a file's pages are fetched. A host that has no watch left to give reports nothing.
pub(super) fn watch(inode: &Inode) {
    if !inode.mapped.is_watched.replace(true) {
        _ = inode.watch_on_host();
    }
}

fn follow_host(inode: &Inode) {
    /// So that the program gets on, though the host never stops writing.
    const PAUSE: Nanos = 10 * MILLISECOND;
    while inode.mapped.has_changed.replace(false) {
        let content = inode.hold_content();
        remove(inode, 0..u64::MAX, Area::has_pages);
        drop(content);
        sched::sleep_uninterruptibly(time::after(PAUSE));
    }
    inode.mapped.has_follower.set(false);
}

/// Before the size changes. As on Linux, even private pages that were stored to go with the end of the file.
pub fn prepare_truncation(inode: &Inode, size: u64) {
    remove(inode, size..u64::MAX, Area::is_on_host);
    inode.mapped.forget_unsaved(&pages_inside(&(size..u64::MAX)), |_| true);
}

/// Before a hole is punched.
pub fn note_hole(inode: &Inode, bytes: Range<u64>) {
    remove(inode, bytes.clone(), Area::has_pages);
    inode.mapped.forget_unsaved(&pages_inside(&bytes), |_| true);
}

fn pages_inside(bytes: &Range<u64>) -> Range<u64> {
    let start = bytes.start.next_multiple_of(PAGE);
    start..(bytes.end & !(PAGE - 1)).max(start)
}

/// Takes from every process its copies of these bytes, and the whole pages among them of the areas that `is_removed`.
fn remove(inode: &Inode, bytes: Range<u64>, is_removed: fn(&Area) -> bool) {
    if !inode.mapped.may_be_mapped.replace(false) {
        return;
    }
    let inside = pages_inside(&bytes);
    drop_copies(inode, &bytes, |_| true);
    for holder in holders() {
        let wanted = |area: &Area| {
            inode.mapped.note_mapping();
            is_removed(area) && !area.addresses_of(&inside).is_empty()
        };
        holder.areas_of(inode, wanted).iter().for_each(|area| holder.withdraw(area.part(&area.addresses_of(&inside))));
    }
    wait_for_holders();
}

/// Takes the copies of these bytes from the processes that are `chosen`. It doesn't block.
pub(super) fn drop_copies(inode: &Inode, bytes: &Range<u64>, chosen: impl Fn(&Holder) -> bool) {
    if !inode.mapped.may_have_copies(bytes) {
        return;
    }
    let pages = whole_pages(bytes);
    inode.mapped.copied.take();
    for holder in holders() {
        let wanted = |area: &Area| {
            if area.is_copy() {
                inode.mapped.note_copy(&area.offsets());
            }
            area.is_copy() && !overlap(&area.offsets(), &pages).is_empty() && chosen(&holder)
        };
        for area in holder.areas_of(inode, wanted) {
            let part = area.part(&area.addresses_of(&pages));
            match area.content {
                Content::Root { start, charged: true } => holder.restrict(part.with(Content::Doubtful { start })),
                // A patch of ours may lie across two pages.
                _ if area.rights & PROT_EXEC != 0 => holder.withdraw(area),
                _ => holder.withdraw(part),
            }
        }
    }
}

/// Whether a mapping can store to the file, or could be given the right to.
pub fn is_mapped_for_stores(inode: &Inode) -> bool {
    holders().any(|holder| !holder.areas_of(inode, |area| area.sharing == Sharing::Shared).is_empty())
}

impl AddressSpace {
    /// The host doesn't say which pages of the image the program has stored to, so they are compared with it.
    pub(super) fn settle_doubt(&self, address: u64) -> Result<()> {
        let area = self.part_at(address, &EVERYTHING);
        let Content::Doubtful { start } = area.content else { return Ok(()) };
        self.host_protect(&area.range, PROT_READ)?;
        for address in area.range.clone().step_by(PAGE_SIZE) {
            let page = area.part(&(address..address + PAGE));
            let original = kernel().machine.root.get((start + page.offsets().start) as usize..).unwrap_or_default();
            let bytes = UserPtr::<u8>::new(address).read_vec(original.len().min(PAGE_SIZE))?;
            if original.starts_with(&bytes) {
                self.empty(&page)
            } else {
                self.change(&page, page.with(Content::Private))
            }?;
        }
        Ok(())
    }
}

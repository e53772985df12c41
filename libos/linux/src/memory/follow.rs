//! Makes every mapping of a file follow its changes: what no longer holds is taken away, and is fetched anew when it is
//! touched. The callers hold the file's content.

use alloc::collections::BTreeMap;
use core::cell::{Cell, RefCell};
use core::ops::Range;

use linux_raw_sys::general::{PROT_EXEC, PROT_READ};

use super::area::{Area, Content, hull, overlap, whole_pages};
use super::stale::{Holder, holders, wait_for_holders};
use super::{AddressSpace, EVERYTHING, PAGE, PAGE_SIZE, Page};
use crate::file::Sharing;
use crate::fs::inode::Inode;
use crate::user::UserPtr;
use crate::wait::Mutex;
use crate::{Result, kernel};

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

/// Before the size changes. As on Linux, even private pages that were stored to go with the end of the file.
pub fn prepare_truncation(inode: &Inode, size: u64) {
    remove(inode, size..u64::MAX, Area::is_on_host);
}

/// Before a hole is punched.
pub fn note_hole(inode: &Inode, bytes: Range<u64>) {
    remove(inode, bytes, |area| matches!(area.content, Content::Pages { .. }));
}

/// The bytes are about to become zeroes, or to go.
fn remove(inode: &Inode, bytes: Range<u64>, is_removed: fn(&Area) -> bool) {
    if !inode.mapped.may_be_mapped.replace(false) {
        return;
    }
    let start = bytes.start.next_multiple_of(PAGE);
    let inside = start..(bytes.end & !(PAGE - 1)).max(start);
    drop_copies(inode, &bytes, |_| true);
    for holder in holders() {
        let wanted = |area: &Area| {
            inode.mapped.note_mapping();
            is_removed(area) && !area.addresses_of(&inside).is_empty()
        };
        holder.areas_of(inode, wanted).iter().for_each(|area| holder.withdraw(area.part(&area.addresses_of(&inside))));
    }
    wait_for_holders();
    inode.mapped.forget_unsaved(&inside, |_| true);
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

//! Fetches the pages of mapped files when they are touched.
//!
//! What a file still has in the root image is mapped from there. Otherwise a shared mapping gets the file's own pages,
//! and a private one gets a copy, as does one that is run: code never has a second address.
//! [`super::coherence`] keeps copies true.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};

use super::area::{Area, Content, hull, overlap};
use super::coherence::mapped;
use super::fault::{LARGEST_GRANT, page_of};
use super::footprint::with_oom_killer;
use super::grant::{BLOCK, is_far_from_limit};
use super::publish::{self, publish};
use super::space::{host_map, length_of};
use super::{AddressSpace, Context, EVERYTHING, READ_WRITE, code, coherence, evict, writeback};
use crate::fs::file::Sharing;
use crate::fs::filesystem::Loan;
use crate::fs::inode::Inode;
use crate::memory::user::{Source, UserPtr};
use crate::memory::{Access, PAGE, PAGE_SIZE, Page, available, limit};
use crate::platform::convert::to_usize;
use crate::platform::{PageSource, arch};
use crate::sched::usage;
use crate::{Errno, Result};

/// A private mapping of the image up to this size, such as a program's data, is charged as soon as it is writable,
/// which saves a trap for each page. A larger one, or any but the smallest near the limit, is charged as it is stored to.
const WRITABLE_AT_ONCE: u64 = 16 << 20;
/// More memory than files leave alone.
const NEARLY_NONE: usize = 1 << 20;

/// For an area that is mapped from the root image, in which its file begins at `start`.
pub(super) fn root_content(area: &Area, start: u64, cx: &Context) -> Content {
    let is_small = area.len() <= WRITABLE_AT_ONCE && is_far_from_limit(area.len(), cx)
        || area.len() <= BLOCK.min(available(cx) as u64);
    Content::Root { start, charged: area.rights & PROT_WRITE != 0 && area.sharing == Sharing::Private && is_small }
}

/// The most that is fetched at a time.
pub(super) fn largest_window(cx: &Context) -> u64 {
    (limit(cx) as u64 / 64).next_multiple_of(PAGE).clamp(BLOCK, LARGEST_GRANT)
}

/// The file's own pages at these offsets.
pub(super) fn shared_pages(inode: &Inode, offsets: &Range<u64>, cx: &mut Context) -> Result<Vec<Page>> {
    let pages = inode.filesystem().share(inode.ino, offsets.start / PAGE..offsets.end / PAGE, cx);
    // A file in memory has one answer for a full file system and for a full guest.
    pages.map_err(|it| if it == Errno::ENOSPC && available(cx) < NEARLY_NONE { Errno::ENOMEM } else { it })
}

/// Code that is scanned may have to be rewritten, which takes the bytes around it. So it comes in one piece.
fn comes_whole(area: &Area, cx: &Context) -> bool {
    area.may_be_patched() && cx.machine().scans_code
}

impl AddressSpace {
    /// For a new area. Only the image, which costs nothing, and code that may be rewritten are mapped at once.
    pub(super) fn begin_file(&self, area: &Area, cx: &mut Context) -> Result<()> {
        let inode = area.inode().ok_or(Errno::ENODEV)?;
        mapped(inode).note_mapping();
        if let Some((start, length)) = inode.image_run(area.offsets().start, cx) {
            self.map_root(&area.part(&(area.range.start..area.range.start.saturating_add(length))), start, cx)?;
            if area.sharing != Sharing::Shared && inode.filesystem().image_offset(inode.ino, cx).is_some() {
                return Ok(());
            }
        }
        cx.memory().fetched_span.extend(&area.range);
        let fetch = |cx: &mut Context| self.touch(&area.range, cx, |_| Some(Access::Read));
        match if comes_whole(area, cx) { with_oom_killer(cx, fetch) } else { Ok(()) } {
            Err(super::Fault::OutOfMemory) => Err(Errno::ENOMEM),
            _ => Ok(()),
        }
    }

    fn map_root(&self, area: &Area, start: u64, cx: &mut Context) -> Result<()> {
        let new = area.with(root_content(area, start, cx));
        let rights = new.host_rights(cx);
        let data_rights = if rights & PROT_EXEC != 0 { PROT_READ } else { rights };
        let is_code = rights != data_rights && cx.has_memory();
        area.inode().inspect(|inode| mapped(inode).note_copy(&area.offsets()));
        self.record(new, cx)?;
        host_map(&area.range, data_rights, PageSource::Root(start + area.offsets().start), cx)
            .and_then(|()| if is_code { code::make_image_executable(self, &area.range, rights, cx) } else { Ok(()) })
            .inspect_err(|_| self.abandon(area, cx))
    }

    /// After a failure on the way to mapping it.
    fn abandon(&self, area: &Area, cx: &Context) {
        _ = host_map(&area.range, 0, PageSource::Zeroes, cx);
        _ = self.record(area.with(Content::Absent), cx);
    }

    /// The addresses to deal with at a fault in the first of `pages`, which is `page`. Faults in a row get ever more.
    pub(super) fn window(&self, page: &Area, pages: &Range<u64>, cx: &Context) -> Range<u64> {
        let (address, least) = (page.range.start, self.least_grant(cx).max(BLOCK));
        let before = (page.offsets().start % least).min(address);
        let around = address - before..address - before + least;
        let ahead = length_of(pages).max(2 * self.recency.length_before(address, cx)).min(largest_window(cx));
        hull(&around, &(address..address + ahead))
    }

    /// What lies in `window` of the area at `page`, if that is still as `page` was before we blocked.
    pub(super) fn still(&self, page: &Area, window: &Range<u64>, cx: &Context) -> Option<Area> {
        let now = self.parts(&page.range).next()?;
        let ((file, offset), (old_file, old_offset)) = now.file.as_ref().zip(page.file.as_ref())?;
        let is_same = Rc::ptr_eq(file, old_file)
            && (offset, now.rights, now.sharing) == (old_offset, page.rights, page.sharing)
            && now.content == page.content;
        is_same.then(|| self.part_at(page.range.start, window, cx))
    }

    /// For `page`, which is absent and the first of `pages`. After `Ok` the caller looks at the table again.
    pub(super) fn fetch(&self, page: Area, pages: &Range<u64>, access: Access, cx: &mut Context) -> Result<()> {
        let inode = page.inode().ok_or(Errno::ENODEV)?;
        cx.memory().fetched_span.extend(&page.range);
        coherence::watch(inode, cx);
        let _content = inode.hold_content(cx);
        let size = inode.size(cx)?;
        let in_file = size.checked_sub(page.offsets().start).filter(|left| *left != 0).ok_or(Errno::ENXIO)?;
        let in_file = 0..page.range.start.saturating_add(in_file.next_multiple_of(PAGE));
        if page.traits.is_shmem {
            return usage::count_fault(cx, |cx| {
                self.fetch_shmem(inode, &page, pages, size, cx).or_else(|_| {
                    // It may be the host's count of mappings that is used up.
                    if available(cx) > NEARLY_NONE {
                        evict::unmap_all(cx);
                    }
                    self.fetch_shmem(inode, &page, &page.range, size, cx)
                })
            });
        }
        let is_shared = page.sharing != Sharing::Private;
        if !(is_shared && access == Access::Write)
            && let Some((start, length)) = inode.image_run(page.offsets().start, cx)
        {
            let run = page.range.start..page.range.start.saturating_add(length);
            return self.still(&page, &run, cx).map_or(Ok(()), |area| self.map_root(&area, start, cx));
        }
        let is_run = is_shared && access == Access::Execute;
        mapped(inode).is_run_shared.update(|before| before || is_run);
        let wanted = match page.sharing {
            _ if comes_whole(&page, cx) => EVERYTHING,
            // A JIT writes the pages around it through another mapping.
            Sharing::Shared if is_run => page.range.clone(),
            _ => self.window(&page, pages, cx),
        };
        let fetch = |window: &Range<u64>, cx: &mut Context| {
            let Some(area) = self.still(&page, window, cx) else { return Ok(()) };
            evict::make_room(area.len(), cx);
            self.recency.note(&area.range, cx);
            if is_shared && !is_run { self.share(inode, &page, &area, cx) } else { self.copy(inode, &page, &area, cx) }
        };
        match usage::count_fault(cx, |cx| fetch(&overlap(&wanted, &in_file), cx)) {
            Err(error) if !comes_whole(&page, cx) => {
                // It may be the host's count of mappings that is used up.
                if error == Errno::ENOMEM {
                    evict::unmap_all(cx);
                }
                fetch(&page.range, cx)
            }
            outcome => outcome,
        }
    }

    pub(super) fn is_unchanged(&self, page: &Area, area: &Area, cx: &Context) -> bool {
        self.still(page, &area.range, cx).is_some_and(|now| now.range == area.range)
    }

    fn share(&self, inode: &Inode, page: &Area, area: &Area, cx: &mut Context) -> Result<()> {
        let pages = shared_pages(inode, &area.offsets(), cx)?;
        if !self.is_unchanged(page, area, cx) {
            return Ok(());
        }
        let content = Content::Pages { pages: pages.clone(), takes_stores: false };
        self.map_pages(self.part_at(page.range.start, &area.range, cx).with(content), &pages, cx)
    }

    fn copy(&self, inode: &Inode, page: &Area, area: &Area, cx: &mut Context) -> Result<()> {
        let (offsets, mut loans, mut done) = (area.offsets(), Vec::<Loan>::new(), 0);
        // So the next store through a shared mapping faults, and takes this copy away again.
        writeback::stop(inode, &offsets, cx);
        while done < area.len() {
            let loan = inode.filesystem().lend(inode.ino, offsets.start + done, to_usize(area.len() - done), cx)?;
            if loan.bytes().is_empty() {
                break;
            }
            done += loan.bytes().len() as u64;
            loans.push(loan);
        }
        // The host has cut a file in one of its folders short.
        if offsets.start + done <= page.offsets().start {
            return Err(Errno::ENXIO);
        } else if !self.is_unchanged(page, area, cx) {
            return Ok(());
        }
        let fetched = area.range.start..area.range.start + done.next_multiple_of(PAGE);
        let area = self.part_at(page.range.start, &fetched, cx).with(Content::Copy);
        mapped(inode).note_copy(&offsets);
        self.record(area.clone(), cx)?;
        if publish::is_needed(cx) {
            return self.copy_among_threads(inode, &area, &loans, cx);
        }
        host_map(&area.range, READ_WRITE, PageSource::Zeroes, cx).inspect_err(|_| self.abandon(&area, cx))?;
        let mut to = area.range.start;
        for bytes in loans.iter().map(Loan::bytes).filter(|_| cx.has_memory()) {
            // SAFETY: the destination is the program's, and has just been mapped.
            unsafe { arch::copy_or_fault(to, bytes.as_ptr() as u64, bytes.len()) };
            to += bytes.len() as u64;
        }
        self.host_protect(&area.range, area.host_rights(cx), cx).inspect_err(|_| self.abandon(&area, cx))
    }

    /// The end of [`Self::copy`], while other threads may touch the area.
    fn copy_among_threads(&self, inode: &Inode, area: &Area, loans: &[Loan], cx: &mut Context) -> Result<()> {
        let bytes = || loans.iter().map(Loan::bytes);
        let stored =
            Source::gather(bytes(), |from| publish(&area.range, PROT_READ, area.rights, cx, |to| _ = from.read(to)))
                .inspect_err(|_| self.abandon(area, cx))?;
        if area.sharing == Sharing::Shared && !stored.is_empty() {
            return self.pass_on_stores(inode, area, bytes().flatten().copied(), cx);
        }
        for &address in &stored {
            self.record_unchecked(area.part(&page_of(address)).with(Content::Private), cx);
        }
        for part in self.parts(&area.range).filter(Area::has_private_pages) {
            let rights = part.host_rights(cx);
            if rights != PROT_READ {
                self.host_protect(&part.range, rights, cx).inspect_err(|_| self.abandon(area, cx))?;
            }
        }
        Ok(())
    }

    /// For the copy of one shared page, which has been stored to since it had the `original` bytes.
    fn pass_on_stores(
        &self,
        inode: &Inode,
        copy: &Area,
        original: impl Iterator<Item = u8>,
        cx: &mut Context,
    ) -> Result<()> {
        let now = UserPtr::<u8>::new(copy.range.start).read_vec(PAGE_SIZE, cx)?;
        let stores: Vec<_> = now.into_iter().zip(original).enumerate().filter(|(_, (new, old))| new != old).collect();
        self.empty(copy, cx)?;
        let pages = shared_pages(inode, &copy.offsets(), cx)?;
        for (at, (byte, _)) in stores {
            pages[0].write(at..at + 1, &mut Source::slice(&[byte]))?;
        }
        let Some(page) = self.still(&copy.with(Content::Absent), &copy.range, cx) else { return Ok(()) };
        let page = page.with(Content::Pages { pages: pages.clone(), takes_stores: false });
        self.map_pages(page.clone(), &pages, cx)?;
        self.allow_store_in_copy(&page, &page.range, cx)
    }

    /// Before code in the range is read to be patched.
    pub fn fetch_code(&self, range: &Range<u64>, cx: &mut Context) {
        _ = self.touch(range, cx, |area| (area.file.is_some() && area.rights & PROT_EXEC != 0).then_some(Access::Read));
    }
}

//! Page faults that are ours to resolve.

use core::ops::Range;

use linux_raw_sys::general::{PROT_EXEC, PROT_WRITE};

use super::area::{Area, Content, overlap, whole_pages};
use super::footprint::with_oom_killer;
use super::{AddressSpace, Context, stale, writeback};
use crate::fs::file::Sharing;
use crate::memory::{Access, PAGE, available};
use crate::platform::convert::to_usize;
use crate::{Errno, memory};

pub(super) const LARGEST_GRANT: u64 = 2 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    Unmapped,
    Forbidden,
    /// The page lies beyond the file's end, can't be read, or has no room in the file system.
    PastEndOfFile,
    OutOfMemory,
}

impl From<Errno> for Fault {
    fn from(error: Errno) -> Self {
        match error {
            Errno::ENOMEM => Self::OutOfMemory,
            Errno::EACCES => Self::Forbidden,
            _ => Self::PastEndOfFile,
        }
    }
}

pub(super) fn page_of(address: u64) -> Range<u64> {
    whole_pages(&(address..address.saturating_add(1)))
}

/// Whether the access needs the process to be given the page.
fn needs_grant(page: &Area, access: Access) -> bool {
    match page.content {
        Content::Reserved | Content::Zeroes => true,
        Content::Private | Content::Root { .. } => page.cow.is_some() && access == Access::Write,
        _ => false,
    }
}

/// The access that gives a page its memory, for `mlock` and `MAP_POPULATE`.
pub(super) fn access_to_populate(area: &Area) -> Access {
    let is_untouched = matches!(area.content, Content::Reserved | Content::Zeroes);
    if is_untouched && area.rights & PROT_WRITE != 0 { Access::Write } else { Access::Read }
}

impl AddressSpace {
    /// After `Ok`, the access is worth another try. After [`Fault::OutOfMemory`], the process has been told to end.
    pub fn resolve_fault(&self, address: u64, access: Access, cx: &mut Context) -> Result<(), Fault> {
        let outcome = with_oom_killer(cx, |cx| self.resolve(&page_of(address), access, cx));
        self.unless_stale(outcome, address, access, cx)
    }

    /// The last step of each fault.
    fn unless_stale(
        &self,
        outcome: Result<(), Fault>,
        address: u64,
        access: Access,
        cx: &Context,
    ) -> Result<(), Fault> {
        let is_allowed = outcome == Err(Fault::Forbidden) && self.lets_through(address, access, cx);
        let is_stale = is_allowed && stale::is_stale(address, access, cx);
        stale::note_resolved(cx);
        if is_stale { Ok(()) } else { outcome }
    }

    /// Whether the access needs no fault, as far as the table knows.
    pub fn lets_through(&self, address: u64, access: Access, cx: &Context) -> bool {
        self.areas.read(cx).at(address).is_some_and(|area| access.is_allowed_by(area.host_rights(cx)))
    }

    /// The same for a copy of ours, which was to go on to the end of `rest`. It can't block, so a page that a file must
    /// be asked for is left for another attempt at the call.
    pub fn resolve_copy_fault(&self, rest: Range<u64>, access: Access, cx: &Context) -> Result<(), Fault> {
        loop {
            let outcome = self.resolve_without_blocking(&whole_pages(&rest), access, cx);
            if outcome != Err(Fault::OutOfMemory) || !cx.mm().tasks.kill_for_memory(cx) {
                return self.unless_stale(outcome, rest.start, access, cx);
            }
        }
    }

    /// The page at the address, unless the host lets the access through already.
    fn faulting_page(&self, address: u64, access: Access, cx: &Context) -> Result<Option<Area>, Fault> {
        loop {
            let Some(page) = self.parts(&page_of(address)).next() else {
                self.grow_stack(address, cx)?;
                continue;
            };
            if !access.is_allowed_by(page.rights) {
                return Err(Fault::Forbidden);
            }
            return Ok((!access.is_allowed_by(page.host_rights(cx))).then_some(page));
        }
    }

    /// Lets the access through at the first of these pages, and at others as far as that comes cheap.
    pub(super) fn resolve(&self, pages: &Range<u64>, access: Access, cx: &mut Context) -> Result<(), Fault> {
        let (address, mut outcome) = (pages.start, Err(Fault::Forbidden));
        while let Some(page) = self.faulting_page(address, access, cx)? {
            match page.content {
                _ if needs_grant(&page, access) => match self.grant(pages, access, cx) {
                    Err(_) if writeback::has_unsaved(cx) => {
                        writeback::save_all(cx);
                        memory::ensure_room(to_usize(PAGE), cx)?;
                    }
                    granted => granted.or(Err(Fault::OutOfMemory))?,
                },
                Content::Unverified { .. } => self.verify_against_image(address, cx)?,
                Content::Absent => self.fetch(page, pages, access, cx)?,
                Content::Shmem => break,
                Content::Pages { .. } if access == Access::Execute && page.file.is_none() => break,
                Content::Pages { .. } if access == Access::Execute => self.empty(&page, cx)?,
                _ if access == Access::Execute => self.flip(&page, Content::Code, cx)?,
                Content::Pages { .. } => self.prepare_store(page, pages, cx)?,
                _ => self.prepare_first_store(&page, pages, cx)?,
            }
            outcome = Ok(());
        }
        outcome
    }

    fn resolve_without_blocking(&self, pages: &Range<u64>, access: Access, cx: &Context) -> Result<(), Fault> {
        let (address, mut outcome) = (pages.start, Err(Fault::Forbidden));
        while let Some(page) = self.faulting_page(address, access, cx)? {
            match page.content {
                _ if needs_grant(&page, access) => self.grant(pages, access, cx).or(Err(Fault::OutOfMemory))?,
                Content::Unverified { .. } if page.rights & PROT_EXEC == 0 => {
                    for stored in self.drop_unchanged_pages(address, cx)? {
                        self.change_without_rewriting(&stored, stored.with(Content::Private), cx)?;
                    }
                }
                // Code may have to be rewritten first, which reads its file.
                Content::Absent | Content::Unverified { .. } => {
                    self.note_miss(address, access, cx);
                    return Err(Fault::PastEndOfFile);
                }
                Content::Pages { .. } => self.allow_store_in_copy(&page, pages, cx)?,
                _ => self.prepare_first_store(&page, pages, cx)?,
            }
            outcome = Ok(());
        }
        outcome
    }

    /// A store makes a private page the process's own. A shared one must be the file's own.
    fn prepare_first_store(&self, page: &Area, pages: &Range<u64>, cx: &Context) -> crate::Result<()> {
        if page.sharing != Sharing::Private {
            return self.empty(&self.part_at(page.range.start, &self.window(page, pages, cx), cx), cx);
        }
        let area = self.part_at(page.range.start, pages, cx);
        match area.content {
            Content::Code => self.flip(&area, Content::Private, cx),
            _ => self.change_without_rewriting(&area, area.with(Content::Private), cx),
        }
    }

    /// What lies in `range` of the area that holds the address.
    pub(super) fn part_at(&self, address: u64, range: &Range<u64>, cx: &Context) -> Area {
        self.areas.read(cx).at(address).expect("the caller has seen it").part(range)
    }

    /// Touches each page of the range that `access_for` has an access for, and stops at the first that fails.
    pub(super) fn touch(
        &self,
        range: &Range<u64>,
        cx: &mut Context,
        access_for: impl Fn(&Area) -> Option<Access>,
    ) -> Result<(), Fault> {
        let mut rest = whole_pages(range);
        loop {
            let areas = self.areas.read(cx);
            let lacks = |area: &Area| access_for(area).filter(|access| !access.is_allowed_by(area.host_rights(cx)));
            let next = areas.overlapping(&rest).find_map(|area| Some((overlap(&area.range, &rest), lacks(area)?)));
            drop(areas);
            let Some((pages, access)) = next else { return Ok(()) };
            self.resolve(&pages, access, cx)?;
            rest.start = pages.start + PAGE;
        }
    }

    /// `MADV_POPULATE_READ` and `MADV_POPULATE_WRITE`.
    pub fn populate(&self, range: &Range<u64>, access: Access, cx: &mut Context) -> crate::Result<()> {
        self.touch(range, cx, |_| Some(access)).map_err(|fault| match fault {
            Fault::Forbidden => Errno::EINVAL,
            Fault::PastEndOfFile => Errno::EFAULT,
            Fault::Unmapped | Fault::OutOfMemory => Errno::ENOMEM,
        })?;
        self.ensure_mapped(range, cx)
    }

    /// `MAP_POPULATE`, which never fails. It leaves half of the free memory alone.
    pub fn populate_if_room(&self, range: &Range<u64>, cx: &mut Context) {
        let range = range.start..range.end.min(range.start.saturating_add(available(cx) as u64 / 2));
        _ = self.touch(&range, cx, |area| (area.rights != 0).then(|| access_to_populate(area)));
    }
}

//! Page faults that are ours to mend.

use core::ops::Range;

use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};

use super::area::{Area, Content, overlap, whole_pages};
use super::footprint::at_any_cost;
use super::{AddressSpace, PAGE, available, limit, stores};
use crate::Errno;
use crate::file::Sharing;

pub(super) const LARGEST_GRANT: u64 = 2 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    Execute,
}

impl Access {
    pub fn of_page_fault(error_code: u64) -> Self {
        match error_code {
            _ if error_code & 16 != 0 => Self::Execute,
            _ if error_code & 2 != 0 => Self::Write,
            _ => Self::Read,
        }
    }

    pub(super) fn is_allowed_by(self, rights: u32) -> bool {
        let enough = match self {
            Self::Read => PROT_READ | PROT_WRITE | PROT_EXEC,
            Self::Write => PROT_WRITE,
            Self::Execute => PROT_EXEC,
        };
        rights & enough != 0
    }
}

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

/// It grows with the limit, so that scattered touches can't use up the host's count of mappings.
pub(super) fn least_grant() -> u64 {
    (limit() as u64 / 16384).next_power_of_two().clamp(64 << 10, LARGEST_GRANT)
}

pub(super) fn page_of(address: u64) -> Range<u64> {
    whole_pages(&(address..address.saturating_add(1)))
}

impl AddressSpace {
    /// After `Ok`, the access is worth another try. After [`Fault::OutOfMemory`], the process has been told to end.
    pub fn resolve_fault(&self, address: u64, access: Access) -> Result<(), Fault> {
        if access == Access::Execute && self.areas.borrow().at(address).is_some_and(Area::emulates_code) {
            return self.run_trampoline();
        }
        at_any_cost(|| self.mend(&page_of(address), access, true))
    }

    /// The same for a copy of ours, which was to go on to the end of `rest`. It can't block, so a page that a file must
    /// be asked for is left to [`super::serve_call`].
    pub fn resolve_copy_fault(&self, rest: Range<u64>, access: Access) -> Result<(), Fault> {
        at_any_cost(|| self.mend(&whole_pages(&rest), access, false))
    }

    /// Lets the access through at the first of these pages, and at others as far as that comes cheap.
    pub(super) fn mend(&self, pages: &Range<u64>, access: Access, may_block: bool) -> Result<(), Fault> {
        let (address, mut outcome) = (pages.start, Err(Fault::Forbidden));
        loop {
            let Some(page) = self.parts(&page_of(address)).next() else {
                self.grow_stack(address)?;
                continue;
            };
            let is_private = page.sharing == Sharing::Private;
            match page.content {
                _ if !access.is_allowed_by(page.rights) => return Err(Fault::Forbidden),
                _ if access.is_allowed_by(page.host_rights()) || page.is_on_host() && page.emulates_code() => {
                    return outcome;
                }
                Content::Reserved => match self.grant(address) {
                    Err(_) if may_block && stores::has_unsaved() => {
                        stores::save_all();
                        super::ensure_room(PAGE as usize)?;
                    }
                    granted => granted.or(Err(Fault::OutOfMemory))?,
                },
                Content::Doubtful { .. } => self.settle_doubt(address)?,
                Content::Absent if may_block => self.fetch(page, pages, access)?,
                Content::Absent => {
                    self.note_miss(address, access);
                    return Err(Fault::PastEndOfFile);
                }
                Content::Pages { .. } if may_block => self.prepare_store(page, pages)?,
                Content::Pages { .. } => self.allow_store_in_copy(&page, pages)?,
                // A store makes a private page the process's own. A shared one must be the file's own.
                _ if is_private => {
                    let area = self.part_at(address, pages);
                    self.change(&area, area.with(Content::Private))?;
                }
                _ => self.empty(&self.part_at(address, &self.window(&page, pages)))?,
            }
            outcome = Ok(());
        }
    }

    /// What lies in `range` of the area that holds the address.
    pub(super) fn part_at(&self, address: u64, range: &Range<u64>) -> Area {
        self.areas.borrow().at(address).expect("the caller has seen it").part(range)
    }

    /// Gives memory to anonymous pages around the address.
    fn grant(&self, address: u64) -> crate::Result<()> {
        let area = self.part_at(address, &super::EVERYTHING);
        // Memory that is being filled from its start is granted in growing steps.
        let start = (address & !(least_grant() - 1)).max(area.range.start);
        let behind = self.areas.borrow().at(start - 1).filter(|it| it.content == Content::Private).map_or(0, Area::len);
        let step = (behind / 4).min(available() as u64 / 8).min(LARGEST_GRANT);
        let end = (address + 1).max(start + step).next_multiple_of(least_grant());
        self.commit(area.part(&(start..end))).or_else(|_| self.commit(area.part(&page_of(address))))
    }

    /// Touches each page of the range that `access_for` has an access for, and stops at the first that fails.
    pub(super) fn touch(&self, range: &Range<u64>, access_for: impl Fn(&Area) -> Option<Access>) -> Result<(), Fault> {
        let mut rest = whole_pages(range);
        loop {
            let areas = self.areas.borrow();
            let lacks = |area: &Area| access_for(area).filter(|access| !access.is_allowed_by(area.host_rights()));
            let next = areas.overlapping(&rest).find_map(|area| Some((overlap(&area.range, &rest), lacks(area)?)));
            drop(areas);
            let Some((pages, access)) = next else { return Ok(()) };
            self.mend(&pages, access, true)?;
            rest.start = pages.start + PAGE;
        }
    }

    /// `MADV_POPULATE_READ` and `MADV_POPULATE_WRITE`.
    pub fn populate(&self, range: &Range<u64>, access: Access) -> crate::Result<()> {
        self.touch(range, |_| Some(access)).map_err(|fault| match fault {
            Fault::Forbidden => Errno::EINVAL,
            Fault::PastEndOfFile => Errno::EFAULT,
            Fault::Unmapped | Fault::OutOfMemory => Errno::ENOMEM,
        })?;
        self.ensure_mapped(range)
    }

    /// `MAP_POPULATE`, which never fails. It leaves half of the free memory alone.
    pub fn populate_if_room(&self, range: &Range<u64>) {
        let range = range.start..range.end.min(range.start + available() as u64 / 2);
        _ = self.touch(&range, |area| (area.rights != 0).then_some(Access::Read));
    }
}

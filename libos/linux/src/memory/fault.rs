//! Page faults that are ours to mend: the first touch of anonymous memory, and of a part that a mapped file has gained.

use core::ops::Range;

use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE, SIGKILL};

use super::area::{Area, Content};
use super::space::PAGES_AT_ONCE;
use super::{AddressSpace, Commit, PAGE, available, limit};
use crate::file::{Backing, Sharing};
use crate::{Errno, log, task};

const LARGEST_GRANT: u64 = 2 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    Execute,
    /// Ours, during a call. The subsystem that is copying can't be asked for pages.
    Copy,
}

impl Access {
    pub fn of_page_fault(error_code: u64) -> Self {
        match error_code {
            _ if error_code & 16 != 0 => Self::Execute,
            _ if error_code & 2 != 0 => Self::Write,
            _ => Self::Read,
        }
    }

    fn needs_one_of(self) -> u32 {
        match self {
            Self::Read | Self::Copy => PROT_READ | PROT_WRITE | PROT_EXEC,
            Self::Write => PROT_WRITE,
            Self::Execute => PROT_EXEC,
        }
    }
}

pub enum Fault {
    Unmapped,
    Forbidden,
    PastEndOfFile,
    /// The process has been told to end.
    OutOfMemory,
}

/// It grows with the limit, so that scattered touches can't use up the host's count of mappings.
pub(super) fn least_grant() -> u64 {
    (limit() as u64 / 16384).next_power_of_two().clamp(64 << 10, LARGEST_GRANT)
}

fn out_of_memory() -> Fault {
    let name = task::thread().name.borrow().clone();
    log!("{} was killed: the guest's {} MiB of memory are used up; raise --mem", name.escape_ascii(), limit() >> 20);
    task::end_process(&task::process(), task::Ending::Killed(SIGKILL));
    Fault::OutOfMemory
}

impl AddressSpace {
    /// After `Ok`, the access is worth another try.
    pub fn resolve_fault(&self, address: u64, access: Access) -> Result<(), Fault> {
        let areas = self.areas.borrow();
        let area = areas.at(address).ok_or(Fault::Unmapped)?;
        if area.is_on_host() || area.rights & access.needs_one_of() == 0 {
            return Err(Fault::Forbidden);
        }
        let area = area.clone();
        // Memory that is being filled from its start is granted in growing steps.
        let start = (address & !(least_grant() - 1)).max(area.range.start);
        let behind = areas.at(start - 1).filter(|it| it.content == Content::Private).map_or(0, Area::len);
        drop(areas);
        if area.content == Content::PastEnd {
            if access == Access::Copy {
                self.missed.set(Some(address));
                return Err(Fault::PastEndOfFile);
            }
            return self.ask_file_again(area.part(&(address & !(PAGE - 1)..area.range.end)), address);
        }
        let step = (behind / 4).min(available() as u64 / 8).min(LARGEST_GRANT);
        let end = (address + 1).max(start + step).next_multiple_of(least_grant());
        let page = address & !(PAGE - 1);
        self.commit(area.part(&(start..end)))
            .or_else(|_| self.commit(area.part(&(page..page + PAGE))))
            .map_err(|_| out_of_memory())
    }

    /// After a call has failed with `EFAULT`: fetches the page that it missed, and says whether to try again.
    pub fn fetch_missed(&self) -> bool {
        let Some(address) = self.missed.take() else { return false };
        let end = self.areas.borrow().at(address).map_or(address, |area| area.range.end);
        self.fetch_ahead(&(address..end));
        self.resolve_fault(address, Access::Read).is_ok() || self.is_resident(address)
    }

    /// Maps a file's pages before they are touched, as far as memory is plentiful, so that calls seldom miss one.
    pub(super) fn fetch_ahead(&self, range: &Range<u64>) {
        let end = range.end.min(range.start + (available() as u64 / 4).min(8 << 20));
        let mut address = range.start;
        let is_plentiful = || available() as u64 >= 8 * PAGES_AT_ONCE;
        while address < end
            && (self.is_resident(address) || is_plentiful() && self.resolve_fault(address, Access::Read).is_ok())
        {
            address = self.areas.borrow().at(address).map_or(end, |area| area.range.end);
        }
    }

    fn ask_file_again(&self, area: Area, address: u64) -> Result<(), Fault> {
        let is_live = area.sharing != Sharing::Private;
        let (file, offset) = area.file.as_ref().filter(|_| is_live).ok_or(Fault::PastEndOfFile)?;
        let backing = file.file.backing(*offset, area.len().min(PAGES_AT_ONCE), area.sharing);
        // Asking may have blocked, and another thread may have changed the mapping meanwhile.
        if !self.areas.borrow().at(address).is_some_and(|now| {
            now.range.end == area.range.end && now.range.start <= area.range.start && !now.is_on_host()
        }) {
            return Ok(());
        }
        match backing {
            Ok(backing @ Backing::Pages(_)) => _ = self.fill(area, backing, Commit::Unchecked),
            Err(Errno::ENOMEM) => return Err(out_of_memory()),
            _ => {}
        }
        if self.is_resident(address) { Ok(()) } else { Err(Fault::PastEndOfFile) }
    }
}

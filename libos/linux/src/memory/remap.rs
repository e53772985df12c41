//! `mremap`. The tender can't move pages, so private memory that must move is copied.

use core::ops::Range;

use linux_raw_sys::general::{__NR_openat, PROT_READ, PROT_WRITE};

use super::area::{Area, Content};
use super::space::host_map;
use super::{AddressSpace, Commit, Place, READ_WRITE, Request, ensure_room};
use crate::file::Sharing;
use crate::platform::PageSource;
use crate::{Errno, Result, arch};

/// So much at most exists twice during a move.
const STEP: u64 = 4 << 20;

impl AddressSpace {
    /// Without a `destination` it stays where it is. With a hint for one, it moves only if it must.
    pub fn remap(&self, old: Range<u64>, length: u64, destination: Option<Place>) -> Result<u64> {
        self.ensure_mapped(&old).or(Err(Errno::EFAULT))?;
        let kept = old.start..old.end.min(old.start.saturating_add(length));
        let more = length - (kept.end - kept.start);
        let last = self.parts(&kept).pop().ok_or(Errno::EINVAL)?;
        // It would reach a part of the file that may have been withheld.
        if more != 0 && last.file.is_some() && crate::task::process().sandbox.denies(__NR_openat) {
            return Err(Errno::EPERM);
        }
        if last.rights & PROT_WRITE != 0 && last.file.is_none() {
            ensure_room(more as usize)?;
        }
        let extend = |start| match more {
            0 => Ok(start),
            _ => self.map(Request {
                sharing: last.sharing,
                file: last.file.clone().map(|(file, offset)| (file, offset + last.len())),
                commit: Commit::Unchecked,
                label: last.label,
                inheritance: last.inheritance,
                ..Request::anonymous(Place::Exactly(start), more, last.rights)
            }),
        };
        self.unmap(&(kept.end..old.end));
        if !matches!(destination, Some(Place::Replacing(_))) && extend(kept.end).is_ok() {
            return Ok(old.start);
        }
        let is_shared = last.sharing != Sharing::Private && old.start >= solo5_abi::linux::CODE_ARENA.end;
        let start = self.choose(destination.ok_or(Errno::ENOMEM)?, length, is_shared, last.rights)?;
        self.unmap(&(start..start + length));
        extend(start + length - more)?;
        for area in self.parts(&kept) {
            let step = if area.charged() == 0 { area.len() } else { STEP };
            for from in area.range.clone().step_by(step as usize) {
                self.move_area(area.part(&(from..from + step)), from - old.start + start)?;
            }
        }
        Ok(start)
    }

    fn move_area(&self, area: Area, start: u64) -> Result<()> {
        let (old, new) = (area.range.clone(), start..start + area.len());
        let moved = Area { range: new.clone(), ..area };
        if !matches!(moved.content, Content::Private | Content::Root { .. }) {
            self.map_pages(moved)?;
            self.unmap(&old);
            return Ok(());
        }
        host_map(&new, READ_WRITE, PageSource::Zeroes)?;
        if moved.rights == 0 {
            self.host_protect(&old, PROT_READ)?;
        }
        // SAFETY: both ranges are the program's.
        _ = super::is_here() && unsafe { arch::copy_or_fault(new.start, old.start, moved.len() as usize) };
        self.unmap(&old);
        let rights = moved.rights;
        self.record(Area { content: Content::Private, ..moved })?;
        if rights == READ_WRITE { Ok(()) } else { self.host_protect(&new, rights) }
    }
}

//! Where a new mapping goes.

use core::ops::Range;

use linux_raw_sys::general::PROT_EXEC;
use solo5_abi::linux::CODE_ARENA;

use super::{AddressSpace, Context, EVERYTHING};
use crate::fs::file::Sharing;
use crate::{Errno, Result};

#[derive(Clone, Copy)]
pub enum Place {
    /// Here if that is free, and else anywhere.
    Hint(u64),
    Replacing(u64),
    /// Here, or `EEXIST`.
    Exactly(u64),
}

impl AddressSpace {
    pub(super) fn choose(&self, place: Place, length: u64, sharing: Sharing, rights: u32, cx: &Context) -> Result<u64> {
        let allowed = if rights & PROT_EXEC != 0 { CODE_ARENA } else { EVERYTHING };
        let is_shared = sharing != Sharing::Private && rights & PROT_EXEC == 0;
        let areas = self.areas.read(cx);
        let (Place::Hint(start) | Place::Replacing(start) | Place::Exactly(start)) = place;
        let wanted = start..start.saturating_add(length);
        let lies_in = |range: &Range<u64>| range.start <= start && wanted.end <= range.end;
        let is_free = || areas.overlapping(&wanted).next().is_none();
        match place {
            // Private memory may be made code later, so a hint that would rule that out is passed over.
            Place::Hint(_) if lies_in(if is_shared { &allowed } else { &CODE_ARENA }) && is_free() => Ok(start),
            Place::Hint(_) => {
                let from = |lowest: u64| areas.find_free(lowest.max(allowed.start)..allowed.end, length);
                // Where no code can be, the tender needn't keep track of shared memory.
                let apart = is_shared.then(|| from(CODE_ARENA.end)).flatten();
                apart.or_else(|| from(self.floor.get())).or_else(|| from(0)).ok_or(Errno::ENOMEM)
            }
            _ if start < EVERYTHING.start => Err(Errno::EPERM),
            Place::Exactly(_) if !is_free() => Err(Errno::EEXIST),
            _ if !lies_in(&allowed) => Err(Errno::ENOMEM),
            _ => Ok(start),
        }
    }

    pub fn find_free(&self, within: Range<u64>, length: u64, cx: &Context) -> Option<u64> {
        self.areas.read(cx).find_free(within, length)
    }
}

//! Where a new mapping goes.

use core::ops::Range;

use linux_raw_sys::general::PROT_EXEC;
use solo5_abi::linux::CODE_ARENA;

use super::area::Area;
use super::{AddressSpace, Context, EVERYTHING};
use crate::fs::file::Sharing;
use crate::memory::USER_END;
use crate::platform::arch;
use crate::{Errno, Result};

/// AddressSanitizer needs the first 16 TiB, and other programs the first 4 GiB.
const ABOVE_SHADOW: u64 = 17 << 40;

#[derive(Clone, Copy)]
pub enum Place {
    /// Here if that is free, and else anywhere.
    Hint(u64),
    Replacing(u64),
    /// Here, or `EEXIST`.
    Exactly(u64),
}

impl AddressSpace {
    pub(super) fn choose(&self, place: Place, length: u64, like: &Area, cx: &Context) -> Result<u64> {
        let (is_code, is_private) = (like.rights & PROT_EXEC != 0, like.sharing == Sharing::Private);
        let allowed = if is_code { CODE_ARENA } else { EVERYTHING.start..USER_END };
        let may_lie_high = is_private && !is_code && like.file.is_none() && !like.traits.grows_down;
        // What is only reserved may be meant for code, as .NET's is.
        let is_shared = !is_private && !is_code && like.rights != 0;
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
                let for_code = |lowest: u64| areas.find_free(lowest.max(allowed.start)..CODE_ARENA.end, length);
                let usual = || for_code(self.floor.get()).or_else(|| for_code(ABOVE_SHADOW));
                apart.or_else(usual).or_else(|| from(0)).ok_or(Errno::ENOMEM)
            }
            _ if start < EVERYTHING.start => Err(Errno::EPERM),
            Place::Exactly(_) if !is_free() => Err(Errno::EEXIST),
            _ if lies_in(&allowed) || may_lie_high && lies_in(&arch::high_arena()) => Ok(start),
            _ => Err(Errno::ENOMEM),
        }
    }

    pub fn find_free(&self, within: Range<u64>, length: u64, cx: &Context) -> Option<u64> {
        self.areas.read(cx).find_free(within, length)
    }
}

//! Stacks that grow.

use linux_raw_sys::general::RLIMIT_STACK;

use super::area::{Area, Content};
use super::grant::BLOCK;
use super::{AddressSpace, Context, EVERYTHING, Fault};
use crate::Errno;
use crate::memory::PAGE;

/// As on Linux, a stack stays this far above the mapping below it.
const GUARD_GAP: u64 = 1 << 20;

impl AddressSpace {
    /// For an address that no area holds: lets the stack above it grow down to there, if it may.
    pub(super) fn grow_stack(&self, address: u64, cx: &Context) -> Result<(), Fault> {
        let areas = self.areas.read(cx);
        let (below, above) = areas.around(address);
        let stack = above.filter(|it| it.traits.grows_down).ok_or(Fault::Unmapped)?;
        let mut rest = areas.overlapping(&(stack.range.start..EVERYTHING.end)).peekable();
        let mut top = stack.range.start;
        while let Some(part) = rest.next_if(|it| it.range.start == top && it.traits.grows_down) {
            top = part.range.end;
        }
        let gap = |area: &Area| if area.rights == 0 || area.traits.grows_down { 0 } else { GUARD_GAP };
        let by_limit = top.saturating_sub(cx.limit(RLIMIT_STACK)).next_multiple_of(PAGE);
        let lowest = below.map_or(EVERYTHING.start, |area| area.range.end + gap(area)).max(by_limit);
        if address < lowest {
            return Err(Fault::Unmapped);
        }
        let range = (address & !(BLOCK - 1)).max(lowest)..stack.range.start;
        let new = Area { range, ..stack.with(Content::Reserved) };
        drop(rest);
        drop(areas);
        self.check_limits(&new, cx).and_then(|()| self.record(new, cx)).or(Err(Fault::Unmapped))
    }

    /// The lowest address of the stack that holds this one, for `PROT_GROWSDOWN`.
    pub fn stack_bottom(&self, address: u64, cx: &Context) -> crate::Result<u64> {
        let areas = self.areas.read(cx);
        let mut area =
            Some(areas.at(address).ok_or(Errno::ENOMEM)?).filter(|it| it.traits.grows_down).ok_or(Errno::EINVAL)?;
        while let Some(lower) = areas.at(area.range.start - 1).filter(|it| it.is_one_with(area)) {
            area = lower;
        }
        Ok(area.range.start)
    }
}

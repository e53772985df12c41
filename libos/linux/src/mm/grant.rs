//! How many pages a process is given at its first store to one.
//!
//! The host doesn't say which pages are touched, so a page counts from when the host lets stores through. One page at a
//! time is exact, but costs a trap for each. So a guest that is far from its limit gets more at once, and what that
//! overcounts is bounded by the share of the limit up to which it is done.

use core::ops::Range;

use super::area::{Area, Content, hull};
use super::fault::{LARGEST_GRANT, page_of};
use super::space::{host_map, length_of};
use super::{AddressSpace, Context, EVERYTHING};
use crate::Result;
use crate::memory::{Access, PAGE, available, limit};
use crate::platform::PageSource;
use crate::sched::Lock;

pub(super) const BLOCK: u64 = 64 << 10;
/// Each area is a mapping on the host, which allows 65,530 unless told otherwise. Beyond this many, the least grant
/// doubles with each [`AREAS_PER_DOUBLING`].
const MANY_AREAS: usize = 40 << 10;
const AREAS_PER_DOUBLING: usize = 2 << 10;

/// Whether that many bytes may be counted before they are known to be touched.
pub(super) fn is_far_from_limit(more: u64, cx: &Context) -> bool {
    cx.mm().totals.private() + more <= limit(cx) as u64 / 8 && more <= available(cx) as u64
}

/// Whether new anonymous memory of this size is charged when it is asked for, which saves traps.
pub fn is_charged_at_once(length: u64, cx: &Context) -> bool {
    /// Up to this much in all, a program that is starting takes no trap for its heaps.
    const SMALL_GUEST: u64 = 32 << 20;
    let most = if cx.mm().totals.private() < SMALL_GUEST { LARGEST_GRANT } else { 4 * BLOCK };
    length <= most && is_far_from_limit(length, cx) || length <= 4 * PAGE && length <= available(cx) as u64
}

/// The runs of pages that a process has lately been filling in order, upwards or downwards. The latest comes first.
#[derive(Default)]
pub struct Runs(Lock<[Range<u64>; 8]>);

impl Runs {
    fn next_to(&self, page: &Range<u64>, cx: &Context) -> Option<Range<u64>> {
        self.0.read(cx).iter().find(|run| run.end == page.start || run.start == page.end).cloned()
    }

    fn replace(&self, old: Option<Range<u64>>, new: Range<u64>, cx: &Context) {
        let mut runs = self.0.write(cx);
        let index = runs.iter().position(|run| Some(run) == old.as_ref()).unwrap_or(runs.len() - 1);
        runs[..=index].rotate_right(1);
        runs[0] = new;
    }

    pub fn clear(&self) {
        self.0.take();
    }
}

/// How far ahead of a run of that length the next grant reaches.
fn step_after(length: u64, is_generous: bool, cx: &Context) -> u64 {
    let free = available(cx) as u64;
    let step = match () {
        () if is_generous => length.max(BLOCK),
        () if free > limit(cx) as u64 / 2 => (length / 2).min(free / 128),
        () => (length / 4).min(free / 128),
    };
    // With an odd number of pages, a program that touches every 2nd, 4th or 256th page falls out of step.
    step.clamp(PAGE, LARGEST_GRANT - PAGE) & !(PAGE - 1) | PAGE
}

fn aligned(address: u64, size: u64) -> Range<u64> {
    address & !(size - 1)..(address | (size - 1)) + 1
}

impl AddressSpace {
    /// One page, unless the host's count of mappings is running out.
    pub(super) fn least_grant(&self, cx: &Context) -> u64 {
        let doublings = self.areas.read(cx).len().saturating_sub(MANY_AREAS).div_ceil(AREAS_PER_DOUBLING);
        PAGE << doublings.min((LARGEST_GRANT / PAGE).ilog2() as usize)
    }

    /// For an access to the first of `pages`, which is untouched or copy-on-write. The others are about to be used too.
    pub(super) fn grant(&self, pages: &Range<u64>, access: Access, cx: &Context) -> Result<()> {
        let (area, page) = (self.part_at(pages.start, &EVERYTHING, cx), page_of(pages.start));
        if access == Access::Read {
            // As much as one of the host's page tables covers.
            let zeroes = area.part(&aligned(page.start, self.least_grant(cx) * 512));
            return self.map_zeroes(&zeroes, Content::Zeroes, cx);
        } else if let Some(run) = area.no_longer_shared(page.start) {
            return self.unshare(&area.part(&run), cx);
        }
        let give = |range: &Range<u64>| match area.part(range) {
            part if part.cow.is_some() => self.unshare(&part, cx),
            part => self.map_zeroes(&part, Content::Private, cx),
        };
        let run = self.runs.next_to(&page, cx);
        let wanted = area.part(&hull(pages, &self.likely_stores(&area, &page, run.as_ref(), cx))).range;
        give(&wanted).or_else(|_| give(&page))?;
        // A mapping that is made next to this one later is another's, and may never be touched.
        let ends_mapping = area.label != "[heap]" && self.areas.read(cx).at(wanted.end).is_none();
        let longer = run.as_ref().filter(|run| !ends_mapping || run.start == page.end).map(|run| hull(run, &wanted));
        let unrelated = if ends_mapping && wanted != page { 0..0 } else { wanted };
        self.runs.replace(run, longer.unwrap_or(unrelated), cx);
        Ok(())
    }

    /// What is worth giving with a page of the area, which may continue a run.
    fn likely_stores(&self, area: &Area, page: &Range<u64>, run: Option<&Range<u64>>, cx: &Context) -> Range<u64> {
        let (address, least) = (page.start, aligned(page.start, self.least_grant(cx)));
        let is_generous = is_far_from_limit(LARGEST_GRANT.min(limit(cx) as u64 / 64), cx);
        if let Some(run) = run {
            let step = step_after(length_of(run), is_generous, cx);
            let ahead =
                if run.end == address { address..address + step } else { page.end.saturating_sub(step)..page.end };
            return hull(&least, &ahead);
        }
        // A lone touch says nothing about the pages around it, but a second one nearby does.
        let block = (self.footprint.resident() / 4096).next_power_of_two().clamp(BLOCK, LARGEST_GRANT);
        let nearby = page.end.saturating_sub(block)..address + block;
        let has_neighbour = || self.areas.read(cx).overlapping(&nearby).any(Area::is_own);
        if is_generous && (area.traits.grows_down || has_neighbour()) {
            hull(&least, &aligned(address, block))
        } else {
            least
        }
    }

    /// Maps zeroes over an untouched area, as [`Content::Private`] or [`Content::Zeroes`].
    pub(super) fn map_zeroes(&self, area: &Area, content: Content, cx: &Context) -> Result<()> {
        let new = area.with(content);
        let rights = new.host_rights(cx);
        self.record(new, cx)?;
        host_map(&area.range, rights, PageSource::Zeroes, cx).inspect_err(|_| _ = self.record(area.clone(), cx))
    }

    /// Before we write to pages ourselves, whatever their rights.
    pub(super) fn make_own(&self, range: &Range<u64>, cx: &Context) -> Result<()> {
        self.parts(range).try_for_each(|area| match area.content {
            Content::Reserved | Content::Zeroes => self.map_zeroes(&area, Content::Private, cx),
            _ if area.cow.is_some() => self.unshare(&area, cx),
            _ => Ok(()),
        })
    }
}

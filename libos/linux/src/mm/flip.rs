//! Memory that the program takes for both writable and executable.
//!
//! On the host a page has one right or the other, and a fault flips it. The tender scans it each time it becomes code. A
//! shared page is never code: the process runs a copy of it, which [`super::coherence`] takes away at the next store.

use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::{PROT_EXEC, PROT_WRITE};

use super::area::{Area, Content};
use super::fault::page_of;
use super::{AddressSpace, Context, EVERYTHING, Fault};
use crate::Result;
use crate::memory::Access;

/// Each run of pages that are code costs the host up to two mappings, of which it allows 65,530 unless told otherwise.
/// The runs are counted after each [`FLIPS_BETWEEN_COUNTS`].
const MOST_RUNS: usize = 12 << 10;
const FLIPS_BETWEEN_COUNTS: u32 = 2 << 10;

#[derive(Default)]
pub struct Flips(Cell<u32>);

impl AddressSpace {
    /// Gives private pages the content [`Content::Code`] or [`Content::Private`]. After `Ok` the caller looks at the
    /// table again.
    pub(super) fn flip(&self, area: &Area, content: Content, cx: &Context) -> Result<()> {
        self.flips.0.update(|count| (count + 1) % FLIPS_BETWEEN_COUNTS);
        if self.flips.0.get() == 0 && self.join_runs_beyond(MOST_RUNS, cx) {
            return Ok(());
        }
        let outcome = self.change_without_rewriting(area, area.with(content), cx);
        if outcome.is_err() && self.join_runs_beyond(0, cx) { Ok(()) } else { outcome }
    }

    /// Makes all runs of code writable again, if there are more than that many. Returns whether it changed any.
    fn join_runs_beyond(&self, most: usize, cx: &Context) -> bool {
        let is_run = |area: &&Area| area.content == Content::Code;
        if self.areas.read(cx).overlapping(&EVERYTHING).filter(is_run).count() <= most {
            return false;
        }
        let runs: Vec<Area> = self.areas.read(cx).overlapping(&EVERYTHING).filter(is_run).cloned().collect();
        runs.iter().filter(|run| self.change_without_rewriting(run, run.with(Content::Private), cx).is_ok()).count()
            != 0
    }

    pub(super) fn may_run(&self, address: u64, cx: &Context) -> bool {
        self.areas.read(cx).at(address).is_some_and(|area| area.rights & PROT_EXEC != 0)
    }

    /// Whether the program may run the page, and it must first be flipped or fetched.
    pub(super) fn waits_to_be_code(&self, address: u64, cx: &Context) -> bool {
        self.areas.read(cx).at(address).is_some_and(|area| area.rights & !area.host_rights(cx) & PROT_EXEC != 0)
    }

    /// Whether the program may run the page, and its bytes can't change unless the table does.
    pub(super) fn is_held_as_code(&self, address: u64, cx: &Context) -> bool {
        self.areas.read(cx).at(address).is_some_and(|area| area.host_rights(cx) & (PROT_WRITE | PROT_EXEC) == PROT_EXEC)
    }

    /// Makes a page readable if the program may run it, and doesn't flip it.
    pub(super) fn prepare_fetch(&self, address: u64, cx: &mut Context) -> Result<(), Fault> {
        self.ensure_mapped(&page_of(address), cx).or(Err(Fault::Unmapped))?;
        self.may_run(address, cx).then_some(()).ok_or(Fault::Forbidden)?;
        self.touch(&page_of(address), cx, |_| Some(Access::Read))
    }
}

//! Tells a fault that is out of date from one that stands.
//!
//! A thread may fault while another virtual processor has the page closed for a moment, or resolves the same fault
//! first. By the time it has the kernel lock, the table allows the access. So the last changes on the host are noted.

use core::cell::Cell;
use core::ops::Range;

use solo5_abi::cores::MOST_CORES;

use super::Context;
use super::area::overlap;
use super::fault::page_of;
use crate::memory::Access;
use crate::platform::{MapError, PageSource};
use crate::sched::vcpu;

const NOTED: usize = 16;

/// Those of one host process.
pub struct Changes {
    count: Cell<usize>,
    last: [Cell<(u64, u64)>; NOTED],
    vcpus: [Faults; MOST_CORES as usize],
}

struct Faults {
    /// The count of changes at the last one.
    seen: Cell<usize>,
    /// The address of the last one that no change accounted for.
    unexplained: Cell<u64>,
}

impl Changes {
    pub const fn new() -> Self {
        Self {
            count: Cell::new(0),
            last: [const { Cell::new((0, 0)) }; _],
            vcpus: [const { Faults { seen: Cell::new(0), unexplained: Cell::new(0) } }; _],
        }
    }

    fn note(&self, range: &Range<u64>) {
        self.last[self.count.get() % NOTED].set((range.start, range.end));
        self.count.update(|count| count + 1);
    }

    /// Whether any but the first `seen` may have been to the page.
    fn have_reached(&self, page: &Range<u64>, seen: usize) -> bool {
        let mut ranges = (seen..self.count.get()).map(|index| self.last[index % NOTED].get());
        ranges.len() > NOTED || ranges.any(|(start, end)| !overlap(&(start..end), page).is_empty())
    }
}

fn faults(cx: &Context) -> &Faults {
    &cx.mm().changes.vcpus[cx.vcpu().number as usize]
}

/// [`crate::platform::Platform::map`], with a note.
pub fn map(range: Range<u64>, rights: u32, source: PageSource, cx: &Context) -> Result<(), MapError> {
    cx.mm().changes.note(&range);
    cx.platform().map(range, rights, source)
}

/// [`crate::platform::Platform::protect`], with a note.
pub fn protect(range: Range<u64>, rights: u32, cx: &Context) -> Result<(), MapError> {
    cx.mm().changes.note(&range);
    cx.platform().protect(range, rights)
}

/// [`protect`], as [an errand](vcpu::run_errand).
pub fn protect_without_lock(range: &Range<u64>, rights: u32, cx: &mut Context) -> Option<Result<(), MapError>> {
    cx.mm().changes.note(range);
    vcpu::run_errand(cx, |platform| platform.protect(range.clone(), rights))
}

/// For a fault at an access that the table allows: whether to try it again.
pub fn is_stale(address: u64, access: Access, cx: &Context) -> bool {
    let has_changed = cx.mm().changes.have_reached(&page_of(address), faults(cx).seen.get());
    match access {
        // Code that the tender has refused faults all the time, and a needless detour does no harm.
        Access::Execute => has_changed && cx.vcpu().host.has_several(),
        // The tender closes pages too, unknown to us, when it moves off an image.
        _ => has_changed || faults(cx).unexplained.replace(address) != address,
    }
}

/// No change so far can account for this virtual processor's next fault.
pub fn note_resolved(cx: &Context) {
    faults(cx).seen.set(cx.mm().changes.count.get());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::PAGE;

    #[test]
    fn a_change_counts_for_its_own_pages_until_it_is_forgotten_and_then_for_all() {
        let (changes, page) = (Changes::new(), |number| page_of(number * PAGE));
        changes.note(&page(1));
        assert_eq!([1, 2].map(|number| changes.have_reached(&page(number), 0)), [true, false]);
        (0..NOTED).for_each(|_| changes.note(&page(3)));
        assert_eq!([0, 1].map(|seen| changes.have_reached(&page(2), seen)), [true, false]);
    }

    #[test]
    fn a_fault_that_no_change_accounts_for_gets_one_more_try() {
        let cx = crate::testing::start();
        assert_eq!([(); 2].map(|()| is_stale(PAGE, Access::Read, cx)), [true, false]);
    }
}

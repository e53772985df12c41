//! Changes to the program's code in memory. They are for speed and for compatibility: the tender trusts none of them.

mod children;
mod decode;
mod harmless;
mod sections;
mod sites;
mod stubs;

use core::ops::Range;

pub use harmless::make_executable;
pub use sites::{count_childrens_traps, count_trap, leave_patched_site, original_address};

#[derive(Default)]
pub struct Patches {
    sites: sites::Sites,
    stubs: stubs::Stubs,
    tallies: children::Tallies,
}

impl Patches {
    pub fn for_child(&self) -> Self {
        Self { sites: self.sites.clone(), stubs: self.stubs.clone(), tallies: self.tallies.for_child() }
    }

    /// The code in `range` is gone.
    pub fn forget(&self, range: &Range<u64>) {
        self.sites.forget(range);
        self.stubs.forget(range);
    }
}

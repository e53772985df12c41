//! Changes to the program's code in memory. They are for speed and for compatibility: the tender trusts none of them.

mod decode;
mod harmless;
mod sections;
mod sites;
mod stubs;

use core::ops::Range;

pub use harmless::make_executable;
pub use sites::{count_trap, leave_patched_site, original_address};

#[derive(Clone, Default)]
pub struct Patches {
    sites: sites::Sites,
    stubs: stubs::Stubs,
}

impl Patches {
    /// The code in `range` is gone.
    pub fn forget(&self, range: &Range<u64>) {
        self.sites.forget(range);
        self.stubs.forget(range);
    }
}

//! Changes to the program's code in memory. They are for speed and for compatibility: the tender trusts none of them.

mod children;
mod decode;
mod detour;
mod encoding;
mod rewrite;
mod sections;
mod sites;
mod stubs;
mod translate;

use core::ops::Range;

use super::Context;

pub use children::Rights;
pub use detour::{Detour, Obstacle, resolve_page_fault};
pub use rewrite::{make_executable, make_image_executable};
pub use sites::{count_childrens_traps, count_trap, has_moved, leave_patched_site, original_address};

#[derive(Default)]
pub struct Patches {
    sites: sites::Sites,
    stubs: stubs::Stubs,
    trap_counts: children::SharedTrapCounts,
    pub translations: detour::Translations,
}

impl Patches {
    pub fn for_child(&self) -> Self {
        let (sites, stubs, translations) = (self.sites.for_child(), self.stubs.clone(), self.translations.clone());
        Self { sites, stubs, trap_counts: self.trap_counts.for_child(), translations }
    }

    pub fn note_new_code(&self) {
        self.trap_counts.detach();
    }

    /// The code in `range` is gone.
    pub fn forget(&self, range: &Range<u64>, cx: &Context) {
        self.sites.forget(range, cx);
        self.stubs.forget(range, cx);
        self.translations.forget(range, cx);
    }
}

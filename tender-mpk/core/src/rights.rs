//! Which keys the running guest code may use.
//!
//! The value of its key register lies in a page under [`RIGHTS_KEY`], which all guest code can read. Each way out of the
//! core loads the register from there and compares the two, so no register and no signal frame is believed. Guest code
//! that has this key open is a supervisor: it may write any value there that keeps the tender's key closed.
//!
//! In a process with several cores the value is always the program's, and [`crate::cores`] has other ways out.

use core::ops::Range;
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use solo5_abi::linux::Handover;
use tender_plan::{LIBOS_KEY, RIGHTS_KEY, with_keys};

/// The library OS's rights.
pub const LIBOS: u32 = with_keys(1 << RIGHTS_KEY | 1 << LIBOS_KEY);
/// Its program's. The key that is closed to access is closed to writing too, so that no other guest has this value.
pub const PROGRAM: u32 = with_keys(0) | 2 << (2 * LIBOS_KEY);

#[repr(C, align(4096))]
pub struct RightsPage {
    current: AtomicU32,
    /// This and the next are for `domain_gate.s`.
    callers_stack: AtomicU64,
    pub entries_end: AtomicU64,
    /// Where the library OS is entered from its program; 0 in any other guest.
    pub libos_entry: AtomicU64,
    /// With several cores: where it is entered instead, and where it keeps its token. Both are 0 until then.
    pub cores_entry: AtomicU64,
    pub token_place: AtomicU64,
}

/// Under key 0 for the library OS, and unused otherwise. The core never reads it with its key open.
#[repr(C, align(4096))]
pub struct HandoverPage([AtomicU64; size_of::<Handover>() / 8]);

#[repr(C)]
pub struct OpenPages {
    pub rights: RightsPage,
    pub handover: HandoverPage,
}

#[unsafe(link_section = ".open")]
// SAFETY: it is all integers.
pub static OPEN: OpenPages = unsafe { core::mem::zeroed() };

/// 0 without keys, until it is set.
pub fn current() -> u32 {
    OPEN.rights.current.load(Relaxed)
}

/// It takes effect when the core is left.
pub fn set(value: u32) {
    OPEN.rights.current.store(value, Relaxed);
}

/// The pages that belong under [`RIGHTS_KEY`]. The reporter's input comes first.
pub fn pages(is_linux: bool) -> Range<u64> {
    let size = if is_linux { size_of::<RightsPage>() } else { size_of::<OpenPages>() };
    crate::seal::core_data().end..&raw const OPEN as u64 + size as u64
}

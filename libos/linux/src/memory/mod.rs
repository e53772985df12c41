//! Memory, and its account against `--mem`: the program's private memory, [`Page`]s, and our own heap.

mod area;
mod evict;
mod fault;
mod file;
mod follow;
pub mod footprint;
mod fork;
mod listing;
mod lock;
mod pages;
mod place;
mod remap;
mod space;
mod stack;
mod stale;
mod stores;
mod visit;
mod withhold;

use core::cell::Cell;

pub use area::Traits;
pub use fault::{Access, Fault};
pub use follow::{MappedFile, is_mapped_for_stores, note_hole, note_written, prepare_truncation};
pub(crate) use fork::clear_host;
pub use fork::{Inheritance, ProcessMemory, is_here};
pub use listing::Mapping;
pub use lock::Locking;
pub use pages::Page;
pub use place::Place;
pub use remap::Move;
pub use space::{AddressSpace, Commit, EVERYTHING, READ_WRITE, Request};
pub(crate) use stale::Stale;
pub use stores::save_all;
pub(crate) use visit::{Span, prepare_copy, prepare_transfer, serve_call};
pub use withhold::Portion;

use crate::{Errno, Result, kernel};

pub const PAGE_SIZE: usize = 4096;
pub const PAGE: u64 = PAGE_SIZE as u64;
/// The program's addresses end here, and the library OS's begin. Unit tests pass addresses of their own.
pub const USER_END: u64 = if cfg!(test) { 1 << 47 } else { solo5_abi::linux::PROGRAM_END };

#[derive(Default)]
pub struct State {
    limit: Cell<Option<usize>>,
    /// The bytes of [`Page`]s and of private memory.
    charged: Cell<usize>,
    pages: pages::Pool,
    reclaimers: core::cell::RefCell<alloc::vec::Vec<fn(usize)>>,
    unsaved: stores::Unsaved,
}

pub fn set_limit(bytes: usize) {
    kernel().memory.limit.set(Some(bytes));
}

pub fn limit() -> usize {
    kernel().memory.limit.get().unwrap_or(usize::MAX)
}

pub fn used() -> usize {
    kernel().memory.charged.get() + kernel().platform.heap_used()
}

pub fn available() -> usize {
    limit().saturating_sub(used())
}

/// Fails with `ENOMEM` unless this many more bytes fit. Ask before a large or lasting allocation on the heap, which
/// is counted but never refuses.
pub fn ensure_room(bytes: usize) -> Result<()> {
    if bytes > available() && bytes <= limit() {
        shrink_caches(bytes);
        if bytes > available() {
            evict::evict(bytes);
        }
    }
    if bytes <= available() { Ok(()) } else { Err(Errno::ENOMEM) }
}

/// Tries to make that many bytes available.
fn shrink_caches(bytes: usize) {
    for reclaim in kernel().memory.reclaimers.borrow().iter() {
        reclaim(bytes.saturating_sub(available()));
    }
}

/// As [`ensure_room`], for our own records of what the program makes: descriptors, mappings, timers. They may exceed
/// the limit a little, so that a program that has met it can still open a file to say so.
pub fn ensure_room_for_records(bytes: usize) -> Result<()> {
    const EXCESS: usize = 256 << 10;
    let fits = || used().saturating_add(bytes) <= limit().saturating_add(EXCESS);
    if fits() || ensure_room(bytes.max(EXCESS)).is_ok() || fits() { Ok(()) } else { Err(Errno::ENOMEM) }
}

/// Registers a cache's way to free about that many bytes. It is called from anywhere that memory is taken, a copy to
/// the program included: it must not block, and must pass over what is borrowed.
pub fn on_shortage(reclaim: fn(usize)) {
    kernel().memory.reclaimers.borrow_mut().push(reclaim);
}

fn charge(bytes: usize) -> Result<()> {
    ensure_room(bytes).map(|()| charge_unchecked(bytes))
}

fn charge_unchecked(bytes: usize) {
    let charged = &kernel().memory.charged;
    charged.set(charged.get() + bytes);
}

fn refund(bytes: usize) {
    let charged = &kernel().memory.charged;
    charged.set(charged.get() - bytes);
}

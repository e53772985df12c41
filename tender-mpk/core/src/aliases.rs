//! Where shared memory is mapped among the addresses that can be code. Such a page has a second, writable address, so a
//! scan of it would prove nothing.
//!
//! The table may hold more than is shared, and never less. A fork copies it with the mappings.

use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use solo5_abi::linux::{CODE_ARENA, MOST_SHARED_RANGES};

use crate::hypercall::Refusal;
use crate::memory::GuestRange;

const ENOMEM: u64 = 12;

/// Each a start and an end, in no order. Those from [`COUNT`] on are unused.
static RANGES: [[AtomicU64; 2]; MOST_SHARED_RANGES] = [const { [const { AtomicU64::new(0) }; 2] }; _];
static COUNT: AtomicUsize = AtomicUsize::new(0);

fn get(index: usize) -> [u64; 2] {
    RANGES[index].each_ref().map(|bound| bound.load(Relaxed))
}

fn set(index: usize, [start, end]: [u64; 2]) {
    RANGES[index][0].store(start, Relaxed);
    RANGES[index][1].store(end, Relaxed);
}

fn push(range: [u64; 2]) -> Result<(), Refusal> {
    let count = Some(COUNT.load(Relaxed)).filter(|count| *count < MOST_SHARED_RANGES).ok_or(Refusal::Host(ENOMEM))?;
    set(count, range);
    COUNT.store(count + 1, Relaxed);
    Ok(())
}

/// Moves the last into its place.
fn delete(index: usize) {
    set(index, get(COUNT.fetch_sub(1, Relaxed) - 1));
}

pub fn has_any(pages: GuestRange) -> bool {
    (0..COUNT.load(Relaxed)).map(get).any(|[start, end]| start < pages.start + pages.length && pages.start < end)
}

/// Before the pages are mapped.
pub fn add(pages: GuestRange) -> Result<(), Refusal> {
    let mut joined = [pages.start, pages.start + pages.length];
    if pages.start >= CODE_ARENA.end {
        return Ok(());
    }
    for index in (0..COUNT.load(Relaxed)).rev() {
        let [start, end] = get(index);
        if start <= joined[1] && joined[0] <= end {
            joined = [start.min(joined[0]), end.max(joined[1])];
            delete(index);
        }
    }
    // If any was deleted, there is room.
    push(joined)
}

/// After private pages have taken their place.
pub fn remove(pages: GuestRange) {
    let (from, to) = (pages.start, pages.start + pages.length);
    for index in (0..COUNT.load(Relaxed)).rev() {
        match get(index) {
            [start, end] if end <= from || to <= start => {}
            [start, end] if from <= start && end <= to => delete(index),
            [start, end] if from <= start => set(index, [to, end]),
            // Without room for both ends, the range stays whole.
            [start, end] if end <= to || push([to, end]).is_ok() => set(index, [start, from]),
            _ => {}
        }
    }
}

//! A set of addresses, as a bounded number of separate ranges. A fork copies it with the mappings.

use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use solo5_abi::linux::MOST_SHARED_RANGES;

use crate::memory::GuestRange;

pub struct Full;

pub struct Ranges {
    count: AtomicUsize,
    /// Each a start and an end, in no order.
    bounds: [[AtomicU64; 2]; MOST_SHARED_RANGES],
}

impl Ranges {
    pub const fn new() -> Self {
        Self { count: AtomicUsize::new(0), bounds: [const { [const { AtomicU64::new(0) }; 2] }; _] }
    }

    fn get(&self, index: usize) -> [u64; 2] {
        self.bounds[index].each_ref().map(|bound| bound.load(Relaxed))
    }

    fn set(&self, index: usize, [start, end]: [u64; 2]) {
        self.bounds[index][0].store(start, Relaxed);
        self.bounds[index][1].store(end, Relaxed);
    }

    fn push(&self, range: [u64; 2]) -> Result<(), Full> {
        let count = Some(self.count.load(Relaxed)).filter(|count| *count < self.bounds.len()).ok_or(Full)?;
        self.set(count, range);
        self.count.store(count + 1, Relaxed);
        Ok(())
    }

    /// Moves the last into its place.
    fn delete(&self, index: usize) {
        self.set(index, self.get(self.count.fetch_sub(1, Relaxed) - 1));
    }

    pub fn is_full(&self) -> bool {
        self.count.load(Relaxed) == self.bounds.len()
    }

    pub fn all(&self) -> impl Iterator<Item = GuestRange> {
        let range = |[start, end]: [u64; 2]| GuestRange { start, length: end - start };
        (0..self.count.load(Relaxed)).map(move |index| range(self.get(index)))
    }

    pub fn has_any(&self, pages: GuestRange) -> bool {
        self.all().any(|it| it.start < pages.start + pages.length && pages.start < it.start + it.length)
    }

    pub fn add(&self, pages: GuestRange) -> Result<(), Full> {
        let mut joined = [pages.start, pages.start + pages.length];
        for index in (0..self.count.load(Relaxed)).rev() {
            let [start, end] = self.get(index);
            if start <= joined[1] && joined[0] <= end {
                joined = [start.min(joined[0]), end.max(joined[1])];
                self.delete(index);
            }
        }
        // If any was deleted, there is room.
        self.push(joined)
    }

    /// If the set is full, a range that would be split stays whole.
    pub fn remove(&self, pages: GuestRange) {
        let (from, to) = (pages.start, pages.start + pages.length);
        for index in (0..self.count.load(Relaxed)).rev() {
            match self.get(index) {
                [start, end] if end <= from || to <= start => {}
                [start, end] if from <= start && end <= to => self.delete(index),
                [start, end] if from <= start => self.set(index, [to, end]),
                [start, end] if end <= to || self.push([to, end]).is_ok() => self.set(index, [start, from]),
                _ => {}
            }
        }
    }
}

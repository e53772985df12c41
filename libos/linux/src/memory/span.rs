//! Where a host process has mapped files whose pages may be absent.

use core::cell::Cell;
use core::ops::Range;

/// The addresses among which this host process may have pages to fetch. Most have none, and their calls pay nothing.
pub struct Span(Cell<(u64, u64)>);

impl Span {
    pub const fn new() -> Self {
        Self(Cell::new((0, 0)))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.get().1 == 0
    }

    #[inline]
    pub fn get(&self) -> Range<u64> {
        self.0.get().0..self.0.get().1
    }

    pub fn extend(&self, range: &Range<u64>) {
        let (start, end) = self.0.get();
        match (self.is_empty(), range.is_empty()) {
            (_, true) => {}
            (true, false) => self.0.set((range.start, range.end)),
            (false, false) => self.0.set((start.min(range.start), end.max(range.end))),
        }
    }

    pub fn clear(&self) {
        self.0.take();
    }
}

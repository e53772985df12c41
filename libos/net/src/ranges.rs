//! Which parts of a stream have arrived.

use alloc::vec::Vec;
use core::ops::Range;

/// Bounds the work that a peer can cause with one segment.
const MOST: usize = 256;

/// Sorted, and neither overlapping nor touching.
#[derive(Default)]
pub struct Ranges(Vec<Range<usize>>);

impl Ranges {
    pub fn as_slice(&self) -> &[Range<usize>] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.0.len() >= MOST
    }

    pub fn end(&self) -> Option<usize> {
        self.0.last().map(|last| last.end)
    }

    /// Does nothing if the range is apart from all others and there are too many.
    pub fn insert(&mut self, mut new: Range<usize>) {
        let first = self.0.partition_point(|it| it.end < new.start);
        let after = self.0.partition_point(|it| it.start <= new.end);
        if new.is_empty() || (first == after && self.is_full()) {
            return;
        }
        if first < after {
            new = new.start.min(self.0[first].start)..new.end.max(self.0[after - 1].end);
        }
        self.0.splice(first..after, [new]);
    }

    pub fn forget_before(&mut self, position: usize) {
        self.0.retain_mut(|it| {
            it.start = it.start.max(position);
            it.start < it.end
        });
    }

    /// How much of `span` is covered.
    pub fn within(&self, span: Range<usize>) -> usize {
        self.0.iter().map(|it| it.end.min(span.end).saturating_sub(it.start.max(span.start))).sum()
    }

    /// The first part of `span` that isn't covered.
    pub fn first_gap(&self, mut span: Range<usize>) -> Option<Range<usize>> {
        for it in &self.0 {
            if it.start > span.start {
                span.end = span.end.min(it.start);
                break;
            }
            span.start = span.start.max(it.end);
        }
        (!span.is_empty()).then_some(span)
    }
}

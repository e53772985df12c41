//! Hands out runs of the data area's pages, lowest first, so that few are ever touched.

use crate::layout::QUEUE_PAGES;

/// A bit for each page, set while it is in use.
pub struct Pages([u64; QUEUE_PAGES / 64]);

impl Pages {
    /// `count` isn't 0.
    pub fn take(&mut self, count: usize) -> Option<usize> {
        let (word, bits) = self.0.iter().enumerate().find(|(_, bits)| **bits != u64::MAX)?;
        let mut start = word * 64 + bits.trailing_ones() as usize;
        let mut end = start;
        while end - start < count {
            if self.0.get(end / 64)? >> (end % 64) & 1 != 0 {
                start = end + 1;
            }
            end += 1;
        }
        self.flip(start, count);
        Some(start)
    }

    pub fn give_back(&mut self, start: usize, count: usize) {
        self.flip(start, count);
    }

    fn flip(&mut self, start: usize, count: usize) {
        for page in start..start + count {
            self.0[page % QUEUE_PAGES / 64] ^= 1 << (page % 64);
        }
    }
}

//! A bounded map from ranges of addresses to words. A fork copies it with the mappings.

use core::ops::Range;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Clone, Copy)]
pub struct Entry {
    pub start: u64,
    pub end: u64,
    pub value: u64,
}

pub const UNUSED: Entry = Entry { start: 0, end: 0, value: 0 };

pub struct Full;

pub struct Ranges {
    count: AtomicUsize,
    /// In order of address. Two that touch have different values.
    pool: *mut [Entry],
}

// SAFETY: there is one thread, and a signal leaves the mappings alone while they change.
unsafe impl Sync for Ranges {}

impl Ranges {
    /// # Safety
    /// The pool is a static that nothing else uses.
    pub const unsafe fn new(pool: *mut [Entry]) -> Self {
        Self { count: AtomicUsize::new(0), pool }
    }

    fn entries(&self) -> &[Entry] {
        // SAFETY: no caller keeps this while the map changes.
        unsafe { &(&*self.pool)[..self.count.load(Relaxed)] }
    }

    pub fn room(&self) -> usize {
        self.pool.len() - self.count.load(Relaxed)
    }

    /// The part that lies within these addresses, of the first entry that has one.
    pub fn first_in(&self, Range { start, end }: Range<u64>) -> Option<Entry> {
        let found = self.entries().get(self.entries().partition_point(|it| it.end <= start))?;
        Some(Entry { start: found.start.max(start), end: found.end.min(end), ..*found }).filter(|it| it.start < it.end)
    }

    /// Gives the addresses a value, or none. If there is no room for that, nothing changes.
    pub fn set(&self, Range { start, end }: Range<u64>, value: Option<u64>) -> Result<(), Full> {
        let all = self.entries();
        let touched = all.partition_point(|it| it.end < start)..all.partition_point(|it| it.start <= end);
        let before = all[touched.clone()].first().filter(|it| it.start < start).map(|it| Entry { end: start, ..*it });
        let after = all[touched.clone()].last().filter(|it| it.end > end).map(|it| Entry { start: end, ..*it });
        let (mut new, mut length) = ([UNUSED; 3], 0);
        for entry in [before, value.map(|value| Entry { start, end, value }), after].into_iter().flatten() {
            match new[..length].last_mut() {
                Some(last) if last.end == entry.start && last.value == entry.value => last.end = entry.end,
                _ => (new[length], length) = (entry, length + 1),
            }
        }
        let count = all.len();
        if length > touched.len() + self.room() {
            return Err(Full);
        }
        // SAFETY: `all` isn't used again.
        let pool = unsafe { &mut *self.pool };
        if length != touched.len() {
            pool.copy_within(touched.end..count, touched.start + length);
        }
        pool[touched.start..][..length].copy_from_slice(&new[..length]);
        self.count.store(count + length - touched.len(), Relaxed);
        Ok(())
    }
}

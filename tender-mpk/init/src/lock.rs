//! Finds out that a task has died with one of the locks that all of the guest's processes need.
//!
//! A lock names its holder's slot. But the library OS knows a task's slot only by a number that a program with several
//! cores can swap with another task's, so the holder may be alive. Then it lets go, and ends at its next call.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;

use solo5_abi::fork::LOCK_HOLDER;

use crate::syscall;

/// In seconds: how long a holder has to show that it is alive.
const PATIENCE: u64 = 2;

pub struct Lock<'a> {
    word: &'a AtomicU32,
    /// The slot of a dead task that the lock has named ever since, and the second in which that was found.
    suspect: Option<(u32, u64)>,
}

impl<'a> Lock<'a> {
    pub fn new(word: &'a AtomicU32) -> Self {
        Self { word, suspect: None }
    }

    pub fn names(&self, slot: u32) -> bool {
        self.word.load(SeqCst) & LOCK_HOLDER == slot + 1
    }

    pub fn note_death(&mut self, slot: u32) {
        if self.names(slot) {
            self.suspect = Some((slot, syscall::seconds()));
        }
    }

    /// It has to be looked at again soon.
    pub fn is_in_doubt(&self) -> bool {
        self.suspect.is_some()
    }

    pub fn is_lost(&mut self) -> bool {
        self.suspect = self.suspect.filter(|(slot, _)| self.names(*slot));
        self.suspect.is_some_and(|(_, since)| syscall::seconds() > since + PATIENCE)
    }
}

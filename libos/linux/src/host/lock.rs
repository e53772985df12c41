//! The one lock. A host process holds it while it is in the library OS, except while it sleeps.
//!
//! A process that is alone holds it all along, so that its calls pay for no atomic instruction.

use core::cell::Cell;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use solo5_abi::fork::LOCK_HOLDER;

use super::forking;
use crate::kernel;
use crate::kernel::local;
use crate::platform::Handles;
use crate::time::{MILLISECOND, Nanos};

/// The bell of those who wait for the lock.
pub(super) const BELL: u32 = 0;
/// Somebody may be asleep on the bell.
const WANTED: u32 = 1 << 31;
/// Somebody has slept twice in vain, so it next goes to one who has slept.
const OVERDUE: u32 = 1 << 30;
/// About as long as a call that sends a frame holds the lock. After that, the holder is probably not running.
const SPINS: u32 = 400;
/// In case the one whose turn it is has been stopped from outside.
const LONGEST_SLEEP: Nanos = 50 * MILLISECOND;

pub(crate) struct Lock;

/// A host process's own part of the lock.
pub(crate) struct Standing {
    /// Its slot plus one, or 0 while it is alone.
    mark: Cell<u32>,
    /// The bells to ring once the lock is free. Rung sooner, they would wake a process only for it to wait.
    to_ring: Cell<u32>,
}

impl Standing {
    pub const fn new() -> Self {
        Self { mark: Cell::new(0), to_ring: Cell::new(0) }
    }

    #[inline]
    pub fn is_shared(&self) -> bool {
        self.mark.get() != 0
    }

    pub(super) fn ring_later(&self, bell: u32) {
        self.to_ring.update(|bells| bells | 1 << bell);
    }

    pub(super) fn will_ring(&self) -> bool {
        self.to_ring.get() != 0
    }
}

impl Lock {
    /// The keeper knows this place.
    fn word(&self) -> &'static AtomicU32 {
        // SAFETY: the shared memory stays mapped, and the launcher's message that lay there has been read.
        unsafe { AtomicU32::from_ptr(kernel().machine.shared_base as *mut u32) }
    }

    #[inline]
    pub fn acquire(&self) {
        let mark = local().standing.mark.get();
        if mark != 0 {
            if self.word().compare_exchange(0, mark, Acquire, Relaxed).is_err() {
                self.wait(mark);
            }
            super::this().stale.catch_up();
        }
    }

    #[cold]
    fn wait(&self, mark: u32) {
        let word = self.word();
        for sleeps in 0u32.. {
            // One who has slept may have hushed the bell for others too.
            let (in_the_way, mine) = if sleeps == 0 { (u32::MAX, mark) } else { (LOCK_HOLDER, mark | WANTED) };
            let asking = if sleeps < 2 { WANTED } else { WANTED | OVERDUE };
            let take = |now: u32| (now & in_the_way == 0).then_some(mine);
            for _ in 0..SPINS {
                if word.fetch_update(Acquire, Relaxed, take).is_ok() {
                    return;
                }
                core::hint::spin_loop();
            }
            if word
                .fetch_update(Acquire, Relaxed, |now| take(now).or(Some(now | asking)))
                .is_ok_and(|old| take(old).is_some())
            {
                return;
            }
            if kernel().platform.poll(LONGEST_SLEEP, Handles::MAX, Some(BELL)) != 0 {
                forking().hush(BELL);
            }
        }
    }

    #[inline]
    pub fn release(&self) {
        if local().standing.is_shared() {
            self.release_shared();
        }
    }

    fn release_shared(&self) {
        let is_wanted = self.word().fetch_and(OVERDUE, Release) & WANTED != 0;
        let mut bells = local().standing.to_ring.take() | u32::from(is_wanted) << BELL;
        while bells != 0 {
            forking().ring(bells.trailing_zeros());
            bells &= bells - 1;
        }
    }

    /// Before a fork.
    pub(super) fn share(&self) {
        if !local().standing.is_shared() {
            local().standing.mark.set(1);
            self.word().store(1, Relaxed);
        }
    }

    /// Acquires it for the first time, in a child.
    pub(super) fn join(&self, slot: u32) {
        local().standing.mark.set(slot + 1);
        local().standing.to_ring.set(0);
        self.acquire();
    }

    /// The first process, which holds it, is alone again.
    pub(super) fn keep(&self) {
        local().standing.mark.set(0);
        local().standing.to_ring.set(0);
    }
}

//! The kernel lock. A virtual processor holds it while it is in the library OS, except while it sleeps.
//!
//! One that is alone holds it all along, so that its calls pay for no atomic instruction.

use core::cell::Cell;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use solo5_abi::fork::LOCK_HOLDER;

use super::forking;
use crate::platform::Handles;
use crate::sched::Context;
use crate::sched::time::{self, MILLISECOND, Nanos};

/// Those who wait for the lock sleep on this eventfd.
pub(super) const EVENTFD: u32 = 0;
/// Somebody may be asleep on the eventfd.
const WANTED: u32 = 1 << 31;
/// Somebody has slept twice in vain, so it next goes to one who has slept.
const OVERDUE: u32 = 1 << 30;
/// About as long as a call that sends a frame holds the lock. After that, the holder is probably not running.
const SPINS: u32 = 400;
/// In case the one whose turn it is has been stopped from outside.
const LONGEST_SLEEP: Nanos = 50 * MILLISECOND;

/// A host process's own part of the lock. Only the holder changes it.
pub(crate) struct LockState {
    /// Whether the guest has other virtual processors.
    is_shared: Cell<bool>,
    /// The eventfds to write to once the lock is free. Any sooner would wake a process only for it to wait.
    to_wake: Cell<u32>,
}

impl LockState {
    pub const fn new() -> Self {
        Self { is_shared: Cell::new(false), to_wake: Cell::new(0) }
    }

    #[inline]
    pub fn is_shared(&self) -> bool {
        self.is_shared.get()
    }

    pub(super) fn wake_later(&self, eventfd: u32) {
        self.to_wake.update(|eventfds| eventfds | 1 << eventfd);
    }

    pub(super) fn will_wake(&self) -> bool {
        self.to_wake.get() != 0
    }
}

/// The guest's init knows this place.
fn word(cx: &Context) -> &'static AtomicU32 {
    // SAFETY: the shared memory stays mapped, and the launcher's message that lay there has been read.
    unsafe { AtomicU32::from_ptr(cx.machine().shared_base as *mut u32) }
}

#[inline]
pub fn acquire(cx: &Context) {
    if cx.local().lock_state.is_shared() {
        acquire_shared(cx);
    }
}

fn acquire_shared(cx: &Context) {
    let vcpu = cx.own_vcpu();
    let mark = vcpu.slot() + 1;
    if word(cx).compare_exchange(0, mark, Acquire, Relaxed).is_err() {
        let start = time::monotonic(cx);
        wait(mark, cx);
        vcpu.meter.lock_waited.update(|waited| waited + (time::monotonic(cx) - start));
    }
    cx.local().vcpu.set(Some(vcpu));
    vcpu.entries.update(|entries| entries + 1);
    vcpu.host.pending.catch_up(cx);
}

#[cold]
fn wait(mark: u32, cx: &Context) {
    let word = self::word(cx);
    // On one core, the holder can't let go while we spin.
    let spins = if cx.machine().launch.cores == 1 { 0 } else { SPINS };
    for sleeps in 0u32.. {
        // One who has slept may have cleared the eventfd for others too.
        let (in_the_way, mine) = if sleeps == 0 { (u32::MAX, mark) } else { (LOCK_HOLDER, mark | WANTED) };
        let asking = if sleeps < 2 { WANTED } else { WANTED | OVERDUE };
        let take = |now: u32| (now & in_the_way == 0).then_some(mine);
        for _ in 0..spins {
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
        if cx.platform().poll(LONGEST_SLEEP, Handles::MAX, Some(EVENTFD)) != 0 {
            forking(cx).clear_wake(EVENTFD);
        }
    }
}

#[inline]
pub fn release(cx: &Context) {
    if cx.local().lock_state.is_shared() {
        release_shared(cx);
    }
}

fn release_shared(cx: &Context) {
    let mut eventfds = cx.local().lock_state.to_wake.take();
    eventfds |= u32::from(word(cx).fetch_and(OVERDUE, Release) & WANTED != 0) << EVENTFD;
    while eventfds != 0 {
        forking(cx).wake(eventfds.trailing_zeros());
        eventfds &= eventfds - 1;
    }
}

/// Before there is a second virtual processor.
pub(super) fn share(cx: &Context) {
    if !cx.local().lock_state.is_shared() {
        cx.local().lock_state.is_shared.set(true);
        word(cx).store(1, Relaxed);
    }
}

/// Acquires it for the first time, in a child.
pub(super) fn join(cx: &Context) {
    cx.local().lock_state.to_wake.set(0);
    acquire(cx);
}

/// The first virtual processor, which holds it, is alone again.
pub(super) fn keep(cx: &Context) {
    cx.local().lock_state.is_shared.set(false);
    cx.local().lock_state.to_wake.set(0);
}

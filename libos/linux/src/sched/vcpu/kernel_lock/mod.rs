//! The kernel lock. A virtual processor holds it while it is in the library OS, except while it sleeps.
//!
//! Its exclusive mode allows everything, and its shared mode only what [`Parallel`](crate::sched::Parallel) does.
//!
//! One that is alone holds it all along, so that its calls pay for no atomic instruction.

#[cfg(test)]
mod model;
mod protocol;
mod seats;

use core::cell::Cell;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use solo5_abi::cores::MOST_CORES;

use self::protocol::Party;
use super::outbox::{self, Outbox};
use super::{Vcpu, forking};
use crate::platform::Handles;
use crate::platform::convert::to_usize;
use crate::sched::Context;
use crate::sched::time::{self, MICROSECOND, MILLISECOND, Nanos};

pub use seats::seat;
pub(crate) use seats::settle;
pub(super) use seats::{Reader, Seats};
pub(in crate::sched) use seats::{next_death, note_unsettled, share_for};

/// Those who wait for the lock sleep on this eventfd.
pub(super) const EVENTFD: u32 = 0;
/// Longer than all but a few calls hold the lock. After that, the holder is probably not running.
const SPINS: u32 = 400;
/// In case the one whose turn it is has been stopped from outside.
const LONGEST_SLEEP: Nanos = 50 * MILLISECOND;
const SHORTEST_NAP: Nanos = 20 * MICROSECOND;

/// A host process's own part of the lock. Only the holder changes it.
pub(crate) struct LockState {
    /// Whether the guest has other virtual processors.
    is_shared: Cell<bool>,
    /// The eventfds to write to once the lock is free. Any sooner would wake a process only for it to wait.
    to_wake: Cell<u32>,
    outbox: Cell<Option<&'static Outbox>>,
}

impl LockState {
    pub const fn new() -> Self {
        Self { is_shared: Cell::new(false), to_wake: Cell::new(0), outbox: Cell::new(None) }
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

struct User<'a> {
    vcpu: &'static Vcpu,
    cx: &'a Context,
}

impl Party for User<'_> {
    type Word = AtomicU32;

    #[inline]
    fn mark(&self) -> u32 {
        self.vcpu.slot() + 1
    }

    #[inline]
    fn word(&self) -> &AtomicU32 {
        word(self.cx)
    }

    /// On one core, the holder can't let go while we spin.
    fn spins(&self) -> u32 {
        if self.cx.machine().launch.cores == 1 { 0 } else { SPINS }
    }

    /// `SeqCst` sees to it.
    #[inline]
    fn barrier(&self) {}

    fn sleep(&self) {
        if self.cx.platform().poll(LONGEST_SLEEP, Handles::MAX, Some(EVENTFD)) != 0 {
            forking(self.cx).clear_wake(EVENTFD);
        }
    }

    fn nap(&self, earlier: u32) {
        nap(earlier, self.cx);
        seats::look_for_deaths(self, earlier);
    }
}

#[inline]
pub fn acquire(cx: &Context) {
    if cx.local().lock_state.is_shared() {
        acquire_shared(cx);
    }
}

fn acquire_shared(cx: &Context) {
    let user @ User { vcpu, .. } = User { vcpu: cx.own_vcpu(), cx };
    if !user.try_take() {
        timing(&user, || user.take());
    }
    seats::await_readers(&user);
    cx.local().vcpu.set(Some(vcpu));
    settle(cx);
    vcpu.entries.update(|entries| entries + 1);
    vcpu.host.pending.catch_up(cx);
}

#[cold]
#[inline(never)]
fn timing<T>(user: &User, wait: impl FnOnce() -> T) -> T {
    let start = time::monotonic(user.cx);
    let outcome = wait();
    user.vcpu.meter.lock_waited.update(|waited| waited + (time::monotonic(user.cx) - start));
    outcome
}

/// For the holder, who waits for something that another does without the lock, and soon if it is running.
pub(super) fn wait_holding(cx: &Context, is_over: impl Fn() -> bool) {
    let user = User { vcpu: cx.own_vcpu(), cx };
    timing(&user, || protocol::spin_then_nap(user.spins(), is_over, |earlier| nap(earlier, cx)));
}

fn nap(earlier: u32, cx: &Context) {
    cx.platform().poll(SHORTEST_NAP << (earlier / 4).min(8), Handles::MAX, None);
}

#[inline]
pub fn release(cx: &Context) {
    if cx.local().lock_state.is_shared() {
        release_shared(cx);
    }
}

/// It may have ended, so this looks at no virtual processor.
fn release_shared(cx: &Context) {
    let (mut eventfds, outbox) = (cx.local().lock_state.to_wake.take(), outbox(cx).take());
    eventfds |= u32::from(protocol::give_up(word(cx))) << EVENTFD;
    while eventfds != 0 {
        forking(cx).wake(eventfds.trailing_zeros());
        eventfds &= eventfds - 1;
    }
    outbox.inspect(|outbox| outbox.send());
}

/// The one that the holder has filled.
pub(super) fn outbox(cx: &Context) -> &'static Cell<Option<&'static Outbox>> {
    &cx.local().lock_state.outbox
}

/// How many seats or outboxes are enough: the host may have stopped one user for each that it runs.
pub(super) fn most_at_once(cx: &Context) -> usize {
    2 * to_usize(cx.machine().launch.cores.clamp(1, MOST_CORES).into())
}

/// For a unit test, which then behaves as if the guest had forked.
#[cfg(test)]
pub(crate) fn pretend_to_have_others(cx: &Context) {
    share(cx);
    seats::take_seat(&User { vcpu: cx.own_vcpu(), cx });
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
    outbox(cx).set(None);
    acquire(cx);
}

/// The first virtual processor, which holds it, is alone again.
pub(super) fn keep(cx: &Context) {
    outbox::send_own(cx);
    cx.local().lock_state.is_shared.set(false);
    cx.local().lock_state.to_wake.set(0);
}

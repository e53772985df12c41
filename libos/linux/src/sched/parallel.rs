//! What a call can reach in the kernel lock's shared mode, in which other such calls run at the same time.
//!
//! Its context is a [`Parallel`], which leads to no [`Context`]. So it can't block, take a [`Lock`], take memory or
//! wake anybody. It may read whatever only the exclusive mode changes, and it may change what lies in a [`Latched`] or
//! a [`Mutex`](super::wait::Mutex). It sets no other `Cell`, and clones no `Rc`. The unit tests of each such call hold it
//! to that, by making the heap read-only while it has no latch.

use alloc::rc::Weak;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::time::{self, Nanos};
use super::vcpu::{Vcpu, kernel_lock};
use super::{Context, Layer, Lock};

/// A latch is held for one copy. After this many looks, its holder is probably not running.
const SPINS: u32 = 200;
/// For this long after a look at the devices, a call that polls without waiting needn't look again.
const POLL_HOLDS: Nanos = 50 * time::MICROSECOND;

pub struct Parallel<'a> {
    cx: &'a Context,
    /// The context's own is that of the last writer.
    vcpu: &'a Vcpu,
    seat: usize,
}

/// What calls in the shared mode have done, until their thread next has the exclusive mode and books it.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    /// Reads, and writes: how many calls, and how many bytes.
    pub transfers: [[u64; 2]; 2],
    /// See [`count_written`](super::usage::count_written).
    pub for_disks: u64,
}

/// An object that the shared mode has changed only as far as that mode can see.
pub trait Unsettled {
    /// Called before the exclusive mode does anything else, by any thread of any process. It may be called again.
    fn settle(&self, cx: &Context);
}

impl Parallel<'_> {
    /// Runs `call` in the shared mode, if that can be had. It returns `None`, having changed nothing, if it needs more.
    #[inline]
    pub(crate) fn attempt<T>(
        vcpu: &'static Vcpu,
        cx: &Context,
        call: impl FnOnce(&Parallel) -> Option<T>,
    ) -> Option<T> {
        kernel_lock::share_for(vcpu, cx, |seat| Parallel { cx, vcpu, seat }.run(call))
    }

    #[inline]
    fn run<T>(&self, call: impl FnOnce(&Parallel) -> T) -> T {
        note_mode(true);
        let outcome = call(self);
        note_mode(false);
        outcome
    }

    /// For a unit test, which has no others to keep out.
    #[cfg(test)]
    pub(crate) fn pretend<T>(cx: &Context, call: impl FnOnce(&Parallel) -> T) -> T {
        crate::testing::heap::watch(|| Parallel { cx, vcpu: cx.vcpu(), seat: 0 }.run(call))
    }

    /// No other call that runs now has the same. See [`kernel_lock::seat`].
    #[inline]
    pub fn seat(&self) -> usize {
        self.seat
    }

    #[inline]
    pub(crate) fn state<C: Layer>(&self) -> &'static C::Kernel {
        Context::state_of(C::from_base(self.cx))
    }

    /// It leaves the counts alone.
    #[inline]
    pub fn upgrade<'a, T: ?Sized>(&'a self, weak: &'a Weak<T>) -> Option<&'a T> {
        // SAFETY: it is alive, and only the exclusive mode drops anything.
        (weak.strong_count() > 0).then(|| unsafe { &*weak.as_ptr() })
    }

    #[inline]
    pub fn monotonic(&self) -> Nanos {
        time::monotonic(self.cx)
    }

    #[inline]
    pub fn turn_start(&self) -> Nanos {
        self.vcpu.turn_start.get()
    }

    #[inline]
    pub fn count(&self, change: impl FnOnce(&mut Tally)) {
        let cell = &self.vcpu.reader.tally;
        let mut tally = cell.get().unwrap_or_default();
        change(&mut tally);
        self.change_own(|| cell.set(Some(tally)));
    }

    /// For a change to what only the calling thread, or its virtual processor, uses in the shared mode.
    #[inline]
    pub fn change_own(&self, change: impl FnOnce()) {
        permit_stores(true);
        change();
        permit_stores(false);
    }

    /// # Safety
    /// Only the exclusive mode drops or moves it. It is the only one until then: a thread's table of descriptors.
    #[inline]
    pub unsafe fn leave_unsettled(&self, object: &(dyn Unsettled + 'static)) {
        self.change_own(|| kernel_lock::note_unsettled(self.seat, object.into(), self.cx));
    }

    /// Whether [`yield_now`](super::yield_now) would be of little use: no thread waits, and the devices have just been
    /// looked at.
    pub fn has_just_yielded(&self) -> bool {
        self.vcpu.run_queue.peek(self).is_empty() && self.monotonic() < self.vcpu.polled_at.get() + POLL_HOLDS
    }
}

#[inline]
pub(crate) fn take_tally(cx: &Context) -> Option<Tally> {
    let tally = &cx.vcpu().reader.tally;
    tally.get().inspect(|_| tally.set(None))
}

/// Returns whether this core was in the shared mode. Only a debug build knows.
#[inline]
fn note_mode(is_parallel: bool) -> bool {
    #[cfg(test)]
    return tests::IS_PARALLEL.replace(is_parallel);
    #[cfg(not(test))]
    {
        static MODES: [AtomicBool; solo5_abi::cores::MOST_CORES as usize] = [const { AtomicBool::new(false) }; _];
        cfg!(debug_assertions) && MODES[crate::platform::arch::core_number()].swap(is_parallel, Relaxed)
    }
}

/// A unit test makes the heap read-only in the shared mode, except between two of these.
#[inline(always)]
fn permit_stores(_begins: bool) {
    #[cfg(test)]
    crate::testing::heap::permit(_begins);
}

/// For what takes no context, and so could be called in the shared mode by mistake.
#[inline]
#[track_caller]
pub fn assert_exclusive() {
    debug_assert!(!note_mode(false), "this needs the kernel lock's exclusive mode");
}

/// For a small part of an object that the shared mode changes, so that its neighbours on the heap aren't disturbed.
#[derive(Clone, Default)]
#[repr(align(64))]
pub struct CacheLine<T>(pub T);

/// Keeps other calls in the shared mode from an object. Nobody waits for one for long: the call is made in the exclusive
/// mode instead. So latches need no order, and one whose holder is killed stops nobody.
#[derive(Default)]
pub(super) struct Latch(AtomicBool);

impl Latch {
    #[inline]
    pub fn close<'a, T>(&'a self, value: *mut T, _: &'a Parallel) -> Option<Guard<'a, T>> {
        let attempt = || !self.0.swap(true, Acquire);
        let again = |_| {
            core::hint::spin_loop();
            self.is_open() && attempt()
        };
        permit_stores(true);
        if attempt() || (0..SPINS).any(again) {
            return Some(Guard { latch: self, value });
        }
        permit_stores(false);
        None
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        !self.0.load(Relaxed)
    }

    /// For the exclusive mode, which needs no atomic instruction.
    #[inline]
    pub fn replace(&self, is_closed: bool, _: &Context) -> bool {
        let was_closed = self.0.load(Relaxed);
        self.0.store(is_closed, Relaxed);
        was_closed
    }
}

pub struct Guard<'a, T> {
    latch: &'a Latch,
    value: *mut T,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the latch keeps out the shared mode's other calls, and that mode keeps out the rest.
        unsafe { &*self.value }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { &mut *self.value }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.latch.0.store(false, Release);
        permit_stores(false);
    }
}

/// A [`Lock`] whose value the shared mode changes too, so that it can't [peek](Lock::peek) at it. It has its cache
/// lines to itself.
#[derive(Default)]
#[repr(align(64))]
pub struct Latched<T> {
    latch: Latch,
    value: Lock<T>,
}

impl<T> Latched<T> {
    pub fn new(value: T) -> Self {
        Self { latch: Latch::default(), value: Lock::new(value) }
    }

    #[inline]
    #[track_caller]
    pub fn read<'a>(&'a self, cx: &'a Context) -> impl Deref<Target = T> {
        self.value.read(cx)
    }

    #[inline]
    #[track_caller]
    pub fn write<'a>(&'a self, cx: &'a Context) -> impl DerefMut<Target = T> {
        self.value.write(cx)
    }

    #[inline]
    pub fn latch<'a>(&'a self, cx: &'a Parallel) -> Option<Guard<'a, T>> {
        self.latch.close(self.value.as_ptr(), cx)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::rc::Rc;

    use super::*;
    use crate::testing::heap;

    thread_local! {
        pub static IS_PARALLEL: Cell<bool> = const { Cell::new(false) };
    }

    #[test]
    #[should_panic(expected = "needs a latch")]
    fn a_count_that_changes_for_a_moment_in_the_shared_mode_is_caught() {
        heap::use_arena();
        let counted = Rc::new(1);
        Parallel::pretend(crate::testing::start(), |_| drop(core::hint::black_box(counted.clone())));
    }

    #[test]
    #[should_panic(expected = "needs a latch")]
    fn a_cell_that_is_set_after_its_latch_is_let_go_is_caught() {
        heap::use_arena();
        let object = Box::new((Latched::new(()), Cell::new(1)));
        Parallel::pretend(crate::testing::start(), |cx| object.0.latch(cx).map(drop).map(|()| object.1.set(2)));
    }

    #[test]
    #[should_panic(expected = "the heap needs")]
    fn an_allocation_in_the_shared_mode_is_caught() {
        Parallel::pretend(crate::testing::start(), |_| drop(core::hint::black_box(Box::new(1))));
    }

    #[test]
    #[cfg(debug_assertions)]
    #[should_panic(expected = "this needs")]
    fn a_lock_in_the_shared_mode_is_caught() {
        Parallel::pretend(crate::testing::start(), |_| Lock::new(1).get());
    }

    #[test]
    fn a_latch_has_one_holder() {
        let latched = Latched::new(1);
        Parallel::pretend(crate::testing::start(), |cx| {
            let first = latched.latch(cx);
            assert!(first.is_some() && latched.latch(cx).is_none());
            drop(first);
            assert!(latched.latch(cx).is_some());
        });
    }
}

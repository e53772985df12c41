//! How a call blocks. Each thread has a stack of its own in here, so waiting is a plain function call.

use alloc::rc::Weak;
use alloc::vec::Vec;
use core::cell::UnsafeCell;
use core::ops::{Deref, DerefMut};

use linux_raw_sys::general::{POLLIN, POLLOUT, POLLRDNORM, POLLWRNORM};

use super::parallel::{Guard, Latch, Parallel};
use super::{Context, KernelRef, Layer, Lock, order};
use crate::sched::time::Deadline;
use crate::{Errno, Result, sched};

/// `POLL*` bits, which are also `EPOLL*` bits.
pub type Events = u32;

pub const READABLE: Events = POLLIN | POLLRDNORM;
pub const WRITABLE: Events = POLLOUT | POLLWRNORM;

/// Told of a queue's events. A thread is one, and wakes up.
pub trait Watcher {
    /// The waker may hold its own locks: take note and wake others, but don't call into the file.
    fn notify(&self, events: Events, cx: &Context);

    /// None, unless it shares a queue's events with others, of whom one is enough. Then, whether it will act on these
    /// now.
    fn takes_alone(&self, _: Events, _: &Context) -> Option<bool> {
        None
    }

    /// Whether [`Self::notify`] would do nothing.
    fn is_unmoved_by(&self, _: Events, _: &Parallel) -> bool {
        false
    }
}

#[derive(Default)]
pub struct WaitQueue {
    watchers: Lock<Vec<Weak<dyn Watcher>>>,
}

impl WaitQueue {
    /// The watcher stays until it is removed or dropped.
    pub fn add(&self, watcher: Weak<dyn Watcher>, cx: &Context) {
        let mut watchers = self.watchers.write(cx);
        if watchers.len() == watchers.capacity() {
            watchers.retain(|watcher| watcher.strong_count() > 0);
        }
        watchers.push(watcher);
    }

    pub fn remove(&self, watcher: &Weak<dyn Watcher>, cx: &Context) {
        self.watchers.write(cx).retain(|other| !other.ptr_eq(watcher));
    }

    pub fn is_watched(&self, cx: &Context) -> bool {
        self.watchers.read(cx).iter().any(|watcher| watcher.strong_count() > 0)
    }

    /// For the shared mode, which can wake nobody: `None` unless [`Self::wake`] would do nothing.
    #[inline]
    pub fn unmoved_by(&self, events: Events, cx: &Parallel) -> Option<()> {
        let is_unmoved =
            |watcher: &Weak<dyn Watcher>| cx.upgrade(watcher).is_none_or(|it| it.is_unmoved_by(events, cx));
        self.watchers.peek(cx).iter().all(is_unmoved).then_some(())
    }

    /// The opposite of [`Self::is_watched`], for the shared mode.
    #[inline]
    pub fn is_deserted(&self, cx: &Parallel) -> bool {
        self.watchers.peek(cx).iter().all(|watcher| watcher.strong_count() == 0)
    }

    /// Tells every watcher, but see [`Watcher::takes_alone`]. It doesn't switch threads.
    pub fn wake(&self, events: Events, cx: &Context) {
        let mut is_taken = false;
        for index in 0.. {
            let Some(watcher) = self.watchers.read(cx).get(index).map(Weak::upgrade) else { break };
            let Some(watcher) = watcher else { continue };
            match watcher.takes_alone(events, cx) {
                Some(_) if is_taken => continue,
                takes => is_taken |= takes == Some(true),
            }
            watcher.notify(events, cx);
        }
    }

    /// Repeats `attempt`, after each wake-up, while it gives `EAGAIN`.
    ///
    /// At the deadline that is the result. A signal gives [`Errno::RESTART`], or `EINTR` if there is a deadline.
    pub fn retry<C: Layer, T>(
        &self,
        deadline: Deadline,
        cx: &mut C,
        mut attempt: impl FnMut(&mut C) -> Result<T>,
    ) -> Result<T> {
        loop {
            match attempt(cx) {
                Err(Errno::EAGAIN) => {}
                result => return result,
            }
            match self.watching(cx.base_mut(), |cx| sched::sleep(deadline, cx)) {
                Ok(()) => {}
                Err(Errno::ETIMEDOUT) => return Err(Errno::EAGAIN),
                Err(error) => return Err(if deadline.is_some() { Errno::EINTR } else { error }),
            }
        }
    }

    /// [`Self::retry`] with no deadline, or just one attempt.
    pub fn retry_unless<C: Layer, T>(
        &self,
        nonblocking: bool,
        cx: &mut C,
        mut attempt: impl FnMut(&mut C) -> Result<T>,
    ) -> Result<T> {
        if nonblocking { attempt(cx) } else { self.retry(None, cx, attempt) }
    }

    /// Waits until `done`, whatever signals come: for what is sure to end, such as disk I/O.
    pub fn wait_uninterruptibly<C: Layer>(&self, cx: &mut C, mut done: impl FnMut(&C) -> bool) {
        while !done(cx) {
            self.watching(cx.base_mut(), |cx| sched::sleep_uninterruptibly(None, cx));
        }
    }

    pub fn watching<T>(&self, cx: &mut Context, sleep: impl FnOnce(&mut Context) -> T) -> T {
        let watcher = current_watcher(cx);
        self.add(watcher.clone(), cx);
        let result = sleep(cx);
        self.remove(&watcher, cx);
        result
    }
}

/// The current thread, to add to several queues before [`sched::sleep`].
pub fn current_watcher(cx: &Context) -> Weak<dyn Watcher> {
    cx.current().sched.watcher.clone()
}

/// For state that stays locked while its user blocks. Others sleep until it is their turn. `RANK` is its place in the
/// [`order`].
#[derive(Default)]
pub struct Mutex<T, const RANK: u8> {
    value: UnsafeCell<T>,
    is_held: Latch,
    released: WaitQueue,
}

pub struct MutexGuard<'a, T, const RANK: u8> {
    mutex: &'a Mutex<T, RANK>,
    kernel: KernelRef,
}

impl<T, const RANK: u8> Mutex<T, RANK> {
    pub fn new(value: T) -> Self {
        Self { value: UnsafeCell::new(value), is_held: Latch::default(), released: WaitQueue::default() }
    }

    #[track_caller]
    pub fn lock(&self, cx: &mut Context) -> MutexGuard<'_, T, RANK> {
        order::note_taking(RANK, cx);
        self.released.wait_uninterruptibly(cx, |cx| !self.is_held.replace(true, cx));
        MutexGuard { mutex: self, kernel: cx.kernel_ref() }
    }

    /// For one that the shared mode never [latches](Self::latch).
    #[inline]
    pub fn is_free(&self, _: &Parallel) -> bool {
        self.is_held.is_open()
    }

    /// For the shared mode. Nobody can begin to wait meanwhile, so there is nobody to wake afterwards.
    #[inline]
    pub fn latch<'a>(&'a self, cx: &'a Parallel) -> Option<Guard<'a, T>> {
        self.is_held.close(self.value.get(), cx)
    }
}

impl<T, const RANK: u8> Deref for MutexGuard<'_, T, RANK> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: there is one guard at a time.
        unsafe { &*self.mutex.value.get() }
    }
}

impl<T, const RANK: u8> DerefMut for MutexGuard<'_, T, RANK> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { &mut *self.mutex.value.get() }
    }
}

impl<T, const RANK: u8> Drop for MutexGuard<'_, T, RANK> {
    fn drop(&mut self) {
        self.kernel.enter(&self.mutex.is_held, |is_held, cx: &Context| {
            is_held.replace(false, cx);
            order::note_release(RANK, cx);
        });
        self.kernel.enter(&self.mutex.released, |released, cx: &Context| released.wake(0, cx));
    }
}

#[cfg(test)]
mod tests {
    use alloc::rc::Rc;

    use super::*;
    use crate::sched::time::{self, SECOND};

    #[test]
    fn a_wait_ends_at_its_deadline() {
        let cx = crate::testing::start();
        let deadline = time::monotonic(cx) + SECOND;
        assert_eq!(WaitQueue::default().retry(Some(deadline), cx, |_| Err::<(), _>(Errno::EAGAIN)), Err(Errno::EAGAIN));
        assert_eq!(time::monotonic(cx), deadline);
    }

    #[test]
    fn a_mutex_keeps_others_out_while_its_holder_sleeps() {
        let cx = crate::testing::start();
        let order = Rc::new(Mutex::<_, 0>::new(Vec::new()));
        let mut held = order.lock(cx);
        let other = order.clone();
        sched::spawn(cx, move |cx| other.lock(cx).push("second")).unwrap();
        sched::sleep_uninterruptibly(time::after(SECOND, cx), cx);
        held.push("first");
        drop(held);
        sched::yield_now(cx);
        assert_eq!(*order.lock(cx), ["first", "second"]);
    }
}

//! How a call blocks. Each thread has a stack of its own in here, so waiting is a plain function call.

use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::{RefCell, RefMut};
use core::ops::{Deref, DerefMut};

use crate::time::Deadline;
use crate::{Errno, Result, sched, task};

/// `POLL*` bits, which are also `EPOLL*` bits.
pub type Events = u32;

/// Told of a queue's events. A thread is one, and wakes up.
pub trait Watcher {
    /// The waker may have its own state borrowed: take note, wake others, and neither block nor call into the file.
    fn notify(&self, events: Events);

    /// None, unless it shares a queue's events with others, of whom one is enough. Then, whether it will act on these now.
    fn takes_alone(&self, _: Events) -> Option<bool> {
        None
    }
}

#[derive(Default)]
pub struct WaitQueue {
    watchers: RefCell<Vec<Weak<dyn Watcher>>>,
}

impl WaitQueue {
    /// The watcher stays until it is removed or dropped.
    pub fn add(&self, watcher: Weak<dyn Watcher>) {
        let mut watchers = self.watchers.borrow_mut();
        if watchers.len() == watchers.capacity() {
            watchers.retain(|watcher| watcher.strong_count() > 0);
        }
        watchers.push(watcher);
    }

    pub fn remove(&self, watcher: &Weak<dyn Watcher>) {
        self.watchers.borrow_mut().retain(|other| !other.ptr_eq(watcher));
    }

    pub fn is_watched(&self) -> bool {
        self.watchers.borrow().iter().any(|watcher| watcher.strong_count() > 0)
    }

    /// Tells every watcher, but see [`Watcher::takes_alone`]. It doesn't switch threads.
    pub fn wake(&self, events: Events) {
        let mut is_taken = false;
        for index in 0.. {
            let Some(watcher) = self.watchers.borrow().get(index).map(Weak::upgrade) else { break };
            let Some(watcher) = watcher else { continue };
            match watcher.takes_alone(events) {
                Some(_) if is_taken => continue,
                takes => is_taken |= takes == Some(true),
            }
            watcher.notify(events);
        }
    }

    /// Repeats `attempt`, after each wake-up, while it gives `EAGAIN`.
    ///
    /// At the deadline that is the result. A signal gives [`Errno::RESTART`], or `EINTR` if there is a deadline.
    pub fn retry<T>(&self, deadline: Deadline, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            match attempt() {
                Err(Errno::EAGAIN) => {}
                result => return result,
            }
            match self.watching(|| sched::sleep(deadline)) {
                Ok(()) => {}
                Err(Errno::ETIMEDOUT) => return Err(Errno::EAGAIN),
                Err(error) => return Err(if deadline.is_some() { Errno::EINTR } else { error }),
            }
        }
    }

    /// [`Self::retry`] with no deadline, or just one attempt.
    pub fn retry_unless<T>(&self, nonblocking: bool, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        if nonblocking { attempt() } else { self.retry(None, attempt) }
    }

    /// Waits until `done`, whatever signals come: for what is sure to end, such as disk I/O.
    pub fn wait_uninterruptibly(&self, mut done: impl FnMut() -> bool) {
        while !done() {
            self.watching(|| sched::sleep_uninterruptibly(None));
        }
    }

    fn watching<T>(&self, sleep: impl FnOnce() -> T) -> T {
        let watcher = current_watcher();
        self.add(watcher.clone());
        let result = sleep();
        self.remove(&watcher);
        result
    }
}

/// The current thread, to add to several queues before [`sched::sleep`].
pub fn current_watcher() -> Weak<dyn Watcher> {
    Rc::downgrade(&task::thread()) as _
}

/// Like a `RefCell`, for state that stays borrowed while its user blocks. Others wait their turn.
#[derive(Default)]
pub struct Mutex<T> {
    value: RefCell<T>,
    released: WaitQueue,
}

pub struct MutexGuard<'a, T> {
    value: RefMut<'a, T>,
    released: &'a WaitQueue,
}

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self { value: RefCell::new(value), released: WaitQueue::default() }
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.value.try_borrow_mut().ok().map(|value| MutexGuard { value, released: &self.released })
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.released.wait_uninterruptibly(|| self.value.try_borrow_mut().is_ok());
        MutexGuard { value: self.value.borrow_mut(), released: &self.released }
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for MutexGuard<'_, T> {
    fn drop(&mut self) {
        self.released.wake(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::{self, SECOND};

    #[test]
    fn a_wait_ends_at_its_deadline() {
        let deadline = time::monotonic() + SECOND;
        assert_eq!(WaitQueue::default().retry(Some(deadline), || Err::<(), _>(Errno::EAGAIN)), Err(Errno::EAGAIN));
        assert_eq!(time::monotonic(), deadline);
    }

    #[test]
    fn a_mutex_keeps_others_out_while_its_holder_sleeps() {
        let order = Rc::new(Mutex::new(Vec::new()));
        let mut held = order.lock();
        let other = order.clone();
        sched::spawn(move || other.lock().push("second")).unwrap();
        sched::sleep_uninterruptibly(time::after(SECOND));
        held.push("first");
        drop(held);
        sched::yield_now();
        assert_eq!(*order.lock(), ["first", "second"]);
    }
}

//! timerfd: a timer to wait for.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::POLLIN;

use crate::file::{File, OpenFile};
use crate::time::{self, Deadline, Nanos, Timer};
use crate::user::Sink;
use crate::wait::{Events, WaitQueue};
use crate::{Errno, Result};

/// Expiries are counted when they are read, so a short interval costs nothing while nobody reads.
pub struct TimerFile {
    /// Absolute times are on the wall clock.
    pub wall: bool,
    /// The first expiry that hasn't been read. One from before the host's boot is negative.
    first: Cell<Option<i128>>,
    interval: Cell<Nanos>,
    timer: Timer,
    queue: Rc<WaitQueue>,
}

impl TimerFile {
    pub fn new(wall: bool) -> Self {
        let queue = Rc::new(WaitQueue::default());
        let woken = queue.clone();
        Self {
            wall,
            first: Cell::new(None),
            interval: Cell::new(0),
            timer: Timer::new(move || woken.wake(POLLIN)),
            queue,
        }
    }

    pub fn set(&self, first: Option<i128>, interval: Nanos) {
        self.first.set(first);
        self.interval.set(interval);
        self.timer.set(first.map(time::clamped));
        if self.readiness() != 0 {
            self.timer.set(None);
            self.queue.wake(POLLIN);
        }
    }

    /// The time to the next expiry, or 0, and the interval.
    pub fn get(&self) -> (Nanos, Nanos) {
        let now = time::monotonic();
        (self.expiries(now).1.map_or(0, |next| next - now), self.interval.get())
    }

    /// How many are unread, and when the next will be.
    fn expiries(&self, now: Nanos) -> (u64, Deadline) {
        match (self.first.get(), i128::from(self.interval.get()), i128::from(now)) {
            (Some(first), 0, now) if first <= now => (1, None),
            (Some(first), interval, now) if first <= now => {
                let count = (now - first) / interval + 1;
                (time::clamped(count), Some(time::clamped(first + count * interval)))
            }
            (first, ..) => (0, first.map(time::clamped)),
        }
    }
}

impl File for TimerFile {
    fn read(&self, open: &OpenFile, to: &mut Sink) -> Result<usize> {
        if to.remaining() < size_of::<u64>() {
            return Err(Errno::EINVAL);
        }
        let expired = || Some(self.expiries(time::monotonic())).filter(|(count, _)| *count != 0).ok_or(Errno::EAGAIN);
        let (count, next) = self.queue.retry_unless(open.is_nonblocking(), expired)?;
        self.set(next.map(Into::into), self.interval.get());
        to.write(&count.to_ne_bytes())
    }

    fn seek(&self, _: i64, _: u32) -> Result<u64> {
        Ok(0)
    }

    fn name(&self) -> Vec<u8> {
        b"anon_inode:[timerfd]".into()
    }

    fn readiness(&self) -> Events {
        if self.first.get().is_some_and(|first| first <= time::monotonic().into()) { POLLIN } else { 0 }
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.queue)
    }
}

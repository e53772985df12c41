//! timerfd: a timer to wait for.

use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::POLLIN;

use super::Context;
use crate::fs::file::{File, OpenFile};
use crate::memory::user::Sink;
use crate::sched::time::{self, Deadline, MILLISECOND, Nanos, SECOND, Timer};
use crate::sched::wait::{Events, WaitQueue};
use crate::{Errno, Result};

/// Nothing tells us when the host's clock is set, so a timer on the wall clock looks this often.
const CLOCK_CHECK: Nanos = SECOND;
/// A smaller change may be only the time between reading the two clocks.
const SMALLEST_STEP: Nanos = MILLISECOND;

/// How far the wall clock is ahead of the monotonic one. Only setting it changes that.
fn wall_lead(cx: &Context) -> i128 {
    loop {
        let (before, wall, after) = (time::monotonic(cx), time::wall(cx), time::monotonic(cx));
        if after - before < SMALLEST_STEP / 2 {
            return i128::from(wall) - i128::from(after);
        }
    }
}

pub struct TimerFile(pub Rc<Schedule>);

/// Expiries are counted when they are read, so a short interval costs nothing while nobody reads.
pub struct Schedule {
    /// Absolute times are on the wall clock.
    pub wall: bool,
    /// The first expiry that hasn't been read. One from before the host's boot is negative.
    first: Cell<Option<i128>>,
    interval: Cell<Nanos>,
    /// While it is set to a time on the wall clock: that clock's [lead](wall_lead) when last seen.
    lead: Cell<Option<i128>>,
    /// `TFD_TIMER_CANCEL_ON_SET`, and whether that has happened since the last read.
    cancels: Cell<bool>,
    is_cancelled: Cell<bool>,
    timer: Timer,
    queue: WaitQueue,
}

impl TimerFile {
    pub fn new(wall: bool) -> Self {
        Self(Rc::new_cyclic(|this: &Weak<Schedule>| {
            let this = this.clone();
            let timer = Timer::new(move |cx: &Context| this.upgrade().into_iter().for_each(|it| it.wake_or_wait(cx)));
            let (first, interval, lead, cancels, is_cancelled, queue) = Default::default();
            Schedule { wall, first, interval, lead, cancels, is_cancelled, timer, queue }
        }))
    }
}

impl Schedule {
    pub fn set(&self, first: Option<i128>, interval: Nanos, cx: &Context) {
        self.start(first, interval, None, false, cx);
    }

    pub fn set_on_wall(&self, first: Option<Nanos>, interval: Nanos, cancels: bool, cx: &Context) {
        let lead = wall_lead(cx);
        self.start(first.map(|time| i128::from(time) - lead), interval, Some(lead), cancels, cx);
    }

    fn start(&self, first: Option<i128>, interval: Nanos, lead: Option<i128>, cancels: bool, cx: &Context) {
        self.first.set(first);
        self.interval.set(interval);
        self.lead.set(lead);
        self.cancels.set(cancels);
        self.is_cancelled.set(false);
        self.wake_or_wait(cx);
    }

    fn wake_or_wait(&self, cx: &Context) {
        if self.is_ready(cx) {
            self.timer.set(None, cx);
            return self.queue.wake(POLLIN, cx);
        }
        let follows_clock = self.lead.get().is_some() && (self.first.get().is_some() || self.cancels.get());
        let check = follows_clock.then_some(CLOCK_CHECK).and_then(|it| time::after(it, cx));
        self.timer.set(time::earliest(self.first.get().map(time::clamped), check), cx);
    }

    fn follow_clock(&self, cx: &Context) {
        let Some(before) = self.lead.get() else { return };
        let step = wall_lead(cx) - before;
        if step.abs() >= SMALLEST_STEP.into() {
            self.lead.set(Some(before + step));
            self.first.set(self.first.get().map(|first| first - step));
            self.is_cancelled.set(self.cancels.get());
        }
    }

    fn is_ready(&self, cx: &Context) -> bool {
        self.follow_clock(cx);
        self.is_cancelled.get() || self.first.get().is_some_and(|first| first <= time::monotonic(cx).into())
    }

    /// The time to the next expiry, or 0, and the interval.
    pub fn get(&self, cx: &Context) -> (Nanos, Nanos) {
        self.follow_clock(cx);
        let now = time::monotonic(cx);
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
    fn read(&self, open: &OpenFile, to: &mut Sink, cx: &mut Context) -> Result<usize> {
        if to.remaining() < size_of::<u64>() {
            return Err(Errno::EINVAL);
        }
        let schedule = &self.0;
        schedule
            .queue
            .retry_unless(open.is_nonblocking(), cx, |cx| schedule.is_ready(cx).then_some(()).ok_or(Errno::EAGAIN))?;
        let ((count, next), is_cancelled) = (schedule.expiries(time::monotonic(cx)), schedule.is_cancelled.take());
        schedule.first.set(next.map(Into::into));
        schedule.wake_or_wait(cx);
        if is_cancelled { Err(Errno::ECANCELED) } else { to.write(&count.to_ne_bytes()) }
    }

    fn seek(&self, _: i64, _: u32, _: &mut Context) -> Result<u64> {
        Ok(0)
    }

    fn name(&self, _: &Context) -> Vec<u8> {
        b"anon_inode:[timerfd]".into()
    }

    fn readiness(&self, cx: &Context) -> Events {
        if self.0.is_ready(cx) { POLLIN } else { 0 }
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.0.queue)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Nanos = 3600 * SECOND;

    /// Waits for a timer that is due in two hours, after the clock has been put forward by one.
    fn read_after_step(cancels: bool, cx: &mut Context) -> (Result<usize>, Nanos) {
        let (file, start) = (TimerFile::new(true), time::monotonic(cx));
        // It was set while the clock showed an hour less.
        file.0.start(Some((start + 2 * HOUR).into()), 0, Some(wall_lead(cx)), cancels, cx);
        file.0.lead.set(Some(wall_lead(cx) - i128::from(HOUR)));
        crate::sched::sleep_uninterruptibly(time::after(2 * CLOCK_CHECK, cx), cx);
        assert_eq!(file.0.is_cancelled.get(), cancels);
        let open = OpenFile::new(file, 0);
        (open.file.read(&open, &mut Sink::slice(&mut [0; 8]), cx), time::monotonic(cx) - start)
    }

    #[test]
    fn a_timer_on_the_wall_clock_follows_it_or_is_cancelled_when_it_is_set() {
        let cx = crate::testing::start();
        assert_eq!(read_after_step(false, cx), (Ok(8), HOUR));
        assert_eq!(read_after_step(true, cx), (Err(Errno::ECANCELED), 2 * CLOCK_CHECK));
    }
}

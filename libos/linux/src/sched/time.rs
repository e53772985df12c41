//! Clocks and timers.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use core::cell::Cell;

use linux_raw_sys::general::{timespec, timeval};

use super::{Context, Layer, Lock};
use crate::{Errno, Result};

pub use crate::platform::Nanos;
/// A time on the monotonic clock, or never.
pub type Deadline = Option<Nanos>;

pub const MICROSECOND: Nanos = 1_000;
pub const MILLISECOND: Nanos = 1_000_000;
pub const SECOND: Nanos = 1_000_000_000;
/// The unit of `times`, and of the times in `/proc`.
pub const CLOCK_TICK: Nanos = 10 * MILLISECOND;

pub fn monotonic(cx: &Context) -> Nanos {
    cx.platform().monotonic()
}

pub fn wall(cx: &Context) -> Nanos {
    cx.platform().wall()
}

pub fn after(span: Nanos, cx: &Context) -> Deadline {
    Some(monotonic(cx).saturating_add(span))
}

/// The host doesn't tell us when its wall clock is set. Whatever depends on that looks again after this long.
pub const WALL_RECHECK: Nanos = SECOND;

/// When to wake for a time on the wall clock. It is past only once that time has come: until then, ask again.
pub fn on_wall(time: Nanos, cx: &Context) -> Deadline {
    after(time.saturating_sub(wall(cx)).min(WALL_RECHECK), cx)
}

pub fn clamped(time: i128) -> Nanos {
    time.max(0).try_into().unwrap_or(Nanos::MAX)
}

pub fn earliest(a: Deadline, b: Deadline) -> Deadline {
    a.into_iter().chain(b).min()
}

pub fn from_timespec(time: timespec) -> Result<Nanos> {
    if time.tv_sec < 0 || !(0..SECOND.cast_signed()).contains(&time.tv_nsec) {
        return Err(Errno::EINVAL);
    }
    Ok(time
        .tv_sec
        .cast_unsigned()
        .saturating_mul(SECOND)
        .saturating_add(time.tv_nsec.cast_unsigned())
        .min(i64::MAX as u64))
}

pub fn from_timeval(time: timeval) -> Result<Nanos> {
    from_timespec(timespec { tv_sec: time.tv_sec, tv_nsec: time.tv_usec.saturating_mul(MICROSECOND.cast_signed()) })
}

pub fn to_timespec(time: Nanos) -> timespec {
    timespec { tv_sec: (time / SECOND).cast_signed(), tv_nsec: (time % SECOND).cast_signed() }
}

pub fn to_timeval(time: Nanos) -> timeval {
    timeval { tv_sec: (time / SECOND).cast_signed(), tv_usec: (time % SECOND / MICROSECOND).cast_signed() }
}

/// The timers that are set, by deadline and then by address.
#[derive(Default)]
pub struct Timers(Lock<BTreeMap<(Nanos, usize), Rc<Alarm>>>);

struct Alarm {
    deadline: Cell<Deadline>,
    /// The serial number of the virtual processor that last set it.
    setter: Cell<u64>,
    expire: Box<dyn Fn(&Context)>,
}

/// Calls a function once each time that it has been set and its time has come. Dropping it cancels it.
pub struct Timer {
    alarm: Rc<Alarm>,
    /// Where it was last set.
    timers: Cell<Option<&'static Timers>>,
}

impl Timer {
    /// `expire` runs in the scheduler, on any thread's stack.
    pub fn new<C: Layer>(expire: impl Fn(&C) + 'static) -> Self {
        let expire = Box::new(move |cx: &Context| expire(C::from_base(cx)));
        Self {
            alarm: Rc::new(Alarm { deadline: Cell::new(None), setter: Cell::new(0), expire }),
            timers: Cell::new(None),
        }
    }

    pub fn set(&self, deadline: Deadline, cx: &Context) {
        self.cancel();
        if let Some(new) = deadline {
            let timers = &cx.sched().timers;
            self.timers.set(Some(timers));
            self.alarm.deadline.set(deadline);
            self.alarm.setter.set(cx.vcpu().serial);
            timers.0.write(cx).insert((new, Rc::as_ptr(&self.alarm).addr()), self.alarm.clone());
        }
    }

    #[inline]
    fn cancel(&self) {
        if let (Some(old), Some(timers)) = (self.alarm.deadline.take(), self.timers.get()) {
            let key = (old, Rc::as_ptr(&self.alarm).addr());
            timers.0.update(move |timers| timers.remove(&key));
        }
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl Timers {
    pub(crate) fn next(&self, cx: &Context) -> Deadline {
        self.0.read(cx).first_key_value().map(|((deadline, _), _)| *deadline)
    }

    pub(crate) fn next_set_by(&self, vcpu: u64, cx: &Context) -> Deadline {
        self.0.read(cx).values().find(|alarm| alarm.setter.get() == vcpu)?.deadline.get()
    }

    pub(crate) fn expire(&self, now: Nanos, cx: &Context) {
        while self.next(cx).is_some_and(|deadline| deadline <= now) {
            let Some((_, alarm)) = self.0.write(cx).pop_first() else { break };
            alarm.deadline.set(None);
            (alarm.expire)(cx);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{sched, testing};

    #[test]
    fn a_wait_for_a_time_on_the_wall_clock_follows_that_clock_when_it_is_set() {
        let cx = crate::testing::start();
        const HOUR: Nanos = 3600 * SECOND;
        for (step, length) in [(HOUR.cast_signed() / 2, HOUR / 2), (-HOUR.cast_signed(), 2 * HOUR)] {
            let (start, end) = (monotonic(cx), wall(cx) + HOUR);
            let setter = Timer::new(move |cx: &Context| testing::set_wall_clock(wall(cx).strict_add_signed(step), cx));
            setter.set(after(SECOND, cx), cx);
            while sched::sleep(on_wall(end, cx), cx).is_ok() {}
            assert_eq!(monotonic(cx) - start, length);
        }
    }
}

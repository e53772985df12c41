//! Clocks and timers.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::{timespec, timeval};

use crate::{Errno, Result, host, kernel};

pub type Nanos = u64;
/// A time on the monotonic clock, or never.
pub type Deadline = Option<Nanos>;

pub const MICROSECOND: Nanos = 1_000;
pub const MILLISECOND: Nanos = 1_000_000;
pub const SECOND: Nanos = 1_000_000_000;
/// The unit of `times`, and of the times in `/proc`.
pub const CLOCK_TICK: Nanos = 10 * MILLISECOND;

pub fn monotonic() -> Nanos {
    kernel().platform.monotonic()
}

pub fn wall() -> Nanos {
    kernel().platform.wall()
}

pub fn after(span: Nanos) -> Deadline {
    Some(monotonic().saturating_add(span))
}

/// The host doesn't tell us when its wall clock is set. Whatever depends on that looks again after this long.
pub const WALL_PATIENCE: Nanos = SECOND;

/// When to wake for a time on the wall clock. It is past only once that time has come: until then, ask again.
pub fn on_wall(time: Nanos) -> Deadline {
    after(time.saturating_sub(wall()).min(WALL_PATIENCE))
}

pub fn clamped(time: i128) -> Nanos {
    time.max(0).try_into().unwrap_or(Nanos::MAX)
}

pub fn earliest(a: Deadline, b: Deadline) -> Deadline {
    a.into_iter().chain(b).min()
}

pub fn from_timespec(time: timespec) -> Result<Nanos> {
    if time.tv_sec < 0 || !(0..SECOND as i64).contains(&time.tv_nsec) {
        return Err(Errno::EINVAL);
    }
    Ok((time.tv_sec as u64).saturating_mul(SECOND).saturating_add(time.tv_nsec as u64).min(i64::MAX as u64))
}

pub fn from_timeval(time: timeval) -> Result<Nanos> {
    from_timespec(timespec { tv_sec: time.tv_sec, tv_nsec: time.tv_usec.saturating_mul(MICROSECOND as i64) })
}

pub fn to_timespec(time: Nanos) -> timespec {
    timespec { tv_sec: (time / SECOND) as i64, tv_nsec: (time % SECOND) as i64 }
}

pub fn to_timeval(time: Nanos) -> timeval {
    timeval { tv_sec: (time / SECOND) as i64, tv_usec: (time % SECOND / MICROSECOND) as i64 }
}

/// The timers that are set, by deadline and then by address.
#[derive(Default)]
pub struct Timers(RefCell<BTreeMap<(Nanos, usize), Rc<Alarm>>>);

struct Alarm {
    deadline: Cell<Deadline>,
    /// The serial number of the host process that last set it.
    setter: Cell<u64>,
    ring: Box<dyn Fn()>,
}

/// Calls a function once each time that it has been set and its time has come. Dropping it cancels it.
pub struct Timer(Rc<Alarm>);

impl Timer {
    /// `ring` runs in the scheduler, on any thread's stack. It may set timers and wake queues, and must not block.
    pub fn new(ring: impl Fn() + 'static) -> Self {
        Self(Rc::new(Alarm { deadline: Cell::new(None), setter: Cell::new(0), ring: Box::new(ring) }))
    }

    pub fn deadline(&self) -> Deadline {
        self.0.deadline.get()
    }

    pub fn set(&self, deadline: Deadline) {
        let address = Rc::as_ptr(&self.0) as usize;
        if let Some(old) = self.0.deadline.replace(deadline) {
            kernel().timers.0.borrow_mut().remove(&(old, address));
        }
        if let Some(new) = deadline {
            self.0.setter.set(host::this().serial);
            kernel().timers.0.borrow_mut().insert((new, address), self.0.clone());
        }
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.set(None);
    }
}

impl Timers {
    pub(crate) fn next(&self) -> Deadline {
        self.0.borrow().first_key_value().map(|((deadline, _), _)| *deadline)
    }

    pub(crate) fn next_set_by(&self, host: u64) -> Deadline {
        self.0.borrow().values().find(|alarm| alarm.setter.get() == host)?.deadline.get()
    }

    pub(crate) fn ring_due(&self, now: Nanos) {
        while self.next().is_some_and(|deadline| deadline <= now) {
            let Some((_, alarm)) = self.0.borrow_mut().pop_first() else { break };
            alarm.deadline.set(None);
            (alarm.ring)();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{sched, testing};

    #[test]
    fn a_wait_for_a_time_on_the_wall_clock_follows_that_clock_when_it_is_set() {
        const HOUR: Nanos = 3600 * SECOND;
        for (step, length) in [(HOUR as i64 / 2, HOUR / 2), (-(HOUR as i64), 2 * HOUR)] {
            let (start, end) = (monotonic(), wall() + HOUR);
            let setter = Timer::new(move || testing::set_wall_clock(wall().strict_add_signed(step)));
            setter.set(after(SECOND));
            while sched::sleep(on_wall(end)).is_ok() {}
            assert_eq!(monotonic() - start, length);
        }
    }
}

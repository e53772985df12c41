//! Clocks, sleeping, and timers that send signals.

use alloc::rc::Rc;

use linux_raw_sys::general::{
    CLOCK_MONOTONIC, CLOCK_MONOTONIC_COARSE, CLOCK_REALTIME, CLOCK_REALTIME_COARSE, CLOCK_THREAD_CPUTIME_ID,
    ITIMER_REAL, SIGALRM, SIGEV_NONE, SIGEV_SIGNAL, SIGEV_THREAD, SIGEV_THREAD_ID, TIMER_ABSTIME, timespec, timeval,
};
use solo5_abi::linux::TICK_NANOSECONDS;

use super::Task;
use crate::memory::user::UserPtr;
use crate::sched::time::{self, CLOCK_TICK, SECOND};
use crate::task::clock::Clock;
use crate::task::signal;
use crate::task::signal::timers::{Setting, SignalEvent};
use crate::{Errno, Result, sched, task};

/// The interval, then the value.
type Pair<T> = UserPtr<[T; 2]>;

impl Task {
    fn clock_gettime(&mut self, clock: i32, to: UserPtr<timespec>) -> Result<()> {
        to.write(time::to_timespec(Clock::from_id(clock, self)?.now(self)), self)
    }

    fn clock_getres(&mut self, clock: i32, to: UserPtr<timespec>) -> Result<()> {
        Clock::from_id(clock, self)?;
        // The vDSO reads the host's coarse clocks, whose step is a tick on most hosts.
        let is_coarse = matches!(clock.cast_unsigned(), CLOCK_REALTIME_COARSE | CLOCK_MONOTONIC_COARSE);
        to.write_unless_null(time::to_timespec(if is_coarse { TICK_NANOSECONDS } else { 1 }), self)
    }

    /// The wall clock is the host's.
    fn clock_settime(&mut self, clock: i32, time: UserPtr<timespec>) -> Result<()> {
        time::from_timespec(time.read(self)?)?;
        Clock::from_id(clock, self)?;
        // Of the others, Linux has no way to set any.
        Err(if clock <= CLOCK_REALTIME.cast_signed() { Errno::EPERM } else { Errno::EINVAL })
    }

    fn gettimeofday(&mut self, to: UserPtr<timeval>, zone: UserPtr<[i32; 2]>) -> Result<()> {
        to.write_unless_null(time::to_timeval(time::wall(self)), self)?;
        zone.write_unless_null([0; 2], self)
    }

    fn time(&mut self, to: UserPtr<i64>) -> Result<i64> {
        let seconds = (time::wall(self) / SECOND).cast_signed();
        to.write_unless_null(seconds, self).map(|()| seconds)
    }

    fn times(&mut self, to: UserPtr<[u64; 4]>) -> Result<u64> {
        let (own, children) = (self.process().current_usage(self), self.process().family.children_usage.get());
        to.write_unless_null(
            [own.user, own.system, children.user, children.system].map(|time| time / CLOCK_TICK),
            self,
        )?;
        Ok(time::monotonic(self) / CLOCK_TICK)
    }

    fn clock_nanosleep(
        &mut self,
        id: i32,
        flags: u32,
        time: UserPtr<timespec>,
        remainder: UserPtr<timespec>,
    ) -> Result<()> {
        let (clock, time) = (Clock::to_wait_on(id, self)?, time::from_timespec(time.read(self)?)?);
        let is_absolute = flags & TIMER_ABSTIME != 0;
        let clock = match clock {
            _ if id == CLOCK_THREAD_CPUTIME_ID.cast_signed() => return Err(Errno::EOPNOTSUPP),
            Clock::Thread(thread, _) if thread.ptr_eq(&Rc::downgrade(&self.thread())) => return Err(Errno::EINVAL),
            clock if is_absolute => clock,
            clock => clock.for_spans(),
        };
        let end = if is_absolute { time } else { clock.now(self).saturating_add(time) };
        // Programs sleep for no time to let other threads run.
        if time == 0 {
            sched::yield_now(self);
        }
        while let left @ 1.. = end.saturating_sub(clock.now(self)) {
            if sched::sleep(clock.next_look(left, self), self) == Err(Errno::RESTART) {
                if !is_absolute {
                    remainder.write_unless_null(time::to_timespec(left), self)?;
                }
                return Err(Errno::EINTR);
            }
        }
        Ok(())
    }

    fn getitimer(&mut self, which: u32, to: Pair<timeval>) -> Result<()> {
        let now = self.process().signals.timers.interval_timer(which, self)?.get(self);
        to.write([now.interval, now.value].map(time::to_timeval), self)
    }

    fn setitimer(&mut self, which: u32, new: Pair<timeval>, old: Pair<timeval>) -> Result<()> {
        let [interval, value] = new.read_unless_null(self)?.map_or([Ok(0); 2], |pair| pair.map(time::from_timeval));
        let setting = Setting { interval: interval?, value: value? };
        let before = self.process().signals.timers.interval_timer(which, self)?.set(setting, false, self);
        old.write_unless_null([before.interval, before.value].map(time::to_timeval), self)
    }

    fn alarm(&mut self, seconds: u32) -> Result<u64> {
        let setting = Setting { interval: 0, value: u64::from(seconds) * SECOND };
        let left = self.process().signals.timers.interval_timer(ITIMER_REAL, self)?.set(setting, false, self).value;
        Ok(((left + SECOND / 2) / SECOND).max((left != 0).into()))
    }

    fn timer_create(&mut self, clock: i32, event: UserPtr<SignalEvent>, to: UserPtr<i32>) -> Result<()> {
        let (thread, signal) = match event.read_unless_null(self)? {
            None => (None, Some((SIGALRM, None))),
            Some(SignalEvent { how: SIGEV_NONE, .. }) => (None, None),
            Some(SignalEvent {
                how: SIGEV_SIGNAL | SIGEV_THREAD, signal: signal @ 1..=signal::LAST, value, ..
            }) => (None, Some((signal, Some(value)))),
            Some(SignalEvent {
                how: SIGEV_THREAD_ID,
                signal: signal @ 1..=signal::LAST,
                value,
                thread: thread @ 1..,
            }) => (
                Some(Rc::downgrade(&task::find_own_thread(thread, self).or(Err(Errno::EINVAL))?)),
                Some((signal, Some(value))),
            ),
            Some(_) => return Err(Errno::EINVAL),
        };
        let timers = &self.process().signals.timers;
        let id = timers.create(Clock::to_wait_on(clock, self)?, thread, signal, self)?;
        to.write(id, self).inspect_err(|_| _ = timers.delete(id, self))
    }

    fn timer_gettime(&mut self, id: i32, to: Pair<timespec>) -> Result<()> {
        let now = self.process().signals.timers.get(id, self)?.get(self);
        to.write([now.interval, now.value].map(time::to_timespec), self)
    }

    fn timer_settime(&mut self, id: i32, flags: u32, new: Pair<timespec>, old: Pair<timespec>) -> Result<()> {
        let [interval, value] = new.read_unless_null(self)?.ok_or(Errno::EINVAL)?.map(time::from_timespec);
        let setting = Setting { interval: interval?, value: value? };
        let before = self.process().signals.timers.get(id, self)?.set(setting, flags & TIMER_ABSTIME != 0, self);
        old.write_unless_null([before.interval, before.value].map(time::to_timespec), self)
    }
}

calls! {
    __NR_clock_gettime => Task::clock_gettime,
    __NR_clock_getres => Task::clock_getres,
    __NR_clock_settime => Task::clock_settime,
    __NR_gettimeofday => Task::gettimeofday,
    __NR_settimeofday => |_, _: UserPtr, _: UserPtr| Err::<(), _>(Errno::EPERM),
    __NR_time => Task::time,
    __NR_times => Task::times,
    __NR_nanosleep => |task, time, remainder| task.clock_nanosleep(CLOCK_MONOTONIC.cast_signed(), 0, time, remainder),
    __NR_clock_nanosleep => Task::clock_nanosleep,
    __NR_getitimer => Task::getitimer,
    __NR_setitimer => Task::setitimer,
    __NR_alarm => Task::alarm,
    __NR_timer_create => Task::timer_create,
    __NR_timer_gettime => Task::timer_gettime,
    __NR_timer_settime => Task::timer_settime,
    __NR_timer_getoverrun => |task, id| Ok(task.process().signals.timers.get(id, task)?.overruns.get()),
    __NR_timer_delete => |task, id| task.process().signals.timers.delete(id, task),
}

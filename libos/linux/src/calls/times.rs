//! Clocks, sleeping, and timers that send signals.

use alloc::rc::Rc;

use linux_raw_sys::general::{
    CLOCK_MONOTONIC, CLOCK_MONOTONIC_COARSE, CLOCK_REALTIME_COARSE, CLOCK_THREAD_CPUTIME_ID, ITIMER_REAL, SIGALRM,
    SIGEV_NONE, SIGEV_SIGNAL, SIGEV_THREAD, SIGEV_THREAD_ID, TIMER_ABSTIME, timespec, timeval,
};
use solo5_abi::linux::TICK_NANOSECONDS;

use crate::clock::Clock;
use crate::sched::usage;
use crate::signal::timers::{Notice, Setting};
use crate::time::{self, CLOCK_TICK, SECOND};
use crate::user::UserPtr;
use crate::{Errno, Result, sched, signal, task};

fn clock_gettime(clock: i32, to: UserPtr<timespec>) -> Result<()> {
    to.write(time::to_timespec(Clock::from_id(clock)?.now()))
}

fn clock_getres(clock: i32, to: UserPtr<timespec>) -> Result<()> {
    Clock::from_id(clock)?;
    // The vDSO reads the host's coarse clocks, whose step is a tick on most hosts.
    let is_coarse = matches!(clock as u32, CLOCK_REALTIME_COARSE | CLOCK_MONOTONIC_COARSE);
    to.write_unless_null(time::to_timespec(if is_coarse { TICK_NANOSECONDS } else { 1 }))
}

/// The wall clock is the host's.
fn clock_settime(clock: i32, time: UserPtr<timespec>) -> Result<()> {
    time::from_timespec(time.read()?)?;
    Err(if matches!(Clock::from_id(clock)?, Clock::Monotonic) { Errno::EINVAL } else { Errno::EPERM })
}

fn gettimeofday(to: UserPtr<timeval>, zone: UserPtr<[i32; 2]>) -> Result<()> {
    to.write_unless_null(time::to_timeval(time::wall()))?;
    zone.write_unless_null([0; 2])
}

fn time(to: UserPtr<i64>) -> Result<i64> {
    let seconds = (time::wall() / SECOND) as i64;
    to.write_unless_null(seconds).map(|()| seconds)
}

fn times(to: UserPtr<[u64; 4]>) -> Result<u64> {
    let (own, children) = (usage::of_process(&task::process()), task::process().family.children_usage.get());
    to.write_unless_null([own.user, own.system, children.user, children.system].map(|time| time / CLOCK_TICK))?;
    Ok(time::monotonic() / CLOCK_TICK)
}

fn clock_nanosleep(id: i32, flags: u32, time: UserPtr<timespec>, remainder: UserPtr<timespec>) -> Result<()> {
    let (clock, time) = (Clock::to_wait_on(id)?, time::from_timespec(time.read()?)?);
    let is_absolute = flags & TIMER_ABSTIME != 0;
    let clock = match clock {
        _ if id == CLOCK_THREAD_CPUTIME_ID as i32 => return Err(Errno::EOPNOTSUPP),
        Clock::Thread(thread, _) if thread.ptr_eq(&Rc::downgrade(&task::thread())) => return Err(Errno::EINVAL),
        clock if is_absolute => clock,
        clock => clock.for_spans(),
    };
    let end = if is_absolute { time } else { clock.now().saturating_add(time) };
    // Programs sleep for no time to let other threads run.
    if time == 0 {
        sched::yield_now();
    }
    while let left @ 1.. = end.saturating_sub(clock.now()) {
        if sched::sleep(clock.next_look(left)) == Err(Errno::RESTART) {
            if !is_absolute {
                remainder.write_unless_null(time::to_timespec(left))?;
            }
            return Err(Errno::EINTR);
        }
    }
    Ok(())
}

/// The interval, then the value.
type Pair<T> = UserPtr<[T; 2]>;

fn getitimer(which: u32, to: Pair<timeval>) -> Result<()> {
    let now = task::process().signals.timers.interval_timer(which)?.get();
    to.write([now.interval, now.value].map(time::to_timeval))
}

fn setitimer(which: u32, new: Pair<timeval>, old: Pair<timeval>) -> Result<()> {
    let [interval, value] = new.read_unless_null()?.map_or([Ok(0); 2], |pair| pair.map(time::from_timeval));
    let setting = Setting { interval: interval?, value: value? };
    let before = task::process().signals.timers.interval_timer(which)?.set(setting, false);
    old.write_unless_null([before.interval, before.value].map(time::to_timeval))
}

fn alarm(seconds: u32) -> Result<u64> {
    let setting = Setting { interval: 0, value: u64::from(seconds) * SECOND };
    let left = task::process().signals.timers.interval_timer(ITIMER_REAL)?.set(setting, false).value;
    Ok(((left + SECOND / 2) / SECOND).max((left != 0).into()))
}

fn timer_create(clock: i32, notice: UserPtr<Notice>, to: UserPtr<i32>) -> Result<()> {
    let (thread, signal) = match notice.read_unless_null()? {
        None => (None, Some((SIGALRM, None))),
        Some(Notice { how: SIGEV_NONE, .. }) => (None, None),
        Some(Notice { how: SIGEV_SIGNAL | SIGEV_THREAD, signal: signal @ 1..=signal::LAST, value, .. }) => {
            (None, Some((signal, Some(value))))
        }
        Some(Notice { how: SIGEV_THREAD_ID, signal: signal @ 1..=signal::LAST, value, thread: thread @ 1.. }) => {
            (Some(Rc::downgrade(&task::find_own_thread(thread).or(Err(Errno::EINVAL))?)), Some((signal, Some(value))))
        }
        Some(_) => return Err(Errno::EINVAL),
    };
    let timers = &task::process().signals.timers;
    let id = timers.create(Clock::to_wait_on(clock)?, thread, signal)?;
    to.write(id).inspect_err(|_| _ = timers.delete(id))
}

fn timer_gettime(id: i32, to: Pair<timespec>) -> Result<()> {
    let now = task::process().signals.timers.get(id)?.get();
    to.write([now.interval, now.value].map(time::to_timespec))
}

fn timer_settime(id: i32, flags: u32, new: Pair<timespec>, old: Pair<timespec>) -> Result<()> {
    let [interval, value] = new.read_unless_null()?.ok_or(Errno::EINVAL)?.map(time::from_timespec);
    let setting = Setting { interval: interval?, value: value? };
    let before = task::process().signals.timers.get(id)?.set(setting, flags & TIMER_ABSTIME != 0);
    old.write_unless_null([before.interval, before.value].map(time::to_timespec))
}

calls! {
    __NR_clock_gettime => clock_gettime,
    __NR_clock_getres => clock_getres,
    __NR_clock_settime => clock_settime,
    __NR_gettimeofday => gettimeofday,
    __NR_settimeofday => |_: UserPtr, _: UserPtr| Err::<(), _>(Errno::EPERM),
    __NR_time => time,
    __NR_times => times,
    __NR_nanosleep => |time, remainder| clock_nanosleep(CLOCK_MONOTONIC as i32, 0, time, remainder),
    __NR_clock_nanosleep => clock_nanosleep,
    __NR_getitimer => getitimer,
    __NR_setitimer => setitimer,
    __NR_alarm => alarm,
    __NR_timer_create => timer_create,
    __NR_timer_gettime => timer_gettime,
    __NR_timer_settime => timer_settime,
    __NR_timer_getoverrun => |id| Ok(task::process().signals.timers.get(id)?.overruns.get()),
    __NR_timer_delete => |id| task::process().signals.timers.delete(id),
}

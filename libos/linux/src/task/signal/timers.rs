//! Timers that send signals: those of `setitimer` and of `timer_create`, and the limit on processor time.

use alloc::collections::BTreeMap;
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::{
    ITIMER_PROF, ITIMER_REAL, ITIMER_VIRTUAL, RLIMIT_CPU, RLIMIT_SIGPENDING, SI_KERNEL, SI_TIMER, SIGALRM, SIGKILL,
    SIGPROF, SIGVTALRM, SIGXCPU,
};

use super::{Info, bit, send_to_process, send_to_running, send_to_thread};
use crate::platform::convert::Integer;
use crate::platform::plain;
use crate::sched::Lock;
use crate::sched::time::{self, Nanos, Timer};
use crate::security::Limit;
use crate::task::clock::{Clock, Counted};
use crate::task::{Charge, Context, Process, Thread};
use crate::{Errno, Result};

/// By id. The three of `setitimer` have negative ones.
#[derive(Default)]
pub struct Timers(Lock<BTreeMap<i32, Rc<SignalTimer>>>);

#[derive(Clone, Copy, Default)]
pub struct Setting {
    pub interval: Nanos,
    /// The time until it expires, or 0 for never.
    pub value: Nanos,
}

/// The start of Linux's `struct sigevent`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct SignalEvent {
    pub value: u64,
    pub signal: u32,
    pub how: u32,
    pub thread: i32,
}
plain!(SignalEvent);

pub struct SignalTimer {
    clock: Clock,
    is_absolute: Cell<bool>,
    process: Weak<Process>,
    thread: Option<Weak<Thread>>,
    signal: Option<Info>,
    /// As [`Self::now`] counts.
    due: Cell<Option<Nanos>>,
    interval: Cell<Nanos>,
    /// How often it has expired since its signal was last taken, and what that signal said.
    expiries: Cell<u64>,
    pub overruns: Cell<i32>,
    alarm: Timer,
    /// Its signal's place in the queue.
    _charge: Option<Charge>,
}

impl SignalTimer {
    fn new(
        clock: Clock,
        thread: Option<Weak<Thread>>,
        signal: Option<Info>,
        charge: Option<Charge>,
        cx: &Context,
    ) -> Rc<Self> {
        Rc::new_cyclic(|this: &Weak<Self>| {
            let this = this.clone();
            Self {
                clock,
                is_absolute: Cell::new(false),
                _charge: charge,
                process: Rc::downgrade(&cx.process()),
                thread,
                signal,
                due: Cell::new(None),
                interval: Cell::new(0),
                expiries: Cell::new(0),
                overruns: Cell::new(0),
                alarm: Timer::new(move |cx: &Context| this.upgrade().iter().for_each(|timer| timer.check(cx))),
            }
        })
    }

    fn now(&self, cx: &Context) -> Nanos {
        if self.is_absolute.get() { self.clock.now(cx) } else { self.clock.for_spans().now(cx) }
    }

    pub fn get(&self, cx: &Context) -> Setting {
        let value = self.due.get().map_or(0, |due| due.saturating_sub(self.now(cx)).max(time::MICROSECOND));
        Setting { interval: self.interval.get(), value }
    }

    /// Returns the old setting.
    pub fn set(&self, setting: Setting, is_absolute: bool, cx: &Context) -> Setting {
        let old = self.get(cx);
        self.is_absolute.set(is_absolute);
        let start = if is_absolute { 0 } else { self.now(cx) };
        self.due.set((setting.value != 0).then(|| start.saturating_add(setting.value)));
        self.interval.set(if setting.value != 0 { setting.interval } else { 0 });
        self.check(cx);
        old
    }

    fn check(&self, cx: &Context) {
        /// A timer with a shorter interval counts several expiries at once, so that the program gets to run.
        const SHORTEST_WAIT: Nanos = 20 * time::MICROSECOND;
        let now = self.now(cx);
        if let Some(due) = self.due.get().filter(|&due| due <= now) {
            let interval = self.interval.get();
            let expiries = (now - due).checked_div(interval).unwrap_or(0) + 1;
            self.due.set((interval != 0).then(|| due.saturating_add(expiries * interval)));
            self.expire(expiries, cx);
        }
        let due = self.due.get().filter(|_| !self.follows_ticks());
        self.alarm.set(due.and_then(|due| self.clock.next_look((due - now).max(SHORTEST_WAIT), cx)), cx);
    }

    fn follows_ticks(&self) -> bool {
        self.clock.is_time_of(&self.process)
    }

    fn expire(&self, expiries: u64, cx: &Context) {
        let (Some(info), Some(process)) = (self.signal, self.process.upgrade()) else { return };
        let thread = self.thread.as_ref().map(Weak::upgrade);
        let pending = thread.iter().flatten().next().map_or(&process.signals.pending, |it| &it.signals.pending);
        let is_queued = self.expiries.get() != 0 && pending.set.get() & bit(info.signal) != 0;
        // Each setting of a time that is long past can add as many expiries as the clock has nanoseconds.
        self.expiries.set(expiries.saturating_add(if is_queued { self.expiries.get() } else { 0 }));
        _ = match &thread {
            _ if is_queued => Ok(()),
            Some(thread) => thread.as_ref().map_or(Ok(()), |thread| send_to_thread(thread, info, cx)),
            None if self.follows_ticks() => send_to_running(info, cx),
            None => send_to_process(&process, info, cx),
        };
    }
}

impl Timers {
    pub fn interval_timer(&self, which: u32, cx: &Context) -> Result<Rc<SignalTimer>> {
        let own_time = |counted| Clock::Process(Rc::downgrade(&cx.process()), counted);
        let (clock, signal) = match which {
            ITIMER_REAL => (Clock::Monotonic, SIGALRM),
            ITIMER_VIRTUAL => (own_time(Counted::User), SIGVTALRM),
            ITIMER_PROF => (own_time(Counted::All), SIGPROF),
            _ => return Err(Errno::EINVAL),
        };
        let make = || SignalTimer::new(clock, None, Some(from_kernel(signal)), None, cx);
        Ok(self.0.write(cx).entry(-1 - which.cast_signed()).or_insert_with(make).clone())
    }

    /// `signal` is the number and the value to send, where `None` for the value stands for the timer's id.
    pub fn create(
        &self,
        clock: Clock,
        thread: Option<Weak<Thread>>,
        signal: Option<(u32, Option<u64>)>,
        cx: &Context,
    ) -> Result<i32> {
        crate::memory::ensure_room_for_records(0, cx)?;
        let mut timers = self.0.write(cx);
        let charge = Charge::new(&cx.process(), RLIMIT_SIGPENDING, 1, cx).ok_or(Errno::EAGAIN)?;
        let after_last = timers.last_key_value().map_or(Some(0), |(last, _)| last.checked_add(1));
        let id = after_last.or_else(|| (0..).find(|id| !timers.contains_key(id))).ok_or(Errno::EAGAIN)?.max(0);
        let info = signal.map(|(signal, value)| {
            Info::new(signal, SI_TIMER, [id.cast_unsigned(), 0], value.unwrap_or(id.low_bits::<u64>()))
        });
        timers.insert(id, SignalTimer::new(clock, thread, info, Some(charge), cx));
        Ok(id)
    }

    pub fn get(&self, id: i32, cx: &Context) -> Result<Rc<SignalTimer>> {
        self.0.read(cx).get(&id).filter(|_| id >= 0).cloned().ok_or(Errno::EINVAL)
    }

    pub fn delete(&self, id: i32, cx: &Context) -> Result<()> {
        self.get(id, cx).map(|_| drop(self.0.write(cx).remove(&id)))
    }

    pub fn clear(&self) {
        self.0.take();
    }

    /// All but those of `setitimer`.
    pub(super) fn delete_all(&self, cx: &Context) {
        self.0.write(cx).retain(|&id, _| id < 0);
    }

    /// Fills in the overruns of a timer's signal.
    pub(super) fn note_taken(&self, mut info: Info, cx: &Context) -> Info {
        if let (SI_TIMER, Ok(timer)) = (info.code, self.get(info.source[0].cast_signed(), cx)) {
            timer.overruns.set(timer.expiries.take().saturating_sub(1).saturate::<i32>());
            info.source[1] = timer.overruns.get().cast_unsigned();
        }
        info
    }
}

fn from_kernel(signal: u32) -> Info {
    Info::new(signal, SI_KERNEL.cast_signed(), [0, 0], 0)
}

/// Looks at the current process's timers of processor time, and at its limit.
pub fn on_tick(process: &Process, cx: &Context) {
    let timers = process.signals.timers.0.read(cx);
    let is_running = |timer: &&Rc<SignalTimer>| timer.follows_ticks() && timer.due.get().is_some();
    let running: Vec<_> = timers.values().filter(is_running).cloned().collect();
    drop(timers);
    running.iter().for_each(|timer| timer.check(cx));

    let Ok(Limit { current, maximum }) = process.limits.get(RLIMIT_CPU) else { return };
    let seconds = process.account.booked().total() / time::SECOND;
    if seconds >= maximum {
        _ = send_to_running(from_kernel(SIGKILL), cx);
    } else if seconds >= current {
        // As on Linux, this is how the signal comes once in each further second.
        process.limits.impose(RLIMIT_CPU, Limit { current: current + 1, maximum });
        _ = send_to_running(from_kernel(SIGXCPU), cx);
    }
}

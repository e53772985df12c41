//! Timers that send signals: those of `setitimer` and of `timer_create`, and the limit on processor time.

use alloc::collections::BTreeMap;
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::{ITIMER_PROF, ITIMER_REAL, ITIMER_VIRTUAL, RLIMIT_SIGPENDING, SI_KERNEL, SI_TIMER};
use linux_raw_sys::general::{RLIMIT_CPU, SIGALRM, SIGKILL, SIGPROF, SIGVTALRM, SIGXCPU};

use super::{Info, bit, send_to_process, send_to_running, send_to_thread};
use crate::clock::{Clock, Counted};
use crate::task::{self, Charge, Limit, Process, Thread};
use crate::time::{self, Nanos, Timer};
use crate::{Errno, Result};

/// By id. The three of `setitimer` have negative ones.
#[derive(Default)]
pub struct Timers(RefCell<BTreeMap<i32, Rc<SignalTimer>>>);

#[derive(Clone, Copy, Default)]
pub struct Setting {
    pub interval: Nanos,
    /// The time until it rings, or 0 for never.
    pub value: Nanos,
}

/// The start of Linux's `struct sigevent`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Notice {
    pub value: u64,
    pub signal: u32,
    pub how: u32,
    pub thread: i32,
}
crate::plain!(Notice);

pub struct SignalTimer {
    clock: Clock,
    is_absolute: Cell<bool>,
    process: Weak<Process>,
    thread: Option<Weak<Thread>>,
    signal: Option<Info>,
    /// As [`Self::now`] counts.
    due: Cell<Option<Nanos>>,
    interval: Cell<Nanos>,
    /// How often it has rung since its signal was last taken, and what that signal said.
    rings: Cell<u64>,
    pub overruns: Cell<i32>,
    alarm: Timer,
    /// Its signal's place in the queue.
    _charge: Option<Charge>,
}

impl SignalTimer {
    fn new(clock: Clock, thread: Option<Weak<Thread>>, signal: Option<Info>, charge: Option<Charge>) -> Rc<Self> {
        Rc::new_cyclic(|this: &Weak<Self>| {
            let this = this.clone();
            Self {
                clock,
                is_absolute: Cell::new(false),
                _charge: charge,
                process: Rc::downgrade(&task::process()),
                thread,
                signal,
                due: Cell::new(None),
                interval: Cell::new(0),
                rings: Cell::new(0),
                overruns: Cell::new(0),
                alarm: Timer::new(move || this.upgrade().iter().for_each(|timer| timer.check())),
            }
        })
    }

    fn now(&self) -> Nanos {
        if self.is_absolute.get() { self.clock.now() } else { self.clock.for_spans().now() }
    }

    pub fn get(&self) -> Setting {
        let value = self.due.get().map_or(0, |due| due.saturating_sub(self.now()).max(time::MICROSECOND));
        Setting { interval: self.interval.get(), value }
    }

    /// Returns the old setting.
    pub fn set(&self, setting: Setting, is_absolute: bool) -> Setting {
        let old = self.get();
        self.is_absolute.set(is_absolute);
        let start = if is_absolute { 0 } else { self.now() };
        self.due.set((setting.value != 0).then(|| start.saturating_add(setting.value)));
        self.interval.set(if setting.value != 0 { setting.interval } else { 0 });
        self.check();
        old
    }

    fn check(&self) {
        /// A timer with a shorter interval rings for several at once, so that the program gets to run.
        const SHORTEST_WAIT: Nanos = 20 * time::MICROSECOND;
        let now = self.now();
        if let Some(due) = self.due.get().filter(|&due| due <= now) {
            let interval = self.interval.get();
            let rings = (now - due).checked_div(interval).unwrap_or(0) + 1;
            self.due.set((interval != 0).then(|| due.saturating_add(rings * interval)));
            self.ring(rings);
        }
        let due = self.due.get().filter(|_| !self.follows_ticks());
        self.alarm.set(due.and_then(|due| self.clock.next_look((due - now).max(SHORTEST_WAIT))));
    }

    fn follows_ticks(&self) -> bool {
        self.clock.is_time_of(&self.process)
    }

    fn ring(&self, rings: u64) {
        let (Some(info), Some(process)) = (self.signal, self.process.upgrade()) else { return };
        let thread = self.thread.as_ref().map(Weak::upgrade);
        let pending = thread.iter().flatten().next().map_or(&process.signals.pending, |it| &it.signals.pending);
        let is_queued = self.rings.get() != 0 && pending.set.get() & bit(info.signal) != 0;
        self.rings.set(rings + if is_queued { self.rings.get() } else { 0 });
        _ = match &thread {
            _ if is_queued => Ok(()),
            Some(thread) => thread.as_ref().map_or(Ok(()), |thread| send_to_thread(thread, info)),
            None if self.follows_ticks() => send_to_running(info),
            None => send_to_process(&process, info),
        };
    }
}

impl Timers {
    pub fn interval_timer(&self, which: u32) -> Result<Rc<SignalTimer>> {
        let own_time = |counted| Clock::Process(Rc::downgrade(&task::process()), counted);
        let (clock, signal) = match which {
            ITIMER_REAL => (Clock::Monotonic, SIGALRM),
            ITIMER_VIRTUAL => (own_time(Counted::User), SIGVTALRM),
            ITIMER_PROF => (own_time(Counted::All), SIGPROF),
            _ => return Err(Errno::EINVAL),
        };
        let make = || SignalTimer::new(clock, None, Some(from_kernel(signal)), None);
        Ok(self.0.borrow_mut().entry(-1 - which as i32).or_insert_with(make).clone())
    }

    /// `signal` is the number and the value to send, where `None` for the value stands for the timer's id.
    pub fn create(
        &self,
        clock: Clock,
        thread: Option<Weak<Thread>>,
        signal: Option<(u32, Option<u64>)>,
    ) -> Result<i32> {
        crate::memory::ensure_room_for_records(0)?;
        let mut timers = self.0.borrow_mut();
        let charge = Charge::new(&task::process(), RLIMIT_SIGPENDING, 1).ok_or(Errno::EAGAIN)?;
        let after_last = timers.last_key_value().map_or(Some(0), |(last, _)| last.checked_add(1));
        let id = after_last.or_else(|| (0..).find(|id| !timers.contains_key(id))).ok_or(Errno::EAGAIN)?.max(0);
        let info =
            signal.map(|(signal, value)| Info::new(signal, SI_TIMER, [id as u32, 0], value.unwrap_or(id as u64)));
        timers.insert(id, SignalTimer::new(clock, thread, info, Some(charge)));
        Ok(id)
    }

    pub fn get(&self, id: i32) -> Result<Rc<SignalTimer>> {
        self.0.borrow().get(&id).filter(|_| id >= 0).cloned().ok_or(Errno::EINVAL)
    }

    pub fn delete(&self, id: i32) -> Result<()> {
        self.get(id).map(|_| drop(self.0.borrow_mut().remove(&id)))
    }

    pub fn clear(&self) {
        self.0.take();
    }

    /// All but those of `setitimer`.
    pub(super) fn delete_all(&self) {
        self.0.borrow_mut().retain(|&id, _| id < 0);
    }

    /// Fills in the overruns of a timer's signal.
    pub(super) fn note_taken(&self, mut info: Info) -> Info {
        if let (SI_TIMER, Ok(timer)) = (info.code, self.get(info.source[0] as i32)) {
            timer.overruns.set(timer.rings.take().saturating_sub(1).min(i32::MAX as u64) as i32);
            info.source[1] = timer.overruns.get() as u32;
        }
        info
    }
}

fn from_kernel(signal: u32) -> Info {
    Info::new(signal, SI_KERNEL as i32, [0, 0], 0)
}

/// Looks at the current process's timers of processor time, and at its limit.
pub fn on_tick(process: &Process) {
    let timers = process.signals.timers.0.borrow();
    let is_running = |timer: &&Rc<SignalTimer>| timer.follows_ticks() && timer.due.get().is_some();
    let running: Vec<_> = timers.values().filter(is_running).cloned().collect();
    drop(timers);
    running.iter().for_each(|timer| timer.check());

    let Ok(Limit { current, maximum }) = process.limits.get(RLIMIT_CPU) else { return };
    let seconds = process.account.booked().total() / time::SECOND;
    if seconds >= maximum {
        _ = send_to_running(from_kernel(SIGKILL));
    } else if seconds >= current {
        // As on Linux, this is how the signal comes once in each further second.
        process.limits.impose(RLIMIT_CPU, Limit { current: current + 1, maximum });
        _ = send_to_running(from_kernel(SIGXCPU));
    }
}

//! The clocks that a program can name.

use alloc::rc::{Rc, Weak};

use linux_raw_sys::general::{
    CLOCK_BOOTTIME, CLOCK_MONOTONIC, CLOCK_MONOTONIC_COARSE, CLOCK_MONOTONIC_RAW, CLOCK_PROCESS_CPUTIME_ID,
    CLOCK_REALTIME, CLOCK_REALTIME_COARSE, CLOCK_TAI, CLOCK_THREAD_CPUTIME_ID,
};
use solo5_abi::linux::TICK_NANOSECONDS;

use super::Context;
use crate::sched::time::{self, Deadline, Nanos};
use crate::sched::usage::Usage;
use crate::task::{Process, Thread};
use crate::{Errno, Result, task};

#[derive(Clone)]
pub enum Clock {
    Wall,
    Monotonic,
    Process(Weak<Process>, Counted),
    Thread(Weak<Thread>, Counted),
}

/// Which processor time a clock counts.
#[derive(Clone, Copy)]
pub enum Counted {
    All,
    User,
}

impl Counted {
    fn of(self, usage: Usage) -> Nanos {
        match self {
            Self::All => usage.total(),
            Self::User => usage.user,
        }
    }
}

impl Clock {
    pub fn from_id(id: i32, cx: &Context) -> Result<Self> {
        // A negative id holds the complement of a process's or a thread's, above three bits for its kind.
        const PER_THREAD: i32 = 4;
        const USER_TIME: i32 = 1;
        let (owner, counted) = (!(id >> 3), if id < 0 && id & 3 == USER_TIME { Counted::User } else { Counted::All });
        let of_thread = |thread: Rc<Thread>| Self::Thread(Rc::downgrade(&thread), counted);
        let of_process = |process: Rc<Process>| Self::Process(Rc::downgrade(&process), counted);
        match id.cast_unsigned() {
            CLOCK_REALTIME | CLOCK_REALTIME_COARSE | CLOCK_TAI => Ok(Self::Wall),
            CLOCK_MONOTONIC | CLOCK_MONOTONIC_COARSE | CLOCK_MONOTONIC_RAW | CLOCK_BOOTTIME => Ok(Self::Monotonic),
            CLOCK_PROCESS_CPUTIME_ID => Ok(of_process(cx.process())),
            CLOCK_THREAD_CPUTIME_ID => Ok(of_thread(cx.thread())),
            _ if id >= 0 || id & 3 == 3 => Err(Errno::EINVAL),
            _ if id & PER_THREAD != 0 => task::find_own_thread(owner, cx).map(of_thread).or(Err(Errno::EINVAL)),
            _ => task::find_process(owner, cx).map(of_process).or(Err(Errno::EINVAL)),
        }
    }

    /// As [`Self::from_id`], for a timer or a sleep.
    pub fn to_wait_on(id: i32, cx: &Context) -> Result<Self> {
        match id.cast_unsigned() {
            CLOCK_REALTIME_COARSE | CLOCK_MONOTONIC_COARSE | CLOCK_MONOTONIC_RAW => Err(Errno::EOPNOTSUPP),
            _ => Self::from_id(id, cx),
        }
    }

    pub fn now(&self, cx: &Context) -> Nanos {
        match self {
            Self::Wall => time::wall(cx),
            Self::Monotonic => time::monotonic(cx),
            Self::Process(process, counted) => process.upgrade().map_or(0, |it| counted.of(it.current_usage(cx))),
            Self::Thread(thread, counted) => thread.upgrade().map_or(0, |it| counted.of(it.current_usage(cx))),
        }
    }

    /// The clock to measure a span on. Setting the wall clock makes none longer or shorter.
    pub fn for_spans(&self) -> Self {
        if matches!(self, Self::Wall) { Self::Monotonic } else { self.clone() }
    }

    /// When to look at it again, to see it gain this much.
    pub fn next_look(&self, left: Nanos, cx: &Context) -> Deadline {
        time::after(
            match self {
                Self::Wall => left.min(time::WALL_RECHECK),
                Self::Monotonic => left,
                Self::Thread(..) => left.max(TICK_NANOSECONDS),
                Self::Process(..) => (left / Nanos::from(cx.machine().launch.cores.max(1))).max(TICK_NANOSECONDS),
            },
            cx,
        )
    }

    /// Whether it runs only while that process does.
    pub fn is_time_of(&self, process: &Weak<Process>) -> bool {
        matches!(self, Self::Thread(..)) || matches!(self, Self::Process(owner, _) if owner.ptr_eq(process))
    }
}

//! The clocks that a program can name.

use alloc::rc::{Rc, Weak};

use linux_raw_sys::general::{
    CLOCK_BOOTTIME, CLOCK_MONOTONIC, CLOCK_MONOTONIC_COARSE, CLOCK_MONOTONIC_RAW, CLOCK_PROCESS_CPUTIME_ID,
    CLOCK_REALTIME, CLOCK_REALTIME_COARSE, CLOCK_TAI, CLOCK_THREAD_CPUTIME_ID,
};

use crate::task::{self, Process, Thread};
use crate::time::{self, Nanos};
use crate::{Errno, Result, sched};

#[derive(Clone)]
pub enum Clock {
    Wall,
    Monotonic,
    /// Processor time is the time for which a thread had its turn.
    Process,
    OtherProcess(Weak<Process>),
    Thread(Weak<Thread>),
}

impl Clock {
    pub fn from_id(id: i32) -> Result<Self> {
        // A negative id holds the complement of a process's or a thread's, above three bits for its kind.
        const PER_THREAD: i32 = 4;
        let owner = !(id >> 3);
        let of_thread = |thread: Rc<Thread>| Self::Thread(Rc::downgrade(&thread));
        match id as u32 {
            CLOCK_REALTIME | CLOCK_REALTIME_COARSE | CLOCK_TAI => Ok(Self::Wall),
            CLOCK_MONOTONIC | CLOCK_MONOTONIC_COARSE | CLOCK_MONOTONIC_RAW | CLOCK_BOOTTIME => Ok(Self::Monotonic),
            CLOCK_PROCESS_CPUTIME_ID => Ok(Self::Process),
            CLOCK_THREAD_CPUTIME_ID => Ok(of_thread(task::thread())),
            _ if id >= 0 || id & 3 == 3 => Err(Errno::EINVAL),
            _ if id & PER_THREAD != 0 => task::find_own_thread(owner).map(of_thread).or(Err(Errno::EINVAL)),
            _ => match task::find_process(owner).or(Err(Errno::EINVAL))? {
                other if other.id != task::process().id => Ok(Self::OtherProcess(Rc::downgrade(&other))),
                _ => Ok(Self::Process),
            },
        }
    }

    pub fn now(&self) -> Nanos {
        match self {
            Self::Wall => time::wall(),
            Self::Monotonic => time::monotonic(),
            Self::Process => sched::process_time(),
            Self::OtherProcess(process) => process.upgrade().map_or(0, |process| sched::time_of(&process)),
            Self::Thread(thread) => thread.upgrade().map_or(0, |thread| sched::thread_time(&thread)),
        }
    }

    pub fn is_processor_time(&self) -> bool {
        matches!(self, Self::Process | Self::OtherProcess(_) | Self::Thread(_))
    }
}

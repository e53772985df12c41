//! eventfd and timerfd.

use linux_raw_sys::general::{
    CAP_WAKE_ALARM, CLOCK_BOOTTIME, CLOCK_BOOTTIME_ALARM, CLOCK_MONOTONIC, CLOCK_REALTIME, CLOCK_REALTIME_ALARM,
    EFD_SEMAPHORE, O_CLOEXEC, O_NONBLOCK, O_RDWR, TFD_SETTIME_FLAGS, TFD_TIMER_ABSTIME, TFD_TIMER_CANCEL_ON_SET,
    itimerspec,
};

use super::Task;
use crate::fs::eventfd::Counter;
use crate::fs::file::{File, OpenFile};
use crate::fs::timerfd::TimerFile;
use crate::memory::user::UserPtr;
use crate::sched::time;
use crate::{Errno, Result};

fn open(file: impl File, flags: u32, task: &Task) -> Result<i32> {
    if flags & !(O_CLOEXEC | O_NONBLOCK) != 0 {
        return Err(Errno::EINVAL);
    }
    task.descriptors().add(OpenFile::new(file, O_RDWR | flags & O_NONBLOCK), flags & O_CLOEXEC != 0, task)
}

fn setting(timer: &TimerFile, task: &Task) -> itimerspec {
    let (remaining, interval) = timer.0.get(task);
    itimerspec { it_value: time::to_timespec(remaining), it_interval: time::to_timespec(interval) }
}

impl Task {
    fn eventfd(&mut self, count: u32) -> Result<i32> {
        self.eventfd2(count, 0)
    }

    fn eventfd2(&mut self, count: u32, flags: u32) -> Result<i32> {
        open(Counter::new(count.into(), flags & EFD_SEMAPHORE != 0), flags & !EFD_SEMAPHORE, self)
    }

    fn timerfd_create(&mut self, clock: u32, flags: u32) -> Result<i32> {
        match clock {
            CLOCK_REALTIME_ALARM | CLOCK_BOOTTIME_ALARM if !self.credentials().can(CAP_WAKE_ALARM) => Err(Errno::EPERM),
            CLOCK_REALTIME | CLOCK_REALTIME_ALARM => open(TimerFile::new(true), flags, self),
            CLOCK_MONOTONIC | CLOCK_BOOTTIME | CLOCK_BOOTTIME_ALARM => open(TimerFile::new(false), flags, self),
            _ => Err(Errno::EINVAL),
        }
    }

    fn timerfd_settime(
        &mut self,
        descriptor: i32,
        flags: u32,
        new: UserPtr<itimerspec>,
        old: UserPtr<itimerspec>,
    ) -> Result<()> {
        let new = new.read(self)?;
        let (value, interval) = (time::from_timespec(new.it_value)?, time::from_timespec(new.it_interval)?);
        if flags & !TFD_SETTIME_FLAGS != 0 {
            return Err(Errno::EINVAL);
        }
        let open = self.descriptors().get(descriptor, self)?;
        let timer = open.downcast::<TimerFile>().ok_or(Errno::EINVAL)?;
        let before = setting(timer, self);
        let first = Some(value).filter(|&value| value != 0);
        match (flags & TFD_TIMER_ABSTIME, timer.0.wall) {
            (0, _) => timer.0.set(first.and_then(|it| time::after(it, self)).map(Into::into), interval, self),
            (_, true) => timer.0.set_on_wall(first, interval, flags & TFD_TIMER_CANCEL_ON_SET != 0, self),
            (_, false) => timer.0.set(first.map(Into::into), interval, self),
        }
        old.write_unless_null(before, self)
    }

    fn timerfd_gettime(&mut self, descriptor: i32, current: UserPtr<itimerspec>) -> Result<()> {
        current.write(setting(self.descriptors().get(descriptor, self)?.downcast().ok_or(Errno::EINVAL)?, self), self)
    }
}

calls! {
    __NR_eventfd => Task::eventfd,
    __NR_eventfd2 => Task::eventfd2,
    __NR_timerfd_create => Task::timerfd_create,
    __NR_timerfd_settime => Task::timerfd_settime,
    __NR_timerfd_gettime => Task::timerfd_gettime,
}

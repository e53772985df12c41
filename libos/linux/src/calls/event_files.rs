//! eventfd and timerfd.

use linux_raw_sys::general::{
    CAP_WAKE_ALARM, CLOCK_BOOTTIME, CLOCK_BOOTTIME_ALARM, CLOCK_MONOTONIC, CLOCK_REALTIME, CLOCK_REALTIME_ALARM,
};
use linux_raw_sys::general::{
    EFD_SEMAPHORE, O_CLOEXEC, O_NONBLOCK, O_RDWR, TFD_SETTIME_FLAGS, TFD_TIMER_ABSTIME, TFD_TIMER_CANCEL_ON_SET,
    itimerspec,
};

use crate::file::{File, OpenFile};
use crate::ready::eventfd::Counter;
use crate::ready::timerfd::TimerFile;
use crate::user::UserPtr;
use crate::{Errno, Result, descriptors, task, time};

fn open(file: impl File, flags: u32) -> Result<i32> {
    if flags & !(O_CLOEXEC | O_NONBLOCK) != 0 {
        return Err(Errno::EINVAL);
    }
    descriptors::add(OpenFile::new(file, O_RDWR | flags & O_NONBLOCK), flags & O_CLOEXEC != 0)
}

fn eventfd(count: u32) -> Result<i32> {
    eventfd2(count, 0)
}

fn eventfd2(count: u32, flags: u32) -> Result<i32> {
    open(Counter::new(count.into(), flags & EFD_SEMAPHORE != 0), flags & !EFD_SEMAPHORE)
}

fn timerfd_create(clock: u32, flags: u32) -> Result<i32> {
    match clock {
        CLOCK_REALTIME_ALARM | CLOCK_BOOTTIME_ALARM if !task::credentials().can(CAP_WAKE_ALARM) => Err(Errno::EPERM),
        CLOCK_REALTIME | CLOCK_REALTIME_ALARM => open(TimerFile::new(true), flags),
        CLOCK_MONOTONIC | CLOCK_BOOTTIME | CLOCK_BOOTTIME_ALARM => open(TimerFile::new(false), flags),
        _ => Err(Errno::EINVAL),
    }
}

fn setting(timer: &TimerFile) -> itimerspec {
    let (remaining, interval) = timer.0.get();
    itimerspec { it_value: time::to_timespec(remaining), it_interval: time::to_timespec(interval) }
}

fn timerfd_settime(descriptor: i32, flags: u32, new: UserPtr<itimerspec>, old: UserPtr<itimerspec>) -> Result<()> {
    let new = new.read()?;
    let (value, interval) = (time::from_timespec(new.it_value)?, time::from_timespec(new.it_interval)?);
    if flags & !TFD_SETTIME_FLAGS != 0 {
        return Err(Errno::EINVAL);
    }
    let open = descriptors::get(descriptor)?;
    let timer = open.downcast::<TimerFile>().ok_or(Errno::EINVAL)?;
    let before = setting(timer);
    let first = Some(value).filter(|&value| value != 0);
    match (flags & TFD_TIMER_ABSTIME, timer.0.wall) {
        (0, _) => timer.0.set(first.and_then(time::after).map(Into::into), interval),
        (_, true) => timer.0.set_on_wall(first, interval, flags & TFD_TIMER_CANCEL_ON_SET != 0),
        (_, false) => timer.0.set(first.map(Into::into), interval),
    }
    old.write_unless_null(before)
}

fn timerfd_gettime(descriptor: i32, current: UserPtr<itimerspec>) -> Result<()> {
    current.write(setting(descriptors::get(descriptor)?.downcast().ok_or(Errno::EINVAL)?))
}

calls! {
    __NR_eventfd => eventfd,
    __NR_eventfd2 => eventfd2,
    __NR_timerfd_create => timerfd_create,
    __NR_timerfd_settime => timerfd_settime,
    __NR_timerfd_gettime => timerfd_gettime,
}

//! epoll.

use alloc::vec;

use linux_raw_sys::general::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, O_CLOEXEC, O_RDWR, timespec};

use super::poll::milliseconds;
use crate::file::OpenFile;
use crate::ready::epoll::{Epoll, Event};
use crate::ready::wait_for_any;
use crate::signal::{self, SignalSet};
use crate::time::{self, Nanos};
use crate::user::{Plain, UserPtr};
use crate::{Errno, Result, descriptors};

fn epoll_create(size: i32) -> Result<i32> {
    if size <= 0 { Err(Errno::EINVAL) } else { epoll_create1(0) }
}

fn epoll_create1(flags: u32) -> Result<i32> {
    if flags & !O_CLOEXEC != 0 {
        return Err(Errno::EINVAL);
    }
    descriptors::add(OpenFile::new(Epoll::default(), O_RDWR), flags != 0)
}

fn epoll_ctl(instance: i32, operation: u32, descriptor: i32, event: UserPtr<Event>) -> Result<()> {
    let event = if operation == EPOLL_CTL_DEL { Event::zeroed() } else { event.read()? };
    let (instance, open) = (descriptors::get(instance)?, descriptors::get(descriptor)?);
    open.file.wait_queue().ok_or(Errno::EPERM)?;
    let epoll =
        instance.downcast::<Epoll>().filter(|_| !alloc::rc::Rc::ptr_eq(&instance, &open)).ok_or(Errno::EINVAL)?;
    match operation {
        EPOLL_CTL_ADD => epoll.add(descriptor, &open, event),
        EPOLL_CTL_MOD => epoll.modify(descriptor, &open, event),
        EPOLL_CTL_DEL => epoll.remove(descriptor, &open),
        _ => Err(Errno::EINVAL),
    }
}

fn wait(instance: i32, events: UserPtr<Event>, most: i32, timeout: Option<Nanos>) -> Result<usize> {
    let open = descriptors::get(instance)?;
    if !(1..=i32::MAX / size_of::<Event>() as i32).contains(&most) {
        return Err(Errno::EINVAL);
    }
    let epoll = open.downcast::<Epoll>().ok_or(Errno::EINVAL)?;
    wait_for_any(
        timeout,
        || vec![open.clone()],
        || epoll.collect(most as usize, |index, event| events.at(index).write(event)),
    )
}

fn epoll_wait(instance: i32, events: UserPtr<Event>, most: i32, timeout: i32) -> Result<usize> {
    wait(instance, events, most, milliseconds(timeout))
}

fn epoll_pwait(
    instance: i32,
    events: UserPtr<Event>,
    most: i32,
    timeout: i32,
    mask: UserPtr<SignalSet>,
    size: usize,
) -> Result<usize> {
    signal::mask_during_call(mask, size)?;
    epoll_wait(instance, events, most, timeout)
}

fn epoll_pwait2(
    instance: i32,
    events: UserPtr<Event>,
    most: i32,
    limit: UserPtr<timespec>,
    mask: UserPtr<SignalSet>,
    size: usize,
) -> Result<usize> {
    let timeout = limit.read_unless_null()?.map(time::from_timespec).transpose()?;
    signal::mask_during_call(mask, size)?;
    wait(instance, events, most, timeout)
}

calls! {
    __NR_epoll_create => epoll_create,
    __NR_epoll_create1 => epoll_create1,
    __NR_epoll_ctl => epoll_ctl,
    __NR_epoll_wait => epoll_wait,
    __NR_epoll_pwait => epoll_pwait,
    __NR_epoll_pwait2 => epoll_pwait2,
}

//! epoll.

use alloc::vec;

use linux_raw_sys::general::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, O_CLOEXEC, O_RDWR, timespec};

use super::Task;
use super::poll::milliseconds;
use super::waiting::wait_for_any;
use crate::fs::epoll::{Epoll, Event};
use crate::fs::file::OpenFile;
use crate::memory::user::UserPtr;
use crate::platform::Plain;
use crate::platform::convert::Integer;
use crate::sched::time::{self, Nanos};
use crate::task::signal::{self, SignalSet};
use crate::{Errno, Result};

pub(super) fn is_valid_count(most: &i32) -> bool {
    (1..=i32::MAX / size_of::<Event>().saturate::<i32>()).contains(most)
}

fn wait(instance: i32, events: UserPtr<Event>, most: i32, timeout: Option<Nanos>, task: &mut Task) -> Result<usize> {
    let open = task.descriptors().get(instance, task)?;
    if !is_valid_count(&most) {
        return Err(Errno::EINVAL);
    }
    let epoll = open.downcast::<Epoll>().ok_or(Errno::EINVAL)?;
    wait_for_any(
        timeout,
        task,
        |_| vec![open.clone()],
        |task| epoll.collect(most.saturate::<usize>(), task, |index, event| events.at(index).write(event, task)),
    )
}

impl Task {
    fn epoll_create(&mut self, size: i32) -> Result<i32> {
        if size <= 0 { Err(Errno::EINVAL) } else { self.epoll_create1(0) }
    }

    fn epoll_create1(&mut self, flags: u32) -> Result<i32> {
        if flags & !O_CLOEXEC != 0 {
            return Err(Errno::EINVAL);
        }
        self.descriptors().add(OpenFile::new(Epoll::default(), O_RDWR), flags != 0, self)
    }

    fn epoll_ctl(&mut self, instance: i32, operation: u32, descriptor: i32, event: UserPtr<Event>) -> Result<()> {
        let event = if operation == EPOLL_CTL_DEL { Event::zeroed() } else { event.read(self)? };
        let (instance, open) = (self.descriptors().get(instance, self)?, self.descriptors().get(descriptor, self)?);
        open.file.wait_queue().ok_or(Errno::EPERM)?;
        let epoll =
            instance.downcast::<Epoll>().filter(|_| !alloc::rc::Rc::ptr_eq(&instance, &open)).ok_or(Errno::EINVAL)?;
        match operation {
            EPOLL_CTL_ADD => epoll.add(descriptor, &open, event, self),
            EPOLL_CTL_MOD => epoll.modify(descriptor, &open, event, self),
            EPOLL_CTL_DEL => epoll.remove(descriptor, &open, self),
            _ => Err(Errno::EINVAL),
        }
    }

    fn epoll_wait(&mut self, instance: i32, events: UserPtr<Event>, most: i32, timeout: i32) -> Result<usize> {
        wait(instance, events, most, milliseconds(timeout), self)
    }

    fn epoll_pwait(
        &mut self,
        instance: i32,
        events: UserPtr<Event>,
        most: i32,
        timeout: i32,
        mask: UserPtr<SignalSet>,
        size: usize,
    ) -> Result<usize> {
        signal::mask_during_call(mask, size, self)?;
        self.epoll_wait(instance, events, most, timeout)
    }

    fn epoll_pwait2(
        &mut self,
        instance: i32,
        events: UserPtr<Event>,
        most: i32,
        limit: UserPtr<timespec>,
        mask: UserPtr<SignalSet>,
        size: usize,
    ) -> Result<usize> {
        let timeout = limit.read_unless_null(self)?.map(time::from_timespec).transpose()?;
        signal::mask_during_call(mask, size, self)?;
        wait(instance, events, most, timeout, self)
    }
}

calls! {
    __NR_epoll_create => Task::epoll_create,
    __NR_epoll_create1 => Task::epoll_create1,
    __NR_epoll_ctl => Task::epoll_ctl,
    __NR_epoll_wait => Task::epoll_wait,
    __NR_epoll_pwait => Task::epoll_pwait,
    __NR_epoll_pwait2 => Task::epoll_pwait2,
}

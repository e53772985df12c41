//! Scheduling. A process has one processor, and there is one policy.

use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::general::{
    CAP_SYS_NICE, PRIO_PGRP, PRIO_PROCESS, PRIO_USER, SCHED_BATCH, SCHED_DEADLINE, SCHED_FIFO, SCHED_IDLE,
    SCHED_NORMAL, SCHED_RR, timespec,
};
use solo5_abi::linux::TICK_NANOSECONDS;

use crate::task::{self, Process};
use crate::user::UserPtr;
use crate::{Errno, Result, sched, time};

fn sched_yield() -> Result<()> {
    sched::yield_now();
    Ok(())
}

fn sched_getaffinity(thread: i32, size: usize, mask: UserPtr<u64>) -> Result<usize> {
    if size == 0 || !size.is_multiple_of(size_of::<u64>()) {
        return Err(Errno::EINVAL);
    }
    task::find_thread(thread)?;
    mask.write(1).map(|()| size_of::<u64>())
}

fn sched_setaffinity(thread: i32, size: usize, mask: UserPtr) -> Result<()> {
    task::find_thread(thread)?;
    if size != 0 && mask.read()? & 1 != 0 { Ok(()) } else { Err(Errno::EINVAL) }
}

fn getcpu(processor: UserPtr<u32>, node: UserPtr<u32>) -> Result<()> {
    processor.write_unless_null(0)?;
    node.write_unless_null(0)
}

fn check_thread(id: i32) -> Result<()> {
    if id < 0 { Err(Errno::EINVAL) } else { task::find_thread(id).map(drop) }
}

/// The lowest and the highest.
fn priorities(policy: u32) -> Result<(i32, i32)> {
    match policy {
        SCHED_FIFO | SCHED_RR => Ok((1, 99)),
        SCHED_NORMAL | SCHED_BATCH | SCHED_IDLE | SCHED_DEADLINE => Ok((0, 0)),
        _ => Err(Errno::EINVAL),
    }
}

fn sched_setscheduler(thread: i32, policy: u32, priority: UserPtr<i32>) -> Result<()> {
    check_thread(thread)?;
    let (lowest, highest) = priorities(policy)?;
    if !priority.read_unless_null()?.is_some_and(|priority| (lowest..=highest).contains(&priority)) {
        return Err(Errno::EINVAL);
    }
    if policy == SCHED_NORMAL { Ok(()) } else { Err(Errno::EPERM) }
}

fn sched_rr_get_interval(thread: i32, to: UserPtr<timespec>) -> Result<()> {
    check_thread(thread)?;
    to.write(time::to_timespec(TICK_NANOSECONDS))
}

/// At least one.
fn processes_named(which: u32, who: i32) -> Result<Vec<Rc<Process>>> {
    let mut found = task::processes();
    let or_own = |own: i32| if who == 0 { own } else { who };
    match which {
        PRIO_PROCESS => found = [task::find_process(who)?].into(),
        PRIO_PGRP => found.retain(|process| process.group() == or_own(task::process().group())),
        PRIO_USER => {
            found.retain(|it| it.credentials().user.real as i32 == or_own(task::credentials().user.real as i32))
        }
        _ => return Err(Errno::EINVAL),
    }
    if found.is_empty() { Err(Errno::ESRCH) } else { Ok(found) }
}

fn getpriority(which: u32, who: i32) -> Result<i32> {
    Ok(processes_named(which, who)?.iter().map(|process| 20 - process.settings.nice.get()).fold(0, i32::max))
}

fn setpriority(which: u32, who: i32, nice: i32) -> Result<()> {
    let nice = nice.clamp(-20, 19);
    processes_named(which, who)?.iter().try_for_each(|process| {
        if !process.is_open_to_caller() {
            return Err(Errno::EPERM);
        } else if nice < process.settings.nice.get() && !task::credentials().can(CAP_SYS_NICE) {
            return Err(Errno::EACCES);
        }
        process.settings.nice.set(nice);
        Ok(())
    })
}

calls! {
    __NR_sched_yield => sched_yield,
    __NR_sched_getaffinity => sched_getaffinity,
    __NR_sched_setaffinity => sched_setaffinity,
    __NR_getcpu => getcpu,
    __NR_sched_getscheduler => |thread| check_thread(thread).map(|()| SCHED_NORMAL),
    __NR_sched_setscheduler => sched_setscheduler,
    __NR_sched_getparam => |thread, priority: UserPtr<i32>| check_thread(thread).and_then(|()| priority.write(0)),
    __NR_sched_setparam => |thread, priority| sched_setscheduler(thread, SCHED_NORMAL, priority),
    __NR_sched_get_priority_min => |policy| Ok(priorities(policy)?.0),
    __NR_sched_get_priority_max => |policy| Ok(priorities(policy)?.1),
    __NR_sched_rr_get_interval => sched_rr_get_interval,
    __NR_getpriority => getpriority,
    __NR_setpriority => setpriority,
}

//! Scheduling. No time is set aside for real-time policies.

use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::general::{
    CAP_SYS_NICE, PRIO_PGRP, PRIO_PROCESS, PRIO_USER, RLIMIT_NICE, SCHED_BATCH, SCHED_DEADLINE, SCHED_FIFO,
    SCHED_FLAG_KEEP_PARAMS, SCHED_FLAG_KEEP_POLICY, SCHED_FLAG_RESET_ON_FORK, SCHED_IDLE, SCHED_NORMAL,
    SCHED_RESET_ON_FORK, SCHED_RR, timespec,
};
use solo5_abi::linux::TICK_NANOSECONDS;

use super::Task;
use super::children::read_extensible;
use crate::memory::PAGE_SIZE;
use crate::memory::user::UserPtr;
use crate::platform::convert::Integer;
use crate::platform::{Plain, plain};
use crate::sched::affinity::{self, Affinity, Mask};
use crate::sched::{Priority, time};
use crate::task::Thread;
use crate::{Errno, Result, sched, task};

/// The first version of Linux's `struct sched_attr`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Attributes {
    size: u32,
    policy: u32,
    flags: u64,
    nice: i32,
    real_time_priority: i32,
    deadline_times: [u64; 3],
}
plain!(Attributes);

fn find(id: i32, task: &Task) -> Result<Rc<Thread>> {
    if id < 0 { Err(Errno::EINVAL) } else { task::find_thread_or_zombie(id, task) }
}

fn check_owner(thread: &Thread, task: &Task) -> Result<()> {
    if thread.process.may_be_rescheduled_by_caller(task) { Ok(()) } else { Err(Errno::EPERM) }
}

/// Whether the thread's nice value may be lowered to this.
fn may_have(thread: &Thread, nice: i32, task: &Task) -> bool {
    (20 - nice).saturate::<u64>() <= thread.process.limits.current(RLIMIT_NICE) || task.credentials().can(CAP_SYS_NICE)
}

/// The lowest and the highest.
fn priorities(policy: u32) -> Result<(i32, i32)> {
    match policy {
        SCHED_FIFO | SCHED_RR => Ok((1, 99)),
        SCHED_NORMAL | SCHED_BATCH | SCHED_IDLE | SCHED_DEADLINE => Ok((0, 0)),
        _ => Err(Errno::EINVAL),
    }
}

fn schedule(thread: &Thread, new: Priority, real_time_priority: i32, task: &Task) -> Result<()> {
    let ((lowest, highest), old) = (priorities(new.policy)?, thread.sched.priority.get());
    if !(lowest..=highest).contains(&real_time_priority) {
        return Err(Errno::EINVAL);
    }
    check_owner(thread, task)?;
    let gains = new.nice < old.nice || old.policy == SCHED_IDLE && new.policy != SCHED_IDLE;
    if !matches!(new.policy, SCHED_NORMAL | SCHED_BATCH | SCHED_IDLE)
        || gains && !may_have(thread, new.nice, task)
        || old.resets_on_fork && !new.resets_on_fork && !task.credentials().can(CAP_SYS_NICE)
    {
        return Err(Errno::EPERM);
    }
    thread.sched.priority.set(new);
    Ok(())
}

/// Without a policy, it is `sched_setparam`.
fn set_scheduler(thread: i32, policy: Option<u32>, priority: UserPtr<i32>, task: &Task) -> Result<()> {
    let (priority, thread) = (priority.read_unless_null(task)?.ok_or(Errno::EINVAL)?, find(thread, task)?);
    let old = thread.sched.priority.get();
    let with =
        |it| Priority { policy: it & !SCHED_RESET_ON_FORK, resets_on_fork: it & SCHED_RESET_ON_FORK != 0, ..old };
    schedule(&thread, policy.map_or(old, with), priority, task)
}

/// How long a mask must be to hold all of the guest's CPUs.
fn mask_words(task: &Task) -> usize {
    affinity::cpu_count(task).div_ceil(u64::BITS) as usize
}

/// At least one. As on Linux, a nice value is a thread's, and `PRIO_PROCESS` names a thread.
pub(super) fn threads_named(which: u32, who: i32, task: &Task) -> Result<Vec<Rc<Thread>>> {
    let or_own = |own: i32| if who == 0 { own } else { who };
    let (group, user) =
        (or_own(task.process().group()), or_own(task.credentials().user.real.cast_signed()).cast_unsigned());
    let found: Vec<_> = match which {
        PRIO_PROCESS => task::find_thread_or_zombie(who, task).into_iter().collect(),
        PRIO_PGRP => task::threads(task).into_iter().filter(|it| it.process.group() == group).collect(),
        PRIO_USER => task::threads(task).into_iter().filter(|it| it.credentials.read(task).user.real == user).collect(),
        _ => return Err(Errno::EINVAL),
    };
    if found.is_empty() { Err(Errno::ESRCH) } else { Ok(found) }
}

impl Task {
    fn sched_yield(&mut self) -> Result<()> {
        sched::yield_now(self);
        Ok(())
    }

    fn sched_getaffinity(&mut self, thread: i32, size: u32, to: UserPtr<u64>) -> Result<usize> {
        let words = mask_words(self);
        if (size as usize) < words * size_of::<u64>() || !(size as usize).is_multiple_of(size_of::<u64>()) {
            return Err(Errno::EINVAL);
        }
        let mask = task::find_thread_or_zombie(thread, self)?.sched.affinity.get().mask(self);
        to.write_slice(&mask[..words], self).map(|()| words * size_of::<u64>())
    }

    /// A short mask is filled up with zeroes, and the rest of a long one isn't read.
    fn sched_setaffinity(&mut self, thread: i32, size: u32, from: UserPtr) -> Result<()> {
        let bytes = from.read_vec((size as usize).min(mask_words(self) * size_of::<u64>()), self)?;
        let mut mask = Mask::default();
        bytes.into_iter().enumerate().for_each(|(at, byte)| mask[at / 8] |= u64::from(byte) << (at % 8 * 8));
        let thread = task::find_thread_or_zombie(thread, self)?;
        check_owner(&thread, self)?;
        thread.sched.affinity.set(Affinity::of(&mask, self).ok_or(Errno::EINVAL)?);
        Ok(())
    }

    fn getcpu(&mut self, processor: UserPtr<u32>, node: UserPtr<u32>) -> Result<()> {
        processor.write_unless_null(affinity::current_cpu(self), self)?;
        node.write_unless_null(0, self)
    }

    fn sched_getscheduler(&mut self, thread: i32) -> Result<u32> {
        let Priority { policy, resets_on_fork, .. } = find(thread, self)?.sched.priority.get();
        Ok(policy | if resets_on_fork { SCHED_RESET_ON_FORK } else { 0 })
    }

    fn sched_setattr(&mut self, thread: i32, from: UserPtr<u32>, flags: u32) -> Result<()> {
        const KNOWN: u32 = SCHED_FLAG_RESET_ON_FORK | SCHED_FLAG_KEEP_POLICY | SCHED_FLAG_KEEP_PARAMS;
        let size = from.read_unless_null(self)?.filter(|_| flags == 0).ok_or(Errno::EINVAL)? as usize;
        let wanted: Attributes = match size {
            0 => from.cast().read(self),
            _ if size < size_of::<Attributes>() => Err(Errno::E2BIG),
            _ => read_extensible(from.cast(), size, self),
        }?;
        if wanted.flags & !u64::from(KNOWN) != 0 {
            return Err(Errno::EINVAL);
        }
        let (thread, has) = (find(thread, self)?, |flag: u32| wanted.flags & u64::from(flag) != 0);
        let mut new = thread.sched.priority.get();
        if !has(SCHED_FLAG_KEEP_POLICY) {
            (new.policy, new.resets_on_fork) = (wanted.policy, has(SCHED_FLAG_RESET_ON_FORK));
        }
        if !has(SCHED_FLAG_KEEP_PARAMS) && new.policy != SCHED_IDLE {
            new.nice = wanted.nice.clamp(-20, 19);
        }
        schedule(&thread, new, if has(SCHED_FLAG_KEEP_PARAMS) { 0 } else { wanted.real_time_priority }, self)
    }

    fn sched_getattr(&mut self, thread: i32, to: UserPtr<Attributes>, room: u32, flags: u32) -> Result<()> {
        if to.is_null() || flags != 0 || !(size_of::<Attributes>()..=PAGE_SIZE).contains(&(room as usize)) {
            return Err(Errno::EINVAL);
        }
        let Priority { nice, policy, resets_on_fork } = find(thread, self)?.sched.priority.get();
        let flags = if resets_on_fork { SCHED_FLAG_RESET_ON_FORK.into() } else { 0 };
        to.write(
            Attributes { size: size_of::<Attributes>().saturate::<u32>(), policy, flags, nice, ..Attributes::zeroed() },
            self,
        )
    }

    fn sched_rr_get_interval(&mut self, thread: i32, to: UserPtr<timespec>) -> Result<()> {
        find(thread, self)?;
        to.write(time::to_timespec(TICK_NANOSECONDS), self)
    }

    fn getpriority(&mut self, which: u32, who: i32) -> Result<i32> {
        Ok(threads_named(which, who, self)?
            .iter()
            .map(|thread| 20 - thread.sched.priority.get().nice)
            .fold(0, i32::max))
    }

    /// A refusal for one thread doesn't spare the others.
    fn setpriority(&mut self, which: u32, who: i32, nice: i32) -> Result<()> {
        let nice = nice.clamp(-20, 19);
        let set = |thread: &Rc<Thread>| {
            check_owner(thread, self)?;
            let old = thread.sched.priority.get();
            if nice < old.nice && !may_have(thread, nice, self) {
                return Err(Errno::EACCES);
            }
            thread.sched.priority.set(Priority { nice, ..old });
            Ok(())
        };
        threads_named(which, who, self)?.iter().map(set).fold(Ok(()), Result::and)
    }
}

calls! {
    __NR_sched_yield => Task::sched_yield,
    __NR_sched_getaffinity => Task::sched_getaffinity,
    __NR_sched_setaffinity => Task::sched_setaffinity,
    __NR_getcpu => Task::getcpu,
    __NR_sched_getscheduler => Task::sched_getscheduler,
    __NR_sched_setscheduler => |task, thread, policy, priority| set_scheduler(thread, Some(policy), priority, task),
    __NR_sched_getparam => |task, thread, priority: UserPtr<i32>| {
        if priority.is_null() { Err(Errno::EINVAL) } else { find(thread, task).and_then(|_| priority.write(0, task)) }
    },
    __NR_sched_setparam => |task, thread, priority| set_scheduler(thread, None, priority, task),
    __NR_sched_getattr => Task::sched_getattr,
    __NR_sched_setattr => Task::sched_setattr,
    __NR_sched_get_priority_min => |_, policy| Ok(priorities(policy)?.0),
    __NR_sched_get_priority_max => |_, policy| Ok(priorities(policy)?.1),
    __NR_sched_rr_get_interval => Task::sched_rr_get_interval,
    __NR_getpriority => Task::getpriority,
    __NR_setpriority => Task::setpriority,
}

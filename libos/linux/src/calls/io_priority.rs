//! A thread's priority for I/O. As under Linux's `none` scheduler, disks take requests in their order whatever it is.

use linux_raw_sys::general::{CAP_SYS_ADMIN, CAP_SYS_NICE, PRIO_PROCESS};

use super::Task;
use super::scheduling::threads_named;
use crate::task::Thread;
use crate::{Errno, Result};

const CLASS_SHIFT: u32 = 13;
const REAL_TIME: i32 = 1;
const BEST_EFFORT: i32 = 2;
const IDLE: i32 = 3;

pub(super) fn check_priority(priority: i32, task: &Task) -> Result<()> {
    let is_privileged = task.credentials().can(CAP_SYS_NICE) || task.credentials().can(CAP_SYS_ADMIN);
    match (priority >> CLASS_SHIFT & 7, priority & ((1 << CLASS_SHIFT) - 1)) {
        (REAL_TIME, _) if !is_privileged => Err(Errno::EPERM),
        (0, 0) | (REAL_TIME | BEST_EFFORT, 0..8) | (IDLE, _) => Ok(()),
        _ => Err(Errno::EINVAL),
    }
}

/// Without one of its own, a thread has that of its nice value.
fn effective(thread: &Thread) -> i32 {
    let of_nice = BEST_EFFORT << CLASS_SHIFT | ((thread.sched.priority.get().nice + 20) / 5);
    Some(thread.io_priority.get()).filter(|&it| it != 0).unwrap_or(of_nice)
}

impl Task {
    fn ioprio_set(&mut self, which: u32, who: i32, priority: i32) -> Result<()> {
        check_priority(priority, self)?;
        let ours = self.credentials();
        for thread in threads_named(which.wrapping_sub(1), who, self)? {
            let is_ours = [ours.user.real, ours.user.effective].contains(&thread.credentials.get().user.real);
            if !is_ours && !ours.can(CAP_SYS_NICE) || !thread.process.may_be_rescheduled_by_caller(self) {
                return Err(Errno::EPERM);
            }
            thread.io_priority.set(priority & 0xffff);
        }
        Ok(())
    }

    fn ioprio_get(&mut self, which: u32, who: i32) -> Result<i32> {
        let (which, threads) = (which.wrapping_sub(1), threads_named(which.wrapping_sub(1), who, self)?);
        let of = |thread: &Thread| if which == PRIO_PROCESS { thread.io_priority.get() } else { effective(thread) };
        threads.iter().map(|thread| of(thread)).min().ok_or(Errno::ESRCH)
    }
}

calls! {
    __NR_ioprio_set => Task::ioprio_set,
    __NR_ioprio_get => Task::ioprio_get,
}

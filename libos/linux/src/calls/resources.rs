//! What a process may use, and what it has used.

use linux_raw_sys::general::{CAP_SYS_RESOURCE, RUSAGE_THREAD, rusage};

use super::Task;
use crate::memory::user::UserPtr;
use crate::platform::{Plain, plain};
use crate::sched::time;
use crate::sched::usage::Usage;
use crate::security::Limit;
use crate::{Errno, Result, task};

plain!(rusage);

pub fn describe(usage: Usage) -> rusage {
    let mut report = rusage::zeroed();
    for (to, time) in [(&mut report.ru_utime, usage.user), (&mut report.ru_stime, usage.system)] {
        let time = time::to_timeval(time);
        (to.tv_sec, to.tv_usec) = (time.tv_sec, time.tv_usec);
    }
    (report.ru_nvcsw, report.ru_nivcsw) = (usage.waits.cast_signed(), usage.preemptions.cast_signed());
    (report.ru_minflt, report.ru_majflt) = (usage.minor_faults.cast_signed(), usage.major_faults.cast_signed());
    (report.ru_inblock, report.ru_oublock) = (usage.blocks_read.cast_signed(), usage.blocks_written.cast_signed());
    report.ru_maxrss = (usage.peak >> 10).cast_signed();
    report
}

impl Task {
    fn prlimit64(&mut self, process: i32, resource: u32, new: UserPtr<Limit>, old: UserPtr<Limit>) -> Result<()> {
        let process = task::find_process(process, self)?;
        if !process.is_callers_or(CAP_SYS_RESOURCE, self) {
            return Err(Errno::EPERM);
        }
        let limits = &process.limits;
        let before = limits.get(resource)?;
        if let Some(limit) = new.read_unless_null(self)? {
            limits.set(resource, limit, self.credentials().can(CAP_SYS_RESOURCE))?;
        }
        old.write_unless_null(before, self)
    }

    fn getrusage(&mut self, whose: i32, to: UserPtr<rusage>) -> Result<()> {
        const SELF: i32 = 0;
        const CHILDREN: i32 = -1;
        to.write(
            describe(match whose {
                SELF => self.process().current_usage(self),
                CHILDREN => self.process().family.children_usage.get(),
                _ if whose == RUSAGE_THREAD.cast_signed() => self.thread().current_usage(self),
                _ => return Err(Errno::EINVAL),
            }),
            self,
        )
    }
}

calls! {
    __NR_prlimit64 => Task::prlimit64,
    __NR_getrlimit => |task, resource, old: UserPtr<Limit>| old.write(task.process().limits.get(resource)?, task),
    __NR_setrlimit => |task, resource, new: UserPtr<Limit>| {
        new.read(task).and_then(|_| task.prlimit64(0, resource, new, UserPtr::new(0)))
    },
    __NR_getrusage => Task::getrusage,
}

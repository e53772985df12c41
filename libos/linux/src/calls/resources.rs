//! What a process may use, and what it has used.

use linux_raw_sys::general::{CAP_SYS_RESOURCE, RUSAGE_THREAD, rusage};

use crate::sched::usage::{self, Usage};
use crate::task::{self, Limit};
use crate::user::{Plain, UserPtr};
use crate::{Errno, Result, time};

crate::plain!(rusage);

fn prlimit(process: i32, resource: u32, new: UserPtr<Limit>, old: UserPtr<Limit>) -> Result<()> {
    let process = task::find_process(process)?;
    if !process.is_callers_or(CAP_SYS_RESOURCE) {
        return Err(Errno::EPERM);
    }
    let limits = &process.limits;
    let before = limits.get(resource)?;
    if let Some(limit) = new.read_unless_null()? {
        limits.set(resource, limit, task::credentials().can(CAP_SYS_RESOURCE))?;
    }
    old.write_unless_null(before)
}

fn getrusage(whose: i32, to: UserPtr<rusage>) -> Result<()> {
    const SELF: i32 = 0;
    const CHILDREN: i32 = -1;
    to.write(describe(match whose {
        SELF => usage::of_process(&task::process()),
        CHILDREN => task::process().family.children_usage.get(),
        _ if whose == RUSAGE_THREAD as i32 => usage::of_thread(&task::thread()),
        _ => return Err(Errno::EINVAL),
    }))
}

pub fn describe(usage: Usage) -> rusage {
    let mut report = rusage::zeroed();
    for (to, time) in [(&mut report.ru_utime, usage.user), (&mut report.ru_stime, usage.system)] {
        let time = time::to_timeval(time);
        (to.tv_sec, to.tv_usec) = (time.tv_sec, time.tv_usec);
    }
    (report.ru_nvcsw, report.ru_nivcsw) = (usage.waits as i64, usage.preemptions as i64);
    report.ru_maxrss = (usage.peak >> 10) as i64;
    report
}

calls! {
    __NR_prlimit64 => prlimit,
    __NR_getrlimit => |resource, old: UserPtr<Limit>| old.write(task::process().limits.get(resource)?),
    __NR_setrlimit => |resource, new: UserPtr<Limit>| new.read().and_then(|_| prlimit(0, resource, new, UserPtr::new(0))),
    __NR_getrusage => getrusage,
}

//! A guest's priorities, which the host's kernel holds.

use std::io;

use crate::config::{IoPriority, Process, Scheduler};
use crate::{Error, Result, failed_to};

/// For the current process, which becomes the guest.
pub fn apply(process: &Process) -> Result<()> {
    let checked = |result: i64| if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
    if let Some(Scheduler { policy, nice }) = &process.scheduler {
        let policy = match policy.as_str() {
            "SCHED_OTHER" => libc::SCHED_OTHER,
            "SCHED_BATCH" => libc::SCHED_BATCH,
            "SCHED_IDLE" => libc::SCHED_IDLE,
            _ => return Err(Error::Scheduler(policy.clone())),
        };
        // SAFETY: the kernel reads a `struct sched_param`, which is one int.
        checked(unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, policy, &0_i32) })
            .and_then(|()| Ok(rustix::process::setpriority_process(None, *nice)?))
            .map_err(failed_to("set the scheduler"))?;
    }
    if let Some(IoPriority { class, priority }) = &process.io_priority {
        const WHO_PROCESS: i32 = 1;
        let classes = ["IOPRIO_CLASS_RT", "IOPRIO_CLASS_BE", "IOPRIO_CLASS_IDLE"];
        let (_, class) =
            classes.iter().zip(1..).find(|(name, _)| *name == class && *priority < 8).ok_or(Error::IoPriority)?;
        // SAFETY: it touches no memory.
        checked(unsafe { libc::syscall(libc::SYS_ioprio_set, WHO_PROCESS, 0, class << 13 | i32::from(*priority)) })
            .map_err(failed_to("set the I/O priority"))?;
    }
    Ok(())
}

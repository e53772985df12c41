//! What the host's kernel holds for a guest: its priorities, and its network namespace's sysctls.

use std::{fs, io};

use nabla_host::text::Shown;

use crate::config::{Config, IoPriority, Process, Scheduler};
use crate::{Result, cannot, failed_to};

const FIRST_PORT: &str = "net.ipv4.ip_unprivileged_port_start";
const BACKLOG: &str = "net.core.somaxconn";
/// Engines set it by default. It says who may open ICMP sockets, and a guest has none.
const PING_GROUPS: &str = "net.ipv4.ping_group_range";

/// For the current process, which becomes the guest.
pub fn schedule(process: &Process) -> Result<()> {
    let checked = |result: i64| if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
    if let Some(Scheduler { policy, nice }) = &process.scheduler {
        let policy = match policy.as_str() {
            "SCHED_OTHER" => libc::SCHED_OTHER,
            "SCHED_BATCH" => libc::SCHED_BATCH,
            "SCHED_IDLE" => libc::SCHED_IDLE,
            _ => {
                return Err(format!(
                    "a guest can't run under '{}'; use SCHED_OTHER, SCHED_BATCH or SCHED_IDLE",
                    Shown(policy)
                )
                .into());
            }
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
            classes.iter().zip(1..).find(|(name, _)| *name == class && *priority < 8).ok_or_else(|| {
                format!("ioPriority needs a priority from 0 to 7, and one of the classes {}", classes.join(", "))
            })?;
        // SAFETY: it touches no memory.
        checked(unsafe { libc::syscall(libc::SYS_ioprio_set, WHO_PROCESS, 0, class << 13 | i32::from(*priority)) })
            .map_err(failed_to("set the I/O priority"))?;
    }
    Ok(())
}

/// Returns the first unprivileged port, and the longest backlog.
pub fn network_sysctls(config: &Config, has_own_network: bool) -> Result<[u32; 2]> {
    let given: Vec<_> = config.linux.sysctl.iter().map(|(name, value)| (name.replace('/', "."), value)).collect();
    if let Some((name, _)) = given.iter().find(|(name, _)| ![FIRST_PORT, BACKLOG, PING_GROUPS].contains(&&**name)) {
        return Err(format!("a guest has no sysctl '{}'; leave it out", Shown(name)).into());
    }
    let number = |name: &str, most: u32| -> Result<u32> {
        let file = format!("/proc/sys/{}", name.replace('.', "/"));
        let given = given.iter().find(|it| it.0 == name).map(|it| it.1.clone());
        // In a pod, the sandbox has the sysctls, and leaves them in the network namespace for the container that follows.
        let is_for_the_pod = given.is_some() && has_own_network && config.is_sandbox();
        let text = given.map_or_else(|| fs::read_to_string(&file).map_err(cannot("read", &file)), Ok)?;
        let number = text.trim().parse().ok().filter(|number| *number <= most);
        let number = number.ok_or_else(|| format!("{name} is '{}'; give a number up to {most}", Shown(&text)))?;
        if is_for_the_pod {
            fs::write(&file, text).map_err(cannot("write", &file))?;
        }
        Ok(number)
    };
    Ok([number(FIRST_PORT, u16::MAX.into())?, number(BACKLOG, i32::MAX.cast_unsigned())?])
}

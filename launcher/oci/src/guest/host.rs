//! What the host's kernel holds for a guest: its priorities, and its network namespace's sysctls.

use std::{fs, io};

use tender_loader::Shown;

use crate::config::{Config, IoPriority, Process, Scheduler};
use crate::{Result, cannot, failed_to};

const FIRST_PORT: &str = "net.ipv4.ip_unprivileged_port_start";
const FIRST_PORT_FILE: &str = "/proc/sys/net/ipv4/ip_unprivileged_port_start";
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

/// In a pod, the sandbox has the sysctls, and leaves them in the network namespace for the container that follows it.
pub fn first_unprivileged_port(config: &Config, has_own_network: bool) -> Result<u16> {
    let mut given = None;
    for (name, value) in &config.linux.sysctl {
        match name.replace('/', ".").as_str() {
            FIRST_PORT => given = Some(value),
            PING_GROUPS => {}
            _ => return Err(format!("a guest has no sysctl '{}'; leave it out", Shown(name)).into()),
        }
    }
    let read = || fs::read_to_string(FIRST_PORT_FILE).map_err(cannot("read", FIRST_PORT_FILE));
    let text = given.cloned().map_or_else(read, Ok)?;
    let port = text.trim().parse().map_err(|_| format!("{FIRST_PORT} is '{}'; give a port's number", Shown(&text)))?;
    if given.is_some() && has_own_network && config.is_sandbox() {
        fs::write(FIRST_PORT_FILE, text).map_err(cannot("write", FIRST_PORT_FILE))?;
    }
    Ok(port)
}

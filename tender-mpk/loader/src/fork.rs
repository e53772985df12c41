//! Makes room for a guest's children: a PID namespace that they can't leave, and a limit on their number.

use std::io;

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use seccomp_policies::{PROCESS_KEEPER, Refusal};
use solo5_abi::fork::MOST_PROCESSES;
use tender_plan::{FIRST_BELL, Fork};

use crate::plan::PlanWriter;
use crate::{Error, Options};

/// The keeper needs a descriptor for each process, and these besides.
const KEEPERS_OWN: u64 = 32;

pub fn is_wanted(options: &Options) -> bool {
    options.linux.as_ref().is_some_and(|linux| linux.processes > 1)
}

/// Returns whether the guest may fork. The caller has given up root, whom no limit on processes binds, and forks no
/// more: its next child would be the namespace's process 1.
pub fn prepare(options: &Options, writer: &mut PlanWriter) -> Result<bool, Error> {
    let Some(linux) = options.linux.as_ref().filter(|_| is_wanted(options)) else { return Ok(false) };
    writer.plan.fork = match enter_namespaces(linux.processes.min(MOST_PROCESSES).into()) {
        Ok(processes) => {
            let filter = PROCESS_KEEPER.rules(&[])?.compile(Refusal::Kill)?;
            Fork { processes, errno: 0, keeper_filter: writer.array(&filter.instructions().collect::<Vec<_>>()) }
        }
        Err(errno) => Fork { errno: errno.raw_os_error().unsigned_abs().into(), ..Fork::default() },
    };
    Ok(writer.plan.fork.processes != 0)
}

/// Returns how many processes the host's own limits leave of those wanted.
fn enter_namespaces(wanted: u64) -> Result<u64, Errno> {
    let descriptors = getrlimit(Resource::Nofile).maximum;
    if descriptors.is_some_and(|most| most < u64::from(FIRST_BELL) + 16) {
        return Err(Errno::MFILE);
    }
    setrlimit(Resource::Nofile, Rlimit { current: descriptors, maximum: descriptors })?;
    let for_host =
        [descriptors.map(|most| most - KEEPERS_OWN), getrlimit(Resource::Nproc).maximum.map(|most| most.max(1) - 1)];
    let processes = for_host.into_iter().flatten().fold(wanted, u64::min);
    if processes < 2 {
        return Err(Errno::AGAIN);
    }
    // SAFETY: it names no memory. We have no user in the new namespace, so the exec drops its capabilities.
    if unsafe { libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWPID) } != 0 {
        return Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::PERM));
    }
    // Only now does the limit count this guest's processes alone. One more is the keeper.
    setrlimit(Resource::Nproc, Rlimit { current: Some(processes + 1), maximum: Some(processes + 1) })?;
    Ok(processes)
}

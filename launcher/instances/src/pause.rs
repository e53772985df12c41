//! Stops all of a guest's processes on the host, and lets them go on. Its helpers keep running.
//!
//! Nothing is written down: an instance is paused for as long as its first process is stopped.

use std::io;
use std::thread;
use std::time::{Duration, Instant};

use nabla_volume::files;

use crate::instance::{Instance, POLL_INTERVAL};
use crate::process::Process;
use crate::{Error, events};

const TIMEOUT: Duration = Duration::from_secs(10);

pub fn pause(instance: &Instance) -> Result<(), Error> {
    let guest = instance.state().guest.ok_or_else(|| instance.not_running())?;
    if guest.is_stopped() {
        return Err(Error::Paused(instance.name.clone()));
    }
    let volumes: Vec<_> = instance.record.volume_files().filter_map(|name| files::path(name).ok()).collect();
    nabla_volume::between_turns(&volumes, TIMEOUT, || stop(instance, &guest))
}

fn stop(instance: &Instance, guest: &Process) -> Result<(), Error> {
    let (began, mut stopped) = (Instant::now(), Vec::new());
    // Until a process has stopped, it may fork another. So all must be seen stopped, and then no new one.
    while began.elapsed() < TIMEOUT {
        let mut all = guest.with_forks();
        all.retain(Process::is_alive);
        if all.is_empty() {
            return Err(instance.not_running());
        }
        if all.iter().all(|it| stopped.contains(it)) {
            events::note(instance, "pause", &[]);
            return Ok(());
        }
        all.iter().try_for_each(|it| it.signal(libc::SIGSTOP)).map_err(instance.cannot("pause"))?;
        thread::sleep(POLL_INTERVAL);
        stopped = all.into_iter().filter(Process::is_stopped).collect();
    }
    resume(guest).map_err(instance.cannot("pause"))?;
    Err(Error::SlowToPause(instance.name.clone()))
}

pub fn unpause(instance: &Instance) -> Result<(), Error> {
    let guest = instance.state().guest.filter(Process::is_stopped);
    resume(&guest.ok_or_else(|| Error::NotPaused(instance.name.clone()))?).map_err(instance.cannot("unpause"))?;
    events::note(instance, "unpause", &[]);
    Ok(())
}

/// The first process comes last, so that a command that is killed half way can be given again.
pub(crate) fn resume(guest: &Process) -> io::Result<()> {
    guest.with_forks().iter().rev().try_for_each(|it| it.signal(libc::SIGCONT))
}

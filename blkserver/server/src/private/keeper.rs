//! Replaces a private server's supervisor when that is killed. Each supervisor is a fork of the keeper.
//!
//! The keeper holds the disks and the server's end of each ring, so the guest sees a pause and no end-of-file.

use std::ffi::CStr;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::thread::set_name;

use crate::supervisor::{Disk, Supervisor, Tenant};

const NAME: &CStr = c"blkkeeper";
const SUPERVISOR_NAME: &CStr = c"solo5-blkserver";
/// So that a supervisor that always crashes can't take a whole core.
const PAUSE: Duration = Duration::from_millis(5);

pub struct Keeper {
    /// Each with the keeper's own view of its disk, since a supervisor may die with the news of a lost write.
    tenants: Vec<(Arc<Tenant>, Disk)>,
}

/// A supervisor's way to its keeper.
pub struct Reporter {
    pipe: PipeWriter,
    tenants: Vec<Arc<Tenant>>,
}

impl Reporter {
    /// Has later supervisors fail the flushes that this one fails.
    pub fn report_failed_flushes(&mut self) {
        let failed = (0_u8..).zip(&self.tenants).filter(|(_, tenant)| tenant.disk.flush_failed.load(Relaxed));
        // It fails only if the keeper is gone, and then there is no later supervisor.
        let _ = self.pipe.write_all(&failed.map(|(index, _)| index).collect::<Vec<_>>());
    }
}

impl Keeper {
    pub fn new(supervisor: &Supervisor) -> io::Result<Self> {
        let with_disk =
            |tenant: Arc<Tenant>| Disk::on_file(tenant.disk.file.try_clone()?, false).map(|it| (tenant, it));
        Ok(Self { tenants: supervisor.tenants().into_iter().map(with_disk).collect::<io::Result<_>>()? })
    }

    /// Returns `Some` in each new supervisor, and `None` in the keeper once no more is needed. There must be one thread.
    pub fn run(self, supervisor: &Supervisor) -> Result<Option<Reporter>> {
        // SAFETY: always sound. If the signal were ignored, there would be no status to wait for.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
        set_name(NAME)?;
        loop {
            let (reports, pipe) = io::pipe()?;
            // SAFETY: there is one thread.
            let child = match unsafe { libc::fork() } {
                -1 => return Err(io::Error::last_os_error()).context("can't start a supervisor"),
                child => Pid::from_raw(child),
            };
            if child.is_none() {
                set_name(SUPERVISOR_NAME)?;
                return Ok(Some(Reporter { pipe, tenants: self.tenants.into_iter().map(|(it, _)| it).collect() }));
            }
            drop(pipe);
            if !self.outlasts(reports)? || !was_killed(child)? {
                return Ok(None);
            }
            supervisor.await_orphaned_workers()?;
            for (tenant, _) in self.tenants.iter().filter(|(_, disk)| disk.lost_a_write()) {
                tenant.disk.flush_failed.store(true, Relaxed);
            }
            std::thread::sleep(PAUSE);
        }
    }

    /// Waits for the end of the guest or of the supervisor. True if the guest is still there.
    fn outlasts(&self, mut reports: PipeReader) -> io::Result<bool> {
        loop {
            let running = self.tenants.iter().map(|(tenant, _)| &tenant.ends).filter(|ends| !ends.guest_is_gone());
            let mut watched: Vec<_> = running.map(|ends| ends.watch_guest()).collect();
            if watched.is_empty() {
                return Ok(false);
            }
            watched.push(PollFd::new(&reports, PollFlags::IN));
            retry_on_intr(|| poll(&mut watched, None))?;
            if watched.pop().is_some_and(|reports| !reports.revents().is_empty()) {
                let mut index = [0];
                if reports.read(&mut index)? == 0 {
                    return Ok(true);
                }
                self.tenants[usize::from(index[0])].0.disk.flush_failed.store(true, Relaxed);
            }
        }
    }
}

fn was_killed(child: Option<Pid>) -> io::Result<bool> {
    let ended = retry_on_intr(|| waitpid(child, WaitOptions::empty()))?;
    Ok(ended.is_some_and(|(_, status)| status.signaled()))
}

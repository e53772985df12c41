//! Starts a private server again when it is killed.
//!
//! The restarter holds the disks and the server's end of each ring, so the guest sees a pause and no end-of-file.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use nabla_host::helpers::STORAGE_RESTARTER;
use nabla_host::process::{Pid, Role, Watch};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{PidfdFlags, pidfd_open};

use crate::supervisor::{Disk, Supervisor, Tenant};

pub struct Restarter<'a> {
    server: &'a Supervisor,
    /// Each with the restarter's own view of its disk, since a server may die with the news of a lost write.
    tenants: Vec<(Arc<Tenant>, Disk)>,
    /// Carries the places in `tenants` of those whose flush has failed.
    reports: (PipeReader, PipeWriter),
}

/// A server's way to its restarter.
pub struct Reporter {
    pipe: PipeWriter,
    tenants: Vec<Arc<Tenant>>,
}

impl Reporter {
    /// Has later servers fail the flushes that this one fails.
    pub fn report_failed_flushes(&mut self) {
        let failed = (0_u8..).zip(&self.tenants).filter(|(_, tenant)| tenant.disk.flush_failed.load(Relaxed));
        // It fails only if the restarter is gone, and then there is no later server.
        let _ = self.pipe.write_all(&failed.map(|(index, _)| index).collect::<Vec<_>>());
    }
}

impl<'a> Restarter<'a> {
    pub fn new(server: &'a Supervisor) -> io::Result<Self> {
        let with_disk =
            |tenant: Arc<Tenant>| Disk::on_file(tenant.disk.file.try_clone()?, false).map(|it| (tenant, it));
        let tenants = server.tenants().into_iter().map(with_disk).collect::<io::Result<_>>()?;
        Ok(Self { server, tenants, reports: io::pipe()? })
    }

    /// Returns `Some` in each new server, and `None` in the restarter once no more is needed.
    pub fn run(mut self) -> io::Result<Option<Reporter>> {
        let is_server = STORAGE_RESTARTER.run(&mut self)? == Role::Worker;
        let tenants = self.tenants.into_iter().map(|(tenant, _)| tenant).collect();
        Ok(is_server.then_some(Reporter { pipe: self.reports.1, tenants }))
    }
}

impl Watch for Restarter<'_> {
    /// Waits for the end of the guest or of the server. True if the guest is still there.
    fn watch(&mut self, server: Pid) -> io::Result<bool> {
        let server = pidfd_open(server, PidfdFlags::empty())?;
        loop {
            let running = self.tenants.iter().map(|(tenant, _)| &tenant.ends).filter(|ends| !ends.guest_is_gone());
            let mut watched = vec![PollFd::new(&server, PollFlags::IN), PollFd::new(&self.reports.0, PollFlags::IN)];
            watched.extend(running.map(|ends| ends.watch_guest()));
            if watched.len() == 2 {
                return Ok(false);
            }
            retry_on_intr(|| poll(&mut watched, None))?;
            // The pipe is polled after the server, so a report that preceded its death is seen with it.
            if !watched[1].revents().is_empty() {
                let mut index = [0];
                (&self.reports.0).read_exact(&mut index)?;
                self.tenants[usize::from(index[0])].0.disk.flush_failed.store(true, Relaxed);
            } else if !watched[0].revents().is_empty() {
                return Ok(true);
            }
        }
    }

    fn recover(&mut self) -> io::Result<bool> {
        self.server.await_orphaned_workers()?;
        for (tenant, _) in self.tenants.iter().filter(|(_, disk)| disk.lost_a_write()) {
            tenant.disk.flush_failed.store(true, Relaxed);
        }
        Ok(true)
    }
}

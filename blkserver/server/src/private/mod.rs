//! The server that `--block:NAME=FILE` starts. It is handed open, locked files, and ends with its guest.

mod restarter;

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use blk_client::control::{Limits, PrivateDisk};
use blk_client::handover;
use nabla_host::process;

use self::restarter::Restarter;
use crate::extents::Extents;
use crate::orders::View;
use crate::supervisor::{Disk, Event, OWN_PROGRAM, Supervisor, Tenant};

pub fn serve() -> Result<()> {
    // SAFETY: nothing has been opened yet.
    let launcher = unsafe { process::inherit_channel() };
    let work = handover::take_over::<PrivateDisk>(&launcher).context("`private` is for solo5-nabla to start")?;
    let supervisor = Supervisor::new()?;
    for (account, (disk, file, ends)) in work.into_iter().enumerate() {
        let PrivateDisk { label, capacity, sector_size, read_only, is_temporary } = disk;
        let mut disk = Disk::on_file(File::from(file), true).with_context(|| label.clone())?;
        disk.traits.flushes = !is_temporary;
        let view = View { extents: Extents::whole(capacity), capacity, sector_size, read_only, account };
        supervisor
            .add(Tenant { label, disk: Arc::new(disk), view, ends: ends.into(), visitor: None }, Limits::default());
    }
    let null = File::options().write(true).open("/dev/null").context("/dev/null")?;
    let restarter = Restarter::new(&supervisor).context("can't open a disk again")?;
    // Each worker is this program run again, which only root can do if it was installed for root alone.
    if fs::metadata(OWN_PROGRAM)?.permissions().mode() & 0o001 != 0 {
        nabla_host::privileges::give_up()?;
    }
    let Some(mut reporter) = restarter.run().context("can't start the server")? else { return Ok(()) };
    supervisor.run(|event| {
        match event {
            // The caller may be waiting for the end of this pipe, while a slow disk is still finishing.
            Event::GuestsGone => _ = rustix::stdio::dup2_stderr(&null),
            Event::FlushFailed => reporter.report_failed_flushes(),
            Event::Empty => {}
        }
        event != Event::Empty
    })
}

//! Sleeps until every process of a Linux guest has ended. If the guest left a volume mounted, it then takes the guest's
//! place on that volume's ring, writes what the guest's dirty table lists, and unmounts the volume.
//!
//! It reads what the guest wrote, so it is confined, and has no more reach than the guest had.

mod device;

use std::error::Error;
use std::process::ExitCode;
use std::rc::Rc;
use std::sync::atomic::AtomicU8;
use std::time::Duration;

use blk_client::flusher::Charge;
use blk_client::memory::GuestMemory;
use blk_client::{Attachment, Session};
use nabla_host::helpers::FLUSHER;
use nabla_host::text::{Shown, say};
use nabla_host::{process, signals};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::device::Device;

/// Far longer than it takes to replace a storage server.
const PATIENCE: Duration = Duration::from_secs(300);
/// A guest can craft a volume and a table that take long to go through.
const MOST_PROCESSOR_SECONDS: u64 = 120;

fn main() -> ExitCode {
    let Charge { memory, volumes } = match outlive_guest() {
        Ok(charge) => charge,
        Err(error) => return fail(&format!("the guest's flusher failed: {error}; a kill may lose its last writes")),
    };
    let mut status = ExitCode::SUCCESS;
    for (volume, attachment) in volumes {
        if let Err(cause) = flush(&memory, volume.number, attachment) {
            status = fail(&format!("the guest's last changes to {} are lost: {cause}", volume.label));
        }
    }
    status
}

fn outlive_guest() -> Result<Charge, Box<dyn Error>> {
    // These come to all of a service's or a session's processes at once, and the guest may not end well.
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
        signals::set_ignored(signal, true);
    }
    // SAFETY: nothing has been opened yet.
    let launcher = unsafe { process::inherit_channel() };
    let charge = Charge::receive(&launcher)?;
    let most = getrlimit(Resource::Cpu).maximum.unwrap_or(u64::MAX).min(MOST_PROCESSOR_SECONDS);
    setrlimit(Resource::Cpu, Rlimit { current: Some(most), maximum: Some(most) })?;
    FLUSHER.confine()?;
    charge.await_death()?;
    Ok(charge)
}

fn flush(memory: &GuestMemory, number: u64, attachment: Attachment) -> Result<(), String> {
    const NO_DISK: &str = "its disk has failed; check the host's room and its storage server";
    let records = libos_dirty::read(memory, number).or(Err("the guest has damaged its table of them"))?;
    if records.is_empty() {
        return Ok(());
    }
    let capacity = attachment.capacity;
    let session = Session::take_over(attachment, PATIENCE).or(Err(NO_DISK))?;
    let device = Rc::new(Device::new(session, capacity));
    libos_ext4::finish(device, &records, memory, memory.most_bytes, &AtomicU8::new(0)).map_err(|error| match error {
        libos_ext4::Error::NoSpace => "there is no room for them".into(),
        libos_ext4::Error::Damaged(part) => format!("there is a fault in its {part}; run e2fsck -f on it"),
        libos_ext4::Error::Unsupported(what) => format!("it has {what}"),
        _ => NO_DISK.into(),
    })
}

fn fail(message: &str) -> ExitCode {
    say(Shown(message));
    ExitCode::FAILURE
}

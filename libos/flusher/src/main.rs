//! Sleeps until every process of a Linux guest has ended. If the guest left a volume mounted, it then takes the guest's
//! place on that volume's ring, writes what the guest's dirty table lists, and unmounts the volume.
//!
//! It reads what the guest wrote, so it is confined, and has no more reach than the guest had. If it is killed,
//! its supervisor starts another, which goes on where it stopped.

mod device;

use std::error::Error;
use std::io;
use std::process::ExitCode;
use std::rc::Rc;
use std::sync::atomic::AtomicU8;
use std::time::Duration;

use blk_client::flusher::Charge;
use blk_client::memory::GuestMemory;
use blk_client::{Attachment, Session};
use nabla_host::helpers::{FLUSH_SUPERVISOR, FLUSHER};
use nabla_host::process::{self, Role, Watch};
use nabla_host::text::{Shown, say};
use nabla_host::{privileges, signals};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::device::Device;

/// Far longer than it takes to replace a storage server.
const PATIENCE: Duration = Duration::from_secs(300);
/// A guest can craft a volume and a table that take long to go through.
const MOST_PROCESSOR_SECONDS: u64 = 120;
/// Beside four times the guest's memory. A guest can craft a volume that takes many GiB to read.
const MOST_HEAP: u64 = 512 << 20;
/// After the guest's death. A flusher that is killed each time, as for lack of memory, would hold its volumes for ever.
const MOST_ATTEMPTS: u32 = 16;

/// Why a volume lacks the guest's last changes.
#[derive(Debug, thiserror::Error)]
enum Loss {
    #[error("the guest has damaged its table of them")]
    Table,
    #[error("its disk has failed; check the host's room and its storage server")]
    Disk,
    #[error("there is no room for them")]
    NoSpace,
    #[error("there is a fault in its {0}; run e2fsck -f on it")]
    Damaged(&'static str),
    #[error("it has {0}")]
    Unsupported(&'static str),
}

struct Attempts<'a> {
    charge: &'a Charge,
    count: u32,
}

impl Watch for Attempts<'_> {
    fn recover(&mut self) -> io::Result<bool> {
        self.count += u32::from(self.charge.has_died());
        Ok(self.count < MOST_ATTEMPTS)
    }
}

fn main() -> ExitCode {
    serve()
        .unwrap_or_else(|error| fail(&format!("the guest's flusher failed: {error}; a kill may lose its last writes")))
}

fn serve() -> Result<ExitCode, Box<dyn Error>> {
    signals::reset_all();
    signals::ignore_requests_to_stop();
    signals::set_ignored(libc::SIGPIPE, true);
    // SAFETY: nothing has been opened yet.
    let launcher = unsafe { process::inherit_channel() };
    let charge = Charge::receive(&launcher)?;
    let progress = shared_bytes(charge.volumes.len())?;
    limit_resources(&charge.memory)?;
    privileges::give_up()?;
    match FLUSH_SUPERVISOR.run(&mut Attempts { charge: &charge, count: 0 })? {
        Role::Worker => {}
        Role::Supervisor { fatal_signal: None } => return Ok(ExitCode::SUCCESS),
        Role::Supervisor { fatal_signal: Some(signal) } => return Err(format!("it has died of signal {signal}").into()),
    }

    FLUSHER.confine()?;
    charge.await_death()?;
    let mut status = ExitCode::SUCCESS;
    for ((volume, attachment), progress) in charge.volumes.into_iter().zip(progress) {
        if let Err(loss) = flush(&charge.memory, volume.number, attachment, progress) {
            status = fail(&format!("the guest's last changes to {} are lost: {loss}", volume.label));
        }
    }
    Ok(status)
}

/// Zeroes that all later forks share, in which a flusher tells the next how far it has come with each volume.
fn shared_bytes(count: usize) -> io::Result<&'static [AtomicU8]> {
    // SAFETY: the kernel chooses an unused range of zeroes, which is never unmapped.
    unsafe {
        let start = mmap_anonymous(std::ptr::null_mut(), count, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED)?;
        Ok(std::slice::from_raw_parts(start.cast(), count))
    }
}

fn limit_resources(memory: &GuestMemory) -> io::Result<()> {
    let allowed = |resource, most: u64| getrlimit(resource).maximum.unwrap_or(u64::MAX).min(most);
    let heap = Some(allowed(Resource::Data, memory.most_bytes.saturating_mul(4).saturating_add(MOST_HEAP)));
    setrlimit(Resource::Data, Rlimit { current: heap, maximum: heap })?;
    // The lower limit brings SIGXCPU, which the supervisor takes for a crash. After SIGKILL it would try again.
    let seconds = allowed(Resource::Cpu, MOST_PROCESSOR_SECONDS + 1);
    Ok(setrlimit(Resource::Cpu, Rlimit { current: Some(seconds.max(2) - 1), maximum: Some(seconds) })?)
}

fn flush(memory: &GuestMemory, number: u64, attachment: Attachment, progress: &AtomicU8) -> Result<(), Loss> {
    let records = libos_dirty::read(memory, number).or(Err(Loss::Table))?;
    if records.is_empty() {
        return Ok(());
    }
    let capacity = attachment.capacity;
    let session = Session::take_over(attachment, PATIENCE).or(Err(Loss::Disk))?;
    let device = Rc::new(Device::new(session, capacity));
    libos_ext4::finish(device, &records, memory, memory.most_bytes, progress).map_err(|error| match error {
        libos_ext4::Error::NoSpace => Loss::NoSpace,
        libos_ext4::Error::Damaged(part) => Loss::Damaged(part),
        libos_ext4::Error::Unsupported(what) => Loss::Unsupported(what),
        _ => Loss::Disk,
    })
}

fn fail(message: &str) -> ExitCode {
    say(Shown(message));
    ExitCode::FAILURE
}

//! Starts the flusher, which writes what a Linux guest had accepted for its volumes when it died. Both sides are here.
//!
//! The flusher holds the guest's end of each volume, so to a server the guest lasts until the flusher has finished.

use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;

use nabla_host::channel::Channel;
use nabla_host::process;
use rustix::fs::{FlockOperation, flock};
use rustix::io::retry_on_intr;
use serde::{Deserialize, Serialize};

use crate::memory::GuestMemory;
use crate::{Attachment, Error};

#[derive(Debug, Serialize, Deserialize)]
pub struct Volume {
    /// For messages.
    pub label: String,
    /// Its place among the guest's block devices.
    pub number: u64,
    pub capacity: u64,
    pub sector_size: u32,
}

/// What a flusher is given.
pub struct Charge {
    pub memory: GuestMemory,
    pub volumes: Vec<(Volume, Attachment)>,
}

/// Marks the guest as alive. `held` is the open file of its memory that each of its processes will hold.
pub fn lock_memory(held: BorrowedFd) -> io::Result<()> {
    Ok(flock(held, FlockOperation::LockExclusive)?)
}

/// It follows [`lock_memory`]. Each volume comes with its ring, kick and wake.
pub fn start(program: &Path, memory: &GuestMemory, volumes: &[(Volume, [BorrowedFd; 3])]) -> Result<(), Error> {
    let hand_over = || {
        let channel = process::spawn(program, &[""; 0])?;
        memory.send(&channel)?;
        volumes.iter().try_for_each(|(volume, ends)| channel.send(volume, ends))
    };
    hand_over().map_err(|cause| Error::Start { program: program.into(), cause })
}

impl Charge {
    pub fn receive(parent: &Channel) -> io::Result<Self> {
        // A working directory would keep its file system from being unmounted.
        std::env::set_current_dir("/")?;
        let memory = GuestMemory::receive(parent)?.ok_or(io::ErrorKind::UnexpectedEof)?;
        let mut volumes = Vec::new();
        while let Some((volume @ Volume { capacity, sector_size, .. }, descriptors)) = parent.receive()? {
            let [ring, kick, wake] = descriptors.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
            volumes.push((volume, Attachment { ring, kick, wake, capacity, sector_size }));
        }
        Ok(Self { memory, volumes })
    }

    /// The lock lasts until the last descriptor and mapping of the guest's open file are gone. So when this returns, no
    /// process can change the memory any more.
    pub fn await_death(&self) -> io::Result<()> {
        Ok(retry_on_intr(|| flock(&self.memory.file, FlockOperation::LockShared))?)
    }

    pub fn has_died(&self) -> bool {
        flock(&self.memory.file, FlockOperation::NonBlockingLockShared).is_ok()
    }
}

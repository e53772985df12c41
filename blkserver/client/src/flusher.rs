//! Starts the flusher, which writes what a Linux guest had accepted for its volumes when it died. Both sides are here.
//!
//! The flusher holds the guest's end of each volume, so to a server the guest lasts until the flusher has finished.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{FlockOperation, flock};
use rustix::io::retry_on_intr;
use serde::{Deserialize, Serialize};

use crate::channel::Channel;
use crate::{Attachment, Error, daemon};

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
    /// The guest's shared memory.
    pub memory: File,
    /// The most of it that a dirty table may refer to.
    pub most_bytes: u64,
    pub volumes: Vec<(Volume, Attachment)>,
}

/// `memory` is the open file that every process of the guest will hold. Each volume comes with its ring, kick and wake.
pub fn start(
    program: &Path,
    memory: BorrowedFd,
    most_bytes: u64,
    volumes: &[(Volume, [BorrowedFd; 3])],
) -> Result<(), Error> {
    let hand_over = || {
        flock(memory, FlockOperation::LockExclusive)?;
        let for_reading = File::open(format!("/proc/self/fd/{}", memory.as_raw_fd()))?;
        let channel = daemon::start(program, &[""; 0])?;
        channel.send(&most_bytes, &[for_reading.as_fd()])?;
        volumes.iter().try_for_each(|(volume, ends)| channel.send(volume, ends))
    };
    hand_over().map_err(|cause| Error::Start { program: program.into(), cause })
}

impl Charge {
    pub fn receive(parent: &Channel) -> io::Result<Self> {
        // A working directory would keep its file system from being unmounted.
        std::env::set_current_dir("/")?;
        let (most_bytes, descriptors) = parent.receive()?.ok_or(io::ErrorKind::UnexpectedEof)?;
        let [memory] = descriptors.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
        let mut volumes = Vec::new();
        while let Some((volume @ Volume { capacity, sector_size, .. }, descriptors)) = parent.receive()? {
            let [ring, kick, wake] = descriptors.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
            volumes.push((volume, Attachment { ring, kick, wake, capacity, sector_size }));
        }
        Ok(Self { memory: memory.into(), most_bytes, volumes })
    }

    /// The lock lasts until the last descriptor and mapping of the guest's open file are gone. So when this returns, no
    /// process can change the memory any more.
    pub fn await_death(&self) -> io::Result<()> {
        Ok(retry_on_intr(|| flock(&self.memory, FlockOperation::LockShared))?)
    }
}

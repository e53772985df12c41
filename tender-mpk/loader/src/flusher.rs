//! Gives a Linux guest's volumes a flusher, so that what the guest accepts for them is written however it ends.

use std::os::fd::{AsFd, BorrowedFd};

use blk_client::flusher::{self, Volume};
use blk_client::{Shown, Source};

use crate::block::Block;
use crate::devices::Devices;
use crate::linux::LinuxFiles;
use crate::{BlockOptions, Error, Installation, Options};

/// A cached block may be listed as dirty, as queued and as mapped, and the heap may exceed the guest's limit a little.
const LISTED_PER_BYTE_OF_MEMORY: u64 = 4;

pub fn start(
    linux: &mut LinuxFiles,
    devices: &Devices,
    options: &Options,
    installation: &Installation,
) -> Result<(), Error> {
    let volumes: Vec<_> = devices.disks().zip(0..).filter_map(|(disk, number)| if_written(disk, number)).collect();
    if let ([_, ..], [_, shared]) = (&volumes[..], linux.descriptors()) {
        let most_bytes = options.memory * LISTED_PER_BYTE_OF_MEMORY;
        flusher::start(&installation.part("flusher"), shared.as_fd(), most_bytes, &volumes)?;
    }
    Ok(())
}

fn if_written<'a>((options, block): (&BlockOptions, &'a Block), number: u64) -> Option<(Volume, [BorrowedFd<'a>; 3])> {
    let label = match &options.device.source {
        _ if options.device.read_only => return None,
        Source::File(path) => Shown(path).to_string(),
        Source::Volume(name) => format!("the volume '{name}'"),
        Source::Service { .. } => return None,
    };
    let (Some(ring), [kick, wake]) = (&block.ring, &block.descriptors[..]) else { return None };
    let volume = Volume { label, number, capacity: block.geometry.capacity, sector_size: block.geometry.sector_size };
    Some((volume, [ring, kick, wake].map(AsFd::as_fd)))
}

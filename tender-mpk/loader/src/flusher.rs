//! Sees to it that what a Linux guest accepts is written however it ends: for its volumes by a flusher, and for its host
//! folders by their server. A server that waits for the first request is started here too, as the flusher waits with it.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use blk_client::Source;
use blk_client::flusher::{self, Volume};
use blk_client::memory::GuestMemory;
use nabla_host::text::Shown;

use crate::block::Block;
use crate::devices::Devices;
use crate::linux::LinuxFiles;
use crate::{BlockOptions, Error, Installation, Options};

/// A cached block may be listed as dirty, as queued and as mapped, and the heap may exceed the guest's limit a little.
const LISTED_PER_BYTE_OF_MEMORY: u64 = 4;

pub fn start(
    linux: &LinuxFiles,
    devices: &Devices,
    options: &Options,
    installation: &Installation,
) -> Result<(), Error> {
    let volumes: Vec<_> = devices.disks().zip(0..).filter_map(|(disk, number)| if_written(disk, number)).collect();
    let service = devices.folders().and_then(|ring| ring.service.take());
    let on_demand = devices.disks().find_map(|(_, block)| block.on_demand.take());
    if volumes.is_empty() && service.is_none() {
        return Ok(on_demand.map_or(Ok(()), |server| server.start(&[], || Ok(())))?);
    }
    let shared = linux.shared();
    let memory = GuestMemory::open(shared, options.memory * LISTED_PER_BYTE_OF_MEMORY)?;
    // A server that has failed says why, and the guest finds its ring closed.
    service.inspect(|service| _ = memory.send(service));
    if !volumes.is_empty() {
        flusher::lock_memory(shared)?;
    }
    let start =
        || if volumes.is_empty() { Ok(()) } else { flusher::start(&installation.part("flusher"), &memory, &volumes) };
    let Some(server) = on_demand else { return Ok(start()?) };
    let needed = volumes.iter().flat_map(|(_, ends)| *ends).chain([memory.file.as_fd()]);
    Ok(server.start(&needed.map(|it| it.as_raw_fd()).collect::<Vec<_>>(), start)?)
}

fn if_written<'a>((options, block): (&BlockOptions, &'a Block), number: u64) -> Option<(Volume, [BorrowedFd<'a>; 3])> {
    let label = match &options.device.source {
        _ if options.device.read_only => return None,
        Source::File(path) | Source::Shared(path) => Shown(path).to_string(),
        Source::Sparse(disk) if disk.is_temporary => return None,
        Source::Sparse(disk) => disk.label.clone(),
        Source::Volume(name) => format!("the volume '{name}'"),
        Source::Service { .. } | Source::Keeper => return None,
    };
    let (Some(ring), [kick, wake]) = (&block.ring, &block.descriptors[..]) else { return None };
    let volume = Volume { label, number, capacity: block.geometry.capacity, sector_size: block.geometry.sector_size };
    Some((volume, [ring, kick, wake].map(AsFd::as_fd)))
}

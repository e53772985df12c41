//! Block devices: behind a ring, or in direct mode.

use std::cell::Cell;
use std::fs::{self, File, Metadata};
use std::io::{Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;

use blk_client::{OnDemand, Source};
use nabla_host::channel::Channel;
use seccomp_policies::Subject;
use tender_plan::DIRECT_SPAN;

use crate::{BlockOptions, Error, Installation, Options};

#[derive(Clone, Copy)]
pub struct Geometry {
    pub capacity: u64,
    pub sector_size: u32,
}

pub struct Block {
    pub geometry: Geometry,
    /// The disk in direct mode; else what wakes the server, and what it wakes the guest with.
    pub descriptors: Vec<OwnedFd>,
    pub ring: Option<OwnedFd>,
    /// A service waits on it for the guest's memory.
    pub service: Cell<Option<Channel>>,
    /// Its server, if that is still to be started.
    pub on_demand: Cell<Option<OnDemand>>,
}

impl BlockOptions {
    pub(crate) fn descriptor_count(&self) -> u32 {
        if self.direct { 1 } else { 2 }
    }

    /// `geometry` is asked for only in direct mode.
    pub(crate) fn subjects(&self, first: u32, geometry: Option<Geometry>) -> Vec<Subject> {
        let (name, first) = (&self.device.name, u64::from(first));
        let Some(Geometry { capacity, sector_size }) = geometry.filter(|_| self.direct) else {
            return vec![Subject::new("ring", name, [("kick", first), ("wake", first + 1)])];
        };
        let kinds: &[_] = if self.device.read_only { &["direct-read"] } else { &["direct-read", "direct-write"] };
        let (sector, span) = (sector_size.into(), DIRECT_SPAN.min(1 << capacity.max(1).ilog2()));
        let values = [
            ("fd", first),
            ("sector", sector),
            ("last_sector", capacity.saturating_sub(sector)),
            ("span", span),
            ("last_span", capacity.saturating_sub(span)),
        ];
        kinds.iter().map(|kind| Subject::new(kind, name, values)).collect()
    }

    /// Looks at a direct disk without taking its lock, so that the rules of a running guest can be shown.
    pub(crate) fn measure(&self) -> Result<Option<Geometry>, Error> {
        let path = match &self.device.source {
            _ if !self.direct => return Ok(None),
            Source::File(path) => path,
            _ => return Err(blk_client::Error::DirectVolume(self.device.name.clone()).into()),
        };
        let failed = |cause| Error::Open { path: path.clone(), cause };
        let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).map_err(failed)?;
        let capacity = file.seek(SeekFrom::End(0)).map_err(failed)?;
        let least = rustix::fs::ioctl_blksszget(&file).unwrap_or(512);
        Ok(Some(Geometry { capacity, sector_size: self.device.sector_size.unwrap_or(least) }))
    }
}

/// Attaches all the disks, in order, and then the folders' server if there is one.
pub fn attach(
    disks: &[&BlockOptions],
    folders: Option<blk_client::Device>,
    options: &Options,
    installation: &Installation,
    is_code: impl Fn(&Metadata) -> bool,
) -> Result<Vec<Block>, Error> {
    for BlockOptions { device, .. } in disks {
        if let Source::File(path) | Source::Shared(path) = &device.source
            && !device.read_only
            && fs::metadata(path).is_ok_and(|file| is_code(&file))
        {
            return Err(Error::WritableCode { path: path.clone(), name: device.name.clone() });
        }
    }
    // These come first, so that no server is started for a guest that then can't be.
    let mut blocks = Vec::new();
    for disk in disks {
        blocks.push(disk.direct.then(|| blk_client::open_direct(&disk.device)).transpose()?.map(|direct| Block {
            geometry: Geometry { capacity: direct.capacity, sector_size: direct.sector_size },
            descriptors: vec![direct.file],
            ring: None,
            service: Cell::default(),
            on_demand: Cell::default(),
        }));
    }
    let mut on_rings: Vec<_> = disks.iter().filter(|disk| !disk.direct).map(|disk| disk.device.clone()).collect();
    let how = blk_client::Options { bin_dir: installation.bin.clone(), socket: options.socket.clone() };
    // Beside a disk that is read at once, a blank one shares that one's helpers.
    let blank = match &on_rings[..] {
        [blk_client::Device { source: Source::Sparse(disk), .. }] if disk.is_blank => {
            Some(OnDemand::attach(disk.clone(), &how)?)
        }
        _ => None,
    };
    on_rings.retain(|_| blank.is_none());
    on_rings.extend(folders);
    let served = blk_client::attach(&on_rings, &how)?.into_iter().map(|(ends, service)| (ends, service, None));
    let all = blank.map(|(ends, server)| (ends, None, Some(server))).into_iter().chain(served);
    let mut rings = all.map(|(attachment, service, on_demand)| Block {
        geometry: Geometry { capacity: attachment.capacity, sector_size: attachment.sector_size },
        descriptors: vec![attachment.kick, attachment.wake],
        ring: Some(attachment.ring),
        service: Cell::new(service),
        on_demand: Cell::new(on_demand),
    });
    let disks: Vec<_> = blocks.into_iter().filter_map(|direct| direct.or_else(|| rings.next())).collect();
    Ok(disks.into_iter().chain(rings).collect())
}

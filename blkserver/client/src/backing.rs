//! Opens, checks and locks the file or device behind a disk or a store.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use blk_ring::layout::PAGE;
use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags};
use rustix::io::Errno;

use crate::Error;
use crate::lock::Range;

pub const SMALLEST_SECTOR: u32 = 512;
pub const LARGEST_SECTOR: u32 = 32768;
/// How long to wait for a holder that seems alive: it may just have been sent a signal.
const GRACE: Duration = Duration::from_millis(200);
/// How long to wait for the last I/O of a holder that has ended.
pub(crate) const DRAIN: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Backing {
    pub file: File,
    pub capacity: u64,
    /// What every offset and length must be a multiple of.
    pub alignment: u32,
    pub is_device: bool,
}

impl Backing {
    /// Takes the disk for one writer or for one of many readers. A device always bypasses the page cache.
    pub fn open(path: &Path, read_only: bool, uncached: bool) -> Result<Self, Error> {
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::NotFound => Error::Missing(path.into()),
            _ => Error::Open { path: path.into(), cause },
        };
        // Opening a pipe would block, and opening a character device may set it going.
        let kind = fs::metadata(path).map_err(failed)?.file_type();
        let is_device = kind.is_block_device();
        if !is_device && !kind.is_file() {
            return Err(Error::NotADisk(path.into()));
        }
        let started = Instant::now();
        let mut file = loop {
            match claim(path, read_only, is_device).map_err(failed)? {
                Ok(file) => break file,
                Err(obstacle) => {
                    let draining = matches!(&obstacle, Error::InUse { holder, .. } if holder.has_ended());
                    if started.elapsed() > if draining { DRAIN } else { GRACE } {
                        return Err(obstacle);
                    }
                    sleep(Duration::from_millis(1));
                }
            }
        };
        if is_device && !read_only && is_write_protected(&file) {
            return Err(Error::WriteProtected(path.into()));
        }
        let capacity = file.seek(SeekFrom::End(0)).map_err(failed)?;
        let mut alignment = SMALLEST_SECTOR;
        if is_device || uncached {
            alignment = bypass_page_cache(&file).ok_or_else(|| Error::NoDirectIo(path.into()))?;
        }
        Ok(Self { file, capacity, alignment, is_device })
    }

    /// The same open file, which has its locks already.
    pub(crate) fn of(file: &File) -> io::Result<Self> {
        let (file, capacity) = (file.try_clone()?, file.metadata()?.len());
        Ok(Self { file, capacity, alignment: SMALLEST_SECTOR, is_device: false })
    }

    pub fn use_page_cache(&self) -> io::Result<()> {
        Ok(rustix::fs::fcntl_setfl(&self.file, OFlags::empty())?)
    }
}

/// One attempt; the inner error says who is in the way.
fn claim(path: &Path, read_only: bool, is_device: bool) -> io::Result<Result<File, Error>> {
    let open = |flags| rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::empty()).map(File::from);
    let access = if read_only { OFlags::RDONLY } else { OFlags::RDWR };
    let lock = Range::disk(read_only);
    let (file, busy) = match open(if is_device { access | OFlags::EXCL } else { access }) {
        Err(Errno::BUSY) => (open(OFlags::RDONLY)?, true),
        // Readers share a device, so they keep no exclusive claim on it.
        Ok(_) if is_device && read_only => (open(access)?, false),
        result => (result?, false),
    };
    if !busy && lock.try_lock(&file)? {
        return Ok(Ok(file));
    }
    Ok(Err(match lock.holder(&file)? {
        Some(holder) => Error::InUse { path: path.into(), holder },
        None if busy => Error::Mounted(path.into()),
        None => Error::Open { path: path.into(), cause: io::ErrorKind::ResourceBusy.into() },
    }))
}

fn is_write_protected(device: &File) -> bool {
    const BLKROGET: libc::Ioctl = 0x125e;
    let mut flag = 0_i32;
    // SAFETY: this request stores one int.
    unsafe { libc::ioctl(device.as_raw_fd(), BLKROGET, &raw mut flag) == 0 && flag != 0 }
}

/// Returns the alignment. Some file systems accept O_DIRECT and ignore it, so only their own word counts.
fn bypass_page_cache(file: &File) -> Option<u32> {
    let status = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok()?;
    let offered = status.stx_mask & StatxFlags::DIOALIGN.bits() != 0 && status.stx_dio_offset_align != 0;
    if !offered || status.stx_dio_mem_align as usize > PAGE {
        return None;
    }
    rustix::fs::fcntl_setfl(file, OFlags::DIRECT).ok()?;
    Some(status.stx_dio_offset_align.max(SMALLEST_SECTOR))
}

/// Completes a sentence that starts with the disk's name.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Geometry {
    #[error("can't have sectors of {0} bytes; choose a power of two from {SMALLEST_SECTOR} to {LARGEST_SECTOR}")]
    BadSector(u32),
    #[error("needs sectors of at least {alignment} bytes, not {asked}; choose that size, or leave it to the default")]
    SectorTooSmall { asked: u32, alignment: u32 },
    #[error("is empty; give it a size, as with: truncate -s 1G FILE")]
    Empty,
    #[error("has {capacity} bytes, which is not a multiple of the sector size, {sector_size}; pad it to one")]
    Ragged { capacity: u64, sector_size: u32 },
}

pub fn choose_sector_size(asked: Option<u32>, alignment: u32, capacity: u64) -> Result<u32, Geometry> {
    let sector_size = asked.unwrap_or(alignment);
    if !sector_size.is_power_of_two() || !(SMALLEST_SECTOR..=LARGEST_SECTOR).contains(&sector_size) {
        Err(Geometry::BadSector(sector_size))
    } else if sector_size < alignment {
        Err(Geometry::SectorTooSmall { asked: sector_size, alignment })
    } else if capacity == 0 {
        Err(Geometry::Empty)
    } else if !capacity.is_multiple_of(sector_size.into()) {
        Err(Geometry::Ragged { capacity, sector_size })
    } else {
        Ok(sector_size)
    }
}

//! Makes a range of a store read as zeroes, by the quickest means that its disk has.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use super::table::Blocks;
use crate::extents::Extent;

/// Short enough that tenants' requests get between two steps, even on a device that is sent real zeroes.
pub const DEVICE_STEP: u64 = 8 << 20;
/// A file system only marks the range, but holds the file's lock meanwhile.
pub const FILE_STEP: u64 = 64 << 20;

/// The kernel uses the device's Write Zeroes command, and writes zeroes where there is none. A discard would not do.
pub fn on_device(device: &File, range: Extent) -> io::Result<()> {
    const BLKZEROOUT: libc::Ioctl = 0x127f;
    // SAFETY: this request reads a start and a length.
    match unsafe { libc::ioctl(device.as_raw_fd(), BLKZEROOUT, &[range.start, range.length]) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Also allocates the range, so that no write to it has to find space.
pub fn in_file(file: &File, Extent { start, length }: Extent) -> io::Result<()> {
    let ask = |flags| fallocate(file, flags | FallocateFlags::KEEP_SIZE, start, length);
    let marked = ask(FallocateFlags::ZERO_RANGE).or_else(|errno| match errno {
        Errno::OPNOTSUPP => ask(FallocateFlags::PUNCH_HOLE).and_then(|()| ask(FallocateFlags::empty())),
        _ => Err(errno),
    });
    match marked {
        Err(Errno::OPNOTSUPP) => {
            let length = crate::to_usize(length);
            file.write_all_at(&Blocks::new(length).bytes()[..length], start)
        }
        result => Ok(result?),
    }
}

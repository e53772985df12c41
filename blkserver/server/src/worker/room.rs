//! Sets room aside in a sparse file, and gives it back.

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

/// Linux's `struct fiemap`, and one `struct fiemap_extent`.
#[derive(Default)]
#[repr(C)]
struct FirstExtent {
    from: u64,
    within: u64,
    _options: u32,
    found: u32,
    wanted: u32,
    _padding: u32,
    start: u64,
    _physical: u64,
    length: u64,
    _reserved: [u64; 2],
    flags: u32,
    _more_reserved: [u32; 3],
}

const _: () = assert!(size_of::<FirstExtent>() == 32 + 56);
const FS_IOC_FIEMAP: libc::Ioctl = 0xc020_660b;
/// Another file has the same blocks, so a write needs new ones.
const IS_SHARED: u32 = 0x2000;

pub fn allocate(disk: BorrowedFd, offset: u64, length: u64) -> Result<u64, Errno> {
    match change(disk, FallocateFlags::empty(), offset, length) {
        // XFS wants free room even for a range that has all its blocks.
        Err(Errno::NOSPC | Errno::DQUOT) if is_allocated(disk, offset, offset + length) => Ok(length),
        outcome => outcome,
    }
}

/// Unlike a device's own discard, a hole is sure to read as zeroes, and never as another's data.
pub fn discard(disk: BorrowedFd, offset: u64, length: u64) -> Result<u64, Errno> {
    change(disk, FallocateFlags::PUNCH_HOLE, offset, length)
}

/// A device has no holes, and some file systems can't set room aside: there is nothing more to do for those.
fn change(disk: BorrowedFd, how: FallocateFlags, offset: u64, length: u64) -> Result<u64, Errno> {
    match fallocate(disk, how | FallocateFlags::KEEP_SIZE, offset, length) {
        Ok(()) | Err(Errno::OPNOTSUPP) => Ok(length),
        Err(errno) => Err(errno),
    }
}

/// `SEEK_HOLE` can't tell: it takes room that hasn't been written for a hole.
fn is_allocated(disk: BorrowedFd, mut from: u64, end: u64) -> bool {
    while from < end {
        let mut it = FirstExtent { from, within: end - from, wanted: 1, ..FirstExtent::default() };
        // SAFETY: the kernel fills in the header, and no more extents than are wanted.
        let is_found = unsafe { libc::ioctl(disk.as_raw_fd(), FS_IOC_FIEMAP, &raw mut it) } == 0 && it.found == 1;
        if !is_found || !(it.start..it.start + it.length).contains(&from) || it.flags & IS_SHARED != 0 {
            return false;
        }
        from = it.start + it.length;
    }
    true
}

//! A file's size and room, and making it durable.

use alloc::rc::Rc;

use linux_raw_sys::general::{
    AT_FDCWD, FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE, POSIX_FADV_NOREUSE, SYNC_FILE_RANGE_WAIT_AFTER,
    SYNC_FILE_RANGE_WAIT_BEFORE, SYNC_FILE_RANGE_WRITE,
};

use super::io::{readable, unsigned};
use super::names::{at, check_flags};
use crate::file::OpenFile;
use crate::fs::attributes::Kind;
use crate::fs::filesystem::Allocation;
use crate::fs::permission::WRITE;
use crate::fs::tree::Entry;
use crate::fs::walk::{Caller, Links};
use crate::user::UserString;
use crate::{Errno, Result, descriptors, fs};

fn entry_of<'a>(open: &'a OpenFile, kinds: &[Kind]) -> Option<&'a Rc<Entry>> {
    open.file.handle().map(|handle| &handle.entry).filter(|entry| kinds.contains(&entry.inode.kind))
}

fn truncate(path: UserString, size: i64) -> Result<()> {
    let (size, caller) = (unsigned(size)?, Caller::current());
    let entry = caller.resolve(&at(AT_FDCWD, path)?, Links::Follow)?;
    match entry.inode.kind {
        Kind::Regular => {
            caller.identity.check(&entry.inode, WRITE)?;
            entry.inode.check_not_running()?;
            entry.truncate(size)
        }
        Kind::Directory => Err(Errno::EISDIR),
        _ => Err(Errno::EINVAL),
    }
}

fn ftruncate(descriptor: i32, size: i64) -> Result<()> {
    let (size, open) = (unsigned(size)?, descriptors::usable(descriptor)?);
    entry_of(&open, &[Kind::Regular]).filter(|_| open.is_writable()).ok_or(Errno::EINVAL)?.truncate(size)
}

fn fallocate(descriptor: i32, mode: u32, offset: i64, length: i64) -> Result<()> {
    const PUNCH: u32 = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
    let open = descriptors::usable(descriptor)?;
    let how = match mode {
        _ if offset < 0 || length <= 0 => return Err(Errno::EINVAL),
        0 | FALLOC_FL_KEEP_SIZE => Allocation::Reserve,
        PUNCH => Allocation::PunchHole,
        _ => return Err(Errno::EOPNOTSUPP),
    };
    match entry_of(&open, &[Kind::Regular, Kind::Fifo]) {
        _ if !open.is_writable() => Err(Errno::EBADF),
        None => Err(Errno::ENODEV),
        Some(entry) if entry.inode.kind == Kind::Fifo => Err(Errno::ESPIPE),
        Some(_) if offset.checked_add(length).is_none() => Err(Errno::EFBIG),
        Some(entry) => entry.allocate(offset as u64, length as u64, how, mode & FALLOC_FL_KEEP_SIZE != 0),
    }
}

fn sync_file(descriptor: i32, data_only: bool) -> Result<()> {
    let open = descriptors::usable(descriptor)?;
    let inode = &entry_of(&open, &[Kind::Regular, Kind::Directory]).ok_or(Errno::EINVAL)?.inode;
    if inode.filesystem().is_volatile() {
        Err(Errno::EINVAL)
    } else {
        inode.filesystem().sync(Some(inode.ino), data_only)
    }
}

fn sync() -> Result<()> {
    // It has no way to report a failure; `fsync` and `syncfs` have.
    fs::tree().mounts().iter().for_each(|root| _ = root.inode.filesystem().sync(None, false));
    Ok(())
}

fn syncfs(descriptor: i32) -> Result<()> {
    descriptors::usable(descriptor)?
        .file
        .handle()
        .map_or(Ok(()), |handle| handle.inode().filesystem().sync(None, false))
}

/// It promises nothing unless it waits for the writing, and then the whole file is written.
fn sync_file_range(descriptor: i32, offset: i64, length: i64, flags: u32) -> Result<()> {
    let open = descriptors::usable(descriptor)?;
    check_flags(flags, SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER)?;
    unsigned((unsigned(offset)? + unsigned(length)?) as i64)?;
    entry_of(&open, &[Kind::Regular, Kind::Directory]).ok_or(Errno::ESPIPE)?;
    if flags & SYNC_FILE_RANGE_WAIT_AFTER == 0 { Ok(()) } else { sync_file(descriptor, true) }
}

/// Advice is checked, and not followed, which changes nothing that a program reads.
fn fadvise(descriptor: i32, _offset: i64, length: i64, advice: u32) -> Result<()> {
    if entry_of(&*descriptors::usable(descriptor)?, &[Kind::Fifo]).is_some() {
        return Err(Errno::ESPIPE);
    }
    if length < 0 || advice > POSIX_FADV_NOREUSE { Err(Errno::EINVAL) } else { Ok(()) }
}

fn readahead(descriptor: i32, _offset: i64, _length: usize) -> Result<()> {
    entry_of(&*readable(descriptor)?, &[Kind::Regular]).map(drop).ok_or(Errno::EINVAL)
}

calls! {
    __NR_truncate => truncate,
    __NR_ftruncate => ftruncate,
    __NR_fallocate => fallocate,
    __NR_fsync => |descriptor| sync_file(descriptor, false),
    __NR_fdatasync => |descriptor| sync_file(descriptor, true),
    __NR_sync => sync,
    __NR_syncfs => syncfs,
    __NR_sync_file_range => sync_file_range,
    __NR_fadvise64 => fadvise,
    __NR_readahead => readahead,
}

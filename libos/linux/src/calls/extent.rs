//! A file's size and room, and making it durable.

use linux_raw_sys::general::{
    AT_FDCWD, FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE, POSIX_FADV_NOREUSE, SYNC_FILE_RANGE_WAIT_AFTER,
    SYNC_FILE_RANGE_WAIT_BEFORE, SYNC_FILE_RANGE_WRITE,
};

use super::Task;
use super::io::{readable, unsigned};
use super::names::{at, check_flags};
use crate::fs::attributes::Kind;
use crate::fs::file::OpenFile;
use crate::fs::filesystem::Allocation;
use crate::fs::permission::WRITE;
use crate::fs::tree::Entry;
use crate::fs::walk::{Caller, Links};
use crate::memory::user::UserString;
use crate::{Errno, Result, fs};

fn entry_of<'a>(open: &'a OpenFile, kinds: &[Kind]) -> Option<&'a Entry> {
    open.file.handle().map(|handle| &handle.entry).filter(|entry| kinds.contains(&entry.inode.kind))
}

pub(super) fn sync_file(descriptor: i32, data_only: bool, task: &mut Task) -> Result<()> {
    let open = task.descriptors().usable(descriptor, task)?;
    let inode = &entry_of(&open, &[Kind::Regular, Kind::Directory]).ok_or(Errno::EINVAL)?.inode;
    if inode.filesystem().is_volatile() {
        Err(Errno::EINVAL)
    } else {
        inode.filesystem().sync(Some(inode.ino), data_only, task)
    }
}

impl Task {
    fn truncate(&mut self, path: UserString, size: i64) -> Result<()> {
        let (size, caller) = (unsigned(size)?, Caller::current(self));
        let entry = caller.resolve(&at(AT_FDCWD, path, self)?, Links::Follow, self)?;
        match entry.inode.kind {
            Kind::Regular => {
                caller.identity.check(&entry, WRITE, self)?;
                entry.inode.break_leases(true, true, self)?;
                entry.inode.check_not_running()?;
                entry.truncate(size, self)
            }
            Kind::Directory => Err(Errno::EISDIR),
            _ => Err(Errno::EINVAL),
        }
    }

    fn ftruncate(&mut self, descriptor: i32, size: i64) -> Result<()> {
        let (size, open) = (unsigned(size)?, self.descriptors().usable(descriptor, self)?);
        entry_of(&open, &[Kind::Regular]).filter(|_| open.is_writable()).ok_or(Errno::EINVAL)?.truncate(size, self)
    }

    fn fallocate(&mut self, descriptor: i32, mode: u32, offset: i64, length: i64) -> Result<()> {
        const PUNCH: u32 = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
        let open = self.descriptors().usable(descriptor, self)?;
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
            Some(entry) => entry.allocate(
                offset.cast_unsigned(),
                length.cast_unsigned(),
                how,
                mode & FALLOC_FL_KEEP_SIZE != 0,
                self,
            ),
        }
    }

    fn sync(&mut self) -> Result<()> {
        // It has no way to report a failure; `fsync` and `syncfs` have.
        fs::tree(self).superblocks(self).iter().for_each(|it| _ = it.filesystem.sync(None, false, self));
        Ok(())
    }

    fn syncfs(&mut self, descriptor: i32) -> Result<()> {
        self.descriptors()
            .usable(descriptor, self)?
            .file
            .handle()
            .map_or(Ok(()), |handle| handle.inode().filesystem().sync(None, false, self))
    }

    /// It promises nothing unless it waits for the writing, and then the whole file is written.
    fn sync_file_range(&mut self, descriptor: i32, offset: i64, length: i64, flags: u32) -> Result<()> {
        let open = self.descriptors().usable(descriptor, self)?;
        check_flags(flags, SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER)?;
        unsigned((unsigned(offset)? + unsigned(length)?).cast_signed())?;
        entry_of(&open, &[Kind::Regular, Kind::Directory]).ok_or(Errno::ESPIPE)?;
        if flags & SYNC_FILE_RANGE_WAIT_AFTER == 0 { Ok(()) } else { sync_file(descriptor, true, self) }
    }

    /// Advice is checked, and not followed, which changes nothing that a program reads.
    fn fadvise64(&mut self, descriptor: i32, _offset: i64, length: i64, advice: u32) -> Result<()> {
        if entry_of(&*self.descriptors().usable(descriptor, self)?, &[Kind::Fifo]).is_some() {
            return Err(Errno::ESPIPE);
        }
        if length < 0 || advice > POSIX_FADV_NOREUSE { Err(Errno::EINVAL) } else { Ok(()) }
    }

    fn readahead(&mut self, descriptor: i32, _offset: i64, _length: usize) -> Result<()> {
        entry_of(&*readable(descriptor, self)?, &[Kind::Regular]).map(drop).ok_or(Errno::EINVAL)
    }
}

calls! {
    __NR_truncate => Task::truncate,
    __NR_ftruncate => Task::ftruncate,
    __NR_fallocate => Task::fallocate,
    __NR_fsync => |task, descriptor| sync_file(descriptor, false, task),
    __NR_fdatasync => |task, descriptor| sync_file(descriptor, true, task),
    __NR_sync => Task::sync,
    __NR_syncfs => Task::syncfs,
    __NR_sync_file_range => Task::sync_file_range,
    __NR_fadvise64 => Task::fadvise64,
    __NR_readahead => Task::readahead,
}

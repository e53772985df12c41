//! An open regular file.

use alloc::rc::Rc;

use linux_raw_sys::general::{
    F_SEAL_FUTURE_WRITE, F_SEAL_GROW, F_SEAL_SHRINK, F_SEAL_WRITE, IN_ACCESS, IN_MODIFY, O_APPEND, O_DSYNC, O_SYNC,
    RLIMIT_FSIZE, SEEK_CUR, SEEK_DATA, SEEK_END, SEEK_HOLE, SEEK_SET, SIGXFSZ,
};

use crate::file::{Backing, File, OpenFile};
use crate::fs::filesystem::{Allocation, Loan};
use crate::fs::handle::{Handle, by_handle};
use crate::fs::inode::Inode;
use crate::fs::permission::Identity;
use crate::fs::transfer::answer_unread;
use crate::fs::tree::Entry;
use crate::user::{Sink, Source};
use crate::wait::Mutex;
use crate::{Errno, Result, memory, signal, task};

const LARGEST_FILE: u64 = i64::MAX as u64;
const WRITE_SEALS: u32 = F_SEAL_WRITE | F_SEAL_FUTURE_WRITE;

pub struct RegularFile {
    handle: Handle,
    position: Mutex<u64>,
}

impl RegularFile {
    pub fn new(handle: Handle) -> Self {
        Self { handle, position: Mutex::new(0) }
    }

    /// A read that copies nothing.
    pub fn lend(&self, open: &OpenFile, offset: u64, length: usize) -> Result<Loan> {
        let inode = self.handle.inode();
        inode.note_access(open.flags.get());
        let loan = inode.filesystem().lend(inode.ino, offset, length)?;
        if !loan.bytes().is_empty() {
            self.handle.entry.notify(IN_ACCESS);
        }
        Ok(loan)
    }

    /// Returns the count, and the offset after it. As on Linux, `O_APPEND` overrides even `pwrite`'s offset.
    fn write_from(&self, flags: u32, from: &mut Source, offset: u64) -> Result<(usize, u64)> {
        if from.remaining() == 0 {
            return Ok((0, offset));
        }
        check_range(offset, from.remaining())?;
        let inode = self.handle.inode();
        let writing = inode.writing.lock();
        let appends = flags & O_APPEND != 0;
        let offset = if appends { inode.size()? } else { offset };
        from.limit((check_size(offset + 1)? - offset) as usize);
        if inode.seals.get().is_some() {
            inode.check_seals(WRITE_SEALS)?;
            inode.check_resize(inode.size()?.max(offset + from.remaining() as u64))?;
        }
        inode.note_write()?;
        let (count, end) = match inode.folder().filter(|_| appends) {
            Some(folder) => folder.write_or_append(inode.ino, None, from)?,
            None => inode.filesystem().write(inode.ino, offset, from).map(|count| (count, offset + count as u64))?,
        };
        memory::note_written(inode, end.saturating_sub(count as u64)..end);
        drop(writing);
        self.handle.entry.notify(IN_MODIFY);
        if flags & O_DSYNC != 0 {
            inode.filesystem().sync(Some(inode.ino), flags & O_SYNC != O_SYNC)?;
        }
        Ok((count, end))
    }

    /// `pwritev2`, which has `flags` of its own in place of the open file's.
    pub fn write_with(&self, flags: u32, from: &mut Source, offset: Option<u64>) -> Result<usize> {
        if let Some(offset) = offset {
            return Ok(self.write_from(flags, from, offset)?.0);
        }
        let mut position = self.position.lock();
        let count;
        (count, *position) = self.write_from(flags, from, *position)?;
        Ok(count)
    }
}

impl File for RegularFile {
    by_handle!();

    fn read(&self, open: &OpenFile, to: &mut Sink) -> Result<usize> {
        let mut position = self.position.lock();
        self.read_at(open, to, *position).inspect(|&count| *position += count as u64)
    }

    fn read_at(&self, open: &OpenFile, to: &mut Sink, offset: u64) -> Result<usize> {
        check_range(offset, to.remaining())?;
        let inode = self.handle.inode();
        if to.remaining() > 0 {
            inode.note_access(open.flags.get());
        }
        let count = inode.filesystem().read(inode.ino, offset, to)?;
        if count > 0 {
            self.handle.entry.notify(IN_ACCESS);
        }
        Ok(count)
    }

    fn write(&self, open: &OpenFile, from: &mut Source) -> Result<usize> {
        self.write_with(open.flags.get(), from, None)
    }

    fn write_at(&self, open: &OpenFile, from: &mut Source, offset: u64) -> Result<usize> {
        self.write_with(open.flags.get(), from, Some(offset))
    }

    fn seek(&self, offset: i64, whence: u32) -> Result<u64> {
        let (inode, mut position) = (self.handle.inode(), self.position.lock());
        *position = match whence {
            SEEK_END => moved(inode.size()?, offset)?,
            SEEK_DATA | SEEK_HOLE if offset as u64 >= inode.size()? => return Err(Errno::ENXIO),
            SEEK_DATA => inode.filesystem().next_data(inode.ino, offset as u64)?.ok_or(Errno::ENXIO)?,
            SEEK_HOLE => inode.filesystem().next_hole(inode.ino, offset as u64)?,
            _ => seek_without_end(*position, offset, whence)?,
        };
        Ok(*position)
    }

    fn ioctl(&self, _: &OpenFile, request: u32, argument: u64) -> Result<usize> {
        answer_unread(
            request,
            argument,
            || Ok(self.handle.inode().size()?.wrapping_sub(*self.position.lock()) as usize),
        )
    }

    fn backing(&self) -> Result<Backing> {
        Ok(Backing::Inode)
    }
}

/// The changes of a regular file's size and room.
impl Entry {
    pub fn truncate(self: &Rc<Self>, size: u64) -> Result<()> {
        let inode = &self.inode;
        let _writing = inode.writing.lock();
        inode.check_resize(size)?;
        inode.note_write()?;
        memory::prepare_truncation(inode, size);
        inode.filesystem().truncate(inode.ino, size).inspect(|()| self.notify(IN_MODIFY))
    }

    /// `fallocate`. The range is a valid one.
    pub fn allocate(self: &Rc<Self>, offset: u64, length: u64, how: Allocation, keeps_size: bool) -> Result<()> {
        let inode = &self.inode;
        let _writing = inode.writing.lock();
        if how == Allocation::PunchHole {
            inode.check_seals(WRITE_SEALS)?;
        }
        let grows = !keeps_size && offset + length > inode.size()?;
        if grows {
            inode.check_resize(offset + length)?;
        }
        inode.note_write()?;
        if how != Allocation::Reserve {
            memory::note_hole(inode, offset..offset + length);
        }
        inode.filesystem().allocate(inode.ino, offset, length, how)?;
        self.notify(IN_MODIFY);
        if grows { inode.filesystem().truncate(inode.ino, offset + length) } else { Ok(()) }
    }
}

impl Inode {
    pub fn check_seals(&self, forbidding: u32) -> Result<()> {
        if self.seals.get().unwrap_or(0) & forbidding == 0 { Ok(()) } else { Err(Errno::EPERM) }
    }

    fn check_resize(&self, size: u64) -> Result<()> {
        match size.cmp(&self.size()?) {
            core::cmp::Ordering::Less => self.check_seals(F_SEAL_SHRINK),
            core::cmp::Ordering::Equal => Ok(()),
            core::cmp::Ordering::Greater => check_size(size).and_then(|_| self.check_seals(F_SEAL_GROW)),
        }
    }

    fn note_write(&self) -> Result<()> {
        self.lose_capabilities()?;
        if self.ownership().permissions & 0o6000 == 0 { Ok(()) } else { Identity::current().note_write(self) }
    }
}

/// Returns the size that the process may give a file, if `size` is within it.
fn check_size(size: u64) -> Result<u64> {
    let limit = task::process().limits.current(RLIMIT_FSIZE);
    if size > limit {
        signal::raise(SIGXFSZ);
    }
    Some(limit.min(LARGEST_FILE)).filter(|&limit| size <= limit).ok_or(Errno::EFBIG)
}

fn check_range(offset: u64, length: usize) -> Result<()> {
    if offset.saturating_add(length as u64) <= LARGEST_FILE { Ok(()) } else { Err(Errno::EINVAL) }
}

fn moved(base: u64, offset: i64) -> Result<u64> {
    base.checked_add_signed(offset).filter(|&position| position <= LARGEST_FILE).ok_or(Errno::EINVAL)
}

/// `lseek` in something that has a position but no size.
pub(super) fn seek_without_end(position: u64, offset: i64, whence: u32) -> Result<u64> {
    match whence {
        SEEK_SET => moved(0, offset),
        SEEK_CUR => moved(position, offset),
        _ => Err(Errno::EINVAL),
    }
}

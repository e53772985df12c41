//! An open regular file.

use linux_raw_sys::general::{
    F_SEAL_FUTURE_WRITE, F_SEAL_GROW, F_SEAL_SHRINK, F_SEAL_WRITE, IN_ACCESS, IN_MODIFY, O_APPEND, O_DSYNC, O_SYNC,
    RLIMIT_FSIZE, SEEK_CUR, SEEK_DATA, SEEK_END, SEEK_HOLE, SEEK_SET, SIGXFSZ,
};

use super::Context;
use crate::fs::attributes::LARGEST_FILE;
use crate::fs::file::{Backing, File, OpenFile};
use crate::fs::filesystem::{Allocation, Loan};
use crate::fs::handle::{Handle, by_handle};
use crate::fs::inode::Inode;
use crate::fs::parallel::Transfer;
use crate::fs::permission::Identity;
use crate::fs::transfer::answer_unread;
use crate::fs::tree::Entry;
use crate::memory::user::{Sink, Source};
use crate::platform::convert::to_usize;
use crate::sched::order;
use crate::sched::parallel::{CacheLine, Parallel};
use crate::sched::wait::Mutex;
use crate::{Errno, Result};

const WRITE_SEALS: u32 = F_SEAL_WRITE | F_SEAL_FUTURE_WRITE;

pub struct RegularFile {
    handle: Handle,
    position: CacheLine<Mutex<u64, { order::POSITION }>>,
}

impl RegularFile {
    pub fn new(handle: Handle) -> Self {
        Self { handle, position: CacheLine::default() }
    }

    /// Does what was left out of [`OpenFile::draft`].
    pub(super) fn count_draft(&self, cx: &Context) {
        core::mem::forget(self.handle.entry.clone());
        self.handle.announce(cx);
        if self.handle.may_write() {
            self.handle.become_writer().expect("nothing has changed since it was opened");
        }
    }

    /// A read that copies nothing.
    pub fn lend(&self, open: &OpenFile, offset: u64, length: usize, cx: &mut Context) -> Result<Loan> {
        let inode = self.handle.inode();
        self.handle.entry.note_access(open.flags.get(), cx);
        let loan = inode.filesystem().lend(inode.ino, offset, length, cx)?;
        if !loan.bytes().is_empty() {
            self.handle.entry.notify(IN_ACCESS, cx);
        }
        Ok(loan)
    }

    /// Returns the count, and the offset after it. As on Linux, `O_APPEND` overrides even `pwrite`'s offset.
    fn write_from(&self, flags: u32, from: &mut Source, offset: u64, cx: &mut Context) -> Result<(usize, u64)> {
        if from.remaining() == 0 {
            return Ok((0, offset));
        }
        check_range(offset, from.remaining())?;
        let inode = self.handle.inode();
        let writing = inode.hold_content(cx);
        let appends = flags & O_APPEND != 0;
        let offset = if appends { inode.size(cx)? } else { offset };
        from.limit(to_usize(check_size(offset + 1, cx)? - offset));
        if inode.seals.get().is_some() {
            inode.check_seals(WRITE_SEALS)?;
            inode.check_resize(inode.size(cx)?.max(offset + from.remaining() as u64), cx)?;
        }
        inode.note_write(cx)?;
        inode.hold_write_times(cx);
        let written = match inode.folder().filter(|_| appends) {
            Some(folder) => folder.write_or_append(inode.ino, None, from, cx),
            None => inode.filesystem().write(inode.ino, offset, from, cx).map(|count| (count, offset + count as u64)),
        };
        // It may have blocked, and a `stat` meanwhile has ended the hold.
        let hold = inode.write_times_hold_until.take();
        let (count, end) = written?;
        if let Some(mappings) = inode.mappings.get() {
            mappings.note_written(inode, end.saturating_sub(count as u64)..end, cx);
        }
        drop(writing);
        self.handle.entry.notify(IN_MODIFY, cx);
        inode.write_times_hold_until.set(if count > 0 { hold } else { 0 });
        if flags & O_DSYNC != 0 {
            inode.filesystem().sync(Some(inode.ino), flags & O_SYNC != O_SYNC, cx)?;
        }
        Ok((count, end))
    }

    /// Gives `transfer` its offset, which an append changes, and moves the position if that is what it is.
    #[inline]
    fn in_parallel(
        &self,
        length: usize,
        cx: &Transfer,
        transfer: impl FnOnce(&mut u64) -> Option<usize>,
    ) -> Option<usize> {
        cx.unwatched()?;
        let mut position = if cx.offset.is_none() { Some(self.position.0.latch(cx)?) } else { None };
        let mut offset = cx.offset.or(position.as_deref().copied()).filter(|&it| check_range(it, length).is_ok())?;
        transfer(&mut offset)
            .inspect(|&count| position.iter_mut().for_each(|position| **position = offset + count as u64))
    }

    /// `pwritev2`, which has `flags` of its own in place of the open file's.
    pub fn write_with(&self, flags: u32, from: &mut Source, offset: Option<u64>, cx: &mut Context) -> Result<usize> {
        if let Some(offset) = offset {
            return Ok(self.write_from(flags, from, offset, cx)?.0);
        }
        let mut position = self.position.0.lock(cx);
        let count;
        (count, *position) = self.write_from(flags, from, *position, cx)?;
        Ok(count)
    }
}

impl File for RegularFile {
    by_handle!();

    fn read(&self, open: &OpenFile, to: &mut Sink, cx: &mut Context) -> Result<usize> {
        let mut position = self.position.0.lock(cx);
        self.read_at(open, to, *position, cx).inspect(|&count| *position += count as u64)
    }

    fn read_at(&self, open: &OpenFile, to: &mut Sink, offset: u64, cx: &mut Context) -> Result<usize> {
        check_range(offset, to.remaining())?;
        let inode = self.handle.inode();
        if to.remaining() > 0 {
            self.handle.entry.note_access(open.flags.get(), cx);
        }
        let count = inode.filesystem().read(inode.ino, offset, to, cx)?;
        if count > 0 {
            self.handle.entry.notify(IN_ACCESS, cx);
        }
        Ok(count)
    }

    fn write(&self, open: &OpenFile, from: &mut Source, cx: &mut Context) -> Result<usize> {
        self.write_with(open.flags.get(), from, None, cx)
    }

    fn write_at(&self, open: &OpenFile, from: &mut Source, offset: u64, cx: &mut Context) -> Result<usize> {
        self.write_with(open.flags.get(), from, Some(offset), cx)
    }

    fn read_in_parallel(&self, to: &mut Sink, cx: &Transfer) -> Option<Result<usize>> {
        let (entry, inode) = (&self.handle.entry, self.handle.inode());
        entry.seen().access_time_holds(cx.flags, cx).then_some(())?;
        self.in_parallel(to.remaining(), cx, |at| inode.filesystem().read_in_parallel(inode.ino, *at, to, cx)).map(Ok)
    }

    fn write_in_parallel(&self, from: &mut Source, cx: &Transfer) -> Option<Result<usize>> {
        let (inode, length) = (self.handle.inode(), from.remaining());
        let is_plain = cx.flags & O_DSYNC == 0
            && inode.writing.is_free(cx)
            && inode.mappings.get().is_none()
            && inode.check_seals(WRITE_SEALS | F_SEAL_GROW).is_ok()
            && !inode.may_have_privileges()
            && cx.monotonic() < inode.write_times_hold_until.get()
            && from.is_present(cx);
        let write = |offset: &mut u64| {
            let _writing = inode.overwriting.get()?.latch(cx)?;
            if cx.flags & O_APPEND != 0 {
                *offset = inode.filesystem().attributes_in_parallel(inode.ino, cx)?.size;
            }
            (*offset + length as u64 <= cx.limits.current(RLIMIT_FSIZE).min(LARGEST_FILE)).then_some(())?;
            inode.filesystem().write_in_parallel(inode.ino, *offset, from, cx).map(|()| length)
        };
        is_plain.then(|| self.in_parallel(length, cx, write))?.map(Ok)
    }

    fn seek_in_parallel(&self, offset: i64, whence: u32, cx: &Parallel) -> Option<u64> {
        let mut position = self.position.0.latch(cx)?;
        seek_without_end(*position, offset, whence).ok().inspect(|&new| *position = new)
    }

    fn seek(&self, offset: i64, whence: u32, cx: &mut Context) -> Result<u64> {
        let (inode, mut position) = (self.handle.inode(), self.position.0.lock(cx));
        *position = match whence {
            SEEK_END => moved(inode.size(cx)?, offset)?,
            SEEK_DATA | SEEK_HOLE if offset.cast_unsigned() >= inode.size(cx)? => return Err(Errno::ENXIO),
            SEEK_DATA => inode.filesystem().next_data(inode.ino, offset.cast_unsigned(), cx)?.ok_or(Errno::ENXIO)?,
            SEEK_HOLE => inode.filesystem().next_hole(inode.ino, offset.cast_unsigned(), cx)?,
            _ => seek_without_end(*position, offset, whence)?,
        };
        Ok(*position)
    }

    fn ioctl(&self, _: &OpenFile, request: u32, argument: u64, cx: &mut Context) -> Result<usize> {
        answer_unread(request, argument, cx, |cx| {
            Ok(to_usize(self.handle.inode().size(cx)?.wrapping_sub(*self.position.0.lock(cx))))
        })
    }

    fn backing(&self) -> Result<Backing> {
        Ok(Backing::Inode)
    }
}

/// The changes of a regular file's size and room.
impl Entry {
    pub fn truncate(&self, size: u64, cx: &mut Context) -> Result<()> {
        let inode = &self.inode;
        let _writing = inode.hold_content(cx);
        inode.check_resize(size, cx)?;
        inode.note_write(cx)?;
        if let Some(mappings) = inode.mappings.get() {
            mappings.prepare_truncation(inode, size, cx);
        }
        inode.filesystem().truncate(inode.ino, size, cx).inspect(|()| self.notify(IN_MODIFY, cx))
    }

    /// `fallocate`. The range is a valid one.
    pub fn allocate(
        &self,
        offset: u64,
        length: u64,
        how: Allocation,
        keeps_size: bool,
        cx: &mut Context,
    ) -> Result<()> {
        let inode = &self.inode;
        let _writing = inode.hold_content(cx);
        if how == Allocation::PunchHole {
            inode.check_seals(WRITE_SEALS)?;
        }
        let grows = !keeps_size && offset + length > inode.size(cx)?;
        if grows {
            inode.check_resize(offset + length, cx)?;
        }
        inode.note_write(cx)?;
        if let Some(mappings) = inode.mappings.get().filter(|_| how != Allocation::Reserve) {
            mappings.prepare_hole(inode, offset..offset + length, cx);
        }
        inode.filesystem().allocate(inode.ino, offset, length, how, cx)?;
        self.notify(IN_MODIFY, cx);
        if grows { inode.filesystem().truncate(inode.ino, offset + length, cx) } else { Ok(()) }
    }
}

impl Inode {
    pub fn check_seals(&self, forbidding: u32) -> Result<()> {
        if self.seals.get().unwrap_or(0) & forbidding == 0 { Ok(()) } else { Err(Errno::EPERM) }
    }

    fn check_resize(&self, size: u64, cx: &mut Context) -> Result<()> {
        match size.cmp(&self.size(cx)?) {
            core::cmp::Ordering::Less => self.check_seals(F_SEAL_SHRINK),
            core::cmp::Ordering::Equal => Ok(()),
            core::cmp::Ordering::Greater => check_size(size, cx).and_then(|_| self.check_seals(F_SEAL_GROW)),
        }
    }

    /// Whether [`Self::note_write`] may have something to take away.
    fn may_have_privileges(&self) -> bool {
        self.may_have_capabilities.get() || self.ownership().permissions & 0o6000 != 0
    }

    fn note_write(&self, cx: &mut Context) -> Result<()> {
        self.lose_capabilities(cx)?;
        if self.ownership().permissions & 0o6000 == 0 { Ok(()) } else { Identity::current(cx).note_write(self, cx) }
    }
}

/// Returns the size that the process may give a file, if `size` is within it.
fn check_size(size: u64, cx: &Context) -> Result<u64> {
    let limit = cx.limit(RLIMIT_FSIZE);
    if size > limit {
        cx.raise(SIGXFSZ);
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
pub fn seek_without_end(position: u64, offset: i64, whence: u32) -> Result<u64> {
    match whence {
        SEEK_SET => moved(0, offset),
        SEEK_CUR => moved(position, offset),
        _ => Err(Errno::EINVAL),
    }
}

//! Reading, writing and seeking.

use alloc::rc::Rc;

use linux_raw_sys::general::{
    O_APPEND, O_DSYNC, O_NONBLOCK, O_SYNC, RWF_APPEND, RWF_DSYNC, RWF_HIPRI, RWF_NOWAIT, RWF_SYNC, SEEK_MAX,
};

use super::Task;
use crate::fs::file::OpenFile;
use crate::fs::pipe::PipeEnd;
use crate::fs::regular::RegularFile;
use crate::fs::transfer::End;
use crate::memory::user::{Segment, Sink, Source, UserPtr, read_segments};
use crate::{Errno, Result};

const RWF_NOAPPEND: u32 = 0x20;

#[inline(always)]
fn with_access(descriptor: i32, task: &Task, has_access: impl Fn(&OpenFile) -> bool) -> Result<Rc<OpenFile>> {
    task.descriptors()
        .get(descriptor, task)
        .and_then(|open| if has_access(&open) { Ok(open) } else { Err(Errno::EBADF) })
}

pub(super) fn readable(descriptor: i32, task: &Task) -> Result<Rc<OpenFile>> {
    with_access(descriptor, task, OpenFile::is_readable)
}

pub(super) fn writable(descriptor: i32, task: &Task) -> Result<Rc<OpenFile>> {
    with_access(descriptor, task, OpenFile::is_writable)
}

pub(super) fn unsigned(offset: i64) -> Result<u64> {
    u64::try_from(offset).map_err(|_| Errno::EINVAL)
}

/// For a call with an offset. Having no position is the first thing wrong with a pipe's other end.
fn positioned(descriptor: i32, task: &Task, has_access: fn(&OpenFile) -> bool) -> Result<Rc<OpenFile>> {
    match task.descriptors().usable(descriptor, task)? {
        open if has_access(&open) => Ok(open),
        open if open.file.wait_queue().is_some() => Err(Errno::ESPIPE),
        _ => Err(Errno::EBADF),
    }
}

/// For a call whose offset is -1 for the file's own position.
#[inline(always)]
fn with_optional_offset(
    descriptor: i32,
    offset: i64,
    task: &Task,
    has_access: fn(&OpenFile) -> bool,
) -> Result<(Rc<OpenFile>, Option<u64>)> {
    if offset == -1 {
        return Ok((with_access(descriptor, task, has_access)?, None));
    }
    let offset = unsigned(offset)?;
    Ok((positioned(descriptor, task, has_access)?, Some(offset)))
}

/// The open file's flags, and those that `RWF_*` stand for.
pub(super) fn status_flags(open: &OpenFile, flags: u32) -> Result<u32> {
    const MEANINGS: [(u32, u32); 6] = [
        (RWF_HIPRI, 0),
        (RWF_NOAPPEND, 0),
        (RWF_DSYNC, O_DSYNC),
        (RWF_SYNC, O_SYNC),
        (RWF_NOWAIT, O_NONBLOCK),
        (RWF_APPEND, O_APPEND),
    ];
    let own = open.flags.get() & !if flags & RWF_NOAPPEND == 0 { 0 } else { O_APPEND };
    let is_unknown = flags & !MEANINGS.iter().fold(0, |known, (flag, _)| known | flag) != 0;
    if is_unknown || flags & RWF_NOWAIT != 0 && open.downcast::<PipeEnd>().is_none() {
        return Err(Errno::EOPNOTSUPP);
    }
    if flags & (RWF_APPEND | RWF_NOAPPEND) == RWF_APPEND | RWF_NOAPPEND {
        return Err(Errno::EINVAL);
    }
    Ok(MEANINGS.iter().filter(|(flag, _)| flags & flag != 0).fold(own, |all, (_, status)| all | status))
}

/// For `/proc/PID/io`, after any call: gives `count` those of the two counts that it adds to.
#[inline(always)]
#[allow(non_upper_case_globals, reason = "Linux's names")]
pub(super) fn count_transfer<T>(number: u32, [reads, writes]: [T; 2], count: impl Fn(T)) {
    use linux_raw_sys::general::*;
    match number {
        __NR_read | __NR_pread64 | __NR_readv | __NR_preadv | __NR_preadv2 => count(reads),
        __NR_write | __NR_pwrite64 | __NR_writev | __NR_pwritev | __NR_pwritev2 => count(writes),
        __NR_sendfile | __NR_copy_file_range => [reads, writes].into_iter().for_each(count),
        _ => {}
    }
}

impl Task {
    fn read(&mut self, descriptor: i32, buffer: UserPtr, length: usize) -> Result<usize> {
        let open = readable(descriptor, self)?;
        open.file.read(&open, &mut Sink::user(buffer, length, self)?, self)
    }

    fn write(&mut self, descriptor: i32, buffer: UserPtr, length: usize) -> Result<usize> {
        let open = writable(descriptor, self)?;
        open.file.write(&open, &mut Source::user(buffer, length, self)?, self)
    }

    fn pread64(&mut self, descriptor: i32, buffer: UserPtr, length: usize, offset: i64) -> Result<usize> {
        let (offset, open) = (unsigned(offset)?, positioned(descriptor, self, OpenFile::is_readable)?);
        open.file.read_at(&open, &mut Sink::user(buffer, length, self)?, offset, self)
    }

    fn pwrite64(&mut self, descriptor: i32, buffer: UserPtr, length: usize, offset: i64) -> Result<usize> {
        let (offset, open) = (unsigned(offset)?, positioned(descriptor, self, OpenFile::is_writable)?);
        open.file.write_at(&open, &mut Source::user(buffer, length, self)?, offset, self)
    }

    fn readv(&mut self, descriptor: i32, vector: UserPtr<Segment>, count: usize) -> Result<usize> {
        self.preadv2(descriptor, vector, count, -1, 0, 0)
    }

    fn writev(&mut self, descriptor: i32, vector: UserPtr<Segment>, count: usize) -> Result<usize> {
        self.pwritev2(descriptor, vector, count, -1, 0, 0)
    }

    fn preadv(&mut self, descriptor: i32, vector: UserPtr<Segment>, count: usize, offset: i64) -> Result<usize> {
        unsigned(offset).and_then(|_| self.preadv2(descriptor, vector, count, offset, 0, 0))
    }

    fn pwritev(&mut self, descriptor: i32, vector: UserPtr<Segment>, count: usize, offset: i64) -> Result<usize> {
        unsigned(offset).and_then(|_| self.pwritev2(descriptor, vector, count, offset, 0, 0))
    }

    fn preadv2(
        &mut self,
        descriptor: i32,
        vector: UserPtr<Segment>,
        count: usize,
        offset: i64,
        _: u64,
        flags: u32,
    ) -> Result<usize> {
        let (open, offset) = with_optional_offset(descriptor, offset, self, OpenFile::is_readable)?;
        let segments = read_segments(vector, count, self)?;
        let mut to = Sink::segments(&segments, self)?;
        let flags = status_flags(&open, flags)?;
        match open.downcast::<PipeEnd>() {
            _ if to.remaining() == 0 && offset.is_none() => Ok(0),
            Some(pipe) if offset.is_none() => pipe.read_with(flags, &mut to, self),
            _ => End { open: &open, offset }.read(&mut to, self),
        }
    }

    fn pwritev2(
        &mut self,
        descriptor: i32,
        vector: UserPtr<Segment>,
        count: usize,
        offset: i64,
        _: u64,
        flags: u32,
    ) -> Result<usize> {
        let (open, offset) = with_optional_offset(descriptor, offset, self, OpenFile::is_writable)?;
        let segments = read_segments(vector, count, self)?;
        let mut from = Source::segments(&segments, self)?;
        if from.remaining() == 0 && offset.is_none() {
            return Ok(0);
        }
        if flags != 0 {
            let flags = status_flags(&open, flags)?;
            if let Some(file) = open.downcast::<RegularFile>() {
                return file.write_with(flags, &mut from, offset, self);
            }
            if let (Some(pipe), None) = (open.downcast::<PipeEnd>(), offset) {
                return pipe.write_with(flags, &mut from, self);
            }
        }
        End { open: &open, offset }.write(&mut from, self)
    }

    fn lseek(&mut self, descriptor: i32, offset: i64, whence: u32) -> Result<u64> {
        let open = self.descriptors().usable(descriptor, self)?;
        if whence > SEEK_MAX { Err(Errno::EINVAL) } else { open.file.seek(offset, whence, self) }
    }
}

calls! {
    __NR_read => Task::read,
    __NR_write => Task::write,
    __NR_pread64 => Task::pread64,
    __NR_pwrite64 => Task::pwrite64,
    __NR_readv => Task::readv,
    __NR_writev => Task::writev,
    __NR_preadv => Task::preadv,
    __NR_pwritev => Task::pwritev,
    __NR_preadv2 => Task::preadv2,
    __NR_pwritev2 => Task::pwritev2,
    __NR_lseek => Task::lseek,
}

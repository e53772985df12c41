//! Moving bytes from one descriptor to another.

use linux_raw_sys::general::{
    O_APPEND, O_NONBLOCK, SEEK_CUR, SEEK_SET, SPLICE_F_GIFT, SPLICE_F_MORE, SPLICE_F_MOVE, SPLICE_F_NONBLOCK,
};

use super::Task;
use super::io::{readable, unsigned, writable};
use crate::fs::file::OpenFile;
use crate::fs::filesystem::Loan;
use crate::fs::listing::Listing;
use crate::fs::pipe::PipeEnd;
use crate::fs::regular::RegularFile;
use crate::fs::streams::{self, StreamEnd};
use crate::fs::transfer::{End, copy};
use crate::memory::PAGE_SIZE;
use crate::memory::user::{MAX_TRANSFER, Segment, Sink, Source, UserPtr, read_segments};
use crate::net::SocketFile;
use crate::platform::convert::to_usize;
use crate::{Errno, Result};

/// An open file with an offset that is either in the program's memory or the file's own position.
struct Position<'a> {
    open: &'a OpenFile,
    pointer: UserPtr<i64>,
    offset: u64,
}

impl<'a> Position<'a> {
    fn new(open: &'a OpenFile, pointer: UserPtr<i64>, task: &mut Task) -> Result<Self> {
        let offset = match pointer.read_unless_null(task)? {
            Some(offset) => unsigned(offset)?,
            None => open.file.seek(0, SEEK_CUR, task).map_err(|_| Errno::EINVAL)?,
        };
        Ok(Self { open, pointer, offset })
    }

    fn end(&self) -> End<'a> {
        End { open: self.open, offset: Some(self.offset) }
    }

    fn advance(&self, count: usize, task: &mut Task) -> Result<usize> {
        let offset = i64::try_from(self.offset + count as u64).or(Err(Errno::EOVERFLOW))?;
        if self.pointer.is_null() {
            self.open.file.seek(offset, SEEK_SET, task)?;
        } else {
            self.pointer.write(offset, task)?;
        }
        Ok(count)
    }
}

fn appends(open: &OpenFile) -> bool {
    open.flags.get() & O_APPEND != 0 && open.downcast::<RegularFile>().is_some()
}

/// Whether its bytes can be passed on. Those of a folder, an eventfd and the like can't.
fn has_content(open: &OpenFile) -> bool {
    open.downcast::<SocketFile>().is_some() || open.file.handle().is_some() && open.downcast::<Listing>().is_none()
}

/// Whether not to wait for a pipe.
fn is_nonblocking(flags: u32) -> Result<bool> {
    let is_known = flags & !(SPLICE_F_MOVE | SPLICE_F_NONBLOCK | SPLICE_F_MORE | SPLICE_F_GIFT) == 0;
    is_known.then_some(flags & SPLICE_F_NONBLOCK != 0).ok_or(Errno::EINVAL)
}

/// Runs `transfer` on the end of a `splice` that isn't a pipe.
fn at_offset(
    open: &OpenFile,
    pointer: UserPtr<i64>,
    task: &mut Task,
    transfer: impl FnOnce(End, &mut Task) -> Result<usize>,
) -> Result<usize> {
    if pointer.is_null() {
        return transfer(End { open, offset: None }, task);
    }
    open.file.seek(0, SEEK_CUR, task).map_err(|_| Errno::EINVAL)?;
    let position = Position::new(open, pointer, task)?;
    position.advance(transfer(position.end(), task)?, task)
}

/// `splice` where the pipe is the host's: stdin takes back what isn't written, and stdout has room for it.
fn pass_page(from: End, to: End, length: usize, task: &mut Task) -> Result<usize> {
    let (page, count) = from.read_page(length, task)?;
    let loan = Loan::Page(page, 0..count);
    let written = to.write(&mut Source::slice(loan.bytes()), task);
    from.open.downcast::<StreamEnd>().inspect(|input| input.put_back(&loan.bytes()[written.unwrap_or(0)..], task));
    written
}

impl Task {
    fn sendfile(&mut self, to: i32, from: i32, offset: UserPtr<i64>, length: usize) -> Result<usize> {
        let (from, to) = (readable(from, self)?, writable(to, self)?);
        let from = Position::new(&from, offset, self)?;
        if appends(&to) || !has_content(from.open) || !has_content(&to) || length > isize::MAX as usize {
            return Err(Errno::EINVAL);
        }
        let length = length.min(MAX_TRANSFER);
        from.advance(
            match to.downcast::<PipeEnd>() {
                Some(pipe) if length > 0 => pipe.splice_in(from.end(), length, to.is_nonblocking(), self)?,
                _ => copy(from.end(), End { open: &to, offset: None }, length, self)?,
            },
            self,
        )
    }

    fn copy_file_range(
        &mut self,
        from: i32,
        from_offset: UserPtr<i64>,
        to: i32,
        to_offset: UserPtr<i64>,
        length: usize,
        flags: u32,
    ) -> Result<usize> {
        let (from, to) = (self.descriptors().usable(from, self)?, self.descriptors().usable(to, self)?);
        if flags == 0 && [&from, &to].iter().any(|open| open.downcast::<Listing>().is_some()) {
            return Err(Errno::EISDIR);
        }
        if flags != 0 || [&from, &to].iter().any(|open| open.downcast::<RegularFile>().is_none()) {
            return Err(Errno::EINVAL);
        }
        if !from.is_readable() || !to.is_writable() || appends(&to) {
            return Err(Errno::EBADF);
        }
        let (source, target) = (from.file.stat(self)?, to.file.stat(self)?);
        let (from, to) = (Position::new(&from, from_offset, self)?, Position::new(&to, to_offset, self)?);
        let length = length.min(MAX_TRANSFER).min(to_usize(source.size.saturating_sub(from.offset)));
        if (source.device, source.inode) == (target.device, target.inode)
            && from.offset.abs_diff(to.offset) < length as u64
        {
            return Err(Errno::EINVAL);
        }
        to.advance(from.advance(copy(from.end(), to.end(), length, self)?, self)?, self)
    }

    fn splice(
        &mut self,
        from: i32,
        from_offset: UserPtr<i64>,
        to: i32,
        to_offset: UserPtr<i64>,
        length: usize,
        flags: u32,
    ) -> Result<usize> {
        if length == 0 {
            return Ok(0);
        }
        let (nonblocking, from, to) = (is_nonblocking(flags)?, readable(from, self)?, writable(to, self)?);
        let (source, target, length) = (from.downcast::<PipeEnd>(), to.downcast::<PipeEnd>(), length.min(MAX_TRANSFER));
        let [input, output] = [&from, &to].map(|open| open.downcast::<StreamEnd>());
        let (from_pipe, to_pipe) = (source.is_some() || input.is_some(), target.is_some() || output.is_some());
        if from_pipe && !from_offset.is_null() || to_pipe && !to_offset.is_null() {
            return Err(Errno::ESPIPE);
        } else if !has_content(&from) || !has_content(&to) {
            return Err(Errno::EINVAL);
        }
        let nonblocking = nonblocking || from_pipe && from.is_nonblocking() || to_pipe && to.is_nonblocking();
        [input, output].into_iter().flatten().try_for_each(|stream| stream.wait_until_ready(nonblocking, self))?;
        let length = if nonblocking && output.is_some() { length.min(PAGE_SIZE) } else { length };
        match (source, target) {
            (Some(source), Some(target)) => source.pass(target, length, nonblocking, false, self),
            (Some(pipe), None) if !appends(&to) => {
                at_offset(&to, to_offset, self, |to, task| pipe.splice_out(to, length, nonblocking, task))
            }
            (None, Some(pipe)) => {
                at_offset(&from, from_offset, self, |from, task| pipe.splice_in(from, length, nonblocking, task))
            }
            (None, None) if to_pipe && from.downcast::<RegularFile>().is_some() => {
                let from = Position::new(&from, from_offset, self)?;
                from.advance(copy(from.end(), End { open: &to, offset: None }, length.min(streams::PIECE), self)?, self)
            }
            (None, None) if (from_pipe || to_pipe) && !appends(&to) => {
                at_offset(&from, from_offset, self, |from, task| {
                    at_offset(&to, to_offset, task, |to, task| pass_page(from, to, length, task))
                })
            }
            _ => Err(Errno::EINVAL),
        }
    }

    fn tee(&mut self, from: i32, to: i32, length: usize, flags: u32) -> Result<usize> {
        let nonblocking = is_nonblocking(flags)?;
        if length == 0 {
            return Ok(0);
        }
        let (from, to) = (readable(from, self)?, writable(to, self)?);
        let (source, target) = from.downcast::<PipeEnd>().zip(to.downcast()).ok_or(Errno::EINVAL)?;
        source.pass(
            target,
            length.min(MAX_TRANSFER),
            nonblocking || from.is_nonblocking() || to.is_nonblocking(),
            true,
            self,
        )
    }

    /// The bytes are copied, so the program may use its buffer again at once.
    fn vmsplice(&mut self, descriptor: i32, vector: UserPtr<Segment>, count: usize, flags: u32) -> Result<usize> {
        let (nonblocking, open) = (is_nonblocking(flags)?, self.descriptors().get(descriptor, self)?);
        let segments = read_segments(vector, count, self)?;
        if let Some(stream) = open.downcast::<StreamEnd>() {
            stream.wait_until_ready(nonblocking, self)?;
            if !open.is_writable() {
                return open.file.read(&open, &mut Sink::segments(&segments, self)?, self);
            }
            let mut from = Source::segments(&segments, self)?;
            from.limit(if nonblocking { PAGE_SIZE } else { MAX_TRANSFER });
            return open.file.write(&open, &mut from, self);
        }
        let pipe = open.downcast::<PipeEnd>().ok_or(Errno::EBADF)?;
        if !open.is_writable() {
            let flags = if nonblocking { O_NONBLOCK } else { 0 };
            return pipe.read_with(flags, &mut Sink::segments(&segments, self)?, self);
        }
        // Unlike `write`, it waits only for some room. The caller is often the one who empties the pipe.
        let mut from = Source::segments(&segments, self)?;
        match pipe.write_with(O_NONBLOCK, &mut from, self) {
            Err(Errno::EAGAIN) if !nonblocking => {
                from.limit(PAGE_SIZE);
                pipe.write_with(0, &mut from, self)
            }
            outcome => outcome,
        }
    }
}

calls! {
    __NR_sendfile => Task::sendfile,
    __NR_copy_file_range => Task::copy_file_range,
    __NR_splice => Task::splice,
    __NR_tee => Task::tee,
    __NR_vmsplice => Task::vmsplice,
}

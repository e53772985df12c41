//! Pipes and FIFOs. As on Linux a pipe is a queue of pages, so the same writes fill it, and `splice` moves whole pages.

mod parallel;

use alloc::format;
use alloc::rc::Rc;
use core::cell::Cell;
use core::ops::Range;

use linux_raw_sys::general::{
    CAP_SYS_RESOURCE, IN_ACCESS, IN_MODIFY, O_ACCMODE, O_DIRECT, O_NONBLOCK, O_RDONLY, O_RDWR, O_WRONLY, POLLERR,
    POLLHUP, POLLIN, SIGPIPE,
};

use super::Context;
use crate::fs::attributes::Kind;
use crate::fs::file::{File, OpenFile};
use crate::fs::filesystem::Loan;
use crate::fs::handle::{Handle, by_handle};
use crate::fs::parallel::Transfer;
use crate::fs::transfer::{End, answer_unread, in_steps};
use crate::fs::tree::Entry;
use crate::memory::user::{Sink, Source};
use crate::memory::{PAGE_SIZE, Page, Recycling};
use crate::sched::Latched;
use crate::sched::wait::{Events, READABLE, WRITABLE, WaitQueue};
use crate::{Errno, Result, fs};

const USUAL_PAGES: usize = 16;
/// The size that anyone may give a pipe. Root may ask for more.
pub const MOST_BYTES: usize = 1 << 20;
#[derive(Clone)]
struct Chunk {
    page: Page,
    range: Range<usize>,
    /// Written with `O_DIRECT`: one read takes it, and drops what doesn't fit.
    is_packet: bool,
}

impl Chunk {
    fn has_room_for(&self, length: usize) -> bool {
        !self.is_packet && self.range.end + length <= PAGE_SIZE
    }
}

/// The readers or the writers.
#[derive(Default)]
struct Side {
    open: Cell<usize>,
    ever_opened: Cell<u64>,
}

#[derive(Default)]
pub struct Pipe {
    chunks: Latched<Recycling<Chunk>>,
    capacity: Cell<usize>,
    readers: Side,
    writers: Side,
    queue: WaitQueue,
}

impl Pipe {
    fn is_full(&self, cx: &Context) -> bool {
        self.chunks.read(cx).len() >= self.capacity.get()
    }

    /// `EAGAIN` unless there is something to read, or there never will be. Returns which.
    fn has_data(&self, cx: &Context) -> Result<bool> {
        // An idle pipe holds no memory.
        self.chunks.write(cx).drop_spares();
        let has_data = !self.chunks.read(cx).is_empty();
        if has_data || self.writers.open.get() == 0 { Ok(has_data) } else { Err(Errno::EAGAIN) }
    }

    fn check_readers(&self, cx: &Context) -> Result<()> {
        if self.readers.open.get() > 0 {
            return Ok(());
        }
        cx.raise(SIGPIPE);
        Err(Errno::EPIPE)
    }

    fn wait_for_room(&self, nonblocking: bool, cx: &mut Context) -> Result<()> {
        self.queue.retry_unless(nonblocking, cx, |cx| {
            self.check_readers(cx)?;
            if self.is_full(cx) { Err(Errno::EAGAIN) } else { Ok(()) }
        })
    }

    fn push(&self, chunk: Chunk, cx: &Context) {
        self.chunks.write(cx).push_back(chunk);
        self.queue.wake(READABLE, cx);
    }

    /// Offers `take` up to `length` bytes, a chunk at a time, until it leaves some.
    fn drain(
        &self,
        length: usize,
        cx: &mut Context,
        mut take: impl FnMut(&Chunk, &mut Context) -> Result<usize>,
    ) -> Result<usize> {
        let (was_full, mut stops) = (self.is_full(cx), false);
        let result = in_steps(length, |done| {
            let next = if stops { None } else { self.chunks.write(cx).pop_front() };
            let Some(mut chunk) = next else { return Ok(0) };
            let end = chunk.range.end;
            chunk.range.end = end.min(chunk.range.start + length - done);
            let taken = take(&chunk, cx);
            chunk.range = chunk.range.start + taken.unwrap_or(0)..end;
            stops = chunk.is_packet || !chunk.range.is_empty();
            if !(chunk.range.is_empty() || chunk.is_packet && taken.is_ok()) {
                self.chunks.write(cx).push_front(chunk);
            }
            taken
        });
        if was_full && !self.is_full(cx) {
            self.queue.wake(WRITABLE, cx);
        }
        result
    }

    /// Adds the write's odd bytes to the last page, if they all fit.
    fn top_up(&self, from: &mut Source, cx: &Context) -> Result<usize> {
        let odd = from.remaining() % PAGE_SIZE;
        let mut chunks = self.chunks.write(cx);
        match chunks.back_mut() {
            Some(last) if last.has_room_for(odd) && !last.page.is_shared() => {
                last.range.end += last.page.write(last.range.end..last.range.end + odd, from)?;
                Ok(odd)
            }
            _ => Ok(0),
        }
    }
}

/// The inode of a pipe that has no name.
pub(super) fn new_inode(permissions: u32, cx: &mut Context) -> Result<Entry> {
    let inode = fs::anonymous_inode(Kind::Fifo, permissions, cx)?;
    let name = format!("pipe:[{}]", inode.ino);
    Ok(Entry::unnamed(inode, name.as_bytes(), cx))
}

/// Returns the end to read and the end to write. `flags` are `O_NONBLOCK` and `O_DIRECT`.
pub fn pair(flags: u32, cx: &mut Context) -> Result<[Rc<OpenFile>; 2]> {
    let entry = new_inode(0o600, cx)?;
    let ends = [O_RDONLY | flags & O_NONBLOCK, O_WRONLY | flags];
    Ok(ends.map(|flags| OpenFile::new(PipeEnd::attach(Handle::new(entry.clone(), flags, cx), flags, cx), flags)))
}

pub struct PipeEnd {
    handle: Handle,
    pipe: Rc<Pipe>,
    reads: bool,
    writes: bool,
    /// It is a FIFO. Linux doesn't keep the times of other pipes.
    is_named: bool,
    /// A FIFO that was opened before any writer isn't hung up until one has come and gone.
    writers_before: Option<u64>,
}

impl PipeEnd {
    fn attach(handle: Handle, flags: u32, cx: &Context) -> Self {
        let most = cx.fs().largest_pipe.get() / PAGE_SIZE;
        let pages = if most < USUAL_PAGES && !cx.credentials().can(CAP_SYS_RESOURCE) { most } else { USUAL_PAGES };
        let new = || Rc::new(Pipe { capacity: Cell::new(pages), ..Pipe::default() });
        let pipe = handle.inode().endpoint(cx).unwrap_or_else(new);
        handle.inode().set_endpoint(&pipe, cx);
        let writers_before = (pipe.writers.open.get() == 0).then(|| pipe.writers.ever_opened.get());
        let (reads, writes) = (flags & O_ACCMODE != O_WRONLY, flags & O_ACCMODE != O_RDONLY);
        let is_named = !fs::is_anonymous(handle.inode(), cx);
        let end = Self { handle, pipe, reads, writes, is_named, writers_before };
        for side in end.sides() {
            side.open.set(side.open.get() + 1);
            side.ever_opened.set(side.ever_opened.get() + 1);
        }
        end.pipe.queue.wake(0, cx);
        end
    }

    /// Opens a FIFO, which waits for the other side.
    pub fn open(handle: Handle, flags: u32, cx: &mut Context) -> Result<Self> {
        let is_named = !fs::is_anonymous(handle.inode(), cx);
        let has_readers = handle.inode().endpoint::<Pipe>(cx).is_some_and(|pipe| pipe.readers.open.get() > 0);
        match flags & (O_ACCMODE | O_NONBLOCK) {
            mode if mode & O_ACCMODE == O_ACCMODE => return Err(Errno::EINVAL),
            mode if mode == O_WRONLY | O_NONBLOCK && is_named && !has_readers => return Err(Errno::ENXIO),
            _ => {}
        }
        let end = Self::attach(handle, flags, cx);
        let other = if end.reads { &end.pipe.writers } else { &end.pipe.readers };
        if is_named && flags & (O_RDWR | O_NONBLOCK) == 0 && other.open.get() == 0 {
            let before = other.ever_opened.get();
            end.pipe
                .queue
                .retry(None, cx, |_| if other.ever_opened.get() == before { Err(Errno::EAGAIN) } else { Ok(()) })?;
        }
        Ok(end)
    }

    fn sides(&self) -> impl Iterator<Item = &Side> {
        self.reads.then_some(&self.pipe.readers).into_iter().chain(self.writes.then_some(&self.pipe.writers))
    }

    /// Its pipe, unless a transfer has more to do than move bytes.
    fn plain(&self, cx: &Transfer) -> Option<&Pipe> {
        cx.without_offset().and(cx.unwatched()).filter(|()| !self.is_named).map(|()| &*self.pipe)
    }

    fn note_read(&self, count: usize, flags: u32, cx: &mut Context) {
        if count > 0 {
            if self.is_named {
                self.handle.entry.note_access(flags, cx);
            }
            self.handle.entry.notify(IN_ACCESS, cx);
        }
    }

    fn note_written(&self, count: usize, cx: &mut Context) {
        if count > 0 {
            if self.is_named {
                self.handle.entry.mark_modified(cx);
            }
            self.handle.entry.notify(IN_MODIFY, cx);
        }
    }

    pub fn capacity(&self) -> usize {
        self.pipe.capacity.get() * PAGE_SIZE
    }

    pub fn set_capacity(&self, bytes: u32, cx: &Context) -> Result<usize> {
        let bytes = bytes.checked_next_power_of_two().ok_or(Errno::EINVAL)? as usize;
        if bytes > cx.fs().largest_pipe.get().max(self.capacity()) && !cx.credentials().can(CAP_SYS_RESOURCE) {
            return Err(Errno::EPERM);
        }
        if bytes.div_ceil(PAGE_SIZE) < self.pipe.chunks.read(cx).len() {
            return Err(Errno::EBUSY);
        }
        self.pipe.capacity.set(bytes.div_ceil(PAGE_SIZE));
        self.pipe.queue.wake(WRITABLE, cx);
        Ok(self.capacity())
    }

    /// `splice` from the pipe.
    pub fn splice_out(&self, to: End, length: usize, nonblocking: bool, cx: &mut Context) -> Result<usize> {
        self.pipe.queue.retry_unless(nonblocking, cx, |cx| self.pipe.has_data(cx))?;
        let mut done = 0;
        self.pipe
            .drain(length, cx, |chunk, cx| {
                let loan = Loan::Page(chunk.page.clone(), chunk.range.clone());
                to.after(done).write(&mut Source::slice(loan.bytes()), cx).inspect(|count| done += count)
            })
            .inspect(|&count| self.note_read(count, 0, cx))
    }

    /// `splice` to the pipe.
    pub fn splice_in(&self, from: End, length: usize, nonblocking: bool, cx: &mut Context) -> Result<usize> {
        self.pipe.wait_for_room(nonblocking, cx)?;
        in_steps(length, |done| {
            if done > 0 && (self.pipe.is_full(cx) || from.open.file.readiness(cx) & POLLIN == 0) {
                return Ok(0);
            }
            let (page, count) = from.after(done).read_page(length - done, cx)?;
            if count > 0 {
                self.pipe.push(Chunk { page, range: 0..count, is_packet: false }, cx);
            }
            Ok(count)
        })
        .inspect(|&count| self.note_written(count, cx))
    }

    /// `splice` to another pipe, or `tee` if it `keeps` the bytes.
    pub fn pass(&self, to: &Self, length: usize, nonblocking: bool, keeps: bool, cx: &mut Context) -> Result<usize> {
        if Rc::ptr_eq(&self.pipe, &to.pipe) {
            return Err(Errno::EINVAL);
        }
        loop {
            self.pipe.queue.retry_unless(nonblocking, cx, |cx| self.pipe.has_data(cx))?;
            to.pipe.wait_for_room(nonblocking, cx)?;
            // Another reader may have come first during the second wait.
            if self.pipe.has_data(cx).is_ok() {
                break;
            }
        }
        let kept = keeps.then(|| self.pipe.chunks.read(cx).clone());
        let moved = self.pipe.drain(length, cx, |chunk, cx| {
            if to.pipe.is_full(cx) {
                return Ok(0);
            }
            to.pipe.push(chunk.clone(), cx);
            Ok(chunk.range.len())
        });
        if let Some(kept) = kept {
            *self.pipe.chunks.write(cx) = kept;
        }
        moved.inspect(|&count| {
            self.note_read(count, 0, cx);
            to.note_written(count, cx);
        })
    }

    /// `flags` are an open file's.
    pub fn read_with(&self, flags: u32, to: &mut Sink, cx: &mut Context) -> Result<usize> {
        if to.remaining() == 0 {
            return Ok(0);
        }
        self.pipe.queue.retry_unless(flags & O_NONBLOCK != 0, cx, |cx| self.pipe.has_data(cx))?;
        self.pipe
            .drain(to.remaining(), cx, |chunk, _| chunk.page.read(chunk.range.clone(), to))
            .inspect(|&count| self.note_read(count, flags, cx))
    }

    /// `flags` are an open file's.
    pub fn write_with(&self, flags: u32, from: &mut Source, cx: &mut Context) -> Result<usize> {
        let (pipe, is_packet) = (&self.pipe, flags & O_DIRECT != 0);
        in_steps(from.remaining(), |done| {
            pipe.check_readers(cx)?;
            if done == 0
                && !is_packet
                && let added @ 1.. = pipe.top_up(from, cx)?
            {
                pipe.queue.wake(READABLE, cx);
                return Ok(added);
            }
            pipe.wait_for_room(flags & O_NONBLOCK != 0, cx)?;
            let page = Page::new(cx)?;
            let count = page.write(0..PAGE_SIZE, from)?;
            pipe.push(Chunk { page, range: 0..count, is_packet }, cx);
            Ok(count)
        })
        .inspect(|&count| self.note_written(count, cx))
    }

    fn readiness_with(&self, chunks: usize) -> Events {
        let Pipe { readers, writers, capacity, .. } = &*self.pipe;
        let hung_up = writers.open.get() == 0 && self.writers_before != Some(writers.ever_opened.get());
        let conditions = [
            (self.reads && chunks > 0, READABLE),
            (self.reads && hung_up, POLLHUP),
            (self.writes && chunks < capacity.get(), WRITABLE),
            (self.writes && readers.open.get() == 0, POLLERR),
        ];
        conditions.into_iter().filter(|&(holds, _)| holds).map(|(_, events)| events).sum()
    }
}

impl File for PipeEnd {
    by_handle!();

    fn read(&self, open: &OpenFile, to: &mut Sink, cx: &mut Context) -> Result<usize> {
        self.read_with(open.flags.get(), to, cx)
    }

    fn write(&self, open: &OpenFile, from: &mut Source, cx: &mut Context) -> Result<usize> {
        self.write_with(open.flags.get(), from, cx)
    }

    fn read_in_parallel(&self, to: &mut Sink, cx: &Transfer) -> Option<Result<usize>> {
        self.plain(cx)?.read_in_parallel(to, cx)
    }

    fn write_in_parallel(&self, from: &mut Source, cx: &Transfer) -> Option<Result<usize>> {
        self.plain(cx)?.write_in_parallel(from, cx).map(Ok)
    }

    fn readiness(&self, cx: &Context) -> Events {
        self.readiness_with(self.pipe.chunks.read(cx).len())
    }

    fn readiness_in_parallel(&self, cx: &crate::sched::Parallel) -> Option<Events> {
        Some(self.readiness_with(self.pipe.chunks.latch(cx)?.len()))
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.pipe.queue)
    }

    fn ioctl(&self, _: &OpenFile, request: u32, argument: u64, cx: &mut Context) -> Result<usize> {
        answer_unread(request, argument, cx, |cx| {
            Ok(self.pipe.chunks.read(cx).iter().map(|chunk| chunk.range.len()).sum())
        })
    }
}

impl Drop for PipeEnd {
    fn drop(&mut self) {
        self.sides().for_each(|side| side.open.set(side.open.get() - 1));
        if self.sides().any(|side| side.open.get() == 0) {
            let wake = |pipe: &Pipe, cx: &Context| pipe.queue.wake(READABLE | WRITABLE | POLLHUP | POLLERR, cx);
            self.handle.kernel_ref().enter(&*self.pipe, wake);
        }
    }
}

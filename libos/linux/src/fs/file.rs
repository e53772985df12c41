//! What a descriptor refers to.

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::any::Any;
use core::cell::{Cell, OnceCell};

use linux_raw_sys::general::{
    O_ACCMODE, O_NONBLOCK, O_PATH, O_RDONLY, O_RDWR, O_WRONLY, POLLIN, POLLOUT, POLLRDNORM, POLLWRNORM,
};

use super::Context;
use crate::fs::parallel::Transfer;
use crate::memory::user::{Sink, Source};
use crate::sched::Parallel;
use crate::sched::time::Nanos;
use crate::sched::wait::{Events, WaitQueue};
use crate::{Errno, Result};

/// One kind of open file. Its `Drop` is the last close.
///
/// Each default is Linux's answer for a file without the operation.
#[allow(unused_variables)]
pub trait File: Any {
    /// At the file's own position, if it has one. It blocks unless `open` says not to.
    fn read(&self, open: &OpenFile, to: &mut Sink, cx: &mut Context) -> Result<usize> {
        Err(Errno::EINVAL)
    }

    fn write(&self, open: &OpenFile, from: &mut Source, cx: &mut Context) -> Result<usize> {
        Err(Errno::EINVAL)
    }

    fn read_at(&self, open: &OpenFile, to: &mut Sink, offset: u64, cx: &mut Context) -> Result<usize> {
        Err(Errno::ESPIPE)
    }

    fn write_at(&self, open: &OpenFile, from: &mut Source, offset: u64, cx: &mut Context) -> Result<usize> {
        Err(Errno::ESPIPE)
    }

    /// A write whose bytes lie in a cache's buffer, which the file may hold on to in place of copying them.
    fn write_shared(&self, open: &OpenFile, from: &mut Source, buffer: &Rc<[u8]>, cx: &mut Context) -> Result<usize> {
        self.write(open, from, cx)
    }

    fn seek(&self, offset: i64, whence: u32, cx: &mut Context) -> Result<u64> {
        Err(Errno::ESPIPE)
    }

    /// See [`parallel`](super::parallel). There is at least a byte to move.
    fn read_in_parallel(&self, to: &mut Sink, cx: &Transfer) -> Option<Result<usize>> {
        None
    }

    fn write_in_parallel(&self, from: &mut Source, cx: &Transfer) -> Option<Result<usize>> {
        None
    }

    fn seek_in_parallel(&self, offset: i64, whence: u32, cx: &Parallel) -> Option<u64> {
        None
    }

    fn stat_in_parallel(&self, cx: &Parallel) -> Option<Stat> {
        None
    }

    fn readiness_in_parallel(&self, cx: &Parallel) -> Option<Events> {
        None
    }

    /// A file that has an inode in a file system has one.
    fn handle(&self) -> Option<&crate::fs::Handle> {
        None
    }

    /// The default is that of Linux's anonymous inode.
    fn stat(&self, cx: &mut Context) -> Result<Stat> {
        let [accessed, modified, changed] = [Timestamp::of_start(cx); 3];
        Ok(Stat { mode: 0o600, links: 1, inode: 1, accessed, modified, changed, ..Stat::default() })
    }

    /// What `/proc/self/fd` and `/proc/self/maps` show: a path, or such as `socket:[12]` and `anon_inode:[eventfd]`.
    fn name(&self, cx: &Context) -> Vec<u8>;

    /// The lines of its own in `/proc/self/fdinfo`.
    fn details(&self, cx: &Context) -> String {
        String::new()
    }

    /// Whether a link in `/proc` opens it, though it has no [handle](File::handle).
    fn can_be_reopened(&self) -> bool {
        false
    }

    /// What holds now.
    fn readiness(&self, cx: &Context) -> Events {
        POLLIN | POLLOUT | POLLRDNORM | POLLWRNORM
    }

    /// Woken at each event, such as more bytes, even if the readiness stays the same: edge-triggered `epoll` counts on
    /// it. A file without one is always ready, and `epoll` refuses it.
    fn wait_queue(&self) -> Option<&WaitQueue> {
        None
    }

    /// The events that `O_ASYNC` turns into signals. By default only a pipe has any.
    fn signal_queue(&self) -> Option<&WaitQueue> {
        self.wait_queue().filter(|_| self.handle().is_some())
    }

    /// Who gets those signals if the program names nobody. A group is negative.
    fn usual_owner(&self, cx: &Context) -> Option<i32> {
        None
    }

    fn ioctl(&self, open: &OpenFile, request: u32, argument: u64, cx: &mut Context) -> Result<usize> {
        Err(Errno::ENOTTY)
    }

    /// What `mmap` makes of it. The access mode has been checked.
    fn backing(&self) -> Result<Backing> {
        Err(Errno::ENODEV)
    }

    /// The process closed one of its descriptors for this file, which ends its POSIX locks.
    fn descriptor_closed(&self, process: i32, cx: &Context) {}
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    Private,
    /// `MAP_SHARED`, of a file that is open only for reading.
    SharedReadOnly,
    Shared,
}

#[derive(PartialEq, Eq)]
pub enum Backing {
    /// As anonymous memory.
    Zeroes,
    /// The content of its [handle](File::handle)'s inode.
    Inode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stat {
    pub device: u64,
    pub inode: u64,
    /// The type and the permissions.
    pub mode: u32,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    /// The device that a special file stands for.
    pub special_device: u64,
    pub size: u64,
    /// Of 512 bytes.
    pub blocks: u64,
    pub accessed: Timestamp,
    pub modified: Timestamp,
    pub changed: Timestamp,
    /// Not every file system keeps it.
    pub created: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp {
    pub seconds: i64,
    pub nanoseconds: u32,
}

impl Timestamp {
    pub fn now(cx: &Context) -> Self {
        let now: Nanos = crate::sched::time::wall(cx);
        Self {
            seconds: (now / crate::sched::time::SECOND).cast_signed(),
            nanoseconds: (now % crate::sched::time::SECOND) as u32,
        }
    }
}

/// An open file description: what `dup` shares.
pub struct OpenFile<F: ?Sized = dyn File> {
    /// The access mode and the status flags, as `F_GETFL` gives them.
    pub flags: Cell<u32>,
    /// The task layer's record of who is sent `SIGIO`.
    pub notifier: OnceCell<Rc<dyn Any>>,
    /// See [`OpenFile::lockable`].
    pub anonymous: OnceCell<Box<crate::fs::Handle>>,
    pub file: F,
}

impl OpenFile {
    pub fn new(file: impl File, flags: u32) -> Rc<Self> {
        Rc::new(Self::unshared(file, flags))
    }

    #[inline]
    pub(super) fn unshared<F: File>(file: F, flags: u32) -> OpenFile<F> {
        OpenFile { flags: Cell::new(flags), notifier: OnceCell::new(), anonymous: OnceCell::new(), file }
    }

    /// The file, if it is of this kind.
    pub fn downcast<F: File>(&self) -> Option<&F> {
        (&self.file as &dyn Any).downcast_ref()
    }

    pub fn is_nonblocking(&self) -> bool {
        self.flags.get() & O_NONBLOCK != 0
    }

    pub fn is_readable(&self) -> bool {
        matches!(self.flags.get() & (O_ACCMODE | O_PATH), O_RDONLY | O_RDWR)
    }

    pub fn is_writable(&self) -> bool {
        matches!(self.flags.get() & (O_ACCMODE | O_PATH), O_WRONLY | O_RDWR)
    }
}

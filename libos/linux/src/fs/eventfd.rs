//! eventfd: a counter to wait for.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use linux_raw_sys::general::{POLLERR, POLLIN, POLLOUT};

use super::Context;
use crate::fs::file::{File, OpenFile};
use crate::fs::parallel::Transfer;
use crate::memory::user::{Sink, Source};
use crate::sched::wait::{Events, WaitQueue};
use crate::sched::{Latched, Parallel};
use crate::{Errno, Result};

const HIGHEST: u64 = u64::MAX - 1;

pub struct Counter {
    count: Latched<u64>,
    /// A read takes one, not all.
    semaphore: bool,
    queue: WaitQueue,
}

impl Counter {
    pub fn new(count: u64, semaphore: bool) -> Self {
        Self { count: Latched::new(count), semaphore, queue: WaitQueue::default() }
    }

    /// Adds one for an event of ours, which can't wait for room, and so may overflow it.
    pub fn signal(&self, cx: &Context) {
        let count = *self.count.read(cx);
        self.set(count.saturating_add(1), POLLIN, cx);
    }

    fn set(&self, count: u64, event: Events, cx: &Context) {
        *self.count.write(cx) = count;
        self.queue.wake(event, cx);
    }

    /// What a read takes of `count`.
    fn share_of(&self, count: u64) -> Result<u64> {
        if count == 0 { Err(Errno::EAGAIN) } else { Ok(if self.semaphore { 1 } else { count }) }
    }
}

fn read_addend(from: &mut Source) -> Result<u64> {
    let mut bytes = [0; 8];
    if from.read(&mut bytes)? < bytes.len() || bytes == [0xff; 8] {
        Err(Errno::EINVAL)
    } else {
        Ok(u64::from_ne_bytes(bytes))
    }
}

fn sum(count: u64, addend: u64) -> Result<u64> {
    count.checked_add(addend).filter(|&sum| sum <= HIGHEST).ok_or(Errno::EAGAIN)
}

fn readiness_at(count: u64) -> Events {
    match count {
        0 => POLLOUT,
        HIGHEST => POLLIN,
        u64::MAX => POLLIN | POLLERR,
        _ => POLLIN | POLLOUT,
    }
}

impl File for Counter {
    fn read(&self, open: &OpenFile, to: &mut Sink, cx: &mut Context) -> Result<usize> {
        if to.remaining() < size_of::<u64>() {
            return Err(Errno::EINVAL);
        }
        let taken = self.queue.retry_unless(open.is_nonblocking(), cx, |cx| self.share_of(*self.count.read(cx)))?;
        let count = *self.count.read(cx);
        self.set(count - taken, POLLOUT, cx);
        to.write(&taken.to_ne_bytes())
    }

    fn write(&self, open: &OpenFile, from: &mut Source, cx: &mut Context) -> Result<usize> {
        let addend = read_addend(from)?;
        let count = self.queue.retry_unless(open.is_nonblocking(), cx, |cx| sum(*self.count.read(cx), addend))?;
        self.set(count, POLLIN, cx);
        Ok(size_of::<u64>())
    }

    fn read_in_parallel(&self, to: &mut Sink, cx: &Transfer) -> Option<Result<usize>> {
        cx.without_offset().filter(|()| to.remaining() >= size_of::<u64>())?;
        let mut count = self.count.latch(cx)?;
        let Ok(taken) = self.share_of(*count) else { return cx.refusal() };
        self.queue.unmoved_by(POLLOUT, cx)?;
        to.write(&taken.to_ne_bytes()).ok().inspect(|_| *count -= taken).map(Ok)
    }

    fn write_in_parallel(&self, from: &mut Source, cx: &Transfer) -> Option<Result<usize>> {
        cx.without_offset().and(self.queue.unmoved_by(POLLIN, cx))?;
        let (addend, mut count) = (read_addend(from).ok()?, self.count.latch(cx)?);
        *count = sum(*count, addend).ok()?;
        Some(Ok(size_of::<u64>()))
    }

    fn seek(&self, _: i64, _: u32, _: &mut Context) -> Result<u64> {
        Ok(0)
    }

    fn name(&self, _: &Context) -> Vec<u8> {
        b"anon_inode:[eventfd]".into()
    }

    fn details(&self, cx: &Context) -> String {
        format!("eventfd-count: {:16x}\n", *self.count.read(cx))
    }

    fn readiness(&self, cx: &Context) -> Events {
        readiness_at(*self.count.read(cx))
    }

    fn readiness_in_parallel(&self, cx: &Parallel) -> Option<Events> {
        Some(readiness_at(*self.count.latch(cx)?))
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.queue)
    }
}

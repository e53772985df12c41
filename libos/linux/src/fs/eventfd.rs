//! eventfd: a counter to wait for.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::{POLLERR, POLLIN, POLLOUT};

use super::Context;
use crate::fs::file::{File, OpenFile};
use crate::memory::user::{Sink, Source};
use crate::sched::wait::{Events, WaitQueue};
use crate::{Errno, Result};

const HIGHEST: u64 = u64::MAX - 1;

pub struct Counter {
    count: Cell<u64>,
    /// A read takes one, not all.
    semaphore: bool,
    queue: WaitQueue,
}

impl Counter {
    pub fn new(count: u64, semaphore: bool) -> Self {
        Self { count: Cell::new(count), semaphore, queue: WaitQueue::default() }
    }

    /// Adds one for an event of ours, which can't wait for room, and so may overflow it.
    pub fn signal(&self, cx: &Context) {
        self.count.update(|count| count.saturating_add(1));
        self.queue.wake(POLLIN, cx);
    }
}

impl File for Counter {
    fn read(&self, open: &OpenFile, to: &mut Sink, cx: &mut Context) -> Result<usize> {
        if to.remaining() < size_of::<u64>() {
            return Err(Errno::EINVAL);
        }
        let count = self.queue.retry_unless(open.is_nonblocking(), cx, |_| {
            Some(self.count.get()).filter(|&it| it != 0).ok_or(Errno::EAGAIN)
        })?;
        let taken = if self.semaphore { 1 } else { count };
        self.count.set(count - taken);
        self.queue.wake(POLLOUT, cx);
        to.write(&taken.to_ne_bytes())
    }

    fn write(&self, open: &OpenFile, from: &mut Source, cx: &mut Context) -> Result<usize> {
        let mut bytes = [0; 8];
        if from.read(&mut bytes)? < bytes.len() || bytes == [0xff; 8] {
            return Err(Errno::EINVAL);
        }
        let sum = |_: &mut Context| {
            self.count.get().checked_add(u64::from_ne_bytes(bytes)).filter(|&sum| sum <= HIGHEST).ok_or(Errno::EAGAIN)
        };
        self.count.set(self.queue.retry_unless(open.is_nonblocking(), cx, sum)?);
        self.queue.wake(POLLIN, cx);
        Ok(bytes.len())
    }

    fn seek(&self, _: i64, _: u32, _: &mut Context) -> Result<u64> {
        Ok(0)
    }

    fn name(&self, _: &Context) -> Vec<u8> {
        b"anon_inode:[eventfd]".into()
    }

    fn details(&self, _: &Context) -> String {
        format!("eventfd-count: {:16x}\n", self.count.get())
    }

    fn readiness(&self, _: &Context) -> Events {
        match self.count.get() {
            0 => POLLOUT,
            HIGHEST => POLLIN,
            u64::MAX => POLLIN | POLLERR,
            _ => POLLIN | POLLOUT,
        }
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.queue)
    }
}

//! Linux's asynchronous I/O: queues of finished requests, and the polls that have yet to finish.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::rc::{Rc, Weak};
use core::cell::Cell;

use linux_raw_sys::general::{POLLERR, POLLHUP};

use super::Context;
use crate::fs::eventfd::Counter;
use crate::fs::file::OpenFile;
use crate::platform::plain;
use crate::sched::wait::{Events, WaitQueue, Watcher};
use crate::sched::{self, Lock};
use crate::{Errno, Result};

/// Linux's `aio-max-nr`: how many requests all of a guest's queues may be made for.
pub const MOST_REQUESTS: usize = 65536;

/// Linux's `struct io_event`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Event {
    pub data: u64,
    /// The address of the program's `struct iocb`.
    pub request: u64,
    pub result: u64,
    pub unused: u64,
}
plain!(Event);

/// A request that has been accepted, and the eventfd that hears of its end.
pub struct Request {
    pub event: Event,
    pub eventfd: Option<Rc<OpenFile>>,
}

/// What Linux calls a context.
pub struct Queue {
    asked: usize,
    /// What all queues have been asked for.
    total: &'static Cell<usize>,
    /// How many more requests it takes, until events are read.
    room: Cell<usize>,
    events: Lock<VecDeque<Event>>,
    /// By their requests' addresses, which need not differ, and then their own.
    polls: Lock<BTreeMap<(u64, usize), Rc<Poll>>>,
    pub changed: WaitQueue,
    pub is_destroyed: Cell<bool>,
}

impl Queue {
    pub fn new(asked: usize, cx: &Context) -> Result<Rc<Self>> {
        let total = &cx.fs().aio_requests;
        if total.get() + asked > MOST_REQUESTS {
            return Err(Errno::EAGAIN);
        }
        total.update(|total| total + asked);
        // Linux has room for twice as many, and then fills its ring's last page.
        let room = Cell::new((asked.max(4) * 2 + 3).next_multiple_of(128) - 2);
        let (events, polls, changed, is_destroyed) = Default::default();
        Ok(Rc::new(Self { asked, total, room, events, polls, changed, is_destroyed }))
    }

    /// Keeps room for an event while `start` runs, and for good if that succeeds.
    pub fn with_room(&self, start: impl FnOnce() -> Result<()>) -> Result<()> {
        self.room.set(self.room.get().checked_sub(1).ok_or(Errno::EAGAIN)?);
        start().inspect_err(|_| self.room.update(|room| room + 1))
    }

    pub fn finish(&self, request: &Request, result: u64, cx: &Context) {
        self.events.write(cx).push_back(Event { result, ..request.event });
        request.eventfd.as_ref().and_then(|open| open.downcast::<Counter>()).inspect(|counter| counter.signal(cx));
        self.changed.wake(0, cx);
    }

    pub fn oldest(&self, cx: &Context) -> Option<Event> {
        self.events.read(cx).front().copied()
    }

    pub fn forget_oldest(&self, cx: &Context) {
        self.events.write(cx).pop_front().inspect(|_| self.room.update(|room| room + 1));
    }

    /// Finishes the request when the file has one of these events.
    pub fn poll(self: &Rc<Self>, open: Rc<OpenFile>, wanted: Events, request: Request, cx: &Context) -> Result<()> {
        let (queue, wanted) = (Rc::downgrade(self), wanted | POLLERR | POLLHUP);
        if open.file.wait_queue().is_none() && open.file.readiness(cx) & wanted == 0 {
            return Err(Errno::EINVAL);
        }
        let poll = Rc::new_cyclic(|this| Poll { this: this.clone(), queue, open, wanted, request });
        self.polls.write(cx).insert(poll.key(), poll.clone());
        poll.open.file.wait_queue().inspect(|queue| queue.add(poll.this.clone(), cx));
        poll.check(cx);
        Ok(())
    }

    /// Returns whether the request was a poll that had yet to finish.
    pub fn cancel(&self, request: u64, cx: &Context) -> bool {
        let found = self.polls.read(cx).range((request, 0)..=(request, usize::MAX)).next().map(|(_, it)| it.clone());
        found.inspect(|poll| poll.finish(0, cx)).is_some()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.total.update(|total| total - self.asked);
    }
}

struct Poll {
    this: Weak<Poll>,
    queue: Weak<Queue>,
    open: Rc<OpenFile>,
    wanted: Events,
    request: Request,
}

impl Poll {
    fn key(&self) -> (u64, usize) {
        (self.request.event.request, self.this.as_ptr().addr())
    }

    fn check(&self, cx: &Context) {
        if let ready @ 1.. = self.open.file.readiness(cx) & self.wanted {
            self.finish(ready, cx);
        }
    }

    fn finish(&self, ready: Events, cx: &Context) {
        let Some(queue) = self.queue.upgrade() else { return };
        let removed = queue.polls.write(cx).remove(&self.key());
        removed.inspect(|_| queue.finish(&self.request, ready.into(), cx));
    }
}

impl Watcher for Poll {
    fn notify(&self, _: Events, cx: &sched::Context) {
        let this = self.this.clone();
        sched::defer(Context::of(cx), move |cx| _ = this.upgrade().inspect(|poll| poll.check(cx)));
    }
}

/// A process's queues, by the addresses that stand for them. No child inherits one.
#[derive(Default)]
pub struct Table(Lock<BTreeMap<u64, Rc<Queue>>>);

impl Table {
    pub fn insert(&self, id: u64, queue: Rc<Queue>, cx: &Context) {
        let replaced = self.0.write(cx).insert(id, queue);
        drop(replaced);
    }

    pub fn get(&self, id: u64, cx: &Context) -> Result<Rc<Queue>> {
        self.0.read(cx).get(&id).cloned().ok_or(Errno::EINVAL)
    }

    pub fn destroy(&self, id: u64, cx: &Context) -> Result<()> {
        let queue = self.0.write(cx).remove(&id).ok_or(Errno::EINVAL)?;
        queue.is_destroyed.set(true);
        queue.changed.wake(0, cx);
        Ok(())
    }

    pub fn clear(&self) {
        self.0.take();
    }
}

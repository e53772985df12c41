//! epoll. Each watched file's events put its item on a list of candidates, and a wait asks only those.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::format;
use alloc::rc::{Rc, Weak};
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::{
    EPOLLERR, EPOLLET, EPOLLEXCLUSIVE, EPOLLHUP, EPOLLIN, EPOLLONESHOT, EPOLLOUT, EPOLLWAKEUP,
};

use super::Context;
use crate::fs::file::{File, OpenFile};
use crate::platform::plain;
use crate::sched::wait::{Events, READABLE, WaitQueue, Watcher};
use crate::sched::{Lock, Parallel};
use crate::{Errno, Result, sched};

/// The bits that aren't events.
const MODES: u32 = EPOLLET | EPOLLONESHOT | EPOLLEXCLUSIVE | EPOLLWAKEUP;
const ALWAYS: Events = EPOLLERR | EPOLLHUP;
/// The longest chain of instances that watch each other, as on Linux.
const DEEPEST: usize = 5;
/// The shared mode can't take those that aren't ready off the list, and so asks them at each wait.
const MOST_CANDIDATES_IN_PARALLEL: usize = 16;

/// Linux's `struct epoll_event`.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub struct Event {
    pub events: u32,
    pub data: u64,
}
plain!(Event);

#[derive(Default)]
pub struct Epoll(Rc<Instance>);

#[derive(Default)]
struct Instance {
    /// By descriptor and open file. The item of a file that has been closed stays until the descriptor comes again.
    items: Lock<BTreeMap<(i32, usize), Rc<Item>>>,
    candidates: Lock<VecDeque<Weak<Item>>>,
    /// The items of other instances that watch this one.
    watched_by: Lock<Vec<Weak<Item>>>,
    queue: WaitQueue,
}

struct Item {
    this: Weak<Item>,
    instance: Weak<Instance>,
    file: Weak<OpenFile>,
    wanted: Cell<Event>,
    is_candidate: Cell<bool>,
}

impl Watcher for Item {
    fn notify(&self, events: Events, cx: &sched::Context) {
        let cx = Context::of(cx);
        if self.wants(events)
            && let Some(instance) = self.instance.upgrade()
        {
            self.propose(&instance, cx);
            instance.queue.wake(READABLE, cx);
        }
    }

    fn takes_alone(&self, events: Events, cx: &sched::Context) -> Option<bool> {
        let wanted = self.wanted.get().events;
        let is_awaited = || self.instance.upgrade().is_some_and(|instance| instance.queue.is_watched(cx));
        (wanted & EPOLLEXCLUSIVE != 0 && events & ALWAYS == 0).then(|| events & wanted != 0 && is_awaited())
    }

    fn is_unmoved_by(&self, events: Events, cx: &Parallel) -> bool {
        let has_heard = |instance: &Instance| self.is_candidate.get() && instance.queue.is_deserted(cx);
        !self.wants(events) || cx.upgrade(&self.instance).is_none_or(has_heard)
    }
}

impl Item {
    fn wants(&self, events: Events) -> bool {
        let wanted = self.wanted.get().events & !MODES;
        wanted != 0 && (events == 0 || events & wanted != 0)
    }

    fn propose(&self, instance: &Instance, cx: &Context) {
        if !self.is_candidate.replace(true) {
            instance.candidates.write(cx).push_back(self.this.clone());
        }
    }

    fn ready(&self, cx: &Context) -> Events {
        self.file.upgrade().map_or(0, |open| open.file.readiness(cx) & self.wanted.get().events & !MODES)
    }

    fn want(&self, event: Event, cx: &Context) {
        self.wanted.set(Event { events: event.events | ALWAYS, data: event.data });
        if self.ready(cx) != 0 {
            self.notify(0, cx);
        }
    }
}

impl Instance {
    /// The longest chain of instances from this one down, or `None` if `forbidden` is in one.
    fn depth(&self, forbidden: &Self, cx: &Context) -> Option<usize> {
        if core::ptr::eq(self, forbidden) {
            return None;
        }
        let files: Vec<_> = self.items.read(cx).values().filter_map(|item| item.file.upgrade()).collect();
        let mut inner = files.iter().filter_map(|open| open.downcast::<Epoll>());
        inner.try_fold(1, |deepest, epoll| Some(deepest.max(1 + epoll.0.depth(forbidden, cx)?)))
    }

    /// The longest chain from this one up.
    fn height(&self, cx: &Context) -> usize {
        let watchers = self.watched_by.read(cx);
        1 + watchers.iter().filter_map(|item| Some(item.upgrade()?.instance.upgrade()?.height(cx))).max().unwrap_or(0)
    }

    fn next_candidate(&self, cx: &Context) -> Option<Option<Rc<Item>>> {
        let item = self.candidates.write(cx).pop_front()?.upgrade();
        Some(item.inspect(|item| item.is_candidate.set(false)))
    }
}

fn key(descriptor: i32, open: &Rc<OpenFile>) -> (i32, usize) {
    (descriptor, Rc::as_ptr(open).addr())
}

impl Epoll {
    pub fn add(&self, descriptor: i32, open: &Rc<OpenFile>, event: Event, cx: &Context) -> Result<()> {
        let inner = open.downcast::<Epoll>();
        let exclusive = EPOLLIN | EPOLLOUT | ALWAYS | EPOLLET | EPOLLWAKEUP | EPOLLEXCLUSIVE;
        if event.events & EPOLLEXCLUSIVE != 0 && (inner.is_some() || event.events & !exclusive != 0) {
            return Err(Errno::EINVAL);
        }
        if inner.is_some_and(|inner| inner.0.depth(&self.0, cx).is_none_or(|depth| depth + self.0.height(cx) > DEEPEST))
        {
            return Err(Errno::ELOOP);
        }
        crate::memory::ensure_room_for_records(0, cx)?;
        let mut items = self.0.items.write(cx);
        items
            .extract_if((descriptor, 0)..=(descriptor, usize::MAX), |_, item| item.file.strong_count() == 0)
            .for_each(drop);
        let alloc::collections::btree_map::Entry::Vacant(entry) = items.entry(key(descriptor, open)) else {
            return Err(Errno::EEXIST);
        };
        let item = Rc::new_cyclic(|this| Item {
            this: this.clone(),
            instance: Rc::downgrade(&self.0),
            file: Rc::downgrade(open),
            wanted: Cell::new(event),
            is_candidate: Cell::new(false),
        });
        entry.insert(item.clone());
        drop(items);
        if let Some(inner) = inner {
            let mut watchers = inner.0.watched_by.write(cx);
            watchers.retain(|item| item.strong_count() > 0);
            watchers.push(item.this.clone());
        }
        if let Some(queue) = open.file.wait_queue() {
            queue.add(item.this.clone(), cx);
        }
        item.want(event, cx);
        Ok(())
    }

    pub fn modify(&self, descriptor: i32, open: &Rc<OpenFile>, event: Event, cx: &Context) -> Result<()> {
        if event.events & EPOLLEXCLUSIVE != 0 {
            return Err(Errno::EINVAL);
        }
        let item = self.0.items.read(cx).get(&key(descriptor, open)).cloned().ok_or(Errno::ENOENT)?;
        if item.wanted.get().events & EPOLLEXCLUSIVE != 0 {
            return Err(Errno::EINVAL);
        }
        item.want(event, cx);
        Ok(())
    }

    pub fn remove(&self, descriptor: i32, open: &Rc<OpenFile>, cx: &Context) -> Result<()> {
        let item = self.0.items.write(cx).remove(&key(descriptor, open)).ok_or(Errno::ENOENT)?;
        if item.is_candidate.get() {
            self.0.candidates.write(cx).retain(|other| !other.ptr_eq(&item.this));
        }
        Ok(())
    }

    /// Calls `report` with the index and the event, for up to `most` files that are ready.
    pub fn collect(
        &self,
        most: usize,
        cx: &Context,
        mut report: impl FnMut(usize, Event) -> Result<()>,
    ) -> Result<usize> {
        let mut found = 0;
        let candidates = self.0.candidates.read(cx).len();
        for item in core::iter::from_fn(|| self.0.next_candidate(cx)).take(candidates).flatten() {
            let (Event { events: wanted, data }, events) = (item.wanted.get(), item.ready(cx));
            if events == 0 {
                continue;
            }
            if let Err(error) = report(found, Event { events, data }) {
                item.propose(&self.0, cx);
                return if found == 0 { Err(error) } else { Ok(found) };
            }
            if wanted & EPOLLONESHOT != 0 {
                item.wanted.set(Event { events: wanted & MODES, data });
            } else if wanted & EPOLLET == 0 {
                // At the back, so that the others get their turn.
                item.propose(&self.0, cx);
            }
            found += 1;
            if found == most {
                break;
            }
        }
        Ok(found)
    }

    /// [`Self::collect`], if it would leave each file that is ready in its place on the list. The others stay there too.
    pub fn collect_in_parallel<'a>(&self, room: &'a mut [Event], cx: &Parallel) -> Option<&'a [Event]> {
        let (candidates, mut found) = (self.0.candidates.peek(cx), 0);
        (candidates.len() <= MOST_CANDIDATES_IN_PARALLEL).then_some(())?;
        for item in candidates.iter().filter_map(|item| cx.upgrade(item)) {
            let Event { events: wanted, data } = item.wanted.get();
            let ready = cx.upgrade(&item.file).map_or(Some(0), |open| open.file.readiness_in_parallel(cx))?;
            if let events @ 1.. = ready & wanted & !MODES {
                *room.get_mut(found).filter(|_| wanted & (EPOLLET | EPOLLONESHOT) == 0)? = Event { events, data };
                found += 1;
            }
        }
        Some(&room[..found])
    }
}

impl File for Epoll {
    fn name(&self, _: &Context) -> Vec<u8> {
        b"anon_inode:[eventpoll]".into()
    }

    fn seek(&self, _: i64, _: u32, _: &mut Context) -> Result<u64> {
        Ok(0)
    }

    fn details(&self, cx: &Context) -> String {
        let line = |(&(descriptor, _), item): (&(i32, usize), &Rc<Item>)| {
            let Event { events, data } = item.wanted.get();
            item.file.upgrade().map(|_| format!("tfd: {descriptor:8} events: {events:8x} data: {data:16x}\n"))
        };
        self.0.items.read(cx).iter().filter_map(line).collect()
    }

    fn readiness(&self, cx: &Context) -> Events {
        while let Some(item) = self.0.next_candidate(cx) {
            if let Some(item) = item.filter(|item| item.ready(cx) != 0) {
                item.is_candidate.set(true);
                self.0.candidates.write(cx).push_front(item.this.clone());
                return READABLE;
            }
        }
        0
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.0.queue)
    }
}

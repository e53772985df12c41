//! What tasks wait for: queued block requests, frames and deadlines.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;
use core::task::{Poll, Waker};
use core::time::Duration;

use solo5_abi::nabla::{BlockCompletion, BlockRequest, QUEUE_DEPTH, status};

use crate::one_thread::OneThread;
use crate::{Result, check, sys, time};

static REACTOR: OneThread<Reactor> = OneThread::new(Reactor {
    requests: Requests { slots: Vec::new(), free: Vec::new() },
    queues: BTreeMap::new(),
    readers: Vec::new(),
    sleepers: BTreeMap::new(),
    last_timer: 0,
});

struct Reactor {
    requests: Requests,
    /// By handle.
    queues: BTreeMap<u64, Queue>,
    /// Handles of network devices, and who waits for a frame on each.
    readers: Vec<(u64, Waker)>,
    sleepers: BTreeMap<(Duration, u64), Waker>,
    last_timer: u64,
}

/// Submits and collects, and adds whoever can go on to `woken`. If nobody can and `may_sleep`, it sleeps first.
pub fn turn(may_sleep: bool, woken: &mut Vec<Waker>) {
    REACTOR.with(|reactor| {
        reactor.exchange_requests(woken);
        if may_sleep && woken.is_empty() {
            reactor.wake_readers(reactor.sleepers.keys().next().map(|(deadline, _)| *deadline), woken);
        } else if !reactor.readers.is_empty() {
            // Busy tasks must not starve those that wait for frames.
            reactor.wake_readers(Some(Duration::ZERO), woken);
        }
        reactor.wake_sleepers(woken);
    });
}

pub fn wake_when_readable(handle: u64, waker: &Waker) {
    REACTOR.with(|reactor| {
        if !reactor.readers.iter().any(|(other, waiting)| *other == handle && waiting.will_wake(waker)) {
            reactor.readers.push((handle, waker.clone()));
        }
    });
}

impl Reactor {
    fn exchange_requests(&mut self, woken: &mut Vec<Waker>) {
        for (&handle, queue) in &mut self.queues {
            queue.collect(handle, &mut self.requests, woken);
            queue.submit(handle, &mut self.requests, woken);
        }
    }

    fn wake_readers(&mut self, deadline: Option<Duration>, woken: &mut Vec<Waker>) {
        let ready = time::ready_devices(deadline);
        woken.extend(self.readers.extract_if(.., |(handle, _)| ready & 1 << *handle != 0).map(|(_, waker)| waker));
    }

    fn wake_sleepers(&mut self, woken: &mut Vec<Waker>) {
        while let Some(first) = self.sleepers.first_entry().filter(|first| first.key().0 <= time::monotonic()) {
            woken.push(first.remove());
        }
    }
}

/// One block device.
#[derive(Default)]
struct Queue {
    unsent: VecDeque<BlockRequest>,
    in_flight: usize,
}

impl Queue {
    fn submit(&mut self, handle: u64, requests: &mut Requests, woken: &mut Vec<Waker>) {
        while !self.unsent.is_empty() {
            let batch = self.unsent.as_slices().0;
            let mut taken = 0;
            // SAFETY: each buffer belongs to a slot of `requests`, which keeps it, untouched, until `finish`.
            let result = unsafe { sys::solo5_block_submit(handle, batch.as_ptr(), batch.len(), &mut taken) };
            self.unsent.drain(..taken);
            self.in_flight += taken;
            match u64::from(result) {
                status::OK => {}
                status::AGAIN => return,
                _ => woken.extend(self.unsent.pop_front().and_then(|bad| requests.finish(bad.tag, check(result)))),
            }
        }
    }

    fn collect(&mut self, handle: u64, requests: &mut Requests, woken: &mut Vec<Waker>) {
        if self.in_flight == 0 {
            return;
        }
        let mut completions = [BlockCompletion::default(); QUEUE_DEPTH];
        let mut count = 0;
        // SAFETY: the array is writable for its length.
        let result = unsafe { sys::solo5_block_collect(handle, completions.as_mut_ptr(), QUEUE_DEPTH, &mut count) };
        check(result).expect("the tender won't hand completions over");
        self.in_flight -= count;
        woken.extend(completions[..count].iter().filter_map(|done| requests.finish(done.tag, check(done.status))));
    }
}

/// Every outstanding request. Its index is its tag.
struct Requests {
    slots: Vec<Slot>,
    free: Vec<usize>,
}

#[derive(Default)]
struct Slot {
    buffer: Vec<u8>,
    state: State,
}

#[derive(Default)]
enum State {
    /// Nobody holds a ticket for it.
    #[default]
    Unowned,
    Running(Option<Waker>),
    Finished(Result<()>),
}

impl Requests {
    fn add(&mut self, buffer: Vec<u8>) -> usize {
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() - 1
        });
        self.slots[index] = Slot { buffer, state: State::Running(None) };
        index
    }

    fn remove(&mut self, index: usize) -> Vec<u8> {
        self.free.push(index);
        core::mem::take(&mut self.slots[index]).buffer
    }

    fn finish(&mut self, tag: u64, result: Result<()>) -> Option<Waker> {
        let index = usize::try_from(tag).expect("a tag is an index");
        if let State::Running(waker) = core::mem::replace(&mut self.slots[index].state, State::Finished(result)) {
            return waker;
        }
        self.remove(index);
        None
    }
}

/// The right to one request's result; empty once that has been taken.
pub struct Ticket(Option<usize>);

impl Ticket {
    pub fn new(handle: u64, operation: u32, offset: u64, length: u64, mut buffer: Vec<u8>) -> Self {
        REACTOR.with(|reactor| {
            let address = buffer.as_mut_ptr() as u64;
            let index = reactor.requests.add(buffer);
            let request = BlockRequest { tag: index as u64, offset, buffer: address, length, operation, reserved: 0 };
            reactor.queues.entry(handle).or_default().unsent.push_back(request);
            Self(Some(index))
        })
    }

    pub fn poll(&mut self, waker: &Waker) -> Poll<(Result<()>, Vec<u8>)> {
        let index = self.0.expect("a request was polled after it had finished");
        REACTOR.with(|reactor| match &mut reactor.requests.slots[index].state {
            &mut State::Finished(result) => {
                self.0 = None;
                Poll::Ready((result, reactor.requests.remove(index)))
            }
            state => {
                *state = State::Running(Some(waker.clone()));
                Poll::Pending
            }
        })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let Some(index) = self.0 else { return };
        REACTOR.with(|reactor| {
            if let State::Finished(_) = core::mem::take(&mut reactor.requests.slots[index].state) {
                reactor.requests.remove(index);
            }
        });
    }
}

/// A deadline, and a number that sets it apart from equal ones.
pub struct Timer((Duration, u64));

impl Timer {
    pub fn new(deadline: Duration) -> Self {
        REACTOR.with(|reactor| {
            reactor.last_timer += 1;
            Self((deadline, reactor.last_timer))
        })
    }

    pub fn poll(&self, waker: &Waker) -> Poll<()> {
        if self.0.0 <= time::monotonic() {
            return Poll::Ready(());
        }
        REACTOR.with(|reactor| reactor.sleepers.insert(self.0, waker.clone()));
        Poll::Pending
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        REACTOR.with(|reactor| reactor.sleepers.remove(&self.0));
    }
}

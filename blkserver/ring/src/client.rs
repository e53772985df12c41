//! The tender's end: queued requests, and sleeping. [`crate::waiting`] adds the calls that wait.

use core::sync::atomic::Ordering::Relaxed;

use solo5_abi::nabla::{BlockCompletion, BlockRequest, MAX_QUEUED_LENGTH, QUEUE_DEPTH, operation, status};

use crate::cache;
use crate::layout::{ALLOCATE, Control, DATA_START, PAGE, SLOTS, Stamp};
use crate::pace::{self, Pacer};
use crate::pages::Pages;
use crate::waiting::Lanes;

/// How many completions are copied out at a time. If the caller had to wait for all of a deep queue's, the server would
/// run out of work meanwhile.
const REAP: usize = 16;

/// The system calls that a [`Client`] needs.
pub trait Doorbell {
    /// Writes the number 1, as 8 bytes, to the kick descriptor.
    fn kick(&self);
    /// Does one blocking read of the wake descriptor, into 64 bytes or so that it throws away. False at end-of-file
    /// and for any error but `EINTR`.
    fn wait(&self) -> bool;
    /// Whether [`wait`](Self::wait) would return at once: a poll of the wake descriptor with a time-out of zero.
    fn is_ringing(&self) -> bool;
}

/// The private record of a request in the ring.
#[derive(Clone, Copy)]
pub(crate) struct Job {
    /// The caller's tag, or the number of the lane.
    pub tag: u64,
    pub offset: u64,
    pub length: u64,
    pub buffer: u64,
    pub page: usize,
    pub operation: u32,
    pub queued: bool,
}

/// One device. All zeroes is a valid value, on which only [`attach`](Self::attach) may be called.
///
/// Statuses are those of [`solo5_abi::nabla::status`]. What `attach` writes comes first, to keep it to one page.
#[repr(C)]
pub struct Client {
    ring: *mut u8,
    pub(crate) capacity: u64,
    gone: bool,
    next_slot: u8,
    last_sequence: u64,
    /// Queued requests between submission and collection.
    queued: usize,
    in_flight_count: usize,
    finished_start: usize,
    finished_count: usize,
    fruitless_collects: u32,
    wait_started: u64,
    pacer: Pacer,
    pub(crate) lanes: Lanes,
    pages: Pages,
    /// The slots in use, oldest first.
    in_flight: [u8; SLOTS],
    /// The sequence number in each slot; 0 for a free one.
    sequences: [u64; SLOTS],
    finished: [BlockCompletion; QUEUE_DEPTH],
    jobs: [Job; SLOTS],
}

impl Client {
    /// A client without a ring.
    // SAFETY: every field is a number, a bool or a raw pointer.
    pub const DETACHED: Self = unsafe { core::mem::zeroed() };

    /// False if the ring is of another version.
    ///
    /// # Safety
    /// `ring` is a page-aligned mapping of [`RING_SIZE`](crate::RING_SIZE) bytes that no client has used before and
    /// that outlives `self`.
    #[must_use]
    pub unsafe fn attach(&mut self, ring: *mut u8, capacity: u64) -> bool {
        self.ring = ring;
        self.capacity = capacity;
        self.control().is_this_version()
    }

    /// Goes on from where a client that has died left off. False while the server has yet to answer that client.
    ///
    /// # Safety
    /// As for [`attach`](Self::attach), but for that earlier client.
    #[must_use]
    pub unsafe fn take_over(&mut self, ring: *mut u8, capacity: u64) -> bool {
        (self.ring, self.capacity) = (ring, capacity);
        let newest = self.control().newest();
        (self.last_sequence, self.next_slot) = (newest.sequence(), newest.byte());
        !self.control().has_pending()
    }

    /// Queues one request: `OK`, `AGAIN` when the queue is full, or `INVALID`. Call [`notify`](Self::notify) after a
    /// batch. Once the server is gone, requests are still taken, and complete as `FAILED`.
    ///
    /// # Safety
    /// The buffer of a read or write is valid for its length until the request has been collected.
    pub unsafe fn submit(&mut self, request: &BlockRequest) -> u64 {
        let &BlockRequest { tag, offset, buffer, length, operation, reserved } = request;
        let moves_bytes = matches!(operation, operation::READ | operation::WRITE);
        if reserved != 0 || operation > operation::PING || moves_bytes && !(1..=MAX_QUEUED_LENGTH).contains(&length) {
            return status::INVALID;
        }
        if self.queued == QUEUE_DEPTH {
            return status::AGAIN;
        }
        let mut page = 0;
        if moves_bytes {
            let Some(start) = self.pages.take(to_usize(length).div_ceil(PAGE)) else { return status::AGAIN };
            page = start;
        }
        if operation == operation::WRITE {
            // SAFETY: the caller vouches for the buffer, and the pages were just taken for this length.
            unsafe { cache::copy(buffer as *const u8, self.data(page), to_usize(length)) };
        }
        self.queued += 1;
        self.publish(Job { tag, offset, length, buffer, page, operation, queued: true });
        status::OK
    }

    /// Wakes the server if it sleeps.
    pub fn notify(&mut self, doorbell: &impl Doorbell) {
        if self.control().server.needs_waking() {
            doorbell.kick();
        }
    }

    /// Hands up to `room` completions to `store`, each with its index, and returns their number. Never waits.
    pub fn collect(
        &mut self,
        doorbell: &impl Doorbell,
        room: usize,
        mut store: impl FnMut(usize, BlockCompletion),
    ) -> usize {
        if !self.is_ready() && self.is_pending() {
            // A caller that never sleeps must still learn that the server is gone.
            self.fruitless_collects = self.fruitless_collects.wrapping_add(1);
            if self.fruitless_collects.is_multiple_of(4096) && doorbell.is_ringing() {
                self.gone |= !doorbell.wait();
            }
        }
        let count = room.min(self.finished_count);
        for index in 0..count {
            store(index, self.finished[(self.finished_start + index) % QUEUE_DEPTH]);
        }
        self.finished_start = (self.finished_start + count) % QUEUE_DEPTH;
        self.finished_count -= count;
        self.queued -= count;
        count
    }

    /// Whether a queued request can be collected.
    pub fn is_ready(&mut self) -> bool {
        if self.finished_count == 0 {
            self.reap();
        }
        self.finished_count != 0
    }

    /// Whether any queued request is still to be collected. If none is, leave the device out of a poll.
    pub fn is_pending(&self) -> bool {
        self.queued != 0
    }

    /// Spins until [`is_ready`](Self::is_ready), for as long as that has paid lately and at most `nanoseconds`.
    pub fn spin(&mut self, nanoseconds: u64) -> bool {
        // A discard is slow, and the file server keeps one until it has news.
        let is_quick = |index: &u8| self.jobs[usize::from(*index)].operation != operation::DISCARD;
        // No time-stamp counter is slower than a cycle a nanosecond.
        self.in_flight.iter().take(self.in_flight_count).any(is_quick) && self.spin_until(nanoseconds, Self::is_ready)
    }

    /// Asks to be woken through the wake descriptor. False if a request is ready, and the caller must not sleep.
    /// Either way, [`disarm`](Self::disarm) follows.
    pub fn arm(&mut self) -> bool {
        self.control().client.announce_sleep();
        !self.is_ready()
    }

    /// Ends a sleep. `rang` says that the poll reported any event on the wake descriptor.
    pub fn disarm(&mut self, doorbell: &impl Doorbell, rang: bool) {
        self.control().client.announce_waking();
        if rang {
            self.gone |= !doorbell.wait();
            self.pacer.slept(pace::now().wrapping_sub(self.wait_started));
        }
    }

    /// Blocks until `done`, which must come true once nothing is in flight.
    pub(crate) fn wait_until(&mut self, doorbell: &impl Doorbell, done: impl Fn(&Self) -> bool) {
        let check = |client: &mut Self| {
            while client.reap() {}
            done(client)
        };
        if done(self) || self.spin_until(u64::MAX, check) {
            return;
        }
        loop {
            self.control().client.announce_sleep();
            if check(self) {
                break;
            }
            self.gone |= !doorbell.wait();
            if check(self) {
                break;
            }
        }
        self.control().client.announce_waking();
        self.pacer.slept(pace::now().wrapping_sub(self.wait_started));
    }

    fn spin_until(&mut self, limit: u64, check: impl Fn(&mut Self) -> bool) -> bool {
        let mut now = pace::now();
        self.wait_started = now;
        let crowded = self.control().client.shares_processor_with(&self.control().server);
        let budget = if crowded { 0 } else { self.pacer.budget(now).min(limit) };
        while !check(self) {
            if now.wrapping_sub(self.wait_started) >= budget {
                return false;
            }
            core::hint::spin_loop();
            let before = core::mem::replace(&mut now, pace::now());
            self.pacer.turned(before, now);
        }
        true
    }

    pub(crate) fn publish(&mut self, job: Job) {
        let index = self.next_slot;
        self.last_sequence += 1;
        self.sequences[usize::from(index)] = self.last_sequence;
        self.jobs[usize::from(index)] = job;
        self.in_flight[self.in_flight_count % SLOTS] = index;
        self.in_flight_count += 1;
        // There are more slots than requests. Stepping over a slow request keeps it from holding up the others.
        while self.sequences[usize::from(self.next_slot)] != 0 {
            self.next_slot = self.next_slot.wrapping_add(1);
        }
        let slot = self.control().slot(index);
        slot.offset.store(job.offset, Relaxed);
        slot.length.store(job.length, Relaxed);
        slot.operation.store(job.operation, Relaxed);
        slot.page.store(u32::try_from(job.page).unwrap_or(u32::MAX), Relaxed);
        Stamp::new(self.last_sequence, self.next_slot).publish(&slot.request);
    }

    /// Moves what the server has completed out of the ring. True if there may be more.
    fn reap(&mut self) -> bool {
        let (mut ended, mut count, mut kept) = ([(0, 0); REAP], 0, 0);
        for position in 0..self.in_flight_count {
            let index = self.in_flight[position % SLOTS];
            if let Some(entry) = ended.get_mut(count)
                && let Some(reply) = self.reply(index)
            {
                let job = &self.jobs[usize::from(index)];
                if job.operation == operation::READ {
                    cache::will_read(self.data(job.page), to_usize(job.length));
                }
                *entry = (index, reply);
                count += 1;
            } else {
                self.in_flight[kept % SLOTS] = index;
                kept += 1;
            }
        }
        self.in_flight_count = kept;
        ended.into_iter().take(count).for_each(|(index, reply)| self.retire(index, reply));
        count == REAP
    }

    fn reply(&self, index: u8) -> Option<u8> {
        let reply = Stamp::load(&self.control().slot(index).reply);
        if reply.sequence() == self.sequences[usize::from(index)] {
            Some(reply.byte())
        } else {
            self.gone.then_some(u8::MAX)
        }
    }

    fn retire(&mut self, index: u8, reply: u8) {
        let job = self.jobs[usize::from(index)];
        self.sequences[usize::from(index)] = 0;
        let status = match u64::from(reply) {
            known @ (status::OK | status::INVALID) => known,
            status::AGAIN if job.operation == ALLOCATE => status::AGAIN,
            _ => status::FAILED,
        };
        if matches!(job.operation, operation::WRITE | operation::DISCARD) {
            self.lanes.forget(job.offset, job.length);
        } else if job.operation == operation::PING {
            // For a disk that another guest has written to.
            self.lanes.forget(0, u64::MAX);
        }
        if !job.queued {
            return self.lanes.finish(to_usize(job.tag), status);
        }
        if job.operation == operation::READ && status == status::OK {
            // SAFETY: the caller of `submit` vouched for the buffer, and the pages were taken for this length.
            unsafe { cache::copy(self.data(job.page), job.buffer as *mut u8, to_usize(job.length)) };
        }
        if matches!(job.operation, operation::READ | operation::WRITE) {
            self.pages.give_back(job.page, to_usize(job.length).div_ceil(PAGE));
        }
        self.finished[(self.finished_start + self.finished_count) % QUEUE_DEPTH] =
            BlockCompletion { tag: job.tag, status: u32::try_from(status).unwrap_or(u32::MAX), reserved: 0 };
        self.finished_count += 1;
    }

    fn control(&self) -> &Control {
        // SAFETY: `attach` was promised a ring, and `Control` holds only atomics.
        unsafe { &*self.ring.cast() }
    }

    pub(crate) fn data(&self, page: usize) -> *mut u8 {
        self.ring.wrapping_add(DATA_START + page * PAGE)
    }
}

#[expect(clippy::cast_possible_truncation, reason = "x86-64 only")]
pub(crate) fn to_usize(value: u64) -> usize {
    value as usize
}

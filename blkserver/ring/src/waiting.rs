//! The calls that wait, and read-ahead. They have lanes of their own in the data area, so a full queue can't stop them.

use solo5_abi::nabla::{operation, status};

use crate::cache;
use crate::client::{Client, Doorbell, Job, to_usize};
use crate::layout::{ALLOCATE, LANE_PAGES, LANES, PAGE, QUEUE_PAGES};

const LANE_SIZE: u64 = (LANE_PAGES * PAGE) as u64;
/// Lanes 0 and 1 take turns in a long transfer, so that one is copied while the server works on the other.
const TRANSFER: usize = 0;
/// These take turns in the same way for read-ahead.
const AHEAD: [usize; 2] = [2, 3];

#[derive(Clone, Copy)]
struct Lane {
    offset: u64,
    /// 0 once the lane's bytes are of no use.
    length: u64,
    status: u64,
    busy: bool,
}

pub(crate) struct Lanes {
    lanes: [Lane; LANES],
    /// Where the last read ended, and how many bytes of reads have each begun where the one before ended.
    run_end: u64,
    run_length: u64,
}

impl Lanes {
    pub fn finish(&mut self, lane: usize, status: u64) {
        let lane = &mut self.lanes[lane % LANES];
        lane.busy = false;
        lane.status = status;
    }

    /// Drops what was read ahead of a range that has changed.
    pub fn forget(&mut self, offset: u64, length: u64) {
        for lane in AHEAD {
            let lane = &mut self.lanes[lane];
            if offset < lane.offset + lane.length && lane.offset < offset.saturating_add(length) {
                lane.length = 0;
                self.run_length = 0;
            }
        }
    }

    fn get(&self, lane: usize) -> Lane {
        self.lanes[lane % LANES]
    }

    fn holding(&self, offset: u64) -> Option<usize> {
        AHEAD.into_iter().find(|&lane| offset.wrapping_sub(self.get(lane).offset) < self.get(lane).length)
    }
}

impl Client {
    /// Reads whole sectors, which the caller has checked to lie on the device.
    ///
    /// # Safety
    /// `buffer` is valid for writes of `length` bytes.
    pub unsafe fn read(&mut self, doorbell: &impl Doorbell, offset: u64, buffer: *mut u8, length: u64) -> u64 {
        self.lanes.run_length = if offset == self.lanes.run_end { self.lanes.run_length + length } else { 0 };
        self.lanes.run_end = offset + length;
        let mut done = 0;
        while done < length {
            let Some(index) = self.lanes.holding(offset + done) else { break };
            let outcome = self.settle(doorbell, index);
            let lane = self.lanes.get(index);
            if outcome != status::OK || lane.length == 0 {
                // The fault may lie in a sector that nobody asked for.
                self.lanes.forget(lane.offset, lane.length);
                break;
            }
            let skip = offset + done - lane.offset;
            let count = (lane.length - skip).min(length - done);
            // SAFETY: `skip + count` is within the lane, and `done + count` within the buffer.
            unsafe {
                cache::copy(self.lane(index).add(to_usize(skip)), buffer.add(to_usize(done)), to_usize(count));
            }
            done += count;
        }
        let mut outcome = status::OK;
        if done < length {
            // SAFETY: this is the rest of the caller's buffer.
            outcome = unsafe {
                self.transfer(doorbell, operation::READ, offset + done, buffer.add(to_usize(done)), length - done)
            };
        }
        if self.lanes.run_length >= 2 * length {
            self.read_ahead(doorbell);
        }
        outcome
    }

    /// Writes whole sectors, which the caller has checked to lie on the device.
    ///
    /// # Safety
    /// `buffer` is valid for reads of `length` bytes.
    pub unsafe fn write(&mut self, doorbell: &impl Doorbell, offset: u64, buffer: *const u8, length: u64) -> u64 {
        // SAFETY: a write only reads the buffer.
        unsafe { self.transfer(doorbell, operation::WRITE, offset, buffer.cast_mut(), length) }
    }

    /// Makes every completed write survive a power cut.
    pub fn flush(&mut self, doorbell: &impl Doorbell) -> u64 {
        self.start(doorbell, TRANSFER, operation::FLUSH, 0, 0);
        self.settle(doorbell, TRANSFER)
    }

    /// Sets room aside for whole sectors, and leaves their bytes as they are. `AGAIN` if the host has none.
    pub fn allocate(&mut self, doorbell: &impl Doorbell, offset: u64, length: u64) -> u64 {
        self.start(doorbell, TRANSFER, ALLOCATE, offset, length);
        self.settle(doorbell, TRANSFER)
    }

    /// Keeps one lane under the reader and the other ahead of it. Lengths grow with the run, in whole sectors.
    fn read_ahead(&mut self, doorbell: &impl Doorbell) {
        let mut from = self.lanes.run_end;
        let current = self.lanes.holding(from);
        if let Some(lane) = current {
            from = self.lanes.get(lane).offset + self.lanes.get(lane).length;
        }
        if from >= self.capacity || self.lanes.holding(from).is_some() {
            return;
        }
        if let Some(lane) = AHEAD.into_iter().find(|&lane| Some(lane) != current && !self.lanes.get(lane).busy) {
            let length = self.lanes.run_length.saturating_mul(2).min(LANE_SIZE).min(self.capacity - from);
            self.start(doorbell, lane, operation::READ, from, length);
        }
    }

    /// # Safety
    /// `buffer` is valid for `length` bytes, in the direction of `operation`.
    unsafe fn transfer(
        &mut self,
        doorbell: &impl Doorbell,
        operation: u32,
        offset: u64,
        buffer: *mut u8,
        length: u64,
    ) -> u64 {
        let part = |number: u64| {
            let start = number * LANE_SIZE;
            (TRANSFER + to_usize(number % 2), start, LANE_SIZE.min(length - start))
        };
        let mut parts = length.div_ceil(LANE_SIZE);
        let (mut started, mut settled, mut outcome) = (0, 0, status::OK);
        while settled < parts {
            if started < parts && started < settled + 2 {
                let (lane, start, count) = part(started);
                if operation == operation::WRITE {
                    // SAFETY: a part fits a lane and lies within the buffer.
                    unsafe { cache::copy(buffer.add(to_usize(start)), self.lane(lane), to_usize(count)) };
                }
                self.start(doorbell, lane, operation, offset + start, count);
                started += 1;
                continue;
            }
            let (lane, start, count) = part(settled);
            match self.settle(doorbell, lane) {
                // SAFETY: as above.
                status::OK if operation == operation::READ => unsafe {
                    cache::copy(self.lane(lane), buffer.add(to_usize(start)), to_usize(count));
                },
                status::OK => {}
                failure => (outcome, parts) = (failure, started),
            }
            settled += 1;
        }
        outcome
    }

    fn start(&mut self, doorbell: &impl Doorbell, lane: usize, operation: u32, offset: u64, length: u64) {
        self.lanes.lanes[lane % LANES] = Lane { offset, length, status: status::FAILED, busy: true };
        let page = first_page(lane);
        self.publish(Job { tag: lane as u64, offset, length, buffer: 0, page, operation, queued: false });
        self.notify(doorbell);
    }

    fn settle(&mut self, doorbell: &impl Doorbell, lane: usize) -> u64 {
        self.wait_until(doorbell, |client| !client.lanes.get(lane).busy);
        self.lanes.get(lane).status
    }

    fn lane(&self, lane: usize) -> *mut u8 {
        self.data(first_page(lane))
    }
}

fn first_page(lane: usize) -> usize {
    QUEUE_PAGES + lane * LANE_PAGES
}

//! Requests on their way to the disk. Reads go at once. A flush waits for every write before it, and holds up every
//! write after it, so whoever queues a write may take all before the last flush to be durable.
//! A discard keeps its place in the order as a flush does.

use alloc::collections::VecDeque;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::Range;

use libos_dirty::{Entry, Table};
use solo5_abi::nabla::operation::{DISCARD, FLUSH, READ, WRITE};
use solo5_abi::nabla::{QUEUE_DEPTH, status};

use crate::unsaved::Unsaved;
use crate::{BLOCK, BLOCK_BYTES, BlockCompletion, BlockRequest, Host, low32};

const MAX_REQUEST: usize = 256 << 10;

/// Counts requests, from 1.
pub type Ticket = u64;

pub struct Job {
    pub request: BlockRequest,
    /// Keeps the request's bytes alive.
    pub buffer: Option<Rc<[u8]>>,
    /// For a read: whatever its owner wants back.
    pub note: u16,
}

impl Job {
    fn must_wait_for(&self, earlier: &Job) -> bool {
        let (this, other) = (&self.request, &earlier.request);
        match (this.operation, other.operation) {
            (READ, _) | (_, READ) => false,
            (DISCARD, DISCARD) => false,
            (WRITE, WRITE) => this.offset < other.offset + other.length && other.offset < this.offset + this.length,
            _ => true,
        }
    }
}

struct Listed {
    ticket: Ticket,
    buffer: Option<Rc<[u8]>>,
    _entry: Entry,
}

pub struct Queue {
    pub host: Rc<dyn Host>,
    pub table: Table,
    /// The writes and flushes that aren't done, as the table has them.
    listed: VecDeque<Listed>,
    reads: VecDeque<Job>,
    changes: VecDeque<Job>,
    /// In the order of submission.
    running: Vec<Job>,
    last: Ticket,
    /// Every write and flush up to this one has ended.
    done: Ticket,
    last_write: Ticket,
    pub last_flush: Ticket,
    pub last_discard: Ticket,
    /// The bytes of the reads, and of the writes, that haven't ended.
    pub reading: u64,
    pub writing: u64,
    /// After a failed write or flush the disk's state is unknown, and no other is sent. Nor is the table published.
    pub failed: bool,
    /// The table has gone to another queue.
    has_successor: bool,
}

impl Queue {
    pub fn new(host: Rc<dyn Host>) -> Self {
        Self::with(host.dirty_table(), host)
    }

    /// A new one for the same disk and table. This one is idle, and isn't used again.
    pub fn successor(&mut self) -> Self {
        self.has_successor = true;
        Self::with(self.table.clone(), self.host.clone())
    }

    fn with(table: Table, host: Rc<dyn Host>) -> Self {
        let (listed, reads, changes, running) = Default::default();
        Self {
            table,
            host,
            listed,
            reads,
            changes,
            running,
            last: 0,
            done: 0,
            last_write: 0,
            last_flush: 0,
            last_discard: 0,
            reading: 0,
            writing: 0,
            failed: false,
            has_successor: false,
        }
    }

    fn request(&mut self, operation: u32, block: u64, bytes: *const [u8]) -> BlockRequest {
        self.last += 1;
        let (buffer, length) = (bytes.cast::<u8>() as u64, bytes.len() as u64);
        BlockRequest { tag: self.last, offset: block * BLOCK_BYTES, buffer, length, operation, reserved: 0 }
    }

    /// Nobody else has `buffer`.
    pub fn read(&mut self, block: u64, mut buffer: Rc<[u8]>, range: Range<usize>, note: u16) {
        let request = self.request(READ, block, &raw mut Rc::make_mut(&mut buffer)[range]);
        self.reading += request.length;
        self.reads.push_back(Job { request, buffer: Some(buffer), note });
    }

    pub fn write(&mut self, block: u64, buffer: &Rc<[u8]>, range: Range<usize>) -> Ticket {
        for (block, bytes) in (block..).step_by(MAX_REQUEST / BLOCK).zip(buffer[range].chunks(MAX_REQUEST)) {
            let request = self.request(WRITE, block, bytes);
            self.writing += request.length;
            self.change(request, self.table.offset_of(bytes), Some(buffer.clone()));
        }
        self.last_write = self.last;
        self.last
    }

    /// Returns the ticket after which all that has been queued is durable.
    pub fn flush(&mut self) -> Ticket {
        if self.last_write > self.last_flush { self.flush_anyway() } else { self.last_flush }
    }

    /// For writes that this queue didn't make.
    pub fn flush_anyway(&mut self) -> Ticket {
        let request = self.request(FLUSH, 0, &[]);
        self.change(request, 0, None);
        self.last_flush = self.last;
        self.last
    }

    fn change(&mut self, request: BlockRequest, at: u64, buffer: Option<Rc<[u8]>>) {
        let BlockRequest { tag: ticket, offset, length, .. } = request;
        let _entry = self.table.add(Unsaved::Request { ticket, offset, at, length: low32(length) }.encode());
        self.listed.push_back(Listed { ticket, buffer: buffer.clone(), _entry });
        self.changes.push_back(Job { request, buffer, note: 0 });
    }

    pub fn discard(&mut self, blocks: Range<u64>) {
        let length = (blocks.end - blocks.start) * BLOCK_BYTES;
        let request = BlockRequest { length, ..self.request(DISCARD, blocks.start, &[]) };
        self.changes.push_back(Job { request, buffer: None, note: 0 });
        self.last_discard = self.last;
    }

    pub fn is_discarding(&self) -> bool {
        !self.is_done(self.last_discard)
    }

    pub fn is_done(&self, ticket: Ticket) -> bool {
        ticket <= self.done
    }

    /// Whether a write or a flush is yet to be done, or has failed.
    pub fn has_changes(&self) -> bool {
        !self.listed.is_empty()
    }

    pub fn is_busy(&self) -> bool {
        !self.running.is_empty()
    }

    /// Takes in what has ended. `on_read` gets each read, and whether it succeeded.
    pub fn collect(&mut self, mut on_read: impl FnMut(Job, bool)) {
        let mut completions = [BlockCompletion::default(); 32];
        while self.is_busy() {
            let count = self.host.collect(&mut completions);
            for completion in &completions[..count] {
                if let Some(at) = self.running.iter().position(|job| job.request.tag == completion.tag) {
                    let job = self.running.remove(at);
                    self.end(job, u64::from(completion.status) == status::OK, &mut on_read);
                }
            }
            if count < completions.len() {
                break;
            }
        }
        self.count_done();
        let done = self.listed.partition_point(|it| it.ticket <= self.done);
        self.listed.drain(..done).filter_map(|it| it.buffer).for_each(|buffer| self.table.keep(buffer));
    }

    fn count_done(&mut self) {
        if !self.failed {
            let oldest = self.running.iter().find(|job| job.request.operation != READ).or(self.changes.front());
            self.done = oldest.map_or(self.last, |job| job.request.tag - 1);
        }
    }

    fn end(&mut self, job: Job, succeeded: bool, on_read: &mut impl FnMut(Job, bool)) {
        self.host.wake();
        match job.request.operation {
            READ => {
                self.reading -= job.request.length;
                on_read(job, succeeded);
            }
            // Nothing depends on it.
            DISCARD => {}
            _ => {
                self.writing -= job.request.length;
                self.failed |= !succeeded;
            }
        }
    }

    /// Gives the disk what it can. `on_read` gets each read that is refused.
    pub fn submit(&mut self, mut on_read: impl FnMut(Job, bool)) {
        let before = self.running.len();
        while self.running.len() < QUEUE_DEPTH {
            let may_start = |job: &Job| !self.failed && !self.running.iter().any(|other| job.must_wait_for(other));
            match self.reads.pop_front() {
                Some(job) => self.running.push(job),
                None if self.changes.front().is_some_and(may_start) => self.running.extend(self.changes.pop_front()),
                None => break,
            }
        }
        if self.running.len() == before {
            return;
        }
        let requests: Vec<_> = self.running[before..].iter().map(|job| job.request).collect();
        // SAFETY: a job holds its buffer until it is collected. A buffer with two owners is copied before it is changed.
        let taken = unsafe { self.host.submit(&requests) };
        // A disk that takes nothing while it has nothing to do never will.
        let is_refusal = taken.is_err() || (taken == Ok(0) && before == 0);
        for job in self.running.split_off(before + taken.unwrap_or(0)).into_iter().rev() {
            match job.request.operation {
                _ if is_refusal => self.end(job, false, &mut on_read),
                READ => self.reads.push_front(job),
                _ => self.changes.push_front(job),
            }
        }
        self.count_done();
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if !self.has_successor {
            self.table.withdraw();
        }
        // The disk may still use these buffers.
        self.running.drain(..).for_each(core::mem::forget);
    }
}

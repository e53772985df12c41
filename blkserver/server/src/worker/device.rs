//! Turns requests into operations on files and devices, and sees each through to its end.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::ptr::null_mut;
use std::rc::Rc;

use rustix::io::Errno;

use super::tenant::Work;
use crate::extents::Extents;
use crate::ledger::{Action, CurrentRequest};
use crate::orders::{Medium, Traits};

/// Operations for each `io_submit`. More would keep the first from starting, and finished ones from being answered.
pub const BATCH: usize = 4;
/// Reads and writes in flight, for all tenants. Beyond these, `io_submit` could block and hold up everybody.
pub const MOST_OPERATIONS: u16 = 128;
const MOST_BYTES: u64 = 8 << 20;
/// A long discard goes in steps, so that other tenants' get their turns.
const DISCARD_STEP: u64 = 64 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub tag: usize,
    pub disk: RawFd,
    pub cached: bool,
    pub action: Action,
    pub offset: u64,
    pub length: u64,
    pub data: *mut u8,
}

pub struct Finished {
    pub tag: usize,
    /// The bytes done, which may be fewer than were asked for.
    pub result: Result<u64, Errno>,
}

/// The kernel, or a simulation of it.
pub trait Io {
    /// Starts at least the first, and says how many. An error is the first's own.
    ///
    /// # Safety
    /// Each buffer stays valid, and each disk open, until the operation has been reaped.
    unsafe fn submit(&mut self, operations: &[Operation]) -> Result<usize, Errno>;
    /// Never waits.
    fn reap(&mut self, finished: &mut Vec<Finished>);
}

/// A tenant's part of a disk.
pub struct Route {
    pub tenant: u64,
    /// The tenant's place in the engine.
    pub place: usize,
    pub disk: Traits,
    file: RawFd,
    extents: Extents,
}

pub struct Job {
    pub route: Rc<Route>,
    pub work: Work,
    done: u64,
}

pub enum Event {
    Ended(Job, Result<(), Errno>),
    /// Precedes the end of the flushes that it concerns.
    FlushFailed {
        disk: u64,
    },
}

struct Disk {
    file: OwnedFd,
    routes: usize,
    flush_failed: bool,
    /// The flushes that the running sync answers. It may have begun before a later flush's writes, so those wait.
    syncing: Vec<usize>,
    to_sync: Vec<usize>,
}

pub struct Device<I> {
    pub io: I,
    pub events: VecDeque<Event>,
    current_request: &'static CurrentRequest,
    disks: BTreeMap<u64, Disk>,
    /// By tag.
    jobs: Vec<Option<Job>>,
    free_tags: Vec<usize>,
    staged: Vec<Operation>,
    finished: Vec<Finished>,
    transfers: u16,
    bytes: u64,
}

impl<I: Io> Device<I> {
    pub fn new(io: I, current_request: &'static CurrentRequest) -> Self {
        let (events, disks, jobs, free_tags, staged, finished) = Default::default();
        Self { io, events, current_request, disks, jobs, free_tags, staged, finished, transfers: 0, bytes: 0 }
    }

    pub fn open(&mut self, tenant: u64, place: usize, disk: Traits, file: OwnedFd, extents: Extents) -> Rc<Route> {
        let fresh = Disk { file, routes: 0, flush_failed: false, syncing: Vec::new(), to_sync: Vec::new() };
        let shared = self.disks.entry(disk.id).or_insert(fresh);
        shared.routes += 1;
        Rc::new(Route { tenant, place, disk, file: shared.file.as_raw_fd(), extents })
    }

    pub fn fail_flushes(&mut self, route: &Route) {
        self.disk(route.disk.id).flush_failed = true;
    }

    /// The route has no job left.
    pub fn close(&mut self, route: &Route) {
        self.disk(route.disk.id).routes -= 1;
        self.disks.retain(|_, disk| disk.routes != 0);
    }

    pub fn is_full(&self) -> bool {
        self.transfers >= MOST_OPERATIONS || self.bytes >= MOST_BYTES
    }

    pub fn is_idle(&self) -> bool {
        self.free_tags.len() == self.jobs.len()
    }

    pub fn is_syncing(&self) -> bool {
        !self.is_idle() && self.disks.values().any(|disk| !disk.syncing.is_empty())
    }

    pub fn staged(&self) -> usize {
        self.staged.len()
    }

    /// # Safety
    /// The work's buffer stays valid until its job has [ended](News::Ended).
    pub unsafe fn start(&mut self, route: Rc<Route>, work: Work) {
        let disk = route.disk.id;
        let tag = self.free_tags.pop().unwrap_or_else(|| {
            self.jobs.push(None);
            self.jobs.len() - 1
        });
        self.jobs[tag] = Some(Job { route, work, done: 0 });
        self.transfers += u16::from(work.bytes() != 0);
        self.bytes += work.bytes();
        if work.action == Action::Flush {
            self.disk(disk).to_sync.push(tag);
            self.sync(disk);
        } else {
            self.stage(tag);
        }
    }

    /// Submits what is staged, and turns what has finished into events. True if anything happened.
    pub fn advance(&mut self) -> bool {
        let mut happened = false;
        while let Some(&Operation { tag, .. }) = self.staged.first() {
            self.note_current(tag);
            // SAFETY: `start` was promised the buffers, and a disk stays open while it has a route with a job.
            let taken = match unsafe { self.io.submit(&self.staged) } {
                Ok(0) | Err(Errno::AGAIN | Errno::INTR) => break,
                Ok(taken) => taken,
                Err(errno) => {
                    self.finished.push(Finished { tag, result: Err(errno) });
                    1
                }
            };
            self.staged.drain(..taken);
            happened = true;
        }
        self.io.reap(&mut self.finished);
        if !self.finished.is_empty() {
            let mut finished = std::mem::take(&mut self.finished);
            finished.drain(..).for_each(|finished| self.proceed(finished));
            (self.finished, happened) = (finished, true);
        }
        self.current_request.clear();
        happened
    }

    fn proceed(&mut self, Finished { tag, result }: Finished) {
        self.note_current(tag);
        let job = self.job(tag);
        match result {
            _ if job.work.action == Action::Flush => {
                let disk = job.route.disk.id;
                if result.is_err() {
                    self.disk(disk).flush_failed = true;
                    self.events.push_back(Event::FlushFailed { disk });
                }
                std::mem::take(&mut self.disk(disk).syncing)
                    .into_iter()
                    .for_each(|tag| self.end(tag, result.map(drop)));
                self.sync(disk);
            }
            Err(Errno::INTR) => self.stage(tag),
            Err(errno) => self.end(tag, Err(errno)),
            // The file has been cut short.
            Ok(0) => self.end(tag, Err(Errno::NODATA)),
            Ok(bytes) => {
                job.done += bytes;
                if job.done < job.work.length { self.stage(tag) } else { self.end(tag, Ok(())) }
            }
        }
    }

    /// Stages the job's next piece: what is left of it within one extent.
    fn stage(&mut self, tag: usize) {
        let Job { route, work, done } = self.job(tag);
        let left = (work.length - *done).min(DISCARD_STEP);
        let Some(piece) = route.extents.locate(work.offset + *done, left).next() else {
            return self.end(tag, Err(Errno::RANGE));
        };
        let (data, cached) = (work.data.wrapping_add(crate::to_usize(*done)), route.disk.medium == Medium::Cached);
        let (disk, action) = (route.file, work.action);
        self.staged.push(Operation { tag, disk, cached, action, offset: piece.start, length: piece.length, data });
    }

    /// Starts one sync for all the flushes that wait, unless one is running.
    fn sync(&mut self, id: u64) {
        let disk = self.disk(id);
        if disk.flush_failed {
            std::mem::take(&mut disk.to_sync).into_iter().for_each(|tag| self.end(tag, Err(Errno::IO)));
        } else if let (true, Some(&tag)) = (disk.syncing.is_empty(), disk.to_sync.first()) {
            std::mem::swap(&mut disk.syncing, &mut disk.to_sync);
            let (disk, action) = (disk.file.as_raw_fd(), Action::Flush);
            self.staged.push(Operation { tag, disk, cached: false, action, offset: 0, length: 0, data: null_mut() });
        }
    }

    fn end(&mut self, tag: usize, result: Result<(), Errno>) {
        let job = self.jobs[tag].take().expect("a job ends once");
        self.free_tags.push(tag);
        self.transfers -= u16::from(job.work.bytes() != 0);
        self.bytes -= job.work.bytes();
        self.events.push_back(Event::Ended(job, result));
    }

    fn note_current(&mut self, tag: usize) {
        let current_request = self.current_request;
        let job = self.job(tag);
        current_request.set(job.route.tenant, job.work.ticket.sequence);
    }

    fn job(&mut self, tag: usize) -> &mut Job {
        self.jobs[tag].as_mut().expect("a tag in use has a job")
    }

    fn disk(&mut self, id: u64) -> &mut Disk {
        self.disks.get_mut(&id).expect("a route keeps its disk open")
    }
}

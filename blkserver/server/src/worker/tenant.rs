//! One ring in the worker: takes its requests, answers them, and serves a RAM volume on the spot.

use std::cell::OnceCell;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{copy_nonoverlapping, null_mut};
use std::rc::Rc;
use std::time::Instant;

use blk_client::ring::Mapping;
use blk_ring::server::{Bounds, Outcome, Request, Server, Ticket};
use blk_ring::{RING_SIZE, cache};
use rustix::net::{SendFlags, send};

use super::device::Route;
use super::throttle::Throttle;
use crate::ledger::{Account, Action, Ledger};
use crate::orders::{Assignment, View};

/// In flight for one tenant: half of what the device takes, so that it leaves room for another.
const MOST_JOBS: usize = 64;
const MOST_BYTES: u64 = 4 << 20;
/// What a request costs besides its bytes, when tenants take turns.
const BASE_COST: u64 = 2048;

/// The time, read at most once, and only if it is needed.
#[derive(Default)]
pub struct Clock(OnceCell<Instant>);

impl Clock {
    pub fn now(&self) -> Instant {
        *self.0.get_or_init(Instant::now)
    }
}

/// A checked request that the disk has a part in.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub ticket: Ticket,
    pub action: Action,
    pub offset: u64,
    pub length: u64,
    pub data: *mut u8,
    taken: Instant,
    pub not_before: Option<Instant>,
}

impl Work {
    /// Those that are transferred.
    pub fn bytes(&self) -> u64 {
        if matches!(self.action, Action::Discard | Action::Allocate) { 0 } else { self.length }
    }

    pub fn cost(&self) -> u64 {
        BASE_COST + self.bytes()
    }
}

pub enum Backing {
    Ram(Mapping),
    Disk(Rc<Route>),
}

pub struct Tenant {
    pub id: u64,
    pub backing: Backing,
    pub ring: Server,
    pub account_index: usize,
    /// Taken from the ring, and waiting for its turn.
    pub head: Option<Work>,
    pub deficit: u64,
    pub jobs: usize,
    pub bytes_in_flight: u64,
    /// Whether the engine polls the ring, and the cycle at which that last paid.
    pub awake: bool,
    pub last_busy: u64,
    pub leaving: bool,
    pub has_failed: bool,
    /// Something has been completed since the client's flag was last looked at.
    pub needs_doorbell: bool,
    read_only: bool,
    failing_request: Option<u64>,
    ledger: &'static Ledger,
    wake: OwnedFd,
    _memory: Mapping,
}

impl Tenant {
    pub fn new(
        assignment: &Assignment,
        ring: BorrowedFd,
        wake: OwnedFd,
        ledger: &'static Ledger,
        backing: impl FnOnce() -> io::Result<Backing>,
    ) -> io::Result<Self> {
        let View { capacity, sector_size, read_only, account, .. } = assignment.view;
        let memory = Mapping::new(ring, RING_SIZE)?;
        let tenant = Self {
            id: assignment.tenant,
            backing: backing()?,
            // SAFETY: the tenant keeps the mapping, and the supervisor has checked its seals.
            ring: unsafe { Server::resume(memory.start(), Bounds { capacity, sector_size, read_only }) },
            account_index: account,
            head: None,
            deficit: 0,
            jobs: 0,
            bytes_in_flight: 0,
            awake: false,
            last_busy: 0,
            leaving: false,
            has_failed: false,
            needs_doorbell: false,
            read_only,
            failing_request: assignment.failing_request,
            ledger,
            wake,
            _memory: memory,
        };
        // The last worker may have died between clearing the client's flag and ringing.
        tenant.ring_doorbell();
        Ok(tenant)
    }

    /// Takes the next request from the ring, if there is one, and either answers it or makes it the head.
    pub fn take(&mut self, clock: &Clock, throttle: &mut Option<Throttle>) -> bool {
        let Some((ticket, request)) = self.ring.take() else { return false };
        let parts = match request {
            _ if ticket.replayed && self.failing_request == Some(ticket.sequence) => Err(Outcome::Failed),
            Ok(Request::Read { offset, length, data }) => Ok((Action::Read, offset, length as u64, data)),
            Ok(Request::Write { offset, length, data }) => Ok((Action::Write, offset, length as u64, data)),
            Ok(Request::Discard { offset, length }) => Ok((Action::Discard, offset, length, null_mut())),
            Ok(Request::Allocate { offset, length }) => Ok((Action::Allocate, offset, length, null_mut())),
            Ok(Request::Flush) => Ok((Action::Flush, 0, 0, null_mut())),
            Ok(Request::Ping) => Err(Outcome::Done),
            Err(_) => Err(Outcome::Invalid),
        };
        match parts {
            Ok((action, offset, length, data)) => {
                let mut work = Work { ticket, action, offset, length, data, taken: clock.now(), not_before: None };
                work.not_before = throttle.as_mut().map(|throttle| throttle.charge(work.bytes(), work.taken));
                self.head = Some(work);
            }
            Err(outcome) => self.answer(ticket, outcome),
        }
        true
    }

    /// The way to the disk, unless the work can be done on the spot.
    pub fn route_for(&self, work: &Work) -> Option<&Rc<Route>> {
        let Backing::Disk(route) = &self.backing else { return None };
        match work.action {
            Action::Read | Action::Write => Some(route),
            Action::Flush => (!self.read_only && route.disk.flushes).then_some(route),
            // Where nothing is discarded, all has been allocated.
            Action::Discard | Action::Allocate => route.disk.discards.then_some(route),
        }
    }

    pub fn is_full(&self) -> bool {
        self.jobs >= MOST_JOBS || self.bytes_in_flight >= MOST_BYTES
    }

    /// Starts to fetch what [`do_inline`](Self::do_inline) will copy, so that several misses overlap.
    pub fn prefetch(&self, work: &Work) {
        if let Backing::Ram(memory) = &self.backing {
            let volume = memory.start().wrapping_add(crate::to_usize(work.offset));
            let (from, to) = if work.action == Action::Read { (volume, work.data) } else { (work.data, volume) };
            cache::will_read(from, crate::to_usize(work.bytes()));
            cache::will_write(to, crate::to_usize(work.bytes()));
        }
    }

    /// Does and answers work that has no [route](Self::route_for).
    pub fn do_inline(&mut self, batch: &[Work]) {
        for work in batch {
            if let (Backing::Ram(memory), Action::Read | Action::Write) = (&self.backing, work.action) {
                self.ledger.current_request.set(self.id, work.ticket.sequence);
                let volume = memory.start().wrapping_add(crate::to_usize(work.offset));
                let (from, to) = if work.action == Action::Read { (volume, work.data) } else { (work.data, volume) };
                // SAFETY: the ring checked the range against the volume, which is all mapped, and against itself.
                // A client that changes the bytes meanwhile spoils only its own data.
                unsafe { copy_nonoverlapping(from, to, crate::to_usize(work.length)) };
            }
            self.answer(work.ticket, Outcome::Done);
        }
        self.ledger.current_request.clear();
        self.notify_if_needed();
        let clock = Clock::default();
        batch.iter().for_each(|work| self.count(work, &clock));
    }

    pub fn answer(&mut self, ticket: Ticket, outcome: Outcome) {
        if outcome != Outcome::Done {
            self.account().count_error();
        }
        self.ring.complete(ticket, outcome);
        self.needs_doorbell = true;
    }

    pub fn count(&self, work: &Work, clock: &Clock) {
        let latency = clock.now().duration_since(work.taken).as_nanos();
        self.account().count(work.action, work.length);
        self.account().count_latency(latency.try_into().unwrap_or(u64::MAX));
    }

    pub fn notify_if_needed(&mut self) {
        if std::mem::take(&mut self.needs_doorbell) && self.ring.control().client.needs_waking() {
            self.ring_doorbell();
        }
    }

    fn ring_doorbell(&self) {
        // A socket that is full has rung already, and one that is closed has nobody to wake.
        let _ = send(&self.wake, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Has the client kick for its next request. False if that has already come.
    pub fn stop_polling(&mut self) -> bool {
        self.ring.control().server.announce_sleep();
        self.awake = self.ring.has_request();
        if self.awake {
            self.ring.control().server.announce_waking();
        }
        !self.awake
    }

    fn account(&self) -> &Account {
        self.ledger.account(self.account_index)
    }
}

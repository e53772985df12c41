//! Serves the tenants by deficit round robin. Only those that were busy lately are polled; the others kick.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use blk_client::control::Limits;
use blk_client::ring::Mapping;
use blk_ring::pace::LONGEST_SPIN;
use blk_ring::server::Outcome;
use rustix::io::Errno;

use super::device::{BATCH, Device, Event, Io, Job};
use super::tenant::{Backing, Clock, Tenant, Work};
use super::throttle::Throttle;
use crate::ledger::{Action, Ledger};
use crate::orders::{Assignment, Medium, Report};

/// What a tenant may spend in one turn, in bytes of [`Work::cost`].
const QUANTUM: u64 = 64 << 10;
/// Bounds a turn of requests that cost nothing: pings, and bad ones.
const MOST_TAKEN: usize = 32;
/// Copies are gathered in groups this large, so that their cache misses overlap.
const GROUP: usize = 8;
/// How soon to try again when the kernel has no room for an operation.
const RETRY: Duration = Duration::from_millis(1);

/// How many of the polled clients want the worker's own processor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CpuSharing {
    Nobody,
    Somebody,
    Everybody,
}

pub struct Engine<I> {
    pub device: Device<I>,
    ledger: &'static Ledger,
    report: Box<dyn FnMut(Report)>,
    /// A tenant keeps its place for as long as it has a job.
    tenants: Vec<Option<Tenant>>,
    /// The places of the polled tenants, in the order of their turns.
    awake: VecDeque<usize>,
    /// By account.
    throttles: Vec<Option<Throttle>>,
    group: Vec<Work>,
    answered: Vec<usize>,
}

#[derive(Default)]
struct Turn {
    worked: bool,
    /// The tenant has credit left, and the device no room.
    interrupted: bool,
}

impl<I: Io> Engine<I> {
    pub fn new(io: I, ledger: &'static Ledger, report: Box<dyn FnMut(Report)>) -> Self {
        let (tenants, awake, throttles, group, answered) = Default::default();
        Self {
            device: Device::new(io, &ledger.current_request),
            ledger,
            report,
            tenants,
            awake,
            throttles,
            group,
            answered,
        }
    }

    /// Returns the tenant's place.
    pub fn attach(
        &mut self,
        assignment: Assignment,
        disk: OwnedFd,
        ring: BorrowedFd,
        wake: OwnedFd,
    ) -> io::Result<usize> {
        let place = self.tenants.iter().position(Option::is_none).unwrap_or(self.tenants.len());
        let Assignment { tenant: id, ref view, disk: traits, .. } = assignment;
        let tenant = Tenant::new(&assignment, ring, wake, self.ledger, || {
            if traits.medium == Medium::Ram {
                return Mapping::in_huge_pages(disk, crate::to_usize(view.capacity)).map(Backing::Ram);
            }
            let route = self.device.open(id, place, traits, disk, view.extents.clone());
            if assignment.flush_failed {
                self.device.fail_flushes(&route);
            }
            Ok(Backing::Disk(route))
        })?;
        if !self.tenants.iter().flatten().any(|other| other.account_index == view.account) {
            self.limit(view.account, assignment.limits);
        }
        self.tenants.resize_with(self.tenants.len().max(place + 1), || None);
        self.tenants[place] = Some(tenant);
        self.wake(place);
        Ok(place)
    }

    /// Takes no more of the tenant's requests, and reports when the last has left the disk.
    pub fn detach(&mut self, id: u64) {
        let Some(place) = self.tenants.iter().position(|it| it.as_ref().is_some_and(|it| it.id == id)) else {
            return (self.report)(Report::Detached { tenant: id });
        };
        self.awake.retain(|&other| other != place);
        tenant(&mut self.tenants, place).leaving = true;
        self.release_if_drained(place);
    }

    pub fn limit(&mut self, account: usize, limits: Limits) {
        self.throttles.resize_with(self.throttles.len().max(account + 1), || None);
        self.throttles[account] = Throttle::new(limits, Instant::now());
        let sharers = self.tenants.iter_mut().flatten().filter(|tenant| tenant.account_index == account);
        sharers.filter_map(|tenant| tenant.head.as_mut()).for_each(|work| work.not_before = None);
    }

    /// Starts polling the tenant at `place`, if there still is one.
    pub fn wake(&mut self, place: usize) {
        if let Some(Some(tenant)) = self.tenants.get_mut(place)
            && !tenant.awake
            && !tenant.leaving
        {
            (tenant.awake, tenant.last_busy) = (true, blk_ring::pace::now());
            tenant.ring.control().server.announce_waking();
            self.awake.push_back(place);
        }
    }

    /// Gives each polled tenant a turn, at the cycle `now`. True if anything happened.
    pub fn pass(&mut self, now: u64) -> bool {
        let (mut worked, mut interrupted, mut position) = (false, None, 0);
        while let Some(&place) = self.awake.get(position) {
            position += 1;
            // Those behind an interrupted turn earn no credit until it is over.
            if interrupted.is_some() && matches!(tenant(&mut self.tenants, place).backing, Backing::Disk(_)) {
                continue;
            }
            let turn = self.turn(place);
            interrupted = interrupted.or(turn.interrupted.then_some(position - 1));
            worked |= turn.worked;
            let tenant = tenant(&mut self.tenants, place);
            if turn.worked {
                tenant.last_busy = now;
            } else if now.saturating_sub(tenant.last_busy) > LONGEST_SPIN
                && tenant.head.is_none()
                && tenant.stop_polling()
            {
                position -= 1;
                self.awake.remove(position);
            }
        }
        self.awake.rotate_left(interrupted.unwrap_or(0));
        worked | (!self.device.is_idle() && self.advance_device())
    }

    /// How long the worker may sleep, unless a descriptor wakes it. `None` if there is work after all.
    pub fn prepare_to_sleep(&mut self) -> Option<Duration> {
        let mut timeout = Some(if self.device.staged() == 0 { Duration::MAX } else { RETRY });
        let (clock, device_is_full) = (Clock::default(), self.device.is_full());
        self.awake.retain(|&place| {
            let tenant = tenant(&mut self.tenants, place);
            if tenant.head.is_none() && tenant.stop_polling() {
                return false;
            }
            let wait = match tenant.head {
                None => None,
                Some(Work { not_before: Some(time), .. }) if time > clock.now() => Some(time - clock.now()),
                // A result will make room, and wake the worker.
                _ if device_is_full && matches!(tenant.backing, Backing::Disk(_)) => Some(Duration::MAX),
                Some(_) if tenant.is_full() => Some(Duration::MAX),
                _ => None,
            };
            timeout = timeout.min(wait);
            true
        });
        timeout
    }

    /// Also tells the clients where the worker runs.
    pub fn cpu_sharing(&self) -> CpuSharing {
        let rings = self.awake.iter().filter_map(|&place| self.tenants[place].as_ref()).map(|it| it.ring.control());
        let here =
            rings.filter(|it| it.server.shares_processor_with(&it.client) && it.client.asleep.load(Relaxed) == 0);
        match here.count() {
            0 => CpuSharing::Nobody,
            count if count == self.awake.len() => CpuSharing::Everybody,
            _ => CpuSharing::Somebody,
        }
    }

    /// Lets the clients spin while the worker moves. One that slept would be woken on the worker's new processor.
    /// False if they no longer want this one.
    pub fn announce_move(&self) -> bool {
        if self.cpu_sharing() != CpuSharing::Everybody {
            return false;
        }
        let tenants = self.awake.iter().filter_map(|&place| self.tenants[place].as_ref());
        tenants.for_each(|tenant| tenant.ring.control().server.processor.store(0, Relaxed));
        true
    }

    fn turn(&mut self, place: usize) -> Turn {
        let (mut turn, clock, mut may_earn) = (Turn::default(), Clock::default(), true);
        for _ in 0..MOST_TAKEN {
            let tenant = tenant(&mut self.tenants, place);
            if tenant.head.is_none() {
                if !tenant.take(&clock, &mut self.throttles[tenant.account_index]) {
                    tenant.deficit = 0;
                    break;
                }
                turn.worked = true;
            }
            let Some(work) = tenant.head else { continue };
            if work.not_before.is_some_and(|time| time > clock.now()) {
                break;
            }
            if std::mem::take(&mut may_earn) && tenant.deficit < work.cost() {
                tenant.deficit += QUANTUM;
                turn.worked = true;
            }
            let route = tenant.route_for(&work).cloned();
            if tenant.deficit < work.cost() || route.is_some() && tenant.is_full() {
                break;
            }
            if route.is_some() && self.device.is_full() {
                turn.interrupted = true;
                break;
            }
            (tenant.head, turn.worked) = (None, true);
            tenant.deficit -= work.cost();
            if let Some(route) = route {
                tenant.jobs += 1;
                tenant.bytes_in_flight += work.bytes();
                // SAFETY: the buffer is in the ring, which stays mapped while the tenant has a job.
                unsafe { self.device.start(route, work) };
                // A request that may have killed the last worker goes alone, so that it alone gets the blame.
                if self.device.staged() >= BATCH || work.ticket.replayed {
                    self.advance_device();
                }
            } else {
                tenant.prefetch(&work);
                self.group.push(work);
                if self.group.len() == GROUP {
                    tenant.do_inline(&self.group);
                    self.group.clear();
                }
            }
        }
        let tenant = tenant(&mut self.tenants, place);
        if !self.group.is_empty() {
            tenant.do_inline(&self.group);
            self.group.clear();
        }
        tenant.notify_if_needed();
        turn.worked |= !self.device.events.is_empty() && self.advance_device();
        turn
    }

    fn advance_device(&mut self) -> bool {
        let happened = self.device.advance() || !self.device.events.is_empty();
        let clock = Clock::default();
        while let Some(event) = self.device.events.pop_front() {
            match event {
                Event::FlushFailed { disk } => (self.report)(Report::FlushFailed { disk }),
                Event::Ended(Job { route, work, .. }, result) => {
                    let tenant = tenant(&mut self.tenants, route.place);
                    let outcome = match result {
                        Ok(()) => Outcome::Done,
                        Err(Errno::NOSPC | Errno::DQUOT) if work.action == Action::Allocate => Outcome::NoSpace,
                        Err(_) => Outcome::Failed,
                    };
                    if let (Err(errno), Outcome::Failed) = (result, outcome)
                        && !std::mem::replace(&mut tenant.has_failed, true)
                    {
                        (self.report)(Report::Failed { tenant: tenant.id, errno: errno.raw_os_error() });
                    }
                    tenant.jobs -= 1;
                    tenant.bytes_in_flight -= work.bytes();
                    tenant.answer(work.ticket, outcome);
                    if result.is_ok() {
                        tenant.count(&work, &clock);
                    }
                    self.answered.push(route.place);
                }
            }
        }
        while let Some(place) = self.answered.pop() {
            // An answer is likely to bring another request.
            self.wake(place);
            if let Some(tenant) = &mut self.tenants[place] {
                tenant.notify_if_needed();
                tenant.last_busy = blk_ring::pace::now();
                self.release_if_drained(place);
            }
        }
        happened
    }

    fn release_if_drained(&mut self, place: usize) {
        if let Some(tenant) = self.tenants[place].take_if(|tenant| tenant.leaving && tenant.jobs == 0) {
            if let Backing::Disk(route) = &tenant.backing {
                self.device.close(route);
            }
            // First, so that the supervisor is the last to close the client's socket: that can take a signal.
            let id = tenant.id;
            drop(tenant);
            (self.report)(Report::Detached { tenant: id });
        }
    }
}

fn tenant(tenants: &mut [Option<Tenant>], place: usize) -> &mut Tenant {
    tenants[place].as_mut().expect("a place in use has a tenant")
}

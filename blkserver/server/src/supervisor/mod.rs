//! Holds every tenant's ring and disk, and keeps a worker serving them. It never reads a ring.

mod disk;
mod monitor;
mod process;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use blk_client::control::Limits;
use blk_client::lock::Holder;
use blk_client::ring::{Ends, sealed_memory};
use nabla_host::channel::Channel;
use rustix::event::{EventfdFlags, eventfd};

use crate::foreign::Foreign;
use crate::ledger::Ledger;
use crate::orders::View;
pub use disk::{Disk, reopen};
pub use process::OWN_PROGRAM;

/// One ring, and what it may reach.
pub struct Tenant {
    pub label: String,
    pub disk: Arc<Disk>,
    pub view: View,
    pub ends: Foreign<Ends>,
    pub visitor: Option<Visitor>,
}

/// Who attached a tenant to the shared server.
pub struct Visitor {
    pub user: u32,
    pub guest: u32,
    /// Held open, so that the guest's reconnector sees this server end.
    pub _connection: Arc<Foreign<Channel>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    FlushFailed,
    /// Every tenant's guest has ended, though some I/O may be in flight.
    GuestsGone,
    Empty,
}

/// A tenant, and how far the present worker has been told of it.
struct Entry {
    id: u64,
    tenant: Arc<Tenant>,
    stage: Stage,
    limits: Limits,
    limits_changed: bool,
    guest_gone: bool,
    /// The sequence number of the request at hand when a worker last died, and how many have died over it.
    suspect: (u64, u32),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Waiting,
    Served,
    Draining,
}

#[derive(Default)]
struct State {
    entries: Vec<Entry>,
    last_id: u64,
    worker_pid: Option<u32>,
    restarts: u64,
}

pub struct Supervisor {
    pub ledger: &'static Ledger,
    ledger_memory: OwnedFd,
    state: Mutex<State>,
    departures: Condvar,
    /// An eventfd that makes the monitor look at the state.
    nudge: Arc<OwnedFd>,
}

impl Supervisor {
    pub fn new() -> Result<Self> {
        let ledger_memory = sealed_memory("blk-ledger", Ledger::SIZE as u64).context("can't make the ledger")?;
        Ok(Self {
            ledger: Ledger::map(&ledger_memory).context("can't map the ledger")?,
            ledger_memory,
            state: Mutex::default(),
            departures: Condvar::new(),
            nudge: Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?),
        })
    }

    /// Lets RAM volumes resume without waiting for a dead worker's I/O.
    pub fn watch_liveness(&self) -> Result<()> {
        let nudge = self.nudge.clone();
        process::watch_liveness(self.ledger, move || ring(&nudge)).context("can't start a thread")
    }

    /// Runs workers until `go_on` says no, or none can be started.
    pub fn run(&self, go_on: impl FnMut(Event) -> bool) -> Result<()> {
        monitor::run(self, go_on)
    }

    /// Serves a tenant until its guest is gone.
    pub fn add(&self, tenant: Tenant, limits: Limits) {
        let mut state = lock(&self.state);
        state.last_id += 1;
        let (id, tenant, stage) = (state.last_id, Arc::new(tenant), Stage::Waiting);
        state.entries.push(Entry {
            id,
            tenant,
            stage,
            limits,
            limits_changed: false,
            guest_gone: false,
            suspect: (0, 0),
        });
        ring(&self.nudge);
    }

    pub fn set_limits(&self, account: usize, limits: Limits) {
        for entry in lock(&self.state).entries.iter_mut().filter(|entry| entry.tenant.view.account == account) {
            (entry.limits, entry.limits_changed) = (limits, true);
        }
        ring(&self.nudge);
    }

    /// Includes those whose guest has ended but whose I/O has not.
    pub fn tenants(&self) -> Vec<Arc<Tenant>> {
        lock(&self.state).entries.iter().map(|entry| entry.tenant.clone()).collect()
    }

    /// Waits, for `limit` at most, until no tenant of `account` is one whose guest has ended.
    pub fn await_departures(&self, account: usize, limit: Duration) {
        /// A writer that seems alive may just have been killed, or be in a PID namespace where we can't see its end.
        const GRACE: Duration = Duration::from_millis(200);
        let wait_while = |limit, is_awaited: &dyn Fn(&Tenant) -> bool| {
            let is_there = |entry: &Entry| entry.tenant.view.account == account && is_awaited(&entry.tenant);
            drop(self.departures.wait_timeout_while(lock(&self.state), limit, |it| it.entries.iter().any(is_there)));
        };
        wait_while(GRACE, &|tenant| !tenant.view.read_only);
        // A dead writer's flusher keeps its ring open.
        let has_ended = |visitor: &Visitor| Holder::process(visitor.guest).has_ended();
        wait_while(limit, &|it| it.ends.guest_is_gone() || !it.view.read_only && it.visitor.iter().any(has_ended));
    }

    /// The worker's process id, and how many workers have been replaced.
    pub fn worker(&self) -> (Option<u32>, u64) {
        let state = lock(&self.state);
        (state.worker_pid, state.restarts)
    }
}

fn ring(nudge: &OwnedFd) {
    // A counter too full to add to is already readable.
    let _ = rustix::io::write(nudge, &1_u64.to_ne_bytes());
}

/// A panic aborts the process, so no lock is ever poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

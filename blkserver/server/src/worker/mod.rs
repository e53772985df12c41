//! The process that reads the rings and does their I/O: unprivileged, confined, and safe to kill at any moment.

mod device;
mod engine;
mod kernel;
mod libaio;
mod placement;
mod room;
mod tenant;
#[cfg(test)]
mod tests;
mod throttle;

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use blk_ring::pace::{self, Pacer};
use nabla_host::channel::Channel;
use nabla_host::helpers::STORAGE_WORKER;
use nabla_host::privileges;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::process::{self, Signal};
use rustix::thread::futex;

use crate::ledger::Ledger;
use crate::orders::{Assignment, Order, Report};
use engine::{CpuSharing, Engine};
use kernel::Kernel;
use placement::Placement;

/// A busy worker looks at its descriptors this often, in cycles: a sleeping tenant's first request waits that long.
const LOOK_EVERY: u64 = 100_000;
/// What epoll reports, besides a tenant's place in the engine.
const ORDERS: u64 = u64::MAX;
const RESULTS: u64 = u64::MAX - 1;

pub fn run() -> Result<()> {
    // SAFETY: nothing has been opened yet.
    let supervisor = &*Box::leak(Box::new(unsafe { nabla_host::process::inherit_channel() }));
    let mut worker = Worker::start(supervisor).inspect_err(|error| {
        let _ = supervisor.send(&Report::CannotStart(format!("{error:#}")), &[]);
    })?;
    let Err(_) = supervisor.send(&Report::Ready, &[]).map_err(Into::into).and_then(|()| worker.serve());
    nabla_host::process::exit(1)
}

struct Worker {
    supervisor: &'static Channel,
    engine: Engine<Kernel>,
    epoll: OwnedFd,
    kicks: BTreeMap<u64, OwnedFd>,
    placement: Placement,
    last_look: u64,
}

impl Worker {
    fn start(supervisor: &'static Channel) -> Result<Self> {
        let first = supervisor.receive().context("`worker` is for a supervisor to start")?;
        let Some((Order::Start, descriptors)) = first else { bail!("the first order is missing") };
        let [ledger, results] = descriptors.try_into().map_err(|_| anyhow!("descriptors are missing"))?;
        let (ledger, results) = (Ledger::map(ledger)?, Arc::new(results));
        rustix::thread::set_name(c"blkworker")?;
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        privileges::give_up()?;
        process::set_dumpable_behavior(process::DumpableBehavior::NotDumpable)?;
        // The shared server blocks those that stop it.
        nabla_host::signals::Set::ALL.unblock();
        start_pulse(ledger)?;

        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, supervisor, EventData::new_u64(ORDERS), EventFlags::IN)?;
        epoll::add(&epoll, &*results, EventData::new_u64(RESULTS), EventFlags::IN | EventFlags::ET)?;
        let filter = Arc::new(STORAGE_WORKER.filter()?);
        let kernel = Kernel::new(results, &ledger.promised, filter.clone())?;
        let placement = Placement::new();
        filter.install()?;

        // A report fails only when the supervisor is gone, which the next look at the orders shows.
        let report = Box::new(|report| drop(supervisor.send(&report, &[])));
        Ok(Self {
            supervisor,
            engine: Engine::new(kernel, ledger, report),
            epoll,
            kicks: BTreeMap::new(),
            placement,
            last_look: 0,
        })
    }

    fn serve(&mut self) -> Result<std::convert::Infallible> {
        let mut pacer = Pacer::default();
        let mut now = pace::now();
        let (mut idle_since, mut slept, mut known_company) = (now, false, None);
        loop {
            let worked = self.engine.pass(now);
            let before = std::mem::replace(&mut now, pace::now());
            if worked {
                if std::mem::take(&mut slept) {
                    pacer.slept(before.wrapping_sub(idle_since));
                }
                (idle_since, known_company) = (now, None);
            } else {
                pacer.turned(before, now);
                let mut cpu_sharing = known_company.unwrap_or_else(|| self.engine.cpu_sharing());
                if cpu_sharing == CpuSharing::Everybody && self.placement.make_way(now, || self.engine.announce_move())
                {
                    (cpu_sharing, now) = (self.engine.cpu_sharing(), pace::now());
                    idle_since = now;
                }
                known_company = Some(cpu_sharing);
                // Yielding is dearer than sleeping: the scheduler would make the worker use as much time as the guest.
                // A flush needs a kernel thread that is bound to this processor, and that a spinner would keep waiting.
                let makes_room = cpu_sharing == CpuSharing::Everybody || self.engine.device.is_syncing();
                if makes_room || now.wrapping_sub(idle_since) >= pacer.budget(now) {
                    if let Some(timeout) = self.engine.prepare_to_sleep() {
                        self.look(timeout)?;
                        (now, slept) = (pace::now(), true);
                    }
                } else if cpu_sharing == CpuSharing::Somebody {
                    rustix::thread::sched_yield();
                } else {
                    std::hint::spin_loop();
                }
            }
            if now.wrapping_sub(self.last_look) > LOOK_EVERY {
                self.look(Duration::ZERO)?;
            }
        }
    }

    /// Acts on the descriptors that are ready, or become so within `timeout`.
    fn look(&mut self, timeout: Duration) -> Result<()> {
        let mut events = [MaybeUninit::uninit(); 64];
        let timeout = (timeout != Duration::MAX).then(|| Timespec::try_from(timeout.min(Duration::from_secs(60))));
        let events = match epoll::wait(&self.epoll, &mut events, timeout.transpose()?.as_ref()) {
            Err(Errno::INTR) => &mut [],
            result => result?.0,
        };
        for event in events {
            match event.data.u64() {
                ORDERS => self.obey()?,
                RESULTS => {}
                place => self.engine.wake(crate::to_usize(place)),
            }
        }
        self.last_look = pace::now();
        Ok(())
    }

    fn obey(&mut self) -> Result<()> {
        match self.supervisor.receive()?.context("the supervisor is gone")? {
            (Order::Attach(assignment), descriptors) => {
                let tenant = assignment.tenant;
                if self.attach(assignment, descriptors).is_err() {
                    self.engine.detach(tenant);
                }
            }
            (Order::Detach { tenant }, _) => {
                if let Some(kick) = self.kicks.remove(&tenant) {
                    // Closing is not enough while others hold the same eventfd.
                    epoll::delete(&self.epoll, &kick)?;
                }
                self.engine.detach(tenant);
            }
            (Order::Limit { account, limits }, _) => self.engine.limit(account, limits),
            (Order::Start, _) => bail!("a second start"),
        }
        Ok(())
    }

    fn attach(&mut self, assignment: Assignment, descriptors: Vec<OwnedFd>) -> Result<()> {
        let [disk, ring, kick, wake] = descriptors.try_into().map_err(|_| anyhow!("descriptors are missing"))?;
        let tenant = assignment.tenant;
        let place = self.engine.attach(assignment, disk, ring.as_fd(), wake)?;
        // The guest could make a read of its eventfd block, so it is never read: each write is an edge of its own.
        epoll::add(&self.epoll, &kick, EventData::new_u64(place as u64), EventFlags::IN | EventFlags::ET)?;
        self.kicks.insert(tenant, kick);
        Ok(())
    }
}

/// Has the kernel mark the ledger's pulse, and wake its watcher, when this thread dies. The list replaces glibc's,
/// which serves only robust mutexes; this program has none.
fn start_pulse(ledger: &'static Ledger) -> Result<()> {
    // A `robust_list_head` (first entry, offset from an entry to its futex, pending entry), then the one entry.
    let list: &mut [usize; 4] = Box::leak(Box::default());
    let (head, entry) = ((&raw const list[0]).addr(), (&raw const list[3]).addr());
    *list = [entry, ledger.liveness.as_ptr().addr().wrapping_sub(entry), 0, head];
    ledger.liveness.store(std::process::id() | futex::WAITERS, Relaxed);
    // SAFETY: the list and the futex stay in place for good.
    match unsafe { libc::syscall(libc::SYS_set_robust_list, list.as_ptr(), 3 * size_of::<usize>()) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()).context("set_robust_list"),
    }
}

//! The supervisor's loop: brings the worker into line with the list of tenants, and replaces it when it dies.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use nabla_host::channel::Channel;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{Shutdown, shutdown};

use super::process::{Worker, has_exited};
use super::{Disk, Entry, Event, Stage, State, Supervisor, Tenant, lock};
use crate::orders::{Assignment, Medium, Order, Report};
use crate::say;

/// A request is failed once this many workers have died with it at hand.
const STRIKES: u32 = 5;
/// After a few workers in a row that each lived less than this, the next is started later and later.
const SHORT_LIFE: Duration = Duration::from_millis(20);
const LONGEST_BACKOFF_MS: u64 = 50;
const MOST_FAILED_STARTS: u32 = 100;
/// How often to look at what has no descriptor to wait on.
const TICK: Duration = Duration::from_millis(1);

struct Monitor<'a> {
    supervisor: &'a Supervisor,
    worker: Option<Worker>,
    /// Dead workers that have yet to exit.
    unfenced: Vec<Worker>,
    next_start: Instant,
    short_lives: u64,
    failed_starts: u32,
    /// An order could not be sent, and is to be tried again.
    congested: bool,
    events: Vec<Event>,
}

pub fn run(supervisor: &Supervisor, mut go_on: impl FnMut(Event) -> bool) -> Result<()> {
    let mut monitor = Monitor {
        supervisor,
        worker: None,
        unfenced: Vec::new(),
        next_start: Instant::now(),
        short_lives: 0,
        failed_starts: 0,
        congested: false,
        events: Vec::new(),
    };
    loop {
        let watched = monitor.step(&mut lock(&supervisor.state))?;
        supervisor.departures.notify_all();
        if !monitor.events.drain(..).all(&mut go_on) {
            return Ok(());
        }
        monitor.wait(&watched)?;
    }
}

impl Monitor<'_> {
    /// Returns the tenants whose guests still run.
    fn step(&mut self, state: &mut State) -> Result<Vec<Arc<Tenant>>> {
        self.hear_workers(state)?;
        self.bury_workers(state)?;
        if self.worker.is_none() && Instant::now() >= self.next_start {
            self.start_worker(state)?;
        }
        for entry in &mut state.entries {
            entry.guest_gone = entry.guest_gone || entry.tenant.ends.guest_is_gone();
        }
        let fenced = self.unfenced.is_empty();
        let drained = self.unfenced.iter().all(|worker| worker.owed == 0);
        let in_ram = |entry: &Entry| entry.tenant.disk.traits.medium == Medium::Ram;
        state.entries.retain(|entry| !(entry.guest_gone && entry.stage == Stage::Waiting && (fenced || in_ram(entry))));
        self.congested = self.worker.as_ref().is_some_and(|worker| {
            let mut entries = state.entries.iter_mut().filter(|entry| drained || in_ram(entry));
            entries.try_for_each(|entry| instruct(&worker.channel, entry)).is_err()
        });

        let running: Vec<_> = state.entries.iter().filter(|it| !it.guest_gone).map(|it| it.tenant.clone()).collect();
        self.events.extend(running.is_empty().then_some(Event::GuestsGone));
        self.events.extend(state.entries.is_empty().then_some(Event::Empty));
        Ok(running)
    }

    fn wait(&self, tenants: &[Arc<Tenant>]) -> Result<()> {
        let workers = self.worker.iter().chain(&self.unfenced).filter(|worker| !worker.silent);
        let mut watched: Vec<_> = workers.map(|worker| PollFd::new(&worker.channel, PollFlags::IN)).collect();
        watched.push(PollFd::new(&*self.supervisor.nudge, PollFlags::IN));
        watched.extend(tenants.iter().map(|tenant| tenant.ends.watch_guest()));
        let ticking =
            self.congested || self.worker.is_none() || self.unfenced.iter().any(|it| it.silent || it.owed != 0);
        let tick = Timespec::try_from(TICK)?;
        retry_on_intr(|| poll(&mut watched, ticking.then_some(&tick)))?;
        // It fails when there was no nudge.
        let _ = rustix::io::read(&*self.supervisor.nudge, &mut [0; 8]);
        Ok(())
    }

    fn hear_workers(&mut self, state: &mut State) -> Result<()> {
        let stopped = has_exited(self.supervisor.ledger);
        let mut failed_disks = Vec::new();
        for worker in self.worker.iter_mut().chain(&mut self.unfenced) {
            while let Some(report) = worker.report() {
                match report {
                    Report::Ready => (worker.ready, self.failed_starts) = (true, 0),
                    Report::CannotStart(why) => bail!("the worker can't start: {why}"),
                    Report::Detached { tenant } => {
                        for entry in state.entries.extract_if(.., |entry| entry.id == tenant) {
                            // If the guest still runs, the worker could not take its ring; this tells it so.
                            let _ = shutdown(&entry.tenant.ends.wake, Shutdown::Both);
                        }
                    }
                    Report::Failed { tenant, errno } => {
                        if let Some(entry) = state.entries.iter().find(|entry| entry.id == tenant) {
                            say(format!("{}: {}", entry.tenant.label, io::Error::from_raw_os_error(errno)));
                        }
                    }
                    Report::FlushFailed { disk } => failed_disks.push(disk),
                }
            }
        }
        self.mark_failed(state, |disk| failed_disks.contains(&disk.traits.id));
        if let Some(worker) = self.worker.take_if(|worker| stopped || worker.silent) {
            self.mourn(worker, state);
        }
        Ok(())
    }

    fn mourn(&mut self, mut worker: Worker, state: &mut State) {
        let ledger = self.supervisor.ledger;
        worker.kill();
        ledger.liveness.store(0, Relaxed);
        worker.owed = ledger.promised.take();
        self.mark_failed(state, Disk::lost_a_write);
        let (tenant, sequence) = ledger.current_request.take();
        for entry in &mut state.entries {
            entry.stage = Stage::Waiting;
            if entry.id == tenant {
                entry.suspect = (sequence, if entry.suspect.0 == sequence { entry.suspect.1 + 1 } else { 1 });
                if entry.suspect.1 == STRIKES {
                    say(format!("{}: failing a request over which {STRIKES} workers have died", entry.tenant.label));
                }
            }
        }
        let accounts: BTreeSet<_> = state.entries.iter().map(|entry| entry.tenant.view.account).collect();
        accounts.into_iter().for_each(|account| ledger.account(account).count_restart());
        (state.worker_pid, state.restarts) = (None, state.restarts + 1);
        self.back_off(worker.started.elapsed() < SHORT_LIFE);
        self.unfenced.push(worker);
    }

    fn bury_workers(&mut self, state: &State) -> Result<()> {
        for index in (0..self.unfenced.len()).rev() {
            if self.unfenced[index].count_results() {
                self.mark_failed(state, Disk::lost_a_write);
            }
            let Some(status) = self.unfenced[index].fenced(&self.supervisor.ledger_memory)? else { continue };
            let worker = self.unfenced.remove(index);
            if status.signal() != Some(libc::SIGKILL) {
                if worker.ready {
                    say(format!("worker {} ended with {status}; another takes over", worker.pid()));
                } else {
                    self.count_failed_start(&status)?;
                }
            }
            self.mark_failed(state, Disk::lost_a_write);
        }
        Ok(())
    }

    fn start_worker(&mut self, state: &mut State) -> Result<()> {
        match Worker::start(&self.supervisor.ledger_memory, state.restarts) {
            Ok(worker) => (state.worker_pid, self.worker) = (Some(worker.pid()), Some(worker)),
            Err(error) => {
                self.count_failed_start(&error)?;
                self.back_off(true);
            }
        }
        Ok(())
    }

    fn count_failed_start(&mut self, cause: &dyn std::fmt::Display) -> Result<()> {
        self.failed_starts += 1;
        if self.failed_starts == MOST_FAILED_STARTS {
            bail!("{MOST_FAILED_STARTS} workers in a row failed to start, the last with {cause}");
        }
        Ok(())
    }

    fn back_off(&mut self, short_life: bool) {
        self.short_lives = if short_life { self.short_lives + 1 } else { 0 };
        let delay = self.short_lives.saturating_sub(STRIKES.into()).min(LONGEST_BACKOFF_MS);
        self.next_start = Instant::now() + Duration::from_millis(delay);
    }

    fn mark_failed(&mut self, state: &State, has_failed: impl Fn(&Disk) -> bool) {
        for Entry { tenant, .. } in &state.entries {
            if has_failed(&tenant.disk) && !tenant.disk.flush_failed.swap(true, Relaxed) {
                say(format!("{}: a flush failed, so writes may be lost; every later flush will fail", tenant.label));
                self.events.push(Event::FlushFailed);
            }
        }
    }
}

/// Sends the worker what it has yet to hear about a tenant.
fn instruct(worker: &Channel, entry: &mut Entry) -> io::Result<()> {
    let Tenant { disk, view, ends, .. } = &*entry.tenant;
    match entry.stage {
        Stage::Waiting => {
            let assignment = Assignment {
                tenant: entry.id,
                view: view.clone(),
                disk: disk.traits,
                limits: entry.limits,
                flush_failed: disk.flush_failed.load(Relaxed),
                failing_request: (entry.suspect.1 >= STRIKES).then_some(entry.suspect.0),
            };
            let [ring, kick, wake] = ends.as_fds();
            worker.send(&Order::Attach(assignment), &[disk.file.as_fd(), ring, kick, wake])?;
            (entry.stage, entry.limits_changed) = (Stage::Served, false);
        }
        Stage::Served if entry.guest_gone => {
            worker.send(&Order::Detach { tenant: entry.id }, &[])?;
            entry.stage = Stage::Draining;
        }
        Stage::Served if entry.limits_changed => {
            worker.send(&Order::Limit { account: view.account, limits: entry.limits }, &[])?;
            entry.limits_changed = false;
        }
        Stage::Served | Stage::Draining => {}
    }
    Ok(())
}

//! Health checks. Each run of a guest gets a process, `nabla-health`, which runs them and writes `health.json`.
//!
//! A check is an `exec`, whose output a confined relay passes on.

use std::fs;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use nabla_host::{descriptors, process, signals};
use nabla_image::HealthCheck;
use nabla_streams::exec::{Linger, Request, Session};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, kill_process, set_parent_process_death_signal};
use rustix::stdio::{dup2_stderr, dup2_stdout};
use serde::{Deserialize, Serialize};

use crate::attach::DEFAULT_SIZE;
use crate::instance::Instance;
use crate::process::Process;
use crate::state::{Phase, State};
use crate::time::Moment;
use crate::{Error, events, exec};

const FILE: &str = "health.json";
const VERSION: u32 = 1;
const SECOND: u64 = 1_000_000_000;
/// These three are Docker's.
const DEFAULTS: HealthCheck = HealthCheck {
    test: None,
    interval: 30 * SECOND,
    timeout: 30 * SECOND,
    start_period: 0,
    start_interval: 5 * SECOND,
    retries: 3,
};
const MAX_OUTPUT: usize = 4096;
const MAX_RESULTS: usize = 5;

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    #[default]
    Starting,
    Healthy,
    Unhealthy,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Health {
    pub status: Status,
    pub failing_streak: u64,
    /// The last few, oldest first.
    pub results: Vec<Outcome>,
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub start: Moment,
    pub end: Moment,
    /// -1 if the check didn't end by itself.
    pub status: i32,
    pub output: String,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    guest: Process,
    checker: Process,
    health: Health,
}

impl Status {
    pub const ALL: [Self; 3] = [Self::Starting, Self::Healthy, Self::Unhealthy];

    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Healthy => "healthy",
            Self::Unhealthy => "unhealthy",
        }
    }
}

/// What the flags ask for, with the rest from the image. A guest that can't fork goes without its image's.
pub(crate) fn choose(
    wanted: Option<HealthCheck>,
    is_off: bool,
    images: Option<HealthCheck>,
    may_fork: bool,
) -> Result<Option<HealthCheck>, Error> {
    let check = match wanted {
        Some(_) if is_off => return Err(Error::HealthAndNone),
        Some(_) if !may_fork => return Err(Error::HealthWithoutFork),
        Some(wanted) => Some(wanted.or(&images.unwrap_or_default()))
            .filter(|it| it.command().is_some())
            .ok_or(Error::HealthWithoutCommand)?,
        None => images.filter(|_| may_fork && !is_off).unwrap_or_default(),
    };
    Ok(Some(check.or(&DEFAULTS)).filter(|it| it.command().is_some()))
}

/// None if it has no check, or has never run. As in Docker, one that has ended is unhealthy. So is one whose checker
/// was killed, since nothing vouches for it.
pub fn of(instance: &Instance, state: &State) -> Option<Health> {
    instance.record.health_check.as_ref().filter(|_| state.phase != Phase::Created)?;
    let stored = fs::read(instance.path(FILE)).ok().and_then(|bytes| serde_json::from_slice::<Stored>(&bytes).ok());
    let stored =
        stored.filter(|it| it.version == VERSION && state.guest.as_ref().is_none_or(|guest| *guest == it.guest));
    let is_watched = state.guest.is_some() && stored.as_ref().is_none_or(|it| it.checker.is_alive());
    let health = stored.map(|it| it.health).unwrap_or_default();
    Some(if is_watched { health } else { Health { status: Status::Unhealthy, ..health } })
}

/// `handle` becomes readable when the guest ends, and the checks end with it.
pub(crate) fn start_checks(instance: &Instance, guest: &Process, handle: &OwnedFd) {
    let (Some(check), Ok(Some(linux))) = (&instance.record.health_check, instance.spec().map(|it| it.linux())) else {
        return;
    };
    let Some(command) = check.command() else { return };
    _ = process::fork_orphan(|| {
        signals::reset_all();
        _ = rustix::thread::set_name(c"nabla-health");
        // SAFETY: this process never returns to the owners of the others.
        unsafe { descriptors::close_all_but(&[0, 1, 2, instance.folder.as_raw_fd(), handle.as_raw_fd()]) };
        let request = exec::request(&linux.process, command.into_iter().map(Into::into).collect());
        _ = Checker { instance, check, request, guest, handle }.run();
    });
}

struct Checker<'a> {
    instance: &'a Instance,
    check: &'a HealthCheck,
    request: Request,
    guest: &'a Process,
    handle: &'a OwnedFd,
}

/// Whether it became readable within that time.
fn await_input(descriptor: impl std::os::fd::AsFd, limit: Duration) -> io::Result<bool> {
    let (mut waits, limit) = ([PollFd::new(&descriptor, PollFlags::IN)], Timespec::try_from(limit).ok());
    Ok(rustix::io::retry_on_intr(|| poll(&mut waits, limit.as_ref()))? > 0)
}

impl Checker<'_> {
    fn run(&self) -> io::Result<()> {
        let (began, checker) = (Instant::now(), Process::find(std::process::id().cast_signed())?);
        let mut stored = Stored { version: VERSION, guest: self.guest.clone(), checker, health: Health::default() };
        let is_early =
            |it: &Health| it.status == Status::Starting && began.elapsed().as_nanos() < self.check.start_period.into();
        _ = self.write(&stored);
        loop {
            let pause = if is_early(&stored.health) { self.check.start_interval } else { self.check.interval };
            if await_input(self.handle, Duration::from_nanos(pause))? {
                return Ok(());
            }
            if self.guest.is_stopped() {
                continue;
            }
            let (start, is_excused, before) = (Moment::now(), is_early(&stored.health), stored.health.status);
            let (status, output) = self.probe().unwrap_or_else(|cause| (-1, cause.to_string()));
            if self.guest.is_stopped() || !self.guest.is_alive() {
                continue;
            }
            stored.health.add(Outcome { start, end: Moment::now(), status, output }, is_excused, self.check.retries);
            // On a full disk, the next check tries again.
            _ = self.write(&stored);
            if stored.health.status != before {
                events::note(self.instance, &format!("health_status: {}", stored.health.status.name()), &[]);
            }
        }
    }

    fn write(&self, stored: &Stored) -> io::Result<()> {
        let path = self.instance.path(FILE);
        fs::write(path.with_extension("new"), serde_json::to_vec(stored)?)?;
        fs::rename(path.with_extension("new"), path)
    }

    /// Returns the check's status and output.
    fn probe(&self) -> io::Result<(i32, String)> {
        let (mut reader, writer) = io::pipe()?;
        let relay = process::fork(|| {
            _ = set_parent_process_death_signal(Some(Signal::KILL));
            _ = dup2_stdout(&writer).and_then(|()| dup2_stderr(&writer));
            match Session::start(&self.instance.path(""), &self.request, DEFAULT_SIZE) {
                Ok(session) => session.relay_in_background(false, Linger::For(Duration::ZERO)),
                Err(error) => {
                    _ = write!(&writer, "{error}");
                    error.status()
                }
            }
        })?;
        drop(writer);
        let (began, timeout) = (Instant::now(), Duration::from_nanos(self.check.timeout));
        let (mut output, mut buffer) = (Vec::new(), [0; MAX_OUTPUT]);
        while let Some(left) = timeout.checked_sub(began.elapsed()) {
            match await_input(&reader, left).and_then(|is_ready| is_ready.then(|| reader.read(&mut buffer)).transpose())
            {
                Ok(Some(0)) => {
                    let status = process::shell_status(process::wait(relay)?);
                    return Ok((status.into(), String::from_utf8_lossy(&output).into()));
                }
                Ok(Some(count)) => output.extend(&buffer[..count.min(MAX_OUTPUT - output.len())]),
                _ => break,
            }
        }
        // The guest kills a process whose client has gone.
        kill_process(relay, Signal::KILL)?;
        process::wait(relay)?;
        Ok((-1, format!("Health check exceeded timeout ({})", humantime::format_duration(timeout))))
    }
}

impl Health {
    fn add(&mut self, outcome: Outcome, is_excused: bool, retries: u64) {
        if outcome.status == 0 {
            (self.status, self.failing_streak) = (Status::Healthy, 0);
        } else if !is_excused {
            self.failing_streak += 1;
            if self.failing_streak >= retries {
                self.status = Status::Unhealthy;
            }
        }
        self.results.push(outcome);
        self.results.drain(..self.results.len().saturating_sub(MAX_RESULTS));
    }
}

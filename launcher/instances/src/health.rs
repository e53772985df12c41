//! Health checks. Each run of a guest gets a process, `nabla-health`, which runs them and writes the file `health`.
//!
//! A check is an `exec`, whose output a confined relay passes on. The checker has no filter, so it reads none
//! of that: the kernel moves it to the file, after a line of JSON.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use nabla_host::{descriptors, process, signals};
use nabla_image::HealthCheck;
use nabla_streams::exec::{Linger, Request, Session};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create, sendfile};
use rustix::pipe::{SpliceFlags, splice};
use rustix::process::{Signal, kill_process, set_parent_process_death_signal};
use rustix::stdio::{dup2_stderr, dup2_stdout};
use serde::{Deserialize, Serialize};

use crate::attach::DEFAULT_SIZE;
use crate::instance::Instance;
use crate::process::Process;
use crate::state::{Phase, State};
use crate::time::Moment;
use crate::{Error, events, exec};

const FILE: &str = "health";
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
    /// Of its output, which follows the file's first line.
    length: usize,
    /// Only [`of`] fills it in.
    #[serde(skip)]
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
    let stored = fs::read(instance.path(FILE)).ok().and_then(|bytes| parse(&bytes));
    let stored =
        stored.filter(|it| it.version == VERSION && state.guest.as_ref().is_none_or(|guest| *guest == it.guest));
    let is_watched = state.guest.is_some() && stored.as_ref().is_none_or(|it| it.checker.is_alive());
    let health = stored.map(|it| it.health).unwrap_or_default();
    Some(if is_watched { health } else { Health { status: Status::Unhealthy, ..health } })
}

fn parse(bytes: &[u8]) -> Option<Stored> {
    let mut parts = bytes.splitn(2, |byte| *byte == b'\n');
    let (mut stored, mut outputs) = (serde_json::from_slice::<Stored>(parts.next()?).ok()?, parts.next()?);
    for outcome in &mut stored.health.results {
        outcome.output = String::from_utf8_lossy(outputs.split_off(..outcome.length)?).into();
    }
    Some(stored)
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
        let mut outputs = Vec::new();
        let is_early =
            |it: &Health| it.status == Status::Starting && began.elapsed().as_nanos() < self.check.start_period.into();
        _ = self.write(&stored, &outputs);
        loop {
            let pause = if is_early(&stored.health) { self.check.start_interval } else { self.check.interval };
            if await_input(self.handle, Duration::from_nanos(pause))? {
                return Ok(());
            }
            if self.guest.is_stopped() {
                continue;
            }
            let (start, is_excused, before) = (Moment::now(), is_early(&stored.health), stored.health.status);
            let mut output = File::from(memfd_create("health", MemfdFlags::CLOEXEC)?);
            let status = self.probe(&output).unwrap_or_else(|cause| {
                _ = output.rewind().and_then(|()| write!(output, "{cause}"));
                -1
            });
            if self.guest.is_stopped() || !self.guest.is_alive() {
                continue;
            }
            let length = output.stream_position()?.try_into().map_err(io::Error::other)?;
            let outcome = Outcome { start, end: Moment::now(), status, length, output: String::new() };
            stored.health.add(outcome, is_excused, self.check.retries);
            outputs.push(output);
            outputs.drain(..outputs.len() - stored.health.results.len());
            // On a full disk, the next check tries again.
            _ = self.write(&stored, &outputs);
            if stored.health.status != before {
                events::note(self.instance, &format!("health_status: {}", stored.health.status.name()), &[]);
            }
        }
    }

    fn write(&self, stored: &Stored, outputs: &[File]) -> io::Result<()> {
        let path = self.instance.path(FILE);
        let mut file = File::create(path.with_extension("new"))?;
        file.write_all((serde_json::to_string(stored)? + "\n").as_bytes())?;
        for (outcome, output) in stored.health.results.iter().zip(outputs) {
            if sendfile(&file, output, Some(&mut 0), outcome.length)? < outcome.length {
                return Err(io::ErrorKind::StorageFull.into());
            }
        }
        fs::rename(path.with_extension("new"), path)
    }

    /// Returns the check's status. The start of what it prints goes to `output`.
    fn probe(&self, output: &File) -> io::Result<i32> {
        let ((reader, writer), nowhere) = (io::pipe()?, File::create("/dev/null")?);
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
        let move_to = |file: &File, most| splice(&reader, None, file, None, most, SpliceFlags::empty());
        let mut room = MAX_OUTPUT;
        while let Some(left) = timeout.checked_sub(began.elapsed())
            && await_input(&reader, left).unwrap_or(false)
        {
            match if room > 0 { move_to(output, room) } else { move_to(&nowhere, MAX_OUTPUT) } {
                Ok(0) => return Ok(process::shell_status(process::wait(relay)?).into()),
                Ok(count) => room = room.saturating_sub(count),
                Err(_) => break,
            }
        }
        // The guest kills a process whose client has gone.
        kill_process(relay, Signal::KILL)?;
        process::wait(relay)?;
        let message = format!("Health check exceeded timeout ({})", humantime::format_duration(timeout));
        Err(io::Error::new(io::ErrorKind::TimedOut, message))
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

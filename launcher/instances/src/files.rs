//! Finds a guest that can read and write an instance's files: its own, or for one that is stopped, an idle guest.
//!
//! An idle guest has the instance's image, layer and mounts, runs no program, and ends when its input does. So no
//! process of the host parses a layer or a volume. It holds the layer's lock, for which a `start` waits.

use std::convert::Infallible;
use std::ffi::OsStr;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::thread;
use std::time::Duration;

use nabla_host::text::Shown;
use nabla_host::{process, signals};
use nabla_runtime::{Guest, Start};
use nabla_spec::{Cpus, DEFAULT_MEMORY, GuestSpec, Linux, Network, Program};
use nabla_streams::exec::Transfer;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, set_parent_process_death_signal, setsid};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use crate::Error;
use crate::instance::Instance;
use crate::monitor::{self, duplicate_above_devices};
use crate::process::Process;
use crate::state::Phase;

const POLL_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
/// An idle guest that is still there so long after its input ended is killed.
const END_TIMEOUT: Timespec = Timespec { tv_sec: 120, tv_nsec: 0 };
/// How often a guest that is starting or ending is looked at again, and the pause before each look. One that ends
/// may take 30 seconds to deliver what it has sent.
const MOST_RETRIES: usize = 1600;
const RETRY_PAUSE: Duration = Duration::from_millis(25);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Root,
    WithMounts,
}

/// What becomes of work during which the instance's own guest ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnEnd {
    /// Its output can't be taken back.
    Fail,
    Repeat,
}

/// `work` gets the folder in which the guest takes sessions. The process must have one thread.
pub fn with_guest<T>(
    instance: &Instance,
    scope: Scope,
    on_end: OnEnd,
    mut work: impl FnMut(&Path) -> io::Result<T>,
) -> Result<io::Result<T>, Error> {
    let spec = instance.spec()?;
    let linux = spec.linux().ok_or_else(|| Error::NoFiles(instance.name.clone()))?;
    let (folder, mut retries) = (instance.path(""), 0..MOST_RETRIES);
    let mut is_worth_waiting =
        || Transfer::is_cut_off(&folder) && retries.next().inspect(|_| thread::sleep(RETRY_PAUSE)).is_some();
    loop {
        let state = instance.state();
        match state.guest {
            Some(guest) if guest.is_stopped() => return Err(Error::Paused(instance.name.clone())),
            Some(_) if is_worth_waiting() => continue,
            Some(_) => match work(&folder) {
                Err(_) if on_end == OnEnd::Repeat && is_worth_waiting() => continue,
                outcome => return Ok(outcome),
            },
            None => {}
        }
        let guest = monitor::prepare(instance, &idle_spec(spec, linux, scope), state.phase == Phase::Created)?;
        let scratch = nabla_image::scratch()?;
        let mut idle = IdleGuest::start(guest, instance, &scratch.path).map_err(instance.cannot("open"))?;
        // Otherwise the instance has been started, and may have the layer.
        if idle.await_start(instance)? {
            let outcome = work(&scratch.path);
            idle.finish(instance)?;
            if scope == Scope::WithMounts {
                instance.record.volume_files().for_each(|name| _ = nabla_volume::files::current_use(name));
            }
            return Ok(outcome);
        }
    }
}

fn idle_spec(spec: &GuestSpec, linux: &Linux, scope: Scope) -> GuestSpec {
    let mut linux = Linux { pids_limit: Some(1), trace: false, ..linux.clone() };
    (linux.process.arguments, linux.process.limits, linux.process.terminal) = Default::default();
    if scope == Scope::Root {
        linux.mounts.clear();
    }
    let (memory, program) = (spec.memory.map(|bytes| bytes.max(DEFAULT_MEMORY)), Program::Linux(linux.into()));
    GuestSpec {
        memory,
        program,
        cpus: Cpus::default(),
        network: Network::default(),
        executable_heap: false,
        dump_folder: None,
        ..spec.clone()
    }
}

/// It is killed when it is dropped.
struct IdleGuest {
    process: Process,
    handle: OwnedFd,
    input: Option<PipeWriter>,
    /// What the guest prints.
    messages: PipeReader,
    /// Why it couldn't become a guest. The exec of the core closes it.
    report: PipeReader,
}

fn is_ready(descriptor: impl AsFd, timeout: &Timespec) -> bool {
    poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(timeout)).is_ok_and(|count| count != 0)
}

impl IdleGuest {
    fn start(guest: Guest, instance: &Instance, folder: &Path) -> io::Result<Self> {
        let ((its_input, input), (messages, its_output), (report, writer)) = (io::pipe()?, io::pipe()?, io::pipe()?);
        let mut its_report = duplicate_above_devices(OwnedFd::from(writer))?;
        let become_guest = || -> Result<Infallible, Error> {
            signals::reset_all();
            _ = setsid();
            set_parent_process_death_signal(Some(Signal::KILL))
                .and_then(|()| dup2_stdin(&its_input))
                .and_then(|()| dup2_stdout(&its_output))
                .and_then(|()| dup2_stderr(&its_output))
                .map_err(|cause| instance.cannot("open")(cause.into()))?;
            let (title, layer) = (std::env::args_os().collect::<Vec<_>>(), instance.layer_file());
            let (exec_folder, layer_file) = (Some(folder), Some(layer.as_path()));
            Ok(guest.start(Start { title: &title, exec_folder, layer_file, ..Start::default() })?)
        };
        signals::set_ignored(libc::SIGCHLD, false);
        let child = process::fork(|| {
            let Err(error) = become_guest();
            _ = write!(its_report, "{error}");
            1
        })?;
        let process = Process::find(child.as_raw_pid())?;
        Ok(Self { handle: process.open()?, process, input: Some(input), messages, report })
    }

    /// Returns false if the instance's own guest comes first.
    fn await_start(&mut self, instance: &Instance) -> Result<bool, Error> {
        while !is_ready(&self.report, &POLL_INTERVAL) {
            if instance.live_guest().is_some() {
                return Ok(false);
            }
        }
        let mut message = String::new();
        self.report.read_to_string(&mut message).map_err(instance.cannot("open"))?;
        if message.is_empty() { Ok(true) } else { Err(Error::Remote { message }) }
    }

    /// Its status tells whether all that it wrote has reached the disks.
    fn finish(mut self, instance: &Instance) -> Result<(), Error> {
        self.input = None;
        if is_ready(&self.handle, &END_TIMEOUT) && self.process.exit_status(&self.handle) == Some(0) {
            return Ok(());
        }
        let mut bytes = [0; 2048];
        let length =
            if is_ready(&self.messages, &POLL_INTERVAL) { self.messages.read(&mut bytes).unwrap_or(0) } else { 0 };
        let last_line =
            bytes[..length].trim_ascii_end().rsplit(|byte| *byte == b'\n').next().filter(|it| !it.is_empty());
        let last_line =
            last_line.map_or(&b"its guest was killed"[..], |it| it.strip_prefix(b"solo5-nabla: ").unwrap_or(it));
        Err(instance.cannot("open")(io::Error::other(Shown(OsStr::from_bytes(last_line)).to_string())))
    }
}

impl Drop for IdleGuest {
    fn drop(&mut self) {
        if self.process.is_alive() && self.process.signal(libc::SIGKILL).is_ok() {
            self.process.exit_status(&self.handle);
        }
    }
}

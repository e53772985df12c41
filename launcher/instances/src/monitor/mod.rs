//! The process that stays beside a running instance: it keeps its state, restarts it, and passes it its input.
//! The guest's output is left to a [`Logger`].
//!
//! It is a fork of the command that started the instance, and the guest's parent. The guest dies with it.

mod clients;
mod events;
mod guest;
mod streams;

use std::fs;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use clients::Client;
pub use guest::{Run, duplicate_above_devices, prepare};
use nabla_host::signals::{self, Set, SignalFd};
use nabla_host::{descriptors, process};
use nabla_streams::terminal::Size;
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal, setsid};
pub use streams::Streams;

use crate::instance::{Instance, Intent, SOCKET};
use crate::logger::{Ending, Logger};
use crate::message::Message;
use crate::state::{Phase, State, UNKNOWN_STATUS};
use crate::store::Store;
use crate::time::Moment;
use crate::{Error, health, log, restart};

/// How the starting command wants it.
#[derive(Default)]
pub struct Start {
    /// The instance is removed if its guest can't be started.
    pub is_new: bool,
    /// The command gets the guest's output.
    pub attach: bool,
    /// The guest ends with the command.
    pub own: bool,
    pub size: Option<Size>,
    /// The first run is a process that exists, and not the monitor's child.
    pub adopt: Option<Run>,
    /// The first run's input, in place of what the record says.
    pub input: Option<OwnedFd>,
    /// Hears whether the first run's program was started.
    pub boot_watcher: Option<OwnedFd>,
}

struct Monitor<'a> {
    instance: &'a Instance,
    state: State,
    log: log::Folder,
    /// From the start of a run until the commands are told of its end.
    logger: Option<Logger>,
    /// Those of earlier runs.
    ending_loggers: Vec<Ending>,
    listener: Option<UnixListener>,
    clients: Vec<Client>,
    signals: SignalFd,
    size: Option<Size>,
    /// Nothing is to be restarted.
    is_quitting: bool,
}

/// Starts a monitor. Its first message on the result says whether the guest has started. The monitor calls `close_copies`
/// first, to close what it must not keep open.
pub fn start(store: &Store, instance: &Instance, how: Start, close_copies: impl FnOnce()) -> Result<UnixStream, Error> {
    let kept_descriptors = instance.spec()?.inherited_descriptors();
    let (ours, theirs) = UnixStream::pair().map_err(instance.cannot("start"))?;
    let mut kept = Some(ours);
    let work = || {
        drop(kept.take());
        close_copies();
        if let Err(cause) = detach_from_caller(&kept_descriptors).and_then(|()| serve(store, instance, how, &theirs)) {
            _ = Message::Failed(instance.cannot("start")(cause).to_string()).send(&theirs);
        }
    };
    process::fork_orphan(work).map_err(instance.cannot("start"))?;
    Ok(kept.expect("only the monitor's copy is taken"))
}

#[derive(Debug, thiserror::Error)]
#[error("it has been removed")]
struct Removed;

fn serve(store: &Store, instance: &Instance, how: Start, starter: &UnixStream) -> io::Result<()> {
    let Some(lock) = instance.try_lock()? else { return Message::AlreadyRunning.send(starter) };
    if !store.has(instance) {
        return Err(io::Error::other(Removed));
    }
    let mut monitor = Monitor::new(instance, how.size)?;
    if monitor.state.guest.as_ref().is_some_and(|guest| guest.is_alive()) {
        return Message::AlreadyRunning.send(starter);
    }
    instance.set_intent(Intent::Run)?;
    let mut client = Client::new(starter.try_clone()?);
    (client.is_attached, client.is_owner) = (how.attach, how.own);
    monitor.clients.push(client);

    let is_new = how.is_new;
    let (last_message, remove) = match monitor.begin(how) {
        Ok(run) => {
            let status = monitor.supervise(run);
            (Message::Ended(status), instance.is_disposable())
        }
        Err(error) => {
            monitor.end(Phase::Exited, set_up_failed(instance).into());
            (Message::Failed(error.to_string()), is_new)
        }
    };
    _ = fs::remove_file(instance.path(SOCKET));
    if remove {
        _ = store.remove(instance, true);
    }
    // Whoever hears of the end finds the instance free.
    drop(lock);
    monitor.part(&last_message);
    Ok(())
}

/// The status of a run that never began, as `run` gives it.
fn set_up_failed(instance: &Instance) -> u8 {
    nabla_flags::set_up_status(instance.record.image_name().is_some())
}

/// Closes all that the caller may be waiting on, but for the descriptors in `kept`.
fn detach_from_caller(kept: &[RawFd]) -> io::Result<()> {
    signals::reset_all();
    signals::set_ignored(libc::SIGPIPE, true);
    _ = rustix::thread::set_name(c"nabla-monitor");
    descriptors::release_streams()?;
    // SAFETY: every descriptor that this program opens is closed on exec, so nothing here owns one that isn't.
    unsafe { descriptors::close_inherited_but(kept) }
}

impl<'a> Monitor<'a> {
    fn new(instance: &'a Instance, size: Option<Size>) -> io::Result<Self> {
        _ = fs::remove_file(instance.path(SOCKET));
        let listener = UnixListener::bind(instance.path(SOCKET))?;
        listener.set_nonblocking(true)?;
        Ok(Self {
            instance,
            state: State { restarts: 0, ..instance.written_state() },
            log: log::Folder::open(instance.path(""), instance.record.log)?,
            logger: None,
            ending_loggers: Vec::new(),
            listener: Some(listener),
            clients: Vec::new(),
            signals: SignalFd::new(Set::of(&[libc::SIGTERM, libc::SIGINT, libc::SIGHUP]))?,
            size,
            is_quitting: false,
        })
    }

    fn fork_guest(&self, input: Option<OwnedFd>, boot_watcher: Option<OwnedFd>) -> io::Result<Run> {
        let (monitor, record) = (getpid(), &self.instance.record);
        Run::new(Streams::new(record, self.size, input)?, |guest_side| {
            process::fork(|| {
                signals::reset_all();
                _ = setsid();
                if set_parent_process_death_signal(Some(Signal::KILL)).is_ok() && getppid() == Some(monitor) {
                    guest_side.become_guest(self.instance, self.state.phase == Phase::Created, boot_watcher);
                }
                set_up_failed(self.instance)
            })
            .map(|pid| pid.as_raw_pid())
        })
    }

    /// Returns once there is a guest, and tells the starting command.
    fn begin(&mut self, Start { adopt, input, boot_watcher, .. }: Start) -> Result<Run, Error> {
        let (instance, is_adopted) = (self.instance, adopt.is_some());
        let failed = |cause| instance.cannot("start")(cause);
        let outcome =
            adopt.map_or_else(|| self.fork_guest(input, boot_watcher), Ok).map_err(failed).and_then(|mut run| {
                // From here on `stop` can reach it, however long its set-up takes.
                let (guest, started, error) = (Some(run.process.clone()), Moment::now(), String::new());
                self.state.oom_killed = false;
                self.state = State { phase: Phase::Running, guest, started, error, status: 0, ..self.state.clone() };
                let written = instance.write_state(&self.state).map_err(failed);
                if is_adopted && written.is_ok() {
                    self.tell_all(&Message::Started);
                }
                let connected = written.and_then(|()| run.outcome(instance)).and_then(|network| {
                    self.state.network = network;
                    instance.write_state(&self.state).map_err(failed)
                });
                connected.inspect_err(|_| {
                    if !is_adopted && run.process.signal(libc::SIGKILL).is_ok() {
                        run.process.exit_status(&run.handle);
                    }
                })?;
                crate::events::note(instance, "start", &[]);
                health::start_checks(instance, &run.process, &run.handle);
                self.tell_all(&Message::Started);
                Ok(run)
            });
        outcome.inspect_err(|error| self.state.error = error.to_string())
    }

    /// Returns the last guest's status.
    fn supervise(&mut self, first: Run) -> i32 {
        let (mut run, mut pause) = (Some(first), Duration::ZERO);
        loop {
            let began = Instant::now();
            let status = run.map_or(set_up_failed(self.instance).into(), |mut run| {
                self.serve_until_end(&mut run);
                run.process.exit_status(&run.handle).unwrap_or(UNKNOWN_STATUS)
            });
            // By then its layer and its volumes hold all that it wrote.
            _ = nabla_volume::layer::await_helpers(&self.instance.layer_file());
            self.instance.record.volume_files().for_each(|name| _ = nabla_volume::files::current_use(name));
            if self.is_over() || !self.instance.record.restart.restarts(status, self.state.restarts) {
                return self.end(Phase::Exited, status);
            }
            self.end(Phase::Restarting, status);
            self.tell_all(&Message::Ended(status));
            pause = restart::next_pause(pause, began.elapsed());
            self.pause(pause);
            if self.is_over() {
                return self.end(Phase::Exited, status);
            }
            self.state.restarts += 1;
            run = self.begin(Start::default()).ok();
        }
    }

    fn is_over(&self) -> bool {
        self.is_quitting || self.instance.intent() != Intent::Run
    }

    fn end(&mut self, phase: Phase, status: i32) -> i32 {
        if self.state.phase == Phase::Running {
            crate::events::note(self.instance, "die", &[("exitCode", &status.to_string())]);
        }
        let finished = if self.state.phase == Phase::Restarting { self.state.finished } else { Moment::now() };
        self.state = self.state.clone().ended(phase, status, finished);
        _ = self.instance.write_state(&self.state);
        status
    }

    fn tell_all(&mut self, message: &Message) {
        if let Message::Ended(status) = message {
            self.ending_loggers.retain(|logger| !logger.is_over());
            self.ending_loggers.extend(self.logger.take().map(|logger| logger.end(*status)));
        }
        self.clients.iter_mut().for_each(|client| client.tell(message));
    }
}

//! Starts, stops, signals and removes an instance that is stored.

use std::io;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use nabla_spec::instance::restart::Policy;
use nabla_streams::exec::BootWatch;
use nabla_streams::terminal::Size;

use crate::attach::Session;
use crate::detached::{DetachedTask, ReplySocket};
use crate::instance::{Instance, Intent, POLL_INTERVAL};
use crate::message::Message;
use crate::process::Process;
use crate::state::{Phase, State};
use crate::store::Store;
use crate::{Error, events, monitor, pause};

/// A monitor that is still there this long after its guest was killed is stuck, and is killed too.
const MONITOR_TIMEOUT: Duration = Duration::from_secs(10);

/// How to stop a guest, where that differs from what its record says.
#[derive(Clone, Copy)]
pub struct Stopping {
    pub signal: Option<i32>,
    /// Seconds until SIGKILL; negative for no limit.
    pub timeout: Option<i64>,
}

/// Returns the connection to the new monitor; None if the instance was running already.
pub(crate) fn start_monitor(
    store: &Store,
    instance: &Instance,
    how: monitor::Start,
) -> Result<Option<UnixStream>, Error> {
    await_start(instance, monitor::start(store, instance, how, || {})?)
}

pub(crate) fn await_start(instance: &Instance, monitor: UnixStream) -> Result<Option<UnixStream>, Error> {
    match Message::read(&monitor) {
        Ok(Message::Started) => Ok(Some(monitor)),
        Ok(Message::AlreadyRunning) => Ok(None),
        Ok(Message::Failed(message)) => Err(Error::Remote { message }),
        _ => Err(Error::MonitorKilled(instance.name.clone())),
    }
}

/// Returns when the guest has started its program. If it can't, a new instance is removed.
pub(crate) fn start_detached(
    store: &Store,
    instance: &Instance,
    is_new: bool,
    close_copies: impl FnOnce(),
) -> Result<(), Error> {
    let (watch, watcher) = BootWatch::new().map_err(instance.cannot("start"))?;
    let (mut watch, how) = (Some(watch), monitor::Start { is_new, boot_watcher: Some(watcher), ..Default::default() });
    let close_all_copies = || {
        watch = None;
        close_copies();
    };
    await_start(instance, monitor::start(store, instance, how, close_all_copies)?)?;
    let outcome = watch.map_or(Ok(()), BootWatch::wait);
    if outcome.is_err() && is_new {
        remove(store, instance, Removal { force: true, volumes: true })?;
    }
    outcome.map_err(Error::Boot)
}

/// One that is running is left as it is.
pub fn start(store: &Store, instance: &Instance) -> Result<(), Error> {
    start_within_task(store, instance, &mut None)
}

fn start_within_task(store: &Store, instance: &Instance, reply: &mut ReplySocket) -> Result<(), Error> {
    if !instance.state().phase.is_active() {
        start_detached(store, instance, false, || *reply = None)?;
    }
    Ok(())
}

/// Returns the guest's status, or 0 if the user has detached.
pub fn start_attached(store: &Store, instance: &Instance, session: Session) -> Result<u8, Error> {
    session.check(&instance.record)?;
    let how = monitor::Start { attach: true, size: Size::of_own_terminal(), ..monitor::Start::default() };
    let monitor = if instance.state().phase.is_active() { None } else { start_monitor(store, instance, how)? };
    monitor.map_or_else(|| session.join(instance), |monitor| session.follow(instance, monitor))
}

/// Whether `--restart` asks for it to be started after a reboot.
pub fn is_due_at_boot(instance: &Instance, state: &State) -> bool {
    match instance.record.restart {
        Policy::Always => state.phase == Phase::Exited,
        Policy::UnlessStopped => state.phase == Phase::Exited && instance.intent() == Intent::Run,
        Policy::No | Policy::OnFailure(_) => false,
    }
}

impl Stopping {
    pub fn begin_stop(self, instance: &Instance) -> Result<DetachedTask, Error> {
        DetachedTask::start(instance, |_| self.stop(instance, Intent::Stop))
    }

    pub fn restart(self, store: &Store, instance: &Instance) -> Result<(), Error> {
        let work = |reply: &mut ReplySocket| {
            self.stop(instance, Intent::Restart)?;
            start_within_task(store, instance, reply).inspect(|()| events::note(instance, "restart", &[]))
        };
        DetachedTask::start(instance, work)?.finish()
    }

    fn stop(self, instance: &Instance, intent: Intent) -> Result<(), Error> {
        let record = &instance.record;
        let was_running = instance.live_guest().is_some();
        stop(instance, intent, self.signal.unwrap_or(record.stop_signal), self.timeout.unwrap_or(record.stop_timeout))?;
        if was_running {
            events::note(instance, "stop", &[]);
        }
        Ok(())
    }
}

/// Returns when the guest and its monitor are gone.
fn stop(instance: &Instance, intent: Intent, signal: i32, seconds: i64) -> Result<(), Error> {
    let failed = || instance.cannot("stop");
    let (began, mut last_sent) = (Instant::now(), None);
    let is_past = |limit: Duration| began.elapsed() >= limit;
    let timeout = u64::try_from(seconds).map_or(Duration::MAX, Duration::from_secs);
    loop {
        let (holder, guest) = (instance.holder(), instance.live_guest());
        if holder.is_none() && guest.is_none() {
            return Ok(());
        }
        // A `start` that is under way may clear it.
        instance.set_intent(intent).map_err(failed())?;
        let signal = if last_sent.is_some() && is_past(timeout) { libc::SIGKILL } else { signal };
        match guest {
            Some(guest) if last_sent != Some((guest.clone(), signal)) => {
                send(instance, &guest, signal).map_err(failed())?;
                if guest.is_stopped() {
                    pause::resume(&guest).map_err(failed())?;
                }
                last_sent = Some((guest, signal));
            }
            Some(_) => {}
            None if is_past(timeout.saturating_add(MONITOR_TIMEOUT)) => {
                let monitor = Process::find(holder.unwrap_or(0));
                monitor.and_then(|monitor| monitor.signal(libc::SIGKILL)).map_err(failed())?;
            }
            // That wakes it from its pause before a restart.
            None => _ = instance.connect(),
        }
        thread::sleep((began.elapsed() / 8).clamp(POLL_INTERVAL, 25 * POLL_INTERVAL));
    }
}

pub fn kill(instance: &Instance, signal: i32) -> Result<(), Error> {
    let state = instance.state();
    if signal == libc::SIGKILL && state.phase.is_active() {
        return stop(instance, Intent::Stop, signal, 0);
    }
    let guest = state.guest.ok_or_else(|| instance.not_running())?;
    if signal == instance.record.stop_signal {
        instance.set_intent(Intent::Stop).map_err(instance.cannot("stop"))?;
    }
    send(instance, &guest, signal).map_err(instance.cannot("signal"))
}

fn send(instance: &Instance, guest: &Process, signal: i32) -> io::Result<()> {
    events::note(instance, "kill", &[("signal", &signal.to_string())]);
    guest.signal(signal)
}

#[derive(Clone, Copy, Default)]
pub struct Removal {
    /// A guest that is running is killed.
    pub force: bool,
    /// Its anonymous volumes go too.
    pub volumes: bool,
}

pub fn remove(store: &Store, instance: &Instance, Removal { force, volumes }: Removal) -> Result<(), Error> {
    let began = Instant::now();
    while store.has(instance) {
        if force {
            stop(instance, Intent::Stop, libc::SIGKILL, 0)?;
        } else if instance.state().phase.is_active() || began.elapsed() > MONITOR_TIMEOUT {
            return Err(Error::Running(instance.name.clone()));
        }
        match instance.try_lock() {
            Ok(Some(_held)) => return store.remove(instance, volumes).map_err(instance.cannot("remove")),
            Err(cause) if store.has(instance) => return Err(instance.cannot("remove")(cause)),
            _ => thread::sleep(POLL_INTERVAL),
        }
    }
    Ok(())
}

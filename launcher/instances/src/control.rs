//! `start`, `stop`, `restart`, `kill`, `wait`, `rm` and `prune`.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use clap::Args;
use launcher::Error;
use nabla_host::text::Shown;

use crate::attach::{self, Session};
use crate::errand::{Errand, Line};
use crate::instance::{GLANCE, Instance, Intent};
use crate::message::Message;
use crate::process::{self, Process};
use crate::restart::Policy;
use crate::show::filter::{self, Filter};
use crate::state::{Phase, State};
use crate::store::{self, Store};
use crate::{for_each, monitor, print_line, signal};

/// A monitor that is still there this long after its guest was killed is stuck, and is killed too.
const MONITOR_PATIENCE: Duration = Duration::from_secs(10);

/// Returns the connection to the new monitor; None if the instance was running already.
pub fn start(store: &Store, instance: &Instance, how: monitor::Start) -> Result<Option<UnixStream>, Error> {
    instance.require_whole()?;
    await_start(instance, monitor::start(store, instance, how, || {})?)
}

pub fn await_start(instance: &Instance, monitor: UnixStream) -> Result<Option<UnixStream>, Error> {
    match Message::read(&monitor) {
        Ok(Message::Started) => Ok(Some(monitor)),
        Ok(Message::AlreadyRunning) => Ok(None),
        Ok(Message::Failed(why)) => Err(why.into()),
        _ => Err(format!("the monitor of {} was killed as it started; try `solo5-nabla start`", instance.name).into()),
    }
}

/// Returns when the guest and its monitor are gone.
fn stop(instance: &Instance, intent: Intent, signal: i32, seconds: i64) -> Result<(), Error> {
    let failed = || instance.cannot("stop");
    let (began, mut last_sent) = (Instant::now(), None);
    let is_past = |limit: Duration| began.elapsed() >= limit;
    let patience = u64::try_from(seconds).map_or(Duration::MAX, Duration::from_secs);
    loop {
        let (holder, guest) = (instance.holder(), instance.live_guest());
        if holder.is_none() && guest.is_none() {
            return Ok(());
        }
        // A `start` that is under way may clear it.
        instance.set_intent(intent).map_err(failed())?;
        let signal = if last_sent.is_some() && is_past(patience) { libc::SIGKILL } else { signal };
        match guest {
            Some(guest) if last_sent != Some((guest.clone(), signal)) => {
                guest.signal(signal).map_err(failed())?;
                last_sent = Some((guest, signal));
            }
            Some(_) => {}
            None if is_past(patience.saturating_add(MONITOR_PATIENCE)) => {
                let monitor = Process::find(holder.unwrap_or(0));
                monitor.and_then(|monitor| monitor.signal(libc::SIGKILL)).map_err(failed())?;
            }
            // That wakes it from its pause before a restart.
            None => _ = instance.connect(),
        }
        thread::sleep((began.elapsed() / 8).clamp(GLANCE, 25 * GLANCE));
    }
}

fn read_signal(text: &str) -> Result<i32, String> {
    signal::parse(text).ok_or_else(|| format!("expected {}", signal::EXPECTED))
}

#[derive(Args)]
pub struct Start {
    /// Print the guest's output, pass on signals, and end with its status
    #[arg(short, long)]
    attach: bool,
    /// The same, and pass on this command's input
    #[arg(short, long)]
    interactive: bool,
    /// Start those that --restart asks for after a reboot: always, and unless-stopped if it wasn't
    #[arg(long, conflicts_with_all = ["instances", "attach", "interactive"])]
    boot: bool,
    #[arg(value_name = "INSTANCE", required_unless_present = "boot")]
    instances: Vec<String>,
}

impl Start {
    pub fn run(mut self, store: &Store) -> Result<u8, Error> {
        if self.attach || self.interactive {
            return self.attached(store);
        }
        if self.boot {
            let is_due = |(instance, state): &(Instance, State)| match instance.record.restart {
                Policy::Always => state.phase == Phase::Exited,
                Policy::UnlessStopped => state.phase == Phase::Exited && instance.intent() == Intent::Run,
                Policy::No | Policy::OnFailure(_) => false,
            };
            self.instances = store.all()?.filter(is_due).map(|(instance, _)| instance.name).collect();
        }
        Ok(for_each(&self.instances, |word| {
            start_in_background(store, &store.find(word)?, &mut None).and_then(|()| print_line(word))
        }))
    }

    fn attached(&self, store: &Store) -> Result<u8, Error> {
        let [word] = &self.instances[..] else {
            return Err("only one instance can be attached; name one".to_owned().into());
        };
        let instance = store.find(word)?;
        let session = Session { input: self.interactive && instance.record.interactive, forward_signals: true };
        session.check(&instance.record)?;
        let how = monitor::Start { attach: true, size: attach::terminal_size(), ..monitor::Start::default() };
        let monitor = if instance.state().phase.is_active() { None } else { start(store, &instance, how)? };
        monitor.map_or_else(|| session.join(&instance), |monitor| session.follow(&instance, monitor))
    }
}

fn start_in_background(store: &Store, instance: &Instance, line: &mut Line) -> Result<(), Error> {
    if !instance.state().phase.is_active() {
        instance.require_whole()?;
        let monitor = monitor::start(store, instance, monitor::Start::default(), || *line = None)?;
        await_start(instance, monitor)?;
    }
    Ok(())
}

#[derive(Args)]
pub struct Stop {
    /// Seconds to wait before SIGKILL; -1 for no limit [default: the instance's --stop-timeout, or 10]
    #[arg(short = 't', long, alias = "time", value_name = "SECONDS", allow_negative_numbers = true)]
    timeout: Option<i64>,
    /// The signal to send first [default: the instance's --stop-signal, or SIGTERM]
    #[arg(short, long, value_parser = read_signal)]
    signal: Option<i32>,
    #[arg(value_name = "INSTANCE", required = true)]
    instances: Vec<String>,
}

impl Stop {
    fn stop_one(&self, instance: &Instance, intent: Intent) -> Result<(), Error> {
        let record = &instance.record;
        stop(instance, intent, self.signal.unwrap_or(record.stop_signal), self.timeout.unwrap_or(record.stop_timeout))
    }

    pub fn stop(self, store: &Store) -> Result<u8, Error> {
        let begin = |word: &String| {
            let instance = store.find(word)?;
            Errand::start(&instance, |_| self.stop_one(&instance, Intent::Stop))
        };
        // Many at once, so that their time-outs don't add up.
        let errands = self.instances.chunks(64).flat_map(|words| words.iter().map(begin).collect::<Vec<_>>());
        Ok(for_each(errands.zip(&self.instances), |(errand, word)| errand?.finish().and_then(|()| print_line(word))))
    }

    pub fn restart(self, store: &Store) -> Result<u8, Error> {
        Ok(for_each(&self.instances, |word| {
            let instance = store.find(word)?;
            let work = |line: &mut Line| {
                self.stop_one(&instance, Intent::Restart)?;
                start_in_background(store, &instance, line)
            };
            Errand::start(&instance, work)?.finish().and_then(|()| print_line(word))
        }))
    }
}

#[derive(Args)]
pub struct Kill {
    /// The signal to send
    #[arg(short, long, value_parser = read_signal, default_value = "KILL")]
    signal: i32,
    #[arg(value_name = "INSTANCE", required = true)]
    instances: Vec<String>,
}

impl Kill {
    pub fn run(self, store: &Store) -> Result<u8, Error> {
        Ok(for_each(&self.instances, |word| self.kill(&store.find(word)?).and_then(|()| print_line(word))))
    }

    fn kill(&self, instance: &Instance) -> Result<(), Error> {
        let state = instance.state();
        if self.signal == libc::SIGKILL && state.phase.is_active() {
            return stop(instance, Intent::Stop, self.signal, 0);
        }
        let guest = state.guest.ok_or_else(|| instance.not_running())?;
        if self.signal == instance.record.stop_signal {
            instance.set_intent(Intent::Stop).map_err(instance.cannot("stop"))?;
        }
        guest.signal(self.signal).map_err(instance.cannot("signal"))
    }
}

#[derive(Args)]
pub struct Wait {
    #[arg(value_name = "INSTANCE", required = true)]
    instances: Vec<String>,
}

impl Wait {
    pub fn run(self, store: &Store) -> Result<u8, Error> {
        process::raise_descriptor_limit();
        // Each is joined before the first is waited for, since --rm may take a later one meanwhile.
        let join = |word: &String| store.find(word).map(|instance| (instance.connect().ok(), instance));
        Ok(for_each(self.instances.iter().map(join).collect::<Vec<_>>(), |joined| {
            let (monitor, instance) = joined?;
            let told = monitor.and_then(|monitor| attach::await_status(&monitor));
            print_line(told.unwrap_or_else(|| instance.wait_for_end().status))
        }))
    }
}

#[derive(Args)]
pub struct Remove {
    /// Kill those that are running, and pass over those that don't exist
    #[arg(short, long)]
    force: bool,
    /// Changes nothing, since all volumes have names, and those are kept
    #[arg(short, long)]
    volumes: bool,
    #[arg(value_name = "INSTANCE", required = true)]
    instances: Vec<String>,
}

impl Remove {
    pub fn run(self, store: &Store) -> Result<u8, Error> {
        Ok(for_each(&self.instances, |word| match store.try_find(word)? {
            Some(instance) => remove(store, &instance, self.force).and_then(|()| print_line(word)),
            None if self.force => Ok(()),
            None => Err(store::no_such(word)),
        }))
    }
}

fn remove(store: &Store, instance: &Instance, force: bool) -> Result<(), Error> {
    let began = Instant::now();
    while store.has(instance) {
        if force {
            stop(instance, Intent::Stop, libc::SIGKILL, 0)?;
        } else if instance.state().phase.is_active() || began.elapsed() > MONITOR_PATIENCE {
            return Err(format!("{} is running; stop it first, or use `rm -f`", instance.name).into());
        }
        match instance.try_lock() {
            Ok(Some(_held)) => return store.remove(instance).map_err(instance.cannot("remove")),
            Err(cause) if store.has(instance) => return Err(instance.cannot("remove")(cause)),
            _ => thread::sleep(GLANCE),
        }
    }
    Ok(())
}

#[derive(Args)]
pub struct Prune {
    /// Don't ask first
    #[arg(short, long)]
    force: bool,
    /// Only those that match, as for `ps`
    #[arg(long, value_name = "KEY=VALUE")]
    filter: Vec<Filter>,
}

impl Prune {
    pub fn run(self, store: &Store) -> Result<u8, Error> {
        if !self.force && !is_confirmed("This will remove all stopped instances.")? {
            return Ok(0);
        }
        let stopped =
            store.all()?.filter(|(it, state)| !state.phase.is_active() && filter::pass(&self.filter, it, state));
        Ok(for_each(stopped, |(it, _)| remove(store, &it, false).and_then(|()| print_line(Shown(&it.record.id)))))
    }
}

pub fn is_confirmed(warning: &str) -> io::Result<bool> {
    write!(io::stderr(), "WARNING! {warning}\nAre you sure you want to continue? [y/N] ")?;
    let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}

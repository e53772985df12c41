//! `start`, `attach`, `stop`, `restart`, `kill`, `pause`, `unpause`, `rename`, `wait`, `rm` and `prune`.

use clap::{ArgAction, Args};
use nabla_host::text::Shown;
use nabla_instances::attach::{self, Session};
use nabla_instances::instance::Instance;
use nabla_instances::lifecycle::{self, Removal, Stopping};
use nabla_instances::store::Store;
use nabla_spec::instance::signal;

use crate::Error;
use crate::output::{for_each, is_confirmed, print_line};
use crate::show::filter::{self, Filter};

#[derive(Debug, thiserror::Error)]
#[error("expected {}", signal::EXPECTED)]
struct BadSignal;

fn read_signal(text: &str) -> Result<i32, BadSignal> {
    signal::parse(text).ok_or(BadSignal)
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
            let [word] = &self.instances[..] else { return Err(Error::SeveralAttached) };
            let instance = store.find(word)?;
            let session = Session { input: self.interactive && instance.record.interactive, forward_signals: true };
            return Ok(lifecycle::start_attached(store, &instance, session)?);
        }
        if self.boot {
            let due = store.all()?.filter(|(instance, state)| lifecycle::is_due_at_boot(instance, state));
            self.instances = due.map(|(instance, _)| instance.name).collect();
        }
        Ok(for_each(&self.instances, |word| {
            lifecycle::start(store, &store.find(word)?)?;
            print_line(word)
        }))
    }
}

#[derive(Args)]
pub struct Attach {
    /// Don't pass on this command's input
    #[arg(long)]
    no_stdin: bool,
    /// Pass on the signals that this command gets
    #[arg(long, action = ArgAction::Set, default_value_t = true, require_equals = true)]
    sig_proxy: bool,
    instance: String,
}

impl Attach {
    pub fn run(self, store: &Store) -> Result<u8, Error> {
        let instance = store.find(&self.instance)?;
        let input = instance.record.interactive && !self.no_stdin;
        Ok(Session { input, forward_signals: self.sig_proxy }.join(&instance)?)
    }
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
    fn how(&self) -> Stopping {
        Stopping { signal: self.signal, timeout: self.timeout }
    }

    pub fn stop(self, store: &Store) -> Result<u8, Error> {
        let begin = |word: &String| self.how().begin_stop(&store.find(word)?);
        // Many at once, so that their time-outs don't add up.
        let tasks = self.instances.chunks(64).flat_map(|words| words.iter().map(begin).collect::<Vec<_>>());
        Ok(for_each(tasks.zip(&self.instances), |(task, word)| {
            task?.finish()?;
            print_line(word)
        }))
    }

    pub fn restart(self, store: &Store) -> Result<u8, Error> {
        Ok(for_each(&self.instances, |word| {
            self.how().restart(store, &store.find(word)?)?;
            print_line(word)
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
        Ok(for_each(&self.instances, |word| {
            lifecycle::kill(&store.find(word)?, self.signal)?;
            print_line(word)
        }))
    }
}

#[derive(Args)]
pub struct Pause {
    #[arg(value_name = "INSTANCE", required = true)]
    instances: Vec<String>,
}

impl Pause {
    pub fn run(self, store: &Store, act: fn(&Instance) -> Result<(), nabla_instances::Error>) -> Result<u8, Error> {
        Ok(for_each(&self.instances, |word| {
            act(&store.find(word)?)?;
            print_line(word)
        }))
    }
}

#[derive(Args)]
pub struct Rename {
    instance: String,
    name: String,
}

impl Rename {
    pub fn run(self, store: &Store) -> Result<u8, Error> {
        Ok(store.rename(&store.find(&self.instance)?, &self.name).map(|()| 0)?)
    }
}

#[derive(Args)]
pub struct Wait {
    #[arg(value_name = "INSTANCE", required = true)]
    instances: Vec<String>,
}

impl Wait {
    pub fn run(self, store: &Store) -> Result<u8, Error> {
        nabla_host::descriptors::raise_limit();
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
    /// Also remove their anonymous volumes
    #[arg(short, long)]
    volumes: bool,
    #[arg(value_name = "INSTANCE", required = true)]
    instances: Vec<String>,
}

impl Remove {
    pub fn run(self, store: &Store) -> Result<u8, Error> {
        Ok(for_each(&self.instances, |word| match store.find(word) {
            Err(nabla_instances::Error::NoSuchInstance { .. }) if self.force => Ok(()),
            instance => {
                lifecycle::remove(store, &instance?, Removal { force: self.force, volumes: self.volumes })?;
                print_line(word)
            }
        }))
    }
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
        Ok(for_each(stopped, |(instance, _)| {
            lifecycle::remove(store, &instance, Removal::default())?;
            print_line(Shown(&instance.record.id))
        }))
    }
}

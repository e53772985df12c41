//! `exec`.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use nabla_flags::Shell;
use nabla_host::descriptors::release_streams;
use nabla_host::process;
use nabla_host::text::say;
use nabla_instances::attach;
use nabla_instances::instance::Instance;
use nabla_instances::store::Store;
use nabla_spec::environment::{self, DEFAULT_TERMINAL};
use nabla_spec::{Bytes, User, capabilities};
use nabla_streams::exec::{self, Linger, Request, Session};
use nabla_streams::terminal::Size;

use crate::Error;

/// As in Docker, a command that leaves a daemon behind still returns.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Exec {
    /// Run it in the background
    #[arg(short, long)]
    detach: bool,
    /// Pass on this command's input
    #[arg(short, long)]
    interactive: bool,
    /// Give it a terminal
    #[arg(short, long)]
    tty: bool,
    /// Set a variable; without a value, pass on this shell's
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// Read such lines from a file
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// By name or number [default: the instance's]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// The working folder [default: the instance's]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Give it every capability
    #[arg(long)]
    privileged: bool,
    /// The instance, and then the command
    #[arg(value_names = ["INSTANCE", "COMMAND"], num_args = 2.., required = true, trailing_var_arg = true)]
    words: Vec<OsString>,
}

impl Exec {
    pub fn run(self, store: &Store) -> Result<u8, Error> {
        let instance = store.find(&self.words[0].to_string_lossy())?;
        if instance.state().guest.ok_or_else(|| instance.not_running())?.is_stopped() {
            return Err(nabla_instances::Error::Paused(instance.name).into());
        }
        let has_input = self.interactive && !self.detach;
        attach::check_input(has_input, self.tty)?;
        let size = Size::of_own_terminal().unwrap_or(attach::DEFAULT_SIZE);
        let status = Session::start(&instance.path(""), &self.request(&instance)?, size).and_then(|session| {
            if !self.detach {
                return session.relay(has_input, Linger::For(LINGER));
            }
            process::fork_orphan(|| {
                _ = release_streams().map(|()| session.relay_in_background(false, Linger::UntilClosed))
            })?;
            Ok(0)
        });
        Ok(status.unwrap_or_else(|cause| {
            let status = cause.status();
            say(Error::Exec { instance: instance.name, cause });
            status
        }))
    }

    /// What the instance's own program got, with this command's changes.
    fn request(&self, instance: &Instance) -> Result<Request, Error> {
        let changes = self.environment_changes()?;
        if self.workdir.as_ref().is_some_and(|path| !path.is_absolute()) {
            return Err(Error::RelativeFolder);
        }
        let linux = instance.spec()?.linux().ok_or_else(|| Error::NoProcesses(instance.name.clone()))?;
        if linux.pids_limit == Some(1) {
            return Err(Error::Exec { instance: instance.name.clone(), cause: exec::Error::NotOffered });
        }
        let mut process = linux.process.clone();
        // As in Docker, an empty one leaves the instance's, and doesn't mean root.
        if let Some(wanted) = self.user.as_ref().filter(|user| !user.is_empty()) {
            match Session::accounts(&instance.path("")) {
                Ok([passwd, groups]) => process.user = User::find(wanted, &passwd, &groups)?,
                // The session's start says why.
                Err(exec::Error::NotOffered) => {}
                Err(cause) => return Err(Error::Exec { instance: instance.name.clone(), cause }),
            }
        }
        process.user.join(&linux.added_groups);
        if self.privileged {
            process.privileges.bounding = capabilities::ALL;
        }
        if let Some(folder) = &self.workdir {
            process.working_folder = Bytes::new(folder);
        }
        let arguments = self.words[1..].iter().cloned().map(OsString::into_vec).collect();
        let mut request = Request { terminal: self.tty, ..nabla_instances::exec::request(&process, arguments) };
        environment::apply(&mut request.environment, changes);
        if self.tty && environment::value(&request.environment, "TERM").is_none() {
            request.environment.push(DEFAULT_TERMINAL.into());
        }
        Ok(request)
    }

    fn environment_changes(&self) -> Result<environment::Changes, Error> {
        let (lookup, mut changes) = (Shell::current().variable, Vec::new());
        for path in &self.env_file {
            changes.extend(nabla_flags::read_env_file(path, lookup)?);
        }
        for entry in &self.env {
            changes.push(environment::change(entry.as_bytes(), lookup).ok_or(Error::Variable)?);
        }
        Ok(changes)
    }
}

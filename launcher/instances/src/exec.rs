//! `exec`.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use launcher::Error;
use launcher::linux::environment;
use nabla_streams::exec::{Linger, Request, Session};

use crate::instance::Instance;
use crate::options::DEFAULT_TERMINAL;
use crate::store::Store;
use crate::{attach, process};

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
        instance.state().guest.ok_or_else(|| instance.not_running())?;
        let has_input = self.interactive && !self.detach;
        attach::check_input(has_input, self.tty)?;
        let size = attach::terminal_size().unwrap_or(attach::DEFAULT_SIZE);
        let status = Session::start(&instance.path(""), &self.request(&instance)?, size).and_then(|session| {
            if !self.detach {
                return session.attend(has_input, Linger::For(LINGER));
            }
            process::fork_orphan(|| _ = process::close_streams().map(|()| session.attend(false, Linger::UntilClosed)))?;
            Ok(0)
        });
        Ok(status.unwrap_or_else(|error| {
            launcher::say(format_args!("can't exec in {}: {error}", instance.name));
            error.status()
        }))
    }

    /// What the instance's own program got, with this command's changes.
    fn request(&self, instance: &Instance) -> Result<Request, Error> {
        let mut changes = environment::Changes::new();
        for path in &self.env_file {
            changes.extend(environment::read_file(path)?);
        }
        for entry in &self.env {
            changes.push(environment::change(entry.as_bytes()).ok_or("-e: expected NAME=VALUE, or NAME".to_owned())?);
        }
        if self.workdir.as_ref().is_some_and(|path| !path.is_absolute()) {
            return Err("-w: expected an absolute path".to_owned().into());
        }
        let mut settings = instance.settings()?;
        settings.linux.restrictions.capabilities.is_privileged |= self.privileged;
        let process = &mut settings.linux.process;
        process.from_flags = changes;
        process.user = self.user.clone().or(process.user.take());
        process.working_folder = self.workdir.clone().map(Into::into).or(process.working_folder.take());
        let no_processes =
            || format!("{} is a unikernel, which has no processes; exec is for Linux images", instance.name);
        let accounts = match self.user.as_ref().map(|_| Session::accounts(&instance.path(""))).transpose() {
            // The next steps say why.
            Err(nabla_streams::exec::Error::NotOffered) => None,
            accounts => accounts.map_err(|error| format!("can't exec in {}: {error}", instance.name))?,
        };
        let mut launch = instance.guest(settings, accounts)?.linux.ok_or_else(no_processes)?.launch;
        if self.tty && environment::value(&launch.environment, "TERM").is_none() {
            launch.environment.push(DEFAULT_TERMINAL.into());
        }
        Ok(Request {
            arguments: self.words[1..].iter().cloned().map(OsString::into_vec).collect(),
            environment: launch.environment,
            working_folder: launch.working_folder,
            user: launch.user,
            group: launch.group,
            groups: launch.groups,
            privileges: launch.privileges,
            umask: launch.umask,
            limits: launch.limits,
            terminal: self.tty,
        })
    }
}

//! The programs that a configuration wants run on the host at each step.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use nabla_host::text::Shown;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};

use crate::config::Hook;
use crate::container::{Container, Status};
use crate::log::Log;

/// How much of a failed hook's output is shown.
const QUOTED: u64 = 2000;

#[derive(Debug, thiserror::Error)]
#[error("the {step} hook {} {cause}", Shown(path))]
pub struct Error {
    step: &'static str,
    path: PathBuf,
    cause: Failure,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("failed ({status}): {}", Shown(output.trim()))]
    Status { status: ExitStatus, output: String },
    #[error("took more than its {0} s")]
    Timeout(u32),
    #[error("can't be run: its path must be absolute")]
    Relative,
    #[error("can't be run: {0}")]
    Io(#[from] io::Error),
}

/// Stops at the first that fails.
pub fn run(step: &'static str, hooks: &[Hook], container: &Container, status: Status) -> Result<(), Error> {
    hooks.iter().try_for_each(|hook| {
        run_one(hook, &container.state_as(status).to_string()).map_err(|cause| Error {
            step,
            path: hook.path.clone(),
            cause,
        })
    })
}

/// For the steps that can't be undone.
pub fn run_or_warn(step: &'static str, hooks: &[Hook], container: &Container, status: Status, log: &Log) {
    hooks.chunks(1).filter_map(|hook| run(step, hook, container, status).err()).for_each(|error| log.warn(error));
}

/// Its streams are files, so that no child of its can hold us up.
fn run_one(hook: &Hook, state: &str) -> Result<(), Failure> {
    if !hook.path.is_absolute() {
        return Err(Failure::Relative);
    }
    let scratch = || memfd_create("hook", MemfdFlags::CLOEXEC).map(File::from).map_err(io::Error::from);
    let (mut input, mut output) = (scratch()?, scratch()?);
    input.write_all(state.as_bytes())?;
    input.rewind()?;

    let mut command = Command::new(&hook.path);
    if let Some((name, arguments)) = hook.args.split_first() {
        command.arg0(name).args(arguments);
    }
    if !hook.env.is_empty() {
        command.env_clear().envs(hook.env.iter().filter_map(|variable| variable.split_once('=')));
    }
    let mut child =
        command.process_group(0).stdin(input).stdout(output.try_clone()?).stderr(output.try_clone()?).spawn()?;
    let timeout = hook.timeout.filter(|seconds| *seconds > 0);
    let is_late = kill_if_late(Pid::from_child(&child), timeout)?;
    match child.wait()? {
        _ if is_late => Err(Failure::Timeout(timeout.unwrap_or_default())),
        status if status.success() => Ok(()),
        status => {
            let mut said = Vec::new();
            output.rewind()?;
            output.take(QUOTED).read_to_end(&mut said)?;
            Err(Failure::Status { status, output: String::from_utf8_lossy(&said).into() })
        }
    }
}

/// Waits for the hook to end, and tells whether it had to be killed.
fn kill_if_late(hook: Pid, seconds: Option<u32>) -> io::Result<bool> {
    let timeout = seconds.map(|seconds| Timespec { tv_sec: seconds.into(), tv_nsec: 0 });
    let is_late =
        poll(&mut [PollFd::new(&pidfd_open(hook, PidfdFlags::empty())?, PollFlags::IN)], timeout.as_ref())? == 0;
    if is_late {
        kill_process_group(hook, Signal::KILL)?;
    }
    Ok(is_late)
}

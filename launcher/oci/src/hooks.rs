//! The programs that a configuration wants run on the host at each step.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus};

use nabla_host::text::Shown;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};

use crate::Result;
use crate::config::Hook;
use crate::container::{Container, Status};
use crate::log::Log;

/// How much of a failed hook's output is shown.
const QUOTED: u64 = 2000;

/// Stops at the first that fails.
pub fn run(step: &str, hooks: &[Hook], container: &Container, status: Status) -> Result<()> {
    for hook in hooks {
        let problem = match run_one(hook, &container.state_as(status).to_string()) {
            Ok((Some(status), _)) if status.success() => continue,
            Ok((Some(status), output)) => format!("failed ({status}): {}", Shown(output.trim())),
            Ok((None, _)) => format!("took more than its {} s", hook.timeout.unwrap_or_default()),
            Err(cause) => format!("can't be run: {cause}"),
        };
        return Err(format!("the {step} hook {} {problem}", Shown(&hook.path)).into());
    }
    Ok(())
}

/// For the steps that can't be undone.
pub fn run_or_warn(step: &str, hooks: &[Hook], container: &Container, status: Status, log: &Log) {
    hooks.chunks(1).filter_map(|hook| run(step, hook, container, status).err()).for_each(|error| log.warn(error));
}

/// No status means that its time ran out. Its streams are files, so that no child of its can hold us up.
fn run_one(hook: &Hook, state: &str) -> io::Result<(Option<ExitStatus>, String)> {
    if !hook.path.is_absolute() {
        return Err(io::Error::other("its path must be absolute"));
    }
    let scratch = || memfd_create("hook", MemfdFlags::CLOEXEC).map(File::from);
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
    let pid = Pid::from_child(&child);
    let patience = hook.timeout.filter(|it| *it > 0).map(|seconds| Timespec { tv_sec: seconds.into(), tv_nsec: 0 });
    let is_late =
        poll(&mut [PollFd::new(&pidfd_open(pid, PidfdFlags::empty())?, PollFlags::IN)], patience.as_ref())? == 0;
    if is_late {
        kill_process_group(pid, Signal::KILL)?;
    }
    let status = child.wait()?;
    let mut said = Vec::new();
    output.rewind()?;
    output.take(QUOTED).read_to_end(&mut said)?;
    Ok(((!is_late).then_some(status), String::from_utf8_lossy(&said).into()))
}

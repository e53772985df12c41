//! `run`: a container's whole life in one command.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nabla_host::process::shell_status;
use nabla_host::signals::{self, Set};
use nabla_streams::terminal::relay_master;
use rustix::process::{self, Pid, WaitOptions};

use crate::command_line::{Create, Globals};
use crate::processes::Identity;
use crate::{Result, create, failed_to, lifecycle};

pub fn run(globals: &Globals, options: &Create) -> Result<u8> {
    let (container, master) = create::create(globals, options, !options.detach)?;
    signals::set_ignored(libc::SIGCHLD, false);
    Set::ALL.block();
    let status = match (lifecycle::start(&container, &globals.log), container.record.guest, master) {
        (Ok(()), Some(guest), Some(master)) => {
            let relayed =
                relay_master(master, |signal| guest.signal_guest(signal).unwrap_or_else(|it| globals.log.warn(it)));
            relayed.map_err(Into::into).and_then(|()| forward_signals(guest))
        }
        (Ok(()), Some(guest), None) if !options.detach => forward_signals(guest),
        (Ok(()), ..) => return Ok(0),
        (Err(error), ..) => Err(error),
    };
    lifecycle::destroy(&container, &globals.log)?;
    status
}

/// Passes signals on until the guest ends, and returns its status as a shell shows it.
fn forward_signals(guest: Identity) -> Result<u8> {
    loop {
        let ended = process::waitpid(Pid::from_raw(guest.pid), WaitOptions::NOHANG).map_err(failed_to("wait"))?;
        if let Some((_, status)) = ended {
            return Ok(shell_status(ExitStatus::from_raw(status.as_raw())));
        }
        match Set::ALL.wait() {
            libc::SIGCHLD | libc::SIGWINCH => {}
            signal => guest.signal_guest(signal)?,
        }
    }
}

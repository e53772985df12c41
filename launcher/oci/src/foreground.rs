//! `run`: a container's whole life in one command.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nabla_host::process::shell_status;
use nabla_host::signals::{self, Set};
use rustix::process::{self, Pid, WaitOptions};

use crate::command_line::{Create, Globals};
use crate::console::Relay;
use crate::processes::Identity;
use crate::{Result, create, failed_to, lifecycle};

pub fn run(globals: &Globals, options: &Create) -> Result<u8> {
    let (container, master) = create::create(globals, options, !options.detach)?;
    signals::set_ignored(libc::SIGCHLD, false);
    Set::ALL.block();
    let relay = master.and_then(|master| Relay::start(master).map_err(|cause| globals.log.warn(cause)).ok());
    let status = match (lifecycle::start(&container, &globals.log), container.record.guest) {
        (Ok(()), Some(guest)) if !options.detach => forward_signals(guest, relay.as_ref()),
        (Ok(()), _) => return Ok(0),
        (Err(error), _) => Err(error),
    };
    lifecycle::destroy(&container, &globals.log)?;
    if let Some(relay) = relay {
        relay.finish();
    }
    status
}

/// Passes signals on until the guest ends, and returns its status as a shell shows it.
fn forward_signals(guest: Identity, relay: Option<&Relay>) -> Result<u8> {
    loop {
        let ended = process::waitpid(Pid::from_raw(guest.pid), WaitOptions::NOHANG).map_err(failed_to("wait"))?;
        if let Some((_, status)) = ended {
            return Ok(shell_status(ExitStatus::from_raw(status.as_raw())));
        }
        match Set::ALL.wait() {
            -1 | libc::SIGCHLD => {}
            libc::SIGWINCH => relay.into_iter().for_each(Relay::resize),
            signal => guest.signal_guest(signal)?,
        }
    }
}

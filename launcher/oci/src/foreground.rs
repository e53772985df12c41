//! `run`: a container's whole life in one command.

use std::mem::MaybeUninit;

use rustix::process::{self, Pid, WaitOptions};

use crate::command_line::{Arguments, Globals};
use crate::console::Relay;
use crate::processes::Identity;
use crate::{Result, create, failed_to, lifecycle};

pub fn run(globals: &Globals, arguments: &Arguments) -> Result<u8> {
    let (container, master) = create::create(globals, arguments, !arguments.has("--detach"))?;
    let signals = block_signals();
    let relay = master.and_then(|master| Relay::start(master).map_err(|cause| globals.log.warn(cause)).ok());
    let status = match (lifecycle::start(&container, &globals.log), container.record.guest) {
        (Ok(()), Some(guest)) if !arguments.has("--detach") => attend(guest, &signals, relay.as_ref()),
        (Ok(()), _) => return Ok(0),
        (Err(error), _) => Err(error),
    };
    lifecycle::destroy(&container, &globals.log)?;
    if let Some(relay) = relay {
        relay.finish();
    }
    status
}

fn block_signals() -> libc::sigset_t {
    let mut all = MaybeUninit::uninit();
    // SAFETY: `sigfillset` fills it in.
    unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::sigfillset(all.as_mut_ptr());
        libc::sigprocmask(libc::SIG_BLOCK, all.as_ptr(), std::ptr::null_mut());
        all.assume_init()
    }
}

/// Passes signals on until the guest ends, and returns its status as a shell shows it.
fn attend(guest: Identity, signals: &libc::sigset_t, relay: Option<&Relay>) -> Result<u8> {
    loop {
        let ended = process::waitpid(Pid::from_raw(guest.pid), WaitOptions::NOHANG).map_err(failed_to("wait"))?;
        if let Some((_, status)) = ended {
            let number = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
            return Ok(number.and_then(|number| number.try_into().ok()).unwrap_or(1));
        }
        // SAFETY: it only reads the set.
        match unsafe { libc::sigwaitinfo(signals, std::ptr::null_mut()) } {
            -1 | libc::SIGCHLD => {}
            libc::SIGWINCH => relay.into_iter().for_each(Relay::resize),
            signal => guest.signal_guest(signal)?,
        }
    }
}

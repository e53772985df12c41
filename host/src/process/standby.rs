//! Replaces a supervisor that is killed.
//!
//! Three processes share one table of descriptors: a standby, its child the supervisor, and that one's worker. If the
//! supervisor is killed, the worker dies with it and the standby makes another. If the standby is killed, the supervisor
//! ends its worker and takes the standby's place.

use std::io;

use rustix::io::Errno;
use rustix::process::{self, Signal, WaitId, WaitIdOptions, WaitOptions, getpid, getppid};

use super::supervisor::is_crash;
use super::{Pid, Role, Supervisor, Watch, exit, wait};
use crate::signals::Set;

/// Tells the supervisor of the standby's end.
const ORPHANED: Signal = Signal::USR1;

struct Standby;

impl Watch for Standby {
    /// No two workers may run at once, and the last one is now our child.
    fn recover(&mut self) -> io::Result<bool> {
        while let Ok(_) | Err(Errno::INTR) = process::wait(WaitOptions::empty()) {}
        Ok(true)
    }
}

struct Ward {
    standby: Pid,
    is_orphan: bool,
    crash: Option<i32>,
}

impl Watch for Ward {
    fn watch(&mut self, worker: Pid) -> io::Result<bool> {
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        loop {
            if let Some(status) = process::waitid(WaitId::Pid(worker), peek)? {
                self.crash = status.terminating_signal().filter(|signal| is_crash(*signal));
                return Ok(true);
            }
            if getppid() != Some(self.standby) {
                self.is_orphan = true;
                process::kill_process(worker, Signal::KILL)?;
                return wait(worker).map(|_| false);
            }
            Set::of(&[libc::SIGCHLD, ORPHANED.as_raw()]).wait();
        }
    }
}

impl Supervisor {
    /// Returns only in each new worker, with the signal by which the one before crashed, if it did. The other processes
    /// exit once a worker has ended that isn't to be replaced.
    pub fn run_with_standby(&self, standby: &Self) -> io::Result<Option<i32>> {
        let name = rustix::thread::name()?;
        Set::of(&[libc::SIGCHLD, ORPHANED.as_raw()]).block();
        loop {
            rustix::thread::set_name(&name)?;
            process::set_child_subreaper(Some(getpid()))?;
            let mut ward = Ward { standby: getpid(), is_orphan: false, crash: None };
            if standby.run(&mut Standby)? != Role::Worker {
                exit(0);
            }
            process::set_parent_process_death_signal(Some(ORPHANED))?;
            let supervisor = getpid();
            if self.run(&mut ward)? == Role::Worker {
                process::set_parent_process_death_signal(Some(Signal::KILL))?;
                return if getppid() == Some(supervisor) { Ok(ward.crash) } else { exit(0) };
            }
            if !ward.is_orphan {
                exit(0);
            }
            process::set_parent_process_death_signal(None)?;
        }
    }
}

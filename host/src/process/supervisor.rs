//! Replaces a worker that is killed.
//!
//! A supervisor holds what must outlast a worker, such as rings and sockets, so the guest sees only a pause. Each
//! worker is a fork of it. It reads nothing that a guest wrote, and has no filter, since its workers would inherit that.

use std::ffi::CStr;
use std::io;
use std::os::fd::RawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use rustix::thread::{name, set_name};

use super::fork::{clone, fork_and_continue};
use super::helper::fork_named;
use super::{Pid, wait};
use crate::signals;

/// The signals that a process brings on itself.
const CRASHES: [i32; 8] = {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP, SIGXCPU};
    [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP, SIGXCPU]
};
/// Between two starts, so that a worker that always dies can't take a whole core.
const LEAST_INTERVAL: Duration = Duration::from_millis(5);
/// Whatever had a worker killed may leave no memory or process for the next at first.
const PATIENCE: Duration = Duration::from_secs(30);

/// One entry of [`crate::helpers`].
pub struct Supervisor {
    /// What `ps` shows, in at most 15 bytes. Workers have the name that the process had before.
    pub name: &'static CStr,
    /// Supervisor and worker have one table of descriptors, so what a worker opens stays open when it is killed. The
    /// supervisor must then neither open nor close any.
    pub shares_descriptors: bool,
    /// False for a worker that reads a guest's bytes, or the guest could try an attack on it until it works.
    pub replaces_crashed: bool,
}

/// What one server's supervisor does besides starting workers. `()` does nothing.
pub trait Watch {
    /// Called while `worker` runs. Returning false leaves it running, and ends the supervision.
    fn watch(&mut self, _worker: Pid) -> io::Result<bool> {
        Ok(true)
    }

    /// Clears up after a worker that was killed. Returning false ends the supervision.
    fn recover(&mut self) -> io::Result<bool> {
        Ok(true)
    }
}

impl Watch for () {}

/// Which process [`Supervisor::run`] has returned in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Worker,
    /// No more workers are needed. If a signal ended the last one, this is its number.
    Supervisor {
        fatal_signal: Option<i32>,
    },
}

/// Whether another process or the kernel ended it, and not a fault of its own.
pub fn was_killed(status: ExitStatus) -> bool {
    status.signal().is_some_and(|signal| !is_crash(signal))
}

pub(super) fn is_crash(signal: i32) -> bool {
    CRASHES.contains(&signal)
}

impl Supervisor {
    /// As [`Helper::fork`](super::Helper::fork), for a supervisor that waits to be needed before it runs its program.
    pub fn fork(&self, kept: &[RawFd], work: impl FnOnce() -> u8) -> io::Result<Pid> {
        fork_named(self.name, kept, || {
            signals::ignore_requests_to_stop();
            work()
        })
    }

    fn fork_worker(&self, patience: Duration) -> io::Result<Option<Pid>> {
        let start = Instant::now();
        loop {
            match if self.shares_descriptors { clone(libc::CLONE_FILES) } else { fork_and_continue() } {
                Err(_) if start.elapsed() < patience => std::thread::sleep(10 * LEAST_INTERVAL),
                outcome => return outcome,
            }
        }
    }

    /// Returns in each new worker, and in this process once a worker has ended that isn't to be replaced.
    pub fn run(&self, server: &mut impl Watch) -> io::Result<Role> {
        signals::set_ignored(libc::SIGCHLD, false);
        signals::ignore_requests_to_stop();
        let worker_name = name()?;
        set_name(self.name)?;
        let mut patience = Duration::ZERO;
        loop {
            let started = Instant::now();
            let Some(worker) = self.fork_worker(std::mem::replace(&mut patience, PATIENCE))? else {
                set_name(&worker_name)?;
                return Ok(Role::Worker);
            };
            let status = server.watch(worker)?.then(|| wait(worker)).transpose()?;
            let fatal_signal = status.and_then(|status| status.signal());
            let is_replaced = status.is_some_and(was_killed) || self.replaces_crashed && fatal_signal.is_some();
            if !is_replaced || !server.recover()? {
                return Ok(Role::Supervisor { fatal_signal });
            }
            std::thread::sleep(LEAST_INTERVAL.saturating_sub(started.elapsed()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::{exit, succeeds_in_child};

    struct Replacements(usize);

    impl Watch for Replacements {
        fn recover(&mut self) -> io::Result<bool> {
            self.0 += 1;
            Ok(true)
        }
    }

    /// Each worker raises the next of `signals`, and the one after those exits.
    fn ends_with(replaces_crashed: bool, signals: &[i32], replaced: usize, fatal_signal: Option<i32>) -> bool {
        succeeds_in_child(|| {
            let supervisor = Supervisor { name: c"test", shares_descriptors: false, replaces_crashed };
            let mut count = Replacements(0);
            let role = supervisor.run(&mut count).unwrap();
            if role == Role::Worker {
                _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
                // SAFETY: the signal has no handler.
                signals.get(count.0).inspect(|signal| _ = unsafe { libc::raise(**signal) });
                exit(0);
            }
            (role, count.0) == (Role::Supervisor { fatal_signal }, replaced)
        })
    }

    #[test]
    fn a_killed_worker_is_replaced_and_a_crashed_one_only_on_request() {
        assert!(ends_with(false, &[libc::SIGKILL, libc::SIGKILL], 2, None));
        assert!(ends_with(false, &[libc::SIGKILL, libc::SIGSYS], 1, Some(libc::SIGSYS)));
        assert!(ends_with(true, &[libc::SIGSYS], 1, None));
    }
}

//! The host's processes: telling that one is still the same, signalling it, and finding its descendants.

use std::ffi::CStr;
use std::fs;
use std::os::fd::OwnedFd;

use nabla_host::process::{Stat, Table};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// From 1 up.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP \
                       TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

/// A process id alone may come to mean another process.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
pub struct Identity {
    pub pid: i32,
    /// In ticks since the host booted.
    pub started: u64,
}

impl Identity {
    /// None if it has ended.
    pub fn of(pid: i32) -> Option<Self> {
        Self::with_stat(pid, &Stat::read(pid)?)
    }

    fn with_stat(pid: i32, stat: &Stat) -> Option<Self> {
        (!stat.has_ended()).then(|| Self { pid, started: stat.field(Stat::START) })
    }

    pub fn is_alive(self) -> bool {
        Self::of(self.pid) == Some(self)
    }

    pub fn is_called(self, name: &CStr) -> bool {
        fs::read(format!("/proc/{}/comm", self.pid)).is_ok_and(|own| own.trim_ascii_end() == name.to_bytes())
    }

    fn open(self) -> Option<OwnedFd> {
        pidfd_open(Pid::from_raw(self.pid)?, PidfdFlags::empty()).ok().filter(|_| self.is_alive())
    }

    /// One that has ended needs no signal.
    pub fn signal(self, signal: i32) -> Result<()> {
        // SAFETY: the signal is for another process, so none that libc reserves in this one is disturbed.
        match self.open().map(|process| pidfd_send_signal(process, unsafe { Signal::from_raw_unchecked(signal) })) {
            Some(Err(errno)) if errno != Errno::SRCH => Err(Error::Signal { pid: self.pid, cause: errno.into() }),
            _ => Ok(()),
        }
    }

    /// As [`Identity::signal`]. But Linux drops a signal that would end the first process of a PID namespace, and a
    /// unikernel handles none, so there such a signal becomes SIGKILL.
    pub fn signal_guest(self, signal: i32) -> Result<()> {
        use libc::{SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).unwrap_or_default();
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
        let holds = |name| u64::from_str_radix(field(name).trim(), 16).is_ok_and(|set| set >> (signal - 1) & 1 != 0);
        let is_dropped = field("NSpid:").ends_with("\t1")
            && !["SigBlk:", "SigCgt:", "SigIgn:"].into_iter().any(holds)
            && ![SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH].contains(&signal);
        self.signal(if is_dropped { libc::SIGKILL } else { signal })
    }

    /// False if it is still there after that many seconds.
    pub fn wait_for_end(self, seconds: u32) -> bool {
        let Some(process) = self.open() else { return true };
        let timeout = Timespec { tv_sec: seconds.into(), tv_nsec: 0 };
        poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&timeout)) == Ok(1)
    }

    /// Itself first.
    pub fn with_descendants(self) -> Vec<Self> {
        let table = Table::read();
        let family = table.family(self.is_alive().then_some(self.pid));
        family.into_iter().filter_map(|(pid, stat)| Self::with_stat(pid, stat)).collect()
    }
}

pub fn signal_number(word: &str) -> Option<i32> {
    let text = word.to_ascii_uppercase();
    let name = text.strip_prefix("SIG").unwrap_or(&text);
    let by_name = || SIGNALS.split_whitespace().zip(1..).find(|(known, _)| *known == name).map(|(_, number)| number);
    text.parse().ok().filter(|number| (0..=64).contains(number)).or_else(by_name)
}

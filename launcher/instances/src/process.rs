//! Processes of the host, known in a way that a reused pid can't confuse.

use std::fs;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nabla_host::process::{Stat, Table};
use rustix::process::{Pid, PidfdFlags, WaitOptions, pidfd_open, waitpid};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: i32,
    /// In clock ticks since the boot.
    start: u64,
    boot: String,
}

fn boot() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

impl Process {
    pub fn find(pid: i32) -> io::Result<Self> {
        let stat = Stat::read(pid).ok_or(rustix::io::Errno::SRCH)?;
        Ok(Self { pid, start: stat.field(Stat::START), boot: boot() })
    }

    pub fn is_of_this_boot(&self) -> bool {
        self.boot == boot()
    }

    fn stat(&self) -> Option<Stat> {
        Stat::read(self.pid).filter(|stat| stat.field(Stat::START) == self.start && self.is_of_this_boot())
    }

    pub fn is_alive(&self) -> bool {
        self.stat().is_some_and(|stat| !stat.has_ended())
    }

    pub fn is_stopped(&self) -> bool {
        self.stat().is_some_and(|stat| stat.is_stopped())
    }

    /// A guest's processes and their further cores, with this one first.
    pub fn with_forks(&self) -> Vec<Self> {
        let (table, boot) = (Table::read(), boot());
        let forks = table.forks(self.is_alive().then_some(self.pid));
        forks.into_iter().map(|(pid, stat)| Self { pid, start: stat.field(Stat::START), boot: boot.clone() }).collect()
    }

    /// The descriptor becomes readable when the process ends.
    pub fn open(&self) -> io::Result<OwnedFd> {
        let gone = || io::Error::from_raw_os_error(libc::ESRCH);
        let handle = pidfd_open(Pid::from_raw(self.pid.max(0)).ok_or_else(gone)?, PidfdFlags::empty())?;
        self.stat().map(|_| handle).ok_or_else(gone)
    }

    /// A process that has ended needs no signal.
    pub fn signal(&self, signal: i32) -> io::Result<()> {
        // SAFETY: the call takes no pointer but the null one.
        let send = |handle: OwnedFd| match unsafe {
            libc::syscall(libc::SYS_pidfd_send_signal, handle.as_raw_fd(), signal, 0_usize, 0)
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        };
        match self.open().and_then(send) {
            Err(cause) if cause.raw_os_error() == Some(libc::ESRCH) => Ok(()),
            result => result,
        }
    }

    /// The status, as a shell shows it, of a process that has ended. A child is reaped.
    ///
    /// Another's child shows it in `/proc` until its parent has waited. From Linux 6.15 on, `handle` keeps it after that.
    pub fn exit_status(&self, handle: impl AsFd) -> Option<i32> {
        let of_child = || Some(shell_status(waitpid(Pid::from_raw(self.pid), WaitOptions::empty()).ok()??.1.as_raw()));
        of_child().or_else(|| self.zombie_status()).or_else(|| kept_status(handle).map(shell_status))
    }

    /// Of a process that has ended, and that its parent has yet to wait for.
    pub fn zombie_status(&self) -> Option<i32> {
        self.stat()?.field(Stat::EXIT_STATUS).try_into().ok().map(shell_status)
    }
}

fn shell_status(raw: i32) -> i32 {
    nabla_host::process::shell_status(ExitStatus::from_raw(raw)).into()
}

fn kept_status(handle: impl AsFd) -> Option<i32> {
    let wanted = libc::PIDFD_INFO_EXIT.into();
    // SAFETY: zeroes are valid for the structure, whose size the request carries.
    unsafe {
        let mut information: libc::pidfd_info = std::mem::zeroed();
        information.mask = wanted;
        let result = libc::ioctl(handle.as_fd().as_raw_fd(), libc::PIDFD_GET_INFO, &raw mut information);
        (result == 0 && information.mask & wanted != 0).then_some(information.exit_code)
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn another_process_with_the_same_pid_is_left_alone() {
        let mut child = Command::new("sleep").arg("100").spawn().unwrap();
        let real = Process::find(child.id().cast_signed()).unwrap();
        for earlier in
            [Process { start: real.start - 1, ..real.clone() }, Process { boot: "other".into(), ..real.clone() }]
        {
            assert!(!earlier.is_alive());
            earlier.signal(libc::SIGKILL).unwrap();
        }
        real.signal(libc::SIGTERM).unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
    }
}

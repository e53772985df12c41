//! Processes of the host, known in a way that a reused pid can't confuse.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::process::{Pid, PidfdFlags, WaitOptions, pidfd_open, waitpid};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: i32,
    /// In clock ticks since the boot.
    start: u64,
    boot: String,
}

/// `/proc/PID/stat`, from its third field on.
pub struct Stat(String);

impl Stat {
    pub const PARENT: usize = 4;
    /// Its own time as user and as system.
    pub const TIMES: [usize; 2] = [14, 15];
    pub const START: usize = 22;
    pub const RESIDENT_PAGES: usize = 24;
    const EXIT_STATUS: usize = 52;

    pub fn read(pid: i32) -> Option<Self> {
        Self::parse(&fs::read(format!("/proc/{pid}/stat")).ok()?)
    }

    pub fn parse(line: &[u8]) -> Option<Self> {
        Some(Self(String::from_utf8_lossy(line).rsplit_once(") ")?.1.into()))
    }

    /// Numbered as in proc(5), from 3.
    pub fn text(&self, number: usize) -> &str {
        self.0.split_whitespace().nth(number - 3).unwrap_or_default()
    }

    pub fn field(&self, number: usize) -> u64 {
        self.text(number).parse().unwrap_or(0)
    }
}

/// Every process of the host, at one time.
pub struct Table {
    processes: HashMap<i32, Stat>,
    children: HashMap<u64, Vec<i32>>,
}

impl Table {
    pub fn read() -> Self {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let mut children = HashMap::<_, Vec<_>>::new();
        let processes: HashMap<_, _> = pids.filter_map(|pid| Some((pid, Stat::read(pid)?))).collect();
        processes.iter().for_each(|(pid, stat)| children.entry(stat.field(Stat::PARENT)).or_default().push(*pid));
        Self { processes, children }
    }

    /// The process and its descendants.
    pub fn family(&self, head: Option<i32>) -> Vec<(i32, &Stat)> {
        let mut family: Vec<_> = head.and_then(|pid| Some((pid, self.processes.get(&pid)?))).into_iter().collect();
        for index in 0..self.processes.len() {
            let Some(&(parent, _)) = family.get(index) else { break };
            let children = self.children.get(&parent.unsigned_abs().into()).into_iter().flatten();
            family.extend(children.map(|pid| (*pid, &self.processes[pid])));
        }
        family
    }

    /// The same without the helpers, which have names of their own.
    pub fn forks(&self, head: Option<i32>) -> Vec<(i32, &Stat)> {
        let name = |pid: i32| fs::read(format!("/proc/{pid}/comm")).ok();
        let (mut family, guests) = (self.family(head), head.and_then(name));
        family.retain(|(member, _)| name(*member) == guests);
        family
    }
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
        self.stat().is_some_and(|stat| !stat.0.starts_with(['Z', 'X']))
    }

    pub fn is_stopped(&self) -> bool {
        self.stat().is_some_and(|stat| stat.0.starts_with('T'))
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

//! Locks that belong to an open file, so that they last until the kernel has finished that file's last I/O.

use std::os::fd::{AsFd, AsRawFd};
use std::{fmt, fs, io};

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

/// A disk's lock starts at 0 and ends here plus its owner's process id. The kernel doesn't say who holds such a lock,
/// but it does give its range.
const DISK_RANGE: i64 = 1 << 40;
/// A guest that takes turns with others locks a part of that range instead, whose length is its process id. So it keeps
/// out those that want the whole disk.
const GUESTS_RANGE: std::ops::Range<i64> = DISK_RANGE / 2..DISK_RANGE;
const GUEST_SPACING: i64 = 1 << 23;

#[derive(Clone, Copy, Debug)]
pub struct Range {
    pub start: i64,
    pub length: i64,
    pub shared: bool,
}

impl Range {
    /// A disk's lock, in the name of this process.
    pub fn disk(shared: bool) -> Self {
        Self { start: 0, length: DISK_RANGE + i64::from(std::process::id()), shared }
    }

    /// What the lock of the guest that has this slot at the volume's board begins with.
    pub(crate) fn slot(slot: u32) -> Self {
        Self { start: GUESTS_RANGE.start + i64::from(slot) * GUEST_SPACING, length: 1, shared: false }
    }

    /// That lock, in the name of this process.
    pub(crate) fn guest(slot: u32, shared: bool) -> Self {
        Self { length: std::process::id().into(), shared, ..Self::slot(slot) }
    }

    /// False if another open file holds a conflicting lock.
    pub fn try_lock(self, file: impl AsFd) -> io::Result<bool> {
        match self.ask(file, libc::F_OFD_SETLK) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => Ok(false),
            result => result.map(|_| true),
        }
    }

    /// Waits for as long as another open file holds a conflicting lock.
    pub fn lock(self, file: impl AsFd) -> io::Result<()> {
        loop {
            match self.ask(&file, libc::F_OFD_SETLKW) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result.map(drop),
            }
        }
    }

    pub fn unlock(self, file: impl AsFd) -> io::Result<()> {
        self.control(file, libc::F_OFD_SETLK, libc::F_UNLCK).map(drop)
    }

    /// Who stands in the way of this lock.
    pub fn holder(self, file: impl AsFd) -> io::Result<Option<Holder>> {
        let lock = self.ask(file, libc::F_OFD_GETLK)?;
        let takes_turns = GUESTS_RANGE.contains(&lock.l_start);
        let named = i32::try_from(lock.l_len - if takes_turns { 0 } else { DISK_RANGE }).ok();
        let pid = if lock.l_pid > 0 { Some(lock.l_pid) } else { named };
        let process = pid.filter(|pid| *pid > 0).and_then(Pid::from_raw);
        Ok((i32::from(lock.l_type) != libc::F_UNLCK).then_some(Holder { process, takes_turns }))
    }

    fn ask(self, file: impl AsFd, command: i32) -> io::Result<libc::flock> {
        self.control(file, command, if self.shared { libc::F_RDLCK } else { libc::F_WRLCK })
    }

    fn control(self, file: impl AsFd, command: i32, kind: i32) -> io::Result<libc::flock> {
        #[expect(clippy::cast_possible_truncation, reason = "0 to 2")]
        let l_type = kind as i16;
        let mut lock = libc::flock { l_type, l_whence: 0, l_start: self.start, l_len: self.length, l_pid: 0 };
        // SAFETY: each command takes a pointer to one `flock`.
        match unsafe { libc::fcntl(file.as_fd().as_raw_fd(), command, &raw mut lock) } {
            0 => Ok(lock),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// The process in whose name a lock is held, where that is known.
#[derive(Clone, Copy, Debug)]
pub struct Holder {
    process: Option<Pid>,
    pub takes_turns: bool,
}

impl Holder {
    pub fn process(id: u32) -> Self {
        Self { process: i32::try_from(id).ok().and_then(Pid::from_raw), takes_turns: false }
    }

    /// True if the lock is only waiting for a server to finish with a process that has ended.
    pub fn has_ended(self) -> bool {
        let is_zombie = |stat: String| stat.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with(['Z', 'X']));
        self.process.is_some_and(|pid| {
            test_kill_process(pid) == Err(Errno::SRCH)
                || fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).is_ok_and(is_zombie)
        })
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.process {
            Some(pid) if pid == rustix::process::getpid() => f.write_str("another device of this guest"),
            Some(pid) => write!(f, "process {}", pid.as_raw_nonzero()),
            None => f.write_str("another program"),
        }
    }
}

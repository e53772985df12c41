//! Locks that belong to an open file, so that they last until the kernel has finished that file's last I/O.

use std::os::fd::{AsFd, AsRawFd};
use std::{fmt, fs, io};

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

/// A disk's lock starts at 0 and ends here plus its owner's process id. The kernel doesn't say who holds such a lock,
/// but it does give its range.
const DISK_RANGE: i64 = 1 << 40;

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

    /// Who stands in the way of this lock.
    pub fn holder(self, file: impl AsFd) -> io::Result<Option<Holder>> {
        let lock = self.ask(file, libc::F_OFD_GETLK)?;
        let pid = if lock.l_pid > 0 { Some(lock.l_pid) } else { i32::try_from(lock.l_len - DISK_RANGE).ok() };
        Ok((i32::from(lock.l_type) != libc::F_UNLCK)
            .then(|| Holder(pid.filter(|pid| *pid > 0).and_then(Pid::from_raw))))
    }

    fn ask(self, file: impl AsFd, command: i32) -> io::Result<libc::flock> {
        #[expect(clippy::cast_possible_truncation, reason = "0 or 1")]
        let l_type = if self.shared { libc::F_RDLCK } else { libc::F_WRLCK } as i16;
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
pub struct Holder(Option<Pid>);

impl Holder {
    pub fn process(id: u32) -> Self {
        Self(i32::try_from(id).ok().and_then(Pid::from_raw))
    }

    /// True if the lock is only waiting for a server to finish with a process that has ended.
    pub fn has_ended(self) -> bool {
        let is_zombie = |stat: String| stat.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with(['Z', 'X']));
        self.0.is_some_and(|pid| {
            test_kill_process(pid) == Err(Errno::SRCH)
                || fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).is_ok_and(is_zombie)
        })
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(pid) if pid == rustix::process::getpid() => f.write_str("another device of this guest"),
            Some(pid) => write!(f, "process {}", pid.as_raw_nonzero()),
            None => f.write_str("another program"),
        }
    }
}

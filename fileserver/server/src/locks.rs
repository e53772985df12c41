//! The guest's locks, taken on the host too, so that its programs and other guests meet them.

use std::os::fd::{AsRawFd, OwnedFd};

use file_protocol::Lock;
use rustix::fs::{FileType, FlockOperation, OFlags, flock};
use rustix::io::{Errno, Result};

use crate::share::Node;

const END: u64 = i64::MAX.cast_unsigned();

impl Node {
    pub fn lock(&mut self, lock: Lock, read_only: bool) -> Result<()> {
        match (lock.is_flock, lock.exclusive) {
            (true, true) => flock(self.reader()?, FlockOperation::NonBlockingLockExclusive),
            (true, false) => flock(self.reader()?, FlockOperation::NonBlockingLockShared),
            (false, _) => control(self.locker(read_only)?, libc::F_OFD_SETLK, kind_of(lock), lock).map(drop),
        }
    }

    pub fn unlock(&mut self, lock: Lock) -> Result<()> {
        match &self.locker {
            _ if lock.is_flock => flock(self.reader()?, FlockOperation::Unlock),
            Some(locker) if (lock.first, lock.last) != (0, END) => {
                control(locker, libc::F_OFD_SETLK, libc::F_UNLCK, lock).map(drop)
            }
            _ => {
                self.locker = None;
                Ok(())
            }
        }
    }

    pub fn obstacle(&mut self, lock: Lock) -> Result<Option<Lock>> {
        let found = match &self.locker {
            Some(locker) => control(locker, libc::F_OFD_GETLK, kind_of(lock), lock),
            None => control(self.reader()?, libc::F_OFD_GETLK, kind_of(lock), lock),
        }?;
        let (kind, first) = (i32::from(found.l_type), found.l_start.cast_unsigned());
        let last = if found.l_len == 0 { END } else { first + found.l_len.cast_unsigned() - 1 };
        Ok((kind != libc::F_UNLCK).then_some(Lock { is_flock: false, exclusive: kind == libc::F_WRLCK, first, last }))
    }

    /// One open file must hold both kinds, or a shared lock would be in the way of its own upgrade.
    fn locker(&mut self, read_only: bool) -> Result<&OwnedFd> {
        let locker = match self.locker.take() {
            Some(locker) => locker,
            None if read_only || self.kind == FileType::Directory => self.open(OFlags::RDONLY)?,
            None => self.open(OFlags::RDWR).or_else(|_| self.open(OFlags::RDONLY))?,
        };
        Ok(self.locker.insert(locker))
    }
}

fn kind_of(lock: Lock) -> i32 {
    if lock.exclusive { libc::F_WRLCK } else { libc::F_RDLCK }
}

fn control(file: &OwnedFd, command: i32, kind: i32, Lock { first, last, .. }: Lock) -> Result<libc::flock> {
    if first > last || last > END {
        return Err(Errno::INVAL);
    }
    let (l_start, l_len) = (first.cast_signed(), if last == END { 0 } else { (last - first + 1).cast_signed() });
    let l_type = i16::try_from(kind).or(Err(Errno::INVAL))?;
    let mut range = libc::flock { l_type, l_whence: 0, l_start, l_len, l_pid: 0 };
    // SAFETY: these commands take a `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut range) } {
        0 => Ok(range),
        _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}

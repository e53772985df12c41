//! A disk as the supervisor holds it, from one worker to the next.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use nabla_host::descriptors;
use rustix::fs::{OFlags, fcntl_getfl};

use crate::orders::{Medium, Traits};

pub struct Disk {
    pub file: File,
    pub traits: Traits,
    /// Once set, every flush fails: the kernel may have dropped the data, and would call a second try a success.
    pub flush_failed: AtomicBool,
    /// The kernel reports a failed write-back once to each open file, and a worker may die with that news.
    witness: Option<File>,
}

impl Disk {
    pub fn on_file(file: File, discards: bool) -> io::Result<Self> {
        let medium = if fcntl_getfl(&file)?.contains(OFlags::DIRECT) { Medium::Uncached } else { Medium::Cached };
        let witness = reopen(&file)?;
        Ok(Self::new(file, medium, discards, Some(witness)))
    }

    pub fn in_memory(memory: File) -> Self {
        Self::new(memory, Medium::Ram, false, None)
    }

    fn new(file: File, medium: Medium, discards: bool, witness: Option<File>) -> Self {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        let traits = Traits { id: LAST_ID.fetch_add(1, Relaxed), medium, discards, flushes: true };
        Self { file, traits, flush_failed: AtomicBool::new(false), witness }
    }

    /// Whether a write-back of any part has failed since the last call. It waits for no more than one page.
    pub fn lost_a_write(&self) -> bool {
        self.witness.as_ref().is_some_and(|witness| {
            // SAFETY: it takes no pointer.
            let result = unsafe { libc::sync_file_range(witness.as_raw_fd(), 0, 1, libc::SYNC_FILE_RANGE_WAIT_BEFORE) };
            let errno = io::Error::last_os_error().raw_os_error();
            result != 0 && matches!(errno, Some(libc::EIO | libc::ENOSPC | libc::EDQUOT))
        })
    }
}

/// The same file, with locks and errors of its own.
pub fn reopen(file: &impl AsFd) -> io::Result<File> {
    let flags = fcntl_getfl(file)? & (OFlags::ACCMODE | OFlags::DIRECT);
    Ok(descriptors::reopen(file, flags)?.into())
}

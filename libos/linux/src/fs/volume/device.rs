//! Joins a volume to its block device and to the scheduler.

use alloc::rc::Rc;
use alloc::string::String;
use core::cell::Cell;

use libos_dirty::Table;
use libos_ext4::{BlockCompletion, BlockRequest, Error, Host, Result, Time};

use super::Ext4;
use crate::driver::{Driver, Interest};
use crate::file::Timestamp;
use crate::platform::{BlockDevice, Handles};
use crate::time::{self, Deadline, Nanos, SECOND};
use crate::wait::WaitQueue;
use crate::{Errno, kernel, log, memory};

/// What a power cut may lose, or the deaths of both the guest and its flusher.
const COMMIT_AFTER: Nanos = SECOND;

pub struct Device {
    pub block: Rc<dyn BlockDevice>,
    /// The volume's, for messages.
    pub name: String,
    pub waiters: WaitQueue,
    pub wakes: Cell<u64>,
}

impl Device {
    /// The cause, and the way out.
    pub fn explain(&self, error: Error) -> String {
        let name = &self.name;
        match error {
            Error::Damaged(part) => {
                alloc::format!("the volume '{name}' has a fault in its {part}; run e2fsck -f on it")
            }
            Error::Unsupported(what) => {
                alloc::format!("the volume '{name}' has {what}; copy its files to a new volume")
            }
            _ => alloc::format!(
                "the disk of the volume '{name}' has failed; check the host's room and its storage server"
            ),
        }
    }
}

impl Host for Device {
    fn capacity(&self) -> u64 {
        self.block.capacity()
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.block.read(offset, buffer).map_err(|_| Error::Device)
    }

    fn allocate(&self, offset: u64, length: u64) -> Result<()> {
        match self.block.allocate(offset, length) {
            // A shared server of an earlier release doesn't know the request, and its volumes have no holes.
            Ok(()) | Err(Errno::EINVAL) => Ok(()),
            Err(Errno::EAGAIN) => Err(Error::NoSpace),
            Err(_) => Err(Error::Device),
        }
    }

    fn dirty_table(&self) -> Table {
        // The flusher knows a volume by its place among the block devices.
        let machine = &kernel().machine;
        machine.dirty_table(machine.blocks.iter().take_while(|other| !Rc::ptr_eq(other, &self.block)).count() as u64)
    }

    unsafe fn submit(&self, requests: &[BlockRequest]) -> Result<usize> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.block.submit(requests) }.map_err(|_| Error::Device)
    }

    fn collect(&self, completions: &mut [BlockCompletion]) -> usize {
        self.block.collect(completions)
    }

    fn wait(&self) {
        let seen = self.wakes.get();
        self.waiters.wait_uninterruptibly(|| self.wakes.get() != seen);
    }

    fn wake(&self) {
        self.wakes.set(self.wakes.get() + 1);
        self.waiters.wake(0);
    }

    fn now(&self) -> Time {
        let Timestamp { seconds, nanoseconds } = Timestamp::now();
        Time { seconds, nanoseconds }
    }

    fn is_short_of_memory(&self) -> bool {
        memory::available() < memory::limit() / 8
    }

    fn report(&self, error: Error) {
        log!("{}. It takes no more changes", self.explain(error));
    }
}

pub struct VolumeDriver {
    pub filesystem: Rc<Ext4>,
    pub handle: u32,
    pub commit_at: Cell<Deadline>,
}

impl Driver for VolumeDriver {
    fn prepare(&self) -> Interest {
        let deadline = || self.commit_at.get().or_else(|| time::after(COMMIT_AFTER));
        self.commit_at.set(self.filesystem.volume.is_dirty().then(deadline).flatten());
        Interest {
            handles: Handles::from(self.filesystem.volume.is_busy()) << self.handle,
            deadline: self.commit_at.get(),
        }
    }

    fn service(&self, _: Handles) {
        self.filesystem.volume.advance();
        if self.commit_at.get().is_some_and(|deadline| deadline <= time::monotonic()) {
            self.commit_at.set(None);
            self.filesystem.volume.start_commit();
        }
    }

    fn finish(&self) {
        let Ext4 { volume, mapped, .. } = &*self.filesystem;
        let saved = mapped.save_for_good(volume);
        // A failure has been reported.
        _ = volume.unmount();
        if saved.is_err() || volume.has_lost_changes() {
            kernel().drivers.has_lost_data.set(true);
        }
    }
}

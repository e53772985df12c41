//! Joins a volume to its block device and to the scheduler.

use alloc::rc::Rc;
use alloc::string::String;
use core::cell::Cell;

use libos_dirty::{Entry, Table};
use libos_ext4::{
    Attributes, BlockCompletion, BlockRequest, CachedFile, Error, Host, Ino, NewVolume, Result, Time, Usage,
};
use solo5_abi::nabla::operation;

use super::{Disk, Ext4};
use crate::fs::file::Timestamp;
use crate::fs::{Context, log};
use crate::memory::PAGE_SIZE;
use crate::platform::{BlockDevice, Handles};
use crate::sched::driver::{Driver, Interest};
use crate::sched::time::{self, Deadline, Nanos, SECOND};
use crate::sched::wait::WaitQueue;
use crate::sched::{KernelRef, Parallel};
use crate::{Errno, memory, sched};

/// What a power cut may lose, or the deaths of both the guest and its flusher.
const COMMIT_AFTER: Nanos = SECOND;

/// The file system crate knows nothing of contexts, and blocks by calling [`Host::wait`]. So this gives out those of
/// its methods that may do that only in exchange for the context.
pub struct Volume(libos_ext4::Volume);

impl Volume {
    pub fn mount(device: Rc<Device>, read_only: bool, cache_size: usize, _: &mut Context) -> Result<Self> {
        libos_ext4::Volume::mount(device, read_only, cache_size).map(Self)
    }

    pub fn format(device: Rc<Device>, new: &NewVolume, cache_size: usize) -> Result<Self> {
        libos_ext4::Volume::format(device, new, cache_size).map(Self)
    }

    pub fn usage(&self) -> Usage {
        self.0.usage()
    }

    pub fn attributes(&self, ino: Ino) -> Result<Attributes> {
        self.0.attributes(ino)
    }

    #[inline]
    pub fn blocking<'a>(&'a self, _: &'a mut sched::Context) -> &'a libos_ext4::Volume {
        &self.0
    }

    #[inline]
    pub fn cached_file<'a>(&'a self, ino: Ino, _: &'a Parallel) -> Option<CachedFile<'a>> {
        // SAFETY: all else that uses the volume needs the exclusive mode.
        unsafe { self.0.cached_file(ino) }
    }

    pub fn expect_writer(&self, seat: usize) {
        self.0.expect_writer(seat);
    }

    pub fn cached_bytes(&self) -> usize {
        self.0.cached_bytes()
    }

    pub fn shrink(&self, bytes: usize) {
        self.0.shrink(bytes);
    }

    pub fn release(&self, ino: Ino) -> Result<()> {
        self.0.release(ino)
    }

    pub fn note_mapped(&self, ino: Ino, index: u64, page: *mut [u8; PAGE_SIZE]) -> Entry {
        self.0.note_mapped(ino, index, page)
    }
}

pub struct Device {
    pub kernel: KernelRef,
    pub block: Rc<dyn BlockDevice>,
    /// For messages.
    pub name: String,
    pub waiters: WaitQueue,
    pub wakes: Cell<u64>,
}

impl Device {
    pub fn new(disk: &Disk, cx: &Context) -> Rc<Self> {
        let (block, name) = (disk.block.clone(), disk.name.clone());
        Rc::new(Self { kernel: cx.kernel_ref(), block, name, waiters: WaitQueue::default(), wakes: Cell::new(0) })
    }

    /// The cause, and the way out.
    pub fn explain(&self, error: Error) -> String {
        let name = &self.name;
        match error {
            Error::Damaged(part) => {
                alloc::format!("{name} has a fault in its {part}; run e2fsck -f on it")
            }
            Error::Unsupported(what) => {
                alloc::format!("{name} has {what}; copy its files to a new volume")
            }
            _ => alloc::format!("the disk of {name} has failed; check the host's room and its storage server"),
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
            Ok(()) => Ok(()),
            Err(Errno::EAGAIN) => Err(Error::NoSpace),
            Err(_) => Err(Error::Device),
        }
    }

    fn dirty_table(&self) -> Table {
        // The flusher knows a volume by its place among the block devices.
        let machine = self.kernel.enter(&(), |(), cx: &Context| cx.machine());
        machine.dirty_table(machine.blocks.iter().take_while(|other| !Rc::ptr_eq(other, &self.block)).count() as u64)
    }

    unsafe fn submit(&self, requests: &[BlockRequest]) -> Result<usize> {
        // SAFETY: the caller's promise is the same.
        let taken = unsafe { self.block.submit(requests) }.map_err(|_| Error::Device)?;
        let reads = requests[..taken].iter().filter(|request| request.operation == operation::READ);
        let bytes: u64 = reads.map(|request| request.length).sum();
        self.kernel.enter(&bytes, |bytes, cx: &Context| sched::usage::count_read(*bytes, cx));
        Ok(taken)
    }

    fn collect(&self, completions: &mut [BlockCompletion]) -> usize {
        self.block.collect(completions)
    }

    fn wait(&self) {
        let seen = self.wakes.get();
        // SAFETY: only the methods that `Volume` gives out for a `&mut Context` wait.
        unsafe { self.kernel.enter_blocking(|cx| self.waiters.wait_uninterruptibly(cx, |_| self.wakes.get() != seen)) };
    }

    fn wake(&self) {
        self.wakes.set(self.wakes.get() + 1);
        self.kernel.enter(&self.waiters, |waiters, cx: &Context| waiters.wake(0, cx));
    }

    fn now(&self) -> Time {
        self.kernel.enter(&(), |(), cx: &Context| Timestamp::now(cx)).into()
    }

    fn is_short_of_memory(&self) -> bool {
        self.kernel.enter(&(), |(), cx: &Context| memory::available(cx) < memory::limit(cx) / 8)
    }

    fn report(&self, error: Error) {
        let cause = self.explain(error);
        self.kernel.enter(&cause, |cause, cx: &Context| log!(cx, "{cause}. It takes no more changes"));
    }
}

pub struct VolumeDriver {
    pub filesystem: Rc<Ext4>,
    pub handle: u32,
    pub commit_at: Cell<Deadline>,
}

impl Driver for VolumeDriver {
    fn prepare(&self, cx: &sched::Context) -> Interest {
        let deadline = || self.commit_at.get().or_else(|| time::after(COMMIT_AFTER, cx));
        self.commit_at.set(self.filesystem.volume.0.is_dirty().then(deadline).flatten());
        Interest {
            handles: Handles::from(self.filesystem.volume.0.is_busy()) << self.handle,
            deadline: self.commit_at.get(),
        }
    }

    fn service(&self, _: Handles, cx: &sched::Context) {
        self.filesystem.volume.0.advance();
        if self.commit_at.get().is_some_and(|deadline| deadline <= time::monotonic(cx)) {
            self.commit_at.set(None);
            self.filesystem.volume.0.start_commit();
        }
    }

    fn finish(&self, cx: &mut sched::Context) {
        if self.filesystem.is_temporary {
            return;
        }
        let cx = Context::of_mut(cx);
        let Ext4 { volume, mapped, .. } = &*self.filesystem;
        let saved = mapped.save_for_good(volume, cx);
        // A failure has been reported.
        _ = volume.blocking(cx).unmount();
        if saved.is_err() || volume.0.has_lost_changes() {
            cx.sched().drivers.has_lost_data.set(true);
        }
    }
}

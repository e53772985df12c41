//! The kernel objects behind a ring: its memory and its two doorbells.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use blk_ring::layout::{Control, RING_SIZE, SIGNATURE};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

/// Without these, one end could cut the memory from under the other, which would die of SIGBUS.
pub const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

pub const HUGE_PAGE: usize = 2 << 20;

/// What a server needs to serve a ring.
#[derive(Debug)]
pub struct Ends {
    pub ring: OwnedFd,
    /// An eventfd that the client writes. The server only watches it, edge-triggered.
    pub kick: OwnedFd,
    /// The server's end of a socket pair. It hangs up when the guest is gone.
    pub wake: OwnedFd,
}

impl Ends {
    /// Also returns the guest's end of `wake`.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let ring = sealed_memory("blk-ring", RING_SIZE as u64)?;
        rustix::io::pwrite(&ring, &SIGNATURE, 0)?;
        let kick = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (wake, guest) = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        Ok((Self { ring, kick, wake }, guest))
    }

    /// Has the client kick for its first request, as a server does before it sleeps.
    pub fn ask_for_kick(&self) -> io::Result<()> {
        let flag = std::mem::offset_of!(Control, server.asleep);
        Ok(rustix::io::pwrite(&self.ring, &1_u32.to_ne_bytes(), flag as u64).map(drop)?)
    }

    pub fn as_fds(&self) -> [BorrowedFd<'_>; 3] {
        [self.ring.as_fd(), self.kick.as_fd(), self.wake.as_fd()]
    }

    /// A poll entry that reports only the guest's end.
    pub fn watch_guest(&self) -> PollFd<'_> {
        PollFd::new(&self.wake, PollFlags::empty())
    }

    pub fn guest_is_gone(&self) -> bool {
        poll(&mut [self.watch_guest()], Some(&Timespec::default())) == Ok(1)
    }
}

/// A memfd whose size is fixed for good.
pub fn sealed_memory(name: &str, size: u64) -> io::Result<OwnedFd> {
    let memory = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&memory, size)?;
    fs::fcntl_add_seals(&memory, SEALS)?;
    Ok(memory)
}

/// A shared, writable mapping of the start of a file.
#[derive(Debug)]
pub struct Mapping {
    start: *mut u8,
    length: usize,
}

// SAFETY: it hands out only a raw pointer, and any thread may unmap.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(file: impl AsFd, length: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses an address that nothing uses.
        let start = unsafe { mm::mmap(std::ptr::null_mut(), length, access, MapFlags::SHARED, file, 0) }?;
        Ok(Self { start: start.cast(), length })
    }

    /// At an address where the kernel can map the file's huge pages as such.
    pub fn in_huge_pages(file: impl AsFd, length: usize) -> io::Result<Self> {
        let length = length.next_multiple_of(HUGE_PAGE);
        let (access, reserve) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel chooses an unused range, and all that follows stays inside it.
        unsafe {
            let room = mm::mmap_anonymous(std::ptr::null_mut(), length + HUGE_PAGE, ProtFlags::empty(), reserve)?;
            let before = room.addr().next_multiple_of(HUGE_PAGE) - room.addr();
            let mapping = Self { start: room.cast::<u8>().add(before), length };
            if before != 0 {
                mm::munmap(room, before)?;
            }
            mm::munmap(mapping.start.add(length).cast(), HUGE_PAGE - before)?;
            mm::mmap(mapping.start.cast(), length, access, MapFlags::SHARED | MapFlags::FIXED, file, 0)?;
            Ok(mapping)
        }
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped.
        let _ = unsafe { mm::munmap(self.start.cast(), self.length) };
    }
}

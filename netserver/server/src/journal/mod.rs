//! What outlasts a worker. The supervisor maps it, and each worker starts from what the last one left there.
//!
//! A worker can be killed between any two instructions. So a thing is filled in before one store makes it count, and the
//! guest hears of nothing that the journal doesn't have yet. What a worker leaves is checked before it is used.

mod queue;
mod records;
mod transfer;

use std::cell::UnsafeCell;
use std::io;
use std::ptr::null_mut;
use std::sync::atomic::{Ordering, compiler_fence};

use net_job::Job;
use net_job::door::LONGEST_MESSAGE;
pub use queue::{CHUNK, Pool, Queue, Side};
pub use records::{Entry, Kind, MOST_RECORDS, Record, Records};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap};

pub const MOST_OPENINGS: usize = 16384;

/// A number in the journal, or an array of them. Only a number is written in one step.
#[repr(transparent)]
pub struct Kept<T>(UnsafeCell<T>);

impl<T: Copy> Kept<T> {
    pub fn get(&self) -> T {
        // SAFETY: one thread runs at a time, and any bytes are a `T`.
        unsafe { self.0.get().read_volatile() }
    }

    /// All that the code has written before is in memory first.
    pub fn set(&self, value: T) {
        compiler_fence(Ordering::SeqCst);
        // SAFETY: as above.
        unsafe { self.0.get().write_volatile(value) };
        compiler_fence(Ordering::SeqCst);
    }
}

#[repr(C, align(4096))]
pub struct Root {
    /// How many workers have started.
    pub workers: Kept<u32>,
    /// One more than the area that the worker is busy with, or 0.
    pub serving: Kept<usize>,
    /// One more than each descriptor that the worker has opened for itself, or 0.
    pub own: [Kept<i32>; 2],
    pub is_used: [Kept<u8>; net_job::MOST_GUESTS],
}

/// An address that a name has opened, and the port or 0.
#[repr(C)]
pub struct Opening {
    pub is_valid: Kept<u8>,
    pub port: Kept<u16>,
    pub address: Kept<[u8; 16]>,
}

/// All of one [`Job`]. Only the pages that are used take memory.
#[repr(C, align(4096))]
pub struct Area {
    /// Which of `jobs` counts, and the length of each.
    current: Kept<usize>,
    lengths: [Kept<usize>; 2],
    /// One more than the listener whose client may have no record yet, or 0.
    pub accepting: Kept<usize>,
    /// A guest on a tap has ended.
    pub is_over: Kept<u8>,
    /// How many `openings` there have been. The newest replaces the oldest.
    pub opened: Kept<usize>,
    transfer: transfer::Transfer,
    /// No later record or chunk has ever been used.
    records_used: Kept<usize>,
    chunks_used: Kept<usize>,
    records: [Record; MOST_RECORDS],
    owners: [queue::Owner; queue::CHUNKS],
    pub openings: [Opening; MOST_OPENINGS],
    jobs: [UnsafeCell<[u8; LONGEST_MESSAGE]>; 2],
    chunks: [queue::Chunk; queue::CHUNKS],
}

#[derive(Clone, Copy)]
pub struct Journal {
    pub root: &'static Root,
    pub areas: &'static [Area],
}

impl Journal {
    pub fn new(areas: usize) -> io::Result<Self> {
        let (file, size) =
            (memfd_create("journal", MemfdFlags::CLOEXEC)?, size_of::<Root>() + areas * size_of::<Area>());
        ftruncate(&file, size as u64)?;
        // SAFETY: the mapping is new, of that size, and never unmapped. Both types are all cells, and take any bytes.
        unsafe {
            let root = mmap(null_mut(), size, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED, file, 0)?;
            let root = root.cast::<Root>();
            Ok(Self { root: &*root, areas: std::slice::from_raw_parts(root.add(1).cast(), areas) })
        }
    }

    pub fn used(self) -> impl Iterator<Item = usize> {
        (0..self.areas.len()).filter(move |place| self.root.is_used[*place].get() != 0)
    }

    pub fn vacancy(self) -> Option<usize> {
        (0..self.areas.len()).find(|place| self.root.is_used[*place].get() == 0)
    }

    pub fn enter(self, place: usize, job: &Job) -> io::Result<()> {
        // A worker may have been killed while it left this place.
        self.leave(place);
        self.areas[place].set_job(job)?;
        self.root.is_used[place].set(1);
        Ok(())
    }

    /// Nothing may hold a record or a chunk of that area.
    pub fn leave(self, place: usize) {
        self.root.is_used[place].set(0);
        give_back(&self.areas[place]);
    }
}

/// Frees whole pages of the journal, which then read as zeroes.
fn give_back<T>(pages: &T) {
    // SAFETY: they are all cells. If it fails, old records would count again.
    unsafe { madvise(std::ptr::from_ref(pages).cast_mut().cast(), size_of::<T>(), Advice::LinuxRemove) }
        .expect("they are pages of a memfd");
}

impl Area {
    pub fn job(&self) -> io::Result<Job> {
        let current = self.current.get() % 2;
        // SAFETY: only `set_job` writes it.
        let text = unsafe { &*self.jobs[current].get() };
        Ok(serde_json::from_slice(text.get(..self.lengths[current].get()).unwrap_or_default())?)
    }

    pub fn set_job(&self, job: &Job) -> io::Result<()> {
        let (text, other) = (serde_json::to_vec(job)?, 1 - self.current.get() % 2);
        // SAFETY: no other reference to it lasts beyond a call.
        let room = unsafe { &mut *self.jobs[other].get() };
        room.get_mut(..text.len()).ok_or(io::ErrorKind::InvalidInput)?.copy_from_slice(&text);
        self.lengths[other].set(text.len());
        self.current.set(other);
        Ok(())
    }
}

//! What the tender adds to the [`linux`](crate::linux) ABI for a guest of several processes, under `linux-fork`.
//!
//! **Slots.** Each host process has a slot while it lives. The first has 0, and its `EXIT` ends them all.
//!
//! **Sleeping.** A process sleeps on one of [`EVENTFDS`] eventfds, and others wake it through that. An eventfd stays
//! ready until it is cleared. `POLL` takes the set of eventfds to watch, of at most one, as its third argument, and
//! answers with [`WOKEN`]. The death of a process makes them all ready.
//!
//! **The lock.** The library OS keeps its lock in the first 32 bits of the shared memory, once it has read the
//! launcher's message. If a process dies while [`LOCK_HOLDER`] of that word is its slot plus one, the guest is stopped.
//!
//! **Trimming.** The last [`TRIM_SIZE`] bytes of [`LinuxInfo::shared_size`](crate::linux::LinuxInfo::shared_size) hold a
//! [`Trim`]. After [`call::WAKE_INIT`], the init process frees the pages that it lists, and then sets its count to 0.

use core::sync::atomic::{AtomicU32, AtomicU64};

pub const EVENTFDS: u32 = 15;
/// The bit of handle 0, which is no device's.
pub const WOKEN: u64 = 1;
pub const LOCK_HOLDER: u32 = 0xffff;
/// Why the guest has stopped then, or after a death in the lock's shared mode.
pub const LOST_LOCK: &str = "one of its processes was killed while it held the lock on their shared state";
pub const MOST_PROCESSES: u32 = 4096;
/// Added to the slot that [`call::FORK`] returns in the child.
pub const IN_CHILD: u64 = 1 << 32;

pub const TRIM_SIZE: u64 = 16 << 10;

#[repr(C)]
pub struct Trim {
    pub count: AtomicU32,
    /// Each is an offset in the shared memory and a length.
    pub ranges: [[AtomicU64; 2]; 1023],
}

const _: () = assert!(size_of::<Trim>() as u64 <= TRIM_SIZE);

pub mod call {
    /// `() -> the child's slot`, in both processes. The child has ticks and a stream of entropy of its own. `FAILED`
    /// has the host's errno as its value. `INVALID` if the guest may not fork.
    pub const FORK: u64 = 48;
    /// `()`: frees the caller's slot, and ends it. Any other end of a process but the first is a death.
    pub const LEAVE: u64 = 49;
    /// `() -> slot` of a process that has died, which is free from then on. `AGAIN` if there is none.
    pub const NEXT_DEATH: u64 = 50;
    /// `(eventfd)`: makes it ready.
    pub const WAKE: u64 = 51;
    /// `(eventfd)`: makes it no longer ready.
    pub const CLEAR_WAKE: u64 = 52;
    /// `() -> how many processes the guest may have at once`. `INVALID` if it wasn't asked to fork, and `FAILED`, with
    /// an errno as the value, if the host refused the namespaces.
    pub const PROCESS_LIMIT: u64 = 53;
    /// `()`: has the init process look at the [`Trim`](super::Trim). From then on the guest ends if that process does.
    pub const WAKE_INIT: u64 = 54;
}

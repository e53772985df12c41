//! What the loader, the cores of a guest's processes and its init process agree on.

use core::sync::atomic::{AtomicI32, AtomicU32, AtomicU64};

use solo5_abi::fork::{EVENTFDS, MOST_PROCESSES};

use crate::{FIRST_LAYER, Span, Step};

/// What the core's sleep watches besides the handles, once the guest has forked. The filter bounds their sum.
pub const EXTRA_WATCHES: usize = 2;
/// The init process's own eventfd follows the guest's.
pub const INIT_EVENTFD: u32 = EVENTFDS;
/// A slot holds one of these, a process's id in the namespace, or until the kernel writes that, a lower number.
pub const FREE: i32 = 0;
pub const DEAD: i32 = -1;

/// The init process starts with these descriptors: the table's file, a pidfd of the guest's first process, and the
/// [open files that have the root image's leases](lease_descriptors).
pub const TABLE_DESCRIPTOR: u32 = 0;
pub const PARENT_DESCRIPTOR: u32 = 1;
pub const LEASE_DESCRIPTOR: u32 = 2;
/// In seconds. Linux lets the image's writer go on after 45, so by then the guest must have let go or ended.
pub const LEASE_PATIENCE: u64 = 30;
/// In the table's file, the [`InitSettings`] come after this, where no guest can map them.
pub const TABLE_SIZE: u64 = (size_of::<ProcessTable>() as u64).next_multiple_of(4096);

pub fn lease_descriptors(count: u64) -> impl Iterator<Item = u32> {
    [LEASE_DESCRIPTOR].into_iter().chain(FIRST_LAYER..).zip(0..count).map(|(descriptor, _)| descriptor)
}

/// All zeroes, unless the guest was asked to be able to fork.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Fork {
    /// How many it may have at once. 0 if the host has refused, with `errno`.
    pub processes: u64,
    pub errno: u64,
    /// Where the [`ProcessTable`] is mapped.
    pub table: u64,
    /// This and the next are descriptors.
    pub first_eventfd: u32,
    pub init_pidfd: u32,
    /// The child of the step that forks follows these instead of the rest.
    pub init_steps: Span<Step>,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct InitSettings {
    pub processes: u64,
    pub first_eventfd: u32,
    /// The descriptor of the guest's shared memory, which starts with the library OS's lock.
    pub shared: u32,
    pub leases: u64,
    pub shared_size: u64,
    pub filter_length: u64,
    pub filter: [u64; 64],
}

/// Shared by the guest's processes, under the tender's key, and the init process. It starts as zeroes.
#[repr(C)]
pub struct ProcessTable {
    /// The slot of the process that works on the disks' state, plus one.
    pub device_lock: AtomicU32,
    pub births: AtomicU64,
    /// The slots that are [`DEAD`].
    pub deaths: AtomicU32,
    /// No slot above this has been used.
    pub highest: AtomicU32,
    /// These seven are flags. No integer is invalid, whatever a guest without keys writes here.
    pub init_is_awake: AtomicU32,
    pub is_ending: AtomicU32,
    pub has_had_cores: AtomicU32,
    pub lost_a_lock: AtomicU32,
    pub is_root_copied: AtomicU32,
    pub is_lease_wanted: AtomicU32,
    pub is_lease_overdue: AtomicU32,
    pub slots: [AtomicI32; MOST_PROCESSES as usize],
    /// For each slot, whether its process has let the lease go since it was wanted.
    pub has_released: [AtomicU32; MOST_PROCESSES as usize],
}

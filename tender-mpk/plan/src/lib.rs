//! What the loader hands to the core across the exec that separates them.
//!
//! The loader decides everything and the core only carries it out. The plan is a file on [`DESCRIPTOR`]: a [`Plan`],
//! then the arrays that its spans name.

#![no_std]

pub mod compat;
pub mod fork;
pub mod report;
pub mod signal;

use core::marker::PhantomData;

use solo5_abi::linux::TICK_NANOSECONDS;

/// Holds the format's version. The loader and the core are installed together, so no other version is understood.
pub const MAGIC: u64 = u64::from_le_bytes(*b"nblplan1");
/// A guest has no standard input.
pub const DESCRIPTOR: i32 = 0;
/// Above what 63 devices, the largest filter and the longest paths need.
pub const MAX_SIZE: usize = 128 << 10;
/// The first key that Linux gives a process. The guest has key 0.
pub const TENDER_KEY: u64 = 1;
/// The second, for the page that says which keys the guest may use. All guest code can read it.
pub const RIGHTS_KEY: u64 = 2;
/// The third, if the guest is the library OS. Its program has key 0.
pub const LIBOS_KEY: u64 = 3;
/// The third, if the guest has protection domains: its main program's. Theirs follow.
pub const MAIN_KEY: u64 = 3;
/// [`Plan::filter`] starts with room for this many instructions, which the core writes.
pub const PROLOGUE_LENGTH: usize = 16;
/// Above the largest signal frame, with room for a trap handler.
pub const SIGNAL_STACK_SIZE: u64 = 64 << 10;
/// The tender's stacks for one core of a process that has several.
pub const CORE_STACKS_SIZE: u64 = 128 << 10;
/// Direct mode transfers less than this at once; nearer than this to the end of the disk, one sector.
pub const DIRECT_SPAN: u64 = 256 << 10;

/// The key register with key 0 and the set `keys` open, and [`RIGHTS_KEY`] at least readable.
pub const fn with_keys(keys: u64) -> u32 {
    let (mut value, mut key) = (0, 1);
    while key < 16 {
        if keys >> key & 1 == 0 {
            value |= if key == RIGHTS_KEY { 2 } else { 1 } << (2 * key);
        }
        key += 1;
    }
    value
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Plan {
    pub magic: u64,
    /// 1 to put the core under [`TENDER_KEY`], which a step allocates.
    pub keys: u64,
    /// The exit status after a fault; 0 for death by the signal.
    pub fault_status: u64,
    pub entry: u64,
    pub stack_top: u64,
    /// Where a step puts the guest's `BootInfo`. The core adds the gate and the clock.
    pub boot_info: u64,
    pub signal_stack: u64,
    /// The offset of `clock_gettime` in the vDSO, or 0.
    pub vdso_clock: u64,
    pub vdso_size: u64,
    pub entropy_key: [u32; 8],
    /// The set of keys that the guest starts with, beside key 0. With [`RIGHTS_KEY`] it may change its own rights.
    pub first_keys: u64,
    pub linux: Linux,
    pub fork: fork::Fork,
    pub cores: Cores,
    /// The offsets of the words that hold offsets. The core makes addresses of those.
    pub pointers: Span<u32>,
    pub steps: Span<Step>,
    /// Each a `struct sock_filter`.
    pub filter: Span<u64>,
    /// In order of address.
    pub regions: Span<Region>,
    /// Indexed by handle.
    pub devices: Span<Device>,
    /// One.
    pub debugger: Span<Debugger>,
    /// A [`report::Guest`] with its arrays. The core only passes it on.
    pub for_report: Span<u8>,
    /// 1 if the guest relies on the gate to keep the upper halves of its vector registers.
    pub keeps_vectors: u64,
    /// With any, `regions` are the main program's.
    pub domains: Span<Domain>,
    /// The address of their `solo5_abi::domain::Table`.
    pub domain_table: u64,
}

/// All zeroes, unless a process may run on several cores.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Cores {
    pub count: u64,
    /// Where their stacks are mapped.
    pub stacks: u64,
}

impl Cores {
    /// The last are for the spare numbers.
    pub fn stacks_length(self) -> u64 {
        (self.count + u64::from(solo5_abi::cores::SPARE_NUMBERS)) * CORE_STACKS_SIZE
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Domain {
    /// The key register while it runs.
    pub rights: u64,
    /// Its own, and those that it shares with the main program, in order of address.
    pub regions: Span<Region>,
}

/// All zeroes, unless the guest is the library OS.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Linux {
    pub enabled: u32,
    pub writable_code: u32,
    /// This and the next are descriptors.
    pub root: u32,
    pub shared: u32,
    /// How many pages are mapped from [`LEASE_PAGE`] up.
    pub leases: u64,
    /// The root image is the file `root`, and from each of these offsets on, the next descriptor from [`FIRST_LAYER`].
    pub layer_starts: Span<u64>,
    pub root_size: u64,
    /// Where in the shared memory there is room for a copy of the root image.
    pub root_copy: u64,
    /// The set of those of stdout and stderr whose writes may wait for a reader.
    pub blocking_outputs: u64,
}

/// The `struct itimerval` of a Linux guest's ticks.
pub const TICK_TIMER: [u64; 4] = [0, TICK_NANOSECONDS / 1000, 0, TICK_NANOSECONDS / 1000];
/// From here up, a page maps each of the root image's files by the open file that has its lease, and so keeps that.
pub const LEASE_PAGE: u64 = solo5_abi::linux::ARENA.end;
/// The descriptors of the root image's layers differ only in their low seven bits, so one rule of the filter names all.
pub const FIRST_LAYER: u32 = 128;
pub const MOST_LAYERS: usize = 128;

/// An array in the plan.
#[repr(C)]
pub struct Span<T> {
    pub offset: u32,
    pub count: u32,
    of: PhantomData<T>,
}

impl<T> Span<T> {
    pub const fn new(offset: u32, count: u32) -> Self {
        Self { offset, count, of: PhantomData }
    }
}

impl<T> Clone for Span<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Span<T> {}

impl<T> Default for Span<T> {
    fn default() -> Self {
        Self::new(0, 0)
    }
}

/// A system call for the core to make before it seals the process.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Step {
    pub call: u64,
    pub arguments: [u64; 6],
    /// Any other result ends the process, with the message `failure`.
    pub result: u64,
    pub failure: Span<u8>,
}

/// As a [`Step::result`], it stands for all but an error.
pub const ANY_RESULT: u64 = u64::MAX;

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Region {
    pub start: u64,
    pub end: u64,
    pub kind: RegionKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub enum RegionKind {
    Code,
    Constants,
    Data,
    Heap,
    Stack,
    /// A Solo5 image's stack grows down into its heap.
    HeapAndStack,
    /// What a Linux program's memory is mapped in. The core doesn't know which parts are.
    Arena,
    Boot,
    SignalStack,
    ShimCode,
    ShimData,
    /// Kept free below the stack.
    StackGuard,
    /// Kept free above a domain's heap.
    HeapGuard,
    /// Where buffers pass between the main program and its domains.
    Exchange,
    /// The rings, the core's state for each, the process table, and the stacks of several cores.
    Storage,
}

impl RegionKind {
    pub fn guest_may_read(self) -> bool {
        !matches!(self, Self::StackGuard | Self::HeapGuard | Self::Storage)
    }

    pub fn guest_may_write(self) -> bool {
        self.guest_may_read() && !matches!(self, Self::Code | Self::Constants | Self::ShimCode)
    }
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Device {
    pub kind: DeviceKind,
    /// The tap, the stream, a direct disk, or what wakes a ring's server.
    pub descriptor: u32,
    /// The descriptor that a ring's server wakes us with.
    pub wake: u32,
    pub read_only: u32,
    pub capacity: u64,
    pub sector_size: u64,
    /// Where the ring is mapped.
    pub ring: u64,
    /// [`DISK_STATE_SIZE`] zero bytes under the tender's key.
    pub state: u64,
}

/// Untouched, it costs nothing.
pub const DISK_STATE_SIZE: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum DeviceKind {
    #[default]
    None,
    /// A network device that drops a frame for which there is no room.
    Tap,
    /// A network device whose reader never stalls, so a write waits for room.
    NetSocket,
    /// The socket of `exec`'s relay, or the eventfd of reports. A write waits for room.
    Exec,
    /// The library OS's input or signals.
    Stream,
    /// Its stdout or stderr, polled for room.
    Room,
    /// The same, polled only for errors.
    ReaderGone,
    /// A ring to a server, of a disk or of host folders.
    Ring,
    /// A disk in direct mode.
    Direct,
}

/// `struct r_debug` of `<link.h>`, by which debuggers find libraries, and here the guest.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Debugger {
    pub version: u64,
    pub first: u64,
    /// The core fills this in, and the addresses of its own link.
    pub breakpoint: u64,
    pub state_and_linker: [u64; 2],
    /// The core, the image, and the shim if there is one.
    pub links: [Link; 3],
}

/// An ELF file in memory: `struct link_map`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Link {
    /// What was added to the file's addresses.
    pub base: u64,
    pub path: u64,
    pub dynamic: u64,
    pub next: u64,
    pub previous: u64,
}

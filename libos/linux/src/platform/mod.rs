//! All that the library OS needs from below. The guest supplies it over hypercalls, and unit tests supply their own.

pub mod arch;
pub mod convert;
pub mod errno;
mod plain;

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::Range;

use crate::Result;

pub use plain::Plain;
pub(crate) use plain::plain;
pub use solo5_abi::nabla::{BlockCompletion, BlockRequest};

pub use libos_launch::RELEASE;

/// With [`RELEASE`], what `uname` says of the kernel.
pub const VERSION: &str = "#1 SMP solo5-nabla";

pub type Nanos = u64;

/// The program's addresses end here, and the library OS's begin. Unit tests pass addresses of their own.
pub const USER_END: u64 = if cfg!(test) { 1 << 47 } else { solo5_abi::linux::PROGRAM_END };

/// A set of devices: bit `n` stands for handle `n`.
pub type Handles = u64;

pub trait Platform {
    fn monotonic(&self) -> Nanos;
    fn wall(&self) -> Nanos;
    /// How much of it this core has had. It costs a host call.
    fn processor_time(&self) -> Nanos;
    fn entropy(&self, buffer: &mut [u8]);
    /// Sleeps until a device that isn't `ignored` is ready, the eventfd is written to, or the time is up.
    fn poll(&self, timeout: Nanos, ignored: Handles, eventfd: Option<u32>) -> Handles;
    /// From [`Machine::input`] or [`Machine::signals`]: 0 at the end, and `EAGAIN` if there is nothing yet.
    fn read_stream(&self, handle: u32, buffer: &mut [u8]) -> Result<usize>;
    /// To the host's stdout (1) or stderr (2). The whole guest waits for room.
    fn write_stream(&self, stream: u32, bytes: &[u8]) -> Result<usize>;
    /// The same, but only as much as there is room for, or else `EAGAIN`.
    fn offer_stream(&self, stream: u32, bytes: &[u8]) -> Result<usize>;
    /// Replaces pages. `rights` are `PROT_*`.
    fn map(&self, range: Range<u64>, rights: u32, source: PageSource) -> Result<(), MapError>;
    fn protect(&self, range: Range<u64>, rights: u32) -> Result<(), MapError>;
    /// Returns the top of a new stack for the library OS's side of a thread. It is shared memory, which each host
    /// process maps before it uses it.
    fn new_stack(&self) -> Result<u64>;
    fn map_stack(&self, top: u64) -> Result<()>;
    /// `EINVAL` if the guest wasn't given fork. Any other error is the host's reason for refusing it.
    fn forking(&self) -> Result<&dyn Forking>;
    /// How many bytes the global allocator has handed out.
    fn heap_used(&self) -> usize;
    /// About how many more it has touched since [`Forking::trim_heap`].
    fn heap_idle(&self) -> usize;
    /// Tells an instance's monitor of one of [`solo5_abi::linux::report`].
    fn report(&self, event: u64);
    /// Ends this core, and if that is the first process's first, the guest.
    fn exit(&self, status: u8) -> !;
}

/// See [`solo5_abi::fork`].
pub trait Forking {
    /// The most processes at once.
    fn limit(&self) -> usize;
    /// The most cores that one process may have.
    fn core_limit(&self) -> u32;
    /// Maps the stack of this process's core with that number anew, and returns its top. Each child gets a copy.
    fn private_stack(&self, core: u32) -> Result<u64>;
    /// Returns its slot. See [`solo5_abi::cores::call::START`].
    fn start_core(&self, number: u32, begin: extern "C" fn(u64) -> !) -> Result<u32>;
    fn fork(&self) -> Result<Forked>;
    fn leave(&self) -> !;
    fn next_death(&self) -> Option<u32>;
    /// Wakes those who poll this eventfd, until it is cleared.
    fn wake(&self, eventfd: u32);
    fn clear_wake(&self, eventfd: u32);
    /// These give memory back to the host, and leave zeroes: the pages at these offsets of the shared memory, the stacks
    /// with these tops except for the caller's, and the larger free parts of the heap.
    fn trim_shared(&self, offsets: &mut dyn Iterator<Item = Range<u64>>);
    fn trim_stacks(&self, tops: &mut dyn Iterator<Item = u64>);
    fn trim_heap(&self);
}

/// Which of the two this is, and the child's slot.
pub enum Forked {
    Parent(u32),
    Child(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageSource {
    Zeroes,
    /// From this offset in the root image.
    Root(u64),
    /// From this offset in the shared memory.
    Shared(u64),
    /// Private pages that hold what the shared memory has there. See [`solo5_abi::linux::source::COPY`].
    CopyOf(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MapError {
    Refused(crate::Errno),
    /// The code holds an instruction that could change the protection keys, at this address. It is left readable.
    ForbiddenCode(u64),
}

impl From<MapError> for crate::Errno {
    fn from(error: MapError) -> Self {
        if let MapError::Refused(errno) = error { errno } else { Self::EACCES }
    }
}

pub trait NetDevice {
    fn name(&self) -> &str;
    fn handle(&self) -> u32;
    fn mac(&self) -> [u8; 6];
    fn mtu(&self) -> usize;
    /// Whether frames start with a `virtio_net_hdr`; see [`solo5_abi::linux::LinuxInfo::offloads`].
    fn has_offloads(&self) -> bool;
    /// Returns the length of the next frame, if there is one.
    fn receive(&self, frame: &mut [u8]) -> Option<usize>;
    fn send(&self, frame: &[u8]) -> Result<()>;
}

/// Carries the packets of [`libos_launch::exec`].
pub trait ExecChannel {
    fn handle(&self) -> u32;

    /// Returns the length of the next packet, if there is one.
    fn receive(&self, packet: &mut [u8]) -> Option<usize>;

    fn send(&self, packet: &[u8]) -> Result<()>;
}

/// A device that works on requests while the guest runs.
pub trait RequestQueue {
    fn handle(&self) -> u32;

    /// Returns how many were taken: fewer than all when the queue is full. A bad first request is an error.
    ///
    /// # Safety
    /// Each buffer stays valid, and is left alone, until its request has been collected.
    unsafe fn submit(&self, requests: &[BlockRequest]) -> Result<usize>;

    fn collect(&self, completions: &mut [BlockCompletion]) -> usize;
}

/// `read`, `write`, `flush` and `allocate` stop the whole guest until they are done. Queued requests don't.
pub trait BlockDevice: RequestQueue {
    fn name(&self) -> &str;
    fn capacity(&self) -> u64;
    fn sector_size(&self) -> usize;
    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()>;
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()>;
    fn flush(&self) -> Result<()>;

    /// Has the host set room aside for these bytes. `EAGAIN` if it has none.
    fn allocate(&self, offset: u64, length: u64) -> Result<()>;
}

impl Machine {
    /// A new table of what is yet to be written. Whoever outlives the guest finds it by `owner`.
    pub fn dirty_table(&self, owner: u64) -> libos_dirty::Table {
        // SAFETY: the heap lies in the shared memory, and the launcher's message at its start has been read.
        unsafe { libos_dirty::Table::listed(self.shared_base as *mut u8, owner) }
    }
}

#[derive(Clone, Copy, Default)]
pub struct OutputHandles {
    /// Ready when a write wouldn't wait.
    pub room: u32,
    pub reader_gone: u32,
}

/// What the guest was started with.
#[derive(Default)]
pub struct Machine {
    pub launch: libos_launch::Launch,
    /// The whole root image, mapped for reading.
    pub root: &'static [u8],
    /// Both in the order of the command line.
    pub nets: Vec<Rc<dyn NetDevice>>,
    pub blocks: Vec<Rc<dyn BlockDevice>>,
    /// The ring of the file server, which shares the host's folders.
    pub folders: Option<Rc<dyn RequestQueue>>,
    pub exec: Option<Rc<dyn ExecChannel>>,
    /// The handles of the host's stdin, and of signals from outside.
    pub input: u32,
    pub signals: u32,
    /// Those that tell of stdout and of stderr.
    pub outputs: [OutputHandles; 2],
    /// Where offset 0 of the shared memory is mapped, and the offsets that pages are taken from.
    pub shared_base: u64,
    pub page_offsets: Range<u64>,
    /// Where the program's part of [`solo5_abi::linux::HIGH_ARENA`] ends. The tender may lie in the rest.
    pub high_arena_end: u64,
    /// Whether memory may be writable and executable at once.
    pub writable_code: bool,
    /// Whether the platform may give [`MapError::ForbiddenCode`].
    pub scans_code: bool,
    /// The addresses of the function that stands in for `xrstor`, and of the host's `clock_gettime` or 0.
    pub restore_state: u64,
    pub clock_gettime: u64,
    pub wall: solo5_abi::linux::Wall,
}

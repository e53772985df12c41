//! The ABI of `.nabla` guests.
//!
//! An image is a static ELF64 file: `ET_DYN`, which is loaded at a random address and applies its own
//! `R_X86_64_RELATIVE` relocations, or `ET_EXEC`. Segments share no page, and none is both writable and executable.
//! The tender calls the entry point as `extern "C" fn(&BootInfo) -> !`, with the FS base zero. The stack lies above
//! the heap, with unmapped space below it.

/// The version in the ABI note. New calls and new fields at the end of [`BootInfo`] don't change it.
pub const VERSION: u32 = 1;

/// The longest command line, without its NUL.
pub const MAX_COMMAND_LINE: usize = 8191;

/// What the tender hands the guest, in memory that stays readable.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct BootInfo {
    /// The address of the [`Gate`].
    pub gate: u64,
    /// The address of the vDSO's `clock_gettime`, for the clocks of [`clock`]; 0 where the host has none.
    pub clock_gettime: u64,
    /// The address of the command line, which ends with a NUL.
    pub command_line: u64,
    /// The address of the manifest's copy.
    pub manifest: u64,
    pub heap_start: u64,
    pub heap_size: u64,
    pub stack_start: u64,
    pub stack_size: u64,
}

/// The only way into the tender. It follows the System V calling convention.
pub type Gate = unsafe extern "C" fn(call: u64, a: u64, b: u64, c: u64, d: u64) -> Reply;

/// Returned in `rax` and `rdx`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Reply {
    /// One of [`status`].
    pub status: u64,
    pub value: u64,
}

/// The values of `solo5_result_t`.
pub mod status {
    pub const OK: u64 = 0;
    pub const AGAIN: u64 = 1;
    /// An unknown call, a bad handle, size or offset, memory that isn't the guest's, or a write to a read-only device.
    pub const INVALID: u64 = 2;
    /// The host or the storage server failed.
    pub const FAILED: u64 = 3;
}

/// The numbers of the hypercalls, each with its arguments and its [`Reply::value`].
pub mod call {
    /// `(status)`; never returns.
    pub const EXIT: u64 = 0;
    /// `(buffer, length)`
    pub const CONSOLE_WRITE: u64 = 1;
    /// `(clock) -> nanoseconds`
    pub const CLOCK: u64 = 2;
    /// `(timeout in nanoseconds) -> set of ready handles`. It may return an empty set early. A network device is
    /// ready when it has a frame, a block device when a queued request can be collected.
    pub const POLL: u64 = 3;
    /// `(handle, buffer, length) -> length of the frame`; `AGAIN` when there is none.
    pub const NET_READ: u64 = 4;
    /// `(handle, buffer, length)`
    pub const NET_WRITE: u64 = 5;
    /// `(handle, offset, buffer, length)`; offset and length are multiples of the sector size, and length isn't 0.
    pub const BLOCK_READ: u64 = 6;
    /// As [`BLOCK_READ`].
    pub const BLOCK_WRITE: u64 = 7;
    /// `(handle)`: makes every completed write survive a power cut.
    pub const BLOCK_FLUSH: u64 = 8;
    /// `(buffer, length)`: fills it with bytes fit for keys.
    pub const ENTROPY: u64 = 9;
    /// `(handle, requests, count) -> number taken`. It takes [`BlockRequest`](super::BlockRequest)s in order, and
    /// stops when the queue is full (`AGAIN`) or at a bad one (`INVALID`). The value holds whatever the status is.
    pub const BLOCK_SUBMIT: u64 = 10;
    /// `(handle, completions, room) -> number of` [`BlockCompletion`](super::BlockCompletion)`s stored`. Never waits.
    pub const BLOCK_COLLECT: u64 = 11;
    /// `(handler)`: from now on, a fault or a `syscall` instruction in the guest calls this
    /// [`TrapHandler`](super::TrapHandler). 0 removes it.
    pub const SET_TRAP_HANDLER: u64 = 12;
}

/// The clocks, numbered as Linux does.
pub mod clock {
    pub const WALL: u64 = 0;
    pub const MONOTONIC: u64 = 1;
}

/// The values of [`BlockRequest::operation`].
pub mod operation {
    pub const READ: u32 = 0;
    pub const WRITE: u32 = 1;
    /// Covers the writes that had completed when it was submitted. Offset, buffer and length are ignored.
    pub const FLUSH: u32 = 2;
    /// Gives a range up: until it is written again, it reads as its old bytes or as zeroes. The buffer is ignored.
    pub const DISCARD: u32 = 3;
    /// Goes to the storage server and back, and does nothing. Offset, buffer and length are ignored.
    pub const PING: u32 = 4;
}

/// How many requests a device holds between submission and collection. Large ones can fill it sooner.
pub const QUEUE_DEPTH: usize = 128;
/// The longest queued read or write. The calls that wait have no limit.
pub const MAX_QUEUED_LENGTH: u64 = 1 << 20;

/// A queued request. Requests complete in any order. The guest leaves the buffer alone until it has collected it.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct BlockRequest {
    /// Comes back in the completion.
    pub tag: u64,
    pub offset: u64,
    pub buffer: u64,
    pub length: u64,
    /// One of [`operation`].
    pub operation: u32,
    /// Zero.
    pub reserved: u32,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct BlockCompletion {
    pub tag: u64,
    /// One of [`status`].
    pub status: u32,
    pub reserved: u32,
}

/// Runs on the signal stack with the guest's rights, and gets Linux's signal number and code. True resumes the guest
/// with `registers`; false ends it with a fault report.
pub type TrapHandler = unsafe extern "C" fn(signal: i32, code: i32, registers: *mut Registers) -> bool;

/// The guest's registers at a trap, as the start of Linux's `struct sigcontext` has them.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Registers {
    pub r8: u64,
    pub r9: u64,
    pub r10: u64,
    pub r11: u64,
    pub r12: u64,
    pub r13: u64,
    pub r14: u64,
    pub r15: u64,
    pub rdi: u64,
    pub rsi: u64,
    pub rbp: u64,
    pub rbx: u64,
    pub rdx: u64,
    pub rax: u64,
    pub rcx: u64,
    pub rsp: u64,
    pub rip: u64,
    pub rflags: u64,
}

const _: () = {
    assert!(size_of::<BootInfo>() == 64);
    assert!(size_of::<Reply>() == 16);
    assert!(size_of::<BlockRequest>() == 40);
    assert!(size_of::<BlockCompletion>() == 16);
    assert!(size_of::<Registers>() == 144);
};

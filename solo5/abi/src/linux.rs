//! What the tender adds to the [`nabla`](crate::nabla) ABI for the library OS, which runs under the `linux` policy.
//!
//! For any other guest these calls are unknown.
//!
//! **Devices.** The library OS declares none. Its manifest lists its network devices and disks, then a [`KIND_FOLDERS`],
//! a [`KIND_EXEC`] and a [`KIND_REPORTS`] if it has them. It ends with one [`KIND_INPUT`], one [`KIND_SIGNALS`], and a
//! [`KIND_ROOM`] and a [`KIND_READER_GONE`] for stdout and then for stderr.
//! `POLL` takes a second argument: the set of handles not to watch.
//!
//! **Traps.** A [`TrapHandler`](crate::nabla::TrapHandler)'s registers are the start of Linux's whole
//! `struct sigcontext`, so the error code, the fault address and the pointer to the vector state follow them. The
//! handler need not return, but the next signal overwrites the frame once the stack pointer has left the signal stack.
//! It also gets [`TICK_SIGNAL`], anywhere in the guest, in itself, and in the first and last instructions of the gate.
//! A tick that arrives while the core runs is dropped.
//!
//! **Keys.** With [`feature::KEYS`], the library OS has a key that its program lacks. Under it are the image's data,
//! the heap, the stack, the boot information, and all of the arena from [`PROGRAM_END`] up. The last page of the
//! image's data is the exception: the program can read that. The program runs between the two functions of [`Wall`],
//! and its hypercalls are refused. The trap handler runs with the library OS's rights, and gets a fourth argument: 1 if
//! the program was running, which may then have forged the frame. Even so the signal is one of ours, and the vector
//! state begins on the signal stack.

use core::ops::Range;

use crate::nabla::BootInfo;

/// A further clock of `CLOCK`: the host process's processor time. It is Linux's `CLOCK_THREAD_CPUTIME_ID`, because
/// the clock of a process that has an interval timer stands still between the host's ticks.
pub const PROCESSOR_CLOCK: u64 = 3;

const TIB: u64 = 1 << 40;
/// The addresses that [`call::MAP`] and [`call::PROTECT`] work on. At the start, none is mapped. The guest's image,
/// heap and stack lie above [`ARENA_REACH`].
pub const ARENA: Range<u64> = 0x1_0000..104 * TIB;
/// No call's range may be longer.
pub const LONGEST_RANGE: u64 = TIB;
/// The filter bounds an address and a length, but not their sum. This is above any sum that it allows.
pub const ARENA_REACH: u64 = ARENA.end + 2 * LONGEST_RANGE;
/// The program's addresses end here, and the library OS's begin. No call's range may cross it.
pub const PROGRAM_END: u64 = 102 * TIB;
/// Only these can be executable, and not while they map [`source::SHARED`]. So no code has a second, writable address.
pub const CODE_ARENA: Range<u64> = ARENA.start..96 * TIB;
/// More addresses for the program, where sanitizers keep their heaps. They take only [`source::ZEROES`], are never
/// executable, and hold no hypercall's buffer. If Linux has put the tender among them, they end 1 GiB below it.
pub const HIGH_ARENA: Range<u64> = 0x7000_0000_0000..0x7c80_0000_0000;
/// The most separate ranges of [`CODE_ARENA`] that map [`source::SHARED`] in one process. One more gets `ENOMEM`.
pub const MOST_SHARED_RANGES: usize = 4096;

/// [`source::SHARED`] has this much more than [`LinuxInfo::shared_size`], for the library OS's stacks.
pub const SHARED_STACKS: u64 = 65 << 30;

/// `SIGVTALRM`, after each [`TICK_NANOSECONDS`] of processor time in user mode. An idle guest gets none.
pub const TICK_SIGNAL: i32 = 26;
pub const TICK_NANOSECONDS: u64 = 4_000_000;

/// The process's standard input.
pub const KIND_INPUT: u32 = crate::manifest::KIND_RESERVED + 1;
/// Signals sent to the process, each as a `struct signalfd_siginfo`: all but the faults, the tick, and those that stop
/// and continue it.
pub const KIND_SIGNALS: u32 = crate::manifest::KIND_RESERVED + 2;
/// These two are only polled. The first is ready when a write to its output wouldn't wait, and the second when one would
/// fail.
pub const KIND_ROOM: u32 = crate::manifest::KIND_RESERVED + 3;
pub const KIND_READER_GONE: u32 = crate::manifest::KIND_RESERVED + 4;
/// The packets of `exec`'s relay, for [`call::EXEC_READ`] and [`call::EXEC_WRITE`].
pub const KIND_EXEC: u32 = crate::manifest::KIND_RESERVED + 5;
/// The ring of the server of host folders. Its messages travel as a disk's requests do, by the `BLOCK_` calls and with
/// a disk's properties, but they may have any length.
pub const KIND_FOLDERS: u32 = crate::manifest::KIND_RESERVED + 6;
/// An eventfd of an instance's monitor. [`call::EXEC_WRITE`] adds one of [`report`] to it, as a packet of 8 bytes.
pub const KIND_REPORTS: u32 = crate::manifest::KIND_RESERVED + 7;

/// Linux's system calls in the order of their numbers, parted by white space, with a dash for a number that has none.
pub const CALL_NAMES: &str = include_str!("call_names.txt");

/// This signal with this code isn't the program's. It gives the terminal's size, as `rows << 16 | columns`. Signals of
/// its kind queue, so the last size is never lost.
pub const RESIZE_SIGNAL: i32 = 64;
pub const RESIZE_CODE: i32 = -0x5753;
/// `SIGPIPE` with this code isn't the program's either. It says that nobody reads what the terminal shows any more.
pub const READER_GONE_CODE: i32 = -0x5247;

/// The bytes of `struct virtio_net_hdr`.
pub const OFFLOAD_HEADER: usize = 10;

/// What the entry point's argument points to.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct LinuxInfo {
    pub boot: BootInfo,
    /// A function that does `xrstor64 [rcx]` with the mask in `edx:eax`, and changes only the flags besides. It faults
    /// if the mask names the key register. Guest code may hold no `xrstor` of its own.
    pub restore_state: u64,
    /// The size of [`source::ROOT`].
    pub root_size: u64,
    /// The size of [`source::SHARED`].
    pub shared_size: u64,
    /// This many bytes at the start of [`source::SHARED`] are the launcher's message to the library OS.
    pub launch_size: u64,
    /// The set of network handles whose frames, read and written, start with an [`OFFLOAD_HEADER`]. They may be 64 KiB
    /// long and lack checksums: TCP segmentation and checksum offload are on in both directions.
    pub offloads: u64,
    /// The [`feature`]s in force.
    pub features: u64,
    /// All zeroes without [`feature::KEYS`].
    pub wall: Wall,
    pub cores: crate::cores::Cores,
}

/// The ways between the library OS and its program. Both are jumped to, keep the flags, and use no stack.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Wall {
    /// Where the library OS stores the address of its entry, before the program runs.
    pub entry: u64,
    /// Gains the library OS's rights, and goes on at that entry with the same registers.
    pub enter_libos: u64,
    /// Gives them up, and goes on with the registers that the [`Handover`] names, and the others as they are.
    pub enter_program: u64,
    /// The address of the [`Handover`].
    pub handover: u64,
}

/// Memory that the program can write too. [`Wall::enter_libos`] overwrites its first three words.
#[repr(C)]
pub struct Handover {
    pub rax: u64,
    pub rcx: u64,
    pub rdx: u64,
    pub rip: u64,
    /// Room for what `iretq` pops.
    pub spare: [u64; 5],
}

pub mod report {
    /// A process has been killed for its memory. Any sum from this up says so.
    pub const OOM_KILL: u64 = 2;
}

pub mod feature {
    /// Memory may be writable and executable at once, and code isn't scanned.
    pub const WRITABLE_CODE: u64 = 1;
    /// The tender is under a protection key.
    pub const KEYS: u64 = 2;
}

pub mod call {
    /// `(address, length, rights | source, offset)`: replaces whole pages of the arena. Memory is given back, and
    /// unmapped, by mapping [`ZEROES`](super::source::ZEROES) without rights. `FAILED` is the host's refusal, with its
    /// errno as the value; a refusal of code is as for [`PROTECT`].
    pub const MAP: u64 = 32;
    /// `(address, length, rights)`, on pages that are mapped. With keys on, code that holds the bytes of `wrpkru` or
    /// `xrstor` is refused with `AGAIN` and the address of their `0f` as the value, and is left only readable. The scan
    /// takes in two bytes of each readable neighbour.
    pub const PROTECT: u64 = 33;
    /// `(handle, buffer, length) -> number of bytes`, from the input or the signals: 0 at the end, and `AGAIN` if
    /// there are none yet.
    pub const STREAM_READ: u64 = 34;
    /// `(1 or 2, buffer, length) -> number of bytes`, to stdout or stderr. It waits for room. `FAILED` has the errno as
    /// its value.
    pub const STREAM_WRITE: u64 = 35;
    /// The same, but it takes only what there is room for, and gives `AGAIN` if there is none.
    pub const STREAM_OFFER: u64 = 37;
    /// `(handle, offset, length)`: has the host set room aside for whole sectors of a disk behind a ring, and leaves their
    /// bytes as they are. `AGAIN` if there is no room.
    pub const BLOCK_ALLOCATE: u64 = 36;
    /// `(handle, buffer, length) -> length of the packet`; `AGAIN` when there is none.
    pub const EXEC_READ: u64 = 38;
    /// `(handle, buffer, length)`: sends one packet, and waits for room if it must.
    pub const EXEC_WRITE: u64 = 39;
}

/// Linux's `PROT_*`. Either of the others implies `READ`.
pub mod rights {
    pub const READ: u64 = 1;
    pub const WRITE: u64 = 2;
    pub const EXECUTE: u64 = 4;
}

pub mod source {
    /// Private, and free until touched.
    pub const ZEROES: u64 = 0;
    /// The root image's files, one after another. Instances share their pages until they write to them.
    pub const ROOT: u64 = 1 << 8;
    /// Memory that every mapping of the same offset shares, in all of the guest's processes. It starts as zeroes and
    /// is free until touched. Only [the init process](crate::fork) can give it back.
    pub const SHARED: u64 = 2 << 8;
    /// Private pages that hold what [`SHARED`] has at the offset. Other cores find them whole or not at all, and
    /// writable for a moment.
    pub const COPY: u64 = 3 << 8;
}

const _: () = assert!(size_of::<LinuxInfo>() == 184);

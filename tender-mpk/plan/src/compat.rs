//! What the loader and the shim for Solo5's own images agree on.

use solo5_abi::nabla::BootInfo;

/// The shim starts as a `.nabla` guest does, with a longer [`BootInfo`].
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ShimInfo {
    pub boot: BootInfo,
    /// `Target::Spt` or `Target::Hvt`.
    pub target: u64,
    /// The image's entry point.
    pub entry: u64,
    /// For hvt alone.
    pub tsc_frequency: u64,
}

/// The calls that an spt image makes, by Linux's numbers.
pub mod spt_call {
    pub const READ: u32 = 0;
    pub const WRITE: u32 = 1;
    pub const PREAD64: u32 = 17;
    pub const PWRITE64: u32 = 18;
    pub const ARCH_PRCTL: u32 = 158;
    pub const CLOCK_GETTIME: u32 = 228;
    pub const EXIT_GROUP: u32 = 231;
    pub const EPOLL_PWAIT: u32 = 281;
    pub const TIMERFD_SETTIME: u32 = 286;
}

/// A C function for each of these follows the shim's entry point, in this order and [`STUB_SIZE`] bytes apart.
pub const SPT_STUBS: [u32; 9] = {
    use spt_call::*;
    [READ, WRITE, PREAD64, PWRITE64, ARCH_PRCTL, CLOCK_GETTIME, EXIT_GROUP, EPOLL_PWAIT, TIMERFD_SETTIME]
};
pub const STUB_SIZE: u64 = 16;
/// How far behind the shim's entry point an hvt hypercall goes. `compat/src/entry.s` has its contract.
pub const HVT_STUB: u64 = (SPT_STUBS.len() as u64 + 1) * STUB_SIZE;
/// One for each hypercall, numbered from 1.
pub const HVT_PORTS: core::ops::RangeInclusive<u64> = 0x501..=0x508;

/// Added to a handle, gives the descriptor that an spt image uses for it. No handle is taken for the console.
pub const TOKEN_BASE: i32 = 2;

//! What the reporter of faults is told: of the guest by the loader, and of the fault by the core.

use core::ops::Range;

use solo5_abi::nabla::Gate;

use crate::signal::Frame;
use crate::{Region, Span};

/// `(text, length)`: the hypercall that ends a report. At any other time it is refused.
pub const END_REPORT: u64 = 63;
/// Of the image's name, in bytes.
pub const LONGEST_NAME: usize = 6 << 10;
/// Above what a [`Guest`] with 12 domains and the longest name needs.
pub const GUEST_SIZE: usize = 20 << 10;

/// Its spans count from its own start.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Guest {
    pub fault_status: u64,
    pub image_base: u64,
    /// The image's path, fit for a terminal.
    pub image_name: Span<u8>,
    /// With any domains, these are the main program's.
    pub regions: Span<Region>,
    pub domains: Span<Domain>,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Domain {
    pub rights: u64,
    pub name: Span<u8>,
    pub regions: Span<Region>,
}

pub struct Fault {
    pub frame: Frame,
    /// The key register of the guest code that was running.
    pub rights: u32,
    pub interrupted_core: bool,
    /// The running domain had asked to exit.
    pub domain_gave_up: bool,
    pub gate: Gate,
    pub core_code: Range<u64>,
    pub core_data: Range<u64>,
    pub core_stack: Range<u64>,
    pub vdso: Range<u64>,
}

/// The reporter's argument.
#[repr(C, align(4096))]
pub struct Input {
    /// A [`Guest`] with its arrays.
    pub guest: [u8; GUEST_SIZE],
    pub fault: Fault,
}

//! The signals that the core takes, and their frames as Linux lays them out.

use core::mem::offset_of;

use solo5_abi::nabla::Registers;

pub const SIGILL: i32 = 4;
pub const SIGTRAP: i32 = 5;
pub const SIGBUS: i32 = 7;
pub const SIGFPE: i32 = 8;
pub const SIGSEGV: i32 = 11;
pub const SIGSYS: i32 = 31;
pub const FAULTS: [i32; 6] = [SIGILL, SIGTRAP, SIGBUS, SIGFPE, SIGSEGV, SIGSYS];

/// Linux's `struct rt_sigframe`, as far as we read it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Frame {
    return_address: u64,
    /// The start of the `ucontext`.
    pub context: [u64; 5],
    pub registers: Registers,
    selectors: u64,
    /// The processor's error code for a page fault.
    pub error: u64,
    exception: [u64; 3],
    pub vector_state: u64,
    rest: [u64; 9],
    pub signal: Signal,
}

const _: () = assert!(offset_of!(Frame, registers) == 48 && offset_of!(Frame, signal) == 312);

/// The start of Linux's `siginfo_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Signal {
    pub number: i32,
    errno: u32,
    /// Above 0 if the kernel raised it.
    pub code: i32,
    pub address: u64,
    /// This and the next are set for SIGSYS.
    pub call: u32,
    architecture: u32,
}

impl Signal {
    /// Whether the running code caused it. Any other, such as the lease's, is for the whole guest and not a domain.
    pub fn is_raised(&self) -> bool {
        self.code > 0
    }

    pub fn is_the_leases(&self) -> bool {
        const SI_SIGIO: i32 = -5;
        (self.number, self.code) == (SIGBUS, SI_SIGIO)
    }

    pub fn is_64_bit_call(&self) -> bool {
        const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
        self.number == SIGSYS && self.architecture == AUDIT_ARCH_X86_64
    }
}

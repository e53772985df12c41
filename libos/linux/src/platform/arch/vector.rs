//! The registers that stay in the processor while the library OS runs: vector state, and the segment bases.

use core::arch::asm;

use crate::platform::convert::Integer;
use crate::platform::plain;

/// x87, SSE, AVX and AVX-512. The processor passes over those that it lacks.
pub const PARTS: u32 = 0xe7;
const SSE: u64 = 2;

/// What `xsave` writes for [`PARTS`], and then the word with which Linux ends it in a signal frame.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct VectorState {
    x87_control: [u16; 12],
    mxcsr: [u32; 2],
    x87: [u128; 8],
    pub xmm: [u128; 16],
    unused: [u32; 12],
    /// Linux's `struct _fpx_sw_bytes`.
    description: [u32; 12],
    header: [u64; 8],
    extended: [u8; 2112],
    end: [u32; 16],
}
plain!(VectorState);

impl VectorState {
    pub const SAVED_BYTES: usize = core::mem::offset_of!(Self, end);

    /// What a program, and a signal handler, starts with.
    pub fn initial() -> Self {
        Self { mxcsr: [0x1f80, 0], ..crate::platform::Plain::zeroed() }
    }

    pub fn save(&mut self) {
        // SAFETY: it is aligned, and large enough for these parts.
        unsafe { asm!("xsave64 [{}]", in(reg) self, in("eax") PARTS, in("edx") 0, options(nostack)) };
    }

    /// It is as [`Self::initial`], [`Self::save`] or [`Self::make_loadable`] left it.
    pub fn load(&self) {
        let restore = super::cpu::restore_state();
        // SAFETY: the tender's function, called by its contract.
        unsafe { asm!("call {}", in(reg) restore, in("rcx") self, in("eax") PARTS, in("edx") 0, clobber_abi("C")) };
    }

    /// The program's state, as a signal frame holds it.
    pub fn for_signal(xmm: [u128; 16]) -> Self {
        const MAGIC: [u32; 2] = [0x4650_5853, 0x4650_5845];
        let size = Self::SAVED_BYTES.saturate::<u32>();
        let mut state = Self::initial();
        state.save();
        state.xmm = xmm;
        state.header[0] |= SSE;
        state.description[..5].copy_from_slice(&[MAGIC[0], size + 4, enabled_parts().low_bits::<u32>(), 0, size]);
        state.end[0] = MAGIC[1];
        state
    }

    /// Clears the bits that would make loading fault: a handler may have written anything.
    pub fn make_loadable(&mut self) {
        self.mxcsr[0] &= 0xffff;
        self.header = [self.header[0] & enabled_parts(), 0, 0, 0, 0, 0, 0, 0];
    }
}

fn enabled_parts() -> u64 {
    let low: u32;
    // SAFETY: the tender needs XSAVE too.
    unsafe { asm!("xgetbv", in("ecx") 0, out("eax") low, out("edx") _, options(nomem, nostack)) };
    (low & PARTS).into()
}

/// The bases of FS and GS.
#[derive(Clone, Copy, Default)]
pub struct Bases {
    pub fs: u64,
    pub gs: u64,
}

impl Bases {
    pub fn read() -> Self {
        let (fs, gs);
        // SAFETY: it only reads.
        unsafe { asm!("rdfsbase {}", "rdgsbase {}", out(reg) fs, out(reg) gs, options(nomem, nostack)) };
        Self { fs, gs }
    }

    /// Both are canonical addresses.
    pub fn load(self) {
        // SAFETY: the library OS uses neither segment.
        unsafe { asm!("wrfsbase {}", "wrgsbase {}", in(reg) self.fs, in(reg) self.gs, options(nomem, nostack)) };
    }
}

/// Both, for a thread that isn't running.
#[derive(Clone)]
pub struct SavedState {
    vector: VectorState,
    pub bases: Bases,
}

impl SavedState {
    /// The vector state as a tracer reads it.
    pub fn for_tracer(&self, xmm: [u128; 16]) -> VectorState {
        let mut state = VectorState { xmm, ..self.vector };
        state.header[0] |= SSE;
        state.description[0] = enabled_parts().low_bits();
        state
    }

    pub fn set_from_tracer(&mut self, state: &VectorState) {
        const X87: u64 = 1;
        self.vector = *state;
        self.vector.header[0] |= X87 | SSE;
        self.vector.make_loadable();
    }

    pub fn initial() -> Self {
        Self { vector: VectorState::initial(), bases: Bases::default() }
    }

    pub fn save(&mut self) {
        self.vector.save();
        self.bases = Bases::read();
    }

    pub fn load(&self) {
        self.vector.load();
        self.bases.load();
    }
}

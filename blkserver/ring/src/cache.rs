//! Hints to the processor. A line that the other core has written takes a hundred times longer to come than a cached
//! one, so both ends ask for several at a time. A hint never faults, whatever its address.

use core::arch::asm;

const LINE: usize = 64;
/// Beyond this much of a buffer, the processor sees the pattern by itself.
const HEAD: usize = 512;

pub fn will_read(start: *const u8, length: usize) {
    for offset in (0..length.min(HEAD)).step_by(LINE) {
        // SAFETY: it has no effect but on time.
        unsafe { asm!("prefetcht0 [{}]", in(reg) start.wrapping_add(offset), options(readonly, nostack, preserves_flags)) };
    }
}

pub fn will_write(start: *const u8, length: usize) {
    for offset in (0..length.min(HEAD)).step_by(LINE) {
        // SAFETY: as above.
        unsafe { asm!("prefetchw [{}]", in(reg) start.wrapping_add(offset), options(readonly, nostack, preserves_flags)) };
    }
}

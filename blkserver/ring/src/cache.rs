//! Moves bytes quickly between cores. A line that the other core has written takes a hundred times longer to come than a cached
//! one, so both ends ask for several at a time. Asking never faults, whatever the address.

use core::arch::asm;

const LINE: usize = 64;
/// Beyond this much of a buffer, the processor sees the pattern by itself.
const HEAD: usize = 512;

pub fn will_read(start: *const u8, length: usize) {
    for offset in (0..length.min(HEAD)).step_by(LINE) {
        // SAFETY: it has no effect but on time.
        unsafe {
            asm!("prefetcht0 [{}]", in(reg) start.wrapping_add(offset), options(readonly, nostack, preserves_flags))
        };
    }
}

pub fn will_write(start: *const u8, length: usize) {
    for offset in (0..length.min(HEAD)).step_by(LINE) {
        // SAFETY: as above.
        unsafe {
            asm!("prefetchw [{}]", in(reg) start.wrapping_add(offset), options(readonly, nostack, preserves_flags))
        };
    }
}

/// # Safety
/// As for [`copy_nonoverlapping`](core::ptr::copy_nonoverlapping).
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
    let mut done = 0;
    // On AMD's processors `rep movsb`, and so `memcpy`, is many times slower if the target lies just past the source
    // within a page. That is where `malloc` puts a large buffer.
    if (1..32).contains(&(to.addr().wrapping_sub(from.addr()) % crate::layout::PAGE)) {
        while length - done >= 32 {
            // SAFETY: these 32 bytes are within both ranges. The compiler would turn a loop in Rust back into `memcpy`.
            unsafe {
                asm!(
                    "movups {a}, [{from}]", "movups {b}, [{from} + 16]", "movups [{to}], {a}", "movups [{to} + 16], {b}",
                    from = in(reg) from.add(done), to = in(reg) to.add(done), a = out(xmm_reg) _, b = out(xmm_reg) _,
                    options(nostack, preserves_flags),
                );
            }
            done += 32;
        }
    }
    // SAFETY: the caller's promise.
    unsafe { core::ptr::copy_nonoverlapping(from.add(done), to.add(done), length - done) };
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_copy_is_exact_at_every_distance() {
        for distance in 4096..4096 + 80 {
            let mut bytes: [u8; 5000] = core::array::from_fn(|at| (at % 251).to_le_bytes()[0]);
            let mut expected = bytes;
            expected.copy_within(..530, distance);
            let start = bytes.as_mut_ptr();
            // SAFETY: both ranges are in the array, and apart.
            unsafe { super::copy(start, start.add(distance), 530) };
            assert_eq!(bytes, expected);
        }
    }
}

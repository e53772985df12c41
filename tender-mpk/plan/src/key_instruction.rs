//! Finds the instructions that change the key register, for the loader and for the core.

use core::arch::x86_64::{
    _mm_and_si128, _mm_cmpeq_epi8, _mm_loadu_si128, _mm_movemask_epi8, _mm_or_si128, _mm_set1_epi8, _mm_setzero_si128,
};

const STRIDE: usize = 64;

/// The first `wrpkru` or `xrstor` at any offset, since a jump can land inside an instruction, and its name.
pub fn find(bytes: &[u8]) -> Option<(usize, &'static str)> {
    let mut start = 0;
    while let Some(block) = bytes[start..].first_chunk() {
        if may_hold_one(block)
            && let Some(found) = find_slowly(bytes, start, STRIDE)
        {
            return Some(found);
        }
        start += STRIDE;
    }
    find_slowly(bytes, start, STRIDE)
}

/// Whether the first two bytes of either are there. The launcher is built for size, so no loop is vectorised for it.
fn may_hold_one(block: &[u8; STRIDE + 1]) -> bool {
    // SAFETY: every x86-64 processor has SSE2, and the last load ends with the block.
    unsafe {
        let [escape, wrpkru, xrstor] = [0x0f_u8, 0x01, 0xae].map(|byte| _mm_set1_epi8(byte.cast_signed()));
        let mut found = _mm_setzero_si128();
        for at in (0..STRIDE).step_by(16) {
            let first = _mm_loadu_si128(block.as_ptr().add(at).cast());
            let second = _mm_loadu_si128(block.as_ptr().add(at + 1).cast());
            let follows = _mm_or_si128(_mm_cmpeq_epi8(second, wrpkru), _mm_cmpeq_epi8(second, xrstor));
            found = _mm_or_si128(found, _mm_and_si128(_mm_cmpeq_epi8(first, escape), follows));
        }
        _mm_movemask_epi8(found) != 0
    }
}

/// Tries `count` offsets from `start`.
fn find_slowly(bytes: &[u8], start: usize, count: usize) -> Option<(usize, &'static str)> {
    (start..).zip(bytes[start..].windows(3).take(count)).find_map(|(at, window)| match *window {
        [0x0f, 0x01, 0xef] => Some((at, "wrpkru")),
        [0x0f, 0xae, operand] if operand >> 3 & 7 == 5 && operand >> 6 != 3 => Some((at, "xrstor")),
        _ => None,
    })
}

//! The instructions that change the key register, which no guest code may hold while keys are on.
//!
//! The loader scans images for them, the core scans what is to become executable, and the library OS rewrites them.

use core::arch::x86_64::{
    __m128i, _mm_and_si128, _mm_cmpeq_epi8, _mm_loadu_si128, _mm_movemask_epi8, _mm_or_si128, _mm_set1_epi8,
};

/// Four vectors.
const STRIDE: usize = 4 * 16;
const ESCAPE: u8 = 0x0f;
/// The second byte of each.
const WRPKRU: u8 = 0x01;
const XRSTOR: u8 = 0xae;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyInstruction {
    Wrpkru,
    Xrstor,
}

impl KeyInstruction {
    /// How many bytes tell one from any other instruction.
    pub const LENGTH: usize = 3;

    /// The one that these bytes begin with.
    pub fn at(bytes: &[u8]) -> Option<Self> {
        let &[ESCAPE, second, third, ..] = bytes else { return None };
        // This code is scanned too, so the compiler must not join the bytes into the operand of one comparison.
        match (core::hint::black_box(second), third) {
            (WRPKRU, 0xef) => Some(Self::Wrpkru),
            (XRSTOR, operand) if operand >> 3 & 7 == 5 && operand >> 6 != 3 => Some(Self::Xrstor),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Wrpkru => "wrpkru",
            Self::Xrstor => "xrstor",
        }
    }
}

/// The first at any offset, since a jump can land inside an instruction.
pub fn find(bytes: &[u8]) -> Option<(usize, KeyInstruction)> {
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

/// Whether the first two bytes of either are there. The launcher is built for size, so no loop is vectorised or
/// unrolled for it.
fn may_hold_one(block: &[u8; STRIDE + 1]) -> bool {
    #[inline(always)]
    fn starts(block: &[u8; STRIDE + 1], at: usize) -> __m128i {
        let bytes = &block[at..at + 17];
        // SAFETY: every x86-64 processor has SSE2, and both loads lie in `bytes`.
        unsafe {
            let first = _mm_loadu_si128(bytes.as_ptr().cast());
            let second = _mm_loadu_si128(bytes.as_ptr().add(1).cast());
            let wrpkru = _mm_cmpeq_epi8(second, _mm_set1_epi8(WRPKRU.cast_signed()));
            let xrstor = _mm_cmpeq_epi8(second, _mm_set1_epi8(XRSTOR.cast_signed()));
            _mm_and_si128(_mm_cmpeq_epi8(first, _mm_set1_epi8(ESCAPE.cast_signed())), _mm_or_si128(wrpkru, xrstor))
        }
    }

    // SAFETY: every x86-64 processor has SSE2.
    unsafe {
        let low = _mm_or_si128(starts(block, 0), starts(block, 16));
        _mm_movemask_epi8(_mm_or_si128(low, _mm_or_si128(starts(block, 32), starts(block, 48)))) != 0
    }
}

/// Tries `count` offsets from `start`.
fn find_slowly(bytes: &[u8], start: usize, count: usize) -> Option<(usize, KeyInstruction)> {
    let windows = bytes[start..].windows(KeyInstruction::LENGTH).take(count);
    (start..).zip(windows).find_map(|(at, window)| Some((at, KeyInstruction::at(window)?)))
}

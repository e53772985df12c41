//! Finds the instructions that change the key register, for the loader and for the core.

/// The first `wrpkru` or `xrstor` at any offset, since a jump can land inside an instruction, and its name.
pub fn find(bytes: &[u8]) -> Option<(usize, &'static str)> {
    const STRIDE: usize = 64;
    let mut start = 0;
    // Without a branch in it, the inner loop compiles to vector instructions.
    while let Some(block) = bytes[start..].first_chunk::<{ STRIDE + 1 }>() {
        let opens = |at: usize| (block[at] == 0x0f) & ((block[at + 1] == 0x01) | (block[at + 1] == 0xae));
        if (0..STRIDE).fold(false, |any, at| any | opens(at))
            && let Some(found) = find_slowly(bytes, start, STRIDE)
        {
            return Some(found);
        }
        start += STRIDE;
    }
    find_slowly(bytes, start, STRIDE)
}

/// Tries `count` offsets from `start`.
fn find_slowly(bytes: &[u8], start: usize, count: usize) -> Option<(usize, &'static str)> {
    (start..).zip(bytes[start..].windows(3).take(count)).find_map(|(at, window)| match *window {
        [0x0f, 0x01, 0xef] => Some((at, "wrpkru")),
        [0x0f, 0xae, operand] if operand >> 3 & 7 == 5 && operand >> 6 != 3 => Some((at, "xrstor")),
        _ => None,
    })
}

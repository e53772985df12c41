//! Random bytes without a system call: the ChaCha20 stream (RFC 8439) of a key from the kernel.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Takes the counter's word and the first of the nonce, so it never wraps.
static NEXT_BLOCK: AtomicU64 = AtomicU64::new(0);

/// The rest of the nonce.
static STREAM: AtomicU64 = AtomicU64::new(0);

/// A child takes a number that no other process of the guest has had.
pub fn choose_stream(number: u64) {
    STREAM.store(number, Relaxed);
}

/// No two calls share a block.
pub fn fill(key: &[u32; 8], buffer: &mut [u8]) {
    for chunk in buffer.chunks_mut(64) {
        let bytes = block(key, NEXT_BLOCK.fetch_add(1, Relaxed)).into_iter().flat_map(u32::to_le_bytes);
        chunk.iter_mut().zip(bytes).for_each(|(place, byte)| *place = byte);
    }
}

fn block(key: &[u32; 8], number: u64) -> [u32; 16] {
    let mut input = [0; 16];
    input[..4].copy_from_slice(&[0x6170_7865, 0x3320_646e, 0x7962_2d32, 0x6b20_6574]);
    input[4..12].copy_from_slice(key);
    input[12] = (number & 0xffff_ffff) as u32;
    input[13] = (number >> 32) as u32;
    input[14] = (STREAM.load(Relaxed) & 0xffff_ffff) as u32;
    input[15] = (STREAM.load(Relaxed) >> 32) as u32;

    let mut words = input;
    for _ in 0..10 {
        for diagonal in [0, 1] {
            for column in 0..4 {
                let [a, b, c, d] = [0, 1, 2, 3].map(|row| row * 4 + (column + row * diagonal) % 4);
                for (x, y, z, rotation) in [(a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)] {
                    words[x] = words[x].wrapping_add(words[y]);
                    words[z] = (words[z] ^ words[x]).rotate_left(rotation);
                }
            }
        }
    }
    core::array::from_fn(|at| words[at].wrapping_add(input[at]))
}

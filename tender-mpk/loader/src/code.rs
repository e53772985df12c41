//! Reads a program's code, and finds the instructions in it that change the key register.

use std::io;
use std::os::unix::fs::FileExt;

use solo5_abi::key_instruction::{self, KeyInstruction};
use solo5_image::PAGE;

use crate::Error;
use crate::image::Program;

/// Small enough to stay in the cache, and to cost few page faults.
const CHUNK: u64 = 32 << 10;

/// Whole pages that will be executable.
pub struct Chunk<'a> {
    pub address: u64,
    pub offset: u64,
    pub bytes: &'a [u8],
}

/// Visits every byte that will be executable, in order of address. That is whole pages, as the kernel maps them.
pub fn visit(program: &Program, mut visitor: impl FnMut(&Chunk) -> Result<(), Error>) -> Result<(), Error> {
    // It may have grown between its opening and its lease.
    let (mut buffer, file_size) = (Vec::new(), program.file.metadata()?.len());
    for segment in program.layout.segments.iter().filter(|segment| segment.executable) {
        let pages = segment.pages();
        let mut address = pages.start;
        while address < pages.end {
            let offset = segment.offset / PAGE * PAGE + (address - pages.start);
            let length = CHUNK.min(pages.end - address);
            let in_file = length.min(file_size.saturating_sub(offset));
            let size = |bytes| usize::try_from(bytes).map_err(io::Error::other);
            buffer.resize(size(length)?, 0);
            let (present, beyond) = buffer.split_at_mut(size(in_file)?);
            let failed = |cause: io::Error| Error::Image { path: program.path.clone(), cause: cause.into() };
            program.file.read_exact_at(present, offset).map_err(failed)?;
            beyond.fill(0);
            visitor(&Chunk { address, offset, bytes: &buffer })?;
            address += length;
        }
    }
    Ok(())
}

/// Looks through chunks in order, and across the edge between two that touch.
#[derive(Default)]
pub struct Scanner {
    /// The last chunk's last two bytes, its end address and its end offset.
    previous: Option<([u8; 2], u64, u64)>,
}

impl Scanner {
    /// Returns the instruction's offset in the file, and which it is.
    pub fn scan(&mut self, chunk: &Chunk) -> Option<(u64, KeyInstruction)> {
        let length = chunk.bytes.len() as u64;
        let (&[c, d], tail) = (chunk.bytes.first_chunk()?, *chunk.bytes.last_chunk()?);
        if let Some(([a, b], end, end_offset)) =
            self.previous.replace((tail, chunk.address + length, chunk.offset + length))
            && end == chunk.address
            && let Some((at @ ..2, found)) = key_instruction::find(&[a, b, c, d])
        {
            return Some((end_offset - 2 + at as u64, found));
        }
        key_instruction::find(chunk.bytes).map(|(at, found)| (chunk.offset + at as u64, found))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn slow_search(bytes: &[u8]) -> Option<u64> {
        let xrstor_operands = [0x28..0x30, 0x68..0x70, 0xa8..0xb0];
        let hit = |it: &[u8]| {
            it == [0x0f, 0x01, 0xef] || it[..2] == [0x0f, 0xae] && xrstor_operands.iter().any(|r| r.contains(&it[2]))
        };
        bytes.windows(3).position(hit).map(|at| at as u64)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn finds_what_a_slow_search_finds_wherever_the_chunks_are_cut(
            instruction in prop::collection::vec(prop_oneof![9 => prop::sample::select(vec![0x0f, 0x01, 0xef, 0xae]), 1 => any::<u8>()], 12),
            before in 0..=228usize,
            size in prop::sample::select(vec![2usize, 3, 5, 80, 120, 240]),
        ) {
            let bytes = [vec![0x90; before], instruction, vec![0x90; 228 - before]].concat();
            let mut scanner = Scanner::default();
            let found = bytes.chunks(size).enumerate().find_map(|(number, bytes)| {
                let at = (number * size) as u64;
                scanner.scan(&Chunk { address: at, offset: at, bytes })
            });
            prop_assert_eq!(found.map(|(offset, _)| offset), slow_search(&bytes));
        }
    }
}

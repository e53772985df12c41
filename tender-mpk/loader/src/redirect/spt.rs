//! An spt image makes each system call in a function of its own, which the shim's stub replaces.

use tender_plan::compat::{SPT_STUBS, STUB_SIZE};

use super::{Patch, find_all};
use crate::code::Chunk;

/// Solo5 has one small function for each call, and compilers align functions so.
const ALIGNMENT: usize = 16;
const ENDBR64: &[u8] = b"\xf3\x0f\x1e\xfa";
const MOV_RCX_TO_R10: &[u8] = b"\x49\x89\xca";

/// Where each of [`SPT_STUBS`] was seen.
#[derive(Default)]
pub struct Sites([Vec<u64>; SPT_STUBS.len()]);

impl Sites {
    pub fn search(&mut self, chunk: &Chunk) {
        for at in find_all(chunk.bytes, b"\x0f\x05") {
            let start = at / ALIGNMENT * ALIGNMENT;
            let function = &chunk.bytes[start..chunk.bytes.len().min(start + ALIGNMENT)];
            if let Some(stub) = recognise(function).and_then(|call| SPT_STUBS.iter().position(|it| *it == call)) {
                // Two are enough to know that it isn't alone.
                self.0[stub].truncate(1);
                self.0[stub].push(chunk.address + start as u64);
            }
        }
    }

    /// A function that was seen twice is left alone: one of the two isn't Solo5's, and may be no function at all.
    pub fn patches(&self, shim_entry: u64) -> Vec<Patch> {
        let patch = |(stub, sites): (u64, &Vec<u64>)| {
            let &[address] = &sites[..] else { return None };
            Patch::new(address, shim_entry + stub * STUB_SIZE)
        };
        (1..).zip(&self.0).filter_map(patch).collect()
    }
}

/// The call's number, if these bytes are a whole function that makes one system call with its own arguments.
fn recognise(function: &[u8]) -> Option<u32> {
    let skip = |bytes, prefix| <[u8]>::strip_prefix(bytes, prefix).unwrap_or(bytes);
    // GCC moves the fourth argument before it loads the number, and Clang after.
    let (call, rest) = match skip(skip(function, ENDBR64), MOV_RCX_TO_R10) {
        [0x31, 0xc0, rest @ ..] => (0, rest),
        [0xb8, a, b, c, d, rest @ ..] => (u32::from_le_bytes([*a, *b, *c, *d]), rest),
        _ => return None,
    };
    let rest = skip(rest, MOV_RCX_TO_R10).strip_prefix(b"\x0f\x05")?;
    let returns = skip(rest, b"\x48\x98").starts_with(b"\xc3");
    (returns || call == tender_plan::compat::spt_call::EXIT_GROUP).then_some(call)
}

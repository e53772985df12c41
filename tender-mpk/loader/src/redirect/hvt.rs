//! An hvt image makes a hypercall with `mov $PORT, %edx; out %eax, (%dx)`. The `mov` becomes a jump to a trampoline,
//! and the `out` stays for any code that jumps straight to it.

use solo5_abi::key_instruction;
use solo5_image::PAGE;
use tender_plan::compat::{HVT_PORTS, HVT_STUB};

use super::{Patch, Redirection, find_all, jump};
use crate::code::Chunk;

const TRAMPOLINE_SIZE: usize = 32;
/// Solo5's bindings have about a dozen.
const MAX_SITES: usize = 128;
const SITE_SIZE: u64 = 6;
const INT3: u8 = 0xcc;
const _: () = assert!((MAX_SITES * TRAMPOLINE_SIZE) as u64 <= PAGE);

/// Each site's address, and its `mov`.
#[derive(Default)]
pub struct Sites(Vec<(u64, [u8; 5])>);

impl Sites {
    pub fn search(&mut self, chunk: &Chunk) {
        for at in find_all(chunk.bytes, b"\x05\0\0\xef").filter_map(|at| at.checked_sub(2)) {
            if let Some(&load @ [0xba, low, high, ..]) = chunk.bytes[at..].first_chunk::<5>()
                && HVT_PORTS.contains(&u16::from_le_bytes([low, high]).into())
                && self.0.len() < MAX_SITES
            {
                self.0.push((chunk.address + at as u64, load));
            }
        }
    }

    pub fn redirect(&self, shim_entry: u64, start: u64) -> Redirection {
        let mut done = Redirection::default();
        for &(site, load) in &self.0 {
            let address = start + done.trampolines.len() as u64;
            if let Some(patch) = Patch::new(site, address)
                && let Some(code) = trampoline(address, site + SITE_SIZE, load, shim_entry + HVT_STUB)
            {
                done.patches.push(patch);
                done.trampolines.extend(code);
            }
        }
        done
    }
}

/// Steps over the red zone, pushes the address to come back to, loads the port and jumps to the shim.
fn trampoline(address: u64, back: u64, load: [u8; 5], stub: u64) -> Option<Vec<u8>> {
    let back = i32::try_from(back).ok()?.to_le_bytes();
    let mut code = [&b"\x48\x8d\x64\x24\x80\x68"[..], &back, &load].concat();
    code.extend(jump(address + code.len() as u64, stub)?);
    code.resize(TRAMPOLINE_SIZE, INT3);
    key_instruction::find(&code).is_none().then_some(code)
}

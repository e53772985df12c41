//! Sends a Solo5 image's calls to the shim with a jump, which saves a trap on each.
//!
//! This is for speed alone: a call that isn't recognised here traps, and reaches the same code.

mod hvt;
mod spt;

use memchr::arch::x86_64::sse2::packedpair::Finder;
use solo5_abi::key_instruction;
use solo5_abi::note::Target;

use crate::code::Chunk;

pub struct Patch {
    pub address: u64,
    pub bytes: [u8; 5],
}

#[derive(Default)]
pub struct Redirection {
    pub patches: Vec<Patch>,
    /// At most a page of code, which the patches jump to.
    pub trampolines: Vec<u8>,
}

/// The calls found so far.
pub enum Sites {
    Spt(Box<spt::Sites>),
    Hvt(hvt::Sites),
}

impl Sites {
    pub fn of(target: Target) -> Option<Self> {
        match target {
            Target::Spt => Some(Self::Spt(Box::default())),
            Target::Hvt => Some(Self::Hvt(hvt::Sites::default())),
            _ => None,
        }
    }

    pub fn search(&mut self, chunk: &Chunk) {
        match self {
            Self::Spt(sites) => sites.search(chunk),
            Self::Hvt(sites) => sites.search(chunk),
        }
    }

    /// The trampolines will lie at `trampolines`.
    pub fn redirect(&self, shim_entry: u64, trampolines: u64) -> Redirection {
        match self {
            Self::Spt(sites) => Redirection { patches: sites.patches(shim_entry), trampolines: Vec::new() },
            Self::Hvt(sites) => sites.redirect(shim_entry, trampolines),
        }
    }
}

/// Where two or more bytes occur. `memmem` would first run `cpuid`, which is slow under a hypervisor.
fn find_all<'a>(code: &'a [u8], wanted: &'a [u8]) -> impl Iterator<Item = usize> + 'a {
    let (finder, mut from) = (Finder::new(wanted), 0);
    std::iter::from_fn(move || {
        let rest = &code[from..];
        let at = match finder.filter(|it| rest.len() >= it.min_haystack_len()) {
            Some(finder) => finder.find(rest, wanted),
            None => rest.windows(wanted.len()).position(|it| it == wanted),
        }? + from;
        from = at + wanted.len();
        Some(at)
    })
}

fn jump(from: u64, to: u64) -> Option<[u8; 5]> {
    let [a, b, c, d] = i32::try_from(to.wrapping_sub(from + 5).cast_signed()).ok()?.to_le_bytes();
    Some([0xe9, a, b, c, d])
}

impl Patch {
    /// A jump back to `target`, unless its bytes could change the keys: the image was scanned without them.
    fn new(address: u64, target: u64) -> Option<Self> {
        let bytes = jump(address, target)?;
        // No such instruction holds the first byte, or a last one this high. So none runs into the jump or out of it.
        (bytes[4] >= 0xf0 && key_instruction::find(&bytes).is_none()).then_some(Self { address, bytes })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_found_at_every_distance_from_either_end() {
        for (before, between, after) in (0..40 * 40 * 40).map(|it| (it % 40, it / 40 % 40, it / 1600)) {
            let gaps = [before, between, after].map(|length| vec![0x0f; length]);
            let found: Vec<_> = find_all(&gaps.join(&b"\x0f\x05"[..]), b"\x0f\x05").collect();
            assert_eq!(found, [before, before + 2 + between]);
        }
    }

    #[test]
    fn no_patch_holds_an_instruction_that_changes_the_keys() {
        let at_distance = |distance: u32| Patch::new((1 << 32) - u64::from(distance) + 0x2_0000 - 5, 0x2_0000);
        assert_eq!(at_distance(0xff00_010f).unwrap().bytes, [0xe9, 0x0f, 0x01, 0x00, 0xff]);
        for distance in [0xffef_010f, 0xff2f_ae0f, 0xae0f_0000] {
            assert!(at_distance(distance).is_none(), "{distance:#x}");
        }
    }
}

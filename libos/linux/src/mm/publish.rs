//! Fills private pages at addresses that other threads may be using, so that none sees them half done.

use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::PROT_WRITE;

use super::Context;
use super::space::{host_map, length_of};
use crate::Result;
use crate::memory::{PAGE, PAGE_SIZE};
use crate::platform::convert::to_usize;
use crate::platform::{PageSource, Plain, arch, plain};

/// Each is a mapping of its own on the host, and exists twice for a moment.
const PIECE: u64 = 1 << 20;

#[derive(Clone, Copy)]
#[repr(C, align(4096))]
struct Words([u64; PAGE_SIZE / 8]);
plain!(Words);

impl Words {
    /// `None` if the page can't be read.
    fn lie_at(&self, address: u64) -> Option<bool> {
        let mut there = Self::zeroed();
        // SAFETY: the destination is ours.
        unsafe { arch::copy_or_fault(&raw mut there as u64, address, PAGE_SIZE) }
            .then(|| self.0.iter().zip(&there.0).fold(0, |bits, (ours, theirs)| bits | ours ^ theirs) == 0)
    }
}

/// Whether another thread may be running the program in the current memory.
pub fn is_needed(cx: &Context) -> bool {
    cx.has_memory() && cx.vcpu().host.has_several()
}

/// Maps the pages with `host_rights`, which allow reading and not running. `next` fills each page of zeroes in turn.
///
/// The host lets stores through for a moment, whatever the rights. If those of the program allow them and the host's
/// don't, this returns the pages that got any. If neither do, a store ends the process as its fault would have. But
/// nothing says which thread made it, so if `SIGSEGV` has a handler the store is only undone.
pub fn publish(
    range: &Range<u64>,
    host_rights: u32,
    programs_rights: u32,
    cx: &Context,
    mut next: impl FnMut(&mut [u8]),
) -> Result<Vec<u64>> {
    let (mut pages, mut stored) = (Vec::with_capacity(to_usize(length_of(range).min(PIECE) / PAGE)), Vec::new());
    for start in range.clone().step_by(to_usize(PIECE)) {
        let piece = start..range.end.min(start + PIECE);
        pages.clear();
        pages.resize(to_usize(length_of(&piece) / PAGE), Words::zeroed());
        pages.iter_mut().for_each(|page| next(page.as_bytes_mut()));
        loop {
            host_map(&piece, host_rights, PageSource::CopyOf(pages.as_ptr() as u64 - cx.machine().shared_base), cx)?;
            let placed = piece.clone().step_by(PAGE_SIZE).zip(&pages).filter(|_| host_rights & PROT_WRITE == 0);
            let outcomes = placed.map(|(address, page)| (address, page.lie_at(address)));
            let mut changed = outcomes.filter(|&(_, is_same)| is_same != Some(true));
            if programs_rights & PROT_WRITE != 0 {
                stored.extend(changed.map(|(address, _)| address));
                break;
            }
            let Some((_, is_same)) = changed.next() else { break };
            if let (Some(false), Some(owner)) = (is_same, cx.mm().tasks.owner_of(&cx.vcpu().host)) {
                owner.end_for_stray_store(cx);
            }
        }
    }
    Ok(stored)
}

//! The memory of a RAM volume. The supervisor holds it, so it outlives workers but not the server.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use blk_client::ring::{HUGE_PAGE, Mapping};
use nabla_host::text::Size;
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};

use super::Progress;
use crate::to_usize;

const STEP: u64 = HUGE_PAGE as u64;

pub fn create() -> Result<File> {
    Ok(memfd_create("blk-ram", MemfdFlags::CLOEXEC).context("can't make a RAM volume")?.into())
}

/// Takes all the memory now, so that no write can find the host short of it. Beyond `old`, the volume reads as zeroes.
pub fn resize(memory: &File, old: u64, new: u64, progress: Progress) -> Result<()> {
    let available = available_memory().context("can't tell from /proc/meminfo how much memory is free")?;
    ensure!(
        new.saturating_sub(old) < available,
        "the host has only {} of memory available; choose a smaller size",
        Size(available)
    );
    let (start, end) = (old.next_multiple_of(STEP), new.next_multiple_of(STEP));
    memory.set_len(end)?;
    if new <= old {
        return Ok(());
    }
    memory.write_all_at(&vec![0; to_usize(start - old)], old)?;
    let mapping = Mapping::in_huge_pages(memory, to_usize(end))?;
    let taken = (start..end).step_by(HUGE_PAGE).try_for_each(|offset| {
        if !take_huge_page(memory, &mapping, offset) {
            fallocate(memory, FallocateFlags::empty(), offset, STEP).context("can't get the memory")?;
        }
        progress(offset + STEP - start, end - start)
    });
    taken.inspect_err(|_| drop(memory.set_len(start)))
}

/// A new worker maps a volume of small pages with a fault for each, which costs more than all the rest of a restart.
/// Collapsing works even where the host makes no huge pages of shared memory by itself, but not on an empty range.
fn take_huge_page(memory: &File, mapping: &Mapping, offset: u64) -> bool {
    let address = mapping.start().wrapping_add(to_usize(offset)).cast();
    // SAFETY: the range is mapped, and its contents don't change.
    memory.write_all_at(&[0], offset).is_ok() && unsafe { libc::madvise(address, HUGE_PAGE, libc::MADV_COLLAPSE) } == 0
}

fn available_memory() -> Option<u64> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    let kilobytes = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?.split_whitespace().next()?;
    Some(kilobytes.parse::<u64>().ok()? * 1024)
}

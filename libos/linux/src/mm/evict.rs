//! Drops pages of mapped files when memory is short. A clock hand goes round each address space, and takes what can be
//! fetched again.

use core::cell::Cell;
use core::ops::Range;

use super::area::{Area, Content, overlap};
use super::file::largest_window;
use super::shootdown::{Holder, holders};
use super::space::length_of;
use super::{Context, EVERYTHING, writeback};
use crate::memory;
use crate::memory::{available, limit, shrink_caches};
use crate::platform::convert::to_usize;
use crate::sched::{Lock, vcpu};

/// One instruction may need this many pages at once.
const RECENT: usize = 6;

#[derive(Default)]
pub struct Recency {
    /// What the last faults got, the latest first. It isn't dropped.
    windows: Lock<[Range<u64>; RECENT]>,
    hand: Cell<u64>,
}

impl Recency {
    pub fn note(&self, window: &Range<u64>, cx: &Context) {
        let mut windows = self.windows.write(cx);
        if windows[0] != *window {
            windows.rotate_right(1);
            windows[0] = window.clone();
        }
    }

    /// The length of a recent window that ends at this address, or 0.
    pub fn length_before(&self, address: u64, cx: &Context) -> u64 {
        self.windows.read(cx).iter().find(|window| window.end == address).map_or(0, length_of)
    }
}

/// Private code stays, since we may have patched it. The pages of a file in memory have nowhere else to be.
fn frees_memory(area: &Area) -> bool {
    match area.content {
        _ if area.traits.is_locked || area.takes_stores() => false,
        Content::Copy => !area.may_be_patched(),
        Content::Pages { .. } => area.inode().is_some_and(|inode| !inode.filesystem().is_in_memory()),
        _ => false,
    }
}

impl Holder {
    fn bytes_to_free(&self, cx: &Context) -> u64 {
        let Some(areas) = self.space().areas.try_write(cx) else { return 0 };
        areas.overlapping(&EVERYTHING).filter(|area| frees_memory(area)).map(Area::len).sum()
    }

    /// Takes about that many bytes of the areas that are `chosen`.
    fn sweep(&self, mut bytes: u64, cx: &Context, chosen: fn(&Area) -> bool) {
        let (space, hand) = (self.space(), self.space().recency.hand.get());
        let mut in_use = space.prefetches.held(cx);
        in_use.extend(space.recency.windows.read(cx).iter().cloned());
        for mut rest in [hand..EVERYTHING.end, 0..hand] {
            while bytes != 0 {
                let Some(areas) = space.areas.try_write(cx) else { return };
                let Some(area) = areas.overlapping(&rest).find(|it| chosen(it)) else { break };
                let mut range = overlap(&area.range, &rest);
                range.end = range.end.min(range.start + largest_window(cx));
                if let Some(used) = in_use.iter().find(|used| used.contains(&range.start)) {
                    rest.start = used.end;
                    continue;
                }
                range.end = in_use.iter().map(|it| it.start).filter(|it| *it > range.start).fold(range.end, u64::min);
                let area = area.part(&range);
                drop(areas);
                self.withdraw(area, cx);
                self.alert(cx);
                bytes = bytes.saturating_sub(length_of(&range));
                rest.start = range.end;
                space.recency.hand.set(range.end);
            }
        }
    }
}

fn bytes_to_free(cx: &Context) -> u64 {
    holders(cx).map(|holder| holder.bytes_to_free(cx)).sum()
}

/// Tries to make that many bytes available, and some more, so that it is seldom called.
pub(super) fn evict(bytes: usize, cx: &Context) {
    // A page is free only once it has left every mapping, so one round may not do.
    for _ in 0..4 {
        let total = if bytes > available(cx) { bytes_to_free(cx) } else { 0 };
        if total == 0 {
            return;
        }
        let wanted = (bytes.saturating_sub(available(cx)) + limit(cx) / 32) as u128;
        for holder in holders(cx) {
            holder.sweep(
                (wanted * u128::from(holder.bytes_to_free(cx))).div_ceil(total.into()).try_into().unwrap_or(u64::MAX),
                cx,
                frees_memory,
            );
        }
        shrink_caches(0, cx);
    }
}

/// Before a fetch. Under pressure, mappings get up to half of memory at the cost of the caches, and keep a quarter. An
/// eighth stays free, for a volume to read ahead in.
pub(super) fn make_room(bytes: u64, cx: &mut Context) {
    let wanted = to_usize(bytes).saturating_add(limit(cx) / 8);
    if available(cx) >= wanted {
        return;
    }
    let mapped = to_usize(bytes_to_free(cx));
    if mapped < limit(cx) / 2 {
        shrink_caches(wanted + limit(cx) / 32, cx);
    }
    if mapped > limit(cx) / 4 {
        evict(wanted, cx);
    }
    if memory::ensure_room(to_usize(bytes), cx).is_err() {
        writeback::save_all(cx);
        evict(to_usize(bytes), cx);
        vcpu::wait_for_pending(cx);
    }
}

/// Takes all that can be fetched again from this host process, whether or not that frees memory.
pub(super) fn unmap_all(cx: &Context) {
    let chosen = |area: &Area| frees_memory(area) || area.has_pages() && area.file.is_some();
    holders(cx).filter(|holder| holder.is_this(cx)).for_each(|holder| holder.sweep(u64::MAX, cx, chosen));
}

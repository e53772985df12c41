//! Large anonymous shared mappings. Their pages belong to a hidden file, and are made when a process first touches them.
//!
//! Nothing else reads that file or runs copies of it, so it needn't hear of stores, and the mappings needn't list its
//! pages. Each process of a database would otherwise have its own list of all the buffers.

use core::ops::Range;

use super::area::{Area, Content, hull, overlap};
use super::fault::LARGEST_GRANT;
use super::file::shared_pages;
use super::grant::BLOCK;
use super::{AddressSpace, Context};
use crate::Result;
use crate::fs::inode::Inode;
use crate::memory::PAGE;

/// Pages that exist already are mapped in blocks of this size.
const EXISTING_AT_ONCE: u64 = 512 << 10;

/// The offsets to map at a touch of the page at `offset`, in a file of that size.
fn offsets_around(inode: &Inode, offset: u64, size: u64, cx: &mut Context) -> Result<Range<u64>> {
    let (filesystem, block) = (inode.filesystem(), |size: u64| offset & !(size - 1)..(offset | (size - 1)) + 1);
    if inode.has_in_memory(offset, cx) {
        // The next hole may be gigabytes away, so the search goes a page at a time, and stops at the block's edges.
        let (edges, mut run) = (block(EXISTING_AT_ONCE), offset..offset + PAGE);
        let mut exists = |offset| filesystem.next_data(inode.ino, offset, cx) == Ok(Some(offset));
        while run.start > edges.start && exists(run.start - PAGE) {
            run.start -= PAGE;
        }
        while run.end < edges.end && exists(run.end) {
            run.end += PAGE;
        }
        return Ok(run);
    }
    // Each piece may be a mapping of its own on the host, so a larger file has larger ones.
    let piece = (size / 16384).next_power_of_two().clamp(BLOCK, LARGEST_GRANT);
    let neighbour = filesystem.next_data(inode.ino, (offset + PAGE).saturating_sub(BLOCK), cx)?;
    Ok(if neighbour.is_some_and(|it| it < offset + BLOCK) { block(piece) } else { offset..offset + PAGE })
}

impl AddressSpace {
    /// For `page`, which is absent and the first of `pages`. The caller holds the file's content.
    pub(super) fn fetch_shmem(
        &self,
        inode: &Inode,
        page: &Area,
        pages: &Range<u64>,
        size: u64,
        cx: &mut Context,
    ) -> Result<()> {
        let offset = page.offsets().start;
        let asked = offset..offset + (pages.end - pages.start).min(LARGEST_GRANT);
        let offsets = overlap(&hull(&offsets_around(inode, offset, size, cx)?, &asked), &(0..size));
        let window = page.range.start.saturating_sub(offset - offsets.start)..page.range.start + (offsets.end - offset);
        let Some(area) = self.still(page, &window, cx) else { return Ok(()) };
        let pages = shared_pages(inode, &area.offsets(), cx)?;
        if !self.is_unchanged(page, &area, cx) {
            return Ok(());
        }
        self.map_pages(area.with(Content::Shmem), &pages, cx)
    }
}

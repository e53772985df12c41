//! What mappings ask of an inode, and what it tells them.

use alloc::rc::Rc;
use core::any::Any;
use core::ops::Range;

use super::Context;
use crate::Result;
use crate::fs::inode::{Held, Inode};
use crate::memory::PAGE;
use crate::sched::order;

/// The mappings of one file, in every process. For the first three methods, the caller holds the file's content.
pub trait Mappings: Any {
    /// These bytes have been written by a call.
    fn note_written(&self, inode: &Inode, bytes: Range<u64>, cx: &mut Context);

    /// Before the size changes.
    fn prepare_truncation(&self, inode: &Inode, size: u64, cx: &mut Context);

    /// Before a hole is punched.
    fn prepare_hole(&self, inode: &Inode, bytes: Range<u64>, cx: &mut Context);

    /// Another guest is to have the volume. The caller saves what was stored, and no page is fetched meanwhile.
    fn withdraw_shared(&self, inode: &Inode, cx: &mut Context);

    /// The host has changed a file in one of its folders, and doesn't say where.
    fn note_changed_by_host(&self, inode: &Rc<Inode>, cx: &Context);
}

impl Inode {
    /// Keeps writes and truncation out.
    pub fn hold_content(&self, cx: &mut Context) -> Held<'_, { order::CONTENT }> {
        (self.writing.lock(cx), self.superblock.hold_turn(cx))
    }

    /// If the file's bytes are still the root image's: where it begins in the image, and how many bytes of whole pages
    /// can be mapped from `offset` on.
    pub fn image_run(&self, offset: u64, cx: &mut Context) -> Option<(u64, u64)> {
        let start = self.filesystem().image_offset(self.ino, cx)?;
        // Asking the host would block.
        let known = self.folder().and_then(|folder| folder.size_in_image(self.ino, cx));
        let length = known.or_else(|| self.size(cx).ok())?.saturating_sub(offset).next_multiple_of(PAGE);
        (length != 0 && start.is_multiple_of(PAGE)).then_some((start, length))
    }

    /// Has the host report its own changes, if the file is in one of its folders.
    pub fn watch_on_host(&self, cx: &mut Context) -> Result<()> {
        self.folder().map_or(Ok(()), |folder| folder.watch(self.ino, cx))
    }

    /// Whether the file has data at `offset` that needs no disk.
    pub fn has_in_memory(&self, offset: u64, cx: &mut Context) -> bool {
        (self.filesystem().is_in_memory() || self.filesystem().image_offset(self.ino, cx).is_some())
            && self.size(cx).is_ok_and(|size| offset < size)
            && self.filesystem().next_data(self.ino, offset, cx) == Ok(Some(offset))
    }
}

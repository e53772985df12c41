//! What mappings ask of an inode.

use crate::fs::filesystem::Loan;
use crate::fs::inode::Inode;
use crate::memory::PAGE;
use crate::wait::MutexGuard;
use crate::{Result, kernel};

impl Inode {
    /// Keeps writes and truncation out.
    pub fn hold_content(&self) -> MutexGuard<'_, ()> {
        self.writing.lock()
    }

    /// If the page at `offset` is still the root image's: where the file begins in the image, and how many bytes of whole
    /// pages can be mapped from there. It doesn't block.
    pub fn image_run(&self, offset: u64) -> Option<(u64, u64)> {
        let filesystem = Some(self.filesystem()).filter(|it| it.is_in_memory())?;
        let (start, length) = match filesystem.image_offset(self.ino) {
            Some(start) => (start, self.size().ok()?.saturating_sub(offset).next_multiple_of(PAGE)),
            None => {
                let Loan::Image(bytes) = filesystem.lend(self.ino, offset, isize::MAX as usize).ok()? else {
                    return None;
                };
                let root = kernel().machine.root;
                let at = bytes.as_ptr().addr().checked_sub(root.as_ptr().addr()).filter(|at| *at < root.len())?;
                ((at as u64).checked_sub(offset)?, bytes.len() as u64 & !(PAGE - 1))
            }
        };
        (length != 0 && start.is_multiple_of(PAGE)).then_some((start, length))
    }

    /// Has the host report its own changes, if the file is in one of its folders.
    pub fn watch_on_host(&self) -> Result<()> {
        self.folder().map_or(Ok(()), |folder| folder.watch(self.ino))
    }

    /// Whether the file has data at `offset` that needs no disk.
    pub fn has_in_memory(&self, offset: u64) -> bool {
        self.filesystem().is_in_memory()
            && self.size().is_ok_and(|size| offset < size)
            && self.filesystem().next_data(self.ino, offset) == Ok(Some(offset))
    }
}

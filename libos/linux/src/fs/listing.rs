//! An open directory.

use core::cell::Cell;

use linux_raw_sys::general::IN_ACCESS;

use super::Context;
use crate::fs::attributes::Kind;
use crate::fs::file::{File, OpenFile};
use crate::fs::filesystem::Listed;
use crate::fs::handle::{Handle, by_handle};
use crate::fs::regular::seek_without_end;
use crate::memory::user::Sink;
use crate::{Errno, Result};

/// `.` and `..` have the first two positions, and the file system's come after them.
const DOTS: u64 = 2;

pub struct Listing {
    handle: Handle,
    position: Cell<u64>,
}

impl Listing {
    pub fn new(handle: Handle) -> Self {
        Self { handle, position: Cell::new(0) }
    }

    /// Hands over entries until `take` returns false. That one comes first the next time.
    pub fn list(&self, open: &OpenFile, cx: &mut Context, mut take: impl FnMut(Listed) -> bool) -> Result<()> {
        let entry = &self.handle.entry;
        if entry.is_removed() {
            return Err(Errno::ENOENT);
        }
        entry.note_access(open.flags.get(), cx);
        entry.notify(IN_ACCESS, cx);
        let mut take = |listed: Listed| take(listed).then(|| self.position.set(listed.next)).is_some();
        let parent = entry.directory().unwrap_or_else(|| entry.dentry.clone());
        for (next, name, ino) in [(1, &b"."[..], entry.inode.ino), (DOTS, b"..", parent.inode.ino)] {
            if self.position.get() < next && !take(Listed { name, ino, kind: Some(Kind::Directory), next }) {
                return Ok(());
            }
        }
        let (inode, position) = (&entry.inode, self.position.get() - DOTS);
        let mut take = |listed: Listed| {
            matches!(listed.name, b"." | b"..") || take(Listed { next: listed.next.saturating_add(DOTS), ..listed })
        };
        match inode.folder() {
            Some(folder) => folder.list_for(Some(self.handle.id()), inode.ino, position, cx, &mut take),
            None => inode.filesystem().list(inode.ino, position, cx, &mut take),
        }
    }
}

impl File for Listing {
    by_handle!();

    fn read(&self, _: &OpenFile, _: &mut Sink, _: &mut Context) -> Result<usize> {
        Err(Errno::EISDIR)
    }

    fn read_at(&self, _: &OpenFile, _: &mut Sink, _: u64, _: &mut Context) -> Result<usize> {
        Err(Errno::EISDIR)
    }

    fn seek(&self, offset: i64, whence: u32, _: &mut Context) -> Result<u64> {
        seek_without_end(self.position.get(), offset, whence).inspect(|&position| self.position.set(position))
    }
}

//! An open file of `/proc` or `/sys`.

use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::{SEEK_END, SEEK_SET};

use super::Context;
use crate::fs::file::{File, OpenFile};
use crate::fs::handle::{Handle, by_handle};
use crate::fs::regular::seek_without_end;
use crate::memory::user::{Sink, Source};
use crate::platform::convert::to_usize;
use crate::sched::Lock;
use crate::{Result, memory};

/// The text is made by a read from the start, and later reads go on in the same text.
pub struct GeneratedFile {
    handle: Handle,
    text: Lock<Option<Vec<u8>>>,
    position: Cell<u64>,
}

impl GeneratedFile {
    pub fn new(handle: Handle) -> Self {
        Self { handle, text: Lock::default(), position: Cell::new(0) }
    }
}

impl File for GeneratedFile {
    by_handle!();

    fn read(&self, open: &OpenFile, to: &mut Sink, cx: &mut Context) -> Result<usize> {
        let position = self.position.get();
        self.read_at(open, to, position, cx).inspect(|&count| self.position.set(position + count as u64))
    }

    fn read_at(&self, _: &OpenFile, to: &mut Sink, offset: u64, cx: &mut Context) -> Result<usize> {
        let inode = self.handle.inode();
        let text = match self.text.take() {
            Some(text) if offset > 0 => text,
            _ => memory::ensure_room_for_records(0, cx).and_then(|()| inode.filesystem().generate(inode.ino, cx))?,
        };
        let count = to.write(text.get(to_usize(offset)..).unwrap_or_default());
        self.text.replace(Some(text));
        count
    }

    fn write(&self, open: &OpenFile, from: &mut Source, cx: &mut Context) -> Result<usize> {
        self.write_at(open, from, 0, cx)
    }

    fn write_at(&self, _: &OpenFile, from: &mut Source, offset: u64, cx: &mut Context) -> Result<usize> {
        let inode = self.handle.inode();
        inode.filesystem().write(inode.ino, offset, from, cx)
    }

    fn seek(&self, offset: i64, whence: u32, _: &mut Context) -> Result<u64> {
        // Its size is given as 0.
        let whence = if whence == SEEK_END { SEEK_SET } else { whence };
        seek_without_end(self.position.get(), offset, whence).inspect(|&position| self.position.set(position))
    }
}

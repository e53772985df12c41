//! An open file of `/proc` or `/sys`.

use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::{SEEK_END, SEEK_SET};

use crate::file::{File, OpenFile};
use crate::fs::handle::{Handle, by_handle};
use crate::fs::regular::seek_without_end;
use crate::user::{Sink, Source};
use crate::{Result, memory};

/// The text is made by a read from the start, and later reads go on in the same text.
pub struct Snapshot {
    handle: Handle,
    text: RefCell<Option<Vec<u8>>>,
    position: Cell<u64>,
}

impl Snapshot {
    pub fn new(handle: Handle) -> Self {
        Self { handle, text: RefCell::default(), position: Cell::new(0) }
    }
}

impl File for Snapshot {
    by_handle!();

    fn read(&self, open: &OpenFile, to: &mut Sink) -> Result<usize> {
        let position = self.position.get();
        self.read_at(open, to, position).inspect(|&count| self.position.set(position + count as u64))
    }

    fn read_at(&self, _: &OpenFile, to: &mut Sink, offset: u64) -> Result<usize> {
        let inode = self.handle.inode();
        let text = match self.text.take() {
            Some(text) if offset > 0 => text,
            _ => memory::ensure_room_for_records(0).and_then(|()| inode.filesystem().generate(inode.ino))?,
        };
        let count = to.write(text.get(offset as usize..).unwrap_or_default());
        self.text.replace(Some(text));
        count
    }

    fn write(&self, open: &OpenFile, from: &mut Source) -> Result<usize> {
        self.write_at(open, from, 0)
    }

    fn write_at(&self, _: &OpenFile, from: &mut Source, offset: u64) -> Result<usize> {
        let inode = self.handle.inode();
        inode.filesystem().write(inode.ino, offset, from)
    }

    fn seek(&self, offset: i64, whence: u32) -> Result<u64> {
        // Its size is given as 0.
        let whence = if whence == SEEK_END { SEEK_SET } else { whence };
        seek_without_end(self.position.get(), offset, whence).inspect(|&position| self.position.set(position))
    }
}

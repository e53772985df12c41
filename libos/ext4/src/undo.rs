//! The undo log: what the running call has overwritten in blocks that the dirty table names.
//!
//! If the guest dies in the middle of the call, the flusher puts these bytes back, the latest first.

use alloc::boxed::Box;
use alloc::vec::Vec;

use libos_dirty::Table;

use crate::unsaved::Unsaved;
use crate::{BLOCK, Block, low16, low32};

/// Between calls.
const MOST_PAGES: usize = 16;

#[derive(Default)]
pub struct UndoLog {
    /// The table has their addresses, so they don't move.
    pages: Vec<Box<Block>>,
    /// In bytes, through all the pages.
    used: usize,
}

impl UndoLog {
    /// `bytes` lie `skip` bytes into `block`.
    pub fn save(&mut self, table: &Table, block: u64, skip: usize, bytes: &[u8]) {
        if self.used % BLOCK + bytes.len() > BLOCK {
            self.used = self.used.next_multiple_of(BLOCK);
        }
        if self.pages.len() == self.used / BLOCK {
            self.pages.push(Box::new([0; BLOCK]));
        }
        let copy = &mut self.pages[self.used / BLOCK][self.used % BLOCK..][..bytes.len()];
        copy.copy_from_slice(bytes);
        let [skip, length] = [skip, bytes.len()].map(|number| low16(low32(number as u64)));
        let (order, at) = (self.used as u64, table.offset_of(copy.as_ptr()));
        table.add_meanwhile(Unsaved::Undo { order, block, skip, length, at }.encode());
        self.used += bytes.len();
    }

    /// The table has been published.
    pub fn clear(&mut self) {
        self.used = 0;
        self.pages.truncate(MOST_PAGES);
    }
}

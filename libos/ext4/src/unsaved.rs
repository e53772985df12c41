//! The records of a volume's dirty table: all that the volume has accepted and the disk doesn't yet hold.
//!
//! The table is published between calls, when the cached blocks are consistent. A field named `at` is an offset in the
//! guest's memory. [`finish`](crate::finish) does with the records what the guest would have done.

use libos_dirty::Record;
use zerocopy::transmute;

use crate::cache::Mask;
use crate::queue::Ticket;
use crate::{Ino, low16, low32};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unsaved {
    /// The journal may need closing, and orphans freeing.
    Mounted,
    /// A request that is queued or running: a write, or with no length, a flush.
    Request { ticket: Ticket, offset: u64, at: u64, length: u32 },
    /// A chunk of the cache, with its masks.
    Chunk { number: u64, at: u64, dirty: Mask, new_data: Mask, metadata: Mask },
    /// A part of a dirty block, as it was before the running call changed it. `order` rises from change to change.
    Undo { order: u64, block: u64, skip: u16, length: u16, at: u64 },
    /// What a commit would put into a group's descriptor.
    Group { number: u64, counts: [u16; 8] },
    /// Blocks that a commit would mark as free.
    Freed { start: u64, end: u64 },
    /// What a commit would put into the superblock.
    LastOrphan(Ino),
    /// A page of a file that the program can store to.
    Mapped { ino: Ino, page: u64, at: u64 },
    /// Inodes that another guest has in use.
    Kept { first: Ino, last: Ino },
}

impl Unsaved {
    pub fn encode(self) -> Record {
        match self {
            Self::Mounted => [1, 0, 0, 0],
            Self::Request { ticket, offset, at, length } => [2 | u64::from(length) << 32, ticket, offset, at],
            Self::Chunk { number, at, dirty, new_data, metadata } => {
                [3, number, at, transmute!([dirty, new_data, metadata, 0])]
            }
            Self::Undo { order, block, skip, length, at } => [transmute!([4, skip, length, 0]), order, block, at],
            Self::Group { number, counts } => {
                let [first, second]: [u64; 2] = transmute!(counts);
                [5, number, first, second]
            }
            Self::Freed { start, end } => [6, start, end, 0],
            Self::LastOrphan(ino) => [7, ino.into(), 0, 0],
            Self::Mapped { ino, page, at } => [8, ino.into(), page, at],
            Self::Kept { first, last } => [9, first.into(), last.into(), 0],
        }
    }

    pub fn decode([kind, a, b, c]: Record) -> Option<Self> {
        Some(match low16(low32(kind)) {
            1 => Self::Mounted,
            2 => Self::Request { ticket: a, offset: b, at: c, length: low32(kind >> 32) },
            3 => {
                let [dirty, new_data, metadata, _]: [Mask; 4] = transmute!(c);
                Self::Chunk { number: a, at: b, dirty, new_data, metadata }
            }
            4 => {
                let [_, skip, length, _]: [u16; 4] = transmute!(kind);
                Self::Undo { order: a, block: b, skip, length, at: c }
            }
            5 => Self::Group { number: a, counts: transmute!([b, c]) },
            6 => Self::Freed { start: a, end: b },
            7 => Self::LastOrphan(low32(a)),
            8 => Self::Mapped { ino: low32(a), page: b, at: c },
            9 => Self::Kept { first: low32(a), last: low32(b) },
            _ => return None,
        })
    }
}

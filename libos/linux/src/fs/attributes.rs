//! What is known about a file and about a file system.

use crate::fs::file::Timestamp;
use crate::{Errno, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    Fifo = 1,
    CharacterDevice = 2,
    Directory = 4,
    BlockDevice = 6,
    Regular = 8,
    Symlink = 10,
    Socket = 12,
}

impl Kind {
    pub fn from_mode(mode: u32) -> Option<Self> {
        use Kind::*;
        [Regular, Directory, Symlink, Fifo, CharacterDevice, BlockDevice, Socket]
            .into_iter()
            .find(|kind| kind.mode() == mode & 0o170_000)
    }

    /// The `S_IFMT` bits.
    pub const fn mode(self) -> u32 {
        (self as u32) << 12
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attributes {
    pub kind: Kind,
    /// The low 12 bits of the mode.
    pub permissions: u32,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    /// The room that it takes, in units of 512 bytes.
    pub blocks: u64,
    /// For a device: its number, as `st_rdev` has it.
    pub device: u64,
    pub accessed: Timestamp,
    pub modified: Timestamp,
    pub changed: Timestamp,
    pub created: Option<Timestamp>,
}

pub const LARGEST_FILE: u64 = i64::MAX.cast_unsigned();

/// For a size that a disk or the host gives. All arithmetic on offsets relies on this bound.
pub fn checked_size(size: u64) -> Result<u64> {
    if size <= LARGEST_FILE { Ok(size) } else { Err(Errno::EIO) }
}

/// The attributes to set.
#[derive(Clone, Copy, Debug, Default)]
pub struct Change {
    pub permissions: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub accessed: Option<Timestamp>,
    pub modified: Option<Timestamp>,
    /// Both times are the present, which anyone who may write to the file may ask for.
    pub is_touch: bool,
}

/// The times to set, and no others.
#[derive(Clone, Copy, Debug, Default)]
pub struct Times {
    pub accessed: Option<Timestamp>,
    pub modified: Option<Timestamp>,
    pub changed: Option<Timestamp>,
}

/// What `statfs` reports. Blocks are of 4 KiB.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub magic: u64,
    pub blocks: u64,
    pub free_blocks: u64,
    pub inodes: u64,
    pub free_inodes: u64,
}

//! The messages between the library OS and the server of host folders.
//!
//! They travel on a block ring whose sectors are single bytes, so to the tender the server is one more disk. A call is
//! two queued requests, one right after the other:
//!
//! 1. A write of a [`Request`] and then its payload. The write's offset is the length of the `Request`.
//! 2. A read, which brings a [`Reply`] in its first [`REPLY_SIZE`] bytes, and then its payload.
//!
//! Calls are carried out in order, but for syncs. A discard, on its own, completes when there are [`Event`]s.

#![no_std]

extern crate alloc;

mod field;

use alloc::vec::Vec;

pub use field::Field;
use field::{choice, records};

/// Goes up with every change. [`Operation::Root`], and the start of a [`Reply`], never change.
pub const VERSION: u32 = 4;
/// Room for a name and a link's text.
pub const LONGEST_REQUEST: usize = 8 << 10;
pub const REPLY_SIZE: usize = 128;
pub const MAPPED_PAGE: usize = 4096;

/// The owner of the guest's dirty table of a share's [`MappedPage`]s. Lower numbers are those of volumes.
pub fn mapped_pages_of(share: u32) -> u64 {
    1 << 32 | u64::from(share)
}

/// A page of a file that the program can store to. When the guest ends, the server writes the bytes in which it differs
/// from its twin. Both are given as offsets in the guest's memory.
#[derive(Clone, Copy, Debug)]
pub struct MappedPage {
    pub node: u64,
    pub offset: u64,
    pub mapped_at: u64,
    pub twin_at: u64,
}

impl From<[u64; 4]> for MappedPage {
    fn from([node, offset, mapped_at, twin_at]: [u64; 4]) -> Self {
        Self { node, offset, mapped_at, twin_at }
    }
}

impl From<MappedPage> for [u64; 4] {
    fn from(MappedPage { node, offset, mapped_at, twin_at }: MappedPage) -> Self {
        [node, offset, mapped_at, twin_at]
    }
}

/// One name in a directory. It can't be made of what would lead anywhere else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name<'a>(&'a [u8]);

impl<'a> Name<'a> {
    pub fn new(text: &'a [u8]) -> Option<Self> {
        let is_plain = !matches!(text, b"" | b"." | b"..") && !text.contains(&b'/') && !text.contains(&0);
        (is_plain && text.len() <= 255).then_some(Self(text))
    }

    pub fn text(self) -> &'a [u8] {
        self.0
    }
}

impl<'a> Field<'a> for Name<'a> {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.0.put(bytes);
    }

    fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        Self::new(Field::take(bytes)?)
    }
}

choice! {
    /// Those that find or make a file answer with its attributes, and add one to the references to its node.
    pub enum Operation<'a> {
        /// Finds the shared folder or file itself. Another version is `EPROTO`.
        0 => Root { version: u32 },
        1 => Lookup { name: Name<'a> },
        2 => Release { references: u64 },
        3 => Attributes,
        /// The payload is a [`Usage`].
        4 => Usage,
        /// Says early whether the host will allow it. Reading and writing work without.
        5 => Open { reads: bool, writes: bool },
        /// The last writer has closed the file.
        6 => Close,
        /// The payload is as many [`Listed`] as fit; none at the end. Listings of a directory that are under way
        /// together need a `cursor` each, since on an overlay a position only holds for one open file.
        7 => List { cursor: u32, position: u64, keeps_time: bool },
        8 => ReadLink,
        /// `target` is a symbolic link's text.
        9 => Create { name: Name<'a>, new: New, target: &'a [u8] },
        10 => CreateUnnamed { new: New },
        11 => Link { name: Name<'a>, node: u64 },
        12 => Remove { name: Name<'a> },
        13 => Rename { name: Name<'a>, directory: u64, new_name: Name<'a>, collision: Collision },
        14 => Change { change: Change },
        /// Fills the reply's room. `keeps_time`, here and in a listing, is `O_NOATIME`.
        15 => Read { offset: u64, keeps_time: bool },
        /// Without an offset, appends. The value is the number of bytes written.
        16 => Write { offset: Option<u64> },
        17 => Truncate { size: u64 },
        18 => Allocate { offset: u64, length: u64, punches: bool },
        /// The value is the offset of the next hole, or of the next data.
        19 => Seek { offset: u64, hole: bool },
        20 => Sync { data_only: bool },
        /// The whole file system that the node is on.
        21 => SyncAll,
        /// The payload is the names and values of the attributes that the guest may see, in turn.
        22 => Extended,
        /// The payload is the value.
        23 => SetExtended { name: &'a [u8] },
        24 => RemoveExtended { name: &'a [u8] },
        /// To the host, all of a guest's locks have one owner. It never waits: an obstacle is `EAGAIN`.
        25 => Lock { lock: Lock },
        26 => Unlock { lock: Lock },
        /// The payload is the [`Lock`] that is in the way, if there is one.
        27 => TestLock { lock: Lock },
        /// From now until the node is released, what others do to it makes [`Event`]s.
        28 => Watch,
        /// For all shares. The payload is as many [`Event`]s as fit.
        29 => Events,
    }
}

choice! {
    /// What a rename does if the new name exists.
    pub enum Collision {
        0 => Replace,
        1 => Refuse,
        2 => Exchange,
    }
}

records! {
    pub struct Request<'a> {
        /// The position of a folder or file on the server's command line.
        pub share: u32,
        /// The file, or the directory that holds the name: an [`Attributes::node`] of this share.
        pub node: u64,
        pub operation: Operation<'a>,
    }

    #[derive(Default)]
    pub struct Reply {
        /// Linux's number, or 0.
        pub error: u16,
        pub value: u64,
        pub payload_length: u32,
        pub attributes: Option<Attributes>,
    }

    pub struct Time {
        pub seconds: i64,
        pub nanoseconds: u32,
    }

    pub struct Attributes {
        /// The same as `inode`, but that each name of an untouched file is a node of its own.
        pub node: u64,
        /// The host's inode number, changed in its top bits if the file is on another device than the share.
        pub inode: u64,
        /// It is in a container's root, and hasn't changed since the root's image was packed.
        pub is_untouched: bool,
        pub mode: u32,
        pub links: u32,
        pub uid: u32,
        pub gid: u32,
        pub size: u64,
        pub blocks: u64,
        pub device: u64,
        pub accessed: Time,
        pub modified: Time,
        pub changed: Time,
        pub created: Option<Time>,
    }

    pub struct New {
        /// With the kind of file.
        pub mode: u32,
        pub uid: u32,
        pub gid: u32,
    }

    #[derive(Default)]
    pub struct Change {
        pub permissions: Option<u32>,
        pub uid: Option<u32>,
        pub gid: Option<u32>,
        pub accessed: Option<Time>,
        pub modified: Option<Time>,
    }

    /// Blocks are of 4 KiB.
    pub struct Usage {
        pub blocks: u64,
        pub free_blocks: u64,
        pub inodes: u64,
        pub free_inodes: u64,
    }

    pub struct Listed<'a> {
        pub name: Name<'a>,
        pub node: u64,
        /// Only the kind of file, which may be unknown.
        pub mode: u32,
        /// The position after this entry.
        pub next: u64,
    }

    pub struct Lock {
        /// It is `flock`'s, not `fcntl`'s.
        pub is_flock: bool,
        pub exclusive: bool,
        pub first: u64,
        pub last: u64,
    }

    /// As inotify has it.
    pub struct Event<'a> {
        pub share: u32,
        pub node: u64,
        pub mask: u32,
        pub cookie: u32,
        pub name: &'a [u8],
    }
}

impl Time {
    /// In a [`Change`], the host's present: Linux's `UTIME_NOW`.
    pub const NOW: Self = Self { seconds: 0, nanoseconds: (1 << 30) - 1 };
}

impl Operation<'_> {
    /// Whether a read-only share refuses it.
    pub fn is_change(&self) -> bool {
        use Operation::*;
        // Each is named, so that a new one can't be forgotten.
        match self {
            Create { .. } | CreateUnnamed { .. } | Link { .. } | Remove { .. } | Rename { .. } | Change { .. } => true,
            Write { .. } | Truncate { .. } | Allocate { .. } | SetExtended { .. } | RemoveExtended { .. } => true,
            Open { writes, .. } => *writes,
            Root { .. } | Lookup { .. } | Release { .. } | Attributes | Usage | Close | List { .. } | ReadLink => false,
            Read { .. } | Seek { .. } | Sync { .. } | SyncAll | Extended | Watch | Events => false,
            Lock { .. } | Unlock { .. } | TestLock { .. } => false,
        }
    }
}

/// The values that fill `bytes`, one after the other.
pub fn each<'a, T: Field<'a>>(mut bytes: &'a [u8]) -> impl Iterator<Item = T> {
    core::iter::from_fn(move || T::take(&mut bytes))
}

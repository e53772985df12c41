//! ext4, as `mke2fs` makes it and `e2fsck` checks it, for a guest whose disk takes queued requests.
//!
//! From the bottom: `queue` keeps requests in order, `cache` holds blocks, and `journal` makes their changes atomic.
//! `groups` allocates; `extents`, `inode`, `file`, `directory` and `extended` are the structures; `names` and `volume`
//! are the calls, and `transaction` joins several. `format` makes a new file system.
//!
//! A call changes cached blocks only, and leaves them consistent, so a commit can come between any two. The caller
//! checks permissions, and that names and kinds suit a call.
//!
//! What a call has accepted is not lost with the guest. `room` sees to it that the host has room for it, `unsaved` lists
//! it where another process can find it, and `finish` is that process's part.

#![no_std]

extern crate alloc;

mod cache;
mod directory;
mod disk;
mod extended;
mod extents;
mod file;
mod finish;
mod format;
mod groups;
mod inode;
mod journal;
mod layout;
mod log;
mod names;
mod orphans;
mod queue;
mod room;
mod transaction;
mod undo;
mod unsaved;
mod volume;

use alloc::rc::Rc;
use core::ops::Range;
use core::time::Duration;

pub use directory::Listed;
pub use extended::ExtendedName;
pub use finish::finish;
pub use format::NewVolume;
pub use inode::{Attributes, Change, NewNode};
pub use names::Name;
pub use solo5_abi::nabla::{BlockCompletion, BlockRequest};
pub use transaction::Transaction;
pub use volume::{CachedFile, Usage, Volume};

pub const BLOCK: usize = 4096;
const BLOCK_BYTES: u64 = BLOCK as u64;
type Block = [u8; BLOCK];

/// An inode's number.
pub type Ino = u32;
pub const ROOT: Ino = 2;

pub type Result<T, E = Error> = core::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    NotFound,
    NotEmpty,
    NoSpace,
    FileTooLarge,
    NameTooLong,
    TooManyLinks,
    ReadOnly,
    /// The disk failed.
    Device,
    /// Says which structure.
    Damaged(&'static str),
    /// Says what the volume has.
    Unsupported(&'static str),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time {
    pub seconds: i64,
    pub nanoseconds: u32,
}

impl From<Duration> for Time {
    fn from(since_1970: Duration) -> Self {
        Self { seconds: since_1970.as_secs().cast_signed(), nanoseconds: since_1970.subsec_nanos() }
    }
}

/// Bytes of a file, where they lie in the cache. Later writes don't change them.
pub struct Loan {
    pub buffer: Rc<[u8]>,
    pub range: Range<usize>,
}

/// The disk, and what else a volume needs from its surroundings. Only `wait` may call back into the volume.
pub trait Host {
    /// In bytes.
    fn capacity(&self) -> u64;
    /// Returns when it has been done.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()>;
    /// Returns when the host has set room aside for these bytes, which keep their values; or with `NoSpace`.
    fn allocate(&self, offset: u64, length: u64) -> Result<()>;
    /// A new table, for what is accepted and not yet written.
    fn dirty_table(&self) -> libos_dirty::Table;
    /// Returns how many were taken.
    ///
    /// # Safety
    /// Each buffer stays valid, and is left alone, until its request has been collected.
    unsafe fn submit(&self, requests: &[BlockRequest]) -> Result<usize>;
    fn collect(&self, completions: &mut [BlockCompletion]) -> usize;
    /// Returns when a request may have ended. Other threads may use the volume meanwhile.
    fn wait(&self);
    /// Requests have been collected: those in `wait` should return.
    fn wake(&self);
    fn now(&self) -> Time;
    /// Whether the cache should stop growing, though it is below its limit.
    fn is_short_of_memory(&self) -> bool;
    /// The volume takes no more changes, for this reason. It is called once.
    fn report(&self, error: Error);
}

/// The low half, or a number that is known to fit.
#[expect(clippy::cast_possible_truncation, reason = "that is its purpose")]
const fn low32(value: u64) -> u32 {
    value as u32
}

#[expect(clippy::cast_possible_truncation, reason = "that is its purpose")]
const fn low16(value: u32) -> u16 {
    value as u16
}

#[expect(clippy::cast_possible_truncation, reason = "x86-64 only")]
const fn index(value: u64) -> usize {
    value as usize
}

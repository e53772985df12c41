//! Tables of what a guest has accepted and not yet written. They lie in its shared memory, where another process finds
//! them after the guest's death. The guest may die at any instruction, so each change takes effect by a single store.
//!
//! The memory is read as 64-bit words, and refers to itself by offsets. Its second word is [`MAGIC`] once its third
//! leads to a list of headers. A header is the next header, the table's owner, its epoch, and its first page. A page is
//! the next page, and then slots. A slot holds a [`Record`], which counts from one epoch until another.

#![cfg_attr(not(test), no_std)]

extern crate alloc;

mod reader;
mod table;
#[cfg(test)]
mod tests;

pub use reader::{Damaged, Memory, read};
pub use table::{Entry, Switch, Table};

/// The table's owner gives the words their meaning.
pub type Record = [u64; 4];

/// It ends with the version.
const MAGIC: u64 = u64::from_le_bytes(*b"S5NDIRT1");
/// The first word is the guest's lock.
const ROOT_AT: usize = 8;
const PAGE: usize = 4096;
const SLOT_WORDS: usize = 6;
const SLOTS: usize = (PAGE / 8 - 1) / SLOT_WORDS;

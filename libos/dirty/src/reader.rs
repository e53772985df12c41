//! The side of whoever outlives the guest. It trusts no byte, and its work grows only with the memory that the guest used.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;

use zerocopy::IntoBytes;

use crate::{MAGIC, PAGE, ROOT_AT, Record, SLOT_WORDS};

const MOST_TABLES: usize = 512;

/// A table, or one of its records, makes no sense.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Damaged;

/// A dead guest's shared memory.
pub trait Memory {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Damaged>;
}

fn words<const COUNT: usize>(memory: &dyn Memory, offset: u64) -> Result<[u64; COUNT], Damaged> {
    let mut words = [0; COUNT];
    memory.read(offset, words.as_mut_bytes()).map(|()| words)
}

/// The records that count in the table of `owner`, in no order. There are none if there is no such table.
pub fn read(memory: &dyn Memory, owner: u64) -> Result<Vec<Record>, Damaged> {
    let [magic, mut header] = words(memory, ROOT_AT as u64)?;
    for _ in 0..MOST_TABLES {
        if magic != MAGIC || header == 0 {
            return Ok(Vec::new());
        }
        match words(memory, header)? {
            [_, found, epoch, first_page] if found == owner => return read_pages(memory, epoch, first_page),
            [next, ..] => header = next,
        }
    }
    Err(Damaged)
}

fn read_pages(memory: &dyn Memory, epoch: u64, mut page: u64) -> Result<Vec<Record>, Damaged> {
    let (mut records, mut seen) = (Vec::new(), BTreeSet::new());
    while page != 0 {
        if !page.is_multiple_of(PAGE as u64) || !seen.insert(page) {
            return Err(Damaged);
        }
        let [next, slots @ ..] = words::<{ PAGE / 8 }>(memory, page)?;
        for &[from, until, ref record @ ..] in slots.as_chunks::<SLOT_WORDS>().0 {
            records.extend((from..until).contains(&epoch).then_some(*record));
        }
        page = next;
    }
    Ok(records)
}

//! Directories. Each block holds records and then their names, and names are sorted across all blocks.

use core::cmp::Ordering;

use crate::{BLOCK, Error, Fields, Inode, Result};

const RECORD: usize = 12;
const LONGEST_NAME: usize = 255;

#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    /// Not empty, and without `/` or NUL.
    pub name: &'a [u8],
    pub inode: u64,
    /// The `S_IFMT` bits of its mode, or 0 if they aren't known.
    pub kind: u32,
    /// Rises from entry to entry, and is below the directory's size.
    pub position: usize,
}

struct Block<'a> {
    bytes: &'a [u8],
    start: usize,
    count: usize,
}

impl<'a> Block<'a> {
    fn entry(&self, index: usize) -> Result<Entry<'a>> {
        const KINDS: [u32; 8] = [0, 0o100_000, 0o040_000, 0o020_000, 0o060_000, 0o010_000, 0o140_000, 0o120_000];
        let (fields, record) = (Fields(self.bytes), index * RECORD);
        let start = usize::from(fields.u16(record + 8)?);
        let name = if index + 1 < self.count {
            self.bytes.get(start..fields.u16(record + RECORD + 8)?.into())
        } else {
            self.bytes.get(start..).and_then(|padded| padded.split(|&byte| byte == 0).next())
        };
        Ok(Entry {
            name: name.ok_or(Error::Corrupt)?,
            inode: fields.u64(record)?,
            kind: KINDS.get(usize::from(fields.u8(record + 10)?)).copied().unwrap_or(0),
            position: self.start + index,
        })
    }
}

impl<'a> Inode<'a> {
    fn block(&self, index: usize) -> Result<Block<'a>> {
        let run = self.data.run(index * BLOCK);
        let bytes = run.get(..BLOCK).unwrap_or(run);
        match usize::from(Fields(bytes).u16(8)?) / RECORD {
            count if count == 0 || count * RECORD > bytes.len() => Err(Error::Corrupt),
            count => Ok(Block { bytes, start: index * BLOCK, count }),
        }
    }

    /// The number of the inode that has `name` in this directory.
    pub fn lookup(&self, name: &[u8]) -> Result<Option<u64>> {
        let blocks = self.data.len().div_ceil(BLOCK);
        let block = match search(blocks, |index| Ok(self.block(index)?.entry(0)?.name.cmp(name)))? {
            Some(index) => self.block(index)?,
            None => return Ok(None),
        };
        let Some(index) = search(block.count, |index| Ok(block.entry(index)?.name.cmp(name)))? else { return Ok(None) };
        let entry = block.entry(index)?;
        Ok((entry.name == name).then_some(entry.inode))
    }

    /// Hands over the entries from `position` on, but for `.` and `..`, until `take` returns false.
    pub fn list(&self, position: usize, mut take: impl FnMut(Entry<'a>) -> bool) -> Result<()> {
        for index in position / BLOCK..self.data.len().div_ceil(BLOCK) {
            let block = self.block(index)?;
            for record in position.saturating_sub(block.start)..block.count {
                let entry = block.entry(record)?;
                if !(1..=LONGEST_NAME).contains(&entry.name.len()) || entry.name.iter().any(|b| matches!(b, 0 | b'/')) {
                    return Err(Error::Corrupt);
                }
                if !matches!(entry.name, b"." | b"..") && !take(entry) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}

/// The last of `count` sorted items that isn't above the one sought.
fn search(count: usize, compare: impl Fn(usize) -> Result<Ordering>) -> Result<Option<usize>> {
    let (mut low, mut high) = (0, count);
    while low < high {
        let middle = low.midpoint(high);
        match compare(middle)? {
            Ordering::Equal => return Ok(Some(middle)),
            Ordering::Less => low = middle + 1,
            Ordering::Greater => high = middle,
        }
    }
    Ok(low.checked_sub(1))
}

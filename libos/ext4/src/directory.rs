//! Directories. On the disk they are plain lists, and an index in memory makes a search quick whatever their size.
//!
//! One that Linux has given a hash tree reads as a list too. It loses the tree when it is first changed.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::cache::WriteMode;
use crate::disk::Disk;
use crate::inode::Node;
use crate::layout::{checksum, get, put};
use crate::{BLOCK, BLOCK_BYTES, Block, Error, Ino, Result, index, low16, low32};

const HAS_TREE: u32 = 0x1000;
const HEADER: usize = size_of::<Record>();
/// A block ends with a record that holds its checksum.
const TAIL: Record = Record { ino: 0, length: 12, name_length: 0, kind: 0xde };
const TAIL_AT: usize = BLOCK - TAIL.length as usize;
/// The top four bits of a mode, by the number that a record has for them.
const KINDS: [u16; 8] = [0, 8, 4, 2, 6, 1, 12, 10];
const DAMAGED: Error = Error::Damaged("directories");

#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Record {
    /// 0 if the record is unused.
    ino: Ino,
    /// Up to the next record.
    length: u16,
    name_length: u8,
    kind: u8,
}

#[derive(Clone, Copy, Debug)]
pub struct Listed<'a> {
    pub name: &'a [u8],
    pub ino: Ino,
    /// The top four bits of its mode.
    pub kind: u16,
    /// The position from which a listing continues after it. Records never move.
    pub next: u64,
}

/// What a name leads to: an inode, and its kind.
pub type Target = (Ino, u16);

#[derive(Default)]
pub struct Index {
    /// Each name's hash, and its record's position.
    names: BTreeSet<(u32, u32)>,
    /// The largest gap of each block.
    gaps: Vec<u16>,
}

fn hash(name: &[u8]) -> u32 {
    checksum(0, &[name])
}

fn room_for(name_length: usize) -> usize {
    (HEADER + name_length).next_multiple_of(4)
}

fn short(length: usize) -> u16 {
    low16(low32(length as u64))
}

impl Record {
    fn new((ino, kind): Target, name: &[u8], length: usize) -> Self {
        let kind = (0..).zip(KINDS).find(|(_, known)| *known == kind).map_or(0, |(number, _)| number);
        Self { ino, length: short(length), name_length: name.len().to_le_bytes()[0], kind }
    }

    fn used(&self) -> usize {
        if self.ino == 0 { 0 } else { room_for(self.name_length.into()) }
    }

    fn gap(&self) -> usize {
        if *self == TAIL { 0 } else { usize::from(self.length) - self.used() }
    }

    fn name<'a>(&self, block: &'a Block, at: usize) -> &'a [u8] {
        &block[at + HEADER..][..self.name_length.into()]
    }
}

/// A program would follow a name such as `../x` out of the volume.
fn is_name(bytes: &[u8]) -> bool {
    !bytes.is_empty() && !bytes.iter().any(|byte| matches!(byte, b'/' | 0))
}

/// Each record with its offset, up to one that is malformed.
fn records(block: &Block) -> impl Iterator<Item = (usize, Record)> {
    let read = |at: usize| {
        let record: Record = get(block.get(at..at + HEADER)?, 0);
        let length = usize::from(record.length);
        (length % 4 == 0 && length >= room_for(record.name_length.into()) && at + length <= BLOCK)
            .then_some((at, record))
    };
    core::iter::successors(read(0), move |(at, record)| read(at + usize::from(record.length)))
}

fn largest_gap(block: &Block) -> u16 {
    short(records(block).map(|(_, record)| record.gap()).max().unwrap_or(0))
}

/// Hands the names from `position` to the end of its block to `take`. False if `take` has had enough.
pub fn list(block: &Block, position: u64, take: &mut dyn FnMut(Listed) -> bool) -> bool {
    let start = position - position % BLOCK_BYTES;
    let wanted = records(block).filter(|(at, record)| record.ino != 0 && start + *at as u64 >= position);
    let mut names = wanted.map(|(at, record)| {
        let kind = KINDS.get(usize::from(record.kind)).copied().unwrap_or(0);
        Listed { name: record.name(block, at), ino: record.ino, kind, next: start + (at + record.used()) as u64 }
    });
    names.all(|listed| matches!(listed.name, b"." | b"..") || take(listed))
}

impl Node {
    fn place(&self, number: u64) -> Result<u64> {
        self.extents.written(number).map(|extent| extent.physical).ok_or(DAMAGED)
    }

    /// Reads and verifies one of its blocks.
    pub fn directory_block<'a>(&self, disk: &'a mut Disk, number: u64) -> Result<&'a Block> {
        let block = disk.cache.get(self.place(number)?)?;
        let has_name = |(at, record): &(usize, Record)| record.ino == 0 || is_name(record.name(block, *at));
        let is_sound = match records(block).take_while(has_name).last() {
            Some((TAIL_AT, TAIL)) => get::<u32>(block, BLOCK - 4) == checksum(self.seed, &[&block[..TAIL_AT]]),
            // The blocks of a hash tree hide it in their last record.
            Some((at @ (0 | 12), last)) => self.raw.flags & HAS_TREE != 0 && at + usize::from(last.length) == BLOCK,
            _ => false,
        };
        if is_sound { Ok(block) } else { Err(DAMAGED) }
    }

    fn index(&mut self, disk: &mut Disk) -> Result<&mut Index> {
        if self.index.is_none() {
            let mut index = Index::default();
            for start in (0..u32::try_from(self.size()).map_err(|_| DAMAGED)?).step_by(BLOCK) {
                let block = self.directory_block(disk, u64::from(start) / BLOCK_BYTES)?;
                let names = records(block).filter(|(_, record)| record.ino != 0);
                index
                    .names
                    .extend(names.map(|(at, record)| (hash(record.name(block, at)), start + u32::from(short(at)))));
                index.gaps.push(largest_gap(block));
            }
            self.index = Some(index);
        }
        Ok(self.index.get_or_insert_default())
    }

    /// The record's position, and its inode.
    fn search(&mut self, disk: &mut Disk, name: &[u8]) -> Result<(u64, Ino)> {
        let hash = hash(name);
        let candidates: Vec<_> =
            self.index(disk)?.names.range((hash, 0)..=(hash, u32::MAX)).map(|it| u64::from(it.1)).collect();
        for position in candidates {
            let (block, at) = (disk.cache.get(self.place(position / BLOCK_BYTES)?)?, index(position % BLOCK_BYTES));
            let record: Record = get(block, at);
            if block.get(at + HEADER..at + HEADER + usize::from(record.name_length)) == Some(name) {
                return Ok((position, record.ino));
            }
        }
        Err(Error::NotFound)
    }

    pub fn find(&mut self, disk: &mut Disk, name: &[u8]) -> Result<Ino> {
        self.search(disk, name).map(|(_, ino)| ino)
    }

    pub fn is_empty(&mut self, disk: &mut Disk) -> Result<bool> {
        Ok(self.index(disk)?.names.len() <= 2)
    }

    fn edit<T>(&mut self, disk: &mut Disk, number: u64, edit: impl FnOnce(&mut Block) -> T) -> Result<T> {
        let block = disk.cache.change(self.place(number)?, WriteMode::Metadata)?;
        let result = edit(block);
        put(block, TAIL_AT, &TAIL);
        let sum = checksum(self.seed, &[&block[..TAIL_AT]]);
        put(block, BLOCK - 4, &sum);
        if let Some(gap) = self.index.as_mut().and_then(|it| it.gaps.get_mut(index(number))) {
            *gap = largest_gap(block);
        }
        Ok(result)
    }

    /// Must come before any change.
    fn drop_tree(&mut self, disk: &mut Disk) -> Result<()> {
        if self.raw.flags & HAS_TREE == 0 {
            return Ok(());
        }
        for number in 0..self.size() / BLOCK_BYTES {
            if let Some((at, last)) =
                records(self.directory_block(disk, number)?).last().filter(|(_, last)| *last != TAIL)
            {
                self.edit(disk, number, |block| put(block, at, &Record { length: short(TAIL_AT - at), ..last }))?;
            }
        }
        self.raw.flags &= !HAS_TREE;
        self.write(disk, WriteMode::Metadata)
    }

    /// Returns a block with room for `name`, which is new if need be. After this, adding the name needs no space.
    pub fn make_room(&mut self, disk: &mut Disk, name: &[u8]) -> Result<u64> {
        if name.len() > u8::MAX.into() {
            return Err(Error::NameTooLong);
        }
        self.drop_tree(disk)?;
        let gaps = &self.index(disk)?.gaps;
        if let Some(number) = gaps.iter().position(|gap| usize::from(*gap) >= room_for(name.len())) {
            return Ok(number as u64);
        }
        let number = gaps.len() as u64;
        if (number + 1) * BLOCK_BYTES > i32::MAX as u64 {
            return Err(Error::NoSpace);
        }
        let block = self.allocate(disk, number, 1, true)?.physical;
        disk.cache.replace_with_zeroes(block, WriteMode::Metadata);
        self.set_size((number + 1) * BLOCK_BYTES);
        self.index(disk)?.gaps.push(0);
        self.edit(disk, number, |block| put(block, 0, &Record::new((0, 0), b"", TAIL_AT)))?;
        self.write(disk, WriteMode::Metadata).map(|()| number)
    }

    pub fn add(&mut self, disk: &mut Disk, name: &[u8], target: Target) -> Result<()> {
        let number = self.make_room(disk, name)?;
        let at = self.edit(disk, number, |block| {
            let (at, before) = records(block).find(|(_, record)| record.gap() >= room_for(name.len()))?;
            put(block, at, &Record { length: short(before.used()), ..before });
            let at = at + before.used();
            put(block, at, &Record::new(target, name, before.gap()));
            put(block, at + HEADER, name);
            Some(at as u64)
        })?;
        self.index(disk)?.names.insert((hash(name), low32(number * BLOCK_BYTES + at.ok_or(DAMAGED)?)));
        self.write_modified(disk, WriteMode::Metadata)
    }

    /// Makes a name that exists lead elsewhere.
    pub fn redirect(&mut self, disk: &mut Disk, name: &[u8], target: Target) -> Result<()> {
        let (position, _) = self.search(disk, name)?;
        self.drop_tree(disk)?;
        let at = index(position % BLOCK_BYTES);
        self.edit(disk, position / BLOCK_BYTES, |block| {
            let length = get::<Record>(block, at).length;
            put(block, at, &Record::new(target, name, length.into()));
        })
    }

    pub fn remove(&mut self, disk: &mut Disk, name: &[u8]) -> Result<()> {
        let (position, _) = self.search(disk, name)?;
        self.drop_tree(disk)?;
        let at = index(position % BLOCK_BYTES);
        self.edit(disk, position / BLOCK_BYTES, |block| {
            let length = get::<Record>(block, at).length;
            let before = records(block).take_while(|(offset, _)| *offset < at).last();
            match before {
                Some((at, before)) => put(block, at, &Record { length: before.length.checked_add(length)?, ..before }),
                None => put(block, at, &Record::new((0, 0), b"", length.into())),
            }
            Some(())
        })?
        .ok_or(DAMAGED)?;
        self.index(disk)?.names.remove(&(hash(name), low32(position)));
        self.write_modified(disk, WriteMode::Metadata)
    }
}

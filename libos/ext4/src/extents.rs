//! Where a file's blocks are. The whole map is in memory, and each change is written to the tree's cached blocks.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::mem;
use core::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::cache::WriteMode;
use crate::disk::Disk;
use crate::layout::{checksum, get, join, put, split};
use crate::{BLOCK, Error, Result, low16, low32};

/// A file's blocks are numbered below this.
pub const END: u64 = u32::MAX as u64;
/// A length above this marks an extent as unwritten.
const UNWRITTEN: u16 = 1 << 15;
pub const LONGEST: u64 = UNWRITTEN as u64 - 1;
const MAGIC: u16 = 0xf30a;
const ENTRY: usize = 12;
const IN_ROOT: usize = 4;
const IN_BLOCK: usize = BLOCK / ENTRY - 1;
const CHECKSUM_AT: usize = ENTRY * (1 + IN_BLOCK);
const DAMAGED: Error = Error::Damaged("extent trees");

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: u16,
    entries: u16,
    room: u16,
    depth: u16,
    generation: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct LeafEntry {
    first: u32,
    length: u16,
    high: u16,
    low: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct IndexEntry {
    first: u32,
    low: u32,
    high: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub physical: u64,
    pub length: u64,
    /// If not, it is only set aside, and reads as zeroes.
    pub is_written: bool,
}

impl Extent {
    pub fn blocks(&self) -> Range<u64> {
        self.physical..self.physical + self.length
    }

    fn after(self, skip: u64) -> Self {
        Self { physical: self.physical + skip, length: self.length - skip, ..self }
    }
}

pub enum Run {
    Mapped(Extent),
    /// Of this many blocks.
    Hole(u64),
}

#[derive(Default)]
pub struct Extents {
    /// By the file's block.
    map: BTreeMap<u64, Extent>,
    /// Each leaf's block, by its first extent.
    leaves: BTreeMap<u64, u64>,
    /// The blocks between the root and the leaves, which are written anew when `leaves` changes.
    branches: Vec<u64>,
    /// The keys of `map` that have changed since the tree was written.
    touched: Vec<u64>,
    data_blocks: u64,
}

fn encode<T: IntoBytes + Immutable>(node: &mut [u8], depth: u16, entries: impl Iterator<Item = T>) {
    node.fill(0);
    let count = (1..).zip(entries).map(|(slot, entry)| put(node, slot * ENTRY, &entry)).count();
    let [entries, room] = [count, node.len() / ENTRY - 1].map(|number| low16(low32(number as u64)));
    put(node, 0, &Header { magic: MAGIC, entries, room, depth, generation: 0 });
}

fn write_block<T: IntoBytes + Immutable>(
    disk: &mut Disk,
    seed: u32,
    block: u64,
    depth: u16,
    entries: impl Iterator<Item = T>,
) {
    let node = disk.cache.replace(block, WriteMode::Metadata);
    encode(node, depth, entries);
    let sum = checksum(seed, &[&node[..CHECKSUM_AT]]);
    put(node, CHECKSUM_AT, &sum);
}

fn leaf_entry((first, extent): (&u64, &Extent)) -> LeafEntry {
    let (low, high) = split(extent.physical);
    let length = low16(low32(extent.length)) + if extent.is_written { 0 } else { UNWRITTEN };
    LeafEntry { first: low32(*first), length, high: low16(high), low }
}

fn index_entry(&(first, block): &(u64, u64)) -> IndexEntry {
    let (low, high) = split(block);
    IndexEntry { first: low32(first), low, high }
}

impl Extents {
    pub fn read(disk: &mut Disk, seed: u32, root: &[u8]) -> Result<Self> {
        let mut it = Self::default();
        it.read_node(disk, seed, root, None)?;
        Ok(it)
    }

    /// `expected` is the node's block and depth, unless it is the root.
    fn read_node(&mut self, disk: &mut Disk, seed: u32, node: &[u8], expected: Option<(u64, u16)>) -> Result<()> {
        let Header { magic, entries, depth, .. } = get(node, 0);
        let is_wrong_child = expected.is_some_and(|(_, wanted)| depth != wanted || entries == 0);
        if magic != MAGIC || usize::from(entries) >= node.len() / ENTRY || depth > 5 || is_wrong_child {
            return Err(DAMAGED);
        }
        match expected {
            Some((block, 0)) => drop(self.leaves.insert(get::<u32>(node, ENTRY).into(), block)),
            Some((block, _)) => self.branches.push(block),
            None => {}
        }
        for offset in (1..=usize::from(entries)).map(|slot| slot * ENTRY) {
            if depth == 0 {
                self.read_extent(disk, get(node, offset))?;
                continue;
            }
            let IndexEntry { low, high, .. } = get(node, offset);
            let block = Some(join(low, low16(high)))
                .filter(|block| disk.groups.contains(&(*block..block + 1)))
                .ok_or(DAMAGED)?;
            let child = disk.cache.get(block)?.to_vec();
            if get::<u32>(&child, CHECKSUM_AT) != checksum(seed, &[&child[..CHECKSUM_AT]]) {
                return Err(DAMAGED);
            }
            self.read_node(disk, seed, &child, Some((block, depth - 1)))?;
        }
        Ok(())
    }

    fn read_extent(&mut self, disk: &Disk, entry: LeafEntry) -> Result<()> {
        let is_written = entry.length <= UNWRITTEN;
        let length = u64::from(entry.length - if is_written { 0 } else { UNWRITTEN });
        let (first, extent) =
            (u64::from(entry.first), Extent { physical: join(entry.low, entry.high), length, is_written });
        let end_so_far = self.map.last_key_value().map_or(0, |(first, last)| first + last.length);
        if length == 0 || first < end_so_far || first + length > END || !disk.groups.contains(&extent.blocks()) {
            return Err(DAMAGED);
        }
        self.map.insert(first, extent);
        self.data_blocks += length;
        Ok(())
    }

    /// Those of the tree included.
    pub fn blocks(&self) -> u64 {
        self.data_blocks + (self.leaves.len() + self.branches.len()) as u64
    }

    fn before(&self, block: u64) -> Option<(u64, Extent)> {
        self.map.range(..block).next_back().map(|(first, extent)| (*first, *extent))
    }

    /// What follows from `block`.
    pub fn find(&self, block: u64) -> Run {
        match self.before(block + 1) {
            Some((first, extent)) if block < first + extent.length => Run::Mapped(extent.after(block - first)),
            _ => {
                Run::Hole(self.map.range(block..).next().map_or(END, |(first, _)| *first).saturating_sub(block).max(1))
            }
        }
    }

    pub fn written(&self, block: u64) -> Option<Extent> {
        match self.find(block) {
            Run::Mapped(extent) if extent.is_written => Some(extent),
            _ => None,
        }
    }

    /// Where `block` would lie if the file were in one piece.
    pub fn goal(&self, block: u64) -> Option<u64> {
        self.before(block).map(|(first, extent)| extent.physical + (block - first))
    }

    fn set(&mut self, first: u64, extent: Option<Extent>) {
        let old = match extent {
            Some(extent) => self.map.insert(first, extent),
            None => self.map.remove(&first),
        };
        self.data_blocks = self.data_blocks + extent.map_or(0, |it| it.length) - old.map_or(0, |it| it.length);
        self.touched.push(first);
    }

    fn split_at(&mut self, block: u64) {
        if let Some((first, extent)) = self.before(block).filter(|(first, extent)| block < first + extent.length) {
            self.set(first, Some(Extent { length: block - first, ..extent }));
            self.set(block, Some(extent.after(block - first)));
        }
    }

    fn merge_at(&mut self, block: u64) {
        if let Some(((first, left), right)) = self.before(block).zip(self.map.get(&block).copied())
            && (first + left.length, left.blocks().end, left.is_written) == (block, right.physical, right.is_written)
            && left.length + right.length <= LONGEST
        {
            self.set(block, None);
            self.set(first, Some(Extent { length: left.length + right.length, ..left }));
        }
    }

    /// Unmaps the file's `blocks`, and returns where they were.
    pub fn remove(&mut self, blocks: Range<u64>) -> Vec<Extent> {
        self.split_at(blocks.start);
        self.split_at(blocks.end);
        let removed: Vec<_> = self.map.range(blocks).map(|(first, extent)| (*first, *extent)).collect();
        removed.into_iter().inspect(|(first, _)| self.set(*first, None)).map(|(_, extent)| extent).collect()
    }

    /// Fills a hole, or changes what is mapped there already.
    pub fn insert(&mut self, first: u64, extent: Extent) {
        self.remove(first..first + extent.length);
        self.set(first, Some(extent));
        self.merge_at(first + extent.length);
        self.merge_at(first);
    }

    /// Brings the tree up to date.
    pub fn write(&mut self, disk: &mut Disk, seed: u32, root: &mut [u8]) -> Result<()> {
        let mut touched = mem::take(&mut self.touched);
        if self.map.len() <= IN_ROOT {
            let blocks = mem::take(&mut self.leaves).into_values().chain(self.branches.drain(..));
            blocks.for_each(|block| disk.free(block..block + 1));
            encode(root, 0, self.map.iter().map(leaf_entry));
            return Ok(());
        }
        let mut has_changed = self.leaves.is_empty();
        if has_changed {
            self.leaves.insert(0, disk.allocate_for_tree()?);
        }
        // A leaf holds the extents up to the next leaf's key, and the first also those before its own.
        let first_leaf = self.leaves.first_key_value().map_or(0, |(key, _)| *key);
        touched
            .iter_mut()
            .for_each(|key| *key = self.leaves.range(..=*key).next_back().map_or(first_leaf, |(key, _)| *key));
        touched.sort_unstable();
        touched.dedup();
        for key in touched {
            has_changed |= self.write_leaf(disk, seed, key, if key == first_leaf { 0 } else { key })?;
        }
        if has_changed { self.write_branches(disk, seed, root) } else { Ok(()) }
    }

    /// Writes the extents from `start` to the next leaf, in as many leaves as they need. True if the keys have changed.
    fn write_leaf(&mut self, disk: &mut Disk, seed: u32, key: u64, start: u64) -> Result<bool> {
        let next = self.leaves.range(key + 1..).next().map(|(key, _)| *key);
        let entries: Vec<_> = self.map.range(start..next.unwrap_or(END)).collect();
        // A file that grows at its end fills its leaves. Elsewhere, a split leaves room in both halves.
        let each = if next.is_some() && entries.len() > IN_BLOCK { entries.len().div_ceil(2) } else { IN_BLOCK };
        let mut own = self.leaves.remove(&key);
        for part in entries.chunks(each.min(IN_BLOCK)) {
            let block = own.take().map_or_else(|| disk.allocate_for_tree(), Ok)?;
            write_block(disk, seed, block, 0, part.iter().copied().map(leaf_entry));
            self.leaves.insert(*part[0].0, block);
        }
        own.into_iter().for_each(|block| disk.free(block..block + 1));
        Ok(entries.len() > IN_BLOCK || entries.first().is_none_or(|(first, _)| **first != key))
    }

    fn write_branches(&mut self, disk: &mut Disk, seed: u32, root: &mut [u8]) -> Result<()> {
        let mut spare = mem::take(&mut self.branches).into_iter();
        let (mut level, mut depth): (Vec<_>, _) = (self.leaves.iter().map(|(key, block)| (*key, *block)).collect(), 1);
        while level.len() > IN_ROOT {
            for children in mem::take(&mut level).chunks(IN_BLOCK) {
                let block = spare.next().map_or_else(|| disk.allocate_for_tree(), Ok)?;
                write_block(disk, seed, block, depth, children.iter().map(index_entry));
                self.branches.push(block);
                level.push((children[0].0, block));
            }
            depth += 1;
        }
        spare.for_each(|block| disk.free(block..block + 1));
        encode(root, depth, level.iter().map(index_entry));
        Ok(())
    }
}

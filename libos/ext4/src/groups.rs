//! Block groups: which blocks and inodes are free.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;
use core::mem;
use core::ops::Range;

use libos_dirty::{Entry, Table};
use zerocopy::IntoBytes;

use crate::cache::{Cache, WriteMode};
use crate::layout::{DESCRIPTOR_SIZE, Descriptor, INODE_SIZE, Superblock, checksum, get, join, put};
use crate::unsaved::Unsaved;
use crate::{BLOCK, BLOCK_BYTES, Block, Error, Ino, Result, index, low16, low32};

/// Indexes into a descriptor's pairs.
const BLOCKS: usize = 0;
const INODES: usize = 1;
/// A bitmap with its flag has never been written, and must be worked out.
pub const UNINITIALIZED: [u16; 2] = [2, 1];
pub const DESCRIPTORS: usize = BLOCK / DESCRIPTOR_SIZE;
pub const INODES_IN_BLOCK: u64 = (BLOCK / INODE_SIZE) as u64;
/// A shorter run of free blocks isn't worth a request to give it back to the host.
const SHORTEST_DISCARD: u64 = 16;
/// Fewer freed blocks than this wait for more. A database that deletes a file in each transaction soon needs them again.
const FEWEST_DISCARDED: u64 = 256;

/// A group has at most 32768 of anything, so the high halves of its counts are zero.
struct Group {
    descriptor: Descriptor,
    verified: [bool; 2],
    changed: [bool; 2],
    listed: Option<Entry>,
}

impl Group {
    fn bitmap(&self, which: usize) -> u64 {
        join(self.descriptor.low.bitmaps[which], self.descriptor.high.bitmaps[which])
    }

    fn inode_table(&self) -> u64 {
        join(self.descriptor.low.inode_table, self.descriptor.high.inode_table)
    }

    fn free(&self, which: usize) -> u64 {
        self.descriptor.low.free[which].into()
    }

    /// All that changes between commits; see [`Groups::restore`].
    fn counts(&self) -> [u16; 8] {
        let Descriptor { low, flags, unused_inodes_low, .. } = self.descriptor;
        let [blocks_changed, inodes_changed] = self.changed.map(u16::from);
        [
            low.free[BLOCKS],
            low.free[INODES],
            low.directories,
            flags,
            unused_inodes_low,
            blocks_changed,
            inodes_changed,
            0,
        ]
    }
}

pub struct Groups {
    groups: Vec<Group>,
    changed: BTreeSet<usize>,
    /// Those that the dirty table may be wrong about.
    touched: Vec<usize>,
    /// Those with blocks that have been freed, and still have their room on the host.
    undiscarded: BTreeSet<usize>,
    /// Since the last discard: the bits between which each group's were freed, and how many there were in all.
    recently_freed: BTreeMap<usize, Range<u64>>,
    recently_freed_blocks: u64,
    /// How many have a bitmap of blocks.
    pub in_use: usize,
    seed: u32,
    pub blocks: u64,
    pub inodes: u32,
    per_group: [u64; 2],
    /// The blocks at the start of a group that has a copy of the superblock.
    header_blocks: u64,
    first_inode: Ino,
    free: [u64; 2],
    /// Until the commit that frees them, a crash would give these back to their old owners.
    freed: Vec<(Range<u64>, Entry)>,
    pub freed_blocks: u64,
    /// Where the search for a new run starts.
    next_goal: u64,
    /// Free blocks that have room on the host, for a call that can no longer fail when it finds that it needs one.
    reserved: Vec<u64>,
}

fn is_set(bitmap: &[u8], bit: u64) -> bool {
    bitmap[index(bit / 8)] & 1 << (bit % 8) != 0
}

/// Returns how many bits changed.
fn assign(bitmap: &mut [u8], bits: Range<u64>, value: bool) -> u64 {
    let (mut changed, mut bit) = (0, bits.start);
    while bit < bits.end {
        let (byte, count) = (&mut bitmap[index(bit / 8)], (8 - bit % 8).min(bits.end - bit));
        let wrong = if value { !*byte } else { *byte } & (u8::MAX >> (8 - count)) << (bit % 8);
        *byte ^= wrong;
        (changed, bit) = (changed + u64::from(wrong.count_ones()), bit + count);
    }
    changed
}

fn first_clear(bitmap: &Block, bits: Range<u64>) -> Option<u64> {
    let is_full = |word: &u64| get::<u64>(bitmap, index(word * 8)) == u64::MAX;
    let words = (bits.start / 64..bits.end.div_ceil(64)).filter(|word| !is_full(word));
    words.flat_map(|word| word * 64..word * 64 + 64).find(|bit| bits.contains(bit) && !is_set(bitmap, *bit))
}

pub fn has_superblock(group: u64) -> bool {
    group == 0 || group % 2 == 1 && [3_u64, 5, 7].iter().any(|base| base.pow(group.ilog(*base)) == group)
}

pub fn descriptor_checksum(seed: u32, number: usize, descriptor: &Descriptor) -> u16 {
    let mut descriptor = descriptor.clone();
    descriptor.checksum = 0;
    low16(checksum(seed, &[&low32(number as u64).to_le_bytes(), descriptor.as_bytes()]))
}

impl Groups {
    pub fn read(superblock: &Superblock, cache: &mut Cache) -> Result<Self> {
        let count = index(superblock.groups());
        let mut it = Self {
            groups: Vec::new(),
            changed: BTreeSet::new(),
            touched: Vec::new(),
            undiscarded: BTreeSet::new(),
            recently_freed: BTreeMap::new(),
            recently_freed_blocks: 0,
            in_use: 0,
            seed: superblock.seed(),
            blocks: superblock.blocks(),
            inodes: superblock.inodes,
            per_group: [superblock.blocks_per_group.into(), superblock.inodes_per_group.into()],
            header_blocks: 1 + count.div_ceil(DESCRIPTORS) as u64 + u64::from(superblock.reserved_descriptor_blocks),
            first_inode: superblock.first_inode.max(1),
            free: [0; 2],
            freed: Vec::new(),
            freed_blocks: 0,
            next_goal: 0,
            reserved: Vec::new(),
        };
        for number in 0..count {
            let descriptor = get(cache.get(1 + (number / DESCRIPTORS) as u64)?, number % DESCRIPTORS * DESCRIPTOR_SIZE);
            let group = Group { descriptor, verified: [false; 2], changed: [false; 2], listed: None };
            if group.descriptor.checksum != descriptor_checksum(it.seed, number, &group.descriptor)
                || !it.tables(&group).iter().all(|blocks| it.contains(blocks))
                || [BLOCKS, INODES].into_iter().any(|which| group.free(which) > it.per_group[which])
            {
                return Err(Error::Damaged("group descriptors"));
            }
            it.free = [BLOCKS, INODES].map(|which| it.free[which] + group.free(which));
            it.in_use += usize::from(group.descriptor.flags & UNINITIALIZED[BLOCKS] == 0);
            it.groups.push(group);
        }
        Ok(it)
    }

    fn tables(&self, group: &Group) -> [Range<u64>; 3] {
        let inode_table = (group.inode_table(), self.per_group[INODES].div_ceil(INODES_IN_BLOCK));
        [(group.bitmap(BLOCKS), 1), (group.bitmap(INODES), 1), inode_table]
            .map(|(at, count)| at..at.saturating_add(count))
    }

    /// Whether a file may have these blocks.
    pub fn contains(&self, blocks: &Range<u64>) -> bool {
        blocks.start >= self.header_blocks && blocks.end <= self.blocks
    }

    pub fn free_blocks(&self) -> u64 {
        self.free[BLOCKS]
    }

    pub fn free_inodes(&self) -> u64 {
        self.free[INODES]
    }

    pub fn descriptor_blocks(&self) -> usize {
        self.groups.len().div_ceil(DESCRIPTORS)
    }

    fn size(&self, number: usize, which: usize) -> u64 {
        let before = number as u64 * self.per_group[which];
        self.per_group[which].min([self.blocks, self.inodes.into()][which] - before)
    }

    fn bitmap_checksum(&self, bitmap: &Block, which: usize) -> (u16, u16) {
        let sum = checksum(self.seed, &[&bitmap[..index(self.per_group[which] / 8)]]);
        (low16(sum), low16(sum >> 16))
    }

    fn bitmap<'a>(&mut self, cache: &'a mut Cache, number: usize, which: usize) -> Result<&'a Block> {
        let group = &self.groups[number];
        let (block, descriptor) = (group.bitmap(which), &group.descriptor);
        if descriptor.flags & UNINITIALIZED[which] != 0 {
            cache.take_room_for(block)?;
            self.in_use += usize::from(which == BLOCKS);
            self.initialize(cache.replace_with_zeroes(block, WriteMode::Metadata), number, which);
            self.groups[number].descriptor.flags &= !UNINITIALIZED[which];
            self.account(number, which, |free| free);
        } else if !group.verified[which]
            && self.bitmap_checksum(cache.get(block)?, which)
                != (descriptor.bitmap_checksums_low[which], descriptor.bitmap_checksums_high[which])
        {
            return Err(Error::Damaged("bitmaps"));
        }
        self.groups[number].verified[which] = true;
        cache.get(block)
    }

    fn initialize(&self, bitmap: &mut Block, number: usize, which: usize) {
        let size = self.size(number, which);
        assign(bitmap, size..8 * BLOCK_BYTES, true);
        if which == BLOCKS {
            let first = number as u64 * self.per_group[BLOCKS];
            let header = has_superblock(number as u64).then_some(first..first + self.header_blocks);
            let all = self.groups.iter().flat_map(|group| self.tables(group)).chain(header);
            all.filter(|used| used.start < first + size && used.end > first).for_each(|used| {
                assign(bitmap, used.start.saturating_sub(first)..(used.end - first).min(size), true);
            });
        }
    }

    fn account(&mut self, number: usize, which: usize, change: impl Fn(u64) -> u64) {
        let group = &mut self.groups[number];
        let free = low16(low32(change(group.free(which))));
        self.free[which] = self.free[which] - group.free(which) + u64::from(free);
        group.descriptor.low.free[which] = free;
        group.changed[which] = true;
        self.changed.insert(number);
        if self.touched.last() != Some(&number) {
            self.touched.push(number);
        }
    }

    /// Brings the dirty table up to date.
    pub fn list(&mut self, table: &Table) {
        for number in self.touched.drain(..) {
            let group = &mut self.groups[number];
            group.listed = Some(table.add(Unsaved::Group { number: number as u64, counts: group.counts() }.encode()));
        }
    }

    /// Takes a group's counts from a dead guest's table, unless they make no sense.
    pub fn restore(&mut self, number: usize, counts: [u16; 8]) -> Option<()> {
        let [free_blocks, free_inodes, directories, flags, unused_inodes, blocks_changed, inodes_changed, _] = counts;
        let descriptor = &mut self.groups.get_mut(number)?.descriptor;
        (descriptor.low.directories, descriptor.flags, descriptor.unused_inodes_low) =
            (directories, flags, unused_inodes);
        for (which, free, changed) in [(BLOCKS, free_blocks, blocks_changed), (INODES, free_inodes, inodes_changed)] {
            if u64::from(free) > self.per_group[which] {
                return None;
            }
            if changed != 0 {
                self.account(number, which, |_| free.into());
                // The bitmap is newer than its checksum.
                self.groups[number].verified[which] = true;
            }
        }
        Some(())
    }

    fn mark(&mut self, cache: &mut Cache, number: usize, which: usize, bits: Range<u64>, used: bool) -> Result<()> {
        self.bitmap(cache, number, which)?;
        let (group, count) = (&self.groups[number], bits.end - bits.start);
        if used {
            cache.take_room_for(group.bitmap(which))?;
        }
        let bytes = index(bits.start / 8)..index(bits.end.div_ceil(8));
        let part = cache.change_part(group.bitmap(which), bytes, WriteMode::Metadata)?;
        let changed = assign(part, bits.start % 8..bits.start % 8 + count, used);
        let most = if used { group.free(which) } else { self.per_group[which] - group.free(which) };
        if changed != count || count > most {
            return Err(Error::Damaged("bitmaps"));
        }
        self.account(number, which, |free| if used { free - count } else { free + count });
        Ok(())
    }

    /// Takes up to `most` blocks from `start`, for as long as they are free.
    fn take_at(&mut self, cache: &mut Cache, start: u64, most: u64) -> Result<Range<u64>> {
        let (number, first) = (index(start / self.per_group[BLOCKS]), start % self.per_group[BLOCKS]);
        if start >= self.blocks || self.groups[number].free(BLOCKS) == 0 {
            return Ok(start..start);
        }
        let most = self.reserved.iter().filter_map(|block| block.checked_sub(start)).fold(most, u64::min);
        let end = self.size(number, BLOCKS).min(first + most);
        let bitmap = self.bitmap(cache, number, BLOCKS)?;
        let count = (first..end).take_while(|bit| !is_set(bitmap, *bit)).count() as u64;
        if count > 0 {
            cache.take_room(start..start + count, 0)?;
            self.mark(cache, number, BLOCKS, first..first + count, true)?;
        }
        Ok(start..start + count)
    }

    /// The first free block or inode from `start`, going round.
    fn search(&mut self, cache: &mut Cache, which: usize, start: u64) -> Result<u64> {
        let (count, per_group) = (self.groups.len(), self.per_group[which]);
        for step in 0..=count {
            let number = (index(start / per_group) + step) % count;
            let reserved = if which == INODES && number == 0 { u64::from(self.first_inode - 1) } else { 0 };
            let bits = reserved.max(if step == 0 { start % per_group } else { 0 })..self.size(number, which);
            if self.groups[number].free(which) > 0
                && let Some(bit) = first_clear(self.bitmap(cache, number, which)?, bits)
            {
                return Ok(number as u64 * per_group + bit);
            }
        }
        Err(if self.free[which] == 0 { Error::NoSpace } else { Error::Damaged("bitmaps") })
    }

    /// The block at which a new run would start. It and its bitmap have room on the host.
    pub fn prepare_next(&mut self, cache: &mut Cache) -> Result<u64> {
        let mut start = self.next_goal;
        for _ in 0..=self.reserved.len() {
            let block = self.search(cache, BLOCKS, start)?;
            if !self.reserved.contains(&block) {
                cache.take_room_for(self.groups[index(block / self.per_group[BLOCKS])].bitmap(BLOCKS))?;
                return cache.take_room_for(block).map(|()| block);
            }
            start = (block + 1) % self.blocks;
        }
        Err(Error::NoSpace)
    }

    /// Makes sure that [`Self::allocate_reserved`] has this many blocks to give.
    pub fn reserve(&mut self, cache: &mut Cache, count: usize) -> Result<()> {
        while self.reserved.len() < count {
            let block = self.prepare_next(cache)?;
            self.reserved.push(block);
        }
        Ok(())
    }

    pub fn allocate_reserved(&mut self, cache: &mut Cache) -> Result<u64> {
        // Half way through a change, `NoSpace` would leave it half done.
        let block = self.reserve(cache, 1).ok().and_then(|()| self.reserved.pop()).ok_or(Error::Device)?;
        self.take_at(cache, block, 1).map(|blocks| blocks.start)
    }

    /// Takes 1 to `most` blocks, from `goal` if that is free. Otherwise the next search starts `room` blocks after them,
    /// so that files which grow at the same time don't take turns.
    pub fn allocate(&mut self, cache: &mut Cache, goal: Option<u64>, most: u64, room: u64) -> Result<Range<u64>> {
        match goal.map(|goal| self.take_at(cache, goal, most)) {
            // Blocks that were freed may have room on a host that has no more.
            None | Some(Err(Error::NoSpace)) => {}
            Some(Ok(blocks)) if blocks.is_empty() => {}
            Some(result) => return result,
        }
        let start = self.prepare_next(cache)?;
        let blocks = self.take_at(cache, start, most)?;
        self.next_goal = (blocks.end + room) % self.blocks;
        Ok(blocks)
    }

    /// For a new file system: takes the first `count` free blocks without taking room for them, and gives the last group
    /// its bitmap, as `e2fsck` demands.
    pub fn allocate_journal(&mut self, cache: &mut Cache, mut count: u64) -> Result<Vec<Range<u64>>> {
        self.bitmap(cache, self.groups.len() - 1, BLOCKS)?;
        let mut runs = Vec::new();
        while count > 0 {
            let start = self.search(cache, BLOCKS, 0)?;
            let (number, first) = (index(start / self.per_group[BLOCKS]), start % self.per_group[BLOCKS]);
            let length = count.min(self.groups[number].free(BLOCKS));
            self.mark(cache, number, BLOCKS, first..first + length, true)?;
            runs.push(start..start + length);
            count -= length;
        }
        Ok(runs)
    }

    pub fn free(&mut self, cache: &mut Cache, blocks: Range<u64>) {
        cache.forget(blocks.clone());
        self.freed_blocks += blocks.end - blocks.start;
        let entry = cache.queue.table.add(Unsaved::Freed { start: blocks.start, end: blocks.end }.encode());
        self.freed.push((blocks, entry));
    }

    /// Whether [`Self::discard_freed`] has anything to do.
    pub fn has_freed(&self) -> bool {
        !self.undiscarded.is_empty()
    }

    /// Gives all free blocks back to the host, in the groups where some were freed. The journal must be empty.
    pub fn discard_freed(&mut self, cache: &mut Cache) -> Result<()> {
        self.recently_freed = mem::take(&mut self.undiscarded).into_iter().map(|it| (it, 0..8 * BLOCK_BYTES)).collect();
        self.discard_recently_freed(cache)
    }

    pub fn has_freed_much(&self) -> bool {
        self.recently_freed_blocks >= FEWEST_DISCARDED
    }

    /// Gives back to the host what commits have freed and is still free.
    pub fn discard_recently_freed(&mut self, cache: &mut Cache) -> Result<()> {
        self.reserved.clear();
        self.recently_freed_blocks = 0;
        for (number, span) in mem::take(&mut self.recently_freed) {
            // Beside it may lie runs that were too short on their own.
            let first = number as u64 * self.per_group[BLOCKS];
            let limit = self.size(number, BLOCKS).min(span.end + SHORTEST_DISCARD);
            let (mut bitmap, mut end) =
                (*self.bitmap(cache, number, BLOCKS)?, span.start.saturating_sub(SHORTEST_DISCARD));
            // A checkpoint or a replay will write these, and needs their room.
            for block in cache.unplaced(first..first + limit) {
                assign(&mut bitmap, block - first..block - first + 1, true);
            }
            while let Some(start) = first_clear(&bitmap, end..limit) {
                end = (start..limit).find(|bit| is_set(&bitmap, *bit)).unwrap_or(limit);
                if end - start >= SHORTEST_DISCARD {
                    cache.discard(first + start..first + end);
                }
            }
        }
        Ok(())
    }

    /// The block and the offset in it.
    pub fn locate_inode(&self, ino: Ino) -> Result<(u64, usize)> {
        let slot = u64::from(ino.wrapping_sub(1));
        let group = self.groups.get(index(slot / self.per_group[INODES])).ok_or(Error::Damaged("inode numbers"))?;
        let slot = slot % self.per_group[INODES];
        Ok((group.inode_table() + slot / INODES_IN_BLOCK, index(slot % INODES_IN_BLOCK) * INODE_SIZE))
    }

    /// Always the lowest of a group: the table above the highest that was ever used holds junk, and `e2fsck` skips it.
    pub fn allocate_inode(&mut self, cache: &mut Cache, is_directory: bool) -> Result<Ino> {
        let found = self.search(cache, INODES, 0)?;
        let (number, slot) = (index(found / self.per_group[INODES]), found % self.per_group[INODES]);
        // `e2fsck` wants a group with inodes to have both bitmaps.
        self.bitmap(cache, number, BLOCKS)?;
        let (ino, above) = (low32(found + 1), low16(low32(self.per_group[INODES] - slot - 1)));
        let (block, offset) = self.locate_inode(ino)?;
        cache.take_room_for(block)?;
        self.mark(cache, number, INODES, slot..slot + 1, true)?;
        let descriptor = &mut self.groups[number].descriptor;
        descriptor.low.directories = descriptor.low.directories.saturating_add(is_directory.into());
        if above < descriptor.unused_inodes_low {
            descriptor.unused_inodes_low = above;
            if offset == 0 {
                cache.replace_with_zeroes(block, WriteMode::Metadata);
            }
        }
        Ok(ino)
    }

    pub fn free_inode(&mut self, cache: &mut Cache, ino: Ino, is_directory: bool) -> Result<()> {
        let (number, slot) =
            (index(u64::from(ino - 1) / self.per_group[INODES]), u64::from(ino - 1) % self.per_group[INODES]);
        let descriptor = &mut self.groups[number].descriptor;
        descriptor.low.directories = descriptor.low.directories.saturating_sub(is_directory.into());
        self.mark(cache, number, INODES, slot..slot + 1, false)
    }

    /// Brings the bitmaps and descriptors up to date, just before a commit.
    pub fn prepare_commit(&mut self, cache: &mut Cache) -> Result<()> {
        for (mut blocks, _) in mem::take(&mut self.freed) {
            // Using low blocks again keeps the host's sparse file small.
            self.next_goal = self.next_goal.min(blocks.start);
            while !blocks.is_empty() {
                let (number, first) = (blocks.start / self.per_group[BLOCKS], blocks.start % self.per_group[BLOCKS]);
                let count = (blocks.end - blocks.start).min(self.per_group[BLOCKS] - first);
                self.mark(cache, index(number), BLOCKS, first..first + count, false)?;
                self.undiscarded.insert(index(number));
                let span = self.recently_freed.entry(index(number)).or_insert(first..first);
                *span = span.start.min(first)..span.end.max(first + count);
                blocks.start += count;
            }
        }
        self.recently_freed_blocks += mem::take(&mut self.freed_blocks);
        self.touched.clear();
        for number in mem::take(&mut self.changed) {
            self.groups[number].listed = None;
            for which in [BLOCKS, INODES] {
                if mem::take(&mut self.groups[number].changed[which]) {
                    let sum = self.bitmap_checksum(cache.get(self.groups[number].bitmap(which))?, which);
                    let descriptor = &mut self.groups[number].descriptor;
                    (descriptor.bitmap_checksums_low[which], descriptor.bitmap_checksums_high[which]) = sum;
                }
            }
            let descriptor = &mut self.groups[number].descriptor;
            descriptor.checksum = descriptor_checksum(self.seed, number, descriptor);
            let block = cache.change(1 + (number / DESCRIPTORS) as u64, WriteMode::Metadata)?;
            put(block, number % DESCRIPTORS * DESCRIPTOR_SIZE, descriptor);
        }
        Ok(())
    }
}

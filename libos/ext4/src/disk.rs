//! What every inode shares: the cache, the allocator and the superblock.

use alloc::vec::Vec;
use core::ops::Range;

use crate::cache::{Cache, Dirt};
use crate::groups::Groups;
use crate::layout::{NEEDS_RECOVERY, Superblock, split};
use crate::{Error, Ino, Result, Time, low32};

/// Kept for extent trees, so that a write to reserved room, or a hole, needn't fail on a full volume.
const RESERVE: u64 = 32;

pub struct Disk {
    pub cache: Cache,
    pub groups: Groups,
    pub superblock: Superblock,
    pub seed: u32,
    /// Inodes without links that are still in use. Each names the one before it, and the superblock the last.
    pub orphans: Vec<Ino>,
}

impl Disk {
    pub fn open(mut cache: Cache) -> Result<Self> {
        let capacity = cache.queue.host.capacity();
        let superblock = Superblock::read(cache.get(0)?, capacity)?;
        let groups = Groups::read(&superblock, &mut cache)?;
        Ok(Self { cache, groups, seed: superblock.seed(), superblock, orphans: Vec::new() })
    }

    pub fn now(&self) -> Time {
        self.cache.queue.host.now()
    }

    pub fn available(&self) -> u64 {
        self.groups.free_blocks().saturating_sub(RESERVE)
    }

    /// Blocks for the contents of a file, directory or link; see [`Groups::allocate`].
    pub fn allocate(&mut self, goal: Option<u64>, most: u64, room: u64) -> Result<Range<u64>> {
        match most.min(self.available()) {
            0 => Err(Error::NoSpace),
            most => self.groups.allocate(&mut self.cache, goal, most, room),
        }
    }

    /// One change of an extent tree takes at most a block for each level.
    pub fn ensure_room_for_tree(&self) -> Result<()> {
        if self.groups.free_blocks() < 6 { Err(Error::NoSpace) } else { Ok(()) }
    }

    pub fn allocate_for_tree(&mut self) -> Result<u64> {
        Ok(self.groups.allocate(&mut self.cache, None, 1, 0)?.start)
    }

    pub fn free(&mut self, blocks: Range<u64>) {
        self.groups.free(&mut self.cache, blocks);
    }

    /// Puts what is kept outside the cache into it, just before a commit.
    pub fn settle(&mut self) -> Result<()> {
        self.groups.settle(&mut self.cache)?;
        let last_orphan = self.orphans.last().copied().unwrap_or(0);
        let now = (split(self.groups.free_blocks()), low32(self.groups.free_inodes()), last_orphan);
        let it = &mut self.superblock;
        if now != ((it.free_blocks_low, it.free_blocks_high), it.free_inodes, it.last_orphan) {
            ((it.free_blocks_low, it.free_blocks_high), it.free_inodes, it.last_orphan) = now;
            it.incompatible |= NEEDS_RECOVERY;
            it.write(self.cache.change(0, Dirt::Metadata)?);
        }
        Ok(())
    }
}

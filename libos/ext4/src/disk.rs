//! What every inode shares: the cache, the allocator and the superblock.

use core::ops::Range;

use libos_dirty::Entry;

use crate::cache::{Cache, WriteMode};
use crate::groups::Groups;
use crate::layout::{EXTENDED, NEEDS_RECOVERY, Superblock, split};
use crate::orphans::Orphans;
use crate::unsaved::Unsaved;
use crate::{Error, Ino, Result, Time, low32};

/// Kept for extent trees, so that a write to reserved room, or a hole, needn't fail on a full volume.
const RESERVE: u64 = 32;

pub struct Disk {
    pub cache: Cache,
    pub groups: Groups,
    pub superblock: Superblock,
    pub seed: u32,
    pub orphans: Orphans,
    /// The last of them as the dirty table has it, unless that is the superblock's.
    listed_orphan: Option<(Ino, Entry)>,
}

impl Disk {
    pub fn open(mut cache: Cache) -> Result<Self> {
        let capacity = cache.queue.host.capacity();
        let superblock = Superblock::read(cache.get(0)?, capacity)?;
        let groups = Groups::read(&superblock, &mut cache)?;
        Ok(Self {
            cache,
            groups,
            seed: superblock.seed(),
            superblock,
            orphans: Orphans::default(),
            listed_orphan: None,
        })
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
            most => {
                self.ensure_room_for_tree()?;
                self.groups.allocate(&mut self.cache, goal, most, room)
            }
        }
    }

    /// After this, allocating a new file's first block can't fail for want of room.
    pub fn ensure_room_for_block(&mut self) -> Result<()> {
        if self.available() == 0 {
            return Err(Error::NoSpace);
        }
        self.ensure_room_for_tree()?;
        self.groups.prepare_next(&mut self.cache).map(drop)
    }

    /// One change of an extent tree takes at most a block for each level.
    pub fn ensure_room_for_tree(&mut self) -> Result<()> {
        self.groups.reserve(&mut self.cache, 6)
    }

    pub fn allocate_for_tree(&mut self) -> Result<u64> {
        self.groups.allocate_reserved(&mut self.cache)
    }

    pub fn free(&mut self, blocks: Range<u64>) {
        self.groups.free(&mut self.cache, blocks);
    }

    /// The most blocks that one call, and the preparation of the commit after it, add to a transaction. Freeing a file may change the
    /// bitmap and the descriptor of every group in use.
    pub fn most_changed_at_once(&self) -> usize {
        64 + self.groups.in_use + self.groups.in_use.min(self.groups.descriptor_blocks())
    }

    /// A call has ended: its changes will survive the guest.
    pub fn publish(&mut self) {
        let table = &self.cache.queue.table;
        self.groups.list(table);
        let last = self.orphans.last;
        if last != self.listed_orphan.as_ref().map_or(self.superblock.last_orphan, |(listed, _)| *listed) {
            self.listed_orphan = Some((last, table.add(Unsaved::LastOrphan(last).encode())));
        }
        self.cache.publish();
    }

    /// Puts what is kept outside the cache into it, just before a commit.
    pub fn prepare_commit(&mut self) -> Result<()> {
        self.groups.prepare_commit(&mut self.cache)?;
        self.listed_orphan = None;
        let now = (split(self.groups.free_blocks()), low32(self.groups.free_inodes()), self.orphans.last);
        let it = &mut self.superblock;
        if now != ((it.free_blocks_low, it.free_blocks_high), it.free_inodes, it.last_orphan)
            || it.compatible & EXTENDED == 0
        {
            ((it.free_blocks_low, it.free_blocks_high), it.free_inodes, it.last_orphan) = now;
            it.incompatible |= NEEDS_RECOVERY;
            // Any commit may bring the first extended attribute, and a flusher can't tell.
            it.compatible |= EXTENDED;
            it.write(self.cache.change(0, WriteMode::Metadata)?);
        }
        Ok(())
    }
}

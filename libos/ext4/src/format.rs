//! Makes a new file system. It writes the groups' descriptors, which take 4 KiB for each 8 GiB, and eight other blocks.
//!
//! Every group starts with its two bitmaps and its inode table, none of which is written before it is used. Nor are the
//! copies of the superblock, which `e2fsck` needs only when the first is damaged.

use core::ops::{Range, RangeInclusive};

use zerocopy::FromZeros;

use crate::cache::{Cache, WriteMode};
use crate::disk::Disk;
use crate::extents::Extent;
use crate::groups::{DESCRIPTORS, INODES_IN_BLOCK, UNINITIALIZED, descriptor_checksum, has_superblock};
use crate::inode::{NewNode, Node, kind};
use crate::layout::{DESCRIPTOR_SIZE, Descriptor, JOURNAL_INODE, NEEDS_RECOVERY, Superblock, put};
use crate::names::{Name, Tree};
use crate::{BLOCK, BLOCK_BYTES, Error, Ino, ROOT, Result, index, log, low16, low32};

const GROUP_BLOCKS: u64 = 8 * BLOCK_BYTES;
/// In blocks. Beyond 8 TiB, the journal would need more extents than its inode holds.
const SIZES: RangeInclusive<u64> = 4096..=1 << 31;
const FIRST_INODE: Ino = 11;

pub struct NewVolume {
    /// Random.
    pub uuid: [u8; 16],
    /// The root directory's.
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
}

/// In blocks.
struct Geometry {
    blocks: u64,
    inode_table: u64,
}

impl Geometry {
    /// With an inode for each block, only empty files can use up the inodes first.
    fn of(blocks: u64) -> Self {
        let it = Self { blocks, inode_table: blocks.min(GROUP_BLOCKS) / INODES_IN_BLOCK };
        let last = it.groups() - 1;
        let is_too_short = it.size(last) <= it.overhead(last);
        Self { blocks: if is_too_short { last * GROUP_BLOCKS } else { blocks }, ..it }
    }

    fn groups(&self) -> u64 {
        self.blocks.div_ceil(GROUP_BLOCKS)
    }

    fn size(&self, group: u64) -> u64 {
        GROUP_BLOCKS.min(self.blocks - group * GROUP_BLOCKS)
    }

    /// The superblock and the descriptors.
    fn header(&self) -> u64 {
        1 + self.groups().div_ceil(DESCRIPTORS as u64)
    }

    fn overhead(&self, group: u64) -> u64 {
        2 + self.inode_table + if has_superblock(group) { self.header() } else { 0 }
    }

    fn inodes_per_group(&self) -> u32 {
        low32(self.inode_table * INODES_IN_BLOCK)
    }

    /// One transaction may hold every group's bitmap and descriptor.
    fn journal(&self) -> u64 {
        (self.blocks / 16).clamp(1024, 4096 + self.groups() * 3 / 2)
    }

    fn descriptor(&self, group: u64) -> Descriptor {
        let (overhead, inodes, mut it) =
            (self.overhead(group), low16(self.inodes_per_group()), Descriptor::new_zeroed());
        it.low.inode_table = low32(group * GROUP_BLOCKS + overhead - self.inode_table);
        it.low.bitmaps = [it.low.inode_table - 2, it.low.inode_table - 1];
        it.low.free = [low16(low32(self.size(group) - overhead)), inodes];
        (it.flags, it.unused_inodes_low) = (UNINITIALIZED[0] | UNINITIALIZED[1], inodes);
        it
    }
}

/// Leaves every write queued, the superblock's last. Until the queue advances, neither the disk nor a flusher has any.
pub fn format(mut cache: Cache, new: &NewVolume) -> Result<Disk> {
    let geometry = match cache.queue.host.capacity() / BLOCK_BYTES {
        blocks if SIZES.contains(&blocks) => Geometry::of(blocks),
        _ => return Err(Error::Unsupported("a size that is not between 16 MiB and 8 TiB")),
    };
    write_empty_groups(&mut cache, &geometry, new.uuid)?;
    let mut disk = Disk::open(cache)?;
    create_reserved_inodes(&mut disk, &geometry, new)?;
    let mut tree = Tree::new(disk);
    let lost_and_found = NewNode { mode: kind::DIRECTORY << 12 | 0o700, ..NewNode::default() };
    tree.create(Some(Name { directory: ROOT, name: b"lost+found" }), &lost_and_found)?;

    let mut disk = tree.disk;
    disk.prepare_commit()?;
    disk.cache.forget(0..1);
    disk.cache.write_back_all();
    disk.cache.queue.flush();
    let mut block = [0; BLOCK];
    disk.superblock.first_inode = FIRST_INODE;
    disk.superblock.incompatible &= !NEEDS_RECOVERY;
    disk.superblock.write(&mut block);
    disk.cache.write_through(0, &block);
    Ok(disk)
}

fn write_empty_groups(cache: &mut Cache, geometry: &Geometry, uuid: [u8; 16]) -> Result<()> {
    let mut superblock = Superblock::new(uuid, geometry.blocks, low32(GROUP_BLOCKS), geometry.inodes_per_group());
    let (seed, mut groups) = (superblock.seed(), 0..geometry.groups());
    cache.take_room(0..geometry.header(), 0)?;
    superblock.write(cache.replace_with_zeroes(0, WriteMode::Metadata));
    for block in 1..geometry.header() {
        let bytes = cache.replace_with_zeroes(block, WriteMode::Metadata);
        for (place, group) in bytes.chunks_mut(DESCRIPTOR_SIZE).zip(&mut groups) {
            let mut descriptor = geometry.descriptor(group);
            descriptor.checksum = descriptor_checksum(seed, index(group), &descriptor);
            put(place, 0, &descriptor);
        }
    }
    Ok(())
}

/// Inodes are handed out in order.
fn create_reserved_inodes(disk: &mut Disk, geometry: &Geometry, new: &NewVolume) -> Result<()> {
    let journal = disk.groups.allocate_journal(&mut disk.cache, geometry.journal())?;
    (1..FIRST_INODE).try_for_each(|ino| match ino {
        ROOT => create_root(disk, new),
        JOURNAL_INODE => create_journal(disk, &journal, new),
        _ => disk.groups.allocate_inode(&mut disk.cache, false).map(drop),
    })
}

fn create_root(disk: &mut Disk, &NewVolume { permissions, uid, gid, .. }: &NewVolume) -> Result<()> {
    let mode = kind::DIRECTORY << 12 | permissions & 0o7777;
    let mut root = Node::create(disk, &NewNode { mode, uid, gid, ..NewNode::default() })?;
    root.raw.links = 2;
    [&b"."[..], b".."].into_iter().try_for_each(|name| root.add(disk, name, (ROOT, kind::DIRECTORY)))
}

fn create_journal(disk: &mut Disk, runs: &[Range<u64>], new: &NewVolume) -> Result<()> {
    let mut node = Node::create(disk, &NewNode { mode: kind::FILE << 12 | 0o600, ..NewNode::default() })?;
    node.raw.links = 1;
    let mut length = 0;
    for run in runs {
        node.extents.insert(length, Extent { physical: run.start, length: run.end - run.start, is_written: true });
        length += run.end - run.start;
    }
    node.set_size(length * BLOCK_BYTES);
    node.write_extents(disk)?;
    disk.superblock.copy_journal_inode(&node.raw);
    disk.cache.take_room_for(runs[0].start)?;
    let first_block = disk.cache.replace_with_zeroes(runs[0].start, WriteMode::Metadata);
    put(first_block, 0, &log::Superblock::new(new.uuid, low32(length)));
    node.write_changed(disk)
}

//! An inode in memory. Each change is written to its cached block at once, so it can be dropped at any time.

use alloc::vec::Vec;
use core::ops::Range;

use zerocopy::{FromZeros, IntoBytes};

use crate::cache::WriteMode;
use crate::directory::Index;
use crate::disk::Disk;
use crate::extents::{self, Extents};
use crate::layout::{EXTRA_SIZE, INODE_SIZE, RawInode, checksum, get, join, put, split};
use crate::{BLOCK_BYTES, Error, Ino, Result, Time, extended, index, low16, low32};

const HUGE_FILE: u32 = 0x4_0000;
const HAS_EXTENTS: u32 = 0x8_0000;
const SECTORS_IN_BLOCK: u64 = BLOCK_BYTES / 512;

/// The top four bits of a mode.
pub mod kind {
    pub const CHARACTER_DEVICE: u16 = 2;
    pub const DIRECTORY: u16 = 4;
    pub const BLOCK_DEVICE: u16 = 6;
    pub const FILE: u16 = 8;
    pub const LINK: u16 = 10;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attributes {
    /// As `st_mode`.
    pub mode: u16,
    pub links: u16,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    /// In units of 512 bytes.
    pub sectors: u64,
    /// As the low half of `st_rdev`.
    pub device: u32,
    pub accessed: Time,
    pub modified: Time,
    pub changed: Time,
    pub created: Time,
    /// The caller gives it a meaning. A new inode has 0.
    pub tag: u32,
}

impl Attributes {
    pub fn is_whiteout(&self) -> bool {
        self.mode >> 12 == kind::CHARACTER_DEVICE && self.device == 0
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Change {
    pub permissions: Option<u16>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub accessed: Option<Time>,
    pub modified: Option<Time>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct NewNode<'a> {
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub device: u32,
    /// For a symbolic link.
    pub target: &'a [u8],
}

impl NewNode<'_> {
    /// In a union's upper half, it hides the lower half's file of the same name.
    pub const WHITEOUT: Self = Self { mode: kind::CHARACTER_DEVICE << 12, uid: 0, gid: 0, device: 0, target: b"" };

    pub(crate) fn needs_block(&self) -> bool {
        self.mode >> 12 == kind::DIRECTORY || self.target.len() >= size_of_val(&RawInode::new_zeroed().body)
    }
}

pub struct Node {
    pub ino: Ino,
    pub raw: RawInode,
    /// What the checksums of its blocks start from.
    pub seed: u32,
    pub extents: Extents,
    /// For a directory, once it has been searched.
    pub index: Option<Index>,
    pub referenced: bool,
}

/// Two bits of `extra` count on from 2038, to 2446.
fn decode_time(seconds: i32, extra: u32) -> Time {
    Time { seconds: i64::from(seconds) + (i64::from(extra & 3) << 32), nanoseconds: (extra >> 2).min(999_999_999) }
}

fn encode_time(time: Time) -> (i32, u32) {
    let seconds = time.seconds.clamp(i32::MIN.into(), i64::from(i32::MAX) + (3 << 32));
    let low = low32(seconds.cast_unsigned()).cast_signed();
    (low, low32((seconds - i64::from(low)).cast_unsigned() >> 32) | time.nanoseconds << 2)
}

impl Node {
    fn of(disk: &Disk, ino: Ino, raw: RawInode) -> Self {
        let seed = checksum(disk.seed, &[&ino.to_le_bytes(), &raw.generation.to_le_bytes()]);
        Self { ino, raw, seed, extents: Extents::default(), index: None, referenced: true }
    }

    pub fn read(disk: &mut Disk, ino: Ino) -> Result<Self> {
        let (block, offset) = disk.groups.locate_inode(ino)?;
        let raw: RawInode = get(disk.cache.get(block)?, offset);
        let stored = (raw.checksum_low, raw.checksum_high);
        let mut it = Self::of(disk, ino, raw);
        if it.raw.extra_size < 24 || stored != it.checksum() || it.size() > extents::END * BLOCK_BYTES {
            return Err(Error::Damaged("inodes"));
        }
        if it.raw.flags & HAS_EXTENTS != 0 {
            it.extents = Extents::read(disk, it.seed, &it.raw.body)?;
        } else if matches!(it.kind(), kind::FILE | kind::DIRECTORY) {
            return Err(Error::Unsupported("a file without extents"));
        }
        Ok(it)
    }

    /// It has no links yet. The caller has seen to it that there is a block, if it needs one.
    pub fn create(disk: &mut Disk, new: &NewNode) -> Result<Self> {
        let (now, mut raw) = (disk.now(), RawInode::new_zeroed());
        (raw.mode, raw.extra_size, raw.generation) = (new.mode, EXTRA_SIZE, now.nanoseconds);
        (raw.created, raw.created_extra) = encode_time(now);
        let ino = disk.groups.allocate_inode(&mut disk.cache, new.mode >> 12 == kind::DIRECTORY)?;
        let mut it = Self::of(disk, ino, raw);
        it.apply(&Change {
            uid: Some(new.uid),
            gid: Some(new.gid),
            accessed: Some(now),
            modified: Some(now),
            permissions: None,
        });
        it.set_size(new.target.len() as u64);
        match it.kind() {
            // A small number has an older place.
            kind::CHARACTER_DEVICE | kind::BLOCK_DEVICE => {
                put(&mut it.raw.body, if new.device >> 16 == 0 { 0 } else { 4 }, &new.device)
            }
            kind::LINK if !new.needs_block() => put(&mut it.raw.body, 0, new.target),
            kind::FILE | kind::DIRECTORY | kind::LINK => {
                it.raw.flags = HAS_EXTENTS;
                it.write_extents(disk)?;
            }
            _ => {}
        }
        if it.kind() == kind::LINK && new.needs_block() {
            let block = it.allocate(disk, 0, 1, true)?.physical;
            put(disk.cache.replace_with_zeroes(block, WriteMode::Metadata), 0, new.target);
        }
        Ok(it)
    }

    fn checksum(&mut self) -> (u16, u16) {
        (self.raw.checksum_low, self.raw.checksum_high) = (0, 0);
        let sum = checksum(self.seed, &[self.raw.as_bytes()]);
        (low16(sum), low16(sum >> 16))
    }

    pub fn write(&mut self, disk: &mut Disk, mode: WriteMode) -> Result<()> {
        (self.raw.checksum_low, self.raw.checksum_high) = self.checksum();
        let (block, offset) = disk.groups.locate_inode(self.ino)?;
        put(disk.cache.change_part(block, offset..offset + INODE_SIZE, mode)?, 0, &self.raw);
        Ok(())
    }

    /// Writes it after a change to its attributes.
    pub fn write_changed(&mut self, disk: &mut Disk) -> Result<()> {
        (self.raw.changed, self.raw.changed_extra) = encode_time(disk.now());
        self.write(disk, WriteMode::Metadata)
    }

    /// Writes it after a change to its contents.
    pub fn write_modified(&mut self, disk: &mut Disk, mode: WriteMode) -> Result<()> {
        let now = encode_time(disk.now());
        ((self.raw.changed, self.raw.changed_extra), (self.raw.modified, self.raw.modified_extra)) = (now, now);
        self.write(disk, mode)
    }

    /// Writes it after a change to nothing but its times.
    pub fn write_times(&mut self, disk: &mut Disk, changed: Option<Time>) -> Result<()> {
        let raw = &mut self.raw;
        (raw.changed, raw.changed_extra) = changed.map_or((raw.changed, raw.changed_extra), encode_time);
        self.write(disk, WriteMode::Times)
    }

    pub fn kind(&self) -> u16 {
        self.raw.mode >> 12
    }

    pub fn is_directory(&self) -> bool {
        self.kind() == kind::DIRECTORY
    }

    pub fn size(&self) -> u64 {
        join(self.raw.size_low, self.raw.size_high)
    }

    pub fn set_size(&mut self, size: u64) {
        (self.raw.size_low, self.raw.size_high) = split(size);
    }

    pub fn attribute_block(&self) -> Option<u64> {
        Some(join(self.raw.attribute_block_low, self.raw.attribute_block_high)).filter(|block| *block != 0)
    }

    pub fn set_attribute_block(&mut self, block: Option<u64>) {
        let (low, high) = split(block.unwrap_or(0));
        (self.raw.attribute_block_low, self.raw.attribute_block_high) = (low, low16(high));
        self.count_sectors();
    }

    fn count_sectors(&mut self) {
        let (low, high) = split(self.sectors());
        (self.raw.sectors_low, self.raw.sectors_high) = (low, low16(high));
        self.raw.flags &= !HUGE_FILE;
    }

    fn sectors(&self) -> u64 {
        (self.extents.blocks() + u64::from(self.attribute_block().is_some())) * SECTORS_IN_BLOCK
    }

    pub fn attributes(&self) -> Attributes {
        let raw = &self.raw;
        let is_device = matches!(self.kind(), kind::CHARACTER_DEVICE | kind::BLOCK_DEVICE);
        Attributes {
            mode: raw.mode,
            links: raw.links,
            uid: u32::from(raw.uid_low) | u32::from(raw.uid_high) << 16,
            gid: u32::from(raw.gid_low) | u32::from(raw.gid_high) << 16,
            size: self.size(),
            sectors: self.sectors(),
            device: get::<[u32; 2]>(&raw.body, 0).into_iter().find(|number| is_device && *number != 0).unwrap_or(0),
            accessed: decode_time(raw.accessed, raw.accessed_extra),
            modified: decode_time(raw.modified, raw.modified_extra),
            changed: decode_time(raw.changed, raw.changed_extra),
            created: decode_time(raw.created, raw.created_extra),
            tag: raw.version,
        }
    }

    pub fn apply(&mut self, change: &Change) {
        let raw = &mut self.raw;
        let halves = |id: u32| (low16(id), low16(id >> 16));
        raw.mode = change.permissions.map_or(raw.mode, |permissions| raw.mode & !0o7777 | permissions & 0o7777);
        (raw.uid_low, raw.uid_high) = change.uid.map_or((raw.uid_low, raw.uid_high), halves);
        (raw.gid_low, raw.gid_high) = change.gid.map_or((raw.gid_low, raw.gid_high), halves);
        (raw.accessed, raw.accessed_extra) = change.accessed.map_or((raw.accessed, raw.accessed_extra), encode_time);
        (raw.modified, raw.modified_extra) = change.modified.map_or((raw.modified, raw.modified_extra), encode_time);
    }

    pub fn target(&self, disk: &mut Disk) -> Result<Vec<u8>> {
        let bytes = match self.extents.written(0) {
            Some(extent) => &disk.cache.get(extent.physical)?[..],
            None => &self.raw.body,
        };
        bytes.get(..index(self.size())).map(Vec::from).ok_or(Error::Damaged("symbolic links"))
    }

    /// The caller then writes the inode.
    pub fn write_extents(&mut self, disk: &mut Disk) -> Result<()> {
        self.extents.write(disk, self.seed, &mut self.raw.body)?;
        self.count_sectors();
        Ok(())
    }

    /// Fills the start of a hole, with up to `most` blocks.
    pub fn allocate(&mut self, disk: &mut Disk, first: u64, most: u64, is_written: bool) -> Result<extents::Extent> {
        const MOST_ROOM: u64 = 8192;
        let most = most.min(extents::LONGEST);
        let blocks = disk.allocate(self.extents.goal(first), most, self.extents.blocks().min(MOST_ROOM))?;
        let extent = extents::Extent { physical: blocks.start, length: blocks.end - blocks.start, is_written };
        self.extents.insert(first, extent);
        self.write_extents(disk).map(|()| extent)
    }

    pub fn free_blocks(&mut self, disk: &mut Disk, blocks: Range<u64>) -> Result<()> {
        let removed = self.extents.remove(blocks);
        removed.iter().for_each(|extent| disk.free(extent.blocks()));
        if removed.is_empty() { Ok(()) } else { self.write_extents(disk) }
    }

    pub fn destroy(mut self, disk: &mut Disk) -> Result<()> {
        self.free_blocks(disk, 0..extents::END)?;
        if let Some(block) = self.attribute_block() {
            extended::release_block(disk, block)?;
        }
        let (block, offset) = disk.groups.locate_inode(self.ino)?;
        disk.cache.change_part(block, offset..offset + INODE_SIZE, WriteMode::Metadata)?.fill(0);
        disk.groups.free_inode(&mut disk.cache, self.ino, self.is_directory())
    }
}

//! The structures on the disk, as Linux's `Documentation/filesystems/ext4` gives them. They are little-endian, as we are.

use core::arch::x86_64::{_mm_crc32_u8, _mm_crc32_u64};

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::{BLOCK, Error, Ino, Result, low16, low32};

pub const SUPERBLOCK_AT: usize = 1024;
pub const INODE_SIZE: usize = size_of::<RawInode>();
pub const DESCRIPTOR_SIZE: usize = size_of::<Descriptor>();

/// The journal may hold transactions that are not yet in place.
pub const NEEDS_RECOVERY: u32 = 0x4;
const CHECKSUM_SEED: u32 = 0x2000;
const HAS_JOURNAL: u32 = 0x4;
/// Inodes may have extended attributes.
pub const EXTENDED: u32 = 0x8;
/// The features that we need, and those that we allow: `filetype`, `extent` and `64bit`; and `flex_bg`.
const INCOMPATIBLE: (u32, u32) = (0xc2, 0x200 | NEEDS_RECOVERY | CHECKSUM_SEED);
/// `sparse_super`, `large_file`, `huge_file` and `metadata_csum`; and `dir_nlink` and `extra_isize`.
const READ_ONLY_COMPATIBLE: (u32, u32) = (0x40b, 0x60);
const MAGIC: u16 = 0xef53;
pub const JOURNAL_INODE: Ino = 8;
/// How many bytes of a new inode's second half are fields.
pub const EXTRA_SIZE: u16 = 32;

/// Continues a CRC-32C, without the inversions at either end.
pub fn checksum(seed: u32, parts: &[&[u8]]) -> u32 {
    // SAFETY: the tender needs `wrfsbase`, and every processor with that has SSE 4.2.
    parts.iter().fold(seed, |sum, part| unsafe { crc32c(sum, part) })
}

/// Each change of an inode or a directory needs one, and a table in memory takes several times as long.
#[target_feature(enable = "sse4.2")]
fn crc32c(seed: u32, bytes: &[u8]) -> u32 {
    let (words, rest) = bytes.as_chunks();
    let sum = words.iter().fold(seed.into(), |sum, word| _mm_crc32_u64(sum, u64::from_le_bytes(*word)));
    rest.iter().fold(low32(sum), |sum, byte| _mm_crc32_u8(sum, *byte))
}

/// The structure at `offset`, which the caller knows to be in range.
pub fn get<T: FromBytes>(bytes: &[u8], offset: usize) -> T {
    T::read_from_bytes(&bytes[offset..offset + size_of::<T>()]).unwrap_or_else(|_| unreachable!())
}

pub fn put<T: IntoBytes + Immutable + ?Sized>(bytes: &mut [u8], offset: usize, value: &T) {
    bytes[offset..offset + size_of_val(value)].copy_from_slice(value.as_bytes());
}

pub fn join(low: u32, high: impl Into<u64>) -> u64 {
    u64::from(low) | high.into() << 32
}

pub fn split(value: u64) -> (u32, u32) {
    (low32(value), low32(value >> 32))
}

#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Superblock {
    pub inodes: u32,
    blocks_low: u32,
    _reserved_blocks: u32,
    pub free_blocks_low: u32,
    pub free_inodes: u32,
    first_data_block: u32,
    log_block_size: u32,
    log_cluster_size: u32,
    pub blocks_per_group: u32,
    clusters_per_group: u32,
    pub inodes_per_group: u32,
    _at_0x2c: [u8; 0xa],
    most_mounts: u16,
    magic: u16,
    state: u16,
    on_error: u16,
    _at_0x3e: [u8; 0xe],
    revision: u32,
    _at_0x50: u32,
    pub first_inode: u32,
    inode_size: u16,
    _group: u16,
    pub compatible: u32,
    pub incompatible: u32,
    read_only_compatible: u32,
    uuid: [u8; 16],
    _at_0x78: [u8; 0x56],
    pub reserved_descriptor_blocks: u16,
    _journal_uuid: [u8; 16],
    pub journal_inode: u32,
    _journal_device: u32,
    pub last_orphan: u32,
    _at_0xec: [u8; 0x11],
    has_journal_copy: u8,
    descriptor_size: u16,
    _at_0x100: [u8; 0xc],
    /// The journal's inode's `body`, and the high and low halves of its size.
    journal_copy: [u8; 68],
    blocks_high: u32,
    _reserved_blocks_high: u32,
    pub free_blocks_high: u32,
    /// The least that an inode has, and what a new one gets.
    extra_sizes: [u16; 2],
    _at_0x160: [u8; 0x15],
    checksum_kind: u8,
    _at_0x176: [u8; 0xfa],
    checksum_seed: u32,
    _at_0x274: [u8; 0x188],
    checksum: u32,
}

impl Superblock {
    /// Its counts of what is free are still zero, and no inode is reserved yet.
    pub fn new(uuid: [u8; 16], blocks: u64, blocks_per_group: u32, inodes_per_group: u32) -> Self {
        const CLEAN: u16 = 1;
        const REMOUNT_READ_ONLY: u16 = 2;
        const CRC32C: u8 = 1;
        let (blocks_low, blocks_high) = split(blocks);
        Self {
            inodes: low32(blocks.div_ceil(blocks_per_group.into())) * inodes_per_group,
            blocks_low,
            log_block_size: 2,
            log_cluster_size: 2,
            blocks_per_group,
            clusters_per_group: blocks_per_group,
            inodes_per_group,
            most_mounts: u16::MAX,
            magic: MAGIC,
            state: CLEAN,
            on_error: REMOUNT_READ_ONLY,
            revision: 1,
            first_inode: 1,
            inode_size: low16(low32(INODE_SIZE as u64)),
            compatible: HAS_JOURNAL | EXTENDED,
            incompatible: INCOMPATIBLE.0,
            read_only_compatible: READ_ONLY_COMPATIBLE.0 | READ_ONLY_COMPATIBLE.1,
            uuid,
            journal_inode: JOURNAL_INODE,
            descriptor_size: low16(low32(DESCRIPTOR_SIZE as u64)),
            blocks_high,
            extra_sizes: [EXTRA_SIZE; 2],
            checksum_kind: CRC32C,
            ..Self::new_zeroed()
        }
    }

    /// `e2fsck` wants it, to find the journal when its inode is damaged.
    pub fn copy_journal_inode(&mut self, inode: &RawInode) {
        put(&mut self.journal_copy, 0, &inode.body);
        put(&mut self.journal_copy, inode.body.len(), &[inode.size_high, inode.size_low]);
        self.has_journal_copy = 1;
    }

    pub fn read(block: &[u8], capacity: u64) -> Result<Self> {
        const SPARSE_SUPER2: u32 = 0x200;
        const HAS_ERRORS: u16 = 2;
        let suits = |features: u32, (required, optional): (u32, u32)| features & !optional == required;
        let it: Self = get(block, SUPERBLOCK_AT);
        let per_group = 8..=low32(8 * BLOCK as u64);
        if it.magic != MAGIC {
            Err(Error::Unsupported("no ext4 file system"))
        } else if it.log_block_size != 2 || usize::from(it.inode_size) != INODE_SIZE {
            Err(Error::Unsupported("blocks of other than 4096 bytes, or inodes of other than 256"))
        } else if it.compatible & (HAS_JOURNAL | SPARSE_SUPER2) != HAS_JOURNAL
            || it.journal_inode == 0
            || !suits(it.incompatible, INCOMPATIBLE)
            || !suits(it.read_only_compatible, READ_ONLY_COMPATIBLE)
            || usize::from(it.descriptor_size) != DESCRIPTOR_SIZE
        {
            Err(Error::Unsupported("other features than ext4's usual ones"))
        } else if it.checksum != it.sum()
            || it.state & HAS_ERRORS != 0
            || it.first_data_block != 0
            || ![it.blocks_per_group, it.inodes_per_group].iter().all(|n| per_group.contains(n) && n % 8 == 0)
            || it.groups().checked_mul(it.inodes_per_group.into()) != Some(it.inodes.into())
            || it.inodes < it.first_inode.max(1)
        {
            Err(Error::Damaged("superblock"))
        } else if it.blocks() > capacity / BLOCK as u64 {
            Err(Error::Damaged("end, which lies beyond the disk's"))
        } else if it.groups() > 4096 + capacity / (32 << 20) {
            // Each takes memory. The usual size is 128 MiB.
            Err(Error::Unsupported("too many block groups for its size"))
        } else {
            Ok(it)
        }
    }

    fn sum(&self) -> u32 {
        checksum(!0, &[&self.as_bytes()[..size_of::<Self>() - 4]])
    }

    pub fn write(&mut self, block: &mut [u8]) {
        self.checksum = self.sum();
        put(block, SUPERBLOCK_AT, self);
    }

    pub fn blocks(&self) -> u64 {
        join(self.blocks_low, self.blocks_high)
    }

    pub fn groups(&self) -> u64 {
        self.blocks().div_ceil(self.blocks_per_group.into())
    }

    /// What every other checksum starts from.
    pub fn seed(&self) -> u32 {
        if self.incompatible & CHECKSUM_SEED != 0 { self.checksum_seed } else { checksum(!0, &[&self.uuid]) }
    }
}

/// A block group's descriptor. Each number's low half is in the first `Half`, and its high half in the second.
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Descriptor {
    pub low: Half,
    pub flags: u16,
    _exclude_bitmap_low: u32,
    pub bitmap_checksums_low: [u16; 2],
    pub unused_inodes_low: u16,
    pub checksum: u16,
    pub high: Half,
    pub unused_inodes_high: u16,
    _exclude_bitmap_high: u32,
    pub bitmap_checksums_high: [u16; 2],
    _reserved: u32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed(2))]
pub struct Half {
    /// Of blocks, and of inodes; so too the checksums and `free`.
    pub bitmaps: [u32; 2],
    pub inode_table: u32,
    pub free: [u16; 2],
    pub directories: u16,
}

#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RawInode {
    pub mode: u16,
    pub uid_low: u16,
    pub size_low: u32,
    pub accessed: i32,
    pub changed: i32,
    pub modified: i32,
    /// For an orphan: the next one.
    pub deleted: u32,
    pub gid_low: u16,
    pub links: u16,
    pub sectors_low: u32,
    pub flags: u32,
    /// Linux counts changes here. We keep the caller's tag.
    pub version: u32,
    /// The root of the extent tree, a short link's target, or a device's number.
    pub body: [u8; 60],
    pub generation: u32,
    pub attribute_block_low: u32,
    pub size_high: u32,
    _fragment: u32,
    pub sectors_high: u16,
    pub attribute_block_high: u16,
    pub uid_high: u16,
    pub gid_high: u16,
    pub checksum_low: u16,
    _reserved: u16,
    pub extra_size: u16,
    pub checksum_high: u16,
    pub changed_extra: u32,
    pub modified_extra: u32,
    pub accessed_extra: u32,
    pub created: i32,
    pub created_extra: u32,
    _rest: [u8; 104],
}

const _: () = assert!(size_of::<Superblock>() == 1024 && DESCRIPTOR_SIZE == 64 && INODE_SIZE == 256);

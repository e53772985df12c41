//! Reads an uncompressed EROFS image in place, without allocating. The image may be hostile: every offset is checked.

#![no_std]
#![forbid(unsafe_code)]

mod directory;
mod extended;
mod inode;

use core::fmt;

pub use directory::Entry;
pub use extended::Extended;
pub use inode::{Data, Inode};

/// The only block size that is read. It is the page size, so that file data can be mapped.
pub const BLOCK: usize = 4096;

const SUPERBLOCK: usize = 1024;
const MAGIC: u32 = 0xe0f5_e1e2;
/// Padding of compressed data, which `mkfs.erofs` may announce without using it, and long prefixes of attribute names.
const HARMLESS_FEATURES: u32 = 0x01 | 0x40;
/// Files' data may lie on further devices, whose blocks are numbered on from the image's own.
const DEVICE_TABLE: u32 = 0x08;
const DEVICE_SLOT: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    NotErofs,
    Truncated,
    Unsupported,
    Corrupt,
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::NotErofs => "is not an EROFS image",
            Self::Truncated => "is cut short",
            Self::Unsupported => "is compressed, chunked or not in 4 KiB blocks",
            Self::Corrupt => "is corrupt",
        })
    }
}

impl core::error::Error for Error {}

pub type Result<T> = core::result::Result<T, Error>;

#[derive(Clone, Copy)]
pub struct Image<'a> {
    bytes: &'a [u8],
    root: u64,
    inode_area: usize,
    extended_area: usize,
    inodes: u64,
    /// Compact inodes count their time from this.
    built: (i64, u32),
}

impl<'a> Image<'a> {
    /// The bytes of any further devices follow the image's own, where its table of devices puts them.
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let header = Fields(slice(bytes, SUPERBLOCK, 128).map_err(|_| Error::NotErofs)?);
        if header.u32(0)? != MAGIC {
            return Err(Error::NotErofs);
        }
        if header.u8(12)? != 12 || header.u32(80)? & !(HARMLESS_FEATURES | DEVICE_TABLE) != 0 {
            return Err(Error::Unsupported);
        }
        let mut end = header.block(36)?;
        for device in 0..if header.u32(80)? & DEVICE_TABLE != 0 { header.u16(86)?.into() } else { 0 } {
            let slot = Fields(slice(bytes, (usize::from(header.u16(88)?) + device) * DEVICE_SLOT, DEVICE_SLOT)?);
            end = end.max(slot.block(68)? + slot.block(64)?);
        }
        let image = Self {
            bytes: bytes.get(..end).ok_or(Error::Truncated)?,
            root: header.u16(14)?.into(),
            inode_area: header.block(40)?,
            extended_area: header.block(44)?,
            inodes: header.u64(16)?,
            built: (header.u64(24)?.cast_signed(), header.u32(32)?),
        };
        if !image.inode(image.root)?.is_directory() {
            return Err(Error::Corrupt);
        }
        Ok(image)
    }

    /// The number of the root directory's inode.
    pub fn root(&self) -> u64 {
        self.root
    }

    pub fn inode_count(&self) -> u64 {
        self.inodes
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }
}

fn slice(bytes: &[u8], start: usize, length: usize) -> Result<&[u8]> {
    bytes.get(start..).and_then(|rest| rest.get(..length)).ok_or(Error::Corrupt)
}

/// Little-endian fields, by offset.
#[derive(Clone, Copy)]
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn array<const N: usize>(self, offset: usize) -> Result<[u8; N]> {
        self.0.get(offset..).and_then(<[u8]>::first_chunk).copied().ok_or(Error::Corrupt)
    }

    fn u8(self, offset: usize) -> Result<u8> {
        self.array(offset).map(u8::from_le_bytes)
    }

    fn u16(self, offset: usize) -> Result<u16> {
        self.array(offset).map(u16::from_le_bytes)
    }

    fn u32(self, offset: usize) -> Result<u32> {
        self.array(offset).map(u32::from_le_bytes)
    }

    fn u64(self, offset: usize) -> Result<u64> {
        self.array(offset).map(u64::from_le_bytes)
    }

    /// A block number or count, in bytes.
    fn block(self, offset: usize) -> Result<usize> {
        Ok(self.u32(offset)? as usize * BLOCK)
    }
}

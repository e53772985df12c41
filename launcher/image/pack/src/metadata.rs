//! EROFS's records, as Linux's `fs/erofs/erofs_fs.h` defines them. Every inode has the extended form.

use std::io;

use crate::error::fit;
use crate::{Attributes, BLOCK, Content, Node};

pub const INODE: usize = 64;
/// An inode's number is its place, in these.
pub const SLOT: usize = 32;
/// The table of devices starts after the superblock, and each has this many bytes of it.
pub const DEVICE_TABLE: usize = 1024 + DEVICE_SLOT;
pub const DEVICE_SLOT: usize = 128;
const ENTRY: usize = 12;
const NAME_SPACES: [(u8, &[u8]); 5] = [
    (1, b"user."),
    (2, b"system.posix_acl_access"),
    (3, b"system.posix_acl_default"),
    (4, b"trusted."),
    (6, b"security."),
];

impl Content {
    /// Its bits in a mode, and its number in a folder's entry.
    pub(crate) fn kind(&self) -> (u16, u8) {
        match self {
            Self::File(_) => (0o100_000, 1),
            Self::Folder(_) => (0o040_000, 2),
            Self::CharacterDevice(..) => (0o020_000, 3),
            Self::BlockDevice(..) => (0o060_000, 4),
            Self::Pipe => (0o010_000, 5),
            Self::Link(_) => (0o120_000, 7),
        }
    }
}

pub fn superblock(root: u16, inodes: u64, blocks: u32, inode_area: u32) -> Vec<u8> {
    const MAGIC: u32 = 0xe0f5_e1e2;
    let mut bytes = vec![0; 1024];
    bytes.extend([&MAGIC.to_le_bytes()[..], &[0; 8], &[12, 0], &root.to_le_bytes(), &inodes.to_le_bytes()].concat());
    bytes.extend([&[0; 12][..], &blocks.to_le_bytes(), &inode_area.to_le_bytes()].concat());
    bytes
}

/// Completes a superblock. Each device comes with its tag, and the first and the count of the blocks that it holds.
pub fn add_devices(superblock: &mut Vec<u8>, devices: &[(&str, u32, u32)]) -> io::Result<()> {
    const HAS_DEVICE_TABLE: u32 = 8;
    let [count, first_slot] =
        [devices.len(), DEVICE_TABLE / DEVICE_SLOT].map(|it| fit::<u16, _>(it, "a list of layers"));
    superblock.resize(1024 + 80, 0);
    superblock.extend([&HAS_DEVICE_TABLE.to_le_bytes()[..], &[0; 2], &count?.to_le_bytes()].concat());
    superblock.extend(first_slot?.to_le_bytes());
    for (index, (tag, first, blocks)) in devices.iter().enumerate() {
        let slot = DEVICE_TABLE + index * DEVICE_SLOT;
        superblock.resize(slot, 0);
        superblock.extend(tag.bytes());
        superblock.resize(slot + 64, 0);
        superblock.extend([blocks.to_le_bytes(), first.to_le_bytes()].concat());
    }
    Ok(())
}

/// What follows the inode.
pub fn extended(attributes: &Attributes) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for (name, value) in &attributes.extended {
        let space = NAME_SPACES.iter().find_map(|(index, prefix)| Some((*index, name.strip_prefix(*prefix)?)));
        let Some((index, rest)) = space.filter(|(_, rest)| !rest.starts_with(b"overlay.")) else { continue };
        let size: u16 = fit(value.len(), "an extended attribute")?;
        bytes.resize(bytes.len().max(12), 0);
        bytes.extend([&[fit(rest.len(), "an attribute's name")?, index], &size.to_le_bytes(), rest, value].concat());
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    Ok(bytes)
}

pub struct Inode<'a> {
    pub node: &'a Node,
    pub serial: u32,
    pub links: u32,
    pub size: u64,
    /// `None` if the data follows the inode and its attributes.
    pub block: Option<u32>,
    pub extended: &'a [u8],
}

impl Inode<'_> {
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        const PLAIN: u16 = 1;
        const INLINE: u16 = 1 | 2 << 1;
        let Node { attributes, content } = self.node;
        let words: u16 = fit(self.extended.len().saturating_sub(8) / 4, "a file's set of extended attributes")?;
        let mode = content.kind().0 | attributes.permissions & 0o7777;
        let place = match *content {
            Content::CharacterDevice(major, minor) | Content::BlockDevice(major, minor) => {
                minor & 0xff | (major & 0xfff) << 8 | (minor & !0xff) << 12
            }
            _ => self.block.unwrap_or(0),
        };
        let format = if self.block.is_some() { PLAIN } else { INLINE };
        let mut bytes = [format, words, mode, 0].map(u16::to_le_bytes).concat();
        bytes.extend(self.size.to_le_bytes());
        bytes.extend([place, self.serial, attributes.user, attributes.group].map(u32::to_le_bytes).concat());
        bytes.extend(attributes.modified.0.to_le_bytes());
        bytes.extend([attributes.modified.1, self.links, 0, 0, 0, 0].map(u32::to_le_bytes).concat());
        bytes.extend(self.extended);
        Ok(bytes)
    }
}

/// A folder's data, from each entry's name, inode and kind. Its length depends on the names alone.
pub fn listing(mut entries: Vec<(&[u8], u64, u8)>) -> io::Result<Vec<u8>> {
    entries.sort_unstable();
    let (mut bytes, mut rest) = (Vec::new(), &entries[..]);
    while !rest.is_empty() {
        let mut used = 0;
        let fitting = rest.iter().take_while(|(name, ..)| {
            used += ENTRY + name.len();
            used <= BLOCK
        });
        let block;
        (block, rest) = rest.split_at(fitting.count().max(1));
        bytes.resize(bytes.len().next_multiple_of(BLOCK), 0);
        let mut name_start = block.len() * ENTRY;
        for (name, inode, kind) in block {
            bytes.extend(inode.to_le_bytes());
            bytes.extend(fit::<u16, _>(name_start, "a name")?.to_le_bytes());
            bytes.extend([*kind, 0]);
            name_start += name.len();
        }
        block.iter().for_each(|(name, ..)| bytes.extend(*name));
    }
    Ok(bytes)
}

//! Extended attributes. As in Linux, they lie in the inode's spare bytes if they fit, and otherwise in one block.
//!
//! Each of the two places holds a list of entries from its start, and their values from its end.

use alloc::vec::Vec;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::cache::WriteMode;
use crate::disk::Disk;
use crate::inode::Node;
use crate::layout::{checksum, get, put};
use crate::{BLOCK, Block, Error, Result, low16, low32};

const MAGIC: u32 = 0xea02_0000;
/// Each with the number that an entry has for it. Entries with others, such as access control lists, are only kept.
const PREFIXES: [(u8, &[u8]); 3] = [(1, b"user."), (4, b"trusted."), (6, b"security.")];
const LONGEST_NAME: usize = 255;
/// The size of an inode without `extra_size`.
const OLD_INODE: usize = 128;
/// The list ends with this many zeroes.
const END: usize = 4;
const DAMAGED: Error = Error::Damaged("extended attributes");

/// A name in the `user`, `trusted` or `security` name space.
#[derive(Clone, Copy, Debug)]
pub struct ExtendedName<'a> {
    prefix: u8,
    rest: &'a [u8],
}

impl<'a> ExtendedName<'a> {
    /// `None` for another name space, a bare prefix, a NUL, or more than 255 bytes.
    pub fn new(name: &'a [u8]) -> Option<Self> {
        let (prefix, rest) = PREFIXES.iter().find_map(|(number, text)| Some((*number, name.strip_prefix(*text)?)))?;
        (name.len() <= LONGEST_NAME && !rest.is_empty() && !rest.contains(&0)).then_some(Self { prefix, rest })
    }
}

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct BlockHeader {
    magic: u32,
    /// Linux lets files with equal attributes share a block.
    references: u32,
    blocks: u32,
    hash: u32,
    checksum: u32,
    _reserved: [u32; 3],
}

/// The name follows it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Entry {
    name_length: u8,
    prefix: u8,
    value_at: u16,
    /// For a feature that we refuse.
    value_inode: u32,
    value_length: u32,
    hash: u32,
}

struct Attribute {
    prefix: u8,
    name: Vec<u8>,
    value: Vec<u8>,
}

impl Attribute {
    fn is(&self, name: ExtendedName) -> bool {
        (self.prefix, &self.name[..]) == (name.prefix, name.rest)
    }

    fn hash(&self) -> u32 {
        let of_name = self.name.iter().fold(0, |hash: u32, byte| hash.rotate_left(5) ^ u32::from(*byte));
        let word = |bytes: &[u8]| bytes.iter().rfold(0, |high, low| high << 8 | u32::from(*low));
        self.value.chunks(4).fold(of_name, |hash, bytes| hash.rotate_left(16) ^ word(bytes))
    }
}

fn entry_size(name: &[u8]) -> usize {
    (size_of::<Entry>() + name.len()).next_multiple_of(4)
}

fn fit(attributes: &[Attribute], room: usize) -> bool {
    let size = |it: &Attribute| entry_size(&it.name) + it.value.len().next_multiple_of(4);
    attributes.is_empty() || attributes.iter().map(size).sum::<usize>() + END <= room
}

/// Reads the list that starts `at`.
fn decode(bytes: &[u8], mut at: usize) -> Option<Vec<Attribute>> {
    let (mut attributes, room) = (Vec::new(), bytes.len().checked_sub(at)?);
    while bytes.get(at..at + END)? != [0; END] {
        let (entry, rest) = Entry::read_from_prefix(&bytes[at..]).ok().filter(|(it, _)| it.value_inode == 0)?;
        let name = rest.get(..entry.name_length.into())?;
        let value = bytes.get(entry.value_at.into()..)?.get(..entry.value_length as usize)?;
        attributes.push(Attribute { prefix: entry.prefix, name: name.into(), value: value.into() });
        at += entry_size(name);
    }
    // Values that overlap could not be written back.
    fit(&attributes, room).then_some(attributes)
}

/// `bytes` are zeroes, and the attributes [`fit`] from `at` on.
fn encode(bytes: &mut [u8], mut at: usize, attributes: &[Attribute]) {
    let mut end = bytes.len();
    for it @ Attribute { prefix, name, value } in attributes {
        end -= value.len().next_multiple_of(4);
        let entry = Entry {
            name_length: name.len().to_le_bytes()[0],
            prefix: *prefix,
            value_at: if value.is_empty() { 0 } else { low16(low32(end as u64)) },
            value_inode: 0,
            value_length: low32(value.len() as u64),
            hash: it.hash(),
        };
        put(bytes, at, &entry);
        put(bytes, at + size_of::<Entry>(), &name[..]);
        put(bytes, end, &value[..]);
        at += entry_size(name);
    }
}

fn block_checksum(seed: u32, block: u64, bytes: &Block) -> u32 {
    let header = BlockHeader { checksum: 0, ..get(bytes, 0) };
    checksum(seed, &[&block.to_le_bytes(), header.as_bytes(), &bytes[size_of::<BlockHeader>()..]])
}

fn put_header(seed: u32, block: u64, bytes: &mut Block, header: BlockHeader) {
    put(bytes, 0, &header);
    let checksum = block_checksum(seed, block, bytes);
    put(bytes, 0, &BlockHeader { checksum, ..header });
}

fn read_block(disk: &mut Disk, block: u64) -> Result<(BlockHeader, &Block)> {
    if !disk.groups.contains(&(block..block + 1)) {
        return Err(DAMAGED);
    }
    let bytes = disk.cache.get(block)?;
    let it: BlockHeader = get(bytes, 0);
    let is_sound = (it.magic, it.blocks, it.checksum) == (MAGIC, 1, block_checksum(disk.seed, block, bytes));
    if is_sound && it.references != 0 { Ok((it, bytes)) } else { Err(DAMAGED) }
}

/// One file fewer has this block.
pub fn release_block(disk: &mut Disk, block: u64) -> Result<()> {
    match read_block(disk, block)?.0 {
        BlockHeader { references: 1, .. } => disk.free(block..block + 1),
        header => {
            let bytes = disk.cache.change(block, WriteMode::Metadata)?;
            put_header(disk.seed, block, bytes, BlockHeader { references: header.references - 1, ..header });
        }
    }
    Ok(())
}

impl Node {
    /// The magic number, and then the list. They are too few for those if the inode's fields take all the room.
    fn spare_bytes(&mut self) -> Result<&mut [u8]> {
        let start = OLD_INODE + usize::from(self.raw.extra_size);
        self.raw.as_mut_bytes().get_mut(start..).filter(|_| start.is_multiple_of(4)).ok_or(DAMAGED)
    }

    fn extended_in_inode(&mut self) -> Result<Vec<Attribute>> {
        let list = self.spare_bytes()?.strip_prefix(MAGIC.as_bytes()).filter(|list| !list.is_empty());
        list.map_or(Ok(Vec::new()), |list| decode(list, 0).ok_or(DAMAGED))
    }

    fn extended_in_block(&self, disk: &mut Disk) -> Result<Vec<Attribute>> {
        let Some(block) = self.attribute_block() else { return Ok(Vec::new()) };
        decode(read_block(disk, block)?.1, size_of::<BlockHeader>()).ok_or(DAMAGED)
    }

    pub fn extended(&mut self, disk: &mut Disk, name: ExtendedName) -> Result<Vec<u8>> {
        let find = |all: Vec<Attribute>| all.into_iter().find(|it| it.is(name)).map(|it| it.value);
        match find(self.extended_in_inode()?) {
            Some(value) => Ok(value),
            None => find(self.extended_in_block(disk)?).ok_or(Error::NotFound),
        }
    }

    pub fn list_extended(&mut self, disk: &mut Disk) -> Result<Vec<Vec<u8>>> {
        let whole_name = |it: Attribute| {
            PREFIXES.iter().find(|(number, _)| *number == it.prefix).map(|(_, text)| [text, &it.name[..]].concat())
        };
        Ok(self.extended_in_inode()?.into_iter().chain(self.extended_in_block(disk)?).filter_map(whole_name).collect())
    }

    /// `None` removes it.
    pub fn set_extended(&mut self, disk: &mut Disk, name: ExtendedName, value: Option<&[u8]>) -> Result<()> {
        let (mut in_inode, mut in_block) = (self.extended_in_inode()?, self.extended_in_block(disk)?);
        let [was_in_inode, mut block_changes] =
            [&mut in_inode, &mut in_block].map(|all| all.extract_if(.., |it| it.is(name)).count() != 0);
        match value {
            Some(value) if value.len() > BLOCK => return Err(Error::NoSpace),
            Some(value) => {
                in_inode.push(Attribute { prefix: name.prefix, name: name.rest.into(), value: value.into() });
                if !fit(&in_inode, self.spare_bytes()?.len().saturating_sub(size_of_val(&MAGIC))) {
                    in_block.extend(in_inode.pop());
                    block_changes = true;
                }
            }
            None if was_in_inode || block_changes => {}
            None => return Err(Error::NotFound),
        }
        // It comes first, as it alone can fail for want of room.
        if block_changes {
            self.write_extended_block(disk, in_block)?;
        }
        let spare = self.spare_bytes()?;
        spare.fill(0);
        if !in_inode.is_empty() {
            put(spare, 0, &MAGIC);
            encode(&mut spare[size_of_val(&MAGIC)..], 0, &in_inode);
        }
        self.write_changed(disk)
    }

    fn write_extended_block(&mut self, disk: &mut Disk, mut attributes: Vec<Attribute>) -> Result<()> {
        if !fit(&attributes, BLOCK - size_of::<BlockHeader>()) {
            return Err(Error::NoSpace);
        }
        let old = self.attribute_block();
        let new = match old {
            _ if attributes.is_empty() => None,
            Some(block) if read_block(disk, block)?.0.references == 1 => Some(block),
            _ => Some(disk.allocate(None, 1, 0)?.start),
        };
        if let Some(block) = new {
            // Linux stops searching at the first entry that sorts after the one it wants.
            attributes.sort_by(|a, b| (a.prefix, a.name.len(), &a.name).cmp(&(b.prefix, b.name.len(), &b.name)));
            let bytes = disk.cache.replace_with_zeroes(block, WriteMode::Metadata);
            encode(bytes, size_of::<BlockHeader>(), &attributes);
            let hash = attributes.iter().fold(0, |hash: u32, it| hash.rotate_left(16) ^ it.hash());
            let header = BlockHeader { magic: MAGIC, references: 1, blocks: 1, hash, ..BlockHeader::default() };
            put_header(disk.seed, block, bytes, header);
        }
        self.set_attribute_block(new);
        old.filter(|_| old != new).map_or(Ok(()), |block| release_block(disk, block))
    }
}

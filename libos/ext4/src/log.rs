//! The journal's format, which is Linux's JBD2, big-endian.
//!
//! A transaction is descriptors, each followed by the blocks that it names, and a commit block with a checksum of them
//! all (`journal_checksum` and `journal_async_commit`). So it needs no flush before its commit block: one that was cut
//! short fails the checksum.

use alloc::rc::Rc;
use alloc::vec::Vec;

use crc::{CRC_32_MPEG_2, Crc, Table};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::layout::{get, join, put, split};
use crate::{BLOCK, BLOCK_BYTES, Block, Error, Result, low32};

const MAGIC: [u8; 4] = [0xc0, 0x3b, 0x39, 0x98];
const DESCRIPTOR: u32 = 1;
const COMMIT: u32 = 2;
const SUPERBLOCK: u32 = 4;
/// Compatible: the checksum. Incompatible: 64-bit block numbers, and the asynchronous commit.
pub const FEATURES: [U32; 3] = [U32::new(1), U32::new(2 | 4), U32::ZERO];

/// The block began with [`MAGIC`], which the journal holds as zeroes.
const ESCAPED: u16 = 1;
const SAME_UUID: u16 = 2;
const LAST_TAG: u16 = 8;
const TAGS: usize = (BLOCK - size_of::<Header>()) / size_of::<Tag>();
/// CRC-32, of four bytes.
const CHECKSUM_KIND: [u8; 4] = [1, 4, 0, 0];

static CRC: Crc<u32, Table<16>> = Crc::<u32, Table<16>>::new(&CRC_32_MPEG_2);

pub type Transaction = Vec<(u64, Rc<[u8]>)>;

#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    kind: U32,
    sequence: U32,
}

fn header(kind: u32, sequence: u32) -> Header {
    Header { magic: MAGIC, kind: kind.into(), sequence: sequence.into() }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Tag {
    low: U32,
    _checksum: U16,
    flags: U16,
    high: U32,
}

#[derive(PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Commit {
    header: Header,
    checksum_kind: [u8; 4],
    checksum: U32,
}

/// The start of the journal's first block.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Superblock {
    header: Header,
    block_size: U32,
    pub length: U32,
    first: U32,
    /// The number of the first transaction.
    pub sequence: U32,
    /// The block at which it is, or 0 if the journal is empty.
    pub start: U32,
    error: U32,
    pub features: [U32; 3],
    uuid: [u8; 16],
    users: U32,
}

impl Superblock {
    /// For an empty journal. Its first number comes from `uuid`, so that no earlier journal on the disk has it.
    pub fn new(uuid: [u8; 16], length: u32) -> Self {
        Self {
            header: header(SUPERBLOCK, 0),
            block_size: low32(BLOCK_BYTES).into(),
            length: length.into(),
            first: 1.into(),
            sequence: (get::<u32>(&uuid, 0) / 2 + 1).into(),
            start: U32::ZERO,
            error: U32::ZERO,
            features: FEATURES,
            uuid,
            users: 1.into(),
        }
    }

    pub fn read(block: &Block) -> Result<Self> {
        let it: Self = get(block, 0);
        if it.header != header(SUPERBLOCK, it.header.sequence.get())
            || it.block_size.get() as usize != BLOCK
            || it.length.get() < 1024
            || it.first != 1
            || it.error != 0
        {
            Err(Error::Damaged("journal"))
        } else if it.start != 0 && (it.start != 1 || it.features != FEATURES) {
            Err(Error::Damaged("journal, which Linux left unfinished"))
        } else {
            Ok(it)
        }
    }
}

/// How many blocks of the journal a transaction of this many takes.
pub fn length(blocks: usize) -> usize {
    blocks + blocks.div_ceil(TAGS) + 1
}

pub fn encode(sequence: u32, transaction: &Transaction) -> Rc<[u8]> {
    let mut log: Rc<[u8]> = core::iter::repeat_n(0, length(transaction.len()) * BLOCK).collect();
    let (body, commit) = Rc::make_mut(&mut log).split_at_mut((length(transaction.len()) - 1) * BLOCK);
    for (part, blocks) in body.chunks_mut((1 + TAGS) * BLOCK).zip(transaction.chunks(TAGS)) {
        let (descriptor, copies) = part.split_at_mut(BLOCK);
        put(descriptor, 0, &header(DESCRIPTOR, sequence));
        for (number, (copy, (block, bytes))) in copies.chunks_mut(BLOCK).zip(blocks).enumerate() {
            copy.copy_from_slice(bytes);
            let mut flags = SAME_UUID | if number + 1 == blocks.len() { LAST_TAG } else { 0 };
            if copy.starts_with(&MAGIC) {
                copy[..MAGIC.len()].fill(0);
                flags |= ESCAPED;
            }
            let (low, high) = split(*block);
            let tag = Tag { low: low.into(), _checksum: U16::ZERO, flags: flags.into(), high: high.into() };
            put(descriptor, size_of::<Header>() + number * size_of::<Tag>(), &tag);
        }
    }
    put(commit, 0, &commit_block(sequence, CRC.checksum(body)));
    log
}

fn commit_block(sequence: u32, checksum: u32) -> Commit {
    Commit { header: header(COMMIT, sequence), checksum_kind: CHECKSUM_KIND, checksum: checksum.into() }
}

/// Reads a transaction, unless it is missing or was cut short. `next` gives the journal's blocks until it ends.
pub fn decode(sequence: u32, mut next: impl FnMut() -> Result<Option<Block>>) -> Result<Option<Transaction>> {
    let (mut transaction, mut digest) = (Transaction::new(), CRC.digest());
    while let Some(block) = next()? {
        if get::<Header>(&block, 0) != header(DESCRIPTOR, sequence) {
            return Ok((get::<Commit>(&block, 0) == commit_block(sequence, digest.finalize())).then_some(transaction));
        }
        digest.update(&block);
        for tag in (0..TAGS).map(|number| get::<Tag>(&block, size_of::<Header>() + number * size_of::<Tag>())) {
            let Some(mut copy) = next()? else { return Ok(None) };
            digest.update(&copy);
            if tag.flags.get() & ESCAPED != 0 {
                put(&mut copy, 0, &MAGIC);
            }
            transaction.push((join(tag.low.get(), tag.high.get()), Rc::from(&copy[..])));
            if tag.flags.get() & LAST_TAG != 0 {
                break;
            }
        }
    }
    Ok(None)
}

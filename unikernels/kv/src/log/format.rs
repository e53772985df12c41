//! The bytes on the disk. Integers are little-endian; checksums are CRC-32C.

use alloc::vec::Vec;

use crc::{CRC_32_ISCSI, Crc, Table};

use super::OpenError;

const MAGIC: [u8; 8] = *b"nabla-kv";
const VERSION: u64 = 1;
static CRC: Crc<u32, Table<16>> = Crc::<u32, Table<16>>::new(&CRC_32_ISCSI);

fn take_u64(bytes: &mut &[u8]) -> Option<u64> {
    Some(u64::from_le_bytes(bytes.split_off(..8)?.try_into().ok()?))
}

fn take_u32(bytes: &mut &[u8]) -> Option<u32> {
    Some(u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?))
}

fn length_field(length: usize) -> [u8; 4] {
    u32::try_from(length).expect("requests and batches are far below 4 GiB").to_le_bytes()
}

/// Says where the log is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Superblock {
    pub sector_size: u64,
    /// Of two superblocks, the higher one counts.
    pub generation: u64,
    /// Marks this log's frames. It is random, so neither an older log nor a stored value can pass for one.
    pub epoch: u64,
    pub region_size: u64,
    /// 0 or 1.
    pub region: u64,
    /// How many frames the log began with.
    pub first_frames: u64,
}

impl Superblock {
    const CHECKED: usize = 64;

    pub fn encode(&self, sector_size: usize) -> Vec<u8> {
        let fields =
            [VERSION, self.sector_size, self.generation, self.epoch, self.region_size, self.region, self.first_frames];
        let mut sector = Vec::from(MAGIC);
        sector.extend(fields.into_iter().flat_map(u64::to_le_bytes));
        sector.extend(CRC.checksum(&sector).to_le_bytes());
        sector.resize(sector_size, 0);
        sector
    }

    pub fn is_marked(sector: &[u8]) -> bool {
        sector.starts_with(&MAGIC)
    }

    /// Nothing, if the sector is damaged or is something else.
    pub fn decode(sector: &[u8]) -> Result<Option<Self>, OpenError> {
        let (checked, mut rest) = sector.split_at(Self::CHECKED);
        if !Self::is_marked(sector) || take_u32(&mut rest) != Some(CRC.checksum(checked)) {
            return Ok(None);
        }
        let mut fields = &checked[MAGIC.len()..];
        let [version, sector_size, generation, epoch, region_size, region, first_frames] =
            core::array::from_fn(|_| take_u64(&mut fields).unwrap_or_default());
        if version != VERSION {
            return Err(OpenError::Version(version));
        }
        Ok((region < 2).then_some(Self { sector_size, generation, epoch, region_size, region, first_frames }))
    }
}

/// The header of a frame, which holds the records of one commit and fills whole sectors.
pub struct Frame {
    pub epoch: u64,
    /// Counts from 0 in each log.
    pub sequence: u64,
    pub length: usize,
}

impl Frame {
    /// The checksum of all that follows, then the fields.
    const HEADER: usize = 24;

    pub fn size(length: usize, sector_size: usize) -> usize {
        (Self::HEADER + length).next_multiple_of(sector_size)
    }

    pub fn encode(epoch: u64, sequence: u64, records: &[u8], sector_size: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(Self::size(records.len(), sector_size));
        for part in [&[0; 4][..], &length_field(records.len()), &epoch.to_le_bytes(), &sequence.to_le_bytes(), records]
        {
            bytes.extend_from_slice(part);
        }
        let checksum = CRC.checksum(&bytes[4..]);
        bytes[..4].copy_from_slice(&checksum.to_le_bytes());
        bytes.resize(Self::size(records.len(), sector_size), 0);
        bytes
    }

    /// What a sector says, if it is a frame's first. Nothing is checked yet.
    pub fn peek(sector: &[u8]) -> Option<Self> {
        let mut fields = sector.get(4..)?;
        let length = take_u32(&mut fields)? as usize;
        Some(Self { length, epoch: take_u64(&mut fields)?, sequence: take_u64(&mut fields)? })
    }

    /// The records of a whole frame, if its checksum is right.
    pub fn records<'a>(&self, mut bytes: &'a [u8]) -> Option<&'a [u8]> {
        let checksum = take_u32(&mut bytes)?;
        let checked = bytes.get(..Self::HEADER - 4 + self.length)?;
        (CRC.checksum(checked) == checksum).then(|| &checked[Self::HEADER - 4..])
    }
}

#[derive(Clone, Copy)]
pub enum Record<'a> {
    Set(&'a [u8], &'a [u8]),
    Delete(&'a [u8]),
    Clear,
}

impl<'a> Record<'a> {
    /// The kind, and the lengths of key and value.
    pub const OVERHEAD: usize = 9;

    pub fn encode(self, bytes: &mut Vec<u8>) {
        let (kind, key, value): (u8, &[u8], &[u8]) = match self {
            Self::Set(key, value) => (1, key, value),
            Self::Delete(key) => (2, key, &[]),
            Self::Clear => (3, &[], &[]),
        };
        for part in [&[kind][..], &length_field(key.len()), &length_field(value.len()), key, value] {
            bytes.extend_from_slice(part);
        }
    }

    pub fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        let (kind, key_length, value_length) = (*bytes.split_off_first()?, take_u32(bytes)?, take_u32(bytes)?);
        let (key, value) = (bytes.split_off(..key_length as usize)?, bytes.split_off(..value_length as usize)?);
        match kind {
            1 => Some(Self::Set(key, value)),
            2 => Some(Self::Delete(key)),
            3 => Some(Self::Clear),
            _ => None,
        }
    }
}

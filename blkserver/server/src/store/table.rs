//! The volume table, and its two copies on the disk. `docs/formats.md` has the format.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use blk_client::control::{Limits, Principal};
use serde::{Deserialize, Serialize};

use crate::extents::{Extent, Extents};

pub const VERSION: u32 = 1;
pub const MAGIC: &[u8; 8] = b"S5NSTORE";
/// Space is handed out in these, so no two volumes share a physical block.
pub const UNIT: u64 = 1 << 20;
const COPY_SIZE: u64 = 2 * UNIT;
pub const DATA_START: u64 = 2 * COPY_SIZE;
const HEADER_SIZE: usize = 32;
/// A volume's extents have to fit in one order to the worker.
const MOST_EXTENTS: usize = 1000;
/// No server lives to write so many tables, and counting on from there can't overflow.
const MOST_GENERATIONS: u64 = 1 << 63;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Table {
    /// Where the space for volumes ends.
    pub size: u64,
    pub flush_failed: bool,
    pub volumes: Vec<Record>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub name: String,
    pub id: u64,
    pub size: u64,
    pub extents: Extents,
    pub limits: Limits,
    pub writers: Vec<Principal>,
    pub readers: Vec<Principal>,
}

/// What a table is kept on: a disk, or a simulation of one.
pub trait Surface {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

impl Surface for File {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(bytes, offset)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}

/// Zeroes at an address and of a length that suit O_DIRECT.
pub struct Blocks(Vec<u8>, usize);

impl Blocks {
    const ALIGNMENT: usize = blk_client::backing::LARGEST_SECTOR as usize;

    pub fn new(length: usize) -> Self {
        let length = length.next_multiple_of(Self::ALIGNMENT);
        Self(vec![0; length + Self::ALIGNMENT], length)
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        let start = self.0.as_ptr().align_offset(Self::ALIGNMENT);
        &mut self.0[start..start + self.1]
    }
}

impl Table {
    /// The newest intact copy and its generation, and whether the other copy differs from it.
    pub fn load(surface: &impl Surface) -> Result<(Self, u64, bool)> {
        let (first, second) = (read_copy(surface, 0), read_copy(surface, COPY_SIZE));
        let generation = |copy: &Result<Copy>| match copy {
            Ok(Copy::Intact { generation, .. }) => Some(*generation),
            _ => None,
        };
        let differ = generation(&first) != generation(&second);
        let (best, other) = if generation(&second) > generation(&first) { (second, first) } else { (first, second) };
        match (best?, other) {
            (Copy::OtherVersion(version), _) | (_, Ok(Copy::OtherVersion(version))) => {
                bail!("its format has version {version}, and this server reads only {VERSION}; use a newer server")
            }
            (Copy::Intact { generation, body }, _) => {
                let table: Self = serde_json::from_slice(&body).context("its volume table makes no sense")?;
                let is_sound = table.is_consistent() && generation < MOST_GENERATIONS;
                ensure!(is_sound, "its volume table contradicts itself; restore the store from a backup");
                Ok((table, generation, differ))
            }
            (Copy::Absent, Ok(Copy::Absent)) => bail!("it holds no store; make one with `solo5-blkserver format`"),
            _ => bail!("both copies of its volume table are damaged; restore the store from a backup"),
        }
    }

    pub fn encode(&self, generation: u64) -> Result<Blocks> {
        let body = serde_json::to_vec(self)?;
        ensure!((HEADER_SIZE + body.len()) as u64 <= COPY_SIZE, "the volume table is full; remove a volume");
        let length = body.len() as u64;
        let mut copy =
            [MAGIC, &VERSION.to_le_bytes()[..], &[0; 4], &generation.to_le_bytes(), &length.to_le_bytes(), &body]
                .concat();
        let checksum = checksum(&copy);
        copy[12..16].copy_from_slice(&checksum.to_le_bytes());
        let mut blocks = Blocks::new(copy.len());
        blocks.bytes()[..copy.len()].copy_from_slice(&copy);
        Ok(blocks)
    }

    /// The gaps between the volumes, in order.
    pub fn gaps(&self) -> Vec<Extent> {
        let mut used: Vec<_> = self.volumes.iter().flat_map(|volume| volume.extents.0.iter().copied()).collect();
        used.push(Extent { start: self.size, length: 0 });
        used.sort();
        let mut start = DATA_START;
        let gap_before = |next: Extent| {
            let start = std::mem::replace(&mut start, next.end());
            (next.start > start).then(|| Extent { start, length: next.start - start })
        };
        used.into_iter().filter_map(gap_before).collect()
    }

    pub fn free(&self) -> u64 {
        Extents(self.gaps()).length()
    }

    /// `extents`, cut or grown to hold `size` bytes. `None` if there is no room.
    pub fn fit(&self, extents: &Extents, size: u64) -> Option<Extents> {
        let wanted = size.checked_next_multiple_of(UNIT)?;
        let mut fitted = Extents(extents.locate(0, wanted).collect());
        let missing = wanted - fitted.length();
        // To keep volumes in few pieces: the gap that follows, then the smallest that suffices, then the largest.
        let (mut gaps, end) = (self.gaps(), fitted.0.last().map(|last| last.end()));
        gaps.sort_by_key(|gap| (Some(gap.start) != end, gap.length < missing, gap.length.abs_diff(missing)));
        Extents(gaps).locate(0, missing).for_each(|piece| fitted.push(piece));
        (fitted.length() == wanted && fitted.0.len() <= MOST_EXTENTS).then_some(fitted)
    }

    fn is_consistent(&self) -> bool {
        let is_inside = |it: &Extent| {
            (it.start | it.length).is_multiple_of(UNIT)
                && (DATA_START..self.size).contains(&it.start)
                && (1..=self.size - it.start).contains(&it.length)
        };
        let mut all: Vec<_> = self.volumes.iter().flat_map(|volume| &volume.extents.0).collect();
        all.sort();
        let mut names: Vec<_> = self.volumes.iter().map(|volume| &volume.name).collect();
        names.sort();
        all.iter().all(|extent| is_inside(extent))
            && all.windows(2).all(|pair| pair[0].end() <= pair[1].start)
            && names.windows(2).all(|pair| pair[0] != pair[1])
            && self.volumes.len() <= crate::ledger::ACCOUNTS
            && self
                .volumes
                .iter()
                .all(|it| (1..=it.extents.length()).contains(&it.size) && it.extents.0.len() <= MOST_EXTENTS)
    }
}

/// Writes one copy and then the other, so that a power cut at any point leaves one intact. That holds only if the
/// second is intact to begin with; [`mend`] sees to that.
pub fn save(surface: &impl Surface, copy: &mut Blocks) -> io::Result<()> {
    [0, COPY_SIZE].into_iter().try_for_each(|offset| surface.write(offset, copy.bytes()).and_then(|()| surface.sync()))
}

/// Rewrites the copy that isn't of `generation`, and leaves the other alone.
pub fn mend(surface: &impl Surface, table: &Table, generation: u64) -> Result<()> {
    // The good copy may be only in a cache, if its writer was killed.
    surface.sync()?;
    for offset in [0, COPY_SIZE] {
        if !matches!(read_copy(surface, offset), Ok(Copy::Intact { generation: found, .. }) if found == generation) {
            surface.write(offset, table.encode(generation)?.bytes())?;
        }
    }
    Ok(surface.sync()?)
}

enum Copy {
    Intact { generation: u64, body: Vec<u8> },
    Damaged,
    OtherVersion(u64),
    Absent,
}

fn read_copy(surface: &impl Surface, offset: u64) -> Result<Copy> {
    let read = |length| {
        let mut blocks = Blocks::new(length);
        surface.read(offset, blocks.bytes()).context("can't read its volume table").map(|()| blocks)
    };
    let mut header = read(HEADER_SIZE)?;
    let header = header.bytes();
    let number = |start: usize, size: usize| {
        header[start..start + size].iter().rfold(0, |high, &low| high << 8 | u64::from(low))
    };
    let (version, stored_checksum, generation, length) = (number(8, 4), number(12, 4), number(16, 8), number(24, 8));
    if !header.starts_with(MAGIC) {
        return Ok(Copy::Absent);
    }
    if length > COPY_SIZE - HEADER_SIZE as u64 {
        return Ok(Copy::Damaged);
    }
    let length = HEADER_SIZE + crate::to_usize(length);
    let mut copy = read(length)?;
    let copy = &copy.bytes()[..length];
    Ok(if u64::from(checksum(copy)) != stored_checksum {
        Copy::Damaged
    } else if version != u64::from(VERSION) {
        Copy::OtherVersion(version)
    } else {
        Copy::Intact { generation, body: copy[HEADER_SIZE..].to_vec() }
    })
}

/// Of all but the checksum's own field.
fn checksum(copy: &[u8]) -> u32 {
    crc32fast::hash(&[&copy[..12], &copy[16..]].concat())
}

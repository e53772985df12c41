//! Opening a log: telling a blank disk from a foreign one, and a torn tail from damage.

use alloc::vec;
use alloc::vec::Vec;
use core::fmt;

use super::format::{Frame, Record, Superblock};
use super::{Disk, Log, Position, SLOT_SIZE};

const MIN_CAPACITY: u64 = 1 << 20;
/// More than a full batch and the largest request together.
const MAX_FRAME: u64 = 4 << 20;
/// A disk is blank if it has this many zeroes at each end, which is where formats put their marks.
const BLANK_ENDS: u64 = 4 << 20;

#[derive(Debug, PartialEq)]
pub enum OpenError {
    Read(solo5::Error),
    TooSmall,
    Foreign,
    Version(u64),
    SectorSize(u64),
    Shrunk,
    Damaged(u64),
    TooMuchData,
}

impl From<solo5::Error> for OpenError {
    fn from(error: solo5::Error) -> Self {
        Self::Read(error)
    }
}

/// Reads on from "the disk".
impl fmt::Display for OpenError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Read(error) => write!(f, "can't be read: {error}"),
            Self::TooSmall => write!(f, "is too small; give it 1 MiB or more"),
            Self::Foreign => write!(f, "holds something else, and was left alone; attach a blank one"),
            Self::Version(version) => write!(f, "has format version {version}; use the kv that wrote it"),
            Self::SectorSize(size) => write!(f, "was written in other sectors; add --block-sector-size:storage={size}"),
            Self::Shrunk => write!(f, "is smaller than it was; restore it from a copy"),
            Self::Damaged(offset) => write!(f, "is damaged at byte {offset}; restore it from a copy"),
            Self::TooMuchData => write!(f, "holds more than fits in memory; raise its memory limit"),
        }
    }
}

impl<D: Disk> Log<D> {
    /// Gives `apply` every committed record, in order.
    pub fn open(mut disk: D, mut apply: impl FnMut(Record) -> Result<(), OpenError>) -> Result<Self, OpenError> {
        if disk.capacity() < MIN_CAPACITY {
            return Err(OpenError::TooSmall);
        }
        let sector_size = disk.sector_size() as u64;
        let region_size = region_size(&disk);
        let Some((superblock, doubtful_slot)) = read_superblocks(&mut disk)? else {
            let epoch = disk.new_epoch();
            let superblock = Superblock { sector_size, generation: 0, epoch, region_size, region: 0, first_frames: 0 };
            return Ok(Self { disk, superblock, end: Position::default(), doubtful_slot: Some(0) });
        };
        if superblock.sector_size != sector_size {
            return Err(OpenError::SectorSize(superblock.sector_size));
        }
        if superblock.region_size > region_size {
            return Err(OpenError::Shrunk);
        }
        let mut log = Self { disk, superblock, end: Position::default(), doubtful_slot };
        while log.replay_frame(&mut apply)? {}
        if log.end.sequence < superblock.first_frames || log.has_later_frame()? {
            return Err(OpenError::Damaged(superblock.start() + log.end.offset));
        }
        // The last guest may have died between a write and its flush. If the disk is failing, commits will say so.
        _ = log.disk.flush();
        Ok(log)
    }

    /// Whether the disk has been made larger than the log's regions.
    pub fn can_grow(&self) -> bool {
        self.superblock.region_size < region_size(&self.disk)
    }

    /// Takes up the whole of a disk that has grown, given the live records.
    pub fn grow<'a>(&mut self, records: impl Iterator<Item = Record<'a>>) -> solo5::Result<()> {
        // Only the first region stays where it is.
        if self.superblock.region == 1 {
            self.replace(records)?;
        }
        self.superblock.region_size = region_size(&self.disk);
        self.doubtful_slot.get_or_insert(0);
        Ok(())
    }

    /// False at the end of the log.
    fn replay_frame(&mut self, apply: &mut impl FnMut(Record) -> Result<(), OpenError>) -> Result<bool, OpenError> {
        let sector_size = self.disk.sector_size();
        let is_next = |frame: &Frame| (frame.epoch, frame.sequence) == (self.superblock.epoch, self.end.sequence);
        let (offset, room) = (self.superblock.start() + self.end.offset, self.room_for_frames());
        let first = read(&mut self.disk, offset, room.min(sector_size as u64))?;
        let Some(frame) = Frame::peek(&first).filter(is_next) else { return Ok(false) };
        let size = Frame::size(frame.length, sector_size) as u64;
        let bytes = if size == sector_size as u64 { first } else { read(&mut self.disk, offset, size.min(room))? };
        let Some(mut records) = frame.records(&bytes) else { return Ok(false) };
        while !records.is_empty() {
            apply(Record::take(&mut records).ok_or(OpenError::Damaged(offset))?)?;
        }
        self.end = Position { offset: self.end.offset + size, sequence: self.end.sequence + 1 };
        Ok(true)
    }

    /// A frame is written only once the one before is flushed. So a bad one with a successor wasn't torn by a crash.
    fn has_later_frame(&mut self) -> solo5::Result<bool> {
        let (offset, room) = (self.superblock.start() + self.end.offset, self.room_for_frames());
        let bytes = read(&mut self.disk, offset, room)?;
        let mut frames = bytes.chunks(self.disk.sector_size()).filter_map(Frame::peek);
        Ok(frames.any(|frame| frame.epoch == self.superblock.epoch && frame.sequence > self.end.sequence))
    }

    fn room_for_frames(&self) -> u64 {
        (self.superblock.region_size - self.end.offset).min(MAX_FRAME)
    }
}

fn region_size(disk: &impl Disk) -> u64 {
    (disk.capacity() / SLOT_SIZE - 2) / 2 * SLOT_SIZE
}

/// The superblock that counts, and the other's slot if it differs. Nothing, for a blank disk.
fn read_superblocks(disk: &mut impl Disk) -> Result<Option<(Superblock, Option<u64>)>, OpenError> {
    let sector_size = disk.sector_size() as u64;
    let sectors = [read(disk, 0, sector_size)?, read(disk, SLOT_SIZE, sector_size)?];
    match (Superblock::decode(&sectors[0])?, Superblock::decode(&sectors[1])?) {
        (Some(first), Some(second)) if first == second => Ok(Some((first, None))),
        (Some(first), Some(second)) if first.generation < second.generation => Ok(Some((second, Some(0)))),
        (Some(first), _) => Ok(Some((first, Some(1)))),
        (None, Some(second)) if Superblock::is_marked(&sectors[0]) => Ok(Some((second, Some(0)))),
        // A file system that was made over the store may have spared the second copy.
        (None, Some(_)) => Err(OpenError::Foreign),
        (None, None) if sectors.iter().any(|sector| Superblock::is_marked(sector)) => Err(OpenError::Damaged(0)),
        (None, None) if is_blank(disk)? => Ok(None),
        (None, None) => Err(OpenError::Foreign),
    }
}

fn is_blank(disk: &mut impl Disk) -> solo5::Result<bool> {
    let length = disk.capacity().min(BLANK_ENDS);
    for offset in [0, disk.capacity() - length] {
        if read(disk, offset, length)?.iter().fold(0, |all, byte| all | byte) != 0 {
            return Ok(false);
        }
    }
    Ok(true)
}

fn read(disk: &mut impl Disk, offset: u64, length: u64) -> solo5::Result<Vec<u8>> {
    let mut bytes = vec![0; usize::try_from(length).expect("a few MiB")];
    if length > 0 {
        disk.read(offset, &mut bytes)?;
    }
    Ok(bytes)
}

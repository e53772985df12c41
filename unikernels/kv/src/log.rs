//! The log on the disk: two copies of a superblock, then two regions, of which one holds the log.
//!
//! A commit appends a frame and flushes; it never rewrites a sector of an earlier one. Compaction writes the live
//! data to the other region, flushes, and then points the superblocks at it, one after the other.

mod format;
mod recovery;

use alloc::vec::Vec;

use solo5::Result;

pub use format::Record;
use format::{Frame, Superblock};
pub use recovery::OpenError;

/// The largest sector that a device can have, so each superblock has its own.
const SLOT_SIZE: u64 = 32 << 10;
/// Compaction ends a frame once it has this many bytes.
const COMPACTED_FRAME: usize = 256 << 10;
/// The log may be this much longer than four times its live data. The bound keeps start-up quick on a large disk.
const SLACK: u64 = 32 << 20;

pub trait Disk {
    fn capacity(&self) -> u64;
    fn sector_size(&self) -> usize;
    fn read(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()>;
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()>;
    fn flush(&mut self) -> Result<()>;
    /// A number that nobody can guess.
    fn new_epoch(&mut self) -> u64;
}

pub struct Log<D> {
    disk: D,
    superblock: Superblock,
    end: Position,
    /// Set while the copies on the disk may not both be `superblock`. It names the one that is safe to overwrite.
    doubtful_slot: Option<u64>,
}

/// A place in a log.
#[derive(Clone, Copy, Default)]
struct Position {
    offset: u64,
    sequence: u64,
}

impl Superblock {
    fn start(&self) -> u64 {
        2 * SLOT_SIZE + self.region * self.region_size
    }
}

impl<D: Disk> Log<D> {
    /// The most live data, in bytes of records. The rest of a region is room to append between compactions.
    pub fn data_limit(&self) -> u64 {
        self.superblock.region_size / 4 * 3
    }

    pub fn generation(&self) -> u64 {
        self.superblock.generation
    }

    /// False when it is time to [`replace`](Self::replace) the log instead.
    pub fn should_append(&self, length: usize, live_data: u64) -> bool {
        let end = self.end.offset + Frame::size(length, self.disk.sector_size()) as u64;
        end <= self.superblock.region_size.min(4 * live_data + SLACK)
    }

    pub fn append(&mut self, records: &[u8]) -> Result<()> {
        self.publish()?;
        let end = self.write_frame(self.superblock, self.end, records)?;
        self.disk.flush()?;
        self.end = end;
        Ok(())
    }

    /// Starts a new log with these records. On failure the old one stands.
    pub fn replace<'a>(&mut self, records: impl Iterator<Item = Record<'a>>) -> Result<()> {
        // After a failed attempt a superblock may point at the region that is about to be overwritten.
        self.publish()?;
        let old = self.superblock;
        let new = Superblock { epoch: self.disk.new_epoch(), region: 1 - old.region, ..old };
        let (mut end, mut frame, mut records) = (Position::default(), Vec::new(), records.peekable());
        while let Some(record) = records.next() {
            record.encode(&mut frame);
            if frame.len() >= COMPACTED_FRAME || records.peek().is_none() {
                end = self.write_frame(new, end, &frame)?;
                frame.clear();
            }
        }
        self.disk.flush()?;

        self.superblock = Superblock { first_frames: end.sequence, ..new };
        self.doubtful_slot = Some(0);
        if let Err(error) = self.publish() {
            self.superblock = Superblock { generation: self.superblock.generation, ..old };
            return Err(error);
        }
        self.end = end;
        Ok(())
    }

    fn write_frame(&mut self, log: Superblock, at: Position, records: &[u8]) -> Result<Position> {
        let frame = Frame::encode(log.epoch, at.sequence, records, self.disk.sector_size());
        let end = Position { offset: at.offset + frame.len() as u64, sequence: at.sequence + 1 };
        assert!(end.offset <= log.region_size, "the limit on live data leaves room for every frame");
        self.disk.write(log.start() + at.offset, &frame).and(Ok(end))
    }

    /// Brings both superblocks up to date, so that at every moment one of them is whole.
    fn publish(&mut self) -> Result<()> {
        let Some(first) = self.doubtful_slot else { return Ok(()) };
        self.superblock.generation += 1;
        let sector = self.superblock.encode(self.disk.sector_size());
        for slot in [first, 1 - first] {
            self.doubtful_slot = Some(slot);
            self.disk.write(slot * SLOT_SIZE, &sector)?;
            self.disk.flush()?;
        }
        self.doubtful_slot = None;
        Ok(())
    }
}

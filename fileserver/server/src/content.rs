//! A file's bytes.

use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{self, FallocateFlags, SeekFrom};
use rustix::io::{self, ReadWriteFlags, Result};

use crate::share::Node;

/// As an offset, it has the kernel move the descriptor's position.
const OWN_POSITION: u64 = u64::MAX;

/// A sync, which takes long enough to be left to another thread.
pub enum Flush {
    Data(Arc<OwnedFd>),
    File(Arc<OwnedFd>),
    FileSystem(Arc<OwnedFd>),
}

impl Flush {
    pub fn carry_out(self) -> Result<()> {
        match self {
            Self::Data(file) => fs::fdatasync(file),
            Self::File(file) => fs::fsync(file),
            Self::FileSystem(file) => fs::syncfs(file),
        }
    }
}

impl Node {
    pub fn prepare(&mut self, reads: bool, writes: bool) -> Result<()> {
        reads.then(|| self.reader().map(drop)).transpose()?;
        writes.then(|| self.writer().map(drop)).transpose().map(drop)
    }

    pub fn read(&mut self, offset: u64, keeps_time: bool, room: &mut [u8]) -> Result<usize> {
        io::pread(self.reader_for(keeps_time)?, room, offset)
    }

    /// Without an offset it appends, in one step with the host's own appends.
    pub fn write(&mut self, offset: Option<u64>, bytes: &[u8]) -> Result<usize> {
        match offset {
            Some(offset) => io::pwrite(self.writer()?, bytes, offset),
            None => io::pwritev2(self.writer()?, &[IoSlice::new(bytes)], OWN_POSITION, ReadWriteFlags::APPEND),
        }
    }

    /// After this, [`Self::write_position`] shows how far an append got.
    pub fn seek_to_end(&mut self) -> Result<u64> {
        fs::seek(self.writer()?, SeekFrom::End(0))
    }

    pub fn write_position(&self) -> Result<u64> {
        fs::tell(self.writer.as_ref().ok_or(io::Errno::BADF)?)
    }

    /// For a change that may come without an open file, and so without a close.
    pub fn truncate(&mut self, size: u64) -> Result<()> {
        match &self.writer {
            Some(writer) => fs::ftruncate(writer, size),
            None => fs::ftruncate(self.open_for_writing()?, size),
        }
    }

    pub fn allocate(&mut self, offset: u64, length: u64, punches: bool) -> Result<()> {
        let how = if punches { FallocateFlags::PUNCH_HOLE } else { FallocateFlags::empty() };
        fs::fallocate(self.writer()?, how | FallocateFlags::KEEP_SIZE, offset, length)
    }

    pub fn seek(&mut self, offset: u64, hole: bool) -> Result<u64> {
        fs::seek(self.reader()?, if hole { SeekFrom::Hole(offset) } else { SeekFrom::Data(offset) })
    }

    /// The writer's descriptor is the one that hears of a write that failed later.
    pub fn for_flushing(&mut self) -> Result<Arc<OwnedFd>> {
        self.writer.clone().map_or_else(|| self.reader().cloned(), Ok)
    }
}

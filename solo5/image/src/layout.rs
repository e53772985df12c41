//! The segments that make up the image in memory.

use std::ops::Range;

use object::elf::{PF_W, PF_X, PT_DYNAMIC, PT_LOAD};

use crate::elf::{Elf, LE, ProgramHeader};
use crate::{Domains, Error};

pub const PAGE: u64 = 4096;
pub const MAX_SEGMENTS: usize = 16;
/// Where Solo5 links its images. The tender keeps what lies below for itself.
const LOWEST_FIXED_ADDRESS: u64 = 0x10_0000;
/// 1 TiB.
const ADDRESS_LIMIT: u64 = 1 << 40;

#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub address: u64,
    pub memory_size: u64,
    /// Lies as far into its page as `address` does, unless `file_size` is 0.
    pub offset: u64,
    pub file_size: u64,
    pub writable: bool,
    pub executable: bool,
}

#[derive(Clone, Debug)]
pub struct Layout {
    pub position_independent: bool,
    /// Lies in an executable segment.
    pub entry: u64,
    /// At least one, in order. They share no page, and none is both writable and executable.
    pub segments: Vec<Segment>,
    /// The address of the dynamic section, which debuggers ask for; else 0.
    pub dynamic: u64,
    pub domains: Option<Domains>,
}

impl Layout {
    pub fn of(elf: &Elf) -> Result<Self, Error> {
        let mut segments: Vec<Segment> = Vec::new();
        // Solo5's linker script leaves an empty segment at address 0 in a guest without thread-local data.
        for header in elf.headers(PT_LOAD).filter(|it| it.p_memsz.get(LE) != 0 || it.p_filesz.get(LE) != 0) {
            segments.push(Segment::read(elf, header, segments.last())?);
        }
        if segments.len() > MAX_SEGMENTS {
            return Err(Error::Inconsistent("it has more than 16 segments"));
        }
        if !segments.iter().any(|it| it.executable && (it.address..it.address + it.file_size).contains(&elf.entry)) {
            return Err(Error::Inconsistent("its entry point is outside its code"));
        }
        let dynamic = elf.headers(PT_DYNAMIC).next().map_or(0, |header| header.p_vaddr.get(LE));
        let domains = Domains::read(elf, &segments)?;
        Ok(Self { position_independent: elf.position_independent, entry: elf.entry, segments, dynamic, domains })
    }

    /// From the first segment's first page to the end of the last one's last.
    pub fn pages(&self) -> Range<u64> {
        self.segments[0].pages().start..self.segments[self.segments.len() - 1].pages().end
    }
}

impl Segment {
    fn read(elf: &Elf, header: &ProgramHeader, previous: Option<&Self>) -> Result<Self, Error> {
        let segment = Self {
            address: header.p_vaddr.get(LE),
            memory_size: header.p_memsz.get(LE),
            offset: header.p_offset.get(LE),
            file_size: header.p_filesz.get(LE),
            writable: header.p_flags.get(LE) & PF_W != 0,
            executable: header.p_flags.get(LE) & PF_X != 0,
        };
        let Self { address, memory_size, offset, file_size, writable, executable } = segment;
        let problem = if address.saturating_add(memory_size) > ADDRESS_LIMIT {
            "ends above 1 TiB"
        } else if !elf.position_independent && address < LOWEST_FIXED_ADDRESS {
            "starts below 1 MiB"
        } else if file_size > memory_size {
            "is larger in the file than in memory"
        } else if writable && executable {
            "is both writable and executable"
        } else if executable && file_size != memory_size {
            "has code that isn't in the file"
        } else if previous.is_some_and(|previous| previous.pages().end > segment.pages().start) {
            "is out of order, or shares a page with the one before"
        } else if file_size != 0 && offset % PAGE != address % PAGE {
            "is not page-aligned in the file"
        } else if file_size != 0 && !elf.holds(offset, file_size) {
            return Err(Error::Truncated("segments"));
        } else {
            return Ok(segment);
        };
        Err(Error::BadSegment { address, problem })
    }

    pub fn pages(&self) -> Range<u64> {
        self.address / PAGE * PAGE..(self.address + self.memory_size).next_multiple_of(PAGE)
    }
}

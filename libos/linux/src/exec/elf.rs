//! Reads an ELF program's headers, and maps its segments.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::{PATH_MAX, PROT_EXEC, PROT_READ, PROT_WRITE};
use solo5_abi::linux::CODE_ARENA;

use crate::fs::file::OpenFile;
use crate::memory::PAGE;
use crate::memory::user::{Sink, UserPtr};
use crate::mm::{AddressSpace, Commit, Place, Request};
use crate::platform::convert::to_usize;
use crate::platform::{Plain, plain};
use crate::tty::Context;
use crate::{Errno, Result};

const IDENTITY: &[u8] = b"\x7fELF\x02\x01";
const ET_EXEC: u16 = 2;
const ET_DYN: u16 = 3;
const EM_X86_64: u16 = 62;
const PT_LOAD: u32 = 1;
const PT_INTERP: u32 = 3;
const PT_GNU_STACK: u32 = 0x6474_e551;
/// As on Linux: 64 KiB of them.
const MOST_SEGMENTS: u16 = 1170;

#[derive(Clone, Copy)]
#[repr(C)]
struct Header {
    identity: [u8; 16],
    kind: u16,
    machine: u16,
    version: u32,
    entry: u64,
    segments_offset: u64,
    sections_offset: u64,
    flags: u32,
    size: u16,
    segment_size: u16,
    segments: u16,
    sections: [u16; 3],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Segment {
    kind: u32,
    flags: u32,
    offset: u64,
    address: u64,
    physical_address: u64,
    file_size: u64,
    memory_size: u64,
    alignment: u64,
}
plain!(Header, Segment);

pub struct Elf {
    pub file: Rc<OpenFile>,
    header: Header,
    segments: Vec<Segment>,
    /// The pages that it takes, as linked.
    span: Range<u64>,
}

pub struct Loaded {
    pub bias: u64,
    pub entry: u64,
    pub segments: u64,
    pub segment_count: u64,
    pub end: u64,
}

fn read_exactly(file: &OpenFile, offset: u64, bytes: &mut [u8], cx: &mut Context) -> Result<()> {
    let length = bytes.len();
    let is_whole = offset <= i64::MAX as u64 && file.file.read_at(file, &mut Sink::slice(bytes), offset, cx)? == length;
    if is_whole { Ok(()) } else { Err(Errno::ENOEXEC) }
}

fn read<T: Plain>(file: &OpenFile, offset: u64, cx: &mut Context) -> Result<T> {
    let mut value = T::zeroed();
    read_exactly(file, offset, value.as_bytes_mut(), cx).map(|()| value)
}

impl Segment {
    fn is_sound(&self, file_size: u64) -> bool {
        self.file_size <= self.memory_size
            && self.address.saturating_add(self.memory_size) < CODE_ARENA.end
            && (self.file_size == 0 || self.address % PAGE == self.offset % PAGE)
            && (self.file_size == 0 || self.offset.saturating_add(self.file_size) <= file_size)
    }

    fn pages(&self) -> Range<u64> {
        self.address & !(PAGE - 1)..(self.address + self.memory_size).next_multiple_of(PAGE)
    }

    fn rights(&self) -> u32 {
        [(4, PROT_READ), (2, PROT_WRITE), (1, PROT_EXEC)]
            .iter()
            .filter(|it| self.flags & it.0 != 0)
            .map(|it| it.1)
            .sum()
    }
}

impl Elf {
    pub fn open(file: Rc<OpenFile>, cx: &mut Context) -> Result<Self> {
        let header: Header = read(&file, 0, cx)?;
        let is_ours = header.identity.starts_with(IDENTITY) && header.machine == EM_X86_64;
        let has_segments = usize::from(header.segment_size) == size_of::<Segment>() && header.segments <= MOST_SEGMENTS;
        if !(is_ours && has_segments && matches!(header.kind, ET_EXEC | ET_DYN)) {
            return Err(Errno::ENOEXEC);
        }
        let offset = |index| header.segments_offset.saturating_add(u64::from(index * header.segment_size));
        let segments = (0..header.segments).map(|index| read(&file, offset(index), cx)).collect::<Result<_>>()?;
        let file_size = file.file.stat(cx)?.size;
        let elf = Self { file, header, segments, span: 0..0 };
        if !elf.loads().all(|segment| segment.is_sound(file_size)) {
            return Err(Errno::ENOEXEC);
        }
        let span = elf.loads().map(Segment::pages).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        Ok(Self { span: span.ok_or(Errno::ENOEXEC)?, ..elf })
    }

    fn loads(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|segment| segment.kind == PT_LOAD && segment.memory_size != 0)
    }

    pub fn interpreter(&self, cx: &mut Context) -> Result<Option<Vec<u8>>> {
        let Some(segment) = self.segments.iter().find(|segment| segment.kind == PT_INTERP) else { return Ok(None) };
        let mut path = alloc::vec![0; to_usize(segment.file_size.min(PATH_MAX.into()))];
        read_exactly(&self.file, segment.offset, &mut path, cx)?;
        path.truncate(path.iter().position(|&byte| byte == 0).ok_or(Errno::ENOEXEC)?);
        Ok(Some(path))
    }

    pub fn wants_executable_stack(&self) -> bool {
        self.segments.iter().any(|segment| segment.kind == PT_GNU_STACK && segment.rights() & PROT_EXEC != 0)
    }

    /// One that can lie anywhere goes to `hint`, if that is free.
    pub fn load(&self, space: &AddressSpace, hint: u64, cx: &mut Context) -> Result<Loaded> {
        let place = if self.header.kind == ET_EXEC { Place::Exactly(self.span.start) } else { Place::Hint(hint) };
        let start = space.map(Request::anonymous(place, self.span.end - self.span.start, 0), cx)?;
        let bias = start.wrapping_sub(self.span.start);
        for segment in self.loads() {
            self.load_segment(space, &Segment { address: segment.address.wrapping_add(bias), ..*segment }, cx)?;
        }
        let table = self.header.segments_offset;
        let holder = self.loads().find(|segment| table.wrapping_sub(segment.offset) < segment.file_size);
        Ok(Loaded {
            bias,
            entry: self.header.entry.wrapping_add(bias),
            segments: holder.map_or(0, |segment| (segment.address + (table - segment.offset)).wrapping_add(bias)),
            segment_count: self.header.segments.into(),
            end: self.span.end.wrapping_add(bias),
        })
    }

    fn load_segment(&self, space: &AddressSpace, segment: &Segment, cx: &mut Context) -> Result<()> {
        let (mut pages, rights) = (segment.pages(), segment.rights());
        let request =
            |pages: Range<u64>| Request::anonymous(Place::Replacing(pages.start), pages.end - pages.start, rights);
        if segment.file_size != 0 {
            let file_end = segment.address + segment.file_size;
            let end = file_end.next_multiple_of(PAGE);
            let file = Some((self.file.clone(), segment.offset & !(PAGE - 1)));
            space.map(Request { file, ..request(pages.start..end) }, cx)?;
            if segment.memory_size > segment.file_size && rights & PROT_WRITE != 0 {
                let length = to_usize(end - file_end);
                Sink::user(UserPtr::new(file_end), length, cx)?.write_zeroes(length)?;
            }
            pages.start = end;
        }
        if !pages.is_empty() {
            space.map(Request { commit: Commit::Unchecked, ..request(pages) }, cx)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fs::file::{File, Stat};

    struct Bytes(Vec<u8>);

    impl File for Bytes {
        fn read_at(&self, _: &OpenFile, to: &mut Sink, offset: u64, _: &mut crate::fs::Context) -> Result<usize> {
            to.write(self.0.get(crate::platform::convert::to_usize(offset)..).unwrap_or_default())
        }

        fn stat(&self, _: &mut crate::fs::Context) -> Result<Stat> {
            Ok(Stat { size: self.0.len() as u64, ..Stat::default() })
        }

        fn name(&self, _: &crate::fs::Context) -> Vec<u8> {
            Vec::new()
        }
    }

    proptest! {
            #![proptest_config(crate::testing::seeded())]

            #[test]
            fn a_damaged_program_is_refused_or_lies_in_the_arena(
                damage in prop::collection::vec((0..512usize, prop_oneof![Just(0xff), Just(0), any::<u8>()]), 0..12),
            ) {
    let cx = crate::testing::start();
                let mut bytes = std::fs::read("/bin/true").unwrap();
                damage.iter().for_each(|&(at, byte)| bytes[at] = byte);
                match Elf::open(OpenFile::new(Bytes(bytes), 0), cx).and_then(|elf| elf.interpreter(cx).map(|_| elf)) {
                    Ok(elf) => prop_assert!(!elf.span.is_empty() && elf.span.end <= CODE_ARENA.end),
                    Err(error) => prop_assert!(error == Errno::ENOEXEC && !damage.is_empty()),
                }
            }
        }
}

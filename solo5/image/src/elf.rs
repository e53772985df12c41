//! The ELF header and the program headers.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use object::elf::{self, FileHeader64, ProgramHeader64};
use object::{LittleEndian, pod};

use crate::Error;

const MAX_PROGRAM_HEADERS: u16 = 64;

pub(crate) const LE: LittleEndian = LittleEndian;
pub(crate) type ProgramHeader = ProgramHeader64<LittleEndian>;

/// An image's bytes. They are read piece by piece, since most of a file is never needed.
pub trait Source {
    fn size(&self) -> io::Result<u64>;
    fn fill(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
}

impl Source for File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn fill(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }
}

impl Source for Vec<u8> {
    fn size(&self) -> io::Result<u64> {
        Ok(self.len() as u64)
    }

    fn fill(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let mut rest = usize::try_from(offset).ok().and_then(|offset| self.get(offset..)).unwrap_or_default();
        io::Read::read_exact(&mut rest, buffer)
    }
}

/// A file whose headers have been read, from which [`Notes`](crate::Notes) and [`Layout`](crate::Layout) are made.
pub struct Elf<'a> {
    source: &'a dyn Source,
    size: u64,
    pub(crate) position_independent: bool,
    pub(crate) entry: u64,
    program_headers: Vec<ProgramHeader>,
}

impl<'a> Elf<'a> {
    pub fn read(source: &'a dyn Source) -> Result<Self, Error> {
        let mut file =
            Self { source, size: source.size()?, position_independent: false, entry: 0, program_headers: Vec::new() };
        let bytes = file.bytes(
            0,
            size_of::<FileHeader64<LittleEndian>>().min(file.size.try_into().unwrap_or(usize::MAX)),
            "header",
        )?;
        if !bytes.starts_with(&elf::ELFMAG) {
            return Err(Error::NotElf);
        }
        let (header, _) =
            pod::from_bytes::<FileHeader64<LittleEndian>>(&bytes).map_err(|()| Error::Truncated("header"))?;
        let kind = header.e_type.get(LE);
        if header.e_ident.class != elf::ELFCLASS64
            || header.e_ident.data != elf::ELFDATA2LSB
            || header.e_machine.get(LE) != elf::EM_X86_64
            || ![elf::ET_EXEC, elf::ET_DYN].contains(&kind)
        {
            return Err(Error::Foreign);
        }
        let count = header.e_phnum.get(LE);
        if usize::from(header.e_phentsize.get(LE)) != size_of::<ProgramHeader>() {
            return Err(Error::Inconsistent("its program headers have the wrong size"));
        }
        if count > MAX_PROGRAM_HEADERS {
            return Err(Error::Inconsistent("it has more than 64 program headers"));
        }
        let length = usize::from(count) * size_of::<ProgramHeader>();
        let bytes = file.bytes(header.e_phoff.get(LE), length, "program headers")?;
        file.program_headers = pod::slice_from_all_bytes(&bytes).map_err(|()| Error::NotElf)?.to_vec();
        file.position_independent = kind == elf::ET_DYN;
        file.entry = header.e_entry.get(LE);
        Ok(file)
    }

    pub(crate) fn headers(&self, kind: u32) -> impl Iterator<Item = &ProgramHeader> {
        self.program_headers.iter().filter(move |header| header.p_type.get(LE) == kind)
    }

    pub(crate) fn holds(&self, offset: u64, length: u64) -> bool {
        offset.checked_add(length).is_some_and(|end| end <= self.size)
    }

    pub(crate) fn bytes(&self, offset: u64, length: usize, what: &'static str) -> Result<Vec<u8>, Error> {
        if !self.holds(offset, length as u64) {
            return Err(Error::Truncated(what));
        }
        let mut bytes = vec![0; length];
        self.source.fill(offset, &mut bytes)?;
        Ok(bytes)
    }
}

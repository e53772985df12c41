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

pub(crate) struct Elf<'a> {
    source: &'a dyn Source,
    pub size: u64,
    pub position_independent: bool,
    pub entry: u64,
    pub program_headers: Vec<ProgramHeader>,
}

impl<'a> Elf<'a> {
    pub fn read(source: &'a dyn Source) -> Result<Self, Error> {
        let mut file =
            Self { source, size: source.size()?, position_independent: false, entry: 0, program_headers: Vec::new() };
        if file.size < 4 || file.bytes(0, 4, "header")? != elf::ELFMAG {
            return Err(Error::NotElf);
        }
        let bytes = file.bytes(0, size_of::<FileHeader64<LittleEndian>>(), "header")?;
        let (header, _) = pod::from_bytes::<FileHeader64<LittleEndian>>(&bytes).map_err(|()| Error::NotElf)?;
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

    pub fn headers(&self, kind: u32) -> impl Iterator<Item = &ProgramHeader> {
        self.program_headers.iter().filter(move |header| header.p_type.get(LE) == kind)
    }

    pub fn holds(&self, offset: u64, length: u64) -> bool {
        offset.checked_add(length).is_some_and(|end| end <= self.size)
    }

    pub fn bytes(&self, offset: u64, length: usize, what: &'static str) -> Result<Vec<u8>, Error> {
        if !self.holds(offset, length as u64) {
            return Err(Error::Truncated(what));
        }
        let mut bytes = vec![0; length];
        self.source.fill(offset, &mut bytes)?;
        Ok(bytes)
    }
}

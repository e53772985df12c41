//! Reads what a program needs in order to start, without running it.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::elf::{self, FileHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{LittleEndian as LE, ReadCache, ReadRef};

/// Linux reads no more of a script.
const FIRST_LINE: u64 = 256;

#[derive(Debug, PartialEq, Eq)]
pub enum Executable {
    Elf(Elf),
    /// The words after `#!`.
    Script(Vec<OsString>),
    /// An ELF file that is damaged, or for another machine.
    Foreign,
    Data,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Elf {
    pub interpreter: Option<PathBuf>,
    pub libraries: Vec<OsString>,
    /// Searched first, also for its libraries' libraries, unless there is a `runpath`.
    pub rpath: Option<OsString>,
    pub runpath: Option<OsString>,
}

impl Executable {
    pub fn read(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        Ok(Self::within(file, 0, size))
    }

    pub fn within(file: File, offset: u64, size: u64) -> Self {
        let file = ReadCache::new(file);
        let data = file.range(offset, size);
        let start = data.read_bytes_at(0, size.min(FIRST_LINE)).unwrap_or_default();
        if start.starts_with(&elf::ELFMAG) {
            Elf::parse(data).map_or(Self::Foreign, Self::Elf)
        } else if let Some(rest) = start.strip_prefix(b"#!") {
            let line = rest.split(|byte| *byte == b'\n').next().unwrap_or_default();
            let words = line.split(|byte| b" \t".contains(byte)).filter(|word| !word.is_empty());
            Self::Script(words.map(|word| OsStr::from_bytes(word).into()).collect())
        } else {
            Self::Data
        }
    }
}

impl Elf {
    /// It reads the segments, as the dynamic linker does: a program may have no sections.
    fn parse<'a>(data: impl ReadRef<'a>) -> Option<Self> {
        let header = FileHeader64::<LE>::parse(data).ok().filter(|it| it.e_machine(LE) == elf::EM_X86_64)?;
        let segments = header.program_headers(LE, data).ok()?;
        let (mut found, mut entries) = (Self::default(), &[][..]);
        for segment in segments {
            found.interpreter =
                segment.interpreter(LE, data).ok()?.map(|it| OsStr::from_bytes(it).into()).or(found.interpreter);
            entries = segment.dynamic(LE, data).ok()?.unwrap_or(entries);
        }
        let entries = entries.iter().take_while(|entry| entry.d_tag(LE) != 0);
        let values = |tag: u32| entries.clone().filter(move |it| it.tag32(LE) == Some(tag)).map(|it| it.d_val(LE));
        let string = |index: u64| -> Option<OsString> {
            let address = values(elf::DT_STRTAB).next()?.checked_add(index)?;
            segments.iter().filter(|segment| segment.p_type(LE) == elf::PT_LOAD).find_map(|segment| {
                let within = address.checked_sub(segment.p_vaddr(LE)).filter(|it| *it < segment.p_filesz(LE))?;
                let (start, size) = segment.file_range(LE);
                let range = start.checked_add(within)?..start.checked_add(size)?;
                Some(OsStr::from_bytes(data.read_bytes_at_until(range, 0).ok()?).into())
            })
        };
        let strings = |tag| values(tag).map(string).collect::<Option<Vec<_>>>();
        found.libraries = strings(elf::DT_NEEDED)?;
        found.runpath = strings(elf::DT_RUNPATH)?.pop();
        found.rpath = strings(elf::DT_RPATH)?.pop().filter(|_| found.runpath.is_none());
        Some(found)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_dynamic_program_names_its_interpreter_and_libraries() {
        let Executable::Elf(elf) = Executable::read("/bin/ls".as_ref()).unwrap() else { panic!("not ELF") };
        assert_eq!(elf.interpreter, Some("/lib64/ld-linux-x86-64.so.2".into()));
        assert!(elf.libraries.contains(&"libc.so.6".into()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn damaged_headers_cause_no_panic(changes in prop::collection::vec((0..1024_usize, any::<u8>()), 1..40)) {
            let mut bytes = std::fs::read("/bin/true").unwrap();
            for (at, byte) in changes {
                bytes[at] = byte;
            }
            Elf::parse(&bytes[..]);
        }
    }
}

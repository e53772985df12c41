//! An ELF file that will be mapped: the unikernel, or the shim.

use std::fs::{File, Metadata};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{StatVfsMountFlags, fstatvfs};
use solo5_abi::nabla;
use solo5_abi::note::Target;
use solo5_image::{Elf, Layout, Notes, PAGE, Segment};

use crate::Error;

pub struct Program {
    pub path: PathBuf,
    pub file: File,
    pub metadata: Metadata,
    pub layout: Layout,
    /// False on a file system mounted `noexec`, from which code has to be copied.
    pub mappable: bool,
}

impl Program {
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::read(path, |_| Ok(())).map(|(program, ())| program)
    }

    /// `identify` comes first, since it has the better words for a file that is no unikernel.
    fn read<T>(path: &Path, identify: impl FnOnce(&Elf) -> Result<T, Error>) -> Result<(Self, T), Error> {
        let (file, metadata) = open_regular(path)?;
        let failed = |cause| Error::Image { path: path.into(), cause };
        let elf = Elf::read(&file).map_err(failed)?;
        let identity = identify(&elf)?;
        let layout = Layout::of(&elf).map_err(failed)?;
        let mappable = is_mappable(&file);
        Ok((Self { path: path.into(), file, metadata, layout, mappable }, identity))
    }

    pub fn is(&self, other: &Metadata) -> bool {
        same_file(&self.metadata, other)
    }
}

pub fn open_regular(path: &Path) -> Result<(File, Metadata), Error> {
    let failed = |cause| Error::Open { path: path.into(), cause };
    // Without O_NONBLOCK, a FIFO would hang us.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path).map_err(failed)?;
    let metadata = file.metadata().map_err(failed)?;
    if metadata.is_file() { Ok((file, metadata)) } else { Err(Error::NotAFile(path.into())) }
}

pub fn is_mappable(file: &File) -> bool {
    !fstatvfs(file).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NOEXEC))
}

pub fn same_file(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

pub struct Image {
    pub program: Program,
    pub notes: Notes,
    /// Nabla, Spt or Hvt.
    pub target: Target,
}

impl Image {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let (mut program, (notes, target)) = Program::read(path, |elf| {
            let notes = Notes::of(elf).map_err(|cause| Error::Image { path: path.into(), cause })?;
            let target = check_abi(path, &notes)?;
            Ok((notes, target))
        })?;
        if target != Target::Nabla {
            if program.layout.position_independent {
                let cause = solo5_image::Error::Inconsistent("spt and hvt images lie at a fixed address");
                return Err(Error::Image { path: path.into(), cause });
            }
            split_constants_from_code(&mut program.layout, notes.manifest_address);
        }
        Ok(Self { program, notes, target })
    }
}

fn check_abi(path: &Path, notes: &Notes) -> Result<Target, Error> {
    let path = || path.to_owned();
    let (target, known) = match (Target::from_number(notes.target), notes.abi_version) {
        (Some(target @ Target::Nabla), nabla::VERSION) | (Some(target @ (Target::Spt | Target::Hvt)), 1 | 2) => {
            return Ok(target);
        }
        (Some(target @ Target::Nabla), _) => (target, "version 1"),
        (Some(target @ (Target::Spt | Target::Hvt)), _) => (target, "versions 1 and 2"),
        (Some(target), _) => return Err(Error::Target { path: path(), target: target.name() }),
        (None, _) => return Err(Error::UnknownTarget { path: path(), target: notes.target }),
    };
    Err(Error::AbiVersion { path: path(), target: target.name(), version: notes.abi_version, known })
}

/// Solo5 puts the notes and the read-only data in the code's segment, from the page after the code. Mapped without
/// the right to run, their bytes are no danger to the keys.
fn split_constants_from_code(layout: &mut Layout, boundary: u64) {
    let holds = |it: &Segment| it.executable && it.address <= layout.entry && boundary < it.address + it.file_size;
    let Some(at) = layout.segments.iter().position(holds) else { return };
    if boundary > layout.entry && boundary.is_multiple_of(PAGE) {
        let whole = layout.segments[at];
        let (code, rest) = (boundary - whole.address, whole.address + whole.file_size - boundary);
        let constants = Segment {
            address: boundary,
            offset: whole.offset + code,
            file_size: rest,
            memory_size: rest,
            executable: false,
            ..whole
        };
        layout.segments.splice(at..=at, [Segment { file_size: code, memory_size: code, ..whole }, constants]);
    }
}

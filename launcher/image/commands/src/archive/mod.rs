//! Reads archives of images, and packs what they hold. Every byte of an archive is hostile.
//!
//! This file gives the files of an archive or of a layout's folder, read where they lie.

mod compression;
mod config;
mod digest;
mod error;
mod layer;
mod manifest;
pub mod tar;
mod transfer;
mod unpack;
pub mod writing;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom, Take};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use compression::Compression;
pub use config::ImageConfig;
pub use digest::Digest;
pub use error::{BadMember, Error, Result, shown};
pub use layer::{Root, WHITEOUT};
pub use manifest::{Given, IMAGE_NAME, find, parse};
use nabla_home::Scratch;
use nabla_image_cli::Unpacking;
pub use transfer::{Allowance, Progress, Watched};
pub use unpack::pack;

use self::tar::{Kind, RECORD};

const MOST_MEMBERS: usize = 100_000;

pub enum Archive {
    Folder(PathBuf),
    Tar(File, HashMap<Vec<u8>, Place>),
}

pub enum Place {
    /// An offset and a size.
    Data(u64, u64),
    /// `docker save` stores a repeated layer once.
    SameAs(Vec<u8>),
}

/// `None` if the path leads out of its root.
pub fn components(path: &[u8]) -> Option<Vec<&[u8]>> {
    let mut names = Vec::new();
    for name in path.split(|byte| *byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => _ = names.pop()?,
            name => names.push(name),
        }
    }
    Some(names)
}

pub fn plain(path: &[u8]) -> Option<Vec<u8>> {
    Some(components(path)?.join(&b'/'))
}

/// A pipe, or what a compressed file holds, is first copied into `scratch`.
pub fn uncompressed(mut file: File, scratch: &Scratch, options: &Unpacking) -> Result<File> {
    if !file.metadata()?.is_file() {
        file = spool(file, &scratch.path.join("received"), options)?;
    }
    let mut start = [0; 8];
    _ = file.read_at(&mut start, 0)?;
    file.rewind()?;
    let whole = scratch.path.join("whole");
    match Compression::of(&start) {
        Compression::None => {}
        Compression::Other(program) => {
            let mut command = Command::new(program);
            let child = command.arg("-dc").stdin(file).stdout(Stdio::piped()).spawn();
            let mut child = child.map_err(|cause| Error::NoDecompressor { program, cause })?;
            let spooled = spool(child.stdout.take().expect("it is piped"), &whole, options);
            let status = child.wait()?;
            file = spooled?;
            if !status.success() {
                return Err(Error::DecompressorFailed(program));
            }
        }
        known => file = spool(known.undo(BufReader::with_capacity(1 << 16, file))?, &whole, options)?,
    }
    Ok(file)
}

impl Archive {
    pub fn of_file(file: File, scratch: &Scratch, options: &Unpacking) -> Result<Self> {
        let file = uncompressed(file, scratch, options)?;
        let places = index(&file)?;
        Ok(Self::Tar(file, places))
    }

    /// The reader is good until the next call.
    fn open(&self, name: &str) -> Result<Take<File>> {
        let missing = || Error::Missing(name.into());
        let mut path = plain(name.as_bytes()).ok_or_else(missing)?;
        match self {
            Self::Folder(folder) => {
                let path = folder.join(String::from_utf8_lossy(&path).as_ref());
                let opened = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path);
                let file = opened.map_err(|it| if it.kind() == ErrorKind::NotFound { missing() } else { it.into() })?;
                let size = Some(file.metadata()?).filter(|it| it.is_file()).ok_or_else(missing)?.len();
                Ok(file.take(size))
            }
            Self::Tar(file, places) => {
                for _ in 0..8 {
                    match places.get(&path).ok_or_else(missing)? {
                        Place::SameAs(other) => path.clone_from(other),
                        Place::Data(offset, size) => {
                            let mut file = file.try_clone()?;
                            file.seek(SeekFrom::Start(*offset))?;
                            return Ok(file.take(*size));
                        }
                    }
                }
                Err(missing())
            }
        }
    }

    fn has(&self, name: &str) -> bool {
        !matches!(self.open(name), Err(Error::Missing(_)))
    }
}

fn spool(source: impl Read, path: &Path, options: &Unpacking) -> Result<File> {
    let mut file = File::options().read(true).write(true).create_new(true).open(path)?;
    std::fs::remove_file(path)?;
    let (mut allowance, mut progress) = (Allowance::new(options), Progress::new("read", None, options));
    let watch = |piece: &[u8]| {
        progress.advance(piece.len());
        allowance.spend(piece.len() as u64)
    };
    let mut source = BufReader::with_capacity(1 << 18, Watched(source, watch));
    io::copy(&mut source, &mut file)?;
    Ok(file)
}

fn index(mut file: &File) -> Result<HashMap<Vec<u8>, Place>> {
    let (mut places, length) = (HashMap::new(), file.metadata()?.len());
    file.rewind()?;
    while let Some(member) = tar::next(&mut file)? {
        let offset = file.stream_position()?;
        if offset + member.size > length {
            return Err(Error::CutShort);
        }
        file.seek(SeekFrom::Start(offset + member.size.next_multiple_of(RECORD)))?;
        let place = match member.kind {
            Kind::File => Some(Place::Data(offset, member.size)),
            Kind::Link(target) => plain(&[&member.path, &b"/../"[..], &target].concat()).map(Place::SameAs),
            Kind::HardLink(target) => plain(&target).map(Place::SameAs),
            _ => None,
        };
        places.extend(plain(&member.path).zip(place));
        if places.len() > MOST_MEMBERS {
            return Err(Error::TooManyMembers);
        }
    }
    Ok(places)
}

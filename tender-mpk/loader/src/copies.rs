//! Runs a unikernel from a copy of its file, so that its user may touch, overwrite or truncate the file meanwhile.
//!
//! A private mapping shows whatever is written to its file later, and a sealed guest has no call to map it anew. The
//! copies are kept as files, so that instances share their pages, perf finds their symbols, and a later start copies nothing.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, ErrorKind, Seek};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat};

use crate::image::{Program, is_mappable};
use crate::{Error, lease};

/// Of all copies together. A larger file runs in place.
const MOST_BYTES: u64 = 1 << 30;
const MOST_COPIES: usize = 64;
/// The coarsest clock of any file system. A second change within it may leave a file's times as they were.
const TIME_STEP: Duration = Duration::from_secs(2);

pub fn detach(program: &mut Program) -> Result<(), Error> {
    if program.metadata.len() <= MOST_BYTES {
        let copy = kept_copy(program).or_else(|_| lease::sealed_copy(&program.file));
        (program.file, program.mappable) =
            (copy.map_err(|cause| Error::Open { path: program.path.clone(), cause })?, true);
    }
    Ok(())
}

fn kept_copy(Program { path, file, metadata, .. }: &Program) -> io::Result<File> {
    let (folder, it) = (own_folder()?, metadata);
    let version = format!("{:x}-{:x}-{:x}-{:x}.{:x}", it.dev(), it.ino(), it.len(), it.ctime(), it.ctime_nsec());
    let place = folder.join(version).join(path.file_name().ok_or(ErrorKind::InvalidInput)?);
    match File::open(&place) {
        Ok(copy) if is_mappable(&copy) && is_current(&copy, file, metadata)? => return Ok(copy),
        Ok(_) => fs::remove_file(&place)?,
        Err(_) => {}
    }
    make(&folder, &place, file, metadata.len())?;
    File::open(place)
}

/// Others may make names in the temporary folder too.
fn own_folder() -> io::Result<PathBuf> {
    let we = rustix::process::geteuid().as_raw();
    let folder = std::env::temp_dir().join(format!("solo5-nabla-{we}"));
    let found = fs::symlink_metadata(&folder).or_else(|_| {
        // Another start may have been first.
        _ = DirBuilder::new().mode(0o700).create(&folder);
        fs::symlink_metadata(&folder)
    })?;
    let is_ours = found.is_dir() && found.uid() == we && found.mode() & 0o077 == 0;
    if is_ours { Ok(folder) } else { Err(ErrorKind::PermissionDenied.into()) }
}

/// A copy's time of last modification is when it was last known to equal the original.
fn is_current(copy: &File, original: &File, metadata: &Metadata) -> io::Result<bool> {
    let (known, now) = (copy.metadata()?, SystemTime::now());
    let changed = UNIX_EPOCH + Duration::from_secs(metadata.ctime().try_into().unwrap_or(0));
    if known.len() != metadata.len() || known.modified()? > changed + 2 * TIME_STEP {
        return Ok(known.len() == metadata.len());
    }
    let (mut ours, mut theirs) = (vec![0; 32 << 10], vec![0; 32 << 10]);
    for offset in (0..known.len()).step_by(ours.len()) {
        let length = usize::try_from(known.len() - offset).map_or(ours.len(), |left| left.min(ours.len()));
        copy.read_exact_at(&mut ours[..length], offset)?;
        original.read_exact_at(&mut theirs[..length], offset)?;
        if ours != theirs {
            return Ok(false);
        }
    }
    copy.set_modified(now).map(|()| true)
}

/// It gets its name only when it is whole, and on the disk.
fn make(folder: &Path, place: &Path, mut original: &File, size: u64) -> io::Result<()> {
    let mut copy =
        File::from(rustix::fs::open(folder, OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC, Mode::RUSR)?);
    if !is_mappable(&copy) {
        return Err(ErrorKind::Unsupported.into());
    }
    make_room(folder, size)?;
    let started = SystemTime::now();
    original.rewind()?;
    io::copy(&mut original, &mut copy)?;
    copy.set_modified(started)?;
    copy.sync_all()?;
    fs::create_dir_all(place.parent().unwrap_or(folder))?;
    match linkat(CWD, nabla_host::descriptors::path(&copy), CWD, place, AtFlags::SYMLINK_FOLLOW) {
        Ok(()) | Err(rustix::io::Errno::EXIST) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Removes the oldest copies. Guests that run them keep their pages.
fn make_room(folder: &Path, mut bytes: u64) -> io::Result<()> {
    let describe = |entry: fs::DirEntry| {
        let sizes = fs::read_dir(entry.path()).ok()?.filter_map(|copy| Some(copy.ok()?.metadata().ok()?.len()));
        Some((entry.metadata().ok()?.modified().ok()?, sizes.sum::<u64>(), entry.path()))
    };
    let mut versions: Vec<_> = fs::read_dir(folder)?.filter_map(|entry| describe(entry.ok()?)).collect();
    versions.sort();
    for (newer, (_, size, path)) in versions.into_iter().rev().enumerate() {
        bytes += size;
        if newer + 1 >= MOST_COPIES || bytes > MOST_BYTES {
            // Another start may be removing it too.
            _ = fs::remove_dir_all(path);
        }
    }
    Ok(())
}

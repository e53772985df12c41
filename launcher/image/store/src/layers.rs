//! The layers that images share: a file for each, named by the digest of its tar stream.
//!
//! Nothing counts a layer's users, so a killed command can leave no count wrong. A layer is removed once a look at all
//! images finds none that lists it.

use std::collections::HashSet;
use std::fs::{self, File, Metadata};
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use nabla_home::{self as home, cannot};
use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};

use crate::{Config, Error, FOLDER, Unreadable};

/// An image without layers is itself the layer that `save` and `commit` make of it, under a second name that ends so.
pub const IMAGE_SUFFIX: &str = ".image";

/// What an image has that keeps its files' data in layers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layered {
    /// The bytes of the image's file that are its OCI configuration, whose digest is its ID.
    pub configuration: Range<u64>,
    /// The lowest first.
    pub layers: Vec<Layer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    /// Of its file: 64 hexadecimal digits, and perhaps [`IMAGE_SUFFIX`].
    pub name: String,
    /// The bytes of the root that are the first of its file. None if the root has no data there.
    pub place: Option<Range<u64>>,
}

fn folder() -> Result<PathBuf, Error> {
    Ok(home::folder(FOLDER)?.join(".layers"))
}

pub fn path(name: &str) -> Result<PathBuf, Error> {
    let digest = name.strip_suffix(IMAGE_SUFFIX).unwrap_or(name);
    let is_digest = digest.len() == 64 && digest.bytes().all(|digit| digit.is_ascii_hexdigit());
    if is_digest { Ok(folder()?.join(name)) } else { Err(Error::LayerName(name.into())) }
}

/// No layer is removed while the result is open.
pub fn hold() -> Result<File, Error> {
    let folder = folder()?;
    home::make_folder(&folder)?;
    let lock = File::open(&folder).map_err(cannot("open", &folder))?;
    flock(&lock, FlockOperation::LockShared).map_err(cannot("lock", &folder))?;
    Ok(lock)
}

/// Each that is stored, with its name.
pub fn all() -> Result<Vec<(String, Metadata)>, Error> {
    let entries = fs::read_dir(folder()?).into_iter().flatten().flatten();
    Ok(entries.filter_map(|it| Some((it.file_name().into_string().ok()?, it.metadata().ok()?))).collect())
}

/// That under which an image without layers is stored as one, if it is.
pub fn name_of(image: &Metadata) -> Option<String> {
    let entries = fs::read_dir(folder().ok()?).ok()?.flatten();
    let is_same = |other: Metadata| (other.dev(), other.ino()) == (image.dev(), image.ino());
    let mut images = entries.filter(|it| it.file_name().as_encoded_bytes().ends_with(IMAGE_SUFFIX.as_bytes()));
    images.find(|it| it.metadata().is_ok_and(is_same))?.file_name().into_string().ok()
}

/// What a file takes of the disk.
pub fn room(file: &Metadata) -> u64 {
    file.len().min(file.blocks() * 512)
}

/// Removes those that neither an image with a name has, nor one of `others`, and returns the bytes that this frees.
///
/// While another command [holds](hold) the layers it does nothing, as that command calls it afterwards.
pub fn remove_unused<Others: Iterator<Item = PathBuf>>(others: impl FnOnce() -> Option<Others>) -> Result<u64, Error> {
    let Ok(lock) = File::open(folder()?) else { return Ok(0) };
    let stored = if flock(&lock, FlockOperation::NonBlockingLockExclusive).is_ok() { all()? } else { Vec::new() };
    if stored.is_empty() {
        return Ok(0);
    }
    let named = crate::names()?.iter().map(crate::path_of).collect::<Result<Vec<_>, _>>()?;
    let Some(others) = others() else { return Ok(0) };
    let (mut names, mut files) = (HashSet::new(), HashSet::new());
    for path in named.into_iter().chain(others) {
        let read = |file: File| Ok((file.metadata()?.ino(), Config::read(&file)?));
        match File::open(path).map_err(Unreadable::from).and_then(read) {
            Ok((inode, config)) => {
                files.insert(inode);
                names.extend(config.layered.into_iter().flat_map(|it| it.layers).map(|layer| layer.name));
            }
            Err(Unreadable::Damaged) => {}
            Err(Unreadable::Host(cause)) if matches!(cause.kind(), NotFound | NotADirectory) => {}
            // It may need any of them.
            Err(_) => return Ok(0),
        }
    }
    let unused = stored.iter().filter(|(name, file)| !names.contains(name) && !files.contains(&file.ino()));
    let removed = unused.filter(|(name, _)| path(name).is_ok_and(|path| fs::remove_file(path).is_ok()));
    Ok(removed.filter(|(_, file)| file.nlink() == 1).map(|(_, file)| room(file)).sum())
}

//! An instance's own link to its image's file, which so outlasts `rmi` and `build`.
//!
//! It is `image` in the instance's folder. Where the images are on another file system, the link lies beside them, and
//! `image` is a symbolic link to that.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use nabla_home::{self as home, Error};
use nabla_host::descriptors;
use nabla_image::{Image, Name};
use rustix::fs::{AtFlags, CWD, linkat};
use rustix::io::Errno;

use crate::instance::Instance;

const IMAGE: &str = "image";

fn beside_images(id: &OsStr) -> Result<PathBuf, Error> {
    Ok(home::folder("images")?.join(".kept").join(id))
}

/// Where no link is allowed, as to another user's file, each start finds the image by its name.
pub fn keep(image: &File, folder: &Path, id: &str) -> io::Result<()> {
    let link = |path: &Path| linkat(CWD, descriptors::path(image), CWD, path, AtFlags::SYMLINK_FOLLOW);
    let mut outcome = link(&folder.join(IMAGE));
    if outcome == Err(Errno::XDEV) {
        let path = beside_images(id.as_ref()).map_err(io::Error::other)?;
        // This comes first, so that whoever clears up after a killed command finds the other.
        symlink(std::path::absolute(&path)?, folder.join(IMAGE))?;
        outcome = home::make_folder(&path.with_file_name("")).map_or(Ok(()), |()| link(&path));
    }
    match outcome {
        // Its name may stand for another image by now, and its layers may be gone.
        Err(_) if image.metadata()?.nlink() == 0 => Err(io::Error::other(nabla_image::Error::Replaced)),
        Err(cause @ (Errno::NOSPC | Errno::DQUOT)) => Err(cause.into()),
        _ => Ok(()),
    }
}

/// Only the link's last name counts, since the home may have moved.
fn elsewhere(folder: &Path) -> Option<PathBuf> {
    beside_images(fs::read_link(folder.join(IMAGE)).ok()?.file_name()?).ok()
}

pub fn path(folder: &Path) -> PathBuf {
    elsewhere(folder).unwrap_or_else(|| folder.join(IMAGE))
}

pub fn open(folder: &Path, name: &Name) -> Result<Image, nabla_image::Error> {
    match File::open(path(folder)) {
        Ok(file) => Image::from_file(name.clone(), file),
        Err(_) => Image::open(name.clone())?.ok_or_else(|| nabla_image::Error::NoSuchName(name.clone())),
    }
}

impl Instance {
    /// The one that it was made from. None for a unikernel's file.
    pub fn image(&self) -> Result<Option<Image>, nabla_image::Error> {
        self.record.image_name().map(|name| open(&self.path(""), &Name::require(name.as_ref())?)).transpose()
    }

    /// What its files take of the disk, without an image that has another name too.
    pub fn own_bytes(&self) -> u64 {
        let files = fs::read_dir(self.path("")).into_iter().flatten().flatten();
        let files = files.filter_map(|entry| fs::metadata(entry.path()).ok());
        files.filter(|file| file.nlink() == 1).map(|file| file.blocks() * 512).sum()
    }
}

/// Call it before the folder is removed.
pub fn release(folder: &Path) {
    _ = elsewhere(folder).map(fs::remove_file);
}

//! The store of images. Every start of an image goes through here, so it takes no large library: making images is the
//! job of `launcher/image/commands`.

mod catalog;
mod error;
mod format;
mod health;
pub mod layers;
mod name;
mod pinned;
mod sandbox;
mod unikernel;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

pub use catalog::Catalog;
pub use error::Error;
pub use format::{Config, Unreadable};
pub use health::HealthCheck;
use nabla_home::{self as home, cannot};
pub use name::{BadName, Name};
pub use pinned::Pinned;
pub use sandbox::Sandbox;
pub use unikernel::Unikernel;

const FOLDER: &str = "images";
const SHORT_ID: usize = 12;
pub const LISTING_HINT: &str = "`solo5-nabla images` lists them";

pub struct Image {
    pub name: Name,
    pub file: File,
    pub config: Config,
}

fn path_of(name: &Name) -> Result<PathBuf, Error> {
    Ok(home::folder(FOLDER)?.join(name.file_name()))
}

/// For images that are being made.
pub fn scratch() -> Result<home::Scratch, Error> {
    Ok(home::Scratch::new(FOLDER)?)
}

pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

/// For an image that is built here.
pub fn new_id() -> io::Result<String> {
    let mut bytes = [0_u8; 32];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes.map(|byte| format!("{byte:02x}")).concat())
}

/// A store that is missing, or is another user's, has no images.
pub fn stored_name(name: &Name) -> Option<Name> {
    let folder = home::folder(FOLDER).ok()?;
    name.forms().into_iter().find(|form| folder.join(form.file_name()).exists())
}

/// Whether `run` takes it for an ID, and not for a name.
pub fn is_id(word: &OsStr) -> bool {
    word.len() >= SHORT_ID && catalog::id_digits(word).is_some()
}

impl Image {
    /// The name may also be an ID, as long as `images` shows it or longer.
    pub fn open(name: Name) -> Result<Option<Self>, Error> {
        let id = if name.tag == "latest" { &name.repository } else { &format!("{name}") };
        let by_id = || match is_id(id.as_ref()) {
            true => Catalog::read()?.with_id(id.as_ref()).map(|names| names.into_iter().next()),
            false => Ok(None),
        };
        stored_name(&name).map_or_else(by_id, |stored| Ok(Some(stored)))?.map(Self::open_stored).transpose()
    }

    pub fn open_pinned(pinned: &Pinned) -> Result<Self, Error> {
        Self::open_stored(pinned.find(&Catalog::read()?)?.remove(0))
    }

    /// `name` is exactly what it is stored as.
    pub fn open_stored(name: Name) -> Result<Self, Error> {
        let path = path_of(&name)?;
        Self::from_file(name, File::open(&path).map_err(cannot("open", path))?)
    }

    pub fn layers(&self) -> &[layers::Layer] {
        self.config.layered.as_ref().map_or(&[], |layered| &layered.layers)
    }

    /// Once it is open, nothing that happens to the image's name can take it away.
    pub fn open_layer(&self, name: &str) -> Result<File, Error> {
        File::open(layers::path(name)?).map_err(|cause| match self.file.metadata() {
            Ok(file) if file.nlink() == 0 => Error::Replaced,
            _ => Error::Layer { name: self.name.clone(), cause },
        })
    }

    /// The OCI's, which only an image with layers has.
    pub fn configuration(&self) -> io::Result<Option<Vec<u8>>> {
        let Some(place) = self.config.layered.as_ref().map(|it| &it.configuration) else { return Ok(None) };
        let length = place.end.min(self.file.metadata()?.len()).saturating_sub(place.start);
        let mut bytes = vec![0; usize::try_from(length).map_err(io::Error::other)?];
        self.file.read_exact_at(&mut bytes, place.start).map(|()| Some(bytes))
    }

    /// For a file that may have left the store. `name` is for messages.
    pub fn from_file(name: Name, file: File) -> Result<Self, Error> {
        match Config::read(&file) {
            Ok(config) => Ok(Self { name, file, config }),
            Err(cause) => Err(Error::Unreadable { name, cause }),
        }
    }
}

/// Turns the EROFS file at `root` into the image `name`.
pub fn store(name: &Name, root: &Path, config: &Config) -> Result<(), Error> {
    let path = path_of(&name.familiar())?;
    let finish = || -> io::Result<()> {
        let file = File::options().write(true).open(root)?;
        config.append_to(&file)?;
        rustix::fs::fchmod(&file, 0o444.into())?;
        file.sync_all()?;
        fs::rename(root, &path)?;
        home::sync_folder_of(&path)
    };
    Ok(finish().map_err(cannot("write", &path))?)
}

/// Both names then stand for one file. An image that had the new name loses it.
pub fn add_name(stored: &Name, new: &Name) -> Result<(), Error> {
    let (scratch, path) = (scratch()?, path_of(&new.familiar())?);
    let link = scratch.path.join("image");
    fs::hard_link(path_of(stored)?, &link)
        .and_then(|()| fs::rename(&link, &path))
        .and_then(|()| home::sync_folder_of(&path))
        .map_err(cannot("write", &path))?;
    Ok(())
}

pub fn remove(stored: &Name) -> Result<(), Error> {
    let path = path_of(stored)?;
    Ok(fs::remove_file(&path).map_err(cannot("remove", &path))?)
}

/// All that are stored, in order.
pub fn names() -> Result<Vec<Name>, Error> {
    let files = home::names_in(&home::folder(FOLDER)?)?;
    let mut names: Vec<_> = files.iter().filter_map(|file| Name::of_file(file.as_ref())).collect();
    names.sort();
    Ok(names)
}

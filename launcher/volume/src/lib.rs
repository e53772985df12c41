//! ext4 volumes: each is a sparse file in the home, or a volume of the shared storage server.

mod device;
mod error;
mod ext4;
pub mod files;
mod fill;
pub mod layer;
mod shared;
mod space;

use std::fs::File;
use std::path::{Path, PathBuf};

use blk_client::Source;
pub use blk_client::board::between_turns;
pub use error::Error;
pub use fill::ImageFolder;
use nabla_home::cannot;
use nabla_spec::VolumeName;
pub use space::host_free;

/// A volume, which may not exist yet.
pub struct Volume {
    name: VolumeName,
    place: Place,
}

enum Place {
    File(PathBuf),
    /// The shared server's socket.
    Server(PathBuf),
}

/// What a volume is made with.
#[derive(Clone, Copy, Default)]
pub struct NewVolume<'a> {
    pub size: Option<u64>,
    pub owner: Owner,
    /// Its owner replaces the other.
    pub contents: Option<ImageFolder<'a>>,
    /// A volume that exists doesn't get them, even if it is empty.
    pub stays_empty: bool,
}

/// Whose a new volume's top folder is.
#[derive(Clone, Copy, Default)]
pub struct Owner {
    pub user: u32,
    pub group: u32,
}

impl Volume {
    /// `server` is the socket of the shared storage server, if the volume is that one's. It changes nothing.
    pub fn locate(name: &VolumeName, server: Option<&Path>) -> Result<Self, Error> {
        let place = match server {
            Some(socket) => Place::Server(socket.into()),
            None => Place::File(files::path(name)?),
        };
        Ok(Self { name: name.clone(), place })
    }

    pub fn name(&self) -> &VolumeName {
        &self.name
    }

    /// What to attach as its block device.
    pub fn source(&self) -> Source {
        match &self.place {
            Place::File(path) => Source::Shared(path.clone()),
            Place::Server(_) => Source::Volume(self.name.to_string()),
        }
    }

    /// The bytes that the host's disk has free, if the volume is a file there.
    pub fn host_free(&self) -> Option<u64> {
        let Place::File(path) = &self.place else { return None };
        host_free(&File::open(path).ok()?)
    }

    /// A file that exists gets the contents if it is empty, and is otherwise left as it is.
    pub fn make_if_new(&self, new: &NewVolume) -> Result<(), Error> {
        match &self.place {
            Place::File(path) => files::make_if_new(&self.name, path, new),
            Place::Server(socket) => shared::make_if_new(socket, self.name.as_str(), new),
        }
    }

    /// For a guest that has had it before, and must not get an empty one in place of its data.
    pub fn require_existing(&self) -> Result<(), Error> {
        let (exists, place, command) = match &self.place {
            Place::File(path) => (path.try_exists().map_err(cannot("open", path))?, path, "solo5-nabla"),
            Place::Server(socket) => (shared::exists(socket, self.name.as_str())?, socket, "solo5-blkserver"),
        };
        if exists { Ok(()) } else { Err(Error::Gone { name: self.name.clone(), place: place.clone(), command }) }
    }
}

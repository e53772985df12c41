//! Finds an image's ext4 volumes, and makes them on first use.

mod ext4;
mod mount;
mod shared;

use std::env;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use blk_client::{Device, Source, control};
pub use mount::Mount;
use tender_loader::{BlockOptions, Shown};

use crate::home::{self, Scratch};
use crate::linux::User;
use crate::{Error, cannot};

const MAX_VOLUMES: usize = 16;
/// The file is sparse, so it takes only what is written.
const DEFAULT_SIZE: u64 = 16 << 30;

pub struct Volume {
    mount: Mount,
    device: String,
    place: Place,
    /// The user and group of a new volume's top folder.
    owner: (u32, u32),
}

enum Place {
    File(PathBuf),
    /// The shared server's socket.
    Server(PathBuf),
}

/// Returns them in the order to mount them.
pub fn locate(mut mounts: Vec<Mount>, socket: Option<&Path>, user: &User) -> Result<Vec<Volume>, Error> {
    if mounts.len() > MAX_VOLUMES {
        return Err(format!("a guest has at most {MAX_VOLUMES} volumes; leave some out").into());
    }
    mounts.sort_by(|one, other| one.path.cmp(&other.path));
    let is_shared = socket.is_some() || env::var_os("SOLO5_BLKSERVER").is_some_and(|socket| !socket.is_empty());
    let mut volumes = Vec::<Volume>::new();
    for mount in mounts {
        if volumes.iter().any(|other| other.mount.path == mount.path) {
            return Err(format!("two volumes are mounted on {}; leave one out", Shown(&mount.path)).into());
        }
        if volumes.iter().any(|other| other.mount.volume == mount.volume) {
            return Err(format!("the volume '{}' is mounted twice; leave one out", mount.volume).into());
        }
        let place = match is_shared {
            true => Place::Server(control::socket_path(socket)),
            false => Place::File(home::folder("volumes")?.join(format!("{}.ext4", mount.volume))),
        };
        volumes.push(Volume { mount, device: format!("volume{}", volumes.len()), place, owner: (user.id, user.group) });
    }
    Ok(volumes)
}

impl Volume {
    pub fn mount(&self) -> libos_launch::Mount {
        let Mount { volume, path, read_only, .. } = &self.mount;
        let path = path.as_os_str().as_bytes().into();
        libos_launch::Mount { device: self.device.clone(), volume: volume.clone(), path, read_only: *read_only }
    }

    pub fn block(&self) -> BlockOptions {
        let source = match &self.place {
            Place::File(path) => Source::File(path.clone()),
            Place::Server(_) => Source::Volume(self.mount.volume.clone()),
        };
        let (name, read_only) = (self.device.clone(), self.mount.read_only);
        BlockOptions { device: Device { name, source, sector_size: None, read_only, uncached: false }, direct: false }
    }

    pub fn make_if_new(&self) -> Result<(), Error> {
        match &self.place {
            Place::File(path) => self.make_file(path),
            Place::Server(socket) => shared::make_if_new(socket, &self.mount, self.owner),
        }
    }

    fn make_file(&self, path: &Path) -> Result<(), Error> {
        let mut start = [0; ext4::BLOCK];
        match File::open(path).and_then(|file| file.read_exact_at(&mut start, 0)) {
            Ok(()) if ext4::starts(&start) => return Ok(()),
            Err(cause) if cause.kind() == ErrorKind::NotFound => {}
            Err(cause) if cause.kind() != ErrorKind::UnexpectedEof => return Err(cannot("read", path)(cause)),
            _ => {
                return Err(
                    format!("{} is not an ext4 volume; move it away, or name another volume", Shown(path)).into()
                );
            }
        }
        let scratch = Scratch::new()?;
        let new = ext4::make(&scratch, self.mount.size.unwrap_or(DEFAULT_SIZE), self.owner)?;
        home::make_folder(&path.with_file_name(""))?;
        // Unlike a rename, a link can't replace the volume that another guest has made meanwhile.
        match fs::hard_link(new, path).and_then(|()| home::sync_folder_of(path)) {
            Err(cause) if cause.kind() != ErrorKind::AlreadyExists => Err(cannot("make", path)(cause)),
            _ => Ok(()),
        }
    }
}

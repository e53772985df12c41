//! Finds an image's ext4 volumes and the host's folders, and makes them on first use.

mod ext4;
mod folders;
mod mount;
mod shared;
mod tmpfs;

use std::env;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use blk_client::{Device, Source, control};
use folders::Folders;
use libos_launch::MountKind;
pub use mount::{MIN_SIZE, Mount, arrange, check_name};
use nabla_host::text::Shown;
use tender_loader::BlockOptions;

use crate::home::{self, Scratch};
use crate::linux::User;
use crate::{Error, cannot};

const MAX_VOLUMES: usize = 16;
/// The file is sparse, so it takes only what is written.
const DEFAULT_SIZE: u64 = 16 << 30;

struct Volume {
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

/// All that a guest mounts.
#[derive(Default)]
pub struct Mounts {
    in_order: Vec<libos_launch::Mount>,
    volumes: Vec<Volume>,
    folders: Folders,
}

/// They are mounted in this order. It changes nothing.
pub fn locate(mounts: Vec<Mount>, socket: Option<&Path>, user: &User) -> Result<Mounts, Error> {
    let owner = (user.id, user.group);
    let mut all = Mounts { folders: Folders::new(owner), ..Mounts::default() };
    for mut mount in mounts {
        let (path, read_only, flags) = (mount.path.as_os_str().as_bytes().into(), mount.read_only, mount.flags);
        let (kind, device, volume) = match (mount.in_guest.take(), &mount.host) {
            (Some(kind), _) => (kind, String::new(), "tmpfs".into()),
            (_, Some(host)) => (all.folders.add(host, read_only)?, String::new(), Shown(host).to_string()),
            (None, None) => {
                let volume = all.add_volume(mount, socket, owner)?;
                (MountKind::Volume, volume.device.clone(), volume.mount.volume.clone())
            }
        };
        all.in_order.push(libos_launch::Mount { kind, device, volume, path, read_only, flags });
    }
    Ok(all)
}

impl Mounts {
    fn add_volume(&mut self, mount: Mount, socket: Option<&Path>, owner: (u32, u32)) -> Result<&Volume, Error> {
        let index = self.volumes.len();
        if index == MAX_VOLUMES {
            return Err(format!("a guest has at most {MAX_VOLUMES} volumes; leave some out").into());
        }
        if self.volumes.iter().any(|other| other.mount.volume == mount.volume) {
            return Err(format!("the volume '{}' is mounted twice; leave one out", mount.volume).into());
        }
        let is_shared = socket.is_some() || env::var_os("SOLO5_BLKSERVER").is_some_and(|socket| !socket.is_empty());
        let place = match is_shared {
            true => Place::Server(control::socket_path(socket)),
            false => Place::File(file_of(&mount.volume)?),
        };
        self.volumes.push(Volume { mount, device: format!("volume{index}"), place, owner });
        Ok(&self.volumes[index])
    }

    pub fn launch(&self) -> Vec<libos_launch::Mount> {
        self.in_order.clone()
    }

    pub fn blocks(&self) -> Vec<BlockOptions> {
        self.volumes.iter().map(Volume::block).collect()
    }

    pub fn folders(&self) -> Option<tender_loader::Folders> {
        self.folders.for_loader()
    }

    /// For a guest that has had its volumes before, and must not get an empty one in place of its data.
    pub fn require_existing(&self) -> Result<(), Error> {
        for Volume { mount: Mount { volume, .. }, place, .. } in &self.volumes {
            let (exists, place, command) = match place {
                Place::File(path) => (path.try_exists().map_err(cannot("open", path))?, path, "solo5-nabla"),
                Place::Server(socket) => (shared::exists(socket, volume)?, socket, "solo5-blkserver"),
            };
            if !exists {
                let advice = format!("put it back, or make an empty one with `{command} volume create`");
                return Err(format!("the volume '{volume}' has gone from {}; {advice}", Shown(place)).into());
            }
        }
        Ok(())
    }

    /// Makes the volumes and the host's folders that don't exist yet.
    pub fn make_new(&self) -> Result<(), Error> {
        self.folders.make_new()?;
        self.volumes.iter().try_for_each(Volume::make_if_new)
    }
}

impl Volume {
    fn block(&self) -> BlockOptions {
        let source = match &self.place {
            Place::File(path) => Source::File(path.clone()),
            Place::Server(_) => Source::Volume(self.mount.volume.clone()),
        };
        let (name, read_only) = (self.device.clone(), self.mount.read_only);
        BlockOptions { device: Device { name, source, sector_size: None, read_only, uncached: false }, direct: false }
    }

    fn make_if_new(&self) -> Result<(), Error> {
        match &self.place {
            Place::File(path) => make_file(path, self.mount.size, self.owner),
            Place::Server(socket) => shared::make_if_new(socket, &self.mount, self.owner),
        }
    }
}

pub fn file_of(volume: &str) -> Result<PathBuf, Error> {
    Ok(home::folder("volumes")?.join(format!("{volume}.ext4")))
}

/// One that exists is left as it is.
pub fn make_file(path: &Path, size: Option<u64>, owner: (u32, u32)) -> Result<(), Error> {
    let mut start = [0; ext4::BLOCK];
    match File::open(path).and_then(|file| file.read_exact_at(&mut start, 0)) {
        Ok(()) if ext4::starts(&start) => return Ok(()),
        Err(cause) if cause.kind() == ErrorKind::NotFound => {}
        Err(cause) if cause.kind() != ErrorKind::UnexpectedEof => return Err(cannot("read", path)(cause)),
        _ => {
            return Err(format!("{} is not an ext4 volume; move it away, or name another volume", Shown(path)).into());
        }
    }
    let scratch = Scratch::new("volumes")?;
    let new = ext4::make(&scratch, size.unwrap_or(DEFAULT_SIZE), owner)?;
    home::make_folder(&path.with_file_name(""))?;
    // Unlike a rename, a link can't replace the volume that another guest has made meanwhile.
    match fs::hard_link(new, path).and_then(|()| home::sync_folder_of(path)) {
        Err(cause) if cause.kind() != ErrorKind::AlreadyExists => Err(cannot("make", path)(cause)),
        _ => Ok(()),
    }
}

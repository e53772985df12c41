//! Gives each of a Linux guest's mounts what serves it: a block device, a share of the file server, or nothing.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use blk_client::Device;
use libos_launch::MountKind;
use nabla_home::cannot;
use nabla_host::text::Shown;
use nabla_spec::{Linux, Mount, MountSource};
use nabla_volume::{Owner, Volume};
use tender_loader::{BlockOptions, Folders, Share};

use crate::Error;

pub const MAX_VOLUMES: usize = 16;
pub const MAX_FOLDERS: u32 = 256;
/// That of `/dev/null`, `/dev/zero` and `/dev/urandom`, which the library OS has itself.
const MEMORY_DEVICES: u32 = 1;

#[derive(Default)]
pub struct Mounts {
    /// As the library OS is told of them.
    pub in_order: Vec<libos_launch::Mount>,
    volumes: Vec<Attached>,
    shares: Vec<Share>,
    /// Each with its place in `in_order`. An engine may fill it until the start, when we may no longer be allowed to open it.
    copies: Vec<(usize, PathBuf, File)>,
    /// The guest's user, who gets the new volumes and stands for ours in the shares.
    owner: Owner,
}

struct Attached {
    volume: Volume,
    device: String,
    read_only: bool,
    size: Option<u64>,
}

impl Mounts {
    /// `server` is the shared storage server's socket. It changes nothing.
    pub fn locate(spec: &Linux, server: Option<&Path>) -> Result<Self, Error> {
        let user = &spec.process.user;
        let mut mounts = Self { owner: Owner { user: user.id, group: user.group }, ..Self::default() };
        spec.mounts.iter().try_for_each(|mount| mounts.add(mount, server))?;
        Ok(mounts)
    }

    fn add(&mut self, mount: &Mount, server: Option<&Path>) -> Result<(), Error> {
        let &Mount { ref source, ref target, read_only, flags } = mount;
        let in_memory = |kind| (kind, String::new(), "tmpfs".into());
        let (kind, device, volume) = match source {
            MountSource::Volume { name, size } => {
                if self.volumes.len() == MAX_VOLUMES {
                    return Err(Error::TooManyVolumes);
                }
                if self.volumes.iter().any(|other| other.volume.name() == name) {
                    return Err(Error::VolumeTwice(name.clone()));
                }
                let (volume, device) = (Volume::locate(name, server)?, format!("volume{}", self.volumes.len()));
                self.volumes.push(Attached { volume, device: device.clone(), read_only, size: *size });
                (MountKind::Volume, device, name.to_string())
            }
            MountSource::Bind(path) => {
                let share = u32::try_from(self.shares.len()).ok().filter(|share| *share < MAX_FOLDERS);
                self.shares.push(Share { path: path.absolute().into(), read_only });
                (
                    MountKind::Host(share.ok_or(Error::TooManyFolders)?),
                    String::new(),
                    Shown(path.absolute()).to_string(),
                )
            }
            MountSource::Tmpfs(tmpfs) => in_memory(MountKind::Tmpfs(*tmpfs)),
            MountSource::Copy(path) => {
                let file = File::open(path.shortest()).map_err(cannot("read", path.shortest()))?;
                self.copies.push((self.in_order.len(), path.shortest().into(), file));
                in_memory(MountKind::Copy(Vec::new()))
            }
            MountSource::BuiltIn => in_memory(MountKind::Own),
        };
        self.in_order.push(libos_launch::Mount { kind, device, volume, path: target.0.clone(), read_only, flags });
        Ok(())
    }

    /// `mounts` is the library OS's copy of [`Mounts::in_order`].
    pub fn read_copies(&mut self, mounts: &mut [libos_launch::Mount]) -> Result<(), Error> {
        for (place, path, mut file) in self.copies.drain(..) {
            let mut contents = Vec::new();
            file.read_to_end(&mut contents).map_err(cannot("read", path))?;
            mounts[place].kind = MountKind::Copy(contents);
        }
        Ok(())
    }

    pub fn blocks(&self) -> Vec<BlockOptions> {
        let block = |it: &Attached| {
            let (name, source, read_only) = (it.device.clone(), it.volume.source(), it.read_only);
            BlockOptions {
                device: Device { name, source, sector_size: None, read_only, uncached: false },
                direct: false,
            }
        };
        self.volumes.iter().map(block).collect()
    }

    pub fn folders(&self) -> Option<Folders> {
        let owner = (self.owner.user, self.owner.group);
        (!self.shares.is_empty()).then(|| Folders { owner, shares: self.shares.clone() })
    }

    pub fn require_volumes(&self) -> Result<(), Error> {
        Ok(self.volumes.iter().try_for_each(|it| it.volume.require_existing())?)
    }

    pub fn make_new(&self) -> Result<(), Error> {
        self.shares.iter().try_for_each(|share| make_folder_if_missing(&share.path))?;
        Ok(self.volumes.iter().try_for_each(|it| it.volume.make_if_new(it.size, self.owner))?)
    }

    /// The loader's advice would name a device, which the user has never seen.
    pub fn busy_volume(&self, error: &tender_loader::Error) -> Option<Error> {
        let tender_loader::Error::Block(blk_client::Error::InUseByGuest { holder, device, .. }) = error else {
            return None;
        };
        let volume = self.volumes.iter().find(|it| it.device == *device)?.volume.name().clone();
        Some(Error::VolumeInUse { volume, holder: holder.to_string() })
    }
}

/// As Docker does.
fn make_folder_if_missing(path: &Path) -> Result<(), Error> {
    match fs::metadata(path) {
        Ok(it) if it.is_dir() || it.is_file() => Ok(()),
        Ok(it) if it.file_type().is_char_device() && rustix::fs::major(it.rdev()) == MEMORY_DEVICES => Ok(()),
        Ok(_) => Err(Error::SpecialFile(path.into())),
        Err(cause) if cause.kind() == ErrorKind::NotFound => {
            Ok(fs::create_dir_all(path).map_err(cannot("make", path))?)
        }
        Err(cause) => Err(cannot("open", path)(cause).into()),
    }
}

//! Gives each of a Linux guest's mounts what serves it: a block device, a share of the file server, or nothing.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blk_client::{Device, Source, SparseFile};
use libos_launch::{Launch, MountKind};
use nabla_home::cannot;
use nabla_host::text::Shown;
use nabla_spec::{Linux, Mount, MountSource};
use nabla_volume::files::make_temporary;
use nabla_volume::{NewVolume, Owner, Volume};
use tender_loader::{BlockOptions, ContainerRoot, Folders, RootFiles, Share};

use crate::Error;
use crate::root::Root;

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
    container_root: Option<ContainerRoot>,
    /// Each with its place in `in_order`. An engine may fill it until the start, when we may no longer be allowed to open it.
    copies: Vec<(usize, PathBuf, File)>,
    /// The guest's user, who gets the new volumes and stands for ours in the shares.
    owner: Owner,
    /// The guest has had its volumes before.
    is_restart: bool,
}

struct Attached {
    backing: Backing,
    device: String,
    /// What messages call it.
    label: String,
    /// Whether all its mounts are.
    read_only: bool,
    size: Option<u64>,
    /// It gets the files of the first of these folders that the image has.
    copies_from: Vec<PathBuf>,
}

enum Backing {
    Named(Volume),
    /// A file without a name, once it has been made.
    Temporary(Option<Arc<SparseFile>>),
}

impl Attached {
    fn volume(&self) -> Option<&Volume> {
        if let Backing::Named(volume) = &self.backing { Some(volume) } else { None }
    }

    fn source(&self) -> Source {
        match &self.backing {
            Backing::Named(volume) => volume.source(),
            Backing::Temporary(disk) => disk.clone().map_or(Source::File(PathBuf::new()), Source::Sparse),
        }
    }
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
        let &Mount { ref source, ref target, read_only, flags, .. } = mount;
        let in_memory = |kind| (kind, String::new(), "tmpfs".into());
        let (kind, device, volume) = match source {
            MountSource::Volume { size, .. } => self.add_volume(mount, *size, server)?,
            MountSource::Anonymous { size, .. } => self.add_volume(mount, *size, None)?,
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
        let path = target.0.clone();
        self.in_order.push(libos_launch::Mount { kind, device, volume, path, read_only, flags, host_free: None });
        Ok(())
    }

    /// Returns its kind, its device, and what messages call it.
    fn add_volume(
        &mut self,
        mount: &Mount,
        size: Option<u64>,
        server: Option<&Path>,
    ) -> Result<(MountKind, String, String), Error> {
        let is_same = |it: &Attached| it.volume().is_some_and(|it| Some(it.name()) == mount.volume());
        let place = self.volumes.iter().position(is_same).map_or_else(|| self.attach(mount, server), Ok)?;
        let it = &mut self.volumes[place];
        (it.read_only, it.size) = (it.read_only && mount.read_only, it.size.or(size));
        it.copies_from.extend(mount.copies_image.then(|| mount.target.as_path().into()));
        Ok((MountKind::Volume, it.device.clone(), it.label.clone()))
    }

    /// For a volume's first mount. Returns its place.
    fn attach(&mut self, mount: &Mount, server: Option<&Path>) -> Result<usize, Error> {
        let place = Some(self.volumes.len()).filter(|it| *it < MAX_VOLUMES).ok_or(Error::TooManyVolumes)?;
        let (backing, label) = match mount.volume() {
            Some(name) => (Backing::Named(Volume::locate(name, server)?), name.to_string()),
            None => (Backing::Temporary(None), Shown(mount.target.as_path()).to_string()),
        };
        let (device, copies_from) = (format!("volume{place}"), Vec::new());
        self.volumes.push(Attached { backing, device, label, read_only: true, size: None, copies_from });
        Ok(place)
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

    /// The volumes have been made. `mounts` is as for [`Mounts::read_copies`].
    pub fn note_free_space(&self, mounts: &mut [libos_launch::Mount]) {
        for mount in mounts {
            mount.host_free =
                self.volumes.iter().find(|it| it.device == mount.device).and_then(|it| match &it.backing {
                    Backing::Named(volume) => volume.host_free(),
                    Backing::Temporary(disk) => nabla_volume::host_free(&disk.as_ref()?.file),
                });
        }
    }

    /// The shares that only a guest of the OCI runtime has. It comes after [`Mounts::read_copies`].
    pub fn add_engines(
        &mut self,
        root: Option<ContainerRoot>,
        process_folder: Option<&Path>,
        launch: &mut Launch,
    ) -> Result<(), Error> {
        let next = |shares: &[Share]| u32::try_from(shares.len()).or(Err(Error::TooManyFolders));
        launch.process_share = process_folder.map(|_| next(&self.shares)).transpose()?;
        self.shares.extend(process_folder.map(|path| Share { path: path.into(), read_only: false }));
        launch.root_share = root.map(|_| next(&self.shares)).transpose()?;
        self.container_root = root;
        // An engine's resolv.conf may name a server on the host's loopback, and ours leads there.
        for mount in &mut launch.mounts {
            if let MountKind::Copy(contents) = &mut mount.kind {
                launch.files.extract_if(.., |file| file.path == mount.path).for_each(|file| *contents = file.bytes);
            }
        }
        Ok(())
    }

    pub fn blocks(&self) -> Vec<BlockOptions> {
        let block = |it: &Attached| {
            let (name, source, read_only) = (it.device.clone(), it.source(), it.read_only);
            BlockOptions {
                device: Device { name, source, sector_size: None, read_only, uncached: false },
                direct: false,
            }
        };
        let mut blocks: Vec<_> = self.volumes.iter().map(block).collect();
        if blocks.iter().any(|it| matches!(it.device.source, Source::Shared(_))) {
            let (name, source) = (libos_launch::keeper::DEVICE.into(), Source::Keeper);
            let device = Device { name, source, sector_size: None, read_only: false, uncached: false };
            blocks.push(BlockOptions { device, direct: false });
        }
        blocks
    }

    pub fn folders(&self) -> Option<Folders> {
        let (owner, root) = ((self.owner.user, self.owner.group), self.container_root);
        (!self.shares.is_empty() || root.is_some()).then(|| Folders { owner, shares: self.shares.clone(), root })
    }

    /// As in Docker, one that its guest has emptied stays empty.
    pub fn require_volumes(&mut self) -> Result<(), Error> {
        self.is_restart = true;
        Ok(self.volumes.iter().filter_map(Attached::volume).try_for_each(Volume::require_existing)?)
    }

    pub fn make_new(&mut self, root: &RootFiles) -> Result<(), Error> {
        self.shares.iter().try_for_each(|share| make_folder_if_missing(&share.path))?;
        let needs_root = self.volumes.iter().any(|it| !it.copies_from.is_empty());
        let root = needs_root.then(|| Root::open(root)).transpose().map_err(Error::ReadRoot)?;
        for it in &mut self.volumes {
            let contents = root.as_ref().and_then(|root| it.copies_from.iter().find_map(|path| root.folder(path)));
            let new = NewVolume { size: it.size, owner: self.owner, contents, stays_empty: self.is_restart };
            match &mut it.backing {
                Backing::Named(volume) => volume.make_if_new(&new)?,
                Backing::Temporary(disk) => *disk = Some(make_temporary(&new, &it.label)?.into()),
            }
        }
        Ok(())
    }

    /// The loader's advice would name a device, which the user has never seen.
    pub fn busy_volume(&self, error: &tender_loader::Error) -> Option<Error> {
        let tender_loader::Error::Block(blk_client::Error::InUseByGuest { holder, device, .. }) = error else {
            return None;
        };
        let volume = self.volumes.iter().find(|it| it.device == *device)?.volume()?.name().clone();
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

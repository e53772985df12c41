//! The host's folders and files that a guest shares. One server and one ring serve them all.

use std::ffi::OsString;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use blk_client::{Device, Source};
use libos_launch::MountKind;
use nabla_host::text::Shown;
use tender_loader::{BlockOptions, Installation};

use crate::{Error, cannot};

pub const DEVICE: &str = "folders";
const MAX_FOLDERS: u32 = 256;
/// That of `/dev/null`, `/dev/zero` and `/dev/urandom`, which the library OS has itself.
const MEMORY_DEVICES: u32 = 1;

#[derive(Default)]
pub struct Folders {
    /// The guest's user and group.
    owner: (u32, u32),
    /// Each with whether it is read-only.
    shares: Vec<(PathBuf, bool)>,
}

impl Folders {
    pub fn new(owner: (u32, u32)) -> Self {
        Self { owner, shares: Vec::new() }
    }

    pub fn add(&mut self, host: &Path, read_only: bool) -> Result<MountKind, Error> {
        let share = u32::try_from(self.shares.len()).ok().filter(|share| *share < MAX_FOLDERS);
        let share =
            share.ok_or_else(|| format!("a guest shares at most {MAX_FOLDERS} folders and files; leave some out"))?;
        self.shares.push((host.into(), read_only));
        Ok(MountKind::Host(share))
    }

    pub fn block(&self) -> Result<Option<BlockOptions>, Error> {
        if self.shares.is_empty() {
            return Ok(None);
        }
        let word = |(path, read_only): &(PathBuf, bool)| {
            OsString::from_iter([if *read_only { "ro:" } else { "rw:" }.as_ref(), path.as_os_str()])
        };
        let owner = format!("{}:{}", self.owner.0, self.owner.1);
        let arguments = [owner.into()].into_iter().chain(self.shares.iter().map(word)).collect();
        let source = Source::Service { program: Installation::find()?.part("fileserver"), arguments };
        let device = Device { name: DEVICE.into(), source, sector_size: None, read_only: false, uncached: false };
        Ok(Some(BlockOptions { device, direct: false }))
    }

    /// As Docker does, it makes a folder of a path that is missing.
    pub fn make_new(&self) -> Result<(), Error> {
        for (path, _) in &self.shares {
            match fs::metadata(path) {
                Ok(it) if it.is_dir() || it.is_file() => {}
                Ok(it) if it.file_type().is_char_device() && rustix::fs::major(it.rdev()) == MEMORY_DEVICES => {}
                Ok(_) => {
                    let path = Shown(path);
                    return Err(
                        format!("{path} is a socket, pipe or device, which no guest can reach; leave it out").into()
                    );
                }
                Err(cause) if cause.kind() == ErrorKind::NotFound => {
                    fs::create_dir_all(path).map_err(cannot("make", path))?
                }
                Err(cause) => return Err(cannot("open", path)(cause)),
            }
        }
        Ok(())
    }
}

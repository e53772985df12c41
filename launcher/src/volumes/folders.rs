//! The host's folders and files that a guest shares. One server and one ring serve them all.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use libos_launch::MountKind;
use nabla_host::text::Shown;
use tender_loader::Share;

use crate::{Error, cannot};

const MAX_FOLDERS: u32 = 256;
/// That of `/dev/null`, `/dev/zero` and `/dev/urandom`, which the library OS has itself.
const MEMORY_DEVICES: u32 = 1;

#[derive(Default)]
pub struct Folders {
    /// The guest's user and group.
    owner: (u32, u32),
    shares: Vec<Share>,
}

impl Folders {
    pub fn new(owner: (u32, u32)) -> Self {
        Self { owner, shares: Vec::new() }
    }

    pub fn add(&mut self, host: &Path, read_only: bool) -> Result<MountKind, Error> {
        let share = u32::try_from(self.shares.len()).ok().filter(|share| *share < MAX_FOLDERS);
        let share =
            share.ok_or_else(|| format!("a guest shares at most {MAX_FOLDERS} folders and files; leave some out"))?;
        self.shares.push(Share { path: host.into(), read_only });
        Ok(MountKind::Host(share))
    }

    pub fn for_loader(&self) -> Option<tender_loader::Folders> {
        (!self.shares.is_empty()).then(|| tender_loader::Folders { owner: self.owner, shares: self.shares.clone() })
    }

    /// As Docker does, it makes a folder of a path that is missing.
    pub fn make_new(&self) -> Result<(), Error> {
        for Share { path, .. } in &self.shares {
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

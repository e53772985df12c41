//! Starts the server of a guest's host folders.

use std::ffi::OsString;

use blk_client::{Device, Source};

use crate::{ContainerRoot, Folders, Installation, Share};

/// In the manifest, and in the reasons of the rules.
pub const NAME: &str = "folders";

impl Folders {
    /// The server is attached as a storage server is, since it has the same ring.
    pub(crate) fn server(&self, installation: &Installation) -> Device {
        let access = |read_only| if read_only { "ro" } else { "rw" };
        let word = |Share { path, read_only }: &Share| {
            OsString::from_iter([access(*read_only).as_ref(), ":".as_ref(), path.as_os_str()])
        };
        let root = self.root.map(|ContainerRoot { read_only, packed_before, is_private }| {
            format!("{},{}={packed_before}:.", access(read_only), if is_private { "private" } else { "public" }).into()
        });
        let owner = format!("{}:{}", self.owner.0, self.owner.1);
        let arguments = [owner.into()].into_iter().chain(self.shares.iter().map(word)).chain(root).collect();
        let source = Source::Service { program: installation.part("fileserver"), arguments };
        Device { name: NAME.into(), source, sector_size: None, read_only: false, uncached: false }
    }
}

//! The mounts that a container has in memory: a tmpfs, and a copy of a small file of the host.

use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;

use libos_erofs::Image;
use libos_launch::{Mount, Tmpfs};

use super::MemoryFs;
use crate::fs::attributes::{Change, Kind};
use crate::fs::filesystem::{FileSystem, NewNode};
use crate::fs::walk::{Caller, Links, Path};
use crate::fs::{self, tree};
use crate::{Errno, Result, kernel};

pub fn tmpfs(wanted: &Mount, settings: &Tmpfs) -> Result<(), String> {
    let shown = settings.shows_image.then(|| layer_over(&wanted.path)).flatten();
    let most_pages = settings.size.map(|bytes| bytes.div_ceil(super::PAGE));
    let memory = MemoryFs { most_pages, ..shown.unwrap_or_else(|| MemoryFs::empty(0o1777)) };
    let permissions = settings.permissions.map(|mode| mode & 0o7777);
    let change = Change { permissions, uid: settings.user, gid: settings.group, ..Change::default() };
    memory
        .change(memory.root, &change)
        .and_then(|()| fs::mount(&wanted.path, Rc::new(memory), "tmpfs", wanted.read_only))
        .map_err(|error| explain(wanted, error))
}

/// A layer of its own over a folder of the image, if `path` is one.
fn layer_over(path: &[u8]) -> Option<MemoryFs> {
    let folder = Caller::system().resolve(&Path::new(path).ok()?, Links::Follow).ok()?;
    let layer = MemoryFs { root: folder.inode.ino, ..MemoryFs::over(Image::parse(kernel().machine.root).ok()?) };
    let is_images = Rc::ptr_eq(&folder.inode.mount, &tree().root.inode.mount) && layer.original(layer.root).is_ok();
    is_images.then_some(layer)
}

/// A file system that is one file.
pub fn single(kind: Kind, permissions: u32, device: u64) -> MemoryFs {
    let mut memory = MemoryFs::empty(0);
    memory.root = memory.add_node(&NewNode { kind, permissions, uid: 0, gid: 0, device, target: &[] }, 1);
    memory
}

pub fn copy(wanted: &Mount, contents: &[u8]) -> Result<(), String> {
    let mount = || {
        fs::mount(&wanted.path, Rc::new(single(Kind::Regular, 0o644, 0)), "tmpfs", false)?;
        fs::write_file(&wanted.path, contents)?;
        Caller::system().resolve(&Path::new(&wanted.path)?, Links::Follow)
    };
    mount().map(|file| file.inode.mount.read_only.set(wanted.read_only)).map_err(|error| explain(wanted, error))
}

fn explain(wanted: &Mount, error: Errno) -> String {
    format!(
        "can't mount on {} ({error:?}); a folder goes on a folder, and a file on a file",
        wanted.path.escape_ascii()
    )
}

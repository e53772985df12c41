//! The mounts that a container has in memory: a tmpfs, and a copy of a small file of the host.

use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;

use libos_erofs::Image;
use libos_launch::{Mount, MountKind, Tmpfs};

use super::MemoryFs;
use crate::fs::attributes::{Change, Kind};
use crate::fs::filesystem::{FileSystem, NewNode};
use crate::fs::walk::{Caller, Links, Path};
use crate::fs::{Context, tree};
use crate::{Errno, Result, fs};

pub fn tmpfs(wanted: &Mount, settings: &Tmpfs, cx: &mut Context) -> Result<(), String> {
    let shown = settings.shows_image.then(|| layer_over(&wanted.path, cx)).flatten();
    with_settings(shown.unwrap_or_else(|| MemoryFs::empty(0o1777, cx)), settings, cx)
        .and_then(|memory| fs::mount(&wanted.path, Rc::new(memory), "tmpfs", wanted.read_only, cx))
        .map_err(|error| explain(wanted, error))
}

pub fn with_settings(memory: MemoryFs, settings: &Tmpfs, cx: &mut Context) -> Result<MemoryFs> {
    let memory = MemoryFs { most_pages: settings.size.map(|bytes| bytes.div_ceil(super::PAGE)), ..memory };
    let permissions = settings.permissions.map(|mode| mode & 0o7777);
    let change = Change { permissions, uid: settings.user, gid: settings.group, ..Change::default() };
    memory.change(memory.root, &change, cx).map(|()| memory)
}

/// Such a mount describes the `/dev` that every guest has, and doesn't hide its devices.
pub fn is_dev(wanted: &Mount) -> bool {
    wanted.path == b"/dev" && matches!(wanted.kind, MountKind::Tmpfs(_))
}

pub fn dev(cx: &mut Context) -> Result<MemoryFs> {
    let memory = MemoryFs::empty(0o755, cx);
    match cx.machine().launch.mounts.iter().rfind(|it| is_dev(it)).map(|it| &it.kind) {
        Some(MountKind::Tmpfs(settings)) => with_settings(memory, settings, cx),
        _ => Ok(memory),
    }
}

/// A layer of its own over a folder of the image, if `path` is one.
fn layer_over(path: &[u8], cx: &mut Context) -> Option<MemoryFs> {
    let folder = Caller::system(cx).resolve(&Path::new(path, cx).ok()?, Links::Follow, cx).ok()?;
    let layer = MemoryFs { root: folder.inode.ino, ..MemoryFs::over(Image::parse(cx.machine().root).ok()?) };
    let is_images = Rc::ptr_eq(&folder.mount, &tree(cx).root().mount) && layer.original(layer.root).is_ok();
    is_images.then_some(layer)
}

/// A file system that is one file.
pub fn single(kind: Kind, permissions: u32, device: u64, cx: &Context) -> MemoryFs {
    let mut memory = MemoryFs::empty(0, cx);
    memory.root = memory.add_node(&NewNode { kind, permissions, uid: 0, gid: 0, device, target: &[] }, 1, cx);
    memory
}

pub fn copy(wanted: &Mount, contents: &[u8], cx: &mut Context) -> Result<(), String> {
    let mut mount = || {
        fs::mount(&wanted.path, Rc::new(single(Kind::Regular, 0o644, 0, cx)), "tmpfs", false, cx)?;
        fs::write_file(&wanted.path, contents, cx)
    };
    mount().map_err(|error| explain(wanted, error))
}

fn explain(wanted: &Mount, error: Errno) -> String {
    format!(
        "can't mount on {} ({error:?}); a folder goes on a folder, and a file on a file",
        wanted.path.escape_ascii()
    )
}

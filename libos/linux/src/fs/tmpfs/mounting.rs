//! The mounts that a container has in memory: a tmpfs, and a copy of a small file of the host.

use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;

use libos_launch::{Mount, MountKind, Tmpfs};

use super::MemoryFs;
use crate::fs::Context;
use crate::fs::attributes::{Change, Kind};
use crate::fs::filesystem::{FileSystem, NewNode};
use crate::fs::walk::{Caller, Links, Path};
use crate::memory::user::Source;
use crate::{Errno, Result, fs};

pub fn tmpfs(wanted: &Mount, settings: &Tmpfs, cx: &mut Context) -> Result<(), String> {
    let memory = with_settings(MemoryFs::empty(0o1777, cx), settings, cx).map_err(|error| explain(wanted, error))?;
    let covered = Path::new(&wanted.path, cx).and_then(|path| Caller::system(cx).resolve(&path, Links::Follow, cx));
    if let Some(folder) = covered.ok().filter(|it| settings.shows_image && it.inode.is_directory()) {
        memory.fill_from(folder, cx).map_err(|error| {
            let path = wanted.path.escape_ascii();
            format!("can't copy {path} into its tmpfs ({error:?}); give that more room, or leave out tmpcopyup")
        })?;
    }
    // The settings come before the folder's own mode and owner.
    with_settings(memory, settings, cx)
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

/// A file system that is one file.
pub fn single(kind: Kind, permissions: u32, device: u64, cx: &Context) -> MemoryFs {
    let mut memory = MemoryFs::empty(0, cx);
    memory.root = memory.add_node(&NewNode { kind, permissions, uid: 0, gid: 0, device, target: &[] }, 1, cx);
    memory
}

/// Covers the file at `path`, which is made if it is missing, with one that has these contents.
pub fn small_file(path: &[u8], contents: &[u8], read_only: bool, cx: &mut Context) -> Result<()> {
    let memory = single(Kind::Regular, 0o644, 0, cx);
    if memory.write(memory.root, 0, &mut Source::slice(contents), cx)? < contents.len() {
        return Err(Errno::ENOSPC);
    }
    fs::mount(path, Rc::new(memory), "tmpfs", read_only, cx)
}

pub fn copy(wanted: &Mount, contents: &[u8], cx: &mut Context) -> Result<(), String> {
    small_file(&wanted.path, contents, wanted.read_only, cx).map_err(|error| explain(wanted, error))
}

fn explain(wanted: &Mount, error: Errno) -> String {
    format!(
        "can't mount on {} ({error:?}); a folder goes on a folder, and a file on a file",
        wanted.path.escape_ascii()
    )
}

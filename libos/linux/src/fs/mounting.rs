//! Puts file systems and files into the tree, for the library OS itself.

use alloc::rc::Rc;

use linux_raw_sys::general::{MS_RDONLY, MS_RELATIME};

use super::Context;
use crate::fs::attributes::Kind;
use crate::fs::filesystem::FileSystem;
use crate::fs::inode::Superblock;
use crate::fs::mounts::{Mount, Namespace};
use crate::fs::naming::Wanted;
use crate::fs::tmpfs::MemoryFs;
use crate::fs::tree;
use crate::fs::tree::Entry;
use crate::fs::walk::{Caller, Links, Path};
use crate::{Errno, Result};

pub fn mount_root(filesystem: Rc<dyn FileSystem>, cx: &mut Context) -> Result<()> {
    let root = Mount::of(&Superblock::new(filesystem, "root", cx), MS_RELATIME, cx)?;
    let anonymous = Superblock::new(Rc::new(MemoryFs::empty(0, cx)), "none", cx);
    _ = cx.fs().anonymous.set(Mount::of(&anonymous, MS_RELATIME, cx)?);
    tree(cx).first.set(Namespace::new(root, cx)).or(Err(Errno::EBUSY))
}

/// Makes the directory or file to cover, if it is missing. `source` is what `/proc/mounts` calls the device.
pub fn mount(
    path: &[u8],
    filesystem: Rc<dyn FileSystem>,
    source: &str,
    read_only: bool,
    cx: &mut Context,
) -> Result<()> {
    let superblock = Superblock::new(filesystem, source, cx);
    mount_superblock(path, &superblock, if read_only { MS_RDONLY } else { 0 }, cx).map(drop)
}

/// Returns its root.
pub fn mount_superblock(path: &[u8], superblock: &Rc<Superblock>, flags: u32, cx: &mut Context) -> Result<Entry> {
    attach(path, &Mount::of(superblock, flags | MS_RELATIME, cx)?, cx)
}

pub fn attach(path: &[u8], mount: &Rc<Mount>, cx: &mut Context) -> Result<Entry> {
    let covered = if mount.root.inode.is_directory() { make_directories(path, cx) } else { make_file(path, cx) }?;
    if covered == tree(cx).root() {
        return Err(Errno::EBUSY);
    }
    mount.attach(covered, cx).map(|()| mount.root_entry())
}

/// A link that leads nowhere, as many images have for `/etc/resolv.conf`, stands in for the file.
fn make_file(path: &[u8], cx: &mut Context) -> Result<Entry> {
    make_parent(path, cx)?;
    let (system, whole) = (Caller::system(cx), Path::new(path, cx)?);
    let found = system.resolve(&whole, Links::Follow, cx).or_else(|_| system.resolve(&whole, Links::Keep, cx));
    found.or_else(|_| system.make(&whole, &Wanted::new(Kind::Regular, 0o644), cx))
}

pub fn make_parent(path: &[u8], cx: &mut Context) -> Result<()> {
    make_directories(&path[..=path.iter().rposition(|&byte| byte == b'/').ok_or(Errno::EINVAL)?], cx).map(drop)
}

/// As `mkdir -p`, but it also makes what a link that leads nowhere names.
pub fn make_directories(path: &[u8], cx: &mut Context) -> Result<Entry> {
    make_along(&Path::new(path, cx)?, cx)
}

/// A chain of links is short, or else it gives `ELOOP`, so this recurses little.
fn make_along(path: &Path, cx: &mut Context) -> Result<Entry> {
    let (system, text) = (Caller::system(cx), &path.text);
    for end in (1..=text.len()).filter(|&end| text.get(end).is_none_or(|&byte| byte == b'/')) {
        let part = Path { start: path.start.clone(), text: text[..end].into() };
        if system.resolve(&part, Links::Follow, cx).err() == Some(Errno::ENOENT) {
            match system.resolve(&part, Links::Keep, cx) {
                Ok(link) => make_along(&Path::of_link(&link, cx)?, cx)?,
                Err(_) => system.make(&part, &Wanted::new(Kind::Directory, 0o755), cx)?,
            };
        }
    }
    system.resolve(path, Links::Follow, cx)
}

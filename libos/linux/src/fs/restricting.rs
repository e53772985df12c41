//! Holds mounts to their flags, and takes away parts of the tree that the container is not to change or to see.

use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;

use libos_launch::{Launch, Mount, MountKind};

use super::Context;
use crate::fs::attributes::Kind;
use crate::fs::tmpfs::{MemoryFs, mounting};
use crate::fs::tree;
use crate::fs::tree::Entry;
use crate::fs::walk::{Caller, Links, Path};
use crate::{Errno, Result, fs};

fn find(path: &[u8], cx: &mut Context) -> Result<Rc<Entry>> {
    Caller::system(cx).resolve(&Path::new(path, cx)?, Links::Follow, cx)
}

/// For the mount that was made last.
pub fn set_flags(wanted: &Mount, cx: &Context) {
    tree(cx).mounts(cx).last().inspect(|root| root.inode.mount.flags.set(wanted.flags));
}

/// Once everything is in its place. An error is a line for the user.
pub fn apply(Launch { mounts, restrictions, .. }: &Launch, cx: &mut Context) -> Result<(), String> {
    for wanted in mounts.iter().filter(|it| it.kind == MountKind::Own || mounting::is_dev(it)) {
        // Some, such as /dev/pts, are only folders here.
        if let Some(root) = find(&wanted.path, cx).ok().filter(|entry| entry.is_mount_root(cx)) {
            root.inode.mount.flags.set(wanted.flags);
            root.inode.mount.read_only.update(|already| already || wanted.read_only);
        }
    }
    let mut to_each = |paths: &[Vec<u8>], restrict: fn(&[u8], Rc<Entry>, &mut Context) -> Result<()>| {
        paths.iter().try_for_each(|path| {
            match find(path, cx) {
                Err(Errno::ENOENT | Errno::ENOTDIR) => Ok(()),
                found => found.and_then(|entry| restrict(path, entry, cx)),
            }
            .map_err(|error| format!("can't restrict {} ({error:?}); leave it out", path.escape_ascii()))
        })
    };
    to_each(&restrictions.read_only_paths, make_read_only)?;
    to_each(&restrictions.masked_paths, mask)
}

/// As a bind mount on itself does. The mounts below it stay as they are.
fn make_read_only(_: &[u8], entry: Rc<Entry>, cx: &mut Context) -> Result<()> {
    let mount = &entry.inode.mount;
    if entry.is_mount_root(cx) {
        mount.read_only.set(true);
        return Ok(());
    }
    let is_below = |root: &Rc<Entry>| {
        !root.is_removed() && root.is_within(&entry) && Rc::ptr_eq(&root.parent().inode.mount, mount)
    };
    let place = |root: Rc<Entry>| (root.parent().path(&tree(cx).root), root);
    let below: Vec<_> = tree(cx).mounts(cx).into_iter().filter(is_below).map(place).collect();
    tree(cx).attach(mount.read_only_view(cx).inode(entry.inode.ino, cx)?, &entry, cx)?;
    for (folder, root) in below {
        // A later mount may have hidden it.
        if let Ok(folder) = find(&folder, cx) {
            root.rename(&folder, &root.name(), cx);
        }
    }
    Ok(())
}

/// As runc does, it covers a folder with an empty one, and a file with `/dev/null`.
fn mask(path: &[u8], entry: Rc<Entry>, cx: &mut Context) -> Result<()> {
    const NULL: u64 = 0x103;
    let cover = match entry.inode.kind {
        Kind::Directory => MemoryFs::empty(0o755, cx),
        _ => mounting::single(Kind::CharacterDevice, 0o666, NULL, cx),
    };
    fs::mount(path, Rc::new(cover), "tmpfs", true, cx)
}

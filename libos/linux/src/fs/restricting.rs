//! Holds mounts to their flags, and takes away parts of the tree that the container is not to change or to see.

use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;

use libos_launch::{Launch, Mount, MountKind};

use crate::fs::attributes::Kind;
use crate::fs::memory::{MemoryFs, mounting};
use crate::fs::tree::Entry;
use crate::fs::walk::{Caller, Links, Path};
use crate::fs::{self, tree};
use crate::{Errno, Result};

fn find(path: &[u8]) -> Result<Rc<Entry>> {
    Caller::system().resolve(&Path::new(path)?, Links::Follow)
}

/// For the mount that was made last.
pub fn set_flags(wanted: &Mount) {
    tree().mounts().last().inspect(|root| root.inode.mount.flags.set(wanted.flags));
}

/// Once everything is in its place. An error is a line for the user.
pub fn apply(Launch { mounts, restrictions, .. }: &Launch) -> Result<(), String> {
    for wanted in mounts.iter().filter(|it| it.kind == MountKind::Own) {
        // Some, such as /dev/pts, are only folders here.
        if let Some(root) = find(&wanted.path).ok().filter(|entry| entry.is_mount_root()) {
            root.inode.mount.flags.set(wanted.flags);
            root.inode.mount.read_only.update(|already| already || wanted.read_only);
        }
    }
    let to_each = |paths: &[Vec<u8>], restrict: fn(&[u8], Rc<Entry>) -> Result<()>| {
        paths.iter().try_for_each(|path| {
            match find(path) {
                Err(Errno::ENOENT | Errno::ENOTDIR) => Ok(()),
                found => found.and_then(|entry| restrict(path, entry)),
            }
            .map_err(|error| format!("can't restrict {} ({error:?}); leave it out", path.escape_ascii()))
        })
    };
    to_each(&restrictions.read_only_paths, make_read_only)?;
    to_each(&restrictions.masked_paths, mask)
}

/// As a bind mount on itself does. The mounts below it stay as they are.
fn make_read_only(_: &[u8], entry: Rc<Entry>) -> Result<()> {
    let mount = &entry.inode.mount;
    if entry.is_mount_root() {
        mount.read_only.set(true);
        return Ok(());
    }
    let is_below = |root: &Rc<Entry>| {
        !root.is_removed() && root.is_within(&entry) && Rc::ptr_eq(&root.parent().inode.mount, mount)
    };
    let place = |root: Rc<Entry>| (root.parent().path(&tree().root), root);
    let below: Vec<_> = tree().mounts().into_iter().filter(is_below).map(place).collect();
    tree().attach(mount.read_only_view().inode(entry.inode.ino)?, &entry)?;
    for (folder, root) in below {
        // A later mount may have hidden it.
        if let Ok(folder) = find(&folder) {
            root.rename(&folder, &root.name());
        }
    }
    Ok(())
}

/// As runc does, it covers a folder with an empty one, and a file with `/dev/null`.
fn mask(path: &[u8], entry: Rc<Entry>) -> Result<()> {
    const NULL: u64 = 0x103;
    let cover = match entry.inode.kind {
        Kind::Directory => MemoryFs::empty(0o755),
        _ => mounting::single(Kind::CharacterDevice, 0o666, NULL),
    };
    fs::mount(path, Rc::new(cover), "tmpfs", true)
}

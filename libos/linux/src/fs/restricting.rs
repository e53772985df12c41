//! Holds mounts to their flags, and takes away parts of the tree that the container is not to change or to see.

use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;

use libos_launch::{Launch, Mount, MountKind};
use linux_raw_sys::general::{MS_RDONLY, MS_RELATIME};

use super::Context;
use crate::fs::attributes::Kind;
use crate::fs::inode::Superblock;
use crate::fs::mounts::{self, Hold, OPTIONS};
use crate::fs::tmpfs::{MemoryFs, mounting};
use crate::fs::tree;
use crate::fs::tree::Entry;
use crate::fs::walk::{Caller, Links, Path};
use crate::{Errno, Result};

fn find(path: &[u8], cx: &mut Context) -> Result<Entry> {
    Caller::system(cx).resolve(&Path::new(path, cx)?, Links::Follow, cx)
}

fn hold_to(wanted: &Mount, mount: &mounts::Mount) {
    let named = wanted.flags.options();
    let flags: u32 = OPTIONS.iter().filter(|(name, _)| named.contains(name)).map(|(_, flag)| flag).sum();
    let times = if wanted.flags.noatime { 0 } else { MS_RELATIME };
    mount.restrict(flags | times | if wanted.read_only || mount.has(MS_RDONLY) { MS_RDONLY } else { 0 });
    if wanted.read_only {
        mount.hold.set(Hold::Stays);
    }
}

/// For a mount that has just been made.
pub fn set_flags(wanted: &Mount, cx: &mut Context) -> Result<(), String> {
    let root = find(&wanted.path, cx).ok().filter(Entry::is_mount_root);
    let lost =
        || format!("the mount on {} hides the way to itself; give a path without links", wanted.path.escape_ascii());
    root.map(|root| hold_to(wanted, &root.mount)).ok_or_else(lost)
}

/// `--read-only`
pub fn make_root_read_only(cx: &Context) {
    let root = tree(cx).root().mount;
    root.restrict(root.flags.get() | MS_RDONLY);
}

/// For a file that the library OS has mounted in a read-only root.
pub fn keep_read_only(path: &[u8], cx: &mut Context) -> Result<()> {
    make_read_only(find(path, cx)?, cx)
}

/// Once everything is in its place. An error is a line for the user.
pub fn apply(Launch { mounts, restrictions, .. }: &Launch, cx: &mut Context) -> Result<(), String> {
    for wanted in mounts.iter().filter(|it| it.kind == MountKind::Own || mounting::is_dev(it)) {
        find(&wanted.path, cx).iter().filter(|it| it.is_mount_root()).for_each(|root| hold_to(wanted, &root.mount));
    }
    let mut to_each = |paths: &[Vec<u8>], restrict: fn(Entry, &mut Context) -> Result<()>| {
        paths.iter().try_for_each(|path| {
            match find(path, cx) {
                Err(Errno::ENOENT | Errno::ENOTDIR) => Ok(()),
                found => found.and_then(|entry| restrict(entry, cx)),
            }
            .map_err(|error| format!("can't restrict {} ({error:?}); leave it out", path.escape_ascii()))
        })
    };
    to_each(&restrictions.read_only_paths, make_read_only)?;
    to_each(&restrictions.masked_paths, mask)
}

/// As a bind mount on itself does. The mounts below it stay as they are.
fn make_read_only(entry: Entry, cx: &mut Context) -> Result<()> {
    let mount = if entry.is_mount_root() { entry.mount } else { cover(entry.bind(true, cx)?, &entry, cx) };
    mount.restrict(mount.flags.get() | MS_RDONLY);
    if mount.hold.get() == Hold::Free && mount.mount_point().is_some() {
        mount.hold.set(Hold::Stays);
    }
    Ok(())
}

fn cover(mount: Rc<mounts::Mount>, entry: &Entry, cx: &Context) -> Rc<mounts::Mount> {
    mount.hold.set(Hold::Hides);
    mount.put_at(entry, cx);
    mount
}

/// As runc does, it covers a folder with an empty one, and a file with `/dev/null`.
fn mask(entry: Entry, cx: &mut Context) -> Result<()> {
    const NULL: u64 = 0x103;
    let empty = match entry.inode.kind {
        Kind::Directory => MemoryFs::empty(0o755, cx),
        _ => mounting::single(Kind::CharacterDevice, 0o666, NULL, cx),
    };
    if entry == tree(cx).root() {
        return Err(Errno::EBUSY);
    }
    let mount = mounts::Mount::of(&Superblock::new(Rc::new(empty), "tmpfs", cx), 0, cx)?;
    cover(mount, &entry, cx).restrict(MS_RDONLY | MS_RELATIME);
    Ok(())
}

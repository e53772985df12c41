//! Keeps the cached names of a volume true, though other guests change it between this one's turns.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::rc::Rc;
use alloc::vec::Vec;

use crate::fs::dentry::Dentry;
use crate::fs::filesystem::{FileSystem, Ino, Listed, Name};
use crate::fs::volume::Ext4;
use crate::fs::{Context, tree};
use crate::{Errno, Result};

/// Parents come before their children.
fn below(root: &Rc<Dentry>, cx: &Context) -> Vec<Rc<Dentry>> {
    let (mut all, mut done) = (root.cached_children(cx), 0);
    while let Some(entry) = all.get(done) {
        all.extend(entry.cached_children(cx));
        done += 1;
    }
    all
}

/// So that the others must keep only the files that are in use here.
pub fn forget_unused(root: &Rc<Dentry>, cx: &Context) {
    // One reference is the list's, and one the parent's.
    below(root, cx).into_iter().rev().filter(|it| Rc::strong_count(it) == 2).for_each(|it| it.leave_parent(cx));
}

/// A directory must have one entry, in its true place: the VFS finds from those whether a rename would make a loop.
pub fn follow_changes(root: &Rc<Dentry>, ext4: &Ext4, cx: &mut Context) -> Result<()> {
    let all = below(root, cx);
    let mut directories =
        all.iter().filter(|it| it.inode.is_directory()).map(|it| (it.inode.ino, it.clone())).collect();
    for entry in &all {
        if entry.directory().is_some_and(|parent| is_in(entry, &parent, ext4, cx)) {
            continue;
        }
        match ext4.attributes(entry.inode.ino, cx)?.links {
            0 => entry.remove(cx),
            _ if entry.inode.is_directory() => put_in_place(entry.inode.ino, root, &mut directories, ext4, cx)?,
            _ => entry.leave_parent(cx),
        }
    }
    Ok(())
}

fn is_in(entry: &Dentry, parent: &Dentry, ext4: &Ext4, cx: &mut Context) -> bool {
    ext4.lookup(parent.inode.name(&entry.name()), cx) == Ok(entry.inode.ino)
}

/// From the top down, so that the entries never form a loop.
fn put_in_place(
    mut directory: Ino,
    root: &Rc<Dentry>,
    known: &mut BTreeMap<Ino, Rc<Dentry>>,
    ext4: &Ext4,
    cx: &mut Context,
) -> Result<()> {
    let (mut way_up, mut seen) = (Vec::new(), BTreeSet::new());
    while directory != root.inode.ino {
        if !seen.insert(directory) || ext4.attributes(directory, cx)?.kind != root.inode.kind {
            return Err(Errno::EIO);
        }
        way_up.push(directory);
        directory = ext4.lookup(Name { directory, name: b".." }, cx)?;
    }
    let mut parent = root.clone();
    for ino in way_up.into_iter().rev() {
        let entry = known.get(&ino).cloned();
        let name = match &entry {
            Some(entry) if is_in(entry, &parent, ext4, cx) => entry.name().to_vec(),
            _ => name_of(ino, parent.inode.ino, ext4, cx)?,
        };
        parent = match entry.inspect(|entry| entry.rename(&parent, &name, cx)) {
            Some(entry) => entry,
            None => tree(cx).names.add(&parent, &name, root.inode.superblock.inode(ino, cx)?, cx),
        };
        known.insert(ino, parent.clone());
    }
    Ok(())
}

fn name_of(wanted: Ino, directory: Ino, ext4: &Ext4, cx: &mut Context) -> Result<Vec<u8>> {
    let mut found = None;
    ext4.list(directory, 0, cx, &mut |Listed { name, ino, .. }| {
        found = (ino == wanted && !matches!(name, b"." | b"..")).then(|| name.to_vec());
        found.is_none()
    })?;
    found.ok_or(Errno::EIO)
}

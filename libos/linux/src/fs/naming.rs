//! Making, removing and moving names. Where two errors apply, the checks come in Linux's order.

use alloc::rc::Rc;

use linux_raw_sys::general::{
    CAP_FSETID, CAP_MKNOD, IN_ATTRIB, IN_CREATE, IN_DELETE, IN_MOVE_SELF, IN_MOVED_FROM, IN_MOVED_TO,
};

use super::Context;
use crate::fs::attributes::Kind;
use crate::fs::dentry::Dentry;
use crate::fs::filesystem::NewNode;
use crate::fs::inode::Inode;
use crate::fs::permission::{EXECUTE, GROUP_EXECUTE, SET_GID, WRITE};
use crate::fs::tree::Entry;
use crate::fs::walk::{Caller, Followed, Links, Path, Place};
use crate::fs::{notify, tree};
use crate::{Errno, Result, memory};

/// What `rename` does if the new name exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collision {
    Replace,
    Refuse,
    Exchange,
}

/// A file to make. Its owner follows from who asks and where.
#[derive(Clone, Copy, Debug)]
pub struct Wanted<'a> {
    pub kind: Kind,
    pub permissions: u32,
    pub device: u64,
    pub target: &'a [u8],
}

impl Wanted<'_> {
    pub fn new(kind: Kind, permissions: u32) -> Self {
        Self { kind, permissions, device: 0, target: &[] }
    }
}

pub enum Found {
    Existing(Entry),
    Created(Entry),
}

impl Caller {
    /// `mkdir`, `mknod` and `symlink`.
    pub fn make(&self, path: &Path, wanted: &Wanted, cx: &mut Context) -> Result<Entry> {
        let place = self.place(path, cx)?;
        let _held = place.hold(cx);
        check_vacant(&place, wanted.kind == Kind::Directory, cx)?;
        self.make_at(&place, wanted, cx)
    }

    /// The path's part in `open` with `O_CREAT`, which makes the file that a dangling link names.
    pub fn find_or_create(&self, path: &Path, links: Links, permissions: u32, cx: &mut Context) -> Result<Found> {
        let mut followed = Followed::default();
        let mut link = None;
        loop {
            let place = self.walk_to_place(link.as_ref().unwrap_or(path), &mut followed, cx)?;
            if !place.is_ordinary() {
                return self.step(&place.directory, place.name, cx).map(Found::Existing);
            }
            if place.ends_in_slash {
                return Err(Errno::EISDIR);
            }
            let held = place.hold(cx);
            let Some(entry) = place.existing(cx)? else {
                match self.make_at(&place, &Wanted::new(Kind::Regular, permissions), cx) {
                    // The host has made it meanwhile.
                    Err(Errno::EEXIST) => followed.count()?,
                    made => return made.map(Found::Created),
                }
                continue;
            };
            drop(held);
            let entry = self.cross(&place.directory, entry.topmost(cx))?;
            if entry.inode.kind != Kind::Symlink || links == Links::Keep {
                return Ok(Found::Existing(entry));
            }
            if let Some(target) = self.jump(&entry, &mut followed, cx)? {
                return Ok(Found::Existing(target));
            }
            link = Some(Path::of_link(&entry, cx)?);
        }
    }

    /// `O_TMPFILE`.
    pub fn make_unnamed(&self, directory: &Entry, permissions: u32, cx: &mut Context) -> Result<Entry> {
        let parent = &directory.inode;
        self.identity.check(directory, WRITE | EXECUTE, cx)?;
        let _turn = parent.superblock.hold_turn(cx);
        let ino =
            parent.filesystem().create_unnamed(&self.new_node(parent, &Wanted::new(Kind::Regular, permissions)), cx)?;
        let (inode, name) = (parent.superblock.inode(ino, cx)?, alloc::format!("#{ino}"));
        Ok(directory.with(Dentry::unnamed(inode, Some(directory.dentry.clone()), name.as_bytes())))
    }

    pub fn link(&self, file: &Entry, path: &Path, cx: &mut Context) -> Result<()> {
        let place = self.place(path, cx)?;
        let _held = place.hold(cx);
        check_vacant(&place, false, cx)?;
        let directory = &place.directory.inode;
        place.directory.mount.check_writable()?;
        if !Rc::ptr_eq(&place.directory.mount, &file.mount) {
            return Err(Errno::EXDEV);
        }
        self.identity.check(&place.directory, WRITE | EXECUTE, cx)?;
        if file.inode.is_directory() {
            return Err(Errno::EPERM);
        }
        if !file.inode.may_get_first_link.get() && file.inode.attributes(cx)?.links == 0 {
            return Err(Errno::ENOENT);
        }
        directory.filesystem().link(directory.name(place.name), file.inode.ino, cx)?;
        file.inode.may_get_first_link.set(false);
        file.inode.notify(IN_ATTRIB, 0, b"", cx);
        directory.notify(IN_CREATE, 0, place.name, cx);
        Ok(())
    }

    pub fn unlink(&self, path: &Path, cx: &mut Context) -> Result<()> {
        let place = self.place(path, cx)?;
        if !place.is_ordinary() {
            return Err(Errno::EISDIR);
        }
        place.directory.mount.check_writable()?;
        let _held = place.hold(cx);
        let victim = place.find(cx)?;
        if !place.ends_in_slash {
            self.identity.check_removal(&place.directory, &victim.inode, cx)?;
        }
        match (victim.inode.is_directory(), place.ends_in_slash) {
            (true, _) => Err(Errno::EISDIR),
            (false, true) => Err(Errno::ENOTDIR),
            _ if victim.is_mount_point(cx) => Err(Errno::EBUSY),
            (false, false) => remove(&place, victim, cx),
        }
    }

    pub fn remove_directory(&self, path: &Path, cx: &mut Context) -> Result<()> {
        let place = self.place(path, cx)?;
        match place.name {
            b"" => return Err(Errno::EBUSY),
            b"." => return Err(Errno::EINVAL),
            b".." => return Err(Errno::ENOTEMPTY),
            _ => place.directory.mount.check_writable()?,
        }
        let _held = place.hold(cx);
        let victim = place.find(cx)?;
        self.identity.check_removal(&place.directory, &victim.inode, cx)?;
        if !victim.inode.is_directory() {
            return Err(Errno::ENOTDIR);
        }
        if victim.is_mount_point(cx) { Err(Errno::EBUSY) } else { remove(&place, victim, cx) }
    }

    pub fn rename(&self, from: &Path, to: &Path, collision: Collision, cx: &mut Context) -> Result<()> {
        let (from, to) = (self.place(from, cx)?, self.place(to, cx)?);
        let _held = from.hold(cx);
        let (source, target) = rename_ends(&from, &to, collision, cx)?;
        if target.as_ref().is_some_and(|target| Rc::ptr_eq(&target.inode, &source.inode)) {
            return Ok(());
        }
        self.check_move(&source, &from.directory, &to.directory, cx)?;
        match &target {
            None => self.identity.check(&to.directory, WRITE | EXECUTE, cx)?,
            Some(target) if collision == Collision::Exchange => {
                self.check_move(target, &to.directory, &from.directory, cx)?
            }
            Some(target) => {
                self.identity.check_removal(&to.directory, &target.inode, cx)?;
                match (source.inode.is_directory(), target.inode.is_directory()) {
                    (true, false) => return Err(Errno::ENOTDIR),
                    (false, true) => return Err(Errno::EISDIR),
                    _ if target.is_mount_point(cx) => return Err(Errno::EBUSY),
                    _ => {}
                }
            }
        }

        let filesystem = source.inode.filesystem();
        let names = (from.directory.inode.name(from.name), to.directory.inode.name(to.name));
        match target {
            Some(target) if collision == Collision::Exchange => {
                filesystem.exchange(names.0, names.1, cx)?;
                source.exchange(&target, cx);
                notify_move(&source, &from, &to, None, cx);
                notify_move(&target, &to, &from, None, cx);
            }
            _ => {
                match collision {
                    Collision::Refuse => filesystem.rename_to_vacant(names.0, names.1, cx),
                    _ => filesystem.rename(names.0, names.1, cx),
                }?;
                target.as_ref().inspect(|target| target.remove(cx));
                source.rename(&to.directory, to.name, cx);
                notify_move(&source, &from, &to, target, cx);
            }
        }
        Ok(())
    }

    fn check_move(&self, file: &Entry, directory: &Entry, new_directory: &Entry, cx: &mut Context) -> Result<()> {
        self.identity.check_removal(directory, &file.inode, cx)?;
        if file.is_mount_point(cx) {
            return Err(Errno::EBUSY);
        }
        // Its `..` changes.
        if file.inode.is_directory() && directory != new_directory {
            self.identity.check(file, WRITE, cx)?;
            // A name in use keeps those above it in memory, and there may come to be more of them.
            memory::ensure_room_for_records(0, cx)?;
        }
        Ok(())
    }

    fn make_at(&self, place: &Place, wanted: &Wanted, cx: &mut Context) -> Result<Entry> {
        let directory = &place.directory.inode;
        self.identity.check(&place.directory, WRITE | EXECUTE, cx)?;
        if matches!(wanted.kind, Kind::CharacterDevice | Kind::BlockDevice) && !self.identity.can(CAP_MKNOD) {
            return Err(Errno::EPERM);
        }
        let ino = directory.filesystem().create(directory.name(place.name), &self.new_node(directory, wanted), cx)?;
        let inode = directory.superblock.inode(ino, cx)?;
        directory.notify(inode.mask(IN_CREATE), 0, place.name, cx);
        Ok(place.directory.with(tree(cx).names.add(&place.directory, place.name, inode, cx)))
    }

    fn new_node<'a>(&self, directory: &Inode, wanted: &Wanted<'a>) -> NewNode<'a> {
        let Wanted { kind, device, target, .. } = *wanted;
        let mut permissions = if kind == Kind::Symlink { 0o777 } else { wanted.permissions & 0o7777 & !self.umask };
        let mut gid = self.identity.gid;
        if directory.ownership().permissions & SET_GID != 0 {
            gid = directory.ownership().gid;
            if kind == Kind::Directory {
                permissions |= SET_GID;
            } else if permissions & GROUP_EXECUTE != 0
                && !self.identity.can(CAP_FSETID)
                && !self.identity.is_in_group(gid)
            {
                permissions &= !SET_GID;
            }
        }
        NewNode { kind, permissions, uid: self.identity.uid, gid, device, target }
    }
}

fn check_vacant(place: &Place, for_directory: bool, cx: &mut Context) -> Result<()> {
    if !place.is_ordinary() || place.existing(cx)?.is_some() {
        return Err(Errno::EEXIST);
    }
    if place.ends_in_slash && !for_directory { Err(Errno::ENOENT) } else { Ok(()) }
}

fn remove(place: &Place, victim: Entry, cx: &mut Context) -> Result<()> {
    let directory = &place.directory.inode;
    directory.filesystem().remove(directory.name(place.name), cx)?;
    victim.remove(cx);
    if !victim.inode.is_directory() {
        victim.inode.notify(IN_ATTRIB, 0, b"", cx);
    }
    let mask = victim.inode.mask(IN_DELETE);
    // If nothing else holds it, its own watchers hear of its end first.
    if Rc::strong_count(&victim.dentry) == 1 && victim.inode.is_watched() {
        victim.inode.notify_if_deleted(cx);
    }
    drop(victim);
    directory.notify(mask, 0, place.name, cx);
    Ok(())
}

fn notify_move(file: &Entry, from: &Place, to: &Place, replaced: Option<Entry>, cx: &Context) {
    let cookie = notify::new_cookie(cx);
    from.directory.inode.notify(file.inode.mask(IN_MOVED_FROM), cookie, from.name, cx);
    to.directory.inode.notify(file.inode.mask(IN_MOVED_TO), cookie, to.name, cx);
    if let Some(replaced) = &replaced {
        replaced.inode.notify(replaced.inode.mask(IN_ATTRIB), 0, b"", cx);
    }
    file.inode.notify(IN_MOVE_SELF, 0, b"", cx);
}

/// The file to move and the one in its way, if the paths make sense for them.
fn rename_ends(from: &Place, to: &Place, collision: Collision, cx: &mut Context) -> Result<(Entry, Option<Entry>)> {
    let exchanges = collision == Collision::Exchange;
    if !Rc::ptr_eq(&from.directory.mount, &to.directory.mount) {
        return Err(Errno::EXDEV);
    }
    if !from.is_ordinary() || !to.is_ordinary() {
        let refuses = from.is_ordinary() && collision == Collision::Refuse;
        return Err(if refuses { Errno::EEXIST } else { Errno::EBUSY });
    }
    from.directory.mount.check_writable()?;
    let (source, target) = (from.find(cx)?, to.existing(cx)?);
    match (&target, collision) {
        (Some(_), Collision::Refuse) => return Err(Errno::EEXIST),
        (None, Collision::Exchange) => return Err(Errno::ENOENT),
        (Some(target), Collision::Exchange) if to.ends_in_slash && !target.inode.is_directory() => {
            return Err(Errno::ENOTDIR);
        }
        _ => {}
    }
    if !source.inode.is_directory() && (from.ends_in_slash || to.ends_in_slash && !exchanges) {
        return Err(Errno::ENOTDIR);
    }
    if to.directory.descends_from(&source) {
        return Err(Errno::EINVAL);
    }
    if target.as_ref().is_some_and(|target| from.directory.descends_from(target)) {
        return Err(if exchanges { Errno::EINVAL } else { Errno::ENOTEMPTY });
    }
    Ok((source, target))
}

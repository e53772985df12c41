//! From a path to a file.

use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::general::AT_FDCWD;

use super::Context;
use crate::fs::attributes::Kind;
use crate::fs::permission::{EXECUTE, Identity};
use crate::fs::tree;
use crate::fs::tree::Entry;
use crate::sched::wait::MutexGuard;
use crate::{Errno, Result};

const MOST_LINKS: u32 = 40;

/// Someone who uses the tree.
pub struct Caller {
    pub root: Rc<Entry>,
    pub identity: Identity,
    pub umask: u32,
}

/// A path, and the directory from which it starts unless it is absolute.
#[derive(Clone)]
pub struct Path {
    pub start: Rc<Entry>,
    pub text: Vec<u8>,
}

impl Path {
    /// As the `*at` calls take it.
    pub fn at(directory: i32, text: Vec<u8>, cx: &Context) -> Result<Self> {
        let start = match text.first() {
            None => return Err(Errno::ENOENT),
            Some(b'/') => tree(cx).root.clone(),
            Some(_) if directory == AT_FDCWD => cx.directories().working_directory(cx),
            Some(_) => cx.descriptors().get(directory, cx)?.file.handle().ok_or(Errno::ENOTDIR)?.entry.clone(),
        };
        Ok(Self { start, text })
    }

    /// From the working directory.
    pub fn new(text: &[u8], cx: &Context) -> Result<Self> {
        Self::at(AT_FDCWD, text.into(), cx)
    }

    /// Where a symbolic link's text leads.
    pub(super) fn of_link(link: &Rc<Entry>, cx: &mut Context) -> Result<Self> {
        if link.inode.mount.flags.get().nosymfollow {
            return Err(Errno::ELOOP);
        }
        link.inode.note_access(0, cx);
        Ok(Self { start: link.parent(), text: link.inode.filesystem().read_link(link.inode.ino, cx)? })
    }
}

/// What to do if a path's last name is that of a symbolic link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Links {
    Follow,
    Keep,
}

/// A path that has been walked up to its last name.
pub(super) struct Place<'a> {
    pub directory: Rc<Entry>,
    /// Empty for the path `/`.
    pub name: &'a [u8],
    pub ends_in_slash: bool,
}

impl Place<'_> {
    /// Whether the name is one that can be made and removed.
    pub fn is_ordinary(&self) -> bool {
        !matches!(self.name, b"" | b"." | b"..")
    }

    /// Keeps others from changing names in the mount, for as long as the result is kept.
    pub fn hold(&self, cx: &mut Context) -> MutexGuard<'_, ()> {
        self.directory.inode.mount.naming.lock(cx)
    }

    /// What an ordinary name names, while the place is held.
    pub fn find(&self, cx: &mut Context) -> Result<Rc<Entry>> {
        tree(cx).child_while_held(&self.directory, self.name, cx)
    }

    /// Likewise, but `None` if the name could be made.
    pub fn existing(&self, cx: &mut Context) -> Result<Option<Rc<Entry>>> {
        match self.find(cx) {
            Err(Errno::ENOENT) if !self.directory.is_removed() => Ok(None),
            found => found.map(Some),
        }
    }
}

/// How many symbolic links a walk has followed.
#[derive(Default)]
pub(super) struct Followed(u32);

impl Followed {
    pub fn count(&mut self) -> Result<()> {
        self.0 += 1;
        if self.0 > MOST_LINKS { Err(Errno::ELOOP) } else { Ok(()) }
    }
}

impl Caller {
    pub fn current(cx: &Context) -> Self {
        let context = &cx.directories();
        Self { root: context.root(cx), identity: Identity::current(cx), umask: context.umask.get() }
    }

    /// The library OS itself.
    pub fn system(cx: &Context) -> Self {
        Self { root: tree(cx).root.clone(), identity: Identity::root(cx), umask: 0 }
    }

    pub fn resolve(&self, path: &Path, links: Links, cx: &mut Context) -> Result<Rc<Entry>> {
        self.walk(path, links, &mut Followed::default(), cx)
    }

    pub(super) fn place<'a>(&self, path: &'a Path, cx: &mut Context) -> Result<Place<'a>> {
        self.walk_to_place(path, &mut Followed::default(), cx)
    }

    fn walk(&self, path: &Path, links: Links, followed: &mut Followed, cx: &mut Context) -> Result<Rc<Entry>> {
        let place = self.walk_to_place(path, followed, cx)?;
        let mut entry = self.step(&place.directory, place.name, cx)?;
        if links == Links::Follow || place.ends_in_slash {
            entry = self.follow(entry, followed, cx)?;
        }
        if place.ends_in_slash && !entry.inode.is_directory() { Err(Errno::ENOTDIR) } else { Ok(entry) }
    }

    pub(super) fn walk_to_place<'a>(
        &self,
        path: &'a Path,
        followed: &mut Followed,
        cx: &mut Context,
    ) -> Result<Place<'a>> {
        let mut directory = match path.text.first() {
            None => return Err(Errno::ENOENT),
            Some(b'/') => self.root.clone(),
            Some(_) => path.start.clone(),
        };
        let mut names = path.text.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
        let mut name = names.next().unwrap_or_default();
        loop {
            if !directory.inode.is_directory() {
                return Err(Errno::ENOTDIR);
            }
            self.identity.check(&directory.inode, EXECUTE, cx)?;
            let Some(next) = names.next() else {
                return Ok(Place { directory, name, ends_in_slash: path.text.ends_with(b"/") });
            };
            directory = self.follow(self.step(&directory, name, cx)?, followed, cx)?;
            name = next;
        }
    }

    pub(super) fn step(&self, directory: &Rc<Entry>, name: &[u8], cx: &mut Context) -> Result<Rc<Entry>> {
        match name {
            b"" | b"." => Ok(directory.clone()),
            b".." if Rc::ptr_eq(directory, &self.root) => Ok(directory.clone()),
            b".." => Ok(directory.parent()),
            _ => tree(cx).child(directory, name, cx),
        }
    }

    fn follow(&self, entry: Rc<Entry>, followed: &mut Followed, cx: &mut Context) -> Result<Rc<Entry>> {
        if entry.inode.kind != Kind::Symlink {
            return Ok(entry);
        }
        followed.count()?;
        if let Some(target) = entry.inode.filesystem().jump(&entry.inode, cx)? {
            return Ok(target);
        }
        self.walk(&Path::of_link(&entry, cx)?, Links::Follow, followed, cx)
    }
}

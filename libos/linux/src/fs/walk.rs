//! From a path to a file.

use alloc::vec::Vec;

use linux_raw_sys::general::{
    AT_FDCWD, MS_NOSYMFOLLOW, RESOLVE_BENEATH, RESOLVE_CACHED, RESOLVE_IN_ROOT, RESOLVE_NO_MAGICLINKS,
    RESOLVE_NO_SYMLINKS, RESOLVE_NO_XDEV,
};

use super::Context;
use crate::fs::attributes::Kind;
use crate::fs::inode::Held;
use crate::fs::permission::{EXECUTE, Identity};
use crate::fs::tree;
use crate::fs::tree::Entry;
use crate::{Errno, Result};

const MOST_LINKS: u32 = 40;
/// The flags that keep a walk below where it starts.
pub const SCOPED: u32 = RESOLVE_BENEATH | RESOLVE_IN_ROOT;

/// Someone who uses the tree.
pub struct Caller {
    pub root: Entry,
    pub identity: Identity,
    pub umask: u32,
    /// `RESOLVE_*`. With one of [`SCOPED`], `root` is where the walk starts.
    pub limits: u32,
}

/// A path, and the directory from which it starts unless it is absolute.
#[derive(Clone)]
pub struct Path {
    pub start: Entry,
    pub text: Vec<u8>,
}

impl Path {
    /// As the `*at` calls take it.
    pub fn at(directory: i32, text: Vec<u8>, cx: &Context) -> Result<Self> {
        let start = match text.first() {
            None => return Err(Errno::ENOENT),
            Some(b'/') => tree(cx).root(),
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
    pub(super) fn of_link(link: &Entry, cx: &mut Context) -> Result<Self> {
        if link.mount.has(MS_NOSYMFOLLOW) {
            return Err(Errno::ELOOP);
        }
        link.note_access(0, cx);
        let start = link.parent(&tree(cx).root()).ok_or(Errno::ELOOP)?;
        Ok(Self { start, text: link.inode.read_link(cx)? })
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
    pub directory: Entry,
    /// Empty for the path `/`.
    pub name: &'a [u8],
    pub ends_in_slash: bool,
}

impl Place<'_> {
    /// Whether the name is one that can be made and removed.
    pub fn is_ordinary(&self) -> bool {
        !matches!(self.name, b"" | b"." | b"..")
    }

    /// Keeps others from changing names in the file system, for as long as the result is kept.
    pub fn hold(&self, cx: &mut Context) -> Held<'_, { crate::sched::order::NAMES }> {
        self.directory.inode.superblock.hold_names(cx)
    }

    /// What an ordinary name names, under any mounts, while the place is held.
    pub fn find(&self, cx: &mut Context) -> Result<Entry> {
        tree(cx).names.child_while_held(&self.directory, self.name, cx).map(|it| self.directory.with(it))
    }

    /// Likewise, but `None` if the name could be made.
    pub fn existing(&self, cx: &mut Context) -> Result<Option<Entry>> {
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
        Self { root: context.root(cx), identity: Identity::current(cx), umask: context.umask.get(), limits: 0 }
    }

    /// The library OS itself.
    pub fn system(cx: &Context) -> Self {
        Self { root: tree(cx).root(), identity: Identity::root(cx), umask: 0, limits: 0 }
    }

    pub fn resolve(&self, path: &Path, links: Links, cx: &mut Context) -> Result<Entry> {
        self.walk(path, links, &mut Followed::default(), cx)
    }

    pub(super) fn place<'a>(&self, path: &'a Path, cx: &mut Context) -> Result<Place<'a>> {
        self.walk_to_place(path, &mut Followed::default(), cx)
    }

    fn walk(&self, path: &Path, links: Links, followed: &mut Followed, cx: &mut Context) -> Result<Entry> {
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
            Some(b'/') if self.limits & RESOLVE_BENEATH != 0 => return Err(Errno::EXDEV),
            Some(b'/') if followed.0 != 0 => self.cross(&path.start, self.root.clone())?,
            Some(b'/') => self.root.clone(),
            Some(_) => path.start.clone(),
        };
        let mut names = path.text.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
        let mut name = names.next().unwrap_or_default();
        loop {
            if !directory.inode.is_directory() {
                return Err(Errno::ENOTDIR);
            }
            self.identity.check(&directory, EXECUTE, cx)?;
            let Some(next) = names.next() else {
                return Ok(Place { directory, name, ends_in_slash: path.text.ends_with(b"/") });
            };
            directory = self.follow(self.step(&directory, name, cx)?, followed, cx)?;
            name = next;
        }
    }

    pub(super) fn step(&self, directory: &Entry, name: &[u8], cx: &mut Context) -> Result<Entry> {
        let next = match name {
            b"" | b"." => return Ok(directory.clone()),
            b".." => self.step_up(directory)?,
            _ if self.limits & RESOLVE_CACHED != 0 => {
                let cached = directory
                    .cached_child(name, cx)
                    .filter(|it| !it.inode.is_in_folder() && !it.inode.is_with_others());
                directory.with(cached.ok_or(Errno::EAGAIN)?)
            }
            _ => directory.with(tree(cx).names.child(directory, name, cx)?),
        };
        self.cross(directory, next.topmost(cx))
    }

    fn step_up(&self, directory: &Entry) -> Result<Entry> {
        match directory.parent(&self.root) {
            None if self.limits & RESOLVE_BENEATH != 0 => Err(Errno::EXDEV),
            None => Ok(directory.clone()),
            // A rename may have taken the directory out of what is bound, or out of the walk's scope.
            Some(up) if up.mount.root.directory().is_some() && !up.descends_from(&up.mount.root) => Err(Errno::ENOENT),
            Some(up) if self.limits & SCOPED != 0 && !up.is_within(&self.root) => Err(Errno::EAGAIN),
            Some(up) => Ok(up),
        }
    }

    #[inline]
    pub(super) fn cross(&self, from: &Entry, to: Entry) -> Result<Entry> {
        if self.limits & RESOLVE_NO_XDEV != 0 && from.mount.id != to.mount.id { Err(Errno::EXDEV) } else { Ok(to) }
    }

    /// Counts a link that is to be followed, and returns where it leads if its text doesn't say.
    pub(super) fn jump(&self, link: &Entry, followed: &mut Followed, cx: &mut Context) -> Result<Option<Entry>> {
        followed.count()?;
        if self.limits & RESOLVE_NO_SYMLINKS != 0 {
            return Err(Errno::ELOOP);
        }
        match link.inode.filesystem().jump(&link.inode, cx)? {
            Some(_) if self.limits & RESOLVE_NO_MAGICLINKS != 0 => Err(Errno::ELOOP),
            Some(_) if self.limits & SCOPED != 0 => Err(Errno::EXDEV),
            target => target.map(|it| self.cross(link, it)).transpose(),
        }
    }

    fn follow(&self, entry: Entry, followed: &mut Followed, cx: &mut Context) -> Result<Entry> {
        if entry.inode.kind != Kind::Symlink {
            return Ok(entry);
        }
        match self.jump(&entry, followed, cx)? {
            Some(target) => Ok(target),
            None => self.walk(&Path::of_link(&entry, cx)?, Links::Follow, followed, cx),
        }
    }
}

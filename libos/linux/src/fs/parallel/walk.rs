//! [A walk](crate::fs::walk) through the cached names. Only the exclusive mode changes those, so it writes nothing, not
//! even a count, and any number of walks can pass through one directory without slowing each other.

use alloc::rc::Rc;

use linux_raw_sys::general::{MS_NOSYMFOLLOW, NAME_MAX};

use crate::fs::attributes::Kind;
use crate::fs::dentry::Dentry;
use crate::fs::inode::Inode;
use crate::fs::mounts::Mount;
use crate::fs::permission::{EXECUTE, Identity};
use crate::fs::tree::Entry;
use crate::fs::walk::Links;
use crate::fs::{Context, Directories};
use crate::sched::Parallel;
use crate::security::Credentials;
use crate::{Errno, Result};

/// A path with more is left to the ordinary walk, which knows when they are too many.
const MOST_LINKS: u32 = 8;

/// An [`Entry`] that is borrowed.
#[derive(Clone, Copy)]
pub struct Seen<'a> {
    pub mount: &'a Rc<Mount>,
    pub dentry: &'a Rc<Dentry>,
}

impl Entry {
    #[inline]
    pub fn seen(&self) -> Seen<'_> {
        Seen { mount: &self.mount, dentry: &self.dentry }
    }
}

impl<'a> Seen<'a> {
    fn root_of(mount: &'a Rc<Mount>) -> Self {
        Self { mount, dentry: &mount.root }
    }

    #[inline]
    pub fn inode(self) -> &'a Inode {
        &self.dentry.inode
    }

    pub fn is_mount_root(self) -> bool {
        Rc::ptr_eq(self.dentry, &self.mount.root)
    }

    fn topmost(mut self, cx: &'a Parallel) -> Self {
        while self.dentry.is_covered()
            && let Some(mount) = self.mount.peek_child_at(self.dentry, cx)
        {
            self = Self::root_of(mount);
        }
        self
    }

    /// `None` if it would leave the mount, or the directory has been moved out of what is bound.
    fn parent(self, cx: &'a Parallel) -> Option<Self> {
        let dentry = self.dentry.peek_directory(cx).filter(|_| !self.is_mount_root())?;
        let mut ancestry = core::iter::successors(Some(dentry), |it| it.peek_directory(cx));
        ancestry.any(|it| Rc::ptr_eq(it, &self.mount.root)).then_some(Self { dentry, ..self })
    }

    /// The text of a symbolic link, if reading it leaves no trace.
    pub fn link_text(self, cx: &Parallel) -> Option<&'a [u8]> {
        self.inode().link_text.get().filter(|_| self.access_time_holds(0, cx)).map(|text| &**text)
    }
}

impl Directories {
    pub fn peek_root<'a>(&'a self, cx: &'a Parallel) -> Option<Seen<'a>> {
        self.root.peek(cx).as_ref().map(Entry::seen).or_else(|| first_root(cx))
    }

    pub fn peek_working_directory<'a>(&'a self, cx: &'a Parallel) -> Option<Seen<'a>> {
        self.working_directory.peek(cx).as_ref().map(Entry::seen).or_else(|| first_root(cx))
    }
}

fn first_root<'a>(cx: &'a Parallel) -> Option<Seen<'a>> {
    Some(Seen::root_of(cx.state::<Context>().own.tree.first.get()?.peek_root(cx)))
}

/// A [`Caller`](crate::fs::walk::Caller) without limits. The only error that it reports is `ENOENT`.
pub struct Walker<'a> {
    pub root: Seen<'a>,
    pub identity: Identity<&'a Credentials>,
    pub cx: &'a Parallel<'a>,
}

impl<'a> Walker<'a> {
    pub fn resolve(&self, start: Seen<'a>, path: &[u8], links: Links) -> Option<Result<Seen<'a>>> {
        let found = self.walk(start, path, links, &mut 0)?;
        found.map_or(true, |it| it.inode().is_only_ours()).then_some(found)
    }

    fn walk(&self, start: Seen<'a>, path: &[u8], links: Links, followed: &mut u32) -> Option<Result<Seen<'a>>> {
        let mut here = if *path.first()? == b'/' { self.root } else { start };
        let mut names = path.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
        let (mut name, ends_in_slash) = (names.next().unwrap_or_default(), path.ends_with(b"/"));
        loop {
            let (directory, next) = (here, names.next());
            let mut found = self.step(directory, name)?;
            if let Ok(link) = found
                && link.inode().kind == Kind::Symlink
                && (next.is_some() || links == Links::Follow || ends_in_slash)
            {
                *followed += 1;
                let is_plain = *followed <= MOST_LINKS && !link.mount.has(MS_NOSYMFOLLOW) && !link.is_mount_root();
                found = self.walk(directory, link.link_text(self.cx).filter(|_| is_plain)?, Links::Follow, followed)?;
            }
            match (found, next) {
                (Ok(found), Some(next)) => (here, name) = (found, next),
                (Ok(found), None) if ends_in_slash && !found.inode().is_directory() => return None,
                _ => return Some(found),
            }
        }
    }

    fn step(&self, directory: Seen<'a>, name: &[u8]) -> Option<Result<Seen<'a>>> {
        let (inode, cx) = (directory.inode(), self.cx);
        (inode.is_directory() && inode.is_only_ours() && self.identity.is_sure_to_have(directory, EXECUTE))
            .then_some(())?;
        let next = match name {
            b"" | b"." => return Some(Ok(directory)),
            b".." if Rc::ptr_eq(directory.dentry, self.root.dentry) => return None,
            b".." => directory.parent(cx)?,
            _ => match directory.dentry.peek_child(name, cx) {
                Some(dentry) => Seen { dentry, ..directory },
                None => {
                    let is_absent = name.len() <= NAME_MAX as usize
                        && inode.superblock.are_names_still(cx)
                        && inode.filesystem().is_sure_to_lack(inode.name(name), cx);
                    return is_absent.then_some(Err(Errno::ENOENT));
                }
            },
        };
        Some(Ok(next.topmost(cx)))
    }
}

//! The names within a file system: those in use, and a bounded cache of others. All its mounts share them.

use alloc::collections::BTreeMap;
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::NAME_MAX;

use super::Context;
use crate::fs::hostfs::{Folder, Lease};
use crate::fs::inode::Inode;
use crate::sched::{Lock, Parallel};
use crate::{Errno, Result, sched};

/// This many names may be looked up between two sweeps of those that aren't in use. Each takes about 300 bytes.
const CACHED_NAMES: usize = 8192;
/// The same for names in the host's folders, each of which takes one of the file server's descriptors.
const LEASED_NAMES: usize = 256;

/// A file under one of its names.
pub struct Dentry {
    pub inode: Rc<Inode>,
    parent: Lock<Option<Rc<Dentry>>>,
    name: Lock<Rc<[u8]>>,
    children: Lock<BTreeMap<Rc<[u8]>, Rc<Dentry>>>,
    removed: Cell<bool>,
    /// In a host's folder, what the name is good under.
    lease: Cell<Option<Lease>>,
    /// How many mounts cover it, in all namespaces.
    covers: Cell<usize>,
}

impl Dentry {
    pub(super) fn new(inode: Rc<Inode>, parent: Option<Rc<Self>>, name: Rc<[u8]>) -> Rc<Self> {
        let (parent, name) = (Lock::new(parent), Lock::new(name));
        Rc::new(Self {
            inode,
            parent,
            name,
            children: Lock::default(),
            removed: Cell::new(false),
            lease: Cell::new(None),
            covers: Cell::new(0),
        })
    }

    /// A file that no directory holds. It is shown as if it had been `name` in `directory`, or else as `name`.
    pub(super) fn unnamed(inode: Rc<Inode>, directory: Option<Rc<Self>>, name: &[u8]) -> Rc<Self> {
        let entry = Self::new(inode, directory, name.into());
        entry.removed.set(true);
        entry
    }

    pub(super) fn directory(&self) -> Option<Rc<Self>> {
        self.parent.get()
    }

    pub(super) fn peek_directory<'a>(&'a self, cx: &'a Parallel) -> Option<&'a Rc<Self>> {
        self.parent.peek(cx).as_ref()
    }

    #[inline]
    pub(super) fn peek_child<'a>(&'a self, name: &[u8], cx: &'a Parallel) -> Option<&'a Rc<Self>> {
        self.children.peek(cx).get(name)
    }

    /// Whether its directory keeps it in being.
    pub(super) fn is_cached(&self, cx: &Parallel) -> bool {
        let child = self.peek_directory(cx).and_then(|it| it.peek_child(self.name.peek(cx), cx));
        child.is_some_and(|child| core::ptr::eq(&**child, self))
    }

    pub fn name(&self) -> Rc<[u8]> {
        self.name.get()
    }

    pub fn is_removed(&self) -> bool {
        self.removed.get()
    }

    pub(super) fn is_covered(&self) -> bool {
        self.covers.get() != 0
    }

    /// A volatile file system's names aren't kept, but a walk must find those that lead to a mount.
    pub(super) fn cover(self: &Rc<Self>, cx: &Context) {
        self.covers.update(|count| count + 1);
        for entry in self.ancestry().filter(|it| it.inode.filesystem().is_volatile()) {
            entry.directory().inspect(|parent| entry.join(parent, entry.name(), cx));
        }
    }

    pub(super) fn uncover(self: &Rc<Self>, cx: &Context) {
        self.covers.update(|count| count - 1);
        let is_spare = |it: &Rc<Self>| !it.is_covered() && it.children.read(cx).is_empty();
        let spare = self.ancestry().take_while(|it| it.inode.filesystem().is_volatile() && is_spare(it));
        spare.for_each(|entry| entry.leave_parent(cx));
    }

    /// Forgets every name of its file system, which has lost its last mount.
    pub(super) fn forget_all(self: &Rc<Self>) {
        let mut rest = Vec::from_iter(self.ancestry().last());
        while let Some(entry) = rest.pop() {
            rest.extend(entry.children.take().into_values());
        }
    }

    pub(super) fn ancestry(self: &Rc<Self>) -> impl Iterator<Item = Rc<Self>> {
        core::iter::successors(Some(self.clone()), |entry| entry.parent.get())
    }

    /// Whether this is `other` or lies below it.
    pub(super) fn descends_from(self: &Rc<Self>, other: &Rc<Self>) -> bool {
        self.ancestry().any(|entry| Rc::ptr_eq(&entry, other))
    }

    /// From the root of its file system.
    pub fn inner_path(self: &Rc<Self>) -> Vec<u8> {
        path_of(self.ancestry().map(|entry| entry.name()))
    }

    pub(super) fn cached_child(&self, name: &[u8], cx: &Context) -> Option<Rc<Self>> {
        self.children.read(cx).get(name).cloned()
    }

    pub(super) fn cached_children(&self, cx: &Context) -> Vec<Rc<Self>> {
        self.children.read(cx).values().cloned().collect()
    }

    fn lease_now(&self, cx: &Context) -> Option<Lease> {
        self.inode.folder().map(|it| Folder::lease(it, cx))
    }

    pub(super) fn leave_parent(&self, cx: &Context) {
        let (Some(parent), name) = (self.parent.get(), self.name()) else { return };
        // Another file may have its name by now.
        if parent.cached_child(&name, cx).is_some_and(|child| core::ptr::eq(&*child, self)) {
            // Bound to a name so that it is dropped after the guard.
            let _entry = parent.children.write(cx).remove(&name);
        }
    }

    pub(super) fn remove(&self, cx: &Context) {
        self.leave_parent(cx);
        self.removed.set(true);
    }

    /// Takes the place of any entry that has the name.
    fn join(self: &Rc<Self>, parent: &Rc<Self>, name: Rc<[u8]>, cx: &Context) {
        self.parent.replace(Some(parent.clone()));
        self.name.replace(name.clone());
        let _replaced = parent.children.write(cx).insert(name, self.clone());
    }

    pub(super) fn rename(self: &Rc<Self>, parent: &Rc<Self>, name: &[u8], cx: &Context) {
        self.leave_parent(cx);
        self.join(parent, name.into(), cx);
    }

    pub(super) fn exchange(self: &Rc<Self>, other: &Rc<Self>, cx: &Context) {
        let (Some(first), Some(second), name) = (self.directory(), other.directory(), self.name()) else { return };
        self.join(&second, other.name(), cx);
        other.join(&first, name, cx);
    }
}

impl Drop for Dentry {
    fn drop(&mut self) {
        if self.is_removed() && self.inode.is_watched() {
            self.inode.superblock.kernel.enter(&self.inode, |inode, cx: &Context| {
                let inode = inode.clone();
                sched::defer(cx, move |cx| inode.notify_if_deleted(cx));
            });
        }
        // Without recursion, since a chain of removed directories can be of any length.
        let mut next = self.parent.take();
        while let Some(parent) = next.and_then(Rc::into_inner) {
            next = parent.parent.take();
        }
    }
}

/// The last name comes first.
pub(super) fn path_of(names: impl Iterator<Item = Rc<[u8]>>) -> Vec<u8> {
    let names: Vec<_> = names.filter(|name| !name.is_empty()).collect();
    let path: Vec<u8> = names.iter().rev().flat_map(|name| b"/".iter().chain(&**name)).copied().collect();
    if path.is_empty() { b"/".into() } else { path }
}

#[derive(Default)]
pub struct Names {
    cached: Cache<CACHED_NAMES>,
    leased: Cache<LEASED_NAMES>,
}

impl Names {
    /// `name` is neither `.` nor `..`.
    pub(super) fn child(&self, directory: &Rc<Dentry>, name: &[u8], cx: &mut Context) -> Result<Rc<Dentry>> {
        if let Some(entry) = directory.cached_child(name, cx)
            && entry.lease.get().is_none_or(|lease| Some(lease) == entry.lease_now(cx))
            && !directory.inode.is_with_others()
        {
            return Ok(entry);
        }
        let _naming = directory.inode.superblock.hold_names(cx);
        self.child_while_held(directory, name, cx)
    }

    /// It relies on no lease, so a change of names starts from what the host has now.
    pub(super) fn child_while_held(&self, directory: &Rc<Dentry>, name: &[u8], cx: &mut Context) -> Result<Rc<Dentry>> {
        let leased = match directory.cached_child(name, cx) {
            Some(entry) if entry.lease.get().is_none() || entry.is_covered() => return Ok(entry),
            leased => leased,
        };
        if directory.is_removed() {
            return Err(Errno::ENOENT);
        }
        if name.len() > NAME_MAX as usize {
            return Err(Errno::ENAMETOOLONG);
        }
        match (directory.inode.filesystem().lookup(directory.inode.name(name), cx), leased) {
            (Ok(ino), Some(entry)) if entry.inode.ino == ino => {
                entry.lease.set(entry.lease_now(cx));
                Ok(entry)
            }
            (Ok(ino), _) => Ok(self.add(directory, name, directory.inode.superblock.inode(ino, cx)?, cx)),
            (Err(error), leased) => {
                // It isn't marked as removed: the host may only have moved it.
                leased.filter(|_| error == Errno::ENOENT).inspect(|entry| entry.leave_parent(cx));
                Err(error)
            }
        }
    }

    pub(super) fn add(&self, directory: &Rc<Dentry>, name: &[u8], inode: Rc<Inode>, cx: &Context) -> Rc<Dentry> {
        let name: Rc<[u8]> = name.into();
        let entry = Dentry::new(inode, Some(directory.clone()), name.clone());
        if !directory.inode.filesystem().is_volatile() {
            let _replaced = directory.children.write(cx).insert(name, entry.clone());
            entry.lease.set(entry.lease_now(cx));
            if entry.lease.get().is_some() { self.leased.add(&entry, cx) } else { self.cached.add(&entry, cx) }
        }
        entry
    }

    /// Forgets the names that aren't in use, but for those in the host's folders.
    #[cfg(test)]
    pub fn sweep(&self, cx: &Context) {
        self.cached.sweep(cx);
    }

    pub(super) fn sweep_leased(&self, cx: &Context) {
        self.leased.sweep(cx);
    }
}

/// Entries that their parents hold, swept whenever `SPARE` more than twice those in use have gathered.
#[derive(Default)]
struct Cache<const SPARE: usize> {
    /// Parents come before their children, unless one was moved.
    entries: Lock<Vec<Weak<Dentry>>>,
    in_use: Cell<usize>,
}

impl<const SPARE: usize> Cache<SPARE> {
    fn add(&self, entry: &Rc<Dentry>, cx: &Context) {
        self.entries.write(cx).push(Rc::downgrade(entry));
        if self.entries.read(cx).len() >= 2 * self.in_use.get() + SPARE {
            self.sweep(cx);
        }
    }

    fn sweep(&self, cx: &Context) {
        let mut entries = self.entries.take();
        for weak in entries.iter().rev() {
            // The one reference is the parent's, if the parent still has it.
            (weak.strong_count() == 1).then(|| weak.upgrade()).flatten().inspect(|entry| entry.leave_parent(cx));
        }
        entries.retain(|weak| weak.strong_count() > 0);
        self.in_use.set(entries.len());

        self.entries.replace(entries);
    }
}

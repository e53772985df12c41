//! The tree of names: those in use, a bounded cache of others, and the mounts.
//!
//! A mount's root simply takes the place of the directory that it covers, so a walk has no mounts to cross.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::NAME_MAX;

use super::Context;
use crate::fs::filesystem::FileSystem;
use crate::fs::hostfs::{Folder, Lease};
use crate::fs::inode::{Inode, Mount};
use crate::sched::Lock;
use crate::{Errno, Result, sched};

/// This many names may be looked up between two sweeps of those that aren't in use. Each takes about 300 bytes.
const CACHED_NAMES: usize = 8192;
/// The same for names in the host's folders, each of which takes one of the file server's descriptors.
const LEASED_NAMES: usize = 256;

/// A file under one of its names.
pub struct Entry {
    pub inode: Rc<Inode>,
    parent: Lock<Option<Rc<Entry>>>,
    name: Lock<Rc<[u8]>>,
    children: Lock<BTreeMap<Rc<[u8]>, Rc<Entry>>>,
    removed: Cell<bool>,
    /// In a host's folder, what the name is good under.
    lease: Cell<Option<Lease>>,
}

impl Entry {
    fn new(inode: Rc<Inode>, parent: Option<Rc<Self>>, name: Rc<[u8]>) -> Rc<Self> {
        let (parent, name) = (Lock::new(parent), Lock::new(name));
        Rc::new(Self {
            inode,
            parent,
            name,
            children: Lock::default(),
            removed: Cell::new(false),
            lease: Cell::new(None),
        })
    }

    /// A file that no directory holds. It is shown as if it had been `name` in `directory`, or else as `name`.
    pub fn unnamed(inode: Rc<Inode>, directory: Option<Rc<Self>>, name: &[u8]) -> Rc<Self> {
        let entry = Self::new(inode, directory, name.into());
        entry.removed.set(true);
        entry
    }

    /// The root is its own parent.
    pub fn parent(self: &Rc<Self>) -> Rc<Self> {
        self.parent.get().unwrap_or_else(|| self.clone())
    }

    pub fn name(&self) -> Rc<[u8]> {
        self.name.get()
    }

    pub fn is_removed(&self) -> bool {
        self.removed.get()
    }

    pub fn is_mount_root(&self, cx: &Context) -> bool {
        self.parent.read(cx).as_ref().is_none_or(|parent| !Rc::ptr_eq(&parent.inode.mount, &self.inode.mount))
    }

    fn ancestry(self: &Rc<Self>) -> impl Iterator<Item = Rc<Self>> {
        core::iter::successors(Some(self.clone()), |entry| entry.parent.get())
    }

    /// Whether this is `other` or lies below it.
    pub fn is_within(self: &Rc<Self>, other: &Rc<Self>) -> bool {
        self.ancestry().any(|entry| Rc::ptr_eq(&entry, other))
    }

    /// The absolute path, for someone whose root directory is `root`.
    pub fn path(self: &Rc<Self>, root: &Rc<Self>) -> Vec<u8> {
        let below_root = self.ancestry().take_while(|entry| !Rc::ptr_eq(entry, root));
        let names: Vec<_> = below_root.map(|entry| entry.name()).filter(|n| !n.is_empty()).collect();
        let mut path = Vec::new();
        for name in names.iter().rev() {
            path.push(b'/');
            path.extend_from_slice(name);
        }
        if path.is_empty() {
            path.push(b'/');
        }
        path
    }

    /// As a link in `/proc` reads.
    pub fn shown_path(self: &Rc<Self>, root: &Rc<Self>, cx: &Context) -> Vec<u8> {
        if !self.is_removed() {
            self.path(root)
        } else if self.parent.read(cx).is_none() {
            self.name.read(cx).to_vec()
        } else {
            [&self.path(root)[..], b" (deleted)"].concat()
        }
    }

    fn cached_child(&self, name: &[u8], cx: &Context) -> Option<Rc<Self>> {
        self.children.read(cx).get(name).cloned()
    }

    fn lease_now(&self, cx: &Context) -> Option<Lease> {
        self.inode.folder().map(|it| Folder::lease(it, cx))
    }

    fn leave_parent(&self, cx: &Context) {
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
        let [first, second] = [self, other].map(|entry| (entry.parent(), entry.name()));
        self.join(&second.0, second.1, cx);
        other.join(&first.0, first.1, cx);
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if self.is_removed() && self.inode.is_watched() {
            self.inode.mount.kernel.enter(&self.inode, |inode, cx: &Context| {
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

pub struct Tree {
    pub root: Rc<Entry>,
    /// Held here, they are never swept.
    mounts: Lock<Vec<Rc<Entry>>>,
    cached: Cache<CACHED_NAMES>,
    leased: Cache<LEASED_NAMES>,
    devices: Cell<u64>,
}

impl Tree {
    pub fn new(filesystem: Rc<dyn FileSystem>, source: &str, cx: &mut Context) -> Result<Self> {
        let mount = Mount::new(filesystem, 1, source, false, cx);
        let root = Entry::new(mount.inode(mount.filesystem.root(), cx)?, None, Rc::from(&b""[..]));
        Ok(Self {
            mounts: Lock::new(alloc::vec![root.clone()]),
            root,
            cached: Cache::default(),
            leased: Cache::default(),
            devices: Cell::new(1),
        })
    }

    /// Gives `filesystem` a device number of its own, but no place in the tree yet.
    pub fn new_mount(&self, filesystem: Rc<dyn FileSystem>, source: &str, read_only: bool, cx: &Context) -> Rc<Mount> {
        self.devices.set(self.devices.get() + 1);
        Mount::new(filesystem, self.devices.get(), source, read_only, cx)
    }

    /// Covers a file or a directory, and with it any mounts below it.
    pub fn attach(&self, root: Rc<Inode>, covered: &Rc<Entry>, cx: &Context) -> Result<()> {
        if covered.inode.is_directory() != root.is_directory() {
            return Err(if root.is_directory() { Errno::ENOTDIR } else { Errno::EISDIR });
        }
        if Rc::ptr_eq(covered, &self.root) {
            return Err(Errno::EBUSY);
        }
        let name = covered.name();
        let root = Entry::new(root, None, name.clone());
        // A volatile file system's names aren't kept, and a walk must find those that lead here.
        for folder in
            covered.ancestry().skip(1).take_while(|it| it.inode.filesystem().is_volatile() && !it.is_mount_root(cx))
        {
            folder.join(&folder.parent(), folder.name(), cx);
        }
        covered.remove(cx);
        root.join(&covered.parent(), name, cx);
        self.mounts.write(cx).push(root);
        Ok(())
    }

    /// The root of each mount, in the order of mounting.
    pub fn mounts(&self, cx: &Context) -> Box<[Rc<Entry>]> {
        self.mounts.read(cx).as_slice().into()
    }

    /// `name` is neither `.` nor `..`.
    pub(super) fn child(&self, directory: &Rc<Entry>, name: &[u8], cx: &mut Context) -> Result<Rc<Entry>> {
        if let Some(entry) = directory.cached_child(name, cx)
            && entry.lease.get().is_none_or(|lease| Some(lease) == entry.lease_now(cx))
        {
            return Ok(entry);
        }
        let _naming = directory.inode.mount.naming.lock(cx);
        self.child_while_held(directory, name, cx)
    }

    /// It relies on no lease, so a change of names starts from what the host has now.
    pub(super) fn child_while_held(&self, directory: &Rc<Entry>, name: &[u8], cx: &mut Context) -> Result<Rc<Entry>> {
        let leased = match directory.cached_child(name, cx) {
            Some(entry) if entry.lease.get().is_none() => return Ok(entry),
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
            (Ok(ino), _) => Ok(self.add(directory, name, directory.inode.mount.inode(ino, cx)?, cx)),
            (Err(error), leased) => {
                // It isn't marked as removed: the host may only have moved it.
                leased.filter(|_| error == Errno::ENOENT).inspect(|entry| entry.leave_parent(cx));
                Err(error)
            }
        }
    }

    pub(super) fn add(&self, directory: &Rc<Entry>, name: &[u8], inode: Rc<Inode>, cx: &Context) -> Rc<Entry> {
        let name: Rc<[u8]> = name.into();
        let entry = Entry::new(inode, Some(directory.clone()), name.clone());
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
    entries: Lock<Vec<Weak<Entry>>>,
    in_use: Cell<usize>,
}

impl<const SPARE: usize> Cache<SPARE> {
    fn add(&self, entry: &Rc<Entry>, cx: &Context) {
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

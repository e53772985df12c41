//! The tree of names as a program sees it, across mounts.

use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::{Cell, OnceCell};
use core::ops::Deref;

use super::Context;
use crate::fs::dentry::{Dentry, Names, path_of};
use crate::fs::inode::{Inode, Superblock};
use crate::fs::mounts::{Mount, Namespace};
use crate::sched::Lock;

/// A name, and the mount through which it was reached: Linux's `struct path`.
#[derive(Clone)]
pub struct Entry {
    pub mount: Rc<Mount>,
    pub dentry: Rc<Dentry>,
}

impl Deref for Entry {
    type Target = Rc<Dentry>;

    #[inline]
    fn deref(&self) -> &Rc<Dentry> {
        &self.dentry
    }
}

impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.dentry, &other.dentry) && Rc::ptr_eq(&self.mount, &other.mount)
    }
}

impl Entry {
    /// A file that is nowhere in the tree, and is shown as `name`.
    pub fn unnamed(inode: Rc<Inode>, name: &[u8], cx: &Context) -> Self {
        Self { mount: super::anonymous(cx).clone(), dentry: Dentry::unnamed(inode, None, name) }
    }

    /// Another name in the same mount.
    pub fn with(&self, dentry: Rc<Dentry>) -> Self {
        Self { mount: self.mount.clone(), dentry }
    }

    pub fn is_mount_root(&self) -> bool {
        Rc::ptr_eq(&self.dentry, &self.mount.root)
    }

    /// The root of the last mount that covers it, or else itself.
    #[inline]
    pub fn topmost(mut self, cx: &Context) -> Self {
        while self.is_covered()
            && let Some(mount) = self.mount.child_at(&self.dentry, cx)
        {
            self = mount.root_entry();
        }
        self
    }

    /// The name above it, or for a mount's root, the one that it covers.
    fn above(&self) -> Option<Self> {
        if self.is_mount_root() { self.mount.mount_point() } else { self.directory().map(|it| self.with(it)) }
    }

    fn ancestry(&self) -> impl Iterator<Item = Self> + use<> {
        core::iter::successors(Some(self.clone()), Self::above)
    }

    /// Its directory, for someone whose root directory is `root`. None if it is at the top.
    pub fn parent(&self, root: &Self) -> Option<Self> {
        self.ancestry().take_while(|it| it != root).find(|it| !it.is_mount_root())?.above()
    }

    /// Whether this is `other` or lies below it.
    pub fn is_within(&self, other: &Self) -> bool {
        self.ancestry().any(|entry| entry == *other)
    }

    /// The absolute path, for someone whose root directory is `root`.
    pub fn path(&self, root: &Self) -> Vec<u8> {
        path_of(self.ancestry().take_while(|it| it != root).filter(|it| !it.is_mount_root()).map(|it| it.name()))
    }

    /// As a link in `/proc` reads.
    pub fn shown_path(&self, root: &Self) -> Vec<u8> {
        if !self.is_removed() {
            self.path(root)
        } else if self.directory().is_none() {
            self.name().to_vec()
        } else {
            [&self.path(root)[..], b" (deleted)"].concat()
        }
    }
}

/// What all mount namespaces have in common.
#[derive(Default)]
pub struct Tree {
    /// That of the first process, and of those that are started from outside.
    pub(super) first: OnceCell<Rc<Namespace>>,
    pub(super) names: Names,
    pub(super) superblocks: Lock<Vec<Weak<Superblock>>>,
    pub(super) mount_count: Cell<usize>,
    /// See [`super::mounts::built_in`].
    pub(super) built_in: OnceCell<Vec<Rc<Mount>>>,
    last_number: Cell<u64>,
}

impl Tree {
    pub fn first_namespace(&self) -> &Rc<Namespace> {
        self.first.get().expect("the root is mounted first")
    }

    pub fn root(&self) -> Entry {
        self.first_namespace().root().root_entry()
    }

    pub fn superblocks(&self, cx: &Context) -> Vec<Rc<Superblock>> {
        self.superblocks.read(cx).iter().filter_map(Weak::upgrade).collect()
    }

    /// For a mount, a group of peers or a namespace.
    pub fn new_number(&self) -> u64 {
        self.last_number.update(|last| last + 1);
        self.last_number.get()
    }
}

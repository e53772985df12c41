//! Mounts: where each lies, its flags, and how a change reaches its peers and slaves.
//!
//! What the user has restricted is locked, as Linux locks what a less privileged namespace inherits. Every copy of a
//! mount keeps its locks, so no capability lifts a restriction.

use alloc::collections::BTreeMap;
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::{
    MS_NOATIME, MS_NODEV, MS_NODIRATIME, MS_NOEXEC, MS_NOSUID, MS_NOSYMFOLLOW, MS_PRIVATE, MS_RDONLY, MS_RELATIME,
    MS_SHARED, MS_SLAVE, MS_UNBINDABLE,
};

use super::Context;
use crate::fs::dentry::Dentry;
use crate::fs::inode::Superblock;
use crate::fs::tree;
use crate::fs::tree::Entry;
use crate::sched::{Lock, Parallel};
use crate::{Errno, Result, memory};

/// Linux's `fs.mount-max`, here for all namespaces together.
pub const MOST_MOUNTS: usize = 100_000;
/// The flags that take rights away.
pub const RESTRICTING: u32 = MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC | MS_NOSYMFOLLOW;
/// With none of these, every read sets the time.
pub const ACCESS_TIMES: u32 = MS_NOATIME | MS_NODIRATIME | MS_RELATIME;
/// As `/proc/mounts` has them.
pub const OPTIONS: [(&str, u32); 7] = [
    ("nosuid", MS_NOSUID),
    ("nodev", MS_NODEV),
    ("noexec", MS_NOEXEC),
    ("noatime", MS_NOATIME),
    ("nodiratime", MS_NODIRATIME),
    ("relatime", MS_RELATIME),
    ("nosymfollow", MS_NOSYMFOLLOW),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hold {
    Free,
    /// It can't be unmounted or moved by itself.
    Stays,
    /// Nor can its parent be bound without it, which would show what it covers.
    Hides,
}

/// Each number is that of a group of peers, or 0.
#[derive(Clone, Copy, Default)]
pub struct Propagation {
    pub peers: u64,
    pub master: u64,
    pub is_unbindable: bool,
}

pub struct Mount {
    pub id: u64,
    pub root: Rc<Dentry>,
    /// `MS_*`
    pub flags: Cell<u32>,
    pub(super) locked_flags: Cell<u32>,
    pub(super) hold: Cell<Hold>,
    pub propagation: Cell<Propagation>,
    /// It was made for `move_mount`, and hasn't been attached yet.
    pub is_fresh: Cell<bool>,
    /// How many files are open for writing through it.
    pub(super) writers: Cell<usize>,
    place: Lock<Option<(Weak<Mount>, Rc<Dentry>)>>,
    /// By the address of the name that each covers.
    children: Lock<BTreeMap<usize, Rc<Mount>>>,
}

pub struct Namespace {
    pub number: u64,
    root: Lock<Rc<Mount>>,
}

fn check_room(count: usize, cx: &Context) -> Result<()> {
    if tree(cx).mount_count.get().saturating_add(count) > MOST_MOUNTS {
        return Err(Errno::ENOSPC);
    }
    memory::ensure_room_for_records(count * size_of::<Mount>(), cx)
}

impl Mount {
    pub fn new(root: Rc<Dentry>, flags: u32, cx: &Context) -> Rc<Self> {
        let (locked_flags, propagation, is_fresh, writers, place, children) = Default::default();
        let (id, flags, hold) = (tree(cx).new_number(), Cell::new(flags), Cell::new(Hold::Free));
        let mount = Self { id, root, flags, locked_flags, hold, propagation, is_fresh, writers, place, children };
        let mount = Rc::new(mount);
        mount.superblock().mounts.write(cx).insert(id, Rc::downgrade(&mount));
        tree(cx).mount_count.update(|count| count + 1);
        mount
    }

    /// The first mount of a file system.
    pub fn of(superblock: &Rc<Superblock>, flags: u32, cx: &mut Context) -> Result<Rc<Self>> {
        check_room(1, cx)?;
        let root = superblock.inode(superblock.filesystem.root(), cx)?;
        Ok(Self::new(Dentry::new(root, None, Rc::default()), flags, cx))
    }

    pub fn superblock(&self) -> &Rc<Superblock> {
        &self.root.inode.superblock
    }

    #[inline]
    pub fn has(&self, flag: u32) -> bool {
        self.flags.get() & flag != 0
    }

    pub fn is_read_only(&self) -> bool {
        self.has(MS_RDONLY) || self.superblock().read_only.get()
    }

    pub fn check_writable(&self) -> Result<()> {
        if self.is_read_only() { Err(Errno::EROFS) } else { Ok(()) }
    }

    pub fn root_entry(self: &Rc<Self>) -> Entry {
        Entry { mount: self.clone(), dentry: self.root.clone() }
    }

    pub fn mount_point(&self) -> Option<Entry> {
        self.place.get().and_then(|(parent, dentry)| Some(Entry { mount: parent.upgrade()?, dentry }))
    }

    pub(super) fn child_at(&self, dentry: &Rc<Dentry>, cx: &Context) -> Option<Rc<Self>> {
        self.children.read(cx).get(&Rc::as_ptr(dentry).addr()).cloned()
    }

    pub(super) fn peek_child_at<'a>(&'a self, dentry: &Rc<Dentry>, cx: &'a Parallel) -> Option<&'a Rc<Self>> {
        self.children.peek(cx).get(&Rc::as_ptr(dentry).addr())
    }

    /// Whether another mount keeps it in being.
    pub(super) fn has_parent(&self, cx: &Parallel) -> bool {
        self.place.peek(cx).as_ref().is_some_and(|(parent, _)| parent.strong_count() > 0)
    }

    fn ancestry(self: &Rc<Self>) -> impl Iterator<Item = Rc<Self>> + use<> {
        core::iter::successors(Some(self.clone()), |it| it.mount_point().map(|point| point.mount))
    }

    /// Itself and the mounts below it. Parents come before their children.
    pub fn subtree(self: &Rc<Self>, cx: &Context) -> Vec<Rc<Self>> {
        let mut all = alloc::vec![self.clone()];
        let mut next = 0;
        while let Some(mount) = all.get(next).cloned() {
            all.extend(mount.children.read(cx).values().cloned());
            next += 1;
        }
        all
    }

    /// Those that cover `below` or a name under it, each with that name, oldest first.
    fn children_under(&self, below: &Rc<Dentry>, cx: &Context) -> Vec<(Rc<Self>, Rc<Dentry>)> {
        let children = self.children.read(cx);
        let placed = children.values().filter_map(|child| Some((child.clone(), child.place.get()?.1)));
        let mut found: Vec<_> = placed.filter(|(_, point)| point.descends_from(below)).collect();
        found.sort_unstable_by_key(|(child, _)| child.id);
        found
    }

    /// Checks nothing, and tells no peer. Nothing covers `point` yet.
    pub(super) fn put_at(self: &Rc<Self>, point: &Entry, cx: &Context) {
        point.cover(cx);
        self.place.replace(Some((Rc::downgrade(&point.mount), point.dentry.clone())));
        point.mount.children.write(cx).insert(Rc::as_ptr(point).addr(), self.clone());
    }

    fn take_out(&self, cx: &Context) {
        if let Some((parent, point)) = self.place.take() {
            let _itself = parent.upgrade().map(|it| it.children.write(cx).remove(&Rc::as_ptr(&point).addr()));
            point.uncover(cx);
        }
    }

    fn copy(&self, root: &Rc<Dentry>, cx: &Context) -> Rc<Self> {
        let copy = Self::new(root.clone(), self.flags.get(), cx);
        copy.locked_flags.set(self.locked_flags.get());
        copy.hold.set(self.hold.get());
        copy.propagation.set(self.propagation.get());
        copy
    }

    /// Sets the flags, and keeps the restricting ones from being cleared.
    pub fn restrict(&self, flags: u32) {
        self.locked_flags.update(|locked| locked | flags & RESTRICTING);
        self.flags.set(flags | self.locked_flags.get());
    }

    pub fn check_flags(&self, flags: u32) -> Result<()> {
        match flags {
            _ if self.locked_flags.get() & !flags != 0 => Err(Errno::EPERM),
            _ if flags & !self.flags.get() & MS_RDONLY != 0 && self.writers.get() != 0 => Err(Errno::EBUSY),
            _ => Ok(()),
        }
    }

    /// The other mounts of its file system.
    fn siblings(&self, cx: &Context) -> impl Iterator<Item = Rc<Self>> {
        self.superblock().all_mounts(cx).into_iter().filter(|it| it.id != self.id)
    }

    /// `kind` is one of `MS_SHARED`, `MS_SLAVE`, `MS_PRIVATE` and `MS_UNBINDABLE`.
    pub fn set_propagation(&self, kind: u32, cx: &Context) {
        let Propagation { peers, mut master, .. } = self.propagation.get();
        if kind == MS_SHARED {
            let peers = if peers == 0 { tree(cx).new_number() } else { peers };
            return self.propagation.set(Propagation { peers, master, is_unbindable: false });
        } else if peers != 0 && self.siblings(cx).any(|it| it.propagation.get().peers == peers) {
            master = peers;
        } else if peers != 0 {
            for slave in self.siblings(cx).filter(|it| it.propagation.get().master == peers) {
                slave.propagation.update(|old| Propagation { master, ..old });
            }
        }
        let master = if kind == MS_SLAVE { master } else { 0 };
        self.propagation.set(Propagation { peers: 0, master, is_unbindable: kind == MS_UNBINDABLE });
    }

    pub fn is_shared(&self) -> bool {
        self.propagation.get().peers != 0
    }

    /// The mounts that hear of its changes. Each comes after a peer, or a peer of its master.
    fn receivers(&self, cx: &Context) -> Vec<Rc<Self>> {
        let (mut found, mut groups) =
            (Vec::new(), Vec::from_iter(self.is_shared().then(|| self.propagation.get().peers)));
        let mut rest: Vec<_> = if groups.is_empty() { Vec::new() } else { self.siblings(cx).collect() };
        while let Some(group) = groups.pop() {
            found.extend(rest.extract_if(.., |it| it.propagation.get().peers == group));
            for slave in rest.extract_if(.., |it| it.propagation.get().master == group) {
                groups.extend(slave.is_shared().then(|| slave.propagation.get().peers));
                found.push(slave);
            }
        }
        found
    }

    /// Puts it, with the mounts below it, on top of `point`, and copies on the same name in the receivers of that.
    pub fn attach(self: &Rc<Self>, point: Entry, cx: &Context) -> Result<()> {
        let point = point.topmost(cx);
        // Such as a link in `/proc/PID/fd`, which programs trust to lead where it says.
        let is_magic =
            point.inode.filesystem().is_volatile() && point.inode.kind == crate::fs::attributes::Kind::Symlink;
        if point.is_removed() || is_magic {
            return Err(Errno::ENOENT);
        } else if point.inode.is_directory() != self.root.inode.is_directory() {
            return Err(Errno::ENOTDIR);
        } else if point.mount.ancestry().any(|it| it.id == self.id) {
            return Err(Errno::ELOOP);
        }
        let (own, mut receivers) = (self.subtree(cx), point.mount.receivers(cx));
        receivers.retain(|it| point.descends_from(&it.root) && own.iter().all(|mine| mine.id != it.id));
        check_room(own.len().saturating_mul(receivers.len()), cx)?;
        if point.mount.is_shared() {
            own.iter().for_each(|mount| mount.set_propagation(MS_SHARED, cx));
        }
        self.take_out(cx);
        self.put_at(&point, cx);
        self.is_fresh.set(false);

        // For each group of peers, what has been attached in it.
        let mut attached = BTreeMap::from([(point.mount.propagation.get().peers, self.clone())]);
        for receiver in receivers {
            let Propagation { peers, master, .. } = receiver.propagation.get();
            let model = attached.get(&peers).or(attached.get(&master)).unwrap_or(self);
            let copy = model.root_entry().copy_tree(cx, |_| true)?;
            if !attached.contains_key(&peers) {
                for mount in copy.subtree(cx) {
                    mount.set_propagation(MS_SLAVE, cx);
                    (peers != 0).then(|| mount.set_propagation(MS_SHARED, cx));
                }
                attached.extend((peers != 0).then(|| (peers, copy.clone())));
            }
            copy.put_at(&Entry { mount: receiver, dentry: point.dentry.clone() }.topmost(cx), cx);
        }
        Ok(())
    }

    pub fn move_to(self: &Rc<Self>, point: Entry, cx: &Context) -> Result<()> {
        let may_leave = self.hold.get() == Hold::Free && self.mount_point().is_some_and(|it| !it.mount.is_shared());
        let is_unbindable = || self.subtree(cx).iter().any(|it| it.propagation.get().is_unbindable);
        if !may_leave && !self.is_fresh.get()
            || point.inode.is_directory() != self.root.inode.is_directory()
            || point.mount.is_shared() && is_unbindable()
        {
            return Err(Errno::EINVAL);
        }
        self.attach(point, cx)
    }

    /// Takes the caller's only reference, so that any other is one of a file or a folder in use.
    pub fn unmount(self: Rc<Self>, is_lazy: bool, cx: &Context) -> Result<()> {
        let point = self.mount_point().filter(|_| self.hold.get() == Hold::Free).ok_or(Errno::EINVAL)?;
        let mut all = point.mount.receivers(cx);
        all = all.iter().filter_map(|it| it.child_at(&point, cx)).collect();
        all.retain(|it| it.hold.get() == Hold::Free && it.subtree(cx).len() <= self.subtree(cx).len());
        all.push(self);
        if !is_lazy && all.iter().any(|it| Rc::strong_count(it) > 2 || !it.children.read(cx).is_empty()) {
            return Err(Errno::EBUSY);
        }
        for mount in all {
            mount.subtree(cx).iter().for_each(|it| it.set_propagation(MS_PRIVATE, cx));
            mount.take_out(cx);
        }
        Ok(())
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        self.superblock().kernel.enter(&*self, |mount, cx: &Context| {
            mount.take_out(cx);
            tree(cx).mount_count.update(|count| count - 1);
            // Without recursion, since mounts can be stacked to any height.
            let mut rest: Vec<_> = mount.children.take().into_values().collect();
            while let Some(child) = rest.pop() {
                child.take_out(cx);
                if Rc::strong_count(&child) == 1 {
                    rest.extend(child.children.take().into_values());
                }
            }
            let superblock = mount.superblock();
            superblock.mounts.write(cx).remove(&mount.id);
            if superblock.mounts.read(cx).is_empty() {
                superblock.all_in_use(cx).iter().for_each(|inode| inode.notify_of_unmount(cx));
                mount.root.forget_all();
            }
        });
    }
}

impl Entry {
    /// A mount of this name, with copies of the mounts below it that are `wanted`.
    fn copy_tree(&self, cx: &Context, wanted: impl Fn(&Mount) -> bool) -> Result<Rc<Mount>> {
        let top = self.mount.copy(self, cx);
        let mut rest = alloc::vec![(self.mount.clone(), top.clone())];
        while let Some((original, copy)) = rest.pop() {
            for (child, dentry) in original.children_under(&copy.root, cx) {
                if wanted(&child) {
                    check_room(1, cx)?;
                    let new = child.copy(&child.root, cx);
                    new.put_at(&Entry { mount: copy.clone(), dentry }, cx);
                    rest.push((child, new));
                } else if child.hold.get() == Hold::Hides {
                    return Err(Errno::EINVAL);
                }
            }
        }
        Ok(top)
    }

    /// A bind mount of it that has no place yet.
    pub fn bind(&self, is_recursive: bool, cx: &Context) -> Result<Rc<Mount>> {
        if self.mount.propagation.get().is_unbindable {
            return Err(Errno::EINVAL);
        }
        check_room(1, cx)?;
        let mount = self.copy_tree(cx, |it| is_recursive && !it.propagation.get().is_unbindable)?;
        mount.hold.set(Hold::Free);
        Ok(mount)
    }

    /// Whether it can't be removed or renamed, since the caller's namespace or the user has a mount on it.
    pub(super) fn is_mount_point(&self, cx: &Context) -> bool {
        let counts = |it: Rc<Mount>| it.hold.get() != Hold::Free || cx.directories().namespace(cx).holds(&it);
        self.is_covered()
            && self.inode.superblock.all_mounts(cx).iter().filter_map(|it| it.child_at(self, cx)).any(counts)
    }

    /// Whether a mount of the user's keeps it from being seen.
    pub fn is_hidden(&self, cx: &Context) -> bool {
        self.mount.child_at(self, cx).is_some_and(|it| it.hold.get() == Hold::Hides)
    }
}

impl Namespace {
    pub(super) fn new(root: Rc<Mount>, cx: &Context) -> Rc<Self> {
        Rc::new(Self { number: tree(cx).new_number(), root: Lock::new(root) })
    }

    pub fn root(&self) -> Rc<Mount> {
        self.root.get()
    }

    pub(super) fn peek_root<'a>(&'a self, cx: &'a Parallel) -> &'a Rc<Mount> {
        self.root.peek(cx)
    }

    pub fn holds(&self, mount: &Rc<Mount>) -> bool {
        mount.ancestry().last().is_some_and(|top| top.id == self.root().id)
    }

    /// Oldest first.
    pub fn mounts(&self, cx: &Context) -> Vec<Rc<Mount>> {
        let mut all = self.root().subtree(cx);
        all.sort_unstable_by_key(|mount| mount.id);
        all
    }

    /// A copy, and where these entries are in it.
    pub(super) fn copy(&self, entries: [Entry; 2], cx: &Context) -> Result<(Rc<Self>, [Entry; 2])> {
        let root = self.root().root_entry().copy_tree(cx, |_| true)?;
        let moved = entries.map(|entry| {
            let points: Vec<_> = entry.mount.ancestry().filter_map(|it| it.mount_point()).collect();
            let copy = points.iter().rev().try_fold(root.clone(), |mount, point| mount.child_at(point, cx));
            copy.filter(|_| self.holds(&entry.mount)).map_or(entry.clone(), |mount| Entry { mount, ..entry })
        });
        Ok((Self::new(root, cx), moved))
    }

    /// `pivot_root`, but for the processes' folders.
    pub fn pivot(&self, old: &Entry, new: &Entry, put_old: Entry, cx: &Context) -> Result<()> {
        let put_old = put_old.topmost(cx);
        let has_shared_parent = |it: &Entry| it.mount.mount_point().is_some_and(|point| point.mount.is_shared());
        if put_old.mount.is_shared() || [old, new].into_iter().any(|it| has_shared_parent(it) || !self.holds(&it.mount))
        {
            return Err(Errno::EINVAL);
        } else if new.is_removed() || put_old.is_removed() {
            return Err(Errno::ENOENT);
        } else if new.mount.id == old.mount.id || put_old.mount.id == old.mount.id {
            return Err(Errno::EBUSY);
        }
        let is_movable = |it: &Entry| it.is_mount_root() && it.mount.hold.get() == Hold::Free;
        if !is_movable(old) || !is_movable(new) || !put_old.is_within(new) || !new.is_within(old) {
            return Err(Errno::EINVAL);
        }
        let place = old.mount.mount_point();
        new.mount.take_out(cx);
        old.mount.take_out(cx);
        old.mount.put_at(&put_old, cx);
        match place {
            Some(point) => new.mount.put_at(&point, cx),
            None => drop(self.root.replace(new.mount.clone())),
        }
        Ok(())
    }
}

/// The file systems of which a guest has one each.
pub const BUILT_IN: [&str; 5] = ["sysfs", "proc", "cgroup2", "devpts", "mqueue"];

/// Copies of the mounts that those had at the start, with what the user has put over parts of them. Ask before the
/// first change to any mount.
pub fn built_in(cx: &Context) -> Result<&'static [Rc<Mount>]> {
    if let Some(known) = tree(cx).built_in.get() {
        return Ok(known);
    }
    let all = tree(cx).first_namespace().mounts(cx);
    let first = BUILT_IN.iter().filter_map(|name| all.iter().find(|it| it.superblock().type_name == *name));
    let copies = first.map(|it| it.root_entry().copy_tree(cx, |child| child.hold.get() == Hold::Hides));
    let copies = copies.collect::<Result<_>>()?;
    Ok(tree(cx).built_in.get_or_init(|| copies))
}

/// A new mount of one of those, which is as restricted as the first.
pub fn mount_built_in(name: &[u8], flags: u32, cx: &Context) -> Result<Rc<Mount>> {
    let model = built_in(cx)?.iter().find(|it| it.superblock().type_name.as_bytes() == name).ok_or(Errno::ENODEV)?;
    let mount = model.root_entry().bind(true, cx)?;
    mount.flags.set(flags | mount.locked_flags.get());
    Ok(mount)
}

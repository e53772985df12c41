//! Mounted file systems, and those of their inodes that something refers to.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::any::Any;
use core::cell::{Cell, OnceCell};

use super::Context;
use crate::fs::attributes::{Attributes, Change, Kind};
use crate::fs::file::Stat;
use crate::fs::filesystem::{FileSystem, Ino, Name};
use crate::fs::hostfs::{Folder, Lease};
use crate::fs::leases::Leases;
use crate::fs::locks::Locks;
use crate::fs::mapping::Mappings;
use crate::fs::mounts::Mount;
use crate::fs::notify::Watch;
use crate::fs::permission::Ownership;
use crate::fs::tree;
use crate::fs::volume::shared::{Hold, SharedVolume};
use crate::sched::time::Nanos;
use crate::sched::wait::{Mutex, MutexGuard};
use crate::sched::{KernelRef, Latched, Lock, Parallel, order, vcpu};
use crate::{Errno, Result};

/// Every cached name may keep one.
const LONGEST_KEPT_LINK: usize = 256;

/// One of a file system's mutexes, and in a volume, the guest's turn.
pub type Held<'a, const RANK: u8> = (MutexGuard<'a, (), RANK>, Option<Hold<'a>>);

/// A file system that has been mounted, however often.
pub struct Superblock {
    pub filesystem: Rc<dyn FileSystem>,
    pub type_name: &'static str,
    /// As `st_dev` has it.
    pub device: u64,
    pub read_only: Cell<bool>,
    /// What `/proc/mounts` calls the device.
    pub source: Box<str>,
    /// By their ids.
    pub(super) mounts: Lock<BTreeMap<u64, Weak<Mount>>>,
    /// Held while names change, and while one that isn't cached is looked up.
    naming: Mutex<(), { order::NAMES }>,
    in_use: Lock<BTreeMap<Ino, Weak<Inode>>>,

    /// For the destructors of its inodes, their entries and their open files.
    pub kernel: KernelRef,
}

impl Superblock {
    pub fn new(filesystem: Rc<dyn FileSystem>, source: &str, cx: &Context) -> Rc<Self> {
        Self::of_type(filesystem.type_name(), filesystem, source, cx)
    }

    /// For a file system that stands in for another kind.
    pub fn of_type(type_name: &'static str, filesystem: Rc<dyn FileSystem>, source: &str, cx: &Context) -> Rc<Self> {
        let mut all = tree(cx).superblocks.write(cx);
        let index = all.iter().position(|it| it.strong_count() == 0).unwrap_or(all.len());
        // Its major number is 0.
        let minor = index as u64 + 1;
        let (device, source, kernel) = (minor & 0xff | minor >> 8 << 20, source.into(), cx.kernel_ref());
        let (read_only, mounts, naming, in_use) = Default::default();
        let new = Rc::new(Self { filesystem, type_name, device, read_only, source, mounts, naming, in_use, kernel });
        match all.get_mut(index) {
            Some(vacant) => *vacant = Rc::downgrade(&new),
            None => all.push(Rc::downgrade(&new)),
        }
        new
    }

    pub(super) fn hold_names(&self, cx: &mut Context) -> Held<'_, { order::NAMES }> {
        (self.naming.lock(cx), self.hold_turn(cx))
    }

    pub(super) fn are_names_still(&self, cx: &Parallel) -> bool {
        self.naming.is_free(cx)
    }

    /// Keeps other guests from a volume.
    #[inline]
    pub(super) fn hold_turn(&self, cx: &mut Context) -> Option<Hold<'_>> {
        self.filesystem.as_shared_volume().map(|volume| volume.hold(cx))
    }

    pub(super) fn all_mounts(&self, cx: &Context) -> Vec<Rc<Mount>> {
        self.mounts.read(cx).values().filter_map(Weak::upgrade).collect()
    }

    /// For all its mounts at once.
    pub fn set_read_only(&self, read_only: bool, cx: &mut Context) -> Result<()> {
        if read_only && self.all_mounts(cx).iter().any(|mount| mount.writers.get() != 0) {
            return Err(Errno::EBUSY);
        }
        self.read_only.set(read_only);
        if read_only { self.filesystem.sync(None, false, cx) } else { Ok(()) }
    }

    pub fn inode(self: &Rc<Self>, ino: Ino, cx: &mut Context) -> Result<Rc<Inode>> {
        if let Some(inode) = self.in_use(ino, cx) {
            return Ok(inode);
        }
        let attributes = self.filesystem.attributes(ino, cx)?;
        // That may have blocked.
        if let Some(inode) = self.in_use(ino, cx) {
            return Ok(inode);
        }
        let inode = Rc::new(Inode {
            superblock: self.clone(),
            ino,
            kind: attributes.kind,
            ownership: Cell::new(Ownership::from(&attributes)),
            lease: Cell::new(self.filesystem.as_folder().map(|it| Folder::lease(it, cx))),
            locks: Lock::default(),
            leases: Leases::default(),
            watches: Lock::default(),
            endpoint: Lock::default(),
            may_get_first_link: Cell::new(false),
            seals: Cell::new(None),
            writing: Mutex::default(),
            overwriting: OnceCell::new(),
            link_text: OnceCell::new(),
            mappings: OnceCell::new(),
            may_have_capabilities: Cell::new(true),
            writers: Cell::new(0),
            runners: Cell::new(0),
            access_time_holds_until: Cell::new(0),
            write_times_hold_until: Cell::new(0),
        });
        // A number in a volatile file system may come to mean another file.
        if !self.filesystem.is_volatile() {
            self.in_use.write(cx).insert(ino, Rc::downgrade(&inode));
        }
        Ok(inode)
    }

    pub(super) fn in_use(&self, ino: Ino, cx: &Context) -> Option<Rc<Inode>> {
        self.in_use.read(cx).get(&ino).and_then(Weak::upgrade)
    }

    pub(super) fn all_in_use(&self, cx: &Context) -> Vec<Rc<Inode>> {
        self.in_use.read(cx).values().filter_map(Weak::upgrade).collect()
    }

    fn release(&self, ino: Ino, cx: &Context) {
        self.in_use.write(cx).remove(&ino);
        self.filesystem.release(ino, cx);
    }
}

/// There is one for a file, however many names it has.
pub struct Inode {
    pub superblock: Rc<Superblock>,
    pub ino: Ino,
    pub kind: Kind,
    /// A copy, so that a path walk asks the file system nothing.
    ownership: Cell<Ownership>,
    /// In a host's folder, what that copy is good under.
    lease: Cell<Option<Lease>>,
    pub locks: Lock<Locks>,
    pub(super) leases: Leases,
    pub(super) watches: Lock<Vec<Watch>>,
    endpoint: Lock<Option<Weak<dyn Any>>>,
    /// It was made by `O_TMPFILE` without `O_EXCL`.
    pub may_get_first_link: Cell<bool>,
    /// A memfd's `F_SEAL_*`.
    pub seals: Cell<Option<u32>>,
    /// Held while the content or the size changes.
    pub(super) writing: Mutex<(), { order::CONTENT }>,
    /// Stands for `writing` in the shared mode. Few inodes need it, and it takes a cache line.
    pub(super) overwriting: OnceCell<Box<Latched<()>>>,
    /// A symbolic link's, for the shared mode.
    pub(super) link_text: OnceCell<Box<[u8]>>,
    /// From when it is first mapped.
    pub mappings: OnceCell<Box<dyn Mappings>>,
    /// How many open files may write to it, and how many are programs that run. Each kind keeps the other out.
    pub(super) writers: Cell<usize>,
    pub(super) runners: Cell<usize>,
    /// So that only a first write has to look for them.
    pub(super) may_have_capabilities: Cell<bool>,
    /// Until then, or until it changes, a read needn't look at its times.
    pub(super) access_time_holds_until: Cell<Nanos>,
    /// Until then, or until its times are asked for or changed, a write in the shared mode needn't set them.
    pub(super) write_times_hold_until: Cell<Nanos>,
}

impl Inode {
    pub fn filesystem(&self) -> &dyn FileSystem {
        &*self.superblock.filesystem
    }

    pub(super) fn folder(&self) -> Option<&Folder> {
        self.filesystem().as_folder()
    }

    pub(super) fn shared_volume(&self) -> Option<&SharedVolume> {
        self.filesystem().as_shared_volume()
    }

    /// Whether other guests may have changed it, and the names in it, since they were cached.
    #[inline]
    pub(super) fn is_with_others(&self) -> bool {
        self.shared_volume().is_some_and(|volume| !volume.is_here())
    }

    /// Takes note of what other guests have made of it. They can't have changed its kind.
    pub(super) fn follow(&self, now: &Attributes) -> Result<()> {
        self.ownership.set(Ownership::from(now));
        self.may_have_capabilities.set(true);
        self.note_change();
        if now.kind == self.kind { Ok(()) } else { Err(Errno::EIO) }
    }

    pub(super) fn is_in_folder(&self) -> bool {
        self.lease.get().is_some()
    }

    /// Whether what is cached of it, and of the names in it, is true without asking the host or another guest.
    #[inline]
    pub(super) fn is_only_ours(&self) -> bool {
        !self.is_in_folder() && !self.is_with_others()
    }

    pub fn read_link(&self, cx: &mut Context) -> Result<Vec<u8>> {
        let text = self.filesystem().read_link(self.ino, cx)?;
        let is_constant = || !self.is_in_folder() && !self.filesystem().is_volatile();
        if vcpu::has_others(cx) && text.len() <= LONGEST_KEPT_LINK && is_constant() {
            self.link_text.get_or_init(|| text[..].into());
        }
        Ok(text)
    }

    pub fn attributes(&self, cx: &mut Context) -> Result<Attributes> {
        self.filesystem().attributes(self.ino, cx)
    }

    pub fn stat(&self, cx: &mut Context) -> Result<Stat> {
        self.write_times_hold_until.set(0);
        let attributes = self.attributes(cx)?;
        Ok(self.to_stat(attributes, self.folder().map_or(self.ino, |folder| folder.number(self.ino, cx))))
    }

    /// It can't end the time for which writes set no times, so it leaves that to [`Self::stat`].
    pub fn stat_in_parallel(&self, cx: &Parallel) -> Option<Stat> {
        let hold = self.write_times_hold_until.get();
        (hold == 0 || hold <= cx.monotonic()).then_some(())?;
        Some(self.to_stat(self.filesystem().attributes_in_parallel(self.ino, cx)?, self.ino))
    }

    #[inline]
    fn to_stat(&self, attributes: Attributes, inode: Ino) -> Stat {
        let Attributes {
            kind,
            permissions,
            links,
            uid,
            gid,
            size,
            blocks,
            device,
            accessed,
            modified,
            changed,
            created,
        } = attributes;
        let (mode, special_device, device) = (kind.mode() | permissions, device, self.superblock.device);
        Stat {
            device,
            inode,
            mode,
            links,
            uid,
            gid,
            special_device,
            size,
            blocks,
            accessed,
            modified,
            changed,
            created,
        }
    }

    pub fn size(&self, cx: &mut Context) -> Result<u64> {
        Ok(self.attributes(cx)?.size)
    }

    pub fn ownership(&self) -> Ownership {
        self.ownership.get()
    }

    /// Catches up with what the host or another guest may have changed.
    pub(super) fn refresh_ownership(&self, cx: &mut Context) -> Result<()> {
        if self.is_with_others() {
            return self.attributes(cx).map(drop);
        }
        let Some(held) = self.lease.get() else { return Ok(()) };
        let now = self.folder().map(|it| Folder::lease(it, cx));
        if now != Some(held) {
            self.ownership.set(Ownership::from(&self.attributes(cx)?));
            self.lease.set(now);
        }
        Ok(())
    }

    pub fn is_directory(&self) -> bool {
        self.kind == Kind::Directory
    }

    pub fn check_not_running(&self) -> Result<()> {
        if self.runners.get() == 0 { Ok(()) } else { Err(Errno::ETXTBSY) }
    }

    /// Checks nobody's rights.
    pub fn change(&self, change: &Change, cx: &mut Context) -> Result<()> {
        self.filesystem().change(self.ino, change, cx)?;
        self.note_change();
        self.ownership.set(Ownership::from(&self.attributes(cx)?));
        Ok(())
    }

    /// The pipe behind a FIFO, or the socket that is bound to a socket node, while it lives.
    pub fn endpoint<T: Any>(&self, cx: &Context) -> Option<Rc<T>> {
        self.endpoint.read(cx).as_ref()?.upgrade()?.downcast().ok()
    }

    pub fn set_endpoint<T: Any>(&self, endpoint: &Rc<T>, cx: &Context) {
        let weak = Rc::downgrade(endpoint);
        *self.endpoint.write(cx) = Some(weak);
    }

    pub(super) fn name<'a>(&self, name: &'a [u8]) -> Name<'a> {
        Name { directory: self.ino, name }
    }
}

impl Drop for Inode {
    fn drop(&mut self) {
        self.superblock.kernel.enter(&*self, |inode, cx| inode.superblock.release(inode.ino, cx));
    }
}

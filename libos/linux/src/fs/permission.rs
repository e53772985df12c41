//! Who may do what to a file.

use alloc::rc::Rc;
use core::ops::Deref;

use linux_raw_sys::general::{CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH, CAP_FOWNER, MS_NOEXEC};

use super::Context;
use crate::fs::attributes::{Attributes, Kind};
use crate::fs::inode::Inode;
use crate::fs::parallel::walk::Seen;
use crate::fs::tree::Entry;
use crate::security::{Capabilities, Credentials};
use crate::{Errno, Result};

pub const READ: u32 = 4;
pub const WRITE: u32 = 2;
pub const EXECUTE: u32 = 1;

pub const SET_UID: u32 = 0o4000;
pub const SET_GID: u32 = 0o2000;
pub const STICKY: u32 = 0o1000;
pub const GROUP_EXECUTE: u32 = 0o010;

#[derive(Clone, Copy, Debug)]
pub struct Ownership {
    pub permissions: u32,
    pub uid: u32,
    pub gid: u32,
}

impl From<&Attributes> for Ownership {
    fn from(attributes: &Attributes) -> Self {
        Self { permissions: attributes.permissions, uid: attributes.uid, gid: attributes.gid }
    }
}

/// The shared mode borrows the credentials.
#[derive(Clone, Copy)]
pub struct Identity<C = Rc<Credentials>> {
    pub uid: u32,
    pub gid: u32,
    capabilities: u64,
    credentials: C,
}

impl<C: Deref<Target = Credentials>> Identity<C> {
    pub fn for_files(credentials: C) -> Self {
        let capabilities = credentials.capabilities.effective;
        Self { uid: credentials.user.files, gid: credentials.group.files, capabilities, credentials }
    }

    /// Whom `access` asks about.
    pub fn for_access(credentials: C) -> Self {
        let capabilities = credentials.capabilities.of_real_user(credentials.user.real);
        Self { uid: credentials.user.real, gid: credentials.group.real, capabilities, credentials }
    }

    pub fn can(&self, capability: u32) -> bool {
        self.capabilities >> capability & 1 != 0
    }

    pub fn is_in_group(&self, gid: u32) -> bool {
        self.gid == gid || self.credentials.groups.contains(&gid)
    }

    #[inline]
    fn ignores_permissions(&self, inode: &Inode, rights: u32) -> bool {
        self.can(CAP_DAC_OVERRIDE) && (inode.is_directory() || rights & EXECUTE == 0)
    }

    #[inline]
    fn is_permitted(&self, inode: &Inode, rights: u32) -> bool {
        let Ownership { permissions, uid, gid } = inode.ownership();
        let overridden = match inode.is_directory() {
            _ if self.can(CAP_DAC_OVERRIDE) && permissions & 0o111 != 0 => READ | WRITE | EXECUTE,
            _ if !self.can(CAP_DAC_READ_SEARCH) => 0,
            true => READ | EXECUTE,
            false => READ,
        };
        let granted = if self.uid == uid {
            permissions >> 6
        } else if self.is_in_group(gid) {
            permissions >> 3
        } else {
            permissions
        };
        rights & !granted == 0 || rights & !overridden == 0
    }

    /// Whether [`Identity::check`] would pass, for an inode that [is only ours](Inode::is_only_ours).
    #[inline]
    pub fn is_sure_to_have(&self, entry: Seen, rights: u32) -> bool {
        check_mount(entry, rights).is_ok()
            && (self.ignores_permissions(entry.inode(), rights) || self.is_permitted(entry.inode(), rights))
    }
}

#[inline]
fn check_mount(entry: Seen, rights: u32) -> Result<()> {
    let kind = entry.inode().kind;
    if rights & WRITE != 0 && matches!(kind, Kind::Regular | Kind::Directory | Kind::Symlink) {
        entry.mount.check_writable()?;
    }
    if rights & EXECUTE != 0 && kind == Kind::Regular && entry.mount.has(MS_NOEXEC) {
        Err(Errno::EACCES)
    } else {
        Ok(())
    }
}

impl Identity {
    pub fn current(cx: &Context) -> Self {
        Self::for_files(cx.credentials())
    }

    pub fn real(cx: &Context) -> Self {
        Self::for_access(cx.credentials())
    }

    pub fn root(cx: &Context) -> Self {
        Self { uid: 0, gid: 0, capabilities: Capabilities::ALL, ..Self::current(cx) }
    }

    pub fn acts_as_owner(&self, inode: &Inode, cx: &mut Context) -> bool {
        self.can(CAP_FOWNER) || inode.refresh_ownership(cx).is_ok() && self.uid == inode.ownership().uid
    }

    /// `rights` is a set of [`READ`], [`WRITE`] and [`EXECUTE`].
    pub fn check(&self, entry: &Entry, rights: u32, cx: &mut Context) -> Result<()> {
        let inode = &entry.inode;
        check_mount(entry.seen(), rights)?;
        if self.ignores_permissions(inode, rights) {
            return Ok(());
        }
        inode.refresh_ownership(cx)?;
        let is_allowed = self.is_permitted(inode, rights);
        if is_allowed || inode.filesystem().admits_caller(inode.ino, cx) { Ok(()) } else { Err(Errno::EACCES) }
    }

    /// Whether the name that `victim` has in `directory` may be taken away.
    pub(super) fn check_removal(&self, directory: &Entry, victim: &Inode, cx: &mut Context) -> Result<()> {
        self.check(directory, WRITE | EXECUTE, cx)?;
        let is_sticky = directory.inode.ownership().permissions & STICKY != 0;
        if is_sticky && !self.acts_as_owner(victim, cx) && !self.acts_as_owner(&directory.inode, cx) {
            return Err(Errno::EPERM);
        }
        Ok(())
    }
}

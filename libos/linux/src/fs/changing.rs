//! Changing a file's mode, owner, times and extended attributes, for those who may.

use alloc::vec::Vec;

use linux_raw_sys::general::{CAP_CHOWN, CAP_FSETID, CAP_SETFCAP, CAP_SYS_ADMIN, F_SEAL_EXEC};

use super::Context;
use crate::fs::attributes::{Change, Kind};
use crate::fs::inode::Inode;
use crate::fs::permission::{GROUP_EXECUTE, Identity, READ, SET_GID, SET_UID, STICKY, WRITE};
use crate::fs::privileges::{self, CAPABILITIES};
use crate::fs::tree::Entry;
use crate::{Errno, Result};

/// What `setxattr` demands of the attribute beforehand.
#[derive(Clone, Copy, Debug, Default)]
pub struct Expectation {
    pub absent: bool,
    pub present: bool,
}

impl Identity {
    pub fn change_mode(&self, entry: &Entry, mode: u32, cx: &mut Context) -> Result<()> {
        let inode = &entry.inode;
        entry.mount.check_writable()?;
        if inode.kind == Kind::Symlink {
            return Err(Errno::EOPNOTSUPP);
        }
        if !self.acts_as_owner(inode, cx) {
            return Err(Errno::EPERM);
        }
        if (mode ^ inode.ownership().permissions) & 0o111 != 0 {
            inode.check_seals(F_SEAL_EXEC)?;
        }
        let forbidden = if self.can(CAP_FSETID) || self.is_in_group(inode.ownership().gid) { 0 } else { SET_GID };
        inode.change(&Change { permissions: Some(mode & 0o7777 & !forbidden), ..Change::default() }, cx)
    }

    pub fn change_owner(&self, entry: &Entry, uid: Option<u32>, gid: Option<u32>, cx: &mut Context) -> Result<()> {
        let inode = &entry.inode;
        entry.mount.check_writable()?;
        inode.refresh_ownership(cx)?;
        let old = inode.ownership();
        let owns = self.uid == old.uid;
        let allowed = uid.is_none_or(|uid| owns && uid == old.uid)
            && gid.is_none_or(|gid| owns && (gid == old.gid || self.is_in_group(gid)));
        // Clearing those bits is a change of mode.
        let permissions = without_privileges(inode);
        if !allowed && !self.can(CAP_CHOWN) || permissions.is_some() && !self.acts_as_owner(inode, cx) {
            return Err(Errno::EPERM);
        }
        if !inode.is_directory() {
            inode.lose_capabilities(cx)?;
        }
        inode.change(&Change { permissions, uid, gid, ..Change::default() }, cx)
    }

    /// Whoever may write to a file may set both of its times to the present, and only its owner to anything else.
    pub fn change_times(&self, entry: &Entry, times: &Change, cx: &mut Context) -> Result<()> {
        let inode = &entry.inode;
        entry.mount.check_writable()?;
        match (self.acts_as_owner(inode, cx), times.is_touch) {
            (true, _) => {}
            (false, true) => self.check(entry, WRITE, cx)?,
            (false, false) => return Err(Errno::EPERM),
        }
        inode.change(times, cx)
    }

    /// `O_NOATIME` is for a file's owner.
    pub fn check_keeping_access_time(&self, inode: &Inode, cx: &mut Context) -> Result<()> {
        if !self.acts_as_owner(inode, cx) {
            return Err(Errno::EPERM);
        }
        inode.folder().map_or(Ok(()), |folder| folder.check_keeping_access_time(inode.ino, cx))
    }

    /// A file whose content is changed without `CAP_FSETID` stops being set-user-ID and set-group-ID.
    pub fn note_write(&self, inode: &Inode, cx: &mut Context) -> Result<()> {
        match without_privileges(inode) {
            permissions @ Some(_) if !self.can(CAP_FSETID) => {
                inode.change(&Change { permissions, ..Change::default() }, cx)
            }
            _ => Ok(()),
        }
    }

    pub fn extended(&self, entry: &Entry, name: &[u8], cx: &mut Context) -> Result<Vec<u8>> {
        let inode = &entry.inode;
        self.check_extended(entry, name, READ, cx)?;
        let all = inode.filesystem().extended(inode.ino, cx)?;
        all.into_iter().find(|(other, _)| other == name).map(|(_, value)| value).ok_or(Errno::ENODATA)
    }

    /// Each name, and a NUL after it.
    pub fn extended_names(&self, inode: &Inode, cx: &mut Context) -> Result<Vec<u8>> {
        let all = match inode.filesystem().extended(inode.ino, cx) {
            Err(Errno::EOPNOTSUPP) => Vec::new(),
            all => all?,
        };
        let visible = all.into_iter().filter(|(name, _)| self.can(CAP_SYS_ADMIN) || !name.starts_with(b"trusted."));
        Ok(visible.flat_map(|(name, _)| name.into_iter().chain([0])).collect())
    }

    /// `None` removes it.
    pub fn set_extended(
        &self,
        entry: &Entry,
        name: &[u8],
        value: Option<&[u8]>,
        expected: Expectation,
        cx: &mut Context,
    ) -> Result<()> {
        let inode = &entry.inode;
        entry.mount.check_writable()?;
        if name == CAPABILITIES {
            value.map(privileges::parse).transpose()?;
            inode.may_have_capabilities.set(true);
        }
        self.check_extended(entry, name, WRITE, cx)?;
        match inode.filesystem().extended(inode.ino, cx)?.iter().any(|(other, _)| other == name) {
            true if expected.absent => Err(Errno::EEXIST),
            false if expected.present || value.is_none() => Err(Errno::ENODATA),
            _ => inode.filesystem().set_extended(inode.ino, name, value, cx),
        }
    }

    fn check_extended(&self, entry: &Entry, name: &[u8], right: u32, cx: &mut Context) -> Result<()> {
        let inode = &entry.inode;
        let dot = name.iter().position(|&byte| byte == b'.').ok_or(Errno::EOPNOTSUPP)?;
        let allowed = match &name[..dot] {
            b"trusted" => self.can(CAP_SYS_ADMIN),
            b"security" => right == READ || self.can(if name == CAPABILITIES { CAP_SETFCAP } else { CAP_SYS_ADMIN }),
            b"user" if matches!(inode.kind, Kind::Regular | Kind::Directory) => {
                self.check(entry, right, cx)?;
                let is_sticky = inode.is_directory() && inode.ownership().permissions & STICKY != 0;
                right == READ || !is_sticky || self.acts_as_owner(inode, cx)
            }
            b"user" => false,
            _ => return Err(Errno::EOPNOTSUPP),
        };
        match (allowed, right) {
            (true, _) if dot + 1 == name.len() => Err(Errno::EINVAL),
            (true, _) => Ok(()),
            (false, READ) => Err(Errno::ENODATA),
            (false, _) => Err(Errno::EPERM),
        }
    }
}

/// The file's permissions without the bits that give its owner's rights to whoever runs it, if it has any.
fn without_privileges(inode: &Inode) -> Option<u32> {
    let permissions = inode.ownership().permissions;
    let privileges = if permissions & GROUP_EXECUTE == 0 { SET_UID } else { SET_UID | SET_GID };
    (permissions & privileges != 0 && !inode.is_directory()).then_some(permissions & !privileges)
}

//! What a file gives to whoever executes it: its owner's ids, and capabilities. Its mount may forbid that.

use linux_raw_sys::general::{MS_NOEXEC, MS_NOSUID, VFS_CAP_FLAGS_EFFECTIVE, VFS_CAP_REVISION_2, VFS_CAP_REVISION_3};

use super::Context;
use crate::fs::file::OpenFile;
use crate::fs::inode::Inode;
use crate::fs::permission::{GROUP_EXECUTE, Identity, Ownership, READ, SET_GID, SET_UID};
use crate::security::{Capabilities, FileCapabilities, Grant};
use crate::{Errno, Result};

/// The extended attribute that holds a file's capabilities.
pub const CAPABILITIES: &[u8] = b"security.capability";

/// Reads Linux's `struct vfs_ns_cap_data`. `None` if they are for the root of another user namespace.
pub fn parse(value: &[u8]) -> Result<Option<FileCapabilities>> {
    let (words, []) = value.as_chunks() else { return Err(Errno::EINVAL) };
    let word = |index: usize| words.get(index).map_or(0, |bytes| u32::from_le_bytes(*bytes));
    let set = |index| (u64::from(word(index + 2)) << 32 | u64::from(word(index))) & Capabilities::ALL;
    let is_effective = word(0) & VFS_CAP_FLAGS_EFFECTIVE != 0;
    match (word(0) & !VFS_CAP_FLAGS_EFFECTIVE, words.len()) {
        (VFS_CAP_REVISION_2, 5) | (VFS_CAP_REVISION_3, 6) => {
            Ok((word(5) == 0).then(|| FileCapabilities { permitted: set(1), inheritable: set(2), is_effective }))
        }
        _ => Err(Errno::EINVAL),
    }
}

impl OpenFile {
    /// Then none of it may be mapped as code.
    pub fn is_on_noexec_mount(&self) -> bool {
        self.file.handle().is_some_and(|handle| handle.entry.mount.has(MS_NOEXEC))
    }

    /// Whether the caller, who may execute it, is kept from reading it.
    pub fn is_secret(&self, cx: &mut Context) -> bool {
        self.file.handle().is_some_and(|handle| Identity::current(cx).check(&handle.entry, READ, cx).is_err())
    }

    pub fn grant(&self, cx: &mut Context) -> Result<Grant> {
        match self.file.handle() {
            Some(handle) if !handle.entry.mount.has(MS_NOSUID) => handle.inode().grant(cx),
            _ => Ok(Grant::default()),
        }
    }
}

impl Inode {
    fn stored_capabilities(&self, cx: &mut Context) -> Result<Option<alloc::vec::Vec<u8>>> {
        if self.folder().is_some_and(|folder| !folder.may_have_capabilities(self.ino, cx)) {
            return Ok(None);
        }
        match self.filesystem().extended(self.ino, cx) {
            Err(Errno::EOPNOTSUPP) => Ok(None),
            all => Ok(all?.into_iter().find(|(name, _)| name == CAPABILITIES).map(|(_, value)| value)),
        }
    }

    fn grant(&self, cx: &mut Context) -> Result<Grant> {
        self.refresh_ownership(cx)?;
        let Ownership { permissions, uid, gid } = self.ownership();
        Ok(Grant {
            user: (permissions & SET_UID != 0).then_some(uid),
            group: (permissions & (SET_GID | GROUP_EXECUTE) == SET_GID | GROUP_EXECUTE).then_some(gid),
            capabilities: self.stored_capabilities(cx)?.map_or(Ok(None), |value| parse(&value))?,
        })
    }

    /// For a change of its content or its owner, whoever makes it.
    #[inline]
    pub(super) fn lose_capabilities(&self, cx: &mut Context) -> Result<()> {
        if self.may_have_capabilities.get() {
            if self.stored_capabilities(cx)?.is_some() {
                self.filesystem().set_extended(self.ino, CAPABILITIES, None, cx)?;
            }
            self.may_have_capabilities.set(false);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn an_attribute_counts_only_at_the_length_of_its_revision(
            revision in 1..5_u8, rest in prop::collection::vec(any::<u8>(), 14..22),
        ) {
            let value = [&[1, 0, 0, revision], &rest[..]].concat();
            prop_assert_eq!(parse(&value).is_ok(), matches!((revision, value.len()), (2, 20) | (3, 24)));
        }
    }
}

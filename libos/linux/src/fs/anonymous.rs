//! An inode for an open file that has none, such as a socket or an eventfd. It is made when it is first locked or
//! changed.

use linux_raw_sys::general::{O_RDWR, S_IFSOCK};

use super::Context;
use crate::fs::attributes::{Change, Kind, Times};
use crate::fs::file::{OpenFile, Stat};
use crate::fs::handle::Handle;
use crate::fs::locks::Owner;
use crate::fs::tree::Entry;
use crate::{Errno, Result, fs};

impl OpenFile {
    /// What takes its locks.
    pub fn lockable(&self, cx: &mut Context) -> Result<&Handle> {
        if let Some(handle) = self.file.handle().or(self.anonymous.get().map(|it| &**it)) {
            return Ok(handle);
        }
        let Stat { mode, uid, gid, accessed, modified, changed, .. } = self.file.stat(cx)?;
        let inode = fs::anonymous_inode(Kind::Socket, mode & 0o7777, cx)?;
        inode.change(&Change { uid: Some(uid), gid: Some(gid), ..Change::default() }, cx)?;
        let times = Times { accessed: Some(accessed), modified: Some(modified), changed: Some(changed) };
        inode.filesystem().set_times(inode.ino, times, cx)?;
        Ok(self.anonymous.get_or_init(|| Handle::new(Entry::unnamed(inode, b"", cx), O_RDWR, cx).into()))
    }

    /// What has its mode, owner and times. As on Linux, those of an eventfd and its like can't be changed.
    pub fn changeable(&self, cx: &mut Context) -> Result<&Handle> {
        match self.file.handle() {
            Some(handle) => Ok(handle),
            None if Kind::from_mode(self.file.stat(cx)?.mode) == Some(Kind::Socket) => self.lockable(cx),
            None => Err(Errno::EOPNOTSUPP),
        }
    }

    #[inline]
    pub fn stat(&self, cx: &mut Context) -> Result<Stat> {
        let own = self.file.stat(cx)?;
        let Some(handle) = self.anonymous.get().filter(|_| own.mode & S_IFSOCK == S_IFSOCK) else { return Ok(own) };
        Ok(Stat { device: own.device, inode: own.inode, links: own.links, created: None, ..handle.inode().stat(cx)? })
    }

    /// The process closed one of its descriptors for this file, which ends its POSIX locks.
    pub fn descriptor_closed(&self, process: i32, cx: &Context) {
        self.file.descriptor_closed(process, cx);
        self.anonymous.get().inspect(|handle| handle.unlock_all(Owner::Process(process), cx));
    }
}

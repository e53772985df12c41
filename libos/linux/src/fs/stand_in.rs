//! An inode for an open file that has none, such as a socket or an eventfd. It is made when it is first locked or changed.

use linux_raw_sys::general::{O_RDWR, S_IFSOCK};

use crate::file::{OpenFile, Stat};
use crate::fs::attributes::{Change, Kind, Times};
use crate::fs::handle::Handle;
use crate::fs::locks::Owner;
use crate::fs::tree::Entry;
use crate::{Errno, Result, fs};

impl OpenFile {
    /// What takes its locks.
    pub fn lockable(&self) -> Result<&Handle> {
        if let Some(handle) = self.file.handle().or(self.stand_in.get().map(|it| &**it)) {
            return Ok(handle);
        }
        let Stat { mode, uid, gid, accessed, modified, changed, .. } = self.file.stat()?;
        let inode = fs::anonymous_inode(Kind::Socket, mode & 0o7777)?;
        inode.change(&Change { uid: Some(uid), gid: Some(gid), ..Change::default() })?;
        let times = Times { accessed: Some(accessed), modified: Some(modified), changed: Some(changed) };
        inode.filesystem().set_times(inode.ino, times)?;
        Ok(self.stand_in.get_or_init(|| Handle::new(Entry::unnamed(inode, None, b""), O_RDWR).into()))
    }

    /// What has its mode, owner and times. As on Linux, those of an eventfd and its like can't be changed.
    pub fn changeable(&self) -> Result<&Handle> {
        match self.file.handle() {
            Some(handle) => Ok(handle),
            None if Kind::from_mode(self.file.stat()?.mode) == Some(Kind::Socket) => self.lockable(),
            None => Err(Errno::EOPNOTSUPP),
        }
    }

    #[inline]
    pub fn stat(&self) -> Result<Stat> {
        let own = self.file.stat()?;
        let Some(handle) = self.stand_in.get().filter(|_| own.mode & S_IFSOCK == S_IFSOCK) else { return Ok(own) };
        Ok(Stat { device: own.device, inode: own.inode, links: own.links, created: None, ..handle.inode().stat()? })
    }

    /// The process closed one of its descriptors for this file, which ends its POSIX locks.
    pub fn descriptor_closed(&self, process: i32) {
        self.file.descriptor_closed(process);
        self.stand_in.get().inspect(|handle| handle.unlock_all(Owner::Process(process)));
    }
}

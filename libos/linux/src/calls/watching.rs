//! inotify.

use linux_raw_sys::general::{
    AT_FDCWD, IN_ALL_EVENTS, IN_DONT_FOLLOW, IN_EXCL_UNLINK, IN_MASK_ADD, IN_MASK_CREATE, IN_ONESHOT, IN_ONLYDIR,
    O_CLOEXEC, O_NONBLOCK,
};

use super::Task;
use super::names::{at, check_flags};
use crate::fs::notify::Inotify;
use crate::fs::permission::READ;
use crate::fs::walk::{Caller, Links};
use crate::memory::user::UserString;
use crate::{Errno, Result};

impl Task {
    fn inotify_init1(&mut self, flags: u32) -> Result<i32> {
        check_flags(flags, O_CLOEXEC | O_NONBLOCK)?;
        self.descriptors().add(Inotify::open(flags & O_NONBLOCK, self), flags & O_CLOEXEC != 0, self)
    }

    fn inotify_add_watch(&mut self, descriptor: i32, path: UserString, mask: u32) -> Result<i32> {
        const MERGING: u32 = IN_MASK_ADD | IN_MASK_CREATE;
        if mask & (IN_ALL_EVENTS | MERGING | IN_ONESHOT | IN_EXCL_UNLINK) == 0 || mask & MERGING == MERGING {
            return Err(Errno::EINVAL);
        }
        let (open, caller) = (self.descriptors().usable(descriptor, self)?, Caller::current(self));
        let inotify = open.downcast::<Inotify>().ok_or(Errno::EINVAL)?;
        let links = if mask & IN_DONT_FOLLOW == 0 { Links::Follow } else { Links::Keep };
        let entry = caller.resolve(&at(AT_FDCWD, path, self)?, links, self)?;
        if mask & IN_ONLYDIR != 0 && !entry.inode.is_directory() {
            return Err(Errno::ENOTDIR);
        }
        caller.identity.check(&entry, READ, self)?;
        inotify.watch(&entry.inode, mask, self)
    }

    fn inotify_rm_watch(&mut self, descriptor: i32, id: i32) -> Result<()> {
        self.descriptors().usable(descriptor, self)?.downcast::<Inotify>().ok_or(Errno::EINVAL)?.end_watch(id, self)
    }
}

calls! {
    __NR_inotify_init => |task| task.inotify_init1(0),
    __NR_inotify_init1 => Task::inotify_init1,
    __NR_inotify_add_watch => Task::inotify_add_watch,
    __NR_inotify_rm_watch => Task::inotify_rm_watch,
}

//! inotify.

use linux_raw_sys::general::{
    AT_FDCWD, IN_ALL_EVENTS, IN_DONT_FOLLOW, IN_EXCL_UNLINK, IN_MASK_ADD, IN_MASK_CREATE, IN_ONESHOT, IN_ONLYDIR,
    O_CLOEXEC, O_NONBLOCK,
};

use super::names::{at, check_flags};
use crate::fs::notify::Inotify;
use crate::fs::permission::READ;
use crate::fs::walk::{Caller, Links};
use crate::user::UserString;
use crate::{Errno, Result, descriptors};

fn init(flags: u32) -> Result<i32> {
    check_flags(flags, O_CLOEXEC | O_NONBLOCK)?;
    descriptors::add(Inotify::open(flags & O_NONBLOCK), flags & O_CLOEXEC != 0)
}

fn add_watch(descriptor: i32, path: UserString, mask: u32) -> Result<i32> {
    const MERGING: u32 = IN_MASK_ADD | IN_MASK_CREATE;
    if mask & (IN_ALL_EVENTS | MERGING | IN_ONESHOT | IN_EXCL_UNLINK) == 0 || mask & MERGING == MERGING {
        return Err(Errno::EINVAL);
    }
    let (open, caller) = (descriptors::usable(descriptor)?, Caller::current());
    let inotify = open.downcast::<Inotify>().ok_or(Errno::EINVAL)?;
    let links = if mask & IN_DONT_FOLLOW == 0 { Links::Follow } else { Links::Keep };
    let inode = &caller.resolve(&at(AT_FDCWD, path)?, links)?.inode;
    if mask & IN_ONLYDIR != 0 && !inode.is_directory() {
        return Err(Errno::ENOTDIR);
    }
    caller.identity.check(inode, READ)?;
    inotify.watch(inode, mask)
}

fn remove_watch(descriptor: i32, id: i32) -> Result<()> {
    descriptors::usable(descriptor)?.downcast::<Inotify>().ok_or(Errno::EINVAL)?.end_watch(id)
}

calls! {
    __NR_inotify_init => || init(0),
    __NR_inotify_init1 => init,
    __NR_inotify_add_watch => add_watch,
    __NR_inotify_rm_watch => remove_watch,
}

//! Modes, owners, times and extended attributes.

use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::general::{
    AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, IN_ACCESS, IN_ATTRIB, IN_MODIFY, UTIME_NOW, UTIME_OMIT, XATTR_CREATE,
    XATTR_NAME_MAX, XATTR_REPLACE, XATTR_SIZE_MAX, timespec, timeval,
};

use super::names::{check_flags, target};
use crate::file::Timestamp;
use crate::fs::attributes::Change;
use crate::fs::changing::Expectation;
use crate::fs::open::Target;
use crate::fs::permission::Identity;
use crate::fs::tree::Entry;
use crate::user::{UserPtr, UserString};
use crate::{Errno, Result, descriptors};

fn entry_at(directory: i32, path: UserString, flags: u32) -> Result<Rc<Entry>> {
    check_flags(flags, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH)?;
    match target(directory, path, flags)? {
        Target::Named(entry) => Ok(entry),
        Target::Open(open) => Ok(open.changeable()?.entry.clone()),
    }
}

/// The three ways in which the calls name a file: by a path, by the path of a link, and by a descriptor.
fn file(path: UserString) -> Result<Rc<Entry>> {
    entry_at(AT_FDCWD, path, 0)
}

fn link(path: UserString) -> Result<Rc<Entry>> {
    entry_at(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW)
}

fn open(descriptor: i32) -> Result<Rc<Entry>> {
    Ok(descriptors::usable(descriptor)?.changeable()?.entry.clone())
}

fn chmod(entry: Rc<Entry>, mode: u32) -> Result<()> {
    Identity::current().change_mode(&entry.inode, mode).inspect(|()| entry.notify(IN_ATTRIB))
}

fn chown(entry: Rc<Entry>, uid: i32, gid: i32) -> Result<()> {
    let [uid, gid] = [uid, gid].map(|id| (id != -1).then_some(id as u32));
    Identity::current().change_owner(&entry.inode, uid, gid).inspect(|()| entry.notify(IN_ATTRIB))
}

fn set_times(directory: i32, path: UserString, times: Option<[timespec; 2]>, flags: u32) -> Result<()> {
    let times = times.unwrap_or([timespec { tv_sec: 0, tv_nsec: UTIME_NOW.into() }; 2]);
    let are_both = |special: u32| times.iter().all(|time| time.tv_nsec == special.into());
    if are_both(UTIME_OMIT) {
        return Ok(());
    }
    let entry = match path.is_null() && directory != AT_FDCWD {
        true => check_flags(flags, 0).and_then(|()| open(directory))?,
        false => entry_at(directory, path, flags)?,
    };
    let now = Timestamp::now();
    let [accessed, modified] = times.map(|time| match u32::try_from(time.tv_nsec) {
        Ok(UTIME_OMIT) => Ok(None),
        Ok(UTIME_NOW) => Ok(Some(now)),
        Ok(nanoseconds @ 0..1_000_000_000) => Ok(Some(Timestamp { seconds: time.tv_sec, nanoseconds })),
        _ => Err(Errno::EINVAL),
    });
    let change =
        Change { accessed: accessed?, modified: modified?, is_touch: are_both(UTIME_NOW), ..Change::default() };
    let event = match (change.accessed, change.modified) {
        (Some(_), None) => IN_ACCESS,
        (None, Some(_)) => IN_MODIFY,
        _ => IN_ATTRIB,
    };
    Identity::current().change_times(&entry.inode, &change).inspect(|()| entry.notify(event))
}

fn utimensat(directory: i32, path: UserString, times: UserPtr<[timespec; 2]>, flags: u32) -> Result<()> {
    set_times(directory, path, times.read_unless_null()?, flags)
}

fn futimesat(directory: i32, path: UserString, times: UserPtr<[timeval; 2]>) -> Result<()> {
    // No multiple of 1000 is one of the special values.
    let precise = |time: timeval| timespec { tv_sec: time.tv_sec, tv_nsec: time.tv_usec.saturating_mul(1000) };
    set_times(directory, path, times.read_unless_null()?.map(|times| times.map(precise)), 0)
}

fn utime(path: UserString, seconds: UserPtr<[i64; 2]>) -> Result<()> {
    let times = seconds.read_unless_null()?.map(|both| both.map(|tv_sec| timespec { tv_sec, tv_nsec: 0 }));
    set_times(AT_FDCWD, path, times, 0)
}

fn attribute_name(name: UserString) -> Result<Vec<u8>> {
    let name = name.read(XATTR_NAME_MAX as usize + 1)?;
    if (1..=XATTR_NAME_MAX as usize).contains(&name.len()) { Ok(name) } else { Err(Errno::ERANGE) }
}

/// A size of 0 asks for the length.
fn give(bytes: &[u8], buffer: UserPtr, size: usize) -> Result<usize> {
    match size {
        0 => Ok(bytes.len()),
        _ if bytes.len() > size => Err(Errno::ERANGE),
        _ => buffer.write_slice(bytes).map(|()| bytes.len()),
    }
}

fn getxattr(entry: Rc<Entry>, name: UserString, buffer: UserPtr, size: usize) -> Result<usize> {
    give(&Identity::current().extended(&entry.inode, &attribute_name(name)?)?, buffer, size)
}

fn listxattr(entry: Rc<Entry>, buffer: UserPtr, size: usize) -> Result<usize> {
    give(&Identity::current().extended_names(&entry.inode)?, buffer, size)
}

fn setxattr(entry: Rc<Entry>, name: UserString, value: UserPtr, size: usize, flags: u32) -> Result<()> {
    check_flags(flags, XATTR_CREATE | XATTR_REPLACE)?;
    let name = attribute_name(name)?;
    if size > XATTR_SIZE_MAX as usize {
        return Err(Errno::E2BIG);
    }
    let expected = Expectation { absent: flags & XATTR_CREATE != 0, present: flags & XATTR_REPLACE != 0 };
    Identity::current()
        .set_extended(&entry.inode, &name, Some(&value.read_vec(size)?), expected)
        .inspect(|()| entry.notify(IN_ATTRIB))
}

fn removexattr(entry: Rc<Entry>, name: UserString) -> Result<()> {
    Identity::current()
        .set_extended(&entry.inode, &attribute_name(name)?, None, Expectation::default())
        .inspect(|()| entry.notify(IN_ATTRIB))
}

calls! {
    __NR_chmod => |path, mode| chmod(file(path)?, mode),
    __NR_fchmod => |descriptor, mode| chmod(open(descriptor)?, mode),
    __NR_fchmodat => |directory, path, mode| chmod(entry_at(directory, path, 0)?, mode),
    __NR_fchmodat2 => |directory, path, mode, flags| chmod(entry_at(directory, path, flags)?, mode),
    __NR_chown => |path, uid, gid| chown(file(path)?, uid, gid),
    __NR_lchown => |path, uid, gid| chown(link(path)?, uid, gid),
    __NR_fchown => |descriptor, uid, gid| chown(open(descriptor)?, uid, gid),
    __NR_fchownat => |directory, path, uid, gid, flags| chown(entry_at(directory, path, flags)?, uid, gid),
    __NR_utimensat => utimensat,
    __NR_futimesat => futimesat,
    __NR_utimes => |path, times| futimesat(AT_FDCWD, path, times),
    __NR_utime => utime,
    __NR_getxattr => |path, name, buffer, size| getxattr(file(path)?, name, buffer, size),
    __NR_lgetxattr => |path, name, buffer, size| getxattr(link(path)?, name, buffer, size),
    __NR_fgetxattr => |descriptor, name, buffer, size| getxattr(open(descriptor)?, name, buffer, size),
    __NR_listxattr => |path, buffer, size| listxattr(file(path)?, buffer, size),
    __NR_llistxattr => |path, buffer, size| listxattr(link(path)?, buffer, size),
    __NR_flistxattr => |descriptor, buffer, size| listxattr(open(descriptor)?, buffer, size),
    __NR_setxattr => |path, name, value, size, flags| setxattr(file(path)?, name, value, size, flags),
    __NR_lsetxattr => |path, name, value, size, flags| setxattr(link(path)?, name, value, size, flags),
    __NR_fsetxattr => |descriptor, name, value, size, flags| setxattr(open(descriptor)?, name, value, size, flags),
    __NR_removexattr => |path, name| removexattr(file(path)?, name),
    __NR_lremovexattr => |path, name| removexattr(link(path)?, name),
    __NR_fremovexattr => |descriptor, name| removexattr(open(descriptor)?, name),
}

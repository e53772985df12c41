//! Modes, owners, times and extended attributes.

use alloc::vec::Vec;

use linux_raw_sys::general::{
    AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, IN_ACCESS, IN_ATTRIB, IN_MODIFY, UTIME_NOW, UTIME_OMIT, XATTR_CREATE,
    XATTR_NAME_MAX, XATTR_REPLACE, XATTR_SIZE_MAX, timespec, timeval,
};

use super::Task;
use super::names::{check_flags, target};
use crate::fs::attributes::Change;
use crate::fs::changing::Expectation;
use crate::fs::file::Timestamp;
use crate::fs::open::Target;
use crate::fs::permission::Identity;
use crate::fs::tree::Entry;
use crate::memory::user::{UserPtr, UserString};
use crate::{Errno, Result};

fn entry_at(directory: i32, path: UserString, flags: u32, task: &mut Task) -> Result<Entry> {
    check_flags(flags, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH)?;
    match target(directory, path, flags, task)? {
        Target::Named(entry) => Ok(entry),
        Target::Open(open) => Ok(open.changeable(task)?.entry.clone()),
    }
}

/// The three ways in which the calls name a file: by a path, by the path of a link, and by a descriptor.
fn file(path: UserString, task: &mut Task) -> Result<Entry> {
    entry_at(AT_FDCWD, path, 0, task)
}

fn link(path: UserString, task: &mut Task) -> Result<Entry> {
    entry_at(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW, task)
}

fn open(descriptor: i32, task: &mut Task) -> Result<Entry> {
    Ok(task.descriptors().usable(descriptor, task)?.changeable(task)?.entry.clone())
}

fn chmod(entry: Entry, mode: u32, task: &mut Task) -> Result<()> {
    Identity::current(task).change_mode(&entry, mode, task).inspect(|()| entry.notify(IN_ATTRIB, task))
}

fn chown(entry: Entry, uid: i32, gid: i32, task: &mut Task) -> Result<()> {
    let [uid, gid] = [uid, gid].map(|id| (id != -1).then_some(id.cast_unsigned()));
    Identity::current(task).change_owner(&entry, uid, gid, task).inspect(|()| entry.notify(IN_ATTRIB, task))
}

fn set_times(
    directory: i32,
    path: UserString,
    times: Option<[timespec; 2]>,
    flags: u32,
    task: &mut Task,
) -> Result<()> {
    let times = times.unwrap_or([timespec { tv_sec: 0, tv_nsec: UTIME_NOW.into() }; 2]);
    let are_both = |special: u32| times.iter().all(|time| time.tv_nsec == special.into());
    if are_both(UTIME_OMIT) {
        return Ok(());
    }
    let entry = match path.is_null() && directory != AT_FDCWD {
        true => check_flags(flags, 0).and_then(|()| open(directory, task))?,
        false => entry_at(directory, path, flags, task)?,
    };
    let now = Timestamp::now(task);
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
    Identity::current(task).change_times(&entry, &change, task).inspect(|()| entry.notify(event, task))
}

fn attribute_name(name: UserString, task: &Task) -> Result<Vec<u8>> {
    let name = name.read(XATTR_NAME_MAX as usize + 1, task)?;
    if (1..=XATTR_NAME_MAX as usize).contains(&name.len()) { Ok(name) } else { Err(Errno::ERANGE) }
}

/// A size of 0 asks for the length.
fn give(bytes: &[u8], buffer: UserPtr, size: usize, task: &Task) -> Result<usize> {
    match size {
        0 => Ok(bytes.len()),
        _ if bytes.len() > size => Err(Errno::ERANGE),
        _ => buffer.write_slice(bytes, task).map(|()| bytes.len()),
    }
}

fn getxattr(entry: Entry, name: UserString, buffer: UserPtr, size: usize, task: &mut Task) -> Result<usize> {
    give(&Identity::current(task).extended(&entry, &attribute_name(name, task)?, task)?, buffer, size, task)
}

fn listxattr(entry: Entry, buffer: UserPtr, size: usize, task: &mut Task) -> Result<usize> {
    give(&Identity::current(task).extended_names(&entry.inode, task)?, buffer, size, task)
}

fn setxattr(entry: Entry, name: UserString, value: UserPtr, size: usize, flags: u32, task: &mut Task) -> Result<()> {
    check_flags(flags, XATTR_CREATE | XATTR_REPLACE)?;
    let name = attribute_name(name, task)?;
    if size > XATTR_SIZE_MAX as usize {
        return Err(Errno::E2BIG);
    }
    let expected = Expectation { absent: flags & XATTR_CREATE != 0, present: flags & XATTR_REPLACE != 0 };
    Identity::current(task)
        .set_extended(&entry, &name, Some(&value.read_vec(size, task)?), expected, task)
        .inspect(|()| entry.notify(IN_ATTRIB, task))
}

fn removexattr(entry: Entry, name: UserString, task: &mut Task) -> Result<()> {
    Identity::current(task)
        .set_extended(&entry, &attribute_name(name, task)?, None, Expectation::default(), task)
        .inspect(|()| entry.notify(IN_ATTRIB, task))
}

impl Task {
    fn utimensat(&mut self, directory: i32, path: UserString, times: UserPtr<[timespec; 2]>, flags: u32) -> Result<()> {
        set_times(directory, path, times.read_unless_null(self)?, flags, self)
    }

    fn futimesat(&mut self, directory: i32, path: UserString, times: UserPtr<[timeval; 2]>) -> Result<()> {
        // No multiple of 1000 is one of the special values.
        let precise = |time: timeval| timespec { tv_sec: time.tv_sec, tv_nsec: time.tv_usec.saturating_mul(1000) };
        set_times(directory, path, times.read_unless_null(self)?.map(|times| times.map(precise)), 0, self)
    }

    fn utime(&mut self, path: UserString, seconds: UserPtr<[i64; 2]>) -> Result<()> {
        let times = seconds.read_unless_null(self)?.map(|both| both.map(|tv_sec| timespec { tv_sec, tv_nsec: 0 }));
        set_times(AT_FDCWD, path, times, 0, self)
    }
}

calls! {
    __NR_chmod => |task, path, mode| chmod(file(path, task)?, mode, task),
    __NR_fchmod => |task, descriptor, mode| chmod(open(descriptor, task)?, mode, task),
    __NR_fchmodat => |task, directory, path, mode| chmod(entry_at(directory, path, 0, task)?, mode, task),
    __NR_fchmodat2 => |task, directory, path, mode, flags| chmod(entry_at(directory, path, flags, task)?, mode, task),
    __NR_chown => |task, path, uid, gid| chown(file(path, task)?, uid, gid, task),
    __NR_lchown => |task, path, uid, gid| chown(link(path, task)?, uid, gid, task),
    __NR_fchown => |task, descriptor, uid, gid| chown(open(descriptor, task)?, uid, gid, task),
    __NR_fchownat => |task, directory, path, uid, gid, flags| {
        chown(entry_at(directory, path, flags, task)?, uid, gid, task)
    },
    __NR_utimensat => Task::utimensat,
    __NR_futimesat => Task::futimesat,
    __NR_utimes => |task, path, times| task.futimesat(AT_FDCWD, path, times),
    __NR_utime => Task::utime,
    __NR_getxattr => |task, path, name, buffer, size| getxattr(file(path, task)?, name, buffer, size, task),
    __NR_lgetxattr => |task, path, name, buffer, size| getxattr(link(path, task)?, name, buffer, size, task),
    __NR_fgetxattr => |task, descriptor, name, buffer, size| {
        getxattr(open(descriptor, task)?, name, buffer, size, task)
    },
    __NR_listxattr => |task, path, buffer, size| listxattr(file(path, task)?, buffer, size, task),
    __NR_llistxattr => |task, path, buffer, size| listxattr(link(path, task)?, buffer, size, task),
    __NR_flistxattr => |task, descriptor, buffer, size| listxattr(open(descriptor, task)?, buffer, size, task),
    __NR_setxattr => |task, path, name, value, size, flags| setxattr(file(path, task)?, name, value, size, flags, task),
    __NR_lsetxattr => |task, path, name, value, size, flags| {
        setxattr(link(path, task)?, name, value, size, flags, task)
    },
    __NR_fsetxattr => |task, descriptor, name, value, size, flags| {
        setxattr(open(descriptor, task)?, name, value, size, flags, task)
    },
    __NR_removexattr => |task, path, name| removexattr(file(path, task)?, name, task),
    __NR_lremovexattr => |task, path, name| removexattr(link(path, task)?, name, task),
    __NR_fremovexattr => |task, descriptor, name| removexattr(open(descriptor, task)?, name, task),
}

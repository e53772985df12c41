//! Making, removing, moving and listing names, and the directories that paths start from.

use alloc::vec::Vec;

use linux_raw_sys::general::{
    AT_EMPTY_PATH, AT_FDCWD, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_SYMLINK_NOFOLLOW, PATH_MAX, RENAME_EXCHANGE,
    RENAME_NOREPLACE, S_IFMT,
};

use super::Task;
use crate::fs::attributes::Kind;
use crate::fs::filesystem::Listed;
use crate::fs::listing::Listing;
use crate::fs::naming::{Collision, Wanted};
use crate::fs::open::Target;
use crate::fs::walk::{Caller, Links, Path};
use crate::memory::user::{UserPtr, UserString};
use crate::platform::convert::Integer;
use crate::{Errno, Result};

/// The most that one `getdents` returns.
const MOST_LISTED: usize = 64 << 10;

pub(super) fn at(directory: i32, path: UserString, task: &Task) -> Result<Path> {
    Path::at(directory, path.read_path(task)?, task)
}

/// What a call with `AT_EMPTY_PATH` and `AT_SYMLINK_NOFOLLOW` among its `flags` names.
pub(super) fn target(directory: i32, path: UserString, flags: u32, task: &mut Task) -> Result<Target> {
    Caller::current(task).target(directory, path.read_path(task)?, flags, task)
}

pub(super) fn check_flags(flags: u32, known: u32) -> Result<()> {
    if flags & !known == 0 { Ok(()) } else { Err(Errno::EINVAL) }
}

fn make(directory: i32, path: UserString, wanted: &Wanted, task: &mut Task) -> Result<()> {
    Caller::current(task).make(&at(directory, path, task)?, wanted, task).map(drop)
}

/// `finish` puts the name and the kind into a record that has room for both, and a NUL.
fn list(
    descriptor: i32,
    buffer: UserPtr,
    size: u32,
    task: &mut Task,
    finish: fn(&mut [u8], &[u8], u8),
) -> Result<usize> {
    const HEADER: usize = 18;
    let open = task.descriptors().usable(descriptor, task)?;
    let (mut records, mut is_too_small) = (Vec::new(), false);
    open.downcast::<Listing>().ok_or(Errno::ENOTDIR)?.list(&open, task, |Listed { name, ino, kind, next }| {
        let (start, length) = (records.len(), (HEADER + name.len() + 2).next_multiple_of(8));
        if start + length > MOST_LISTED.min(size as usize) {
            is_too_small = start == 0;
            return false;
        }
        records.extend(
            ino.to_le_bytes().into_iter().chain(next.to_le_bytes()).chain(length.saturate::<u16>().to_le_bytes()),
        );
        records.resize(start + length, 0);
        finish(&mut records[start + HEADER..], name, kind.map_or(0, |kind| kind as u8));
        true
    })?;
    if is_too_small { Err(Errno::EINVAL) } else { buffer.write_slice(&records, task).map(|()| records.len()) }
}

impl Task {
    fn mkdirat(&mut self, directory: i32, path: UserString, mode: u32) -> Result<()> {
        make(directory, path, &Wanted::new(Kind::Directory, mode & 0o1777), self)
    }

    fn mknodat(&mut self, directory: i32, path: UserString, mode: u32, device: u32) -> Result<()> {
        let (kind, device) = match Kind::from_mode(mode) {
            None if mode & S_IFMT == 0 => (Kind::Regular, 0),
            None | Some(Kind::Symlink) => return Err(Errno::EINVAL),
            Some(Kind::Directory) => return Err(Errno::EPERM),
            Some(kind @ (Kind::CharacterDevice | Kind::BlockDevice)) => (kind, device.into()),
            Some(kind) => (kind, 0),
        };
        make(directory, path, &Wanted { device, ..Wanted::new(kind, mode) }, self)
    }

    fn symlinkat(&mut self, text: UserString, directory: i32, path: UserString) -> Result<()> {
        match &text.read_path(self)?[..] {
            [] => Err(Errno::ENOENT),
            target => make(directory, path, &Wanted { target, ..Wanted::new(Kind::Symlink, 0) }, self),
        }
    }

    fn linkat(
        &mut self,
        old_directory: i32,
        old: UserString,
        new_directory: i32,
        new: UserString,
        flags: u32,
    ) -> Result<()> {
        check_flags(flags, AT_SYMLINK_FOLLOW | AT_EMPTY_PATH)?;
        let file = target(
            old_directory,
            old,
            if flags & AT_SYMLINK_FOLLOW == 0 { flags | AT_SYMLINK_NOFOLLOW } else { flags },
            self,
        )?;
        Caller::current(self).link(file.entry().map_err(|_| Errno::EXDEV)?, &at(new_directory, new, self)?, self)
    }

    fn unlinkat(&mut self, directory: i32, path: UserString, flags: u32) -> Result<()> {
        check_flags(flags, AT_REMOVEDIR)?;
        let (caller, path) = (Caller::current(self), at(directory, path, self)?);
        if flags == 0 { caller.unlink(&path, self) } else { caller.remove_directory(&path, self) }
    }

    fn renameat2(
        &mut self,
        old_directory: i32,
        old: UserString,
        new_directory: i32,
        new: UserString,
        flags: u32,
    ) -> Result<()> {
        let collision = match flags {
            0 => Collision::Replace,
            RENAME_NOREPLACE => Collision::Refuse,
            RENAME_EXCHANGE => Collision::Exchange,
            _ => return Err(Errno::EINVAL),
        };
        Caller::current(self).rename(&at(old_directory, old, self)?, &at(new_directory, new, self)?, collision, self)
    }

    fn readlinkat(&mut self, directory: i32, path: UserString, buffer: UserPtr, size: i32) -> Result<usize> {
        if size <= 0 {
            return Err(Errno::EINVAL);
        }
        let link = target(directory, path, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH, self)?;
        let Some(link) = link.entry().ok().filter(|entry| entry.inode.kind == Kind::Symlink) else {
            return Err(if path.read(1, self)?.is_empty() { Errno::ENOENT } else { Errno::EINVAL });
        };
        link.note_access(0, self);
        let mut text = link.inode.read_link(self)?;
        text.truncate(size.saturate::<usize>());
        buffer.write_slice(&text, self).map(|()| text.len())
    }

    fn getdents64(&mut self, descriptor: i32, buffer: UserPtr, size: u32) -> Result<usize> {
        list(descriptor, buffer, size, self, |rest, name, kind| {
            rest[0] = kind;
            rest[1..=name.len()].copy_from_slice(name);
        })
    }

    fn getdents(&mut self, descriptor: i32, buffer: UserPtr, size: u32) -> Result<usize> {
        list(descriptor, buffer, size, self, |rest, name, kind| {
            rest[..name.len()].copy_from_slice(name);
            rest[rest.len() - 1] = kind;
        })
    }

    fn getcwd(&mut self, buffer: UserPtr, size: usize) -> Result<usize> {
        let context = &self.directories();
        let (directory, root) = (context.working_directory(self), context.root(self));
        if directory.is_removed() {
            return Err(Errno::ENOENT);
        }
        let prefix: &[u8] = if directory.is_within(&root) { b"" } else { b"(unreachable)" };
        match [prefix, &directory.path(&root), b"\0"].concat() {
            path if path.len() > PATH_MAX as usize => Err(Errno::ENAMETOOLONG),
            path if path.len() > size => Err(Errno::ERANGE),
            path => buffer.write_slice(&path, self).map(|()| path.len()),
        }
    }

    fn chdir(&mut self, path: UserString) -> Result<()> {
        self.directories()
            .change_directory(Caller::current(self).resolve(&at(AT_FDCWD, path, self)?, Links::Follow, self)?, self)
    }

    fn fchdir(&mut self, descriptor: i32) -> Result<()> {
        let open = self.descriptors().get(descriptor, self)?;
        self.directories().change_directory(open.file.handle().ok_or(Errno::ENOTDIR)?.entry.clone(), self)
    }

    fn chroot(&mut self, path: UserString) -> Result<()> {
        self.directories()
            .change_root(Caller::current(self).resolve(&at(AT_FDCWD, path, self)?, Links::Follow, self)?, self)
    }
}

calls! {
    __NR_mkdirat => Task::mkdirat,
    __NR_mkdir => |task, path: UserString, mode: u32| task.mkdirat(AT_FDCWD, path, mode),
    __NR_mknodat => Task::mknodat,
    __NR_mknod => |task, path: UserString, mode: u32, device: u32| task.mknodat(AT_FDCWD, path, mode, device),
    __NR_symlinkat => Task::symlinkat,
    __NR_symlink => |task, text: UserString, path: UserString| task.symlinkat(text, AT_FDCWD, path),
    __NR_linkat => Task::linkat,
    __NR_link => |task, old: UserString, new: UserString| task.linkat(AT_FDCWD, old, AT_FDCWD, new, 0),
    __NR_unlinkat => Task::unlinkat,
    __NR_unlink => |task, path: UserString| task.unlinkat(AT_FDCWD, path, 0),
    __NR_rmdir => |task, path: UserString| task.unlinkat(AT_FDCWD, path, AT_REMOVEDIR),
    __NR_renameat2 => Task::renameat2,
    __NR_renameat => |task, from: i32, old: UserString, to: i32, new: UserString| task.renameat2(from, old, to, new, 0),
    __NR_rename => |task, old: UserString, new: UserString| task.renameat2(AT_FDCWD, old, AT_FDCWD, new, 0),
    __NR_readlinkat => Task::readlinkat,
    __NR_readlink => |task, path: UserString, buffer: UserPtr, size: i32| task.readlinkat(AT_FDCWD, path, buffer, size),
    __NR_getdents64 => Task::getdents64,
    __NR_getdents => Task::getdents,
    __NR_getcwd => Task::getcwd,
    __NR_chdir => Task::chdir,
    __NR_fchdir => Task::fchdir,
    __NR_chroot => Task::chroot,
    __NR_umask => |task, mask: u32| Ok(task.directories().umask.replace(mask & 0o777)),
}

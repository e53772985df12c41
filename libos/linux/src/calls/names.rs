//! Making, removing, moving and listing names, and the directories that paths start from.

use alloc::vec::Vec;

use linux_raw_sys::general::{
    AT_EMPTY_PATH, AT_FDCWD, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_SYMLINK_NOFOLLOW, PATH_MAX, RENAME_EXCHANGE,
    RENAME_NOREPLACE, S_IFMT,
};

use crate::fs::attributes::Kind;
use crate::fs::filesystem::Listed;
use crate::fs::listing::Listing;
use crate::fs::naming::{Collision, Wanted};
use crate::fs::open::Target;
use crate::fs::walk::{Caller, Links, Path};
use crate::user::{UserPtr, UserString};
use crate::{Errno, Result, descriptors, task};

/// The most that one `getdents` returns.
const MOST_LISTED: usize = 64 << 10;

pub(super) fn at(directory: i32, path: UserString) -> Result<Path> {
    Path::at(directory, path.read_path()?)
}

/// What a call with `AT_EMPTY_PATH` and `AT_SYMLINK_NOFOLLOW` among its `flags` names.
pub(super) fn target(directory: i32, path: UserString, flags: u32) -> Result<Target> {
    Caller::current().target(directory, path.read_path()?, flags)
}

pub(super) fn check_flags(flags: u32, known: u32) -> Result<()> {
    if flags & !known == 0 { Ok(()) } else { Err(Errno::EINVAL) }
}

fn make(directory: i32, path: UserString, wanted: &Wanted) -> Result<()> {
    Caller::current().make(&at(directory, path)?, wanted).map(drop)
}

fn mkdirat(directory: i32, path: UserString, mode: u32) -> Result<()> {
    make(directory, path, &Wanted::new(Kind::Directory, mode & 0o1777))
}

fn mknodat(directory: i32, path: UserString, mode: u32, device: u32) -> Result<()> {
    let (kind, device) = match Kind::from_mode(mode) {
        None if mode & S_IFMT == 0 => (Kind::Regular, 0),
        None | Some(Kind::Symlink) => return Err(Errno::EINVAL),
        Some(Kind::Directory) => return Err(Errno::EPERM),
        Some(kind @ (Kind::CharacterDevice | Kind::BlockDevice)) => (kind, device.into()),
        Some(kind) => (kind, 0),
    };
    make(directory, path, &Wanted { device, ..Wanted::new(kind, mode) })
}

fn symlinkat(text: UserString, directory: i32, path: UserString) -> Result<()> {
    match &text.read_path()?[..] {
        [] => Err(Errno::ENOENT),
        target => make(directory, path, &Wanted { target, ..Wanted::new(Kind::Symlink, 0) }),
    }
}

fn linkat(old_directory: i32, old: UserString, new_directory: i32, new: UserString, flags: u32) -> Result<()> {
    check_flags(flags, AT_SYMLINK_FOLLOW | AT_EMPTY_PATH)?;
    let file =
        target(old_directory, old, if flags & AT_SYMLINK_FOLLOW == 0 { flags | AT_SYMLINK_NOFOLLOW } else { flags })?;
    Caller::current().link(file.entry().map_err(|_| Errno::EXDEV)?, &at(new_directory, new)?)
}

fn unlinkat(directory: i32, path: UserString, flags: u32) -> Result<()> {
    check_flags(flags, AT_REMOVEDIR)?;
    let (caller, path) = (Caller::current(), at(directory, path)?);
    if flags == 0 { caller.unlink(&path) } else { caller.remove_directory(&path) }
}

fn renameat2(old_directory: i32, old: UserString, new_directory: i32, new: UserString, flags: u32) -> Result<()> {
    let collision = match flags {
        0 => Collision::Replace,
        RENAME_NOREPLACE => Collision::Refuse,
        RENAME_EXCHANGE => Collision::Exchange,
        _ => return Err(Errno::EINVAL),
    };
    Caller::current().rename(&at(old_directory, old)?, &at(new_directory, new)?, collision)
}

fn readlinkat(directory: i32, path: UserString, buffer: UserPtr, size: i32) -> Result<usize> {
    if size <= 0 {
        return Err(Errno::EINVAL);
    }
    let link = target(directory, path, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH)?;
    let Some(link) = link.entry().ok().filter(|entry| entry.inode.kind == Kind::Symlink) else {
        return Err(if path.read(1)?.is_empty() { Errno::ENOENT } else { Errno::EINVAL });
    };
    link.inode.note_access(0);
    let mut text = link.inode.filesystem().read_link(link.inode.ino)?;
    text.truncate(size as usize);
    buffer.write_slice(&text).map(|()| text.len())
}

/// `finish` puts the name and the kind into a record that has room for both, and a NUL.
fn list(descriptor: i32, buffer: UserPtr, size: u32, finish: fn(&mut [u8], &[u8], u8)) -> Result<usize> {
    const HEADER: usize = 18;
    let open = descriptors::usable(descriptor)?;
    let (mut records, mut is_too_small) = (Vec::new(), false);
    open.downcast::<Listing>().ok_or(Errno::ENOTDIR)?.list(&open, |Listed { name, ino, kind, next }| {
        let (start, length) = (records.len(), (HEADER + name.len() + 2).next_multiple_of(8));
        if start + length > MOST_LISTED.min(size as usize) {
            is_too_small = start == 0;
            return false;
        }
        records.extend(ino.to_le_bytes().into_iter().chain(next.to_le_bytes()).chain((length as u16).to_le_bytes()));
        records.resize(start + length, 0);
        finish(&mut records[start + HEADER..], name, kind.map_or(0, |kind| kind as u8));
        true
    })?;
    if is_too_small { Err(Errno::EINVAL) } else { buffer.write_slice(&records).map(|()| records.len()) }
}

fn getdents64(descriptor: i32, buffer: UserPtr, size: u32) -> Result<usize> {
    list(descriptor, buffer, size, |rest, name, kind| {
        rest[0] = kind;
        rest[1..=name.len()].copy_from_slice(name);
    })
}

fn getdents(descriptor: i32, buffer: UserPtr, size: u32) -> Result<usize> {
    list(descriptor, buffer, size, |rest, name, kind| {
        rest[..name.len()].copy_from_slice(name);
        rest[rest.len() - 1] = kind;
    })
}

fn getcwd(buffer: UserPtr, size: usize) -> Result<usize> {
    let context = &task::process().fs;
    let (directory, root) = (context.working_directory(), context.root());
    if directory.is_removed() {
        return Err(Errno::ENOENT);
    }
    let prefix: &[u8] = if directory.is_within(&root) { b"" } else { b"(unreachable)" };
    match [prefix, &directory.path(&root), b"\0"].concat() {
        path if path.len() > PATH_MAX as usize => Err(Errno::ENAMETOOLONG),
        path if path.len() > size => Err(Errno::ERANGE),
        path => buffer.write_slice(&path).map(|()| path.len()),
    }
}

fn chdir(path: UserString) -> Result<()> {
    task::process().fs.change_directory(Caller::current().resolve(&at(AT_FDCWD, path)?, Links::Follow)?)
}

fn fchdir(descriptor: i32) -> Result<()> {
    let open = descriptors::get(descriptor)?;
    task::process().fs.change_directory(open.file.handle().ok_or(Errno::ENOTDIR)?.entry.clone())
}

fn chroot(path: UserString) -> Result<()> {
    task::process().fs.change_root(Caller::current().resolve(&at(AT_FDCWD, path)?, Links::Follow)?)
}

calls! {
    __NR_mkdirat => mkdirat,
    __NR_mkdir => |path: UserString, mode: u32| mkdirat(AT_FDCWD, path, mode),
    __NR_mknodat => mknodat,
    __NR_mknod => |path: UserString, mode: u32, device: u32| mknodat(AT_FDCWD, path, mode, device),
    __NR_symlinkat => symlinkat,
    __NR_symlink => |text: UserString, path: UserString| symlinkat(text, AT_FDCWD, path),
    __NR_linkat => linkat,
    __NR_link => |old: UserString, new: UserString| linkat(AT_FDCWD, old, AT_FDCWD, new, 0),
    __NR_unlinkat => unlinkat,
    __NR_unlink => |path: UserString| unlinkat(AT_FDCWD, path, 0),
    __NR_rmdir => |path: UserString| unlinkat(AT_FDCWD, path, AT_REMOVEDIR),
    __NR_renameat2 => renameat2,
    __NR_renameat => |from: i32, old: UserString, to: i32, new: UserString| renameat2(from, old, to, new, 0),
    __NR_rename => |old: UserString, new: UserString| renameat2(AT_FDCWD, old, AT_FDCWD, new, 0),
    __NR_readlinkat => readlinkat,
    __NR_readlink => |path: UserString, buffer: UserPtr, size: i32| readlinkat(AT_FDCWD, path, buffer, size),
    __NR_getdents64 => getdents64,
    __NR_getdents => getdents,
    __NR_getcwd => getcwd,
    __NR_chdir => chdir,
    __NR_fchdir => fchdir,
    __NR_chroot => chroot,
    __NR_umask => |mask: u32| Ok(task::process().fs.umask.replace(mask & 0o777)),
}

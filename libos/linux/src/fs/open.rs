//! From a path or an entry to an open file.

use alloc::rc::Rc;

use linux_raw_sys::general::{
    __O_TMPFILE, AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, F_SEAL_SEAL, FASYNC, MS_NODEV, O_ACCMODE, O_APPEND,
    O_CLOEXEC, O_CREAT, O_DIRECT, O_DIRECTORY, O_DSYNC, O_EXCL, O_LARGEFILE, O_NOATIME, O_NOCTTY, O_NOFOLLOW,
    O_NONBLOCK, O_PATH, O_RDONLY, O_RDWR, O_SYNC, O_TMPFILE, O_TRUNC, O_WRONLY, POLLNVAL,
};

use super::Context;
use crate::fs::attributes::Kind;
use crate::fs::devices;
use crate::fs::file::{File, OpenFile, Stat};
use crate::fs::handle::Handle;
use crate::fs::inode::Inode;
use crate::fs::listing::Listing;
use crate::fs::naming::Found;
use crate::fs::parallel::{self, walk::Seen};
use crate::fs::permission::{EXECUTE, Identity, READ, WRITE};
use crate::fs::pipe::PipeEnd;
use crate::fs::regular::RegularFile;
use crate::fs::streams::StreamEnd;
use crate::fs::tree::Entry;
use crate::fs::walk::{Caller, Links, Path};
use crate::sched::Parallel;
use crate::security::Credentials;
use crate::{Errno, Result, fs};

/// What `F_GETFL` reports of `open`'s flags.
const KEPT_FLAGS: u32 =
    O_ACCMODE | O_APPEND | O_NONBLOCK | O_SYNC | FASYNC | O_DIRECT | O_TMPFILE | O_NOFOLLOW | O_NOATIME;
/// Those with which the shared mode opens a file that exists.
pub const PLAIN_FLAGS: u32 =
    O_ACCMODE | O_APPEND | O_NONBLOCK | O_NOFOLLOW | O_CREAT | O_CLOEXEC | O_NOCTTY | O_LARGEFILE;

impl Caller {
    pub fn open(&self, path: &Path, flags: u32, permissions: u32, cx: &mut Context) -> Result<Rc<OpenFile>> {
        let flags = checked(flags)?;
        let is_exclusive = flags & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL;
        let links = if flags & O_NOFOLLOW != 0 || is_exclusive { Links::Keep } else { Links::Follow };
        let found = match flags & O_CREAT {
            0 => Found::Existing(self.resolve(path, links, cx)?),
            _ => self.find_or_create(path, links, permissions, cx)?,
        };
        let entry = match found {
            Found::Created(entry) => return open_entry(entry, flags, cx),
            Found::Existing(_) if is_exclusive => return Err(Errno::EEXIST),
            Found::Existing(entry) => entry,
        };
        self.open_found(entry, flags, permissions, cx)
    }

    /// The rest of `open`, for a file that exists. `flags` have been [`checked`].
    pub fn open_found(&self, entry: Entry, flags: u32, permissions: u32, cx: &mut Context) -> Result<Rc<OpenFile>> {
        if flags & O_DIRECTORY != 0 && !entry.inode.is_directory() {
            return Err(Errno::ENOTDIR);
        }
        if flags & O_PATH != 0 {
            return Ok(open_location(entry, flags, cx));
        }
        if flags & __O_TMPFILE != 0 {
            let file = self.make_unnamed(&entry, permissions, cx)?;
            file.inode.may_get_first_link.set(flags & O_EXCL == 0);
            return open_entry(file, flags, cx);
        }
        self.check_opening(&entry, flags, cx)?;
        let open = open_entry(entry.clone(), flags, cx)?;
        if flags & O_TRUNC != 0 && entry.inode.kind == Kind::Regular {
            entry.truncate(0, cx)?;
        }
        Ok(open)
    }

    fn check_opening(&self, entry: &Entry, flags: u32, cx: &mut Context) -> Result<()> {
        let reads = if flags & O_ACCMODE == O_WRONLY { 0 } else { READ };
        let writes = if flags & (O_ACCMODE | O_TRUNC) == O_RDONLY { 0 } else { WRITE };
        match entry.inode.kind {
            Kind::Symlink => return Err(Errno::ELOOP),
            Kind::Directory if writes != 0 || flags & O_CREAT != 0 => return Err(Errno::EISDIR),
            Kind::CharacterDevice | Kind::BlockDevice if entry.mount.has(MS_NODEV) => {
                return Err(Errno::EACCES);
            }
            _ => self.identity.check(entry, reads | writes, cx)?,
        }
        // Not even root can write what the library OS only reports.
        if writes != 0 && entry.inode.filesystem().is_volatile() && entry.inode.ownership().permissions & 0o200 == 0 {
            return Err(Errno::EACCES);
        }
        if flags & O_DIRECT != 0 && !entry.inode.takes_direct_io() {
            return Err(Errno::EINVAL);
        }
        if flags & O_NOATIME != 0 {
            self.identity.check_keeping_access_time(&entry.inode, cx)?;
        }
        if writes == 0 { Ok(()) } else { entry.inode.check_not_running() }
    }

    /// What an `*at` call's descriptor, path, `AT_EMPTY_PATH` and `AT_SYMLINK_NOFOLLOW` name.
    pub fn target(&self, directory: i32, text: alloc::vec::Vec<u8>, flags: u32, cx: &mut Context) -> Result<Target> {
        if !text.is_empty() || flags & AT_EMPTY_PATH == 0 {
            let links = if flags & AT_SYMLINK_NOFOLLOW == 0 { Links::Follow } else { Links::Keep };
            self.resolve(&Path::at(directory, text, cx)?, links, cx).map(Target::Named)
        } else if directory == AT_FDCWD {
            Ok(Target::Named(cx.directories().working_directory(cx)))
        } else {
            cx.descriptors().get(directory, cx).map(Target::Open)
        }
    }
}

impl Inode {
    /// As on tmpfs, `O_DIRECT` needs no alignment, and leaves nothing that a program could see.
    pub fn takes_direct_io(&self) -> bool {
        self.kind == Kind::Regular && !self.filesystem().is_volatile()
    }
}

impl Seen<'_> {
    /// Whether it is a regular file whose opening and closing nobody has to hear of.
    fn is_plain_file(self, cx: &Parallel) -> bool {
        let inode = self.inode();
        inode.kind == Kind::Regular
            && inode.is_only_ours()
            && !inode.filesystem().is_volatile()
            && inode.leases.are_none(cx)
            && inode.locks.peek(cx).all().is_empty()
            && parallel::is_unwatched(cx)
    }

    /// Whether [`Caller::open_found`] would succeed, and do no more than to count. `flags` are of [`PLAIN_FLAGS`].
    pub fn opens_plainly(self, identity: &Identity<&Credentials>, flags: u32, cx: &Parallel) -> bool {
        let rights = match flags & O_ACCMODE {
            O_RDONLY => READ,
            O_WRONLY => WRITE,
            O_RDWR => READ | WRITE,
            _ => return false,
        };
        self.is_plain_file(cx)
            && identity.is_sure_to_have(self, rights)
            && (rights == READ || self.inode().check_not_running().is_ok())
    }
}

impl OpenFile {
    /// What [`open_entry`] makes of a regular file, but nothing has counted it. See [`RegularFile::count_draft`].
    pub(super) fn draft(entry: Entry, asked: u32) -> OpenFile<RegularFile> {
        Self::unshared(RegularFile::new(Handle::unannounced(entry, asked)), asked & KEPT_FLAGS | O_LARGEFILE)
    }

    /// Whether its last close would only count, and free nothing but itself. `root` is the caller's.
    pub(super) fn closes_plainly(&self, root: Seen, cx: &Parallel) -> bool {
        self.downcast::<RegularFile>().and_then(File::handle).is_some_and(|Handle { entry, .. }| {
            entry.seen().is_plain_file(cx)
                && self.notifier.get().is_none()
                && entry.is_cached(cx)
                && (entry.mount.has_parent(cx) || Rc::ptr_eq(&entry.mount, root.mount))
        })
    }
}

pub enum Target {
    Named(Entry),
    Open(Rc<OpenFile>),
}

impl Target {
    pub fn stat(&self, cx: &mut Context) -> Result<Stat> {
        match self {
            Self::Named(entry) => {
                let anonymous =
                    (entry.inode.kind == Kind::Socket).then(|| entry.inode.filesystem().stands_for(&entry.inode, cx));
                match anonymous.flatten() {
                    Some(open) => open.stat(cx),
                    None => entry.inode.stat(cx),
                }
            }
            Self::Open(open) => open.stat(cx),
        }
    }

    /// `EOPNOTSUPP` for what has no inode of its own, such as a socket.
    pub fn entry(&self) -> Result<&Entry> {
        match self {
            Self::Named(entry) => Ok(entry),
            Self::Open(open) => open.file.handle().map(|handle| &handle.entry).ok_or(Errno::EOPNOTSUPP),
        }
    }
}

/// The flags that count, if they go together.
pub fn checked(flags: u32) -> Result<u32> {
    if flags & O_PATH != 0 {
        return Ok(flags & (O_PATH | O_DIRECTORY | O_NOFOLLOW));
    }
    let is_bad_temporary = flags & __O_TMPFILE != 0 && (flags & O_DIRECTORY == 0 || flags & O_ACCMODE == O_RDONLY);
    if is_bad_temporary || flags & (O_CREAT | O_DIRECTORY) == O_CREAT | O_DIRECTORY {
        return Err(Errno::EINVAL);
    }
    Ok(if flags & O_SYNC == 0 { flags } else { flags | O_DSYNC })
}

/// Checks nobody's rights.
fn open_entry(entry: Entry, asked: u32, cx: &mut Context) -> Result<Rc<OpenFile>> {
    entry.inode.break_leases(asked & (O_ACCMODE | O_TRUNC) != O_RDONLY, asked & O_NONBLOCK == 0, cx)?;
    if let Some(folder) = entry.inode.folder().filter(|_| matches!(entry.inode.kind, Kind::Regular | Kind::Directory)) {
        folder.open(entry.inode.ino, asked & O_ACCMODE != O_WRONLY, asked & O_ACCMODE != O_RDONLY, cx)?;
    }
    let (handle, flags) = (Handle::new(entry, asked, cx), asked & KEPT_FLAGS | O_LARGEFILE);
    Ok(match handle.inode().kind {
        Kind::Regular if handle.inode().filesystem().is_volatile() => {
            handle.inode().superblock.filesystem.clone().open_volatile(handle, flags, cx)?
        }
        Kind::Regular => {
            if matches!(asked & O_ACCMODE, O_WRONLY | O_RDWR) {
                handle.become_writer()?;
            }
            OpenFile::new(RegularFile::new(handle), flags)
        }
        Kind::Directory => OpenFile::new(Listing::new(handle), flags),
        Kind::CharacterDevice => devices::open(handle, flags, asked, cx)?,
        Kind::Fifo => match handle.inode().endpoint(cx) {
            Some(stream) => OpenFile::new(StreamEnd::new(handle, stream), flags),
            None => OpenFile::new(PipeEnd::open(handle, flags, cx)?, flags),
        },
        Kind::Socket => {
            let open = handle.inode().filesystem().stands_for(handle.inode(), cx);
            open.filter(|open| open.file.can_be_reopened()).ok_or(Errno::ENXIO)?
        }
        Kind::BlockDevice | Kind::Symlink => return Err(Errno::ENXIO),
    })
}

/// Opens a regular file that the caller may execute, for reading, as `execveat` finds it. `flags` are `AT_*`.
/// Nobody can write to it while it is open.
pub fn open_executable(directory: i32, path: &[u8], flags: u32, cx: &mut Context) -> Result<Rc<OpenFile>> {
    let caller = Caller::current(cx);
    let entry = caller.target(directory, path.into(), flags, cx)?.entry().map_err(|_| Errno::EACCES)?.clone();
    match entry.inode.kind {
        Kind::Symlink => return Err(Errno::ELOOP),
        Kind::Regular => caller.identity.check(&entry, EXECUTE, cx)?,
        _ => return Err(Errno::EACCES),
    }
    let open = open_entry(entry, O_RDONLY, cx)?;
    open.file.handle().map_or(Ok(()), Handle::become_runner)?;
    Ok(open)
}

/// `memfd_create`.
pub fn open_memory_file(name: &[u8], permissions: u32, allows_seals: bool, cx: &mut Context) -> Result<Rc<OpenFile>> {
    let inode = fs::anonymous_inode(Kind::Regular, permissions, cx)?;
    inode.seals.set(Some(if allows_seals { 0 } else { F_SEAL_SEAL }));
    let entry = Entry::unnamed(inode, &[b"/memfd:", name, b" (deleted)"].concat(), cx);
    // As on Linux, it can be executed while this descriptor is open.
    Ok(OpenFile::new(RegularFile::new(Handle::new(entry, O_RDWR, cx)), O_RDWR | O_LARGEFILE))
}

/// `flags` have `O_PATH`.
pub fn open_location(entry: Entry, flags: u32, cx: &Context) -> Rc<OpenFile> {
    OpenFile::new(Location(Handle::new(entry, flags, cx)), flags)
}

/// What `O_PATH` opens. Closing it leaves POSIX locks alone.
struct Location(Handle);

impl File for Location {
    fn handle(&self) -> Option<&Handle> {
        Some(&self.0)
    }

    fn stat(&self, cx: &mut Context) -> Result<Stat> {
        self.0.inode().stat(cx)
    }

    fn name(&self, cx: &Context) -> alloc::vec::Vec<u8> {
        self.0.name(cx)
    }

    fn readiness(&self, _: &Context) -> u32 {
        POLLNVAL
    }
}

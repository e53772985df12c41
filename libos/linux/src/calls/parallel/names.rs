//! The calls that take a path, and `close`.

use linux_raw_sys::general::*;

use super::Call;
use crate::Result;
use crate::calls::status::{self, STAT_FLAGS};
use crate::fs::file::Stat;
use crate::fs::parallel::walk::{Seen, Walker};
use crate::fs::permission::{EXECUTE, Identity, READ, WRITE};
use crate::fs::walk::Links;
use crate::memory::user::{UserPtr, UserString};
use crate::platform::convert::{Integer, to_usize};
use crate::security::Credentials;
use crate::{Errno, fs};

/// It is copied to the stack.
const LONGEST_PATH: usize = 512;

/// Where a path starts, and its address.
#[derive(Clone, Copy)]
pub(super) struct At(pub i32, pub u64);

impl<'a> Call<'a> {
    /// From the first two arguments of an `*at` call.
    pub(super) fn at(&self) -> At {
        At(self.arguments[0].low_bits(), self.arguments[1])
    }

    /// From the first argument of an older call.
    pub(super) fn here(&self) -> At {
        At(AT_FDCWD, self.arguments[0])
    }

    fn root(&self) -> Option<Seen<'a>> {
        self.thread.process.directories.peek(self.cx).peek_root(self.cx)
    }

    /// Of `flags`, it looks at `AT_SYMLINK_NOFOLLOW`. It leaves an empty path alone.
    fn find_as(&self, identity: Identity<&'a Credentials>, at: At, flags: u32) -> Option<Result<Seen<'a>>> {
        let (At(directory, path), mut room) = (at, [0; LONGEST_PATH]);
        let (path, root) = (UserString(path).read_in_parallel(&mut room, self.cx)?, self.root()?);
        let start = match directory {
            _ if *path.first()? == b'/' => root,
            AT_FDCWD => self.thread.process.directories.peek(self.cx).peek_working_directory(self.cx)?,
            _ => self.descriptors().peek_settled(directory, self.cx)?.file.handle()?.entry.seen(),
        };
        let links = if flags & AT_SYMLINK_NOFOLLOW == 0 { Links::Follow } else { Links::Keep };
        Walker { root, identity, cx: self.cx }.resolve(start, path, links)
    }

    fn find(&self, at: At, flags: u32) -> Option<Result<Seen<'a>>> {
        self.find_as(Identity::for_files(self.credentials), at, flags)
    }

    /// Gives `report` the status of what the `stat` family's arguments name, and its entry if it has one.
    fn with_status(
        &self,
        at: At,
        flags: u32,
        report: impl Fn(&Stat, Option<Seen>) -> Option<()>,
    ) -> Option<Result<u64>> {
        let is_empty = || at.1 == 0 || UserPtr::<u8>::new(at.1).read_in_parallel(self.cx) == Some(0);
        (flags & !STAT_FLAGS == 0).then_some(())?;
        if flags & AT_EMPTY_PATH != 0 && is_empty() {
            let open = self.descriptors().peek(at.0, self.cx)?;
            let entry = open.file.handle().map(|handle| handle.entry.seen());
            return report(&open.file.stat_in_parallel(self.cx)?, entry).map(|()| Ok(0));
        }
        match self.find(at, flags)? {
            Ok(entry) => report(&entry.inode().stat_in_parallel(self.cx)?, Some(entry)).map(|()| Ok(0)),
            Err(error) => Some(Err(error)),
        }
    }

    pub(super) fn stat(&self, at: At, result: u64, flags: u32) -> Option<Result<u64>> {
        self.with_status(at, flags, |found, _| {
            UserPtr::new(result).write_in_parallel(&[status::to_stat(found)], self.cx)
        })
    }

    pub(super) fn statx(&self) -> Option<Result<u64>> {
        let ([flags, mask], result) = ([2, 3].map(|it| self.int(it)), UserPtr::new(self.arguments[4]));
        (mask & STATX__RESERVED == 0 && flags & AT_STATX_FORCE_SYNC == 0).then_some(())?;
        self.with_status(self.at(), flags, |found, it| {
            result.write_in_parallel(&[status::to_statx(found, it)], self.cx)
        })
    }

    pub(super) fn access(&self, at: At, rights: u32, flags: u32) -> Option<Result<u64>> {
        (rights & !(READ | WRITE | EXECUTE) == 0 && flags & !(AT_EACCESS | AT_SYMLINK_NOFOLLOW) == 0).then_some(())?;
        let identity =
            if flags & AT_EACCESS == 0 { Identity::for_access } else { Identity::for_files }(self.credentials);
        let found = self.find_as(identity, at, flags)?;
        found.map_or(true, |it| identity.is_sure_to_have(it, rights)).then_some(found.map(|_| 0))
    }

    pub(super) fn read_link(&self, at: At, buffer: u64, size: u32) -> Option<Result<u64>> {
        (size.cast_signed() > 0).then_some(())?;
        let text = match self.find(at, AT_SYMLINK_NOFOLLOW)? {
            Ok(link) if link.inode().kind == fs::attributes::Kind::Symlink => link.link_text(self.cx)?,
            found => return Some(found.and(Err(Errno::EINVAL))),
        };
        let text = &text[..text.len().min(to_usize(size.into()))];
        UserPtr::new(buffer).write_in_parallel(text, self.cx).map(|()| Ok(text.len() as u64))
    }

    pub(super) fn open_path(&self, at: At, flags: u32) -> Option<Result<u64>> {
        let (table, limit) = (self.descriptors(), self.thread.process.limits.current(RLIMIT_NOFILE));
        (flags & !fs::open::PLAIN_FLAGS == 0 && table.is_sure_to_have_room(limit, self.cx)).then_some(())?;
        match self.find(at, if flags & O_NOFOLLOW == 0 { 0 } else { AT_SYMLINK_NOFOLLOW })? {
            Ok(file) if file.opens_plainly(&Identity::for_files(self.credentials), flags, self.cx) => {
                table.open_in_parallel(file, flags, limit, self.cx).map(|descriptor| Ok(descriptor.low_bits()))
            }
            Err(error) if flags & O_CREAT == 0 => Some(Err(error)),
            _ => None,
        }
    }

    pub(super) fn close(&self) -> Option<Result<u64>> {
        self.descriptors().close_in_parallel(self.arguments[0].low_bits(), self.root()?, self.cx).map(|()| Ok(0))
    }
}

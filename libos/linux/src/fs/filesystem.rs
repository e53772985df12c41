//! What a kind of file system implements in order to be mounted.
//!
//! The VFS above does the path walk, the name cache, permissions, read-only mounts, locks, FIFOs and devices. Before
//! it calls, it has checked that a directory is one, that a name is a valid one other than `.` and `..`, that it does
//! or doesn't exist, and that a file's kind suits the call. The file system keeps link counts, and sets `modified` and
//! `changed` as Linux does.
//!
//! The VFS runs one change of names at a time in a file system, and one write at a time in a file.

use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::ops::Range;

use super::Context;
use crate::fs::attributes::{Attributes, Change, Kind, Times, Usage};
use crate::fs::file::OpenFile;
use crate::fs::generated::GeneratedFile;
use crate::fs::handle::Handle;
use crate::fs::hostfs::Folder;
use crate::fs::inode::Inode;
use crate::fs::tree::Entry;
use crate::fs::volume::shared::SharedVolume;
use crate::memory::user::{Sink, Source};
use crate::memory::{PAGE_SIZE, Page};
use crate::sched::Parallel;
use crate::{Errno, Result};

/// An inode number: not 0, and unique within one file system.
pub type Ino = u64;

/// What [`FileSystem::create`] makes.
#[derive(Clone, Copy, Debug)]
pub struct NewNode<'a> {
    pub kind: Kind,
    /// The low 12 bits of the mode, with the umask applied.
    pub permissions: u32,
    pub uid: u32,
    pub gid: u32,
    /// For a device: its number, as `st_rdev` has it.
    pub device: u64,
    /// For a symbolic link.
    pub target: &'a [u8],
}

/// A name in a directory.
#[derive(Clone, Copy, Debug)]
pub struct Name<'a> {
    pub directory: Ino,
    pub name: &'a [u8],
}

#[derive(Clone, Copy, Debug)]
pub struct Listed<'a> {
    pub name: &'a [u8],
    pub ino: Ino,
    pub kind: Option<Kind>,
    /// The position from which a listing continues after this entry. Below 2^62.
    pub next: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocation {
    /// Later writes to the range can't fail for lack of room.
    Reserve,
    /// The range reads as zeroes, and its room is given back.
    PunchHole,
}

/// Where a file of the root comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// It is as the image has it.
    Image,
    /// The library OS has made it at the start, as a mount point for example, and nothing has changed it since.
    Boot,
    Written,
}

/// Bytes of a file, where they lie.
pub enum Loan {
    Image(&'static [u8]),
    Page(Page, Range<usize>),
    Cache(Rc<[u8]>, Range<usize>),
}

impl Loan {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Image(bytes) => bytes,
            Self::Cache(buffer, range) => &buffer[range.clone()],
            // SAFETY: the page lives as long as the loan. Borrowers only copy from it, so a change does no harm.
            Self::Page(page, range) => unsafe { &(&*page.as_ptr())[range.clone()] },
        }
    }
}

/// Each default is Linux's answer for a file system without the operation.
#[allow(unused_variables)]
pub trait FileSystem {
    /// As `/proc/mounts` gives it.
    fn type_name(&self) -> &'static str;
    /// Those of its own for `/proc/mounts`, each after a comma.
    fn options(&self) -> String {
        String::new()
    }
    /// For a tmpfs that is mounted again.
    fn resize(&self, bytes: u64) -> Result<()> {
        Err(Errno::EINVAL)
    }
    fn usage(&self, cx: &mut Context) -> Result<Usage>;
    fn root(&self) -> Ino;
    /// Whether names come and go by themselves, so that none may be cached.
    fn is_volatile(&self) -> bool {
        false
    }
    /// A host's folder has more to do than this trait says, since others use it too.
    fn as_folder(&self) -> Option<&Folder> {
        None
    }

    /// So has a volume that other guests may have.
    fn as_shared_volume(&self) -> Option<&SharedVolume> {
        None
    }

    /// Whether the current process may use the file, though its permissions say no.
    fn admits_caller(&self, _: Ino, _: &Context) -> bool {
        false
    }

    fn attributes(&self, ino: Ino, cx: &mut Context) -> Result<Attributes>;
    /// [`Self::attributes`], if they are in memory. See [`parallel`](super::parallel).
    fn attributes_in_parallel(&self, ino: Ino, cx: &Parallel) -> Option<Attributes> {
        None
    }
    /// Sets `changed` too.
    fn change(&self, ino: Ino, change: &Change, cx: &mut Context) -> Result<()> {
        Err(Errno::EPERM)
    }
    /// For what the VFS sees and the file system doesn't, such as a read. No sync of data alone need wait for it.
    fn set_times(&self, ino: Ino, times: Times, cx: &mut Context) -> Result<()> {
        Ok(())
    }
    /// Nothing refers to `ino` any more. This, and not `remove`, frees an inode that has no links.
    fn release(&self, ino: Ino, cx: &Context) {}

    /// `ENOENT` if there is no such name.
    fn lookup(&self, name: Name, cx: &mut Context) -> Result<Ino>;
    /// Whether [`Self::lookup`] is known to give `ENOENT`.
    fn is_sure_to_lack(&self, name: Name, cx: &Parallel) -> bool {
        false
    }
    /// Hands over the entries from `position` (0 at first) until `take` returns false. `.` and `..` are left out, or
    /// else ignored. Adding and removing names must not make a listing skip or repeat the others.
    fn list(&self, directory: Ino, position: u64, cx: &mut Context, take: &mut dyn FnMut(Listed) -> bool)
    -> Result<()>;
    fn read_link(&self, ino: Ino, cx: &mut Context) -> Result<Vec<u8>>;
    /// Where a link leads whatever its text says, as those in `/proc/self/fd` do.
    fn jump(&self, link: &Inode, cx: &mut Context) -> Result<Option<Entry>> {
        Ok(None)
    }

    /// The open file without an inode, such as a socket, that one of those links has led to.
    fn stands_for(&self, inode: &Inode, cx: &mut Context) -> Option<Rc<OpenFile>> {
        None
    }

    fn create(&self, name: Name, node: &NewNode, cx: &mut Context) -> Result<Ino> {
        Err(Errno::EPERM)
    }
    /// A regular file without links, for `O_TMPFILE`.
    fn create_unnamed(&self, node: &NewNode, cx: &mut Context) -> Result<Ino> {
        Err(Errno::EOPNOTSUPP)
    }
    fn link(&self, name: Name, ino: Ino, cx: &mut Context) -> Result<()> {
        Err(Errno::EPERM)
    }
    /// Both `unlink` and `rmdir`. `ENOTEMPTY` is the file system's to find.
    fn remove(&self, name: Name, cx: &mut Context) -> Result<()> {
        Err(Errno::EPERM)
    }
    /// If `to` exists it is another inode, and a directory just if `from` is. It is removed as by `remove`.
    fn rename(&self, from: Name, to: Name, cx: &mut Context) -> Result<()> {
        Err(Errno::EPERM)
    }
    /// `RENAME_NOREPLACE`.
    fn rename_to_vacant(&self, from: Name, to: Name, cx: &mut Context) -> Result<()> {
        self.rename(from, to, cx)
    }
    fn exchange(&self, first: Name, second: Name, cx: &mut Context) -> Result<()> {
        Err(Errno::EINVAL)
    }

    /// Short only at the end of the file.
    fn read(&self, ino: Ino, offset: u64, to: &mut Sink, cx: &mut Context) -> Result<usize>;
    /// [`Self::read`] of bytes that are in memory. See [`parallel`](super::parallel).
    fn read_in_parallel(&self, ino: Ino, offset: u64, to: &mut Sink, cx: &Parallel) -> Option<usize> {
        None
    }
    /// [`Self::write`] of all the bytes, which can't fault, to room that the file has in memory. It sets no times.
    fn write_in_parallel(&self, ino: Ino, offset: u64, from: &mut Source, cx: &Parallel) -> Option<()> {
        None
    }
    /// Opens a regular file of a volatile file system.
    fn open_volatile(&self, handle: Handle, flags: u32, cx: &mut Context) -> Result<Rc<OpenFile>> {
        Ok(OpenFile::new(GeneratedFile::new(handle), flags))
    }
    /// The whole text of a file in a volatile file system, as of now.
    fn generate(&self, ino: Ino, cx: &mut Context) -> Result<Vec<u8>> {
        Err(Errno::EINVAL)
    }
    /// Up to `length` bytes from `offset`, for `sendfile`; none only at the end of the file. The default copies them.
    fn lend(&self, ino: Ino, offset: u64, length: usize, cx: &mut Context) -> Result<Loan> {
        let page = Page::new(cx)?;
        // SAFETY: nobody else has the page.
        let count = self.read(
            ino,
            offset,
            &mut Sink::slice(unsafe { &mut (&mut *page.as_ptr())[..length.min(PAGE_SIZE)] }),
            cx,
        )?;
        Ok(Loan::Page(page, 0..count))
    }
    /// Short only if there is no room for the rest, or it can't be read.
    fn write(&self, ino: Ino, offset: u64, from: &mut Source, cx: &mut Context) -> Result<usize>;
    fn truncate(&self, ino: Ino, size: u64, cx: &mut Context) -> Result<()>;
    /// Leaves the size as it is.
    fn allocate(&self, ino: Ino, offset: u64, length: u64, how: Allocation, cx: &mut Context) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }
    /// The first offset from `offset`, which is below the size, that holds data. `None` if only a hole follows.
    fn next_data(&self, ino: Ino, offset: u64, cx: &mut Context) -> Result<Option<u64>> {
        Ok(Some(offset))
    }
    /// The first offset from `offset` that is in a hole, or else the size.
    fn next_hole(&self, ino: Ino, offset: u64, cx: &mut Context) -> Result<u64> {
        Ok(self.attributes(ino, cx)?.size)
    }
    /// Makes one inode durable, or with `None` all of them.
    fn sync(&self, ino: Option<Ino>, data_only: bool, cx: &mut Context) -> Result<()> {
        Ok(())
    }

    /// For the root: whatever is made from now on is the program's doing.
    fn finish_boot(&self) {}
    fn origin(&self, ino: Ino) -> Origin {
        Origin::Written
    }
    /// Where the file starts in the root image, if a private mapping can be made from there.
    fn image_offset(&self, ino: Ino, cx: &Context) -> Option<u64> {
        None
    }
    /// Whether a file's pages have nowhere else to be, so that none is ever saved or dropped, and no call on one
    /// blocks.
    fn is_in_memory(&self) -> bool {
        false
    }
    /// For a shared mapping: the pages at these indices, which are inside the file. `read` and `write` must go on using
    /// each for as long as it [`is_shared`](Page::is_shared).
    fn share(&self, ino: Ino, pages: Range<u64>, cx: &mut Context) -> Result<Vec<Page>> {
        Err(Errno::ENODEV)
    }
    /// The program is about to be let store to these shared pages.
    fn expect_stores(&self, ino: Ino, pages: Range<u64>, cx: &Context) -> Result<()> {
        Ok(())
    }
    /// The program may have stored to these pages. They stay shared until this has succeeded.
    fn mark_written(&self, ino: Ino, pages: Range<u64>, cx: &mut Context) -> Result<()> {
        Ok(())
    }

    /// Every extended attribute, as its whole name and its value.
    fn extended(&self, ino: Ino, cx: &mut Context) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        Err(Errno::EOPNOTSUPP)
    }
    /// `None` removes the attribute, which exists.
    fn set_extended(&self, ino: Ino, name: &[u8], value: Option<&[u8]>, cx: &mut Context) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }
}

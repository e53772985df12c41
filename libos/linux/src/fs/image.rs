//! The root image as a read-only file system. Every file system that shows the image's files gives them these numbers.

use alloc::vec::Vec;
use core::ops::Range;

use libos_erofs::{Image, Inode};
use linux_raw_sys::general::EROFS_SUPER_MAGIC_V1;

use super::Context;
use crate::fs::attributes::{Attributes, Kind, Usage};
use crate::fs::file::Timestamp;
use crate::fs::filesystem::{FileSystem, Ino, Listed, Loan, Name};
use crate::fs::parallel;
use crate::fs::transfer::in_steps;
use crate::memory::user::{Sink, Source};
use crate::memory::{PAGE, PAGE_SIZE, Page};
use crate::platform::convert::to_usize;
use crate::sched::Parallel;
use crate::{Errno, Result};

/// No file of an image has a higher number.
pub const LAST_INO: Ino = u32::MAX as Ino;

#[derive(Clone, Copy)]
pub struct ImageFs(Image<'static>);

/// The image numbers its inodes from 0. A number too high for any image stays one.
fn image_ino(number: u64) -> Ino {
    number.min(LAST_INO - 1) + 1
}

fn errno(error: libos_erofs::Error) -> Errno {
    if error == libos_erofs::Error::Unsupported { Errno::EOPNOTSUPP } else { Errno::EUCLEAN }
}

/// Nothing here blocks, so the methods that are wanted in the middle of other work take no context.
impl ImageFs {
    pub fn new(image: Image<'static>) -> Self {
        Self(image)
    }

    fn inode(&self, ino: Ino) -> Result<Inode<'static>> {
        self.0.inode(ino.wrapping_sub(1)).map_err(errno)
    }

    pub fn totals(&self) -> Usage {
        let (blocks, inodes) = (self.0.size() as u64 / PAGE, self.0.inode_count());
        Usage { magic: EROFS_SUPER_MAGIC_V1.into(), blocks, free_blocks: 0, inodes, free_inodes: 0 }
    }

    pub fn kind(&self, ino: Ino) -> Result<Kind> {
        Kind::from_mode(self.inode(ino)?.mode).ok_or(Errno::EUCLEAN)
    }

    pub fn attributes_of(&self, ino: Ino) -> Result<Attributes> {
        let inode = self.inode(ino)?;
        let time = Timestamp { seconds: inode.modified.0, nanoseconds: inode.modified.1 };
        let size = inode.data.len() as u64;
        Ok(Attributes {
            kind: Kind::from_mode(inode.mode).ok_or(Errno::EUCLEAN)?,
            permissions: inode.mode & 0o7777,
            links: inode.links,
            uid: inode.uid,
            gid: inode.gid,
            size,
            blocks: size.next_multiple_of(PAGE) / 512,
            device: inode.device.into(),
            accessed: time,
            modified: time,
            changed: time,
            created: Some(time),
        })
    }

    pub fn find(&self, Name { directory, name }: Name) -> Result<Option<Ino>> {
        Ok(self.inode(directory)?.lookup(name).map_err(errno)?.map(image_ino))
    }

    /// As [`FileSystem::list`]. Positions are at most the directory's size.
    pub fn entries(&self, directory: Ino, position: u64, take: &mut dyn FnMut(Listed) -> bool) -> Result<()> {
        let convert = |entry: libos_erofs::Entry| {
            let (ino, next) = (image_ino(entry.inode), entry.position as u64 + 1);
            take(Listed { name: entry.name, ino, kind: Kind::from_mode(entry.kind), next })
        };
        self.inode(directory)?.list(to_usize(position), convert).map_err(errno)
    }
}

impl FileSystem for ImageFs {
    fn type_name(&self) -> &'static str {
        "erofs"
    }

    fn usage(&self, _: &mut Context) -> Result<Usage> {
        Ok(self.totals())
    }

    fn root(&self) -> Ino {
        image_ino(self.0.root())
    }

    fn attributes(&self, ino: Ino, _: &mut Context) -> Result<Attributes> {
        self.attributes_of(ino)
    }

    fn attributes_in_parallel(&self, ino: Ino, _: &Parallel) -> Option<Attributes> {
        self.attributes_of(ino).ok()
    }

    fn is_sure_to_lack(&self, name: Name, _: &Parallel) -> bool {
        self.find(name) == Ok(None)
    }

    fn lookup(&self, name: Name, _: &mut Context) -> Result<Ino> {
        self.find(name)?.ok_or(Errno::ENOENT)
    }

    fn list(&self, ino: Ino, position: u64, _: &mut Context, take: &mut dyn FnMut(Listed) -> bool) -> Result<()> {
        self.entries(ino, position, take)
    }

    fn read_link(&self, ino: Ino, _: &mut Context) -> Result<Vec<u8>> {
        let data = self.inode(ino)?.data;
        if (data.len() as u64) < PAGE { Ok([data.body, data.tail].concat()) } else { Err(Errno::EUCLEAN) }
    }

    fn read(&self, ino: Ino, offset: u64, to: &mut Sink, _: &mut Context) -> Result<usize> {
        let data = self.inode(ino)?.data;
        in_steps(to.remaining(), |done| to.write(data.run(to_usize(offset) + done)))
    }

    fn read_in_parallel(&self, ino: Ino, offset: u64, to: &mut Sink, _: &Parallel) -> Option<usize> {
        let data = self.inode(ino).ok()?.data;
        parallel::in_steps(to.remaining(), |done| to.write(data.run(to_usize(offset) + done)).ok())
    }

    fn lend(&self, ino: Ino, offset: u64, length: usize, _: &mut Context) -> Result<Loan> {
        let run = self.inode(ino)?.data.run(to_usize(offset));
        Ok(Loan::Image(&run[..run.len().min(length)]))
    }

    fn write(&self, _: Ino, _: u64, _: &mut Source, _: &mut Context) -> Result<usize> {
        Err(Errno::EROFS)
    }

    fn truncate(&self, _: Ino, _: u64, _: &mut Context) -> Result<()> {
        Err(Errno::EROFS)
    }

    fn image_offset(&self, ino: Ino, _: &Context) -> Option<u64> {
        let data = self.inode(ino).ok()?.data;
        data.tail.is_empty().then_some(data.offset as u64)
    }

    /// For a file that can't be mapped from the image. Nothing changes it, so each mapping may have its own pages.
    fn share(&self, ino: Ino, pages: Range<u64>, cx: &mut Context) -> Result<Vec<Page>> {
        let data = self.inode(ino)?.data;
        let copy = |index| {
            let page = Page::new(cx)?;
            page.write(0..PAGE_SIZE, &mut Source::slice(data.run(to_usize(index * PAGE)))).map(|_| page)
        };
        pages.map(copy).collect()
    }

    fn extended(&self, ino: Ino, _: &mut Context) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let mut all = Vec::new();
        let add = |one: libos_erofs::Extended| all.push(([one.prefix, one.name].concat(), one.value.into()));
        self.0.extended(&self.inode(ino)?, add).map_err(errno)?;
        Ok(all)
    }
}

//! Mounts the launcher's ext4 volumes. The file system itself is [`libos_ext4`].

mod device;
mod mapped;

use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::Cell;
use core::ops::Range;

use libos_ext4::{self as ext4, Time, Volume};
use linux_raw_sys::general::EXT4_SUPER_MAGIC;

use self::device::{Device, VolumeDriver};
use self::mapped::{MappedPages, WHOLE_FILE};
use crate::file::Timestamp;
use crate::fs::attributes::{Attributes, Change, Kind, Times, Usage};
use crate::fs::filesystem::{Allocation, FileSystem, Ino, Listed, Loan, Name, NewNode};
use crate::fs::transfer::in_steps;
use crate::memory::{self, PAGE_SIZE, Page};
use crate::user::{Sink, Source};
use crate::{Errno, Result, driver, fs, kernel};

const PAGE: u64 = PAGE_SIZE as u64;
/// The program's bytes pass through a buffer of this size, since a copy from the program may fault into the volume.
const WRITE_STEP: usize = 64 << 10;

pub struct Ext4 {
    volume: Volume,
    mapped: MappedPages,
    buffer: Cell<Vec<u8>>,
}

/// An error is a line for the user.
pub fn mount(wanted: &libos_launch::Mount) -> Result<(), String> {
    let (machine, name, read_only) = (&kernel().machine, &wanted.volume, wanted.read_only);
    let block = machine.blocks.iter().find(|block| block.name() == wanted.device);
    let block = block.ok_or_else(|| format!("the volume '{name}' is not attached"))?.clone();
    let handle = block.handle();
    let device = Rc::new(Device { block, name: name.clone(), waiters: Default::default(), wakes: Cell::new(0) });
    let count = machine.launch.mounts.iter().filter(|other| other.kind == wanted.kind).count();
    let volume = Volume::mount(device.clone(), read_only, memory::limit() / 2 / count);
    let volume = volume.map_err(|error| device.explain(error))?;
    let filesystem = Rc::new(Ext4 { volume, mapped: MappedPages::default(), buffer: Cell::default() });
    driver::register(Rc::new(VolumeDriver { filesystem: filesystem.clone(), handle, commit_at: Cell::new(None) }));
    if kernel().fs.volumes.borrow().is_empty() {
        memory::on_shortage(|bytes| kernel().fs.volumes.borrow().iter().for_each(|it| it.shrink(bytes)));
    }
    kernel().fs.volumes.borrow_mut().push(filesystem.clone());
    fs::mount(&wanted.path, filesystem, name, read_only).map_err(|error| {
        format!("can't mount the volume '{name}' on {} ({error:?}); choose a folder", wanted.path.escape_ascii())
    })
}

impl From<ext4::Error> for Errno {
    fn from(error: ext4::Error) -> Self {
        match error {
            ext4::Error::NotFound => Self::ENOENT,
            ext4::Error::NotEmpty => Self::ENOTEMPTY,
            ext4::Error::NoSpace => Self::ENOSPC,
            ext4::Error::FileTooLarge => Self::EFBIG,
            ext4::Error::NameTooLong => Self::ENAMETOOLONG,
            ext4::Error::TooManyLinks => Self::EMLINK,
            ext4::Error::ReadOnly => Self::EROFS,
            ext4::Error::Device | ext4::Error::Damaged(_) | ext4::Error::Unsupported(_) => Self::EIO,
        }
    }
}

impl<'a> From<Name<'a>> for ext4::Name<'a> {
    fn from(Name { directory, name }: Name<'a>) -> Self {
        Self { directory: directory as _, name }
    }
}

impl Ext4 {
    fn shrink(&self, bytes: usize) {
        self.mapped.shrink();
        self.volume.shrink(bytes);
    }

    fn is_empty_directory(&self, ino: ext4::Ino) -> bool {
        let mut is_empty = self.attributes(ino.into()).is_ok_and(|it| it.kind == Kind::Directory);
        let mut look = |listed: ext4::Listed| {
            is_empty &= matches!(listed.name, b"." | b"..");
            is_empty
        };
        self.volume.list(ino, 0, &mut look).is_ok() && is_empty
    }

    fn make(&self, name: Option<Name>, node: &NewNode) -> Result<Ino> {
        let NewNode { kind, permissions, uid, gid, device, target } = *node;
        let new = ext4::NewNode { mode: (kind.mode() | permissions) as u16, uid, gid, device: device as u32, target };
        Ok(self.volume.create(name.map(Into::into), &new)?.into())
    }
}

impl FileSystem for Ext4 {
    fn type_name(&self) -> &'static str {
        "ext4"
    }

    fn usage(&self) -> Result<Usage> {
        let ext4::Usage { blocks, free_blocks, inodes, free_inodes } = self.volume.usage();
        Ok(Usage { magic: EXT4_SUPER_MAGIC.into(), blocks, free_blocks, inodes, free_inodes })
    }

    fn root(&self) -> Ino {
        ext4::ROOT.into()
    }

    fn attributes(&self, ino: Ino) -> Result<Attributes> {
        let it = self.volume.attributes(ino as _)?;
        let time = |Time { seconds, nanoseconds }| Timestamp { seconds, nanoseconds };
        Ok(Attributes {
            kind: Kind::from_mode(it.mode.into()).ok_or(Errno::EIO)?,
            permissions: u32::from(it.mode) & 0o7777,
            links: it.links.into(),
            uid: it.uid,
            gid: it.gid,
            size: it.size,
            blocks: it.sectors,
            device: it.device.into(),
            accessed: time(it.accessed),
            modified: time(it.modified),
            changed: time(it.changed),
            created: Some(time(it.created)),
        })
    }

    fn change(&self, ino: Ino, change: &Change) -> Result<()> {
        let time = |Timestamp { seconds, nanoseconds }| Time { seconds, nanoseconds };
        let Change { permissions, uid, gid, accessed, modified, .. } = *change;
        let permissions = permissions.map(|bits| bits as u16);
        let change = ext4::Change { permissions, uid, gid, accessed: accessed.map(time), modified: modified.map(time) };
        Ok(self.volume.set_attributes(ino as _, &change)?)
    }

    fn set_times(&self, ino: Ino, times: Times) -> Result<()> {
        let time = |Timestamp { seconds, nanoseconds }| Time { seconds, nanoseconds };
        let [accessed, modified, changed] = [times.accessed, times.modified, times.changed].map(|it| it.map(time));
        Ok(self.volume.set_times(ino as _, &ext4::Change { accessed, modified, ..ext4::Change::default() }, changed)?)
    }

    fn release(&self, ino: Ino) {
        self.mapped.forget(ino as _);
        // If it fails, the next mount frees the inode.
        _ = self.volume.release(ino as _);
    }

    fn lookup(&self, name: Name) -> Result<Ino> {
        Ok(self.volume.lookup(name.into())?.into())
    }

    fn list(&self, directory: Ino, position: u64, take: &mut dyn FnMut(Listed) -> bool) -> Result<()> {
        Ok(self.volume.list(directory as _, position, &mut |ext4::Listed { name, ino, kind, next }| {
            // Programs such as PostgreSQL's `initdb` refuse a folder that isn't empty.
            directory == self.root() && name == b"lost+found" && self.is_empty_directory(ino)
                || take(Listed { name, ino: ino.into(), kind: Kind::from_mode(u32::from(kind) << 12), next })
        })?)
    }

    fn read_link(&self, ino: Ino) -> Result<Vec<u8>> {
        Ok(self.volume.read_link(ino as _)?)
    }

    fn create(&self, name: Name, node: &NewNode) -> Result<Ino> {
        self.make(Some(name), node)
    }

    fn create_unnamed(&self, node: &NewNode) -> Result<Ino> {
        self.make(None, node)
    }

    fn link(&self, name: Name, ino: Ino) -> Result<()> {
        Ok(self.volume.link(name.into(), ino as _)?)
    }

    fn remove(&self, name: Name) -> Result<()> {
        Ok(self.volume.remove(name.into())?)
    }

    fn rename(&self, from: Name, to: Name) -> Result<()> {
        Ok(self.volume.rename(from.into(), to.into())?)
    }

    fn exchange(&self, first: Name, second: Name) -> Result<()> {
        Ok(self.volume.exchange(first.into(), second.into())?)
    }

    fn read(&self, ino: Ino, offset: u64, to: &mut Sink) -> Result<usize> {
        in_steps(to.remaining(), |done| to.write(self.lend(ino, offset + done as u64, to.remaining())?.bytes()))
    }

    fn lend(&self, ino: Ino, offset: u64, mut length: usize) -> Result<Loan> {
        match self.mapped.next(ino as _, offset / PAGE) {
            Some((index, page)) if index == offset / PAGE => {
                let left = self.volume.attributes(ino as _)?.size.saturating_sub(offset) as usize;
                let start = offset as usize % PAGE_SIZE;
                return Ok(Loan::Page(page, start..start + length.min(left).min(PAGE_SIZE - start)));
            }
            Some((index, _)) => length = length.min((index * PAGE - offset) as usize),
            None => {}
        }
        let ext4::Loan { buffer, range } = self.volume.read(ino as _, offset, length)?;
        Ok(Loan::Cache(buffer, range))
    }

    fn write(&self, ino: Ino, offset: u64, from: &mut Source) -> Result<usize> {
        let mut buffer = self.buffer.take();
        buffer.resize(buffer.len().max(from.remaining().min(WRITE_STEP)), 0);
        let written = in_steps(from.remaining(), |done| {
            let (offset, count) = (offset + done as u64, from.clone().read(&mut buffer)?);
            let written = self.mapped.write(&self.volume, ino as _, offset, &buffer[..count])?;
            from.skip(written);
            Ok(written)
        });
        self.buffer.set(buffer);
        written
    }

    fn truncate(&self, ino: Ino, size: u64) -> Result<()> {
        let kept = size.min(self.volume.attributes(ino as _)?.size);
        self.volume.truncate(ino as _, size)?;
        self.mapped.zero(ino as _, kept..i64::MAX as u64);
        Ok(())
    }

    fn allocate(&self, ino: Ino, offset: u64, length: u64, how: Allocation) -> Result<()> {
        match how {
            Allocation::Reserve => self.volume.reserve(ino as _, offset, length)?,
            Allocation::PunchHole => {
                self.volume.punch(ino as _, offset, length)?;
                self.mapped.zero(ino as _, offset..offset.saturating_add(length));
            }
        }
        Ok(())
    }

    fn next_data(&self, ino: Ino, offset: u64) -> Result<Option<u64>> {
        self.mapped.save(&self.volume, ino as _, WHOLE_FILE)?;
        Ok(self.volume.seek(ino as _, offset, true)?)
    }

    fn next_hole(&self, ino: Ino, offset: u64) -> Result<u64> {
        self.mapped.save(&self.volume, ino as _, WHOLE_FILE)?;
        self.volume.seek(ino as _, offset, false)?.map_or_else(|| Ok(self.attributes(ino)?.size), Ok)
    }

    fn sync(&self, ino: Option<Ino>, data_only: bool) -> Result<()> {
        match ino {
            Some(ino) => self.mapped.save(&self.volume, ino as _, WHOLE_FILE)?,
            None => self.mapped.save_all(&self.volume)?,
        }
        Ok(self.volume.sync(data_only)?)
    }

    fn share(&self, ino: Ino, pages: Range<u64>) -> Result<Vec<Page>> {
        self.mapped.share(&self.volume, ino as _, pages)
    }

    fn expect_stores(&self, ino: Ino, pages: Range<u64>) -> Result<()> {
        self.mapped.expect_stores(&self.volume, ino as _, pages);
        Ok(())
    }

    fn mark_written(&self, ino: Ino, pages: Range<u64>) -> Result<()> {
        self.mapped.save(&self.volume, ino as _, pages)
    }
}

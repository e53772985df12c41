//! Mounts the launcher's ext4 volumes. The file system itself is [`libos_ext4`].

mod device;
mod mapped;
pub mod shared;

use alloc::collections::BTreeSet;
use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::Cell;
use core::ops::Range;

use libos_ext4::{self as ext4, ExtendedName, Time};
use linux_raw_sys::general::{EXT4_SUPER_MAGIC, MS_RDONLY, MS_RELATIME};

use self::device::{Device, Volume, VolumeDriver};
use self::mapped::{MappedPages, WHOLE_FILE};
use super::Context;
use crate::fs::attributes::{Attributes, Change, Kind, Times, Usage, checked_size};
use crate::fs::file::Timestamp;
use crate::fs::filesystem::{Allocation, FileSystem, Ino, Listed, Loan, Name, NewNode};
use crate::fs::mounting::attach;
use crate::fs::mounts::Mount;
use crate::fs::parallel;
use crate::fs::transfer::in_steps;
use crate::memory::user::{Sink, Source};
use crate::memory::{PAGE_SIZE, Page};
use crate::platform::BlockDevice;
use crate::platform::convert::{Integer, to_usize};
use crate::sched::vcpu::kernel_lock;
use crate::sched::{Parallel, driver};
use crate::{Errno, Result, fs, memory};

const TYPE_NAME: &str = "ext4";
const PAGE: u64 = PAGE_SIZE as u64;
/// The most that is written at a time, and so the size of the buffer for bytes that can't be used where they lie.
const WRITE_STEP: usize = 64 << 10;

pub struct Ext4 {
    pub(super) volume: Volume,
    mapped: MappedPages,
    buffer: Cell<Vec<u8>>,
    is_temporary: bool,
    /// How many of its blocks can be in use before the host's disk is full, as far as was known at the start.
    most_used: u64,
}

/// A block device that has, or is to have, a file system.
pub struct Disk {
    pub block: Rc<dyn BlockDevice>,
    /// What messages call it, such as "the volume 'data'".
    pub name: String,
    /// In bytes.
    pub cache_size: usize,
    pub host_free: Option<u64>,
    /// Nothing outlives the guest, so nothing need be made durable.
    pub is_temporary: bool,
}

impl Disk {
    pub fn find(device: &str, name: String, cache_size: usize, cx: &Context) -> Result<Self, String> {
        let block = cx.machine().blocks.iter().find(|block| block.name() == device);
        let block = block.ok_or_else(|| format!("{name} is not attached"))?.clone();
        Ok(Self { block, name, cache_size, host_free: None, is_temporary: false })
    }

    /// An error is a line for the user.
    pub fn mount(&self, read_only: bool, cx: &mut Context) -> Result<Rc<Ext4>, String> {
        let device = Device::new(self, cx);
        let volume = Volume::mount(device.clone(), read_only, self.cache_size, cx);
        Ok(self.start(volume.map_err(|error| device.explain(error))?, cx))
    }

    /// It doesn't block.
    pub fn format(&self, cx: &Context) -> Result<Rc<Ext4>> {
        let mut new = ext4::NewVolume { uuid: [0; 16], permissions: 0o700, uid: 0, gid: 0 };
        cx.platform().entropy(&mut new.uuid);
        Ok(self.start(Volume::format(Device::new(self, cx), &new, self.cache_size)?, cx))
    }

    fn start(&self, volume: Volume, cx: &Context) -> Rc<Ext4> {
        let ext4::Usage { blocks, free_blocks, .. } = volume.usage();
        let most_used = self.host_free.map_or(blocks, |bytes| blocks.saturating_sub(free_blocks) + bytes / PAGE);
        let (mapped, buffer) = Default::default();
        let filesystem = Rc::new(Ext4 { volume, mapped, buffer, is_temporary: self.is_temporary, most_used });
        let (handle, cached) = (self.block.handle(), filesystem.clone());
        let driver = VolumeDriver { filesystem: filesystem.clone(), handle, commit_at: Cell::new(None) };
        driver::register(Rc::new(driver), cx);
        memory::on_shortage(cx, move |bytes, cx: &Context| cached.shrink(bytes, cx));
        let cached = filesystem.clone();
        memory::report_cache(cx, move |_: &Context| cached.volume.cached_bytes());
        filesystem
    }
}

/// An error is a line for the user.
pub fn mount(wanted: &libos_launch::Mount, cx: &mut Context) -> Result<(), String> {
    let (name, all) = (&wanted.volume, &cx.machine().launch.mounts);
    let first = all.iter().find(|it| it.device == wanted.device).unwrap_or(wanted);
    let mounted = if core::ptr::eq(first, wanted) { mount_first(wanted, cx)? } else { mount_again(wanted, cx) };
    mounted.map_err(|error| {
        format!("can't mount the volume '{name}' on {} ({error:?}); choose a folder", wanted.path.escape_ascii())
    })
}

fn mount_first(wanted: &libos_launch::Mount, cx: &mut Context) -> Result<Result<()>, String> {
    let (name, volumes) = (&wanted.volume, cx.machine().launch.mounts.iter().filter(|it| it.kind == wanted.kind));
    let read_only = volumes.clone().all(|it| it.device != wanted.device || it.read_only);
    let count = volumes.map(|it| &it.device).collect::<BTreeSet<_>>().len();
    let disk = Disk::find(&wanted.device, format!("the volume '{name}'"), memory::cache_limit(cx) / count, cx)?;
    let disk = Disk { host_free: wanted.host_free, ..disk };
    match shared::Seat::take_first(&disk, cx)? {
        Some(seat) => seat.mount(&disk, wanted, read_only, cx),
        None => Ok(fs::mount(&wanted.path, disk.mount(read_only, cx)?, name, wanted.read_only, cx)),
    }
}

/// For a volume that the guest has at another path already.
fn mount_again(wanted: &libos_launch::Mount, cx: &mut Context) -> Result<()> {
    let mut all = fs::tree(cx).root().mount.subtree(cx).into_iter();
    let first = all.find(|it| it.superblock().type_name == TYPE_NAME && *it.superblock().source == *wanted.volume);
    let mount = Mount::new(first.ok_or(Errno::ENODEV)?.root.clone(), flags_of(wanted) | MS_RELATIME, cx);
    attach(&wanted.path, &mount, cx).map(drop)
}

fn flags_of(wanted: &libos_launch::Mount) -> u32 {
    if wanted.read_only { MS_RDONLY } else { 0 }
}

impl From<Timestamp> for Time {
    fn from(Timestamp { seconds, nanoseconds }: Timestamp) -> Self {
        Self { seconds, nanoseconds }
    }
}

impl<'a> From<&NewNode<'a>> for ext4::NewNode<'a> {
    fn from(&NewNode { kind, permissions, uid, gid, device, target }: &NewNode<'a>) -> Self {
        let mode = (kind.mode() | permissions).low_bits::<u16>();
        Self { mode, uid, gid, device: device.low_bits::<u32>(), target }
    }
}

impl TryFrom<ext4::Attributes> for Attributes {
    type Error = Errno;

    fn try_from(it: ext4::Attributes) -> Result<Self> {
        let time = |Time { seconds, nanoseconds }| Timestamp { seconds, nanoseconds };
        Ok(Self {
            kind: Kind::from_mode(it.mode.into()).ok_or(Errno::EIO)?,
            permissions: u32::from(it.mode) & 0o7777,
            links: it.links.into(),
            uid: it.uid,
            gid: it.gid,
            size: checked_size(it.size)?,
            blocks: it.sectors,
            device: it.device.into(),
            accessed: time(it.accessed),
            modified: time(it.modified),
            changed: time(it.changed),
            created: Some(time(it.created)),
        })
    }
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
        Self { directory: number(directory), name }
    }
}

fn is_empty_directory(volume: &ext4::Volume, ino: ext4::Ino) -> bool {
    let mut is_empty = volume.attributes(ino).is_ok_and(|it| Kind::from_mode(it.mode.into()) == Some(Kind::Directory));
    let mut look = |listed: ext4::Listed| {
        is_empty &= matches!(listed.name, b"." | b"..");
        is_empty
    };
    volume.list(ino, 0, &mut look).is_ok() && is_empty
}

/// For `getrusage`, a page counts for the write that covers its first byte.
fn counted(offset: u64, length: usize) -> u64 {
    (offset + length as u64).next_multiple_of(PAGE) - offset.next_multiple_of(PAGE)
}

/// The VFS has no numbers but those that the volume gave it.
fn number(ino: Ino) -> ext4::Ino {
    ino.low_bits()
}

impl Ext4 {
    fn shrink(&self, bytes: usize, cx: &Context) {
        self.mapped.shrink(cx);
        self.volume.shrink(bytes);
    }

    /// Writes nothing if the bytes are scattered, if reading them would fault, or if mapped pages may need them too.
    fn write_in_place(&self, ino: ext4::Ino, offset: u64, from: &Source, cx: &mut Context) -> Result<usize> {
        let length = from.remaining().min(WRITE_STEP);
        if from.next_piece().length < length || self.mapped.has_any_from(ino, offset) {
            return Ok(0);
        }
        // The volume may wait first, and a read-only view of the file may be mapped meanwhile.
        let bytes = || {
            // SAFETY: the volume copies them before it waits, and its cache is on the heap.
            let bytes = (!self.mapped.has_any_from(ino, offset)).then(|| unsafe { from.in_place(length) });
            bytes.flatten().unwrap_or_default()
        };
        Ok(self.volume.blocking(cx).write_some(ino, offset, bytes)?)
    }

    /// Resolving a fault may shrink the volume's cache, or fail, so it can't happen in the middle of a change.
    fn write_through_buffer(&self, ino: ext4::Ino, offset: u64, from: &Source, cx: &mut Context) -> Result<usize> {
        let mut buffer = self.buffer.take();
        buffer.resize(buffer.len().max(from.remaining().min(WRITE_STEP)), 0);
        let count = from.clone().read_until_fault(&mut buffer);
        let written = count.and_then(|count| self.mapped.write(&self.volume, ino, offset, &buffer[..count], cx));
        self.buffer.set(buffer);
        written
    }

    /// While a page is mapped, the cache doesn't have the truth.
    #[inline]
    fn cached_file<'a>(&'a self, ino: Ino, cx: &'a Parallel) -> Option<ext4::CachedFile<'a>> {
        self.volume.cached_file(number(ino), cx).filter(|_| self.mapped.has_none_of(number(ino), cx))
    }

    fn make(&self, name: Option<Name>, node: &NewNode, cx: &mut Context) -> Result<Ino> {
        Ok(self.volume.blocking(cx).create(name.map(Into::into), &node.into())?.into())
    }
}

impl FileSystem for Ext4 {
    fn type_name(&self) -> &'static str {
        TYPE_NAME
    }

    fn usage(&self, _: &mut Context) -> Result<Usage> {
        let ext4::Usage { blocks, free_blocks, inodes, free_inodes } = self.volume.usage();
        let free_blocks = free_blocks.min(self.most_used.saturating_sub(blocks.saturating_sub(free_blocks)));
        Ok(Usage { magic: EXT4_SUPER_MAGIC.into(), blocks, free_blocks, inodes, free_inodes })
    }

    fn root(&self) -> Ino {
        ext4::ROOT.into()
    }

    fn attributes(&self, ino: Ino, cx: &mut Context) -> Result<Attributes> {
        self.volume.blocking(cx).attributes(number(ino))?.try_into()
    }

    fn attributes_in_parallel(&self, ino: Ino, cx: &Parallel) -> Option<Attributes> {
        self.volume.cached_file(number(ino), cx)?.attributes().try_into().ok()
    }

    fn change(&self, ino: Ino, change: &Change, cx: &mut Context) -> Result<()> {
        let Change { permissions, uid, gid, accessed, modified, .. } = *change;
        let permissions = permissions.map(|bits| bits.low_bits::<u16>());
        let change = ext4::Change {
            permissions,
            uid,
            gid,
            accessed: accessed.map(Time::from),
            modified: modified.map(Time::from),
        };
        Ok(self.volume.blocking(cx).set_attributes(number(ino), &change)?)
    }

    fn set_times(&self, ino: Ino, times: Times, cx: &mut Context) -> Result<()> {
        let [accessed, modified, changed] =
            [times.accessed, times.modified, times.changed].map(|it| it.map(Time::from));
        Ok(self.volume.blocking(cx).set_times(
            number(ino),
            &ext4::Change { accessed, modified, ..ext4::Change::default() },
            changed,
        )?)
    }

    fn release(&self, ino: Ino, cx: &Context) {
        self.mapped.forget(number(ino), cx);
        // If it fails, the next mount frees the inode.
        _ = self.volume.release(number(ino));
    }

    fn lookup(&self, name: Name, cx: &mut Context) -> Result<Ino> {
        Ok(self.volume.blocking(cx).lookup(name.into())?.into())
    }

    fn list(
        &self,
        directory: Ino,
        position: u64,
        cx: &mut Context,
        take: &mut dyn FnMut(Listed) -> bool,
    ) -> Result<()> {
        let volume = self.volume.blocking(cx);
        Ok(volume.list(number(directory), position, &mut |ext4::Listed { name, ino, kind, next }| {
            // Programs such as PostgreSQL's `initdb` refuse a folder that isn't empty.
            directory == self.root() && name == b"lost+found" && is_empty_directory(volume, ino)
                || take(Listed { name, ino: ino.into(), kind: Kind::from_mode(u32::from(kind) << 12), next })
        })?)
    }

    fn read_link(&self, ino: Ino, cx: &mut Context) -> Result<Vec<u8>> {
        Ok(self.volume.blocking(cx).read_link(number(ino))?)
    }

    fn create(&self, name: Name, node: &NewNode, cx: &mut Context) -> Result<Ino> {
        self.make(Some(name), node, cx)
    }

    fn create_unnamed(&self, node: &NewNode, cx: &mut Context) -> Result<Ino> {
        self.make(None, node, cx)
    }

    fn link(&self, name: Name, ino: Ino, cx: &mut Context) -> Result<()> {
        Ok(self.volume.blocking(cx).link(name.into(), number(ino))?)
    }

    fn remove(&self, name: Name, cx: &mut Context) -> Result<()> {
        Ok(self.volume.blocking(cx).remove(name.into())?)
    }

    fn rename(&self, from: Name, to: Name, cx: &mut Context) -> Result<()> {
        Ok(self.volume.blocking(cx).rename(from.into(), to.into())?)
    }

    fn exchange(&self, first: Name, second: Name, cx: &mut Context) -> Result<()> {
        Ok(self.volume.blocking(cx).exchange(first.into(), second.into())?)
    }

    fn read(&self, ino: Ino, offset: u64, to: &mut Sink, cx: &mut Context) -> Result<usize> {
        in_steps(to.remaining(), |done| to.write(self.lend(ino, offset + done as u64, to.remaining(), cx)?.bytes()))
    }

    fn lend(&self, ino: Ino, offset: u64, mut length: usize, cx: &mut Context) -> Result<Loan> {
        match self.mapped.next(number(ino), offset / PAGE, cx) {
            Some((index, page)) if index == offset / PAGE => {
                let left = to_usize(self.volume.blocking(cx).attributes(number(ino))?.size.saturating_sub(offset));
                let start = to_usize(offset) % PAGE_SIZE;
                return Ok(Loan::Page(page, start..start + length.min(left).min(PAGE_SIZE - start)));
            }
            Some((index, _)) => length = length.min(to_usize(index * PAGE - offset)),
            None => {}
        }
        let ext4::Loan { buffer, range } = self.volume.blocking(cx).read(number(ino), offset, length)?;
        Ok(Loan::Cache(buffer, range))
    }

    fn write(&self, ino: Ino, offset: u64, from: &mut Source, cx: &mut Context) -> Result<usize> {
        let written = in_steps(from.remaining(), |done| {
            let (ino, offset) = (number(ino), offset + done as u64);
            let written = match self.write_in_place(ino, offset, from, cx)? {
                0 => self.write_through_buffer(ino, offset, from, cx)?,
                written => written,
            };
            from.skip(written);
            Ok(written)
        });
        crate::sched::usage::count_written(counted(offset, written.unwrap_or(0)), cx);
        kernel_lock::seat(cx).into_iter().for_each(|seat| self.volume.expect_writer(seat));
        written
    }

    fn read_in_parallel(&self, ino: Ino, offset: u64, to: &mut Sink, cx: &Parallel) -> Option<usize> {
        let file = self.cached_file(ino, cx).filter(|file| !file.is_reading_ahead(offset))?;
        parallel::in_steps(to.remaining(), |done| to.write(file.bytes(offset + done as u64)?).ok())
    }

    fn write_in_parallel(&self, ino: Ino, offset: u64, from: &mut Source, cx: &Parallel) -> Option<()> {
        let (file, length) = (self.cached_file(ino, cx)?, from.remaining());
        // SAFETY: the VFS runs one write at a time in a file, and a seat has one occupant.
        let is_done = unsafe { file.overwrite(offset, length, cx.seat(), |part| _ = from.read(part)) };
        is_done.then(|| cx.count(|tally| tally.for_disks += counted(offset, length)))
    }

    fn truncate(&self, ino: Ino, size: u64, cx: &mut Context) -> Result<()> {
        let kept = size.min(self.volume.blocking(cx).attributes(number(ino))?.size);
        self.volume.blocking(cx).truncate(number(ino), size)?;
        self.mapped.zero(number(ino), kept..i64::MAX as u64, cx);
        Ok(())
    }

    fn allocate(&self, ino: Ino, offset: u64, length: u64, how: Allocation, cx: &mut Context) -> Result<()> {
        match how {
            Allocation::Reserve => self.volume.blocking(cx).reserve(number(ino), offset, length)?,
            Allocation::PunchHole => {
                self.volume.blocking(cx).punch(number(ino), offset, length)?;
                self.mapped.zero(number(ino), offset..offset.saturating_add(length), cx);
            }
        }
        Ok(())
    }

    fn next_data(&self, ino: Ino, offset: u64, cx: &mut Context) -> Result<Option<u64>> {
        self.mapped.save(&self.volume, number(ino), WHOLE_FILE, cx)?;
        Ok(self.volume.blocking(cx).seek(number(ino), offset, true)?)
    }

    fn next_hole(&self, ino: Ino, offset: u64, cx: &mut Context) -> Result<u64> {
        self.mapped.save(&self.volume, number(ino), WHOLE_FILE, cx)?;
        self.volume
            .blocking(cx)
            .seek(number(ino), offset, false)?
            .map_or_else(|| Ok(self.attributes(ino, cx)?.size), Ok)
    }

    fn sync(&self, ino: Option<Ino>, data_only: bool, cx: &mut Context) -> Result<()> {
        match ino {
            Some(ino) => self.mapped.save(&self.volume, number(ino), WHOLE_FILE, cx)?,
            None => self.mapped.save_all(&self.volume, cx)?,
        }
        if self.is_temporary { Ok(()) } else { Ok(self.volume.blocking(cx).sync(data_only)?) }
    }

    fn share(&self, ino: Ino, pages: Range<u64>, cx: &mut Context) -> Result<Vec<Page>> {
        self.mapped.share(&self.volume, number(ino), pages, cx)
    }

    fn expect_stores(&self, ino: Ino, pages: Range<u64>, cx: &Context) -> Result<()> {
        self.mapped.expect_stores(&self.volume, number(ino), pages, cx);
        Ok(())
    }

    fn mark_written(&self, ino: Ino, pages: Range<u64>, cx: &mut Context) -> Result<()> {
        self.mapped.save(&self.volume, number(ino), pages, cx)
    }

    fn extended(&self, ino: Ino, cx: &mut Context) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let (volume, mut all) = (self.volume.blocking(cx), Vec::new());
        for name in volume.list_extended(number(ino))? {
            if let Some(value) = ExtendedName::new(&name).map(|name| volume.extended(number(ino), name)).transpose()? {
                all.push((name, value));
            }
        }
        Ok(all)
    }

    fn set_extended(&self, ino: Ino, name: &[u8], value: Option<&[u8]>, cx: &mut Context) -> Result<()> {
        let (volume, name) = (self.volume.blocking(cx), ExtendedName::new(name).ok_or(Errno::EOPNOTSUPP)?);
        Ok(match value {
            Some(value) => volume.set_extended(number(ino), name, value),
            None => volume.remove_extended(number(ino), name),
        }?)
    }
}

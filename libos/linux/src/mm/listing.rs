//! What others may ask about an address space.

use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::ops::Range;

use super::area::{Area, Content};
use super::shootdown::holders;
use super::{AddressSpace, Context, EVERYTHING, Traits};
use crate::fs::file::{OpenFile, Sharing};
use crate::fs::inode::Inode;
use crate::memory::user::UserPtr;
use crate::memory::{PAGE, PAGE_SIZE};
use crate::platform::convert::to_usize;
use crate::{Errno, Result, memory};

/// A line of `/proc/self/maps`.
pub struct Mapping {
    pub range: Range<u64>,
    /// `PROT_*`
    pub rights: u32,
    pub shared: bool,
    /// The file, and the offset in it.
    pub file: Option<(Rc<OpenFile>, u64)>,
    /// `[stack]`, `[heap]` or nothing.
    pub label: &'static str,
    pub traits: Traits,
    pub resident: Resident,
}

/// How many bytes of a mapping count against `--mem`, of each kind.
#[derive(Clone, Copy, Default)]
pub struct Resident {
    /// Private memory, and the part of it that other processes have too, since a fork.
    pub anonymous: u64,
    pub copy_on_write: u64,
    /// The pages and unchanged copies of files on a disk.
    pub file: u64,
    /// Anonymous shared memory, and the pages of files in memory.
    pub shmem: u64,
    /// All of these, with each copy-on-write page divided by its users.
    pub proportional: u64,
}

impl Resident {
    fn of(area: &Area) -> Self {
        let (length, mut kinds) = (area.resident_bytes(), Self::default());
        match area.content {
            Content::Copy => kinds.file = length,
            _ if area.has_private_pages() => kinds.anonymous = length,
            _ if area.inode().is_some_and(|inode| !inode.filesystem().is_in_memory()) => kinds.file = length,
            _ => kinds.shmem = length,
        }
        kinds.copy_on_write = area.cow.as_ref().map_or(0, |cow| length - cow.bytes_with(1, &area.range));
        kinds.proportional = area.cow.as_ref().map_or(length, |cow| cow.proportional_bytes(&area.range));
        kinds
    }

    pub fn total(&self) -> u64 {
        self.anonymous + self.file + self.shmem
    }
}

impl core::iter::Sum for Resident {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            anonymous: sum.anonymous + part.anonymous,
            copy_on_write: sum.copy_on_write + part.copy_on_write,
            file: sum.file + part.file,
            shmem: sum.shmem + part.shmem,
            proportional: sum.proportional + part.proportional,
        })
    }
}

/// What the guest's memory is used for, in bytes.
pub struct Use {
    pub total: u64,
    pub free: u64,
    /// Private memory.
    pub anonymous: u64,
    /// Shared memory, files in memory and pipes.
    pub shmem: u64,
    /// The caches of disks.
    pub cache: u64,
    /// The rest of our heap.
    pub kernel: u64,
}

pub fn memory_use(cx: &Context) -> Use {
    let [total, used, charged, cache] =
        [memory::limit(cx), memory::used(cx), memory::charged(cx), memory::cached(cx)].map(|bytes| bytes as u64);
    let anonymous = cx.mm().totals.private();
    let kernel = (used - charged).saturating_sub(cache);
    Use { total, free: total.saturating_sub(used), anonymous, shmem: charged - anonymous, cache, kernel }
}

/// What any process has mapped of the file, in the order of the starts.
fn offsets_on_host(inode: &Inode, cx: &Context) -> Vec<Range<u64>> {
    let areas = holders(cx).flat_map(|holder| holder.areas_of(inode, cx, Area::is_on_host));
    let mut offsets: Vec<_> = areas.map(|area| area.offsets()).collect();
    offsets.sort_unstable_by_key(|it| it.start);
    offsets
}

impl AddressSpace {
    /// What every shared mapping of the byte at this address has in common: a number for its file and the offset there,
    /// or 0 and its offset in the shared memory. `None` if it is private.
    pub fn shared_place(&self, address: u64, cx: &mut Context) -> Result<Option<(usize, u64)>> {
        self.fetch_for_call(&(address..address.saturating_add(1)), super::Access::Read, cx);
        let areas = self.areas.read(cx);
        let area = areas.at(address).ok_or(Errno::EFAULT)?;
        let within = address - area.range.start;
        Ok(match (area.inode(), &area.content) {
            _ if area.sharing == Sharing::Private => None,
            (Some(inode), _) => Some((Rc::as_ptr(inode).addr(), area.offsets().start + within)),
            (_, Content::Pages { pages, .. }) => Some((0, pages[(within / PAGE) as usize].offset() + within % PAGE)),
            _ => None,
        })
    }

    /// The fetched part of the mapping around the address, and its rights, if it is a private one of a file's bytes.
    pub fn file_mapping(&self, address: u64, cx: &Context) -> Option<(Range<u64>, u32)> {
        let areas = self.areas.read(cx);
        let area =
            areas.at(address).filter(|it| it.file.is_some() && it.sharing == Sharing::Private && it.is_on_host())?;
        Some((area.range.clone(), area.rights))
    }

    /// Whether the process has a page at the address.
    pub fn is_resident(&self, address: u64, cx: &Context) -> bool {
        self.areas.read(cx).at(address).is_some_and(Area::is_resident)
    }

    /// `mincore`: for each page, whether it could be used without waiting for a disk, and isn't yet to be made.
    pub fn write_residency(&self, range: &Range<u64>, vector: UserPtr, cx: &mut Context) -> Result<()> {
        self.ensure_mapped(range, cx)?;
        for area in self.parts(range) {
            let inode = area.inode().filter(|_| !area.is_on_host());
            let mut elsewhere =
                inode.map(|inode| offsets_on_host(inode, cx)).unwrap_or_default().into_iter().peekable();
            for from_start in (0..area.len()).step_by(PAGE_SIZE) {
                let is_resident = inode.map_or(area.is_resident(), |inode| {
                    let offset = area.offsets().start + from_start;
                    while elsewhere.next_if(|it| it.end <= offset).is_some() {}
                    elsewhere.peek().is_some_and(|it| it.start <= offset) || inode.has_in_memory(offset, cx)
                });
                vector
                    .at(to_usize((area.range.start + from_start - range.start) / PAGE))
                    .write(is_resident.into(), cx)?;
            }
        }
        Ok(())
    }

    /// Those of the mapping at the address, if it is a private one.
    pub fn private_rights(&self, address: u64, cx: &Context) -> Option<u32> {
        self.areas.read(cx).at(address).filter(|area| area.sharing == Sharing::Private).map(|area| area.rights)
    }

    /// The file that is mapped at the address, and the offset in it.
    pub fn file_at(&self, address: u64, cx: &Context) -> Option<(Rc<OpenFile>, u64)> {
        let areas = self.areas.read(cx);
        let area = areas.at(address)?;
        area.file.clone().map(|(file, offset)| (file, offset + (address - area.range.start)))
    }

    /// An address for a message: as a file and an offset, if it has them.
    pub fn describe(&self, address: u64, cx: &Context) -> String {
        match self.file_at(address, cx) {
            Some((file, offset)) => format!("{}, offset {offset:#x}", file.file.name(cx).escape_ascii()),
            None => format!("address {address:#x}"),
        }
    }

    /// Whether all that is mapped in `range` is anonymous and private.
    pub fn is_anonymous(&self, range: &Range<u64>, cx: &Context) -> bool {
        self.areas.read(cx).overlapping(range).all(|it| it.file.is_none() && it.sharing == Sharing::Private)
    }

    pub fn mappings(&self, cx: &Context) -> Vec<Mapping> {
        let areas = self.areas.read(cx);
        let areas: Vec<&Area> = areas.overlapping(&EVERYTHING).collect();
        // What has been touched of a mapping, and what hasn't, is one line.
        let is_one = |a: &&Area, b: &&Area| a.is_one_with(b) && (a.file.is_some() || a.sharing == Sharing::Private);
        let line = |parts: &[&Area]| {
            let Area { ref range, rights, sharing, ref file, label, traits, .. } = *parts[0];
            let (range, shared) = (range.start..parts[parts.len() - 1].range.end, sharing != Sharing::Private);
            Mapping {
                range,
                rights,
                shared,
                file: file.clone(),
                label,
                traits,
                resident: parts.iter().map(|area| Resident::of(area)).sum(),
            }
        };
        areas.chunk_by(is_one).map(line).collect()
    }
}

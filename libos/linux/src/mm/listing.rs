//! What others may ask about an address space.

use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::ops::Range;

use super::area::{Area, Content};
use super::{AddressSpace, Context, EVERYTHING, Traits};
use crate::fs::file::{OpenFile, Sharing};
use crate::memory::PAGE;
use crate::{Errno, Result};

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
    /// How many of its bytes count against `--mem`.
    pub charged: u64,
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

    /// Whether the page could be used without waiting for a disk, and isn't yet to be made.
    pub fn is_resident(&self, address: u64, cx: &mut Context) -> bool {
        let Some(area) = self.parts(&(address..address + PAGE)).next() else { return false };
        area.is_on_host() || area.inode().is_some_and(|inode| inode.has_in_memory(area.offsets().start, cx))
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
        let charged = |area: &&Area| if let Content::Pages { .. } = area.content { area.len() } else { area.charged() };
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
                charged: parts.iter().map(charged).sum(),
            }
        };
        areas.chunk_by(is_one).map(line).collect()
    }
}

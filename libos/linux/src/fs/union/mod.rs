//! The root: the image, and over it a writable layer on a disk.
//!
//! The layer knows the image's files by their inode numbers, and not by their paths. A file that changes gets a copy
//! under its number, so its hard links, descriptors and mappings all follow, and the folders above it need no copies.
//! A folder's copy holds only the names that differ. Moving a file or a folder of the image moves a reference to its
//! number, and copies no data.
//!
//! The state in memory changes inside the transaction that changes the disk, as other threads may run once that ends.

mod changes;
mod copy_up;
mod layer;
mod listing;
mod placeholders;
#[cfg(test)]
pub(super) mod tests;

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::Cell;
use core::ops::Range;

use libos_ext4 as ext4;
use linux_raw_sys::general::OVERLAYFS_SUPER_MAGIC;

use self::layer::{Layer, Tag};
use self::placeholders::{Placeholder, Placeholders};
use super::Context;
use crate::Result;
use crate::fs::attributes::{Attributes, Change, Kind, Times, Usage};
use crate::fs::filesystem::{Allocation, FileSystem, Ino, Listed, Loan, Name, NewNode, Origin};
use crate::fs::image::{self, ImageFs};
use crate::memory::Page;
use crate::memory::user::{Sink, Source};
use crate::platform::convert::Integer;
use crate::sched::wait::Mutex;
use crate::sched::{Lock, Parallel, order};

/// The image's files keep their numbers. The placeholders' come next, and then those of the files made in the layer.
const FIRST_PLACEHOLDER: Ino = image::LAST_INO + 1;
const FIRST_NEW: Ino = 2 * FIRST_PLACEHOLDER;

pub struct Union {
    image: ImageFs,
    placeholders: Placeholders,
    layer: Layer,
    /// While it is set, what is made is a placeholder.
    is_booting: Cell<bool>,
    /// The inode in the layer of each file of the image, and each placeholder, that has one.
    copies: Lock<BTreeMap<Ino, ext4::Ino>>,
    /// The other way round, for placeholders: they keep their numbers until the guest ends.
    saved_placeholders: Lock<BTreeMap<ext4::Ino, Ino>>,
    /// The files of those two kinds that have lost their last name, and are still in use.
    unlinked: Lock<BTreeSet<Ino>>,
    /// Held while a file's contents are copied up.
    copying: Mutex<(), { order::COPY_UP }>,
}

fn is_of_image(ino: Ino) -> bool {
    ino < FIRST_PLACEHOLDER
}

impl Union {
    /// Without a layer, only placeholders can be made. An error is a line for the user.
    pub fn of_launch(image: ImageFs, cx: &mut Context) -> Result<Self, String> {
        Self::new(image, Layer::of_launch(image, cx)?, cx)
    }

    fn new(image: ImageFs, layer: Layer, cx: &mut Context) -> Result<Self, String> {
        let copies = layer
            .copies(cx)
            .map_err(|error| format!("can't read the writable layer ({error:?}); run e2fsck -f on it"))?;
        Ok(Self {
            image,
            placeholders: Placeholders::new(cx),
            layer,
            is_booting: Cell::new(true),
            copies: Lock::new(copies),
            saved_placeholders: Lock::default(),
            unlinked: Lock::default(),
            copying: Mutex::default(),
        })
    }

    #[inline]
    fn in_layer(&self, ino: Ino) -> Option<ext4::Ino> {
        match ino.checked_sub(FIRST_NEW) {
            Some(number) => Some(number.low_bits()),
            None => self.copies.inspect(move |copies| copies.get(&ino).copied()),
        }
    }

    #[inline]
    fn peek_in_layer(&self, ino: Ino, cx: &Parallel) -> Option<ext4::Ino> {
        ino.checked_sub(FIRST_NEW).map(Integer::low_bits).or_else(|| self.copies.peek(cx).get(&ino).copied())
    }

    fn is_unlinked(&self, ino: Ino) -> bool {
        self.unlinked.inspect(move |unlinked| unlinked.contains(&ino))
    }

    fn is_unsaved(&self, placeholder: &Placeholder) -> bool {
        self.in_layer(placeholder.ino).is_none()
    }

    fn has_image_data(&self, ino: Ino, copy: ext4::Ino) -> Result<bool> {
        Ok(is_of_image(ino) && Tag::from(self.layer.ext4()?.volume.attributes(copy)?.tag).has_image_data)
    }

    /// Where a file is that the layer doesn't have.
    fn below(&self, ino: Ino) -> (&dyn FileSystem, Ino) {
        if is_of_image(ino) { (&self.image, ino) } else { (&self.placeholders.nodes, ino - FIRST_PLACEHOLDER) }
    }

    /// Where the file's attributes are.
    fn home(&self, ino: Ino) -> Result<(&dyn FileSystem, Ino)> {
        self.in_layer(ino).map_or(Ok(self.below(ino)), |copy| Ok((self.layer.ext4()?, copy.into())))
    }

    /// Where its contents are.
    #[inline]
    fn contents(&self, ino: Ino) -> Result<(&dyn FileSystem, Ino)> {
        match self.in_layer(ino) {
            Some(copy) if !self.has_image_data(ino, copy)? => Ok((self.layer.ext4()?, copy.into())),
            _ => Ok(self.below(ino)),
        }
    }

    /// [`Self::contents`] for the shared mode.
    #[inline]
    fn peek_contents(&self, ino: Ino, cx: &Parallel) -> Option<(&dyn FileSystem, Ino)> {
        let ext4 = self.layer.ext4().ok();
        if let Some(number) = ino.checked_sub(FIRST_NEW) {
            return Some((ext4?, number));
        }
        match self.copies.peek(cx).get(&ino) {
            _ if !is_of_image(ino) => None,
            Some(&copy) if !Tag::from(ext4?.volume.cached_file(copy, cx)?.attributes().tag).has_image_data => {
                Some((ext4?, copy.into()))
            }
            _ => Some(self.below(ino)),
        }
    }

    /// Where its attributes can be changed.
    fn for_change(&self, ino: Ino, cx: &mut Context) -> Result<(&dyn FileSystem, Ino)> {
        if !(self.is_booting.get() && self.origin(ino) == Origin::Boot) {
            self.copy_up(ino, cx)?;
        }
        self.home(ino)
    }

    fn attributes_of_copy(&self, ino: Ino, stored: ext4::Attributes) -> Result<Attributes> {
        let mut attributes = Attributes { links: Tag::links(&stored), ..stored.try_into()? };
        if is_of_image(ino) {
            let original = self.image.attributes_of(ino)?;
            attributes.created = original.created;
            if Tag::from(stored.tag).has_image_data {
                (attributes.size, attributes.blocks) = (original.size, original.blocks);
            }
        }
        Ok(attributes)
    }
}

impl FileSystem for Union {
    fn type_name(&self) -> &'static str {
        "overlay"
    }

    fn usage(&self, cx: &mut Context) -> Result<Usage> {
        let usage = self.layer.usage(cx)?.unwrap_or_else(|| self.image.totals());
        Ok(Usage { magic: OVERLAYFS_SUPER_MAGIC.into(), ..usage })
    }

    fn root(&self) -> Ino {
        self.image.root()
    }

    fn finish_boot(&self) {
        self.is_booting.set(false);
    }

    fn origin(&self, ino: Ino) -> Origin {
        match self.in_layer(ino) {
            Some(_) => Origin::Written,
            None if is_of_image(ino) => Origin::Image,
            None => Origin::Boot,
        }
    }

    fn attributes(&self, ino: Ino, cx: &mut Context) -> Result<Attributes> {
        let mut attributes = match self.in_layer(ino) {
            Some(copy) => self.attributes_of_copy(ino, self.layer.ext4()?.volume.attributes(copy)?)?,
            None => {
                let (filesystem, ino) = self.below(ino);
                filesystem.attributes(ino, cx)?
            }
        };
        if self.is_unlinked(ino) {
            attributes.links = 0;
        } else if attributes.kind == Kind::Directory {
            for it in self.placeholders.within(ino).iter().filter(|it| self.is_unsaved(it)) {
                attributes.links = attributes.links.saturating_add((it.kind == Kind::Directory).into());
            }
        }
        Ok(attributes)
    }

    fn attributes_in_parallel(&self, ino: Ino, cx: &Parallel) -> Option<Attributes> {
        let mut attributes = match self.peek_in_layer(ino, cx) {
            Some(copy) => {
                self.attributes_of_copy(ino, self.layer.ext4().ok()?.volume.cached_file(copy, cx)?.attributes()).ok()?
            }
            None => {
                let (filesystem, ino) = self.below(ino);
                filesystem.attributes_in_parallel(ino, cx)?
            }
        };
        if self.unlinked.peek(cx).contains(&ino) {
            attributes.links = 0;
        } else if attributes.kind == Kind::Directory {
            for it in self.placeholders.peek_within(ino, cx).filter(|it| self.peek_in_layer(it.ino, cx).is_none()) {
                attributes.links = attributes.links.saturating_add((it.kind == Kind::Directory).into());
            }
        }
        Some(attributes)
    }

    fn change(&self, ino: Ino, change: &Change, cx: &mut Context) -> Result<()> {
        self.for_change(ino, cx).and_then(|(filesystem, ino)| filesystem.change(ino, change, cx))
    }

    fn set_times(&self, ino: Ino, times: Times, cx: &mut Context) -> Result<()> {
        // As on overlayfs, a read doesn't copy a file up.
        let home = if times.modified.is_some() { self.for_change(ino, cx) } else { self.home(ino) };
        home.and_then(|(filesystem, ino)| filesystem.set_times(ino, times, cx))
    }

    fn release(&self, ino: Ino, cx: &Context) {
        let (copy, is_gone) = (self.in_layer(ino), self.unlinked.write(cx).remove(&ino));
        let Some((copy, ext4)) = copy.zip(self.layer.ext4().ok()) else { return };
        ext4.release(copy.into(), cx);
        if is_gone && is_of_image(ino) {
            self.copies.write(cx).remove(&ino);
        } else if is_gone {
            // It stays among the copies, so that it doesn't show again.
            self.saved_placeholders.write(cx).remove(&copy);
        }
    }

    fn lookup(&self, name: Name, cx: &mut Context) -> Result<Ino> {
        self.find(name, cx)
    }

    fn is_sure_to_lack(&self, name: Name, cx: &Parallel) -> bool {
        self.peek_in_layer(name.directory, cx).is_none()
            && self.placeholders.peek_within(name.directory, cx).all(|it| *it.name != *name.name)
            && self.in_image(name) == Ok(None)
    }

    fn list(&self, ino: Ino, position: u64, cx: &mut Context, take: &mut dyn FnMut(Listed) -> bool) -> Result<()> {
        self.entries(ino, position, cx, take)
    }

    fn read_link(&self, ino: Ino, cx: &mut Context) -> Result<Vec<u8>> {
        self.home(ino).and_then(|(filesystem, ino)| filesystem.read_link(ino, cx))
    }

    fn create(&self, name: Name, node: &NewNode, cx: &mut Context) -> Result<Ino> {
        if self.is_booting.get() { self.placeholders.add(name, node, cx) } else { self.create_name(name, node, cx) }
    }

    fn create_unnamed(&self, node: &NewNode, cx: &mut Context) -> Result<Ino> {
        Ok(FIRST_NEW + self.layer.for_writing(cx)?.create_unnamed(node, cx)?)
    }

    fn link(&self, name: Name, ino: Ino, cx: &mut Context) -> Result<()> {
        self.add_name(name, ino, cx)
    }

    fn remove(&self, name: Name, cx: &mut Context) -> Result<()> {
        self.remove_name(name, cx)
    }

    fn rename(&self, from: Name, to: Name, cx: &mut Context) -> Result<()> {
        self.move_name(from, to, cx)
    }

    fn exchange(&self, first: Name, second: Name, cx: &mut Context) -> Result<()> {
        self.exchange_names(first, second, cx)
    }

    fn read(&self, ino: Ino, offset: u64, to: &mut Sink, cx: &mut Context) -> Result<usize> {
        self.contents(ino).and_then(|(filesystem, ino)| filesystem.read(ino, offset, to, cx))
    }

    fn lend(&self, ino: Ino, offset: u64, length: usize, cx: &mut Context) -> Result<Loan> {
        self.contents(ino).and_then(|(filesystem, ino)| filesystem.lend(ino, offset, length, cx))
    }

    fn write(&self, ino: Ino, offset: u64, from: &mut Source, cx: &mut Context) -> Result<usize> {
        self.for_writing(ino, cx).and_then(|(ext4, ino)| ext4.write(ino, offset, from, cx))
    }

    fn read_in_parallel(&self, ino: Ino, offset: u64, to: &mut Sink, cx: &Parallel) -> Option<usize> {
        self.peek_contents(ino, cx).and_then(|(filesystem, ino)| filesystem.read_in_parallel(ino, offset, to, cx))
    }

    fn write_in_parallel(&self, ino: Ino, offset: u64, from: &mut Source, cx: &Parallel) -> Option<()> {
        let (filesystem, ino) = self.peek_contents(ino, cx)?;
        filesystem.write_in_parallel(ino, offset, from, cx)
    }

    fn truncate(&self, ino: Ino, size: u64, cx: &mut Context) -> Result<()> {
        match self.copy_up(ino, cx)? {
            copy if self.has_image_data(ino, copy)? => self.copy_data(ino, copy, Some(size), cx),
            copy => self.layer.ext4()?.truncate(copy.into(), size, cx),
        }
    }

    fn allocate(&self, ino: Ino, offset: u64, length: u64, how: Allocation, cx: &mut Context) -> Result<()> {
        self.for_writing(ino, cx).and_then(|(ext4, ino)| ext4.allocate(ino, offset, length, how, cx))
    }

    fn next_data(&self, ino: Ino, offset: u64, cx: &mut Context) -> Result<Option<u64>> {
        self.contents(ino).and_then(|(filesystem, ino)| filesystem.next_data(ino, offset, cx))
    }

    fn next_hole(&self, ino: Ino, offset: u64, cx: &mut Context) -> Result<u64> {
        self.contents(ino).and_then(|(filesystem, ino)| filesystem.next_hole(ino, offset, cx))
    }

    fn sync(&self, ino: Option<Ino>, data_only: bool, cx: &mut Context) -> Result<()> {
        // A name that leads to the file may be in the layer, though the file isn't.
        let Ok(ext4) = self.layer.ext4() else { return Ok(()) };
        ext4.sync(ino.map(|ino| self.in_layer(ino).unwrap_or(ext4::ROOT).into()), data_only, cx)
    }

    fn image_offset(&self, ino: Ino, cx: &Context) -> Option<u64> {
        self.contents(ino).ok().and_then(|(filesystem, ino)| filesystem.image_offset(ino, cx))
    }

    fn share(&self, ino: Ino, pages: Range<u64>, cx: &mut Context) -> Result<Vec<Page>> {
        if !self.layer.is_writable() {
            return self.contents(ino).and_then(|(filesystem, ino)| filesystem.share(ino, pages, cx));
        }
        self.for_writing(ino, cx).and_then(|(ext4, ino)| ext4.share(ino, pages, cx))
    }

    fn expect_stores(&self, ino: Ino, pages: Range<u64>, cx: &Context) -> Result<()> {
        self.contents(ino).and_then(|(filesystem, ino)| filesystem.expect_stores(ino, pages, cx))
    }

    fn mark_written(&self, ino: Ino, pages: Range<u64>, cx: &mut Context) -> Result<()> {
        self.contents(ino).and_then(|(filesystem, ino)| filesystem.mark_written(ino, pages, cx))
    }

    fn extended(&self, ino: Ino, cx: &mut Context) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        self.home(ino).and_then(|(filesystem, ino)| filesystem.extended(ino, cx))
    }

    fn set_extended(&self, ino: Ino, name: &[u8], value: Option<&[u8]>, cx: &mut Context) -> Result<()> {
        self.for_change(ino, cx).and_then(|(filesystem, ino)| filesystem.set_extended(ino, name, value, cx))
    }
}

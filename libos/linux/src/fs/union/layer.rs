//! The writable layer's disk, and what its files mean. `docs/formats.md` describes the format.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::rc::Rc;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::cell::OnceCell;

use libos_ext4::{self as ext4, ROOT, Transaction};
use linux_raw_sys::general::{S_IFDIR, S_IFLNK};

use crate::fs::Context;
use crate::fs::attributes::Usage;
use crate::fs::filesystem::{FileSystem, Ino};
use crate::fs::image::{ImageFs, LAST_INO};
use crate::fs::volume::{Disk, Ext4};
use crate::memory::{self, PAGE, PAGE_SIZE};
use crate::platform::convert::Integer;
use crate::{Errno, Result};

const VERSION: u32 = 1;
/// A symbolic link whose text is the version, and what tells the image from others.
const FORMAT: ext4::Name = ext4::Name { directory: ROOT, name: b"format" };
/// Copies are spread over folders, because one of ext4's holds at most 65,000 others.
const COPIES_PER_FOLDER: Ino = 1 << 15;
/// The host caches the layer's file too, so a larger cache would hold most of it twice.
const LARGEST_CACHE: usize = 64 << 20;

pub struct Layer {
    /// Without one, nothing can be changed.
    disk: Option<Disk>,
    /// From when the disk has a file system.
    ext4: OnceCell<Rc<Ext4>>,
    format: String,
}

/// What the layer notes in an inode. A new one's is the default.
#[derive(Clone, Copy, Default)]
pub struct Tag {
    /// Its contents are still the image's, and whatever blocks it has mean nothing.
    pub has_image_data: bool,
    /// How many more links it has than ext4 counts: those in the image, and those that references stand for.
    pub more_links: i32,
}

impl From<u32> for Tag {
    fn from(bits: u32) -> Self {
        Self { has_image_data: bits & 1 != 0, more_links: bits.cast_signed() >> 1 }
    }
}

impl From<Tag> for u32 {
    fn from(tag: Tag) -> Self {
        tag.more_links.cast_unsigned() << 1 | Self::from(tag.has_image_data)
    }
}

impl Tag {
    pub fn links(attributes: &ext4::Attributes) -> u32 {
        u32::from(attributes.links).saturating_add_signed(Self::from(attributes.tag).more_links)
    }

    pub fn change(steps: &mut Transaction, ino: ext4::Ino, change: impl FnOnce(&mut Self)) -> ext4::Result<()> {
        let mut tag = Self::from(steps.attributes(ino)?.tag);
        change(&mut tag);
        steps.set_tag(ino, tag.into())
    }
}

/// A name in the layer that isn't a file of its own. It is the character device 0:0, as overlayfs's whiteouts are.
#[derive(Clone, Copy)]
pub enum Marker {
    /// It hides the image's file of that name.
    Whiteout,
    /// It is a name of this file of the image, whose number it has as its owner.
    Reference(Ino),
}

impl Marker {
    pub fn of(attributes: &ext4::Attributes) -> Option<Self> {
        let marker = if attributes.uid == 0 { Self::Whiteout } else { Self::Reference(attributes.uid.into()) };
        attributes.is_whiteout().then_some(marker)
    }

    pub fn node(self) -> ext4::NewNode<'static> {
        let uid = if let Self::Reference(ino) = self { ino.low_bits() } else { 0 };
        ext4::NewNode { uid, ..ext4::NewNode::WHITEOUT }
    }
}

impl Layer {
    /// An error is a line for the user.
    pub fn of_launch(image: ImageFs, cx: &mut Context) -> Result<Self, String> {
        let wanted = &cx.machine().launch.layer;
        let &Some(libos_launch::Layer { ref device, image: ref id, is_blank, is_temporary, host_free }) = wanted else {
            return Ok(Self::blank(None, image, ""));
        };
        let disk = Disk::find(device, "the writable layer".into(), LARGEST_CACHE.min(memory::limit(cx) / 4), cx)?;
        let disk = Disk { host_free, is_temporary, ..disk };
        if is_blank { Ok(Self::blank(Some(disk), image, id)) } else { Self::open(disk, image, id, cx) }
    }

    /// It makes no request to the disk before the first change. `id` is the image's.
    pub fn blank(disk: Option<Disk>, image: ImageFs, id: &str) -> Self {
        let Usage { inodes, blocks, .. } = image.totals();
        Self { disk, ext4: OnceCell::new(), format: format!("{VERSION} {inodes} {blocks} {id:.32}") }
    }

    /// An error is a line for the user.
    pub fn open(disk: Disk, image: ImageFs, id: &str, cx: &mut Context) -> Result<Self, String> {
        // A power cut may have come before the format reached the disk.
        let mut first_block = alloc::vec![0; PAGE_SIZE];
        let is_blank = disk.block.read(0, &mut first_block).is_ok() && first_block.iter().all(|byte| *byte == 0);
        let ext4 = (!is_blank).then(|| disk.mount(false, cx)).transpose()?;
        let layer = Self::blank(Some(disk), image, id);
        let Some(ext4) = ext4 else { return Ok(layer) };
        layer.check_format(ext4.volume.blocking(cx))?;
        Ok(Self { ext4: ext4.into(), ..layer })
    }

    pub fn is_writable(&self) -> bool {
        self.disk.is_some()
    }

    fn check_format(&self, volume: &ext4::Volume) -> Result<(), String> {
        let found = match volume.lookup(FORMAT) {
            // It comes with the first copy.
            Err(ext4::Error::NotFound) => return Ok(()),
            found => found.and_then(|ino| volume.read_link(ino)).unwrap_or_default(),
        };
        let version = found.split(|byte| *byte == b' ').next().unwrap_or_default();
        if found == self.format.as_bytes() {
            Ok(())
        } else if decimal(version) == Some(VERSION.into()) {
            Err("the writable layer was written over another image; restore that image, or remove the instance".into())
        } else {
            let version = version.escape_ascii();
            Err(format!("the writable layer has version '{version}', not {VERSION}; use the release that wrote it"))
        }
    }

    /// For a file that is known to be in the layer.
    pub fn ext4(&self) -> Result<&Ext4> {
        self.ext4.get().map(|ext4| &**ext4).ok_or(Errno::ESTALE)
    }

    /// Makes the file system if there is none yet.
    pub fn for_writing(&self, cx: &Context) -> Result<&Ext4> {
        if self.ext4.get().is_none() {
            _ = self.ext4.set(self.disk.as_ref().ok_or(Errno::EROFS)?.format(cx)?);
        }
        self.ext4()
    }

    /// `None` if there is no disk.
    pub fn usage(&self, cx: &mut Context) -> Result<Option<Usage>> {
        let unformatted = |disk: &Disk| {
            let blocks = disk.block.capacity() / PAGE;
            let free_blocks = disk.host_free.map_or(blocks, |bytes| blocks.min(bytes / PAGE));
            Usage { magic: 0, blocks, free_blocks, inodes: blocks, free_inodes: blocks }
        };
        self.ext4.get().map_or_else(|| Ok(self.disk.as_ref().map(unformatted)), |ext4| ext4.usage(cx).map(Some))
    }

    /// The copy of each of the image's files that has one.
    pub fn copies(&self, cx: &mut Context) -> Result<BTreeMap<Ino, ext4::Ino>> {
        let mut copies = BTreeMap::new();
        let Some(ext4) = self.ext4.get() else { return Ok(copies) };
        let mut numbered = |directory| {
            let mut all = Vec::new();
            let mut add = |listed: ext4::Listed| {
                all.extend(decimal(listed.name).filter(|number| *number <= LAST_INO).zip(Some(listed.ino)));
                true
            };
            ext4.volume.blocking(cx).list(directory, 0, &mut add).map(|()| all)
        };
        for (_, folder) in numbered(ROOT)? {
            copies.extend(numbered(folder)?);
        }
        Ok(copies)
    }

    /// The folder and the name that the copy of an image's file has. It needs room only if the folder is new.
    pub fn place_of_copy(&self, steps: &mut Transaction, ino: Ino) -> ext4::Result<(ext4::Ino, String)> {
        let node = |mode: u32, target| ext4::NewNode { mode: mode.low_bits(), target, ..ext4::NewNode::default() };
        let mut find_or_create = |name, node| match steps.lookup(name) {
            Err(ext4::Error::NotFound) => steps.create(name, &node),
            found => found,
        };
        find_or_create(FORMAT, node(S_IFLNK | 0o777, self.format.as_bytes()))?;
        let folder = (ino / COPIES_PER_FOLDER).to_string();
        let folder = ext4::Name { directory: ROOT, name: folder.as_bytes() };
        Ok((find_or_create(folder, node(S_IFDIR | 0o700, b""))?, ino.to_string()))
    }

    pub fn remove_copy(&self, steps: &mut Transaction, ino: Ino) -> ext4::Result<()> {
        let (directory, name) = self.place_of_copy(steps, ino)?;
        steps.remove(ext4::Name { directory, name: name.as_bytes() })
    }
}

fn decimal(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok()?.parse().ok()
}

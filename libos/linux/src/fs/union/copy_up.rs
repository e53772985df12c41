//! Gives a file a copy in the layer: its attributes when they first change, and its contents when those do.
//!
//! Neither changes what a program sees, so a crash between a copy and the change that wanted it does no harm.

use alloc::vec::Vec;

use libos_ext4::{self as ext4, ExtendedName, Transaction};

use super::layer::Tag;
use super::{Union, is_of_image};
use crate::fs::Context;
use crate::fs::attributes::{Attributes, Kind};
use crate::fs::filesystem::{FileSystem, Ino, NewNode};
use crate::fs::volume::Ext4;
use crate::{Errno, Result};

/// All of a file but its contents.
struct Original {
    attributes: Attributes,
    target: Vec<u8>,
    extended: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Original {
    fn read(filesystem: &dyn FileSystem, ino: Ino, cx: &mut Context) -> Result<Self> {
        let attributes = filesystem.attributes(ino, cx)?;
        let target = if attributes.kind == Kind::Symlink { filesystem.read_link(ino, cx)? } else { Vec::new() };
        Ok(Self { attributes, target, extended: filesystem.extended(ino, cx)? })
    }

    fn create(&self, steps: &mut Transaction, name: ext4::Name) -> ext4::Result<ext4::Ino> {
        let Attributes { kind, permissions, uid, gid, device, links, size, accessed, modified, changed, .. } =
            self.attributes;
        let copy =
            steps.create(name, &(&NewNode { kind, permissions, uid, gid, device, target: &self.target }).into())?;
        let mut extended = self.extended.iter().filter_map(|(name, value)| ExtendedName::new(name).zip(Some(value)));
        if let Err(error) = extended.try_for_each(|(name, value)| steps.set_extended(copy, name, value)) {
            return steps.remove(name).and_then(|()| steps.release(copy)).and(Err(error));
        }
        let more_links = links.cast_signed().saturating_sub(steps.attributes(copy)?.links.into());
        steps.set_tag(copy, Tag { has_image_data: kind == Kind::Regular && size != 0, more_links }.into())?;
        steps.set_times(copy, accessed.into(), modified.into(), changed.into()).map(|()| copy)
    }
}

/// For a change to blocks that the copy doesn't show yet.
fn keeping_times<T>(
    steps: &mut Transaction,
    copy: ext4::Ino,
    change: impl FnOnce(&mut Transaction) -> ext4::Result<T>,
) -> ext4::Result<T> {
    let ext4::Attributes { accessed, modified, changed, .. } = steps.attributes(copy)?;
    let outcome = change(steps)?;
    steps.set_times(copy, accessed, modified, changed).map(|()| outcome)
}

impl Union {
    /// The file's inode in the layer, which is made if there is none.
    pub(super) fn copy_up(&self, ino: Ino, cx: &mut Context) -> Result<ext4::Ino> {
        loop {
            if let Some(copy) = self.in_layer(ino) {
                return Ok(copy);
            }
            // A placeholder gets a name in its folder, so that comes first.
            let folder = |ino: &Ino| self.placeholders.get(*ino).map(|it| it.directory);
            let missing = core::iter::successors(Some(ino), folder).take_while(|it| self.in_layer(*it).is_none());
            self.copy_attributes(missing.last().unwrap_or(ino), cx)?;
        }
    }

    fn copy_attributes(&self, ino: Ino, cx: &mut Context) -> Result<()> {
        let (below, number) = self.below(ino);
        let (original, placeholder) = (Original::read(below, number, cx)?, self.placeholders.get(ino));
        let folder = placeholder.as_ref().and_then(|it| self.in_layer(it.directory));
        Ok(self.layer.for_writing(cx)?.volume.blocking(cx).transaction(|steps| {
            // Another thread may have come first, while this one waited for room.
            if self.in_layer(ino).is_some() {
                return Ok(());
            }
            let copy = if let Some((directory, placeholder)) = folder.zip(placeholder.as_ref()) {
                let name = ext4::Name { directory, name: &placeholder.name };
                super::changes::over_marker(steps, name, |steps| original.create(steps, name))?
            } else {
                let (directory, name) = self.layer.place_of_copy(steps, ino)?;
                original.create(steps, ext4::Name { directory, name: name.as_bytes() })?
            };
            if self.is_unlinked(ino) {
                self.layer.remove_copy(steps, ino)?;
            }
            self.copies.update(move |copies| copies.insert(ino, copy));
            if !is_of_image(ino) {
                self.saved_placeholders.update(move |saved| saved.insert(copy, ino));
            }
            Ok(())
        })?)
    }

    /// The file system and the inode that take changes to the file's contents.
    #[inline]
    pub(super) fn for_writing(&self, ino: Ino, cx: &mut Context) -> Result<(&Ext4, Ino)> {
        let copy = self.copy_up(ino, cx)?;
        if self.has_image_data(ino, copy)? {
            self.copy_data(ino, copy, None, cx)?;
        }
        Ok((self.layer.ext4()?, copy.into()))
    }

    /// With a new size, it copies only what will be left. The size then changes in the step that shows the copy.
    #[cold]
    pub(super) fn copy_data(&self, ino: Ino, copy: ext4::Ino, new_size: Option<u64>, cx: &mut Context) -> Result<()> {
        let _copying = self.copying.lock(cx);
        let volume = &self.layer.ext4()?.volume;
        if !self.has_image_data(ino, copy)? {
            return new_size.map_or(Ok(()), |size| self.layer.ext4()?.truncate(copy.into(), size, cx));
        }
        let clear = |steps: &mut Transaction| keeping_times(steps, copy, |steps| steps.truncate(copy, 0));
        // A crash may have left the start of an earlier attempt.
        volume.blocking(cx).transaction(clear)?;
        let mut fill = || {
            let (mut done, end) = (0, self.image.attributes(ino, cx)?.size.min(new_size.unwrap_or(u64::MAX)));
            while done < end {
                let loan = self.image.lend(ino, done, (end - done).try_into().or(Err(Errno::EFBIG))?, cx)?;
                let write = |steps: &mut Transaction| steps.write_some(copy, done, loan.bytes());
                done += volume.blocking(cx).transaction(|steps| keeping_times(steps, copy, write))? as u64;
            }
            Ok(volume.blocking(cx).transaction(|steps| {
                new_size.map_or(Ok(()), |size| steps.truncate(copy, size))?;
                Tag::change(steps, copy, |tag| tag.has_image_data = false)
            })?)
        };
        fill().inspect_err(|_| _ = volume.blocking(cx).transaction(clear))
    }
}

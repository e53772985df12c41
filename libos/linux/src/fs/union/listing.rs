//! What names a folder has: those of its placeholders, then those of its copy, then the image's.

use libos_ext4 as ext4;

use super::layer::Marker;
use super::placeholders::Placeholder;
use super::{FIRST_NEW, Union, is_of_image};
use crate::fs::Context;
use crate::fs::attributes::Kind;
use crate::fs::filesystem::{Ino, Listed, Name};
use crate::{Errno, Result};

/// A listing has the image's names, the placeholders' and the rest, from these positions on. A name has its place by
/// where it first was, whatever it names now, so no change makes a listing repeat it.
const PLACEHOLDERS_AT: u64 = 1 << 40;
const LAYER_AT: u64 = 2 << 40;

/// What a name leads to.
type Target = (Ino, Option<Kind>);
/// A folder's inode in the layer.
type Upper<'a> = Option<(&'a ext4::Volume, ext4::Ino)>;

impl Union {
    fn upper<'a>(&'a self, directory: Ino, cx: &'a mut Context) -> Result<Upper<'a>> {
        self.in_layer(directory).map(|copy| Ok((self.layer.ext4()?.volume.blocking(cx), copy))).transpose()
    }

    pub(super) fn in_image(&self, name: Name) -> Result<Option<Ino>> {
        if is_of_image(name.directory) { self.image.find(name) } else { Ok(None) }
    }

    /// `None` for a whiteout.
    fn follow(&self, volume: &ext4::Volume, entry: ext4::Ino) -> Result<Option<Target>> {
        let attributes = volume.attributes(entry)?;
        Ok(match Marker::of(&attributes) {
            Some(Marker::Whiteout) => None,
            Some(Marker::Reference(ino)) => Some((ino, self.image.kind(ino).ok())),
            None => Some((self.number_of(entry), Kind::from_mode(attributes.mode.into()))),
        })
    }

    fn number_of(&self, entry: ext4::Ino) -> Ino {
        self.saved_placeholders.inspect(move |saved| saved.get(&entry).copied()).unwrap_or(FIRST_NEW + Ino::from(entry))
    }

    /// `in_image` is asked last.
    fn resolve(
        &self,
        name: &[u8],
        placeholders: &[impl AsRef<Placeholder>],
        upper: Upper,
        in_image: impl FnOnce() -> Result<Option<Target>>,
    ) -> Result<Option<Target>> {
        let mut placeholders = placeholders.iter().map(AsRef::as_ref);
        if let Some(it) = placeholders.find(|it| *it.name == *name && self.is_unsaved(it)) {
            return Ok(Some((it.ino, Some(it.kind))));
        }
        let Some((volume, directory)) = upper else { return in_image() };
        match volume.lookup(ext4::Name { directory, name }) {
            Err(ext4::Error::NotFound) => in_image(),
            entry => self.follow(volume, entry?),
        }
    }

    pub(super) fn find(&self, name: Name, cx: &mut Context) -> Result<Ino> {
        let (placeholders, upper) = (self.placeholders.within(name.directory), self.upper(name.directory, cx)?);
        let found =
            self.resolve(name.name, &placeholders, upper, || Ok(self.in_image(name)?.map(|ino| (ino, None))))?;
        found.map(|(ino, _)| ino).ok_or(Errno::ENOENT)
    }

    pub(super) fn entries(
        &self,
        directory: Ino,
        position: u64,
        cx: &mut Context,
        take: &mut dyn FnMut(Listed) -> bool,
    ) -> Result<()> {
        let (placeholders, upper) = (self.placeholders.within(directory), self.upper(directory, cx)?);
        let wants_more = &core::cell::Cell::new(Ok(true));
        let mut offer = |name: &[u8], next, target: Result<Option<Target>>| {
            wants_more.set(target.map(|it| it.is_none_or(|(ino, kind)| take(Listed { name, ino, kind, next }))));
            wants_more.get() == Ok(true)
        };
        let unless_in_image = |name: &[u8], target: &dyn Fn() -> Result<Option<Target>>| {
            if self.in_image(Name { directory, name })?.is_some() { Ok(None) } else { target() }
        };

        if position < PLACEHOLDERS_AT && is_of_image(directory) {
            self.image.entries(directory, position, &mut |Listed { name, ino, kind, next }| {
                offer(name, next, self.resolve(name, &placeholders, upper, || Ok(Some((ino, kind)))))
            })?;
        }
        for (it, at) in placeholders.iter().zip(PLACEHOLDERS_AT..).filter(|(_, at)| *at >= position) {
            if wants_more.get()? {
                let target = || self.resolve(&it.name, &placeholders, upper, || Ok(None));
                offer(&it.name, at + 1, unless_in_image(&it.name, &target));
            }
        }
        if let Some((volume, copy)) = upper.filter(|_| wants_more.get() == Ok(true)) {
            volume.list(copy, position.saturating_sub(LAYER_AT), &mut |ext4::Listed { name, ino, kind, next }| {
                let target = || match Kind::from_mode(u32::from(kind) << 12) {
                    _ if placeholders.iter().any(|it| *it.name == *name) => Ok(None),
                    Some(Kind::CharacterDevice) => self.follow(volume, ino),
                    kind => Ok(Some((self.number_of(ino), kind))),
                };
                offer(name, LAYER_AT + next, unless_in_image(name, &target))
            })?;
        }
        wants_more.get().map(drop)
    }
}

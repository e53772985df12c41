//! Changes of names. Each first copies up what it will touch, and is then one transaction of the layer.

use alloc::vec::Vec;

use libos_ext4::{self as ext4, Transaction};

use super::layer::{Marker, Tag};
use super::{FIRST_NEW, Union, is_of_image};
use crate::fs::Context;
use crate::fs::attributes::Kind;
use crate::fs::filesystem::{FileSystem, Ino, Name, NewNode};
use crate::{Errno, Result};

/// As on ext4.
const MOST_LINKS: u32 = 65000;
/// How many whiteouts of a removed folder are looked up at a time.
const BATCH: usize = 256;

/// A name that leads to a file, in a folder that is in the layer.
#[derive(Clone, Copy)]
struct Link<'a> {
    name: ext4::Name<'a>,
    ino: Ino,
    is_directory: bool,
    /// The image has the name too, so a whiteout must stay when the file leaves.
    hides_image: bool,
}

/// `change` replaces or removes the name. Nothing else refers to a marker, so one that had the name is freed.
pub(super) fn over_marker<T>(
    steps: &mut Transaction,
    name: ext4::Name,
    change: impl FnOnce(&mut Transaction) -> ext4::Result<T>,
) -> ext4::Result<T> {
    let marker = match steps.lookup(name) {
        Err(ext4::Error::NotFound) => None,
        entry => Some(entry?).filter(|entry| steps.attributes(*entry).is_ok_and(|it| it.is_whiteout())),
    };
    let outcome = change(steps)?;
    marker.map_or(Ok(()), |marker| steps.release(marker)).map(|()| outcome)
}

fn add_links(steps: &mut Transaction, ino: ext4::Ino, count: i32) -> ext4::Result<()> {
    Tag::change(steps, ino, |tag| tag.more_links += count)
}

impl Link<'_> {
    /// Gives a name that only the image has an entry in the layer, which can then be moved. It needs room.
    fn ensure_entry(&self, steps: &mut Transaction) -> ext4::Result<()> {
        match steps.lookup(self.name) {
            Err(ext4::Error::NotFound) => steps.create(self.name, &Marker::Reference(self.ino).node()).map(drop),
            entry => entry.map(drop),
        }
    }
}

impl Union {
    fn name_in_layer<'a>(&self, Name { directory, name }: Name<'a>, cx: &mut Context) -> Result<ext4::Name<'a>> {
        Ok(ext4::Name { directory: self.copy_up(directory, cx)?, name })
    }

    fn transaction<T>(&self, cx: &mut Context, steps: impl FnMut(&mut Transaction) -> ext4::Result<T>) -> Result<T> {
        Ok(self.layer.ext4()?.volume.blocking(cx).transaction(steps)?)
    }

    fn link_of<'a>(&self, name: Name<'a>, ino: Ino, kind: Kind, cx: &mut Context) -> Result<Link<'a>> {
        let (is_directory, hides_image) = (kind == Kind::Directory, self.in_image(name)?.is_some());
        Ok(Link { name: self.name_in_layer(name, cx)?, ino, is_directory, hides_image })
    }

    fn prepare_move<'a>(&self, name: Name<'a>, cx: &mut Context) -> Result<Link<'a>> {
        let ino = self.find(name, cx)?;
        self.copy_up(ino, cx)?;
        self.link_of(name, ino, self.attributes(ino, cx)?.kind, cx)
    }

    fn prepare_removal<'a>(&self, name: Name<'a>, ino: Ino, cx: &mut Context) -> Result<Link<'a>> {
        let (attributes, mut is_empty) = (self.attributes(ino, cx)?, true);
        if attributes.kind == Kind::Directory {
            self.entries(ino, 0, cx, &mut |_| {
                is_empty = false;
                false
            })?;
        }
        if !is_empty {
            return Err(Errno::ENOTEMPTY);
        }
        // A file of the image that is gone needs no copy.
        if !is_of_image(ino) || attributes.kind != Kind::Directory && attributes.links > 1 {
            self.copy_up(ino, cx)?;
        }
        self.link_of(name, ino, attributes.kind, cx)
    }

    /// What a move changes that ext4 doesn't know of.
    fn note_move(&self, steps: &mut Transaction, moved: Link, to: ext4::Ino) -> ext4::Result<()> {
        let Some(copy) = self.in_layer(moved.ino).filter(|_| is_of_image(moved.ino)) else { return Ok(()) };
        if moved.is_directory {
            add_links(steps, moved.name.directory, -1)?;
            add_links(steps, to, 1)?;
        }
        steps.mark_changed(copy)
    }

    /// The same for a removal.
    fn note_removal(&self, steps: &mut Transaction, Link { name, ino, is_directory, .. }: Link) -> ext4::Result<()> {
        let is_gone = match self.in_layer(ino) {
            Some(copy) if !is_of_image(ino) => ino < FIRST_NEW && steps.attributes(copy)?.links == 0,
            _ if is_directory => add_links(steps, name.directory, -1).map(|()| true)?,
            Some(copy) if Tag::links(&steps.attributes(copy)?) > 1 => {
                add_links(steps, copy, -1)?;
                steps.mark_changed(copy).map(|()| false)?
            }
            Some(_) => self.layer.remove_copy(steps, ino).map(|()| true)?,
            None => true,
        };
        if is_gone {
            self.unlinked.update(move |unlinked| unlinked.insert(ino));
        }
        Ok(())
    }

    /// The copy of a removed folder of the image may hold too many whiteouts for one transaction. No name leads to it
    /// any more, so whatever a crash or a failure leaves of it only takes room.
    fn discard_copy(&self, removed: Link, cx: &mut Context) -> Result<()> {
        let Some(directory) = self.in_layer(removed.ino).filter(|_| removed.is_directory && is_of_image(removed.ino))
        else {
            return Ok(());
        };
        let (volume, mut position) = (self.layer.ext4()?.volume.blocking(cx), 0);
        loop {
            let mut names = Vec::new();
            volume.list(directory, position, &mut |listed| {
                names.push(listed.name.to_vec());
                position = listed.next;
                names.len() < BATCH
            })?;
            if names.is_empty() {
                return Ok(volume.transaction(|steps| self.layer.remove_copy(steps, removed.ino))?);
            }
            for name in names.iter().map(|name| ext4::Name { directory, name }) {
                volume.transaction(|steps| over_marker(steps, name, |steps| steps.remove(name)))?;
            }
        }
    }

    pub(super) fn create_name(&self, name: Name, node: &NewNode, cx: &mut Context) -> Result<Ino> {
        // As on overlayfs, it would be a whiteout.
        if node.kind == Kind::CharacterDevice && node.device == 0 {
            return Err(Errno::EPERM);
        }
        let (name, node) = (self.name_in_layer(name, cx)?, node.into());
        let made = self.transaction(cx, |steps| over_marker(steps, name, |steps| steps.create(name, &node)))?;
        Ok(FIRST_NEW + Ino::from(made))
    }

    pub(super) fn add_name(&self, name: Name, ino: Ino, cx: &mut Context) -> Result<()> {
        if self.attributes(ino, cx)?.links >= MOST_LINKS {
            return Err(Errno::EMLINK);
        }
        let (copy, name) = (self.copy_up(ino, cx)?, self.name_in_layer(name, cx)?);
        let link = |steps: &mut Transaction| {
            if !is_of_image(ino) {
                return steps.link(name, copy);
            }
            steps.create(name, &Marker::Reference(ino).node())?;
            add_links(steps, copy, 1).and_then(|()| steps.mark_changed(copy))
        };
        self.transaction(cx, |steps| over_marker(steps, name, link))
    }

    pub(super) fn remove_name(&self, name: Name, cx: &mut Context) -> Result<()> {
        let removed = self.prepare_removal(name, self.find(name, cx)?, cx)?;
        self.transaction(cx, |steps| {
            over_marker(steps, removed.name, |steps| match removed.hides_image {
                true => steps.create(removed.name, &Marker::Whiteout.node()).map(drop),
                false => steps.remove(removed.name),
            })?;
            self.note_removal(steps, removed)
        })?;
        _ = self.discard_copy(removed, cx);
        Ok(())
    }

    pub(super) fn move_name(&self, from: Name, to: Name, cx: &mut Context) -> Result<()> {
        let replaced = match self.find(to, cx) {
            Err(Errno::ENOENT) => None,
            found => Some(self.prepare_removal(to, found?, cx)?),
        };
        let (moved, to) = (self.prepare_move(from, cx)?, self.name_in_layer(to, cx)?);
        self.transaction(cx, |steps| {
            moved.ensure_entry(steps)?;
            over_marker(steps, to, |steps| steps.rename(moved.name, to, moved.hides_image))?;
            self.note_move(steps, moved, to.directory)?;
            replaced.map_or(Ok(()), |replaced| self.note_removal(steps, replaced))
        })?;
        _ = replaced.map(|replaced| self.discard_copy(replaced, cx));
        Ok(())
    }

    pub(super) fn exchange_names(&self, first: Name, second: Name, cx: &mut Context) -> Result<()> {
        let (first, second) = (self.prepare_move(first, cx)?, self.prepare_move(second, cx)?);
        self.transaction(cx, |steps| {
            first.ensure_entry(steps)?;
            second.ensure_entry(steps)?;
            steps.exchange(first.name, second.name)?;
            self.note_move(steps, first, second.name.directory)?;
            self.note_move(steps, second, first.name.directory)
        })
    }
}

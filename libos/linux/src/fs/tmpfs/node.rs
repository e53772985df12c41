//! A file in memory, and how one of the image's becomes one.

use alloc::vec::Vec;

use libos_erofs::{Image, Inode};

use super::content::{Content, PAGE};
use super::directory::Directory;
use crate::fs::attributes::{Attributes, Kind};
use crate::fs::file::Timestamp;
use crate::fs::filesystem::{Ino, NewNode};
use crate::{Errno, Result};

/// What tmpfs counts for each entry in a directory's size.
const ENTRY_SIZE: u64 = 20;

pub enum Body {
    File(Content),
    Directory(Directory),
    /// A directory whose entries are still the image's.
    ImageDirectory,
    Link(Vec<u8>),
    Empty,
}

pub struct Node {
    /// But for the size and the blocks of a body that can change.
    pub attributes: Attributes,
    pub body: Body,
    pub extended: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Node {
    pub fn new(new: &NewNode, links: u32, now: Timestamp) -> Self {
        let NewNode { kind, permissions, uid, gid, device, target } = *new;
        let body = match kind {
            Kind::Regular => Body::File(Content::default()),
            Kind::Directory => Body::Directory(Directory::default()),
            Kind::Symlink => Body::Link(target.into()),
            _ => Body::Empty,
        };
        let (size, accessed, modified, changed) = (target.len() as u64, now, now, now);
        let attributes = Attributes {
            kind,
            permissions,
            links,
            uid,
            gid,
            size,
            blocks: 0,
            device,
            accessed,
            modified,
            changed,
            created: Some(now),
        };
        Self { attributes, body, extended: Vec::new() }
    }

    /// Copies none of a file's data, and none of a directory's entries.
    pub fn from_image(image: &Image<'static>, inode: &Inode<'static>) -> Result<Self> {
        let attributes = image_attributes(inode)?;
        let body = match attributes.kind {
            Kind::Regular => Body::File(Content::over(inode.data)),
            Kind::Directory => Body::ImageDirectory,
            Kind::Symlink if attributes.size < PAGE => Body::Link([inode.data.body, inode.data.tail].concat()),
            Kind::Symlink => return Err(Errno::EUCLEAN),
            _ => Body::Empty,
        };
        let mut extended = Vec::new();
        let add = |one: libos_erofs::Extended| extended.push(([one.prefix, one.name].concat(), one.value.into()));
        image.extended(inode, add).map_err(image_error)?;
        Ok(Self { attributes, body, extended })
    }

    pub fn attributes(&self) -> Attributes {
        match &self.body {
            Body::File(content) => Attributes { size: content.size, blocks: content.blocks(), ..self.attributes },
            Body::Directory(entries) => Attributes { size: (entries.len() as u64 + 2) * ENTRY_SIZE, ..self.attributes },
            _ => self.attributes,
        }
    }

    pub fn pages(&self) -> u64 {
        if let Body::File(content) = &self.body { content.page_count() } else { 0 }
    }

    pub fn add_links(&mut self, count: i32, now: Timestamp) {
        self.attributes.links = self.attributes.links.saturating_add_signed(count);
        self.attributes.changed = now;
    }

    pub fn mark_modified(&mut self, now: Timestamp) {
        (self.attributes.modified, self.attributes.changed) = (now, now);
    }
}

pub fn image_attributes(inode: &Inode) -> Result<Attributes> {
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

/// The image numbers its inodes from 0. A number too high for any image stays one, and below those of new files.
pub fn image_ino(number: u64) -> Ino {
    number.min(u32::MAX.into()) + 1
}

pub fn image_error(error: libos_erofs::Error) -> Errno {
    if error == libos_erofs::Error::Unsupported { Errno::EOPNOTSUPP } else { Errno::EUCLEAN }
}

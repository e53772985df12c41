//! A file in memory.

use alloc::vec::Vec;

use super::content::Content;
use super::directory::Directory;
use crate::fs::attributes::{Attributes, Kind};
use crate::fs::file::Timestamp;
use crate::fs::filesystem::NewNode;
use crate::{Errno, Result};

/// What tmpfs counts for each entry in a directory's size.
const ENTRY_SIZE: u64 = 20;

pub enum Body {
    File(Content),
    Directory(Directory),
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

    pub fn entries(&self) -> Result<&Directory> {
        if let Body::Directory(entries) = &self.body { Ok(entries) } else { Err(Errno::ENOTDIR) }
    }

    pub fn attributes(&self) -> Attributes {
        match &self.body {
            Body::File(content) => Attributes { size: content.size(), blocks: content.blocks(), ..self.attributes },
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

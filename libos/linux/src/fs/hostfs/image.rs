//! Under an engine, the root is a host's folder, and the root image holds copies of its files. The host decides which
//! names there are, and a file that it calls untouched is read and mapped from its copy.

use alloc::collections::BTreeSet;

use libos_erofs::{Data, Image, Inode};

use super::{Folder, Node};
use crate::Result;
use crate::fs::Context;
use crate::fs::attributes::Kind;
use crate::fs::filesystem::{Ino, Name};
use crate::sched::Lock;

pub struct Copies {
    image: Image<'static>,
    /// The image's directories whose place another has taken. The untouched files there are no longer theirs.
    displaced: Lock<BTreeSet<u64>>,
}

/// What the image has at a node's path.
#[derive(Clone, Copy, Default)]
pub enum Original {
    #[default]
    None,
    Directory(u64),
    /// The file is untouched, and these are its bytes.
    File(Data<'static>),
}

impl Copies {
    pub fn new(image: Image<'static>) -> Self {
        Self { image, displaced: Lock::default() }
    }

    pub fn root(&self) -> Original {
        Original::Directory(self.image.root())
    }
}

impl Node {
    pub fn contents(&self) -> Option<Data<'static>> {
        if let Original::File(data) = self.original { Some(data) } else { None }
    }

    pub fn forget_contents(&mut self) {
        if self.contents().is_some() {
            self.original = Original::None;
        }
    }
}

impl Folder {
    fn in_image(&self, name: Name, cx: &Context) -> Option<(u64, Inode<'static>)> {
        let Copies { image, displaced } = self.copies.as_ref()?;
        let Original::Directory(directory) = self.nodes.read(cx).get(&name.directory)?.original else { return None };
        let number = image.inode(directory).ok()?.lookup(name.name).ok()??;
        Some((number, image.inode(number).ok()?)).filter(|_| !displaced.read(cx).contains(&number))
    }

    /// For a file that has just been found as `name`.
    pub(super) fn find_original(&self, name: Name, ino: Ino, cx: &Context) {
        let Some((number, copy)) = self.in_image(name, cx) else { return };
        _ = self.with_node(ino, cx, |node| {
            let it = &node.attributes;
            let is_same =
                (copy.data.len() as u64, copy.modified) == (it.size, (it.modified.seconds, it.modified.nanoseconds));
            node.original = match it.kind {
                // One that is in use keeps what it has, wherever it has moved.
                kind if node.references > 1 || Kind::from_mode(copy.mode) != Some(kind) => node.original,
                Kind::Directory => Original::Directory(number),
                Kind::Regular | Kind::Symlink if node.is_untouched && is_same => Original::File(copy.data),
                _ => Original::None,
            };
        });
    }

    /// Something has been renamed to `name`, or a directory made there.
    pub(super) fn note_displaced(&self, name: Name, cx: &Context) {
        if let Some((copies, (number, copy))) = self.copies.as_ref().zip(self.in_image(name, cx))
            && copy.is_directory()
        {
            copies.displaced.write(cx).insert(number);
        }
    }

    /// As it was when the host was last asked.
    pub(super) fn known_contents(&self, ino: Ino, cx: &Context) -> Option<Data<'static>> {
        self.copies.as_ref().and_then(|_| self.nodes.read(cx).get(&ino)?.contents())
    }

    pub(in crate::fs) fn size_in_image(&self, ino: Ino, cx: &Context) -> Option<u64> {
        self.known_contents(ino, cx).map(|data| data.len() as u64)
    }

    /// None unless the image has the file's bytes.
    pub(super) fn contents(&self, ino: Ino, cx: &mut Context) -> Result<Option<Data<'static>>> {
        if self.known_contents(ino, cx).is_none() {
            return Ok(None);
        }
        self.refresh(ino, cx).map(|()| self.known_contents(ino, cx))
    }
}

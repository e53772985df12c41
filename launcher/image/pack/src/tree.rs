//! A root's names and attributes, in memory.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::ops::{Index, IndexMut};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nabla_host::links::resolve_links;
use rustix::io::Errno;

pub const LONGEST_NAME: usize = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id(pub(crate) usize);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attributes {
    /// The mode's low twelve bits.
    pub permissions: u16,
    pub user: u32,
    pub group: u32,
    /// Seconds and nanoseconds.
    pub modified: (i64, u32),
    /// By their whole names. Those that EROFS has no name space for are left out, and so are overlayfs's own.
    pub extended: BTreeMap<Vec<u8>, Vec<u8>>,
}

/// Where a file's data lies, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    /// None for the image itself, or else one of the writer's [`Device`](crate::Device)s.
    pub device: Option<usize>,
    pub offset: u64,
    pub size: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    /// A name has 1 to [`LONGEST_NAME`] bytes, without `/` or NUL, and is neither `.` nor `..`.
    Folder(BTreeMap<Vec<u8>, Id>),
    File(Extent),
    Link(Vec<u8>),
    /// Major and minor.
    CharacterDevice(u32, u32),
    BlockDevice(u32, u32),
    Pipe,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub attributes: Attributes,
    pub content: Content,
}

impl Node {
    /// One of root's.
    pub fn new(permissions: u16, content: Content) -> Self {
        Self { attributes: Attributes { permissions, ..Attributes::default() }, content }
    }

    pub fn folder(permissions: u16) -> Self {
        Self::new(permissions, Content::Folder(BTreeMap::new()))
    }
}

/// A node that is no folder may have several names. One that can't be reached from the root isn't written.
#[derive(Clone, Debug)]
pub struct Tree(pub(crate) Vec<Node>);

impl Default for Tree {
    fn default() -> Self {
        Self(vec![Node::folder(0o755)])
    }
}

impl Tree {
    pub const ROOT: Id = Id(0);

    /// `None` unless it is a folder.
    pub fn entries(&self, folder: Id) -> Option<&BTreeMap<Vec<u8>, Id>> {
        if let Content::Folder(entries) = &self[folder].content { Some(entries) } else { None }
    }

    pub fn entries_mut(&mut self, folder: Id) -> Option<&mut BTreeMap<Vec<u8>, Id>> {
        if let Content::Folder(entries) = &mut self[folder].content { Some(entries) } else { None }
    }

    pub fn child(&self, folder: Id, name: &[u8]) -> Option<Id> {
        self.entries(folder)?.get(name).copied()
    }

    /// What is at an absolute path, with no link followed.
    fn at(&self, path: &Path) -> Option<Id> {
        path.iter().skip(1).try_fold(Self::ROOT, |folder, name| self.child(folder, name.as_bytes()))
    }

    /// The path without links, which lead nowhere outside the tree.
    pub fn real_path(&self, path: &Path) -> Result<PathBuf, Errno> {
        resolve_links(path, |path| match &self[self.at(path)?].content {
            Content::Link(target) => Some(OsStr::from_bytes(target).into()),
            _ => None,
        })
    }

    /// What a program would open at `path`.
    pub fn find(&self, path: impl AsRef<Path>) -> Option<&Content> {
        Some(&self[self.at(&self.real_path(path.as_ref()).ok()?)?].content)
    }

    /// Where the data lies of the file that a program would open at `path`.
    pub fn file(&self, path: impl AsRef<Path>) -> Option<Extent> {
        if let Content::File(extent) = self.find(path)? { Some(*extent) } else { None }
    }

    /// As `mkdir -p`. The new folders are root's, and have the time `modified`.
    pub fn make_folders(&mut self, path: &Path, modified: (i64, u32)) -> Result<Id, Errno> {
        let path = self.real_path(path)?;
        path.iter().skip(1).try_fold(Self::ROOT, |parent, name| self.folder_in(parent, name, modified))
    }

    /// Makes it if it is missing, and follows no link.
    pub(crate) fn folder_in(&mut self, parent: Id, name: &OsStr, modified: (i64, u32)) -> Result<Id, Errno> {
        match self.child(parent, name.as_bytes()) {
            Some(id) => self.entries(id).map(|_| id).ok_or(Errno::NOTDIR),
            None => {
                let mut folder = Node::folder(0o755);
                folder.attributes.modified = modified;
                Ok(self.add(parent, Self::check_name(name)?, folder))
            }
        }
    }

    pub fn check_name(name: &OsStr) -> Result<&[u8], Errno> {
        Some(name.as_bytes()).filter(|name| name.len() <= LONGEST_NAME).ok_or(Errno::NAMETOOLONG)
    }

    /// Replaces whatever has that name.
    pub fn add(&mut self, folder: Id, name: &[u8], node: Node) -> Id {
        let id = Id(self.0.len());
        self.0.push(node);
        self.link(folder, name, id);
        id
    }

    pub fn link(&mut self, folder: Id, name: &[u8], id: Id) {
        self.entries_mut(folder).expect("only a folder is given names").insert(name.into(), id);
    }

    /// Where the data lies of each file that can be reached.
    pub fn extents(&self) -> impl Iterator<Item = (Id, Extent)> {
        let extent = |(id, _)| if let Content::File(extent) = self[id].content { Some((id, extent)) } else { None };
        self.reachable().into_iter().filter_map(extent)
    }

    /// Each node that can be reached, once, with the folder that it was first found in. The root comes first.
    pub fn reachable(&self) -> Vec<(Id, Id)> {
        let (mut found, mut seen) = (vec![(Self::ROOT, Self::ROOT)], vec![false; self.0.len()]);
        let mut next = 0;
        while let Some(&(folder, _)) = found.get(next) {
            let children = self.entries(folder).into_iter().flat_map(BTreeMap::values);
            found.extend(children.filter(|id| !std::mem::replace(&mut seen[id.0], true)).map(|id| (*id, folder)));
            next += 1;
        }
        found
    }
}

impl Index<Id> for Tree {
    type Output = Node;

    fn index(&self, id: Id) -> &Node {
        &self.0[id.0]
    }
}

impl IndexMut<Id> for Tree {
    fn index_mut(&mut self, id: Id) -> &mut Node {
        &mut self.0[id.0]
    }
}

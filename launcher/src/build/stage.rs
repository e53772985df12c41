//! An image's root while it is put together: its names in memory, and its files' data in the image already.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use nabla_host::progress::Meter;
use nabla_host::text::Shown;
use nabla_pack::{Attributes, Content, Extent, Id, LONGEST_NAME, Node, Tree, Writer};
use rustix::io::Errno;

use super::executable::Executable;
use super::links;
use crate::{Error, cannot, home, images};

const LONGEST_TEXT: u64 = 8 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Root,
    AsOnHost,
}

pub struct Stage<'a> {
    tree: Tree,
    writer: Writer<'a>,
    /// Of the file that `writer` fills.
    image: &'a Path,
    /// Left out of what is copied, or an image of a folder above them would hold itself.
    own_folders: Vec<(u64, u64)>,
    /// The first copy of each file that has several names.
    hard_links: HashMap<(u64, u64), Id>,
    progress: Progress,
    /// The time of what is made here, and not copied.
    now: i64,
}

struct Progress {
    meter: Meter,
    copied: u64,
    expected: u64,
}

struct Counted<'a>(File, &'a mut Progress);

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (count, Progress { meter, copied, expected }) = (self.0.read(buffer)?, &mut *self.1);
        *copied += count as u64;
        meter.show(*copied, (*expected).max(*copied));
        Ok(count)
    }
}

fn identity(file: &Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}

impl<'a> Stage<'a> {
    pub fn new(file: &'a File, image: &'a Path) -> Result<Self, Error> {
        let own_folders = [home::folder("")?, image.with_file_name("")];
        let mut stage = Self {
            tree: Tree::default(),
            writer: Writer::new(file).map_err(cannot("write", image))?,
            image,
            own_folders: own_folders.iter().filter_map(|it| Some(identity(&it.metadata().ok()?))).collect(),
            hard_links: HashMap::new(),
            progress: Progress { meter: Meter::new("copied"), copied: 0, expected: 0 },
            now: images::now().cast_signed(),
        };
        stage.tree[Tree::ROOT].attributes.modified.0 = stage.now;
        Ok(stage)
    }

    /// The image's `path`, without links.
    pub fn path_of(&self, path: &Path) -> Result<PathBuf, Error> {
        let read_link = |path: &Path| match &self.tree[self.at(path)?].content {
            Content::Link(target) => Some(OsStr::from_bytes(target).into()),
            _ => None,
        };
        links::resolve(path, read_link, |_, _| Ok(()))
    }

    /// It follows no link.
    fn at(&self, path: &Path) -> Option<Id> {
        path.iter().skip(1).try_fold(Tree::ROOT, |folder, name| self.tree.child(folder, name.as_bytes()))
    }

    /// What a program would find there.
    fn find(&self, path: impl AsRef<Path>) -> Option<&Content> {
        Some(&self.tree[self.at(&self.path_of(path.as_ref()).ok()?)?].content)
    }

    fn extent_of(&self, path: impl AsRef<Path>) -> Option<Extent> {
        if let Content::File(extent) = self.find(path)? { Some(*extent) } else { None }
    }

    pub fn has_file(&self, path: impl AsRef<Path>) -> bool {
        self.extent_of(path).is_some()
    }

    pub fn has_folder(&self, path: impl AsRef<Path>) -> bool {
        matches!(self.find(path), Some(Content::Folder(_)))
    }

    /// Empty if there is no such file.
    pub fn read_text(&mut self, path: &str) -> Result<String, Error> {
        let bytes = self.writer.read(self.extent_of(path).unwrap_or_default(), LONGEST_TEXT);
        Ok(String::from_utf8_lossy(&bytes.map_err(cannot("write", self.image))?).into())
    }

    pub fn executable(&mut self, path: &Path) -> Option<Executable> {
        let Extent { offset, size } = self.extent_of(path)?;
        self.writer.flush().and_then(|()| File::open(self.image)).ok().map(|it| Executable::within(it, offset, size))
    }

    fn new_node(&self, permissions: u16, content: Content) -> Node {
        Node { attributes: Attributes { permissions, modified: (self.now, 0), ..Attributes::default() }, content }
    }

    /// Makes those above it too. `whole` is for a message.
    fn make_folder(&mut self, path: &Path, whole: &Path) -> Result<Id, Error> {
        let path = self.path_of(path)?;
        let made = path.iter().skip(1).try_fold(Tree::ROOT, |folder, name| self.folder_in(folder, name));
        made.map_err(cannot("make a folder in the image for", whole))
    }

    fn folder_in(&mut self, parent: Id, name: &OsStr) -> Result<Id, Errno> {
        match self.tree.child(parent, name.as_bytes()) {
            Some(id) => self.tree.entries(id).map(|_| id).ok_or(Errno::NOTDIR),
            None => {
                Ok(self.tree.add(parent, checked(name)?, self.new_node(0o755, Content::Folder(Default::default()))))
            }
        }
    }

    /// Adds what `make` gives, unless the image has something at `path`.
    fn add(
        &mut self,
        path: &Path,
        mode: u16,
        make: impl FnOnce(&mut Writer) -> io::Result<Content>,
    ) -> Result<(), Error> {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(()) };
        let (folder, name) = (self.make_folder(parent, path)?, checked(name).map_err(cannot("add", path))?);
        if self.tree.child(folder, name).is_none() {
            let content = make(&mut self.writer).map_err(cannot("write", self.image))?;
            self.tree.add(folder, name, self.new_node(mode, content));
        }
        Ok(())
    }

    pub fn add_folder(&mut self, path: impl AsRef<Path>, mode: u16) -> Result<(), Error> {
        self.add(path.as_ref(), mode, |_| Ok(Content::Folder(Default::default())))
    }

    pub fn add_text(&mut self, path: &str, text: &str) -> Result<(), Error> {
        self.add(path.as_ref(), 0o644, |writer| writer.add_all(text.as_bytes()).map(Content::File))
    }

    pub fn add_link(&mut self, path: &Path, target: &Path) -> Result<(), Error> {
        self.add(path, 0o777, |_| Ok(Content::Link(target.as_os_str().as_bytes().into())))
    }

    /// Copies a file to `path`, or a folder's contents into it, over what is there.
    pub fn copy(&mut self, source: &Path, path: &Path, owner: Owner) -> Result<(), Error> {
        let found = fs::metadata(source).map_err(cannot("read", source))?;
        if !found.is_file() && !found.is_dir() {
            return Err(
                format!("{} is neither a file nor a folder, so it can't go into an image", Shown(source)).into()
            );
        }
        self.progress.expected += self.measure(source, &found, path);
        self.hard_links.clear();
        if found.is_dir() {
            // As in Docker, a folder that is there keeps its mode.
            let is_kept = self.has_folder(path) && owner == Owner::Root;
            let folder = self.make_folder(path, path)?;
            if !is_kept {
                self.tree[folder].attributes = attributes(&found, owner);
            }
            return self.copy_contents(source, folder, path, owner);
        }
        let (parent, name) =
            path.parent().zip(path.file_name()).ok_or_else(|| cannot("replace", path)(Errno::ISDIR))?;
        let folder = self.make_folder(parent, path)?;
        self.copy_leaf(source, &found, folder, name, owner).map_err(cannot_copy(source, path))
    }

    fn is_left_out(&self, found: &Metadata) -> bool {
        self.own_folders.contains(&identity(found))
    }

    fn measure(&self, source: &Path, found: &Metadata, path: &Path) -> u64 {
        if !found.is_dir() || is_virtual(path) {
            return if found.is_file() { found.len() } else { 0 };
        }
        let entries = list(source).unwrap_or_default().into_iter().filter(|(_, found)| !self.is_left_out(found));
        entries.map(|(name, found)| self.measure(&source.join(&name), &found, &path.join(&name))).sum()
    }

    /// `folder` is at `path`.
    fn copy_contents(&mut self, source: &Path, folder: Id, path: &Path, owner: Owner) -> Result<(), Error> {
        for (name, found) in list(source).map_err(cannot("read", source))? {
            let (source, path) = (source.join(&name), path.join(&name));
            if !found.is_dir() {
                self.copy_leaf(&source, &found, folder, name.as_ref(), owner).map_err(cannot_copy(&source, &path))?;
            } else if !self.is_left_out(&found) {
                // Only a link that is in the way calls for a walk from the root.
                let inner = self.folder_in(folder, name.as_ref()).or_else(|_| self.make_folder(&path, &source))?;
                self.tree[inner].attributes = attributes(&found, owner);
                if !is_virtual(&path) {
                    self.copy_contents(&source, inner, &path, owner)?;
                }
            }
        }
        Ok(())
    }

    fn copy_leaf(&mut self, source: &Path, found: &Metadata, folder: Id, name: &OsStr, owner: Owner) -> io::Result<()> {
        let name = checked(name)?;
        if self.tree.child(folder, name).is_some_and(|old| self.tree.entries(old).is_some()) {
            return Err(Errno::ISDIR.into());
        }
        if let Some(first) = self.hard_links.get(&identity(found)) {
            self.tree.link(folder, name, *first);
            return Ok(());
        }
        let content = match found.file_type() {
            kind if kind.is_symlink() => Content::Link(fs::read_link(source)?.into_os_string().into_vec()),
            kind if kind.is_fifo() => Content::Pipe,
            kind if kind.is_file() => {
                Content::File(self.writer.add_all(Counted(File::open(source)?, &mut self.progress))?)
            }
            // Sockets and devices mean nothing in a guest.
            _ => return Ok(()),
        };
        let id = self.tree.add(folder, name, Node { attributes: attributes(found, owner), content });
        self.hard_links.extend((found.nlink() > 1).then_some((identity(found), id)));
        Ok(())
    }

    pub fn finish(mut self) -> Result<(), Error> {
        // A root from `mktemp -d` would shut out every other user.
        self.tree[Tree::ROOT].attributes.permissions = 0o755;
        self.writer.finish(&self.tree).map_err(cannot("write", self.image))
    }
}

/// The library OS has its own, and the host's never end.
fn is_virtual(path: &Path) -> bool {
    ["/dev", "/proc", "/sys"].iter().any(|folder| path == Path::new(folder))
}

/// By name. The folder is closed again, so that no depth runs out of descriptors.
fn list(folder: &Path) -> io::Result<Vec<(PathBuf, Metadata)>> {
    let entries = fs::read_dir(folder)?.map(|it| it.and_then(|it| Ok((PathBuf::from(it.file_name()), it.metadata()?))));
    let mut entries = entries.collect::<io::Result<Vec<_>>>()?;
    entries.sort_by(|(one, _), (other, _)| one.cmp(other));
    Ok(entries)
}

fn checked(name: &OsStr) -> Result<&[u8], Errno> {
    Some(name.as_bytes()).filter(|name| name.len() <= LONGEST_NAME).ok_or(Errno::NAMETOOLONG)
}

fn cannot_copy(source: &Path, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| format!("can't copy {} to the image's {}: {cause}", Shown(source), Shown(path)).into()
}

fn attributes(found: &Metadata, owner: Owner) -> Attributes {
    let (user, group) = if owner == Owner::AsOnHost { (found.uid(), found.gid()) } else { (0, 0) };
    let modified = (found.mtime(), found.mtime_nsec().try_into().unwrap_or(0));
    Attributes { permissions: (found.mode() & 0o7777) as u16, user, group, modified, ..Attributes::default() }
}

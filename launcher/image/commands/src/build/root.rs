//! An image's root while it is put together: its names in memory, and its files' data in the image already.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nabla_home::cannot;
use nabla_host::progress::Meter;
use nabla_image::Config;
use nabla_pack::{Content, Copier, Extent, Id, Node, Rules, Treatment, Tree, Writer};
use rustix::fs::{FileType, Stat};

use super::error::{Error, Result};
use super::executable::Executable;
use crate::accounts;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Root,
    AsOnHost,
}

pub struct Root<'a> {
    tree: Tree,
    writer: Writer<'a>,
    /// Of the file that `writer` fills.
    image: &'a Path,
    rules: BuildRules,
    /// The time of what is made here, and not copied.
    now: (i64, u32),
}

struct BuildRules {
    owner: Owner,
    /// By device and inode. They are left out, or an image of a folder above them would hold itself.
    own_folders: Vec<(u64, u64)>,
    meter: Meter,
    copied: u64,
    expected: u64,
}

impl Rules for &mut BuildRules {
    const KEEPS_EXTENDED_ATTRIBUTES: bool = false;

    fn treatment(&self, path: &Path, status: &Stat) -> Treatment {
        match FileType::from_raw_mode(status.st_mode) {
            FileType::CharacterDevice | FileType::BlockDevice => Treatment::LeaveOut,
            FileType::Directory if self.own_folders.contains(&(status.st_dev, status.st_ino)) => Treatment::LeaveOut,
            FileType::Directory if is_virtual(path) => Treatment::WithoutContents,
            _ => Treatment::Copy,
        }
    }

    fn owner(&self, status: &Stat) -> (u32, u32) {
        if self.owner == Owner::AsOnHost { (status.st_uid, status.st_gid) } else { (0, 0) }
    }

    fn count(&mut self, bytes: usize) {
        self.copied += bytes as u64;
        self.meter.show(self.copied, self.expected.max(self.copied));
    }
}

impl BuildRules {
    /// About how many bytes a folder's copy will take, for the meter.
    fn estimate(&self, source: &Path, path: &Path) -> u64 {
        let entries = fs::read_dir(source).into_iter().flatten().flatten();
        // The folder is closed before those in it are opened.
        let entries: Vec<_> = entries.filter_map(|it| Some((it.file_name(), it.metadata().ok()?))).collect();
        let bytes = entries.into_iter().map(|(name, found)| match path.join(&name) {
            _ if found.is_file() => found.len(),
            path if found.is_dir() && !is_virtual(&path) && !self.own_folders.contains(&(found.dev(), found.ino())) => {
                self.estimate(&source.join(name), &path)
            }
            _ => 0,
        });
        bytes.sum()
    }
}

/// The library OS has its own, and the host's never end.
fn is_virtual(path: &Path) -> bool {
    ["/dev", "/proc", "/sys"].iter().any(|folder| path == Path::new(folder))
}

impl<'a> Root<'a> {
    pub fn new(file: &'a File, image: &'a Path) -> Result<Self> {
        let own_folders = nabla_home::folder("").into_iter().chain([image.with_file_name("")]);
        let own_folders = own_folders.filter_map(|it| it.metadata().ok()).map(|it| (it.dev(), it.ino())).collect();
        let rules = BuildRules { owner: Owner::Root, own_folders, meter: Meter::new("copied"), copied: 0, expected: 0 };
        let (mut tree, now) = (Tree::default(), (nabla_image::now().cast_signed(), 0));
        tree[Tree::ROOT].attributes.modified = now;
        Ok(Self { tree, writer: Writer::new(file).map_err(cannot("write", image))?, image, rules, now })
    }

    /// The image's `path`, without links.
    pub fn real_path(&self, path: &Path) -> Result<PathBuf> {
        Ok(self.tree.real_path(path).map_err(cannot("follow", path))?)
    }

    pub fn has_file(&self, path: impl AsRef<Path>) -> bool {
        self.tree.file(path).is_some()
    }

    pub fn has_folder(&self, path: impl AsRef<Path>) -> bool {
        matches!(self.tree.find(path), Some(Content::Folder(_)))
    }

    pub fn record_accounts(&mut self, config: &mut Config) -> Result<()> {
        Ok(accounts::record(config, &self.tree, &mut self.writer).map_err(cannot("write", self.image))?)
    }

    pub fn executable(&mut self, path: &Path) -> Option<Executable> {
        let Extent { offset, size, .. } = self.tree.file(path)?;
        self.writer.flush().and_then(|()| File::open(self.image)).ok().map(|it| Executable::within(it, offset, size))
    }

    /// `whole` is for a message.
    fn make_folders(&mut self, path: &Path, whole: &Path) -> Result<Id> {
        Ok(self.tree.make_folders(path, self.now).map_err(cannot("make a folder in the image for", whole))?)
    }

    /// Adds what `make` gives, unless the image has something at `path`.
    fn add(&mut self, path: &Path, mode: u16, make: impl FnOnce(&mut Writer) -> io::Result<Content>) -> Result<()> {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(()) };
        let (folder, name) = (self.make_folders(parent, path)?, Tree::check_name(name).map_err(cannot("add", path))?);
        if self.tree.child(folder, name).is_none() {
            let mut node = Node::new(mode, make(&mut self.writer).map_err(cannot("write", self.image))?);
            node.attributes.modified = self.now;
            self.tree.add(folder, name, node);
        }
        Ok(())
    }

    pub fn add_folder(&mut self, path: impl AsRef<Path>, mode: u16) -> Result<()> {
        self.add(path.as_ref(), mode, |_| Ok(Content::Folder(Default::default())))
    }

    pub fn add_text(&mut self, path: &str, text: &str) -> Result<()> {
        self.add(path.as_ref(), 0o644, |writer| writer.add_all(text.as_bytes()).map(Content::File))
    }

    pub fn add_link(&mut self, path: &Path, target: &Path) -> Result<()> {
        self.add(path, 0o777, |_| Ok(Content::Link(target.as_os_str().as_bytes().into())))
    }

    /// Copies a file to `path`, or a folder's contents into it, over what is there.
    pub fn copy(&mut self, source: &Path, path: &Path, owner: Owner) -> Result<()> {
        let found = fs::metadata(source).map_err(cannot("read", source))?;
        if !found.is_file() && !found.is_dir() {
            return Err(Error::Special(source.into()));
        }
        self.rules.owner = owner;
        self.rules.expected += if found.is_dir() { self.rules.estimate(source, path) } else { found.len() };
        // As in Docker, a folder that is there keeps its mode.
        let kept =
            (self.has_folder(path) && owner == Owner::Root).then(|| self.make_folders(path, path)).transpose()?;
        let kept = kept.map(|id| (id, self.tree[id].attributes.clone()));
        Copier::new(&mut self.tree, &mut self.writer, &mut self.rules).copy(source, path)?;
        if let Some((id, attributes)) = kept {
            self.tree[id].attributes = attributes;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        // A root from `mktemp -d` would shut out every other user.
        self.tree[Tree::ROOT].attributes.permissions = 0o755;
        Ok(self.writer.finish(&self.tree).map(drop).map_err(cannot("write", self.image))?)
    }
}

//! The folder in which an image's root is put together. Nothing is written outside it, whatever links it holds.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use blk_client::progress::Meter;
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, mknodat, utimensat};
use tender_loader::Shown;

use super::links;
use crate::{Error, cannot, home};

const CHUNK: u64 = 16 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Root,
    AsOnHost,
}

pub struct Stage {
    root: PathBuf,
    /// Left out of what is copied, or an image of a folder above it would hold itself.
    own_folder: Option<(u64, u64)>,
    /// Folders get their modes and times last, when nothing more is written to them.
    folders: BTreeMap<PathBuf, (Metadata, Owner)>,
    /// The first copy of each file that has several names.
    hard_links: HashMap<(u64, u64), PathBuf>,
    meter: Meter,
    expected: u64,
    pub copied: u64,
}

fn identity(file: &Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}

impl Stage {
    pub fn new(root: PathBuf) -> Result<Self, Error> {
        make_folder(&root).map_err(cannot("make", &root))?;
        let own_folder = fs::metadata(home::folder("")?).ok().as_ref().map(identity);
        let meter = Meter::new("copied");
        Ok(Self {
            root,
            own_folder,
            folders: BTreeMap::new(),
            hard_links: HashMap::new(),
            meter,
            expected: 0,
            copied: 0,
        })
    }

    /// Where the image's `path` is on the host.
    pub fn locate(&self, path: impl AsRef<Path>) -> Result<PathBuf, Error> {
        links::resolve(&self.root, path.as_ref(), |_, _| Ok(()))
    }

    /// The image's `path`, without links.
    pub fn path_of(&self, path: &Path) -> Result<PathBuf, Error> {
        Ok(Path::new("/").join(self.locate(path)?.strip_prefix(&self.root).unwrap_or(path)))
    }

    /// As [`Self::locate`], but for a link itself, and making the folders above it.
    fn make_way(&self, path: &Path) -> Result<PathBuf, Error> {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return self.locate(path) };
        let parent = self.locate(parent)?;
        make_folder(&parent).map_err(cannot("make a folder in the image for", path))?;
        Ok(parent.join(name))
    }

    /// Calls `make` with the place for `path`, unless the image has something there.
    fn add(&self, path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<(), Error> {
        let place = self.make_way(path)?;
        if place.symlink_metadata().is_ok() { Ok(()) } else { make(&place).map_err(cannot("add", path)) }
    }

    pub fn add_folder(&self, path: impl AsRef<Path>, mode: u32) -> Result<(), Error> {
        self.add(path.as_ref(), |place| fs::create_dir(place).and_then(|()| set_mode(place, mode)))
    }

    pub fn add_text(&self, path: &str, text: &str) -> Result<(), Error> {
        self.add(path.as_ref(), |place| fs::write(place, text).and_then(|()| set_mode(place, 0o644)))
    }

    pub fn add_link(&self, path: &Path, target: &Path) -> Result<(), Error> {
        self.add(path, |place| symlink(target, place))
    }

    /// Copies a file to `path`, or a folder's contents into it, over what is there.
    pub fn copy(&mut self, source: &Path, path: &Path, owner: Owner) -> Result<(), Error> {
        let found = fs::metadata(source).map_err(cannot("read", source))?;
        if !found.is_file() && !found.is_dir() {
            return Err(
                format!("{} is neither a file nor a folder, so it can't go into an image", Shown(source)).into()
            );
        }
        self.expected += self.measure(source, &found);
        self.hard_links.clear();
        // As in Docker, a folder that is there keeps its mode.
        let is_there = self.locate(path)?.is_dir() && owner == Owner::Root;
        if found.is_dir() && is_there {
            self.copy_contents(source, path, owner)
        } else {
            self.copy_entry(source, found, path, owner)
        }
    }

    fn measure(&self, source: &Path, found: &Metadata) -> u64 {
        if !found.is_dir() || self.own_folder == Some(identity(found)) {
            return if found.is_file() { found.len() } else { 0 };
        }
        let entries = fs::read_dir(source).into_iter().flatten().flatten();
        entries.filter_map(|entry| Some(self.measure(&entry.path(), &entry.metadata().ok()?))).sum()
    }

    fn copy_contents(&mut self, source: &Path, path: &Path, owner: Owner) -> Result<(), Error> {
        let entries = fs::read_dir(source).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        for name in
            entries.map_err(cannot("read", source))?.into_iter().map(|entry| entry.file_name()).collect::<Vec<_>>()
        {
            let source = source.join(&name);
            let found = source.symlink_metadata().map_err(cannot("read", &source))?;
            if self.own_folder != Some(identity(&found)) && source != self.root {
                self.copy_entry(&source, found, &path.join(name), owner)?;
            }
        }
        Ok(())
    }

    fn copy_entry(&mut self, source: &Path, found: Metadata, path: &Path, owner: Owner) -> Result<(), Error> {
        if found.is_dir() {
            let place = self.locate(path)?;
            make_folder(&place).map_err(cannot("make a folder in the image for", source))?;
            self.folders.insert(place, (found, owner));
            // The library OS has its own, and the host's never end.
            let is_virtual = ["/dev", "/proc", "/sys"].iter().any(|folder| path == Path::new(folder));
            return if is_virtual { Ok(()) } else { self.copy_contents(source, path, owner) };
        }
        let place = self.make_way(path)?;
        match fs::remove_file(&place) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => Err(cannot("replace the image's", path)(cause)),
            _ => self.copy_leaf(source, &found, &place, owner).map_err(cannot("copy", source)),
        }
    }

    fn copy_leaf(&mut self, source: &Path, found: &Metadata, place: &Path, owner: Owner) -> io::Result<()> {
        match found.file_type() {
            kind if kind.is_symlink() => symlink(fs::read_link(source)?, place)?,
            kind if kind.is_fifo() => mknodat(CWD, place, FileType::Fifo, Mode::RUSR, 0)?,
            kind if kind.is_file() => match self.hard_links.get(&identity(found)) {
                Some(first) => return fs::hard_link(first, place),
                None => self.copy_bytes(&File::open(source)?, &File::create_new(place)?)?,
            },
            // Sockets and devices mean nothing in a guest.
            _ => return Ok(()),
        }
        if found.is_file() && found.nlink() > 1 {
            self.hard_links.insert(identity(found), place.into());
        }
        copy_attributes(found, place, owner)
    }

    fn copy_bytes(&mut self, source: &File, mut copy: &File) -> io::Result<()> {
        loop {
            let count = io::copy(&mut source.take(CHUNK), &mut copy)?;
            self.copied += count;
            self.meter.show(self.copied, self.expected.max(self.copied));
            if count < CHUNK {
                return Ok(());
            }
        }
    }

    /// Returns the finished folder.
    pub fn finish(self) -> Result<PathBuf, Error> {
        for (place, (found, owner)) in self.folders.iter().rev() {
            copy_attributes(found, place, *owner).map_err(cannot("set the mode of", place))?;
        }
        // A root from `mktemp -d` would shut out every other user.
        set_mode(&self.root, 0o755).map_err(cannot("set the mode of", &self.root))?;
        Ok(self.root)
    }
}

fn set_mode(place: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(place, Permissions::from_mode(mode))
}

/// Makes those above it too, all open to every user whatever the umask.
fn make_folder(place: &Path) -> io::Result<()> {
    if place.is_dir() {
        return Ok(());
    }
    place.parent().map_or(Ok(()), make_folder)?;
    fs::create_dir(place)?;
    set_mode(place, 0o755)
}

fn copy_attributes(found: &Metadata, place: &Path, owner: Owner) -> io::Result<()> {
    if owner == Owner::AsOnHost {
        // Only root can give a file away, and only to a user of its namespace. Otherwise the file becomes root's.
        _ = lchown(place, Some(found.uid()), Some(found.gid()));
    }
    if !found.is_symlink() {
        set_mode(place, found.mode())?;
    }
    let time = Timespec { tv_sec: found.mtime(), tv_nsec: found.mtime_nsec() };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(utimensat(CWD, place, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

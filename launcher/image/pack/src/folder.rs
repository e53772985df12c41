//! Copies a file or folder of the host into a root, for `build` and for the OCI runtime alike.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use crate::error::{Problem, fit};
use crate::{Attributes, Content, CopyError, Id, Node, Tree, Writer};

/// Linux's limit for a list of attributes, and for one value.
const LONGEST_ATTRIBUTE: usize = 64 << 10;
/// A file may have become a FIFO or a terminal since it was looked at.
const READING: OFlags = OFlags::NONBLOCK.union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Treatment {
    Copy,
    /// A folder is made, and left empty.
    WithoutContents,
    LeaveOut,
}

/// What differs between the users of a [`Copier`].
pub trait Rules {
    const KEEPS_EXTENDED_ATTRIBUTES: bool;

    /// It is asked about each entry of a folder. `path` is the image's.
    fn treatment(&self, path: &Path, status: &Stat) -> Treatment;

    /// The user and the group that a file has in the image.
    fn owner(&self, status: &Stat) -> (u32, u32);

    /// It is told of each piece of data that has been copied.
    fn count(&mut self, _bytes: usize) {}
}

/// What it copies replaces what the tree has, and folders are merged. It follows no link of the host's but those in the
/// path that it is given. Sockets are left out.
pub struct Copier<'a, 'b, R> {
    tree: &'a mut Tree,
    writer: &'a mut Writer<'b>,
    rules: R,
    /// The first copy of each file that has several names.
    hard_links: HashMap<Identity, Id>,
    /// What is being copied, on the host and in the image.
    from: PathBuf,
    to: PathBuf,
    buffer: Vec<u8>,
}

/// A device and an inode.
type Identity = (u64, u64);

fn identity(status: &Stat) -> Identity {
    (status.st_dev, status.st_ino)
}

/// A folder on the way down.
struct Level {
    id: Id,
    identity: Identity,
    /// Those still to be copied, the next one last.
    names: Vec<OsString>,
}

impl Level {
    fn read(folder: &File, id: Id) -> io::Result<Self> {
        let names =
            Dir::new(folder.try_clone()?)?.map(|it| it.map(|it| OsStr::from_bytes(it.file_name().to_bytes()).into()));
        let mut names: Vec<OsString> = names.collect::<Result<_, _>>()?;
        names.retain(|name| name != "." && name != "..");
        names.sort_by(|one, other| other.cmp(one));
        Ok(Self { id, identity: identity(&fs::fstat(folder)?), names })
    }
}

struct Counted<'a, R>(&'a File, &'a mut R);

impl<R: Rules> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|bytes| self.1.count(*bytes))
    }
}

impl<'a, 'b, R: Rules> Copier<'a, 'b, R> {
    pub fn new(tree: &'a mut Tree, writer: &'a mut Writer<'b>, rules: R) -> Self {
        let (from, to) = Default::default();
        Self { tree, writer, rules, hard_links: HashMap::new(), from, to, buffer: Vec::new() }
    }

    /// Copies a regular file or a folder to the image's absolute path `to`, and makes the folders above that.
    pub fn copy(mut self, from: &Path, to: &Path) -> Result<(), CopyError> {
        (self.from, self.to) = (from.into(), to.into());
        self.copy_top().map_err(|cause| CopyError { from: self.from, to: self.to, cause })
    }

    fn copy_top(&mut self) -> io::Result<()> {
        let top = File::from(fs::openat(CWD, &self.from, READING, Mode::empty())?);
        let status = fs::fstat(&top)?;
        let attributes = self.attributes(&status, Some(&top))?;
        if FileType::from_raw_mode(status.st_mode) == FileType::Directory {
            let id = self.tree.make_folders(&self.to, attributes.modified)?;
            self.tree[id].attributes = attributes;
            return self.copy_contents(top, id);
        }
        let to = self.to.clone();
        let (parent, name) = to.parent().zip(to.file_name()).ok_or(Errno::ISDIR)?;
        let parent = self.tree.make_folders(parent, attributes.modified)?;
        let name = self.free_name(parent, name)?;
        let content = Content::File(self.writer.add_all(Counted(&top, &mut self.rules))?);
        self.tree.add(parent, name, Node { attributes, content });
        Ok(())
    }

    /// Only one folder is open at a time, so no depth runs out of descriptors or of stack.
    fn copy_contents(&mut self, mut folder: File, id: Id) -> io::Result<()> {
        let mut levels = vec![Level::read(&folder, id)?];
        while let Some(level) = levels.last_mut() {
            if let Some(name) = level.names.pop() {
                self.from.push(&name);
                self.to.push(&name);
                if let Some((opened, inner)) = self.copy_entry(&folder, &name, level.id)? {
                    folder = opened;
                    levels.push(inner);
                    continue;
                }
            } else {
                levels.pop();
                let Some(above) = levels.last() else { break };
                folder = fs::openat(&folder, "..", READING, Mode::empty())?.into();
                if identity(&fs::fstat(&folder)?) != above.identity {
                    return Err(io::Error::other(Problem::Moved));
                }
            }
            self.from.pop();
            self.to.pop();
        }
        Ok(())
    }

    /// Returns a folder that has entries to copy.
    fn copy_entry(&mut self, folder: &File, name: &OsStr, parent: Id) -> io::Result<Option<(File, Level)>> {
        let status = fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let (kind, treatment) = (FileType::from_raw_mode(status.st_mode), self.rules.treatment(&self.to, &status));
        let open = || fs::openat(folder, name, READING | OFlags::NOFOLLOW, Mode::empty()).map(File::from);
        if treatment == Treatment::LeaveOut {
            return Ok(None);
        }
        if kind == FileType::Directory {
            let opened = (treatment == Treatment::Copy).then(open).transpose()?;
            let attributes = self.attributes(&status, opened.as_ref())?;
            // Only a link that is in the way calls for a walk from the root.
            let id = self.tree.folder_in(parent, name, attributes.modified);
            let id = id.or_else(|_| self.tree.make_folders(&self.to, attributes.modified))?;
            self.tree[id].attributes = attributes;
            let level = opened.as_ref().map(|opened| Level::read(opened, id)).transpose()?;
            return Ok(opened.zip(level).filter(|(_, level)| !level.names.is_empty()));
        }
        let new_name = self.free_name(parent, name)?;
        if let Some(first) = self.hard_links.get(&identity(&status)) {
            self.tree.link(parent, new_name, *first);
            return Ok(None);
        }
        let opened = (kind == FileType::RegularFile).then(open).transpose()?;
        let (major, minor) = (fs::major(status.st_rdev), fs::minor(status.st_rdev));
        let content = match (kind, &opened) {
            (_, Some(file)) => Content::File(self.writer.add_all(Counted(file, &mut self.rules))?),
            (FileType::Symlink, _) => Content::Link(fs::readlinkat(folder, name, [])?.into_bytes()),
            (FileType::CharacterDevice, _) => Content::CharacterDevice(major, minor),
            (FileType::BlockDevice, _) => Content::BlockDevice(major, minor),
            (FileType::Fifo, _) => Content::Pipe,
            _ => return Ok(None),
        };
        let attributes = self.attributes(&status, opened.as_ref())?;
        let id = self.tree.add(parent, new_name, Node { attributes, content });
        self.hard_links.extend((status.st_nlink > 1).then_some((identity(&status), id)));
        Ok(None)
    }

    /// Nothing takes the place of a folder.
    fn free_name<'n>(&self, parent: Id, name: &'n OsStr) -> Result<&'n [u8], Errno> {
        let name = Tree::check_name(name)?;
        if self.tree.child(parent, name).is_some_and(|old| self.tree.entries(old).is_some()) {
            return Err(Errno::ISDIR);
        }
        Ok(name)
    }

    fn attributes(&mut self, status: &Stat, file: Option<&File>) -> io::Result<Attributes> {
        let extended = file.filter(|_| R::KEEPS_EXTENDED_ATTRIBUTES).map(|file| self.extended(file));
        let (user, group) = self.rules.owner(status);
        Ok(Attributes {
            permissions: fit(status.st_mode & 0o7777, "its mode")?,
            user,
            group,
            modified: (status.st_mtime, fit(status.st_mtime_nsec, "its time")?),
            extended: extended.unwrap_or_default(),
        })
    }

    fn extended(&mut self, file: &File) -> BTreeMap<Vec<u8>, Vec<u8>> {
        self.buffer.resize(LONGEST_ATTRIBUTE, 0);
        let length = fs::flistxattr(file, &mut self.buffer[..]).unwrap_or(0);
        let list = self.buffer[..length].to_vec();
        // The host's labels mean nothing to a guest.
        let names = list.split(|byte| *byte == 0).filter(|name| !matches!(*name, b"" | b"security.selinux"));
        let read = |name: &[u8]| {
            let length = fs::fgetxattr(file, name, &mut self.buffer[..]).ok()?;
            Some((name.into(), self.buffer[..length].into()))
        };
        names.filter_map(read).collect()
    }
}

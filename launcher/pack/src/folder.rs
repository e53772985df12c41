//! Packs a folder of the host.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, Stat};

use crate::metadata::fit;
use crate::{Attributes, Content, Id, Node, Tree, Writer};

/// Each folder on the way down is held open.
const DEEPEST: usize = 512;
/// Linux's limit for a list of attributes, and for one value.
const LONGEST_ATTRIBUTE: usize = 64 << 10;

/// Writes all of `root` to `out`, with the user and group that `owners` gives for each file's own. It follows no link
/// below `root`. Sockets are left out, and a folder of another file system is left empty.
pub fn folder(root: &Path, owners: impl Fn(u32, u32) -> (u32, u32), out: &File) -> io::Result<()> {
    let mut packer = Packer {
        writer: Writer::new(out)?,
        tree: Tree::default(),
        owners: &owners,
        linked: BTreeMap::new(),
        path: root.into(),
        buffer: vec![0; LONGEST_ATTRIBUTE],
    };
    match packer.add_root() {
        Ok(()) => packer.writer.finish(&packer.tree),
        Err(cause) => Err(io::Error::new(cause.kind(), format!("{:?}: {cause}", packer.path))),
    }
}

struct Packer<'a> {
    writer: Writer<'a>,
    tree: Tree,
    owners: &'a dyn Fn(u32, u32) -> (u32, u32),
    /// The files with several names, by device and inode.
    linked: BTreeMap<(u64, u64), Id>,
    /// What is being read, for a message.
    path: PathBuf,
    buffer: Vec<u8>,
}

impl Packer<'_> {
    fn add_root(&mut self) -> io::Result<()> {
        let root = File::open(&self.path)?;
        let status = fs::fstat(&root)?;
        self.tree[Tree::ROOT].attributes = self.attributes(&status, Some(&root))?;
        self.add_entries(&root, status.st_dev, Tree::ROOT, 0)
    }

    fn add_entries(&mut self, folder: &File, device: u64, id: Id, depth: usize) -> io::Result<()> {
        if depth > DEEPEST {
            return Err(io::Error::other(format!("it lies more than {DEEPEST} folders deep")));
        }
        let names = Dir::read_from(folder)?.map(|entry| entry.map(|it| it.file_name().to_bytes().to_vec()));
        let mut names = names.collect::<Result<Vec<_>, _>>()?;
        names.sort();
        for name in names.iter().filter(|name| !matches!(&name[..], b"." | b"..")) {
            self.path.push(OsStr::from_bytes(name));
            let status = fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?;
            if let Some((child, opened)) = self.add(folder, name, &status, id)?
                && status.st_dev == device
            {
                self.add_entries(&opened, device, child, depth + 1)?;
            }
            self.path.pop();
        }
        Ok(())
    }

    /// Returns a folder, whose entries are still to be added.
    fn add(&mut self, folder: &File, name: &[u8], status: &Stat, parent: Id) -> io::Result<Option<(Id, File)>> {
        let (kind, identity) = (FileType::from_raw_mode(status.st_mode), (status.st_dev, status.st_ino));
        if let Some(id) = self.linked.get(&identity) {
            self.tree.link(parent, name, *id);
            return Ok(None);
        }
        let how = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let is_opened = matches!(kind, FileType::RegularFile | FileType::Directory);
        let opened = is_opened.then(|| fs::openat(folder, name, how, Mode::empty()).map(File::from)).transpose()?;
        let (major, minor) = (fs::major(status.st_rdev), fs::minor(status.st_rdev));
        let content = match (kind, &opened) {
            (FileType::RegularFile, Some(file)) => Content::File(self.writer.add(file, fit(status.st_size, "it")?)?),
            (FileType::Directory, _) => Content::Folder(BTreeMap::new()),
            (FileType::Symlink, _) => Content::Link(fs::readlinkat(folder, name, [])?.into_bytes()),
            (FileType::CharacterDevice, _) => Content::CharacterDevice(major, minor),
            (FileType::BlockDevice, _) => Content::BlockDevice(major, minor),
            (FileType::Fifo, _) => Content::Pipe,
            _ => return Ok(None),
        };
        let attributes = self.attributes(status, opened.as_ref())?;
        let id = self.tree.add(parent, name, Node { attributes, content });
        if kind == FileType::Directory {
            return Ok(opened.map(|opened| (id, opened)));
        }
        if status.st_nlink > 1 {
            self.linked.insert(identity, id);
        }
        Ok(None)
    }

    fn attributes(&mut self, status: &Stat, file: Option<&File>) -> io::Result<Attributes> {
        let mut extended = BTreeMap::new();
        if let Some(file) = file
            && let Ok(length) = fs::flistxattr(file, &mut self.buffer[..])
        {
            let names = self.buffer[..length].to_vec();
            // The host's labels mean nothing to a guest.
            for name in names.split(|byte| *byte == 0).filter(|name| !matches!(*name, b"" | b"security.selinux")) {
                if let Ok(length) = fs::fgetxattr(file, name, &mut self.buffer[..]) {
                    extended.insert(name.into(), self.buffer[..length].into());
                }
            }
        }
        let (user, group) = (self.owners)(status.st_uid, status.st_gid);
        let modified = (status.st_mtime, fit(status.st_mtime_nsec, "its time")?);
        Ok(Attributes { permissions: fit(status.st_mode & 0o7777, "its mode")?, user, group, modified, extended })
    }
}

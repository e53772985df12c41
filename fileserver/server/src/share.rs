//! A shared folder or file, and the files in it that the guest knows of.
//!
//! Each is held by a descriptor and never by a path, so no rename or link that comes later changes what it means.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use file_protocol::{Attributes, Time};
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Stat, Statx, StatxFlags, StatxTimestamp, fstat, makedev,
    openat2, statat, statx,
};
use rustix::io::{Errno, Result};
use rustix::path::DecInt;

use crate::attributes::SET_ID;
use crate::container_root::ContainerRoot;
use crate::journal::Saved;
use crate::owners::Owners;

/// A device and an inode number.
type Identity = (u64, u64);

fn identity(status: &Stat) -> Identity {
    (status.st_dev, status.st_ino)
}

pub fn identity_of(file: &OwnedFd) -> Result<Identity> {
    fstat(file).map(|status| identity(&status))
}

fn status_of(file: &OwnedFd) -> Result<Statx> {
    statx(file, c"", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS | StatxFlags::BTIME)
}

pub struct Node {
    /// Opened with `O_PATH`.
    pub file: OwnedFd,
    pub kind: FileType,
    pub identity: Identity,
    pub references: u64,
    /// For a directory: how far below the root it was last seen.
    depth: usize,
    pub reader: Option<Arc<OwnedFd>>,
    /// Opened with `O_NOATIME`.
    unnoticed_reader: Option<Arc<OwnedFd>>,
    /// A directory's further readers, by their numbers and whether they have `O_NOATIME`.
    cursors: BTreeMap<(u32, bool), Arc<OwnedFd>>,
    pub writer: Option<Arc<OwnedFd>>,
    /// It is in a container's root, where a write may move it to the upper layer.
    may_be_copied_up: bool,
    /// Holds the locks of `fcntl`.
    pub locker: Option<OwnedFd>,
    /// When it was last looked at.
    pub has_set_id: Cell<bool>,
    /// The directory and the name, if it stands for just one of a file's names.
    only_name: Option<(u64, Box<[u8]>)>,
}

impl Node {
    fn new(file: OwnedFd, identity: Identity, mode: u32) -> Self {
        let (references, depth, reader, unnoticed_reader, writer, locker, only_name) = Default::default();
        let (kind, has_set_id) = (FileType::from_raw_mode(mode), Cell::new(mode & SET_ID != 0));
        Self {
            file,
            kind,
            identity,
            references,
            depth,
            reader,
            unnoticed_reader,
            cursors: BTreeMap::new(),
            writer,
            may_be_copied_up: false,
            locker,
            has_set_id,
            only_name,
        }
    }

    pub fn status(&self) -> Result<Statx> {
        status_of(&self.file)
    }

    pub fn device(&self) -> u64 {
        self.identity.0
    }

    pub fn path(&self) -> DecInt {
        path_of(&self.file)
    }

    pub fn has_content(&self) -> bool {
        matches!(self.kind, FileType::RegularFile | FileType::Directory)
    }

    /// Never a device or a FIFO, which would have effects, or wait.
    pub fn open(&self, access: OFlags) -> Result<OwnedFd> {
        if self.has_content() { reopen(&self.file, access | OFlags::NONBLOCK) } else { Err(Errno::INVAL) }
    }

    pub fn reader(&mut self) -> Result<&Arc<OwnedFd>> {
        let reader = match self.reader.take() {
            Some(reader) => reader,
            // Whoever has just made a file may read it, whatever its mode.
            None => self.open(OFlags::RDONLY).map(Arc::new).or_else(|error| self.writer.clone().ok_or(error))?,
        };
        Ok(self.reader.insert(reader))
    }

    /// One that leaves the access time alone, if it `keeps_time`.
    pub fn reader_for(&mut self, keeps_time: bool) -> Result<&Arc<OwnedFd>> {
        if !keeps_time {
            return self.reader();
        }
        let reader = self.unnoticed_reader.take();
        let reader = reader.map_or_else(|| self.open(OFlags::RDONLY | OFlags::NOATIME).map(Arc::new), Ok)?;
        Ok(self.unnoticed_reader.insert(reader))
    }

    /// The reader for one of a directory's listings.
    pub fn cursor(&mut self, number: u32, keeps_time: bool) -> Result<Arc<OwnedFd>> {
        if number == 0 {
            return self.reader_for(keeps_time).cloned();
        }
        let access = if keeps_time { OFlags::DIRECTORY | OFlags::NOATIME } else { OFlags::DIRECTORY };
        match self.cursors.entry((number, keeps_time)) {
            Entry::Occupied(known) => Ok(known.get().clone()),
            Entry::Vacant(place) => Ok(place.insert(reopen(&self.file, access)?.into()).clone()),
        }
    }

    pub fn writer(&mut self) -> Result<&Arc<OwnedFd>> {
        let writer = self.writer.take().map_or_else(|| self.open_for_writing().map(Arc::new), Ok)?;
        Ok(self.writer.insert(writer))
    }

    /// Under fuse-overlayfs, a reader that is open already would stay with the lower layer's file.
    pub fn open_for_writing(&mut self) -> Result<OwnedFd> {
        let writer = self.open(OFlags::WRONLY)?;
        if std::mem::take(&mut self.may_be_copied_up) {
            self.reader = self.reader.take().map(|old| self.open(OFlags::RDONLY).map_or(old, Arc::new));
            self.unnoticed_reader = None;
        }
        Ok(writer)
    }
}

/// Leads to the file itself, also if that is a symbolic link: the working directory is `/proc/self/fd`.
fn path_of(file: &OwnedFd) -> DecInt {
    DecInt::new(file.as_raw_fd())
}

pub fn reopen(file: &OwnedFd, flags: OFlags) -> Result<OwnedFd> {
    openat2(CWD, path_of(file), flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::empty())
}

pub struct Share {
    pub read_only: bool,
    pub container_root: Option<ContainerRoot>,
    pub owners: Owners,
    pub root: u64,
    nodes: BTreeMap<u64, Node>,
    /// The root's first.
    devices: Vec<u64>,
}

impl Share {
    pub fn new(root: OwnedFd, read_only: bool, container_root: Option<ContainerRoot>, owners: Owners) -> Result<Self> {
        let owners = if container_root.is_some() { owners.in_container_root() } else { owners };
        let mut share =
            Self { read_only, container_root, owners, root: 0, nodes: BTreeMap::new(), devices: Vec::new() };
        share.root = share.adopt(root, (0, b""), 0)?.node;
        Ok(share)
    }

    pub fn node(&self, number: u64) -> Result<&Node> {
        self.nodes.get(&number).ok_or(Errno::STALE)
    }

    pub fn node_mut(&mut self, number: u64) -> Result<&mut Node> {
        self.nodes.get_mut(&number).ok_or(Errno::STALE)
    }

    pub fn number(&mut self, device: u64, inode: u64) -> u64 {
        let index = self.devices.iter().position(|known| *known == device).unwrap_or_else(|| {
            self.devices.push(device);
            self.devices.len() - 1
        });
        numbered(inode, index)
    }

    /// An overlay copies up only the name through which a file of its lower layers is changed. So each name of such a
    /// file needs a descriptor of its own, and gets its number by listing the device once more.
    fn number_for_name(&mut self, (device, inode): Identity, place: (u64, &[u8])) -> Result<u64> {
        let indices = self.devices.iter().enumerate().filter(|(_, known)| **known == device);
        let mut numbers = indices.map(|(index, _)| numbered(inode, index));
        let is_same =
            |node: &Node| node.only_name.as_ref().is_some_and(|(directory, name)| (*directory, &**name) == place);
        let known = numbers.clone().find(|number| self.nodes.get(number).is_some_and(is_same));
        match known.or_else(|| numbers.find(|number| !self.nodes.contains_key(number))) {
            Some(number) => Ok(number),
            None if self.devices.len() > usize::from(u16::MAX) => Err(Errno::OVERFLOW),
            None => {
                self.devices.push(device);
                Ok(numbered(inode, self.devices.len() - 1))
            }
        }
    }

    /// Adds a reference to the node of `file`, which was found as `name` in `directory`.
    pub fn adopt_child(&mut self, directory: u64, name: &[u8], file: OwnedFd) -> Result<Attributes> {
        self.adopt(file, (directory, name), self.node(directory)?.depth + 1)
    }

    fn adopt(&mut self, file: OwnedFd, place: (u64, &[u8]), depth: usize) -> Result<Attributes> {
        let status = status_of(&file)?;
        let identity = (makedev(status.stx_dev_major, status.stx_dev_minor), status.stx_ino);
        let may_be_copied_up = self.container_root.is_some();
        let mut new = Node { depth, may_be_copied_up, ..Node::new(file, identity, status.stx_mode.into()) };
        let mut number = self.number(identity.0, identity.1);
        if status.stx_nlink > 1 && new.kind != FileType::Directory && self.is_untouched(&status) {
            number = self.number_for_name(identity, place)?;
            new.only_name = Some((place.0, place.1.into()));
        }
        let node = self.nodes.entry(number).or_insert(new);
        if node.identity != identity {
            return Err(Errno::OVERFLOW);
        }
        node.references += 1;
        self.describe(number, &status)
    }

    fn is_untouched(&self, status: &Statx) -> bool {
        self.container_root.is_some_and(|root| root.is_untouched(status))
    }

    /// What the journal is to keep of a node.
    pub fn save(&self, share: u32, number: u64, is_watched: bool) -> Option<Saved> {
        let Node { file, identity, references, reader, unnoticed_reader, writer, locker, .. } =
            self.nodes.get(&number)?;
        let opened = [reader.as_deref(), unnoticed_reader.as_deref(), writer.as_deref(), locker.as_ref()];
        let opened = opened.map(|file| file.map_or(-1, AsRawFd::as_raw_fd));
        let (file, identity, references) = (file.as_raw_fd(), *identity, *references);
        Some(Saved { share, number, identity, references, is_watched, file, opened })
    }

    /// The reverse. `take` gives the descriptor of a number, if that is still the node's file.
    pub fn restore(&mut self, saved: &Saved, mut take: impl FnMut(RawFd) -> Option<OwnedFd>) -> Option<()> {
        let Saved { number, identity: identity @ (device, inode), references, opened, .. } = *saved;
        let file = if number == self.root { self.nodes.remove(&number)?.file } else { take(saved.file)? };
        let mode = fstat(&file).ok()?.st_mode;
        let [reader, unnoticed_reader, writer, locker] = opened.map(take);
        let [reader, unnoticed_reader, writer] = [reader, unnoticed_reader, writer].map(|file| file.map(Arc::new));
        // A file that its maker may not open is read through its writer.
        let (reader, writer) = if opened[0] == opened[2] { (reader.clone(), reader) } else { (reader, writer) };
        let index = usize::from(u16::try_from((number ^ inode).rotate_left(16)).ok()?);
        self.devices.resize(self.devices.len().max(index + 1), u64::MAX);
        self.devices[index] = device;
        let node = Node { references, reader, unnoticed_reader, writer, locker, ..Node::new(file, identity, mode) };
        self.nodes.insert(number, Node { may_be_copied_up: self.container_root.is_some(), ..node });
        Some(())
    }

    /// True if that was the node's end.
    pub fn release(&mut self, number: u64, references: u64) -> Result<bool> {
        let node = self.node_mut(number)?;
        node.references = node.references.saturating_sub(references);
        Ok(node.references == 0 && number != self.root && self.nodes.remove(&number).is_some())
    }

    pub fn attributes(&self, number: u64) -> Result<Attributes> {
        self.describe(number, &self.node(number)?.status()?)
    }

    fn describe(&self, number: u64, status: &Statx) -> Result<Attributes> {
        let time = |it: StatxTimestamp| Time { seconds: it.tv_sec, nanoseconds: it.tv_nsec };
        let (node, device) = (self.node(number)?, makedev(status.stx_dev_major, status.stx_dev_minor));
        let (uid, gid) = self.owners.of(node, status);
        let index = self.devices.iter().position(|known| *known == device);
        node.has_set_id.set(u32::from(status.stx_mode) & SET_ID != 0);
        Ok(Attributes {
            node: number,
            inode: index.map_or(number, |index| numbered(status.stx_ino, index)),
            is_untouched: self.is_untouched(status),
            mode: status.stx_mode.into(),
            links: status.stx_nlink,
            uid,
            gid,
            size: status.stx_size,
            blocks: status.stx_blocks,
            device: makedev(status.stx_rdev_major, status.stx_rdev_minor),
            accessed: time(status.stx_atime),
            modified: time(status.stx_mtime),
            changed: time(status.stx_ctime),
            created: (status.stx_mask & StatxFlags::BTIME.bits() != 0).then(|| time(status.stx_btime)),
        })
    }

    /// Refuses a directory that the host has moved out of the share. What is put in it then isn't the guest's to see.
    pub fn check_inside(&mut self, number: u64) -> Result<()> {
        static UP: [[u8; 3]; 64] = [*b"../"; 64];
        let (root, node) = (self.node(self.root)?.identity, self.node(number)?);
        let ancestor = |path| statat(&node.file, path, AtFlags::empty()).ok().as_ref().map(identity);
        if node.kind != FileType::Directory
            || number == self.root
            || UP.as_flattened().get(..3 * node.depth).and_then(ancestor) == Some(root)
        {
            return Ok(());
        }
        let parent = |of: &OwnedFd| openat2(of, c"..", OFlags::PATH, Mode::empty(), ResolveFlags::empty());
        let (mut directory, mut below, mut depth) = (parent(&node.file)?, node.identity, 1);
        loop {
            match identity(&fstat(&directory)?) {
                here if here == root => break,
                here if here == below => return Err(Errno::NOENT),
                here => (directory, below, depth) = (parent(&directory)?, here, depth + 1),
            }
        }
        self.node_mut(number).map(|node| node.depth = depth)
    }
}

/// `index` is its device's.
fn numbered(inode: u64, index: usize) -> u64 {
    inode ^ (index as u64).rotate_right(16)
}

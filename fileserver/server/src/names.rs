//! Finding, listing, making and removing names. Each call takes one name in one directory, and follows no link: the
//! guest walks paths itself, in its own tree.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use file_protocol::{Attributes, Change, Collision, Field, Listed, Name, New};
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, RawDir, RenameFlags, ResolveFlags, SeekFrom};
use rustix::io::{Errno, Result};

use crate::attributes::SET_ID;
use crate::share::{Share, identity_of, reopen};

impl Share {
    fn open_name(&self, directory: u64, name: &[u8], flags: OFlags, mode: Mode) -> Result<OwnedFd> {
        let held = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let held = if self.container_root.is_some() { held | ResolveFlags::NO_XDEV } else { held };
        fs::openat2(&self.node(directory)?.file, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, mode, held)
    }

    pub fn look_up(&mut self, directory: u64, name: Name) -> Result<Attributes> {
        let file = self.open_name(directory, name.text(), OFlags::PATH, Mode::empty())?;
        self.adopt_child(directory, name.text(), file)
    }

    /// The number that the name's node has, or would have.
    pub fn number_of(&mut self, directory: u64, name: Name) -> Result<u64> {
        let status = fs::statat(&self.node(directory)?.file, name.text(), AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(self.number(status.st_dev, status.st_ino))
    }

    pub fn list(&mut self, directory: u64, reader: &OwnedFd, position: u64, room: usize) -> Result<Vec<u8>> {
        let device = self.node(directory)?.device();
        fs::seek(reader, SeekFrom::Start(position))?;
        let (mut buffer, mut listing) = ([MaybeUninit::uninit(); 8 << 10], Vec::new());
        let mut entries = RawDir::new(reader, &mut buffer);
        while let Some(entry) = entries.next().transpose()? {
            let Some(name) = Name::new(entry.file_name().to_bytes()) else { continue };
            let (node, mode, before) =
                (self.number(device, entry.ino()), entry.file_type().as_raw_mode(), listing.len());
            Listed { name, node, mode, next: entry.next_entry_cookie() }.put(&mut listing);
            if listing.len() > room {
                listing.truncate(before);
                break;
            }
        }
        Ok(listing)
    }

    pub fn read_link(&self, link: u64) -> Result<Vec<u8>> {
        Ok(fs::readlinkat(&self.node(link)?.file, c"", Vec::new())?.into_bytes())
    }

    pub fn create(&mut self, directory: u64, name: Name, new: New, target: &[u8]) -> Result<Attributes> {
        let (kind, parent) = (FileType::from_raw_mode(new.mode), &self.node(directory)?.file);
        let mode = self.first_mode(kind, new)?;
        match kind {
            FileType::RegularFile => {
                return self.create_file(directory, name.text(), OFlags::CREATE | OFlags::EXCL, new);
            }
            FileType::Directory => fs::mkdirat(parent, name.text(), mode),
            FileType::Symlink => fs::symlinkat(target, parent, name.text()),
            FileType::Fifo | FileType::Socket => fs::mknodat(parent, name.text(), kind, mode, 0),
            _ => Err(Errno::PERM),
        }?;
        self.finish_creating(directory, name, new, Vec::new())
    }

    /// For a name that has just been made. If it is a regular file's, the first of `open` that is that file made it.
    pub fn finish_creating(&mut self, directory: u64, name: Name, new: New, open: Vec<OwnedFd>) -> Result<Attributes> {
        let made = self.look_up(directory, name)?;
        let node = self.node_mut(made.node)?;
        if node.kind == FileType::RegularFile && node.writer.is_none() {
            node.writer = open.into_iter().find(|file| identity_of(file) == Ok(node.identity)).map(Arc::new);
        }
        self.give(made, new)
    }

    pub fn create_unnamed(&mut self, directory: u64, new: New) -> Result<Attributes> {
        self.create_file(directory, b".", OFlags::TMPFILE, new)
    }

    fn create_file(&mut self, directory: u64, name: &[u8], flags: OFlags, new: New) -> Result<Attributes> {
        let mode = self.first_mode(FileType::RegularFile, new)?;
        let file = self.open_name(directory, name, flags | OFlags::RDWR, mode)?;
        let made = self.adopt_child(directory, name, reopen(&file, OFlags::PATH)?)?;
        self.node_mut(made.node)?.writer = Some(Arc::new(file));
        self.give(made, new)
    }

    /// A file gets its set-ID bits only once it has its owner.
    fn first_mode(&self, kind: FileType, new: New) -> Result<Mode> {
        let mode = self.check_mode(kind, new.mode)?;
        Ok(if kind == FileType::Directory { mode } else { mode - Mode::SUID - Mode::SGID })
    }

    /// Where owners can't be set, as on FAT, the file has the one that the host gave it.
    fn give(&self, made: Attributes, New { mode, uid, gid }: New) -> Result<Attributes> {
        let node = self.node(made.node)?;
        let is_changed = (made.uid, made.gid) != (uid, gid) && self.owners.set(node, Some(uid), Some(gid)).is_ok();
        let lacks_set_id = mode & SET_ID != 0 && !matches!(node.kind, FileType::Directory | FileType::Symlink);
        if lacks_set_id {
            self.change(made.node, Change { permissions: Some(mode), ..Change::default() })?;
        }
        if is_changed || lacks_set_id { self.attributes(made.node) } else { Ok(made) }
    }

    pub fn link(&self, directory: u64, name: Name, file: u64) -> Result<()> {
        let node = self.node(file)?;
        let is_device = matches!(node.kind, FileType::CharacterDevice | FileType::BlockDevice);
        if is_device || !self.allows_privileges() && u32::from(node.status()?.stx_mode) & SET_ID != 0 {
            return Err(Errno::PERM);
        }
        fs::linkat(CWD, node.path(), &self.node(directory)?.file, name.text(), AtFlags::SYMLINK_FOLLOW)
    }

    pub fn remove(&self, directory: u64, name: Name) -> Result<()> {
        let parent = &self.node(directory)?.file;
        match fs::unlinkat(parent, name.text(), AtFlags::empty()) {
            Err(Errno::ISDIR) => fs::unlinkat(parent, name.text(), AtFlags::REMOVEDIR),
            outcome => outcome,
        }
    }

    pub fn rename(&mut self, from: (u64, Name), to: (u64, Name), collision: Collision) -> Result<()> {
        self.check_inside(to.0)?;
        let (old, new) = (&self.node(from.0)?.file, &self.node(to.0)?.file);
        let flags = match collision {
            Collision::Replace => RenameFlags::empty(),
            Collision::Refuse => RenameFlags::NOREPLACE,
            Collision::Exchange => RenameFlags::EXCHANGE,
        };
        fs::renameat_with(old, from.1.text(), new, to.1.text(), flags)
    }
}

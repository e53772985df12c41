//! Sends a tree of files, or what of the root differs from the image.
//!
//! The root and the image are compared name by name. So a folder that was moved, or made anew, needs no special case.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;

use libos_erofs::Image;
use libos_launch::exec::PIECE;
use libos_launch::files::{Change, Extended, GENERATED, Header, Job, LONGEST_PATH, SHRUNK};
use linux_raw_sys::general::O_RDONLY;

use super::channel::Channel;
use crate::fs::attributes::{Attributes, Kind};
use crate::fs::file::OpenFile;
use crate::fs::filesystem::{FileSystem, Ino, Name, Origin};
use crate::fs::image::ImageFs;
use crate::fs::listing::Listing;
use crate::fs::tree::Entry;
use crate::fs::walk::{Caller, Links, Path};
use crate::memory::user::Sink;
use crate::platform::convert::to_usize;
use crate::tty::Context;
use crate::{Errno, Result, memory};

/// How many names of a folder are listed at a time.
const BATCH: usize = 128;

/// A folder that the walk is in.
struct Folder {
    entry: Entry,
    open: Rc<OpenFile>,
    path_length: usize,
    /// The image's folder of the same path.
    original: Option<Ino>,
    /// The rest of a batch of names, each with the image's file of the same path.
    ahead: Vec<(Vec<u8>, Option<Ino>)>,
}

struct Walk<'a, 'b> {
    channel: &'a mut Channel<'b>,
    path: &'a mut Vec<u8>,
    /// If only what differs from it is wanted.
    image: Option<ImageFs>,
    sends_data: bool,
    folders: Vec<Folder>,
    /// How many of those have been sent. One that is unchanged waits until something in it has changed.
    sent_folders: usize,
    /// For each file with several names, by its device and number, the path under which it was sent.
    first_names: BTreeMap<(u64, Ino), Vec<u8>>,
    buffer: Vec<u8>,
}

pub fn read(top: Entry, job: Job, channel: &mut Channel, path: &mut Vec<u8>, cx: &mut Context) -> Result<()> {
    let image = match job {
        Job::Describe => return channel.write_header(&describe(&top, &top.inode.attributes(cx)?, b"", cx)?, cx),
        _ if top.inode.filesystem().is_volatile() => return Err(Errno(GENERATED)),
        Job::ReadChanges | Job::ListChanges => Some(Image::parse(cx.machine().root).or(Err(Errno::EUCLEAN))?),
        _ => None,
    };
    let (image, sends_data, buffer) = (image.map(ImageFs::new), job != Job::ListChanges, alloc::vec![0; 4 * PIECE]);
    let (folders, first_names) = Default::default();
    let mut walk = Walk { channel, path, image, sends_data, folders, sent_folders: 0, first_names, buffer };
    walk.visit(top, image.map(|it| it.root()), cx)?;
    while let Some((entry, original)) = walk.next(cx)? {
        walk.visit(entry, original, cx)?;
    }
    Ok(())
}

/// Without a size.
fn describe(entry: &Entry, attributes: &Attributes, path: &[u8], cx: &mut Context) -> Result<Header> {
    let (filesystem, ino) = (entry.inode.filesystem(), entry.inode.ino);
    let extended = match filesystem.extended(ino, cx) {
        Err(Errno::EOPNOTSUPP) => Vec::new(),
        all => all?,
    };
    let extended = extended.into_iter().filter(|(name, _)| Extended::is_copied(name));
    Ok(Header {
        path: path.into(),
        mode: attributes.kind.mode() | attributes.permissions,
        device: attributes.device,
        user: attributes.uid,
        group: attributes.gid,
        seconds: attributes.modified.seconds.cast_unsigned(),
        nanoseconds: attributes.modified.nanoseconds,
        target: if attributes.kind == Kind::Symlink { filesystem.read_link(ino, cx)? } else { Vec::new() },
        extended: extended.map(|(name, value)| Extended { name, value }).collect(),
        ..Header::default()
    })
}

fn open(entry: &Entry, cx: &mut Context) -> Result<Rc<OpenFile>> {
    Caller::system(cx).open_found(entry.clone(), O_RDONLY, 0, cx)
}

/// None if the file is the image's own, or only a place for a mount.
fn compare(filesystem: &dyn FileSystem, ino: Ino, original: Option<Ino>) -> Option<Change> {
    match filesystem.origin(ino) {
        Origin::Boot => None,
        Origin::Image if original == Some(ino) => None,
        _ => Some(if original.is_some() { Change::Changed } else { Change::Added }),
    }
}

impl Folder {
    /// Returns false at the end. Files that are known to be as the image has them are left out.
    fn list_more(&mut self, image: Option<ImageFs>, cx: &mut Context) -> Result<bool> {
        let (listing, mut batch) = (self.open.downcast::<Listing>().ok_or(Errno::ENOTDIR)?, Vec::new());
        let outcome = listing.list(&self.open, cx, |listed| {
            let has_room = batch.len() < BATCH;
            if has_room && !matches!(listed.name, b"." | b"..") {
                batch.push((listed.name.to_vec(), listed.ino, listed.kind));
            }
            has_room
        });
        if !self.entry.is_removed() {
            outcome?;
        }
        let has_more = !batch.is_empty();
        for (name, ino, kind) in batch.into_iter().rev() {
            let find = |(image, directory): (ImageFs, _)| image.find(Name { directory, name: &name });
            let original = image.zip(self.original).map_or(Ok(None), find)?;
            let is_file = kind.is_some_and(|kind| kind != Kind::Directory);
            if image.is_none() || !is_file || compare(self.entry.inode.filesystem(), ino, original).is_some() {
                self.ahead.push((name, original));
            }
        }
        Ok(has_more)
    }
}

impl Walk<'_, '_> {
    fn set_path(&mut self, folder_length: usize, name: &[u8]) -> Result<()> {
        self.path.truncate(folder_length);
        self.path.extend((folder_length != 0).then_some(b'/').iter().chain(name));
        if self.path.len() <= LONGEST_PATH { Ok(()) } else { Err(Errno::ENAMETOOLONG) }
    }

    /// Passes over a file that has gone since it was listed.
    fn next(&mut self, cx: &mut Context) -> Result<Option<(Entry, Option<Ino>)>> {
        while let Some(folder) = self.folders.last_mut() {
            let Some((name, original)) = folder.ahead.pop() else {
                self.path.truncate(folder.path_length);
                self.channel.give_way(cx)?;
                if !folder.list_more(self.image, cx)? {
                    self.folders.pop();
                    self.sent_folders = self.sent_folders.min(self.folders.len());
                }
                continue;
            };
            let (length, path) = (folder.path_length, Path { start: folder.entry.clone(), text: name });
            self.set_path(length, &path.text)?;
            match Caller::system(cx).resolve(&path, Links::Keep, cx) {
                Err(Errno::ENOENT) => {}
                found => return Ok(Some((found?, original))),
            }
        }
        Ok(None)
    }

    fn visit(&mut self, entry: Entry, original: Option<Ino>, cx: &mut Context) -> Result<()> {
        let (filesystem, kind) = (entry.inode.filesystem(), entry.inode.kind);
        let change = self.image.map_or(Some(Change::Added), |_| compare(filesystem, entry.inode.ino, original));
        if let Some(change) = change.filter(|_| kind != Kind::Socket) {
            self.send_folders(cx)?;
            self.send(&entry, change, cx)?;
        }
        if kind != Kind::Directory || filesystem.is_volatile() {
            return Ok(());
        }
        let original = original.filter(|ino| self.image.is_some_and(|image| image.kind(*ino) == Ok(Kind::Directory)));
        let (open, path_length) = (open(&entry, cx)?, self.path.len());
        self.folders.push(Folder { entry: entry.clone(), open, path_length, original, ahead: Vec::new() });
        if change.is_some() {
            self.sent_folders = self.folders.len();
            original.map_or(Ok(()), |original| self.send_deleted(&entry, original, cx))?;
        }
        Ok(())
    }

    fn send_folders(&mut self, cx: &mut Context) -> Result<()> {
        while let Some(Folder { entry, path_length, .. }) = self.folders.get(self.sent_folders) {
            let header = describe(entry, &entry.inode.attributes(cx)?, &self.path[..*path_length], cx)?;
            self.channel.write_header(&Header { change: Change::Changed, ..header }, cx)?;
            self.sent_folders += 1;
        }
        Ok(())
    }

    /// The names of the image's folder that this one lacks.
    fn send_deleted(&mut self, folder: &Entry, original: Ino, cx: &mut Context) -> Result<()> {
        let (image, length, mut position) = (self.image.ok_or(Errno::EINVAL)?, self.path.len(), 0);
        loop {
            let mut names = Vec::new();
            image.entries(original, position, &mut |listed| {
                names.push(listed.name.to_vec());
                position = listed.next;
                names.len() < BATCH
            })?;
            if names.is_empty() {
                return Ok(());
            }
            for name in names.iter().filter(|name| !matches!(&name[..], b"." | b"..")) {
                self.set_path(length, name)?;
                match folder.inode.filesystem().lookup(Name { directory: folder.inode.ino, name }, cx) {
                    Err(Errno::ENOENT) => {
                        let header = Header { path: self.path.clone(), change: Change::Deleted, ..Header::default() };
                        self.channel.write_header(&header, cx)?;
                    }
                    found => _ = found?,
                }
            }
        }
    }

    fn send(&mut self, entry: &Entry, change: Change, cx: &mut Context) -> Result<()> {
        let attributes = entry.inode.attributes(cx)?;
        let header = Header { change, ..describe(entry, &attributes, self.path, cx)? };
        if self.sends_data && attributes.links > 1 && attributes.kind != Kind::Directory {
            let identity = (entry.inode.superblock.device, entry.inode.ino);
            if let Some(first) = self.first_names.get(&identity) {
                return self.channel.write_header(&Header { is_hard_link: true, target: first.clone(), ..header }, cx);
            }
            memory::ensure_room_for_records(self.path.len(), cx)?;
            self.first_names.insert(identity, self.path.clone());
        }
        if !self.sends_data || attributes.kind != Kind::Regular {
            return self.channel.write_header(&header, cx);
        }
        let (open, size, mut done) = (open(entry, cx)?, attributes.size, 0);
        self.channel.write_header(&Header { size, ..header }, cx)?;
        while done < size {
            let most = to_usize(size - done).min(self.buffer.len());
            let count = open.file.read_at(&open, &mut Sink::slice(&mut self.buffer[..most]), done, cx)?;
            if count == 0 {
                return Err(Errno(SHRUNK));
            }
            self.channel.write(&self.buffer[..count], cx)?;
            done += count as u64;
        }
        Ok(())
    }
}

//! Makes the files that the host sends. A file replaces another only once it is whole, and no folder replaces or gives
//! way to anything else.

use alloc::format;
use alloc::vec::Vec;

use libos_launch::files::{GENERATED, Header, IN_MEMORY};
use linux_raw_sys::general::{O_TRUNC, O_WRONLY, RESOLVE_BENEATH};

use super::channel::Channel;
use crate::fs::attributes::{Change, Kind};
use crate::fs::changing::Expectation;
use crate::fs::file::Timestamp;
use crate::fs::naming::{Collision, Wanted};
use crate::fs::permission::Identity;
use crate::fs::tree::Entry;
use crate::fs::walk::{Caller, Links, Path};
use crate::memory::user::Source;
use crate::platform::convert::to_usize;
use crate::sched::time;
use crate::tty::Context;
use crate::{Errno, Result};

struct Destination {
    top: Entry,
    /// No link leads it out of `top`.
    caller: Caller,
}

pub fn write(top: Entry, channel: &mut Channel, path: &mut Vec<u8>, cx: &mut Context) -> Result<()> {
    let mut caller = Caller::system(cx);
    if !top.inode.is_directory() {
        return Err(Errno::ENOTDIR);
    } else if top != caller.root {
        (caller.root, caller.limits) = (top.clone(), RESOLVE_BENEATH);
    }
    // The folders that are being filled, which get their times and modes afterwards.
    let (destination, mut folders) = (Destination { top, caller }, Vec::<(Entry, Header)>::new());
    loop {
        let next = channel.read_header(cx)?;
        let holds_next = |folder: &[u8]| next.iter().any(|it| it.path.strip_prefix(folder).is_some_and(is_inside));
        while let Some((entry, header)) = folders.pop_if(|(_, header)| !holds_next(&header.path)) {
            path.clone_from(&header.path);
            set_attributes(&entry, &header, cx)?;
        }
        let Some(header) = next else { return Ok(()) };
        path.clone_from(&header.path);
        folders.extend(destination.add(&header, channel, cx)?.map(|folder| (folder, header)));
    }
}

fn is_inside(rest: &[u8]) -> bool {
    rest.starts_with(b"/")
}

fn check_lasting(entry: &Entry, cx: &Context) -> Result<()> {
    match entry.inode.filesystem() {
        filesystem if filesystem.is_volatile() => Err(Errno(GENERATED)),
        filesystem if filesystem.is_in_memory() && cx.machine().launch.arguments.is_empty() => Err(Errno(IN_MEMORY)),
        _ => entry.mount.check_writable(),
    }
}

impl Destination {
    /// An archive needn't list the folders above its files.
    fn folder(&self, path: &[u8], cx: &mut Context) -> Result<Entry> {
        let mut entry = self.top.clone();
        for name in path.split(|byte| *byte == b'/').filter(|name| !name.is_empty()) {
            let step = Path { start: entry, text: name.into() };
            entry = match self.caller.resolve(&step, Links::Follow, cx) {
                Err(Errno::ENOENT) => {
                    check_lasting(&step.start, cx)?;
                    self.caller.make(&step, &Wanted::new(Kind::Directory, 0o755), cx)?
                }
                found => found?,
            };
        }
        Ok(entry)
    }

    /// Returns a folder that is still to get its attributes.
    fn add(&self, header: &Header, channel: &mut Channel, cx: &mut Context) -> Result<Option<Entry>> {
        let kind = Kind::from_mode(header.mode).ok_or(Errno::EINVAL)?;
        let (parent, name) =
            header.path.split_at(header.path.iter().rposition(|it| *it == b'/').map_or(0, |it| it + 1));
        let path = Path { start: self.folder(parent, cx)?, text: name.into() };
        let old = match self.caller.resolve(&path, Links::Keep, cx) {
            Err(Errno::ENOENT) => None,
            found => Some(found?),
        };
        match check_lasting(old.as_ref().unwrap_or(&path.start), cx) {
            // An archive of a whole root has `/proc` too.
            Err(_) if kind == Kind::Directory && old.as_ref().is_some_and(|old| old.inode.kind == kind) => {
                return Ok(None);
            }
            outcome => outcome?,
        }
        match (old, kind) {
            (None, Kind::Directory) => self.caller.make(&path, &Wanted::new(kind, header.mode | 0o700), cx).map(Some),
            (None, _) => self.make(&path, kind, header, channel, cx).map(|()| None),
            (Some(old), Kind::Directory) => old.inode.is_directory().then_some(Some(old)).ok_or(Errno::ENOTDIR),
            (Some(old), _) if old.inode.is_directory() => Err(Errno::EISDIR),
            // A file that is mounted can only be written over.
            (Some(old), Kind::Regular) if old.is_mount_root() && old.inode.kind == kind && !header.is_hard_link => {
                self.fill(&old, O_TRUNC, header.size, channel, cx).map(|()| None)
            }
            (Some(_), _) => {
                let draft = Path { start: path.start.clone(), text: format!(".solo5-nabla-{}", time::wall(cx)).into() };
                self.make(&draft, kind, header, channel, cx)?;
                let outcome = self.caller.rename(&draft, &path, Collision::Replace, cx);
                // It also stays if both were names of one file.
                _ = self.caller.unlink(&draft, cx);
                outcome.map(|()| None)
            }
        }
    }

    /// A failure leaves nothing.
    fn make(&self, path: &Path, kind: Kind, header: &Header, channel: &mut Channel, cx: &mut Context) -> Result<()> {
        if header.is_hard_link {
            let first = Path { start: self.top.clone(), text: header.target.clone() };
            return self.caller.link(&self.caller.resolve(&first, Links::Keep, cx)?, path, cx);
        }
        let wanted = Wanted { kind, permissions: 0o600, device: header.device, target: &header.target };
        let entry = self.caller.make(path, &wanted, cx)?;
        let filled = if header.size == 0 { Ok(()) } else { self.fill(&entry, 0, header.size, channel, cx) };
        filled.and_then(|()| set_attributes(&entry, header, cx)).inspect_err(|_| _ = self.caller.unlink(path, cx))
    }

    fn fill(&self, entry: &Entry, flags: u32, size: u64, channel: &mut Channel, cx: &mut Context) -> Result<()> {
        let (open, mut left) = (self.caller.open_found(entry.clone(), O_WRONLY | flags, 0, cx)?, size);
        while left != 0 {
            let mut bytes = channel.read(to_usize(left), cx)?;
            left -= bytes.len() as u64;
            while !bytes.is_empty() {
                match open.file.write(&open, &mut Source::slice(bytes), cx)? {
                    0 => return Err(Errno::ENOSPC),
                    count => bytes = &bytes[count..],
                }
            }
        }
        Ok(())
    }
}

fn set_attributes(entry: &Entry, header: &Header, cx: &mut Context) -> Result<()> {
    let time = Some(Timestamp { seconds: header.seconds.cast_signed(), nanoseconds: header.nanoseconds });
    let permissions = (entry.inode.kind != Kind::Symlink).then_some(header.mode & 0o7777);
    let change = Change { permissions, accessed: time, modified: time, ..Change::default() };
    // A host's folder takes only the owners and attributes that its user may give.
    let is_hosts = entry.inode.filesystem().as_folder().is_some();
    match entry.inode.change(&Change { uid: Some(header.user), gid: Some(header.group), ..change }, cx) {
        Err(Errno::EPERM | Errno::EINVAL) if is_hosts => entry.inode.change(&change, cx)?,
        outcome => outcome?,
    }
    for it in &header.extended {
        match Identity::root(cx).set_extended(entry, &it.name, Some(&it.value), Expectation::default(), cx) {
            Err(Errno::EOPNOTSUPP) => {}
            Err(Errno::EPERM) if is_hosts => {}
            outcome => outcome?,
        }
    }
    Ok(())
}

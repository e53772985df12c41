//! Turns a guest's headers into an archive's members, and back.

use std::io::{self, Read, Take, Write};

use libos_launch::files::{Change, Extended, Header, LONGEST_PATH};
use nabla_pack::{Attributes, LONGEST_NAME};
use rustix::fs::{FileType, makedev};

use crate::archive::tar::{Kind, Member};
use crate::archive::{Error, shown};

const LARGEST_FILE: u64 = 1 << 60;

/// The files that a guest sends. Reading it gives the data of the last.
///
/// Whatever the guest does, they form a tree: the top comes first, under the empty path, and each other file lies in
/// the folder that came last or in one above that. No name is `..`, so no path leads through a link or out of the top.
pub struct Members<R> {
    stream: Take<R>,
    has_begun: bool,
    /// The innermost folder in which the next file may lie.
    folder: Option<Vec<u8>>,
}

fn malformed() -> io::Error {
    io::Error::other("the guest's answer is malformed")
}

fn is_plain(path: &[u8]) -> bool {
    let is_name = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && name.len() <= LONGEST_NAME;
    is_text(path) && path.split(|byte| *byte == b'/').all(is_name)
}

fn is_text(path: &[u8]) -> bool {
    (1..=LONGEST_PATH).contains(&path.len()) && !path.contains(&0)
}

/// The path of its folder, and its name.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.iter().rposition(|byte| *byte == b'/').map_or((&[], path), |slash| (&path[..slash], &path[slash + 1..]))
}

impl<R: Read> Members<R> {
    pub fn new(stream: R) -> Self {
        Self { stream: stream.take(0), has_begun: false, folder: None }
    }

    /// None at the end. A file that was deleted is an empty one.
    pub fn next(&mut self) -> io::Result<Option<(Member, Change)>> {
        io::copy(self, &mut io::sink())?;
        let start = self.piece(4)?;
        if start.is_empty() {
            return Ok(None);
        }
        let length = start.try_into().ok().and_then(Header::length).ok_or_else(malformed)?;
        let header = Header::decode(&self.piece(length)?).ok_or_else(malformed)?;
        let change = header.change;
        let member = member(header).filter(|it| self.enter(it)).ok_or_else(malformed)?;
        self.stream.set_limit(member.size);
        Ok(Some((member, change)))
    }

    /// The first.
    pub fn top(&mut self) -> io::Result<Member> {
        self.next()?.map(|(member, _)| member).ok_or_else(|| io::Error::other("it is a socket, which can't be copied"))
    }

    fn piece(&mut self, most: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.stream.get_mut().take(most as u64).read_to_end(&mut bytes).map(|_| bytes)
    }

    /// Returns whether it has a place in the tree.
    fn enter(&mut self, Member { path, kind, .. }: &Member) -> bool {
        let (parent, is_top) = (split(path).0, !std::mem::replace(&mut self.has_begun, true));
        let is_open = |folder: &Vec<u8>| {
            parent.is_empty() || folder.strip_prefix(parent).is_some_and(|rest| matches!(rest, [] | [b'/', ..]))
        };
        let fits = match is_top {
            true => path.is_empty() && !matches!(kind, Kind::HardLink(_)),
            false => is_plain(path) && self.folder.as_ref().is_some_and(is_open),
        };
        self.folder = if *kind == Kind::Folder { Some(path.clone()) } else { (!is_top).then(|| parent.into()) };
        fits
    }
}

impl<R: Read> Read for Members<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.stream.read(buffer)? {
            0 if self.stream.limit() != 0 && !buffer.is_empty() => Err(malformed()),
            count => Ok(count),
        }
    }
}

fn member(header: Header) -> Option<Member> {
    let Header { path, mode, user, group, seconds, nanoseconds, size, target, .. } = header;
    let kind = match header.change {
        Change::Deleted => Some(Kind::File).filter(|_| size == 0 && !path.is_empty())?,
        _ if header.is_hard_link => is_plain(&target).then_some(Kind::HardLink(target))?,
        _ => Kind::of_mode(mode, header.device, || target)?,
    };
    let is_sound = nanoseconds < 1_000_000_000
        && size <= if kind == Kind::File { LARGEST_FILE } else { 0 }
        && !matches!(&kind, Kind::Link(target) if !is_text(target));
    let extended = header.extended.into_iter().filter(|it| Extended::is_copied(&it.name) && is_text(&it.name));
    let attributes = Attributes {
        permissions: (mode & 0o7777).try_into().ok()?,
        user,
        group,
        modified: (seconds.cast_signed(), nanoseconds),
        extended: extended.map(|it| (it.name, it.value)).collect(),
    };
    is_sound.then_some(Member { path, kind, attributes, size })
}

/// For a guest. The member's data must follow.
pub fn write_header(out: &mut impl Write, Member { path, kind, attributes, size }: Member) -> io::Result<()> {
    let is_hard_link = matches!(kind, Kind::HardLink(_));
    let (kind, device, target) = match kind {
        Kind::File => (FileType::RegularFile, 0, Vec::new()),
        Kind::Folder => (FileType::Directory, 0, Vec::new()),
        Kind::Link(target) => (FileType::Symlink, 0, target),
        Kind::HardLink(target) => (FileType::RegularFile, 0, target),
        Kind::CharacterDevice(major, minor) => (FileType::CharacterDevice, makedev(major, minor), Vec::new()),
        Kind::BlockDevice(major, minor) => (FileType::BlockDevice, makedev(major, minor), Vec::new()),
        Kind::Pipe => (FileType::Fifo, 0, Vec::new()),
    };
    if path.len() > LONGEST_PATH {
        return Err(Error::LongPath.into());
    }
    let Attributes { permissions, user, group, modified: (seconds, nanoseconds), extended } = attributes;
    let extended = extended.into_iter().filter(|(name, _)| Extended::is_copied(name));
    let header = Header {
        path,
        change: Change::Added,
        mode: kind.as_raw_mode() | u32::from(permissions),
        device,
        user,
        group,
        seconds: seconds.cast_unsigned(),
        nanoseconds,
        size,
        is_hard_link,
        target,
        extended: extended.map(|(name, value)| Extended { name, value }).collect(),
    };
    let too_long = || io::Error::other(format!("{} has more than 500 KiB of extended attributes", shown(&header.path)));
    out.write_all(&header.encode().ok_or_else(too_long)?)
}

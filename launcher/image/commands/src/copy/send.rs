//! Sends the host's files, or an archive's, to a guest.
//!
//! A guest may be changing those files through a shared folder. So each is opened once, by its last name in a folder
//! that is held open, and no link that it could put there is followed.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};

use libos_launch::files::{Extended, LONGEST_PATH};
use nabla_host::descriptors;
use nabla_pack::Attributes;
use rustix::fs::{self, CWD, Dir, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use super::at;
use crate::archive::tar::{self, Kind, Member};
use crate::archive::{self, BadMember, writing};
use crate::files::write_header;

/// Of an extended attribute, and of the list of their names.
const LARGEST_VALUE: usize = 64 << 10;

/// A file that has been found, and not opened for reading.
pub struct Top {
    location: OwnedFd,
    status: Stat,
    /// For messages.
    path: Vec<u8>,
}

struct Sender<'a, W> {
    out: &'a mut W,
    keeps_owners: bool,
    /// For each file with several names, by its device and number, the path under which it was sent.
    first_names: HashMap<(u64, u64), Vec<u8>>,
    buffer: Vec<u8>,
}

impl Top {
    pub fn open(path: &[u8], follows_link: bool) -> io::Result<Self> {
        let top = Self::within(CWD, path, path.into(), if follows_link { OFlags::empty() } else { OFlags::NOFOLLOW })?;
        let is_socket = FileType::from_raw_mode(top.status.st_mode) == FileType::Socket;
        if is_socket { Err(io::Error::other("it is a socket")) } else { Ok(top) }
    }

    fn within(folder: impl AsFd, name: &[u8], path: Vec<u8>, flags: OFlags) -> io::Result<Self> {
        let location = fs::openat(folder, name, OFlags::PATH | OFlags::CLOEXEC | flags, Mode::empty())?;
        Ok(Self { status: fs::fstat(&location)?, location, path })
    }

    pub fn is_folder(&self) -> bool {
        FileType::from_raw_mode(self.status.st_mode).is_dir()
    }

    /// Under an empty name, only its contents are sent.
    pub fn send(&self, name: &[u8], keeps_owners: bool, out: &mut impl Write) -> io::Result<()> {
        Sender { out, keeps_owners, first_names: HashMap::new(), buffer: vec![0; LARGEST_VALUE] }.send(self, name)
    }
}

impl<W: Write> Sender<'_, W> {
    /// It recurses no deeper than a path is long.
    fn send(&mut self, file: &Top, path: &[u8]) -> io::Result<()> {
        let Some((member, open)) = self.describe(file, path).map_err(at(&file.path))? else { return Ok(()) };
        let size = member.size;
        if !path.is_empty() {
            write_header(self.out, member)?;
        }
        let Some(open) = open else { return Ok(()) };
        if !file.is_folder() {
            return match io::copy(&mut open.take(size), self.out)? == size {
                true => Ok(()),
                false => Err(super::refusal(&file.path, "became shorter as it was read; try again")),
            };
        }
        for entry in Dir::new(OwnedFd::from(open))? {
            let entry = entry.map_err(at(&file.path))?;
            let name = entry.file_name().to_bytes();
            if !matches!(name, b"." | b"..") {
                let shown = [&file.path, &b"/"[..], name].concat();
                let inner = Top::within(&file.location, name, shown.clone(), OFlags::NOFOLLOW).map_err(at(&shown))?;
                self.send(&inner, &[path, if path.is_empty() { b"" } else { b"/" }, name].concat())?;
            }
        }
        Ok(())
    }

    /// A folder, or a file whose data is to be sent, comes open. None for a socket.
    fn describe(&mut self, file: &Top, path: &[u8]) -> io::Result<Option<(Member, Option<File>)>> {
        let Top { location, status, .. } = file;
        if path.len() > LONGEST_PATH {
            return Err(Errno::NAMETOOLONG.into());
        }
        let is_link = FileType::from_raw_mode(status.st_mode).is_symlink();
        let target = if is_link { fs::readlinkat(location, "", Vec::new())?.into_bytes() } else { Vec::new() };
        let Some(mut kind) = Kind::of_mode(status.st_mode, status.st_rdev, || target) else { return Ok(None) };
        if kind != Kind::Folder && status.st_nlink > 1 {
            let first = self.first_names.entry((status.st_dev, status.st_ino)).or_insert_with(|| path.into());
            kind = if first == path { kind } else { Kind::HardLink(first.clone()) };
        }
        let open =
            matches!(kind, Kind::File | Kind::Folder).then(|| File::open(descriptors::path(location))).transpose()?;
        let (user, group) = if self.keeps_owners { (status.st_uid, status.st_gid) } else { (0, 0) };
        let attributes = Attributes {
            permissions: (status.st_mode & 0o7777).try_into().unwrap_or(0),
            user,
            group,
            modified: (status.st_mtime, status.st_mtime_nsec.try_into().unwrap_or(0)),
            extended: open.as_ref().map(|open| self.extended(open)).transpose()?.unwrap_or_default(),
        };
        let size = if kind == Kind::File { status.st_size.cast_unsigned() } else { 0 };
        Ok(Some((Member { path: path.into(), kind, attributes, size }, open)))
    }

    fn extended(&mut self, file: &File) -> io::Result<BTreeMap<Vec<u8>, Vec<u8>>> {
        let names = match fs::flistxattr(file, &mut self.buffer[..]) {
            Err(Errno::OPNOTSUPP) => Vec::new(),
            length => self.buffer[..length?].to_vec(),
        };
        let read = |name: &[u8]| {
            let length = fs::fgetxattr(file, name, &mut self.buffer[..])?;
            Ok((name.into(), self.buffer[..length].into()))
        };
        names.split(|byte| *byte == 0).filter(|name| Extended::is_copied(name)).map(read).collect()
    }
}

/// Its members keep their owners, as in Docker.
pub fn archive(tar: &File, out: &mut impl Write) -> io::Result<()> {
    let (mut tar, in_input) = (BufReader::with_capacity(1 << 16, tar), at(b"the standard input"));
    while let Some(mut member) = tar::next(&mut tar).map_err(&in_input)? {
        let plain = |path: &[u8]| {
            let cause = BadMember::OutsideDestination;
            archive::plain(path).ok_or_else(|| in_input(archive::Error::Member { path: path.into(), cause }))
        };
        if let Kind::HardLink(target) = &mut member.kind {
            *target = plain(target)?;
        }
        member.path = plain(&member.path)?;
        let size = member.size;
        if !member.path.is_empty() || member.kind != Kind::Folder {
            write_header(out, member)?;
        }
        if io::copy(&mut (&mut tar).take(size), out)? != size {
            return Err(in_input(archive::Error::CutShort));
        }
        io::copy(&mut (&mut tar).take(writing::padding(size).len() as u64), &mut io::sink())?;
    }
    Ok(())
}

//! Makes a hostile guest's files on the host.
//!
//! Each is made by its last name in a folder that is held open, and no link is followed. A file replaces another only
//! once it is whole. No device is made, and nothing is set-user-ID unless its owner is kept too.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use nabla_host::text::say;
use nabla_pack::Attributes;
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, ResolveFlags, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

use super::at;
use crate::archive::shown;
use crate::archive::tar::{Kind, Member};
use crate::files::{Members, split};

const PIECE: u64 = 64 << 10;
const SET_IDS: u32 = 0o6000;
const NO_LINK: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);

struct Folder {
    file: OwnedFd,
    /// For messages.
    path: Vec<u8>,
    /// What it gets once it is full. The destination keeps its own.
    attributes: Option<Attributes>,
}

struct Extraction {
    /// The destination, the top, and those below it that the next file may lie in.
    folders: Vec<Folder>,
    keeps_owners: bool,
}

/// `top` has been taken from `members`, and gets `name` in `folder`. If that is empty, it is `folder` itself.
pub fn extract<R: Read>(
    folder: &[u8],
    name: &[u8],
    top: Member,
    members: &mut Members<R>,
    keeps_owners: bool,
) -> io::Result<()> {
    let file =
        fs::open(folder, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).map_err(at(folder))?;
    let destination = || file.try_clone().map(|file| Folder { file, path: folder.into(), attributes: None });
    let mut extraction = Extraction { folders: vec![destination()?], keeps_owners };
    match name {
        b"" if top.kind == Kind::Folder => extraction.folders.push(destination()?),
        b"" => return Err(io::Error::other("it is no folder")),
        name => extraction.add(name, top, members)?,
    }
    while let Some((member, _)) = members.next()? {
        extraction.leave(2 + member.path.iter().filter(|byte| **byte == b'/').count())?;
        let name = split(&member.path).1.to_vec();
        extraction.add(&name, member, members)?;
    }
    extraction.leave(1)
}

impl Extraction {
    /// Finishes all folders but so many.
    fn leave(&mut self, kept: usize) -> io::Result<()> {
        for Folder { file, path, attributes } in self.folders.split_off(kept.min(self.folders.len())).iter().rev() {
            attributes.iter().try_for_each(|it| self.set_attributes(file, it)).map_err(at(path))?;
        }
        Ok(())
    }

    fn innermost(&self) -> &Folder {
        self.folders.last().expect("the destination stays")
    }

    fn add(&mut self, name: &[u8], member: Member, data: &mut impl Read) -> io::Result<()> {
        let Folder { file: parent, path, .. } = self.innermost();
        let path = [path.strip_suffix(b"/").unwrap_or(path), b"/", name].concat();
        let old = match fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => None,
            found => Some(FileType::from_raw_mode(found.map_err(at(&path))?.st_mode)),
        };
        match (&member.kind, old) {
            (Kind::CharacterDevice(..) | Kind::BlockDevice(..), _) => {
                say(format_args!("{} is left out, since a guest's device would be one of the host's", shown(&path)));
                Ok(())
            }
            (Kind::Folder, None | Some(FileType::Directory)) => {
                let file = enter(parent, name, old.is_none()).map_err(at(&path))?;
                // They don't wait, since those of a deep tree could take gigabytes.
                set_extended(&file, &member.attributes).map_err(at(&path))?;
                let attributes = Some(Attributes { extended: Default::default(), ..member.attributes });
                self.folders.push(Folder { file, path, attributes });
                Ok(())
            }
            (Kind::Folder, _) => Err(at(&path)(Errno::NOTDIR)),
            (_, Some(FileType::Directory)) => Err(at(&path)(Errno::ISDIR)),
            (_, None) => self.make(name, &member, data).map_err(at(&path)),
            (_, Some(_)) => self.replace(name, &member, data).map_err(at(&path)),
        }
    }

    fn replace(&self, name: &[u8], member: &Member, data: &mut impl Read) -> io::Result<()> {
        let (parent, draft) = (&self.innermost().file, format!(".solo5-nabla-{:.12}", nabla_image::new_id()?));
        self.make(draft.as_bytes(), member, data)?;
        let outcome = fs::renameat(parent, &draft, parent, name);
        // It also stays if both were names of one file.
        _ = fs::unlinkat(parent, &draft, AtFlags::empty());
        Ok(outcome?)
    }

    /// A failure leaves nothing.
    fn make(&self, name: &[u8], Member { kind, attributes, .. }: &Member, data: &mut impl Read) -> io::Result<()> {
        let (parent, private) = (&self.innermost().file, Mode::RUSR | Mode::WUSR);
        let outcome = match kind {
            Kind::HardLink(target) => {
                let ((folder, first), top) = (split(target), &self.folders.get(1).ok_or(Errno::INVAL)?.file);
                let (flags, inside) = (OFlags::PATH | NO_LINK, ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS);
                let folder = fs::openat2(top, [b"./", folder, b"/."].concat(), flags, Mode::empty(), inside)?;
                return Ok(fs::linkat(folder, first, parent, name, AtFlags::empty())?);
            }
            Kind::Link(target) => {
                fs::symlinkat(&target[..], parent, name)?;
                self.set_owner(attributes, |user, group| {
                    fs::chownat(parent, name, user, group, AtFlags::SYMLINK_NOFOLLOW)
                })
                .and_then(|()| Ok(fs::utimensat(parent, name, &times(attributes), AtFlags::SYMLINK_NOFOLLOW)?))
            }
            Kind::Pipe => {
                fs::mknodat(parent, name, FileType::Fifo, private, 0)?;
                let pipe = fs::openat(parent, name, OFlags::RDONLY | OFlags::NONBLOCK | NO_LINK, Mode::empty());
                pipe.map_err(Into::into).and_then(|pipe| self.set_attributes(&pipe, attributes))
            }
            _ => {
                let file = fs::openat(parent, name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | NO_LINK, private)?;
                fill(file.into(), data).and_then(|file| self.set_attributes(&file.into(), attributes))
            }
        };
        outcome.inspect_err(|_| _ = fs::unlinkat(parent, name, AtFlags::empty()))
    }

    fn set_owner(
        &self,
        &Attributes { user, group, .. }: &Attributes,
        change: impl FnOnce(Option<Uid>, Option<Gid>) -> rustix::io::Result<()>,
    ) -> io::Result<()> {
        match self.keeps_owners {
            false => Ok(()),
            // That number would leave the file ours.
            true if user == u32::MAX || group == u32::MAX => Err(Errno::INVAL.into()),
            true => change(Some(Uid::from_raw(user)), Some(Gid::from_raw(group))).map_err(|cause| {
                io::Error::other(format!("can't give it the owner {user}:{group}: {cause}; leave out -a"))
            }),
        }
    }

    fn set_attributes(&self, file: &OwnedFd, attributes: &Attributes) -> io::Result<()> {
        set_extended(file, attributes)?;
        self.set_owner(attributes, |user, group| fs::fchown(file, user, group))?;
        let permissions = u32::from(attributes.permissions) & if self.keeps_owners { !0 } else { !SET_IDS };
        fs::fchmod(file, Mode::from_raw_mode(permissions))?;
        Ok(fs::futimens(file, &times(attributes))?)
    }
}

fn set_extended(file: &OwnedFd, attributes: &Attributes) -> rustix::io::Result<()> {
    for (name, value) in attributes.extended.iter().filter(|(name, _)| name.starts_with(b"user.")) {
        match fs::fsetxattr(file, &name[..], value, XattrFlags::empty()) {
            Err(Errno::OPNOTSUPP) => {}
            outcome => outcome?,
        }
    }
    Ok(())
}

fn enter(parent: &OwnedFd, name: &[u8], is_new: bool) -> rustix::io::Result<OwnedFd> {
    if is_new {
        fs::mkdirat(parent, name, Mode::RWXU)?;
    }
    let folder = fs::openat(parent, name, OFlags::RDONLY | OFlags::DIRECTORY | NO_LINK, Mode::empty())?;
    // An earlier copy may have left it read-only.
    let mode = Mode::from_raw_mode(fs::fstat(&folder)?.st_mode);
    if !mode.contains(Mode::RWXU) {
        _ = fs::fchmod(&folder, mode | Mode::RWXU);
    }
    Ok(folder)
}

fn times(&Attributes { modified: (seconds, nanoseconds), .. }: &Attributes) -> Timestamps {
    let time = Timespec { tv_sec: seconds, tv_nsec: nanoseconds.into() };
    Timestamps { last_access: time, last_modification: time }
}

/// A whole piece of zeroes becomes a hole.
fn fill(file: File, data: &mut impl Read) -> io::Result<File> {
    let (mut piece, mut size) = (Vec::new(), 0);
    while data.take(PIECE).read_to_end(&mut piece)? != 0 {
        let end = size + piece.len() as u64;
        if end - size == PIECE && piece[0] == 0 && piece[1..] == piece[..piece.len() - 1] {
            file.set_len(end)?;
        } else {
            file.write_all_at(&piece, size)?;
        }
        size = end;
        piece.clear();
    }
    Ok(file)
}

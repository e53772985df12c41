//! Gives an empty volume the files, owner and mode of an image's folder, as Docker does.
//!
//! Nothing is unpacked on the host, so owners and devices need no privileges. A guest may have written the volume, so a
//! confined helper does the work.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::rc::Rc;

use libos_erofs::{Image, Inode};
use libos_ext4::{self as ext4, Change, ExtendedName, Ino, Name, NewNode, ROOT, Time, Volume};
use nabla_host::helpers::VOLUME_FILLER;
use nabla_host::{process, signals};
use rustix::fs::FileType;

use crate::Error;
use crate::device::Device;
use crate::ext4::{CACHE_LIMIT, INODES_WHEN_NEW};

const LOST_AND_FOUND: &[u8] = b"lost+found";
const DONE: &str = "done";

#[derive(Clone, Copy)]
pub struct ImageFolder<'a> {
    pub image: Image<'a>,
    pub inode: Inode<'a>,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("the image {0}; load it again")]
    Image(#[from] libos_erofs::Error),
    #[error("they don't fit; choose a larger size, or mount it with nocopy")]
    NoSpace,
    #[error("its file can't be written; is the host's disk full?")]
    Device,
    #[error("ext4 refuses them ({0:?}); mount it with nocopy")]
    Refused(ext4::Error),
    #[error(transparent)]
    Confine(#[from] process::ConfineError),
}

impl From<ext4::Error> for Failure {
    fn from(error: ext4::Error) -> Self {
        match error {
            ext4::Error::NoSpace => Self::NoSpace,
            ext4::Error::Device => Self::Device,
            other => Self::Refused(other),
        }
    }
}

/// Nobody else may be using the file. `name` is for messages.
pub fn fill_if_empty(file: &File, folder: ImageFolder, name: &str, is_named: bool) -> Result<(), Error> {
    let ask_helper = || -> io::Result<String> {
        let (device, (answer, writer)) = (file.try_clone()?, io::pipe()?);
        let kept = [device.as_raw_fd(), writer.as_raw_fd()];
        let device = Rc::new(Device::new(device, is_named)?);
        let helper = VOLUME_FILLER.fork(&kept, || {
            // It finishes even if the command is killed. The next guest waits for the file's lock.
            signals::ignore_requests_to_stop();
            let outcome = VOLUME_FILLER.confine().map_err(Failure::from).and_then(|()| fill(&device, folder));
            let answer = outcome.map_or_else(|failure| failure.to_string(), |()| DONE.into());
            (&writer).write_all(answer.as_bytes()).is_err().into()
        })?;
        drop(writer);
        let mut text = String::new();
        let read = answer.take(1 << 10).read_to_string(&mut text);
        _ = process::wait(helper);
        read.map(|_| text)
    };
    let why = match ask_helper().map_err(|cause| Error::Prepare { name: name.into(), cause })? {
        answer if answer == DONE => return Ok(()),
        answer if answer.is_empty() => "the helper died; try again, or mount it with nocopy".into(),
        answer => answer,
    };
    Err(Error::Fill { name: name.into(), why })
}

fn fill(device: &Rc<Device>, folder: ImageFolder) -> Result<(), Failure> {
    // If it is damaged, the guest says so.
    if !Volume::mount(device.clone(), true, CACHE_LIMIT).is_ok_and(|volume| is_empty(&volume)) {
        return Ok(());
    }
    device.begin().or(Err(Failure::Device))?;
    let volume = Volume::mount(device.clone(), false, CACHE_LIMIT)?;
    let mut made = Vec::new();
    let outcome = copy_tree(&volume, folder, &mut made);
    if outcome.is_err() {
        // Otherwise the next guest would take a part for the whole.
        made.into_iter().rev().for_each(|name| _ = volume.remove(name));
    }
    let finished = volume.unmount().and_then(|()| device.finish().or(Err(ext4::Error::Device)));
    outcome.and(finished.map_err(Failure::from))
}

fn is_empty(volume: &Volume) -> bool {
    let ext4::Usage { inodes, free_inodes, .. } = volume.usage();
    let mut is_empty = true;
    let mut look = |listed: ext4::Listed| {
        is_empty = matches!(listed.name, b"." | b".." | LOST_AND_FOUND);
        is_empty
    };
    inodes - free_inodes <= INODES_WHEN_NEW && volume.list(ROOT, 0, &mut look).is_ok() && is_empty
}

fn copy_tree<'a>(volume: &Volume, top: ImageFolder<'a>, made: &mut Vec<Name<'a>>) -> Result<(), Failure> {
    let (mut folders, mut copies) = (vec![(top.inode, ROOT)], BTreeMap::new());
    while let Some((folder, directory)) = folders.pop() {
        let mut entries = Vec::new();
        folder.list(0, |entry| {
            entries.extend(Some(entry).filter(|it| (directory, it.name) != (ROOT, LOST_AND_FOUND)));
            true
        })?;
        for entry in entries {
            let (name, inode) = (Name { directory, name: entry.name }, top.image.inode(entry.inode)?);
            match copies.get(&entry.inode) {
                Some(_) if inode.is_directory() => return Err(libos_erofs::Error::Corrupt.into()),
                Some(first) => volume.link(name, *first).map(|()| made.push(name))?,
                None => {
                    let copy = create(volume, name, &inode)?;
                    made.push(name);
                    copies.insert(entry.inode, copy);
                    if inode.is_directory() {
                        folders.push((inode, copy));
                    } else {
                        copy_data(volume, copy, &inode)?;
                        copy_attributes(volume, copy, &top.image, &inode)?;
                    }
                }
            }
        }
        copy_attributes(volume, directory, &top.image, &folder)?;
    }
    Ok(())
}

fn mode(inode: &Inode) -> u16 {
    (inode.mode & 0xffff) as u16
}

fn create(volume: &Volume, name: Name, inode: &Inode) -> ext4::Result<Ino> {
    let target = match FileType::from_raw_mode(inode.mode) {
        FileType::Symlink if inode.data.len() >= ext4::BLOCK => return Err(ext4::Error::NameTooLong),
        FileType::Symlink => [inode.data.body, inode.data.tail].concat(),
        _ => Vec::new(),
    };
    let &Inode { uid, gid, device, .. } = inode;
    volume.create(Some(name), &NewNode { mode: mode(inode), uid, gid, device, target: &target })
}

fn copy_data(volume: &Volume, copy: Ino, inode: &Inode) -> ext4::Result<()> {
    let mut offset = 0;
    while FileType::from_raw_mode(inode.mode) == FileType::RegularFile && offset < inode.data.len() {
        offset += volume.write(copy, offset as u64, inode.data.run(offset))?;
    }
    Ok(())
}

fn copy_attributes<'a>(volume: &Volume, copy: Ino, image: &Image<'a>, inode: &Inode<'a>) -> Result<(), Failure> {
    let mut extended = Vec::new();
    image.extended(inode, |it| extended.push(([it.prefix, it.name].concat(), it.value)))?;
    for (name, value) in extended {
        volume.set_extended(copy, ExtendedName::new(&name).ok_or(ext4::Error::NameTooLong)?, value)?;
    }
    let time = Some(Time { seconds: inode.modified.0, nanoseconds: inode.modified.1 });
    let (permissions, uid, gid) = (Some(mode(inode) & 0o7777), Some(inode.uid), Some(inode.gid));
    Ok(volume.set_attributes(copy, &Change { permissions, uid, gid, accessed: time, modified: time })?)
}

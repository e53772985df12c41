//! Reads the root of an image that has no layers as if it were one, without unpacking it on the host.

use std::collections::HashMap;
use std::fs::File;
use std::{io, ptr, slice};

use libos_erofs::{Image, Inode};
use nabla_pack::Attributes;
use rustix::mm::{MapFlags, ProtFlags, mmap};

use crate::archive::tar::{Kind, LONGEST_PATH, Member};
use crate::archive::{Error, Result, WHITEOUT};

/// It stays mapped until the command ends.
pub fn open(image: &File) -> Result<Image<'static>> {
    let length = usize::try_from(image.metadata()?.len()).map_err(io::Error::other)?;
    // SAFETY: the mapping is new and is never removed, and a stored image is replaced by a rename, never written.
    let bytes = unsafe {
        let start = mmap(ptr::null_mut(), length, ProtFlags::READ, MapFlags::PRIVATE, image, 0);
        slice::from_raw_parts(start.map_err(io::Error::from)?.cast(), length)
    };
    Ok(Image::parse(bytes)?)
}

/// Hands over each with the offset of its data.
pub fn members(root: &Image, mut take: impl FnMut(Member, u64) -> Result<()>) -> Result<()> {
    // For each folder and each file with several names, the path under which it was first found.
    let (mut found, mut ahead) = (HashMap::<u64, Vec<u8>>::new(), vec![(Vec::new(), root.root())]);
    while let Some((path, number)) = ahead.pop() {
        let (inode, first) = (root.inode(number)?, found.get(&number));
        if inode.is_directory() && first.is_some() {
            return Err(libos_erofs::Error::Corrupt.into());
        }
        if path.len() >= LONGEST_PATH {
            return Err(Error::LongPath);
        }
        if path.rsplit(|byte| *byte == b'/').next().is_some_and(|name| name.starts_with(WHITEOUT)) {
            return Err(Error::Whiteout(path));
        }
        let Some(member) = describe(root, &inode, &path, first)? else { continue };
        take(member, inode.data.offset as u64)?;
        if inode.is_directory() {
            let (start, slash) = (ahead.len(), if path.is_empty() { &b""[..] } else { b"/" });
            inode.list(0, |entry| {
                ahead.push(([&path, slash, entry.name].concat(), entry.inode));
                true
            })?;
            ahead[start..].reverse();
        }
        if inode.is_directory() || inode.links > 1 {
            found.entry(number).or_insert(path);
        }
    }
    Ok(())
}

/// `first` is the path of an earlier member that is the same file.
fn describe(root: &Image, inode: &Inode, path: &[u8], first: Option<&Vec<u8>>) -> Result<Option<Member>> {
    let target = || [inode.data.body, inode.data.tail].concat();
    let Some(kind) = Kind::of_mode(inode.mode, inode.device.into(), target) else { return Ok(None) };
    let kind = first.cloned().map_or(kind, Kind::HardLink);
    // No release has packed a file's data with its inode.
    if kind == Kind::File && !inode.data.tail.is_empty() {
        return Err(libos_erofs::Error::Unsupported.into());
    }
    let (permissions, modified) = ((inode.mode & 0o7777).try_into().unwrap_or(0), inode.modified);
    let mut attributes =
        Attributes { permissions, user: inode.uid, group: inode.gid, modified, ..Attributes::default() };
    root.extended_with_acls(inode, |it| {
        _ = attributes.extended.insert([it.prefix, it.name].concat(), it.value.into())
    })?;
    let size = if kind == Kind::File { inode.data.len() as u64 } else { 0 };
    Ok(Some(Member { path: path.into(), kind, attributes, size }))
}

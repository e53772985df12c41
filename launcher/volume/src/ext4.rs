//! Makes an ext4 file system in a sparse file, and tells what a volume holds by its first block.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

pub use libos_ext4::BLOCK;
use libos_ext4::Volume;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::device::Device;
use crate::fill::fill_if_empty;
use crate::{Error, NewVolume, Owner};

pub const CACHE_LIMIT: usize = 32 << 20;
/// The reserved ones, and `lost+found`.
pub const INODES_WHEN_NEW: u64 = 11;
const INODES_AT: usize = 1024;
const FREE_INODES_AT: usize = 1040;
const MAGIC_AT: usize = 1080;
const UNFINISHED: &[u8] = b"solo5-nabla has not finished formatting this volume\n";

pub fn first_block(file: &File) -> io::Result<[u8; BLOCK]> {
    let mut block = [0; BLOCK];
    file.read_exact_at(&mut block, 0).map(|()| block)
}

pub fn starts(block: &[u8; BLOCK]) -> bool {
    block[MAGIC_AT..].starts_with(&[0x53, 0xef])
}

/// A volume's first block while it is formatted or filled. So no guest takes a part for the whole, and one that was cut
/// short is known to hold nothing.
pub fn unfinished() -> [u8; BLOCK] {
    let mut block = [0; BLOCK];
    block[..UNFINISHED.len()].copy_from_slice(UNFINISHED);
    block
}

/// False if it has more inodes in use than a new one has.
pub fn may_be_empty(block: &[u8; BLOCK]) -> bool {
    let number = |at: usize| block[at..].first_chunk().copied().map_or(0, u32::from_le_bytes);
    u64::from(number(INODES_AT).saturating_sub(number(FREE_INODES_AT))) <= INODES_WHEN_NEW
}

/// The file has no name yet, or is unfinished. `name` is for messages.
pub fn make(file: &File, size: u64, new: &NewVolume, name: &str, is_named: bool) -> Result<(), Error> {
    format(file, size, new.owner, is_named).map_err(|cause| Error::Make { name: name.into(), cause })?;
    new.contents.map_or(Ok(()), |folder| fill_if_empty(file, folder, name, is_named))
}

fn format(file: &File, size: u64, owner: Owner, is_named: bool) -> io::Result<()> {
    let mut new = libos_ext4::NewVolume { uuid: [0; 16], permissions: 0o755, uid: owner.user, gid: owner.group };
    getrandom(&mut new.uuid, GetRandomFlags::empty())?;
    file.set_len(size)?;
    let device = Rc::new(Device::new(file.try_clone()?, is_named)?);
    match Volume::format(device.clone(), &new, CACHE_LIMIT).and_then(|volume| volume.unmount()) {
        Ok(()) => device.finish(),
        Err(_) => Err(device.failure().unwrap_or_else(|| io::ErrorKind::InvalidInput.into())),
    }
}

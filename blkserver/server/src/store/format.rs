//! Makes an empty store.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use blk_client::backing::Backing;
use nabla_host::text::Size;

use super::table::{self, Blocks, DATA_START, MAGIC, Surface, Table, UNIT};

const SMALLEST: u64 = DATA_START + UNIT;

/// Only to name what is there: anything but a blank start is refused.
const SIGNATURES: &[(usize, &[u8], &str)] = &[
    (0, MAGIC, "a store"),
    (2 << 20, MAGIC, "a store"),
    (0x438, b"\x53\xef", "an ext2, ext3 or ext4 file system"),
    (0, b"XFSB", "an XFS file system"),
    (0x10040, b"_BHRfS_M", "a Btrfs file system"),
    (0, b"LUKS\xba\xbe", "an encrypted volume"),
    (0x218, b"LVM2 001", "an LVM volume"),
    (0xff6, b"SWAPSPACE2", "swap space"),
    (0x1fe, b"\x55\xaa", "a partition table, or a FAT or NTFS file system"),
];

/// Returns the room for volumes. A file is created or lengthened to `size`.
pub fn format(path: &Path, size: Option<u64>, force: bool) -> Result<u64> {
    let shown = path.display();
    ensure!(
        size.is_none_or(|size| size >= SMALLEST),
        "a store needs at least {}; give a larger --size",
        Size(SMALLEST)
    );
    let created = match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            ensure!(size.is_some(), "{shown} doesn't exist; add --size to create it as a file");
            File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(path)
                .with_context(|| format!("can't create {shown}"))?;
            true
        }
        _ => false,
    };
    let result = write_store(path, size, force);
    if created && result.is_err() {
        let _ = fs::remove_file(path);
    } else if created {
        sync_folder_of(path)?;
    }
    result
}

fn write_store(path: &Path, size: Option<u64>, force: bool) -> Result<u64> {
    let shown = path.display();
    let Backing { file, capacity, is_device, .. } = Backing::open(path, false, false)?;
    let size = size.unwrap_or(capacity);
    ensure!(size >= SMALLEST, "{shown} has {}, and a store needs at least {}; add --size", Size(size), Size(SMALLEST));
    ensure!(size <= capacity || !is_device, "{shown} has only {}; give a smaller --size, or none", Size(capacity));
    if !force {
        let length = crate::to_usize(capacity.min(DATA_START));
        let mut start = Blocks::new(length);
        let start = &mut start.bytes()[..length];
        file.read(0, start).with_context(|| format!("can't read {shown}"))?;
        if let Some(content) = identify(start) {
            bail!("{shown} holds {content}; add --force to destroy it");
        }
    }
    let table = Table { size: size - size % UNIT, flush_failed: false, volumes: Vec::new() };
    let write = || -> Result<()> {
        if size > capacity {
            file.set_len(size)?;
        }
        // Nothing of an earlier table or file system may be left to be recognised.
        file.write(0, Blocks::new(crate::to_usize(DATA_START)).bytes())?;
        file.sync()?;
        Ok(table::save(&file, &mut table.encode(1)?)?)
    };
    write().with_context(|| format!("can't write {shown}"))?;
    Ok(table.free())
}

fn identify(start: &[u8]) -> Option<&'static str> {
    let known =
        SIGNATURES.iter().find(|(at, signature, _)| start.get(*at..).is_some_and(|it| it.starts_with(signature)));
    known.map(|(_, _, name)| *name).or_else(|| start.windows(2).any(|pair| pair[0] != pair[1]).then_some("data"))
}

/// A new file survives a power cut only once its folder has been synced.
pub fn sync_folder_of(path: &Path) -> Result<()> {
    let folder = std::path::absolute(path)?.with_file_name(".");
    File::open(&folder).and_then(|folder| folder.sync_all()).with_context(|| format!("can't sync {}", folder.display()))
}

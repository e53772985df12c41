//! `state.json`. It is overwritten where it lies, so that a disk that has filled up since the start still has room.
//!
//! A reader may therefore meet half of a change, which the checksum tells it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{IFlags, ioctl_setflags};
use serde_json::Value;

use crate::state::State;

const VERSION: u32 = 1;
/// The file is padded with spaces to a multiple of this. A write of one page is whole even if the writer is killed.
const PAGE: usize = 4096;
const CHECKSUM: &str = "checksum";

fn checksum(fields: &Value) -> Value {
    crc32fast::hash(fields.to_string().as_bytes()).into()
}

pub fn read(path: &Path) -> io::Result<State> {
    let mut fields: Value = serde_json::from_slice(&fs::read(path)?)?;
    if fields.as_object_mut().and_then(|fields| fields.remove("version")) != Some(VERSION.into()) {
        return Err(ErrorKind::InvalidData.into());
    }
    match fields.as_object_mut().and_then(|fields| fields.remove(CHECKSUM)) {
        Some(stored) if stored != checksum(&fields) => Err(ErrorKind::InvalidData.into()),
        _ => Ok(serde_json::from_value(fields)?),
    }
}

pub fn write(path: &Path, state: &State) -> io::Result<()> {
    let mut fields = serde_json::to_value(state)?;
    fields[CHECKSUM] = checksum(&fields);
    fields["version"] = VERSION.into();
    let mut bytes = serde_json::to_vec_pretty(&fields)?;
    bytes.resize(bytes.len().next_multiple_of(PAGE), b' ');
    match File::options().write(true).open(path) {
        Ok(file) => overwrite(&file, bytes),
        Err(cause) if cause.kind() == ErrorKind::NotFound => make(path, bytes),
        Err(cause) => Err(cause),
    }
}

fn make(path: &Path, bytes: Vec<u8>) -> io::Result<()> {
    let new = path.with_extension("new");
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&new)?;
    // Otherwise Btrfs would look for new room at each write.
    _ = ioctl_setflags(&file, IFlags::NOCOW);
    file.write_all_at(&bytes, 0)?;
    fs::rename(new, path)
}

/// It grows the file first, so that a lack of room leaves the old state whole.
fn overwrite(file: &File, mut bytes: Vec<u8>) -> io::Result<()> {
    let old = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
    if old > 0 && old < bytes.len() {
        file.write_all_at(&vec![b' '; bytes.len() - old], old as u64)?;
    }
    bytes.resize(bytes.len().max(old), b' ');
    file.write_all_at(&bytes, 0)
}

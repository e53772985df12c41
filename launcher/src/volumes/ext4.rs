//! Makes an empty ext4 file system in a sparse file.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use crate::home::Scratch;
use crate::tool::MKE2FS;
use crate::{Error, cannot};

pub const BLOCK: usize = 4096;
const MAGIC_AT: usize = 1080;
/// Every one is named, so that the host's `mke2fs.conf` adds none that the library OS lacks.
const FEATURES: &str = "none,has_journal,ext_attr,filetype,extent,64bit,flex_bg,sparse_super,large_file,huge_file,\
                        dir_nlink,extra_isize,metadata_csum";

pub fn starts(block: &[u8; BLOCK]) -> bool {
    block[MAGIC_AT..].starts_with(&[0x53, 0xef])
}

pub fn make(scratch: &Scratch, size: u64, (user, group): (u32, u32)) -> Result<PathBuf, Error> {
    let path = scratch.path.join("volume");
    let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
    file.and_then(|file| file.set_len(size)).map_err(cannot("make", &path))?;
    let extended = format!("root_owner={user}:{group},nodiscard,lazy_itable_init=1,lazy_journal_init=1");
    let words = ["-q", "-F", "-b", "4096", "-I", "256", "-i", "16384", "-m", "0", "-O", FEATURES, "-E", &extended];
    MKE2FS.run(&[&words.map(OsStr::new)[..], &[path.as_ref()]].concat(), scratch, || {})?;
    Ok(path)
}

//! Makes an ext4 file system in a sparse file.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use nabla_home::{Scratch, cannot, find_program};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::fill::fill_if_empty;
use crate::{Error, NewVolume, Owner};

pub const BLOCK: usize = 4096;
const INODES_AT: usize = 1024;
const FREE_INODES_AT: usize = 1040;
/// The reserved ones, and `lost+found`.
const INODES_WHEN_NEW: u32 = 11;
const MAGIC_AT: usize = 1080;
/// Every one is named, so that the host's `mke2fs.conf` adds none that the library OS lacks.
const FEATURES: &str = "none,has_journal,ext_attr,filetype,extent,64bit,flex_bg,sparse_super,large_file,huge_file,\
                        dir_nlink,extra_isize,metadata_csum";

pub fn starts(block: &[u8; BLOCK]) -> bool {
    block[MAGIC_AT..].starts_with(&[0x53, 0xef])
}

/// False if it has more inodes in use than a new one has.
pub fn may_be_empty(block: &[u8; BLOCK]) -> bool {
    let number = |at: usize| block[at..].first_chunk().copied().map_or(0, u32::from_le_bytes);
    number(INODES_AT).saturating_sub(number(FREE_INODES_AT)) <= INODES_WHEN_NEW
}

/// An empty file in `scratch`.
pub fn new_file(scratch: &Scratch) -> Result<(PathBuf, File), Error> {
    let path = scratch.path.join("volume");
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path);
    Ok((path.clone(), file.map_err(cannot("make", &path))?))
}

/// `name` is for messages.
pub fn make(file: &File, size: u64, new: &NewVolume, name: &str, scratch: &Scratch) -> Result<(), Error> {
    let copy =
        file.set_len(size).and_then(|()| file.try_clone()).map_err(cannot("make a volume in", &scratch.within))?;
    let Owner { user, group } = new.owner;
    let extended = format!("root_owner={user}:{group},nodiscard,lazy_itable_init=1,lazy_journal_init=1");
    let words = ["-q", "-F", "-b", "4096", "-I", "256", "-i", "16384", "-m", "0", "-O", FEATURES, "-E", &extended];
    mke2fs(&words, copy, scratch)?;
    new.contents.map_or(Ok(()), |folder| fill_if_empty(file, folder, name))
}

/// The file may have no name, so mke2fs gets it as its input.
fn mke2fs(options: &[&str], volume: File, scratch: &Scratch) -> Result<(), Error> {
    let (program, log) = (find_program("mke2fs").ok_or(Error::NoMke2fs)?, scratch.path.join("log"));
    let mut command = Command::new(&program);
    // Variables such as MKE2FS_CONFIG and SOURCE_DATE_EPOCH would change the format.
    command.args(options).arg("/proc/self/fd/0").env_clear().stdin(volume).stdout(Stdio::null());
    command.stderr(File::create(&log).map_err(cannot("write", &log))?);
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    let status = command.status().map_err(cannot("run", &program))?;
    if status.success() {
        return Ok(());
    }
    let output = fs::read(&log).unwrap_or_default();
    let output = String::from_utf8_lossy(&output).split_whitespace().collect::<Vec<_>>().join(" ");
    Err(Error::Mke2fs { status, output, folder: scratch.within.clone() })
}

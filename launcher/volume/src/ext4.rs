//! Makes an empty ext4 file system in a sparse file.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nabla_home::{Scratch, cannot, find_program};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::{Error, Owner};

pub const BLOCK: usize = 4096;
const MAGIC_AT: usize = 1080;
/// Every one is named, so that the host's `mke2fs.conf` adds none that the library OS lacks.
const FEATURES: &str = "none,has_journal,ext_attr,filetype,extent,64bit,flex_bg,sparse_super,large_file,huge_file,\
                        dir_nlink,extra_isize,metadata_csum";

pub fn starts(block: &[u8; BLOCK]) -> bool {
    block[MAGIC_AT..].starts_with(&[0x53, 0xef])
}

pub fn make(scratch: &Scratch, size: u64, Owner { user, group }: Owner) -> Result<PathBuf, Error> {
    let path = scratch.path.join("volume");
    let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
    file.and_then(|file| file.set_len(size)).map_err(cannot("make", &path))?;
    let extended = format!("root_owner={user}:{group},nodiscard,lazy_itable_init=1,lazy_journal_init=1");
    let words = ["-q", "-F", "-b", "4096", "-I", "256", "-i", "16384", "-m", "0", "-O", FEATURES, "-E", &extended];
    mke2fs(&words, &path, scratch)?;
    Ok(path)
}

fn mke2fs(options: &[&str], volume: &Path, scratch: &Scratch) -> Result<(), Error> {
    let (program, log) = (find_program("mke2fs").ok_or(Error::NoMke2fs)?, scratch.path.join("log"));
    let mut command = Command::new(&program);
    // Variables such as MKE2FS_CONFIG and SOURCE_DATE_EPOCH would change the format.
    command.args(options).arg(volume).env_clear().stdin(Stdio::null()).stdout(Stdio::null());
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

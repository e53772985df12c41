//! Lets the library OS write to stdout and stderr without waiting for their readers.

use std::os::fd::{BorrowedFd, OwnedFd};

use nabla_host::descriptors::reopen_without_blocking;
use rustix::fs::{FileType, fstat, major};
use rustix::io::Result;
use rustix::stdio::{dup2_stderr, dup2_stdout, stderr, stdout};

/// The major number of `/dev/null` and its like.
const MEMORY_DEVICES: u32 = 1;

/// Returns the set of those descriptors whose writes may still wait for a reader.
pub fn stop_blocking() -> u32 {
    u32::from(may_block(stdout(), dup2_stdout)) << 1 | u32::from(may_block(stderr(), dup2_stderr)) << 2
}

fn may_block(output: BorrowedFd, replace: fn(OwnedFd) -> Result<()>) -> bool {
    let Ok(status) = fstat(output) else { return false };
    match (FileType::from_raw_mode(status.st_mode), major(status.st_rdev)) {
        (FileType::RegularFile | FileType::BlockDevice, _) | (FileType::CharacterDevice, MEMORY_DEVICES) => false,
        _ => reopen_without_blocking(output).is_none_or(|own| replace(own).is_err()),
    }
}

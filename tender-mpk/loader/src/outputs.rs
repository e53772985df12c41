//! Lets the library OS write to stdout and stderr without waiting for their readers.
//!
//! `O_NONBLOCK` belongs to an open file, which the caller's shell and the rest of its pipeline share with us, and which
//! they expect to block. So the flag is set only on a pipe or terminal that has been opened anew.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::{FileType, Mode, OFlags, fcntl_getfl, fstat, major, open};
use rustix::io::Result;
use rustix::stdio::{dup2_stderr, dup2_stdout, stderr, stdout};

/// The major numbers of `/dev/pts`. To open another terminal's name, such as `/dev/ptmx`, may give another terminal.
const PSEUDO_TERMINALS: std::ops::RangeInclusive<u32> = 136..=143;
/// Those of `/dev/null` and its like.
const MEMORY_DEVICES: u32 = 1;

/// Returns the set of those descriptors whose writes may still wait for a reader.
pub fn stop_blocking() -> u32 {
    u32::from(may_block(stdout(), dup2_stdout)) << 1 | u32::from(may_block(stderr(), dup2_stderr)) << 2
}

fn may_block(output: BorrowedFd, replace: fn(OwnedFd) -> Result<()>) -> bool {
    let Ok(status) = fstat(output) else { return false };
    match (FileType::from_raw_mode(status.st_mode), major(status.st_rdev)) {
        (FileType::RegularFile | FileType::BlockDevice, _) | (FileType::CharacterDevice, MEMORY_DEVICES) => false,
        (FileType::CharacterDevice, major) if !PSEUDO_TERMINALS.contains(&major) => true,
        (FileType::Socket, _) => true,
        // It may belong to another user.
        _ => open_anew(output).is_none_or(|own| replace(own).is_err()),
    }
}

fn open_anew(output: BorrowedFd) -> Option<OwnedFd> {
    fcntl_getfl(output).ok().filter(|flags| flags.intersects(OFlags::WRONLY | OFlags::RDWR))?;
    let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    open(format!("/proc/self/fd/{}", output.as_raw_fd()), flags, Mode::empty()).ok()
}

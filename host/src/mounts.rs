//! Copies of the host's mounts, for a process that is to see nothing else.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::CWD;
use rustix::mount::{OpenTreeFlags, open_tree};

/// A copy of the mounts at and below `path` that is attached nowhere, so that nothing is above it. No program, device
/// or set-ID bit works there.
pub fn detach(path: &Path, read_only: bool) -> io::Result<OwnedFd> {
    copy(path, OpenTreeFlags::AT_RECURSIVE, read_only)
}

/// The same without the mounts below `path`. It fails if they came from a more privileged namespace.
pub fn detach_alone(path: &Path, read_only: bool) -> io::Result<OwnedFd> {
    copy(path, OpenTreeFlags::empty(), read_only)
}

fn copy(path: &Path, flags: OpenTreeFlags, read_only: bool) -> io::Result<OwnedFd> {
    let tree = open_tree(CWD, path, flags | OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    let inert = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOEXEC;
    add_attributes(&tree, inert | if read_only { libc::MOUNT_ATTR_RDONLY } else { 0 }, libc::AT_RECURSIVE)?;
    Ok(tree)
}

/// Leaves the mounts below it as they are.
pub fn make_read_only(mount: &OwnedFd) -> io::Result<()> {
    add_attributes(mount, libc::MOUNT_ATTR_RDONLY, 0)
}

fn add_attributes(mount: &OwnedFd, attr_set: u64, flags: i32) -> io::Result<()> {
    let attributes = libc::mount_attr { attr_set, attr_clr: 0, propagation: libc::MS_PRIVATE, userns_fd: 0 };
    let (at, size) = (libc::AT_EMPTY_PATH | flags, size_of_val(&attributes));
    // SAFETY: the kernel only reads the path and `size` bytes.
    match unsafe { libc::syscall(libc::SYS_mount_setattr, mount.as_raw_fd(), c"".as_ptr(), at, &attributes, size) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

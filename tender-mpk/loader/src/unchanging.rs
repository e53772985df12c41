//! Keeps a file of code from changing after its scan, while instances go on sharing its pages.
//!
//! A private mapping shows what is written to its file later, and a truncation discards even the pages that were
//! copied. So we take a read lease, which lasts as long as any mapping does. Whoever then opens the file for writing
//! waits until the lease is gone, and Linux sends us a signal, on which the core ends the guest.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};

use crate::Error;

const SEALS: SealFlags = SealFlags::WRITE.union(SealFlags::GROW).union(SealFlags::SHRINK).union(SealFlags::SEAL);

/// Returns a file with the same bytes that nothing untrusted can change under a running guest.
pub fn hold(file: File, path: &Path) -> Result<File, Error> {
    if fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SEALS)) {
        return Ok(file);
    }
    let held = match lease(&file) {
        Ok(()) => return Ok(file),
        // Somebody has it open for writing.
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => sealed_copy(&file),
        // It is somebody else's, or its file system has no leases.
        Err(_) if is_protected(&file) => return Ok(file),
        Err(_) => sealed_copy(&file),
    };
    held.map_err(|cause| Error::Open { path: path.into(), cause })
}

fn lease(file: &File) -> io::Result<()> {
    const F_SETSIG: i32 = 10;
    // Not SIGKILL, which would give no reason, and which the first process of a PID namespace doesn't get this way.
    const SIGNAL: i32 = libc::SIGBUS;
    let blocked: u64 = 1 << (SIGNAL - 1);
    // SAFETY: the kernel reads 8 bytes. The signal stays pending until the core has its handler and sets the mask.
    let failed = unsafe {
        libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_BLOCK, &raw const blocked, 0usize, 8usize) != 0
            || libc::fcntl(file.as_raw_fd(), F_SETSIG, SIGNAL) != 0
            || libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Whether only root can write it, or we after a `chmod`.
fn is_protected(file: &File) -> bool {
    let we = rustix::process::geteuid().as_raw();
    file.metadata().is_ok_and(|it| match it.uid() {
        owner if owner == we => it.mode() & 0o222 == 0,
        owner => owner == 0 && it.mode() & 0o022 == 0,
    })
}

pub fn sealed_copy(mut file: &File) -> io::Result<File> {
    let mut copy = File::from(memfd_create("image", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.rewind()?;
    io::copy(&mut file, &mut copy)?;
    fcntl_add_seals(&copy, SEALS)?;
    Ok(copy)
}

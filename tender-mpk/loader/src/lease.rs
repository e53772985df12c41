//! Keeps a file of code from changing after its scan, while instances go on sharing its pages.
//!
//! A private mapping shows what is written to its file later, and a truncation discards even the pages that were
//! copied. So we take a read lease, which lasts as long as any mapping does. Whoever then opens the file for writing
//! waits until the lease is gone, and Linux sends us a signal. On that, the core copies a Linux guest's image and lets
//! the lease go. It has no call to do so for a unikernel, and ends it; but that runs from [a copy](crate::copies).

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nabla_host::descriptors;
use nabla_host::signals::Set;
use rustix::fs::{MemfdFlags, OFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};

use crate::Error;

const SEALS: SealFlags = SealFlags::WRITE.union(SealFlags::GROW).union(SealFlags::SHRINK).union(SealFlags::SEAL);

/// Returns a file with the same bytes that nothing untrusted can change under a running guest.
pub fn hold(file: File, path: &Path) -> Result<File, Error> {
    match lease(&file) {
        Ok(()) => Ok(file),
        Err(refusal) => without_lease(file, path, &refusal),
    }
}

/// As [`hold`], for a root image, whose guest can give the lease up. So that is on another open file, which comes second.
/// A guest whose code isn't `scanned` does without one, unless the file is open for writing already.
pub fn hold_root(file: File, path: &Path, scanned: bool) -> Result<(File, Option<File>), Error> {
    let lease_again = || -> io::Result<_> {
        let again = File::from(descriptors::reopen(&file, OFlags::RDONLY)?);
        lease(&again).map(|()| again)
    };
    match lease_again() {
        Ok(leased) => Ok((file, Some(leased))),
        Err(refusal) if scanned || has_writer(&refusal) => Ok((without_lease(file, path, &refusal)?, None)),
        Err(_) => Ok((file, None)),
    }
}

/// Else it is somebody else's, or its file system has no leases.
fn has_writer(refusal: &io::Error) -> bool {
    refusal.kind() == io::ErrorKind::WouldBlock
}

fn without_lease(file: File, path: &Path, refusal: &io::Error) -> Result<File, Error> {
    if fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SEALS)) || !has_writer(refusal) && is_protected(&file) {
        return Ok(file);
    }
    sealed_copy(&file).map_err(|cause| Error::Open { path: path.into(), cause })
}

fn lease(file: &File) -> io::Result<()> {
    const F_SETSIG: i32 = 10;
    // Not SIGKILL, which would give no reason, and which the first process of a PID namespace doesn't get this way.
    const SIGNAL: i32 = libc::SIGBUS;
    // It stays pending until the core has its handler and sets the mask.
    Set::of(&[SIGNAL]).block();
    // SAFETY: neither call names memory.
    let failed = unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, SIGNAL) != 0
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

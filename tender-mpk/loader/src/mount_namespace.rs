//! Gives the guest's process a mount namespace without the host's files.
//!
//! The guest can't name a file on the host, so what is left there is for tools such as `podman cp`, which enter a
//! container's mounts.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use nabla_host::links::resolve_links;
use nabla_host::mounts::{detach, make_read_only};
use rustix::fs::{CWD, Mode, OFlags};
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, UnmountFlags, mount, mount_change, move_mount, unmount,
};
use rustix::process::{chdir, pivot_root, umask};

use crate::{MountNamespace, MountPoint};

/// Any folder would do to mount the new root on, and every host has this one.
const NEW_ROOT: &str = "/proc";

pub fn enter(namespace: &MountNamespace) -> io::Result<()> {
    // SAFETY: it names no memory.
    if unsafe { libc::unshare(libc::CLONE_NEWNS) } != 0 {
        return Err(io::Error::last_os_error());
    }
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let MountNamespace::Container { read_only, mounts } = namespace else {
        mount("empty", NEW_ROOT, "tmpfs", MountFlags::RDONLY, c"mode=555")?;
        return leave_old_root();
    };
    let root = detach(".".as_ref(), false)?;
    let source = |it: &MountPoint| it.source.as_ref().map(|path| detach(path, it.read_only)).transpose();
    let sources = mounts.iter().map(source).collect::<io::Result<Vec<_>>>()?;
    attach(&root, NEW_ROOT.as_ref())?;
    leave_old_root()?;
    mount_all(mounts.iter().map(|it| &*it.target).zip(sources))?;
    if *read_only { make_read_only(&root) } else { Ok(()) }
}

fn leave_old_root() -> io::Result<()> {
    chdir(NEW_ROOT)?;
    // That leaves the old root on top of the new.
    pivot_root(".", ".")?;
    Ok(unmount(".", UnmountFlags::DETACH)?)
}

fn attach(tree: &OwnedFd, target: &Path) -> io::Result<()> {
    Ok(move_mount(tree, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

/// A target that can't be used is left for the guest to report.
fn mount_all<'a>(mounts: impl Iterator<Item = (&'a Path, Option<OwnedFd>)>) -> io::Result<()> {
    let mut covers: Vec<(PathBuf, OwnedFd)> = Vec::new();
    umask(Mode::WGRP | Mode::WOTH);
    for (target, source) in mounts {
        // The kernel would stop at a link that leads nowhere, and leave the root by those of a mounted /proc.
        let Ok(target) = resolve_links(target, |step| fs::read_link(step).ok()) else { continue };
        match source {
            Some(tree) => _ = make_target(&tree, &target).and_then(|()| attach(&tree, &target)),
            None if covers.iter().any(|(above, _)| target.starts_with(above)) => _ = fs::create_dir_all(target),
            None => covers.extend(cover(&target).map(|cover| (target, cover))),
        }
    }
    covers.iter().try_for_each(|(_, cover)| make_read_only(cover))
}

fn make_target(tree: &OwnedFd, target: &Path) -> io::Result<()> {
    if rustix::fs::fstat(tree)?.st_mode & libc::S_IFMT == libc::S_IFDIR {
        return fs::create_dir_all(target);
    }
    target.parent().map(fs::create_dir_all).transpose()?;
    if target.exists() { Ok(()) } else { File::create_new(target).map(drop) }
}

/// So that a copy into what only the guest has fails, and doesn't land unseen in the folder beneath.
fn cover(target: &Path) -> io::Result<OwnedFd> {
    fs::create_dir_all(target)?;
    mount("guest", target, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, c"mode=755")?;
    Ok(rustix::fs::open(target, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

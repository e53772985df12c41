//! What a Linux container has mounted on the host: the overlays that the file server is to serve, and what `podman cp`
//! and `podman top` find when they enter its mounts. Other engines stay outside, so their containers' processes have no
//! files at all.

use std::ffi::CString;
use std::fs;
use std::io;
use std::path::Path;

use nabla_spec::{Linux, Mount, MountSource};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use tender_loader::{MountNamespace, MountPoint};

use crate::{Result, cannot, config};

/// From the container's root.
const PROCESS_FOLDER: &str = "proc";

/// The container's root, with the host's side of each of its mounts.
pub fn describe(linux: &Linux, has_process_folder: bool) -> MountNamespace {
    let point = |Mount { source, target, read_only, .. }: &Mount| {
        let (source, read_only) = match source {
            MountSource::Bind(path) => (Some(path.absolute().into()), *read_only),
            // The guest wouldn't see a change.
            MountSource::Copy(path) => (Some(path.absolute().into()), true),
            _ => (None, true),
        };
        MountPoint { target: target.as_path().into(), source, read_only }
    };
    let is_hidden = |it: &MountPoint| has_process_folder && it.target.starts_with("/proc");
    let mounts = linux.mounts.iter().map(point).filter(|it| !is_hidden(it)).collect();
    MountNamespace::Container { read_only: linux.read_only_root, mounts }
}

/// podman reads a container's processes from the `/proc` that it finds there, and the host's would show only the guest's
/// helpers. So the guest keeps a copy of its own in a small tmpfs. The working folder is the container's root.
pub fn mount_process_folder() -> io::Result<Option<&'static Path>> {
    _ = fs::create_dir(PROCESS_FOLDER);
    // An image may have a link there, which would lead the mount anywhere.
    if !fs::symlink_metadata(PROCESS_FOLDER).is_ok_and(|it| it.is_dir()) {
        return Ok(None);
    }
    leave_hosts_mounts()?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("guest", PROCESS_FOLDER, "tmpfs", flags, c"mode=755,size=64m,nr_inodes=64k")?;
    Ok(Some(PROCESS_FOLDER.as_ref()))
}

/// buildah gives a step one for each `VOLUME`, and podman has them for `-v SOURCE:TARGET:O`. Each goes on its own upper
/// folder, which the guest then shares.
pub fn mount_overlays(mounts: &[config::Mount]) -> Result<()> {
    for (overlay, upper) in mounts.iter().filter_map(|it| Some((it, it.layer("upperdir")?))) {
        // The others are flags, which the guest applies.
        let is_own = |option: &&str| option.contains('=') || ["userxattr", "volatile"].contains(option);
        let options = overlay.options.iter().map(String::as_str).filter(is_own).collect::<Vec<_>>().join(",");
        let attach = || -> io::Result<()> {
            leave_hosts_mounts()?;
            Ok(mount("overlay", upper, "overlay", MountFlags::empty(), &*CString::new(options)?)?)
        };
        attach().map_err(cannot("mount an overlay for", &overlay.destination))?;
    }
    Ok(())
}

fn leave_hosts_mounts() -> io::Result<()> {
    // SAFETY: it names no memory.
    if unsafe { libc::unshare(libc::CLONE_NEWNS) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

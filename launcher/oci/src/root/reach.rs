//! Whether other users of the host can reach a root. They could run a set-user-ID program that the guest left there.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::getxattr;
use rustix::process::{getegid, geteuid};

use crate::config::{Linux, Mapping};
use crate::host_mounts::{HostMount, HostMounts, unescape};
use crate::namespaces::is_hosts_root;

/// True if each way to `path` has a folder above it that lets only us and the container's root pass. The guest can
/// change `path` itself.
pub fn is_private(path: &Path, linux: &Linux, mounts: &HostMounts) -> bool {
    let is_guarded = |way: &PathBuf| way.ancestors().skip(1).any(|above| is_closed(above, linux));
    fs::canonicalize(path).is_ok_and(|path| is_guarded(&path) && other_ways(&path, mounts).iter().all(is_guarded))
}

fn is_closed(folder: &Path, linux: &Linux) -> bool {
    let Ok(status) = fs::metadata(folder) else { return false };
    let is_ours =
        |id: u32, own: u32, map: &[Mapping]| id == own || map.iter().any(|it| (it.inside, it.outside) == (0, id));
    // Another user's group may have more members, and with an access control list the bits aren't just the group's.
    let is_roots_group = || {
        is_ours(status.gid(), getegid().as_raw(), &linux.gid_mappings)
            && is_hosts_root()
            && getxattr(folder, "system.posix_acl_access", &mut [0_u8; 0]).is_err()
    };
    is_ours(status.uid(), geteuid().as_raw(), &linux.uid_mappings)
        && status.mode() & libc::S_IXOTH == 0
        && (status.mode() & libc::S_IXGRP == 0 || is_roots_group())
}

/// Where other mounts of its file system show it, or a part of it.
fn other_ways(path: &Path, mounts: &HostMounts) -> Vec<PathBuf> {
    let Some(own) = mounts.of(path) else { return Vec::new() };
    let inner = unescape(own.root).join(path.strip_prefix(unescape(own.point)).unwrap_or(path));
    let way = |other: HostMount| {
        let (root, point) = (unescape(other.root), unescape(other.point));
        let rest = inner.strip_prefix(&root).ok().or(root.starts_with(&inner).then_some("".as_ref()))?;
        // Another mount may cover it.
        Some(point.join(rest)).filter(|way| mounts.of(way).is_some_and(|found| found.id == other.id))
    };
    mounts.iter().filter(|other| other.device == own.device && other.id != own.id).filter_map(way).collect()
}

//! Whether other users of the host can reach a root. They could run a set-user-ID program that the guest left there.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::process::{getegid, geteuid};

use crate::config::{Linux, Mapping};

/// True if a folder above `path` lets only us and the container's root pass. The guest can change `path` itself.
pub fn is_private(path: &Path, linux: &Linux) -> bool {
    let is_ours =
        |id: u32, own: u32, map: &[Mapping]| id == own || map.iter().any(|it| (it.inside, it.outside) == (0, id));
    let is_closed = |folder: fs::Metadata| {
        is_ours(folder.uid(), geteuid().as_raw(), &linux.uid_mappings)
            && folder.mode() & libc::S_IXOTH == 0
            && (folder.mode() & libc::S_IXGRP == 0
                || geteuid().is_root() && is_ours(folder.gid(), getegid().as_raw(), &linux.gid_mappings))
    };
    fs::canonicalize(path)
        .is_ok_and(|path| path.ancestors().skip(1).any(|above| fs::metadata(above).is_ok_and(is_closed)))
}

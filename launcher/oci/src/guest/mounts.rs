//! What each of a configuration's mounts comes to in the library OS.

use std::fs;
use std::path::Path;

use launcher::volumes;
use libos_launch::{MountFlags, MountKind, Tmpfs};
use nabla_host::text::Shown;

use crate::config::{Config, Mount};
use crate::{Result, cannot};

/// Every engine mounts these in every container. As copies, they need no file server.
const COPIED: [&str; 4] = ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf", "/run/.containerenv"];
const LARGEST_COPY: u64 = 1 << 20;

/// The library OS has its own. A bind from the host's `/proc` or `/sys` stands for a mount that the engine may not make.
pub fn is_provided(mount: &Mount) -> bool {
    let path = &mount.destination;
    let is_kernels = |path: &Path| path.starts_with("/proc") || path.starts_with("/sys");
    let is_users = if mount.is_bind() { !is_kernels(&mount.source) } else { mount.r#type == "tmpfs" };
    ["/sys/fs", "/dev/pts", "/dev/mqueue"].iter().any(|own| path.starts_with(own))
        || ["/proc", "/sys", "/dev", "/dev/console"].iter().any(|own| path == Path::new(own))
        || is_kernels(path) && !is_users
}

/// In the order listed. The library OS follows the links in each destination when it comes to it.
pub fn read(config: &Config) -> Result<Vec<volumes::Mount>> {
    config.mounts.iter().map(convert).collect()
}

/// An engine binds a tmpfs of its own on `/dev/shm`, which it has given the container's size.
fn shared_memory_size(mount: &Mount) -> Option<u64> {
    let is_there = mount.is_bind() && mount.destination == Path::new("/dev/shm");
    let host = is_there.then(|| rustix::fs::statfs(&mount.source).ok())??;
    (host.f_type == libc::TMPFS_MAGIC).then(|| host.f_blocks * host.f_bsize.cast_unsigned())
}

fn convert(mount: &Mount) -> Result<volumes::Mount> {
    let (source, path, read_only) = (&mount.source, &mount.destination, mount.is_read_only());
    let refuse = |problem: &str| format!("can't mount on {}: {problem}", Shown(path));
    // A guest's mount has none below it, so `rnoexec` is `noexec`.
    let options = mount.options.iter().map(|option| {
        let is_known = |plain: &&str| ["ro", "rw"].contains(plain) || MountFlags::default().apply(plain);
        option.strip_prefix('r').filter(is_known).unwrap_or(option)
    });
    let mut flags = MountFlags::default();
    options.clone().for_each(|option| _ = flags.apply(option));
    let kind = if is_provided(mount) {
        MountKind::Own
    } else if let Some(size) = shared_memory_size(mount) {
        MountKind::Tmpfs(Tmpfs { size: Some(size).filter(|bytes| *bytes != 0), ..Tmpfs::default() })
    } else if mount.is_bind() {
        let status = fs::metadata(source).map_err(cannot("mount", source))?;
        if !status.is_file() || status.len() > LARGEST_COPY || !COPIED.iter().any(|it| path == Path::new(it)) {
            return Ok(volumes::Mount { flags, ..volumes::Mount::folder(source, path, read_only).map_err(refuse)? });
        }
        MountKind::Copy(fs::read(source).map_err(cannot("read", source))?)
    } else if mount.r#type == "tmpfs" {
        return Ok(volumes::Mount::tmpfs(path, options).map_err(|problem| refuse(&problem.to_string()))?);
    } else {
        return Err(refuse(&format!("a guest has no '{}'; use a bind mount or a tmpfs", Shown(&mount.r#type))).into());
    };
    Ok(volumes::Mount { in_guest: Some(kind), path: path.clone(), read_only, flags, ..volumes::Mount::default() })
}

//! What each of a configuration's mounts comes to in the library OS.

use std::fs;
use std::path::{Component, Path, PathBuf};

use nabla_home::cannot;
use nabla_spec::{self as spec, HostPath, MountFlags, MountSource, Tmpfs};

use super::error::{Error, Result};
use crate::config::{Config, Mount};

/// Every engine mounts these in every container. As copies, they need no file server.
const COPIED: [&str; 4] = ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf", "/run/.containerenv"];
const LARGEST_COPY: u64 = 1 << 20;

/// The library OS has its own. A bind from the host's `/proc` or `/sys` stands for a mount that the engine may not make.
pub fn is_built_in(mount: &Mount) -> bool {
    let path = &mount.destination;
    let is_kernels = |path: &Path| path.starts_with("/proc") || path.starts_with("/sys");
    let is_users = if mount.is_bind() { !is_kernels(&mount.source) } else { mount.r#type == "tmpfs" };
    ["/sys/fs", "/dev/pts", "/dev/mqueue"].iter().any(|own| path.starts_with(own))
        || ["/proc", "/sys", "/dev", "/dev/console"].iter().any(|own| path == Path::new(own))
        || is_kernels(path) && !is_users
}

/// In the order listed. The library OS follows the links in each destination when it comes to it.
pub fn describe(config: &Config) -> Result<Vec<spec::Mount>> {
    config.mounts.iter().map(|mount| convert(mount, &config.bundle)).collect()
}

/// An engine binds a tmpfs of its own on `/dev/shm`, which it has given the container's size.
fn shared_memory_size(mount: &Mount) -> Option<u64> {
    let is_there = mount.is_bind() && mount.destination == Path::new("/dev/shm");
    let host = is_there.then(|| rustix::fs::statfs(&mount.source).ok())??;
    (host.f_type == libc::TMPFS_MAGIC).then(|| host.f_blocks * host.f_bsize.cast_unsigned())
}

fn convert(mount: &Mount, bundle: &Path) -> Result<spec::Mount> {
    let target: PathBuf = mount.destination.components().collect();
    // A guest's mount has none below it, so `rnoexec` is `noexec`.
    let options = mount.options.iter().map(|option| {
        let is_known = |plain: &&str| ["ro", "rw"].contains(plain) || MountFlags::default().apply(plain);
        option.strip_prefix('r').filter(is_known).unwrap_or(option)
    });
    let mut flags = MountFlags::default();
    options.clone().for_each(|option| _ = flags.apply(option));
    // The library OS gives its own /dev the size and the mode of such a mount.
    let describes_dev = mount.r#type == "tmpfs" && target == Path::new("/dev");
    let source = if is_built_in(mount) && !describes_dev {
        MountSource::BuiltIn
    } else if let Some(size) = shared_memory_size(mount) {
        MountSource::Tmpfs(Tmpfs { size: Some(size).filter(|bytes| *bytes != 0), ..Tmpfs::default() })
    } else if mount.is_bind() {
        let status = fs::metadata(&mount.source).map_err(cannot("mount", &mount.source))?;
        if target.parent().is_none() || target.components().any(|it| it == Component::ParentDir) {
            return Err(Error::MountTarget(target));
        }
        let is_copied =
            status.is_file() && status.len() <= LARGEST_COPY && COPIED.iter().any(|it| target == Path::new(it));
        let source = HostPath::within(bundle, &mount.source);
        if is_copied { MountSource::Copy(source) } else { MountSource::Bind(source) }
    } else if let Some(upper) = mount.layer("upperdir") {
        // See `mount_namespace::mount_overlays`.
        fs::metadata(upper).map_err(cannot("mount", upper))?;
        MountSource::Bind(HostPath::within(bundle, upper))
    } else if mount.r#type == "tmpfs" {
        let tmpfs = spec::Mount::tmpfs(&target, options, nabla_host::memory::total());
        return tmpfs.map_err(|cause| Error::Tmpfs { target, cause });
    } else {
        return Err(Error::FileSystem { target, kind: mount.r#type.clone() });
    };
    Ok(spec::Mount { read_only: mount.is_read_only(), flags, ..spec::Mount::new(source, &target) })
}

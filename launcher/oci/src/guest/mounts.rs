//! What each of a configuration's mounts comes to in the library OS.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use blk_client::size::Size;
use launcher::volumes;
use libos_launch::{MountKind, Tmpfs};
use tender_loader::Shown;

use crate::config::{Config, Mount};
use crate::{Result, cannot};

/// Every engine mounts these in every container. As copies, they need no file server.
const COPIED: [&str; 4] = ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf", "/run/.containerenv"];
const LARGEST_COPY: u64 = 1 << 20;

#[derive(Default)]
pub struct Mounts {
    /// The host's folders and files.
    pub shared: Vec<volumes::Mount>,
    pub in_memory: Vec<libos_launch::Mount>,
}

/// The library OS has its own.
pub fn is_provided(mount: &Mount) -> bool {
    let path = &mount.destination;
    ["/proc", "/sys", "/dev/pts", "/dev/mqueue"].iter().any(|own| path.starts_with(own))
        || ["/dev", "/dev/shm", "/dev/console"].iter().any(|own| path == Path::new(own))
}

impl Mounts {
    pub fn read(config: &Config) -> Result<Self> {
        let mut mounts = Self::default();
        for (index, mount) in config.mounts.iter().enumerate() {
            let is_covered =
                config.mounts[index + 1..].iter().any(|later| mount.destination.starts_with(&later.destination));
            if !is_provided(mount) && !is_covered {
                mounts.add(mount)?;
            }
        }
        Ok(mounts)
    }

    fn add(&mut self, mount: &Mount) -> Result<()> {
        let (source, path, read_only) = (&mount.source, &mount.destination, mount.is_read_only());
        let refuse = |problem: &str| format!("can't mount on {}: {problem}", Shown(path));
        let kind = if mount.is_bind() {
            let status = fs::metadata(source).map_err(cannot("mount", source))?;
            if !status.is_file() || status.len() > LARGEST_COPY || !COPIED.iter().any(|it| path == Path::new(it)) {
                self.shared.push(volumes::Mount::folder(source, path, read_only).map_err(refuse)?);
                return Ok(());
            }
            MountKind::Copy(fs::read(source).map_err(cannot("read", source))?)
        } else if mount.r#type == "tmpfs" {
            MountKind::Tmpfs(
                tmpfs(mount).map_err(|option| refuse(&format!("its option '{}' is malformed", Shown(option))))?,
            )
        } else {
            return Err(
                refuse(&format!("a guest has no '{}'; use a bind mount or a tmpfs", Shown(&mount.r#type))).into()
            );
        };
        let (volume, path) = ("tmpfs".into(), path.as_os_str().as_bytes().into());
        self.in_memory.push(libos_launch::Mount { kind, device: String::new(), volume, path, read_only });
        Ok(())
    }
}

/// A folder comes before those inside it.
pub fn sort(mounts: &mut [libos_launch::Mount]) {
    mounts.sort_by_key(|mount| Path::new(OsStr::from_bytes(&mount.path)).components().count());
}

/// An error is the option at fault.
fn tmpfs(mount: &Mount) -> Result<Tmpfs, &str> {
    let number = |name: &str, radix| {
        let option = mount.options.iter().rfind(|option| option.starts_with(name));
        option.map(|option| u32::from_str_radix(&option[name.len()..], radix).or(Err(option.as_str()))).transpose()
    };
    let (permissions, user, group) = (number("mode=", 8)?, number("uid=", 10)?, number("gid=", 10)?);
    // A share of the host's memory says little here, where the memory limit holds anyway.
    let size = mount.options.iter().rfind(|option| option.starts_with("size=")).filter(|it| !it.ends_with('%'));
    let size = size.map(|option| option["size=".len()..].parse::<Size>().or(Err(option.as_str()))).transpose()?;
    let size = size.map(|size| size.0).filter(|bytes| *bytes != 0);
    Ok(Tmpfs { size, permissions, user, group, shows_image: mount.has("tmpcopyup") })
}

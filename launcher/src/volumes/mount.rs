//! Reads `VOL:/PATH[:OPTION,...]` and `/HOST:/PATH[:OPTION,...]`.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use libos_launch::{MountFlags, MountKind};
use nabla_host::text::Shown;

use crate::flag::{self, MIB};

/// A smaller one has no room for a journal and files.
pub const MIN_SIZE: u64 = 16 * MIB;
/// Docker takes these for a host's folder. They say what holds anyway, or set labels that no guest is checked against.
const WITHOUT_EFFECT: [&str; 7] = ["z", "Z", "cached", "delegated", "consistent", "private", "rprivate"];

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Mount {
    /// Empty for any other kind.
    pub volume: String,
    pub host: Option<PathBuf>,
    /// A kind that needs no device, such as a tmpfs.
    pub in_guest: Option<MountKind>,
    pub path: PathBuf,
    pub read_only: bool,
    pub flags: MountFlags,
    /// For a volume that has to be made.
    pub size: Option<u64>,
}

impl Mount {
    /// Shares a folder or a single file of the host.
    pub fn folder(host: &Path, path: &Path, read_only: bool) -> Result<Self, &'static str> {
        let host = std::path::absolute(host).or(Err("the working folder is gone; give the host's path in full"))?;
        Ok(Self { host: Some(host), path: mount_point(path)?, read_only, ..Self::default() })
    }

    fn volume(name: &[u8], path: &Path) -> Result<Self, &'static str> {
        check_name(name)?;
        Ok(Self { volume: String::from_utf8_lossy(name).into(), path: mount_point(path)?, ..Self::default() })
    }

    pub fn parse(text: &OsStr) -> Result<Self, &'static str> {
        let mut parts = text.as_bytes().splitn(3, |byte| *byte == b':');
        let (source, path) = parts.next().zip(parts.next()).ok_or("expected VOL:/PATH or /HOST:/PATH")?;
        let path = Path::new(OsStr::from_bytes(path));
        let mut mount = match source.first() {
            Some(b'/' | b'.') => Self::folder(OsStr::from_bytes(source).as_ref(), path, false),
            _ => Self::volume(source, path),
        }?;
        for option in parts.next().map(String::from_utf8_lossy).iter().flat_map(|options| options.split(',')) {
            match option.strip_prefix("size=") {
                _ if option == "ro" || option == "rw" => mount.read_only = option == "ro",
                _ if mount.flags.apply(option) => {}
                _ if mount.host.is_some() && WITHOUT_EFFECT.contains(&option) => {}
                _ if mount.host.is_some() => return Err("after the path, expected ro or rw, noexec, nosuid or nodev"),
                Some(size) => {
                    let size = flag::size(size).filter(|size| *size >= MIN_SIZE);
                    mount.size = Some(size.ok_or("expected a size from 16M to 8T")?);
                }
                None => {
                    return Err(
                        "after the path, expected ro, rw or size=SIZE, noexec, nosuid or nodev, with commas between",
                    );
                }
            }
        }
        Ok(mount)
    }
}

/// For a command line: as in Docker, those nearest the root come first, so a folder precedes those inside it. Equals keep
/// their order, since a link such as `/var/run` may put one inside the other.
pub fn arrange(mounts: &mut [Mount]) -> Result<(), String> {
    mounts.sort_by_key(|mount| mount.path.components().count());
    let mut seen = BTreeSet::new();
    match mounts.iter().find(|mount| !seen.insert(&mount.path)) {
        Some(twice) => Err(format!("two volumes are mounted on {}; leave one out", Shown(&twice.path))),
        None => Ok(()),
    }
}

pub fn check_name(name: &[u8]) -> Result<(), &'static str> {
    let is_name = (1..=63).contains(&name.len())
        && name[0].is_ascii_alphanumeric()
        && name.iter().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(byte));
    is_name
        .then_some(())
        .ok_or("a volume's name has 1 to 63 letters, digits and . _ -; a host's folder starts with / or .")
}

pub(super) fn mount_point(path: &Path) -> Result<PathBuf, &'static str> {
    let path: PathBuf = path.components().collect();
    let is_plain =
        path.is_absolute() && path.parent().is_some() && path.components().all(|it| it != Component::ParentDir);
    if is_plain { Ok(path) } else { Err("expected an absolute path below /, without ..") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_has_a_volume_a_path_and_options() {
        let flags = MountFlags { noexec: true, ..MountFlags::default() };
        let (volume, path) = ("db.1".into(), "/var/lib".into());
        let wanted = Mount { volume, path, read_only: true, flags, size: Some(2 << 30), ..Mount::default() };
        assert_eq!(Mount::parse("db.1://var/./lib/:ro,nodev,noexec,dev,size=2G".as_ref()), Ok(wanted));
        for text in [
            "db",
            "db:",
            "db:x",
            "db:/",
            "db:/a/..",
            ":/a",
            "x/y:/a",
            "/x:/a:size=1G",
            "/x:a",
            "a b:/a",
            "db:/a:z",
            "db:/a:size=1M",
        ] {
            assert!(Mount::parse(text.as_ref()).is_err(), "{text}");
        }
    }
}

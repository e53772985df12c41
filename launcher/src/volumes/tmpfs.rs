//! Reads the options of a tmpfs, as `--tmpfs` and the OCI runtime specification give them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libos_launch::{MountFlags, MountKind, Tmpfs};
use nabla_host::text::{Shown, Size};

use super::mount::{Mount, mount_point};

/// They are about disks, the host's mounts and labels, and how the host's kernel keeps pages. A guest has only `relatime`.
const WITHOUT_EFFECT: &str = "defaults sync async dirsync relatime norelatime strictatime nostrictatime lazytime \
    nolazytime iversion noiversion mand nomand silent loud private rprivate shared rshared slave rslave unbindable \
    runbindable context huge mpol inode32 inode64 notmpcopyup";

#[derive(Debug, thiserror::Error)]
pub enum TmpfsError {
    #[error("its option '{}' is malformed", Shown(.0))]
    Malformed(String),
    #[error("a guest's tmpfs has no option '{}'; leave it out", Shown(.0))]
    Unknown(String),
    #[error("{0}")]
    Path(&'static str),
}

/// In bytes. It may be a share of the host's memory.
fn size(text: &str) -> Option<u64> {
    let host = || rustix::system::sysinfo();
    match text.strip_suffix('%') {
        Some(share) => (host().totalram * u64::from(host().mem_unit) / 100).checked_mul(share.parse().ok()?),
        None => text.parse::<Size>().ok().map(|size| size.0),
    }
}

impl Mount {
    /// Of options that conflict, the last counts.
    pub fn tmpfs<'a>(path: &Path, options: impl IntoIterator<Item = &'a str>) -> Result<Self, TmpfsError> {
        let (mut tmpfs, mut flags, mut read_only) = (Tmpfs::default(), MountFlags::default(), false);
        for option in options {
            let malformed = || TmpfsError::Malformed(option.into());
            let number = |text, radix| u32::from_str_radix(text, radix).map(Some).map_err(|_| malformed());
            match option.split_once('=').unwrap_or((option, "")) {
                ("ro" | "rw", "") => read_only = option == "ro",
                ("tmpcopyup", "") => tmpfs.shows_image = true,
                ("size", text) => tmpfs.size = Some(size(text).ok_or_else(malformed)?).filter(|bytes| *bytes != 0),
                ("mode", text) => tmpfs.permissions = number(text, 8)?,
                ("uid", text) => tmpfs.user = number(text, 10)?,
                ("gid", text) => tmpfs.group = number(text, 10)?,
                (name, _) if flags.apply(option) || WITHOUT_EFFECT.split(' ').any(|it| it == name) => {}
                _ => return Err(TmpfsError::Unknown(option.into())),
            }
        }
        Ok(Self { in_guest: Some(MountKind::Tmpfs(tmpfs)), path: path.into(), read_only, flags, ..Self::default() })
    }

    /// `/PATH[:OPTION,...]`, with Docker's defaults.
    pub fn parse_tmpfs(text: &OsStr) -> Result<Self, TmpfsError> {
        let mut parts = text.as_bytes().splitn(2, |byte| *byte == b':');
        let path =
            mount_point(OsStr::from_bytes(parts.next().unwrap_or_default()).as_ref()).map_err(TmpfsError::Path)?;
        let options = String::from_utf8_lossy(parts.next().unwrap_or_default());
        Self::tmpfs(&path, ["noexec", "nosuid", "nodev"].into_iter().chain(options.split_terminator(',')))
    }
}

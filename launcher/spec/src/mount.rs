//! What a Linux guest mounts.

use std::fmt;
use std::path::Path;

use nabla_host::text::Shown;
use nabla_host::text::Size;
use serde::{Deserialize, Serialize};

use crate::{Bytes, HostPath, MountFlags, Tmpfs, stored};

/// They are about disks, the host's mounts and labels, and how the host's kernel keeps pages. A guest has only `relatime`.
const WITHOUT_EFFECT: &str = "defaults sync async dirsync relatime norelatime strictatime nostrictatime lazytime \
    nolazytime iversion noiversion mand nomand silent loud private rprivate shared rshared slave rslave unbindable \
    runbindable context huge mpol inode32 inode64 notmpcopyup";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub source: MountSource,
    /// An absolute path in the guest.
    pub target: Bytes,
    pub read_only: bool,
    #[serde(with = "stored::MountFlagsFields")]
    pub flags: MountFlags,
    /// A volume that is empty gets the files, owner and mode of the image's folder.
    #[serde(default)]
    pub copies_image: bool,
}

/// A new kind of mount starts here, and `nabla-runtime`'s `mounts` gives it its devices.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MountSource {
    /// An ext4 volume. `size` is for one that has to be made.
    Volume {
        name: VolumeName,
        size: Option<u64>,
    },
    /// A new volume of the guest's own, which is always a file in the home. An instance gives it a random name. Without
    /// one, it ends with the guest.
    Anonymous {
        name: Option<VolumeName>,
        size: Option<u64>,
    },
    /// A folder or a single file of the host.
    Bind(HostPath),
    Tmpfs(#[serde(with = "stored::TmpfsFields")] Tmpfs),
    /// One file in memory, with what this file of the host holds when the guest starts.
    Copy(HostPath),
    /// Nothing new: what the library OS has mounted there, such as `/proc`, gets the flags.
    BuiltIn,
}

/// It is safe in a path and on a terminal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct VolumeName(String);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a volume's name has 1 to 128 letters, digits and . _ -; a host's folder starts with / or .")]
pub struct VolumeNameError;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TmpfsError {
    #[error("its option '{}' is malformed", Shown(.0))]
    Malformed(String),
    #[error("a guest's tmpfs has no option '{}'; leave it out", Shown(.0))]
    Unknown(String),
}

impl TryFrom<String> for VolumeName {
    type Error = VolumeNameError;

    fn try_from(name: String) -> Result<Self, VolumeNameError> {
        let is_name = name.len() <= 128
            && name.starts_with(|it: char| it.is_ascii_alphanumeric())
            && name.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it));
        is_name.then_some(Self(name)).ok_or(VolumeNameError)
    }
}

impl VolumeName {
    /// It has 64 hexadecimal digits, as in Docker. The last 16 follow from the first 16, so that a name of the user's,
    /// such as a file's hash, is never taken for one.
    pub fn anonymous(random: [u64; 3]) -> Self {
        let [first, second, third] = random;
        let check = (!first).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self(format!("{first:016x}{second:016x}{third:016x}{check:016x}"))
    }

    pub fn is_anonymous(&self) -> bool {
        let part = |at| self.0.get(at..at + 16).and_then(|it| u64::from_str_radix(it, 16).ok()).unwrap_or_default();
        *self == Self::anonymous([0, 16, 32].map(part))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for VolumeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Mount {
    /// Writable, and without flags.
    pub fn new(source: MountSource, target: &Path) -> Self {
        let copies_image = matches!(source, MountSource::Volume { .. } | MountSource::Anonymous { .. });
        Self { source, target: Bytes::new(target), read_only: false, flags: MountFlags::default(), copies_image }
    }

    /// Reads the options as `--tmpfs` and the OCI runtime specification give them. Of those that conflict, the last
    /// counts. A size may be a share of `host_memory`, which is in bytes.
    pub fn tmpfs<'a>(
        target: &Path,
        options: impl IntoIterator<Item = &'a str>,
        host_memory: u64,
    ) -> Result<Self, TmpfsError> {
        let size = |text: &str| match text.strip_suffix('%') {
            Some(share) => (host_memory / 100).checked_mul(share.parse().ok()?),
            None => text.parse::<Size>().ok().map(|size| size.0),
        };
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
        Ok(Self { read_only, flags, ..Self::new(MountSource::Tmpfs(tmpfs), target) })
    }

    pub fn volume(&self) -> Option<&VolumeName> {
        if let MountSource::Volume { name, .. } = &self.source { Some(name) } else { self.anonymous_volume() }
    }

    pub fn anonymous_volume(&self) -> Option<&VolumeName> {
        if let MountSource::Anonymous { name, .. } = &self.source { name.as_ref() } else { None }
    }

    pub fn host_path(&self) -> Option<&HostPath> {
        if let MountSource::Bind(path) = &self.source { Some(path) } else { None }
    }
}

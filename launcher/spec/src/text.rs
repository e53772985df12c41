//! Words and paths, which on Linux may hold any bytes.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::os::fd::RawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// In JSON it is a string where it is UTF-8, and otherwise an array of numbers.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct Bytes(pub Vec<u8>);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Stored {
    Text(String),
    Other(Vec<u8>),
}

impl From<Stored> for Bytes {
    fn from(stored: Stored) -> Self {
        match stored {
            Stored::Text(text) => Self(text.into()),
            Stored::Other(bytes) => Self(bytes),
        }
    }
}

impl From<Bytes> for Stored {
    fn from(Bytes(bytes): Bytes) -> Self {
        String::from_utf8(bytes).map_or_else(|error| Self::Other(error.into_bytes()), Self::Text)
    }
}

impl Bytes {
    pub fn new(text: impl Into<OsString>) -> Self {
        Self(text.into().into_vec())
    }

    pub fn as_os_str(&self) -> &OsStr {
        OsStr::from_bytes(&self.0)
    }

    pub fn as_path(&self) -> &Path {
        self.as_os_str().as_ref()
    }

    pub fn to_string_lossy(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.0)
    }
}

/// An absolute path on the host.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct HostPath {
    absolute: Bytes,
    /// The relative path that it was made from. It is not stored, since it holds only in the command that was given it.
    #[serde(skip)]
    given: Option<PathBuf>,
}

impl PartialEq for HostPath {
    fn eq(&self, other: &Self) -> bool {
        self.absolute == other.absolute
    }
}

impl Eq for HostPath {}

impl HostPath {
    /// None if it is relative.
    pub fn new(path: &Path) -> Option<Self> {
        path.is_absolute().then(|| Self { absolute: Bytes::new(path), given: None })
    }

    /// `folder` is absolute, and is where a relative `path` starts.
    pub fn within(folder: &Path, path: &Path) -> Self {
        let mut absolute: PathBuf = folder.join(path).components().collect();
        if path.as_os_str().as_bytes().ends_with(b"/") {
            absolute.push("");
        }
        Self { absolute: Bytes::new(absolute), given: None }
    }

    /// The same, where `folder` is this process's working folder.
    pub fn within_working_folder(folder: &Path, path: &Path) -> Self {
        Self { given: Some(path.into()), ..Self::within(folder, path) }
    }

    pub fn absolute(&self) -> &Path {
        self.absolute.as_path()
    }

    /// The form to open. A message then names what the user typed, and the working folder's parents needn't be
    /// searchable.
    pub fn shortest(&self) -> &Path {
        self.given.as_deref().unwrap_or(self.absolute())
    }

    /// The number in a path such as `/dev/fd/3`.
    pub(crate) fn descriptor(&self) -> Option<RawFd> {
        let mut names = self.absolute().iter().skip_while(|name| *name != "fd");
        let is_own = ["/dev/fd", "/proc"].iter().any(|start| self.absolute().starts_with(start));
        names.nth(1)?.to_str()?.parse().ok().filter(|_| is_own)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_come_back_from_json() {
        for (bytes, json) in [("é\n".as_bytes(), r#""é\n""#), (b"a\xff", "[97,255]")] {
            assert_eq!(serde_json::to_string(&Bytes(bytes.into())).unwrap(), json);
            assert_eq!(serde_json::from_str::<Bytes>(json).unwrap().0, bytes);
        }
    }

    #[test]
    fn only_the_absolute_path_is_stored() {
        let path = HostPath::within_working_folder("/srv".as_ref(), "./a/../b".as_ref());
        assert_eq!(path.shortest().as_os_str(), "./a/../b");
        let stored: HostPath = serde_json::from_str(&serde_json::to_string(&path).unwrap()).unwrap();
        assert_eq!(stored.shortest().as_os_str(), "/srv/a/../b");
    }

    #[test]
    fn a_path_may_name_a_descriptor() {
        let descriptor = |text: &str| HostPath::new(text.as_ref()).unwrap().descriptor();
        assert_eq!(["/dev/fd/7", "/proc/self/fd/7/disk", "/srv/fd/7"].map(descriptor), [Some(7), Some(7), None]);
    }
}

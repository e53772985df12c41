//! Reads `VOL:/PATH[:OPTION,...]`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use crate::flag::{self, MIB};

/// A smaller one has no room for a journal and files.
pub const MIN_SIZE: u64 = 16 * MIB;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Mount {
    pub volume: String,
    pub path: PathBuf,
    pub read_only: bool,
    /// For a volume that has to be made.
    pub size: Option<u64>,
}

impl Mount {
    pub fn parse(text: &OsStr) -> Result<Self, &'static str> {
        let mut parts = text.as_bytes().splitn(3, |byte| *byte == b':');
        let (volume, path) = parts.next().zip(parts.next()).ok_or("expected VOL:/PATH")?;
        if volume.contains(&b'/') || volume.starts_with(b".") {
            return Err("host folders can't be mounted; name a volume, or add the folder with `build --copy`");
        }
        let is_name = (1..=63).contains(&volume.len())
            && volume[0].is_ascii_alphanumeric()
            && volume.iter().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(byte));
        if !is_name {
            return Err("a volume's name has 1 to 63 letters, digits and . _ -, and starts with a letter or digit");
        }
        let path: PathBuf = Path::new(OsStr::from_bytes(path)).components().collect();
        if !path.is_absolute() || path.parent().is_none() || path.components().any(|it| it == Component::ParentDir) {
            return Err("expected an absolute path below /, without ..");
        }
        let mut mount = Self { volume: String::from_utf8_lossy(volume).into(), path, ..Self::default() };
        for option in parts.next().map(String::from_utf8_lossy).iter().flat_map(|options| options.split(',')) {
            match option.strip_prefix("size=") {
                Some(size) => {
                    let size = flag::size(size).filter(|size| *size >= MIN_SIZE);
                    mount.size = Some(size.ok_or("expected a size from 16M to 8T")?);
                }
                None if option == "ro" || option == "rw" => mount.read_only = option == "ro",
                None => return Err("after the path, expected ro, rw or size=SIZE, with commas between"),
            }
        }
        Ok(mount)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_has_a_volume_a_path_and_options() {
        let wanted = Mount { volume: "db.1".into(), path: "/var/lib".into(), read_only: true, size: Some(2 << 30) };
        assert_eq!(Mount::parse("db.1://var/./lib/:ro,size=2G".as_ref()), Ok(wanted));
        for text in
            ["db", "db:", "db:x", "db:/", "db:/a/..", ":/a", "../x:/a", "/x:/a", "a b:/a", "db:/a:z", "db:/a:size=1M"]
        {
            assert!(Mount::parse(text.as_ref()).is_err(), "{text}");
        }
    }
}

//! The host's table of mounts.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use crate::{Result, cannot};

pub struct HostMounts(String);

pub struct HostMount<'a> {
    pub id: u64,
    /// The same for all mounts of a file system.
    pub device: &'a str,
    /// The part of the file system that is mounted. Like `point` and `options`, it needs [`unescape`].
    pub root: &'a str,
    pub point: &'a str,
    pub kind: &'a str,
    /// The file system's own.
    pub options: &'a str,
}

impl HostMounts {
    pub fn read() -> Result<Self> {
        const PATH: &str = "/proc/self/mountinfo";
        let mut bytes = Vec::with_capacity(16 << 10);
        File::open(PATH).and_then(|mut file| file.read_to_end(&mut bytes)).map_err(cannot("read", PATH))?;
        Ok(Self(String::from_utf8_lossy(&bytes).into()))
    }

    /// The one that holds `path`.
    pub fn of(&self, path: &Path) -> Option<HostMount<'_>> {
        let id = statx(CWD, path, AtFlags::NO_AUTOMOUNT, StatxFlags::MNT_ID).ok()?.stx_mnt_id;
        self.iter().find(|mount| mount.id == id)
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = HostMount<'_>> {
        self.0.lines().filter_map(|line| {
            let (mount, file_system) = line.split_once(" - ")?;
            let (mut mount, mut file_system) = (mount.split(' '), file_system.split(' '));
            Some(HostMount {
                id: mount.next()?.parse().ok()?,
                device: mount.nth(1)?,
                root: mount.next()?,
                point: mount.next()?,
                kind: file_system.next()?,
                options: file_system.nth(1)?,
            })
        })
    }
}

/// Linux writes spaces, commas and the like as a backslash and three octal digits.
pub fn unescape(text: &str) -> PathBuf {
    let mut pieces = text.split('\\');
    let mut bytes = pieces.next().unwrap_or_default().as_bytes().to_vec();
    for piece in pieces {
        let escaped =
            piece.split_at_checked(3).and_then(|(code, rest)| Some((u8::from_str_radix(code, 8).ok()?, rest)));
        let (byte, rest) = escaped.unwrap_or((b'\\', piece));
        bytes.push(byte);
        bytes.extend(rest.as_bytes());
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_read_whatever_its_optional_fields() {
        let table =
            HostMounts("7 1 0:5 /sub /a\\040b\\134 rw shared:1 master:2 - overlay none rw,lowerdir=/l\njunk\n".into());
        let [mount] = &table.iter().collect::<Vec<_>>()[..] else { panic!("expected one mount") };
        assert_eq!((mount.id, mount.root, mount.kind, mount.options), (7, "/sub", "overlay", "rw,lowerdir=/l"));
        assert_eq!(unescape(mount.point), PathBuf::from("/a b\\"));
    }
}

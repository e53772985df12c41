//! Modes, owners, times and extended attributes.

use file_protocol::{Change, Field, Time, Usage};
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, Timespec, Timestamps, UTIME_OMIT, XattrFlags};
use rustix::io::{Errno, Result};

use crate::confinement::with_privileges;
use crate::owners::RECORD;
use crate::share::Share;

pub const SET_ID: u32 = libc::S_ISUID | libc::S_ISGID;
pub const CAPABILITIES: &[u8] = b"security.capability";
/// Linux's limit, for a value and for a list of names.
const LARGEST_EXTENDED: usize = 64 << 10;

impl Share {
    /// On a directory, the set-ID bits give nobody any rights.
    pub fn check_mode(&self, kind: FileType, mode: u32) -> Result<Mode> {
        if mode & SET_ID == 0 || kind == FileType::Directory || self.allows_privileges() {
            Ok(Mode::from_raw_mode(mode & 0o7777))
        } else {
            Err(Errno::PERM)
        }
    }

    /// Those of the other classes grant rights on the host, or steer its overlay.
    fn is_for_guests(&self, name: &[u8]) -> bool {
        name.starts_with(b"user.") && name != RECORD.as_bytes() || name == CAPABILITIES && self.container_root.is_some()
    }

    pub fn change(&self, number: u64, change: Change) -> Result<()> {
        let (node, Change { permissions, uid, gid, accessed, modified }) = (self.node(number)?, change);
        let mode = permissions.map(|bits| self.check_mode(node.kind, bits)).transpose()?;
        // Opening a device up would be as good as making one.
        if matches!(node.kind, FileType::CharacterDevice | FileType::BlockDevice) {
            return Err(Errno::PERM);
        }
        // `chown` to no owner in particular still sets the time of the last change.
        if uid.is_some() || gid.is_some() || change == Change::default() {
            self.owners.set(node, uid, gid)?;
        }
        if let Some(mode) = mode {
            let change_mode = || fs::chmodat(CWD, node.path(), mode, AtFlags::empty());
            match node.kind {
                FileType::Symlink => Err(Errno::OPNOTSUPP),
                _ if mode.contains(Mode::SGID) => with_privileges(change_mode),
                _ => change_mode(),
            }?;
        }
        if accessed.is_some() || modified.is_some() {
            let given = |Time { seconds, nanoseconds }| Timespec { tv_sec: seconds, tv_nsec: nanoseconds.into() };
            let [last_access, last_modification] =
                [accessed, modified].map(|time| time.map_or(Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT }, given));
            fs::utimensat(&node.file, c"", &Timestamps { last_access, last_modification }, AtFlags::EMPTY_PATH)?;
        }
        Ok(())
    }

    pub fn usage(&self, number: u64) -> Result<Usage> {
        let it = fs::fstatfs(&self.node(number)?.file)?;
        let blocks = |count: u64| count.saturating_mul(it.f_bsize.cast_unsigned()) / 4096;
        Ok(Usage {
            blocks: blocks(it.f_blocks),
            free_blocks: blocks(it.f_bavail),
            inodes: it.f_files,
            free_inodes: it.f_ffree,
        })
    }

    pub fn extended(&self, number: u64) -> Result<Vec<u8>> {
        let (node, mut all) = (self.node(number)?, Vec::new());
        let (mut names, mut value) = (vec![0; LARGEST_EXTENDED], vec![0; LARGEST_EXTENDED]);
        let length = fs::listxattr(node.path(), &mut names[..])?;
        for name in names[..length].split(|byte| *byte == 0).filter(|name| self.is_for_guests(name)) {
            match fs::getxattr(node.path(), name, &mut value[..]) {
                Err(Errno::NODATA) => {}
                length => [name, &value[..length?]].iter().for_each(|text| text.put(&mut all)),
            }
        }
        Ok(all)
    }

    /// `None` removes it.
    pub fn set_extended(&self, number: u64, name: &[u8], value: Option<&[u8]>) -> Result<()> {
        let path = self.node(number)?.path();
        match value {
            _ if !self.is_for_guests(name) => Err(Errno::OPNOTSUPP),
            Some(_) if name == CAPABILITIES && !self.allows_privileges() => Err(Errno::PERM),
            Some(value) => fs::setxattr(path, name, value, XattrFlags::empty()),
            None => fs::removexattr(path, name),
        }
    }
}

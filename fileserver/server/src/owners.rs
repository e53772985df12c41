//! Whose files are, as the guest sees it.

use std::fs;
use std::io;

use rustix::fs::{AtFlags, Gid, Statx, Uid, XattrFlags, chownat, getxattr, removexattr, setxattr};
use rustix::io::{Errno, Result};
use rustix::process::geteuid;
use rustix::thread::{capabilities, set_capabilities};

use crate::share::Node;

/// Holds `1:UID:GID`, where 1 is the version.
pub const RECORD: &str = "user.solo5-nabla.owner";
const NOBODY: u32 = 65534;

#[derive(Clone, Copy)]
pub enum Owners {
    /// Root's server: the guest's ids are the host's.
    Real,
    /// Any other user's has one id to give. That user's files are the guest's user's, unless a [`RECORD`] says else.
    Emulated { host: u32, guest: (u32, u32) },
}

impl Owners {
    pub fn new(guest: (u32, u32)) -> io::Result<Self> {
        let has_other_ids = || fs::read_to_string("/proc/self/uid_map").map(|map| !is_one_id(&map));
        let is_root = geteuid().is_root() && has_other_ids()?;
        Ok(if is_root { Self::Real } else { Self::Emulated { host: geteuid().as_raw(), guest } })
    }

    /// The files of a container's root are root's, whoever runs in it.
    pub fn in_container_root(self) -> Self {
        if let Self::Emulated { host, .. } = self { Self::Emulated { host, guest: (0, 0) } } else { self }
    }

    /// In a user namespace, no capability counts for a file whose group isn't mapped, though its owner still has their
    /// rights. Only the user who made the namespace has such files, and a rootless engine shows that user as 0 outside.
    /// So where that user isn't root inside, as with podman's `keep-id`, this process takes their id for files.
    pub fn act_as_engines_user(self) -> io::Result<()> {
        let Self::Real = self else { return Ok(()) };
        let inside = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [inside, "0", _] => inside.parse::<u32>().ok().filter(|id| *id != 0),
            _ => None,
        };
        let Some(user) = fs::read_to_string("/proc/self/uid_map")?.lines().find_map(inside) else { return Ok(()) };
        // The change lowers those that concern files.
        let held = capabilities(None)?;
        // SAFETY: it touches no memory.
        unsafe { libc::setfsuid(user) };
        Ok(set_capabilities(None, held)?)
    }

    pub fn of(self, node: &Node, status: &Statx) -> (u32, u32) {
        match self {
            Self::Real => (status.stx_uid, status.stx_gid),
            Self::Emulated { host, guest } if status.stx_uid == host => recorded(node).unwrap_or(guest),
            Self::Emulated { .. } => (NOBODY, NOBODY),
        }
    }

    pub fn set(self, node: &Node, uid: Option<u32>, gid: Option<u32>) -> Result<()> {
        if uid == Some(u32::MAX) || gid == Some(u32::MAX) {
            return Err(Errno::INVAL);
        }
        let Self::Emulated { host, guest } = self else {
            return chownat(&node.file, c"", uid.map(Uid::from_raw), gid.map(Gid::from_raw), AtFlags::EMPTY_PATH);
        };
        let status = node.status()?;
        let old = self.of(node, &status);
        match (uid.unwrap_or(old.0), gid.unwrap_or(old.1)) {
            new if new == old && (status.stx_uid == host || uid.or(gid).is_none()) => {
                chownat(&node.file, c"", None, None, AtFlags::EMPTY_PATH)
            }
            _ if status.stx_uid != host => Err(Errno::PERM),
            // Only files and directories can have a record.
            _ if !node.has_content() => Err(Errno::PERM),
            new if new == guest => removexattr(node.path(), RECORD),
            (uid, gid) => setxattr(node.path(), RECORD, format!("1:{uid}:{gid}").as_bytes(), XattrFlags::empty())
                .map_err(|error| if error == Errno::OPNOTSUPP { Errno::PERM } else { error }),
        }
    }
}

fn is_one_id(map: &str) -> bool {
    matches!(map.split_whitespace().collect::<Vec<_>>()[..], [_, _, "1"])
}

fn recorded(node: &Node) -> Option<(u32, u32)> {
    let mut text = [0; 32];
    let length = getxattr(node.path(), RECORD, &mut text).ok()?;
    let (uid, gid) = str::from_utf8(&text[..length]).ok()?.strip_prefix("1:")?.split_once(':')?;
    Some((uid.parse().ok()?, gid.parse().ok()?))
}

//! Digests of trees of files, as keys of the cache. Images are hostile, and one must never pass for another.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{lgetxattr, llistxattr};
use sha2::{Digest as _, Sha256};

use crate::config::Linux;
use crate::{Error, Result, cannot, namespaces};

/// Goes up when a root would be packed differently.
const VERSION: u64 = 1;
const SMALL_FILE: u64 = 64 << 10;
/// Files' times come from a clock that ticks at least this often.
const TICK: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Each file's number and time of last change, which nobody can set. A copy of the tree differs.
    Inodes,
    /// As `Contents`, but large files as `Inodes`.
    SmallContents,
    /// All that a guest sees, but the times of what an engine makes anew for each container: folders, links and empty
    /// files.
    Contents,
}

pub struct Digest<'a> {
    hash: Sha256,
    linux: &'a Linux,
    limit: u64,
    /// Of the files that were read.
    pub bytes: u64,
    last_change: Duration,
    /// The order in which files with several names were first met.
    linked: HashMap<(u64, u64), u64>,
    buffer: Vec<u8>,
}

impl<'a> Digest<'a> {
    /// It fails after `limit` bytes of files.
    pub fn new(linux: &'a Linux, limit: u64) -> Self {
        let (hash, linked) = (Sha256::new(), HashMap::new());
        let mut digest = Self { hash, linux, limit, bytes: 0, last_change: Duration::ZERO, linked, buffer: Vec::new() };
        digest.numbers(&[VERSION]);
        digest
    }

    pub fn key(&self) -> String {
        self.hash.clone().finalize().iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// Sets it apart from the digest of an image that is a whole root.
    pub fn mark_as_lower_layers(&mut self) {
        self.text(b"lower layers");
    }

    /// Since 1970: the latest change among the files that were taken by their inodes.
    pub fn last_change(&self) -> Duration {
        self.last_change
    }

    /// After this, a change to any of the files gives it a later time than the digest has.
    pub fn wait_for_next_tick(&self) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        thread::sleep((self.last_change + TICK).saturating_sub(now).min(TICK));
    }

    pub fn add_folder_alone(&mut self, path: &Path) -> Result<()> {
        self.text(path.as_os_str().as_bytes());
        // The owners inside go unseen, so what they are mapped by has to count.
        for map in [&self.linux.uid_mappings, &self.linux.gid_mappings] {
            self.numbers(
                &map.iter().flat_map(|it| [it.inside, it.outside, it.size].map(u64::from)).collect::<Vec<_>>(),
            );
        }
        self.inode(&fs::metadata(path).map_err(cannot("read", path))?);
        Ok(())
    }

    pub fn add_tree(&mut self, root: &Path, depth: Depth) -> Result<()> {
        let top = fs::metadata(root).map_err(cannot("read the root", root))?;
        self.numbers(&[depth as u64]);
        let mut waiting = vec![(root.join("."), top.clone())];
        while let Some((path, status)) = waiting.pop() {
            self.file(&path, &status, depth).map_err(cannot("read", &path))?;
            if self.bytes > self.limit {
                return Err(Error::LargeRoot { root: root.into(), limit: self.limit });
            }
            if status.is_dir() && status.dev() == top.dev() {
                let list =
                    || fs::read_dir(&path)?.map(|it| it.and_then(|it| Ok((it.path(), it.metadata()?)))).collect();
                let entries: io::Result<Vec<_>> = list();
                let mut entries = entries.map_err(cannot("read", &path))?;
                entries.sort_by(|(one, _), (other, _)| one.as_os_str().cmp(other.as_os_str()));
                self.numbers(&[entries.len() as u64]);
                entries.iter().for_each(|(path, _)| self.text(path.file_name().unwrap_or_default().as_bytes()));
                waiting.extend(entries);
            } else {
                self.numbers(&[]);
            }
        }
        Ok(())
    }

    fn file(&mut self, path: &Path, status: &Metadata, depth: Depth) -> io::Result<()> {
        let owner = namespaces::inside(&self.linux.uid_mappings, status.uid());
        let group = namespaces::inside(&self.linux.gid_mappings, status.gid());
        let size = if status.is_file() { status.len() } else { 0 };
        self.numbers(&[status.mode().into(), owner.into(), group.into(), status.rdev(), size]);
        if depth == Depth::Inodes || (depth == Depth::SmallContents && size > SMALL_FILE) {
            self.inode(status);
            return Ok(());
        }
        self.attributes(path);
        if status.is_symlink() {
            self.text(fs::read_link(path)?.as_os_str().as_bytes());
        }
        if !status.is_file() {
            return Ok(());
        }
        let next = self.linked.len() as u64;
        let first = *self.linked.entry((status.dev(), status.ino())).or_insert(next);
        self.numbers(&[first]);
        if first != next || size == 0 {
            return Ok(());
        }
        self.numbers(&[status.mtime().cast_unsigned(), status.mtime_nsec().cast_unsigned()]);
        self.bytes = self.bytes.saturating_add(size);
        if self.bytes > self.limit {
            return Ok(());
        }
        let mut file =
            File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?.take(size);
        self.buffer.resize(64 << 10, 0);
        while let count @ 1.. = file.read(&mut self.buffer)? {
            self.hash.update(&self.buffer[..count]);
        }
        if file.limit() == 0 { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }

    fn inode(&mut self, status: &Metadata) {
        let (seconds, nanoseconds) = (status.ctime().cast_unsigned(), status.ctime_nsec().cast_unsigned());
        self.last_change = self.last_change.max(Duration::from_secs(seconds) + Duration::from_nanos(nanoseconds));
        self.numbers(&[status.dev(), status.ino(), seconds, nanoseconds]);
    }

    /// But for those that differ between containers of one image, and that a guest has no use for.
    fn attributes(&mut self, path: &Path) {
        const PASSED_OVER: [&[u8]; 4] = [b"security.selinux", b".overlay.origin", b".overlay.impure", b".overlay.uuid"];
        let mut list = vec![0; llistxattr(path, &mut [0_u8; 0]).unwrap_or(0)];
        let length = if list.is_empty() { 0 } else { llistxattr(path, &mut list).unwrap_or(0) };
        let mut names: Vec<_> = list[..length].split(|byte| *byte == 0).filter(|name| !name.is_empty()).collect();
        names.retain(|name| !PASSED_OVER.iter().any(|ending| name.ends_with(ending)));
        names.sort();
        self.numbers(&[names.len() as u64]);
        for name in names {
            let mut value = vec![0; 64 << 10];
            let length = lgetxattr(path, name, &mut value).unwrap_or(0);
            self.text(name);
            self.text(&value[..length]);
        }
    }

    /// Like `text`, it starts with the length, so that no two trees give the same stream.
    fn numbers(&mut self, numbers: &[u64]) {
        self.hash.update(numbers.len().to_le_bytes());
        numbers.iter().for_each(|number| self.hash.update(number.to_le_bytes()));
    }

    fn text(&mut self, text: &[u8]) {
        self.hash.update(text.len().to_le_bytes());
        self.hash.update(text);
    }
}

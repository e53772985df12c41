//! The folder of packed roots. `KEY.erofs` is a root, by the digest of its contents, and `KEY.seen` a link to one, by a
//! digest that is quicker to take. Any of them may be removed at any time: a guest keeps the one that it has open.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, symlink};
use std::path::PathBuf;
use std::time::SystemTime;

use nabla_host::descriptors;

use rustix::fs::{Access, AtFlags, CWD, access, linkat};

use crate::command_line::{Globals, cache_size, variable};
use crate::{Error, Result, cannot, namespaces};

const DEFAULT_LIMIT: u64 = 20 << 30;
/// Containers of one image differ only in the mount points that their engine has made.
const MOST_ROOTS_OF_AN_IMAGE: usize = 8;
const MOST_LINKS: usize = 1000;

pub struct Cache {
    folder: PathBuf,
    /// In bytes.
    pub limit: u64,
    most_roots: usize,
}

impl Cache {
    /// `owner` is a folder that an engine removes when the root is of no more use.
    pub fn new(globals: &Globals, owner: Option<PathBuf>) -> Result<Self> {
        let chosen = globals.cache.clone().or_else(|| variable("SOLO5_NABLA_CACHE"));
        // An engine may have further stores that are read-only.
        let owned = owner.filter(|it| chosen.is_none() && access(it, Access::WRITE_OK).is_ok());
        let most_roots = if owned.is_some() { MOST_ROOTS_OF_AN_IMAGE } else { usize::MAX };
        let usual = || match namespaces::is_hosts_root() {
            true => Some("/var/cache".into()),
            false => variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache"))),
        };
        let folder = (chosen.or(owned.map(|it| it.join("solo5-nabla"))))
            .or_else(|| Some(variable("SOLO5_NABLA_HOME")?.join("roots")))
            .or_else(|| Some(usual()?.join("solo5-nabla/roots")))
            .ok_or(Error::NoCache)?;
        let limit = match (globals.cache_size, variable("SOLO5_NABLA_CACHE_SIZE")) {
            (Some(limit), _) => limit,
            (None, Some(text)) => text.to_str().and_then(cache_size).ok_or(Error::CacheSize(text))?,
            (None, None) => DEFAULT_LIMIT,
        };
        Ok(Self { folder, limit, most_roots })
    }

    pub fn open(&self, key: &str) -> Option<File> {
        self.use_file(format!("{key}.erofs"))
    }

    pub fn open_seen(&self, key: &str) -> Option<File> {
        self.use_file(format!("{key}.seen"))
    }

    fn use_file(&self, name: String) -> Option<File> {
        File::open(self.folder.join(name)).ok().inspect(|file| _ = file.set_modified(SystemTime::now()))
    }

    /// Waits until no other process works on this key. The lock lasts until the file is closed.
    pub fn lock(&self, key: &str) -> Result<File> {
        nabla_home::make_folder(&self.folder)?;
        let path = self.folder.join("lock");
        let file = File::options().create(true).append(true).open(&path).map_err(cannot("open", &path))?;
        let l_start = i64::from_str_radix(&key[..15], 16).unwrap_or_default();
        let byte = libc::flock { l_type: 1, l_whence: 0, l_start, l_len: 1, l_pid: 0 };
        const { assert!(libc::F_WRLCK == 1) };
        // SAFETY: it only reads `byte`.
        match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLKW, &byte) } {
            0 => Ok(file),
            _ => Err(cannot("lock", &path)(io::Error::last_os_error()).into()),
        }
    }

    /// A file that has no name until it is stored, with room made for about that many bytes.
    pub fn new_file(&self, bytes: u64) -> Result<File> {
        self.trim(self.limit.saturating_sub(bytes));
        let file = File::options().read(true).write(true).custom_flags(libc::O_TMPFILE).open(&self.folder);
        // The folder keeps other users out. The file is opened again as the root of the container's user namespace.
        // The loader would make a private copy of one that can be written.
        let readable = |file: File| Ok(rustix::fs::fchmod(&file, 0o444.into()).map(|()| file)?);
        Ok(file.and_then(readable).map_err(cannot("write in", &self.folder))?)
    }

    pub fn store(&self, key: &str, file: &File) -> Result<()> {
        let path = self.folder.join(format!("{key}.erofs"));
        let store = || -> io::Result<()> {
            self.trim(self.limit.saturating_sub(file.metadata()?.blocks() * 512));
            file.sync_all()?;
            Ok(linkat(CWD, descriptors::path(file), CWD, &path, AtFlags::SYMLINK_FOLLOW)?)
        };
        store().or_else(|cause| {
            if cause.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(cannot("write", &path)(cause).into()) }
        })
    }

    /// Without the link, the next start only takes longer.
    pub fn remember(&self, quick_key: &str, key: &str) {
        for (age, (path, _)) in self.newest_first("seen").into_iter().enumerate() {
            if age + 1 >= MOST_LINKS || !path.exists() {
                _ = fs::remove_file(path);
            }
        }
        _ = symlink(format!("{key}.erofs"), self.folder.join(format!("{quick_key}.seen")));
    }

    /// Keeps the roots that were used last, as far as they fit in `room` and leave a place for one more.
    fn trim(&self, room: u64) {
        let mut used = 0;
        for (age, (path, size)) in self.newest_first("erofs").into_iter().enumerate() {
            used += size;
            if used > room || age + 1 >= self.most_roots {
                _ = fs::remove_file(path);
            }
        }
    }

    /// With their sizes. The folder may be one that the user also keeps other files in.
    fn newest_first(&self, extension: &str) -> Vec<(PathBuf, u64)> {
        let is_key = |stem: &str| stem.len() == 64 && stem.bytes().all(|byte| byte.is_ascii_hexdigit());
        let ours = |entry: fs::DirEntry| {
            entry.file_name().to_str()?.split_once('.').filter(|(stem, rest)| is_key(stem) && *rest == extension)?;
            let status = entry.metadata().ok()?;
            Some((status.modified().ok()?, entry.path(), status.blocks() * 512))
        };
        let mut files: Vec<_> = fs::read_dir(&self.folder).into_iter().flatten().flatten().filter_map(ours).collect();
        files.sort();
        files.into_iter().rev().map(|(_, path, size)| (path, size)).collect()
    }
}

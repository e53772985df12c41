//! Finds a container's file on the host, through its mounts and links, and never outside them.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use launcher::home;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat, openat2};

use crate::config::{Config, Mount};

/// As in Linux.
const MOST_LINKS: usize = 40;

pub struct View<'a> {
    config: &'a Config,
    /// Each with its destination, free of links.
    mounts: Vec<(PathBuf, &'a Mount)>,
}

pub struct Found {
    /// Opened with `O_PATH`, since an image may hold a device or a FIFO under any name.
    pub file: File,
    /// It is itself the source of a mount, so the user chose it.
    pub is_mounted: bool,
    pub is_read_only: bool,
}

impl<'a> View<'a> {
    pub fn new(config: &'a Config) -> Self {
        let mut view = Self { config, mounts: Vec::new() };
        for mount in config.mounts.iter().filter(|mount| !super::mounts::is_provided(mount)) {
            if !mount.has("tmpcopyup") {
                view.mounts.push((view.resolve(&mount.destination).unwrap_or(mount.destination.clone()), mount));
            }
        }
        view
    }

    /// The mount that holds a path without links, the host's side of that, and the rest of the path.
    fn place<'p>(&self, path: &'p Path) -> Option<(Option<&Mount>, &Path, &'p Path)> {
        match self.mounts.iter().rev().find_map(|(point, mount)| Some((*mount, path.strip_prefix(point).ok()?))) {
            Some((mount, rest)) => mount.is_bind().then_some((Some(mount), &mount.source, rest)),
            None => Some((None, &self.config.root.path, path.strip_prefix("/").ok()?)),
        }
    }

    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let reversed = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let (mut done, mut ahead, mut links) = (PathBuf::from("/"), reversed(path), 0);
        while let Some(name) = ahead.pop() {
            if name == ".." {
                done.pop();
                continue;
            }
            done.push(name);
            let inside = self.place(&done).filter(|(_, _, rest)| rest.file_name().is_some());
            if let Some(target) = inside.and_then(|(_, base, rest)| fs::read_link(base.join(rest)).ok()) {
                links += 1;
                if links > MOST_LINKS {
                    return Err(io::Error::from_raw_os_error(libc::ELOOP));
                }
                done.pop();
                ahead.extend(reversed(&target));
            }
        }
        Ok(done)
    }

    /// A relative path starts in the working folder.
    pub fn find(&self, path: impl AsRef<Path>) -> io::Result<Found> {
        let path = self.resolve(&Path::new(self.config.process.working_folder()).join(path))?;
        let (mount, base, rest) = self.place(&path).ok_or(io::Error::from_raw_os_error(libc::ENOENT))?;
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let mut file = openat(CWD, base, flags, Mode::empty())?;
        if rest.file_name().is_some() {
            file = openat2(file, rest, flags, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS)?;
        }
        let is_read_only = mount.map_or(self.config.root.readonly, Mount::is_read_only);
        Ok(Found { file: file.into(), is_mounted: mount.is_some() && rest.file_name().is_none(), is_read_only })
    }

    /// Only a regular file.
    pub fn open(&self, path: impl AsRef<Path>) -> io::Result<File> {
        let Found { file, .. } = self.find(path)?;
        match file.metadata()?.is_file() {
            true => File::open(home::lasting_path(&file)),
            false => Err(io::Error::new(ErrorKind::PermissionDenied, "it is not a regular file")),
        }
    }
}

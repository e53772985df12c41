//! Finds a container's file on the host, through its mounts and links, and never outside them.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use nabla_host::descriptors;
use nabla_host::links::resolve_links;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat, openat2};

use crate::config::{Config, Mount};

pub struct View<'a> {
    root: &'a Path,
    is_read_only: bool,
    working_folder: &'a Path,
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
    /// Without any mounts, for a container whose configuration is no longer at hand.
    pub fn of_root(root: &'a Path) -> Self {
        Self { root, is_read_only: true, working_folder: "/".as_ref(), mounts: Vec::new() }
    }

    pub fn new(config: &'a Config) -> Self {
        let (is_read_only, working_folder) = (config.root.readonly, config.process.working_folder().as_ref());
        let mut view = Self { is_read_only, working_folder, ..Self::of_root(&config.root.path) };
        for mount in config.mounts.iter().filter(|mount| !super::mounts::is_built_in(mount)) {
            if !mount.has("tmpcopyup") {
                view.mounts.push((view.resolve(&mount.destination).unwrap_or(mount.destination.clone()), mount));
            }
        }
        view
    }

    /// The mount that holds a path without links, the host's side of that, and the rest of the path.
    fn place<'p>(&self, path: &'p Path) -> Option<(Option<&Mount>, &Path, &'p Path)> {
        match self.mounts.iter().rev().find_map(|(point, mount)| Some((*mount, path.strip_prefix(point).ok()?))) {
            Some((mount, rest)) if mount.is_bind() => Some((Some(mount), &mount.source, rest)),
            // An overlay isn't mounted yet, and engines give it an empty upper folder.
            Some((mount, rest)) => Some((Some(mount), mount.layer("lowerdir")?, rest)),
            None => Some((None, self.root, path.strip_prefix("/").ok()?)),
        }
    }

    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let read_link = |path: &Path| {
            let (_, base, rest) = self.place(path).filter(|(_, _, rest)| rest.file_name().is_some())?;
            fs::read_link(base.join(rest)).ok()
        };
        Ok(resolve_links(path, read_link)?)
    }

    /// A relative path starts in the working folder.
    pub fn find(&self, path: impl AsRef<Path>) -> io::Result<Found> {
        let path = self.resolve(&self.working_folder.join(path))?;
        let (mount, base, rest) = self.place(&path).ok_or(io::Error::from_raw_os_error(libc::ENOENT))?;
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let mut file = openat(CWD, base, flags, Mode::empty())?;
        if rest.file_name().is_some() {
            file = openat2(file, rest, flags, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS)?;
        }
        let is_read_only = mount.map_or(self.is_read_only, |it| it.is_read_only() || !it.is_bind());
        Ok(Found { file: file.into(), is_mounted: mount.is_some() && rest.file_name().is_none(), is_read_only })
    }

    /// Only a regular file.
    pub fn open(&self, path: impl AsRef<Path>) -> io::Result<File> {
        let Found { file, .. } = self.find(path)?;
        match file.metadata()?.is_file() {
            true => File::open(descriptors::path(&file)),
            false => Err(ErrorKind::PermissionDenied.into()),
        }
    }
}

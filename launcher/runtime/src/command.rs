//! Looks for a Linux guest's command before the start, as runc does for Docker.
//!
//! It refuses only what the guest is sure to refuse. What it can't see, such as a volume's files, passes.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use libos_launch::{Launch, Mount, MountKind};
use nabla_host::text::Shown;
use nabla_pack::resolve_links;
use nabla_spec::environment::{self, DEFAULT_PATH};
use rustix::fs::FileType;
use tender_loader::{RootFiles, Share};

use crate::root::Root;

/// The library OS mounts these itself.
const BUILT_IN: [&str; 3] = ["/dev", "/proc", "/sys"];

#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error("{} is not in the image; add it with `solo5-nabla build --program`", Shown(.0))]
    Missing(OsString),
    #[error("{} may not be executed; check its permissions, and its mount for noexec", Shown(.0))]
    Forbidden(OsString),
}

impl CommandError {
    /// As a shell gives it.
    pub fn status(&self) -> u8 {
        match self {
            Self::Missing(_) => 127,
            Self::Forbidden(_) => 126,
        }
    }
}

#[derive(PartialEq, Eq)]
enum Found {
    Nothing,
    Link(PathBuf),
    Program,
    NoProgram,
    Unknown,
}

/// The guest's files, as far as the host can see them.
struct View<'a> {
    root: &'a Root,
    /// Each with where the image's links put it.
    mounts: Vec<(PathBuf, &'a Mount)>,
    shares: &'a [Share],
}

fn path(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}

fn of_mode(mode: u32) -> Found {
    if FileType::from_raw_mode(mode) == FileType::RegularFile && mode & 0o111 != 0 {
        Found::Program
    } else {
        Found::NoProgram
    }
}

pub fn check(launch: &Launch, root: &RootFiles, shares: &[Share]) -> Result<(), CommandError> {
    let Some(root) = Root::open(root).ok().filter(|root| root.image().is_some()) else { return Ok(()) };
    let mounts = launch.mounts.iter().filter_map(|mount| Some((root.resolve(path(&mount.path))?, mount))).collect();
    let (view, name) = (View { root: &root, mounts, shares }, &launch.arguments[0]);
    let search = environment::value(&launch.environment, "PATH").unwrap_or(DEFAULT_PATH.as_bytes());
    let folders = if name.contains(&b'/') { &[] } else { search }.split(|byte| *byte == b':');
    let found: Vec<_> =
        folders.map(|it| view.follow(&path(&launch.working_folder).join(path(it)).join(path(name)))).collect();
    if found.contains(&Found::Program) || found.contains(&Found::Unknown) {
        Ok(())
    } else if found.contains(&Found::NoProgram) {
        Err(CommandError::Forbidden(path(name).into()))
    } else {
        Err(CommandError::Missing(path(name).into()))
    }
}

impl View<'_> {
    fn follow(&self, path: &Path) -> Found {
        let mut is_hidden = false;
        let end = resolve_links(path, |step| match self.look(step) {
            Found::Link(target) => Some(target),
            other => {
                is_hidden |= other == Found::Unknown;
                None
            }
        });
        end.ok().filter(|_| !is_hidden).map_or(Found::Unknown, |end| self.look(&end))
    }

    fn look(&self, path: &Path) -> Found {
        let Some((mount, within)) =
            self.mounts.iter().rev().find_map(|(at, it)| Some((it, path.strip_prefix(at).ok()?)))
        else {
            if BUILT_IN.iter().any(|folder| path.starts_with(folder)) {
                return Found::Unknown;
            }
            let other = || self.root.inode(path).map_or(Found::Nothing, |inode| of_mode(inode.mode));
            return self.root.read_link(path).map_or_else(other, Found::Link);
        };
        let MountKind::Host(share) = mount.kind else { return Found::Unknown };
        let top = &self.shares[share as usize].path;
        let file =
            if within.as_os_str().is_empty() { fs::metadata(top) } else { fs::symlink_metadata(top.join(within)) };
        match file {
            Ok(file) if file.is_symlink() => fs::read_link(top.join(within)).map_or(Found::Unknown, Found::Link),
            Ok(_) if mount.flags.noexec => Found::NoProgram,
            Ok(file) => of_mode(file.mode()),
            Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Found::Nothing,
            Err(_) => Found::Unknown,
        }
    }
}

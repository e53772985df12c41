//! The container's cgroup, in each hierarchy that the host has mounted.

mod limits;
mod path;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use nabla_host::text::Shown;
use path::Place;
use serde::{Deserialize, Serialize};

use crate::config::{Linux, Resources};
use crate::host_mounts::{HostMounts, unescape};
use crate::log::Log;
use crate::processes::Identity;
use crate::{Result, cannot};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the cgroup '{}' is not {expected}", Shown(text))]
    Path { text: String, expected: &'static str },
    #[error("this host offers no cgroup for {0}; delegate one, or leave that limit out")]
    NoController(String),
    #[error("'{}' is not the name of a cgroup's file", Shown(.0))]
    FileName(String),
    #[error("can't set {} to {}: {cause}", Shown(path), Shown(value))]
    Set { path: PathBuf, value: String, cause: io::Error },
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Manager {
    #[default]
    Files,
    Systemd,
    Disabled,
}

/// The cgroup in one hierarchy.
#[derive(Deserialize, Serialize)]
struct Folder {
    top: PathBuf,
    path: PathBuf,
    /// None in version 2.
    controllers: Option<String>,
    /// One that was there before is neither emptied nor removed.
    is_ours: bool,
}

#[derive(Default, Deserialize, Serialize)]
pub struct Cgroup(Vec<Folder>);

fn write(path: &Path, value: &str) -> io::Result<()> {
    File::options().write(true).open(path)?.write_all(value.as_bytes())
}

fn is_forbidden(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem)
}

impl Cgroup {
    /// It makes nothing yet.
    pub fn locate(linux: &Linux, id: &str, manager: Manager, mounts: &HostMounts) -> Result<Self> {
        let place = match linux.cgroups_path.as_str() {
            _ if manager == Manager::Disabled => return Ok(Self::default()),
            "" if limits::settings(&linux.resources, true).is_empty() => return Ok(Self::default()),
            "" => Place::NearRuntime(format!("solo5-nabla-{id}").into()),
            text => Place::parse(text, manager == Manager::Systemd)?,
        };
        let locate = |line: &str| {
            let (controllers, own) = line.split_once(':')?.1.split_once(':')?;
            let controllers = Some(controllers).filter(|it| !it.is_empty());
            let wanted = place.resolve(own.as_ref(), controllers.is_none());
            let mount = mounts.iter().rev().find(|mount| match controllers.and_then(|it| it.split(',').next()) {
                Some(first) => mount.kind == "cgroup" && mount.options.split(',').any(|option| option == first),
                None => mount.kind == "cgroup2",
            })?;
            let top = unescape(mount.point);
            let path = top.join(wanted.strip_prefix(unescape(mount.root)).or(wanted.strip_prefix("/")).ok()?);
            // Another mount may hide it.
            top.join("cgroup.procs").exists().then_some(())?;
            Some(Folder { is_ours: !path.exists(), top, path, controllers: controllers.map(Into::into) })
        };
        Ok(Self(fs::read_to_string("/proc/self/cgroup").unwrap_or_default().lines().filter_map(locate).collect()))
    }

    /// A hierarchy that we may not write is left out, which matters only if it has a limit to hold.
    pub fn make(&mut self, resources: &Resources, log: &Log) -> Result<()> {
        let mut forbidden = Vec::new();
        for folder in &self.0 {
            match folder.make() {
                Err(cause) if is_forbidden(&cause) => forbidden.push(folder.path.clone()),
                made => made.map_err(cannot("make the cgroup", &folder.path))?,
            }
        }
        self.0.retain(|folder| !forbidden.contains(&folder.path));
        let missing = self.limit(resources)?;
        // The guest holds its own limits on memory and processes, and a weight is no limit.
        let is_missing = |file: &str| missing.iter().any(|name| file.split('.').next() == Some(name));
        for (file, value) in limits::settings(resources, true) {
            let is_limit =
                ["cpu.max", "cpuset.cpus", "cpuset.mems", "io.max"].contains(&file) && !value.contains("max");
            if is_limit && is_missing(file) {
                return Err(Error::NoController(file.into()).into());
            }
        }
        if !missing.is_empty() {
            log.warn(format!(
                "this host offers no cgroup for {}, so the host's kernel won't hold that",
                missing.join(" or ")
            ));
        }
        Ok(())
    }

    /// Returns the controllers that there is no cgroup for.
    pub fn limit(&self, resources: &Resources) -> Result<Vec<String>> {
        let controller = |file: &str| file.split('.').next().unwrap_or_default().to_owned();
        let mut missing: Vec<_> = limits::settings(resources, true).iter().map(|(file, _)| controller(file)).collect();
        missing.dedup();
        for folder in &self.0 {
            let offered = match &folder.controllers {
                Some(controllers) => controllers.clone(),
                None => fs::read_to_string(folder.path.join("cgroup.controllers")).unwrap_or_default() + " cgroup",
            };
            let offers =
                |name: &str| offered.split([',', ' ', '\n']).any(|it| it == name || (it, name) == ("blkio", "io"));
            missing.retain(|name| !offers(name));
            for (file, value) in limits::settings(resources, folder.controllers.is_none()) {
                if file.contains('/') {
                    return Err(Error::FileName(file.into()).into());
                }
                match offers(&controller(file)).then(|| write(&folder.path.join(file), &value)) {
                    // The host may not count swap.
                    Some(Err(cause)) if cause.kind() == ErrorKind::NotFound && file.contains("sw") => {}
                    Some(Err(cause)) => return Err(Error::Set { path: folder.path.join(file), value, cause }.into()),
                    _ => {}
                }
            }
        }
        Ok(missing)
    }

    pub fn open_unified(&self) -> Option<File> {
        File::open(&self.0.iter().find(|folder| folder.controllers.is_none())?.path).ok()
    }

    /// Moves the caller, which has one thread. Naming just that thread spares version 1 a wait of milliseconds.
    pub fn join(&self, is_in_unified: bool) -> Result<()> {
        for folder in self.0.iter().filter(|folder| folder.controllers.is_some() || !is_in_unified) {
            let list = if folder.controllers.is_some() { "tasks" } else { "cgroup.procs" };
            write(&folder.path.join(list), "0").map_err(cannot("join the cgroup", &folder.path))?;
        }
        Ok(())
    }

    /// None unless the cgroup is the container's alone.
    pub fn members(&self) -> Option<Vec<Identity>> {
        self.0.iter().find(|folder| folder.is_ours).map(Folder::members)
    }

    /// Kills what is left in it.
    pub fn remove(&self) -> Result<()> {
        for folder in self.0.iter().filter(|folder| folder.is_ours) {
            for attempts_left in (0..5000).rev() {
                match fs::remove_dir(&folder.path) {
                    Err(cause) if cause.kind() == ErrorKind::ResourceBusy && attempts_left > 0 => {}
                    Err(cause) if cause.kind() != ErrorKind::NotFound && !is_forbidden(&cause) => {
                        return Err(cannot("remove the cgroup", &folder.path)(cause).into());
                    }
                    _ => break,
                }
                folder.members().into_iter().try_for_each(|member| member.signal(libc::SIGKILL))?;
                thread::sleep(Duration::from_millis(2));
            }
        }
        Ok(())
    }
}

impl Folder {
    fn make(&self) -> io::Result<()> {
        let mut levels: Vec<_> = self.path.ancestors().take_while(|level| *level != self.top).collect();
        while let Some(level) = levels.pop() {
            let parent = level.parent().unwrap_or(level);
            match fs::create_dir(level) {
                Err(cause) if cause.kind() != ErrorKind::AlreadyExists => return Err(cause),
                _ => {}
            }
            match &self.controllers {
                None => enable_controllers(parent),
                Some(controllers) if controllers.contains("cpuset") => inherit_processors(parent, level)?,
                Some(_) => {}
            }
        }
        Ok(())
    }

    fn members(&self) -> Vec<Identity> {
        let list = fs::read_to_string(self.path.join("cgroup.procs")).unwrap_or_default();
        list.lines().filter_map(|pid| Identity::of(pid.parse().ok()?)).collect()
    }
}

/// Those that can't be enabled for the children show as missing later.
fn enable_controllers(parent: &Path) {
    let control = parent.join("cgroup.subtree_control");
    let [offered, given] =
        [&parent.join("cgroup.controllers"), &control].map(|it| fs::read_to_string(it).unwrap_or_default());
    let has = |list: &str, name| list.split_whitespace().any(|it| it == name);
    for name in ["cpu", "cpuset", "io", "memory", "pids"] {
        if has(&offered, name) && !has(&given, name) {
            _ = write(&control, &format!("+{name}"));
        }
    }
}

/// In version 1 a new cpuset has no processor and no memory, and so takes no process.
fn inherit_processors(parent: &Path, child: &Path) -> io::Result<()> {
    for file in ["cpuset.cpus", "cpuset.mems"] {
        if fs::read_to_string(child.join(file))?.trim().is_empty() {
            write(&child.join(file), &fs::read_to_string(parent.join(file))?)?;
        }
    }
    Ok(())
}

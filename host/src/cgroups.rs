//! Finds the cgroups whose limits bind a process.

use std::cell::OnceCell;
use std::fmt::Display;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

pub(crate) const MOUNT: &str = "/sys/fs/cgroup";

pub(crate) struct Cgroup {
    folder: PathBuf,
    /// It is of version 2.
    pub is_unified: bool,
}

impl Cgroup {
    pub fn read(&self, file: &str) -> Option<String> {
        read(self.folder.join(file))
    }
}

/// `fs::read_to_string` asks for a size, which these files don't have, and then reads them in small pieces.
fn read(path: impl AsRef<Path>) -> Option<String> {
    let mut text = String::with_capacity(1024);
    fs::File::open(path).ok()?.take(u64::MAX).read_to_string(&mut text).ok().map(|_| text)
}

/// Those of one process. Their list is read once, when a limit is first asked for.
pub struct Cgroups {
    list: PathBuf,
    memberships: OnceCell<String>,
}

impl Cgroups {
    /// `process` is its name in `/proc`.
    pub fn of(process: impl Display) -> Self {
        Self { list: format!("/proc/{process}/cgroup").into(), memberships: OnceCell::new() }
    }

    pub fn own() -> Self {
        Self::of("self")
    }

    pub(crate) fn memberships(&self) -> &str {
        self.memberships.get_or_init(|| read(&self.list).unwrap_or_default())
    }
}

/// The controller's cgroup and its ancestors. In a container the mount starts further down, so some may be missing.
pub(crate) fn lineage<'a>(
    controller: &str,
    memberships: &'a str,
    mount: &Path,
) -> impl Iterator<Item = Cgroup> + use<'a> {
    let lines = || memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
    // A controller is in one hierarchy, which is that of version 2 unless another names it.
    let classic = lines().find(|(controllers, _)| controllers.split(',').any(|it| it == controller));
    let own = classic.or_else(|| lines().find(|(controllers, _)| controllers.is_empty()));
    let is_unified = classic.is_none();
    let top = mount.join(if is_unified { "" } else { controller });
    let paths = own.into_iter().flat_map(|(_, path)| Path::new(path).ancestors());
    paths.map(move |path| Cgroup { folder: top.join(path), is_unified })
}

#[cfg(test)]
pub(crate) fn mount_with(files: &[(&str, &str)]) -> tempfile::TempDir {
    let mount = tempfile::tempdir().unwrap();
    for (file, text) in files {
        fs::create_dir_all(mount.path().join(file).parent().unwrap()).unwrap();
        fs::write(mount.path().join(file), text).unwrap();
    }
    mount
}

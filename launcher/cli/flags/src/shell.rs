//! The surroundings in which a command line was typed.

use std::env;
use std::path::{Path, PathBuf};

use nabla_spec::HostPath;
use nabla_spec::environment::Lookup;

use crate::Problem;

pub struct Shell {
    /// Where relative paths start. None for this process's working folder.
    pub folder: Option<PathBuf>,
    pub variable: Lookup,
    /// `$SOLO5_BLKSERVER`.
    pub storage_server: Option<PathBuf>,
}

impl Shell {
    /// That of this process.
    pub fn current() -> Self {
        let storage_server = env::var_os("SOLO5_BLKSERVER").filter(|socket| !socket.is_empty()).map(Into::into);
        Self { folder: None, variable: |name| env::var_os(name), storage_server }
    }

    pub(crate) fn path(&self, path: &Path) -> Result<HostPath, Problem> {
        let relative = || match &self.folder {
            Some(folder) => folder.is_absolute().then(|| HostPath::within(folder, path)),
            None => env::current_dir().ok().map(|folder| HostPath::within_working_folder(&folder, path)),
        };
        HostPath::new(path).or_else(relative).ok_or(Problem::NoWorkingFolder)
    }
}

//! The folder in which images, volumes and instances are kept, and how files in it are made.

use std::env;
use std::fs::{self, DirBuilder, File};
use std::io;

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use nabla_host::text::Shown;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no folder for images and volumes; set SOLO5_NABLA_HOME or HOME")]
    NoHome,
    #[error(transparent)]
    File(#[from] FileError),
}

#[derive(Debug, thiserror::Error)]
#[error("can't {action} {}: {cause}", Shown(path))]
pub struct FileError {
    pub action: &'static str,
    pub path: PathBuf,
    pub cause: io::Error,
}

/// For `map_err`: "can't ACTION PATH: cause".
pub fn cannot<E: Into<io::Error>>(action: &'static str, path: impl AsRef<Path>) -> impl FnOnce(E) -> FileError {
    move |cause| FileError { action, path: path.as_ref().into(), cause: cause.into() }
}

/// `$SOLO5_NABLA_HOME/NAME`, as an absolute path. It may not exist yet.
pub fn folder(name: &str) -> Result<PathBuf, Error> {
    // It is found once, since a monitor leaves the folder in which a relative one starts.
    static HOME: OnceLock<Option<PathBuf>> = OnceLock::new();
    Ok(HOME.get_or_init(find).as_ref().ok_or(Error::NoHome)?.join(name))
}

fn find() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let data = || variable("XDG_DATA_HOME").filter(|path| path.is_absolute());
    let home = variable("SOLO5_NABLA_HOME")
        .or_else(|| Some(data().or_else(|| Some(variable("HOME")?.join(".local/share")))?.join("solo5-nabla")))?;
    std::path::absolute(home).ok()
}

/// What a folder holds, in order. One that doesn't exist yet holds nothing, and a name that isn't UTF-8 is none of ours.
pub fn names_in(folder: &Path) -> Result<Vec<String>, FileError> {
    let entries = match folder.read_dir() {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(cannot("read", folder))?,
    };
    let mut names: Vec<_> = entries.flatten().filter_map(|it| it.file_name().into_string().ok()).collect();
    names.sort_unstable();
    Ok(names)
}

/// Images and volumes can hold secrets, so only their owner may look.
pub fn make_folder(path: &Path) -> Result<(), FileError> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(cannot("make", path))
}

/// Makes a change to a folder's entries survive a power cut.
pub fn sync_folder_of(path: &Path) -> io::Result<()> {
    File::open(path.with_file_name("."))?.sync_all()
}

/// Looks in `PATH`, and in the folders that only root's `PATH` tends to have.
pub fn find_program(name: impl AsRef<Path>) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let usual = ["/usr/sbin", "/usr/bin", "/sbin", "/bin"].map(PathBuf::from);
    env::split_paths(&path).chain(usual).map(|folder| folder.join(&name)).find(|path| path.is_file())
}

/// A private folder for unfinished work. One that a killed process left is removed when the next is made.
pub struct Scratch {
    pub path: PathBuf,
    _lock: File,
}

impl Scratch {
    /// It lies inside the home's folder `name`, which may be a file system of its own.
    pub fn new(name: &str) -> Result<Self, Error> {
        use rustix::fs::FlockOperation::{LockExclusive, NonBlockingLockExclusive};
        let lock = |path: &Path, how| -> io::Result<File> {
            let folder = File::open(path)?;
            rustix::fs::flock(&folder, how)?;
            Ok(folder)
        };
        let all = folder(name)?.join(".scratch");
        make_folder(&all)?;
        let all = fs::canonicalize(&all).map_err(cannot("find", &all))?;
        // Otherwise another's new folder could be taken for abandoned before it is locked.
        let _turn = lock(&all, LockExclusive).map_err(cannot("lock", &all))?;
        for entry in fs::read_dir(&all).map_err(cannot("read", &all))?.flatten() {
            if lock(&entry.path(), NonBlockingLockExclusive).is_ok() {
                remove_tree(&entry.path());
            }
        }
        let path = (0_u32..).map(|number| all.join(number.to_string())).find(|path| !path.exists()).unwrap_or_default();
        make_folder(&path)?;
        Ok(Self { _lock: lock(&path, LockExclusive).map_err(cannot("lock", &path))?, path })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        remove_tree(&self.path);
    }
}

/// Unlike `remove_dir_all`, it gets through folders that their owner may not write. What stays is tried again later.
fn remove_tree(path: &Path) {
    _ = rustix::fs::chmod(path, rustix::fs::Mode::RWXU);
    for entry in fs::read_dir(path).into_iter().flatten().flatten() {
        match entry.file_type() {
            Ok(kind) if kind.is_dir() => remove_tree(&entry.path()),
            _ => _ = fs::remove_file(entry.path()),
        }
    }
    _ = fs::remove_dir(path);
}

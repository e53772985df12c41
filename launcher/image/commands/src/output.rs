//! Where `save` and `export` write their archive.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::Path;

use nabla_home::cannot;
use nabla_host::descriptors;
use rustix::fs::{AtFlags, CWD, Mode, OFlags};

use crate::{Error, Result};

pub struct Destination<'a> {
    /// None for the standard output.
    path: Option<&'a Path>,
    /// It is written as it comes, and not into a new file.
    pub is_stream: bool,
}

impl<'a> Destination<'a> {
    pub fn new(path: Option<&'a Path>) -> Result<Self> {
        match path.filter(|path| path.as_os_str() != "-") {
            None if io::stdout().is_terminal() => Err(Error::ArchiveToTerminal),
            path => Ok(Self { path, is_stream: path.is_none_or(|it| it.metadata().is_ok_and(|it| !it.is_file())) }),
        }
    }

    pub fn failed(&self, cause: impl Into<io::Error>) -> Error {
        match self.path {
            Some(path) => cannot("write", path)(cause).into(),
            None => Error::Output(cause.into()),
        }
    }

    /// A file has no name until it is whole, so a failure or a kill leaves an old one as it was. Only its owner may read
    /// it, as with Docker's, since an image can hold secrets.
    pub fn write(&self, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
        let failed = |cause: io::Error| self.failed(cause);
        let path = match self.path {
            None => return fill(&io::stdout().as_fd().try_clone_to_owned().map_err(failed)?.into()),
            Some(path) if self.is_stream => return fill(&File::create(path).map_err(failed)?),
            Some(path) => fs::canonicalize(path).or_else(|_| std::path::absolute(path)).map_err(failed)?,
        };
        let (folder, mode) = (path.with_file_name("."), Mode::RUSR | Mode::WUSR);
        let partial = folder.join(format!(".solo5-nabla-{:.12}", nabla_image::new_id().map_err(failed)?));
        let (file, is_unnamed) = match rustix::fs::open(&folder, OFlags::TMPFILE | OFlags::WRONLY, mode) {
            Ok(file) => (Ok(file), true),
            // NFS and FAT have no files without a name.
            Err(_) => (rustix::fs::open(&partial, OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY, mode), false),
        };
        let file = File::from(file.map_err(|cause| self.failed(cause))?);
        let finish = || {
            file.sync_all()?;
            if is_unnamed {
                rustix::fs::linkat(CWD, descriptors::path(&file), CWD, &partial, AtFlags::SYMLINK_FOLLOW)?;
            }
            fs::rename(&partial, &path)
        };
        fill(&file).and_then(|()| finish().map_err(failed)).inspect_err(|_| _ = fs::remove_file(&partial))
    }
}

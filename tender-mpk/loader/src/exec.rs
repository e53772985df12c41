//! Replaces this program with the core.

use std::convert::Infallible;
use std::ffi::{CString, OsString};
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::ptr::null;

use rustix::fs::{Access, access};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use seccomp_policies::privileges;

use crate::image::same_file;
use crate::{Error, Installation, Options};

/// Open already, since the guest's user may not be able to reach it by its path.
pub struct Core {
    path: PathBuf,
    file: File,
    dump_folder: Option<PathBuf>,
}

impl Core {
    pub fn open(installation: &Installation, options: &Options) -> Result<Self, Error> {
        let path = installation.part("solo5-nabla-core");
        match File::open(&path) {
            Ok(file) => Ok(Self { path, file, dump_folder: options.dump_folder.clone() }),
            Err(cause) => Err(Error::Core { path, cause }),
        }
    }

    pub fn is(&self, other: &Metadata) -> bool {
        self.file.metadata().is_ok_and(|own| same_file(&own, other))
    }

    pub fn file(&mut self) -> &mut File {
        &mut self.file
    }

    pub fn become_its_user(&self) -> Result<(), Error> {
        let no_dumps = |cause| Error::DumpFolder { path: self.dump_folder.clone().unwrap_or_default(), cause };
        self.dump_folder.as_deref().map(enable_dumps).transpose().map_err(no_dumps)?;
        privileges::give_up()?;
        if self.dump_folder.is_some() {
            access(".", Access::WRITE_OK | Access::EXEC_OK).map_err(|errno| no_dumps(errno.into()))?;
        }
        Ok(())
    }

    pub fn exec(self, plan: File, title: &[OsString]) -> Result<Infallible, Error> {
        const { assert!(tender_plan::DESCRIPTOR == 0) };
        rustix::stdio::dup2_stdin(plan)?;
        let words: Vec<_> = title.iter().filter_map(|word| CString::new(word.as_bytes()).ok()).collect();
        let arguments: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([null()]).collect();
        // SAFETY: both lists end with a null pointer.
        unsafe { libc::fexecve(self.file.as_raw_fd(), arguments.as_ptr(), [null()].as_ptr()) };
        Err(Error::Core { path: self.path, cause: io::Error::last_os_error() })
    }
}

fn enable_dumps(folder: &Path) -> io::Result<()> {
    match fs::create_dir(folder) {
        // Any guest may add a dump, and none may list or remove another's.
        Ok(()) => fs::set_permissions(folder, Permissions::from_mode(0o1733))?,
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        Err(error) => return Err(error),
    }
    let most = getrlimit(Resource::Core).maximum;
    if most == Some(0) {
        return Err(io::Error::other("the hard limit of `ulimit -c` is 0"));
    }
    setrlimit(Resource::Core, Rlimit { current: most, maximum: most })?;
    std::env::set_current_dir(folder)
}

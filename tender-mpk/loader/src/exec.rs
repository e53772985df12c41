//! Replaces this program with the core.

use std::convert::Infallible;
use std::ffi::{CString, OsString};
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::ptr::null;

use nabla_host::privileges;
use rustix::fs::{Access, access};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::image::same_file;
use crate::{Error, Installation, MountNamespace, Options, layout, mount_namespace};

/// Open already, since the guest's user may not be able to reach it by its path.
pub struct Core {
    path: PathBuf,
    file: File,
    dump_folder: Option<PathBuf>,
    mount_namespace: Option<MountNamespace>,
    has_arena: bool,
}

pub fn open_part(path: &Path) -> Result<File, Error> {
    File::open(path).map_err(|cause| Error::Core { path: path.into(), cause })
}

impl Core {
    pub fn open(installation: &Installation, options: &Options) -> Result<Self, Error> {
        let path = installation.part("solo5-nabla-core");
        let (dump_folder, mount_namespace) = (options.dump_folder.clone(), options.mount_namespace.clone());
        Ok(Self { file: open_part(&path)?, path, dump_folder, mount_namespace, has_arena: options.linux.is_some() })
    }

    /// For a host with the legacy layout. From here on, [`Self::is`] no longer knows the installed file.
    pub fn fix_address(&mut self, base: u64) -> Result<(), Error> {
        self.file =
            layout::fixed_copy(&self.file, base).map_err(|cause| Error::Core { path: self.path.clone(), cause })?;
        Ok(())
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
        if let Some(namespace) = &self.mount_namespace {
            let proc = File::open("/proc")?;
            mount_namespace::enter(namespace).map_err(Error::MountNamespace)?;
            privileges::give_up_with_proc(proc.as_fd(), "")?;
        } else {
            privileges::give_up()?;
        }
        if self.dump_folder.is_some() {
            access(".", Access::WRITE_OK | Access::EXEC_OK).map_err(|errno| no_dumps(errno.into()))?;
        }
        Ok(())
    }

    pub fn exec(self, plan: File, title: &[OsString]) -> Result<Infallible, Error> {
        const { assert!(tender_plan::DESCRIPTOR == 0) };
        rustix::stdio::dup2_stdin(plan)?;
        if self.has_arena {
            layout::ask_for_high_addresses()?;
        }
        let words: Vec<_> = title.iter().filter_map(|word| CString::new(word.as_bytes()).ok()).collect();
        let arguments: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([null()]).collect();
        // SAFETY: both lists end with a null pointer.
        unsafe { libc::fexecve(self.file.as_raw_fd(), arguments.as_ptr(), [null()].as_ptr()) };
        Err(Error::Core { path: self.path, cause: io::Error::last_os_error() })
    }
}

/// It takes effect at the exec, as under runc. This must come while `/proc` is still in reach.
pub fn set_apparmor_profile(profile: &str) -> Result<(), Error> {
    fs::write("/proc/thread-self/attr/apparmor/exec", format!("exec {profile}"))
        .map_err(|cause| Error::AppArmor { profile: profile.into(), cause })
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

//! Runs buildah on a store in our home.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use nabla_home::{Scratch, cannot, find_program};
use rustix::process::{Signal, set_parent_process_death_signal};

use super::Error;
use crate::Result;

pub struct Buildah<'a> {
    program: PathBuf,
    folder: PathBuf,
    scratch: &'a Scratch,
}

impl<'a> Buildah<'a> {
    pub fn folder() -> Result<PathBuf, Error> {
        Ok(nabla_home::folder("build-cache")?)
    }

    pub fn find(scratch: &'a Scratch) -> Result<Self> {
        let (program, folder) = (find_program("buildah").ok_or(Error::NoBuildah)?, Self::folder()?);
        nabla_home::make_folder(&folder)?;
        Ok(Self { program, folder, scratch })
    }

    /// It ends with this process.
    pub fn command(&self, verb: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.arg("--root").arg(self.folder.join("store")).arg("--runroot").arg(self.folder.join("run")).arg(verb);
        // With `chroot` there, a step would run on the host's kernel.
        command.env_remove("BUILDAH_ISOLATION").stdin(Stdio::null());
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
        command
    }

    /// Paths in `words` start in the scratch folder, since buildah can't take one with a colon.
    pub fn output(&self, verb: &'static str, words: &[&str]) -> Result<String> {
        let ended = self.command(verb).args(words).current_dir(&self.scratch.path).output();
        let ended = ended.map_err(cannot("run", &self.program))?;
        if !ended.status.success() {
            return Err(Error::Buildah { verb, said: String::from_utf8_lossy(&ended.stderr).trim().into() }.into());
        }
        Ok(String::from_utf8_lossy(&ended.stdout).into())
    }
}

/// All that it prints goes to stderr.
pub fn succeeds(command: &mut Command) -> Result<bool> {
    Ok(command.stdout(io::stderr()).status().map_err(cannot("run", command.get_program()))?.success())
}

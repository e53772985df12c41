//! Finds the programs that we rely on, and runs those that make file systems.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use nabla_host::text::Shown;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::home::{Scratch, find_program};
use crate::{Error, cannot};

pub const MKE2FS: Tool = Tool { name: "mke2fs", package: "e2fsprogs" };
pub const SKOPEO: Tool = Tool { name: "skopeo", package: "skopeo" };

pub struct Tool {
    name: &'static str,
    package: &'static str,
}

impl Tool {
    pub fn find(&self) -> Result<PathBuf, String> {
        find_program(self.name).ok_or_else(|| format!("{} is missing; install the package {}", self.name, self.package))
    }

    /// Calls `meanwhile` every few milliseconds until the tool has ended.
    pub fn run(&self, words: &[&OsStr], scratch: &Scratch, mut meanwhile: impl FnMut()) -> Result<(), Error> {
        let (program, log) = (self.find()?, scratch.path.join("log"));
        let mut command = Command::new(&program);
        // Variables such as MKE2FS_CONFIG and SOURCE_DATE_EPOCH would change the format.
        command.args(words).env_clear().stdin(Stdio::null()).stdout(Stdio::null());
        command.stderr(File::create(&log).map_err(cannot("write", &log))?);
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let mut child = command.spawn().map_err(cannot("run", &program))?;
        let status = loop {
            match child.try_wait().map_err(cannot("wait for", &program))? {
                Some(status) => break status,
                None => meanwhile(),
            }
            thread::sleep(Duration::from_millis(2));
        };
        if status.success() {
            return Ok(());
        }
        let complaint = fs::read(&log).unwrap_or_default();
        let complaint = String::from_utf8_lossy(&complaint).split_whitespace().collect::<Vec<_>>().join(" ");
        // On a full disk, the complaint had no room either.
        let complaint = if complaint.is_empty() { complaint } else { format!(": {}", Shown(complaint)) };
        Err(format!("{} failed ({status}){complaint}; is there room in {}?", self.name, Shown(&scratch.within)).into())
    }
}

//! The options that `run` and `build` share: the program's environment, working folder and user.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use super::environment::{self, Changes};
use crate::flag::Flag;

#[derive(Default)]
pub struct ProcessOptions {
    pub from_files: Changes,
    pub from_flags: Changes,
    pub working_folder: Option<OsString>,
    pub user: Option<String>,
}

impl ProcessOptions {
    /// False if the option is not one of these.
    pub fn add(&mut self, flag: &Flag) -> Result<bool, String> {
        match flag.option {
            "-e" | "--env" => {
                let change = environment::change(flag.value()?.as_bytes());
                self.from_flags.push(change.ok_or_else(|| flag.bad("expected NAME=VALUE, or NAME"))?);
            }
            "--env-file" => self.from_files.extend(environment::read_file(flag.value()?.as_ref())?),
            "-w" | "--workdir" if flag.value()?.as_bytes().starts_with(b"/") => {
                self.working_folder = Some(flag.value()?.into())
            }
            "-w" | "--workdir" => return Err(flag.bad("expected an absolute path")),
            "-u" | "--user" => {
                let text = flag.value_or_empty()?.to_str().ok_or_else(|| flag.bad("expected USER or USER:GROUP"))?;
                // As in Docker, an empty one leaves the image's.
                self.user = (!text.is_empty()).then(|| text.into());
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// `-e` wins over `--env-file`, in whichever order they stand.
    pub fn change_environment(&self, environment: &mut Vec<Vec<u8>>) {
        environment::apply(environment, self.from_files.iter().chain(&self.from_flags).cloned());
    }
}

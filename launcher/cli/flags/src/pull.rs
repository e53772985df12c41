//! Finds the image that a command line names, and pulls it if `--pull` says so.

use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use nabla_home::cannot;
use nabla_host::text::{Shown, say};
use nabla_image::{Image, Name, Pinned};
use rustix::process::{Signal, set_parent_process_death_signal};
use tender_loader::Installation;

use crate::{Error, Options};

const UNIKERNEL_ENDINGS: [&str; 3] = [".nabla", ".spt", ".hvt"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pull {
    Always,
    Missing,
    Never,
}

impl Options {
    /// None for a unikernel's file. Stored images win over a file of the same name, since a program and its image often
    /// share one.
    pub(crate) fn find_image(&self) -> Result<Option<Image>, Error> {
        let pinned = Pinned::parse(&self.guest);
        let Some(name) = pinned.as_ref().map(|it| it.name.clone()).or_else(|| Name::parse(&self.guest)) else {
            return Ok(None);
        };
        let open = || match &pinned {
            Some(pinned) => Image::open_pinned(pinned).map(Some),
            None => Image::open(name.clone()),
        };
        let may_pull = self.pull != Some(Pull::Never) && !nabla_image::is_id(&self.guest);
        if !may_pull || self.pull != Some(Pull::Always) {
            match open() {
                Err(nabla_image::Error::NoSuchDigest(_)) if may_pull => {}
                Ok(None) => {
                    let is_image = may_pull && (self.pull.is_some() || !self.resembles_file(&name));
                    match Path::new(&self.guest).metadata() {
                        Ok(file) if is_image && file.is_dir() => {}
                        Err(cause) if cause.kind() == ErrorKind::NotFound && !is_image => {
                            return Err(Error::NoSuchGuest { word: self.guest.clone(), cause });
                        }
                        Err(cause) if cause.kind() == ErrorKind::NotFound => {}
                        _ => return Ok(None),
                    }
                }
                found => return Ok(found?),
            }
            say(format_args!("there is no image {} here, so it is pulled", Shown(&self.guest)));
        }
        self.run_pull()?;
        Ok(Some(open()?.ok_or(nabla_image::Error::NoSuchName(name))?))
    }

    /// A mistyped path is often a valid name too. It must not reach a registry, where anybody may have taken that name.
    pub(crate) fn resembles_file(&self, name: &Name) -> bool {
        let (path, has_tag) = (&name.repository, name.has_tag_in(&self.guest));
        let (first, last) = (path.split_once('/').map(|(first, _)| first), path.rsplit('/').next().unwrap_or(path));
        let has_devices = !self.nets.is_empty() || !self.blocks.is_empty() || self.stack.is_some();
        let is_registry = |first: &str| first.contains(['.', ':']) || first == "localhost";
        let lacks_ending = |ending: &&str| Path::new(&format!("{path}{ending}")).exists();
        !has_tag
            && (UNIKERNEL_ENDINGS.iter().any(|ending| last.ends_with(ending))
                || UNIKERNEL_ENDINGS.iter().any(lacks_ending)
                || first.is_some_and(|first| Path::new(first).exists())
                || !first.is_some_and(is_registry) && (last.contains('.') || has_devices))
    }

    /// The guest's input and output are left alone.
    fn run_pull(&self) -> Result<(), Error> {
        let program = Installation::find().map_err(Box::new)?.part("solo5-nabla-image");
        let mut command = Command::new(&program);
        command.arg0("solo5-nabla").arg("pull").arg(&self.guest).stdin(Stdio::null()).stdout(io::stderr());
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        match command.status().map_err(cannot("run", &program))?.success() {
            true => Ok(()),
            false => Err(Error::NotPulled(self.guest.clone())),
        }
    }
}

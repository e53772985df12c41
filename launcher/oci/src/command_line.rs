//! runc's command line, which is what every caller speaks.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use launcher::flag::{self, Flag};
use nabla_host::text::Shown;

use crate::log::Log;
use crate::{Result, cgroup, namespaces};

#[derive(Default)]
pub struct Globals {
    root: Option<PathBuf>,
    pub log: Log,
    pub cgroups: cgroup::Manager,
    pub cache: Option<PathBuf>,
    pub cache_size: Option<u64>,
}

pub fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

impl Globals {
    /// Takes the options before the command off `words`.
    pub fn read(&mut self, words: &mut &[OsString]) -> Result<()> {
        use cgroup::Manager::{Disabled, Files, Systemd};
        const WITH_VALUES: &[&str] = &[
            "--root",
            "--log",
            "--log-format",
            "--log-level",
            "--cgroup-manager",
            "--criu",
            "--cache",
            "--cache-size",
        ];
        let is_command = |word: &OsString| ["--help", "-h", "--version", "-v"].iter().any(|it| word == it);
        while !words.first().is_some_and(is_command)
            && let Some(flag) = Flag::next(words, WITH_VALUES)
        {
            match flag.option {
                "--root" => self.root = Some(flag.value()?.into()),
                "--log" => self.log.file = Some(flag.value()?.into()),
                "--log-format" => self.log.json = flag.choice(&[("text", false), ("json", true)])?,
                "--systemd-cgroup" => self.cgroups = Systemd,
                "--cgroup-manager" => {
                    self.cgroups = flag.choice(&[("cgroupfs", Files), ("systemd", Systemd), ("disabled", Disabled)])?;
                }
                "--cache" => self.cache = Some(flag.value()?.into()),
                "--cache-size" => self.cache_size = Some(flag.size()?),
                // Callers pass these to any runtime, and here they have nothing to change.
                "--debug" | "--log-level" | "--rootless" | "--criu" => {}
                _ => return Err(flag.bad(flag::UNKNOWN).into()),
            }
        }
        Ok(())
    }

    /// The folder of the containers' folders.
    pub fn root(&self) -> PathBuf {
        let users = || variable("XDG_RUNTIME_DIR").filter(|_| !namespaces::is_hosts_root());
        self.root.clone().unwrap_or_else(|| users().unwrap_or("/run".into()).join("solo5-nabla-oci"))
    }
}

/// The words after a command.
#[derive(Default)]
pub struct Arguments<'a> {
    options: Vec<(&'static str, &'a OsStr)>,
    pub operands: Vec<&'a OsStr>,
}

/// An option's long name, then its others. A last entry of "=" says that it takes a value.
pub type Known = &'static [&'static str];

impl<'a> Arguments<'a> {
    /// Options may also follow operands, as in `delete ID --force`.
    pub fn read(mut words: &'a [OsString], known: &[Known]) -> Result<Self> {
        let mut arguments = Self::default();
        while !words.is_empty() {
            arguments.take_options(&mut words, known)?;
            arguments.operands.extend(words.split_off_first().map(OsString::as_os_str));
        }
        Ok(arguments)
    }

    /// The first operand ends the options.
    pub fn read_with_command(mut words: &'a [OsString], known: &[Known]) -> Result<Self> {
        let mut arguments = Self::default();
        arguments.take_options(&mut words, known)?;
        arguments.operands.extend(words.iter().map(OsString::as_os_str));
        Ok(arguments)
    }

    fn take_options(&mut self, words: &mut &'a [OsString], known: &[Known]) -> Result<()> {
        let takes_value = |names: &&Known| names.last() == Some(&"=");
        let with_values: Vec<_> = known.iter().filter(takes_value).copied().flatten().copied().collect();
        while let Some(flag) = Flag::next(words, &with_values) {
            let names = known.iter().find(|names| names.contains(&flag.option));
            let names = names.ok_or_else(|| flag.bad(flag::UNKNOWN))?;
            let value = if takes_value(&names) { flag.value()? } else { flag.switch().map(|_| OsStr::new(""))? };
            self.options.push((names[0], value));
        }
        Ok(())
    }

    pub fn all(&self, option: &str) -> impl Iterator<Item = &'a OsStr> {
        self.options.iter().filter(move |(name, _)| *name == option).map(|(_, value)| *value)
    }

    pub fn path(&self, option: &str) -> Option<&'a Path> {
        self.all(option).last().map(Path::new)
    }

    pub fn has(&self, option: &str) -> bool {
        self.path(option).is_some()
    }

    /// The only operand.
    pub fn id(&self) -> Result<&'a str> {
        match self.operands.get(1) {
            Some(extra) => Err(format!("'{}' follows the container's ID; leave it out", Shown(extra)).into()),
            None => self.leading_id(),
        }
    }

    /// An ID becomes a file's name.
    pub fn leading_id(&self) -> Result<&'a str> {
        let word = *self.operands.first().ok_or_else(|| "give the container's ID".to_owned())?;
        let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"_+-.".contains(byte);
        let is_valid = (1..=255).contains(&word.len()) && word.as_bytes().iter().all(is_allowed);
        let id = word.to_str().filter(|id| is_valid && !matches!(*id, "." | ".."));
        Ok(id.ok_or_else(|| {
            format!("'{}' is no container's ID; use 1 to 255 letters, digits and _ + - .", Shown(word))
        })?)
    }
}

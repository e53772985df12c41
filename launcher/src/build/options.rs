//! Reads the command line of `build`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use nabla_host::text::Shown;

use crate::flag::{self, Flag};
use crate::images::{Name, Sandbox};
use crate::linux::ProcessOptions;

const WITH_VALUES: &[&str] = &[
    "-t",
    "--tag",
    "--rootfs",
    "--program",
    "--copy",
    "-e",
    "--env",
    "--env-file",
    "-w",
    "--workdir",
    "-u",
    "--user",
    "--sandbox-deny",
    "--sandbox-withhold",
    "--sandbox-children-of",
];

pub struct Options {
    pub name: Name,
    pub rootfs: Option<PathBuf>,
    pub programs: Vec<PathBuf>,
    /// From the host, to the image.
    pub copies: Vec<(PathBuf, PathBuf)>,
    pub process: ProcessOptions,
    pub sandbox: Sandbox,
    pub command: Vec<OsString>,
}

impl Options {
    /// None asks for help.
    pub fn parse(all: &[OsString]) -> Result<Option<Self>, String> {
        let (mut name, mut rootfs, mut programs, mut copies) = (None, None, Vec::new(), Vec::new());
        let (mut process, mut sandbox, mut words) = (ProcessOptions::default(), Sandbox::default(), all);
        while let Some(flag) = Flag::next(&mut words, WITH_VALUES) {
            match flag.option {
                _ if flag.device.is_some() => return Err(flag.bad(flag::UNKNOWN)),
                "--help" | "-h" => return Ok(None),
                "-t" | "--tag" if name.is_none() => name = Some(Name::require(flag.value()?)?),
                "--rootfs" if rootfs.is_none() => rootfs = Some(flag.value()?.into()),
                "-t" | "--tag" | "--rootfs" => return Err(flag.bad("the option is given twice; leave one out")),
                "--program" => programs.push(flag.value()?.into()),
                "--copy" => copies.push(split_copy(flag.value()?).ok_or_else(|| flag.bad("expected SRC:/DEST"))?),
                _ if process.add(&flag)? || sandbox.add(&flag)? => {}
                _ => return Err(flag.bad(flag::UNKNOWN)),
            }
        }
        let options = &all[..all.len() - words.len()];
        if let Some(word) = words.first().filter(|_| options.last().is_none_or(|last| last != "--")) {
            return Err(format!(
                "'{}' is no option; use --rootfs for a folder, and put a command after --",
                Shown(word)
            ));
        }
        if rootfs.is_none() && programs.is_empty() && copies.is_empty() {
            return Err("the image would be empty; add --program, --rootfs or --copy".into());
        }
        let name = name.ok_or("name the image with -t NAME")?;
        Ok(Some(Self { name, rootfs, programs, copies, process, sandbox, command: words.to_vec() }))
    }
}

fn split_copy(text: &OsStr) -> Option<(PathBuf, PathBuf)> {
    let bytes = text.as_bytes();
    let colon = bytes.windows(2).rposition(|pair| pair == b":/").filter(|colon| *colon > 0)?;
    Some((OsStr::from_bytes(&bytes[..colon]).into(), OsStr::from_bytes(&bytes[colon + 1..]).into()))
}

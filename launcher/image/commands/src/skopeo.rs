//! Runs skopeo, which talks to registries with its own settings for them, for logins and for signatures.

use std::ffi::OsString;
use std::io;
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use nabla_home::{cannot, find_program};
use nabla_image::Name;
use nabla_image_cli::Registry;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::{Error, Result};

/// It ends with this process.
pub fn command() -> Result<Command> {
    let mut command = Command::new(find_program("skopeo").ok_or(Error::NoSkopeo)?);
    command.stdin(Stdio::null());
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    Ok(command)
}

/// All that it prints goes to stderr.
pub fn succeeds(command: &mut Command) -> Result<bool> {
    Ok(command.stdout(io::stderr()).status().map_err(cannot("run", command.get_program()))?.success())
}

/// How skopeo names a folder that holds one image.
pub fn folder(path: &Path) -> OsString {
    let mut word = OsString::from("dir:");
    word.push(path);
    word
}

/// None leaves it to skopeo's settings. Docker speaks plain HTTP to a registry on the loopback, too.
pub fn verifies_tls(name: &Name, options: &Registry) -> Option<bool> {
    let host = name.repository.split_once('/').and_then(|(registry, _)| match registry.strip_prefix('[') {
        Some(address) => address.split(']').next(),
        None => registry.split(':').next(),
    });
    let is_loopback = |host: &str| host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
    options.tls_verify.or(host.is_some_and(is_loopback).then_some(false))
}

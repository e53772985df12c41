//! The commands that other programs serve, so that their libraries add nothing to a guest's start-up.

use std::convert::Infallible;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use tender_loader::Installation;

use crate::{Error, cannot};

pub const INSTANCES: &str = "solo5-nabla-instances";
const INSTANCE_COMMANDS: &[&str] = &[
    "attach",
    "completion",
    "container",
    "create",
    "exec",
    "images",
    "inspect",
    "kill",
    "logs",
    "port",
    "prune",
    "ps",
    "restart",
    "rm",
    "start",
    "stats",
    "stop",
    "volume",
    "wait",
];

/// Each program in `lib/solo5-nabla`, with its commands.
const PROGRAMS: &[(&str, &[&str])] =
    &[(INSTANCES, INSTANCE_COMMANDS), ("solo5-nabla-image", &["build", "load", "pull", "rmi", "tag"])];

pub fn serving(command: &str) -> Option<&'static str> {
    PROGRAMS.iter().find(|(_, commands)| commands.contains(&command)).map(|(program, _)| *program)
}

/// The program gets this one's whole command line.
pub fn exec(program: &str, words: &[OsString]) -> Result<Infallible, Error> {
    let path = Installation::find()?.part(program);
    Err(cannot("run", &path)(Command::new(&path).arg0(&words[0]).args(&words[1..]).exec()))
}

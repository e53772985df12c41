//! The commands that `solo5-nabla` hands over: `run -d`, `ps`, `logs`, `stop`, `doctor` and the rest.
//!
//! Each reads its words with clap, calls the crate that does the work, and prints.

mod command;
mod control;
mod doctor;
mod error;
mod exec;
mod explain;
mod guest;
mod image;
mod manual;
mod network;
mod output;
mod show;
mod system;
mod volume;

use std::process::ExitCode;

use error::Error;

fn main() -> ExitCode {
    // `ps | head` should end quietly, and a guest would inherit the ignoring.
    nabla_host::signals::set_ignored(libc::SIGPIPE, false);
    command::serve(&std::env::args_os().collect::<Vec<_>>()).map_err(nabla_host::text::say).unwrap_or(1).into()
}

//! An OCI runtime whose containers are guests.
//!
//! `create` reads a bundle's `config`, which `bundle` turns into a `GuestSpec`. The container's process, `init`, enters
//! its cgroup and namespaces, and at `start` has `nabla-runtime` turn it into that guest.

// Rust's own start-up is slow, and ignores SIGPIPE, which the guest would inherit.
#![cfg_attr(not(test), no_main)]

mod bundle;
mod cgroup;
mod channel;
mod command_line;
mod config;
mod console;
mod container;
mod create;
mod error;
mod exec;
mod foreground;
mod hooks;
mod host_mounts;
mod init;
mod lifecycle;
mod log;
mod mount_namespace;
mod namespaces;
mod processes;
mod reports;
mod root;
mod scheduling;
mod sysctl;

use std::ffi::{c_char, c_int};
use std::io::{self, Write};

use command_line::{Command, Globals};
use container::Container;
use error::{Error, Result, failed_to};
use nabla_home::cannot;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The newest version of the runtime specification that we know.
const SPECIFICATION: &str = "1.2.0";

#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn main(_: c_int, _: *const *const c_char) -> c_int {
    nabla_host::descriptors::open_missing_streams();
    let mut globals = Globals::default();
    let outcome = command_line::read(&mut globals).map_err(Error::from).and_then(|command| serve(&globals, command));
    outcome.map_err(|error| globals.log.error(error)).unwrap_or(1).into()
}

/// Returns the exit status.
fn serve(globals: &Globals, command: Command) -> Result<u8> {
    let open = |id: String| Container::open(globals, &id);
    match command {
        Command::Create(options) => _ = create::create(globals, &options, false)?,
        Command::Run(options) => return foreground::run(globals, &options),
        Command::Start { id } => lifecycle::start(&open(id)?, &globals.log)?,
        Command::State { id } => print(&format!("{:#}\n", open(id)?.state()))?,
        Command::List { is_json, is_quiet } => print(&reports::list(globals, is_json, is_quiet))?,
        Command::Ps { id, is_json } => print(&reports::ps(&open(id)?, is_json))?,
        Command::Kill { id, signal, all } => lifecycle::kill(&open(id)?, signal, all)?,
        Command::Pause { id } => lifecycle::pause(&mut open(id)?, true)?,
        Command::Resume { id } => lifecycle::pause(&mut open(id)?, false)?,
        Command::Update { id, resources } => lifecycle::update(&mut open(id)?, &resources)?,
        Command::Delete { id, force } => lifecycle::delete(globals, &id, force)?,
        Command::Exec(options) => return exec::exec(globals, &options),
        Command::Features => print(&format!("{:#}\n", reports::features()))?,
        Command::Help => print(include_str!("usage.txt"))?,
        Command::Version => print(&format!("solo5-nabla-oci version {VERSION}\nspec: {SPECIFICATION}\n"))?,
    }
    Ok(0)
}

fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).map_err(failed_to("write the output"))
}

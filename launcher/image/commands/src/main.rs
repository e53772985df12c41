//! The commands that make and name images, and that copy an instance's files. `solo5-nabla` hands them over so that
//! their libraries cost a guest's start nothing. A new one gets its command line in `nabla-image-cli`, and a file
//! here.

mod accounts;
mod archive;
mod build;
mod commit;
mod copy;
mod diff;
mod dockerfile;
mod error;
mod export;
mod files;
mod import;
mod layers;
mod load;
mod naming;
mod output;
mod pull;
mod push;
mod save;
mod skopeo;
mod words;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use error::{Error, Result};
use nabla_host::text::say;
use nabla_host::{descriptors, signals};
use nabla_image_cli::{Builder, Command, Request};
use nabla_instances::store::Store;

fn main() -> ExitCode {
    // With this, `rmi ... | head` ends quietly.
    signals::set_ignored(libc::SIGPIPE, false);
    // An image may have a thousand layers, and each is a file.
    descriptors::raise_limit();
    let status = serve().map_err(say).unwrap_or(ExitCode::FAILURE);
    // A command may have replaced or removed an image, or have failed after it stored a layer.
    _ = Store::new().map(|store| store.remove_unused_layers());
    status
}

fn serve() -> Result<ExitCode> {
    match nabla_image_cli::read()? {
        Request::Help(text) => print_line(text.trim_end())?,
        Request::Command(Command::Build(options)) => match options.context() {
            Some(folder) => dockerfile::build(folder, &options)?,
            None => build::build(&options)?,
        },
        Request::Command(Command::Builder(Builder::Prune { .. })) => dockerfile::prune()?,
        Request::Command(Command::Load(options)) => load::load(&options)?,
        Request::Command(Command::Pull(options)) => pull::pull(&options)?,
        Request::Command(Command::Push(options)) => push::push(&options)?,
        Request::Command(Command::Save(options)) => save::save(&options)?,
        Request::Command(Command::Import(options)) => import::import(&options)?,
        Request::Command(Command::Tag(options)) => naming::tag(&options)?,
        Request::Command(Command::Cp(options)) => copy::copy(&options)?,
        Request::Command(Command::Diff(options)) => diff::diff(&options)?,
        Request::Command(Command::Commit(options)) => commit::commit(&options)?,
        Request::Command(Command::Export(options)) => export::export(&options)?,
        Request::Command(Command::Rmi(options)) => return naming::remove(&options),
    }
    Ok(ExitCode::SUCCESS)
}

fn print_line(text: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{text}").map_err(Error::Output)
}

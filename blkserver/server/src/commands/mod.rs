//! The command line.

mod status;
mod transfer;
mod volume;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use blk_client::control;
use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

use crate::{private, say, shared, store, worker};
use nabla_host::text::Size;

/// Serves block devices to unikernels, from volumes on a device, in a file or in memory.
#[derive(Parser)]
#[command(name = "solo5-blkserver", version)]
struct Arguments {
    /// The server's socket [default: $SOLO5_BLKSERVER, $SOLO5_NABLA_HOME/blkserver.sock, /run/solo5-blkserver/socket]
    #[arg(long, global = true, value_name = "PATH")]
    socket: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make an empty store on a device or in a file
    Format {
        #[arg(value_name = "DEVICE|FILE")]
        path: PathBuf,
        /// The store's size, such as 100G; a file is created or lengthened [default: all of it]
        #[arg(long)]
        size: Option<Size>,
        /// Destroy what is there
        #[arg(long)]
        force: bool,
    },
    /// Run the shared server
    Serve(shared::Options),
    /// Manage the running server's volumes
    #[command(subcommand)]
    Volume(volume::Command),
    /// Show the server, and each volume's requests, bytes, latency and restarts
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Print Prometheus's text format
        #[arg(long, conflicts_with = "json")]
        prometheus: bool,
    },
    #[command(hide = true)]
    Private,
    #[command(hide = true)]
    Worker,
}

pub fn run() -> Result<()> {
    let Arguments { socket, command } = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) if !error.use_stderr() => return print(&error.to_string()),
        Err(error) if error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            eprint!("{error}");
            bail!("name a command");
        }
        Err(error) => bail!("{}; see --help", first_paragraph(&error)),
    };
    let socket = || control::socket_path(socket.as_deref());
    match command {
        Command::Format { path, size, force } => {
            let room = store::format::format(&path, size.map(|size| size.0), force)?;
            say(format!("{} is a store with {} for volumes", path.display(), Size(room)));
            Ok(())
        }
        Command::Serve(options) => shared::serve(&socket(), &options),
        Command::Volume(command) => volume::run(&socket(), command),
        Command::Status { json, prometheus } => {
            let status = status::Status::fetch(&socket())?;
            print(&match (json, prometheus) {
                (true, _) => status::json(&status)?,
                (_, true) => status.prometheus(),
                _ => status.text(),
            })
        }
        Command::Private => private::serve(),
        Command::Worker => worker::run(),
    }
}

fn first_paragraph(error: &clap::Error) -> String {
    let text = error.to_string();
    let lines: Vec<_> =
        text.trim_start_matches("error: ").lines().map(str::trim).take_while(|it| !it.is_empty()).collect();
    lines.join(" ")
}

/// A reader that has seen enough, such as `head`, is no error.
fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("can't write the output"),
    }
}

//! `solo5-blkserver volume`: asks the running server.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use blk_client::control::{self, Principal, Reply, Request, Settings};
use nabla_host::progress::Meter;
use nabla_host::text::Size;

use super::status::{self, Status};
use super::{print, transfer};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a volume that reads as zeroes
    Create {
        volume: String,
        /// In bytes, or with K, M, G or T
        #[arg(long)]
        size: Size,
        /// Keep it in the server's memory, and lose it when the server stops
        #[arg(long)]
        ram: bool,
        #[command(flatten)]
        settings: SettingOptions,
    },
    /// List the volumes
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove a volume and its data
    Rm { volume: String },
    /// Change a volume's size; a running guest goes on seeing the old one
    Resize {
        volume: String,
        /// In bytes, or with K, M, G or T
        #[arg(long)]
        size: Size,
        /// Allow a smaller size, which loses the data beyond it
        #[arg(long)]
        shrink: bool,
    },
    /// Change a volume's limits, or who may attach it
    Set {
        volume: String,
        #[command(flatten)]
        settings: SettingOptions,
    },
    /// Copy a file over the start of a volume, which is created if there is none
    Import { volume: String, file: PathBuf },
    /// Copy a volume to a new file
    Export {
        volume: String,
        file: PathBuf,
        /// Replace the file if it exists
        #[arg(long)]
        force: bool,
    },
}

#[derive(clap::Args)]
pub struct SettingOptions {
    /// Limit the bytes read and written a second; 0 for no limit
    #[arg(long, value_name = "SIZE")]
    bps: Option<Size>,
    /// Limit the operations a second; 0 for no limit
    #[arg(long, value_name = "N")]
    iops: Option<u64>,
    /// Who else may attach it, besides root and the server's user; '' for nobody
    #[arg(long, value_name = "USER,@GROUP,...")]
    writers: Option<String>,
    /// Who else may attach it read-only
    #[arg(long, value_name = "USER,@GROUP,...")]
    readers: Option<String>,
}

impl SettingOptions {
    fn resolve(self) -> Result<Settings> {
        let list = |text: String| text.split(',').map(str::trim).filter(|it| !it.is_empty()).map(principal).collect();
        Ok(Settings {
            bytes_per_second: self.bps.map(|size| size.0),
            operations_per_second: self.iops,
            writers: self.writers.map(list).transpose()?,
            readers: self.readers.map(list).transpose()?,
        })
    }
}

/// A static program can't load the name service's modules, so names come from the files alone.
fn principal(text: &str) -> Result<Principal> {
    let number = |name: &str, file| {
        let is_named = |line: &str| line.strip_prefix(name)?.strip_prefix(':')?.split(':').nth(1)?.parse().ok();
        let found = name.parse().ok().or_else(|| fs::read_to_string(file).ok()?.lines().find_map(is_named));
        found.with_context(|| format!("{file} has no '{name}'; give its number"))
    };
    match text.strip_prefix('@') {
        Some(group) => number(group, "/etc/group").map(Principal::Group),
        None => number(text, "/etc/passwd").map(Principal::User),
    }
}

pub fn run(socket: &Path, command: Command) -> Result<()> {
    match command {
        Command::Create { volume, size, ram, settings } => {
            change(socket, &Request::Create { volume, size: size.0, ram, settings: settings.resolve()? })
        }
        Command::Ls { json: true } => print(&status::json(&Status::fetch(socket)?.volumes)?),
        Command::Ls { json: false } => print(&Status::fetch(socket)?.listing()),
        Command::Rm { volume } => change(socket, &Request::Remove { volume }),
        Command::Resize { volume, size, shrink } => change(socket, &Request::Resize { volume, size: size.0, shrink }),
        Command::Set { volume, settings } => change(socket, &Request::Set { volume, settings: settings.resolve()? }),
        Command::Import { volume, file } => transfer::import(socket, &volume, &file),
        Command::Export { volume, file, force } => transfer::export(socket, &volume, &file, force),
    }
}

pub fn change(socket: &Path, request: &Request) -> Result<()> {
    let server = control::ask(socket, request, &[])?;
    // It may have to wait behind another's long step.
    server.set_timeout(None)?;
    let mut meter = Meter::new("cleared");
    while let Reply::Progress { done, total } = control::reply(&server)? {
        meter.show(done, total);
    }
    Ok(())
}

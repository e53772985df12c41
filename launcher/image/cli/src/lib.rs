//! The command lines of the commands that make and name images, and that copy an instance's files.
//!
//! They stand apart from the commands themselves so that the manual can be written without linking those.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use nabla_host::text::{Shown, Size};

#[derive(Subcommand)]
pub enum Command {
    /// Make an image of Linux programs
    Build(Box<Build>),
    /// Add the images of a Docker or OCI archive
    Load(Load),
    /// Write images as an archive that Docker, podman and `load` read
    Save(Save),
    /// Make an image of a tar file of a root
    Import(Import),
    /// Add an image from a registry
    Pull(Pull),
    /// Send an image to a registry
    Push(Push),
    /// Give an image another name
    Tag(Tag),
    /// Remove images
    Rmi(Remove),
    /// Copy files to or from an instance
    Cp(Cp),
    /// List the files that an instance has added, changed or deleted
    Diff(Diff),
    /// Make an image of an instance
    Commit(Commit),
    /// Write an instance's root as a tar file
    Export(Export),
}

#[derive(Args)]
pub struct Build {
    /// The image's name; one of that name is replaced
    #[arg(short, long, value_name = "NAME[:TAG]")]
    pub tag: Option<OsString>,
    /// Start from this folder
    #[arg(long, value_name = "DIR")]
    pub rootfs: Option<PathBuf>,
    /// Add a program, script, library or folder, with the libraries that it needs
    #[arg(long = "program", value_name = "HOST_PATH")]
    pub programs: Vec<PathBuf>,
    /// Add a file, or a folder's contents
    #[arg(long = "copy", value_name = "SRC:DEST", value_parser = OsStringValueParser::new().try_map(split_copy))]
    pub copies: Vec<(PathBuf, PathBuf)>,
    /// Set a variable for run, or pass on this process's
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    pub env: Vec<OsString>,
    /// Read such settings from a file
    #[arg(long, value_name = "FILE")]
    pub env_file: Vec<PathBuf>,
    /// The default working folder
    #[arg(short, long, value_name = "DIR", value_parser = absolute_path, overrides_with = "workdir")]
    pub workdir: Option<String>,
    /// The default user
    #[arg(short, long, value_name = "USER[:GROUP]", overrides_with = "user")]
    pub user: Option<String>,
    /// Deny the first process's children these calls, such as @open,@exec,socket
    #[arg(long, value_name = "CALLS", allow_hyphen_values = true)]
    pub sandbox_deny: Vec<String>,
    /// Keep memory from them: shared, environment, or the mappings of /FILE
    #[arg(long, value_name = "WHAT")]
    pub sandbox_withhold: Vec<String>,
    /// Sandbox this program's children instead
    #[arg(long, value_name = "/PROGRAM", value_parser = absolute_path)]
    pub sandbox_children_of: Vec<String>,
    /// Docker's habit is a last word that names a folder, which gets a message of its own.
    #[arg(hide = true)]
    pub stray: Vec<OsString>,
    /// What the image runs (default the first program)
    #[arg(last = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct Unpacking {
    /// Refuse what unpacks to more
    #[arg(long, value_name = "SIZE", default_value = "64G", overrides_with = "max_size")]
    pub max_size: Size,
    /// The only one that a guest can run
    #[arg(long, value_parser = ["linux/amd64"])]
    platform: Option<String>,
    /// Show no progress
    #[arg(short, long)]
    pub quiet: bool,
}

impl Unpacking {
    pub fn quiet(max_size: Size) -> Self {
        Self { max_size, platform: None, quiet: true }
    }
}

#[derive(Args)]
pub struct Load {
    /// The archive, or a layout's folder (default the standard input)
    #[arg(short, long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// The same as --input
    #[arg(conflicts_with = "input")]
    pub file: Option<PathBuf>,
    /// This name, in place of the archive's
    #[arg(short, long = "tag", value_name = "NAME[:TAG]")]
    pub tags: Vec<OsString>,
    #[command(flatten)]
    pub unpacking: Unpacking,
}

#[derive(Args)]
pub struct Save {
    /// Write to this file (default the standard output)
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// A name without a tag stands for all its tags
    #[arg(required = true, value_name = "IMAGE")]
    pub images: Vec<OsString>,
}

#[derive(Args)]
pub struct Import {
    /// Apply a Dockerfile's CMD, ENTRYPOINT, ENV, EXPOSE, LABEL, STOPSIGNAL, USER, VOLUME or WORKDIR
    #[arg(short, long = "change", value_name = "INSTRUCTION")]
    pub changes: Vec<String>,
    /// A comment for the image's history
    #[arg(short, long, value_name = "TEXT")]
    pub message: Option<String>,
    /// The tar file, or - for the standard input
    pub file: PathBuf,
    #[arg(value_name = "NAME[:TAG]")]
    pub name: Option<OsString>,
    #[command(flatten)]
    pub unpacking: Unpacking,
}

#[derive(Args)]
pub struct Registry {
    /// With false, accept plain HTTP, or a certificate that can't be verified
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub tls_verify: Option<bool>,
}

#[derive(Args)]
pub struct Push {
    #[arg(value_name = "NAME[:TAG]")]
    pub name: OsString,
    #[command(flatten)]
    pub registry: Registry,
    /// Print only the name
    #[arg(short, long)]
    pub quiet: bool,
}

#[derive(Args)]
pub struct Pull {
    #[arg(value_name = "NAME[:TAG|@DIGEST]")]
    pub name: String,
    #[command(flatten)]
    pub registry: Registry,
    #[command(flatten)]
    pub unpacking: Unpacking,
}

#[derive(Args)]
pub struct Tag {
    pub image: OsString,
    #[arg(value_name = "NAME[:TAG]")]
    pub name: OsString,
}

#[derive(Args)]
pub struct Remove {
    /// Remove all names of an image that is given by its ID, and pass over one that is missing
    #[arg(short, long)]
    pub force: bool,
    #[arg(required = true, value_name = "IMAGE")]
    pub images: Vec<OsString>,
}

#[derive(Args)]
pub struct Cp {
    /// Keep owners and groups
    #[arg(short, long)]
    pub archive: bool,
    /// If SOURCE is a symbolic link, copy what it leads to
    #[arg(short = 'L', long)]
    pub follow_link: bool,
    /// Changes nothing, since no progress is shown
    #[arg(short, long)]
    quiet: bool,
    /// PATH, INSTANCE:PATH, or - for a tar stream; FOLDER/. stands for its contents
    pub source: OsString,
    /// The same
    pub destination: OsString,
}

#[derive(Args)]
pub struct Diff {
    pub instance: String,
}

#[derive(Args)]
pub struct Commit {
    /// For the image's history
    #[arg(short, long, value_name = "NAME")]
    pub author: Option<String>,
    /// Apply a Dockerfile's CMD, ENTRYPOINT, ENV, EXPOSE, LABEL, STOPSIGNAL, USER, VOLUME or WORKDIR
    #[arg(short, long = "change", value_name = "INSTRUCTION")]
    pub changes: Vec<String>,
    /// A comment for the image's history
    #[arg(short, long, value_name = "TEXT")]
    pub message: Option<String>,
    /// With false, its programs go on running meanwhile
    #[arg(short, long, value_name = "BOOL", action = clap::ArgAction::Set, default_value = "true")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub pause: bool,
    /// The same as --pause=false
    #[arg(long, conflicts_with = "pause")]
    pub no_pause: bool,
    /// Refuse changes that take more
    #[arg(long, value_name = "SIZE", default_value = "64G", overrides_with = "max_size")]
    pub max_size: Size,
    pub instance: String,
    #[arg(value_name = "NAME[:TAG]")]
    pub name: Option<OsString>,
}

#[derive(Args)]
pub struct Export {
    /// Write to this file (default the standard output)
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    pub instance: String,
}

#[derive(Debug, thiserror::Error)]
enum BadValue {
    #[error("expected SRC:/DEST")]
    Copy,
    #[error("expected an absolute path")]
    Relative,
}

fn absolute_path(text: &str) -> Result<String, BadValue> {
    text.starts_with('/').then(|| text.into()).ok_or(BadValue::Relative)
}

fn split_copy(text: OsString) -> Result<(PathBuf, PathBuf), BadValue> {
    let bytes = text.as_bytes();
    let colon = bytes.windows(2).rposition(|pair| pair == b":/").filter(|colon| *colon > 0).ok_or(BadValue::Copy)?;
    Ok((OsStr::from_bytes(&bytes[..colon]).into(), OsStr::from_bytes(&bytes[colon + 1..]).into()))
}

pub enum Request {
    Command(Command),
    /// With the text to print.
    Help(String),
}

/// It shows as one line.
#[derive(Debug, thiserror::Error)]
#[error("{}; --help shows the usage", Shown(first_paragraph(.0)))]
pub struct UsageError(pub clap::Error);

fn first_paragraph(error: &clap::Error) -> String {
    let text = error.to_string();
    let lines = text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
    lines.map(str::trim).collect::<Vec<_>>().join(" ")
}

/// Reads this process's command line.
pub fn read() -> Result<Request, UsageError> {
    #[derive(Parser)]
    #[command(name = "solo5-nabla", bin_name = "solo5-nabla", disable_help_subcommand = true)]
    struct Cli {
        #[command(subcommand)]
        command: Command,
    }
    match Cli::try_parse() {
        Ok(Cli { command }) => Ok(Request::Command(command)),
        Err(help) if !help.use_stderr() => Ok(Request::Help(help.to_string())),
        Err(error) => Err(UsageError(error)),
    }
}

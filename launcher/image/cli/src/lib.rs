//! The command lines of the commands that make and name images, and that copy an instance's files.
//!
//! They stand apart from the commands themselves so that the manual can be written without linking those.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};
use nabla_host::text::{Shown, Size};

#[derive(Subcommand)]
pub enum Command {
    /// Make an image from a Dockerfile, or of the host's programs
    Build(Box<Build>),
    /// Manage what building Dockerfiles has cached
    #[command(subcommand, arg_required_else_help = false)]
    Builder(Builder),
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

/// The options for an image of the host's files.
fn of_host() -> ArgGroup {
    let files = ArgGroup::new("of_host").multiple(true).args(["rootfs", "programs", "copies"]);
    let settings = files.args(["env", "env_file", "workdir", "user", "command"]);
    settings.args(["sandbox_deny", "sandbox_withhold", "sandbox_children_of"])
}

#[derive(Args)]
#[command(group = of_host().conflicts_with_all(["Dockerfile", "Unpacking"]))]
pub struct Build {
    /// The image's name; one of that name is replaced
    #[arg(short, long = "tag", value_name = "NAME[:TAG]")]
    pub tags: Vec<OsString>,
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
    /// The folder that has the Dockerfile, and the files that it copies
    #[arg(value_name = "FOLDER")]
    pub words: Vec<OsString>,
    /// What the image runs (default the first program)
    #[arg(last = true)]
    pub command: Vec<OsString>,
    #[command(flatten, next_help_heading = "With a Dockerfile")]
    pub dockerfile: Dockerfile,
    #[command(flatten)]
    pub unpacking: Unpacking,
}

impl Build {
    /// None for an image of the host's files.
    pub fn context(&self) -> Option<&Path> {
        let has_no_files = self.rootfs.is_none() && self.programs.is_empty() && self.copies.is_empty();
        let has_no_settings = (self.env.is_empty() && self.env_file.is_empty() && self.command.is_empty())
            && (self.workdir.is_none() && self.user.is_none())
            && [&self.sandbox_deny, &self.sandbox_withhold, &self.sandbox_children_of].iter().all(|it| it.is_empty());
        match &self.words[..] {
            [folder] if has_no_files && has_no_settings => Some(folder.as_ref()),
            _ => None,
        }
    }
}

#[derive(Args)]
pub struct Dockerfile {
    /// The Dockerfile, or - for the standard input (default the folder's)
    #[arg(short, long, value_name = "FILE")]
    pub file: Option<PathBuf>,
    /// Set an ARG, or pass on this process's variable
    #[arg(long = "build-arg", value_name = "NAME[=VALUE]")]
    pub arguments: Vec<String>,
    /// Build this stage, and not the last
    #[arg(long, value_name = "STAGE")]
    pub target: Option<String>,
    /// Name another folder, for COPY --from
    #[arg(long = "build-context", value_name = "NAME=DIR")]
    pub contexts: Vec<String>,
    /// Give the image a label
    #[arg(long = "label", value_name = "KEY=VALUE")]
    pub labels: Vec<String>,
    /// Offer a file to RUN --mount=type=secret
    #[arg(long = "secret", value_name = "id=ID,src=FILE")]
    pub secrets: Vec<String>,
    /// What RUN can reach; only with host is that the host too
    #[arg(long, value_enum, default_value_t)]
    pub network: Network,
    /// Add a line to /etc/hosts for RUN
    #[arg(long = "add-host", value_name = "NAME:ADDRESS")]
    pub hosts: Vec<String>,
    /// Limit the memory of RUN
    #[arg(short, long, value_name = "SIZE")]
    pub memory: Option<String>,
    /// Carry out every step anew
    #[arg(long)]
    pub no_cache: bool,
    /// Pull the images that it names, even those that are stored
    #[arg(long)]
    pub pull: bool,
    /// Write the image's ID to this file
    #[arg(long, value_name = "FILE")]
    pub iidfile: Option<PathBuf>,
    /// The steps' containers are always removed.
    #[arg(long, alias = "force-rm", hide = true, overrides_with = "rm")]
    rm: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Network {
    #[default]
    Default,
    None,
    Host,
}

#[derive(Subcommand)]
pub enum Builder {
    /// Empty the cache, without asking
    Prune {
        /// These two ask for what is always done.
        #[arg(short, long, hide = true)]
        all: bool,
        #[arg(short, long, hide = true)]
        force: bool,
    },
}

#[derive(Args, Clone)]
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

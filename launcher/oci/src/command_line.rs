//! runc's command line, which is what every caller speaks.
//!
//! An engine runs it several times for each container, so it is read with lexopt: clap would take more page faults than
//! all the rest of a command such as `start`.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use lexopt::Arg::{Long, Short, Value};
use lexopt::Parser;
use nabla_host::text::{Shown, Size};
use nabla_spec::MIB;

use crate::cgroup::Manager;
use crate::log::Log;
use crate::{namespaces, processes};

type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}; `solo5-nabla-oci --help` shows the usage", Shown(.0.to_string()))]
    Syntax(#[from] lexopt::Error),
    #[error("name a command; `solo5-nabla-oci --help` lists them")]
    NoCommand,
    #[error("there is no command '{}'; `solo5-nabla-oci --help` lists them", Shown(.0))]
    UnknownCommand(OsString),
    #[error("{option} {}: expected {expected}", Shown(value))]
    Value { option: &'static str, value: OsString, expected: &'static str },
    #[error("give the container's ID")]
    NoId,
    #[error("'{}' is no container's ID; use 1 to 255 letters, digits and _ + - .", Shown(.0))]
    BadId(OsString),
    #[error("'{}' follows the container's ID; leave it out", Shown(.0))]
    AfterId(OsString),
    #[error("'{}' is no signal; give a name such as TERM, or 0 to 64", Shown(.0))]
    Signal(OsString),
    #[error("a guest can't use the host's descriptors; leave out --preserve-fds")]
    PreservedDescriptors,
    #[error("give the new limits with --resources FILE")]
    NoResources,
}

/// The options before the command.
#[derive(Default)]
pub struct Globals {
    root: Option<PathBuf>,
    pub log: Log,
    pub cgroups: Manager,
    pub cache: Option<PathBuf>,
    pub cache_size: Option<u64>,
    /// A container without a network of its own may call out, but not to the host.
    pub denies_host: bool,
}

/// An ID has been checked, so it is safe as a file's name and on a terminal.
pub enum Command {
    Create(Create),
    Run(Create),
    Start { id: String },
    State { id: String },
    List { is_json: bool, is_quiet: bool },
    Ps { id: String, is_json: bool },
    Kill { id: String, signal: i32, all: bool },
    Pause { id: String },
    Resume { id: String },
    Update { id: String, resources: PathBuf },
    Delete { id: String, force: bool },
    Exec(Exec),
    Features,
    Help,
    Version,
}

#[derive(Default)]
pub struct Create {
    pub id: String,
    pub bundle: PathBuf,
    pub pid_file: Option<PathBuf>,
    pub console_socket: Option<PathBuf>,
    /// Only for `run`.
    pub detach: bool,
}

#[derive(Default)]
pub struct Exec {
    pub id: String,
    pub command: Vec<String>,
    /// A file that describes the process, in place of `command`.
    pub process: Option<PathBuf>,
    pub detach: bool,
    pub tty: bool,
    pub console_socket: Option<PathBuf>,
    pub pid_file: Option<PathBuf>,
    pub environment: Vec<String>,
    pub working_folder: Option<String>,
    /// With a group, if one is given.
    pub user: Option<(u32, Option<u32>)>,
    pub groups: Vec<u32>,
    pub no_new_privileges: bool,
    pub capabilities: Vec<String>,
}

pub fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Mebibytes, unless it has a unit.
pub fn cache_size(text: &str) -> Option<u64> {
    Some(Size::parse(text, MIB).ok()?.0).filter(|bytes| *bytes >= MIB)
}

impl Globals {
    /// The folder of the containers' folders.
    pub fn root(&self) -> PathBuf {
        let users = || variable("XDG_RUNTIME_DIR").filter(|_| !namespaces::is_hosts_root());
        self.root.clone().unwrap_or_else(|| users().unwrap_or("/run".into()).join("solo5-nabla-oci"))
    }
}

/// `globals` is filled in as far as it was read, so that an error can go to the log.
pub fn read(globals: &mut Globals) -> Result<Command> {
    let mut parser = Parser::from_env();
    loop {
        match parser.next()?.ok_or(Error::NoCommand)? {
            Long("root") => globals.root = Some(parser.value()?.into()),
            Long("log") => globals.log.file = Some(parser.value()?.into()),
            Long("log-format") => {
                globals.log.json = value(&mut parser, "--log-format", "text or json", |it| is_json(it, "text"))?;
            }
            Long("systemd-cgroup") => globals.cgroups = Manager::Systemd,
            Long("cgroup-manager") => {
                globals.cgroups = value(&mut parser, "--cgroup-manager", "cgroupfs, systemd or disabled", manager)?;
            }
            Long("cache") => globals.cache = Some(parser.value()?.into()),
            Long("cache-size") => {
                globals.cache_size = Some(value(&mut parser, "--cache-size", "a size such as 20G", cache_size)?);
            }
            Long("deny-host") => globals.denies_host = true,
            // Callers pass these to any runtime, and here they have nothing to change.
            Long("debug" | "rootless") => _ = parser.optional_value(),
            Long("log-level" | "criu") => _ = parser.value()?,
            Long("help") | Short('h') => return Ok(Command::Help),
            Long("version") | Short('v') => return Ok(Command::Version),
            Value(name) => return command(name, &mut parser),
            other => return Err(other.unexpected().into()),
        }
    }
}

fn command(name: OsString, parser: &mut Parser) -> Result<Command> {
    if parser.raw_args()?.peek().is_some_and(|word| word == "--help" || word == "-h") {
        return Ok(Command::Help);
    }
    let command = name.to_str().unwrap_or_default();
    let (mut create, mut operands) = (Create { bundle: ".".into(), ..Create::default() }, Vec::new());
    let (mut json, mut is_quiet, mut all, mut force, mut resources) = (false, false, false, false, None);
    // Options may also follow operands, as in `delete ID --force`.
    while command != "exec"
        && let Some(argument) = parser.next()?
    {
        match (command, argument) {
            (_, Value(operand)) => operands.push(operand),
            ("create" | "run", Long("bundle") | Short('b')) => create.bundle = parser.value()?.into(),
            ("create" | "run", Long("pid-file")) => create.pid_file = Some(parser.value()?.into()),
            ("create" | "run", Long("console-socket")) => create.console_socket = Some(parser.value()?.into()),
            ("create" | "run", Long("preserve-fds")) => refuse_descriptors(parser)?,
            // A guest has no keyring, and no root on the host.
            ("create" | "run", Long("no-new-keyring" | "no-pivot")) => {}
            ("run", Long("detach") | Short('d')) => create.detach = true,
            ("list" | "ps", Long("format") | Short('f')) => {
                json = value(parser, "--format", "table or json", |it| is_json(it, "table"))?;
            }
            ("list", Long("quiet") | Short('q')) => is_quiet = true,
            ("kill", Long("all") | Short('a')) => all = true,
            ("update", Long("resources") | Short('r')) => resources = Some(parser.value()?.into()),
            ("delete", Long("force") | Short('f')) => force = true,
            (_, other) => return Err(other.unexpected().into()),
        }
    }
    let signal = (command == "kill" && operands.len() > 1).then(|| operands.remove(1));
    let id = || match &operands[..] {
        [_, extra, ..] => Err(Error::AfterId(extra.clone())),
        only => check_id(only.first().ok_or(Error::NoId)?.clone()),
    };
    Ok(match command {
        "create" => Command::Create(Create { id: id()?, ..create }),
        "run" => Command::Run(Create { id: id()?, ..create }),
        "start" => Command::Start { id: id()? },
        "state" => Command::State { id: id()? },
        "list" => Command::List { is_json: json, is_quiet },
        "ps" => Command::Ps { id: id()?, is_json: json },
        "kill" => {
            let number = |word: OsString| word.to_str().and_then(processes::signal_number).ok_or(Error::Signal(word));
            Command::Kill { id: id()?, signal: signal.map_or(Ok(libc::SIGTERM), number)?, all }
        }
        "pause" => Command::Pause { id: id()? },
        "resume" => Command::Resume { id: id()? },
        "update" => Command::Update { id: id()?, resources: resources.ok_or(Error::NoResources)? },
        "delete" => Command::Delete { id: id()?, force },
        "exec" => Command::Exec(exec(parser)?),
        "features" => Command::Features,
        "help" => Command::Help,
        _ => return Err(Error::UnknownCommand(name)),
    })
}

/// The ID ends the options.
fn exec(parser: &mut Parser) -> Result<Exec> {
    let text = |word: OsString| word.into_string().map_err(lexopt::Error::NonUnicodeValue);
    let mut exec = Exec::default();
    exec.id = loop {
        match parser.next()?.ok_or(Error::NoId)? {
            Long("process") | Short('p') => exec.process = Some(parser.value()?.into()),
            Long("detach") | Short('d') => exec.detach = true,
            Long("tty") | Short('t') => exec.tty = true,
            Long("console-socket") => exec.console_socket = Some(parser.value()?.into()),
            Long("pid-file") => exec.pid_file = Some(parser.value()?.into()),
            Long("env") | Short('e') => exec.environment.push(text(parser.value()?)?),
            Long("cwd") => exec.working_folder = Some(text(parser.value()?)?),
            Long("user") | Short('u') => exec.user = Some(value(parser, "--user", "UID[:GID], as numbers", user)?),
            Long("additional-gids") | Short('g') => {
                exec.groups.push(value(parser, "--additional-gids", "a group's number", |it| it.parse().ok())?);
            }
            Long("preserve-fds") => refuse_descriptors(parser)?,
            Long("no-new-privs") => exec.no_new_privileges = true,
            Long("cap") | Short('c') => exec.capabilities.push(text(parser.value()?)?),
            Value(id) => break check_id(id)?,
            other => return Err(other.unexpected().into()),
        }
    };
    for word in parser.raw_args()?.skip_while(|word| word == "--") {
        exec.command.push(text(word)?);
    }
    Ok(exec)
}

/// `expected` says what `read` takes.
fn value<T>(
    parser: &mut Parser,
    option: &'static str,
    expected: &'static str,
    read: impl FnOnce(&str) -> Option<T>,
) -> Result<T> {
    let value = parser.value()?;
    value.to_str().and_then(read).ok_or(Error::Value { option, value, expected })
}

fn is_json(format: &str, other: &str) -> Option<bool> {
    (format == "json" || format == other).then_some(format == "json")
}

fn manager(name: &str) -> Option<Manager> {
    match name {
        "cgroupfs" => Some(Manager::Files),
        "systemd" => Some(Manager::Systemd),
        "disabled" => Some(Manager::Disabled),
        _ => None,
    }
}

fn user(text: &str) -> Option<(u32, Option<u32>)> {
    match text.split_once(':') {
        Some((user, group)) => Some((user.parse().ok()?, Some(group.parse().ok()?))),
        None => Some((text.parse().ok()?, None)),
    }
}

fn refuse_descriptors(parser: &mut Parser) -> Result<()> {
    if parser.value()? == "0" { Ok(()) } else { Err(Error::PreservedDescriptors) }
}

fn check_id(word: OsString) -> Result<String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_+-.".contains(&byte);
    let is_id = |id: &&str| (1..=255).contains(&id.len()) && id.bytes().all(is_allowed) && !matches!(*id, "." | "..");
    word.to_str().filter(is_id).map(String::from).ok_or(Error::BadId(word))
}

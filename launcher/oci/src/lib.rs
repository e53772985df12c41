//! An OCI runtime whose containers are guests. docs/containers.md says what each part of a configuration comes to.

mod advice;
mod cgroup;
mod channel;
mod command_line;
mod config;
mod console;
mod container;
mod create;
mod exec;
mod foreground;
mod guest;
mod hooks;
mod host_mounts;
mod init;
mod lifecycle;
mod log;
mod namespaces;
mod processes;
mod reports;
mod root;

use std::ffi::OsString;
use std::io::{self, Write};

use command_line::{Arguments, Globals, Known};
use container::Container;
use launcher::{Error, cannot};
use nabla_host::text::Shown;

type Result<T, E = Error> = std::result::Result<T, E>;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The newest version of the runtime specification that we know.
const SPECIFICATION: &str = "1.2.0";

/// Returns the exit status.
pub fn main(mut words: &[OsString]) -> u8 {
    let mut globals = Globals::default();
    globals.read(&mut words).and_then(|()| command(&globals, words)).unwrap_or_else(|error| {
        globals.log.error(error);
        1
    })
}

fn command(globals: &Globals, words: &[OsString]) -> Result<u8> {
    let Some((name, words)) = words.split_first() else {
        return Err("name a command; `solo5-nabla-oci --help` lists them".to_owned().into());
    };
    let is_help = |word: &OsString| word == "--help" || word == "-h";
    if is_help(name) || name == "help" || words.first().is_some_and(is_help) {
        return print(include_str!("usage.txt"));
    }
    let arguments = |known: &[Known]| Arguments::read(words, known);
    let open = |arguments: &Arguments| Container::open(globals, arguments.id()?);
    match name.to_str().unwrap_or_default() {
        "create" => create::create(globals, &arguments(&create::OPTIONS)?, false).map(|_| 0),
        "start" => lifecycle::start(&open(&arguments(&[])?)?, &globals.log).map(|()| 0),
        "run" => {
            foreground::run(globals, &Arguments::read(words, &[&create::OPTIONS[..], &[&["--detach", "-d"]]].concat())?)
        }
        "state" => print(&format!("{:#}\n", open(&arguments(&[])?)?.state())),
        "list" => print(&reports::list(globals, &arguments(&[reports::FORMAT, &["--quiet", "-q"]])?)?),
        "ps" => {
            let arguments = arguments(&[reports::FORMAT])?;
            print(&reports::ps(&open(&arguments)?, &arguments)?)
        }
        "kill" => lifecycle::kill(globals, &arguments(&[&["--all", "-a"]])?).map(|()| 0),
        "pause" => lifecycle::pause(&mut open(&arguments(&[])?)?, true).map(|()| 0),
        "resume" => lifecycle::pause(&mut open(&arguments(&[])?)?, false).map(|()| 0),
        "update" => {
            let arguments = arguments(&[&["--resources", "-r", "="]])?;
            lifecycle::update(&open(&arguments)?, &arguments).map(|()| 0)
        }
        "delete" => {
            let arguments = arguments(&[&["--force", "-f"]])?;
            lifecycle::delete(globals, arguments.id()?, arguments.has("--force")).map(|()| 0)
        }
        "exec" => exec::exec(globals, &Arguments::read_with_command(words, &exec::OPTIONS)?),
        "features" => print(&format!("{:#}\n", reports::features())),
        "--version" | "-v" => print(&format!("solo5-nabla-oci version {VERSION}\nspec: {SPECIFICATION}\n")),
        _ => Err(format!("there is no command '{}'; `solo5-nabla-oci --help` lists them", Shown(name)).into()),
    }
}

fn print(text: &str) -> Result<u8> {
    let mut stdout = io::stdout();
    stdout.write_all(text.as_bytes())?;
    Ok(stdout.flush().map(|()| 0)?)
}

/// For `map_err`: "can't ACTION: cause".
fn failed_to<E: Into<io::Error>>(action: &str) -> impl FnOnce(E) -> Error {
    move |cause| format!("can't {action}: {}", cause.into()).into()
}

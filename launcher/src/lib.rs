//! The commands of `solo5-nabla`, and what its other programs share with it: [`Guest`] starts a guest in this process.

mod connection;
mod doctor;
mod explain;
pub mod flag;
mod guest;
pub mod help;
pub mod home {
    pub use nabla_home::*;
    pub use nabla_host::descriptors::path as lasting_path;
}
pub use nabla_image as images;
pub mod instance_options;
pub mod linux;
pub mod policy;
mod programs;
pub mod run_options;
pub mod tool;
pub mod volumes;
mod wording;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

pub use guest::{Guest, LinuxGuest, Settings, unlimited_memory};
use nabla_host::text::Shown;
use run_options::Request;
pub use wording::Wording;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Usage(String),
    #[error(transparent)]
    Loader(#[from] tender_loader::Error),
    #[error(transparent)]
    Explain(#[from] explain::Error),
    #[error(transparent)]
    Image(#[from] nabla_image::Error),
    #[error(transparent)]
    Name(#[from] nabla_image::BadName),
    #[error(transparent)]
    Home(#[from] nabla_home::Error),
    #[error(transparent)]
    HomeFile(#[from] nabla_home::FileError),
    #[error(transparent)]
    Storage(#[from] blk_client::Error),
    #[error("can't {action} {}: {cause}", Shown(path))]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("can't write the output: {0}")]
    Output(#[from] io::Error),
}

/// For `map_err`: "can't ACTION PATH: cause".
pub fn cannot<E: Into<io::Error>>(action: &'static str, path: impl AsRef<Path>) -> impl FnOnce(E) -> Error {
    move |cause| Error::File { action, path: path.as_ref().into(), cause: cause.into() }
}

impl From<String> for Error {
    fn from(message: String) -> Self {
        Self::Usage(message)
    }
}

pub fn say(message: impl Display) {
    _ = io::stderr().write_all(format!("solo5-nabla: {message}\n").as_bytes());
}

/// Otherwise a disk could be opened as descriptor 1, and get the console's output.
pub fn open_missing_streams() {
    for descriptor in 0..3 {
        // SAFETY: neither call touches our memory, and `open` takes the lowest free number.
        unsafe {
            if libc::fcntl(descriptor, libc::F_GETFD) < 0 && libc::open(c"/dev/null".as_ptr(), libc::O_RDWR) < 0 {
                libc::_exit(1);
            }
        }
    }
}

/// Returns the exit status, unless this process has become a guest.
pub fn main(words: &[OsString]) -> u8 {
    let program = words.first().and_then(|word| Path::new(word).file_name()).unwrap_or_default().to_string_lossy();
    // Albatross looks for `solo5-spt.2` first.
    let result = match program.split('.').next() {
        Some(name @ ("solo5-spt" | "solo5-hvt")) => drop_in(name, words),
        _ => command(words),
    };
    result.unwrap_or_else(|error| {
        say(error);
        1
    })
}

pub fn print(text: &str) -> Result<u8, Error> {
    let mut stdout = io::stdout();
    stdout.write_all(text.as_bytes())?;
    Ok(stdout.flush().map(|()| 0)?)
}

pub fn help() -> Result<u8, Error> {
    print(&help::text())
}

pub fn version() -> Result<u8, Error> {
    print(&format!("solo5-nabla {VERSION}\n"))
}

fn with_guest(words: &[OsString], then: impl FnOnce(Guest) -> Result<u8, Error>) -> Result<u8, Error> {
    match run_options::parse(&instance_options::unbundle(words))? {
        Request::Guest(settings) => then(Guest::find(*settings)?),
        Request::Help => help(),
        Request::Version => version(),
    }
}

fn command(words: &[OsString]) -> Result<u8, Error> {
    let Some((name, rest)) = words.get(1..).and_then(<[_]>::split_first) else {
        return Err(Error::Usage("name a command; `solo5-nabla --help` lists them".into()));
    };
    let (json, after_json) = match rest.split_first() {
        Some((first, others)) if first == "--json" => (true, others),
        _ => (false, rest),
    };
    let command = name.to_str().unwrap_or_default();
    if let Some(program) = programs::serving(command) {
        match programs::exec(program, words)? {}
    }
    match command {
        "run" if instance_options::ask_for_instance(&instance_options::unbundle(rest)) => {
            match programs::exec(programs::INSTANCES, words)? {}
        }
        "run" => with_guest(rest, |guest| match guest.start(words)? {}),
        "policy" => with_guest(after_json, |guest| print(&policy::show(&guest.rules()?, json))),
        "doctor" | "explain" if rest.iter().any(|word| word == "--help" || word == "-h") => help(),
        "doctor" if after_json.is_empty() => {
            let findings = doctor::examine();
            print(&doctor::show(&findings, json))?;
            Ok(findings.iter().any(doctor::Finding::is_fatal).into())
        }
        "doctor" => Err(Error::Usage("doctor takes no argument but --json".into())),
        "explain" => print(&explain::explain(rest)?),
        "--help" | "-h" | "help" => help(),
        "--version" => version(),
        _ => {
            let name = Shown(Path::new(name));
            Err(Error::Usage(format!("there is no command '{name}'; `solo5-nabla --help` lists them")))
        }
    }
}

/// `solo5-nabla run`, with the manners of Solo5's tenders.
fn drop_in(name: &str, words: &[OsString]) -> Result<u8, Error> {
    match run_options::parse(&words[1..])? {
        Request::Guest(settings) => {
            let Settings { mut options, linux } = *settings;
            instance_options::refuse(&words[1..])?;
            linux.refuse_for_file()?;
            // Under KVM a fault is the guest's to handle, and Solo5's bindings abort.
            options.fault_status = (name == "solo5-hvt" && options.dump_folder.is_none()).then_some(255);
            match tender_loader::run(&options, words)? {}
        }
        Request::Help => {
            write!(io::stderr(), "usage: {name} [OPTIONS] [--] FILE [ARGS...]\n\n{}", help::RUN_OPTIONS)?;
            Ok(1)
        }
        Request::Version => {
            writeln!(io::stderr(), "{name} tender, version v{VERSION} (solo5-nabla)\nABI version 2\nABI version 1")?;
            Ok(0)
        }
    }
}

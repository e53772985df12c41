//! The commands of `solo5-nabla`.

mod doctor;
mod explain;
mod policy;
mod run_options;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;

use run_options::Request;
use tender_loader::Shown;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const USAGE: &str = include_str!("usage.txt");
const RUN_OPTIONS: &str = include_str!("run_options.txt");

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("{0}")]
    Usage(String),
    #[error(transparent)]
    Loader(#[from] tender_loader::Error),
    #[error(transparent)]
    Explain(#[from] explain::Error),
    #[error("can't write the output: {0}")]
    Output(#[from] io::Error),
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
        _ = io::stderr().write_all(format!("solo5-nabla: {error}\n").as_bytes());
        1
    })
}

fn print(text: &str) -> Result<u8, Error> {
    let mut stdout = io::stdout();
    stdout.write_all(text.as_bytes())?;
    Ok(stdout.flush().map(|()| 0)?)
}

fn command(words: &[OsString]) -> Result<u8, Error> {
    let Some((name, rest)) = words.get(1..).and_then(<[_]>::split_first) else {
        return Err(Error::Usage("name a command; `solo5-nabla --help` lists them".into()));
    };
    let help = || print(&format!("{USAGE}\n{RUN_OPTIONS}"));
    let version = || print(&format!("solo5-nabla {VERSION}\n"));
    let with_options =
        |words, then: &dyn Fn(&tender_loader::Options) -> Result<u8, Error>| match run_options::parse(words)
            .map_err(Error::Usage)?
        {
            Request::Guest(options) => then(&options),
            Request::Help => help(),
            Request::Version => version(),
        };
    let (json, after_json) = match rest.split_first() {
        Some((first, others)) if first == "--json" => (true, others),
        _ => (false, rest),
    };
    match name.to_str().unwrap_or_default() {
        "run" => with_options(rest, &|options| match tender_loader::run(options, words)? {}),
        "policy" => with_options(after_json, &|options| print(&policy::show(&tender_loader::rules(options)?, json))),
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
    match run_options::parse(&words[1..]).map_err(Error::Usage)? {
        Request::Guest(mut options) => {
            // Under KVM a fault is the guest's to handle, and Solo5's bindings abort.
            options.fault_status = (name == "solo5-hvt" && options.dump_folder.is_none()).then_some(255);
            match tender_loader::run(&options, words)? {}
        }
        Request::Help => {
            write!(io::stderr(), "usage: {name} [OPTIONS] [--] FILE [ARGS...]\n\n{RUN_OPTIONS}")?;
            Ok(1)
        }
        Request::Version => {
            writeln!(io::stderr(), "{name} tender, version v{VERSION} (solo5-nabla)\nABI version 2\nABI version 1")?;
            Ok(0)
        }
    }
}

//! `solo5-nabla`, and under those names `solo5-spt` and `solo5-hvt`.
//!
//! It starts a guest that is no instance by itself. For all else it execs another program, so that the libraries of
//! those commands add nothing to a guest's start-up time.

// Rust's own start-up reads /proc/self/maps and ignores SIGPIPE. The first is slow, and the guest would inherit the
// second.
#![no_main]

use std::convert::Infallible;
use std::ffi::{OsString, c_char, c_int};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nabla_flags::{Dialect, Request, Scope, Shell, help};
use nabla_host::descriptors::open_missing_streams;
use nabla_host::text::say;
use nabla_runtime::{Guest, Start};
use nabla_spec::Program;
use tender_loader::Installation;

const COMMANDS: &str = "solo5-nabla-commands";
const IMAGE_COMMANDS: &str = "solo5-nabla-image";

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Flags(#[from] nabla_flags::Error),
    #[error(transparent)]
    Runtime(#[from] nabla_runtime::Error),
    #[error(transparent)]
    Installation(#[from] tender_loader::Error),
    #[error(transparent)]
    File(#[from] nabla_home::FileError),
    #[error("can't write the output: {0}")]
    Output(#[from] io::Error),
}

#[unsafe(no_mangle)]
extern "C" fn main(_: c_int, _: *const *const c_char) -> c_int {
    open_missing_streams();
    let words: Vec<_> = std::env::args_os().collect();
    let program = words.first().and_then(|word| Path::new(word).file_name()).unwrap_or_default().to_string_lossy();
    // Albatross looks for `solo5-spt.2` first.
    let status = match (program.split('.').next(), words.get(1).and_then(|word| word.to_str())) {
        (Some(name @ ("solo5-spt" | "solo5-hvt")), _) => tender(name, &words),
        (_, Some("run")) => run(&words).or_else(|error| {
            say(error);
            Ok(nabla_flags::failure_status(&words[2..]).into())
        }),
        _ => hand_over(words).map(|never| match never {}),
    };
    status.map_err(say).unwrap_or(1)
}

fn hand_over(mut words: Vec<OsString>) -> Result<Infallible, Error> {
    let is_for_images = |word: &OsString| {
        ["build", "builder", "import", "load", "pull", "push", "rmi", "save", "tag"]
            .iter()
            .any(|command| word == command)
    };
    let is_for_files = |word: &OsString| ["commit", "cp", "diff", "export"].iter().any(|command| word == command);
    // Docker's `image rm` is `rmi`, `image pull` is `pull`, and `container cp` is `cp`.
    match &words[..] {
        [_, group, command, ..] if group == "image" && (command == "rm" || command == "remove") => {
            words.splice(1..3, ["rmi".into()]);
        }
        [_, group, command, ..] if group == "image" && is_for_images(command) => _ = words.remove(1),
        [_, group, command, ..] if group == "container" && is_for_files(command) => _ = words.remove(1),
        _ => {}
    }
    exec(
        if words.get(1).is_some_and(|word| is_for_images(word) || is_for_files(word)) {
            IMAGE_COMMANDS
        } else {
            COMMANDS
        },
        &words,
    )
}

fn run(words: &[OsString]) -> Result<c_int, Error> {
    let shell = Shell::current();
    match nabla_flags::parse(&words[2..], Dialect::Run, &shell)? {
        Request::Guest(options) if !options.asks_for_instance() => {
            let (spec, image) = options.into_spec(&shell)?;
            match Guest::prepare(&spec, image)?.start(Start { title: words, ..Start::default() })? {}
        }
        _ => match exec(COMMANDS, words)? {},
    }
}

/// `run` for a file, with the manners of Solo5's tenders.
fn tender(name: &str, words: &[OsString]) -> Result<c_int, Error> {
    let shell = Shell::current();
    match nabla_flags::parse(&words[1..], Dialect::Tender, &shell)? {
        Request::Guest(options) => {
            let mut spec = options.resolve(None, &shell)?;
            if let Program::Unikernel(unikernel) = &mut spec.program {
                // Under KVM a fault is the guest's to handle, and Solo5's bindings abort.
                unikernel.fault_status = (name == "solo5-hvt" && spec.dump_folder.is_none()).then_some(255);
            }
            match Guest::prepare(&spec, None)?.start(Start { title: words, ..Start::default() })? {}
        }
        Request::Help => {
            write!(io::stderr(), "usage: {name} [OPTIONS] [--] FILE [ARGS...]\n\n{}", help::section(Scope::AnyGuest))?;
            Ok(1)
        }
        Request::Version => {
            let version = env!("CARGO_PKG_VERSION");
            writeln!(io::stderr(), "{name} tender, version v{version} (solo5-nabla)\nABI version 2\nABI version 1")?;
            Ok(0)
        }
    }
}

/// The program gets this one's whole command line.
fn exec(program: &str, words: &[OsString]) -> Result<Infallible, Error> {
    let path = Installation::find()?.part(program);
    let mut command = Command::new(&path);
    if let Some((name, rest)) = words.split_first() {
        command.arg0(name).args(rest);
    }
    Err(nabla_home::cannot("run", &path)(command.exec()).into())
}

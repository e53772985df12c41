//! `solo5-nabla load`, `pull`, `tag` and `rmi`. Every byte of an archive is hostile.

mod archive;
mod compression;
mod digest;
mod layer;
mod load;
mod manifest;
mod members;
mod naming;
mod pull;
mod settings;

use std::ffi::OsString;
use std::process::ExitCode;

use launcher::Error;
use launcher::flag::{Flag, UNKNOWN};

fn main() -> ExitCode {
    // SAFETY: it installs no handler. With it, `images | head` ends quietly.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    let outcome = match words.split_first().map(|(command, rest)| (command.to_str().unwrap_or_default(), rest)) {
        _ if words.iter().any(|word| word == "--help" || word == "-h") => launcher::help(),
        Some(("load", rest)) => load::command(rest),
        Some(("pull", rest)) => pull::command(rest),
        Some(("tag", rest)) => naming::tag(rest),
        Some(("rmi", rest)) => naming::remove(rest),
        _ => Err(Error::Usage("this program is no command; `solo5-nabla --help` lists them".into())),
    };
    outcome.map_err(launcher::say).unwrap_or(1).into()
}

/// Returns the words that aren't options. `take` says whether it knows an option.
fn read_options<'a>(
    mut words: &'a [OsString],
    with_values: &[&'static str],
    mut take: impl FnMut(&Flag<'a>) -> Result<bool, String>,
) -> Result<Vec<&'a OsString>, String> {
    let mut others = Vec::new();
    while let Some(first) = words.first() {
        if first == "--" {
            others.extend(&words[1..]);
            break;
        }
        match (first != "-").then(|| Flag::next(&mut words, with_values)).flatten() {
            Some(flag) if take(&flag)? => {}
            Some(flag) => return Err(flag.bad(UNKNOWN)),
            None => others.extend(words.split_off_first()),
        }
    }
    Ok(others)
}

/// What is wrong with an archive, as the end of "can't load NAME: ".
fn invalid(problem: impl Into<String>) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, problem.into())
}

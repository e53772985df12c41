//! `solo5-elftool`: makes a guest's manifest note, and reads an image's notes.

#![forbid(unsafe_code)]

mod c_source;
mod manifest;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use solo5_abi::note::Target;
use solo5_image::Notes;

use manifest::Manifest;

const USAGE: &str = "\
usage: solo5-elftool COMMAND

  gen-manifest SOURCE OUTPUT  turn a manifest.json into a C file to link with the guest; - is stdin or stdout
  query-manifest IMAGE        print the devices that an image declares, as a manifest.json
  query-abi IMAGE             print the tender and ABI version that an image was linked for
";

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("expected a command and its files; see solo5-elftool --help")]
    Usage,
    #[error("{} can't be read: {}", .0.display(), .1)]
    Read(PathBuf, io::Error),
    #[error("{} can't be written: {}", .0.display(), .1)]
    Write(PathBuf, io::Error),
    #[error("{} is both the source and the output; name a C file as the output", .0.display())]
    SameFile(PathBuf),
    #[error("{} {}", .0.display(), .1)]
    Manifest(PathBuf, manifest::Error),
    #[error("{} {}", .0.display(), .1)]
    Image(PathBuf, solo5_image::Error),
}

fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let Err(error) = run(&arguments) else { return ExitCode::SUCCESS };
    eprintln!("solo5-elftool: {}", escape_controls(&error.to_string()));
    ExitCode::FAILURE
}

fn run(arguments: &[OsString]) -> Result<(), Error> {
    let (command, files) = arguments.split_first().ok_or(Error::Usage)?;
    let files: Vec<&Path> = files.iter().map(Path::new).collect();
    match (command.to_str(), &files[..]) {
        (Some("gen-manifest"), [source, output]) => generate_manifest(source, output),
        (Some("query-manifest"), [image]) => print(&Manifest::of_image(&read_notes(image)?).to_json()),
        (Some("query-abi"), [image]) => print(&abi_json(&read_notes(image)?)),
        (Some("--help" | "-h"), []) => print(USAGE),
        (Some("--version"), []) => print(concat!("solo5-elftool ", env!("CARGO_PKG_VERSION"), "\n")),
        _ => Err(Error::Usage),
    }
}

fn generate_manifest(source: &Path, output: &Path) -> Result<(), Error> {
    let bytes = read_source(source).map_err(|error| Error::Read(source.into(), error))?;
    let manifest = Manifest::parse(&bytes).map_err(|error| Error::Manifest(source.into(), error))?;
    let code = c_source::render(&manifest);
    if output.as_os_str() == "-" {
        return print(&code);
    }
    if source.canonicalize().is_ok_and(|source| output.canonicalize().is_ok_and(|output| source == output)) {
        return Err(Error::SameFile(source.into()));
    }
    fs::write(output, code).map_err(|error| Error::Write(output.into(), error))
}

/// Reads one byte past the limit, so that the parser can tell.
fn read_source(path: &Path) -> io::Result<Vec<u8>> {
    let input: Box<dyn Read> =
        if path.as_os_str() == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    input.take(manifest::MAX_SIZE as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn read_notes(path: &Path) -> Result<Notes, Error> {
    let file = File::open(path).map_err(|error| Error::Read(path.into(), error))?;
    Notes::read(&file).map_err(|error| Error::Image(path.into(), error))
}

fn abi_json(notes: &Notes) -> String {
    let target = Target::from_number(notes.target).map_or("unknown", Target::name);
    format!("{{\n  \"type\": \"solo5.abi\",\n  \"target\": \"{target}\",\n  \"version\": {}\n}}\n", notes.abi_version)
}

fn print(text: &str) -> Result<(), Error> {
    io::stdout().write_all(text.as_bytes()).map_err(|error| Error::Write("standard output".into(), error))
}

/// Messages quote file names and JSON keys, which must not drive the terminal.
fn escape_controls(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

//! `solo5-nabla explain`: turns a fault report into function, file and line, with binutils' `addr2line`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::Args;
use nabla_host::text::Shown;

use crate::output::print;

/// Longer lines are read in pieces. A report's longest holds a path.
const MAX_LINE: u64 = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("can't read {}: {cause}", Shown(path))]
    Read { path: PathBuf, cause: io::Error },
    #[error("found no fault report; give me what `solo5-nabla run` printed on stderr")]
    NoReport,
    #[error("the instruction, {0}, is not in the guest's code, so it has no source line; a core dump shows its caller")]
    Outside(String),
    #[error("can't find the image {}; name it with --image=FILE", Shown(.0))]
    NoImage(PathBuf),
    #[error("can't run addr2line: {0}; install binutils")]
    NoAddr2line(io::Error),
    #[error("addr2line can't read {}; is it the image that faulted?", Shown(.0))]
    BadImage(PathBuf),
    #[error("{} has no symbol for {address}; name a copy that isn't stripped with --image=FILE", Shown(path))]
    NoSymbol { path: PathBuf, address: String },
}

#[derive(Default)]
struct Report {
    headline: String,
    domain: Option<String>,
    instruction: String,
    image: String,
}

#[derive(Args)]
pub struct Explain {
    /// The unikernel that faulted [default: the file that the report names]
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,
    /// What `solo5-nabla run` printed on stderr, or - for the standard input
    #[arg(default_value = "-")]
    report: PathBuf,
}

impl Explain {
    pub fn run(self) -> Result<u8, crate::Error> {
        print(&explain(&self.report, self.image)?)
    }
}

fn explain(path: &Path, image: Option<PathBuf>) -> Result<String, Error> {
    let report = if path == Path::new("-") { last_report(io::stdin()) } else { File::open(path).and_then(last_report) };
    let report = report.map_err(|cause| Error::Read { path: path.into(), cause })?.ok_or(Error::NoReport)?;

    let offset = report.instruction.split_once("image+0x").and_then(|(_, rest)| rest.split_once(')'));
    let offset = offset.and_then(|(digits, _)| u64::from_str_radix(digits, 16).ok());
    let offset = offset.ok_or_else(|| Error::Outside(printable(&report.instruction)))?;
    let image = image.unwrap_or_else(|| report.image.into());
    let domain = report.domain.map_or_else(String::new, |name| format!(", in domain {}", printable(&name)));
    Ok(format!("{}{domain}\n{}", printable(&report.headline), locate(&image, offset)?))
}

/// The report may stand among other output, and a logger may have put something before each line.
fn last_report(input: impl Read) -> io::Result<Option<Report>> {
    let (mut input, mut bytes) = (BufReader::new(input), Vec::new());
    let (mut partial, mut whole) = (Report::default(), None);
    while input.by_ref().take(MAX_LINE).read_until(b'\n', &mut bytes)? != 0 {
        let line = String::from_utf8_lossy(&bytes);
        let after = |label| line.split_once(label).map(|(_, rest)| rest.trim().to_owned());
        if let Some(image) = after("image: ").filter(|_| !partial.instruction.is_empty()) {
            whole = Some(Report { image, ..std::mem::take(&mut partial) });
        } else if let Some(headline) = after("solo5-nabla: ") {
            partial = Report { headline, ..Report::default() };
        } else if let Some(domain) = after("domain: ") {
            partial.domain = domain.split(' ').next().map(String::from);
        } else if let Some(instruction) = after("instruction: ") {
            partial.instruction = instruction;
        }
        bytes.clear();
    }
    Ok(whole)
}

fn locate(image: &Path, offset: u64) -> Result<String, Error> {
    if !image.is_file() {
        return Err(Error::NoImage(image.into()));
    }
    let (address, mut file) = (format!("{offset:#x}"), OsString::from("--exe="));
    file.push(image);
    let mut addr2line = Command::new("addr2line");
    let output = addr2line.args(["--functions", "--inlines", "--demangle"]).arg(file).arg(&address).output();
    let output = output.map_err(Error::NoAddr2line)?;
    if !output.status.success() {
        return Err(Error::BadImage(image.into()));
    }
    let text = String::from_utf8_lossy(&output.stdout);
    let lines: Vec<_> = text.lines().collect();
    if lines.first().is_none_or(|function| *function == "??") {
        return Err(Error::NoSymbol { path: image.into(), address });
    }
    let frame = |(at, [function, place]): (usize, &[&str; 2])| {
        let place = place.split(" (discriminator").next().unwrap_or(place);
        let place =
            if place.ends_with(":?") || place.starts_with("??") { "an unknown line (build with -g)" } else { place };
        format!("  {} {} at {}\n", if at == 0 { "in" } else { "inlined in" }, printable(function), printable(place))
    };
    Ok(lines.as_chunks().0.iter().enumerate().map(frame).collect())
}

/// Reports and symbols come from the guest's side.
fn printable(text: &str) -> String {
    Shown(Path::new(text)).to_string()
}

//! What a guest finds when it starts: the boot information, the manifest and the command line.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use solo5_abi::manifest::{self, Entry, Header};
use solo5_abi::nabla::MAX_COMMAND_LINE;
use tender_plan::compat::ShimInfo;

use crate::Error;
use crate::plan::bytes_of;

/// Joined with spaces and not quoted, as Solo5 does it.
pub fn command_line(arguments: &[OsString]) -> Result<Vec<u8>, Error> {
    let line = arguments.join(" ".as_ref()).into_vec();
    if line.len() > MAX_COMMAND_LINE { Err(Error::CommandLine(line.len())) } else { Ok(line) }
}

/// The bytes that belong at `address`. Zeroes follow them, which end the command line.
pub fn area(address: u64, mut info: ShimInfo, entries: &[Entry], command_line: &[u8]) -> Vec<u8> {
    let header = Header { version: manifest::VERSION, entries: u32::try_from(entries.len()).unwrap_or(0) };
    info.boot.manifest = address + size_of::<ShimInfo>() as u64;
    info.boot.command_line = info.boot.manifest + (size_of::<Header>() + size_of_val(entries)) as u64;
    [bytes_of(&[info]), bytes_of(&[header]), bytes_of(entries), command_line].concat()
}

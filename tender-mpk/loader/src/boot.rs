//! What a guest finds when it starts: the boot information, the manifest and the command line.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use solo5_abi::manifest::{self, Entry, Header};
use solo5_abi::nabla::{BootInfo, MAX_COMMAND_LINE};

use crate::Error;
use crate::plan::{Packed, bytes_of};

/// Joined with spaces and not quoted, as Solo5 does it.
pub fn command_line(arguments: &[OsString]) -> Result<Vec<u8>, Error> {
    let line = arguments.join(" ".as_ref()).into_vec();
    if line.len() > MAX_COMMAND_LINE { Err(Error::CommandLine(line.len())) } else { Ok(line) }
}

/// The bytes that belong at `address`. Zeroes follow them, which end the command line.
///
/// `extend` makes the guest's own kind of boot information, which starts with the plain kind.
pub fn area<T: Packed>(
    address: u64,
    mut boot: BootInfo,
    extend: impl FnOnce(BootInfo) -> T,
    entries: &[Entry],
    command_line: &[u8],
) -> Vec<u8> {
    let header = Header { version: manifest::VERSION, entries: u32::try_from(entries.len()).unwrap_or(0) };
    boot.manifest = address + size_of::<T>() as u64;
    boot.command_line = boot.manifest + (size_of::<Header>() + size_of_val(entries)) as u64;
    [bytes_of(&[extend(boot)]), bytes_of(&[header]), bytes_of(entries), command_line].concat()
}

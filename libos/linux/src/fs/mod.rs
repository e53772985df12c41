//! Files.

use alloc::rc::Rc;
use alloc::string::String;

use crate::file::OpenFile;
use crate::{Errno, Result};

/// The guest's part, at `kernel().fs`. Its `default` runs before `kernel()` works.
#[derive(Default)]
pub struct State {}

/// A process's part, at `task::process().fs`.
#[derive(Default)]
pub struct Context {}

/// Mounts everything, enters the working directory, and opens descriptors 0 to 2. An error is a line for the user.
pub fn start() -> Result<(), String> {
    Ok(())
}

/// Opens a regular file that the caller may execute, for reading, as `execveat` finds it. `flags` are `AT_*`.
pub fn open_executable(_directory: i32, _path: &[u8], _flags: u32) -> Result<Rc<OpenFile>> {
    Err(Errno::ENOENT)
}

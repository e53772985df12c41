//! Sockets.

use alloc::string::String;

/// At `kernel().net`. Its `default` runs before `kernel()` works.
#[derive(Default)]
pub struct State {}

/// Brings the interfaces up. An error is a line for the user.
pub fn start() -> Result<(), String> {
    Ok(())
}

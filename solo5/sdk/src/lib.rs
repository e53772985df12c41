//! Write a solo5-nabla guest in Rust.
//!
//! A guest is a `no_std` static library that names its main function with [`entry!`], and is linked with the C
//! bindings. A library that lives inside a C or OCaml guest uses this crate without that macro.

#![no_std]

extern crate alloc;

mod block;
pub mod console;
#[cfg(feature = "domains")]
pub mod domain;
mod net;
mod one_thread;
mod reactor;
#[doc(hidden)]
pub mod runtime;
mod sys;
pub mod task;
pub mod time;

use core::fmt;

use solo5_abi::nabla::status;

pub use block::{Block, Completion, Transfer};
pub use net::Net;
pub use runtime::Start;
#[cfg(feature = "domains")]
pub use solo5_macros::{domain, inside};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The manifest has no device of that name and kind.
    NoDevice,
    /// A bad offset or size, or a write to a read-only device.
    Invalid,
    /// The host or the storage server failed.
    Failed,
}

pub type Result<T, E = Error> = core::result::Result<T, E>;

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::NoDevice => "no such device in the manifest",
            Self::Invalid => "the device refused the request",
            Self::Failed => "I/O error",
        })
    }
}

impl core::error::Error for Error {}

fn check(result: sys::Status) -> Result<()> {
    match u64::from(result) {
        status::OK => Ok(()),
        status::INVALID => Err(Error::Invalid),
        _ => Err(Error::Failed),
    }
}

pub fn exit(status: u8) -> ! {
    sys::solo5_exit(status.into())
}

/// Fills the buffer with random bytes that are fit for keys.
pub fn entropy(buffer: &mut [u8]) {
    // SAFETY: the buffer is writable for its length.
    check(unsafe { sys::solo5_entropy(buffer.as_mut_ptr(), buffer.len()) }).expect("the tender gave no entropy");
}

/// A number from [`entropy`].
pub fn random() -> u64 {
    let mut bytes = [0; 8];
    entropy(&mut bytes);
    u64::from_le_bytes(bytes)
}

#[cfg(test)]
mod header_test;

//! Starts a process inside a running Linux guest.
//!
//! A sealed guest can't accept a connection. So it gets one more device, a socket, whose other end a server holds: that
//! listens in the guest's folder, and passes each client's packets on. [`libos_launch::exec`] has their format.

mod boot;
mod client;
mod process;
mod server;
mod transfer;

use std::io;

pub use boot::BootWatch;
pub use client::Session;
pub use libos_launch::exec::{ProcessFiles, Processes, Request};
use nabla_host::text::Shown;
pub use process::Linger;
pub use server::offer;
pub use transfer::Transfer;

/// A guest ignores a packet that it doesn't know, and the client would wait for ever. So the name changes with them.
const SOCKET: &str = "exec.2";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the guest takes no exec; only a running Linux guest that may fork does")]
    NotOffered,
    #[error("the command and its environment take more than 4 MiB")]
    TooLarge,
    #[error("{}", Shown(.0))]
    Refused(String),
    #[error("{}", Shown(.0))]
    NotFound(String),
    #[error("{}", Shown(.0))]
    SetUp(String),
    #[error("the guest has ended, or has its limit of {} such processes", server::MOST_CLIENTS)]
    Gone,
    #[error("the guest's /etc/passwd or /etc/group is larger than 8 MiB")]
    TooManyAccounts,
    #[error("the guest's list of processes is malformed, or larger than 8 MiB")]
    ProcessList,
    #[error(transparent)]
    Relay(#[from] crate::relay::Error),
    #[error("can't talk to the guest: {0}")]
    Host(#[from] io::Error),
}

impl Error {
    /// As Docker exits when it can't start the command.
    pub fn status(&self) -> u8 {
        match self {
            Self::NotFound(_) => 127,
            Self::Refused(_) => 126,
            Self::SetUp(_) => 125,
            _ => 1,
        }
    }
}

//! Connects a guest to the host's network, or to a container's. `docs/design-network.md` describes the paths.

pub mod container;
mod guard;
pub mod host;
pub mod names;
mod nat;
mod ports;
mod routed;
mod routing;
mod server;
mod tap;
mod traffic;

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use libos_launch::Network;
use nabla_spec::{Port, Protocol};
use tender_loader::{NetOptions, NetSource, Wire};

/// What the library OS calls its device.
pub const DEVICE: &str = "eth0";

/// The guest's end of a network.
#[derive(Debug)]
pub struct Link {
    /// It is closed by an exec, and must be open when the loader runs.
    pub descriptor: OwnedFd,
    pub mac: [u8; 6],
    pub mtu: u16,
    pub settings: Network,
    wire: Wire,
}

impl Link {
    /// `name` is [`DEVICE`], or the one in a unikernel's manifest.
    pub fn device(&self, name: &str) -> NetOptions {
        let source =
            NetSource::Prepared { descriptor: self.descriptor.as_raw_fd(), mtu: self.mtu, wire: self.wire, held: None };
        NetOptions { name: name.into(), source, mac: Some(self.mac) }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "another guest is running in this network namespace and has its address; give each guest a pod or a network of its own"
    )]
    Occupied,
    #[error("can't {action}: {cause}{}", hint(cause))]
    Host { action: &'static str, cause: io::Error },
    /// A whole message.
    #[error("{0}")]
    Refused(String),
}

fn hint(cause: &io::Error) -> &'static str {
    if cause.kind() == io::ErrorKind::PermissionDenied { "; that takes root, or leave the network out" } else { "" }
}

/// For `map_err`: "can't ACTION: cause".
fn cannot<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Error {
    move |cause| Error::Host { action, cause: cause.into() }
}

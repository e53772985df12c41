//! Connects a guest to the host's network, or to a container's. `docs/design-network.md` describes the paths.

pub mod bridge;
mod conntrack;
pub mod container;
mod dormancy;
mod error;
mod guard;
pub mod names;
mod namespace;
mod nat;
mod nftables;
pub mod own_tap;
mod ports;
mod routed;
mod routing;
mod served;
mod server;
pub mod store;
mod tap;
mod traffic;

use std::os::fd::{AsRawFd, OwnedFd};

pub use error::Error;
use error::cannot;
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
    /// The socket that owns a tap's nftables table. The guest's process holds it, without a rule that lets it use or
    /// close it, so whatever else is killed, the table that keeps the guest off the host lasts as long as the guest.
    /// In a shared namespace, it is the guest's mark instead.
    held: Option<OwnedFd>,
    /// The link to a server that can drive this tap in the guest's place.
    server: Option<OwnedFd>,
}

impl Link {
    /// `name` is [`DEVICE`], or the one in a unikernel's manifest.
    pub fn devices(&self, name: &str) -> Vec<NetOptions> {
        let device = |name: &str, descriptor: &OwnedFd, wire, held| {
            let source = NetSource::Prepared { descriptor: descriptor.as_raw_fd(), mtu: self.mtu, wire, held };
            NetOptions { name: name.into(), source, mac: Some(self.mac) }
        };
        let server = self.server.as_ref().map(|it| device(own_tap::SERVER_DEVICE, it, Wire::RelayWithOffloads, None));
        [device(name, &self.descriptor, self.wire, self.held.as_ref().map(AsRawFd::as_raw_fd))]
            .into_iter()
            .chain(server)
            .collect()
    }
}

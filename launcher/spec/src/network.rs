//! How a guest reaches other machines.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use crate::{Addressing, Destination, Port, TapSource, stored};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Network {
    /// Only loopback. Name servers, if there are any, are written to `/etc/resolv.conf`.
    None { name_servers: Vec<IpAddr> },
    /// Through the host's network, behind a gateway of ours.
    Bridge(Bridge),
    /// That of the instance with this id, whose address and loopback the guest shares.
    Container(String),
    /// On a tap of the user's.
    Tap(Tap),
    /// The interface of a container's network namespace. The OCI runtime takes it, and hands it over at the start.
    Namespace {
        /// Gives a unikernel `--ipv4` and `--ipv4-gateway`, as MirageOS spells them, unless it has them.
        passes_address: bool,
    },
}

impl Default for Network {
    fn default() -> Self {
        Self::None { name_servers: Vec::new() }
    }
}

/// The words that `--network` takes for a mode, and Docker's `host`, are no names.
pub fn is_network_name(name: &str) -> bool {
    crate::instance::is_name(name) && !["bridge", "default", "host", "none", "passt", "server", "tap"].contains(&name)
}

/// What carries a [`Bridge`]'s traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Path {
    Server,
    Tap,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bridge {
    /// None for the fastest that the host allows.
    pub path: Option<Path>,
    pub ports: Vec<Port>,
    /// In place of the host's.
    pub name_servers: Vec<IpAddr>,
    /// Opens the host's own addresses to the guest.
    pub allows_host: bool,
    /// In place of the usual one. A unikernel chooses its own address and gateway, and this says which.
    #[serde(with = "stored::addressing")]
    pub address: Option<Addressing<Ipv4Addr>>,
    /// Nobody asked for it, so a unikernel without a free network device goes without.
    pub is_optional: bool,
    /// Unless it is empty, the guest may call nothing else.
    #[serde(default)]
    pub allowed_out: Vec<Destination>,
    /// None for a guest that is alone with its gateway.
    #[serde(default)]
    pub membership: Option<Membership>,
}

/// A guest's place on a network that `network create` has made.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    pub network: String,
    pub aliases: Vec<String>,
    /// None for any that is free.
    pub address: Option<Ipv4Addr>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tap {
    pub source: TapSource,
    #[serde(with = "stored::addressing")]
    pub ipv4: Option<Addressing<Ipv4Addr>>,
    #[serde(with = "stored::addressing")]
    pub ipv6: Option<Addressing<Ipv6Addr>>,
    pub name_servers: Vec<IpAddr>,
}

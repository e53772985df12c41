//! What the launcher tells `solo5-netserver` of a guest. The server's arguments are a [`Job`], and a [`Listener`] for
//! each published port, in JSON.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::RawFd;

use serde::{Deserialize, Serialize};

pub const PROGRAM: &str = "solo5-netserver";
/// The server's first descriptor is the guest's pidfd. On its second it writes this, or why it couldn't start.
pub const READY: &str = "\0";
/// The name of a guest's tap is this and a number.
pub const TAP_PREFIX: &str = "nabla";
pub const DNS: u16 = 53;
/// Where clouds hand out credentials, besides the link-local addresses. Theirs on IPv6 need no list: a guest that has
/// these rules can't call any address of IPv6.
pub const METADATA_SERVICES: [Ipv4Addr; 5] = [
    // UCloud
    Ipv4Addr::new(100, 80, 80, 80),
    // Volcengine
    Ipv4Addr::new(100, 96, 0, 96),
    // Alibaba Cloud
    Ipv4Addr::new(100, 100, 100, 200),
    // Azure's WireServer
    Ipv4Addr::new(168, 63, 129, 16),
    // Oracle Cloud Classic
    Ipv4Addr::new(192, 0, 0, 192),
];

/// The guest's link, on which it is alone with its gateway.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Segment {
    pub mac: [u8; 6],
    pub mtu: u16,
    /// Frames start with a virtio header, and TCP's have no checksum.
    pub offloads: bool,
    pub guest: Ipv4Addr,
    pub prefix: u8,
    pub gateway: Ipv4Addr,
    /// Gets what is sent to the gateway's port 53.
    pub name_server: IpAddr,
    /// If not, every client must seem to be the gateway.
    pub has_default_route: bool,
}

/// The exceptions to the rule that a guest calls neither the host's own addresses nor a cloud's metadata service.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Access {
    /// Opens the host's own addresses, but for the loopback's and link-local ones.
    pub allows_host: bool,
    /// Their port 53 is open, wherever they are.
    pub name_servers: Vec<Ipv4Addr>,
}

#[derive(Serialize, Deserialize)]
pub enum Link {
    /// The server's end of the socket for frames, and the guest's. It keeps that open too, since Linux drops the
    /// datagrams that wait in a socket when a send finds its peer closed, and those are the guest's last words.
    Frames([RawFd; 2], Access),
    Tap {
        /// The kernel carries the guest's traffic, for as long as these stay open.
        held: Vec<RawFd>,
        /// A UDP socket that is connected to a library OS, which tells there when to give up on a client.
        notices: Option<RawFd>,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub segment: Segment,
    pub link: Link,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Tcp { "tcp" } else { "udp" })
    }
}

/// A bound socket of the host's, and the guest's port that it leads to.
#[derive(Serialize, Deserialize)]
pub struct Listener(pub Protocol, pub RawFd, pub u16);

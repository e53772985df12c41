//! What the launcher tells `solo5-netserver`: a [`Start`] in its arguments, and later requests at its [`door`].

pub mod door;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::RawFd;

use ipnet::Ipv4Net;
use nabla_spec::{Addressing, Destination, Protocol};
use serde::{Deserialize, Serialize};

pub const PROGRAM: &str = "solo5-netserver";
/// The server's first argument. The others, joined, are a [`Start`] in JSON.
pub const SERVE: &str = "--serve";
/// What the server reports once it runs.
pub const READY: &str = "\0";
/// The home's folder of networks.
pub const NETWORKS: &str = "networks";
/// The name of a guest's tap is this and a number.
pub const TAP_PREFIX: &str = "nabla";
pub const DNS: u16 = 53;
/// On one network.
pub const MOST_GUESTS: usize = 1024;
/// That share one guest's network.
pub const MOST_SIDECARS: usize = 8;
/// The length of every prefix of IPv6.
pub const IPV6_PREFIX: u8 = 64;
/// Where clouds hand out credentials, besides the link-local addresses.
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

/// A guest's link to its gateway.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Segment {
    pub mac: [u8; 6],
    pub mtu: u16,
    /// Frames start with a virtio header, and TCP's have no checksum. Only the library OS has that.
    pub offloads: bool,
    /// 0.0.0.0 has a network's server choose.
    pub guest: Ipv4Addr,
    pub prefix: u8,
    pub gateway: Ipv4Addr,
    /// The prefix of the addresses on IPv6, each of which ends in that on IPv4.
    pub ipv6: Option<Ipv6Addr>,
    /// If not, every client must seem to be the gateway.
    pub has_default_route: bool,
}

impl Segment {
    /// What goes with an address of IPv4.
    pub fn on_ipv6(&self, address: Ipv4Addr) -> Option<Ipv6Addr> {
        self.ipv6.map(|prefix| in_prefix(prefix, address))
    }

    /// Whether `address` is `known`, in either family.
    pub fn is(&self, known: Ipv4Addr, address: IpAddr) -> bool {
        address == known || self.on_ipv6(known).is_some_and(|it| address == it)
    }
}

pub fn in_prefix(prefix: Ipv6Addr, address: Ipv4Addr) -> Ipv6Addr {
    Ipv6Addr::from_bits(prefix.to_bits() | u128::from(address.to_bits()))
}

/// Where a guest may call. By default that is everywhere but the host's own addresses and a cloud's metadata service.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Access {
    /// Opens the host's own addresses, but for the loopback's and link-local ones.
    pub allows_host: bool,
    /// Their port 53 is open, wherever they are.
    pub name_servers: Vec<Ipv4Addr>,
    /// They get the questions that are sent to the gateway, the first one first.
    pub forwarders: Vec<IpAddr>,
    /// Unless it is empty, all else is closed.
    pub allowed_out: Vec<Destination>,
}

/// One that `network create` has made.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Network {
    pub name: String,
    pub subnet: Ipv4Net,
    pub gateway: Ipv4Addr,
    /// As in a [`Segment`].
    pub ipv6_prefix: Ipv6Addr,
    /// Its guests' names lead to their addresses on IPv6 too.
    pub has_ipv6: bool,
    /// Nothing leaves it.
    pub is_internal: bool,
}

/// What a guest is called on a network.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Names {
    pub instance: String,
    pub aliases: Vec<String>,
}

/// A guest whose frames come over a socket.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Guest {
    /// Its instance's, or else empty.
    pub id: String,
    /// Random, so that a request that is repeated is carried out once.
    pub token: u64,
    pub pidfd: RawFd,
    /// The server's end of the socket, and the guest's. It keeps that open too, since Linux drops the datagrams that
    /// wait in a socket when a send finds its peer closed, and those are the guest's last words.
    pub frames: [RawFd; 2],
}

/// A bound socket of the host's, and the guest's port that it leads to.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Listener(pub Protocol, pub RawFd, pub u16);

/// A tap that a guest was given.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Uplink {
    /// None once that guest has ended.
    pub tap: Option<RawFd>,
    /// The guest drives it, and not the server.
    pub is_direct: bool,
    /// For its sidecars: its addresses, and the text of that file.
    #[serde(with = "nabla_spec::stored_addressing")]
    pub ipv4: Option<Addressing<Ipv4Addr>>,
    #[serde(with = "nabla_spec::stored_addressing")]
    pub ipv6: Option<Addressing<Ipv6Addr>>,
    pub resolv_conf: Option<String>,
}

/// How a guest's traffic goes on from the server.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Way {
    /// By the host's sockets, as far as its [`Access`] allows.
    Gateway,
    /// By the sockets of a container's network namespace.
    Namespace {
        /// Those of the namespace, and the guest's too.
        addresses: Vec<IpAddr>,
        /// One that may open ping sockets there.
        ping_group: Option<u32>,
    },
    Tap(Uplink),
}

/// One address, and all that goes with it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub segment: Segment,
    pub way: Way,
    pub access: Access,
    pub names: Names,
    pub listeners: Vec<Listener>,
    /// Where the server says what it has refused.
    pub log: Option<RawFd>,
    /// The one whose address it is, and then its sidecars. None for one that has ended.
    pub guests: Vec<Option<Guest>>,
}

/// A guest whose traffic the kernel carries.
#[derive(Debug, Serialize, Deserialize)]
pub struct TapJob {
    pub address: Ipv4Addr,
    pub pidfd: RawFd,
    pub listeners: Vec<Listener>,
    /// The tap and its rules last as long as these stay open.
    pub held: Vec<RawFd>,
    /// A UDP socket that is connected to a library OS, which tells there when to give up on a client.
    pub notices: Option<RawFd>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Task {
    /// One guest and its sidecars.
    Private(Job),
    /// With the job of an instance, which can leave its tap to the server.
    Tap(TapJob, Option<Job>),
    /// Whoever comes to the door.
    Network(Network),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Start {
    pub task: Task,
    /// A listening socket.
    pub door: Option<RawFd>,
    /// Gets [`READY`], or why the server couldn't start.
    pub report: Option<RawFd>,
}

impl Guest {
    pub fn descriptors(&mut self) -> impl Iterator<Item = &mut RawFd> {
        self.frames.iter_mut().chain([&mut self.pidfd])
    }
}

impl Job {
    pub fn descriptors(&mut self) -> impl Iterator<Item = &mut RawFd> {
        let of_guests = self.guests.iter_mut().flatten().flat_map(Guest::descriptors);
        let tap = if let Way::Tap(uplink) = &mut self.way { uplink.tap.as_mut() } else { None };
        of_guests.chain(tap).chain(&mut self.log).chain(self.listeners.iter_mut().map(|it| &mut it.1))
    }
}

impl Start {
    pub fn descriptors(&mut self) -> Vec<RawFd> {
        let of_task: Vec<_> = match &mut self.task {
            Task::Private(job) => job.descriptors().map(|it| *it).collect(),
            Task::Tap(TapJob { pidfd, listeners, held, notices, .. }, job) => {
                let own = listeners.iter().map(|it| it.1).chain(held.iter().copied()).chain(*notices).chain([*pidfd]);
                own.chain(job.iter_mut().flat_map(Job::descriptors).map(|it| *it)).collect()
            }
            Task::Network(_) => Vec::new(),
        };
        of_task.into_iter().chain(self.door).chain(self.report).collect()
    }
}

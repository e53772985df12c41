//! Lets a guest share a container's network namespace: its server uses that namespace's sockets, as any program would.

use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;

use libos_launch::Network;
use nabla_host::privileges::FIRST_PRIVATE_ID;
use net_job::{Access, Segment, Task, Way};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::bridge::{Caller, random_mac};
use crate::served::{self, Ends};
use crate::{Error, Link, cannot, server};

/// Each guest that shares the namespace holds an abstract socket with this and a number for a name.
const MARK: &str = "solo5-nabla-shares-";
const PING_GROUPS: &str = "/proc/sys/net/ipv4/ping_group_range";

#[derive(Debug)]
pub struct Namespace {
    pub(crate) settings: Network,
    pub(crate) mac: Option<[u8; 6]>,
    mark: OwnedFd,
}

/// Whether a guest shares the caller's, and so must keep its interface.
pub(crate) fn is_shared() -> bool {
    let marked = format!(" @{MARK}");
    std::fs::read("/proc/self/net/unix").is_ok_and(|all| String::from_utf8_lossy(&all).contains(&marked))
}

/// A group by which the server may ping for a guest, whose library OS decides which programs may.
///
/// Where no group may, one that no program has is allowed. Where that fails too, pings are lost.
fn ping_group() -> Option<u32> {
    let range = std::fs::read_to_string(PING_GROUPS).ok()?;
    let mut bounds = range.split_whitespace().map_while(|word| word.parse::<u32>().ok());
    match (bounds.next()?, bounds.next()?) {
        (low, high) if low <= high => Some(high),
        _ => std::fs::write(PING_GROUPS, format!("{FIRST_PRIVATE_ID} {FIRST_PRIVATE_ID}"))
            .ok()
            .map(|()| FIRST_PRIVATE_ID),
    }
}

impl Namespace {
    pub(crate) fn join(settings: Network, mac: Option<[u8; 6]>) -> Result<Self, Error> {
        let name = format!("{MARK}{}", random_mac()?.map(|byte| format!("{byte:02x}")).concat());
        let mark = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)
            .and_then(|mark| net::bind(&mark, &SocketAddrUnix::new_abstract_name(name.as_bytes())?).map(|()| mark));
        Ok(Self { settings, mac, mark: mark.map_err(cannot("make a socket"))? })
    }

    /// Starts the server, for the guest that this process is about to become.
    pub fn connect(&self, caller: &Caller) -> Result<Link, Error> {
        let addresses: Vec<IpAddr> = self.settings.subnets().map(|subnet| subnet.address).collect();
        let segment =
            Segment { mac: self.mac.map_or_else(random_mac, Ok)?, ..served::without_gateway(Ipv4Addr::LOCALHOST) };
        let (ends, guest) = Ends::open(caller)?;
        let way = Way::Namespace { addresses, ping_group: ping_group() };
        let job = net_job::Job { way, ..served::job(segment, Access::default(), &[], guest) };
        let segment = job.segment;
        server::start_own(Task::Private(job), None)?;
        let mut link = ends.into_link(&segment);
        // The server answers for every neighbour.
        link.settings = Network {
            neighbours: Vec::new(),
            is_new: true,
            has_server: true,
            claims_ports: true,
            ..self.settings.clone()
        };
        link.held = Some(self.mark.try_clone().map_err(cannot("make a socket"))?);
        Ok(link)
    }
}

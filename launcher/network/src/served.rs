//! Connects a guest to a network server: one of its own, its network's, or that of the guest whose sidecar it is.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use libos_launch::Ports;
use nabla_host::process::own_pidfd;
use nabla_spec::{Bridge, Membership};
use net_job::door::{self, Reply, Request};
use net_job::{Access, Guest, Job, MOST_SIDECARS, Names, Segment, Task, Way};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, socketpair, sockopt};
use rustix::rand::{GetRandomFlags, getrandom};
use tender_loader::Wire;

use crate::bridge::{Caller, settings};
use crate::{Error, Link, Port, cannot, server, store};

/// A frame costs the same two system calls however long it is.
const SERVER_MTU: u16 = 65520;
const SOCKET_BUFFER: usize = 1 << 20;
/// That of a guest that is alone with its gateway.
const OWN_PREFIX: Ipv6Addr = Ipv6Addr::new(0xfd6e, 0x6162, 0x6c61, 0, 0, 0, 0, 0);
/// Each sidecar's ephemeral ports lie outside Linux's usual ones, which the pod's owner has.
const SIDECAR_PORTS: u16 = 3072;
const FIRST_SIDECAR_PORTS: [u16; MOST_SIDECARS] = [61000, 29696, 26624, 23552, 20480, 17408, 14336, 11264];

/// The descriptors of a [`Guest`].
pub struct Ends {
    frames: [OwnedFd; 2],
    pidfd: OwnedFd,
}

impl Ends {
    pub fn open(caller: &Caller) -> Result<(Self, Guest), Error> {
        // With a connected kind of socket, a guest whose server was killed would be woken for ever.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let frames: [_; 2] =
            socketpair(AddressFamily::UNIX, SocketType::DGRAM, flags, None).map_err(cannot("make a socket"))?.into();
        frames.iter().for_each(|socket| _ = sockopt::set_socket_send_buffer_size(socket, SOCKET_BUFFER));
        let (pidfd, mut token) = (own_pidfd().map_err(cannot("watch the guest"))?, [0; 8]);
        getrandom(&mut token, GetRandomFlags::empty()).map_err(cannot("choose a number"))?;
        let (id, token) = (caller.instance.map_or("", |it| it.id).into(), u64::from_ne_bytes(token));
        let guest = Guest { id, token, pidfd: pidfd.as_raw_fd(), frames: frames.each_ref().map(AsRawFd::as_raw_fd) };
        Ok((Self { frames, pidfd }, guest))
    }

    pub fn into_link(self, segment: &Segment) -> Link {
        let (Self { frames: [_, descriptor], pidfd: _pidfd }, mut settings) = (self, settings(segment));
        settings.has_server = true;
        let wire = if segment.offloads { Wire::RelayWithOffloads } else { Wire::Relay };
        Link { descriptor, mac: segment.mac, mtu: segment.mtu, settings, wire, held: None, server: None }
    }
}

/// Whether the host has a default route for it. Nothing is sent.
fn host_has_ipv6() -> bool {
    let anywhere = SocketAddr::from((Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1), 9));
    let socket = net::socket_with(AddressFamily::INET6, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    socket.and_then(|socket| net::connect(socket, &anywhere)).is_ok()
}

/// For a guest to which the server is no gateway.
pub fn without_gateway(guest: Ipv4Addr) -> Segment {
    let gateway = Ipv4Addr::UNSPECIFIED;
    Segment {
        mac: [2; 6],
        mtu: SERVER_MTU,
        offloads: true,
        guest,
        prefix: 32,
        gateway,
        ipv6: None,
        has_default_route: true,
    }
}

pub fn job(mut segment: Segment, access: Access, ports: &[(Port, OwnedFd)], guest: Guest) -> Job {
    if segment.offloads {
        segment.mtu = SERVER_MTU;
    }
    Job {
        segment,
        way: Way::Gateway,
        access,
        names: Names::default(),
        listeners: server::listeners(ports),
        log: None,
        guests: vec![Some(guest)],
    }
}

pub fn alone(mut segment: Segment, access: Access, ports: &[(Port, OwnedFd)], caller: &Caller) -> Result<Link, Error> {
    segment.ipv6 = (segment.offloads && host_has_ipv6()).then_some(OWN_PREFIX);
    let (ends, guest) = Ends::open(caller)?;
    let job = job(segment, access, ports, guest);
    // A folder that can hold no socket, as on a full disk, only keeps sidecars away.
    let door = caller.instance.filter(|_| segment.offloads).and_then(|instance| door::open(instance.folder).ok());
    let segment = job.segment;
    server::start_own(Task::Private(job), door.as_ref())?;
    Ok(ends.into_link(&segment))
}

/// Whether the guest could join. It changes nothing.
pub fn check(bridge: &Bridge, membership: &Membership) -> Result<(store::Network, store::Record), Error> {
    let network = store::find(&membership.network)?;
    let record = network.record()?;
    match membership.address {
        Some(it) if !store::has_host(record.subnet, it) => Err(store::Error::Foreign(it, record.subnet).into()),
        _ if record.is_internal
            && !(bridge.ports.is_empty() && bridge.allowed_out.is_empty() && !bridge.allows_host) =>
        {
            Err(Error::Internal(network.name))
        }
        _ => Ok((network, record)),
    }
}

pub fn on_network(
    (bridge, membership): (&Bridge, &Membership),
    (segment, access): (Segment, Access),
    ports: &[(Port, OwnedFd)],
    caller: &Caller,
) -> Result<Link, Error> {
    let (network, _) = check(bridge, membership)?;
    let _turn = network.lock()?;
    // It may have been removed meanwhile.
    let store::Record { subnet, gateway, ipv6_prefix, has_ipv6, is_internal, .. } = network.record()?;
    let ipv6 = (segment.offloads && (has_ipv6 || !is_internal && host_has_ipv6())).then_some(ipv6_prefix);
    let wanted = membership.address.unwrap_or(Ipv4Addr::UNSPECIFIED);
    let segment = Segment { guest: wanted, prefix: subnet.prefix_len(), gateway, ipv6, ..segment };
    let ((ends, guest), log) = (Ends::open(caller)?, server::log());
    let mut job = Job { log: log.as_ref().map(AsRawFd::as_raw_fd), ..job(segment, access, ports, guest) };
    job.names.instance = caller.instance.map_or("", |it| it.name).into();
    job.names.aliases = membership.aliases.iter().chain(caller.aliases).cloned().collect();

    let described =
        net_job::Network { name: network.name.clone(), subnet, gateway, ipv6_prefix, has_ipv6, is_internal };
    let knock = || {
        door::knock(&network.path())?.map_or_else(
            || {
                // A server without a guest or a visitor ends, so we wait at its door before it starts.
                let (door, channel) = (door::open(&network.path())?, door::knock(&network.path())?);
                server::start_shared(described.clone(), &door, caller.cpus).map(|()| channel).map_err(io::Error::other)
            },
            |channel| Ok(Some(channel)),
        )
    };
    let (segment, ..) =
        joined(door::ask(&mut Request::Join(job.into()), knock), || format!("the network {}", network.name))?;
    Ok(ends.into_link(&segment))
}

/// Shares the network of the instance with that id and name, whose server has its door in `folder`.
pub fn as_sidecar((id, name, folder): (&str, &str, &Path), caller: &Caller) -> Result<(Link, Way), Error> {
    let (ends, guest) = Ends::open(caller)?;
    let reply = door::ask(&mut Request::Share(id.into(), guest), || door::knock(folder));
    let (segment, way, place) = match reply {
        Ok(None) => return Err(Error::NotShared(name.into())),
        reply => joined(reply, || format!("the network of {name}"))?,
    };
    let mut link = ends.into_link(&segment);
    let first = FIRST_SIDECAR_PORTS.get(usize::from(place).wrapping_sub(1)).ok_or(Error::ServerEnded)?;
    link.settings.sidecar_ports = Some(Ports { first: *first, count: SIDECAR_PORTS });
    Ok((link, way))
}

fn joined(reply: io::Result<Option<Reply>>, what: impl Fn() -> String) -> Result<(Segment, Way, u8), Error> {
    match reply.map_err(|cause| Error::Join(what(), cause.to_string()))? {
        Some(Reply::Joined(segment, way, place)) => Ok((segment, way, place)),
        Some(Reply::Refused(refusal)) => Err(Error::Join(what(), refusal.to_string())),
        Some(Reply::Status(_) | Reply::Mode(_)) | None => Err(Error::ServerEnded),
    }
}

//! Takes a guest's published ports on the host.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use nabla_spec::{Port, Protocol};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use crate::Error;

/// The last guest's helper takes a moment to notice that guest's end.
const PATIENCE: Duration = Duration::from_millis(500);

fn open(port: &Port) -> io::Result<(Port, OwnedFd)> {
    let family = if port.address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let kind = if port.protocol == Protocol::Tcp { SocketType::STREAM } else { SocketType::DGRAM };
    let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    // For UDP, that would let any other user share the port.
    sockopt::set_socket_reuseaddr(&socket, port.protocol == Protocol::Tcp)?;
    if port.address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, true)?;
    }
    net::bind(&socket, &port.on_host())?;
    if port.protocol == Protocol::Tcp {
        net::listen(&socket, libc::SOMAXCONN)?;
    }
    let host = SocketAddr::try_from(net::getsockname(&socket)?)?.port();
    Ok((Port { host, last_host: host, ..*port }, socket))
}

fn open_any(port: &Port, deadline: Instant) -> io::Result<(Port, OwnedFd)> {
    loop {
        let mut tries = (port.host..=port.last_host).map(|host| open(&Port { host, ..*port }));
        match tries.find(|result| !result.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::AddrInUse)) {
            Some(result) => return result,
            None if Instant::now() > deadline => return Err(ErrorKind::AddrInUse.into()),
            None => std::thread::sleep(Duration::from_millis(5)),
        }
    }
}

/// Takes the ports on the host. As in Docker, TCP on all addresses includes IPv6's, where the host has them.
pub fn bind(ports: &[Port]) -> Result<Vec<(Port, OwnedFd)>, Error> {
    if !ports.is_empty() {
        nabla_host::descriptors::raise_limit();
    }
    let (mut bound, deadline) = (Vec::new(), Instant::now() + PATIENCE);
    for port in ports {
        bound.push(open_any(port, deadline).map_err(|cause| Error::Publish { port: *port, cause })?);
    }
    let is_everywhere = |port: &&Port| port.protocol == Protocol::Tcp && port.address == Ipv4Addr::UNSPECIFIED;
    let twin = |port: &Port| Port { address: Ipv6Addr::UNSPECIFIED.into(), ..*port };
    let mut twins: Vec<_> = bound.iter().map(|(port, _)| port).filter(is_everywhere).map(twin).collect();
    let is_named = |twin: &Port| ports.iter().any(|it| it.address.is_ipv6() && it.host == twin.host);
    twins.retain(|twin| !is_named(twin));
    for twin in twins {
        match open_any(&twin, deadline) {
            Ok(opened) => bound.push(opened),
            Err(cause) if cause.raw_os_error() == Some(libc::EAFNOSUPPORT) => break,
            Err(cause) => return Err(Error::Publish { port: twin, cause }),
        }
    }
    Ok(bound)
}

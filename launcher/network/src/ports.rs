//! Published ports, as Docker's `-p` writes them.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::{Error, Protocol};

pub const MOST_PORTS: usize = 16384;
/// The last guest's helper takes a moment to notice that guest's end.
const PATIENCE: Duration = Duration::from_millis(500);
const FORM: &str = "expected [[IP:]HOST:]GUEST[/tcp|/udp], such as 8080:80 or 127.0.0.1:5000-5009:5000-5009/udp";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    pub address: IpAddr,
    /// Until it is bound: the first to try, or 0 for any.
    pub host: u16,
    pub guest: u16,
    pub protocol: Protocol,
    #[serde(skip)]
    last_to_try: u16,
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}->{}/{}", self.on_host(), self.guest, self.protocol)
    }
}

fn range(text: &str) -> Option<RangeInclusive<u16>> {
    let number = |text: &str| text.parse().ok().filter(|_| !text.starts_with('+'));
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(number(first)?..=number(last)?).filter(|range| !range.is_empty() && (*range.start() > 0 || range.len() == 1))
}

impl Port {
    pub fn parse(text: &str) -> Result<Vec<Self>, &'static str> {
        let (text, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
        let protocol = match protocol.to_ascii_lowercase().as_str() {
            "tcp" => Protocol::Tcp,
            "udp" => Protocol::Udp,
            _ => return Err("the protocol is tcp or udp"),
        };
        let mut parts = text.rsplitn(3, ':');
        let guests = parts.next().and_then(range).filter(|range| *range.start() > 0).ok_or(FORM)?;
        let hosts = parts.next().filter(|part| !part.is_empty()).map_or(Some(0..=0), range).ok_or(FORM)?;
        let address = match parts.next().filter(|part| !part.is_empty()) {
            None => Ipv4Addr::UNSPECIFIED.into(),
            Some(text) => {
                let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
                bare.parse::<IpAddr>().ok().filter(|it| !it.is_multicast()).ok_or(FORM)?.to_canonical()
            }
        };
        let port = |host, last_to_try, guest| Self { address, host, guest, protocol, last_to_try };
        let (first, last) = (*hosts.start(), *hosts.end());
        if first == 0 || guests.len() == 1 {
            Ok(guests.map(|guest| port(first, last, guest)).collect())
        } else if hosts.len() == guests.len() {
            Ok(hosts.zip(guests).map(|(host, guest)| port(host, host, guest)).collect())
        } else {
            Err("the host's range and the guest's differ in length")
        }
    }

    pub fn on_host(&self) -> SocketAddr {
        SocketAddr::new(self.address, self.host)
    }

    fn open(&self) -> io::Result<(Self, OwnedFd)> {
        let family = if self.address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let kind = if self.protocol == Protocol::Tcp { SocketType::STREAM } else { SocketType::DGRAM };
        let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
        // For UDP, that would let any other user share the port.
        sockopt::set_socket_reuseaddr(&socket, self.protocol == Protocol::Tcp)?;
        if self.address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, true)?;
        }
        net::bind(&socket, &self.on_host())?;
        if self.protocol == Protocol::Tcp {
            net::listen(&socket, libc::SOMAXCONN)?;
        }
        let host = SocketAddr::try_from(net::getsockname(&socket)?)?.port();
        Ok((Self { host, last_to_try: host, ..*self }, socket))
    }

    fn open_any(&self, deadline: Instant) -> io::Result<(Self, OwnedFd)> {
        loop {
            let mut tries = (self.host..=self.last_to_try).map(|host| Self { host, ..*self }.open());
            match tries.find(|result| !result.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::AddrInUse)) {
                Some(result) => return result,
                None if Instant::now() > deadline => return Err(ErrorKind::AddrInUse.into()),
                None => std::thread::sleep(Duration::from_millis(5)),
            }
        }
    }

    fn refusal(&self, cause: &io::Error) -> Error {
        let way_out = match cause.kind() {
            ErrorKind::AddrInUse => "; stop what has it, or choose another port",
            ErrorKind::PermissionDenied => "; ports below 1024 take root",
            ErrorKind::AddrNotAvailable => "; name an address of this host",
            _ => "",
        };
        Error::Refused(format!("can't publish {}/{}: {cause}{way_out}", self.on_host(), self.protocol))
    }
}

/// Takes the ports on the host. As in Docker, TCP on all addresses includes IPv6's, where the host has them.
pub fn bind(ports: &[Port]) -> Result<Vec<(Port, OwnedFd)>, Error> {
    if !ports.is_empty() {
        let most = getrlimit(Resource::Nofile).maximum;
        _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    }
    let (mut bound, deadline) = (Vec::new(), Instant::now() + PATIENCE);
    for port in ports {
        bound.push(port.open_any(deadline).map_err(|cause| port.refusal(&cause))?);
    }
    let is_everywhere = |port: &&Port| port.protocol == Protocol::Tcp && port.address == Ipv4Addr::UNSPECIFIED;
    let twin = |port: &Port| Port { address: Ipv6Addr::UNSPECIFIED.into(), ..*port };
    let mut twins: Vec<_> = bound.iter().map(|(port, _)| port).filter(is_everywhere).map(twin).collect();
    let is_named = |twin: &Port| ports.iter().any(|it| it.address.is_ipv6() && it.host == twin.host);
    twins.retain(|twin| !is_named(twin));
    for twin in twins {
        match twin.open_any(deadline) {
            Ok(opened) => bound.push(opened),
            Err(cause) if cause.raw_os_error() == Some(libc::EAFNOSUPPORT) => break,
            Err(cause) => return Err(twin.refusal(&cause)),
        }
    }
    Ok(bound)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dockers_forms_are_read() {
        for (text, meaning) in [
            ("80", "0.0.0.0:0->80/tcp"),
            ("8080:80", "0.0.0.0:8080->80/tcp"),
            (":8080:80/TCP", "0.0.0.0:8080->80/tcp"),
            ("127.0.0.1::53/udp", "127.0.0.1:0->53/udp"),
            ("[::1]:1:2", "[::1]:1->2/tcp"),
            ("::1:1:2", "[::1]:1->2/tcp"),
            ("7-8:17-18", "0.0.0.0:7->17/tcp 0.0.0.0:8->18/tcp"),
            ("17-18", "0.0.0.0:0->17/tcp 0.0.0.0:0->18/tcp"),
            ("7-9:80", "0.0.0.0:7->80/tcp"),
        ] {
            let ports: Vec<_> = Port::parse(text).unwrap().iter().map(Port::to_string).collect();
            assert_eq!(ports.join(" "), meaning);
        }
        for text in ["", "0", "80:", "65536", "+1", "9-8", "1-3:1-2", "1:1-2", "0-5:1", "a:1:2", "1/sctp", "1:2:3:4"] {
            assert!(Port::parse(text).is_err(), "{text}");
        }
    }
}

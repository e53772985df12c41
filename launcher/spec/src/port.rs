//! Published ports, as Docker's `-p` writes them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

pub const MOST_PORTS: usize = 16384;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    pub address: IpAddr,
    /// The first of the host's ports to try, or 0 for any.
    pub host: u16,
    /// The last to try. Once the port is bound, both are the one that it got.
    pub last_host: u16,
    pub guest: u16,
    pub protocol: Protocol,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PortError {
    #[error("expected [[IP:]HOST:]GUEST[/tcp|/udp], such as 8080:80 or 127.0.0.1:5000-5009:5000-5009/udp")]
    Form,
    #[error("the protocol is tcp or udp")]
    Protocol,
    #[error("the host's range and the guest's differ in length")]
    Ranges,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Tcp { "tcp" } else { "udp" })
    }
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
    /// Such as `80/tcp`.
    pub fn in_guest(&self) -> String {
        format!("{}/{}", self.guest, self.protocol)
    }

    pub fn parse(text: &str) -> Result<Vec<Self>, PortError> {
        let (text, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
        let protocol = match protocol.to_ascii_lowercase().as_str() {
            "tcp" => Protocol::Tcp,
            "udp" => Protocol::Udp,
            _ => return Err(PortError::Protocol),
        };
        let mut parts = text.rsplitn(3, ':');
        let guests = parts.next().and_then(range).filter(|range| *range.start() > 0).ok_or(PortError::Form)?;
        let hosts = parts.next().filter(|part| !part.is_empty()).map_or(Some(0..=0), range).ok_or(PortError::Form)?;
        let address = match parts.next().filter(|part| !part.is_empty()) {
            None => Ipv4Addr::UNSPECIFIED.into(),
            Some(text) => {
                let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
                bare.parse::<IpAddr>().ok().filter(|it| !it.is_multicast()).ok_or(PortError::Form)?.to_canonical()
            }
        };
        let port = |host, last_host, guest| Self { address, host, guest, protocol, last_host };
        let (first, last) = (*hosts.start(), *hosts.end());
        if first == 0 || guests.len() == 1 {
            Ok(guests.map(|guest| port(first, last, guest)).collect())
        } else if hosts.len() == guests.len() {
            Ok(hosts.zip(guests).map(|(host, guest)| port(host, host, guest)).collect())
        } else {
            Err(PortError::Ranges)
        }
    }

    pub fn on_host(&self) -> SocketAddr {
        SocketAddr::new(self.address, self.host)
    }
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

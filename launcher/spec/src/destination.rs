//! Where `--allow-out` lets a guest call.

use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU16;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub const MOST_DESTINATIONS: usize = 8192;
const LONGEST_NAME: usize = 253;
const LONGEST_LABEL: usize = 63;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Destination {
    pub hosts: Hosts,
    /// None for every port, and for ping.
    pub port: Option<NonZeroU16>,
}

/// Names are in lower case, without a dot at the end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hosts {
    Addresses(IpNet),
    Name(String),
    /// `*.NAME`: every name below it.
    Below(String),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DestinationError {
    #[error("expected NAME, *.NAME, ADDRESS or ADDRESS/PREFIX, each with :PORT or without")]
    Form,
    #[error("expected a port from 1 to 65535")]
    Port,
    #[error("expected a host's name, not a URL, such as example.org:443")]
    Url,
    #[error("write a name that isn't ASCII in its xn-- form")]
    NotAscii,
}

/// Whether DNS can carry it. As in Docker's names, underscores are allowed.
pub fn is_host_name(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..=LONGEST_LABEL).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_'))
    };
    name.len() <= LONGEST_NAME && name.split('.').all(is_label)
}

fn addresses(text: &str) -> Option<IpNet> {
    let net = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).ok()?.trunc();
    // A guest's calls are never to such an address.
    (net.addr().to_canonical() == net.addr()).then_some(net)
}

impl Hosts {
    fn parse(text: &str) -> Result<Self, DestinationError> {
        if let Some(net) = addresses(text.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(text)) {
            return Ok(Self::Addresses(net));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let (name, kind): (_, fn(_) -> _) =
            name.strip_prefix("*.").map_or((&name[..], Self::Name), |parent| (parent, Self::Below));
        // That is a mistyped address.
        let ends_in_number = name.rsplit('.').next().is_some_and(|last| last.bytes().all(|it| it.is_ascii_digit()));
        if is_host_name(name) && !ends_in_number { Ok(kind(name.into())) } else { Err(DestinationError::Form) }
    }

    /// `name` is in lower case, without a dot at the end.
    pub fn has_name(&self, name: &str) -> bool {
        match self {
            Self::Addresses(_) => false,
            Self::Name(own) => own == name,
            Self::Below(parent) => name.strip_suffix(parent).is_some_and(|rest| rest.ends_with('.')),
        }
    }
}

impl FromStr for Destination {
    type Err = DestinationError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let with_port = text.rsplit_once(':').filter(|_| addresses(text).is_none() && !text.ends_with(']'));
        match with_port {
            _ if text.contains("://") => Err(DestinationError::Url),
            _ if !text.is_ascii() => Err(DestinationError::NotAscii),
            Some((hosts, port)) => {
                Ok(Self { hosts: Hosts::parse(hosts)?, port: Some(port.parse().or(Err(DestinationError::Port))?) })
            }
            None => Ok(Self { hosts: Hosts::parse(text)?, port: None }),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Addresses(net) => write!(f, "{net}"),
            Hosts::Name(name) => write!(f, "{name}"),
            Hosts::Below(parent) => write!(f, "*.{parent}"),
        }?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl TryFrom<String> for Destination {
    type Error = DestinationError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Destination> for String {
    fn from(destination: Destination) -> Self {
        destination.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_reads_back_as_it_is_stored() {
        for (typed, stored) in [
            ("Example.ORG.:443", "example.org:443"),
            ("*.example.org", "*.example.org"),
            ("192.0.2.7", "192.0.2.7/32"),
            ("192.0.2.7/24:80", "192.0.2.0/24:80"),
            ("2001:db8::1:443", "2001:db8::1:443/128"),
            ("[2001:db8::1]:443", "2001:db8::1/128:443"),
            ("[2001:db8::/32]", "2001:db8::/32"),
        ] {
            let destination: Destination = typed.parse().unwrap();
            assert_eq!((destination.to_string(), stored.parse()), (stored.into(), Ok(destination)));
        }
    }

    #[test]
    fn a_mistake_is_never_taken_for_a_name() {
        use DestinationError::{Form, NotAscii, Port, Url};
        let long = "a.".repeat(127) + "a";
        for text in ["", "*", "*.", "a..b", "a.*.b", "*a.b", "192.0.2", "192.0.2.256", "192.0.2.0/33", "a b", &long] {
            assert_eq!(text.parse::<Destination>(), Err(Form), "{text}");
        }
        for (text, error) in [("a:0", Port), ("a:", Port), ("a:65536", Port), ("https://a", Url), ("bü.de", NotAscii)]
        {
            assert_eq!(text.parse::<Destination>(), Err(error), "{text}");
        }
    }

    #[test]
    fn a_star_stands_for_whole_labels_and_at_least_one() {
        let below = Hosts::parse("*.example.org").unwrap();
        assert!(below.has_name("a.example.org") && below.has_name("a.b.example.org"));
        assert!(!["example.org", "badexample.org", "a.example.org.test"].iter().any(|name| below.has_name(name)));
    }
}

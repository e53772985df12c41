//! The flags for a guest's network, and which of them go together.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use nabla_spec::{
    Addressing, Bridge, Destination, Hosts, MOST_DESTINATIONS, MOST_PORTS, Membership, Network, NetworkPath, Port, Tap,
    TapSource, is_host_name, is_network_name,
};

use crate::scan::Given;
use crate::{Error, Problem};

const MOST_ALIASES: usize = 256;

#[derive(Clone, PartialEq, Eq)]
pub enum Mode {
    None,
    /// `None` for the fastest.
    Bridge(Option<NetworkPath>),
    Named(String),
    Container(String),
}

#[derive(Default)]
pub struct NetworkOptions {
    pub mode: Option<Mode>,
    pub allows_host: bool,
    pub publishes_all: bool,
    pub name_servers: Vec<IpAddr>,
    ports: Vec<Port>,
    pub exposed: Vec<Port>,
    tap: Option<TapSource>,
    allowed_out: Vec<Destination>,
    aliases: Vec<String>,
    /// One without a prefix, for a network.
    member_address: Option<Ipv4Addr>,
    ipv4: Family<Ipv4Addr>,
    ipv6: Family<Ipv6Addr>,
}

struct Family<Address> {
    address: Option<(Address, u8)>,
    gateway: Option<Address>,
}

impl<Address> Default for Family<Address> {
    fn default() -> Self {
        Self { address: None, gateway: None }
    }
}

impl<Address: Copy> Family<Address> {
    fn resolve(&self, family: &'static str) -> Result<Option<Addressing<Address>>, Error> {
        match (self.address, self.gateway) {
            (None, Some(_)) => Err(Error::GatewayWithoutAddress(family)),
            (address, gateway) => Ok(address.map(|(address, prefix)| Addressing { address, prefix, gateway })),
        }
    }
}

fn mode(word: &str) -> Option<Mode> {
    Some(match word {
        "bridge" | "default" => Mode::Bridge(None),
        // That was its name in the first release.
        "server" | "passt" => Mode::Bridge(Some(NetworkPath::Server)),
        "tap" => Mode::Bridge(Some(NetworkPath::Tap)),
        "none" => Mode::None,
        _ if is_network_name(word) => Mode::Named(word.into()),
        _ => Mode::Container(word.strip_prefix("container:").filter(|name| !name.is_empty())?.into()),
    })
}

fn host_address(text: &str) -> Option<IpAddr> {
    let is_hosts =
        |it: &IpAddr| !it.is_unspecified() && !it.is_multicast() && !it.is_loopback() && *it != Ipv4Addr::BROADCAST;
    text.parse().ok().filter(is_hosts)
}

fn with_prefix(text: &str) -> Option<(IpAddr, u8)> {
    let (address, prefix) = text.split_once('/')?;
    let address = host_address(address)?;
    Some((address, prefix.parse().ok().filter(|bits| *bits <= if address.is_ipv4() { 32 } else { 128 })?))
}

fn set_once<T>(field: &mut Option<T>, value: T) -> Result<(), Problem> {
    field.replace(value).map_or(Ok(()), |_| Err(Problem::SecondAddress))
}

impl NetworkOptions {
    pub fn publish(&mut self, given: &Given) -> Result<(), Problem> {
        self.ports.extend(Port::parse(&given.value()?.to_string_lossy())?);
        if self.ports.len() > MOST_PORTS { Err(Problem::TooManyPorts) } else { Ok(()) }
    }

    pub fn expose(&mut self, given: &Given) -> Result<(), Problem> {
        let read = |text: &str| Port::parse(text).ok().filter(|_| !text.contains(':'));
        self.exposed.extend(given.read("a port or a range, such as 80 or 5000-5009/udp", read)?);
        if self.exposed.len() > MOST_PORTS { Err(Problem::TooManyPorts) } else { Ok(()) }
    }

    pub fn set_mode(&mut self, given: &Given) -> Result<(), Problem> {
        let new = given.read("bridge, server, tap, none, a network's name or container:INSTANCE", mode)?;
        let is_joined = |mode: &Mode| matches!(mode, Mode::Named(_) | Mode::Container(_));
        // Docker would join both.
        let is_second = self.mode.as_ref().is_some_and(|old| *old != new && (is_joined(old) || is_joined(&new)));
        self.mode = Some(new);
        if is_second { Err(Problem::SecondNetwork) } else { Ok(()) }
    }

    pub fn add_alias(&mut self, given: &Given) -> Result<(), Problem> {
        self.aliases.push(given.read("a host's name", |name| is_host_name(name).then(|| name.into()))?);
        if self.aliases.len() > MOST_ALIASES { Err(Problem::TooMany(MOST_ALIASES)) } else { Ok(()) }
    }

    pub fn allow_out(&mut self, given: &Given) -> Result<(), Problem> {
        self.allowed_out.push(given.value()?.to_string_lossy().parse()?);
        if self.allowed_out.len() > MOST_DESTINATIONS { Err(Problem::TooMany(MOST_DESTINATIONS)) } else { Ok(()) }
    }

    /// A guest asks no name server about the names of `--add-host`, so those that are allowed are opened here.
    pub fn allow_known_hosts(&mut self, hosts: &[(String, IpAddr)]) {
        let known = |(name, address): &(String, IpAddr)| {
            let (name, hosts) = (name.to_ascii_lowercase(), Hosts::Addresses((*address).into()));
            let allowing = self.allowed_out.iter().filter(move |it| it.hosts.has_name(&name));
            allowing.map(move |it| Destination { hosts: hosts.clone(), port: it.port })
        };
        let added: Vec<_> = hosts.iter().flat_map(known).take(MOST_DESTINATIONS).collect();
        self.allowed_out.extend(added);
    }

    pub fn has_policy(&self) -> bool {
        !self.allowed_out.is_empty()
    }

    /// Whether it is with other guests.
    pub fn joins(&self) -> bool {
        matches!(self.mode, Some(Mode::Named(_) | Mode::Container(_)))
    }

    pub fn set_tap(&mut self, tap: TapSource) -> Result<(), Problem> {
        set_once(&mut self.tap, tap)
    }

    pub fn set_address(&mut self, given: &Given) -> Result<(), Problem> {
        if let Some(IpAddr::V4(address)) = given.value()?.to_str().and_then(host_address) {
            return set_once(&mut self.member_address, address);
        }
        match given.read("a host's address and a prefix, such as 10.0.0.2/24 or fd00::2/64", with_prefix)? {
            (IpAddr::V4(address), prefix) => set_once(&mut self.ipv4.address, (address, prefix)),
            (IpAddr::V6(address), prefix) => set_once(&mut self.ipv6.address, (address, prefix)),
        }
    }

    pub fn set_gateway(&mut self, given: &Given) -> Result<(), Problem> {
        match given.read("a host's address, such as 10.0.0.1", host_address)? {
            IpAddr::V4(address) => set_once(&mut self.ipv4.gateway, address),
            IpAddr::V6(address) => set_once(&mut self.ipv6.gateway, address),
        }
    }

    pub fn publishes_ports(&self) -> bool {
        !self.ports.is_empty() || self.publishes_all
    }

    fn asks_for_bridge(&self) -> bool {
        self.publishes_ports() || self.has_policy() || self.mode.as_ref().is_some_and(|mode| *mode != Mode::None)
    }

    /// The flag that gives an address, if nothing but a tap could use it.
    pub fn unused_address(&self) -> Option<&'static str> {
        let given = [
            ("--ip", self.ipv4.address.is_some() || self.ipv6.address.is_some()),
            ("--gateway", self.ipv4.gateway.is_some() || self.ipv6.gateway.is_some()),
        ];
        given.into_iter().find_map(|(flag, is_given)| (is_given && !self.asks_for_bridge()).then_some(flag))
    }

    /// Finds a flag that has no meaning in the mode, or that the mode couldn't enforce.
    fn check_mode(&self) -> Result<(), Error> {
        let has_prefix = self.ipv4.address.is_some() || self.ipv6.address.is_some();
        let has_gateway = self.ipv4.gateway.is_some() || self.ipv6.gateway.is_some();
        let (policy, gateway) = (("--allow-out", self.has_policy()), ("--gateway", has_gateway));
        let (mode, flags): (_, &[_]) = match &self.mode {
            Some(Mode::Named(_)) if has_prefix => return Err(Error::PrefixOnNetwork),
            Some(Mode::Named(_)) => ("a network", &[gateway]),
            _ if !self.aliases.is_empty() => return Err(Error::AliasWithoutNetwork),
            Some(Mode::Container(_)) => (
                "--network container:, where the other instance decides",
                &[
                    ("-p", self.publishes_ports()),
                    ("--ip", has_prefix || self.member_address.is_some()),
                    ("--dns", !self.name_servers.is_empty()),
                    ("--allow-host", self.allows_host),
                    policy,
                    gateway,
                ],
            ),
            _ if self.member_address.is_some() => return Err(Error::AddressWithoutPrefix),
            _ if self.tap.is_some() => ("--tap", &[policy]),
            Some(Mode::Bridge(Some(NetworkPath::Tap))) => ("--network=tap", &[policy]),
            Some(Mode::None) => ("--network=none", &[policy]),
            _ => return Ok(()),
        };
        flags.iter().find(|(_, is_given)| *is_given).map_or(Ok(()), |&(flag, _)| Err(Error::NotInMode { flag, mode }))
    }

    /// `exposed` are an image's ports. A file has none, and no network unless it is asked for.
    pub fn resolve(self, exposed: Option<&[String]>) -> Result<Network, Error> {
        self.check_mode()?;
        let (ipv4, ipv6) = (self.ipv4.resolve("IPv4")?, self.ipv6.resolve("IPv6")?);
        if let Some(Addressing { address, prefix, gateway: Some(gateway) }) = ipv4
            && (address == gateway
                || (prefix < 32 && (address.to_bits() ^ gateway.to_bits()).leading_zeros() < prefix.into()))
        {
            return Err(Error::ForeignGateway { gateway, address, prefix });
        }
        let (has_address, is_asked_for) = (ipv4.is_some() || ipv6.is_some(), self.asks_for_bridge());
        let Self { mode, allows_host, publishes_all, name_servers, mut ports, tap, exposed: added, .. } = self;
        let mut membership = None;
        let path = match (tap, mode) {
            (Some(_), _) if !has_address => return Err(Error::TapWithoutAddress),
            (Some(_), mode) if is_asked_for || mode.is_some() => return Err(Error::TapAndBridge),
            (Some(source), _) => return Ok(Network::Tap(Tap { source, ipv4, ipv6, name_servers })),
            _ if has_address && !is_asked_for => return Err(Error::AddressWithoutTap),
            (_, Some(Mode::None)) if is_asked_for => return Err(Error::PortsWithoutNetwork),
            (_, Some(Mode::Bridge(path))) => path,
            (_, Some(Mode::Container(instance))) => return Ok(Network::Container(instance)),
            (_, Some(Mode::Named(network))) => {
                membership = Some(Membership { network, aliases: self.aliases, address: self.member_address });
                None
            }
            (_, None) if is_asked_for || exposed.is_some() => None,
            _ => return Ok(Network::None { name_servers }),
        };
        if ipv6.is_some() {
            return Err(Error::Ipv6WithoutTap);
        }
        if ipv4.is_some_and(|it| !(8..=30).contains(&it.prefix)) {
            return Err(Error::BridgePrefix);
        }
        if publishes_all {
            // An image doesn't get to choose the host's address or port.
            let exposed = exposed.unwrap_or_default().iter().filter(|text| !text.contains(':'));
            let exposed = exposed.flat_map(|text| Port::parse(text).unwrap_or_default());
            for port in added.into_iter().chain(exposed).take(MOST_PORTS) {
                if !ports.iter().any(|it| (it.guest, it.protocol) == (port.guest, port.protocol)) {
                    ports.push(port);
                }
            }
        }
        Ok(Network::Bridge(Bridge {
            path,
            ports,
            name_servers,
            allows_host,
            address: ipv4,
            is_optional: !is_asked_for,
            allowed_out: self.allowed_out,
            membership,
        }))
    }
}

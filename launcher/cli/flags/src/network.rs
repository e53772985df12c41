//! The flags for a guest's network, and which of them go together.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use nabla_spec::{Addressing, Bridge, MOST_PORTS, Network, NetworkPath, Port, Tap, TapSource};

use crate::scan::Given;
use crate::{Error, Problem};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    None,
    /// `None` for the fastest.
    Bridge(Option<NetworkPath>),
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

pub fn mode(given: &Given) -> Result<Mode, Problem> {
    let server = Mode::Bridge(Some(NetworkPath::Server));
    // That was its name in the first release.
    if given.value()? == "passt" {
        return Ok(server);
    }
    given.choice(&[
        ("bridge", Mode::Bridge(None)),
        ("default", Mode::Bridge(None)),
        ("server", server),
        ("tap", Mode::Bridge(Some(NetworkPath::Tap))),
        ("none", Mode::None),
    ])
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

    pub fn set_tap(&mut self, tap: TapSource) -> Result<(), Problem> {
        set_once(&mut self.tap, tap)
    }

    pub fn set_address(&mut self, given: &Given) -> Result<(), Problem> {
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
        self.publishes_ports() || matches!(self.mode, Some(Mode::Bridge(_)))
    }

    /// The flag that gives an address, if nothing but a tap could use it.
    pub fn unused_address(&self) -> Option<&'static str> {
        let given = [
            ("--ip", self.ipv4.address.is_some() || self.ipv6.address.is_some()),
            ("--gateway", self.ipv4.gateway.is_some() || self.ipv6.gateway.is_some()),
        ];
        given.into_iter().find_map(|(flag, is_given)| (is_given && !self.asks_for_bridge()).then_some(flag))
    }

    /// `exposed` are an image's ports. A file has none, and no network unless it is asked for.
    pub fn resolve(self, exposed: Option<&[String]>) -> Result<Network, Error> {
        let (ipv4, ipv6) = (self.ipv4.resolve("IPv4")?, self.ipv6.resolve("IPv6")?);
        if let Some(Addressing { address, prefix, gateway: Some(gateway) }) = ipv4
            && (address == gateway
                || (prefix < 32 && (address.to_bits() ^ gateway.to_bits()).leading_zeros() < prefix.into()))
        {
            return Err(Error::ForeignGateway { gateway, address, prefix });
        }
        let (has_address, is_asked_for) = (ipv4.is_some() || ipv6.is_some(), self.asks_for_bridge());
        let Self { mode, allows_host, publishes_all, name_servers, mut ports, tap, exposed: added, .. } = self;
        let path = match (tap, mode) {
            (Some(_), _) if !has_address => return Err(Error::TapWithoutAddress),
            (Some(_), _) if is_asked_for || mode.is_some() => return Err(Error::TapAndBridge),
            (Some(source), _) => return Ok(Network::Tap(Tap { source, ipv4, ipv6, name_servers })),
            _ if has_address && !is_asked_for => return Err(Error::AddressWithoutTap),
            (_, Some(Mode::None)) if is_asked_for => return Err(Error::PortsWithoutNetwork),
            (_, Some(Mode::Bridge(path))) => path,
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
        }))
    }
}

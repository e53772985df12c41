//! The options of `run` for a guest's network.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use libos_launch::{Addressing, Network};
use nabla_network::DEVICE;
use nabla_spec::{Bridge as Wanted, MOST_PORTS, NetworkPath as Path, Port};
use tender_loader::{NetOptions, NetSource};

use crate::flag::Flag;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    None,
    /// `None` for the fastest.
    Host(Option<Path>),
}

#[derive(Default)]
pub struct NetworkOptions {
    /// An image for which no option says otherwise is connected to the host's network.
    pub is_on_by_default: bool,
    pub allows_host: bool,
    mode: Option<Mode>,
    ports: Vec<Port>,
    publishes_all: bool,
    pub(crate) name_servers: Vec<IpAddr>,
    pub(crate) hosts: Vec<(String, IpAddr)>,
    tap: Option<NetSource>,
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

/// `NAME:ADDRESS` or `NAME=ADDRESS`.
fn host_entry(text: &str) -> Option<(String, IpAddr)> {
    let (name, address) = text.split_once(['=', ':'])?;
    let is_name =
        (1..=253).contains(&name.len()) && name.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it));
    Some((name.into(), address.trim_matches(['[', ']']).parse().ok().filter(|_| is_name)?))
}

impl NetworkOptions {
    /// False if the option is not one of these, which a unikernel takes too.
    pub fn add_for_any_guest(&mut self, flag: &Flag) -> Result<bool, String> {
        match flag.option {
            "-p" | "--publish" => {
                self.ports.extend(
                    Port::parse(&flag.value()?.to_string_lossy()).map_err(|problem| flag.bad(&problem.to_string()))?,
                );
                if self.ports.len() > MOST_PORTS {
                    return Err(flag.bad(&format!("a guest publishes at most {MOST_PORTS} ports")));
                }
            }
            "-P" | "--publish-all" => self.publishes_all = flag.switch()?,
            // Its name in the first release, which stored instances still have.
            "--network" if flag.value()? == "passt" => self.mode = Some(Mode::Host(Some(Path::Server))),
            "--network" => {
                self.mode = Some(flag.choice(&[
                    ("bridge", Mode::Host(None)),
                    ("default", Mode::Host(None)),
                    ("server", Mode::Host(Some(Path::Server))),
                    ("tap", Mode::Host(Some(Path::Tap))),
                    ("none", Mode::None),
                ])?);
            }
            "--allow-host" => self.allows_host = flag.switch()?,
            "--dns" => self.name_servers.push(flag.read("an address", |text| text.parse().ok())?),
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// False if the option is not one of these.
    pub fn add(&mut self, flag: &Flag) -> Result<bool, String> {
        if flag.option == "--add-host" {
            self.hosts.push(flag.read("NAME:ADDRESS", host_entry)?);
            return Ok(true);
        }
        let repeated = match flag.option {
            "--tap" => self.tap.replace(flag.read("a tap's name, or @ and a descriptor", |_| None)?).is_some(),
            "--ip" => {
                match flag.read("a host's address and a prefix, such as 10.0.0.2/24 or fd00::2/64", with_prefix)? {
                    (IpAddr::V4(address), prefix) => self.ipv4.address.replace((address, prefix)).is_some(),
                    (IpAddr::V6(address), prefix) => self.ipv6.address.replace((address, prefix)).is_some(),
                }
            }
            "--gateway" => match flag.read("a host's address, such as 10.0.0.1", host_address)? {
                IpAddr::V4(address) => self.ipv4.gateway.replace(address).is_some(),
                IpAddr::V6(address) => self.ipv6.gateway.replace(address).is_some(),
            },
            _ => return Ok(false),
        };
        if repeated {
            Err(flag.bad("the guest has one tap, with one address and gateway for each of IPv4 and IPv6"))
        } else {
            Ok(true)
        }
    }

    /// Whether an option asks for the host's network.
    pub fn is_asked_for(&self) -> bool {
        !self.ports.is_empty() || self.publishes_all || matches!(self.mode, Some(Mode::Host(_)))
    }

    /// The option that gives an address, if nothing but a tap could use it.
    pub(crate) fn unused_address(&self) -> Option<&'static str> {
        let given = [
            ("--ip", self.ipv4.address.is_some() || self.ipv6.address.is_some()),
            ("--gateway", self.ipv4.gateway.is_some() || self.ipv6.gateway.is_some()),
        ];
        given.into_iter().find_map(|(option, is_given)| (is_given && !self.is_asked_for()).then_some(option))
    }

    /// `None` unless the guest is to be connected to the host's network. `exposed` are the image's ports.
    pub(crate) fn wanted(&self, exposed: &[String], is_unikernel: bool) -> Result<Option<Wanted>, String> {
        let has_own_address = self.ipv4.address.is_some() || self.ipv6.address.is_some();
        let path = match self.mode {
            _ if self.tap.is_some() && (self.is_asked_for() || self.mode.is_some()) => {
                return Err("a guest on a tap of yours takes no -p or --network; reach it at its --ip".into());
            }
            Some(Mode::None) if self.is_asked_for() => {
                return Err("a guest with --network=none has no ports to publish; leave one of them out".into());
            }
            Some(Mode::Host(path)) => path,
            None if self.is_asked_for() || (self.is_on_by_default && self.tap.is_none() && !has_own_address) => None,
            _ => return Ok(None),
        };
        if self.ipv6.address.is_some() || self.ipv6.gateway.is_some() {
            return Err("a guest has IPv6 only on a tap of yours; add --tap=TAP".into());
        }
        let mut ports = self.ports.clone();
        let is_new = |port: &Port| !self.ports.iter().any(|it| (it.guest, it.protocol) == (port.guest, port.protocol));
        // An image doesn't get to choose the host's address or port.
        let exposed = exposed.iter().filter(|text| self.publishes_all && !text.contains(':'));
        ports.extend(exposed.flat_map(|text| Port::parse(text).unwrap_or_default()).filter(is_new).take(MOST_PORTS));
        let address = self.settings()?.ipv4;
        if address.is_some_and(|it| !(8..=30).contains(&it.prefix)) {
            return Err("without --tap, the prefix of --ip is from 8 to 30".into());
        }
        let (name_servers, allows_host) = (self.name_servers.clone(), self.allows_host);
        Ok(Some(Wanted { path, ports, name_servers, allows_host, address, is_optional: is_unikernel }))
    }

    fn settings(&self) -> Result<Network, String> {
        let network = Network {
            device: DEVICE.into(),
            ipv4: self.ipv4.assemble("IPv4")?,
            ipv6: self.ipv6.assemble("IPv6")?,
            ..Network::default()
        };
        if let Some(Addressing { address, prefix, gateway: Some(gateway) }) = network.ipv4
            && (address == gateway
                || (prefix < 32 && (address.to_bits() ^ gateway.to_bits()).leading_zeros() < prefix.into()))
        {
            return Err(format!("--gateway={gateway} is not another host of {address}/{prefix}; check both"));
        }
        Ok(network)
    }

    /// The tap that the user names, if any.
    pub fn assemble(&self) -> Result<Option<(NetOptions, Network)>, String> {
        let network = self.settings()?;
        match (self.tap.clone(), network.ipv4.is_some() || network.ipv6.is_some()) {
            (Some(source), true) => Ok(Some((NetOptions { name: DEVICE.into(), source, mac: None }, network))),
            (Some(_), false) => Err("--tap needs the guest's address; add --ip=ADDRESS/PREFIX".into()),
            (None, true) if !self.is_asked_for() => Err("--ip needs a tap; add --tap=TAP, or publish a port".into()),
            (None, _) => Ok(None),
        }
    }
}

impl<Address: Copy> Family<Address> {
    fn assemble(&self, family: &str) -> Result<Option<Addressing<Address>>, String> {
        match (self.address, self.gateway) {
            (None, Some(_)) => Err(format!("an {family} --gateway needs an {family} address; add --ip=ADDRESS/PREFIX")),
            (address, gateway) => Ok(address.map(|(address, prefix)| Addressing { address, prefix, gateway })),
        }
    }
}

//! `--tap`, `--ip` and `--gateway`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use libos_launch::{Addressing, Network};
use tender_loader::{NetOptions, NetSource};

use crate::flag::Flag;
use crate::run_options::net_source;

const DEVICE: &str = "eth0";

#[derive(Default)]
pub struct NetworkOptions {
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

impl NetworkOptions {
    /// False if the option is not one of these.
    pub fn add(&mut self, flag: &Flag) -> Result<bool, String> {
        let repeated = match flag.option {
            "--tap" => self.tap.replace(flag.read("a tap's name, or @ and a descriptor", net_source)?).is_some(),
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

    pub fn assemble(self) -> Result<Option<(NetOptions, Network)>, String> {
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
        match (self.tap, network.ipv4.is_some() || network.ipv6.is_some()) {
            (Some(source), true) => Ok(Some((NetOptions { name: DEVICE.into(), source, mac: None }, network))),
            (Some(_), false) => Err("--tap needs the guest's address; add --ip=ADDRESS/PREFIX".into()),
            (None, true) => Err("--ip needs a tap; add --tap=TAP".into()),
            (None, false) => Ok(None),
        }
    }
}

impl<Address> Family<Address> {
    fn assemble(self, family: &str) -> Result<Option<Addressing<Address>>, String> {
        match (self.address, self.gateway) {
            (None, Some(_)) => Err(format!("an {family} --gateway needs an {family} address; add --ip=ADDRESS/PREFIX")),
            (address, gateway) => Ok(address.map(|(address, prefix)| Addressing { address, prefix, gateway })),
        }
    }
}

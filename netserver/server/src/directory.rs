//! Who is on a network: each guest's address and names.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;

use net_job::door::Refusal;
use net_job::{Job, Network, in_prefix};

struct Host {
    area: usize,
    /// In lower case, the instance's first.
    names: Vec<String>,
    has_ipv6: bool,
}

/// That of a guest on no network is empty.
#[derive(Default)]
pub struct Directory {
    pub network: Option<Rc<Network>>,
    hosts: BTreeMap<Ipv4Addr, Host>,
    /// Picks the first address of an alias that guests share. It jumps about, since a resolver asks twice at a time.
    turn: Cell<usize>,
}

impl Directory {
    pub fn new(network: Option<Network>) -> Self {
        Self { network: network.map(Rc::new), ..Self::default() }
    }

    /// `wanted`, or for 0.0.0.0 the lowest that is free.
    pub fn choose(&self, wanted: Ipv4Addr) -> Result<Ipv4Addr, Refusal> {
        let network = self.network.as_ref().ok_or(Refusal::Full)?;
        let is_free = |address: &Ipv4Addr| *address != network.gateway && !self.hosts.contains_key(address);
        if wanted.is_unspecified() {
            return network.subnet.hosts().find(is_free).ok_or(Refusal::Full);
        }
        Some(wanted).filter(is_free).ok_or(Refusal::AddressInUse(wanted))
    }

    pub fn enter(&mut self, area: usize, Job { segment, names, .. }: &Job) {
        if self.network.is_some() {
            let names = [&names.instance].into_iter().chain(&names.aliases).map(|name| name.to_ascii_lowercase());
            self.hosts.insert(segment.guest, Host { area, names: names.collect(), has_ipv6: segment.ipv6.is_some() });
        }
    }

    pub fn remove(&mut self, area: usize) {
        self.hosts.retain(|_, host| host.area != area);
    }

    pub fn areas(&self) -> impl Iterator<Item = usize> {
        self.hosts.values().map(|host| host.area)
    }

    pub fn covers(&self, address: Ipv4Addr) -> bool {
        self.network.as_ref().is_some_and(|network| network.subnet.contains(&address))
    }

    /// None for an address that isn't the network's, and then for one that no guest has.
    pub fn area_of(&self, address: IpAddr) -> Option<Option<usize>> {
        let network = self.network.as_ref()?;
        match address {
            IpAddr::V4(address) => self.covers(address).then(|| self.hosts.get(&address).map(|host| host.area)),
            IpAddr::V6(address) => (address.segments()[..4] == network.ipv6_prefix.segments()[..4]).then(|| {
                let [.., a, b, c, d] = address.octets();
                let own = Ipv4Addr::new(a, b, c, d);
                let host =
                    self.hosts.get(&own).filter(|it| it.has_ipv6 && in_prefix(network.ipv6_prefix, own) == address);
                host.map(|host| host.area)
            }),
        }
    }

    /// As in Docker, the network's name may follow a guest's.
    pub fn addresses_of(&self, name: &str) -> Option<Vec<IpAddr>> {
        let network = self.network.as_ref()?;
        let short = name.strip_suffix(&network.name.to_ascii_lowercase()).and_then(|rest| rest.strip_suffix('.'));
        let has_name =
            |host: &Host| !name.is_empty() && host.names.iter().any(|it| it == name || Some(it.as_str()) == short);
        let mut found: Vec<_> = self.hosts.iter().filter(|(_, host)| has_name(host)).collect();
        let first = self.turn.get().checked_rem(found.len())?;
        found.rotate_left(first);
        self.turn.set(self.turn.get().wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1).rotate_left(17));
        let both = |(address, host): (&Ipv4Addr, &Host)| {
            let ipv6 = (network.has_ipv6 && host.has_ipv6).then(|| in_prefix(network.ipv6_prefix, *address).into());
            [IpAddr::V4(*address)].into_iter().chain(ipv6)
        };
        Some(found.into_iter().flat_map(both).collect())
    }

    /// None too for a name that DNS can't carry.
    pub fn name_of(&self, address: Ipv4Addr) -> Option<String> {
        let name = format!("{}.{}", self.hosts.get(&address)?.names[0], self.network.as_ref()?.name);
        nabla_spec::is_host_name(&name).then_some(name)
    }
}

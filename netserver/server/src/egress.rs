//! `--allow-out`: the addresses that are listed, and those that the listed names have led to.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;

use libos_net::{address_in, octets};
use nabla_spec::{Destination, Hosts};

use crate::journal::{Area, MOST_OPENINGS, Opening};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permit {
    Listed,
    /// Whoever answers for the name has chosen the address.
    Named,
}

pub struct Egress {
    allowed: Vec<Destination>,
    area: &'static Area,
    /// The number of the latest opening of each address and port. Programs keep addresses for longer than DNS says.
    opened: HashMap<(IpAddr, u16), usize>,
}

fn key(opening: &Opening) -> Option<(IpAddr, u16)> {
    Some((address_in(&opening.address.get()).filter(|_| opening.is_valid.get() != 0)?, opening.port.get()))
}

impl Egress {
    pub fn recover(allowed: Vec<Destination>, area: &'static Area) -> Self {
        let numbers = area.opened.get().saturating_sub(MOST_OPENINGS)..area.opened.get();
        let opened =
            numbers.filter_map(|number| Some((key(&area.openings[number % MOST_OPENINGS])?, number))).collect();
        Self { allowed, area, opened }
    }

    /// A ping has port 0.
    pub fn permit(&self, to: SocketAddr) -> Option<Permit> {
        let lists = |it: &Destination| {
            matches!(it.hosts, Hosts::Addresses(net) if net.contains(&to.ip()))
                && it.port.is_none_or(|port| port.get() == to.port())
        };
        if self.allowed.iter().any(lists) {
            return Some(Permit::Listed);
        }
        [0, to.port()].iter().any(|port| self.opened.contains_key(&(to.ip(), *port))).then_some(Permit::Named)
    }

    pub fn allows_name(&self, name: &str) -> bool {
        self.allowed.iter().any(|it| it.hosts.has_name(name))
    }

    /// A name server has given this address for the name.
    pub fn open(&mut self, name: &str, address: IpAddr) {
        for destination in self.allowed.iter().filter(|it| it.hosts.has_name(name)) {
            let (new, number) = ((address, destination.port.map_or(0, NonZeroU16::get)), self.area.opened.get());
            if self.opened.get(&new).is_some_and(|last| number - last < MOST_OPENINGS / 2) {
                continue;
            }
            let opening = &self.area.openings[number % MOST_OPENINGS];
            if let Some(old) =
                key(opening).filter(|old| self.opened.get(old) == number.checked_sub(MOST_OPENINGS).as_ref())
            {
                self.opened.remove(&old);
            }
            opening.is_valid.set(0);
            opening.address.set(octets(address));
            opening.port.set(new.1);
            opening.is_valid.set(1);
            self.area.opened.set(number + 1);
            self.opened.insert(new, number);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;
    use crate::journal::Journal;

    #[test]
    fn the_oldest_address_closes_unless_it_is_looked_up_again_and_a_new_worker_agrees() {
        let (area, allowed) = (&Journal::new(1).unwrap().areas[0], vec!["*.test:443".parse().unwrap()]);
        let (mut egress, address) =
            (Egress::recover(allowed.clone(), area), |it: u32| Ipv4Addr::from(0xc612_0000 + it));
        for number in 0..20_000 {
            [0, number].into_iter().for_each(|it| egress.open("a.test", address(it).into()));
        }
        for egress in [egress, Egress::recover(allowed, area)] {
            let permits = [(0, 443), (1, 443), (19_999, 443), (19_999, 80), (19_999, 0)];
            let permits = permits.map(|(number, port)| egress.permit((address(number), port).into()).is_some());
            assert_eq!(permits, [true, false, true, false, false]);
            assert!(egress.opened.len() <= MOST_OPENINGS);
        }
    }
}

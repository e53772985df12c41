//! The paths on which a datagram of ours was too long.

use alloc::collections::VecDeque;
use core::net::IpAddr;

use super::Link;
use crate::{SECOND, Time};

/// Beyond these, the oldest is forgotten.
const MOST: usize = 64;
const LIFETIME: Time = 600 * SECOND;

/// Each destination with its MTU, and when that is forgotten.
#[derive(Default)]
pub struct Paths(VecDeque<(IpAddr, usize, Time)>);

impl Link {
    pub fn path_mtu(&self, destination: IpAddr) -> usize {
        let known = self.paths.0.iter().find(|&&(to, _, expiry)| to == destination && expiry > self.now);
        known.map_or_else(|| self.mtu(destination), |&(_, mtu, _)| mtu)
    }

    pub fn lower_path_mtu(&mut self, destination: IpAddr, mtu: usize) {
        let mtu = mtu.max(if destination.is_ipv4() { 552 } else { 1280 });
        if mtu < self.path_mtu(destination) {
            self.paths.0.retain(|&(to, ..)| to != destination);
            self.paths.0.push_front((destination, mtu, self.now + LIFETIME));
            self.paths.0.truncate(MOST);
        }
    }
}

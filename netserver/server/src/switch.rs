//! Passes packets between the guests of a network.
//!
//! It goes by the address in the packet, which the sender's gateway has checked, and no guest sees another's ARP. It keeps
//! nothing that a new worker would miss: a guest's TCP sends again what was lost.

use libos_net::{Marks, Message, Packet, echo_types};
use smoltcp::wire::IpProtocol;

use crate::directory::Directory;
use crate::gateway::Gateway;
use crate::pod::Pod;

/// Beyond this, the rest of one bundle's broadcasts are dropped.
const MOST_EFFORT: usize = 8192;

pub struct Switch {
    pub directory: Directory,
    /// By area. The one that is at work is missing.
    pub gateways: Vec<Option<Box<Gateway>>>,
    /// The datagrams and messages that the guest whose turn it is has sent, and the copies that were made of them.
    pub effort: usize,
    /// Those that have work to do.
    due: Vec<usize>,
    is_due: Vec<bool>,
}

impl Switch {
    pub fn new(directory: Directory, areas: usize) -> Self {
        let gateways = std::iter::repeat_with(|| None).take(areas).collect();
        Self { directory, gateways, effort: 0, due: Vec::new(), is_due: vec![false; areas] }
    }

    /// Returns the gateway, which now has work to do.
    pub fn wake(&mut self, area: usize) -> Option<&mut Gateway> {
        let gateway = self.gateways.get_mut(area)?.as_deref_mut()?;
        if !std::mem::replace(&mut self.is_due[area], true) {
            self.due.push(area);
        }
        Some(gateway)
    }

    pub fn take_due(&mut self) -> Vec<usize> {
        std::mem::take(&mut self.due)
    }

    /// For one that [`take_due`](Self::take_due) has named. Until then, more work doesn't make it due twice.
    pub fn take(&mut self, area: usize) -> Option<Box<Gateway>> {
        self.is_due[area] = false;
        self.gateways[area].take()
    }

    pub fn forward(&mut self, packet: &Packet, from: usize, to: usize) -> Option<()> {
        let is_request = packet.payload.first() == Some(&echo_types(packet.ip_header.source)[0]);
        let is_ping = is_request && matches!(packet.ip_header.protocol, IpProtocol::Icmp | IpProtocol::Icmpv6);
        // One guest of a pod answers a ping, and any may be waiting for a reply or an error.
        self.wake(to)?.pod.deliver(packet, Marks::default(), from, packet.ends().is_none() && !is_ping).then_some(())
    }

    pub fn flood(&mut self, packet: &Packet, from: usize) -> Option<()> {
        let areas: Vec<_> = (self.effort < MOST_EFFORT).then(|| self.directory.areas().collect())?;
        self.effort += areas.len();
        for area in areas {
            self.wake(area).map(|gateway| gateway.pod.deliver(packet, Marks::default(), from, true));
        }
        Some(())
    }

    /// One of the pod's guests has ended. No kernel closes its connections, so those who may have one look for themselves.
    pub fn announce_departure(&mut self, pod: &Pod) {
        let ipv6 = pod.segment.on_ipv6(pod.segment.guest);
        for message in [pod.segment.guest.into()].into_iter().chain(ipv6.map(Into::into)).map(Message::Departure) {
            pod.tell(&message);
            for area in self.directory.areas().collect::<Vec<_>>() {
                self.wake(area).into_iter().for_each(|gateway| gateway.pod.tell(&message));
            }
        }
    }
}

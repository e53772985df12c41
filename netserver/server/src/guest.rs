//! The guest as its gateway sees it, and what the gateway can send it.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use libos_net::{Ends, Interface, Options, PendingSyn, SocketId, Stack, Subnet};
use net_job::Segment;
use rustix::rand::{GetRandomFlags, getrandom};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpProtocol, Ipv4Packet, Ipv4Repr};

use crate::outbox::Outbox;
use crate::reach::{Refusal, is_outside};

pub const GATEWAY_MAC: [u8; 6] = [2, 0x6e, 0x61, 0x62, 0x6c, 0x61];
/// From half of this on, the buffers of all connections shrink.
const BUDGET: usize = 128 << 20;
const FIRST_ALIAS: u16 = 1024;
/// Of UDP and of ICMP alike, and as much of any header as an ICMP error quotes.
pub const HEADER: usize = 8;

pub struct Guest {
    pub segment: Segment,
    pub stack: Stack,
    last_alias: u16,
}

pub fn udp_header(from: u16, to: u16, length: usize) -> [u8; HEADER] {
    let length = u16::try_from(HEADER + length).unwrap_or(u16::MAX);
    (u64::from(from) << 48 | u64::from(to) << 32 | u64::from(length) << 16).to_be_bytes()
}

impl Guest {
    pub fn new(segment: Segment, outbox: Outbox) -> io::Result<Self> {
        // The guest may still have connections to the aliases that a killed worker gave out.
        let (mut secret, mut last_alias) = ([0; 16], [0; 2]);
        getrandom(&mut secret, GetRandomFlags::empty())?;
        getrandom(&mut last_alias, GetRandomFlags::empty())?;
        let interface = Interface {
            mac: GATEWAY_MAC,
            mtu: segment.mtu.into(),
            offloads: segment.offloads,
            subnets: vec![Subnet { address: segment.gateway.into(), prefix: segment.prefix }],
            routes: vec![(Subnet { address: segment.guest.into(), prefix: 32 }, None)],
            neighbours: vec![(segment.guest.into(), segment.mac)],
            is_new: true,
            ..Interface::default()
        };
        let mut stack = Stack::new(secret, BUDGET);
        stack.attach(interface, Box::new(outbox));
        stack.become_router();
        Ok(Self { segment, stack, last_alias: u16::from_ne_bytes(last_alias) })
    }

    /// A client's own address, if the guest could answer to it.
    pub fn visible_address(&self, client: SocketAddr) -> Option<SocketAddrV4> {
        let SocketAddr::V4(client) = client else { return None };
        (self.segment.has_default_route && is_outside(&self.segment, *client.ip())).then_some(client)
    }

    /// The gateway's next port, to stand for a client that has no [`visible_address`](Self::visible_address).
    pub fn next_alias(&mut self) -> SocketAddrV4 {
        self.last_alias = self.last_alias.wrapping_add(1).max(FIRST_ALIAS);
        SocketAddrV4::new(self.segment.gateway, self.last_alias)
    }

    /// Calls the guest's `port` for a client. Two of the host's ports may lead to it, so a client's own may be taken.
    pub fn connect(&mut self, client: SocketAddr, port: u16, options: Options) -> Option<SocketId> {
        let (own, remote) = (self.visible_address(client), (self.segment.guest, port).into());
        (FIRST_ALIAS..=u16::MAX).find_map(|attempt| {
            let local = match own {
                Some(own) if attempt == FIRST_ALIAS => own,
                Some(own) => SocketAddrV4::new(*own.ip(), self.next_alias().port()),
                None => self.next_alias(),
            };
            self.stack.connect_as(Ends { local: local.into(), remote }, options.clone())
        })
    }

    pub fn send_datagram(&mut self, from: SocketAddrV4, to: SocketAddrV4, payload: &[u8]) {
        let header = udp_header(from.port(), to.port(), payload.len());
        self.stack.send_as((*from.ip()).into(), (*to.ip()).into(), IpProtocol::Udp, [&header, payload]);
    }

    fn send_icmp(&mut self, from: Ipv4Addr, parts: [&[u8]; 2]) {
        self.stack.send_as(from.into(), self.segment.guest.into(), IpProtocol::Icmp, parts);
    }

    /// `rest` is the sequence number and the data.
    pub fn send_echo_reply(&mut self, from: Ipv4Addr, identifier: u16, rest: &[u8]) {
        self.send_icmp(from, [&u64::from(identifier).to_be_bytes()[2..], rest]);
    }

    /// Sends ICMP's "destination unreachable", for the guest's packet that began with `head`.
    pub fn refuse(&mut self, protocol: IpProtocol, to: Ipv4Addr, head: [u8; HEADER], refusal: Refusal) {
        let code = match refusal {
            Refusal::NetworkUnreachable => 0,
            Refusal::HostUnreachable => 1,
            Refusal::Closed => 3,
        };
        let (src_addr, mut quote) = (self.segment.guest, [0; 20 + HEADER]);
        let header = Ipv4Repr { src_addr, dst_addr: to, next_header: protocol, payload_len: HEADER, hop_limit: 64 };
        header.emit(&mut Ipv4Packet::new_unchecked(&mut quote), &ChecksumCapabilities::default());
        quote[20..].copy_from_slice(&head);
        self.send_icmp(self.segment.gateway, [&[3, code, 0, 0, 0, 0, 0, 0], &quote]);
    }

    pub fn refuse_call(&mut self, call: &PendingSyn, to: SocketAddrV4, refusal: Refusal) {
        match refusal {
            Refusal::Closed => self.stack.refuse(call),
            _ => self.refuse(IpProtocol::Tcp, *to.ip(), call.head(), refusal),
        }
    }
}

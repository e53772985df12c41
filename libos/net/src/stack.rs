//! The stack's state, and what its owner's event loop calls.

use alloc::boxed::Box;
use alloc::collections::{BTreeSet, VecDeque};
use alloc::vec::Vec;
use core::hash::{BuildHasher, Hash};
use core::net::{IpAddr, SocketAddr};

use siphasher::sip::SipHasher13;
use slab::Slab;
use smoltcp::wire::IpProtocol;

use crate::claims::Claims;
use crate::link::{Device, Interface, Link, Packet};
use crate::pages::Pool;
use crate::ports::Ports;
use crate::sockets::Socket;
use crate::{Bundle, Marks, Message, NEVER, Report, Result, Subnet, Time, icmp, tcp};

/// Small, and used again once the socket is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SocketId(pub usize);

/// A key for hashes that a peer mustn't predict: of tables, sequence numbers and ports.
#[derive(Clone, Copy)]
pub struct Secret([u8; 16]);

impl BuildHasher for Secret {
    type Hasher = SipHasher13;

    fn build_hasher(&self) -> SipHasher13 {
        SipHasher13::new_with_key(&self.0)
    }
}

impl Secret {
    pub fn mix(&self, value: impl Hash) -> u32 {
        let [a, b, c, d, ..] = self.hash_one(value).to_le_bytes();
        u32::from_le_bytes([a, b, c, d])
    }
}

/// The two ends of a conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ends {
    pub local: SocketAddr,
    pub remote: SocketAddr,
}

impl Hash for Ends {
    fn hash<H: core::hash::Hasher>(&self, state: &mut H) {
        state.write_u64(u64::from(self.local.port()) << 16 | u64::from(self.remote.port()));
        match (self.local.ip(), self.remote.ip()) {
            (IpAddr::V4(a), IpAddr::V4(b)) => state.write_u64(u64::from(a.to_bits()) << 32 | u64::from(b.to_bits())),
            addresses => addresses.hash(state),
        }
    }
}

pub struct Stack {
    pub(crate) link: Link,
    pub(crate) pool: Pool,
    pub(crate) secret: Secret,
    pub(crate) sockets: Slab<Socket>,
    pub(crate) ports: Ports,
    pub(crate) claims: Claims,
    pub(crate) raw_sockets: Vec<SocketId>,
    pub(crate) tcp: tcp::Table,
    /// At most one for each socket. It may be earlier than the socket still needs.
    pub(crate) timers: BTreeSet<(Time, SocketId)>,
    pub(crate) events: VecDeque<(SocketId, u32)>,
    /// The network server has answered a farewell.
    may_end: bool,
}

impl Stack {
    /// A stack with only loopback. `secret` is random, and `budget` the bytes that all buffers should stay within.
    pub fn new(secret: [u8; 16], budget: usize) -> Self {
        let secret = Secret(secret);
        let [a, b, ..] = secret.mix("fragments").to_le_bytes();
        Self {
            link: Link::new(u16::from_le_bytes([a, b])),
            pool: Pool::new(budget),
            secret,
            sockets: Slab::new(),
            ports: Ports::default(),
            claims: Claims::default(),
            raw_sockets: Vec::new(),
            tcp: tcp::Table::new(secret),
            timers: BTreeSet::new(),
            events: VecDeque::new(),
            may_end: false,
        }
    }

    /// Adds the Ethernet device, and gives it an IPv6 link-local address besides those listed.
    pub fn attach(&mut self, interface: Interface, device: Box<dyn Device>) {
        self.link.attach(interface, device);
        self.link.announce();
    }

    pub fn interface(&self) -> Option<&Interface> {
        self.link.is_attached().then_some(&self.link.interface)
    }

    /// A route's gateway must be of its family, a prefix no longer than its address, and the MTU at least 576.
    pub fn interface_mut(&mut self) -> Option<&mut Interface> {
        self.link.is_attached().then_some(&mut self.link.interface)
    }

    /// Those besides 127.0.0.1/8 and ::1.
    pub fn loopback_subnets(&mut self) -> &mut Vec<Subnet> {
        &mut self.link.loopback_subnets
    }

    /// Forgets a MAC that was learnt. False if there is none.
    pub fn forget_neighbour(&mut self, address: IpAddr) -> bool {
        self.link.neighbours.forget(address)
    }

    /// The source of a packet to `destination`, and its next hop unless it stays here.
    pub fn route_to(&self, destination: IpAddr) -> Result<(IpAddr, Option<IpAddr>)> {
        let hop = self.link.next_hop(destination).filter(|_| !self.link.is_local(destination));
        Ok((self.link.source_for(destination)?, hop))
    }

    /// The bytes that sockets' buffers hold.
    pub fn buffered(&self) -> usize {
        self.pool.used()
    }

    pub fn set_time(&mut self, now: Time) {
        self.link.now = self.link.now.max(now);
    }

    pub fn receive(&mut self, frame: &[u8]) {
        if self.link.interface.has_router {
            return self.receive_from_server(frame);
        }
        self.link.receive(frame).inspect(|packet| self.deliver(packet));
        self.run_loopback();
    }

    /// Adds a link to a server that can drive the attached tap in our place. The server says when it does.
    pub fn attach_server(&mut self, device: Box<dyn Device>) {
        self.link.port.as_mut().expect("a tap is attached").spare = Some(device);
    }

    pub fn receive_from_server(&mut self, datagram: &[u8]) {
        Bundle::messages(datagram).filter_map(Message::decode).for_each(|it| self.receive_message(it));
    }

    fn receive_message(&mut self, message: Message) {
        match message {
            Message::Frame(frame) => {
                if let Some(packet) = self.link.receive(frame)
                    && !self.declines(&packet, Marks::of(frame))
                {
                    self.deliver(&packet);
                }
            }
            Message::Notice(notice) => self.receive_notice(&notice),
            Message::Farewell => self.may_end = true,
            Message::Sidecar => self.link.interface.is_shared = true,
            Message::Departure(address) => self.check_peers(address),
            Message::Answer(claim, errno) => self.take_answer(claim, errno),
            Message::Direct(is_direct) => {
                let Link { interface, port, .. } = &mut self.link;
                if is_direct == interface.has_router && port.as_mut().is_some_and(|port| port.change_device()) {
                    interface.has_router = !is_direct;
                    interface.is_shared &= !is_direct;
                }
            }
            Message::Claim(_) | Message::Release(_) => {}
        }
        self.run_loopback();
    }

    /// Has the network server take all that is left, however slow the peers. True if nothing keeps the guest now.
    pub fn bid_farewell(&mut self) -> bool {
        let is_heard = self.link.interface.has_router && (self.link.sent.packets != 0 || self.link.has_passed_on);
        if is_heard {
            self.link.tell(&Message::Farewell);
        }
        self.send_bundle();
        !is_heard || self.may_end
    }

    /// Sends the frames that wait for more. [`flush`](Self::flush) does too.
    pub fn send_bundle(&mut self) {
        self.link.port.iter_mut().for_each(|port| port.send_bundle());
    }

    /// The first and the number of those that it chooses from, for a socket that names none.
    pub fn ephemeral_ports(&self) -> (u16, u32) {
        self.ports.ephemeral
    }

    /// Each guest of a pod has its own.
    pub fn set_ephemeral_ports(&mut self, first: u16, count: u16) {
        self.ports.ephemeral = (first, count.into());
    }

    /// When [`run_timers`](Self::run_timers) is next due.
    pub fn deadline(&self) -> Time {
        self.timers.first().map_or(NEVER, |&(time, _)| time).min(self.link.deadline())
    }

    pub fn run_timers(&mut self) {
        self.link.run_timers();
        while let Some(&(time, id)) = self.timers.first()
            && time <= self.link.now
        {
            self.timers.pop_first();
            self.sockets[id.0].scheduled = NEVER;
            self.drive(id, tcp::Connection::run_timers);
        }
        self.run_loopback();
    }

    /// The next socket whose waiters should look again, and the [`events`](crate::events) that may be new.
    pub fn take_event(&mut self) -> Option<(SocketId, u32)> {
        self.events.pop_front()
    }

    /// Delivers what we sent to ourselves. Every call that can send ends with it, so loopback has no delay.
    pub(crate) fn run_loopback(&mut self) {
        while let Some(packet) = self.link.looped.pop_front() {
            if let Some(capture) = &mut self.link.capture {
                capture.add_looped(&packet);
            }
            if !(self.link.interface.has_router && self.passes_on(&packet)) {
                self.deliver(&packet);
            }
        }
    }

    fn deliver(&mut self, packet: &Packet) {
        let is_heard = !self.raw_sockets.is_empty() && self.copy_to_raw_sockets(packet);
        let ip_header = &packet.ip_header;
        _ = match ip_header.protocol {
            IpProtocol::Tcp => self.receive_segment(packet),
            IpProtocol::Udp => self.receive_datagram(packet),
            IpProtocol::Igmp => self.link.receive_query(packet),
            protocol if protocol == icmp::protocol(ip_header.source) => self.receive_icmp(packet),
            IpProtocol::Ipv6NoNxt => None,
            _ => (!is_heard).then(|| {
                let report = Report::unknown_protocol(ip_header.destination);
                icmp::send_error(&mut self.link, report, ip_header, &packet.payload);
            }),
        };
    }
}

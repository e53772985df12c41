//! UDP, which passt doesn't get. Debian 12's binds the guest's own source port on the host, shared, so one guest could
//! take the datagrams of another. Here each flow has a port that the host chose.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nabla_network::Port;
use nabla_network::job::Segment;
use rustix::event::epoll::{self, EventData, EventFlags};

use crate::frames::{self, DNS};
use crate::proxy::ready;
use crate::published::{Client, Published};

const MOST_FLOWS: usize = 4096;
/// As long as Linux remembers a UDP stream.
const IDLE: Duration = Duration::from_secs(120);
const IDLE_QUESTION: Duration = Duration::from_secs(10);
/// The most datagrams that one socket gives before the others get a turn.
const BATCH: usize = 64;

/// The guest's port, and its peer as the guest sees it. The guest's port is never 0, so in a key for epoll, small
/// numbers are free for the published ports.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key(u16, SocketAddrV4);

impl Key {
    fn pack(self) -> u64 {
        u64::from(self.0) << 48 | u64::from(self.1.ip().to_bits()) << 16 | u64::from(self.1.port())
    }

    fn unpack(bits: u64) -> Self {
        let [a, b, address @ .., c, d] = bits.to_be_bytes();
        Self(u16::from_be_bytes([a, b]), SocketAddrV4::new(address.into(), u16::from_be_bytes([c, d])))
    }
}

enum Peer {
    Called(UdpSocket),
    /// With the published port's place in the list.
    Calling(usize, Client),
}

/// Its descriptor is readable when a datagram waits.
pub struct Datagrams {
    segment: Segment,
    poller: OwnedFd,
    published: Vec<Published>,
    flows: HashMap<Key, (Peer, Instant)>,
    /// The gateway's port that stands for a client whose own address the guest couldn't answer.
    aliases: HashMap<(usize, SocketAddr), Key>,
    last_alias: u16,
}

impl AsFd for Datagrams {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl Datagrams {
    pub fn new(segment: Segment, ports: Vec<(Port, OwnedFd)>) -> io::Result<Self> {
        let (poller, mut published) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, Vec::new());
        for ((port, socket), place) in ports.into_iter().zip(0..) {
            epoll::add(&poller, &socket, EventData::new_u64(place), EventFlags::IN)?;
            published.push(Published::new(socket, port.address.is_ipv4(), port.guest)?);
        }
        Ok(Self { segment, poller, published, flows: HashMap::new(), aliases: HashMap::new(), last_alias: 0 })
    }

    pub fn has_flows(&self) -> bool {
        !self.flows.is_empty()
    }

    pub fn forget_idle(&mut self) {
        self.flows.retain(|key, (_, used)| used.elapsed() < if key.1.port() == DNS { IDLE_QUESTION } else { IDLE });
        self.aliases.retain(|_, key| self.flows.contains_key(key));
    }

    fn remember(&mut self, key: Key, peer: Peer) {
        if self.flows.len() >= MOST_FLOWS && !self.flows.contains_key(&key) {
            let mut times: Vec<_> = self.flows.values().map(|(_, used)| *used).collect();
            let oldest_kept = *times.select_nth_unstable(MOST_FLOWS / 8).1;
            self.flows.retain(|_, (_, used)| *used > oldest_kept);
            self.forget_idle();
        }
        self.flows.insert(key, (peer, Instant::now()));
    }

    /// Returns a frame for the guest if the datagram can't be sent.
    pub fn send(&mut self, port: u16, to: SocketAddrV4, payload: &[u8]) -> Option<Vec<u8>> {
        let key = Key(port, to);
        if port == 0 || !matches!(to.ip().octets(), [..224, ..]) {
            return None;
        }
        if !self.flows.contains_key(&key)
            && let Ok(socket) = self.call(key)
        {
            self.remember(key, Peer::Called(socket));
        }
        let is_sent = self.flows.get_mut(&key).is_some_and(|(peer, used)| {
            *used = Instant::now();
            match peer {
                Peer::Called(socket) => !socket.send(payload).is_err_and(|cause| cause.kind() != ErrorKind::WouldBlock),
                Peer::Calling(place, client) => {
                    self.published[*place].answer(*client, payload);
                    true
                }
            }
        });
        (!is_sent).then(|| frames::refuse_datagram(&self.segment, port, to))
    }

    fn call(&self, key @ Key(_, to): Key) -> io::Result<UdpSocket> {
        let target = match *to.ip() {
            address if frames::is_outside(&self.segment, address) => address.into(),
            address if address == self.segment.gateway && to.port() == DNS => self.segment.name_server,
            _ => return Err(ErrorKind::PermissionDenied.into()),
        };
        let any: IpAddr = if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect((target, to.port()))?;
        socket.set_nonblocking(true)?;
        epoll::add(&self.poller, &socket, EventData::new_u64(key.pack()), EventFlags::IN)?;
        Ok(socket)
    }

    /// Returns the frames for the guest.
    pub fn receive(&mut self, buffer: &mut [u8]) -> io::Result<Vec<Vec<u8>>> {
        let mut found = Vec::new();
        for bits in ready(&self.poller)? {
            for _ in 0..BATCH {
                let (Key(port, peer), result) = match Key::unpack(bits) {
                    Key(0, _) => {
                        let place = usize::try_from(bits).map_err(io::Error::other)?;
                        let Some((length, client)) = self.published[place].receive(buffer) else { break };
                        (self.admit(place, client), Ok(length))
                    }
                    key => {
                        let Some((Peer::Called(socket), used)) = self.flows.get_mut(&key) else { break };
                        *used = Instant::now();
                        (key, socket.recv(buffer))
                    }
                };
                match result {
                    Ok(length) => found.extend(frames::datagram(&self.segment, peer, port, &buffer[..length])),
                    Err(cause) if cause.kind() == ErrorKind::WouldBlock => break,
                    Err(_) => found.push(frames::refuse_datagram(&self.segment, port, peer)),
                }
            }
        }
        Ok(found)
    }

    fn admit(&mut self, place: usize, client: Client) -> Key {
        let (Segment { gateway, has_default_route, .. }, port) = (self.segment, self.published[place].guest_port);
        let key = match (client.address, self.aliases.get(&(place, client.address))) {
            (SocketAddr::V4(own), _) if has_default_route && frames::is_outside(&self.segment, *own.ip()) => {
                Key(port, own)
            }
            (_, Some(key)) => *key,
            (_, None) => loop {
                self.last_alias = self.last_alias.wrapping_add(1).max(1024);
                let key = Key(port, SocketAddrV4::new(gateway, self.last_alias));
                if !self.flows.contains_key(&key) {
                    break key;
                }
            },
        };
        self.remember(key, Peer::Calling(place, client));
        if *key.1.ip() == gateway {
            self.aliases.insert((place, client.address), key);
        }
        key
    }
}

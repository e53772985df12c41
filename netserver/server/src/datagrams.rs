//! UDP and ping. Each flow has a socket whose port the host chose, so no guest can take another's datagrams.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use libos_net::{NEVER, Time};
use net_job::DNS;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, SocketType, ipproto, recv, send};
use smoltcp::wire::IpProtocol;

use crate::guest::{Guest, HEADER, udp_header};
use crate::peer;
use crate::published::{Client, Published};
use crate::reach::{Reach, Refusal};
use crate::service::{MILLISECOND, SECOND};

const MOST_FLOWS: usize = 4096;
/// As long as Linux remembers a UDP stream.
const IDLE: Time = 120 * SECOND;
const IDLE_QUESTION: Time = 10 * SECOND;
const SWEEP: Time = 10 * SECOND;
/// The host may gain a flow's address, so the rules are asked again after this long.
const RECHECK_AFTER: Time = MILLISECOND;
/// The most datagrams that one socket gives before the others get a turn.
const BATCH: usize = 64;

/// The guest's port and its peer as the guest sees it, or a ping's identifier and an address with port 0. The address
/// is never 0.0.0.0, so in a key for epoll, small numbers are free for the published ports.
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

    fn is_ping(self) -> bool {
        self.1.port() == 0
    }

    fn refuse(self, guest: &mut Guest, refusal: Refusal) {
        let Self(port, to) = self;
        if self.is_ping() {
            let [a, b] = port.to_be_bytes();
            guest.refuse(IpProtocol::Icmp, *to.ip(), [8, 0, 0, 0, a, b, 0, 0], refusal);
        } else {
            guest.refuse(IpProtocol::Udp, *to.ip(), udp_header(port, to.port(), 0), refusal);
        }
    }
}

enum Peer {
    /// With when it was last allowed.
    Outgoing(OwnedFd, Time),
    /// With the published port's place in the list.
    Incoming(usize, Client),
}

/// Its descriptor is readable when a datagram waits.
pub struct Datagrams {
    reach: Reach,
    poller: OwnedFd,
    published: Vec<Published>,
    /// Each with when it was last used.
    flows: HashMap<Key, (Peer, Time)>,
    /// The gateway's port that stands for a client whose own address the guest couldn't answer.
    aliases: HashMap<(usize, SocketAddr), Key>,
    swept: Time,
}

impl AsFd for Datagrams {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl Datagrams {
    pub fn new(ports: Vec<(OwnedFd, u16)>, reach: Reach) -> io::Result<Self> {
        let (poller, mut published) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, Vec::new());
        for ((socket, guest_port), place) in ports.into_iter().zip(0..) {
            epoll::add(&poller, &socket, EventData::new_u64(place), EventFlags::IN)?;
            published.push(Published::new(socket, guest_port)?);
        }
        Ok(Self { reach, poller, published, flows: HashMap::new(), aliases: HashMap::new(), swept: 0 })
    }

    /// Returns when it is next due.
    pub fn forget_idle(&mut self, now: Time) -> Time {
        if now - self.swept >= SWEEP {
            self.retain(|key, used| now - used < if key.1.port() == DNS { IDLE_QUESTION } else { IDLE });
            self.swept = now;
        }
        if self.flows.is_empty() { NEVER } else { self.swept + SWEEP }
    }

    fn retain(&mut self, keeps: impl Fn(Key, Time) -> bool) {
        self.flows.retain(|key, (_, used)| keeps(*key, *used));
        self.aliases.retain(|_, key| self.flows.contains_key(key));
    }

    fn remember(&mut self, key: Key, peer: Peer, now: Time) {
        if self.flows.len() >= MOST_FLOWS && !self.flows.contains_key(&key) {
            let mut times: Vec<_> = self.flows.values().map(|(_, used)| *used).collect();
            let oldest_kept = *times.select_nth_unstable(MOST_FLOWS / 8).1;
            self.retain(|_, used| used > oldest_kept);
        }
        self.flows.insert(key, (peer, now));
    }

    pub fn send(&mut self, guest: &mut Guest, port: u16, to: SocketAddrV4, payload: &[u8], now: Time) {
        if to.port() != 0 {
            self.pass(guest, Key(port, to), payload, now);
        }
    }

    /// The host puts an identifier of its own in `message`.
    pub fn ping(&mut self, guest: &mut Guest, identifier: u16, to: Ipv4Addr, message: &[u8], now: Time) {
        self.pass(guest, Key(identifier, SocketAddrV4::new(to, 0)), message, now);
    }

    fn pass(&mut self, guest: &mut Guest, key: Key, payload: &[u8], now: Time) {
        let mut attempt = || {
            if !self.flows.contains_key(&key) {
                self.remember(key, Peer::Outgoing(self.call(key)?, now), now);
            }
            let (peer, used) = self.flows.get_mut(&key).expect("it was just made");
            *used = now;
            match peer {
                Peer::Incoming(place, client) => self.published[*place].answer(*client, payload),
                Peer::Outgoing(socket, allowed) => {
                    if now - *allowed > RECHECK_AFTER {
                        (self.reach)(key.1)?;
                        *allowed = now;
                    }
                    match send(socket, payload, SendFlags::empty()) {
                        Ok(_) | Err(Errno::AGAIN | Errno::NOBUFS | Errno::MSGSIZE) => {}
                        Err(errno) => return Err(errno.into()),
                    }
                }
            }
            Ok(())
        };
        attempt().unwrap_or_else(|refusal| key.refuse(guest, refusal));
    }

    fn call(&self, key: Key) -> Result<OwnedFd, Refusal> {
        let socket = peer::open((self.reach)(key.1)?, SocketType::DGRAM, key.is_ping().then_some(ipproto::ICMP))?;
        epoll::add(&self.poller, &socket, EventData::new_u64(key.pack()), EventFlags::IN)?;
        Ok(socket)
    }

    pub fn receive(&mut self, guest: &mut Guest, buffer: &mut [u8], now: Time) -> io::Result<()> {
        let mut events = Vec::with_capacity(BATCH);
        epoll::wait(&self.poller, spare_capacity(&mut events), Some(&Timespec::default()))?;
        for key in events.iter().map(|event| Key::unpack({ event.data }.u64())) {
            for _ in 0..BATCH {
                let (key @ Key(port, from), result) = if key.1.ip().is_unspecified() {
                    let place = usize::from(key.1.port());
                    let Some((length, client)) = self.published[place].receive(buffer) else { break };
                    (self.admit(guest, place, client, now), Ok(length))
                } else {
                    let Some((Peer::Outgoing(socket, _), used)) = self.flows.get_mut(&key) else { break };
                    *used = now;
                    (key, recv(socket, &mut *buffer, RecvFlags::empty()).map(|(length, _)| length))
                };
                let to = SocketAddrV4::new(guest.segment.guest, port);
                match result {
                    Ok(length) if !key.is_ping() => guest.send_datagram(from, to, &buffer[..length]),
                    Ok(length @ HEADER..) => guest.send_echo_reply(*from.ip(), port, &buffer[6..length]),
                    // The host has learnt that the path is narrow, and will send fragments.
                    Ok(_) | Err(Errno::MSGSIZE) => {}
                    Err(Errno::AGAIN) => break,
                    Err(errno) => key.refuse(guest, errno.into()),
                }
            }
        }
        Ok(())
    }

    fn admit(&mut self, guest: &mut Guest, place: usize, client: Client, now: Time) -> Key {
        let port = self.published[place].guest_port;
        let own = guest.visible_address(client.address).filter(|own| own.port() != 0);
        let known = own.map(|own| Key(port, own)).or_else(|| self.aliases.get(&(place, client.address)).copied());
        let key = known.unwrap_or_else(|| {
            loop {
                let key = Key(port, guest.next_alias());
                if !self.flows.contains_key(&key) {
                    break key;
                }
            }
        });
        self.remember(key, Peer::Incoming(place, client), now);
        if own.is_none() {
            self.aliases.insert((place, client.address), key);
        }
        key
    }
}

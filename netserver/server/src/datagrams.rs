//! UDP and ping. Each flow has a socket whose port the host chose, so no guest can take another's datagrams.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;

use libos_net::{Ends, IpHeader, NEVER, Time, echo_types};
use net_job::DNS;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, SocketType, ipproto, recv, send};
use smoltcp::wire::IpProtocol;

use crate::journal::{Entry, Kind, Records};
use crate::peer;
use crate::pod::Pod;
use crate::poller::{Poller, Token};
use crate::published::{Client, Published};
use crate::reach::{Reach, Refusal};
use crate::timers::{MILLISECOND, SECOND};

const MOST_FLOWS: usize = 4096;
/// As long as Linux remembers a UDP stream.
const IDLE: Time = 120 * SECOND;
const IDLE_QUESTION: Time = 10 * SECOND;
const SWEEP: Time = 10 * SECOND;
/// The host may gain a flow's address, so the rules are asked again after this long.
const RECHECK_AFTER: Time = MILLISECOND;
/// The most datagrams that one socket gives before the others get a turn.
const BATCH: usize = 64;

enum Peer {
    /// With when it was last allowed.
    Outgoing(Entry, OwnedFd, Option<Time>),
    /// With the published port's place in the list. A new worker learns of it from the client's next datagram.
    Incoming(usize, Client),
}

pub struct Context<'a> {
    pub pod: &'a mut Pod,
    pub reach: &'a mut Reach,
    pub records: &'a mut Records,
    pub now: Time,
}

/// A flow's ends are its peer as the guest sees it, and the guest. A ping's have port 0, and its identifier.
pub struct Datagrams {
    poller: Poller,
    published: HashMap<usize, Published>,
    /// Each with when it was last used.
    flows: HashMap<Ends, (Peer, Time)>,
    by_record: HashMap<usize, Ends>,
    /// For the clients whose own address the guest couldn't answer.
    aliases: HashMap<(usize, SocketAddr), Ends>,
    swept: Time,
}

fn protocol(ends: &Ends) -> IpProtocol {
    match ends.local {
        to if to.port() != 0 => IpProtocol::Udp,
        SocketAddr::V4(_) => IpProtocol::Icmp,
        SocketAddr::V6(_) => IpProtocol::Icmpv6,
    }
}

fn refuse(pod: &mut Pod, guest: usize, ends: &Ends, refusal: Refusal) {
    let ([a, b], [c, d]) = (ends.remote.port().to_be_bytes(), ends.local.port().to_be_bytes());
    let [request, _] = echo_types(ends.local.ip());
    let head =
        if protocol(ends) == IpProtocol::Udp { [a, b, c, d, 0, 8, 0, 0] } else { [request, 0, 0, 0, a, b, 0, 0] };
    let (report, about) =
        (refusal.report(&pod.segment, ends), IpHeader::new(ends.remote.ip(), ends.local.ip(), protocol(ends)));
    pod.router(guest, ends).into_iter().for_each(|router| router.report(report, &about, &head));
}

impl Datagrams {
    pub fn new(ports: Vec<(OwnedFd, u16)>, poller: &Poller, now: Time) -> io::Result<Self> {
        let (published, flows, by_record, aliases) = Default::default();
        let mut datagrams = Self { poller: poller.clone(), published, flows, by_record, aliases, swept: now };
        for (place, (socket, guest_port)) in ports.into_iter().enumerate() {
            datagrams.publish(place, socket.into(), guest_port)?;
        }
        Ok(datagrams)
    }

    pub fn publish(&mut self, place: usize, socket: Rc<OwnedFd>, guest_port: u16) -> Result<(), Errno> {
        self.poller.watch(&socket, Token::Published, place)?;
        self.published.insert(place, Published::new(socket, guest_port)?);
        Ok(())
    }

    /// For a port that a guest has claimed. Its clients have their own addresses, and so no flows.
    pub fn withdraw(&mut self, place: usize) {
        self.published.remove(&place);
    }

    /// The same.
    pub fn send_from(&self, place: usize, ends: Ends, payload: &[u8]) {
        self.published.get(&place).inspect(|port| port.answer(port.client(ends), payload));
    }

    pub fn len(&self) -> usize {
        self.flows.len()
    }

    /// Takes a flow's record and socket, whether they are new or an earlier worker's.
    pub fn add(&mut self, entry: Entry, socket: OwnedFd, cx: &mut Context) {
        if self.poller.watch(&socket, Token::Flow, entry.place).is_err() {
            return cx.records.release(entry);
        }
        self.by_record.insert(entry.place, entry.ends());
        self.remember(entry.ends(), Peer::Outgoing(entry, socket, None), cx);
    }

    /// Returns when it is next due.
    pub fn forget_idle(&mut self, records: &mut Records, now: Time) -> Time {
        if now - self.swept >= SWEEP {
            self.retain(records, |ends, used| now - used < if ends.local.port() == DNS { IDLE_QUESTION } else { IDLE });
            self.swept = now;
        }
        if self.flows.is_empty() { NEVER } else { self.swept + SWEEP }
    }

    /// Also frees the published ports.
    pub fn close(&mut self, records: &mut Records) {
        self.retain(records, |_, _| false);
        self.published.drain().for_each(|(_, it)| self.poller.forget(it.socket));
    }

    fn retain(&mut self, records: &mut Records, keeps: impl Fn(&Ends, Time) -> bool) {
        let old: Vec<_> = self.flows.extract_if(|ends, (_, used)| !keeps(ends, *used)).collect();
        old.into_iter().for_each(|(_, (peer, _))| self.release(peer, records));
        self.aliases.retain(|_, ends| self.flows.contains_key(ends));
    }

    fn release(&mut self, peer: Peer, records: &mut Records) {
        if let Peer::Outgoing(entry, _socket, _) = peer {
            self.by_record.remove(&entry.place);
            records.release(entry);
        }
    }

    fn remember(&mut self, ends: Ends, peer: Peer, cx: &mut Context) {
        if self.flows.len() >= MOST_FLOWS && !self.flows.contains_key(&ends) {
            let mut times: Vec<_> = self.flows.values().map(|(_, used)| *used).collect();
            let oldest_kept = *times.select_nth_unstable(MOST_FLOWS / 8).1;
            self.retain(cx.records, |_, used| used > oldest_kept);
        }
        if let Some((old, _)) = self.flows.insert(ends, (peer, cx.now)) {
            self.release(old, cx.records);
        }
    }

    /// A ping's `payload` is its whole message, in which the host puts an identifier of its own.
    pub fn send(&mut self, ends: Ends, guest: usize, payload: &[u8], cx: &mut Context) {
        self.pass(ends, guest, payload, cx).unwrap_or_else(|refusal| refuse(cx.pod, guest, &ends, refusal));
    }

    fn pass(&mut self, ends: Ends, guest: usize, payload: &[u8], cx: &mut Context) -> Result<(), Refusal> {
        if !self.flows.contains_key(&ends) {
            let ping = [(IpProtocol::Icmp, ipproto::ICMP), (IpProtocol::Icmpv6, ipproto::ICMPV6)];
            let ping = ping.into_iter().find(|(it, _)| *it == protocol(&ends)).map(|(_, it)| it);
            let socket = peer::open(cx.reach.decide(ends.local, protocol(&ends), cx.now)?, SocketType::DGRAM, ping)?;
            let entry = cx.records.take(ends, 0).ok_or(Refusal::Closed)?;
            entry.sockets[0].set(socket.as_raw_fd());
            entry.publish(Kind::Flow);
            self.add(entry, socket, cx);
            if let Some((Peer::Outgoing(_, _, allowed), _)) = self.flows.get_mut(&ends) {
                *allowed = Some(cx.now);
            }
        }
        let (peer, used) = self.flows.get_mut(&ends).ok_or(Refusal::Closed)?;
        *used = cx.now;
        match peer {
            Peer::Incoming(place, client) => self.published[&*place].answer(*client, payload),
            Peer::Outgoing(entry, socket, allowed) => {
                entry.guest.set(guest.try_into().unwrap_or(0));
                if allowed.is_none_or(|allowed| cx.now - allowed > RECHECK_AFTER) {
                    cx.reach.decide(ends.local, protocol(&ends), cx.now)?;
                    *allowed = Some(cx.now);
                }
                match send(socket, payload, SendFlags::empty()) {
                    Ok(_) | Err(Errno::AGAIN | Errno::NOBUFS | Errno::MSGSIZE) => {}
                    Err(errno) => return Err(errno.into()),
                }
            }
        }
        Ok(())
    }

    /// Takes what has come to the flow whose record has this place.
    pub fn receive(&mut self, place: usize, buffer: &mut [u8], cx: &mut Context) {
        let Some(ends) = self.by_record.get(&place) else { return };
        let Some((Peer::Outgoing(entry, socket, _), used)) = self.flows.get_mut(ends) else { return };
        let (guest, is_ping) = (entry.guest.get().into(), protocol(ends) != IpProtocol::Udp);
        *used = cx.now;
        for _ in 0..BATCH {
            match (recv(&*socket, &mut *buffer, RecvFlags::empty()), cx.pod.router(guest, ends)) {
                (Ok((length, _)), Some(router)) if !is_ping => router.send_datagram(ends, &buffer[..length]),
                (Ok((length @ 8.., _)), Some(router)) => router.send_echo_reply(ends, &buffer[6..length]),
                // The host has learnt that the path is narrow, and will send fragments.
                (Ok(_) | Err(Errno::MSGSIZE), _) => {}
                (Err(Errno::AGAIN), _) => break,
                (Err(errno), _) => refuse(cx.pod, guest, ends, errno.into()),
            }
        }
    }

    /// Takes what has come to a published port.
    pub fn receive_published(&mut self, place: usize, buffer: &mut [u8], cx: &mut Context) {
        for _ in 0..BATCH {
            let Some((length, client)) = self.published.get(&place).and_then(|it| it.receive(buffer)) else { break };
            let is_own = cx.pod.namespace.is_some();
            let ends = if is_own { self.published[&place].ends(client) } else { self.admit(place, client, cx) };
            cx.pod.offer(&ends).into_iter().for_each(|router| router.send_datagram(&ends, &buffer[..length]));
        }
    }

    fn admit(&mut self, place: usize, client: Client, cx: &mut Context) -> Ends {
        let remote = (cx.pod.segment.guest, self.published[&place].guest_port).into();
        let own = cx.reach.visible_address(client.address);
        let known =
            own.map(|local| Ends { local, remote }).or_else(|| self.aliases.get(&(place, client.address)).copied());
        let ends = known.unwrap_or_else(|| {
            loop {
                let ends = Ends { local: cx.pod.next_alias(cx.pod.segment.gateway.into()), remote };
                if !self.flows.contains_key(&ends) {
                    break ends;
                }
            }
        });
        self.remember(ends, Peer::Incoming(place, client), cx);
        if own.is_none() {
            self.aliases.insert((place, client.address), ends);
        }
        ends
    }
}

//! A server inside the test, whose guests are sockets and whose clock is a number. Every address that is open leads to the
//! test's own sockets on the loopback.

mod hostile;
mod losses;
mod network;

use std::io::{PipeWriter, pipe};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{IntoRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::rc::Rc;

use libos_net::{LONGEST_FRAME, Time};
use net_job::{Access, Guest, Job, Names, Network, Segment, Way};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpProtocol, Ipv4Packet, Ipv4Repr};

use crate::budget::Budget;
use crate::directory::Directory;
use crate::gateway::Host;
use crate::inheritance::Inheritance;
use crate::journal::Journal;
use crate::pod::GATEWAY_MAC;
use crate::poller::Poller;
use crate::reach::Place;
use crate::server::Server;

pub const SEGMENT: Segment = Segment {
    mac: [2; 6],
    mtu: 1500,
    offloads: false,
    guest: Ipv4Addr::new(10, 0, 2, 15),
    prefix: 24,
    gateway: Ipv4Addr::new(10, 0, 2, 2),
    ipv6: Some(Ipv6Addr::new(0xfd6e, 0, 0, 0, 0, 0, 0, 0)),
    has_default_route: true,
};
const OPEN: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const ETHERNET: usize = 14;

/// A guest's end of its link. The guest ends when `life` is closed.
struct Wire {
    socket: UnixDatagram,
    life: Option<PipeWriter>,
}

impl Wire {
    fn take(&self) -> Vec<Vec<u8>> {
        let mut buffer = vec![0; LONGEST_FRAME];
        std::iter::from_fn(|| self.socket.recv(&mut buffer).ok().map(|length| buffer[..length].to_vec())).collect()
    }
}

struct Bench {
    server: Server,
    network: Option<Network>,
    listener: TcpListener,
    peers: Vec<TcpStream>,
    _datagrams: UdpSocket,
    now: Time,
}

fn frame(src_addr: Ipv4Addr, dst_addr: Ipv4Addr, next_header: IpProtocol, payload: &[u8]) -> Vec<u8> {
    let mut frame = [&GATEWAY_MAC[..], &SEGMENT.mac, &[8, 0], &[0; 20], payload].concat();
    let header = Ipv4Repr { src_addr, dst_addr, next_header, payload_len: payload.len(), hop_limit: 64 };
    header.emit(&mut Ipv4Packet::new_unchecked(&mut frame[ETHERNET..]), &ChecksumCapabilities::default());
    frame
}

fn datagram(from: Ipv4Addr, to: Ipv4Addr, port: u16, payload: &[u8]) -> Vec<u8> {
    let header = [68, port, u16::try_from(8 + payload.len()).unwrap(), 0].map(u16::to_be_bytes);
    frame(from, to, IpProtocol::Udp, &[header.as_flattened(), payload].concat())
}

fn worker(journal: Journal, network: Option<Network>, outside: SocketAddr, crash: Option<i32>, now: Time) -> Server {
    let locate =
        Rc::new(move |to: SocketAddr| Ok(if to.ip() == OPEN { Place::Outside(outside) } else { Place::Forbidden }));
    let host =
        Host { poller: Poller::new().unwrap(), locate, budget: Budget::new(usize::MAX, false), dies_with_guest: false };
    Server::recover((journal, host, Directory::new(network)), (None, 0), crash, &mut Inheritance::new(&[]), now)
        .unwrap()
}

impl Bench {
    fn new(network: Option<Network>) -> Self {
        let (listener, datagrams) = loop {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            if let Ok(datagrams) = UdpSocket::bind(listener.local_addr().unwrap()) {
                break (listener, datagrams);
            }
        };
        listener.set_nonblocking(true).unwrap();
        let server = worker(Journal::new(3).unwrap(), network.clone(), listener.local_addr().unwrap(), None, 0);
        Self { server, network, listener, peers: Vec::new(), _datagrams: datagrams, now: 0 }
    }

    /// Its questions are forwarded nowhere.
    fn add(&mut self, segment: Segment, name: &str, allowed_out: &[&str]) -> Wire {
        let ((socket, frames), (pidfd, life)) = (UnixDatagram::pair().unwrap(), pipe().unwrap());
        [&socket, &frames].into_iter().for_each(|it| it.set_nonblocking(true).unwrap());
        let frames = [frames, socket.try_clone().unwrap()].map(IntoRawFd::into_raw_fd);
        let guest = Guest { id: name.into(), token: 0, pidfd: OwnedFd::from(pidfd).into_raw_fd(), frames };
        let access =
            Access { allowed_out: allowed_out.iter().map(|it| it.parse().unwrap()).collect(), ..Access::default() };
        let names = Names { instance: name.into(), aliases: vec!["all".into()] };
        let job = Job {
            segment,
            way: Way::Gateway,
            access,
            names,
            listeners: Vec::new(),
            log: None,
            guests: vec![Some(guest)],
        };
        let area = self.server.journal.vacancy().unwrap();
        self.server.journal.enter(area, &job).unwrap();
        self.server.start(area, &mut Inheritance::new(&[]), self.now).unwrap();
        Wire { socket, life: Some(life) }
    }

    /// False once the server would end.
    fn turn(&mut self) -> bool {
        let poller = self.server.host.poller.clone();
        poller.wait(&mut Vec::new(), 0).unwrap().for_each(|happening| self.server.notice(happening, self.now));
        let is_needed = self.server.work(self.now).is_some();
        while let Ok((peer, _)) = self.listener.accept() {
            peer.set_nonblocking(true).unwrap();
            self.peers.push(peer);
        }
        is_needed
    }

    /// As after a kill or a crash, the old worker closes nothing.
    fn replace_worker(&mut self, crash: Option<i32>) {
        let new =
            worker(self.server.journal, self.network.clone(), self.listener.local_addr().unwrap(), crash, self.now);
        let old = std::mem::replace(&mut self.server, new);
        // SAFETY: its owner is forgotten.
        unsafe { libc::close(old.host.poller.number()) };
        std::mem::forget(old);
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        self.server.switch.gateways.clear();
        (0..self.server.journal.areas.len()).for_each(|area| self.server.journal.leave(area));
    }
}

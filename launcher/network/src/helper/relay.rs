//! Moves frames between the guest's socket, passt and the host's UDP sockets.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nabla_network::Port;
use nabla_network::job::Segment;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, read, retry_on_intr, write};
use rustix::net::sockopt::set_socket_send_buffer_size;

use crate::datagrams::Datagrams;
use crate::frames::{self, Fate};
use crate::passt::Passt;
use crate::proxy::Proxy;
use crate::{Outcome, say};

/// For the frames that a busy guest hasn't taken.
const MOST_WAITING_BYTES: usize = 16 << 20;
const BATCH: usize = 256;
const SWEEP: Duration = Duration::from_secs(10);
/// After passt has failed to start, the guest's TCP is dropped for this long.
const PAUSE: Duration = Duration::from_secs(60);

pub struct Relay {
    segment: Segment,
    guest: OwnedFd,
    waiting: VecDeque<Vec<u8>>,
    waiting_bytes: usize,
    /// Started by the first frame for it, unless it has ports.
    passt: Option<Passt>,
    passt_ports: Vec<(SocketAddr, u16)>,
    passt_failed: Option<Instant>,
    datagrams: Datagrams,
    proxy: Proxy,
    buffer: Vec<u8>,
}

impl Relay {
    pub fn new(
        segment: Segment,
        guest: OwnedFd,
        tcp: Vec<(Port, OwnedFd)>,
        udp: Vec<(Port, OwnedFd)>,
    ) -> Outcome<Self> {
        set_socket_send_buffer_size(&guest, 1 << 20)?;
        let (passt_ports, proxy) = share_ports(&segment, tcp)?;
        let passt = (!passt_ports.is_empty()).then(|| Passt::start(&segment, &passt_ports)).transpose()?;
        Ok(Self {
            segment,
            guest,
            waiting: VecDeque::new(),
            waiting_bytes: 0,
            passt,
            passt_ports,
            passt_failed: None,
            datagrams: Datagrams::new(segment, udp)?,
            proxy,
            buffer: vec![0; 1 << 17],
        })
    }

    /// Returns when the guest has ended.
    pub fn run(mut self) -> Outcome<()> {
        let mut swept = Instant::now();
        loop {
            let [ended, guest, passt, datagrams, clients] = self.wait()?;
            if guest || ended {
                self.read_guest(if ended { usize::MAX } else { BATCH });
            }
            if ended {
                drop(self.datagrams);
                self.passt.into_iter().for_each(Passt::finish);
                self.proxy.finish();
                return Ok(());
            }
            self.serve_passt(passt);
            if datagrams {
                self.datagrams.receive(&mut self.buffer)?.into_iter().for_each(|frame| self.queue(frame));
            }
            if clients {
                self.proxy.accept()?;
            }
            self.write_guest();
            if swept.elapsed() >= SWEEP {
                self.datagrams.forget_idle();
                swept = Instant::now();
            }
        }
    }

    /// Says which are readable, in the order that `run` names them.
    fn wait(&self) -> Outcome<[bool; 5]> {
        fn watch(descriptor: BorrowedFd<'_>, reading: bool, writing: bool) -> PollFd<'_> {
            let flag = |on, flag| if on { flag } else { PollFlags::empty() };
            PollFd::from_borrowed_fd(descriptor, flag(reading, PollFlags::IN) | flag(writing, PollFlags::OUT))
        }
        let (end, passt) = (rustix::stdio::stdin(), self.passt.as_ref());
        let mut watched = [
            watch(end, true, false),
            watch(self.guest.as_fd(), !passt.is_some_and(Passt::is_full), !self.waiting.is_empty()),
            passt.map_or(watch(end, false, false), |passt| watch(passt.as_fd(), true, passt.has_writes())),
            watch(self.datagrams.as_fd(), true, false),
            watch(self.proxy.as_fd(), true, false),
        ];
        let limit = self.datagrams.has_flows().then(|| Timespec::try_from(SWEEP)).transpose()?;
        retry_on_intr(|| poll(&mut watched, limit.as_ref()))?;
        Ok(watched.map(|it| !(it.revents() - PollFlags::OUT).is_empty()))
    }

    fn read_guest(&mut self, most: usize) {
        let mut buffer = std::mem::take(&mut self.buffer);
        for _ in 0..most {
            let Ok(length) = read(&self.guest, &mut buffer[..]) else { break };
            match frames::from_guest(&self.segment, &mut buffer[..length]) {
                None => {}
                Some(Fate::Answer(frame)) => self.queue(frame),
                Some(Fate::Datagram(port, to, payload)) => {
                    self.datagrams.send(port, to, payload).into_iter().for_each(|frame| self.queue(frame));
                }
                Some(Fate::ToPasst(frame)) => {
                    self.start_passt();
                    self.passt.iter_mut().for_each(|passt| passt.send(frame));
                    frames::end_of_handshake(&self.segment, frame).into_iter().for_each(|frame| self.queue(frame));
                }
            }
        }
        self.buffer = buffer;
    }

    fn start_passt(&mut self) {
        if self.passt.is_none() && self.passt_failed.is_none_or(|time| time.elapsed() > PAUSE) {
            self.passt = Passt::start(&self.segment, &self.passt_ports).map_err(say).ok();
            self.passt_failed = self.passt.is_none().then(Instant::now);
        }
    }

    fn serve_passt(&mut self, is_readable: bool) {
        let Some(mut passt) = self.passt.take() else { return };
        let take = |mut frame: Vec<u8>| {
            if frames::from_passt(&self.segment, &mut frame) {
                self.queue(frame);
            }
        };
        if passt.flush().and_then(|()| if is_readable { passt.receive(take) } else { Ok(()) }).is_ok() {
            self.passt = Some(passt);
        } else {
            say("passt has ended, and the guest's TCP connections with it; starting it again");
            passt.finish();
            self.start_passt();
        }
    }

    fn queue(&mut self, frame: Vec<u8>) {
        if self.waiting_bytes < MOST_WAITING_BYTES {
            self.waiting_bytes += frame.len();
            self.waiting.push_back(frame);
        }
    }

    fn write_guest(&mut self) {
        while let Some(frame) = self.waiting.front()
            && write(&self.guest, frame) != Err(Errno::AGAIN)
        {
            self.waiting_bytes -= frame.len();
            self.waiting.pop_front();
        }
    }
}

/// passt binds its ports itself, and shows the guest each client's address. It can't have a privileged port or pass
/// IPv6 to IPv4, so the proxy keeps those, and takes their clients to a port of passt's on the loopback.
fn share_ports(segment: &Segment, ports: Vec<(Port, OwnedFd)>) -> Outcome<(Vec<(SocketAddr, u16)>, Proxy)> {
    let setting = fs::read_to_string("/proc/sys/net/ipv4/ip_unprivileged_port_start").unwrap_or_default();
    let first_unprivileged = setting.trim().parse().unwrap_or(1024);
    let (mut for_passt, mut for_proxy) = (Vec::new(), Vec::new());
    // It has one guest's port for each of the host's, whatever the address.
    let mut guest_port_of = HashMap::new();
    // For each of the guest's ports, where passt takes the host's own clients. And the sockets that keep its ports free.
    let (mut inner, mut reserved) = (HashMap::new(), Vec::new());
    for (port, socket) in ports {
        if segment.has_default_route
            && port.address.is_ipv4()
            && port.host >= first_unprivileged
            && *guest_port_of.entry(port.host).or_insert(port.guest) == port.guest
        {
            for_passt.push((port.on_host(), port.guest));
            // Closing it isn't enough, since the launcher still has it open.
            rustix::net::shutdown(&socket, rustix::net::Shutdown::Read)?;
            if port.address.is_unspecified() {
                inner.insert(port.guest, SocketAddr::from((Ipv4Addr::LOCALHOST, port.host)));
            }
            continue;
        }
        if let Entry::Vacant(entry) = inner.entry(port.guest) {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            for_passt.push((*entry.insert(listener.local_addr()?), port.guest));
            reserved.push(listener);
        }
        for_proxy.push((socket, inner[&port.guest]));
    }
    Ok((for_passt, Proxy::new(for_proxy)?))
}

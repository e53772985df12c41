//! A TCP server's network stack for a guest: smoltcp on a Solo5 device, with a backlog. It answers ARP and ping too.
//!
//! The caller's loop is: [`receive`](Server::receive), [`accept`](Server::accept), read and write its connections,
//! [`transmit`](Server::transmit), and sleep until [`deadline`](Server::deadline) or the next frame.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod config;
mod device;

use alloc::collections::VecDeque;
use alloc::vec;
use alloc::vec::Vec;
use core::time::Duration;

use smoltcp::iface::{self, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::phy::TxToken;
use smoltcp::socket::tcp::{CongestionControl, Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetFrame, EthernetProtocol, EthernetRepr, IpEndpoint,
    IpProtocol, Ipv4Packet, TcpPacket,
};
use solo5::Net;

pub use config::Config;
use device::Device;

/// A flood of frames must leave time for the rest of the guest.
const FRAMES_PER_TURN: usize = 256;
/// For a handshake, and for the peer's answer to a close.
const SHORT_TIMEOUT: Duration = Duration::from_secs(10);
/// An idle peer is probed this often, and given up after three times as long without an answer.
const KEEP_ALIVE: Duration = Duration::from_secs(60);

/// An accepted connection. It takes up its place until it is given to [`Server::close`] or [`Server::abort`].
#[derive(Debug)]
pub struct Connection(SocketHandle);

pub struct Server {
    config: Config,
    device: Device,
    interface: Interface,
    sockets: SocketSet<'static>,
    socket_count: usize,
    /// In their handshakes, or waiting to be accepted.
    backlog: VecDeque<SocketHandle>,
    closing: Vec<SocketHandle>,
}

impl Server {
    pub fn new(net: Net, config: Config) -> Self {
        let mac = EthernetAddress(net.mac());
        let mut device = Device::new(net);
        let mut settings = iface::Config::new(mac.into());
        settings.random_seed = solo5::random();
        let mut interface = Interface::new(settings, &mut device, now());
        interface.update_ip_addrs(|addresses| addresses.extend([config.address.into()]));
        if let Some(gateway) = config.gateway {
            interface.routes_mut().add_default_ipv4_route(gateway).expect("an empty table has room for a route");
        }
        announce(&mut device, mac, &config);
        let sockets = SocketSet::new(Vec::new());
        Self { config, device, interface, sockets, socket_count: 0, backlog: VecDeque::new(), closing: Vec::new() }
    }

    /// Takes in the frames that have arrived. It fails when the device has, as when its tap is deleted.
    pub fn receive(&mut self) -> solo5::Result<()> {
        let now = now();
        for _ in 0..FRAMES_PER_TURN {
            let Some(frame) = self.device.fetch()? else { break };
            let caller = connection_request(frame, &self.config);
            // A request that finds no socket would be refused. One that is dropped is sent again.
            if caller.is_none_or(|caller| self.make_socket_for(caller)) {
                self.interface.poll_ingress_single(now, &mut self.device, &mut self.sockets);
            }
        }
        Ok(())
    }

    /// Sends all that can be sent.
    pub fn transmit(&mut self) {
        // A peer that is still sending must be able to finish, or it may never read why it was closed.
        for &handle in &self.closing {
            let socket = self.sockets.get_mut::<Socket>(handle);
            while socket.recv(|bytes| (bytes.len(), !bytes.is_empty())) == Ok(true) {}
        }
        let now = now();
        while self.interface.poll_egress(now, &mut self.device, &mut self.sockets) != PollResult::None {}
        self.free_dead_sockets();
    }

    /// When [`transmit`](Self::transmit) is due though no frame arrives, on the monotonic clock.
    pub fn deadline(&mut self) -> Option<Duration> {
        let deadline = self.interface.poll_at(now(), &self.sockets)?;
        Some(Duration::from_micros(deadline.total_micros().try_into().unwrap_or(0)))
    }

    pub fn accept(&mut self) -> Option<Connection> {
        let position = self.backlog.iter().position(|&handle| self.sockets.get::<Socket>(handle).may_send())?;
        let connection = Connection(self.backlog.remove(position)?);
        self.socket(&connection).set_timeout(Some((3 * KEEP_ALIVE).into()));
        Some(connection)
    }

    /// Shows `take` the bytes that have arrived, or the first of them; it returns how many it took, as does this.
    pub fn read(&mut self, connection: &Connection, take: impl FnOnce(&[u8]) -> usize) -> usize {
        let taken = self.socket(connection).recv(|bytes| {
            let count = take(bytes);
            (count, count)
        });
        taken.unwrap_or(0)
    }

    /// Queues as many of the bytes as there is room for, and returns that number.
    pub fn write(&mut self, connection: &Connection, bytes: &[u8]) -> usize {
        self.socket(connection).send_slice(bytes).unwrap_or(0)
    }

    pub fn has_unread(&self, connection: &Connection) -> bool {
        self.sockets.get::<Socket>(connection.0).can_recv()
    }

    /// False once the peer has finished sending and all of it has been read.
    pub fn may_read(&self, connection: &Connection) -> bool {
        self.sockets.get::<Socket>(connection.0).may_recv()
    }

    /// False once the connection has been reset or has timed out.
    pub fn may_write(&self, connection: &Connection) -> bool {
        self.sockets.get::<Socket>(connection.0).may_send()
    }

    /// Ends the connection after what has been written.
    pub fn close(&mut self, connection: Connection) {
        let socket = self.socket(&connection);
        socket.close();
        socket.set_keep_alive(None);
        // The time counts from the peer's last segment, which may be a whole probe interval old.
        socket.set_timeout(Some((KEEP_ALIVE + SHORT_TIMEOUT).into()));
        self.closing.push(connection.0);
    }

    /// Resets the connection.
    pub fn abort(&mut self, connection: Connection) {
        self.socket(&connection).abort();
        self.closing.push(connection.0);
    }

    fn socket(&mut self, connection: &Connection) -> &mut Socket<'static> {
        self.sockets.get_mut(connection.0)
    }

    /// smoltcp has no backlog: a listening socket becomes the connection. So each is made as its request arrives.
    fn make_socket_for(&mut self, caller: IpEndpoint) -> bool {
        let is_full = self.socket_count >= self.config.max_connections;
        let is_callers = |socket: &Socket| socket.remote_endpoint() == Some(caller);
        let spent = self.closing.extract_if(.., |handle| {
            let socket = self.sockets.get::<Socket>(*handle);
            socket.state() == State::TimeWait && (is_full || is_callers(socket))
        });
        for handle in spent.collect::<Vec<_>>() {
            self.free(handle);
        }
        let is_repeat = self.sockets.iter().any(|(_, smoltcp::socket::Socket::Tcp(socket))| is_callers(socket));
        if is_repeat || self.socket_count >= self.config.max_connections {
            return is_repeat;
        }
        let buffer = || SocketBuffer::new(vec![0; self.config.buffer_size]);
        let mut socket = Socket::new(buffer(), buffer());
        socket.set_nagle_enabled(false);
        socket.set_congestion_control(CongestionControl::Reno);
        socket.set_keep_alive(Some(KEEP_ALIVE.into()));
        socket.set_timeout(Some(SHORT_TIMEOUT.into()));
        socket.listen(self.config.port).expect("a new socket can listen on any port but 0");
        self.backlog.push_back(self.sockets.add(socket));
        self.socket_count += 1;
        true
    }

    /// A socket is still listening if its request was malformed, or was reset.
    fn free_dead_sockets(&mut self) {
        let mut dead = Vec::new();
        let mut keep = |&handle: &SocketHandle| {
            let is_dead = matches!(self.sockets.get::<Socket>(handle).state(), State::Closed | State::Listen);
            dead.extend(is_dead.then_some(handle));
            !is_dead
        };
        self.backlog.retain(&mut keep);
        self.closing.retain(&mut keep);
        dead.into_iter().for_each(|handle| self.free(handle));
    }

    fn free(&mut self, handle: SocketHandle) {
        self.sockets.remove(handle);
        self.socket_count -= 1;
    }
}

fn now() -> Instant {
    Instant::from_micros(i64::try_from(solo5::time::monotonic().as_micros()).unwrap_or(i64::MAX))
}

/// The sender, if the frame asks for a connection to the server.
fn connection_request(frame: &[u8], config: &Config) -> Option<IpEndpoint> {
    let frame = EthernetFrame::new_checked(frame).ok().filter(|it| it.ethertype() == EthernetProtocol::Ipv4)?;
    let packet = Ipv4Packet::new_checked(frame.payload()).ok().filter(|it| it.next_header() == IpProtocol::Tcp)?;
    let segment = TcpPacket::new_checked(packet.payload()).ok()?;
    let is_ours = packet.dst_addr() == config.address.address() && segment.dst_port() == config.port;
    (is_ours && segment.syn() && !segment.ack()).then(|| (packet.src_addr(), segment.src_port()).into())
}

/// A restarted guest has a new MAC address. A gratuitous ARP request makes its neighbours forget the old one.
fn announce(device: &mut Device, mac: EthernetAddress, config: &Config) {
    let header = EthernetRepr { src_addr: mac, dst_addr: EthernetAddress::BROADCAST, ethertype: EthernetProtocol::Arp };
    let request = ArpRepr::EthernetIpv4 {
        operation: ArpOperation::Request,
        source_hardware_addr: mac,
        source_protocol_addr: config.address.address(),
        target_hardware_addr: EthernetAddress([0; 6]),
        target_protocol_addr: config.address.address(),
    };
    device.sender().consume(header.buffer_len() + request.buffer_len(), |bytes| {
        let mut frame = EthernetFrame::new_unchecked(bytes);
        header.emit(&mut frame);
        request.emit(&mut ArpPacket::new_unchecked(frame.payload_mut()));
    });
}

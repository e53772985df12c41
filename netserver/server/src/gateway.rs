//! Serves a guest whose frames come over a socket. Every byte of a frame is hostile.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use libos_net::{Device, FAREWELL, LONGEST_FRAME, Packet, Relayed, Time};
use net_job::Segment;
use rustix::event::epoll::EventFlags;
use rustix::net::sockopt::set_socket_send_buffer_size;
use rustix::net::{RecvFlags, recv};
use smoltcp::wire::{DHCP_CLIENT_PORT, DHCP_SERVER_PORT, IpProtocol, UdpPacket};

use crate::datagrams::Datagrams;
use crate::dhcp;
use crate::guest::{Guest, HEADER};
use crate::outbox::Outbox;
use crate::poller::{Poller, Token};
use crate::reach::Reach;
use crate::service::{LINGER_STEP, Service};
use crate::streams::Streams;

/// The most frames and bytes that are read before the host's sockets get a turn.
const BATCH: usize = 256;
const BATCH_BYTES: usize = 256 << 10;
/// More than the guest's socket can hold.
const LAST_BATCHES: usize = 256;
const SOCKET_BUFFER: usize = 1 << 20;

pub struct Gateway {
    poller: Poller,
    frames: Rc<OwnedFd>,
    outbox: Outbox,
    guest: Guest,
    streams: Streams,
    /// `None` once the guest has ended.
    datagrams: Option<Datagrams>,
    has_frames: bool,
    has_datagrams: bool,
    waits_for_room: bool,
    /// The guest waits for the answer before it ends.
    has_farewell: bool,
    /// The guest is the first process of our PID namespace, as in a container, so Linux kills us when it ends.
    dies_with_guest: bool,
    /// When the connections of an ended guest are next looked at.
    next_look: Time,
    buffer: Vec<u8>,
}

impl Gateway {
    pub fn new(
        segment: Segment,
        frames: OwnedFd,
        udp: Vec<(OwnedFd, u16)>,
        reach: Reach,
        dies_with_guest: bool,
        poller: &Poller,
    ) -> io::Result<Self> {
        let frames = Rc::new(frames);
        set_socket_send_buffer_size(&frames, SOCKET_BUFFER)?;
        let (outbox, datagrams) = (Outbox::new(frames.clone()), Datagrams::new(udp, reach.clone())?);
        poller.watch(&frames, Token::Frames)?;
        poller.watch(&datagrams, Token::Datagrams)?;
        Ok(Self {
            poller: poller.clone(),
            frames,
            guest: Guest::new(segment, outbox.clone())?,
            outbox,
            streams: Streams::new(reach, poller),
            datagrams: Some(datagrams),
            has_frames: false,
            has_datagrams: false,
            waits_for_room: false,
            has_farewell: false,
            dies_with_guest,
            next_look: 0,
            buffer: vec![0; LONGEST_FRAME],
        })
    }

    /// False if it has read all.
    fn read_frames(&mut self, now: Time) -> bool {
        let (mut buffer, mut count, mut bytes) = (std::mem::take(&mut self.buffer), 0, 0);
        let has_more = loop {
            if count >= BATCH || bytes >= BATCH_BYTES {
                break true;
            }
            let Ok((length, _)) = recv(&self.frames, &mut buffer[..], RecvFlags::empty()) else { break false };
            self.take_frame(&buffer[..length], now);
            (count, bytes) = (count + 1, bytes + length);
        };
        self.buffer = buffer;
        has_more
    }

    fn take_frame(&mut self, frame: &[u8], now: Time) -> Option<()> {
        if frame == FAREWELL {
            self.has_farewell = true;
            self.streams.take_over();
        }
        if let Some((id, milliseconds)) = self.guest.stack.user_timeout_in(frame) {
            self.streams.set_user_timeout(id, milliseconds);
        }
        // Memory corrupts no packet, and the host makes new checksums.
        let packet = Packet { checked: true, ..self.guest.stack.unpack(frame)? };
        let (IpAddr::V4(source), IpAddr::V4(to)) = (packet.ip_header.source, packet.ip_header.destination) else {
            return None;
        };
        let segment = self.guest.segment;
        match packet.ip_header.protocol {
            IpProtocol::Udp => {
                let datagram = UdpPacket::new_checked(&*packet.payload).ok()?;
                let (port, to) = (datagram.src_port(), SocketAddrV4::new(to, datagram.dst_port()));
                if to.port() == DHCP_SERVER_PORT && (to.ip().is_broadcast() || *to.ip() == segment.gateway) {
                    let (reply, to) = dhcp::answer(&segment, datagram.payload())?;
                    let from = SocketAddrV4::new(segment.gateway, DHCP_SERVER_PORT);
                    self.guest.send_datagram(from, SocketAddrV4::new(to, DHCP_CLIENT_PORT), &reply);
                } else if self.is_acceptable(source, *to.ip()) {
                    self.datagrams.as_mut()?.send(&mut self.guest, port, to, datagram.payload(), now);
                }
            }
            _ if !self.is_acceptable(source, to) => {}
            IpProtocol::Tcp => match self.guest.stack.relay(&packet)? {
                Relayed::PendingSyn(call) => {
                    let to = SocketAddrV4::new(to, call.ends.local.port());
                    self.streams.call(&mut self.guest, call, to);
                }
                Relayed::Taken(id) => self.streams.touch(id),
                Relayed::Probe(id) => self.streams.probe(&mut self.guest, id, now),
            },
            IpProtocol::Icmp => {
                let [8, 0, _, _, a, b, ..] = *packet.payload.first_chunk::<HEADER>()? else { return None };
                let identifier = u16::from_be_bytes([a, b]);
                if to == segment.gateway {
                    self.guest.send_echo_reply(to, identifier, &packet.payload[6..]);
                } else {
                    self.datagrams.as_mut()?.ping(&mut self.guest, identifier, to, &packet.payload, now);
                }
            }
            _ => {}
        }
        Some(())
    }

    /// Whether a packet is from the guest's own address, and for one host.
    fn is_acceptable(&self, source: Ipv4Addr, to: Ipv4Addr) -> bool {
        let Segment { guest, prefix, .. } = self.guest.segment;
        let everybody = Ipv4Addr::from(guest.to_bits() | u32::MAX.unbounded_shr(prefix.into()));
        source == guest && to != everybody && !matches!(to.octets(), [0 | 127 | 224.., ..])
    }
}

impl Service for Gateway {
    fn notice(&mut self, token: Token, flags: EventFlags) {
        match token {
            Token::Frames => self.has_frames |= flags != EventFlags::OUT,
            Token::Datagrams => self.has_datagrams = true,
            Token::Peer(place) => self.streams.notice(place, flags),
            Token::Exit | Token::Listener(_) => {}
        }
    }

    fn connections(&self) -> usize {
        self.streams.len()
    }

    fn admit(&mut self, socket: OwnedFd, client: SocketAddr, guest_port: u16, now: Time) {
        self.streams.admit(&mut self.guest, socket, client, guest_port, now);
    }

    fn work(&mut self, now: Time) -> io::Result<Time> {
        self.guest.stack.set_time(now);
        if std::mem::take(&mut self.has_frames) {
            self.read_frames(now);
        }
        let Some(datagrams) = &mut self.datagrams else {
            if now >= self.next_look {
                self.streams.touch_all();
                self.next_look = now + LINGER_STEP;
            }
            self.streams.work(&mut self.guest, now);
            return Ok(self.next_look);
        };
        if std::mem::take(&mut self.has_datagrams) {
            datagrams.receive(&mut self.guest, &mut self.buffer, now)?;
        }
        let next_sweep = datagrams.forget_idle(now);
        self.guest.stack.run_timers();
        self.streams.work(&mut self.guest, now);
        if std::mem::take(&mut self.has_farewell) && (!self.dies_with_guest || self.streams.are_handed_on()) {
            self.outbox.transmit(&FAREWELL);
        }
        if self.outbox.flush() == self.waits_for_room {
            self.waits_for_room = !self.waits_for_room;
            self.poller.watch_room(&self.frames, Token::Frames, self.waits_for_room)?;
        }
        Ok(self.guest.stack.deadline().min(next_sweep))
    }

    fn lose_guest(&mut self, now: Time) {
        self.guest.stack.set_time(now);
        for _ in 0..LAST_BATCHES {
            if !self.read_frames(now) {
                break;
            }
        }
        self.poller.forget(&self.frames);
        (self.datagrams, self.has_frames) = (None, false);
        self.streams.lose_guest(&mut self.guest, now);
    }
}

//! Packet sockets, which send and receive whole frames. They have no rings to map.

use alloc::collections::VecDeque;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;

use libos_net::{Captured, Via};
use linux_raw_sys::general::CAP_NET_RAW;
use linux_raw_sys::net::{AF_PACKET, SO_RCVBUF, SOCK_DGRAM, SOCK_RAW, SOL_PACKET, SOL_SOCKET};

use super::inet::network;
use super::options::{Name, PACKET_IGNORE_OUTGOING};
use super::socket::{Common, Incoming, Outgoing, Socket, Timeout, family_of};
use super::{Context, interfaces};
use crate::memory::user::{Sink, Source};
use crate::platform::convert::Integer;
use crate::sched::Lock;
use crate::sched::time::{self, Nanos};
use crate::sched::wait::{Events, READABLE, WRITABLE};
use crate::{Errno, Result, memory};

const ETHERNET_HEADER: usize = 14;
const LONGEST_FRAME: usize = ETHERNET_HEADER + (64 << 10);
/// What a queued frame costs beyond its bytes.
const OVERHEAD: usize = 256;
/// `ETH_P_ALL`, as in a frame.
const ALL_PROTOCOLS: [u8; 2] = [0, 3];
const PACKET_STATISTICS: u32 = 6;

/// `PACKET_HOST` and its kin.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    ToUs,
    Broadcast,
    Multicast,
    ToAnother,
    Outgoing,
}

pub type Sockets = Lock<Vec<Rc<Packet>>>;

struct Frame {
    /// A `struct sockaddr_ll`.
    name: Vec<u8>,
    arrived: Nanos,
    bytes: Vec<u8>,
}

pub struct Packet {
    pub common: Common,
    /// As in a frame. With zeroes it receives nothing.
    pub protocol: Cell<[u8; 2]>,
    /// 0 stands for all.
    pub interface: Cell<u32>,
    frames: Lock<VecDeque<Rc<Frame>>>,
    pub charged: Cell<usize>,
    /// The frames that it wanted, and those of them that found no room, since the program last asked.
    counts: Cell<[u32; 2]>,
}

pub fn list(cx: &Context) -> Vec<Rc<Packet>> {
    cx.net().packet.get()
}

/// A `struct sockaddr_ll`'s protocol, interface and address.
fn decode(name: &[u8]) -> Result<([u8; 2], u32, [u8; 6])> {
    let &[_, _, a, b, c, d, e, f, _, _, _, _, mac @ .., _, _] = name.first_chunk::<20>().ok_or(Errno::EINVAL)?;
    Ok(([a, b], u32::from_ne_bytes([c, d, e, f]), mac))
}

fn encode(protocol: [u8; 2], index: u32, direction: Direction, mac: &[u8]) -> Vec<u8> {
    let (family, hardware) =
        (AF_PACKET.low_bits::<u16>(), interfaces::via_of(index).map_or(0, interfaces::hardware_of));
    let rest = [direction as u8, mac.len().low_bits::<u8>()];
    [&family.to_ne_bytes()[..], &protocol, &index.to_ne_bytes(), &hardware.to_ne_bytes(), &rest, mac].concat()
}

/// `sender` doesn't see its own frames leave. The stack may be locked.
#[cold]
pub fn deliver(frames: Vec<Captured>, sender: Option<&Packet>, cx: &Context) {
    for Captured { via, is_outgoing, frame } in frames {
        let arriving = match frame[..6] {
            [0xff, 0xff, 0xff, 0xff, 0xff, 0xff] if via == Via::Ethernet => Direction::Broadcast,
            [first, ..] if first & 1 != 0 => Direction::Multicast,
            _ if via == Via::Ethernet && frame[..6] != network(cx).mac(cx) => Direction::ToAnother,
            _ => Direction::ToUs,
        };
        for socket in cx.net().packet.read(cx).iter() {
            if is_outgoing && !sender.is_some_and(|sender| core::ptr::eq(sender, &**socket)) {
                socket.offer(via, Direction::Outgoing, &frame, cx);
            }
            if !is_outgoing || via == Via::Loopback {
                socket.offer(via, arriving, &frame, cx);
            }
        }
    }
}

impl Packet {
    pub fn new(kind: u32, protocol: u32, cx: &Context) -> Result<Rc<Self>> {
        if !cx.credentials().can(CAP_NET_RAW) {
            return Err(Errno::EPERM);
        }
        if !matches!(kind, SOCK_RAW | SOCK_DGRAM) {
            return Err(Errno::ESOCKTNOSUPPORT);
        }
        let (common, protocol) =
            (Common::new(AF_PACKET, kind, 0, cx), Cell::new(protocol.low_bits::<u16>().to_ne_bytes()));
        let (interface, frames, charged, counts) = Default::default();
        let socket = Rc::new(Self { common, protocol, interface, frames, charged, counts });
        cx.net().packet.write(cx).push(socket.clone());
        super::inet::close_shortcuts(cx);
        network(cx).look(cx, |stack| stack.set_capturing(true));
        Ok(socket)
    }

    fn offer(&self, via: Via, direction: Direction, frame: &[u8], cx: &Context) -> Option<()> {
        let (settings, index, protocol) = (&self.common.settings, interfaces::index_of(via), [frame[12], frame[13]]);
        let is_wanted = match (self.protocol.get(), direction) {
            (ALL_PROTOCOLS, Direction::Outgoing) => !settings.is_on((SOL_PACKET, PACKET_IGNORE_OUTGOING), cx),
            (ALL_PROTOCOLS, _) => true,
            ([0, 0], _) | (_, Direction::Outgoing) => false,
            (wanted, _) => wanted == protocol,
        };
        if !is_wanted || ![0, index].contains(&self.interface.get()) {
            return None;
        }
        let bytes = if self.common.kind == SOCK_RAW { frame } else { &frame[ETHERNET_HEADER..] };
        let bytes = &bytes[..settings.filtered(bytes, cx)?];
        let has_room = self.charged.get() < settings.get((SOL_SOCKET, SO_RCVBUF), cx).saturate::<usize>()
            && memory::ensure_room_for_records(bytes.len(), cx).is_ok();
        self.counts.update(|[wanted, dropped]| [wanted.wrapping_add(1), dropped.wrapping_add((!has_room).into())]);
        has_room.then(|| {
            let mut name = encode(protocol, index, direction, &frame[6..12]);
            name.extend([0; 2]);
            self.charged.update(|charged| charged + bytes.len() + OVERHEAD);
            self.frames.write(cx).push_back(Rc::new(Frame { name, arrived: time::monotonic(cx), bytes: bytes.into() }));
            self.common.announce_arrival(cx);
        })
    }
}

impl Socket for Packet {
    fn common(&self) -> &Common {
        &self.common
    }

    fn bind(&self, address: &[u8], cx: &mut Context) -> Result<()> {
        let (protocol, index, _) = decode(address)?;
        if family_of(address)? != AF_PACKET {
            return Err(Errno::EINVAL);
        }
        if index != 0 {
            interfaces::by_index(index, cx)?;
        }
        self.interface.set(index);
        self.protocol.update(|old| if protocol == [0; 2] { old } else { protocol });
        Ok(())
    }

    fn connect(&self, _: &[u8], _: Timeout, _: &mut Context) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }

    fn name(&self, cx: &Context) -> Vec<u8> {
        let mac = interfaces::by_index(self.interface.get(), cx).map(|it| it.mac.to_vec()).unwrap_or_default();
        encode(self.protocol.get(), self.interface.get(), Direction::ToUs, &mac)
    }

    fn peer_name(&self, _: &Context) -> Result<Vec<u8>> {
        Err(Errno::EOPNOTSUPP)
    }

    fn send(&self, data: &mut Source, message: &mut Outgoing, cx: &mut Context) -> Result<usize> {
        let named = message.name.as_deref().map(decode).transpose()?;
        let (protocol, index, to) = named.unwrap_or((self.protocol.get(), self.interface.get(), [0; 6]));
        let (interface, length) = (interfaces::by_index(index, cx).or(Err(Errno::ENXIO))?, data.remaining());
        if length > LONGEST_FRAME {
            return Err(Errno::EMSGSIZE);
        }
        let header =
            if self.common.kind == SOCK_RAW { Vec::new() } else { [&to[..], &interface.mac, &protocol].concat() };
        let frame = [header, data.read_to_vec()?].concat();
        network(cx).act(cx, |stack| {
            let outcome = stack.send_frame(interface.via, &frame);
            let mut frames = stack.take_captured();
            let answers = frames.split_off(frames.len().min(1));
            deliver(frames, Some(self), cx);
            deliver(answers, None, cx);
            outcome
        })?;
        Ok(length)
    }

    fn receive(&self, room: &mut Sink, message: &mut Incoming, cx: &Context) -> Result<usize> {
        let frame = self.frames.read(cx).front().cloned().ok_or(Errno::EAGAIN)?;
        if !message.peeks() {
            self.frames.write(cx).pop_front();
            self.charged.update(|charged| charged - frame.bytes.len() - OVERHEAD);
        }
        message.name.clone_from(&frame.name);
        message.control.extend(self.common.note_arrival(frame.arrived, cx));
        message.take_datagram(&frame.bytes, room)
    }

    fn readiness(&self, _: &Context) -> Events {
        if self.charged.get() == 0 { WRITABLE } else { READABLE | WRITABLE }
    }

    fn unread(&self, cx: &Context) -> Result<usize> {
        Ok(self.frames.read(cx).front().map_or(0, |frame| frame.bytes.len()))
    }

    fn option(&self, name: Name, cx: &Context) -> Result<Vec<u8>> {
        match name {
            (SOL_PACKET, PACKET_STATISTICS) => Ok(self.counts.take().map(u32::to_ne_bytes).concat()),
            _ => self.common.option(name, cx),
        }
    }

    fn close(self: Rc<Self>, cx: &Context) {
        let mut all = cx.net().packet.write(cx);
        all.retain(|other| !Rc::ptr_eq(other, &self));
        network(cx).look(cx, |stack| stack.set_capturing(!all.is_empty()));
    }
}

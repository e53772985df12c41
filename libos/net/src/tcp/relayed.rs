//! Connections whose local end stands in for another host, for a [router](crate::router).

use core::net::SocketAddr;

use smoltcp::wire::TcpControl;

use super::connection::{Connection, State};
use super::segment::{self, Segment, number};
use crate::link::Packet;
use crate::sockets::{Owner, Role, Socket};
use crate::stack::{Ends, SocketId, Stack};
use crate::{NEVER, Options};

/// A SYN that has had no answer yet.
pub struct PendingSyn {
    pub ends: Ends,
    syn: Segment<'static>,
}

impl PendingSyn {
    /// The start of its header, by which an ICMP error names it.
    pub fn head(&self) -> [u8; 8] {
        let ports = u32::from(self.syn.src_port) << 16 | u32::from(self.syn.dst_port);
        (u64::from(ports) << 32 | u64::from(number(self.syn.seq_number))).to_be_bytes()
    }
}

pub enum Relayed {
    PendingSyn(PendingSyn),
    Taken(SocketId),
    /// A probe for keep-alive or of a closed window. [`Stack::answer_probe`] says that its peer is still there.
    Probe(SocketId),
}

/// How far a connection has come. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Status {
    pub is_in_handshake: bool,
    pub is_closed: bool,
    /// The peer's FIN has arrived, and all its data.
    pub is_finished: bool,
    /// Our FIN follows the data.
    pub is_shut: bool,
    pub unread: usize,
    /// How many of those come before an urgent byte.
    pub mark: Option<usize>,
    /// What a write would take.
    pub room: usize,
    pub unacknowledged: usize,
    /// Data waits for the peer's window.
    pub is_stalled: bool,
}

impl Stack {
    /// Takes a TCP segment for any address. `None` if nothing is left to do about it.
    pub fn relay(&mut self, packet: &Packet) -> Option<Relayed> {
        let segment = segment::parse(packet)?;
        let ends = Ends {
            local: SocketAddr::new(packet.ip_header.destination, segment.dst_port),
            remote: SocketAddr::new(packet.ip_header.source, segment.src_port),
        };
        let Some(id) = self.tcp.live(&ends) else {
            if segment.control == TcpControl::Syn && segment.ack_number.is_none() {
                return Some(Relayed::PendingSyn(PendingSyn { ends, syn: Segment { payload: &[], ..segment } }));
            }
            self.receive_segment(packet);
            return None;
        };
        self.drive(id, |connection, context| {
            if connection.is_probed_by(&segment) {
                return Relayed::Probe(id);
            }
            if let pointer @ 1.. = segment::urgent_pointer(packet) {
                connection.input_urgent_pointer(context, &segment, pointer);
            }
            connection.input(context, &segment);
            Relayed::Taken(id)
        })
    }

    /// `None` if another connection has those ends by now.
    pub fn answer(&mut self, call: &PendingSyn, options: Options) -> Option<SocketId> {
        let id = self.start_as(call.ends, State::SynReceived, options)?;
        self.drive(id, |connection, context| {
            connection.take_syn(&call.syn, context.link.now);
            connection.send_syn(context);
        });
        Some(id)
    }

    pub fn refuse(&mut self, call: &PendingSyn) {
        segment::refuse(&mut self.link, &call.ends, &call.syn);
    }

    /// Connects from any address. `None` if another connection has those ends.
    pub fn connect_as(&mut self, ends: Ends, options: Options) -> Option<SocketId> {
        let id = self.start_as(ends, State::SynSent, options)?;
        self.drive(id, Connection::send_syn);
        Some(id)
    }

    fn start_as(&mut self, ends: Ends, state: State, options: Options) -> Option<SocketId> {
        if self.tcp.is_live(&ends) {
            return None;
        }
        let id = SocketId(self.sockets.insert(Socket::new(Role::Fresh, Owner::Program, options, ends.local)));
        self.start(id, ends, state, None);
        Some(id)
    }

    pub fn answer_probe(&mut self, id: SocketId) {
        self.drive(id, Connection::send_acknowledgement);
    }

    /// Sends an acknowledgement that is being delayed.
    pub fn acknowledge(&mut self, id: SocketId) {
        self.drive(id, |connection, context| {
            if connection.timers.acknowledge != NEVER {
                connection.send_acknowledgement(context);
            }
        });
    }

    pub fn status(&self, id: SocketId) -> Status {
        let Socket { role: Role::Stream(connection), options, .. } = &self.sockets[id.0] else {
            return Status { is_closed: true, ..Status::default() };
        };
        let Connection { sender, receiver, .. } = &**connection;
        Status {
            is_in_handshake: connection.is_in_handshake(),
            is_closed: connection.is_closed(),
            is_finished: receiver.is_finished(),
            is_shut: sender.finished,
            unread: receiver.unread(),
            mark: connection.distance_to_mark(),
            room: sender.room(options, &self.pool),
            unacknowledged: sender.queued(),
            is_stalled: sender.unsent() != 0 && sender.outstanding() == 0,
        }
    }

    /// Up to `length` unread bytes, where they lie. A [`read`](Self::read) then takes them off.
    pub fn unread_pieces(&self, id: SocketId, length: usize) -> impl Iterator<Item = &[u8]> {
        let connection = if let Role::Stream(connection) = &self.sockets[id.0].role { Some(connection) } else { None };
        connection.into_iter().flat_map(move |it| it.receiver.pieces(length))
    }
}

impl Connection {
    /// A probe has the last number that was acknowledged, and at most one byte (RFC 9293, 3.8.4).
    fn is_probed_by(&self, segment: &Segment) -> bool {
        let next = self.receiver.next();
        self.is_connected()
            && segment.control == TcpControl::None
            && segment.payload.len() <= 1
            && number(segment.seq_number) == self.receiver.numbering.number(next - 1)
            && segment.ack_number.map(number) == Some(self.sender.numbering.number(self.sender.acknowledged))
            && self.sender.queued() == 0
    }
}

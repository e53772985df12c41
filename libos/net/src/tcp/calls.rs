//! The calls of TCP sockets.

use core::net::SocketAddr;

use super::connection::{Connection, State};
use super::sender::Bytes;
use super::table::Listener;
use crate::sockets::{Owner, Role, Socket};
use crate::stack::{Ends, SocketId, Stack};
use crate::{Error, NEVER, Result, Time};

const LISTEN: u8 = 10;

/// When written data should leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Push {
    Now,
    /// By the next [`Stack::flush`] or write to another socket. A reply's header, body and FIN then share a packet.
    /// With `TCP_NODELAY` it is mostly `Now`.
    Soon,
    /// `MSG_MORE`.
    WithMore,
    /// `MSG_OOB`: at once, and the last byte is urgent.
    Urgent,
}

/// For `TCP_INFO` and its like. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Info {
    /// As Linux numbers them.
    pub state: u8,
    /// For a listener: the connections that wait, and the backlog.
    pub listening: Option<(usize, usize)>,
    pub segment: usize,
    pub queued: usize,
    pub unsent: usize,
    pub send_buffer: usize,
    pub receive_buffer: usize,
    pub congestion_window: usize,
    pub threshold: usize,
    pub round_trip: Time,
    pub variation: Time,
    pub timeout: Time,
    pub retransmissions: u32,
}

impl Stack {
    pub fn listen(&mut self, id: SocketId, backlog: usize) -> Result<()> {
        let socket = &mut self.sockets[id.0];
        match &mut socket.role {
            Role::Datagrams(_) => return Err(Error::NotSupported),
            Role::Stream(_) => return Err(Error::Invalid),
            Role::Listener(listener) => listener.backlog = backlog,
            Role::Fresh => {
                let (holds_port, local, bound) = (socket.holds_port, socket.local, socket.bound);
                if holds_port { self.check_port(id, local) } else { self.take_port(id, bound, None) }?;
                let listener = Listener { backlog, ..Listener::default() };
                self.sockets[id.0].role = Role::Listener(listener);
            }
        }
        Ok(())
    }

    /// Returns the new socket and its peer.
    pub fn accept(&mut self, id: SocketId) -> Result<(SocketId, SocketAddr)> {
        let child = match &mut self.sockets[id.0].role {
            Role::Listener(listener) => listener.queue.pop_front().ok_or(Error::WouldBlock)?,
            Role::Datagrams(_) => return Err(Error::NotSupported),
            Role::Fresh | Role::Stream(_) => return Err(Error::Invalid),
        };
        let socket = &mut self.sockets[child.0];
        socket.owner = Owner::Program;
        let Role::Stream(connection) = &socket.role else { unreachable!("a listener queues only connections") };
        Ok((child, connection.ends.remote))
    }

    pub(crate) fn connect_stream(&mut self, id: SocketId, remote: SocketAddr) -> Result<()> {
        match &mut self.sockets[id.0].role {
            Role::Fresh => {}
            Role::Stream(connection) if connection.is_in_handshake() => return Err(Error::Already),
            Role::Stream(connection) if connection.connecting => {
                connection.connecting = false;
                if !connection.is_closed() {
                    return Ok(());
                }
                self.disconnect(id);
                return Err(self.take_error(id).unwrap_or(Error::Aborted));
            }
            _ => return Err(Error::Connected),
        }
        let mut ends = self.route(id, remote, None)?;
        if self.link.is_group(remote.ip()) {
            return Err(Error::NetworkUnreachable);
        }
        if ends.remote.port() == 0 {
            return Err(Error::Refused);
        }
        if ends.local.port() == 0 {
            self.take_port(id, ends.local, Some(ends.remote))?;
            ends.local = self.local_address(id);
        } else if self.tcp.live(&ends).is_some() {
            return Err(Error::NoSuchAddress);
        }
        self.sockets[id.0].error = None;
        self.start(id, ends, State::SynSent, None);
        self.drive(id, Connection::send_syn);
        self.run_loopback();
        Err(Error::InProgress)
    }

    /// Queues up to `length` bytes.
    pub fn write(&mut self, id: SocketId, length: usize, push: Push, bytes: Bytes) -> Result<usize> {
        if self.tcp.gathering.socket() != Some(id) {
            self.send_gathered();
        }
        self.tcp.gathering.end(self.link.now, true);
        let may_gather = push == Push::Soon;
        let push =
            if may_gather && self.options(id).no_delay && !self.tcp.gathering.is_habit() { Push::Now } else { push };
        let outcome = self.drive(id, |connection, context| connection.write(context, length, push, bytes));
        if outcome.is_some() && may_gather {
            self.tcp.gathering.begin(id, self.link.now);
        }
        self.run_loopback();
        outcome.unwrap_or(Err(Error::BrokenPipe))
    }

    /// Shows up to `length` bytes to `sink`, which returns how many it took; less than all ends it.
    pub fn read(
        &mut self,
        id: SocketId,
        length: usize,
        peek: bool,
        sink: &mut dyn FnMut(&[u8]) -> usize,
    ) -> Result<usize> {
        let outcome = self.drive(id, |connection, context| connection.read(context, length, peek, sink));
        self.run_loopback();
        outcome.unwrap_or(Err(Error::NotConnected))
    }

    /// The other end of a connection on the loopback, if nobody could tell that its next bytes went round the stack: none
    /// are on their way, and nothing watches, limits or times them. A write of a page to it would be taken whole.
    pub fn idle_peer(&self, id: SocketId) -> Option<SocketId> {
        let plain = |id: SocketId| {
            let Socket { role: Role::Stream(it), owner: Owner::Program, options, error: None, .. } =
                &self.sockets[id.0]
            else {
                return None;
            };
            let limits = [options.send_buffer, options.receive_buffer, options.unsent_limit];
            let is_timed = options.cork || options.keep_alive || options.user_timeout.is_some();
            let is_open = it.state == State::Established && !it.reading_shut && it.mark.is_none();
            (is_open && !is_timed && limits == [None; 3] && options.receive_low_water <= 1).then_some(it)
        };
        let reader = plain(id).filter(|it| it.ends.remote.ip().is_loopback() && it.unread() == 0)?;
        let peer = self.tcp.live(&Ends { local: reader.ends.remote, remote: reader.ends.local })?;
        (plain(peer)?.sender.queued() == 0 && !self.is_capturing() && self.raw_sockets.is_empty()).then_some(peer)
    }

    /// `TCP_QUICKACK`: no acknowledgement is delayed until the program writes again.
    pub fn hurry_acknowledgements(&mut self, id: SocketId) {
        self.drive(id, |connection, _| connection.quick_ack = true);
        self.drive(id, |connection, context| {
            if connection.timers.acknowledge != NEVER {
                connection.send_acknowledgement(context);
            }
        });
    }

    /// Whether [`flush`](Self::flush) has anything to do.
    pub fn is_gathering(&self) -> bool {
        self.tcp.gathering.socket().is_some() || self.link.port.as_ref().is_some_and(|port| port.wants_flush())
    }

    /// Sends what [`Push::Soon`] has held back, and the frames that wait for more.
    pub fn flush(&mut self) {
        self.send_gathered();
        self.link.port.iter_mut().for_each(|port| port.flush(self.link.now));
    }

    fn send_gathered(&mut self) {
        // The socket may have been closed and its number used again, which does no harm.
        if let Some(id) = self.tcp.gathering.end(self.link.now, false).filter(|id| self.sockets.contains(id.0)) {
            self.drive(id, Connection::flush);
        }
    }

    /// The bytes that peers outside have yet to acknowledge.
    pub fn undelivered(&self) -> usize {
        let bytes = |role: &Role| match role {
            Role::Stream(connection) if self.is_remote(connection.ends) => connection.sender.queued(),
            _ => 0,
        };
        self.sockets.iter().map(|(_, socket)| bytes(&socket.role)).sum()
    }

    pub fn info(&self, id: SocketId) -> Info {
        let socket = &self.sockets[id.0];
        match &socket.role {
            Role::Listener(it) => {
                Info { state: LISTEN, listening: Some((it.queue.len(), it.backlog)), ..Info::default() }
            }
            Role::Fresh | Role::Datagrams(_) => Info { state: State::Closed as u8, ..Info::default() },
            Role::Stream(connection) => {
                let sender = &connection.sender;
                Info {
                    state: connection.state as u8,
                    listening: None,
                    segment: sender.segment,
                    queued: sender.queued(),
                    unsent: sender.unsent(),
                    send_buffer: sender.capacity(&socket.options),
                    receive_buffer: connection.receiver.capacity(&socket.options),
                    congestion_window: sender.congestion.window,
                    threshold: sender.congestion.threshold,
                    round_trip: sender.round_trip.smoothed.unwrap_or(0),
                    variation: sender.round_trip.variation,
                    timeout: sender.round_trip.timeout(connection.backoffs),
                    retransmissions: sender.retransmissions,
                }
            }
        }
    }
}

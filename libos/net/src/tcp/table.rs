//! Finds each segment's connection, makes connections for listeners, and remembers those that have just ended.

use alloc::boxed::Box;
use alloc::collections::{BTreeSet, VecDeque};
use core::net::SocketAddr;

use hashbrown::HashMap;
use smoltcp::wire::{TcpControl, TcpSeqNumber};

use super::connection::{Connection, Context, State};
use super::cookies;
use super::gathering::Gathering;
use super::segment::{self, Segment, number};
use super::timestamps::Timestamps;
use crate::events::{ALL, IN};
use crate::icmp::Problem;
use crate::link::Packet;
use crate::sockets::{Owner, Protocol, Role, Socket};
use crate::stack::{Ends, Secret, SocketId, Stack};
use crate::{NEVER, Options, SECOND, Time};

const TIME_WAIT: Time = 60 * SECOND;
/// Beyond these, the oldest is forgotten early.
const MOST_TIME_WAITS: usize = 4096;
/// For each listener. Beyond these a SYN gets a [cookie](cookies), so a flood keeps nobody out.
const MOST_HANDSHAKES: usize = 4096;

#[derive(Default)]
pub struct Listener {
    pub backlog: usize,
    pub queue: VecDeque<SocketId>,
    /// The connections in their handshake, by age.
    pub handshakes: BTreeSet<(Time, SocketId)>,
    /// Until then a cookie may come back. At other times none can be guessed.
    pub cookies_end: Time,
}

impl Listener {
    /// As on Linux, it holds one more than the backlog.
    fn is_full(&self) -> bool {
        self.queue.len() > self.backlog
    }
}

/// All that is kept of a connection in TIME-WAIT.
#[derive(Clone, Copy)]
struct TimeWait {
    ours: TcpSeqNumber,
    theirs: TcpSeqNumber,
    timestamps: Option<Timestamps>,
    expiry: Time,
}

#[derive(Clone, Copy)]
enum Entry {
    Live(SocketId),
    TimeWait(TimeWait),
}

pub struct Table {
    entries: HashMap<Ends, Entry, Secret>,
    /// With their expiries, the oldest first. They are cleared when others come, so they need no timer.
    time_waits: VecDeque<(Time, Ends)>,
    pub(super) gathering: Gathering,
    /// The sockets that were looked up last. An exchange over loopback takes turns between two.
    recent: [usize; 2],
}

impl Table {
    pub fn new(secret: Secret) -> Self {
        let (time_waits, gathering, recent) = Default::default();
        Self { entries: HashMap::with_hasher(secret), time_waits, gathering, recent }
    }

    pub fn knows(&self, ends: &Ends) -> bool {
        self.entries.contains_key(ends)
    }

    pub(super) fn live(&self, ends: &Ends) -> Option<SocketId> {
        if let Entry::Live(id) = self.entries.get(ends)? { Some(*id) } else { None }
    }

    pub fn in_time_wait(&self, now: Time) -> impl Iterator<Item = &Ends> {
        let is_waiting = move |entry: &Entry| matches!(entry, Entry::TimeWait(time_wait) if time_wait.expiry > now);
        self.entries.iter().filter(move |(_, entry)| is_waiting(entry)).map(|(ends, _)| ends)
    }

    fn remember(&mut self, ends: Ends, time_wait: TimeWait, now: Time) {
        while let Some(&(expiry, old)) = self.time_waits.front()
            && (expiry <= now || self.time_waits.len() >= MOST_TIME_WAITS)
        {
            self.time_waits.pop_front();
            if let hashbrown::hash_map::Entry::Occupied(entry) = self.entries.entry(old)
                && matches!(entry.get(), Entry::TimeWait(time_wait) if time_wait.expiry == expiry)
            {
                entry.remove();
            }
        }
        self.time_waits.push_back((time_wait.expiry, ends));
        self.entries.insert(ends, Entry::TimeWait(time_wait));
    }
}

impl Stack {
    /// Runs `action` on a socket's connection, if it has one, and then sees to all that follows from it.
    pub(crate) fn drive<T>(
        &mut self,
        id: SocketId,
        action: impl FnOnce(&mut Connection, &mut Context) -> T,
    ) -> Option<T> {
        let Socket { role: Role::Stream(connection), options, error, owner, scheduled, .. } = &mut self.sockets[id.0]
        else {
            return None;
        };
        let before = connection.state;
        let mut context = Context {
            link: &mut self.link,
            pool: &mut self.pool,
            options,
            error,
            orphan: *owner == Owner::Nobody,
            events: 0,
        };
        let outcome = action(connection, &mut context);

        if context.events != 0 && *owner == Owner::Program {
            self.events.push_back((id, context.events));
        }
        let deadline = connection.deadline();
        if deadline < *scheduled {
            if *scheduled != NEVER {
                self.timers.remove(&(*scheduled, id));
            }
            *scheduled = deadline;
            self.timers.insert((deadline, id));
        }
        if connection.state != before || connection.is_closed() {
            self.follow_state(id, before);
        }
        Some(outcome)
    }

    fn follow_state(&mut self, id: SocketId, before: State) {
        let Socket { role: Role::Stream(connection), owner, bound, .. } = &mut self.sockets[id.0] else { return };
        if connection.state == State::TimeWait {
            let Connection { sender, receiver, ends, timestamps, .. } = &**connection;
            let (ours, theirs) = (sender.numbering.wire(sender.sent), receiver.numbering.wire(receiver.next()));
            self.tcp.remember(
                *ends,
                TimeWait { ours, theirs, timestamps: *timestamps, expiry: self.link.now + TIME_WAIT },
                self.link.now,
            );
            connection.state = State::Closed;
        } else if connection.is_closed() && before != State::Closed {
            self.tcp.entries.remove(&connection.ends);
        }

        let (closed, owner, port_was_asked) = (connection.is_closed(), *owner, bound.port() != 0);
        if let Owner::Handshake(listener_id, since) = owner
            && let Role::Listener(listener) = &mut self.sockets[listener_id.0].role
        {
            listener.handshakes.remove(&(since, id));
            if !closed {
                listener.queue.push_back(id);
                self.sockets[id.0].owner = Owner::Queue;
                self.events.push_back((listener_id, IN));
            }
        }
        match owner {
            _ if !closed => {}
            Owner::Nobody | Owner::Handshake(..) => self.free(id),
            Owner::Program if !port_was_asked => self.release_port(id),
            Owner::Program | Owner::Queue => {}
        }
    }

    /// Gives a socket a connection, which has yet to send its SYN unless that had a `cookie` for its number.
    pub(super) fn start(&mut self, id: SocketId, ends: Ends, state: State, cookie: Option<u32>) {
        let [a, b, c, d, ..] = (self.link.now / 64).to_le_bytes();
        let by_clock = self.secret.mix((ends, "sequence")).wrapping_add(u32::from_le_bytes([a, b, c, d]));
        let first = match self.tcp.entries.insert(ends, Entry::Live(id)) {
            // It must lie beyond all of the last connection.
            Some(Entry::TimeWait(time_wait)) if time_wait.expiry > self.link.now => {
                number(time_wait.ours).wrapping_add(65537)
            }
            _ => by_clock,
        };
        let socket = &mut self.sockets[id.0];
        socket.role = Role::Stream(Box::new(Connection::new(
            ends,
            state,
            cookie.unwrap_or(first),
            &self.secret,
            &self.link,
            &socket.options,
        )));
        socket.local = ends.local;
    }

    /// The keyed hash is a tenth of what a short segment costs, so the recent connections are tried first.
    fn find(&mut self, ends: &Ends) -> Option<Entry> {
        let has_them = |index: &usize| {
            let role = self.sockets.get(*index).map(|socket| &socket.role);
            matches!(role, Some(Role::Stream(connection)) if connection.ends == *ends && !connection.is_closed())
        };
        if let Some(index) = self.tcp.recent.into_iter().find(has_them) {
            return Some(Entry::Live(SocketId(index)));
        }
        let entry = *self.tcp.entries.get(ends)?;
        if let Entry::Live(id) = entry {
            self.tcp.recent = [id.0, self.tcp.recent[0]];
        }
        Some(entry)
    }

    pub(crate) fn receive_segment(&mut self, packet: &Packet) -> Option<()> {
        let segment = segment::parse(packet)?;
        let ends = Ends {
            local: SocketAddr::new(packet.ip_header.destination, segment.dst_port),
            remote: SocketAddr::new(packet.ip_header.source, segment.src_port),
        };
        match self.find(&ends) {
            Some(Entry::Live(id)) => self.receive_for(id, &segment, segment::urgent_pointer(packet)),
            Some(Entry::TimeWait(time_wait)) if time_wait.expiry > self.link.now => {
                self.receive_late(&ends, time_wait, &segment)
            }
            _ if self.link.is_group(ends.local.ip()) => {}
            _ => self.receive_unmatched(&ends, &segment),
        }
        Some(())
    }

    fn receive_for(&mut self, id: SocketId, segment: &Segment, urgent_pointer: u16) {
        // While the queue is full a handshake can't end. Our SYN goes again later, and so does the peer's answer.
        if let Owner::Handshake(listener, _) = self.sockets[id.0].owner
            && matches!(&self.sockets[listener.0].role, Role::Listener(listener) if listener.is_full())
            && segment.control != TcpControl::Rst
        {
            return;
        }
        self.drive(id, |connection, context| {
            if urgent_pointer != 0 {
                connection.input_urgent_pointer(context, segment, urgent_pointer);
            }
            connection.input(context, segment);
        });
    }

    fn receive_late(&mut self, ends: &Ends, time_wait: TimeWait, segment: &Segment) {
        let lead = number(segment.seq_number).wrapping_sub(number(time_wait.theirs)).cast_signed();
        let is_later = lead > 0 || time_wait.timestamps.is_some_and(|it| it.lead(segment) > 0);
        match segment.control {
            TcpControl::Syn if segment.ack_number.is_none() && is_later => self.receive_unmatched(ends, segment),
            TcpControl::Rst if lead == 0 => drop(self.tcp.entries.remove(ends)),
            TcpControl::Rst => {}
            _ if segment.is_empty() => {}
            _ => {
                let mut answer = segment::bare(ends, TcpControl::None, time_wait.ours, Some(time_wait.theirs));
                answer.timestamp = time_wait.timestamps.map(|it| it.option(self.link.now));
                segment::send_empty(&mut self.link, ends, &Options::default(), &answer);
            }
        }
    }

    fn receive_unmatched(&mut self, ends: &Ends, segment: &Segment) {
        let Some(listener_id) = self.best_candidate(Protocol::Tcp, ends) else {
            return segment::refuse(&mut self.link, ends, segment);
        };
        let Socket { role: Role::Listener(listener), options, .. } = &mut self.sockets[listener_id.0] else { return };
        let now = self.link.now;
        if segment.ack_number.is_some() {
            let awaits_cookies = now < listener.cookies_end;
            match awaits_cookies.then(|| cookies::redeem(&self.secret, ends, segment, now)).flatten() {
                Some(_) if listener.is_full() => {}
                Some((cookie, syn)) => {
                    let id = self.begin_handshake(listener_id, ends, &syn, Some(cookie));
                    self.receive_for(id, segment, 0);
                }
                // It may follow one with a cookie that was lost, and that the peer will send again.
                None if awaits_cookies && !segment.is_empty() => {}
                None => segment::refuse(&mut self.link, ends, segment),
            }
        } else if segment.control != TcpControl::Syn || listener.is_full() {
            // A full queue drops the SYN, so that the peer tries again.
        } else if listener.handshakes.len() < MOST_HANDSHAKES {
            self.begin_handshake(listener_id, ends, segment, None);
        } else {
            listener.cookies_end = now + cookies::LONGEST_LIFE;
            // A connection in TIME-WAIT would take the answer for its own.
            self.tcp.entries.remove(ends);
            let cookie = cookies::make(&self.secret, ends, segment, now);
            let mut passing = Connection::new(*ends, State::SynReceived, cookie, &self.secret, &self.link, options);
            passing.take_syn(segment, now);
            let (link, pool) = (&mut self.link, &mut self.pool);
            passing.send_syn(&mut Context { link, pool, options, error: &mut None, orphan: false, events: 0 });
        }
    }

    /// A peer that has sent a cookie back is real, so if need be it pushes the oldest handshake out.
    fn begin_handshake(&mut self, listener_id: SocketId, ends: &Ends, syn: &Segment, cookie: Option<u32>) -> SocketId {
        let (now, options) = (self.link.now, self.options(listener_id).clone());
        let id = SocketId(self.sockets.insert(Socket::new(
            Role::Fresh,
            Owner::Handshake(listener_id, now),
            options,
            ends.local,
        )));
        if let Role::Listener(listener) = &mut self.sockets[listener_id.0].role {
            let oldest = listener.handshakes.first().copied().filter(|_| listener.handshakes.len() > MOST_HANDSHAKES);
            listener.handshakes.insert((now, id));
            oldest.and_then(|(_, oldest)| self.drive(oldest, |connection, context| connection.fail(context, None)));
        }
        self.start(id, *ends, State::SynReceived, cookie);
        self.drive(id, |connection, context| {
            connection.take_syn(syn, now);
            if cookie.is_some() { connection.assume_syn_sent(context) } else { connection.send_syn(context) }
        });
        id
    }

    pub(crate) fn take_tcp_error(&mut self, ends: &Ends, sequence: u32, problem: Problem) {
        if let Some(&Entry::Live(id)) = self.tcp.entries.get(ends) {
            self.drive(id, |connection, context| connection.input_icmp_error(context, sequence, problem));
        }
    }

    /// Resets the connections that nobody has accepted. Does nothing to a socket that doesn't listen.
    pub(crate) fn stop_listening(&mut self, id: SocketId) {
        let socket = &mut self.sockets[id.0];
        let Role::Listener(listener) = &mut socket.role else { return };
        let (queue, handshakes) = (core::mem::take(&mut listener.queue), core::mem::take(&mut listener.handshakes));
        socket.role = Role::Fresh;
        if socket.owner == Owner::Program {
            self.events.push_back((id, ALL));
        }
        self.release_claim(id);
        for child in queue.into_iter().chain(handshakes.into_iter().map(|(_, child)| child)) {
            self.sockets[child.0].owner = Owner::Nobody;
            self.drive(child, Connection::abort);
        }
    }
}

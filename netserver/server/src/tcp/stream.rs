//! One TCP connection: the guest's end of it, and a socket of the host's for the peer.
//!
//! Each side is read only as fast as the other takes, so the windows hold the sender back.

use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use libos_net::segment::{self, Segment, number};
use libos_net::{Ends, Message, NEVER, Notice, Time};
use smoltcp::wire::TcpControl;

use super::receiver::{Receiver, SCALE};
use super::sender::Sender;
use super::{BUFFER, DATA};
use crate::journal::{Entry, Kind, Pool, Queue, Records, Side};
use crate::peer::{End, LINGER, LINGER_STEP, Peer};
use crate::pod::Pod;
use crate::timers::{MILLISECOND, SECOND};

/// After this long, Linux forgets a connection that its program has closed and its peer hasn't.
const FIN_TIMEOUT: Time = 60 * SECOND;
/// A guest that has sent nothing for this long, into an open window, has nothing left to send.
const SETTLED: Time = 100 * MILLISECOND;
/// No keep-alive comes sooner, so an earlier probe is of a closed window.
const SHORTEST_IDLE: Time = 900 * MILLISECOND;
/// It doubles with each try. A guest that is paused answers nothing, and loses no open connection by it.
const FIRST_TIMEOUT: Time = 250 * MILLISECOND;
const MOST_DOUBLINGS: u8 = 8;
/// Two minutes, as on Linux.
const HANDSHAKE_TRIES: u8 = 8;
/// RFC 9293's default, and the least that keeps a guest from making us work harder.
const DEFAULT_SEGMENT: u16 = 536;
const SMALLEST_SEGMENT: u16 = 88;
/// That of a client whom no guest has answered yet.
const NO_GUEST: u8 = u8::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The guest's SYN gets no answer until the peer has given one.
    Calling,
    Answering,
    /// We have sent the guest a SYN for a client.
    Knocking,
    Open,
    /// The guest's end is gone, and only what it wrote remains.
    Orphan(End),
    /// It stays in the journal until its last segment has left.
    Over(End),
}

const STAGES: [Stage; 8] = {
    use {End::Cut, End::Whole, Stage::*};
    [Calling, Answering, Knocking, Open, Orphan(Whole), Orphan(Cut), Over(Whole), Over(Cut)]
};

pub struct Context<'a> {
    pub pod: &'a mut Pod,
    pub pool: &'a mut Pool,
    pub now: Time,
}

pub struct Stream {
    pub entry: Entry,
    /// The peer as the guest sees it, and the guest.
    pub ends: Ends,
    pub peer: Peer,
    pub stage: Stage,
    /// It has more for the guest, once there is room on the link and in the pool.
    pub is_held_back: bool,
    sender: Sender,
    receiver: Receiver,
    /// When the present wait for the guest began, and how many have come before it in vain.
    since: Time,
    tries: u8,
    /// When data last went to each.
    told_guest: Time,
    told_peer: Time,
}

impl Stream {
    fn with(entry: Entry, peer: Peer, [for_guest, for_peer]: [Queue; 2], stage: Stage, now: Time) -> Self {
        let (sender, receiver, ends) = (Sender::new(for_guest, &entry), Receiver::new(for_peer), entry.ends());
        let (since, told_guest, told_peer) = (now, now, now);
        Self { entry, ends, peer, stage, is_held_back: false, sender, receiver, since, tries: 0, told_guest, told_peer }
    }

    /// `syn` is the guest's, with that guest. Without one, the socket is a client's.
    pub fn new(entry: Entry, socket: OwnedFd, syn: Option<(&Segment, usize)>, cx: &mut Context) -> Self {
        entry.sockets[0].set(socket.as_raw_fd());
        // The clock of RFC 9293, which keeps a connection's numbers beyond those of the last with its ends.
        let [a, b, c, d, ..] = (cx.now / 64).to_le_bytes();
        entry.lanes[Side::Guest as usize].first.set(u32::from_le_bytes([a, b, c, d]));
        entry.guest.set(NO_GUEST);
        let peer = Peer::new(socket, &entry.record().marks[0]);
        let queues = [Side::Guest, Side::Peer].map(|side| Queue::new(&entry, side));
        let mut stream = Self::with(entry, peer, queues, Stage::Calling, cx.now);
        syn.inspect(|(syn, guest)| stream.take_syn(syn, *guest, cx));
        stream.enter(if syn.is_some() { Stage::Calling } else { Stage::Knocking }, cx.now);
        stream.entry.publish(Kind::Stream);
        stream.send_syn(cx);
        stream
    }

    /// Goes on where the last worker was killed. A record that makes no sense is released.
    pub fn resume(entry: Entry, mut peer: Peer, records: &mut Records, cx: &mut Context) -> Option<Self> {
        let stage = STAGES.get(usize::from(entry.stage.get())).copied();
        let is_sane = entry.lanes.iter().all(|it| (DATA..1 << 62).contains(&it.start.get()) && it.end.get() < 1 << 62);
        // Why a call failed is lost. The guest sends its SYN again.
        let stage = stage.filter(|stage| is_sane && !(*stage == Stage::Calling && peer.has_failed()));
        let queues = [Side::Guest, Side::Peer].map(|side| stage.and_then(|_| Queue::resume(&entry, side, cx.pool)));
        let (Some(stage), [Some(_), Some(_)]) = (stage, &queues) else {
            queues.into_iter().flatten().for_each(|mut queue| queue.clear(cx.pool));
            peer.conclude(End::Cut);
            records.release(entry);
            return None;
        };
        let mut stream = Self::with(entry, peer, queues.map(Option::unwrap), stage, cx.now);
        match stage {
            Stage::Calling | Stage::Answering | Stage::Knocking => stream.send_syn(cx),
            // The answer tells the window, or that the guest has forgotten the connection.
            Stage::Open => stream.send(TcpControl::None, stream.sender.next - 1, 0, cx),
            Stage::Orphan(End::Whole) | Stage::Over(End::Whole) => stream.acknowledge(cx),
            Stage::Orphan(End::Cut) | Stage::Over(End::Cut) => stream.send_reset(cx),
        }
        Some(stream)
    }

    pub fn guest(&self) -> usize {
        self.entry.guest.get().into()
    }

    /// Whether the guest's segments with its ends are for it.
    pub fn is_current(&self) -> bool {
        !matches!(self.stage, Stage::Orphan(_) | Stage::Over(_))
    }

    fn is_guest_ending(&self, cx: &Context) -> bool {
        cx.pod.guest(self.guest()).is_some_and(|guest| guest.is_ending)
    }

    fn has_fin(&self) -> bool {
        self.entry.has_fin.get() != 0
    }

    pub fn enter(&mut self, stage: Stage, now: Time) {
        self.entry.stage.set((0..).zip(STAGES).find(|(_, it)| *it == stage).map_or(0, |(number, _)| number));
        (self.stage, self.since, self.tries) = (stage, now, 0);
        if let Stage::Orphan(_) = stage {
            self.told_peer = now;
        }
    }

    fn largest_segment(&self, cx: &Context) -> u16 {
        cx.pod.segment.mtu.saturating_sub(if self.ends.local.is_ipv4() { 40 } else { 60 })
    }

    fn take_syn(&mut self, syn: &Segment, guest: usize, cx: &Context) {
        let segment = syn.max_seg_size.unwrap_or(DEFAULT_SEGMENT).min(self.largest_segment(cx));
        self.entry.segment.set(segment.max(SMALLEST_SEGMENT));
        self.entry.scale.set(syn.window_scale.map_or(0, |scale| scale.min(14) + 1));
        self.entry.is_selective.set(syn.sack_permitted.into());
        self.entry.guest.set(guest.try_into().unwrap_or(NO_GUEST));
        self.receiver.queue.lane.first.set(number(syn.seq_number));
        self.sender.window_end = DATA + usize::from(syn.window_len);
    }

    /// Whether `syn` is that of another connection with the same ends.
    pub fn is_replaced_by(&self, syn: &Segment) -> bool {
        self.stage == Stage::Knocking || number(syn.seq_number) != self.receiver.numbering().first
    }

    /// The start of the header of the guest's SYN, by which an ICMP error names it.
    pub fn syn(&self) -> Segment<'static> {
        let reverse = Ends { local: self.ends.remote, remote: self.ends.local };
        segment::bare(&reverse, TcpControl::Syn, self.receiver.numbering().wire(DATA - 1), None)
    }

    pub fn send_syn(&mut self, cx: &mut Context) {
        let mut syn = segment::bare(&self.ends, TcpControl::Syn, self.sender.numbering().wire(DATA - 1), None);
        let is_first = self.stage == Stage::Knocking;
        syn.max_seg_size = Some(self.largest_segment(cx));
        syn.window_scale = (is_first || self.entry.scale.get() != 0).then_some(SCALE);
        syn.sack_permitted = is_first || self.entry.is_selective.get() != 0;
        self.receiver.describe(&mut syn, false, &self.entry, cx.pool);
        syn.ack_number = syn.ack_number.filter(|_| !is_first);
        let router = match self.stage {
            Stage::Knocking => cx.pod.offer(&self.ends),
            Stage::Answering => cx.pod.router(self.guest(), &self.ends),
            _ => None,
        };
        router.into_iter().for_each(|router| router.send_segment(&self.ends, &syn, 0, &[]));
    }

    /// Sends the `length` bytes at `position`, which lie together.
    fn send(&mut self, control: TcpControl, position: usize, length: usize, cx: &mut Context) {
        let mut segment = segment::bare(&self.ends, control, self.sender.numbering().wire(position), None);
        let is_ending = self.is_guest_ending(cx);
        self.receiver.describe(&mut segment, is_ending, &self.entry, cx.pool);
        if length == 0 && self.entry.is_selective.get() != 0 {
            self.receiver.describe_gaps(&mut segment);
        }
        let (urgent, data) = match length {
            0 => (0, &[][..]),
            _ => (self.sender.queue.lane.urgent.get().saturating_sub(position), self.sender.queue.bytes(position)),
        };
        let router = cx.pod.router(self.guest(), &self.ends);
        router.into_iter().for_each(|router| router.send_segment(&self.ends, &segment, urgent, &data[..length]));
    }

    fn acknowledge(&mut self, cx: &mut Context) {
        self.send(TcpControl::None, self.sender.next, 0, cx);
    }

    fn send_reset(&mut self, cx: &mut Context) {
        self.send(TcpControl::Rst, self.sender.next, 0, cx);
    }

    /// Resets both sides.
    pub fn cut(&mut self, cx: &mut Context) {
        self.enter(Stage::Over(End::Cut), cx.now);
        if let Some(router) = cx.pod.router(self.guest(), &self.ends).filter(|_| self.peer.has_timed_out()) {
            router.tell(&Message::Notice(Notice::expired(self.ends)));
        }
        self.send_reset(cx);
    }

    /// Takes a segment from one of the pod's guests. `urgent` is its urgent pointer, or 0.
    pub fn input(&mut self, segment: &Segment, urgent: u16, guest: usize, cx: &mut Context) {
        let answers_syn = segment.ack_number == Some(self.sender.numbering().wire(DATA));
        let position = self.receiver.numbering().position(number(segment.seq_number), self.receiver.queue.end());
        match (self.stage, segment.control) {
            (Stage::Knocking, TcpControl::Rst) if answers_syn => self.enter(Stage::Over(End::Cut), cx.now),
            (Stage::Knocking, TcpControl::Syn) if answers_syn => {
                self.take_syn(segment, guest, cx);
                self.enter(Stage::Open, cx.now);
                self.receiver.owes_acknowledgement = true;
            }
            // The guest still has an earlier connection with these ends.
            (Stage::Knocking, control) if control != TcpControl::Rst => {
                cx.pod.router(guest, &self.ends).into_iter().for_each(|router| router.reset(&self.ends, segment));
                self.since = self.since.saturating_sub(FIRST_TIMEOUT);
            }
            (Stage::Knocking, _) => {}
            (_, TcpControl::Rst) if position.abs_diff(self.receiver.queue.end()) <= 2 * BUFFER => self.lose_end(cx),
            (_, TcpControl::Rst) | (Stage::Calling, _) => {}
            (Stage::Answering, TcpControl::Syn) => self.send_syn(cx),
            (_, TcpControl::Syn) => self.receiver.owes_acknowledgement = true,
            (Stage::Answering, _) if !answers_syn => {}
            _ if segment.ack_number.is_none() => {}
            _ => self.input_data(segment, position, urgent, cx),
        }
    }

    fn input_data(&mut self, segment: &Segment, position: usize, urgent: u16, cx: &mut Context) {
        if self.stage == Stage::Answering {
            self.enter(Stage::Open, cx.now);
        }
        if self.sender.take_acknowledgement(segment, self.peer.end() == Some(End::Whole), &self.entry, cx.pool) {
            (self.since, self.tries) = (cx.now, 0);
        }
        // A probe has the last number that was acknowledged, and at most one byte (RFC 9293, 3.8.4).
        let is_probe = segment.control != TcpControl::Fin && segment.payload.len() <= 1;
        if is_probe && position + 1 == self.receiver.next(&self.entry) {
            self.answer_probe(cx.now);
        } else if !segment.is_empty() {
            let (lane, start) = (self.receiver.queue.lane, self.receiver.queue.start());
            if urgent != 0 && position <= lane.end.get() + BUFFER {
                lane.urgent.set(lane.urgent.get().max(position + usize::from(urgent)));
            }
            if !self.receiver.accept(position, segment, &mut self.peer, &self.entry, cx.pool) {
                self.acknowledge(cx);
            }
            if lane.start.get() != start || segment.control == TcpControl::Fin {
                self.told_peer = cx.now;
            }
        }
    }

    /// The guest asks whether the peer is still there. So the peer is asked too, and its silence is passed on.
    fn answer_probe(&mut self, now: Time) {
        let idle = now - self.told_guest.max(self.told_peer);
        if idle >= SHORTEST_IDLE && self.receiver.queue.is_empty() && self.sender.queue.is_empty() {
            self.peer.keep_alive(Duration::from_secs((idle + SECOND / 2) / SECOND));
        }
        self.receiver.owes_acknowledgement |= !self.peer.ignores_probes();
    }

    /// The guest has reset the connection, or no longer knows it.
    pub fn lose_end(&mut self, cx: &mut Context) {
        self.receiver.drain(&mut self.peer, &self.entry, cx.pool);
        let is_forgotten = self.has_fin() && cx.now - self.told_guest >= FIN_TIMEOUT;
        self.enter(if is_forgotten { Stage::Orphan(End::Whole) } else { Stage::Over(End::Cut) }, cx.now);
    }

    /// The guest's process has ended, and what it hadn't sent is lost. The peer sees a clean end only if nothing can be.
    pub fn lose_guest(&mut self, now: Time) {
        let is_settled = self.receiver.has_passed_all() && now - self.told_peer >= SETTLED;
        match self.stage {
            Stage::Open => {
                self.enter(Stage::Orphan(if self.has_fin() || is_settled { End::Whole } else { End::Cut }), now)
            }
            Stage::Calling | Stage::Answering | Stage::Knocking => self.enter(Stage::Over(End::Cut), now),
            Stage::Orphan(_) | Stage::Over(_) => {}
        }
        self.entry.guest.set(NO_GUEST);
    }

    /// Moves what can move.
    pub fn pump(&mut self, cx: &mut Context) {
        if cx.now >= self.deadline() {
            self.time_out(cx);
        }
        if matches!(self.stage, Stage::Open | Stage::Orphan(_))
            && self.receiver.drain(&mut self.peer, &self.entry, cx.pool) != 0
        {
            self.told_peer = cx.now;
        }
        if self.stage == Stage::Open {
            self.pump_open(cx);
        }
        if let Stage::Orphan(end) = self.stage {
            self.linger(end, cx);
        }
    }

    fn pump_open(&mut self, cx: &mut Context) {
        if self.has_fin() && self.receiver.queue.is_empty() {
            self.peer.shut();
        }
        self.send_to_guest(cx);
        let is_ending = self.is_guest_ending(cx);
        // The guest may be holding a small write back until then.
        if self.receiver.owes_acknowledgement
            || !self.has_fin() && self.receiver.has_reopened(is_ending, &self.entry, cx.pool)
        {
            self.acknowledge(cx);
        }
        // A reset follows the data that came before it, unless the guest waits to write and so will never read that.
        let has_all = self.peer.end().is_some() && self.sender.queue.is_empty();
        if self.has_fin() && self.entry.is_fin_acknowledged.get() != 0 {
            self.enter(Stage::Orphan(End::Whole), cx.now);
        } else if self.peer.has_failed() && (has_all || self.is_stalled() && !self.receiver.queue.is_empty()) {
            self.cut(cx);
        }
    }

    /// Whether data waits for the guest's window.
    fn is_stalled(&self) -> bool {
        self.sender.is_window_closed() && (!self.sender.queue.is_empty() || self.peer.may_have_data())
    }

    fn is_waiting(&self) -> bool {
        self.sender.next > self.sender.acknowledged(&self.entry) || self.is_stalled()
    }

    fn send_to_guest(&mut self, cx: &mut Context) {
        if self.sender.next == self.sender.acknowledged(&self.entry) && !self.sender.is_window_closed() {
            self.since = cx.now;
        }
        self.is_held_back = false;
        while !self.is_held_back {
            let Sender { queue, next, window_end, .. } = &mut self.sender;
            let (position, room) = (*next, (*window_end).min(queue.start() + BUFFER).saturating_sub(*next));
            if position > queue.end() {
                return;
            }
            self.is_held_back = cx.pod.guest(self.entry.guest.get().into()).is_some_and(|it| it.outbox.is_congested())
                || position == queue.end() && queue.fill_from(&mut self.peer, &self.entry, room, cx.pool).is_none();
            let length = queue.bytes(position).len().min(room).min(self.entry.segment.get().into());
            if self.is_held_back || length == 0 && position < queue.end() {
                return;
            }
            if length == 0 && room == 0 && queue.is_empty() {
                self.peer.peek();
            }
            if length == 0 && self.peer.end() != Some(End::Whole) {
                return;
            }
            self.sender.next += length.max(1);
            self.send(if length == 0 { TcpControl::Fin } else { TcpControl::Psh }, position, length, cx);
            self.told_guest = if length == 0 { self.told_guest } else { cx.now };
        }
    }

    /// When [`pump`](Self::pump) is due though nothing happens.
    pub fn deadline(&self) -> Time {
        match self.stage {
            Stage::Calling | Stage::Over(_) => NEVER,
            Stage::Orphan(_) => self.since + LINGER_STEP,
            // One that has finished is asked now and then whether it still knows the connection.
            Stage::Open if !self.is_waiting() && self.has_fin() => {
                self.since.max(self.told_guest).max(self.told_peer) + FIN_TIMEOUT + SECOND
            }
            Stage::Open if !self.is_waiting() => NEVER,
            _ => self.since + (FIRST_TIMEOUT << self.tries.min(MOST_DOUBLINGS)),
        }
    }

    fn time_out(&mut self, cx: &mut Context) {
        (self.since, self.tries) = (cx.now, self.tries.saturating_add(1));
        match self.stage {
            Stage::Answering | Stage::Knocking if self.tries > HANDSHAKE_TRIES => self.cut(cx),
            Stage::Answering | Stage::Knocking => self.send_syn(cx),
            // Nothing is lost while frames wait.
            Stage::Open if cx.pod.guest(self.guest()).is_some_and(|guest| guest.outbox.is_blocked()) => {}
            Stage::Open => {
                let is_all_taken = self.sender.next == self.sender.acknowledged(&self.entry);
                self.sender.rewind(&self.entry);
                if is_all_taken {
                    self.send(TcpControl::None, self.sender.next - 1, 0, cx);
                }
            }
            Stage::Calling | Stage::Orphan(_) | Stage::Over(_) => {}
        }
    }

    /// As Linux treats a closed socket: what was written is delivered, unless the peer sends what nobody will read.
    fn linger(&mut self, end: End, cx: &mut Context) {
        if self.peer.peek() || self.peer.has_failed() || cx.now - self.told_peer > LINGER {
            self.enter(Stage::Over(End::Cut), cx.now);
        } else if self.receiver.queue.is_empty() && (end == End::Whole || self.peer.has_all()) {
            self.enter(Stage::Over(end), cx.now);
        }
    }

    pub fn close(mut self, records: &mut Records, pool: &mut Pool) {
        self.peer.conclude(if self.stage == Stage::Over(End::Whole) { End::Whole } else { End::Cut });
        records.release(self.entry);
        self.sender.queue.clear(pool);
        self.receiver.queue.clear(pool);
    }
}

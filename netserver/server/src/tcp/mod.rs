//! A pod's TCP connections through the host's sockets: how they begin, which have work to do, and how they end.
//!
//! The server ends the guest's TCP itself. All that it needs to go on after a kill is in the [journal](crate::journal).

mod receiver;
mod sender;
mod stream;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use libos_net::segment::{Segment, number};
use libos_net::{Ends, IpHeader, Time};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use smoltcp::wire::IpProtocol;
pub use stream::Context;
use stream::{Stage, Stream};

use crate::journal::{Entry, Records};
use crate::peer::{End, Peer};
use crate::pod::Pod;
use crate::poller::{Poller, Token};
use crate::reach::{Reach, Refusal};
use crate::timers::Timers;

/// For each direction. The link's round trip is microseconds, so more would only wait.
const BUFFER: usize = 512 << 10;
/// The position of a stream's first byte, as [`Numbering`](libos_net::segment::Numbering) has it.
const DATA: usize = (1 << 32) + 1;

struct Slot {
    stream: Stream,
    is_due: bool,
}

pub struct Streams {
    poller: Poller,
    /// By the place of their records.
    all: Vec<Option<Slot>>,
    count: usize,
    current: HashMap<Ends, usize>,
    due: Vec<usize>,
    held_back: Vec<usize>,
    over: Vec<Stream>,
    timers: Timers,
}

/// Tells a guest that its SYN has failed.
pub fn refuse(pod: &mut Pod, guest: usize, ends: &Ends, syn: &Segment, refusal: Refusal) {
    let gateway = refusal.report(&pod.segment, ends);
    let Some(router) = pod.router(guest, ends) else { return };
    if refusal == Refusal::Closed {
        return router.reset(ends, syn);
    }
    let head = [u32::from(syn.src_port) << 16 | u32::from(syn.dst_port), number(syn.seq_number)].map(u32::to_be_bytes);
    router.report(gateway, &IpHeader::new(ends.remote.ip(), ends.local.ip(), IpProtocol::Tcp), head.as_flattened());
}

impl Streams {
    pub fn new(poller: &Poller) -> Self {
        let (all, count, current, due, held_back, over, timers) = Default::default();
        Self { poller: poller.clone(), all, count, current, due, held_back, over, timers }
    }

    pub fn len(&self) -> usize {
        self.count
    }

    fn add(&mut self, mut stream: Stream, cx: &mut Context) {
        let place = stream.entry.place;
        if self.poller.watch(&stream.peer, Token::Peer, place).is_err() {
            stream.cut(cx);
        }
        if stream.is_current() {
            self.current.insert(stream.ends, place);
        }
        self.all.resize_with(self.all.len().max(place + 1), || None);
        self.all[place] = Some(Slot { stream, is_due: false });
        self.count += 1;
        self.make_due(place);
    }

    pub fn resume(&mut self, entry: Entry, peer: Peer, records: &mut Records, cx: &mut Context) {
        Stream::resume(entry, peer, records, cx).into_iter().for_each(|stream| self.add(stream, cx));
    }

    /// Returns the stream, which now has work to do.
    fn make_due(&mut self, place: usize) -> Option<&mut Stream> {
        let slot = self.all.get_mut(place)?.as_mut()?;
        if !std::mem::replace(&mut slot.is_due, true) {
            self.due.push(place);
        }
        Some(&mut slot.stream)
    }

    /// The one that the guest's segments with these ends are for.
    fn find(&mut self, ends: &Ends) -> Option<&mut Stream> {
        self.make_due(*self.current.get(ends)?).filter(|stream| stream.is_current())
    }

    /// Takes a guest's segment. True if it is the SYN of a new connection, which the caller is to [`call`](Self::call).
    pub fn input(&mut self, ends: &Ends, segment: &Segment, urgent: u16, guest: usize, cx: &mut Context) -> bool {
        let is_syn = segment.control == smoltcp::wire::TcpControl::Syn && segment.ack_number.is_none();
        match self.find(ends) {
            Some(stream) if is_syn && stream.is_replaced_by(segment) => stream.lose_end(cx),
            Some(stream) => {
                stream.input(segment, urgent, guest, cx);
                return false;
            }
            None if is_syn => {}
            None => cx.pod.router(guest, ends).into_iter().for_each(|router| router.reset(ends, segment)),
        }
        is_syn
    }

    /// `dial` starts the host's connection.
    pub fn call(
        &mut self,
        (ends, syn, guest): (Ends, &Segment, usize),
        dial: impl FnOnce() -> Result<OwnedFd, Refusal>,
        records: &mut Records,
        cx: &mut Context,
    ) {
        let socket = if records.has_room() { dial() } else { Err(Refusal::Closed) };
        match socket.and_then(|socket| Ok((records.take(ends, DATA).ok_or(Refusal::Closed)?, socket))) {
            Ok((entry, socket)) => self.add(Stream::new(entry, socket, Some((syn, guest)), cx), cx),
            Err(refusal) => refuse(cx.pod, guest, &ends, syn, refusal),
        }
    }

    /// Takes a client of the guest's address `remote`. `seen_as` is its own address, if the guest could answer to that.
    pub fn admit(
        &mut self,
        socket: OwnedFd,
        seen_as: Option<SocketAddr>,
        remote: SocketAddr,
        records: &mut Records,
        cx: &mut Context,
    ) {
        let address = seen_as.map_or(cx.pod.segment.gateway.into(), |own| own.ip());
        // Two of the host's ports may lead to the guest's, so a client's own port may be taken.
        let aliases = std::iter::repeat_with(|| cx.pod.next_alias(address)).take(u16::MAX.into());
        let mut all = seen_as.into_iter().chain(aliases).map(|local| Ends { local, remote });
        if let Some(entry) = all.find(|ends| !self.current.contains_key(ends)).and_then(|ends| records.take(ends, DATA))
        {
            self.add(Stream::new(entry, socket, None, cx), cx);
        }
    }

    pub fn notice(&mut self, place: usize, flags: EventFlags) {
        self.make_due(place).into_iter().for_each(|stream| stream.peer.notice(flags));
    }

    pub fn set_user_timeout(&mut self, ends: &Ends, milliseconds: u32) {
        self.find(ends).into_iter().for_each(|stream| stream.peer.set_user_timeout(milliseconds));
    }

    /// Makes those due that `act` returns true for.
    fn visit(&mut self, mut act: impl FnMut(&mut Stream) -> bool) {
        for place in 0..self.all.len() {
            if self.all[place].as_mut().is_some_and(|slot| act(&mut slot.stream)) {
                self.make_due(place);
            }
        }
    }

    /// The guest is about to end, and won't wait for slow peers.
    pub fn take_over(&mut self, guest: usize) {
        self.visit(|stream| stream.guest() == guest);
    }

    /// Whether the host's kernel has all that the guests have written, up to each stream's end.
    pub fn are_handed_on(&self) -> bool {
        self.all.iter().flatten().all(|Slot { stream, .. }| stream.stage == Stage::Calling || stream.peer.is_shut())
    }

    /// Sees to the connections of the guests that have ended. Without its owner a pod has no way out.
    pub fn lose_guests(&mut self, has_owner: bool, cx: &mut Context) {
        self.visit(|stream| {
            let has_guest = cx.pod.guest(stream.guest()).is_some();
            let is_lost = !has_owner || !has_guest && stream.stage != Stage::Knocking;
            match is_lost && stream.is_current() {
                true if has_guest => stream.cut(cx),
                true => stream.lose_guest(cx.now),
                false => {}
            }
            is_lost
        });
    }

    /// Returns when there is more to do though no event comes.
    pub fn work(&mut self, reach: &mut Reach, cx: &mut Context) -> Time {
        let mut due = std::mem::take(&mut self.held_back);
        due.extend(std::iter::from_fn(|| self.timers.pop(cx.now)));
        // Those that have waited go first.
        due.retain(|place| self.all[*place].as_mut().is_some_and(|it| !std::mem::replace(&mut it.is_due, true)));
        due.append(&mut self.due);
        for &place in &due {
            let Some(Slot { stream, is_due }) = &mut self.all[place] else { continue };
            *is_due = false;
            if stream.stage == Stage::Calling {
                pass_answer(stream, reach, cx);
            }
            stream.pump(cx);
            self.timers.set(place, stream.deadline());
            self.held_back.extend((stream.is_held_back && stream.stage == Stage::Open).then_some(place));
            if !stream.is_current() && self.current.get(&stream.ends) == Some(&place) {
                self.current.remove(&stream.ends);
            }
            self.over
                .extend(self.all[place].take_if(|it| matches!(it.stream.stage, Stage::Over(_))).map(|it| it.stream));
        }
        due.clear();
        self.due = due;
        self.timers.next()
    }

    pub fn is_held_back(&self) -> bool {
        !self.held_back.is_empty()
    }

    /// Closes those that are over. Their last segments have left.
    pub fn sweep(&mut self, records: &mut Records, cx: &mut Context) {
        self.count -= self.over.len();
        self.over.drain(..).for_each(|stream| stream.close(records, cx.pool));
    }
}

/// Gives the guest the peer's answer to its call, if that has come.
fn pass_answer(stream: &mut Stream, reach: &mut Reach, cx: &mut Context) {
    let Some(answer) = stream.peer.answer() else { return };
    // The host may have gained that address during the handshake.
    match answer.map_err(Refusal::from).and_then(|()| reach.decide(stream.ends.local, IpProtocol::Tcp, cx.now)) {
        Ok(_) => {
            stream.enter(Stage::Answering, cx.now);
            stream.send_syn(cx);
        }
        Err(refusal) => {
            stream.enter(Stage::Over(End::Cut), cx.now);
            // The guest keeps its own time, and sends its SYN again if it is more patient than the host.
            if answer != Err(Errno::TIMEDOUT) {
                refuse(cx.pod, stream.guest(), &stream.ends, &stream.syn(), refusal);
            }
        }
    }
}

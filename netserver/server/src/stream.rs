//! One TCP connection: the guest's end of it in our stack, and a socket of the host's for the peer.
//!
//! Each side is read only as fast as the other takes, so the windows hold the sender back.

use std::collections::VecDeque;
use std::io::{IoSlice, Read};
use std::time::Duration;

use libos_net::{Bytes, NEVER, Options, Push, SocketId, Stack, Time};
use rustix::net::RecvFlags;

use crate::peer::{End, Peer};
use crate::service::{LINGER, MILLISECOND, SECOND};

/// For each direction. The link's round trip is microseconds, so more would only wait.
pub const BUFFER: usize = 512 << 10;
/// After this long, Linux forgets a connection that its program has closed and its peer hasn't.
const FIN_TIMEOUT: Time = 60 * SECOND;
/// A guest that has sent nothing for this long, into an open window, has nothing left to send.
const SETTLED: Time = 100 * MILLISECOND;
/// No keep-alive comes sooner, so an earlier probe is of a closed window.
const SHORTEST_IDLE: Time = 900 * MILLISECOND;

pub fn options() -> Options {
    let (send_buffer, receive_buffer) = (Some(BUFFER), Some(BUFFER));
    Options { send_buffer, receive_buffer, no_delay: true, urgent_inline: true, ..Options::default() }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Handshake,
    Open,
    /// The guest has sent its FIN.
    Finished,
    /// The guest's end is gone, and only what it wrote remains.
    Orphan(End),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Continues,
    Ended(End),
}

pub struct Stream {
    pub id: SocketId,
    stage: Stage,
    /// Read from the peer just as the stack ran short of memory.
    for_guest: VecDeque<u8>,
    /// Taken off the stack to let an ending guest send the rest.
    for_peer: VecDeque<u8>,
    /// When data last went to each.
    told_guest: Time,
    told_peer: Time,
}

impl Stream {
    pub fn new(id: SocketId, now: Time) -> Self {
        let (for_guest, for_peer) = Default::default();
        Self { id, stage: Stage::Handshake, for_guest, for_peer, told_guest: now, told_peer: now }
    }

    /// Moves what can move. `scratch` is at least [`BUFFER`] long.
    pub fn pump(&mut self, stack: &mut Stack, peer: &mut Peer, scratch: &mut [u8], now: Time) -> Outcome {
        let status = stack.status(self.id);
        if status.is_in_handshake {
            return Outcome::Continues;
        }
        self.send_to_peer(stack, peer, now);
        match self.stage {
            Stage::Orphan(end) => return self.linger(stack, peer, end, now),
            _ if status.is_closed => {
                let is_forgotten = status.is_finished && now - self.told_guest >= FIN_TIMEOUT;
                if stack.take_error(self.id).is_some() && !is_forgotten {
                    return Outcome::Ended(End::Cut);
                }
                (self.stage, self.told_peer) = (Stage::Orphan(End::Whole), now);
                return self.linger(stack, peer, End::Whole, now);
            }
            Stage::Handshake | Stage::Open if status.is_finished => self.enter(stack, Stage::Finished),
            Stage::Handshake => self.enter(stack, Stage::Open),
            Stage::Open | Stage::Finished => {}
        }
        if status.is_finished && self.held(stack) == 0 {
            peer.shut();
        }
        self.send_to_guest(stack, peer, scratch, now);
        // The guest may be holding a small write back until then.
        stack.acknowledge(self.id);

        // A reset follows the data that came before it, unless the guest waits to write and so will never read that.
        let status = stack.status(self.id);
        let has_all = peer.end().is_some() && self.for_guest.is_empty() && status.unacknowledged == 0;
        if peer.has_failed() && (has_all || status.is_stalled && status.unread != 0) {
            return Outcome::Ended(End::Cut);
        }
        Outcome::Continues
    }

    /// A guest that is paused answers nothing, and loses no connection by it. One that has finished is asked now and
    /// then whether it still knows the connection.
    fn enter(&mut self, stack: &mut Stack, stage: Stage) {
        self.stage = stage;
        let keep_alive = stage == Stage::Finished;
        let patient = Options { user_timeout: Some(NEVER), keep_alive, keep_idle: FIN_TIMEOUT + SECOND, ..options() };
        stack.set_options(self.id, patient);
    }

    /// The guest's bytes that the peer's socket has yet to take.
    fn held(&self, stack: &Stack) -> usize {
        self.for_peer.len() + stack.status(self.id).unread
    }

    fn send_to_peer(&mut self, stack: &mut Stack, peer: &mut Peer, now: Time) {
        while peer.takes_data() && self.held(stack) != 0 {
            let sent = if self.for_peer.is_empty() {
                let mark = stack.status(self.id).mark;
                let length = mark.unwrap_or(BUFFER).clamp(1, BUFFER);
                let pieces: Vec<_> = stack.unread_pieces(self.id, length).map(IoSlice::new).collect();
                let sent = peer.send(&pieces, mark == Some(0));
                _ = stack.read(self.id, sent, false, &mut <[u8]>::len);
                sent
            } else {
                let sent = peer.send(&[IoSlice::new(self.for_peer.as_slices().0)], false);
                self.for_peer.drain(..sent).len()
            };
            if sent != 0 {
                self.told_peer = now;
            }
        }
    }

    fn send_to_guest(&mut self, stack: &mut Stack, peer: &mut Peer, scratch: &mut [u8], now: Time) {
        let write = |stack: &mut Stack, length, push, source: &mut dyn Read| {
            let mut fill = |into: &mut [u8]| source.read(into).unwrap_or(0);
            stack.write(self.id, length, push, Bytes::Copied(&mut fill)).unwrap_or(0)
        };
        if !self.for_guest.is_empty() {
            self.for_guest.make_contiguous();
            write(stack, self.for_guest.len(), Push::Now, &mut self.for_guest);
            self.for_guest.shrink_to(2 * self.for_guest.len());
            self.told_guest = now;
        }
        while self.for_guest.is_empty()
            && let (most, push) = if peer.is_at_mark() { (1, Push::Urgent) } else { (BUFFER, Push::Now) }
            && let room = stack.status(self.id).room.min(most)
            && let length @ 1.. = peer.receive(&mut scratch[..room], RecvFlags::empty())
        {
            let mut rest = &scratch[..length];
            write(stack, length, push, &mut rest);
            self.for_guest.extend(rest);
            self.told_guest = now;
        }
        if self.for_guest.is_empty() && peer.end() == Some(End::Whole) && !stack.status(self.id).is_shut {
            _ = stack.shutdown(self.id, false, true);
        }
    }

    /// As Linux treats a closed socket: what was written is delivered, unless the peer sends what nobody will read.
    fn linger(&mut self, stack: &Stack, peer: &mut Peer, end: End, now: Time) -> Outcome {
        if peer.receive(&mut [0], RecvFlags::empty()) != 0 || peer.has_failed() || now - self.told_peer > LINGER {
            Outcome::Ended(End::Cut)
        } else if self.held(stack) == 0 && (end == End::Whole || peer.has_all()) {
            Outcome::Ended(end)
        } else {
            Outcome::Continues
        }
    }

    /// Opens the guest's window by up to `most` bytes, which the peer gets later. Returns how many.
    pub fn drain(&mut self, stack: &mut Stack, most: usize) -> usize {
        let mut keep = |piece: &[u8]| {
            self.for_peer.extend(piece);
            piece.len()
        };
        let mut taken = 0;
        // A read stops before an urgent byte.
        while taken < most && stack.status(self.id).unread != 0 {
            taken += stack.read(self.id, most - taken, false, &mut keep).unwrap_or(0);
        }
        taken
    }

    /// The guest's process has ended, and what it hadn't sent is lost. The peer sees a clean end only if nothing can be.
    pub fn lose_guest(&mut self, stack: &mut Stack, now: Time) {
        let is_settled = self.stage == Stage::Open && self.held(stack) == 0 && now - self.told_peer >= SETTLED;
        if !matches!(self.stage, Stage::Orphan(_)) {
            let is_whole = stack.status(self.id).is_finished || is_settled;
            (self.stage, self.told_peer) = (Stage::Orphan(if is_whole { End::Whole } else { End::Cut }), now);
        }
    }

    /// The guest asks whether the peer is still there. So the peer is asked too, and its silence is passed on.
    pub fn probe(&mut self, stack: &mut Stack, peer: &mut Peer, now: Time) {
        let idle = now - self.told_guest.max(self.told_peer);
        if idle >= SHORTEST_IDLE && self.held(stack) == 0 {
            peer.keep_alive(Duration::from_secs((idle + SECOND / 2) / SECOND));
        }
        if !peer.ignores_probes() {
            stack.answer_probe(self.id);
        }
    }
}

//! The frames on their way to a guest.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use libos_net::{Bundle, Device, Message};
use rustix::io::Errno;
use rustix::net::{MMsgHdr, SendAncillaryBuffer, SendFlags, sendmmsg};

/// The source of what no other guest has sent.
pub const GATEWAY: usize = usize::MAX;
/// For the frames that a busy guest hasn't taken. Further ones are dropped, as by any congested link.
const MOST_WAITING_BYTES: usize = 16 << 20;
/// One source has at most the first, and the second whatever the others have.
const LARGEST_SHARE: usize = 4 << 20;
const SMALLEST_SHARE: usize = 64 << 10;
/// What a waiting frame costs beyond its bytes.
const OVERHEAD: usize = 64;
const BATCH: usize = 64;

#[derive(Default)]
struct Backlog {
    frames: VecDeque<Vec<u8>>,
    bytes: usize,
}

struct State {
    socket: Rc<OwnedFd>,
    /// None for a unikernel. Frames wait there or in `ready` for the end of the turn, so the guest is woken once for many.
    bundle: Option<Bundle>,
    /// Datagrams that go next.
    ready: VecDeque<Vec<u8>>,
    /// The socket has no room. Each source's frames then wait apart, and later take turns.
    is_blocked: bool,
    backlogs: BTreeMap<usize, Backlog>,
    waiting_bytes: usize,
    source: usize,
    last_served: usize,
}

#[derive(Clone)]
pub struct Outbox(Rc<RefCell<State>>);

/// Returns how many are done with. Those for a guest that has ended are.
fn send<'a>(socket: &OwnedFd, datagrams: impl Iterator<Item = &'a [u8]>) -> usize {
    let slices: Vec<_> = datagrams.take(BATCH).map(|datagram| [IoSlice::new(datagram)]).collect();
    let mut controls: Vec<_> = slices.iter().map(|_| SendAncillaryBuffer::default()).collect();
    let mut messages: Vec<_> = slices.iter().zip(&mut controls).map(|(it, none)| MMsgHdr::new(it, none)).collect();
    match sendmmsg(socket, &mut messages, SendFlags::NOSIGNAL) {
        Ok(count) => count,
        Err(Errno::AGAIN) => 0,
        Err(_) => slices.len(),
    }
}

impl State {
    /// Sends all that isn't in a backlog, and then `last` unless it is empty. What finds no room stays `ready`.
    fn push(&mut self, last: &[u8]) {
        let Self { socket, bundle, ready, .. } = self;
        while !ready.is_empty()
            && let count @ 1.. = send(socket, ready.iter().map(Vec::as_slice))
        {
            ready.drain(..count);
        }
        let mut pass = |datagram: &[u8]| {
            if !datagram.is_empty() && (!ready.is_empty() || send(socket, [datagram].into_iter()) == 0) {
                ready.push_back(datagram.into());
            }
        };
        bundle.iter_mut().for_each(|bundle| bundle.send(&mut pass));
        pass(last);
        self.is_blocked = !self.ready.is_empty();
    }

    fn add(&mut self, frame: &[u8]) {
        let is_kept = match &mut self.bundle {
            Some(bundle) => bundle.add(frame),
            None => (self.ready.len() + 1 < BATCH).then(|| self.ready.push_back(frame.into())).is_some(),
        };
        if !is_kept {
            self.push(frame);
        }
    }

    fn keep(&mut self, frame: &[u8], may_drop: bool) {
        let share = if self.waiting_bytes < MOST_WAITING_BYTES { LARGEST_SHARE } else { SMALLEST_SHARE };
        let backlog = self.backlogs.entry(self.source).or_default();
        if backlog.bytes < share || !may_drop {
            backlog.bytes += frame.len() + OVERHEAD;
            self.waiting_bytes += frame.len() + OVERHEAD;
            backlog.frames.push_back(frame.into());
        }
    }

    fn next_in_turn(&mut self) -> Option<Vec<u8>> {
        let later = self.backlogs.range(self.last_served.wrapping_add(1)..).next();
        self.last_served = *later.or_else(|| self.backlogs.first_key_value())?.0;
        let backlog = self.backlogs.get_mut(&self.last_served)?;
        let frame = backlog.frames.pop_front()?;
        backlog.bytes -= frame.len() + OVERHEAD;
        self.waiting_bytes -= frame.len() + OVERHEAD;
        if backlog.frames.is_empty() {
            self.backlogs.remove(&self.last_served);
        }
        Some(frame)
    }
}

impl Outbox {
    pub fn new(socket: Rc<OwnedFd>, may_bundle: bool) -> Self {
        let (bundle, (ready, is_blocked, backlogs, waiting_bytes)) =
            (may_bundle.then(Bundle::default), Default::default());
        let (source, last_served) = (GATEWAY, GATEWAY);
        let state = State { socket, bundle, ready, is_blocked, backlogs, waiting_bytes, source, last_served };
        Self(Rc::new(RefCell::new(state)))
    }

    /// Whose the next frames are.
    pub fn set_source(&self, source: usize) {
        self.0.borrow_mut().source = source;
    }

    pub fn is_blocked(&self) -> bool {
        self.0.borrow().is_blocked
    }

    /// Whether the gateway should hold back what it can.
    pub fn is_congested(&self) -> bool {
        self.0.borrow().backlogs.get(&GATEWAY).is_some_and(|backlog| backlog.bytes >= SMALLEST_SHARE)
    }

    /// For what the guest can't do without, and can't cause.
    pub fn insist(&self, message: &Message) {
        let (state, bytes) = (&mut *self.0.borrow_mut(), message.encode());
        if state.is_blocked { state.keep(&bytes, false) } else { state.add(&bytes) }
    }

    pub fn flush(&self) {
        let state = &mut *self.0.borrow_mut();
        state.push(&[]);
        while !state.is_blocked && !state.backlogs.is_empty() {
            while !state.is_blocked
                && let Some(frame) = state.next_in_turn()
            {
                state.add(&frame);
            }
            state.push(&[]);
        }
    }
}

impl Device for Outbox {
    fn transmit(&mut self, frame: &[u8]) {
        let state = &mut *self.0.borrow_mut();
        if state.is_blocked { state.keep(frame, true) } else { state.add(frame) }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    #[test]
    fn a_flood_from_one_source_neither_drops_nor_delays_anothers_frames() {
        let (ours, guests) = UnixDatagram::pair().unwrap();
        [&ours, &guests].into_iter().for_each(|it| it.set_nonblocking(true).unwrap());
        let mut outbox = Outbox::new(Rc::new(ours.into()), false);
        for (source, count) in [(1_u8, 30_000), (2, 3)] {
            outbox.set_source(source.into());
            (0..count).for_each(|_| outbox.transmit(&[source; 1000]));
        }
        outbox.set_source(1);
        outbox.insist(&Message::Frame(&[3]));
        let (mut sources, mut byte) = (Vec::new(), [0]);
        while outbox.is_blocked() {
            outbox.flush();
            sources.extend(std::iter::from_fn(|| guests.recv(&mut byte).ok().map(|_| byte[0])));
        }
        let places: Vec<_> = (0..sources.len()).filter(|place| sources[*place] == 2).collect();
        assert!(places.len() == 3 && places[2] < 1000 && (3000..6000).contains(&sources.len()), "{places:?}");
        assert_eq!(sources.last(), Some(&3));
    }
}

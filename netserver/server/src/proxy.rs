//! Serves a guest on a tap. The kernel takes IPv4's clients to it, so only IPv6's TCP connections are passed on here.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};

use libos_net::{Ends, NEVER, Notice, Time};
use net_job::TapJob;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, getsockname, recv, send};

use crate::budget::Budget;
use crate::inheritance::Inheritance;
use crate::journal::{Area, CHUNK, Entry, Kind, Pool, Queue, Records, Side};
use crate::listeners::{self, Client, Listeners};
use crate::peer::{self, End, LINGER, LINGER_STEP, Peer};
use crate::poller::{Happening, Poller, Token};

/// The most chunks that go one way before the others get a turn.
const BATCH: usize = 64;
const SIDES: [Side; 2] = [Side::Guest, Side::Peer];

struct Pair {
    /// Its ends are those of our call to the guest.
    entry: Entry,
    /// The client, and the guest.
    peers: [Peer; 2],
    /// What each has sent.
    queues: [Queue; 2],
    moved: Time,
    /// What the guest has asked for.
    keep_alive: Option<Option<[u16; 3]>>,
}

/// What there is until the guest ends.
struct Running {
    listeners: Listeners,
    /// The guest's pidfd, the tap, its rules and the UDP ports, whose clients the kernel takes to the tap.
    _held: Vec<OwnedFd>,
    notices: Option<OwnedFd>,
}

pub struct Proxy {
    running: Option<Running>,
    pairs: Pairs,
    records: Records,
}

struct Pairs {
    guest: Ipv4Addr,
    poller: Poller,
    pool: Pool,
    all: BTreeMap<usize, Pair>,
    places: HashMap<Ends, usize>,
    due: Vec<usize>,
}

impl Pair {
    /// Returns when it has more to move though no event comes.
    fn pass(&mut self, pool: &mut Pool, now: Time) -> Time {
        let mut due = NEVER;
        for (side, queue) in self.queues.iter_mut().enumerate() {
            let [from, to] = self.peers.get_disjoint_mut([side, 1 - side]).expect("there are two");
            for left in (0..BATCH).rev() {
                let room = if queue.is_empty() && to.takes_data() { CHUNK } else { 0 };
                let filled = queue.fill_from(from, &self.entry, room, pool);
                let sent = queue.drain_to(to, &self.entry);
                queue.tidy(false, pool);
                due = due.min(if filled.is_none() {
                    now + LINGER_STEP
                } else if left == 0 {
                    now
                } else {
                    NEVER
                });
                if sent == 0 {
                    break;
                }
                self.moved = now;
            }
            // Before a call is answered, that would end it.
            if from.end() == Some(End::Whole) && queue.is_empty() && to.takes_data() {
                to.shut();
            }
        }
        due
    }

    /// A reset follows the data that came before it, as far as the other side takes that at once.
    fn end(&self, is_orphan: bool, now: Time) -> Option<End> {
        let [client, guest] = &self.peers;
        let is_over = |it: &Peer, other: &Peer| it.has_failed() && (it.end().is_some() || !other.takes_data());
        if is_over(client, guest) || is_over(guest, client) {
            Some(End::Cut)
        } else if client.is_shut() && (guest.is_shut() || is_orphan) {
            Some(End::Whole)
        } else {
            let is_spent = || !guest.may_have_data() && self.queues[1].is_empty() && client.has_all();
            (is_orphan && (is_spent() || now - self.moved > LINGER)).then_some(End::Cut)
        }
    }
}

impl Pairs {
    fn add(&mut self, entry: Entry, peers: [Peer; 2], queues: [Queue; 2], now: Time) {
        let place = entry.place;
        let mut pair = Pair { entry, peers, queues, moved: now, keep_alive: None };
        for (side, peer) in pair.peers.iter_mut().enumerate() {
            self.poller.watch(&*peer, Token::Peer, 2 * place + side).unwrap_or_else(|errno| {
                peer.fail(errno);
                self.due.push(place);
            });
        }
        self.places.insert(pair.entry.ends(), place);
        self.all.insert(place, pair);
    }

    fn admit(&mut self, client: Client, records: &mut Records, now: Time) -> Option<()> {
        let remote = (self.guest, client.guest_port).into();
        let call = peer::call(remote).ok()?;
        let entry = records.take(Ends { local: getsockname(&call).ok()?.try_into().ok()?, remote }, 0)?;
        let peers = [(0, client.socket), (1, call)].map(|(side, socket)| {
            entry.sockets[side].set(socket.as_raw_fd());
            Peer::new(socket, &entry.record().marks[side])
        });
        entry.publish(Kind::Pair);
        let queues = SIDES.map(|side| Queue::new(&entry, side));
        self.add(entry, peers, queues, now);
        Some(())
    }

    /// `None` if none is left.
    fn take_notice(&mut self, socket: &OwnedFd) -> Option<()> {
        let mut bytes = [0; 64];
        let length = match recv(socket, &mut bytes, RecvFlags::empty()) {
            Err(Errno::AGAIN) => return None,
            outcome => outcome.map_or(0, |(length, _)| length),
        };
        if let Some(Notice { ends, user_timeout, keep_alive }) = Notice::decode(&bytes[..length])
            && let Some(pair) = self.places.get(&ends).and_then(|place| self.all.get_mut(place))
        {
            pair.peers[0].set_user_timeout(user_timeout);
            if pair.keep_alive.replace(keep_alive) != Some(keep_alive) {
                pair.peers[0].probe_as(keep_alive);
            }
        }
        Some(())
    }
}

impl Proxy {
    pub fn recover(
        job: TapJob,
        (area, descriptors): (&'static Area, usize),
        poller: &Poller,
        inheritance: &mut Inheritance,
        now: Time,
    ) -> io::Result<Self> {
        let interrupted = area.conclude_last_transfer();
        let (mut records, left) =
            Records::recover(area, Budget::new(descriptors.saturating_sub(job.listeners.len()) / 2, false));
        let (all, places, due) = Default::default();
        let mut pairs =
            Pairs { guest: job.address, poller: poller.clone(), pool: Pool::recover(area), all, places, due };
        for (_, entry) in left {
            let [client, guest] = [0, 1].map(|side| {
                let socket = inheritance.claim(entry.sockets[side].get())?;
                io::Result::Ok(Peer::resume(socket, &entry.record().marks[side], interrupted == Some(entry.place)))
            });
            let [first, second] = SIDES.map(|side| Queue::resume(&entry, side, &mut pairs.pool).ok_or(Errno::INVAL));
            pairs.add(entry, [client?, guest?], [first?, second?], now);
        }
        pairs.pool.end_recovery();
        if area.is_over.get() != 0 {
            return Ok(Self { running: None, pairs, records });
        }
        let [tcp, udp] = listeners::claim(&job.listeners, inheritance)?;
        let mut held =
            [job.pidfd].iter().chain(&job.held).map(|it| inheritance.claim(*it)).collect::<io::Result<Vec<_>>>()?;
        poller.watch(&held[0], Token::Exit, 0)?;
        held.extend(udp.into_iter().map(|(socket, _)| socket));
        let notices = job.notices.map(|number| inheritance.claim(number)).transpose()?;
        notices.iter().try_for_each(|socket| poller.watch(socket, Token::Flow, 0))?;
        let listeners = Listeners::new(tcp, poller)?;
        listeners.find_stray(&records, inheritance).and_then(|client| pairs.admit(client, &mut records, now));
        area.accepting.set(0);
        Ok(Self { running: Some(Running { listeners, _held: held, notices }), pairs, records })
    }

    fn remove(&mut self, place: usize, end: End) {
        let Some(Pair { entry, mut peers, mut queues, .. }) = self.pairs.all.remove(&place) else { return };
        // After a reset by the guest, a newer call may have the same ends.
        if self.pairs.places.get(&entry.ends()) == Some(&place) {
            self.pairs.places.remove(&entry.ends());
        }
        if let Some(Running { notices: Some(socket), .. }) = self.running.as_ref().filter(|_| peers[0].is_lost()) {
            // Without it, the guest still gets the reset.
            _ = send(socket, &Notice::expired(entry.ends()).encode(), SendFlags::empty());
        }
        peers.iter_mut().for_each(|peer| peer.conclude(end));
        self.records.release(entry);
        queues.iter_mut().for_each(|queue| queue.clear(&mut self.pairs.pool));
    }

    pub fn notice(&mut self, Happening { token, place, flags, .. }: Happening, now: Time) {
        match (token, &mut self.running) {
            (Token::Peer, _) => {
                self.pairs.all.get_mut(&(place / 2)).into_iter().for_each(|pair| pair.peers[place % 2].notice(flags));
                self.pairs.due.push(place / 2);
            }
            (Token::Listener, Some(running)) => running.listeners.notice(place),
            (Token::Flow, Some(Running { notices: Some(socket), .. })) => {
                (0..BATCH).try_for_each(|_| self.pairs.take_notice(socket));
            }
            (Token::Exit, _) => {
                self.records.area.is_over.set(1);
                self.running.take().and_then(|it| it.notices).inspect(|socket| self.pairs.poller.forget(socket));
                for pair in self.pairs.all.values_mut() {
                    // Its last segments may have come after the events of this turn.
                    pair.peers[1].notice(EventFlags::IN);
                    pair.moved = now;
                }
            }
            _ => {}
        }
    }

    /// As [`Server::work`](crate::server::Server::work).
    pub fn work(&mut self, now: Time) -> Option<Time> {
        let is_orphan = self.running.is_none();
        let mut due = std::mem::take(&mut self.pairs.due);
        if is_orphan {
            due = self.pairs.all.keys().copied().collect();
        }
        due.sort_unstable();
        due.dedup();
        let mut deadline = if is_orphan { now + LINGER_STEP } else { NEVER };
        for place in due {
            let Some(pair) = self.pairs.all.get_mut(&place) else { continue };
            let again = pair.pass(&mut self.pairs.pool, now);
            deadline = deadline.min(again);
            match pair.end(is_orphan, now) {
                Some(end) => self.remove(place, end),
                None => self.pairs.due.extend((again != NEVER).then_some(place)),
            }
        }
        if let Some(Running { listeners, .. }) = &mut self.running {
            let admit = |client, records: &mut Records| _ = self.pairs.admit(client, records, now);
            deadline = deadline.min(listeners.accept(&mut self.records, now, admit));
        }
        (!is_orphan || !self.pairs.all.is_empty()).then_some(deadline.min(self.pairs.pool.trim(now)))
    }
}

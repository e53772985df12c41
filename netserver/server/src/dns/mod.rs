//! The name server of a guest that is on a network, or has an egress policy.
//!
//! A question that is under way when the worker is killed is lost, and the guest's resolver asks again.

mod channel;
mod question;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use channel::Channel;
use libos_net::{Ends, NEVER, Time};
use net_job::DNS;
use question::Verdict;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use simple_dns::RCODE;

use crate::budget::Budget;
use crate::directory::Directory;
use crate::peer;
use crate::pod::Pod;
use crate::poller::{Poller, Token};
use crate::reach::{Reach, Refusal};
use crate::timers::SECOND;

/// Beyond these, the oldest is dropped.
const MOST_LOOKUPS: usize = 1024;
const MOST_SESSIONS: usize = 64;
/// For each name server but the last, and for that.
const PATIENCE: Time = 2 * SECOND;
const LAST_PATIENCE: Time = 10 * SECOND;
/// The most questions that one session asks before the others get a turn.
const BATCH: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Asker {
    /// With the pod's guest.
    Datagram(Ends, usize),
    Session(usize),
}

struct Lookup {
    asker: Asker,
    query: Vec<u8>,
    /// Which of the forwarders is asked, and until when.
    server: usize,
    deadline: Time,
    channel: Channel,
}

/// The far end of a guest's TCP connection to us.
struct Session {
    channel: Channel,
    has_ended: bool,
}

pub struct Context<'a> {
    pub pod: &'a mut Pod,
    pub reach: &'a mut Reach,
    pub directory: &'a Directory,
    pub buffer: &'a mut [u8],
    pub now: Time,
}

/// Lookups and sessions are numbered in the order in which they began.
pub struct Resolver {
    poller: Poller,
    budget: Budget,
    lookups: BTreeMap<usize, Lookup>,
    sessions: BTreeMap<usize, Session>,
    last_number: usize,
    /// Sessions that may have more questions.
    due: Vec<usize>,
    deadline: Time,
}

impl Resolver {
    pub fn new(poller: &Poller, budget: &Budget) -> Self {
        let (lookups, sessions, due) = Default::default();
        Self { poller: poller.clone(), budget: budget.clone(), lookups, sessions, last_number: 0, due, deadline: NEVER }
    }

    fn watch(&mut self, socket: OwnedFd, is_stream: bool, token: Token) -> Result<(usize, Channel), Errno> {
        self.last_number += 1;
        let channel = Channel::new(socket, is_stream, self.budget.take().ok_or(Errno::MFILE)?);
        self.poller.watch(&channel, token, self.last_number).map(|()| (self.last_number, channel))
    }

    /// Returns the socket that stands in for a host's, for the guest's connection.
    pub fn open_session(&mut self) -> Result<OwnedFd, Refusal> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (ours, theirs) = socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        let (number, channel) = self.watch(ours, true, Token::Session)?;
        self.sessions.insert(number, Session { channel, has_ended: false });
        if self.sessions.len() > MOST_SESSIONS {
            self.sessions.pop_first();
        }
        Ok(theirs)
    }

    pub fn take_datagram(&mut self, ends: Ends, guest: usize, query: &[u8], cx: &mut Context) {
        self.ask(Asker::Datagram(ends, guest), query, cx);
    }

    fn ask(&mut self, asker: Asker, query: &[u8], cx: &mut Context) {
        match question::judge(query, matches!(asker, Asker::Session(_)), cx.reach, cx.directory, cx.now) {
            Verdict::Answer(reply) => self.answer(asker, &reply, cx),
            Verdict::Forward(query) => self.forward(asker, query, 0, cx),
            Verdict::Ignore => {}
        }
    }

    fn answer(&mut self, asker: Asker, reply: &[u8], cx: &mut Context) {
        match asker {
            Asker::Datagram(ends, guest) => {
                cx.pod.router(guest, &ends).into_iter().for_each(|it| it.send_datagram(&ends, reply))
            }
            Asker::Session(number) => {
                if self.sessions.get_mut(&number).is_some_and(|session| session.channel.send(reply).is_err()) {
                    self.sessions.remove(&number);
                }
            }
        }
    }

    /// Asks the forwarders from `first` on, until one takes the query.
    fn forward(&mut self, asker: Asker, query: Vec<u8>, first: usize, cx: &mut Context) {
        let (is_stream, servers) = (matches!(asker, Asker::Session(_)), &cx.reach.access.forwarders);
        let kind = if is_stream { SocketType::STREAM } else { SocketType::DGRAM };
        let started = servers.iter().enumerate().skip(first).find_map(|(server, address)| {
            let socket = peer::open((*address, DNS).into(), kind, None).ok()?;
            let (number, mut channel) = self.watch(socket, is_stream, Token::Lookup).ok()?;
            channel.send(&query).ok().map(|()| (number, server, channel))
        });
        let Some((number, server, channel)) = started else {
            return question::failure(&query, RCODE::ServerFailure)
                .into_iter()
                .for_each(|it| self.answer(asker, &it, cx));
        };
        let deadline = cx.now + if server + 1 < servers.len() { PATIENCE } else { LAST_PATIENCE };
        self.deadline = self.deadline.min(deadline);
        self.lookups.insert(number, Lookup { asker, query, server, deadline, channel });
        if self.lookups.len() > MOST_LOOKUPS {
            self.lookups.pop_first();
        }
    }

    /// Something has happened to a lookup's socket, or its time is up.
    pub fn advance(&mut self, number: usize, cx: &mut Context) {
        let Some(lookup) = self.lookups.get_mut(&number) else { return };
        let mut replies =
            std::iter::repeat_with(|| lookup.channel.flush().and_then(|()| lookup.channel.receive(cx.buffer)));
        let is_ours = |reply: &Vec<u8>| reply.get(..2) == lookup.query.get(..2);
        let outcome =
            replies.by_ref().take(BATCH).find(|it| it.as_ref().map_or(true, is_ours)).unwrap_or(Err(Errno::PROTO));
        if outcome == Err(Errno::AGAIN) && cx.now < lookup.deadline {
            return;
        }
        let Some(Lookup { asker, query, server, .. }) = self.lookups.remove(&number) else { return };
        // As the C library does, the next server is asked after a failure, or a refusal.
        let has_failed = |reply: &[u8]| matches!(reply.get(3).map(|flags| flags & 15), Some(2 | 4 | 5));
        match outcome {
            Ok(reply) if !has_failed(&reply) || server + 1 == cx.reach.access.forwarders.len() => {
                question::learn(&query, &reply, cx.reach);
                self.answer(asker, &reply, cx);
            }
            _ => self.forward(asker, query, server + 1, cx),
        }
        if let Asker::Session(number) = asker {
            self.notice_session(number);
        }
    }

    pub fn notice_session(&mut self, number: usize) {
        self.due.push(number);
    }

    fn serve(&mut self, number: usize, cx: &mut Context) -> Option<()> {
        for _ in 0..BATCH {
            let session = self.sessions.get_mut(&number)?;
            match session.channel.flush().and_then(|()| session.channel.receive(cx.buffer)) {
                Ok(query) => self.ask(Asker::Session(number), &query, cx),
                Err(errno) => {
                    session.has_ended |= errno != Errno::AGAIN;
                    let is_asking = self.lookups.values().any(|it| it.asker == Asker::Session(number));
                    if session.has_ended
                        && !is_asking
                        && (session.channel.is_flushed() || session.channel.flush().is_err())
                    {
                        self.sessions.remove(&number);
                    }
                    return None;
                }
            }
        }
        self.due.push(number);
        Some(())
    }

    /// Returns when it is next due.
    pub fn work(&mut self, cx: &mut Context) -> Time {
        if cx.now >= self.deadline {
            let late: Vec<_> =
                self.lookups.iter().filter(|(_, it)| it.deadline <= cx.now).map(|(number, _)| *number).collect();
            late.into_iter().for_each(|number| self.advance(number, cx));
            self.deadline = self.lookups.values().map(|it| it.deadline).min().unwrap_or(NEVER);
        }
        let mut due = std::mem::take(&mut self.due);
        due.sort_unstable();
        due.dedup();
        due.into_iter().for_each(|number| _ = self.serve(number, cx));
        if self.due.is_empty() { self.deadline } else { cx.now }
    }
}

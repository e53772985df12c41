//! The server's loop.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use libos_net::{NEVER, Time};
use rustix::event::epoll::{Event, EventFlags};

use crate::listeners::Listeners;
use crate::poller::{Poller, Token};

pub const MILLISECOND: Time = 1_000_000;
pub const SECOND: Time = 1000 * MILLISECOND;
/// What an ended guest wrote is given up when its peer takes none of it for this long, about as Linux does.
pub const LINGER: Time = 120 * SECOND;
/// No event says that a peer has acknowledged all, so the connections of an ended guest are looked at this often.
pub const LINGER_STEP: Time = 20 * MILLISECOND;

/// One way to carry a guest's traffic.
pub trait Service {
    /// Only takes note. The event may be about an earlier holder of the token.
    fn notice(&mut self, token: Token, flags: EventFlags);
    fn connections(&self) -> usize;
    /// Takes a client of a published port.
    fn admit(&mut self, socket: OwnedFd, client: SocketAddr, guest_port: u16, now: Time);
    /// Does what can be done, and returns when there is more to do though no event comes.
    fn work(&mut self, now: Time) -> io::Result<Time>;
    /// From now on it only delivers what the guest has written.
    fn lose_guest(&mut self, now: Time);
}

pub struct Server {
    /// `None` once the guest has ended.
    listeners: Option<Listeners>,
    service: Box<dyn Service>,
    poller: Poller,
    events: Vec<Event>,
    start: Instant,
    deadline: Time,
}

impl Server {
    pub fn new(listeners: Listeners, service: Box<dyn Service>, poller: Poller) -> Self {
        let listeners = Some(listeners);
        Self { listeners, service, poller, events: Vec::new(), start: Instant::now(), deadline: NEVER }
    }

    pub fn run(mut self, at_guests_end: impl FnOnce()) -> io::Result<()> {
        while self.listeners.is_some() {
            self.turn(NEVER)?;
        }
        at_guests_end();
        while self.service.connections() != 0 {
            self.turn(NEVER)?;
        }
        Ok(())
    }

    fn now(&self) -> Time {
        self.start.elapsed().as_nanos().try_into().unwrap_or(NEVER)
    }

    /// Waits for something to do, until `latest` at most, and does it.
    pub fn turn(&mut self, latest: Time) -> io::Result<()> {
        let deadline = Some(self.deadline.min(latest)).filter(|it| *it != NEVER);
        let limit = deadline.map(|it| Duration::from_nanos(it.saturating_sub(self.now())));
        let mut has_ended = false;
        for (token, flags) in self.poller.wait(&mut self.events, limit)? {
            match (token, &mut self.listeners) {
                (Token::Exit, _) => has_ended = true,
                (Token::Listener(place), Some(listeners)) => listeners.notice(place),
                _ => self.service.notice(token, flags),
            }
        }
        let now = self.now();
        if has_ended {
            self.listeners = None;
            self.service.lose_guest(now);
        }
        self.deadline = self.service.work(now)?;
        // After the work, which may have made room.
        if let Some(listeners) = &mut self.listeners {
            self.deadline = self.deadline.min(listeners.accept(&mut *self.service, now));
        }
        Ok(())
    }
}

//! Waits for descriptors.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::rc::Rc;
use std::time::Duration;

use libos_net::{NEVER, Time};
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Errno;

const MOST_EVENTS: usize = 256;

/// What an event is about. Each comes with a place in its owner's list, and may be about an earlier holder of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    /// A guest's process has ended.
    Exit,
    Frames,
    Listener,
    Peer,
    Flow,
    Published,
    Tap,
    Lookup,
    Session,
    Door,
    Visitor,
}

impl Token {
    const ALL: [Self; 11] = {
        use Token::{Door, Exit, Flow, Frames, Listener, Lookup, Peer, Published, Session, Tap, Visitor};
        [Exit, Frames, Listener, Peer, Flow, Published, Tap, Lookup, Session, Door, Visitor]
    };

    /// What must be kept up with is told of for as long as it is ready, and the rest once for each change.
    fn interest(self) -> EventFlags {
        match self {
            Self::Exit => EventFlags::IN | EventFlags::ONESHOT,
            Self::Frames | Self::Flow | Self::Published | Self::Tap | Self::Visitor => EventFlags::IN,
            Self::Listener | Self::Door => EventFlags::IN | EventFlags::ET,
            Self::Lookup | Self::Session => EventFlags::IN | EventFlags::OUT | EventFlags::ET,
            Self::Peer => EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::PRI | EventFlags::ET,
        }
    }
}

pub struct Happening {
    pub area: usize,
    pub token: Token,
    pub place: usize,
    pub flags: EventFlags,
}

/// Each copy watches for one area of the journal.
#[derive(Clone)]
pub struct Poller {
    epoll: Rc<OwnedFd>,
    area: usize,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self { epoll: Rc::new(epoll::create(CreateFlags::CLOEXEC)?), area: 0 })
    }

    pub fn number(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }

    pub fn for_area(&self, area: usize) -> Self {
        Self { epoll: self.epoll.clone(), area }
    }

    fn data(&self, token: Token, place: usize) -> EventData {
        EventData::new_u64((place << 24 | self.area << 8 | token as usize) as u64)
    }

    pub fn watch(&self, descriptor: impl AsFd, token: Token, place: usize) -> rustix::io::Result<()> {
        epoll::add(&self.epoll, descriptor, self.data(token, place), token.interest())
    }

    /// Says whether room in a guest's socket is an event too.
    pub fn watch_room(&self, frames: impl AsFd, place: usize, is_wanted: bool) {
        let room = if is_wanted { EventFlags::OUT } else { EventFlags::empty() };
        // It fails only for a descriptor that isn't watched.
        _ = epoll::modify(&self.epoll, frames, self.data(Token::Frames, place), Token::Frames.interest() | room);
    }

    /// Closing a descriptor is enough only if no other process has its file open.
    pub fn forget(&self, descriptor: impl AsFd) {
        _ = epoll::delete(&self.epoll, descriptor);
    }

    /// Waits for up to `limit`.
    pub fn wait(&self, events: &mut Vec<Event>, limit: Time) -> io::Result<impl Iterator<Item = Happening>> {
        events.reserve(MOST_EVENTS);
        let limit = (limit != NEVER).then(|| Timespec::try_from(Duration::from_nanos(limit))).transpose();
        let unpack = |event: Event| {
            let bits = usize::try_from({ event.data }.u64()).expect("it was a usize");
            Happening {
                area: bits >> 8 & 0xffff,
                token: Token::ALL[bits & 0xff],
                place: bits >> 24,
                flags: event.flags,
            }
        };
        match epoll::wait(&self.epoll, spare_capacity(events), limit.map_err(io::Error::other)?.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(events.drain(..).map(unpack)),
            Err(errno) => Err(errno.into()),
        }
    }
}

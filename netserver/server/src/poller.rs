//! Waits for descriptors.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Errno;

const MOST_EVENTS: usize = 256;

/// What an event is about. A number is a place in the owner's list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    /// The guest's process has ended.
    Exit,
    Frames,
    Datagrams,
    Listener(usize),
    Peer(usize),
}

impl Token {
    fn pack(self) -> u64 {
        match self {
            Self::Exit => 0,
            Self::Frames => 1,
            Self::Datagrams => 2,
            Self::Listener(place) => (place as u64) << 3 | 3,
            Self::Peer(place) => (place as u64) << 3 | 4,
        }
    }

    fn unpack(bits: u64) -> Self {
        let place = usize::try_from(bits >> 3).expect("it was a usize");
        [Self::Exit, Self::Frames, Self::Datagrams, Self::Listener(place), Self::Peer(place)][(bits & 7) as usize]
    }

    /// What must be kept up with is told of for as long as it is ready, and the rest once for each change.
    fn interest(self) -> EventFlags {
        match self {
            Self::Exit => EventFlags::IN | EventFlags::ONESHOT,
            Self::Frames | Self::Datagrams => EventFlags::IN,
            Self::Listener(_) => EventFlags::IN | EventFlags::ET,
            Self::Peer(_) => EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::PRI | EventFlags::ET,
        }
    }
}

#[derive(Clone)]
pub struct Poller(Rc<OwnedFd>);

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Rc::new(epoll::create(CreateFlags::CLOEXEC)?)))
    }

    pub fn watch(&self, descriptor: impl AsFd, token: Token) -> rustix::io::Result<()> {
        epoll::add(&self.0, descriptor, EventData::new_u64(token.pack()), token.interest())
    }

    /// Says whether room to write is an event too.
    pub fn watch_room(&self, descriptor: impl AsFd, token: Token, is_wanted: bool) -> rustix::io::Result<()> {
        let room = if is_wanted { EventFlags::OUT } else { EventFlags::empty() };
        epoll::modify(&self.0, descriptor, EventData::new_u64(token.pack()), token.interest() | room)
    }

    /// Closing a descriptor is enough only if no other process has its file open.
    pub fn forget(&self, descriptor: impl AsFd) {
        _ = epoll::delete(&self.0, descriptor);
    }

    pub fn wait(
        &self,
        events: &mut Vec<Event>,
        limit: Option<Duration>,
    ) -> io::Result<impl Iterator<Item = (Token, EventFlags)>> {
        events.reserve(MOST_EVENTS);
        let limit = limit.map(Timespec::try_from).transpose().map_err(io::Error::other)?;
        match epoll::wait(&self.0, spare_capacity(events), limit.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(events.drain(..).map(|it| (Token::unpack({ it.data }.u64()), it.flags))),
            Err(errno) => Err(errno.into()),
        }
    }
}

//! Unix sockets: streams, datagrams and sequenced packets. Here they are connected; `transfer` moves their data.

mod garbage;
mod name;
mod transfer;

use alloc::collections::{BTreeMap, VecDeque};
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::{POLLERR, POLLHUP, POLLIN, POLLRDHUP, POLLWRBAND};
use linux_raw_sys::net::{AF_UNIX, AF_UNSPEC, SOCK_DGRAM, SOCK_RAW, SOCK_SEQPACKET, SOCK_STREAM};
use linux_raw_sys::net::{SO_ACCEPTCONN, SO_ERROR, SO_PASSCRED, SO_PEERCRED, SOL_SOCKET};

use super::options::{self, number};
use super::socket::{Common, Incoming, Outgoing, Patience, Socket, family_of};
use crate::ready::{READABLE, WRITABLE};
use crate::user::{Sink, Source};
use crate::wait::Events;
use crate::{Errno, Result, kernel, task};

/// Wakes every watcher, whatever it waits for.
const ANYTHING: Events = 0;

/// `struct ucred`: a process, a user and a group.
type Identity = [u32; 3];

fn effective_identity() -> Identity {
    let credentials = task::credentials();
    [task::process().id as u32, credentials.user.effective, credentials.group.effective]
}

#[derive(Default)]
pub struct State {
    /// Those that aren't closed, by inode.
    sockets: RefCell<BTreeMap<u64, Weak<Unix>>>,
    abstract_names: name::AbstractNames,
    collector: garbage::Collector,
}

fn by_inode(inode: u64) -> Option<Rc<Unix>> {
    kernel().net.unix.sockets.borrow().get(&inode)?.upgrade()
}

/// For `/proc/net/unix`.
pub struct Listed {
    pub inode: u64,
    pub kind: u32,
    pub is_listening: bool,
    pub is_connected: bool,
    pub is_accepted: bool,
    pub name: name::Name,
}

pub fn list() -> Vec<Listed> {
    let describe = |socket: Rc<Unix>| Listed {
        inode: socket.common.inode,
        kind: socket.common.kind,
        is_listening: socket.listener.borrow().is_some(),
        is_connected: socket.peer().is_some(),
        is_accepted: socket.queued_on.get().is_none(),
        name: socket.name.borrow().clone(),
    };
    kernel().net.unix.sockets.borrow().values().filter_map(Weak::upgrade).map(describe).collect()
}

struct Listener {
    backlog: usize,
    /// Connected, and not yet accepted.
    queue: VecDeque<Rc<Unix>>,
}

pub struct Unix {
    this: Weak<Unix>,
    common: Common,
    name: RefCell<name::Name>,
    claim: Cell<Option<name::Claim>>,
    listener: RefCell<Option<Listener>>,
    /// The inode of the listener that has yet to accept it.
    queued_on: Cell<Option<u64>>,
    /// It stays after the peer has closed, for its name. Closing breaks the cycle.
    peer: RefCell<Option<Rc<Unix>>>,
    /// The peer's when it connected, or a listener's own.
    peer_identity: Cell<Option<Identity>>,
    inbox: transfer::Inbox,
    /// Those that found the inbox or the listener's queue full.
    waiting: RefCell<Vec<Weak<Unix>>>,
    reading_shut: Cell<bool>,
    writing_shut: Cell<bool>,
    closed: Cell<bool>,
    error: Cell<Option<Errno>>,
}

impl Unix {
    pub fn new(kind: u32, protocol: u32) -> Result<Rc<Self>> {
        match kind {
            _ if !matches!(protocol, 0 | AF_UNIX) => Err(Errno::EPROTONOSUPPORT),
            SOCK_STREAM | SOCK_DGRAM | SOCK_SEQPACKET => Ok(Self::with(Common::new(AF_UNIX, kind, 0))),
            SOCK_RAW => Self::new(SOCK_DGRAM, protocol),
            _ => Err(Errno::ESOCKTNOSUPPORT),
        }
    }

    fn with(common: Common) -> Rc<Self> {
        let socket = Rc::new_cyclic(|this| Self {
            this: this.clone(),
            common,
            name: RefCell::default(),
            claim: Cell::new(None),
            listener: RefCell::new(None),
            queued_on: Cell::new(None),
            peer: RefCell::new(None),
            peer_identity: Cell::new(None),
            inbox: transfer::Inbox::default(),
            waiting: RefCell::default(),
            reading_shut: Cell::new(false),
            writing_shut: Cell::new(false),
            closed: Cell::new(false),
            error: Cell::new(None),
        });
        kernel().net.unix.sockets.borrow_mut().insert(socket.common.inode, socket.this.clone());
        socket
    }

    pub fn pair(kind: u32, protocol: u32) -> Result<[Rc<Self>; 2]> {
        let pair = [Self::new(kind, protocol)?, Self::new(kind, protocol)?];
        pair[0].join(&pair[1], Some(effective_identity()));
        Ok(pair)
    }

    fn join(&self, other: &Rc<Self>, its_identity: Option<Identity>) {
        self.peer.replace(Some(other.clone()));
        self.peer_identity.set(its_identity);
        other.peer.replace(self.this.upgrade());
        other.peer_identity.set(Some(effective_identity()));
    }

    fn peer(&self) -> Option<Rc<Self>> {
        self.peer.borrow().clone()
    }

    fn has_connections(&self) -> bool {
        self.common.kind != SOCK_DGRAM
    }

    fn passes_credentials(&self) -> bool {
        self.common.settings.is_on((SOL_SOCKET, SO_PASSCRED))
    }

    /// One that passes credentials gets a name before it talks, if it has none.
    fn name_for_credentials(&self) -> Result<()> {
        if self.passes_credentials() { self.bind(&name::encode(&[])) } else { Ok(()) }
    }

    /// A datagram socket that is connected hears only from its peer.
    fn hears(&self, sender: &Self) -> bool {
        self.peer().is_none_or(|peer| core::ptr::eq(&*peer, sender))
    }

    /// Has `self` woken when `other` has room again.
    fn wait_for(&self, other: &Self) {
        let mut waiting = other.waiting.borrow_mut();
        waiting.retain(|it| it.strong_count() > 0 && !it.ptr_eq(&self.this));
        waiting.push(self.this.clone());
    }

    fn wake_waiting(&self) {
        for socket in self.waiting.take().iter().filter_map(Weak::upgrade) {
            socket.common.queue.wake(WRITABLE);
            socket.common.signal_room();
        }
    }

    fn announce_arrival(&self) {
        self.common.queue.wake(READABLE);
        self.common.signals.wake(POLLIN);
    }

    /// The peer has shut down or closed.
    fn shut_by_peer(&self, reading: bool, writing: bool) {
        self.shut(reading, writing);
        if reading {
            self.common.signals.wake(if writing { POLLHUP } else { POLLIN });
        }
    }

    fn shut(&self, reading: bool, writing: bool) {
        self.reading_shut.set(self.reading_shut.get() || reading);
        self.writing_shut.set(self.writing_shut.get() || writing);
        self.common.queue.wake(ANYTHING);
        self.wake_waiting();
    }

    fn connect_stream(&self, address: &[u8]) -> Result<()> {
        let server = name::find(address, self.common.kind)?;
        let mut listener = server.listener.borrow_mut();
        let listener = listener.as_mut().filter(|_| !server.reading_shut.get()).ok_or(Errno::ECONNREFUSED)?;
        if listener.queue.len() > listener.backlog {
            self.wait_for(&server);
            return Err(Errno::EAGAIN);
        }
        if self.peer().is_some() {
            return Err(Errno::EISCONN);
        }
        if !self.listener.try_borrow().is_ok_and(|own| own.is_none()) {
            return Err(Errno::EINVAL);
        }
        let accepted = Self::with(server.common.inherit());
        accepted.name.replace(server.name.borrow().clone());
        self.join(&accepted, server.peer_identity.get());
        accepted.queued_on.set(Some(server.common.inode));
        listener.queue.push_back(accepted);
        server.announce_arrival();
        self.common.queue.wake(WRITABLE);
        Ok(())
    }

    /// Closes the socket. With `abruptly`, or unread data, its peer gets `ECONNRESET`.
    fn end(&self, abruptly: bool) {
        self.closed.set(true);
        kernel().net.unix.sockets.borrow_mut().remove(&self.common.inode);
        self.claim.take();
        if let Some(peer) = self.peer.take().filter(|_| self.has_connections()) {
            if abruptly || !self.inbox.is_empty() {
                peer.error.set(Some(Errno::ECONNRESET));
            }
            peer.shut_by_peer(true, true);
        }
        self.listener
            .take()
            .into_iter()
            .flat_map(|listener| listener.queue)
            .for_each(|unaccepted| unaccepted.end(true));
        self.inbox.clear();
        self.wake_waiting();
    }
}

impl Socket for Unix {
    fn common(&self) -> &Common {
        &self.common
    }

    fn bind(&self, address: &[u8]) -> Result<()> {
        let name = match (name::decode(address)?, self.name.borrow().is_empty()) {
            ([], false) => return Ok(()),
            (_, false) => return Err(Errno::EINVAL),
            ([], true) => name::invent(self)?,
            (name, true) => name.to_vec(),
        };
        self.claim.set(Some(name::claim(&name, &self.this.upgrade().ok_or(Errno::EBADF)?)?));
        self.name.replace(name.into());
        Ok(())
    }

    fn connect(&self, address: &[u8], patience: Patience) -> Result<()> {
        self.name_for_credentials()?;
        if self.has_connections() {
            return patience.retry(&self.common.queue, || self.connect_stream(address));
        }
        let peer = (family_of(address)? != AF_UNSPEC).then(|| name::find(address, SOCK_DGRAM)).transpose()?;
        if peer.as_ref().is_some_and(|peer| !peer.hears(self)) {
            return Err(Errno::EPERM);
        }
        self.peer.replace(peer);
        Ok(())
    }

    fn listen(&self, backlog: usize) -> Result<()> {
        if !self.has_connections() {
            return Err(Errno::EOPNOTSUPP);
        }
        if self.name.borrow().is_empty() || self.peer().is_some() {
            return Err(Errno::EINVAL);
        }
        self.listener.borrow_mut().get_or_insert_with(|| Listener { backlog, queue: VecDeque::new() }).backlog =
            backlog;
        self.peer_identity.set(Some(effective_identity()));
        self.wake_waiting();
        Ok(())
    }

    fn accept(&self) -> Result<(Rc<dyn Socket>, Vec<u8>)> {
        if !self.has_connections() {
            return Err(Errno::EOPNOTSUPP);
        }
        let accepted = self.listener.borrow_mut().as_mut().ok_or(Errno::EINVAL)?.queue.pop_front();
        let accepted = accepted.ok_or(if self.reading_shut.get() { Errno::EINVAL } else { Errno::EAGAIN })?;
        self.wake_waiting();
        accepted.queued_on.set(None);
        let peer = accepted.peer_name()?;
        Ok((accepted, peer))
    }

    fn shutdown(&self, reading: bool, writing: bool) -> Result<()> {
        self.shut(reading, writing);
        if let Some(peer) = self.peer().filter(|_| self.has_connections()) {
            peer.shut_by_peer(writing, reading);
        }
        Ok(())
    }

    fn name(&self) -> Vec<u8> {
        name::encode(&self.name.borrow())
    }

    fn peer_name(&self) -> Result<Vec<u8>> {
        self.peer().map(|peer| peer.name()).ok_or(Errno::ENOTCONN)
    }

    fn send(&self, data: &mut Source, message: &mut Outgoing) -> Result<usize> {
        self.send_message(data, message)
    }

    fn receive(&self, room: &mut Sink, message: &mut Incoming) -> Result<usize> {
        self.receive_message(room, message)
    }

    fn readiness(&self) -> Events {
        if let Some(listener) = &*self.listener.borrow() {
            return if listener.queue.is_empty() && !self.reading_shut.get() { 0 } else { READABLE };
        }
        let peer = self.peer();
        let congested = peer.as_ref().filter(|peer| !self.has_ample_room_in(peer)).inspect(|peer| self.wait_for(peer));
        let hung_up = self.reading_shut.get() && self.writing_shut.get() || self.has_connections() && peer.is_none();
        let bits = [
            (self.error.get().is_some(), POLLERR),
            (hung_up, POLLHUP),
            (self.reading_shut.get(), READABLE | POLLRDHUP),
            (!self.inbox.is_empty(), READABLE),
            (congested.is_none(), WRITABLE | POLLWRBAND),
        ];
        bits.into_iter().filter(|(holds, _)| *holds).fold(0, |all, (_, events)| all | events)
    }

    fn unread(&self) -> Result<usize> {
        if self.listener.borrow().is_some() {
            Err(Errno::EINVAL)
        } else {
            Ok(self.inbox.unread(self.has_connections()))
        }
    }

    fn undelivered(&self) -> usize {
        self.peer().map_or(0, |peer| peer.inbox.charged())
    }

    fn option(&self, name: options::Name) -> Result<Vec<u8>> {
        match (name, self.peer_identity.get()) {
            ((SOL_SOCKET, SO_ERROR), _) => number(self.error.take().map_or(0, |error| error.0)),
            ((SOL_SOCKET, SO_ACCEPTCONN), _) => number(self.listener.borrow().is_some()),
            ((SOL_SOCKET, SO_PEERCRED), Some(identity)) => Ok(identity.map(u32::to_ne_bytes).concat()),
            _ => self.common.option(name),
        }
    }

    fn descriptor_closed(&self) {
        garbage::collect(Some(self.common.inode));
    }

    fn close(&self) {
        self.end(false);
        garbage::collect(None);
    }
}

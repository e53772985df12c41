//! Unix sockets: streams, datagrams and sequenced packets. Here they are connected; `transfer` moves their data.

mod garbage;
mod name;
mod parallel;
mod transfer;

use alloc::collections::{BTreeMap, VecDeque};
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::{POLLERR, POLLHUP, POLLIN, POLLRDHUP, POLLWRBAND};
use linux_raw_sys::net::{
    AF_UNIX, AF_UNSPEC, SO_ACCEPTCONN, SO_ERROR, SO_PASSCRED, SO_PEERCRED, SOCK_DGRAM, SOCK_RAW, SOCK_SEQPACKET,
    SOCK_STREAM, SOL_SOCKET,
};

use super::options::number;
use super::socket::{Common, Incoming, Outgoing, Socket, Timeout, family_of};
use super::{Context, options};
use crate::fs::parallel::Transfer;
use crate::memory::user::{Sink, Source};
use crate::sched::Lock;
use crate::sched::wait::{Events, READABLE, WRITABLE};
use crate::{Errno, Result};

/// Wakes every watcher, whatever it waits for.
const ANYTHING: Events = 0;

/// `struct ucred`: a process, a user and a group.
type Identity = [u32; 3];

fn effective_identity(cx: &Context) -> Identity {
    let credentials = cx.credentials();
    [cx.process_id().cast_unsigned(), credentials.user.effective, credentials.group.effective]
}

#[derive(Default)]
pub struct State {
    /// Those that aren't closed, by inode.
    sockets: Lock<BTreeMap<u64, Weak<Unix>>>,
    abstract_names: name::AbstractNames,
    collector: garbage::Collector,
}

fn by_inode(inode: u64, cx: &Context) -> Option<Rc<Unix>> {
    cx.net().unix.sockets.read(cx).get(&inode)?.upgrade()
}

/// For `/proc/net/unix` and `sock_diag`.
pub struct Listed {
    pub inode: u64,
    pub kind: u32,
    pub user: u32,
    /// For a listener: the connections that wait, and the backlog.
    pub listening: Option<(usize, usize)>,
    /// The peer's inode, which is 0 until that is accepted and after it is closed.
    pub peer: Option<u64>,
    pub unread: usize,
    pub undelivered: usize,
    /// For reading and for writing.
    pub is_shut: [bool; 2],
    pub is_accepted: bool,
    pub name: name::Name,
}

pub fn list(cx: &Context) -> Vec<Listed> {
    let describe = |socket: Rc<Unix>| Listed {
        inode: socket.common.inode,
        kind: socket.common.kind,
        user: socket.common.owner.0,
        listening: socket.listener.read(cx).as_ref().map(|it| (it.queue.len(), it.backlog)),
        peer: socket.peer().map(|it| if it.closed.get() || it.queued_on.get().is_some() { 0 } else { it.common.inode }),
        unread: socket.inbox.unread(socket.has_connections(), cx),
        undelivered: socket.undelivered(cx),
        is_shut: [socket.reading_shut.get(), socket.writing_shut.get()],
        is_accepted: socket.queued_on.get().is_none(),
        name: socket.name.get(),
    };
    cx.net().unix.sockets.read(cx).values().filter_map(Weak::upgrade).map(describe).collect()
}

struct Listener {
    backlog: usize,
    /// Connected, and not yet accepted.
    queue: VecDeque<Rc<Unix>>,
}

pub struct Unix {
    this: Weak<Unix>,
    common: Common,
    name: Lock<name::Name>,
    claim: Cell<Option<name::Claim>>,
    listener: Lock<Option<Listener>>,
    /// The inode of the listener that has yet to accept it.
    queued_on: Cell<Option<u64>>,
    /// It stays after the peer has closed, for its name. Closing breaks the cycle.
    peer: Lock<Option<Rc<Unix>>>,
    /// The peer's when it connected, or a listener's own.
    peer_identity: Cell<Option<Identity>>,
    inbox: transfer::Inbox,
    /// Those that found the inbox or the listener's queue full.
    waiting: Lock<Vec<Weak<Unix>>>,
    reading_shut: Cell<bool>,
    writing_shut: Cell<bool>,
    closed: Cell<bool>,
    error: Cell<Option<Errno>>,
}

impl Unix {
    pub fn new(kind: u32, protocol: u32, cx: &Context) -> Result<Rc<Self>> {
        match kind {
            _ if !matches!(protocol, 0 | AF_UNIX) => Err(Errno::EPROTONOSUPPORT),
            SOCK_STREAM | SOCK_DGRAM | SOCK_SEQPACKET => Ok(Self::with(Common::new(AF_UNIX, kind, 0, cx), cx)),
            SOCK_RAW => Self::new(SOCK_DGRAM, protocol, cx),
            _ => Err(Errno::ESOCKTNOSUPPORT),
        }
    }

    fn with(common: Common, cx: &Context) -> Rc<Self> {
        let socket = Rc::new_cyclic(|this| Self {
            this: this.clone(),
            common,
            name: Lock::default(),
            claim: Cell::new(None),
            listener: Lock::new(None),
            queued_on: Cell::new(None),
            peer: Lock::new(None),
            peer_identity: Cell::new(None),
            inbox: transfer::Inbox::default(),
            waiting: Lock::default(),
            reading_shut: Cell::new(false),
            writing_shut: Cell::new(false),
            closed: Cell::new(false),
            error: Cell::new(None),
        });
        cx.net().unix.sockets.write(cx).insert(socket.common.inode, socket.this.clone());
        socket
    }

    pub fn pair(kind: u32, protocol: u32, cx: &Context) -> Result<[Rc<Self>; 2]> {
        let pair = [Self::new(kind, protocol, cx)?, Self::new(kind, protocol, cx)?];
        pair[0].join(&pair[1], Some(effective_identity(cx)), cx);
        Ok(pair)
    }

    fn join(&self, other: &Rc<Self>, its_identity: Option<Identity>, cx: &Context) {
        self.peer.replace(Some(other.clone()));
        self.peer_identity.set(its_identity);
        other.peer.replace(self.this.upgrade());
        other.peer_identity.set(Some(effective_identity(cx)));
    }

    fn peer(&self) -> Option<Rc<Self>> {
        self.peer.get()
    }

    fn has_connections(&self) -> bool {
        self.common.kind != SOCK_DGRAM
    }

    fn passes_credentials(&self, cx: &Context) -> bool {
        self.common.settings.is_on((SOL_SOCKET, SO_PASSCRED), cx)
    }

    /// One that passes credentials gets a name before it talks, if it has none.
    fn name_for_credentials(&self, cx: &mut Context) -> Result<()> {
        if self.passes_credentials(cx) { self.bind(&name::encode(&[]), cx) } else { Ok(()) }
    }

    /// A datagram socket that is connected hears only from its peer.
    fn hears(&self, sender: &Self) -> bool {
        self.peer().is_none_or(|peer| core::ptr::eq(&*peer, sender))
    }

    /// Has `self` woken when `other` has room again.
    fn wait_for(&self, other: &Self, cx: &Context) {
        let mut waiting = other.waiting.write(cx);
        waiting.retain(|it| it.strong_count() > 0 && !it.ptr_eq(&self.this));
        waiting.push(self.this.clone());
    }

    fn wake_waiting(&self, cx: &Context) {
        for socket in self.waiting.take().iter().filter_map(Weak::upgrade) {
            socket.common.queue.wake(WRITABLE, cx);
            socket.common.signal_room(cx);
        }
    }

    /// The peer has shut down or closed.
    fn shut_by_peer(&self, reading: bool, writing: bool, cx: &Context) {
        self.shut(reading, writing, cx);
        if reading {
            self.common.signals.wake(if writing { POLLHUP } else { POLLIN }, cx);
        }
    }

    fn shut(&self, reading: bool, writing: bool, cx: &Context) {
        self.reading_shut.set(self.reading_shut.get() || reading);
        self.writing_shut.set(self.writing_shut.get() || writing);
        self.common.queue.wake(ANYTHING, cx);
        self.wake_waiting(cx);
    }

    fn connect_stream(&self, address: &[u8], cx: &mut Context) -> Result<()> {
        let server = name::find(address, self.common.kind, cx)?;
        let mut listener = server.listener.write(cx);
        let listener = listener.as_mut().filter(|_| !server.reading_shut.get()).ok_or(Errno::ECONNREFUSED)?;
        if listener.queue.len() > listener.backlog {
            self.wait_for(&server, cx);
            return Err(Errno::EAGAIN);
        }
        if self.peer().is_some() {
            return Err(Errno::EISCONN);
        }
        if !self.listener.try_write(cx).is_some_and(|own| own.is_none()) {
            return Err(Errno::EINVAL);
        }
        let accepted = Self::with(server.common.inherit(cx), cx);
        accepted.name.replace(server.name.get());
        self.join(&accepted, server.peer_identity.get(), cx);
        accepted.queued_on.set(Some(server.common.inode));
        listener.queue.push_back(accepted);
        server.common.announce_arrival(cx);
        self.common.queue.wake(WRITABLE, cx);
        Ok(())
    }

    /// Closes the socket. With `abruptly`, or unread data, its peer gets `ECONNRESET`.
    fn end(&self, abruptly: bool, cx: &Context) {
        self.closed.set(true);
        cx.net().unix.sockets.write(cx).remove(&self.common.inode);
        self.claim.take();
        if let Some(peer) = self.peer.take().filter(|_| self.has_connections()) {
            if abruptly || !self.inbox.is_empty(cx) {
                peer.error.set(Some(Errno::ECONNRESET));
            }
            peer.shut_by_peer(true, true, cx);
        }
        self.listener
            .take()
            .into_iter()
            .flat_map(|listener| listener.queue)
            .for_each(|unaccepted| unaccepted.end(true, cx));
        self.inbox.clear(cx);
        self.wake_waiting(cx);
    }
}

impl Socket for Unix {
    fn common(&self) -> &Common {
        &self.common
    }

    fn bind(&self, address: &[u8], cx: &mut Context) -> Result<()> {
        let name = match (name::decode(address)?, self.name.inspect(|name| name.is_empty())) {
            ([], false) => return Ok(()),
            (_, false) => return Err(Errno::EINVAL),
            ([], true) => name::invent(self, cx)?,
            (name, true) => name.to_vec(),
        };
        self.claim.set(Some(name::claim(&name, &self.this.upgrade().ok_or(Errno::EBADF)?, cx)?));
        self.name.replace(name.into());
        Ok(())
    }

    fn connect(&self, address: &[u8], timeout: Timeout, cx: &mut Context) -> Result<()> {
        self.name_for_credentials(cx)?;
        if self.has_connections() {
            return timeout.retry(&self.common.queue, cx, |cx| self.connect_stream(address, cx));
        }
        let peer = (family_of(address)? != AF_UNSPEC).then(|| name::find(address, SOCK_DGRAM, cx)).transpose()?;
        if peer.as_ref().is_some_and(|peer| !peer.hears(self)) {
            return Err(Errno::EPERM);
        }
        self.peer.replace(peer);
        Ok(())
    }

    fn listen(&self, backlog: usize, cx: &mut Context) -> Result<()> {
        if !self.has_connections() {
            return Err(Errno::EOPNOTSUPP);
        }
        if self.name.read(cx).is_empty() || self.peer().is_some() {
            return Err(Errno::EINVAL);
        }
        self.listener.write(cx).get_or_insert_with(|| Listener { backlog, queue: VecDeque::new() }).backlog = backlog;
        self.peer_identity.set(Some(effective_identity(cx)));
        self.wake_waiting(cx);
        Ok(())
    }

    fn accept(&self, cx: &Context) -> Result<(Rc<dyn Socket>, Vec<u8>)> {
        if !self.has_connections() {
            return Err(Errno::EOPNOTSUPP);
        }
        let accepted = self.listener.write(cx).as_mut().ok_or(Errno::EINVAL)?.queue.pop_front();
        let accepted = accepted.ok_or(if self.reading_shut.get() { Errno::EINVAL } else { Errno::EAGAIN })?;
        self.wake_waiting(cx);
        accepted.queued_on.set(None);
        let peer = accepted.peer_name(cx)?;
        Ok((accepted, peer))
    }

    fn shutdown(&self, reading: bool, writing: bool, cx: &Context) -> Result<()> {
        self.shut(reading, writing, cx);
        if let Some(peer) = self.peer().filter(|_| self.has_connections()) {
            peer.shut_by_peer(writing, reading, cx);
        }
        Ok(())
    }

    fn name(&self, cx: &Context) -> Vec<u8> {
        name::encode(&self.name.read(cx))
    }

    fn peer_name(&self, cx: &Context) -> Result<Vec<u8>> {
        self.peer().map(|peer| peer.name(cx)).ok_or(Errno::ENOTCONN)
    }

    fn send(&self, data: &mut Source, message: &mut Outgoing, cx: &mut Context) -> Result<usize> {
        self.send_message(data, message, cx)
    }

    fn receive(&self, room: &mut Sink, message: &mut Incoming, cx: &Context) -> Result<usize> {
        self.receive_message(room, message, cx)
    }

    fn send_in_parallel(&self, data: &mut Source, cx: &Transfer) -> Option<usize> {
        self.fill_spares(data, cx)
    }

    fn receive_in_parallel(&self, room: &mut Sink, cx: &Transfer) -> Option<Result<usize>> {
        self.receive_leaving_spares(room, cx)
    }

    fn readiness_in_parallel(&self, cx: &crate::sched::Parallel) -> Option<Events> {
        self.plain_readiness(cx)
    }

    fn readiness(&self, cx: &Context) -> Events {
        if let Some(listener) = &*self.listener.read(cx) {
            return if listener.queue.is_empty() && !self.reading_shut.get() { 0 } else { READABLE };
        }
        let peer = self.peer();
        let congested =
            peer.as_ref().filter(|peer| !self.has_ample_room_in(peer, cx)).inspect(|peer| self.wait_for(peer, cx));
        let hung_up = self.reading_shut.get() && self.writing_shut.get() || self.has_connections() && peer.is_none();
        let bits = [
            (self.error.get().is_some(), POLLERR),
            (hung_up, POLLHUP),
            (self.reading_shut.get(), READABLE | POLLRDHUP),
            (!self.inbox.is_empty(cx), READABLE),
            (congested.is_none(), WRITABLE | POLLWRBAND),
        ];
        bits.into_iter().filter(|(holds, _)| *holds).fold(0, |all, (_, events)| all | events)
    }

    fn unread(&self, cx: &Context) -> Result<usize> {
        if self.listener.read(cx).is_some() {
            Err(Errno::EINVAL)
        } else {
            Ok(self.inbox.unread(self.has_connections(), cx))
        }
    }

    fn undelivered(&self, cx: &Context) -> usize {
        self.peer().map_or(0, |peer| peer.inbox.charged(cx))
    }

    fn option(&self, name: options::Name, cx: &Context) -> Result<Vec<u8>> {
        match (name, self.peer_identity.get()) {
            ((SOL_SOCKET, SO_ERROR), _) => number(self.error.take().map_or(0, |error| error.0)),
            ((SOL_SOCKET, SO_ACCEPTCONN), _) => number(self.listener.read(cx).is_some()),
            ((SOL_SOCKET, SO_PEERCRED), Some(identity)) => Ok(identity.map(u32::to_ne_bytes).concat()),
            _ => self.common.option(name, cx),
        }
    }

    fn descriptor_closed(&self, cx: &Context) {
        garbage::collect(Some(self.common.inode), cx);
    }

    fn close(self: Rc<Self>, cx: &Context) {
        self.end(false, cx);
        garbage::collect(None, cx);
    }
}

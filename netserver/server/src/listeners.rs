//! The published TCP ports.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use libos_net::{NEVER, Time};
use rustix::io::Errno;
use rustix::net::{SocketFlags, acceptfrom_with, getpeername, getsockname};

use crate::inheritance::Inheritance;
use crate::journal::Records;
use crate::peer;
use crate::poller::{Poller, Token};
use crate::timers::MILLISECOND;

/// The most clients that are taken before the connections get a turn.
const BATCH: usize = 64;
/// After the guest or the host has run out of descriptors or memory.
const PAUSE: Time = 20 * MILLISECOND;

struct Listener {
    socket: Rc<OwnedFd>,
    guest_port: u16,
    is_waiting: bool,
}

pub struct Client {
    pub socket: OwnedFd,
    pub address: SocketAddr,
    pub guest_port: u16,
}

pub struct Listeners {
    poller: Poller,
    all: BTreeMap<usize, Listener>,
    /// Those that may have a client, which take turns.
    waiting: VecDeque<usize>,
}

pub fn own_address(socket: BorrowedFd) -> Option<SocketAddr> {
    getsockname(socket).ok()?.try_into().ok()
}

impl Listeners {
    pub fn new(sockets: Vec<(OwnedFd, u16)>, poller: &Poller) -> io::Result<Self> {
        let mut listeners = Self { poller: poller.clone(), all: BTreeMap::new(), waiting: VecDeque::new() };
        for (place, (socket, guest_port)) in sockets.into_iter().enumerate() {
            listeners.add(place, socket.into(), guest_port)?;
        }
        Ok(listeners)
    }

    pub fn add(&mut self, place: usize, socket: Rc<OwnedFd>, guest_port: u16) -> Result<(), Errno> {
        peer::prepare(&socket)?;
        self.poller.watch(&socket, Token::Listener, place)?;
        self.all.insert(place, Listener { socket, guest_port, is_waiting: false });
        Ok(())
    }

    pub fn remove(&mut self, place: usize) {
        self.all.remove(&place).inspect(|it| self.poller.forget(&it.socket));
        self.waiting.retain(|it| *it != place);
    }

    pub fn close(&mut self) {
        (self.all, self.waiting) = Default::default();
    }

    /// The client that the last worker had accepted, and not yet given a record. Every record has claimed its sockets.
    pub fn find_stray(&self, records: &Records, inheritance: &mut Inheritance) -> Option<Client> {
        let listener = self.all.get(&records.area.accepting.get().checked_sub(1)?)?;
        let bound = own_address(listener.socket.as_fd())?;
        let fits = |own: SocketAddr| own == bound || bound.ip().is_unspecified() && own.port() == bound.port();
        let is_client = |it: BorrowedFd| own_address(it).is_some_and(fits) && peer::is_connected_stream(it);
        let socket = inheritance.claim_newest(is_client)?;
        let address = getpeername(&socket).ok()??.try_into().ok()?;
        Some(Client { socket, address, guest_port: listener.guest_port })
    }

    pub fn notice(&mut self, place: usize) {
        if self.all.get_mut(&place).is_some_and(|it| !std::mem::replace(&mut it.is_waiting, true)) {
            self.waiting.push_back(place);
        }
    }

    /// `admit` gives a client its record. Returns when more may be taken.
    pub fn accept(&mut self, records: &mut Records, now: Time, mut admit: impl FnMut(Client, &mut Records)) -> Time {
        for _ in 0..BATCH {
            let Some(&place) = self.waiting.front() else { return NEVER };
            if !records.has_room() {
                return now + PAUSE;
            }
            let Listener { socket, guest_port, is_waiting } = self.all.get_mut(&place).expect("it is waiting");
            records.area.accepting.set(place + 1);
            let outcome =
                acceptfrom_with(&**socket, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK).map(|(socket, address)| {
                    if let Some(address) = address.and_then(|it| it.try_into().ok()) {
                        admit(Client { socket, address, guest_port: *guest_port }, records);
                    }
                });
            records.area.accepting.set(0);
            match outcome {
                Ok(()) => self.waiting.rotate_left(1),
                Err(Errno::AGAIN | Errno::INVAL) => {
                    *is_waiting = false;
                    self.waiting.pop_front();
                }
                Err(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM) => return now + PAUSE,
                // That client's own trouble.
                Err(_) => {}
            }
        }
        now
    }
}

/// Claims a job's sockets: those for TCP and those for UDP, each with the guest's port.
pub fn claim(listeners: &[net_job::Listener], inheritance: &mut Inheritance) -> io::Result<[Vec<(OwnedFd, u16)>; 2]> {
    let mut both = [Vec::new(), Vec::new()];
    for &net_job::Listener(protocol, number, guest_port) in listeners {
        both[usize::from(protocol != nabla_spec::Protocol::Tcp)].push((inheritance.claim(number)?, guest_port));
    }
    Ok(both)
}

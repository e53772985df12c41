//! The published TCP ports.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;

use libos_net::{NEVER, Time};
use rustix::io::Errno;
use rustix::net::{SocketFlags, acceptfrom_with};

use crate::peer;
use crate::poller::{Poller, Token};
use crate::service::{MILLISECOND, Service};

/// Beyond these, clients wait in the kernel's queue, and the guest's own calls fail.
pub const MOST_CONNECTIONS: usize = 32768;
/// The most clients that are taken before the connections get a turn.
const BATCH: usize = 64;
/// After the host has run out of descriptors or memory.
const PAUSE: Time = 100 * MILLISECOND;

struct Listener {
    socket: OwnedFd,
    guest_port: u16,
    is_waiting: bool,
}

pub struct Listeners {
    all: Vec<Listener>,
    /// Those that may have a client, which take turns.
    waiting: VecDeque<usize>,
}

impl Listeners {
    pub fn new(sockets: Vec<(OwnedFd, u16)>, poller: &Poller) -> io::Result<Self> {
        let mut all = Vec::new();
        for (socket, guest_port) in sockets {
            peer::prepare(&socket)?;
            poller.watch(&socket, Token::Listener(all.len()))?;
            all.push(Listener { socket, guest_port, is_waiting: false });
        }
        Ok(Self { all, waiting: VecDeque::new() })
    }

    pub fn notice(&mut self, place: usize) {
        if !std::mem::replace(&mut self.all[place].is_waiting, true) {
            self.waiting.push_back(place);
        }
    }

    /// Returns when the loop's next turn is due.
    pub fn accept(&mut self, service: &mut dyn Service, now: Time) -> Time {
        let mut due = NEVER;
        for _ in 0..BATCH {
            let Some(&place) = self.waiting.front().filter(|_| service.connections() < MOST_CONNECTIONS) else {
                return due;
            };
            let listener = &mut self.all[place];
            match acceptfrom_with(&listener.socket, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
                Ok((socket, client)) => {
                    if let Some(client) = client.and_then(|it| it.try_into().ok()) {
                        service.admit(socket, client, listener.guest_port, now);
                    }
                    self.waiting.rotate_left(1);
                    due = now;
                }
                Err(Errno::AGAIN | Errno::INVAL) => {
                    listener.is_waiting = false;
                    self.waiting.pop_front();
                }
                Err(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM) => return due.min(now + PAUSE),
                // That client's own trouble.
                Err(_) => {}
            }
        }
        now
    }
}

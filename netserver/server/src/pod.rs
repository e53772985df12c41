//! The guests that have one address: its owner, and the sidecars that share its network. Mostly there is only the first.
//!
//! The server doesn't know their sockets. It offers a packet to one, which sends it back if it has none for it.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use libos_net::{Device, Ends, Interface, Marks, Message, Packet, Router};
use net_job::{MOST_SIDECARS, Segment};

use crate::inheritance::Inheritance;
use crate::outbox::{GATEWAY, Outbox};
use crate::poller::{Poller, Token};

pub const GATEWAY_MAC: [u8; 6] = [2, 0x6e, 0x61, 0x62, 0x6c, 0x61];
pub const OWNER: usize = 0;
const FIRST_ALIAS: u16 = 1024;

pub struct Guest {
    pub router: Router,
    pub outbox: Outbox,
    pub frames: Rc<OwnedFd>,
    pub has_frames: bool,
    /// It has said that it is ending, and waits for the answer.
    pub has_farewell: bool,
    pub is_ending: bool,
    waits_for_room: bool,
    pidfd: OwnedFd,
    _own_end: OwnedFd,
}

pub struct Pod {
    pub segment: Segment,
    /// The addresses of the network namespace that the guest shares, if it does.
    pub namespace: Option<Vec<IpAddr>>,
    pub guests: [Option<Guest>; 1 + MOST_SIDECARS],
    /// By port, the guest that last sent from it. It is only a guess, and kept only while there are sidecars.
    senders: HashMap<u16, usize>,
    last_alias: u16,
    poller: Poller,
}

impl Pod {
    /// A guest may still have connections to the aliases that an earlier worker gave out, so `last_alias` is random.
    pub fn new(segment: Segment, namespace: Option<Vec<IpAddr>>, last_alias: u16, poller: &Poller) -> Self {
        Self {
            segment,
            namespace,
            guests: Default::default(),
            senders: HashMap::new(),
            last_alias,
            poller: poller.clone(),
        }
    }

    pub fn add(&mut self, place: usize, guest: &net_job::Guest, inheritance: &mut Inheritance) -> io::Result<()> {
        let [frames, own_end, pidfd] = [guest.frames[0], guest.frames[1], guest.pidfd].map(|it| inheritance.claim(it));
        let (frames, _own_end, pidfd) = (Rc::new(frames?), own_end?, pidfd?);
        let slot = self.guests.get_mut(place).ok_or(io::ErrorKind::InvalidData)?;
        self.poller.watch(&frames, Token::Frames, place)?;
        self.poller.watch(&pidfd, Token::Exit, place)?;
        let Segment { mac, mtu, offloads, .. } = self.segment;
        let outbox = Outbox::new(frames.clone(), offloads);
        let interface = Interface { mac: GATEWAY_MAC, mtu: mtu.into(), offloads, ..Interface::default() };
        let router = Router::new(interface, mac, Box::new(outbox.clone()));
        let (has_frames, has_farewell, is_ending, waits_for_room) = Default::default();
        *slot = Some(Guest {
            router,
            outbox,
            frames,
            has_frames,
            has_farewell,
            is_ending,
            waits_for_room,
            pidfd,
            _own_end,
        });
        if place != OWNER {
            self.tell(&Message::Sidecar);
        }
        Ok(())
    }

    pub fn remove(&mut self, place: usize) {
        if let Some(guest) = self.guests[place].take() {
            self.poller.forget(&guest.frames);
            self.poller.forget(&guest.pidfd);
        }
    }

    pub fn places(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.guests.len()).filter(|place| self.guests[*place].is_some())
    }

    pub fn guest(&self, place: usize) -> Option<&Guest> {
        self.guests.get(place)?.as_ref()
    }

    /// Tells every guest that understands, however busy it is.
    pub fn tell(&self, message: &Message) {
        self.guests.iter().flatten().filter(|_| self.segment.offloads).for_each(|it| it.outbox.insist(message));
    }

    /// The namespace may have gained `own` since the guest started. Then another of its family stands for it.
    pub fn known_to_guest(&self, own: SocketAddr) -> SocketAddr {
        let other = self.namespace.iter().flatten().find(|it| it.is_ipv4() == own.is_ipv4());
        other.filter(|_| !self.is_local(own.ip())).map_or(own, |address| (*address, own.port()).into())
    }

    fn is_local(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.namespace.as_ref().is_some_and(|addresses| addresses.contains(&address))
    }

    /// To a guest, whatever comes from one of its own addresses has come over the loopback.
    fn marks(&self, Ends { local, .. }: &Ends) -> Marks {
        Marks { is_looped: self.is_local(local.ip()), offered_to: None }
    }

    /// The way to one guest, for the conversation with these ends.
    pub fn router(&mut self, place: usize, ends: &Ends) -> Option<&mut Router> {
        let marks = self.marks(ends);
        Some(self.guests.get_mut(place)?.as_mut()?.router.marked(marks))
    }

    /// The next guest that may have a socket at `port`, with the marks for it. `marks` name those that have none.
    fn candidate(&self, port: u16, marks: Marks) -> Option<(usize, Marks)> {
        let seen = marks.offered_to.unwrap_or(0);
        let mut others = self.places().filter(|place| seen & 1 << place == 0);
        let first = others.next()?;
        if others.next().is_none() {
            return Some((first, Marks { offered_to: None, ..marks }));
        }
        let guess = self.senders.get(&port).copied().filter(|it| seen & 1 << it == 0 && self.guest(*it).is_some());
        let place = guess.unwrap_or(first);
        Some((place, Marks { offered_to: Some(seen | 1 << place), ..marks }))
    }

    /// The way to whichever guest has a socket for these ends.
    pub fn offer(&mut self, ends: &Ends) -> Option<&mut Router> {
        let (place, marks) = self.candidate(ends.remote.port(), self.marks(ends))?;
        Some(self.guests[place].as_mut()?.router.marked(marks))
    }

    /// Calls `give` for the next guest that may have a socket at `port`, or with None for each, of those that `marks` don't
    /// name. False if none gets what is for one.
    fn hand_out(&mut self, port: Option<u16>, marks: Marks, mut give: impl FnMut(&mut Guest, Marks)) -> bool {
        let Some(port) = port else {
            let unnamed =
                self.guests.iter_mut().enumerate().filter(|(place, _)| marks.offered_to.unwrap_or(0) & 1 << place == 0);
            unnamed
                .filter_map(|(_, guest)| guest.as_mut())
                .for_each(|guest| give(guest, Marks { offered_to: None, ..marks }));
            return true;
        };
        self.candidate(port, marks)
            .and_then(|(place, marks)| self.guests[place].as_mut().map(|guest| give(guest, marks)))
            .is_some()
    }

    /// [Hands out](Self::hand_out) a packet from `source`.
    pub fn deliver(&mut self, packet: &Packet, marks: Marks, source: usize, is_for_all: bool) -> bool {
        let port = (!is_for_all).then(|| packet.ends().map_or(0, |ends| ends.local.port()));
        self.hand_out(port, marks, |Guest { router, outbox, .. }, marks| {
            outbox.set_source(source);
            router.marked(marks).forward(packet);
            outbox.set_source(GATEWAY);
        })
    }

    /// The same for a frame that goes as it is.
    pub fn deliver_frame(&mut self, frame: &mut [u8], port: Option<u16>, marks: Marks) -> bool {
        self.hand_out(port, marks, |guest, marks| {
            frame.first_chunk_mut().into_iter().for_each(|header| marks.put_in(header));
            guest.outbox.transmit(frame);
        })
    }

    pub fn note_sender(&mut self, place: usize, port: Option<u16>) {
        if self.places().nth(1).is_some() {
            self.senders.extend(port.map(|port| (port, place)));
        }
    }

    /// The gateway's next port, to stand for a client whose own address the guest couldn't answer.
    pub fn next_alias(&mut self, address: IpAddr) -> SocketAddr {
        self.last_alias = self.last_alias.wrapping_add(1).max(FIRST_ALIAS);
        (address, self.last_alias).into()
    }

    /// Sends what waits, or with `only_blocked` what has been waiting for room.
    pub fn flush(&mut self, only_blocked: bool) {
        for (place, guest) in self.guests.iter_mut().enumerate() {
            let Some(guest) = guest.as_mut().filter(|it| !only_blocked || it.outbox.is_blocked()) else { continue };
            guest.outbox.flush();
            if guest.outbox.is_blocked() != guest.waits_for_room {
                guest.waits_for_room = !guest.waits_for_room;
                self.poller.watch_room(&guest.frames, place, guest.waits_for_room);
            }
        }
    }
}

//! The journal's entry for each socket that the server has opened or accepted.

use std::net::SocketAddr;
use std::ops::Deref;

use libos_net::{Ends, address_in, octets};

use super::{Area, Kept};
use crate::budget::{Budget, Ticket};

/// Beyond these, clients wait in the kernel's queue, and the guest's own calls fail.
pub const MOST_RECORDS: usize = 32768 + 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Stream = 1,
    Flow,
    /// A client of a guest on a tap, and our call to that guest.
    Pair,
    Claim,
}

/// One direction of a connection. A position counts bytes, and never wraps.
#[repr(C)]
pub struct Lane {
    /// The bytes between these are in its [`Queue`](super::Queue).
    pub start: Kept<usize>,
    pub end: Kept<usize>,
    /// Where the last urgent byte ends.
    pub urgent: Kept<usize>,
    /// The sequence number of its SYN.
    pub first: Kept<u32>,
}

#[repr(C)]
pub struct Record {
    /// 0 while it is free.
    kind: Kept<u8>,
    pub stage: Kept<u8>,
    /// Which of the pod's guests it belongs to.
    pub guest: Kept<u8>,
    /// One more than the guest's window scale, or 0 if it has none.
    pub scale: Kept<u8>,
    pub is_selective: Kept<u8>,
    /// What is known of each socket.
    pub marks: [Kept<u8>; 2],
    /// The guest has sent its FIN, and it has acknowledged ours.
    pub has_fin: Kept<u8>,
    pub is_fin_acknowledged: Kept<u8>,
    /// The most data that the guest takes in a segment.
    pub segment: Kept<u16>,
    ports: Kept<[u16; 2]>,
    pub sockets: [Kept<i32>; 2],
    addresses: Kept<[[u8; 16]; 2]>,
    /// By [`Side`](super::Side).
    pub lanes: [Lane; 2],
}

impl Record {
    pub fn ends(&self) -> Ends {
        let end = |side: usize| {
            let address = address_in(&self.addresses.get()[side]).expect("it has 16 bytes");
            SocketAddr::new(address, self.ports.get()[side])
        };
        Ends { local: end(0), remote: end(1) }
    }
}

/// A record that is in use. It doesn't outlast a worker until it is [published](Self::publish).
pub struct Entry {
    pub place: usize,
    pub area: &'static Area,
    _ticket: Ticket,
}

impl Deref for Entry {
    type Target = Record;

    fn deref(&self) -> &Record {
        self.record()
    }
}

impl Entry {
    pub fn record(&self) -> &'static Record {
        &self.area.records[self.place]
    }

    pub fn publish(&self, kind: Kind) {
        self.kind.set(kind as u8);
    }
}

pub struct Records {
    pub area: &'static Area,
    pub budget: Budget,
    free: Vec<usize>,
}

impl Records {
    /// Also returns those that the last worker left.
    pub fn recover(area: &'static Area, budget: Budget) -> (Self, Vec<(Kind, Entry)>) {
        let (mut free, mut left) = (Vec::new(), Vec::new());
        area.records_used.set(area.records_used.get().min(MOST_RECORDS));
        for place in (0..area.records_used.get()).rev() {
            match [Kind::Stream, Kind::Flow, Kind::Pair, Kind::Claim]
                .into_iter()
                .find(|it| *it as u8 == area.records[place].kind.get())
            {
                Some(kind) => left.push((kind, Entry { place, area, _ticket: budget.force() })),
                None => free.push(place),
            }
        }
        (Self { area, budget, free }, left)
    }

    pub fn has_room(&self) -> bool {
        self.budget.has_room() && (!self.free.is_empty() || self.area.records_used.get() < MOST_RECORDS)
    }

    /// `origin` is where its lanes start.
    pub fn take(&mut self, ends: Ends, origin: usize) -> Option<Entry> {
        self.has_room().then_some(())?;
        let place = self.free.pop().unwrap_or_else(|| {
            self.area.records_used.set(self.area.records_used.get() + 1);
            self.area.records_used.get() - 1
        });
        let entry = Entry { place, area: self.area, _ticket: self.budget.force() };
        let Record { stage, guest, scale, is_selective, marks: [near, far], has_fin, is_fin_acknowledged, .. } =
            &*entry;
        [stage, guest, scale, is_selective, near, far, has_fin, is_fin_acknowledged].iter().for_each(|it| it.set(0));
        entry.ports.set([ends.local.port(), ends.remote.port()]);
        entry.addresses.set([ends.local.ip(), ends.remote.ip()].map(octets));
        entry.lanes.iter().flat_map(|it| [&it.start, &it.end, &it.urgent]).for_each(|it| it.set(origin));
        Some(entry)
    }

    /// Its sockets must still be open, or the next worker could take a later one of that number for its.
    pub fn release(&mut self, entry: Entry) {
        entry.kind.set(0);
        self.free.push(entry.place);
    }
}

//! The peer's bytes, from its socket to the guest's acknowledgement.
//!
//! The link loses a frame only when the guest or the worker is overwhelmed or killed. So there is no congestion control,
//! and after a loss all is sent again from there on.

use libos_net::segment::{Numbering, Segment, number};

use crate::journal::{Entry, Pool, Queue};

const DUPLICATES_OF_A_LOSS: u8 = 3;

pub struct Sender {
    pub queue: Queue,
    /// The next position to send. The FIN has the one after the data.
    pub next: usize,
    pub window_end: usize,
    duplicates: u8,
    /// What is sent again comes back as duplicates, which mean nothing until this is acknowledged.
    resent_until: usize,
}

impl Sender {
    /// The window is closed until the guest tells of it.
    pub fn new(queue: Queue, entry: &Entry) -> Self {
        let next = queue.start() + usize::from(entry.is_fin_acknowledged.get());
        Self { queue, next, window_end: 0, duplicates: 0, resent_until: 0 }
    }

    pub fn numbering(&self) -> Numbering {
        Numbering { first: self.queue.lane.first.get() }
    }

    pub fn acknowledged(&self, entry: &Entry) -> usize {
        self.queue.start() + usize::from(entry.is_fin_acknowledged.get())
    }

    pub fn is_window_closed(&self) -> bool {
        self.window_end <= self.queue.start()
    }

    pub fn rewind(&mut self, entry: &Entry) {
        (self.resent_until, self.next) = (self.resent_until.max(self.next), self.acknowledged(entry));
    }

    /// `has_fin` says that a FIN follows the data. True if the guest has taken more, or opened its window.
    pub fn take_acknowledgement(&mut self, segment: &Segment, has_fin: bool, entry: &Entry, pool: &mut Pool) -> bool {
        let (before, end) = (self.acknowledged(entry), self.queue.end());
        let position = segment.ack_number.map(|it| self.numbering().position(number(it), before));
        let Some(position) = position.filter(|it| (before..=end + usize::from(has_fin)).contains(it)) else {
            return false;
        };
        let window_end = position + (usize::from(segment.window_len) << entry.scale.get().saturating_sub(1).min(14));
        let is_duplicate = position == before && position < self.next && window_end == self.window_end;
        let has_opened = self.is_window_closed() && window_end > position;
        self.queue.lane.start.set(position.min(end));
        entry.is_fin_acknowledged.set((position > end).into());
        self.queue.tidy(false, pool);
        (self.window_end, self.next) = (window_end, self.next.max(position));
        if window_end < self.next.min(end) {
            self.next = window_end;
        }
        if position != before {
            self.duplicates = 0;
        } else if is_duplicate && segment.is_empty() && position > self.resent_until {
            self.duplicates += 1;
        }
        if self.duplicates == DUPLICATES_OF_A_LOSS {
            self.duplicates = 0;
            self.rewind(entry);
        }
        position != before || has_opened
    }
}

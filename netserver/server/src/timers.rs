//! When each of many things is next due.

use std::collections::BTreeSet;

use libos_net::{NEVER, Time};

pub const MILLISECOND: Time = 1_000_000;
pub const SECOND: Time = 1000 * MILLISECOND;

/// A timer is only ever moved forward, which is cheap. So one may go off before its owner needs it.
#[derive(Default)]
pub struct Timers {
    all: BTreeSet<(Time, usize)>,
    by_place: Vec<Time>,
}

impl Timers {
    pub fn set(&mut self, place: usize, time: Time) {
        self.by_place.resize(self.by_place.len().max(place + 1), NEVER);
        if time < self.by_place[place] {
            self.all.remove(&(std::mem::replace(&mut self.by_place[place], time), place));
            self.all.insert((time, place));
        }
    }

    pub fn next(&self) -> Time {
        self.all.first().map_or(NEVER, |(time, _)| *time)
    }

    pub fn pop(&mut self, now: Time) -> Option<usize> {
        let (_, place) = (self.next() <= now).then(|| self.all.pop_first())??;
        self.by_place[place] = NEVER;
        Some(place)
    }
}

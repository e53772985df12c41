//! Whether a write may wait for the next.
//!
//! Nothing interrupts a program that computes but the tick, so what is held back can be late by a whole one. Under
//! `TCP_NODELAY` it is therefore held back only while the program has the habit of following a write up at once.

use crate::stack::SocketId;
use crate::{MILLISECOND, Time};

/// A write that waits for longer is late.
const PROMPT: Time = MILLISECOND / 5;
/// This many writes make a habit, if none in between would have been late.
const HABIT: u8 = 16;

#[derive(Default)]
pub struct Gathering {
    /// The one connection whose data may be held back, and when it was written.
    last: Option<(SocketId, Time)>,
    followed_up: u8,
}

impl Gathering {
    pub fn socket(&self) -> Option<SocketId> {
        self.last.map(|(id, _)| id)
    }

    pub fn is_habit(&self) -> bool {
        self.followed_up >= HABIT
    }

    pub fn begin(&mut self, id: SocketId, now: Time) {
        self.last = Some((id, now));
    }

    /// `is_followed_up` says that the cause is more for the same socket.
    pub fn end(&mut self, now: Time, is_followed_up: bool) -> Option<SocketId> {
        let (id, since) = self.last.take()?;
        self.followed_up =
            if now - since > PROMPT { 0 } else { self.followed_up.saturating_add(is_followed_up.into()) };
        Some(id)
    }
}

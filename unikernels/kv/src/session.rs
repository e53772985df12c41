//! One client's requests and replies. Both stay provisional until the store has committed.

use alloc::format;
use alloc::vec::Vec;

use crate::commands;
use crate::log::Disk;
use crate::resp::{self, MAX_REQUEST, Replies, Stop};
use crate::store::Store;

/// A client with this much unread output gets no more until it has read it.
const OUTPUT_LIMIT: usize = 64 << 10;
/// An empty buffer that is larger than this is freed.
const IDLE_BUFFER: usize = 1024;

#[derive(Default)]
pub struct Session {
    input: Vec<u8>,
    output: Vec<u8>,
    /// How much of the output has gone out.
    sent: usize,
    /// Where the session stood at the last commit, and where it stands.
    settled: Progress,
    provisional: Progress,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    consumed: usize,
    produced: usize,
    /// The input holds no whole request.
    is_starved: bool,
    has_ended: bool,
}

impl Session {
    /// Returns how many of the bytes it took.
    pub fn feed(&mut self, bytes: &[u8]) -> usize {
        // Requests that wait their turn are better left in the socket, where they slow the sender down.
        let limit = if self.settled.is_starved { MAX_REQUEST } else { OUTPUT_LIMIT };
        let count = bytes.len().min(limit.saturating_sub(self.input.len()));
        // Doubling could take many clients far over their shared limit in one turn.
        self.input.reserve_exact(count);
        self.input.extend_from_slice(&bytes[..count]);
        self.settled.is_starved &= count == 0;
        count
    }

    /// Executes requests, starting from the last commit: running it again takes the earlier run back.
    pub fn run(&mut self, store: &mut Store<impl Disk>) {
        let mut now = self.settled;
        self.output.truncate(now.produced);
        while !now.is_starved && !now.has_ended && self.output.len() < OUTPUT_LIMIT && !store.is_batch_full() {
            let mut replies = Replies(&mut self.output);
            match resp::parse(&self.input[now.consumed..]) {
                Ok((words, length)) => {
                    now.consumed += length;
                    let Some((name, arguments)) = words.split_first() else { continue };
                    now.has_ended = name.eq_ignore_ascii_case(b"QUIT");
                    if now.has_ended {
                        replies.status("OK");
                    } else {
                        commands::execute(store, name, arguments, &mut replies);
                    }
                }
                Err(Stop::Incomplete) => now.is_starved = true,
                Err(Stop::Invalid(problem)) => {
                    replies.error(&format!("ERR Protocol error: {problem}"));
                    now.has_ended = true;
                }
            }
        }
        self.provisional = Progress { produced: self.output.len(), ..now };
    }

    /// Makes the last run final, and offers its replies to `send`, which returns how many bytes it took.
    pub fn settle(&mut self, send: impl FnOnce(&[u8]) -> usize) {
        self.input.drain(..self.provisional.consumed);
        if self.sent < self.output.len() {
            self.sent += send(&self.output[self.sent..]);
        }
        if self.sent == self.output.len() {
            self.output.clear();
            self.sent = 0;
        }
        for buffer in [&mut self.input, &mut self.output] {
            if buffer.is_empty() && buffer.capacity() > IDLE_BUFFER {
                *buffer = Vec::new();
            }
        }
        self.settled = Progress { consumed: 0, produced: self.output.len(), ..self.provisional };
    }

    /// Whether another run would do something, though the client does nothing.
    pub fn has_work(&self) -> bool {
        !self.settled.is_starved && !self.settled.has_ended && self.output.len() < OUTPUT_LIMIT
    }

    /// Whether [`feed`](Self::feed) would take bytes that it may have left before.
    pub fn is_hungry(&self) -> bool {
        self.settled.is_starved
    }

    pub fn is_finished(&self, more_may_come: bool) -> bool {
        self.output.is_empty() && (self.settled.has_ended || self.settled.is_starved && !more_may_come)
    }

    pub fn memory(&self) -> usize {
        self.input.capacity() + self.output.capacity()
    }
}

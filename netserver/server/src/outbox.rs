//! The frames on their way to the guest.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use libos_net::Device;
use rustix::io::Errno;
use rustix::net::{MMsgHdr, SendAncillaryBuffer, SendFlags, sendmmsg};

/// For the frames that a busy guest hasn't taken. Further ones are dropped, as by any congested link.
const MOST_WAITING_BYTES: usize = 16 << 20;
/// What a waiting frame costs beyond its bytes.
const OVERHEAD: usize = 64;
/// A shorter frame waits for the end of the turn, so that the guest is woken once for many.
const WORTH_A_CALL: usize = 8 << 10;
const BATCH: usize = 64;

#[derive(Default)]
struct Queue {
    frames: VecDeque<Vec<u8>>,
    bytes: usize,
    /// The socket had no room, in this turn.
    is_blocked: bool,
}

#[derive(Clone)]
pub struct Outbox {
    socket: Rc<OwnedFd>,
    queue: Rc<RefCell<Queue>>,
}

impl Outbox {
    pub fn new(socket: Rc<OwnedFd>) -> Self {
        Self { socket, queue: Rc::default() }
    }

    /// Returns how many are done with. Those for a guest that has ended are.
    fn send<'a>(&self, frames: impl Iterator<Item = &'a [u8]>) -> usize {
        let slices: Vec<_> = frames.take(BATCH).map(|frame| [IoSlice::new(frame)]).collect();
        let mut controls: Vec<_> = slices.iter().map(|_| SendAncillaryBuffer::default()).collect();
        let mut messages: Vec<_> = slices.iter().zip(&mut controls).map(|(it, none)| MMsgHdr::new(it, none)).collect();
        match sendmmsg(&self.socket, &mut messages, SendFlags::NOSIGNAL) {
            Ok(count) => count,
            Err(Errno::AGAIN) => 0,
            Err(_) => slices.len(),
        }
    }

    /// False if some still wait.
    pub fn flush(&self) -> bool {
        let queue = &mut *self.queue.borrow_mut();
        while !queue.frames.is_empty()
            && let count @ 1.. = self.send(queue.frames.iter().map(Vec::as_slice))
        {
            queue.bytes -= queue.frames.drain(..count).map(|frame| frame.len() + OVERHEAD).sum::<usize>();
        }
        queue.is_blocked = !queue.frames.is_empty();
        !queue.is_blocked
    }
}

impl Device for Outbox {
    fn transmit(&mut self, frame: &[u8]) {
        let is_blocked = self.queue.borrow().is_blocked;
        if frame.len() >= WORTH_A_CALL && !is_blocked && self.flush() && self.send([frame].into_iter()) == 1 {
            return;
        }
        let mut queue = self.queue.borrow_mut();
        if queue.bytes < MOST_WAITING_BYTES {
            queue.bytes += frame.len() + OVERHEAD;
            queue.frames.push_back(frame.into());
        }
    }
}

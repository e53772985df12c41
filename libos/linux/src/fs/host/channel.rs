//! Calls to the file server, over its ring.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use file_protocol::{Field, Operation, REPLY_SIZE, Reply, Request};
use solo5_abi::nabla::{operation, status};

use crate::platform::{BlockCompletion, BlockDevice, BlockRequest, Handles};
use crate::time::{self, Nanos};
use crate::wait::WaitQueue;
use crate::{Errno, Result, kernel, log};

/// A caller keeps the processor for this long. If it gave way to a busy thread, each answer would wait for a tick.
const PATIENCE: Nanos = 200_000;
const EVENTS_AT_ONCE: usize = 16 << 10;

pub struct Answer {
    pub reply: Reply,
    bytes: Vec<u8>,
}

impl Answer {
    pub fn payload(&self) -> &[u8] {
        self.bytes[REPLY_SIZE..].get(..self.reply.payload_length as usize).unwrap_or_default()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Awaiter {
    Thread,
    Nobody,
    /// It is the request that completes when there are events.
    Bell,
    Events,
}

/// The tender holds the addresses of both buffers until no half is left.
struct Call {
    _message: Vec<u8>,
    /// Empty, with the capacity for the reply.
    room: Vec<u8>,
    room_size: usize,
    halves_left: u8,
    has_failed: bool,
    awaiter: Awaiter,
}

impl Call {
    fn answer(mut self) -> Result<Answer> {
        if self.has_failed {
            return Err(Errno::EIO);
        }
        // SAFETY: the read has filled it.
        unsafe { self.room.set_len(self.room_size) };
        match Reply::take(&mut &self.room[..]).ok_or(Errno::EIO)? {
            reply @ Reply { error: 0, .. } => Ok(Answer { reply, bytes: self.room }),
            Reply { error, .. } => Err(Errno(error)),
        }
    }
}

pub struct Channel {
    device: Rc<dyn BlockDevice>,
    calls: RefCell<BTreeMap<u64, Call>>,
    last_tag: Cell<u64>,
    /// What the ring had no room for. A call's halves stay next to each other.
    unsent: RefCell<VecDeque<BlockRequest>>,
    answered: WaitQueue,
    has_failed: Cell<bool>,
    is_listening: Cell<bool>,
    /// Each holds [`file_protocol::Event`]s.
    pub heard: RefCell<Vec<Answer>>,
    /// While it is false, a call fails in place of blocking.
    pub may_block: Cell<bool>,
}

impl Channel {
    pub fn new(device: Rc<dyn BlockDevice>) -> Self {
        Self {
            device,
            calls: RefCell::default(),
            last_tag: Cell::new(0),
            unsent: RefCell::default(),
            answered: WaitQueue::default(),
            has_failed: Cell::new(false),
            is_listening: Cell::new(false),
            heard: RefCell::default(),
            may_block: Cell::new(true),
        }
    }

    /// What to wait for.
    pub fn handles(&self) -> Handles {
        Handles::from(!self.calls.borrow().is_empty()) << self.device.handle()
    }

    /// `fill` appends the payload. `room` is for the reply's.
    pub fn call(&self, request: Request, fill: impl FnOnce(&mut Vec<u8>) -> Result<()>, room: usize) -> Result<Answer> {
        if !self.may_block.get() {
            return Err(Errno::EIO);
        }
        let mut message = encoded(request);
        let head = message.len();
        fill(&mut message)?;
        let tag = self.start(message, head, room, Awaiter::Thread);
        let is_done = || self.calls.borrow()[&tag].halves_left == 0;
        if !matches!(request.operation, Operation::Sync { .. } | Operation::SyncAll) {
            let (deadline, ours) = (time::monotonic() + PATIENCE, self.handles());
            while !is_done()
                && let left @ 1.. = deadline.saturating_sub(time::monotonic())
                && kernel().platform.poll(left, !ours, None) & ours != 0
            {
                self.advance();
            }
        }
        self.answered.wait_uninterruptibly(is_done);
        let call = self.calls.borrow_mut().remove(&tag);
        call.ok_or(Errno::EIO)?.answer()
    }

    /// Never blocks. The server carries it out before any later call.
    pub fn post(&self, request: Request) {
        self.post_for(request, 0, Awaiter::Nobody);
    }

    fn post_for(&self, request: Request, room: usize, awaiter: Awaiter) {
        let message = encoded(request);
        let head = message.len();
        self.start(message, head, room, awaiter);
    }

    /// From now on, the server's events arrive in [`Self::heard`].
    pub fn listen(&self) {
        if !self.is_listening.replace(true) {
            self.set_bell();
        }
    }

    fn set_bell(&self) {
        let (_message, room) = Default::default();
        let call = Call { _message, room, room_size: 0, halves_left: 1, has_failed: false, awaiter: Awaiter::Bell };
        self.queue(call, [(operation::DISCARD, 0, 0, 1)]);
    }

    fn start(&self, message: Vec<u8>, head: usize, room: usize, awaiter: Awaiter) -> u64 {
        let (mut room, room_size) = (Vec::with_capacity(REPLY_SIZE + room), REPLY_SIZE + room);
        let write = (operation::WRITE, head as u64, message.as_ptr() as u64, message.len() as u64);
        let read = (operation::READ, 0, room.as_mut_ptr() as u64, room_size as u64);
        self.queue(
            Call { _message: message, room, room_size, halves_left: 2, has_failed: false, awaiter },
            [write, read],
        )
    }

    fn queue<const N: usize>(&self, call: Call, halves: [(u32, u64, u64, u64); N]) -> u64 {
        let tag = self.last_tag.get() + 1;
        self.last_tag.set(tag);
        self.calls.borrow_mut().insert(tag, call);
        let request =
            |(operation, offset, buffer, length)| BlockRequest { tag, offset, buffer, length, operation, reserved: 0 };
        self.unsent.borrow_mut().extend(halves.map(request));
        self.send();
        tag
    }

    fn send(&self) {
        let mut unsent = self.unsent.borrow_mut();
        if !unsent.is_empty() {
            // SAFETY: the buffers belong to a call, which stays until its halves have been collected.
            let taken = unsafe { self.device.submit(unsent.make_contiguous()) }.expect("each request is a valid one");
            unsent.drain(..taken);
        }
    }

    /// Takes in what has been answered.
    pub fn advance(&self) {
        let mut completions = [BlockCompletion::default(); 32];
        let count = self.device.collect(&mut completions);
        for BlockCompletion { tag, status, .. } in &completions[..count] {
            self.complete(*tag, u64::from(*status) != status::OK);
        }
        self.send();
    }

    fn complete(&self, tag: u64, has_failed: bool) {
        if has_failed && !self.has_failed.replace(true) {
            log!("the server of host folders has ended, so their files give I/O errors; start the guest again");
        }
        let mut calls = self.calls.borrow_mut();
        let Some(call) = calls.get_mut(&tag) else { return };
        call.halves_left -= 1;
        call.has_failed |= has_failed;
        if call.halves_left != 0 {
            return;
        }
        if call.awaiter == Awaiter::Thread {
            drop(calls);
            return self.answered.wake(0);
        }
        let Some(call) = calls.remove(&tag).filter(|call| !call.has_failed) else { return };
        drop(calls);
        if call.awaiter == Awaiter::Bell {
            self.post_for(Request { share: 0, node: 0, operation: Operation::Events }, EVENTS_AT_ONCE, Awaiter::Events);
        } else if call.awaiter == Awaiter::Events {
            self.heard.borrow_mut().extend(call.answer());
            self.set_bell();
        }
    }
}

fn encoded(request: Request) -> Vec<u8> {
    let mut message = Vec::with_capacity(128);
    request.put(&mut message);
    message
}

//! Calls to the file server, over its ring.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;

use file_protocol::{Field, Operation, REPLY_SIZE, Reply, Request};
use solo5_abi::nabla::{operation, status};

use crate::fs::{Context, log};
use crate::platform::{BlockCompletion, BlockRequest, Handles, RequestQueue};
use crate::sched::Lock;
use crate::sched::time::{self, Nanos};
use crate::sched::wait::WaitQueue;
use crate::{Errno, Result};

/// A caller polls for this long. If it gave way to a busy thread, each answer would wait for a tick.
const POLL_TIME: Nanos = 200_000;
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
    Notification,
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
    device: Rc<dyn RequestQueue>,
    calls: Lock<BTreeMap<u64, Call>>,
    last_tag: Cell<u64>,
    /// What the ring had no room for. A call's halves stay next to each other.
    unsent: Lock<VecDeque<BlockRequest>>,
    answered: WaitQueue,
    has_failed: Cell<bool>,
    is_listening: Cell<bool>,
    /// Each holds [`file_protocol::Event`]s.
    pub events: Lock<Vec<Answer>>,
}

impl Channel {
    pub fn new(device: Rc<dyn RequestQueue>) -> Self {
        Self {
            device,
            calls: Lock::default(),
            last_tag: Cell::new(0),
            unsent: Lock::default(),
            answered: WaitQueue::default(),
            has_failed: Cell::new(false),
            is_listening: Cell::new(false),
            events: Lock::default(),
        }
    }

    /// What to wait for.
    pub fn handles(&self, cx: &Context) -> Handles {
        Handles::from(!self.calls.read(cx).is_empty()) << self.device.handle()
    }

    /// `fill` appends the payload. `room` is for the reply's.
    pub fn call(
        &self,
        request: Request,
        fill: impl FnOnce(&mut Vec<u8>) -> Result<()>,
        room: usize,
        cx: &mut Context,
    ) -> Result<Answer> {
        let mut message = encoded(request);
        let head = message.len();
        fill(&mut message)?;
        let tag = self.start(message, head, room, Awaiter::Thread, cx);
        let is_done = |cx: &Context| self.calls.read(cx)[&tag].halves_left == 0;
        if !matches!(request.operation, Operation::Sync { .. } | Operation::SyncAll) {
            let (deadline, ours) = (time::monotonic(cx) + POLL_TIME, self.handles(cx));
            while !is_done(cx)
                && let left @ 1.. = deadline.saturating_sub(time::monotonic(cx))
                && cx.platform().poll(left, !ours, None) & ours != 0
            {
                self.advance(cx);
            }
        }
        self.answered.wait_uninterruptibly(cx, is_done);
        let call = self.calls.write(cx).remove(&tag);
        call.ok_or(Errno::EIO)?.answer()
    }

    /// The server carries it out before any later call.
    pub fn post(&self, request: Request, cx: &Context) {
        self.post_for(request, 0, Awaiter::Nobody, cx);
    }

    fn post_for(&self, request: Request, room: usize, awaiter: Awaiter, cx: &Context) {
        let message = encoded(request);
        let head = message.len();
        self.start(message, head, room, awaiter, cx);
    }

    /// From now on, the server's events arrive in [`Self::events`].
    pub fn listen(&self, cx: &Context) {
        if !self.is_listening.replace(true) {
            self.await_events(cx);
        }
    }

    fn await_events(&self, cx: &Context) {
        let (_message, room) = Default::default();
        let call =
            Call { _message, room, room_size: 0, halves_left: 1, has_failed: false, awaiter: Awaiter::Notification };
        self.queue(call, [(operation::DISCARD, 0, 0, 1)], cx);
    }

    fn start(&self, message: Vec<u8>, head: usize, room: usize, awaiter: Awaiter, cx: &Context) -> u64 {
        let (mut room, room_size) = (Vec::with_capacity(REPLY_SIZE + room), REPLY_SIZE + room);
        let write = (operation::WRITE, head as u64, message.as_ptr() as u64, message.len() as u64);
        let read = (operation::READ, 0, room.as_mut_ptr() as u64, room_size as u64);
        self.queue(
            Call { _message: message, room, room_size, halves_left: 2, has_failed: false, awaiter },
            [write, read],
            cx,
        )
    }

    fn queue<const N: usize>(&self, call: Call, halves: [(u32, u64, u64, u64); N], cx: &Context) -> u64 {
        let tag = self.last_tag.get() + 1;
        self.last_tag.set(tag);
        self.calls.write(cx).insert(tag, call);
        let request =
            |(operation, offset, buffer, length)| BlockRequest { tag, offset, buffer, length, operation, reserved: 0 };
        self.unsent.write(cx).extend(halves.map(request));
        self.send(cx);
        tag
    }

    fn send(&self, cx: &Context) {
        let mut unsent = self.unsent.write(cx);
        if !unsent.is_empty() {
            // SAFETY: the buffers belong to a call, which stays until its halves have been collected.
            let taken = unsafe { self.device.submit(unsent.make_contiguous()) }.expect("each request is a valid one");
            unsent.drain(..taken);
        }
    }

    /// Takes in what has been answered.
    pub fn advance(&self, cx: &Context) {
        let mut completions = [BlockCompletion::default(); 32];
        let count = self.device.collect(&mut completions);
        for BlockCompletion { tag, status, .. } in &completions[..count] {
            self.complete(*tag, u64::from(*status) != status::OK, cx);
        }
        self.send(cx);
    }

    fn complete(&self, tag: u64, has_failed: bool, cx: &Context) {
        if has_failed && !self.has_failed.replace(true) {
            log!(cx, "the server of host folders has ended, so their files give I/O errors; start the guest again");
        }
        let mut calls = self.calls.write(cx);
        let Some(call) = calls.get_mut(&tag) else { return };
        call.halves_left -= 1;
        call.has_failed |= has_failed;
        if call.halves_left != 0 {
            return;
        }
        if call.awaiter == Awaiter::Thread {
            drop(calls);
            return self.answered.wake(0, cx);
        }
        let Some(call) = calls.remove(&tag).filter(|call| !call.has_failed) else { return };
        drop(calls);
        if call.awaiter == Awaiter::Notification {
            self.post_for(
                Request { share: 0, node: 0, operation: Operation::Events },
                EVENTS_AT_ONCE,
                Awaiter::Events,
                cx,
            );
        } else if call.awaiter == Awaiter::Events {
            self.events.write(cx).extend(call.answer());
            self.await_events(cx);
        }
    }
}

fn encoded(request: Request) -> Vec<u8> {
    let mut message = Vec::with_capacity(128);
    request.put(&mut message);
    message
}

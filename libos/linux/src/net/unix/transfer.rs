//! Moves data, files and credentials between Unix sockets.

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;
use core::ops::Deref;

use linux_raw_sys::general::{CAP_SETGID, CAP_SETUID, CAP_SYS_ADMIN};
use linux_raw_sys::net::{SCM_CREDENTIALS, SO_SNDBUF, SOCK_DGRAM, SOCK_STREAM, SOL_SOCKET};

use super::{Identity, Unix, garbage, name};
use crate::fs::file::OpenFile;
use crate::memory::Recycling;
use crate::memory::user::{Sink, Source};
use crate::net::Context;
use crate::net::control::{Control, MOST_FILES};
use crate::net::socket::{Incoming, Outgoing};
use crate::platform::convert::Integer;
use crate::sched::parallel::CacheLine;
use crate::sched::time::{self, Nanos};
use crate::sched::{Latched, Lock, vcpu};
use crate::{Errno, Result, memory};

/// What a message counts for beyond its bytes.
const OVERHEAD: usize = 512;
/// A stream is queued in messages of at most this size.
const LONGEST_PIECE: usize = 32 << 10;

#[repr(C)]
pub(super) struct Bytes {
    length: usize,
    /// At each end, so that a copy in the shared mode shares no cache line with a neighbour on the heap.
    margin: usize,
    buffer: Box<[u8]>,
}

impl Bytes {
    fn new(length: usize, cx: &Context) -> Self {
        let margin = if vcpu::has_others(cx) { align_of::<CacheLine<()>>() } else { 0 };
        // A spare should do for a slightly longer message too.
        let room = length.next_multiple_of(margin.max(1));
        Self { length, margin, buffer: alloc::vec![0; room + 2 * margin].into() }
    }

    /// `None` if it hasn't the room.
    pub fn resize(&mut self, length: usize) -> Option<&mut [u8]> {
        self.length = Some(length).filter(|&length| length + 2 * self.margin <= self.buffer.len())?;
        Some(&mut self.buffer[self.margin..][..length])
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer[self.margin..][..self.length]
    }
}

/// What the shared mode changes lies in the middle, away from its neighbours. Aligning it would slow every send.
#[repr(C)]
pub(super) struct Message {
    pub files: Lock<Vec<Rc<OpenFile>>>,
    pub sender: Rc<Unix>,
    pub identity: Identity,
    /// How many of a stream's bytes have been read.
    pub taken: Cell<usize>,
    pub bytes: Bytes,
    /// Only a receiver that has asked for it is worth reading the clock for.
    pub arrived: Option<Nanos>,
}

impl Message {
    pub fn charge(&self) -> usize {
        self.bytes.len() + OVERHEAD
    }
}

#[derive(Default)]
pub(super) struct Queue {
    pub messages: Recycling<Rc<Message>>,
    pub charged: usize,
}

/// It isn't locked while a message with files is dropped, since that may close sockets.
#[derive(Default)]
pub struct Inbox(pub(super) Latched<Queue>);

impl Inbox {
    pub fn is_empty(&self, cx: &Context) -> bool {
        self.charged(cx) == 0
    }

    pub fn charged(&self, cx: &Context) -> usize {
        self.0.read(cx).charged
    }

    /// In all messages, or in the first.
    pub fn unread(&self, all: bool, cx: &Context) -> usize {
        let most = if all { usize::MAX } else { 1 };
        self.0.read(cx).messages.iter().take(most).map(|it| it.bytes.len() - it.taken.get()).sum()
    }

    pub fn clear(&self, cx: &Context) {
        let mut files = Vec::new();
        self.give_up_files(&mut files, cx);
        let queue = core::mem::take(&mut *self.0.write(cx));
        drop(queue);
        garbage::discard(files, cx);
    }

    /// Returns how many messages it went through.
    pub fn for_each_file(&self, cx: &Context, mut visit: impl FnMut(&Rc<OpenFile>)) -> usize {
        let messages = &self.0.read(cx).messages;
        messages.iter().for_each(|message| message.files.read(cx).iter().for_each(&mut visit));
        messages.len()
    }

    pub fn give_up_files(&self, to: &mut Vec<Rc<OpenFile>>, cx: &Context) {
        self.0.read(cx).messages.iter().for_each(|message| to.append(&mut message.files.write(cx)));
    }

    fn get(&self, index: usize, cx: &Context) -> Option<Rc<Message>> {
        self.0.read(cx).messages.get(index).cloned()
    }

    fn push(&self, message: Message, cx: &Context) {
        let mut queue = self.0.write(cx);
        queue.charged += message.charge();
        queue.messages.push_back(Rc::new(message));
    }

    /// Another reader may have taken it meanwhile.
    fn remove(&self, message: &Rc<Message>, cx: &Context) {
        let mut queue = self.0.write(cx);
        if queue.messages.get(0).is_some_and(|first| Rc::ptr_eq(first, message)) {
            queue.charged -= message.charge();
            queue.messages.pop_front();
        }
    }
}

/// How much of what remains the next message takes.
pub(super) fn next_length(remaining: usize, is_stream: bool, send_buffer: usize) -> Result<usize> {
    match remaining {
        _ if is_stream => Ok(remaining.min(LONGEST_PIECE).min(send_buffer / 2)),
        _ if remaining + 32 > send_buffer => Err(Errno::EMSGSIZE),
        _ => Ok(remaining),
    }
}

/// Whether to call the sender writable.
pub(super) fn is_ample(charged: usize, send_buffer: usize) -> bool {
    4 * charged <= send_buffer
}

/// The files and the identity that a message carries. Posing as another takes a capability.
fn ancillary_data(control: &[Control], cx: &Context) -> Result<(Vec<Rc<OpenFile>>, Identity)> {
    let (credentials, process) = (cx.credentials(), cx.process_id().cast_unsigned());
    let (mut files, mut identity) = (Vec::new(), [process, credentials.user.real, credentials.group.real]);
    for message in control {
        match message {
            Control::Files(more) => files.extend_from_slice(more),
            Control::Plain((SOL_SOCKET, SCM_CREDENTIALS), data) => {
                let (&[a, b, c], []) = data.as_chunks() else { return Err(Errno::EINVAL) };
                identity = [a, b, c].map(u32::from_ne_bytes);
                let claims = [
                    (identity[0] == process, CAP_SYS_ADMIN),
                    (credentials.user.has(identity[1]), CAP_SETUID),
                    (credentials.group.has(identity[2]), CAP_SETGID),
                ];
                if claims.into_iter().any(|(is_true, capability)| !is_true && !credentials.can(capability)) {
                    return Err(Errno::EPERM);
                }
            }
            Control::Plain(..) => {}
        }
    }
    if files.len() > MOST_FILES { Err(Errno::EINVAL) } else { Ok((files, identity)) }
}

impl Unix {
    fn send_buffer(&self, cx: &Context) -> usize {
        self.common.settings.get((SOL_SOCKET, SO_SNDBUF), cx).saturate::<usize>()
    }

    pub(super) fn has_ample_room_in(&self, receiver: &Self, cx: &Context) -> bool {
        is_ample(receiver.inbox.charged(cx), self.send_buffer(cx))
    }

    fn receiver(&self, name: Option<&[u8]>, cx: &mut Context) -> Result<Rc<Self>> {
        let receiver = match (self.common.kind, name, self.peer()) {
            (SOCK_STREAM, Some(_), Some(_)) => return Err(Errno::EISCONN),
            (SOCK_STREAM, Some(_), None) => return Err(Errno::EOPNOTSUPP),
            (SOCK_DGRAM, Some(address), _) => name::find(address, SOCK_DGRAM, cx)?,
            (SOCK_DGRAM, None, Some(peer)) if peer.closed.get() => {
                self.peer.take();
                return Err(Errno::ECONNREFUSED);
            }
            (_, _, peer) => peer.ok_or(Errno::ENOTCONN)?,
        };
        if !self.has_connections() && !receiver.hears(self) {
            return Err(Errno::EPERM);
        }
        if self.writing_shut.get() || receiver.reading_shut.get() { Err(Errno::EPIPE) } else { Ok(receiver) }
    }

    pub(super) fn send_message(&self, data: &mut Source, message: &mut Outgoing, cx: &mut Context) -> Result<usize> {
        let (files, identity) = ancillary_data(&message.control, cx)?;
        let stream = self.common.is_stream();
        if let Some(error) = (!stream).then(|| self.error.take()).flatten() {
            return Err(error);
        }
        if !stream {
            self.name_for_credentials(cx)?;
        }
        let receiver = self.receiver(message.name.as_deref(), cx)?;
        let length = next_length(data.remaining(), stream, self.send_buffer(cx))?;
        if stream && length == 0 {
            return Ok(0);
        }
        if receiver.inbox.charged(cx) >= self.send_buffer(cx) {
            self.wait_for(&receiver, cx);
            return Err(Errno::EAGAIN);
        }
        memory::ensure_room_for_records(length, cx).or(Err(Errno::ENOBUFS))?;
        let mut bytes = Bytes::new(length, cx);
        data.read(bytes.resize(length).unwrap_or_default())?;
        message.control.retain(|it| !matches!(it, Control::Files(_)));
        let sender = self.this.upgrade().ok_or(Errno::EBADF)?;
        garbage::note(&receiver, &files, cx);
        let is_timed = !stream && receiver.common.settings.timestamp_option(cx).is_some();
        let (files, arrived) = (Lock::new(files), is_timed.then(|| time::monotonic(cx)));
        receiver.inbox.push(Message { bytes, taken: Cell::new(0), files, identity, sender, arrived }, cx);
        receiver.common.announce_arrival(cx);
        // Whoever begins to watch later asks for its readiness first.
        if self.common.queue.is_watched(cx) && !self.has_ample_room_in(&receiver, cx) {
            self.wait_for(&receiver, cx);
        }
        Ok(length)
    }

    pub(super) fn receive_message(&self, room: &mut Sink, incoming: &mut Incoming, cx: &Context) -> Result<usize> {
        let stream = self.common.is_stream();
        if self.has_connections() && self.peer().is_none() {
            return Err(if stream { Errno::EINVAL } else { Errno::ENOTCONN });
        }
        if let Some(error) = (!stream || self.inbox.is_empty(cx)).then(|| self.error.take()).flatten() {
            return Err(error);
        }
        let Some(first) = self.inbox.get(0, cx) else {
            // An idle socket holds no memory.
            self.inbox.0.write(cx).messages.drop_spares();
            return if self.reading_shut.get() { Ok(0) } else { Err(Errno::EAGAIN) };
        };
        if !first.sender.name.read(cx).is_empty() {
            incoming.name = name::encode(&first.sender.name.read(cx));
        }
        if self.passes_credentials(cx) && incoming.control.is_empty() {
            incoming
                .control
                .push(Control::Plain((SOL_SOCKET, SCM_CREDENTIALS), first.identity.map(u32::to_ne_bytes).concat()));
        }
        let outcome = if stream {
            self.read_stream(room, incoming, first.identity, cx)
        } else {
            if !incoming.peeks() {
                self.inbox.remove(&first, cx);
            }
            if let Some(timestamp) = first.arrived.and_then(|moment| self.common.note_arrival(moment, cx)) {
                incoming.control.insert(0, timestamp);
            }
            hand_over_files(&first, incoming);
            incoming.take_datagram(&first.bytes, room)
        };
        if self.peer().is_none_or(|peer| peer.has_ample_room_in(self, cx)) {
            self.wake_waiting(cx);
        }
        outcome
    }

    /// A read ends with a message that has files, and before one from somebody else if the socket would tell.
    fn read_stream(&self, room: &mut Sink, incoming: &mut Incoming, identity: Identity, cx: &Context) -> Result<usize> {
        let (mut done, mut index) = (0, 0);
        while let Some(message) =
            self.inbox.get(index, cx).filter(|it| it.identity == identity || !self.passes_credentials(cx))
        {
            let start = message.taken.get();
            let length = match room.write(&message.bytes[start..]) {
                Err(error) if done == 0 => return Err(error),
                Err(_) => break,
                Ok(length) => length,
            };
            done += length;
            if incoming.peeks() {
                index += 1;
            } else if start + length == message.bytes.len() {
                self.inbox.remove(&message, cx);
            } else {
                message.taken.set(start + length);
            }
            if hand_over_files(&message, incoming) || room.remaining() == 0 {
                break;
            }
        }
        Ok(done)
    }
}

/// False if it has none.
fn hand_over_files(message: &Message, incoming: &mut Incoming) -> bool {
    let files = if incoming.peeks() { message.files.get() } else { message.files.take() };
    let any = !files.is_empty();
    incoming.control.extend(any.then_some(Control::Files(files)));
    any
}

//! Moves data, files and credentials between Unix sockets.

use alloc::collections::VecDeque;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::{CAP_SETGID, CAP_SETUID, CAP_SYS_ADMIN};
use linux_raw_sys::net::{SCM_CREDENTIALS, SO_SNDBUF, SOCK_DGRAM, SOCK_STREAM, SOL_SOCKET};

use super::{Identity, Unix, garbage, name};
use crate::fs::file::OpenFile;
use crate::memory::user::{Sink, Source};
use crate::net::Context;
use crate::net::control::{Control, MOST_FILES};
use crate::net::socket::{Incoming, Outgoing};
use crate::platform::convert::Integer;
use crate::sched::Lock;
use crate::sched::time::{self, Nanos};
use crate::{Errno, Result, memory};

/// What a message counts for beyond its bytes.
const OVERHEAD: usize = 512;
/// A stream is queued in messages of at most this size.
const LONGEST_PIECE: usize = 32 << 10;

struct Message {
    bytes: Vec<u8>,
    /// How many of a stream's bytes have been read.
    taken: Cell<usize>,
    files: Lock<Vec<Rc<OpenFile>>>,
    identity: Identity,
    sender: Rc<Unix>,
    /// Only a receiver that has asked for it is worth reading the clock for.
    arrived: Option<Nanos>,
}

/// It isn't locked while a message is dropped, since that may close sockets.
#[derive(Default)]
pub struct Inbox {
    messages: Lock<VecDeque<Rc<Message>>>,
    charged: Cell<usize>,
}

impl Inbox {
    pub fn is_empty(&self) -> bool {
        self.charged.get() == 0
    }

    pub fn charged(&self) -> usize {
        self.charged.get()
    }

    /// In all messages, or in the first.
    pub fn unread(&self, all: bool, cx: &Context) -> usize {
        self.messages
            .read(cx)
            .iter()
            .take(if all { usize::MAX } else { 1 })
            .map(|it| it.bytes.len() - it.taken.get())
            .sum()
    }

    pub fn clear(&self, cx: &Context) {
        let mut files = Vec::new();
        self.give_up_files(&mut files, cx);
        self.charged.set(0);
        self.messages.take();
        garbage::discard(files, cx);
    }

    /// Returns how many messages it went through.
    pub fn for_each_file(&self, cx: &Context, mut visit: impl FnMut(&Rc<OpenFile>)) -> usize {
        let messages = self.messages.read(cx);
        messages.iter().for_each(|message| message.files.read(cx).iter().for_each(&mut visit));
        messages.len()
    }

    pub fn give_up_files(&self, to: &mut Vec<Rc<OpenFile>>, cx: &Context) {
        self.messages.read(cx).iter().for_each(|message| to.append(&mut message.files.write(cx)));
    }

    fn get(&self, index: usize, cx: &Context) -> Option<Rc<Message>> {
        self.messages.read(cx).get(index).cloned()
    }

    fn push(&self, message: Message, cx: &Context) {
        self.charged.set(self.charged.get() + message.bytes.len() + OVERHEAD);
        self.messages.write(cx).push_back(Rc::new(message));
    }

    /// Another reader may have taken it meanwhile.
    fn remove(&self, message: &Rc<Message>, cx: &Context) {
        if self.get(0, cx).is_some_and(|first| Rc::ptr_eq(&first, message)) {
            self.charged.set(self.charged.get() - message.bytes.len() - OVERHEAD);
            self.messages.write(cx).pop_front();
        }
    }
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

    /// Whether to call the socket writable.
    pub(super) fn has_ample_room_in(&self, receiver: &Self, cx: &Context) -> bool {
        4 * receiver.inbox.charged() <= self.send_buffer(cx)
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
        let length = match data.remaining() {
            0 if stream => return Ok(0),
            length if stream => length.min(LONGEST_PIECE).min(self.send_buffer(cx) / 2),
            length if length + 32 > self.send_buffer(cx) => return Err(Errno::EMSGSIZE),
            length => length,
        };
        if receiver.inbox.charged() >= self.send_buffer(cx) {
            self.wait_for(&receiver, cx);
            return Err(Errno::EAGAIN);
        }
        memory::ensure_room_for_records(length, cx).or(Err(Errno::ENOBUFS))?;
        let mut bytes = alloc::vec![0; length];
        data.read(&mut bytes)?;
        message.control.retain(|it| !matches!(it, Control::Files(_)));
        let sender = self.this.upgrade().ok_or(Errno::EBADF)?;
        garbage::note(&receiver, &files, cx);
        let is_timed = !stream && receiver.common.settings.timestamp_option(cx).is_some();
        let (files, arrived) = (Lock::new(files), is_timed.then(|| time::monotonic(cx)));
        receiver.inbox.push(Message { bytes, taken: Cell::new(0), files, identity, sender, arrived }, cx);
        receiver.common.announce_arrival(cx);
        if !self.has_ample_room_in(&receiver, cx) {
            self.wait_for(&receiver, cx);
        }
        Ok(length)
    }

    pub(super) fn receive_message(&self, room: &mut Sink, incoming: &mut Incoming, cx: &Context) -> Result<usize> {
        let stream = self.common.is_stream();
        if self.has_connections() && self.peer().is_none() {
            return Err(if stream { Errno::EINVAL } else { Errno::ENOTCONN });
        }
        if let Some(error) = (!stream || self.inbox.is_empty()).then(|| self.error.take()).flatten() {
            return Err(error);
        }
        let Some(first) = self.inbox.get(0, cx) else {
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

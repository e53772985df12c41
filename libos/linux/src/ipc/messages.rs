//! System V's message queues.

use alloc::collections::VecDeque;
use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::CAP_SYS_RESOURCE;

use super::table::{IPC_INFO, IPC_NOWAIT, IPC_RMID, IPC_SET, IPC_STAT, Object, Permissions, Table, now};
use super::wait_list::WaitList;
use super::{Context, Tunable, limit};
use crate::fs::permission::{READ, WRITE};
use crate::memory::user::UserPtr;
use crate::platform::convert::Integer;
use crate::platform::{Plain, plain};
use crate::sched::Lock;
use crate::{Errno, Result, memory};

const MSG_NOERROR: u32 = 0o10000;
const MSG_EXCEPT: u32 = 0o20000;
const MSG_COPY: u32 = 0o40000;
const MSG_STAT: i32 = 11;
const MSG_INFO: i32 = 12;
const MSG_STAT_ANY: i32 = 13;

/// Linux's `struct msqid64_ds`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Status {
    permissions: Permissions,
    sent_at: i64,
    received_at: i64,
    changed_at: i64,
    bytes: usize,
    messages: usize,
    capacity: usize,
    last_sender: i32,
    last_receiver: i32,
    unused: [u64; 2],
}
plain!(Status);

struct Message {
    kind: i64,
    text: Vec<u8>,
    sender: i32,
}

/// What a receiver asks for.
struct Selection {
    kind: i64,
    room: usize,
    flags: u32,
    process: i32,
}

#[derive(Default)]
pub(super) struct Queue {
    messages: Lock<VecDeque<Rc<Message>>>,
    bytes: Cell<usize>,
    /// It limits both the bytes and the number of messages.
    capacity: Cell<usize>,
    /// When, and by which process.
    last_sent: Cell<(i64, i32)>,
    last_received: Cell<(i64, i32)>,
    senders: WaitList<Rc<Message>>,
    receivers: WaitList<Selection, Rc<Message>>,
}

fn queues(cx: &Context) -> Rc<Table<Queue>> {
    super::objects(cx).queues.clone()
}

impl Queue {
    fn put(&self, message: &Rc<Message>, cx: &Context) -> Result<()> {
        let (mut messages, bytes) = (self.messages.write(cx), self.bytes.get() + message.text.len());
        if bytes.max(messages.len() + 1) > self.capacity.get() {
            return Err(Errno::EAGAIN);
        }
        messages.push_back(message.clone());
        self.bytes.set(bytes);
        self.last_sent.set((now(cx), message.sender));
        Ok(())
    }

    fn take(&self, selection: &Selection, cx: &Context) -> Result<Rc<Message>> {
        let mut messages = self.messages.write(cx);
        let mut kinds = messages.iter().map(|message| message.kind).zip(0..);
        let found = match selection.kind {
            _ if selection.flags & MSG_COPY != 0 => {
                usize::try_from(selection.kind).ok().and_then(|index| kinds.nth(index))
            }
            0 => kinds.next(),
            ..0 => kinds.min().filter(|&(kind, _)| kind <= selection.kind.saturating_neg()),
            _ => kinds.find(|&(kind, _)| (kind == selection.kind) == (selection.flags & MSG_EXCEPT == 0)),
        };
        let (_, index) = found.ok_or(Errno::EAGAIN)?;
        let message = messages[index].clone();
        if message.text.len() > selection.room && selection.flags & MSG_NOERROR == 0 {
            return Err(Errno::E2BIG);
        } else if selection.flags & MSG_COPY == 0 {
            messages.remove(index);
            self.bytes.update(|bytes| bytes - message.text.len());
            self.last_received.set((now(cx), selection.process));
        }
        Ok(message)
    }

    fn serve(&self, cx: &Context) {
        while self.receivers.serve(cx, |selection| self.take(selection, cx))
            || self.senders.serve(cx, |message| self.put(message, cx))
        {}
    }
}

pub fn open(key: i32, flags: u32, cx: &mut Context) -> Result<i32> {
    let make =
        |cx: &mut Context| Ok(Queue { capacity: Cell::new(limit(Tunable::QueueCapacity, cx)), ..Queue::default() });
    queues(cx).open(key, flags, limit(Tunable::MostQueues, cx), cx, |_| true, make)
}

/// A message is its kind, and then its text.
pub fn send(id: i32, from: UserPtr<i64>, length: usize, flags: u32, cx: &mut Context) -> Result<()> {
    let kind = from.read(cx)?;
    if length > limit(Tunable::LongestMessage, cx) || kind < 1 {
        return Err(Errno::EINVAL);
    }
    memory::ensure_room(length + size_of::<Message>(), cx)?;
    let message = Rc::new(Message { kind, text: from.at(1).cast().read_vec(length, cx)?, sender: cx.process_id() });
    let queue = queues(cx).get(id, WRITE, cx)?;
    match queue.put(&message, cx) {
        Err(Errno::EAGAIN) if flags & IPC_NOWAIT == 0 => {
            queue.senders.wait(message, cx, |_| None).map_err(Errno::without_restart)
        }
        outcome => outcome.inspect(|()| queue.serve(cx)),
    }
}

pub fn receive(id: i32, to: UserPtr<i64>, room: usize, kind: i64, flags: u32, cx: &mut Context) -> Result<usize> {
    if room > isize::MAX as usize || flags & MSG_COPY != 0 && flags & (MSG_EXCEPT | IPC_NOWAIT) != IPC_NOWAIT {
        return Err(Errno::EINVAL);
    }
    let (queue, selection) = (queues(cx).get(id, READ, cx)?, Selection { kind, room, flags, process: cx.process_id() });
    let message = match queue.take(&selection, cx) {
        Err(Errno::EAGAIN) if flags & IPC_NOWAIT != 0 => Err(Errno::ENOMSG),
        Err(Errno::EAGAIN) => queue.receivers.wait(selection, cx, |_| None).map_err(Errno::without_restart),
        outcome => outcome,
    }?;
    let text = &message.text[..message.text.len().min(room)];
    let copied = to.write(message.kind, cx).and_then(|()| to.at(1).cast().write_slice(text, cx));
    if copied.is_err() && flags & MSG_COPY == 0 {
        // The call is made again if the buffer lies in a file's page that had yet to be read.
        queue.bytes.update(|bytes| bytes + message.text.len());
        queue.messages.write(cx).push_front(message.clone());
    }
    queue.serve(cx);
    copied.map(|()| text.len())
}

fn status(queue: &Object<Queue>, cx: &Context) -> Status {
    let ((sent_at, last_sender), (received_at, last_receiver)) = (queue.last_sent.get(), queue.last_received.get());
    Status {
        permissions: queue.permissions.get(),
        sent_at,
        received_at,
        changed_at: queue.changed_at.get(),
        bytes: queue.bytes.get(),
        messages: queue.messages.read(cx).len(),
        capacity: queue.capacity.get(),
        last_sender,
        last_receiver,
        ..Status::zeroed()
    }
}

/// Linux's `struct msginfo`, three of whose fields depend on the command.
fn write_summary([pool, map, total]: [usize; 3], to: u64, cx: &Context) -> Result<i32> {
    /// Linux's `MSGSSZ` and `MSGSEG`, which describe nothing.
    const SEGMENTS: [usize; 2] = [16, 0xffff];
    let [longest, capacity, most] =
        [Tunable::LongestMessage, Tunable::QueueCapacity, Tunable::MostQueues].map(|it| limit(it, cx));
    let summary = [pool, map, longest, capacity, most, SEGMENTS[0], total, SEGMENTS[1]];
    UserPtr::new(to).write(summary.map(|it| it.saturate::<i32>()), cx).map(|()| queues(cx).highest_index(cx))
}

pub fn control(id: i32, command: i32, buffer: u64, cx: &Context) -> Result<i32> {
    let write_status = |queue: Rc<Object<Queue>>| UserPtr::new(buffer).write(status(&queue, cx), cx).map(|()| queue.id);
    match command {
        _ if id < 0 => Err(Errno::EINVAL),
        IPC_INFO => {
            let [most, capacity]: [usize; 2] = [Tunable::MostQueues, Tunable::QueueCapacity].map(|it| limit(it, cx));
            write_summary([most * capacity / 1024, capacity, capacity], buffer, cx)
        }
        MSG_INFO => {
            let sum = |of: fn(Status) -> usize| queues(cx).all(cx).iter().map(|queue| of(status(queue, cx))).sum();
            write_summary([sum(|_| 1), sum(|it| it.messages), sum(|it| it.bytes)], buffer, cx)
        }
        IPC_STAT => write_status(queues(cx).get(id, READ, cx)?).and(Ok(0)),
        MSG_STAT => write_status(queues(cx).readable_at(id, cx)?),
        MSG_STAT_ANY => write_status(queues(cx).at(id, cx)?),
        IPC_SET => {
            let (Status { permissions, capacity, .. }, queue) =
                (UserPtr::new(buffer).read(cx)?, queues(cx).owned(id, cx)?);
            if capacity > limit(Tunable::QueueCapacity, cx) && !cx.credentials().can(CAP_SYS_RESOURCE) {
                return Err(Errno::EPERM);
            }
            queue.set_permissions(permissions, cx)?;
            queue.capacity.set(capacity);
            queue.serve(cx);
            Ok(0)
        }
        IPC_RMID => {
            let queue = queues(cx).owned(id, cx)?;
            queues(cx).remove(&queue, cx);
            queue.senders.fail_all(cx);
            queue.receivers.fail_all(cx);
            Ok(0)
        }
        _ => Err(Errno::EINVAL),
    }
}

/// `/proc/sysvipc/msg`
pub fn report(cx: &Context) -> String {
    let head = "       key      msqid perms      cbytes       qnum lspid lrpid   uid   gid  cuid  cgid      stime      \
                rtime      ctime\n";
    queues(cx).all(cx).iter().fold(head.into(), |mut report, queue| {
        let Status {
            permissions, bytes, messages, last_sender, last_receiver, sent_at, received_at, changed_at, ..
        } = status(queue, cx);
        let (Permissions { key, mode, .. }, id) = (permissions, queue.id);
        report += &format!("{key:10} {id:10}  {mode:4o}  {bytes:10} {messages:10} {last_sender:5} {last_receiver:5}");
        report + &format!("{} {sent_at:10} {received_at:10} {changed_at:10}\n", permissions.columns())
    })
}

//! POSIX message queues.

mod folder;

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;
use core::cmp::Reverse;

use linux_raw_sys::general::{
    CAP_DAC_OVERRIDE, CAP_FOWNER, CAP_SYS_RESOURCE, NAME_MAX, O_ACCMODE, O_CREAT, O_EXCL, O_NONBLOCK, RLIMIT_MSGQUEUE,
    S_IFREG, SEEK_CUR, SEEK_END, SI_MESGQ, SIGEV_NONE, SIGEV_SIGNAL, SIGEV_THREAD, timespec,
};

use super::wait_list::WaitList;
use super::{Context, Tunable, limit, objects};
use crate::fs::Handle;
use crate::fs::attributes::LARGEST_FILE;
use crate::fs::file::{File, OpenFile, Stat, Timestamp};
use crate::fs::permission::{Identity, READ, WRITE};
use crate::memory::user::{Sink, UserPtr, UserString};
use crate::net::netlink;
use crate::platform::convert::{Integer, to_usize};
use crate::platform::plain;
use crate::sched::Lock;
use crate::sched::time::{self, Nanos};
use crate::sched::wait::{Events, READABLE, WRITABLE, WaitQueue};
use crate::task::Charge;
use crate::task::signal::timers::SignalEvent;
use crate::task::signal::{self, Info};
use crate::{Errno, Result, fs, memory, task};

pub use folder::Folder;

/// A queue's most messages and its longest one, for a caller with `CAP_SYS_RESOURCE`.
const HARD_LIMITS: [usize; 2] = [1 << 16, 16 << 20];
const PRIORITIES: u32 = 1 << 15;
/// What Linux counts against `RLIMIT_MSGQUEUE` for a message, besides its text.
const OVERHEAD: usize = 96;

/// Linux's `struct mq_attr`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Attributes {
    flags: u64,
    capacity: usize,
    longest: usize,
    messages: usize,
    unused: [u64; 4],
}
plain!(Attributes);

pub(super) type Names = Lock<BTreeMap<Vec<u8>, Rc<Queue>>>;

/// Messages stand by priority, and then by age.
type Place = (Reverse<u32>, u64);

struct Message {
    priority: u32,
    text: Vec<u8>,
    /// The signal, without its number and value, that tells of this message.
    arrival: Info,
}

/// What `mq_notify` has asked for.
struct Subscription {
    process: i32,
    event: SignalEvent,
    /// For `SIGEV_THREAD`, the C library has a thread that waits for these bytes on this netlink socket.
    cookie: Option<(Rc<OpenFile>, [u8; 32])>,
}

impl Subscription {
    /// With the signal for a message, or none if it was cancelled.
    fn end(self, arrival: Option<Info>, cx: &Context) {
        const WOKEN_UP: u8 = 1;
        const REMOVED: u8 = 2;
        if let Some((socket, mut cookie)) = self.cookie {
            cookie[31] = if arrival.is_some() { WOKEN_UP } else { REMOVED };
            netlink::of(&socket).inspect(|socket| socket.deliver(cookie.into(), cx)).ok();
        } else if let (Some(mut info), SignalEvent { how: SIGEV_SIGNAL, signal: signal @ 1.., value, .. }) =
            (arrival, self.event)
        {
            (info.signal, info.value) = (signal, value);
            _ = task::find_process(self.process, cx).and_then(|process| signal::send_to_process(&process, info, cx));
        }
    }
}

pub(super) struct Queue {
    name: Vec<u8>,
    stat: Cell<Stat>,
    capacity: usize,
    longest: usize,
    messages: Lock<BTreeMap<Place, Rc<Message>>>,
    sent: Cell<u64>,
    senders: WaitList<Rc<Message>>,
    receivers: WaitList<(), Rc<Message>>,
    changed: WaitQueue,
    subscription: Lock<Option<Subscription>>,
    _charge: Charge,
}

impl Queue {
    fn new(name: &[u8], mode: u32, wanted: UserPtr<Attributes>, cx: &Context) -> Result<Self> {
        let (process, caller) = (cx.process(), Identity::current(cx));
        let most: [usize; 2] = [Tunable::MostPosixMessages, Tunable::LongestPosixMessage].map(|it| limit(it, cx));
        let usual =
            [most[0].min(limit(Tunable::UsualPosixMessages, cx)), most[1].min(limit(Tunable::UsualPosixLength, cx))];
        let [capacity, longest] = wanted.read_unless_null(cx)?.map_or(usual, |it| [it.capacity, it.longest]);
        let limits = if caller.can(CAP_SYS_RESOURCE) { HARD_LIMITS } else { most };
        if objects(cx).names.read(cx).len() >= limit(Tunable::MostPosixQueues, cx) && !caller.can(CAP_SYS_RESOURCE) {
            return Err(Errno::ENOSPC);
        } else if !(1..=limits[0]).contains(&capacity) || !(1..=limits[1]).contains(&longest) {
            return Err(Errno::EINVAL);
        }
        memory::ensure_room_for_records(0, cx)?;
        let charge = Charge::new(&process, RLIMIT_MSGQUEUE, (capacity * (longest + OVERHEAD)) as u64, cx);
        let (mode, made) =
            (S_IFREG | mode & 0o7777 & !process.directories.current().umask.get(), &cx.ipc().queues_made);
        let (inode, [accessed, modified, changed]) = (made.replace(made.get() + 1) + 2, [Timestamp::now(cx); 3]);
        Ok(Self {
            name: name.into(),
            stat: Cell::new(Stat {
                inode,
                mode,
                links: 1,
                uid: caller.uid,
                gid: caller.gid,
                size: 80,
                accessed,
                modified,
                changed,
                ..Stat::default()
            }),
            capacity,
            longest,
            messages: Lock::default(),
            sent: Cell::new(0),
            senders: WaitList::default(),
            receivers: WaitList::default(),
            changed: WaitQueue::default(),
            subscription: Lock::new(None),
            _charge: charge.ok_or(Errno::EMFILE)?,
        })
    }

    fn check(&self, access: u32, cx: &Context) -> Result<()> {
        let rights = *[READ, WRITE, READ | WRITE].get(access as usize).ok_or(Errno::EINVAL)?;
        let (caller, Stat { mode, uid, gid, .. }) = (Identity::current(cx), self.stat.get());
        let granted = match () {
            () if caller.can(CAP_DAC_OVERRIDE) => rights,
            () if caller.uid == uid => mode >> 6,
            () if caller.is_in_group(gid) => mode >> 3,
            () => mode,
        };
        if rights & !granted == 0 { Ok(()) } else { Err(Errno::EACCES) }
    }

    fn put(&self, message: &Rc<Message>, cx: &Context) -> Result<()> {
        let count = self.messages.read(cx).len();
        if count >= self.capacity {
            return Err(Errno::EAGAIN);
        } else if self.receivers.serve(cx, |()| Ok(message.clone())) {
            return Ok(());
        }
        self.sent.update(|sent| sent + 1);
        self.messages.write(cx).insert((Reverse(message.priority), self.sent.get()), message.clone());
        if count == 0 {
            self.subscription.take().into_iter().for_each(|it| it.end(Some(message.arrival), cx));
        }
        self.changed.wake(READABLE, cx);
        Ok(())
    }

    fn unsubscribe(&self, process: i32, cx: &Context) {
        let ours = self.subscription.write(cx).take_if(|it| it.process == process);
        ours.into_iter().for_each(|it| it.end(None, cx));
    }
}

struct QueueFile {
    queue: Rc<Queue>,
    position: Cell<u64>,
    /// If it was opened by its path.
    handle: Option<Handle>,
}

impl File for QueueFile {
    fn read(&self, _: &OpenFile, to: &mut Sink, cx: &mut fs::Context) -> Result<usize> {
        let bytes: usize = self.queue.messages.read(cx).values().map(|message| message.text.len()).sum();
        let (how, signal, process) = self.queue.subscription.read(cx).as_ref().map_or((0, 0, 0), |it| {
            (it.event.how, if it.event.how == SIGEV_SIGNAL { it.event.signal } else { 0 }, it.process)
        });
        let text = format!("QSIZE:{bytes:<10} NOTIFY:{how:<5} SIGNO:{signal:<5} NOTIFY_PID:{process:<6}\n");
        let count = to.write(text.as_bytes().get(to_usize(self.position.get())..).unwrap_or_default())?;
        self.position.update(|position| position + count as u64);
        Ok(count)
    }

    fn seek(&self, offset: i64, whence: u32, _: &mut fs::Context) -> Result<u64> {
        let start = if whence == SEEK_CUR { self.position.get() } else { 0 };
        let position = start
            .checked_add_signed(offset)
            .filter(|&it| whence <= SEEK_END && it <= LARGEST_FILE)
            .ok_or(Errno::EINVAL)?;
        self.position.set(position);
        Ok(position)
    }

    fn stat(&self, _: &mut fs::Context) -> Result<Stat> {
        Ok(self.queue.stat.get())
    }

    fn handle(&self) -> Option<&Handle> {
        self.handle.as_ref()
    }

    fn name(&self, cx: &fs::Context) -> Vec<u8> {
        self.handle.as_ref().map_or_else(|| [b"/", &self.queue.name[..]].concat(), |handle| handle.name(cx))
    }

    fn readiness(&self, cx: &fs::Context) -> Events {
        let count = self.queue.messages.read(cx).len();
        (if count > 0 { READABLE } else { 0 }) | if count < self.queue.capacity { WRITABLE } else { 0 }
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.queue.changed)
    }

    fn descriptor_closed(&self, process: i32, cx: &fs::Context) {
        let cx = Context::of(cx);
        self.queue.unsubscribe(process, cx);
    }
}

fn find(descriptor: i32, is_fit: fn(&OpenFile) -> bool, cx: &Context) -> Result<(Rc<OpenFile>, Rc<Queue>)> {
    let open = cx.descriptors().get(descriptor, cx)?;
    let queue = open.downcast::<QueueFile>().filter(|_| is_fit(&open)).ok_or(Errno::EBADF)?.queue.clone();
    Ok((open, queue))
}

/// The C library has taken the leading slash away.
fn read_name(name: UserString, cx: &Context) -> Result<Vec<u8>> {
    let name = name.read_path(cx)?;
    match &name[..] {
        b"" => Err(Errno::ENOENT),
        b"." | b".." => Err(Errno::EACCES),
        _ if name.contains(&b'/') => Err(Errno::EACCES),
        _ if name.len() > NAME_MAX as usize => Err(Errno::ENAMETOOLONG),
        _ => Ok(name),
    }
}

pub fn open(name: UserString, flags: u32, mode: u32, attributes: UserPtr<Attributes>, cx: &Context) -> Result<i32> {
    let (name, names) = (read_name(name, cx)?, &objects(cx).names);
    cx.descriptors().next_free(0, cx)?;
    let found = names.read(cx).get(&name).cloned();
    let queue = match found {
        Some(_) if flags & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL => return Err(Errno::EEXIST),
        Some(queue) => queue.check(flags & O_ACCMODE, cx).map(|()| queue)?,
        None if flags & O_CREAT == 0 => return Err(Errno::ENOENT),
        None => Rc::new(Queue::new(&name, mode, attributes, cx)?),
    };
    names.write(cx).insert(name, queue.clone());
    cx.descriptors().add(
        OpenFile::new(QueueFile { queue, position: Cell::new(0), handle: None }, flags & (O_ACCMODE | O_NONBLOCK)),
        true,
        cx,
    )
}

pub fn unlink(name: UserString, cx: &Context) -> Result<()> {
    let (name, names, caller) = (read_name(name, cx)?, &objects(cx).names, Identity::current(cx));
    let queue = names.read(cx).get(&name).cloned().ok_or(Errno::ENOENT)?;
    if caller.uid != queue.stat.get().uid && !caller.can(CAP_FOWNER) {
        return Err(Errno::EPERM);
    }
    queue.stat.update(|stat| Stat { links: 0, ..stat });
    names.write(cx).remove(&name);
    Ok(())
}

fn read_limit(limit: UserPtr<timespec>, cx: &Context) -> Result<Option<Nanos>> {
    limit.read_unless_null(cx)?.map(time::from_timespec).transpose()
}

pub fn send(
    descriptor: i32,
    text: UserPtr,
    length: usize,
    priority: u32,
    limit: UserPtr<timespec>,
    cx: &mut Context,
) -> Result<()> {
    let limit = read_limit(limit, cx)?;
    if priority >= PRIORITIES {
        return Err(Errno::EINVAL);
    }
    let (open, queue) = find(descriptor, OpenFile::is_writable, cx)?;
    if length > queue.longest {
        return Err(Errno::EMSGSIZE);
    }
    memory::ensure_room(length + size_of::<Message>(), cx)?;
    let message =
        Rc::new(Message { priority, text: text.read_vec(length, cx)?, arrival: Info::from_caller(0, SI_MESGQ, cx) });
    match queue.put(&message, cx) {
        Err(Errno::EAGAIN) if !open.is_nonblocking() => {
            queue.senders.wait(message, cx, |cx| limit.and_then(|time| time::on_wall(time, cx)))
        }
        outcome => outcome,
    }
}

pub fn receive(
    descriptor: i32,
    to: UserPtr,
    room: usize,
    priority: UserPtr<u32>,
    limit: UserPtr<timespec>,
    cx: &mut Context,
) -> Result<usize> {
    let (limit, (open, queue)) = (read_limit(limit, cx)?, find(descriptor, OpenFile::is_readable, cx)?);
    if room < queue.longest {
        return Err(Errno::EMSGSIZE);
    }
    let first = queue.messages.write(cx).pop_first();
    let (place, message) = match first {
        Some(first) => first,
        None if open.is_nonblocking() => return Err(Errno::EAGAIN),
        None => {
            let handed = queue.receivers.wait((), cx, |cx| limit.and_then(|time| time::on_wall(time, cx)))?;
            queue.sent.update(|sent| sent + 1);
            ((Reverse(handed.priority), queue.sent.get()), handed)
        }
    };
    // The call is made again if the buffer lies in a file's page that had yet to be read.
    let copied = priority.write_unless_null(message.priority, cx).and_then(|()| to.write_slice(&message.text, cx));
    copied.inspect_err(|_| drop(queue.messages.write(cx).insert(place, message.clone())))?;
    queue.senders.serve(cx, |message| queue.put(message, cx));
    queue.changed.wake(WRITABLE, cx);
    Ok(message.text.len())
}

pub fn notify(descriptor: i32, event: UserPtr<SignalEvent>, cx: &Context) -> Result<()> {
    let (event, process) = (event.read_unless_null(cx)?, cx.process_id());
    let cookie = match event {
        None
        | Some(SignalEvent { how: SIGEV_NONE, .. } | SignalEvent { how: SIGEV_SIGNAL, signal: ..=signal::LAST, .. }) => {
            None
        }
        Some(SignalEvent { how: SIGEV_THREAD, signal: socket, value, .. }) => {
            let socket = cx.descriptors().get(socket.cast_signed(), cx)?;
            netlink::of(&socket)?;
            Some((socket, UserPtr::new(value).read(cx)?))
        }
        Some(_) => return Err(Errno::EINVAL),
    };
    let (_, queue) = find(descriptor, |_| true, cx)?;
    match event {
        None => queue.unsubscribe(process, cx),
        Some(_) if queue.subscription.read(cx).is_some() => return Err(Errno::EBUSY),
        Some(event) => drop(queue.subscription.replace(Some(Subscription { process, event, cookie }))),
    }
    Ok(())
}

pub fn exchange_attributes(
    descriptor: i32,
    new: UserPtr<Attributes>,
    old: UserPtr<Attributes>,
    cx: &Context,
) -> Result<()> {
    let flags = new.read_unless_null(cx)?.map(|new| new.flags);
    if flags.is_some_and(|flags| flags & !u64::from(O_NONBLOCK) != 0) {
        return Err(Errno::EINVAL);
    }
    let (open, queue) = find(descriptor, |_| true, cx)?;
    let (before, messages) = (open.flags.get(), queue.messages.read(cx).len());
    flags.inspect(|&flags| open.flags.set(before & !O_NONBLOCK | flags.low_bits::<u32>()));
    let (flags, capacity, longest) = ((before & O_NONBLOCK).into(), queue.capacity, queue.longest);
    old.write_unless_null(Attributes { flags, capacity, longest, messages, unused: [0; 4] }, cx)
}

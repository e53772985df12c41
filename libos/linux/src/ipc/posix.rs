//! POSIX message queues.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::cmp::Reverse;

use linux_raw_sys::general::{
    CAP_DAC_OVERRIDE, CAP_FOWNER, CAP_SYS_RESOURCE, NAME_MAX, O_ACCMODE, O_CREAT, O_EXCL, O_NONBLOCK, RLIMIT_MSGQUEUE,
    S_IFREG, SEEK_CUR, SEEK_END, SI_MESGQ, SIGEV_NONE, SIGEV_SIGNAL, SIGEV_THREAD, timespec,
};

use super::line::Line;
use crate::file::{File, OpenFile, Stat};
use crate::fs::permission::{Identity, READ, WRITE};
use crate::net::netlink;
use crate::ready::{READABLE, WRITABLE};
use crate::signal::{self, Info, timers::Notice};
use crate::task::{self, Charge};
use crate::time::{self, Nanos};
use crate::user::{Sink, UserPtr, UserString};
use crate::wait::{Events, WaitQueue};
use crate::{Errno, Result, descriptors, kernel, memory};

/// Linux's `fs.mqueue.queues_max`, `msg_max` and `msgsize_max`. The last two are also the defaults.
pub const MOST_QUEUES: usize = 256;
pub const MOST_MESSAGES: usize = 10;
pub const LONGEST: usize = 8192;
/// Those two limits for a caller with `CAP_SYS_RESOURCE`.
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
crate::plain!(Attributes);

pub(super) type Names = RefCell<BTreeMap<Vec<u8>, Rc<Queue>>>;

/// Messages stand by priority, and then by age.
type Place = (Reverse<u32>, u64);

struct Message {
    priority: u32,
    text: Vec<u8>,
    /// The signal, without its number and value, that tells of this message.
    news: Info,
}

/// What `mq_notify` has asked for.
struct Subscription {
    process: i32,
    notice: Notice,
    /// For `SIGEV_THREAD`, the C library has a thread that waits for these bytes on this netlink socket.
    cookie: Option<(Rc<OpenFile>, [u8; 32])>,
}

impl Subscription {
    /// With the news of a message, or none if it was cancelled.
    fn end(self, news: Option<Info>) {
        const WOKEN_UP: u8 = 1;
        const REMOVED: u8 = 2;
        if let Some((socket, mut cookie)) = self.cookie {
            cookie[31] = if news.is_some() { WOKEN_UP } else { REMOVED };
            netlink::of(&socket).inspect(|socket| socket.deliver(cookie.into())).ok();
        } else if let (Some(mut info), Notice { how: SIGEV_SIGNAL, signal: signal @ 1.., value, .. }) =
            (news, self.notice)
        {
            (info.signal, info.value) = (signal, value);
            _ = task::find_process(self.process).and_then(|process| signal::send_to_process(&process, info));
        }
    }
}

pub(super) struct Queue {
    name: Vec<u8>,
    stat: Cell<Stat>,
    capacity: usize,
    longest: usize,
    messages: RefCell<BTreeMap<Place, Rc<Message>>>,
    sent: Cell<u64>,
    senders: Line<Rc<Message>>,
    receivers: Line<(), Rc<Message>>,
    changed: WaitQueue,
    subscription: RefCell<Option<Subscription>>,
    _charge: Charge,
}

impl Queue {
    fn new(name: &[u8], mode: u32, wanted: UserPtr<Attributes>) -> Result<Self> {
        let (process, caller) = (task::process(), Identity::current());
        let usual = [MOST_MESSAGES, LONGEST];
        let [capacity, longest] = wanted.read_unless_null()?.map_or(usual, |it| [it.capacity, it.longest]);
        let limits = if caller.can(CAP_SYS_RESOURCE) { HARD_LIMITS } else { usual };
        if kernel().ipc.names.borrow().len() >= MOST_QUEUES && !caller.can(CAP_SYS_RESOURCE) {
            return Err(Errno::ENOSPC);
        } else if !(1..=limits[0]).contains(&capacity) || !(1..=limits[1]).contains(&longest) {
            return Err(Errno::EINVAL);
        }
        memory::ensure_room_for_records(0)?;
        let charge = Charge::new(&process, RLIMIT_MSGQUEUE, (capacity * (longest + OVERHEAD)) as u64);
        let (mode, made) = (S_IFREG | mode & 0o7777 & !process.fs.umask.get(), &kernel().ipc.queues_made);
        let inode = made.replace(made.get() + 1) + 1;
        Ok(Self {
            name: name.into(),
            stat: Cell::new(Stat { inode, mode, links: 1, uid: caller.uid, gid: caller.gid, ..Stat::default() }),
            capacity,
            longest,
            messages: RefCell::default(),
            sent: Cell::new(0),
            senders: Line::default(),
            receivers: Line::default(),
            changed: WaitQueue::default(),
            subscription: RefCell::new(None),
            _charge: charge.ok_or(Errno::EMFILE)?,
        })
    }

    fn check(&self, access: u32) -> Result<()> {
        let rights = *[READ, WRITE, READ | WRITE].get(access as usize).ok_or(Errno::EINVAL)?;
        let (caller, Stat { mode, uid, gid, .. }) = (Identity::current(), self.stat.get());
        let granted = match () {
            () if caller.can(CAP_DAC_OVERRIDE) => rights,
            () if caller.uid == uid => mode >> 6,
            () if caller.is_in_group(gid) => mode >> 3,
            () => mode,
        };
        if rights & !granted == 0 { Ok(()) } else { Err(Errno::EACCES) }
    }

    fn put(&self, message: &Rc<Message>) -> Result<()> {
        let count = self.messages.borrow().len();
        if count >= self.capacity {
            return Err(Errno::EAGAIN);
        } else if self.receivers.serve(|()| Ok(message.clone())) {
            return Ok(());
        }
        self.sent.update(|sent| sent + 1);
        self.messages.borrow_mut().insert((Reverse(message.priority), self.sent.get()), message.clone());
        if count == 0 {
            self.subscription.take().into_iter().for_each(|it| it.end(Some(message.news)));
        }
        self.changed.wake(READABLE);
        Ok(())
    }

    fn unsubscribe(&self, process: i32) {
        let ours = self.subscription.borrow_mut().take_if(|it| it.process == process);
        ours.into_iter().for_each(|it| it.end(None));
    }
}

struct QueueFile {
    queue: Rc<Queue>,
    position: Cell<u64>,
}

impl File for QueueFile {
    fn read(&self, _: &OpenFile, to: &mut Sink) -> Result<usize> {
        let bytes: usize = self.queue.messages.borrow().values().map(|message| message.text.len()).sum();
        let (how, signal, process) = self.queue.subscription.borrow().as_ref().map_or((0, 0, 0), |it| {
            (it.notice.how, if it.notice.how == SIGEV_SIGNAL { it.notice.signal } else { 0 }, it.process)
        });
        let text = format!("QSIZE:{bytes:<10} NOTIFY:{how:<5} SIGNO:{signal:<5} NOTIFY_PID:{process:<6}\n");
        let count = to.write(text.as_bytes().get(self.position.get() as usize..).unwrap_or_default())?;
        self.position.update(|position| position + count as u64);
        Ok(count)
    }

    fn seek(&self, offset: i64, whence: u32) -> Result<u64> {
        let start = if whence == SEEK_CUR { self.position.get() } else { 0 };
        let position = start.checked_add_signed(offset).filter(|_| whence <= SEEK_END).ok_or(Errno::EINVAL)?;
        self.position.set(position);
        Ok(position)
    }

    fn stat(&self) -> Result<Stat> {
        Ok(self.queue.stat.get())
    }

    fn name(&self) -> Vec<u8> {
        [b"/", &self.queue.name[..]].concat()
    }

    fn readiness(&self) -> Events {
        let count = self.queue.messages.borrow().len();
        (if count > 0 { READABLE } else { 0 }) | if count < self.queue.capacity { WRITABLE } else { 0 }
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.queue.changed)
    }

    fn descriptor_closed(&self, process: i32) {
        self.queue.unsubscribe(process);
    }
}

fn find(descriptor: i32, is_fit: fn(&OpenFile) -> bool) -> Result<(Rc<OpenFile>, Rc<Queue>)> {
    let open = descriptors::get(descriptor)?;
    let queue = open.downcast::<QueueFile>().filter(|_| is_fit(&open)).ok_or(Errno::EBADF)?.queue.clone();
    Ok((open, queue))
}

/// The C library has taken the leading slash away.
fn read_name(name: UserString) -> Result<Vec<u8>> {
    let name = name.read_path()?;
    match &name[..] {
        b"" => Err(Errno::ENOENT),
        b"." | b".." => Err(Errno::EACCES),
        _ if name.contains(&b'/') => Err(Errno::EACCES),
        _ if name.len() > NAME_MAX as usize => Err(Errno::ENAMETOOLONG),
        _ => Ok(name),
    }
}

pub fn open(name: UserString, flags: u32, mode: u32, attributes: UserPtr<Attributes>) -> Result<i32> {
    let (name, names) = (read_name(name)?, &kernel().ipc.names);
    descriptors::next_free(0)?;
    let found = names.borrow().get(&name).cloned();
    let queue = match found {
        Some(_) if flags & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL => return Err(Errno::EEXIST),
        Some(queue) => queue.check(flags & O_ACCMODE).map(|()| queue)?,
        None if flags & O_CREAT == 0 => return Err(Errno::ENOENT),
        None => Rc::new(Queue::new(&name, mode, attributes)?),
    };
    names.borrow_mut().insert(name, queue.clone());
    descriptors::add(OpenFile::new(QueueFile { queue, position: Cell::new(0) }, flags & (O_ACCMODE | O_NONBLOCK)), true)
}

pub fn unlink(name: UserString) -> Result<()> {
    let (name, names, caller) = (read_name(name)?, &kernel().ipc.names, Identity::current());
    let queue = names.borrow().get(&name).cloned().ok_or(Errno::ENOENT)?;
    if caller.uid != queue.stat.get().uid && !caller.can(CAP_FOWNER) {
        return Err(Errno::EPERM);
    }
    queue.stat.update(|stat| Stat { links: 0, ..stat });
    names.borrow_mut().remove(&name);
    Ok(())
}

fn read_limit(limit: UserPtr<timespec>) -> Result<Option<Nanos>> {
    limit.read_unless_null()?.map(time::from_timespec).transpose()
}

pub fn send(descriptor: i32, text: UserPtr, length: usize, priority: u32, limit: UserPtr<timespec>) -> Result<()> {
    let limit = read_limit(limit)?;
    if priority >= PRIORITIES {
        return Err(Errno::EINVAL);
    }
    let (open, queue) = find(descriptor, OpenFile::is_writable)?;
    if length > queue.longest {
        return Err(Errno::EMSGSIZE);
    }
    memory::ensure_room(length + size_of::<Message>())?;
    let message = Rc::new(Message { priority, text: text.read_vec(length)?, news: Info::from_caller(0, SI_MESGQ) });
    match queue.put(&message) {
        Err(Errno::EAGAIN) if !open.is_nonblocking() => queue.senders.wait(message, || limit.and_then(time::on_wall)),
        outcome => outcome,
    }
}

pub fn receive(
    descriptor: i32,
    to: UserPtr,
    room: usize,
    priority: UserPtr<u32>,
    limit: UserPtr<timespec>,
) -> Result<usize> {
    let (limit, (open, queue)) = (read_limit(limit)?, find(descriptor, OpenFile::is_readable)?);
    if room < queue.longest {
        return Err(Errno::EMSGSIZE);
    }
    let first = queue.messages.borrow_mut().pop_first();
    let (place, message) = match first {
        Some(first) => first,
        None if open.is_nonblocking() => return Err(Errno::EAGAIN),
        None => {
            let handed = queue.receivers.wait((), || limit.and_then(time::on_wall))?;
            queue.sent.update(|sent| sent + 1);
            ((Reverse(handed.priority), queue.sent.get()), handed)
        }
    };
    // The call is made again if the buffer lies in a file's page that had yet to be read.
    let copied = priority.write_unless_null(message.priority).and_then(|()| to.write_slice(&message.text));
    copied.inspect_err(|_| drop(queue.messages.borrow_mut().insert(place, message.clone())))?;
    queue.senders.serve(|message| queue.put(message));
    queue.changed.wake(WRITABLE);
    Ok(message.text.len())
}

pub fn notify(descriptor: i32, notice: UserPtr<Notice>) -> Result<()> {
    let (notice, process) = (notice.read_unless_null()?, task::process().id);
    let cookie = match notice {
        None | Some(Notice { how: SIGEV_NONE, .. } | Notice { how: SIGEV_SIGNAL, signal: ..=signal::LAST, .. }) => None,
        Some(Notice { how: SIGEV_THREAD, signal: socket, value, .. }) => {
            let socket = descriptors::get(socket as i32)?;
            netlink::of(&socket)?;
            Some((socket, UserPtr::new(value).read()?))
        }
        Some(_) => return Err(Errno::EINVAL),
    };
    let (_, queue) = find(descriptor, |_| true)?;
    match notice {
        None => queue.unsubscribe(process),
        Some(_) if queue.subscription.borrow().is_some() => return Err(Errno::EBUSY),
        Some(notice) => drop(queue.subscription.replace(Some(Subscription { process, notice, cookie }))),
    }
    Ok(())
}

pub fn exchange_attributes(descriptor: i32, new: UserPtr<Attributes>, old: UserPtr<Attributes>) -> Result<()> {
    let flags = new.read_unless_null()?.map(|new| new.flags);
    if flags.is_some_and(|flags| flags & !u64::from(O_NONBLOCK) != 0) {
        return Err(Errno::EINVAL);
    }
    let (open, queue) = find(descriptor, |_| true)?;
    let (before, messages) = (open.flags.get(), queue.messages.borrow().len());
    flags.inspect(|&flags| open.flags.set(before & !O_NONBLOCK | flags as u32));
    let (flags, capacity, longest) = ((before & O_NONBLOCK).into(), queue.capacity, queue.longest);
    old.write_unless_null(Attributes { flags, capacity, longest, messages, unused: [0; 4] })
}

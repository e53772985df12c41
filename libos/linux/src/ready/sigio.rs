//! Signal-driven I/O: an open file's events become `SIGIO` and `SIGURG` for its owner.

use alloc::rc::{Rc, Weak};
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::*;

use super::{READABLE, WRITABLE};
use crate::file::OpenFile;
use crate::signal::{self, Info};
use crate::task::{self, Ids, Process, Thread};
use crate::wait::{Events, Watcher};
use crate::{Errno, Result};

/// Each event with its `si_code` and `si_band`. The first that fits is told.
const REASONS: [(Events, u32, Events); 5] = [
    (POLLPRI, POLL_PRI, POLLPRI | POLLRDBAND),
    (POLLIN, POLL_IN, READABLE),
    (POLLOUT, POLL_OUT, WRITABLE | POLLWRBAND),
    (POLLERR, POLL_ERR, POLLERR),
    (POLLHUP, POLL_HUP, POLLHUP | POLLERR),
];
/// To these signals the codes above would mean something else.
pub const WITH_OWN_CODES: [u32; 7] = [SIGILL, SIGFPE, SIGSEGV, SIGBUS, SIGTRAP, SIGCHLD, SIGSYS];

/// One that has ended doesn't pass the file on to a later holder of its id.
#[derive(Clone)]
enum Owner {
    Thread(Weak<Thread>),
    Process(Weak<Process>),
    Group(i32),
}

/// An open file gets one when it is first asked for signals.
pub struct Notifier {
    owner: RefCell<Owner>,
    /// The user who named the owner, and in whose name the signals go.
    sender: Cell<Ids>,
    /// As `F_SETSIG` set it.
    signal: Cell<u32>,
    /// While `O_ASYNC` is on, the descriptor through which it was set.
    descriptor: Cell<Option<i32>>,
    /// The two ends of a pipe share their events.
    unwanted: Events,
}

fn notifier(open: &OpenFile) -> &Notifier {
    open.notifier.get_or_init(|| {
        let notifier = Rc::new(Notifier {
            owner: RefCell::new(Owner::Thread(Weak::new())),
            sender: Cell::default(),
            signal: Cell::new(0),
            descriptor: Cell::new(None),
            unwanted: if open.is_readable() { 0 } else { POLLIN } | if open.is_writable() { 0 } else { POLLOUT },
        });
        if let Some(queue) = open.file.signal_queue() {
            queue.add(Rc::downgrade(&notifier) as _);
        }
        notifier
    })
}

/// Turns `O_ASYNC` on or off. `ENOTTY` for a file that can't signal.
pub fn set_async(open: &OpenFile, descriptor: i32, on: bool) -> Result<()> {
    if on == (open.flags.get() & FASYNC != 0) {
        return Ok(());
    }
    open.file.signal_queue().ok_or(Errno::ENOTTY)?;
    notifier(open).descriptor.set(on.then_some(descriptor));
    open.flags.set(open.flags.get() ^ FASYNC);
    if on {
        // The host's input is watched only once somebody has asked about it.
        open.file.readiness();
        if let Some(id) = open.file.usual_owner().filter(|_| owner(open)[1] == 0) {
            _ = set_signed_owner(open, id);
        }
    }
    Ok(())
}

/// As `struct f_owner_ex`: the kind and the id, which is 0 for nobody.
pub fn owner(open: &OpenFile) -> [u32; 2] {
    let (kind, id) = match &*notifier(open).owner.borrow() {
        Owner::Thread(thread) => (F_OWNER_TID, thread.upgrade().map(|it| it.id.get())),
        Owner::Process(process) => (F_OWNER_PID, process.upgrade().map(|it| it.id)),
        Owner::Group(group) => (F_OWNER_PGRP, task::members(*group).next().map(|_| *group)),
    };
    [kind, id.unwrap_or(0) as u32]
}

pub fn set_owner(open: &OpenFile, [kind, id]: [u32; 2]) -> Result<()> {
    let owner = match (kind, id as i32) {
        (F_OWNER_TID, 0) => Owner::Thread(Weak::new()),
        (F_OWNER_PID, 0) => Owner::Process(Weak::new()),
        (F_OWNER_TID, id) => Owner::Thread(Rc::downgrade(&task::find_thread(id)?)),
        (F_OWNER_PID, id) => Owner::Process(Rc::downgrade(&task::find_process(id)?)),
        (F_OWNER_PGRP, id) if task::members(id).next().is_some() => Owner::Group(id),
        (F_OWNER_PGRP, id) => task::find_process(id).map(|_| Owner::Group(id))?,
        _ => return Err(Errno::EINVAL),
    };
    notifier(open).owner.replace(owner);
    notifier(open).sender.set(task::credentials().user);
    Ok(())
}

/// As `F_GETOWN` has it: a group is negative.
pub fn signed_owner(open: &OpenFile) -> i32 {
    let [kind, id] = owner(open);
    if kind == F_OWNER_PGRP { -(id as i32) } else { id as i32 }
}

pub fn set_signed_owner(open: &OpenFile, id: i32) -> Result<()> {
    let size = id.checked_abs().ok_or(Errno::EINVAL)?;
    set_owner(open, [if id < 0 { F_OWNER_PGRP } else { F_OWNER_PID }, size as u32])
}

pub fn signal(open: &OpenFile) -> u32 {
    notifier(open).signal.get()
}

pub fn set_signal(open: &OpenFile, signal: u32) -> Result<()> {
    (signal <= signal::LAST).then(|| notifier(open).signal.set(signal)).ok_or(Errno::EINVAL)
}

fn plain(signal: u32) -> Info {
    Info::new(signal, SI_KERNEL as i32, [0, 0], 0)
}

impl Notifier {
    fn send(&self, info: Info) {
        let deliver = |target: &Process, send: &dyn Fn(Info) -> Result<()>| {
            let (ours, theirs) = (self.sender.get(), target.credentials().user);
            let is_same_user = [ours.real, ours.effective].iter().any(|id| [theirs.real, theirs.saved].contains(id));
            // A plain SIGIO says that the queue of real-time signals has overflowed.
            if (ours.effective == 0 || is_same_user) && send(info).is_err() {
                _ = send(plain(SIGIO));
            }
        };
        let to_process = |process: Rc<Process>| deliver(&process, &|info| signal::send_to_process(&process, info));
        let to_thread = |thread: Rc<Thread>| deliver(&thread.process, &|info| signal::send_to_thread(&thread, info));
        let owner = self.owner.borrow().clone();
        match owner {
            Owner::Thread(thread) => thread.upgrade().into_iter().for_each(to_thread),
            Owner::Process(process) => process.upgrade().into_iter().for_each(to_process),
            Owner::Group(group) => task::members(group).for_each(to_process),
        }
    }
}

impl Watcher for Notifier {
    fn notify(&self, events: Events) {
        let Some(&(event, code, band)) = REASONS.iter().find(|(event, ..)| events & event & !self.unwanted != 0) else {
            return;
        };
        if event == POLLPRI {
            self.send(plain(SIGURG));
        }
        match (self.descriptor.get(), self.signal.get()) {
            (None, _) => {}
            (Some(_), 0) if event == POLLPRI => {}
            (Some(_), 0) => self.send(plain(SIGIO)),
            (Some(descriptor), signal) => {
                let code = if WITH_OWN_CODES.contains(&signal) { SI_SIGIO } else { code as i32 };
                self.send(Info::new(signal, code, [band, 0], descriptor as u64));
            }
        }
    }
}

//! Signal-driven I/O: an open file's events become `SIGIO` and `SIGURG` for its owner.

use alloc::boxed::Box;
use alloc::rc::{Rc, Weak};
use core::cell::Cell;

use linux_raw_sys::general::*;

use crate::fs::file::OpenFile;
use crate::platform::convert::Integer;
use crate::sched::Lock;
use crate::sched::wait::{Events, READABLE, WRITABLE, Watcher};
use crate::security::Ids;
use crate::task::signal::{self, Info};
use crate::task::{Context, Process, Thread};
use crate::{Errno, Result, fs, sched, task};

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
    owner: Lock<Owner>,
    /// The user who named the owner, and in whose name the signals go.
    sender: Cell<Ids>,
    /// As `F_SETSIG` set it.
    signal: Cell<u32>,
    /// While `O_ASYNC` is on, the descriptor through which it was set.
    descriptor: Cell<Option<i32>>,
    /// The two ends of a pipe share their events.
    unwanted: Events,
}

fn notifier<'a>(open: &'a OpenFile, cx: &Context) -> &'a Notifier {
    let notifier = open.notifier.get_or_init(|| {
        let notifier = Rc::new(Notifier {
            owner: Lock::new(Owner::Thread(Weak::new())),
            sender: Cell::default(),
            signal: Cell::new(0),
            descriptor: Cell::new(None),
            unwanted: if open.is_readable() { 0 } else { POLLIN } | if open.is_writable() { 0 } else { POLLOUT },
        });
        if let Some(queue) = open.file.signal_queue() {
            queue.add(Rc::downgrade(&notifier) as _, cx);
        }
        notifier
    });
    notifier.downcast_ref().expect("only this function makes one")
}

/// Turns `O_ASYNC` on or off. `ENOTTY` for a file that can't signal.
pub fn set_async(open: &OpenFile, descriptor: i32, on: bool, cx: &Context) -> Result<()> {
    if on == (open.flags.get() & FASYNC != 0) {
        return Ok(());
    }
    open.file.signal_queue().ok_or(Errno::ENOTTY)?;
    notifier(open, cx).descriptor.set(on.then_some(descriptor));
    open.flags.set(open.flags.get() ^ FASYNC);
    if on {
        // The host's input is watched only once somebody has asked about it.
        open.file.readiness(cx);
        if let Some(id) = open.file.usual_owner(cx).filter(|_| owner(open, cx)[1] == 0) {
            _ = set_signed_owner(open, id, cx);
        }
    }
    Ok(())
}

/// As `struct f_owner_ex`: the kind and the id, which is 0 for nobody.
pub fn owner(open: &OpenFile, cx: &Context) -> [u32; 2] {
    let (kind, id) = match &*notifier(open, cx).owner.read(cx) {
        Owner::Thread(thread) => (F_OWNER_TID, thread.upgrade().map(|it| it.id.get())),
        Owner::Process(process) => (F_OWNER_PID, process.upgrade().map(|it| it.id)),
        Owner::Group(group) => (F_OWNER_PGRP, task::members(*group, cx).next().map(|_| *group)),
    };
    [kind, id.unwrap_or(0).cast_unsigned()]
}

pub fn set_owner(open: &OpenFile, [kind, id]: [u32; 2], cx: &Context) -> Result<()> {
    let owner = match (kind, id.cast_signed()) {
        (F_OWNER_TID, 0) => Owner::Thread(Weak::new()),
        (F_OWNER_PID, 0) => Owner::Process(Weak::new()),
        (F_OWNER_TID, id) => Owner::Thread(Rc::downgrade(&task::find_thread(id, cx)?)),
        (F_OWNER_PID, id) => Owner::Process(Rc::downgrade(&task::find_process(id, cx)?)),
        (F_OWNER_PGRP, id) if task::members(id, cx).next().is_some() => Owner::Group(id),
        (F_OWNER_PGRP, id) => task::find_process(id, cx).map(|_| Owner::Group(id))?,
        _ => return Err(Errno::EINVAL),
    };
    notifier(open, cx).owner.replace(owner);
    notifier(open, cx).sender.set(cx.credentials().user);
    Ok(())
}

/// As `F_GETOWN` has it: a group is negative.
pub fn signed_owner(open: &OpenFile, cx: &Context) -> i32 {
    let [kind, id] = owner(open, cx);
    if kind == F_OWNER_PGRP { -id.cast_signed() } else { id.cast_signed() }
}

pub fn set_signed_owner(open: &OpenFile, id: i32, cx: &Context) -> Result<()> {
    let size = id.checked_abs().ok_or(Errno::EINVAL)?;
    set_owner(open, [if id < 0 { F_OWNER_PGRP } else { F_OWNER_PID }, size.cast_unsigned()], cx)
}

pub fn signal(open: &OpenFile, cx: &Context) -> u32 {
    notifier(open, cx).signal.get()
}

pub fn set_signal(open: &OpenFile, signal: u32, cx: &Context) -> Result<()> {
    (signal <= signal::LAST).then(|| notifier(open, cx).signal.set(signal)).ok_or(Errno::EINVAL)
}

/// What tells the file's owner that somebody is waiting for its lease.
pub fn for_lease(open: &OpenFile, descriptor: i32, cx: &Context) -> Box<dyn Fn(&fs::Context)> {
    notifier(open, cx);
    let notifier = open.notifier.get().cloned();
    Box::new(move |cx| {
        if let Some(notifier) = notifier.as_ref().and_then(|it| it.downcast_ref::<Notifier>()) {
            notifier.report(descriptor, POLL_MSG, READABLE | POLLMSG, Context::of(cx));
        }
    })
}

fn plain(signal: u32) -> Info {
    Info::new(signal, SI_KERNEL.cast_signed(), [0, 0], 0)
}

impl Notifier {
    fn report(&self, descriptor: i32, code: u32, band: Events, cx: &Context) {
        let signal = self.signal.get();
        let code = if WITH_OWN_CODES.contains(&signal) { SI_SIGIO } else { code.cast_signed() };
        self.send(
            if signal == 0 { plain(SIGIO) } else { Info::new(signal, code, [band, 0], descriptor.low_bits()) },
            cx,
        );
    }

    fn send(&self, info: Info, cx: &Context) {
        let deliver = |target: &Process, send: &dyn Fn(Info) -> Result<()>| {
            let (ours, theirs) = (self.sender.get(), target.credentials(cx).user);
            let is_same_user = [ours.real, ours.effective].iter().any(|id| [theirs.real, theirs.saved].contains(id));
            // A plain SIGIO says that the queue of real-time signals has overflowed.
            if (ours.effective == 0 || is_same_user) && send(info).is_err() {
                _ = send(plain(SIGIO));
            }
        };
        let to_process = |process: Rc<Process>| deliver(&process, &|info| signal::send_to_process(&process, info, cx));
        let to_thread =
            |thread: Rc<Thread>| deliver(&thread.process, &|info| signal::send_to_thread(&thread, info, cx));
        let owner = self.owner.get();
        match owner {
            Owner::Thread(thread) => thread.upgrade().into_iter().for_each(to_thread),
            Owner::Process(process) => process.upgrade().into_iter().for_each(to_process),
            Owner::Group(group) => task::members(group, cx).for_each(to_process),
        }
    }
}

impl Watcher for Notifier {
    fn notify(&self, events: Events, cx: &sched::Context) {
        let cx = Context::of(cx);
        let Some(&(event, code, band)) = REASONS.iter().find(|(event, ..)| events & event & !self.unwanted != 0) else {
            return;
        };
        if event == POLLPRI {
            self.send(plain(SIGURG), cx);
        }
        if let Some(descriptor) = self.descriptor.get().filter(|_| event != POLLPRI || self.signal.get() != 0) {
            self.report(descriptor, code, band, cx);
        }
    }
}

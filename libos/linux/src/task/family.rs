//! Parents and children, groups and sessions; stopping and continuing.

use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::{
    CLD_CONTINUED, CLD_EXITED, CLD_KILLED, CLD_STOPPED, POLLIN, SI_KERNEL, SI_USER, SIGCHLD, SIGCONT, SIGHUP, SIGSTOP,
};

use super::{Context, Process, Thread, find_process, first_process, processes, ptrace};
use crate::platform::convert::Integer;
use crate::sched::Lock;
use crate::sched::time::CLOCK_TICK;
use crate::sched::usage::Usage;
use crate::sched::wait::WaitQueue;
use crate::task::signal::{self, Info};
use crate::{Errno, Result, sched};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Exited(u8),
    Killed(u32),
}

impl Default for Ending {
    fn default() -> Self {
        Self::Exited(0)
    }
}

impl Ending {
    /// As a shell gives it in `$?`.
    pub fn shell_status(self) -> u8 {
        match self {
            Self::Exited(status) => status,
            Self::Killed(signal) => 128 + signal.saturate::<u8>(),
        }
    }
}

/// What a parent can wait for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Ended(Ending),
    Stopped(u32),
    Continued,
}

impl Change {
    /// As `wait4` gives it.
    pub fn status(self) -> u32 {
        match self {
            Self::Ended(Ending::Exited(status)) => u32::from(status) << 8,
            Self::Ended(Ending::Killed(signal)) => signal,
            Self::Stopped(signal) => signal << 8 | 0x7f,
            Self::Continued => 0xffff,
        }
    }

    /// As `SIGCHLD` and `waitid` give it.
    pub fn info(self, child: &Process, cx: &Context) -> Info {
        let (code, status) = match self {
            Self::Ended(Ending::Exited(status)) => (CLD_EXITED, status.into()),
            Self::Ended(Ending::Killed(signal)) => (CLD_KILLED, signal),
            Self::Stopped(signal) => (CLD_STOPPED, signal),
            Self::Continued => (CLD_CONTINUED, SIGCONT),
        };
        Info::new(
            SIGCHLD,
            code.cast_signed(),
            [child.id.cast_unsigned(), child.credentials(cx).user.real],
            status.into(),
        )
    }
}

#[derive(Default)]
pub struct Session {
    pub id: i32,
    /// The last terminal that it took control of.
    pub terminal: Lock<Option<Weak<dyn ControllingTerminal>>>,
}

/// What a session tells its terminal.
pub trait ControllingTerminal {
    /// The process that leads `session` has ended.
    fn note_leader_exit(&self, session: i32, cx: &Context);
}

#[derive(Default)]
pub struct Family {
    /// None for the first process, and those started from outside.
    parent: Lock<Weak<Process>>,
    /// The thread of its parent's that made it, or that has taken it over.
    pub parent_thread: Lock<Weak<Thread>>,
    /// Oldest first, until they have been waited for.
    children: Lock<Vec<Rc<Process>>>,
    group: Cell<i32>,
    pub session: Lock<Rc<Session>>,
    /// What its parent gets when it ends; 0 for nothing.
    pub exit_signal: Cell<u32>,
    pub has_executed: Cell<bool>,
    /// The last change, until its parent has taken it.
    pub unreported: Cell<Option<Change>>,
    ending: Cell<Option<Ending>>,
    is_stopped: Cell<bool>,
    /// The signal that has stopped it, until none of its threads runs any more.
    stopping: Cell<Option<u32>>,
    /// Woken when it ends, and when it gives back the memory that `vfork` lent it.
    pub changed: WaitQueue,
    pub children_changed: WaitQueue,
    /// That of the descendants that have been waited for.
    pub children_usage: Cell<Usage>,
}

impl Family {
    /// That of a process without a parent, which leads a session.
    pub(super) fn of_leader(id: i32) -> Self {
        Self { group: Cell::new(id), session: Lock::new(Rc::new(Session::new(id))), ..Self::default() }
    }

    pub(super) fn of_child(parent: &Rc<Process>, exit_signal: u32, cx: &Context) -> Self {
        Self {
            parent: Lock::new(Rc::downgrade(parent)),
            parent_thread: Lock::new(Rc::downgrade(&cx.thread())),
            group: parent.family.group.clone(),
            session: parent.family.session.clone(),
            exit_signal: Cell::new(exit_signal),
            ..Self::default()
        }
    }

    pub(super) fn of_sibling(&self) -> Self {
        Self {
            parent: self.parent.clone(),
            parent_thread: self.parent_thread.clone(),
            group: self.group.clone(),
            session: self.session.clone(),
            exit_signal: self.exit_signal.clone(),
            ..Self::default()
        }
    }
}

impl Session {
    fn new(id: i32) -> Self {
        Self { id, terminal: Lock::default() }
    }
}

impl Process {
    pub fn parent(&self) -> Option<Rc<Process>> {
        self.family.parent.inspect(Weak::upgrade)
    }

    pub fn parent_id(&self) -> i32 {
        self.parent().map_or(0, |parent| parent.id)
    }

    pub fn is_child_of(&self, thread: &Thread) -> bool {
        core::ptr::eq(self.family.parent_thread.inspect(Weak::as_ptr), thread)
    }

    pub fn children(&self) -> Vec<Rc<Process>> {
        self.family.children.get()
    }

    pub fn group(&self) -> i32 {
        self.family.group.get()
    }

    pub fn session(&self) -> i32 {
        self.family.session.inspect(|session| session.id)
    }

    /// None while it lives.
    pub fn ending(&self) -> Option<Ending> {
        self.family.ending.get()
    }

    pub fn is_stopped(&self) -> bool {
        self.family.is_stopped.get()
    }
}

/// Enters a new process in the table, and among its parent's children.
pub(super) fn register(process: &Rc<Process>, cx: &Context) {
    cx.tasks().processes.write(cx).insert(process.id, process.clone());
    process.parent().inspect(|parent| parent.family.children.write(cx).push(process.clone()));
}

/// Forgets a process that has ended.
pub fn reap(process: &Process, cx: &Context) {
    cx.tasks().processes.write(cx).remove(&process.id);
    if let Some(parent) = process.family.parent.take().upgrade() {
        parent.family.children.write(cx).retain(|child| child.id != process.id);
    }
    process.last_thread.take();
}

pub fn members(group: i32, cx: &Context) -> impl Iterator<Item = Rc<Process>> + use<> {
    processes(cx).into_iter().filter(move |process| process.group() == group)
}

/// Whether no member has a parent in another group of the session, which could continue it.
pub fn is_orphaned(group: i32, cx: &Context) -> bool {
    !members(group, cx).any(|member| member.ending().is_none() && links_group_to_session(&member))
}

fn links_group_to_session(process: &Process) -> bool {
    process.parent().is_some_and(|parent| parent.group() != process.group() && parent.session() == process.session())
}

pub fn set_group(id: i32, group: i32, cx: &Context) -> Result<()> {
    let caller = cx.process();
    let process = find_process(id, cx).ok().filter(|it| it.id == caller.id || it.parent_id() == caller.id);
    let process = process.ok_or(Errno::ESRCH)?;
    let group = if group == 0 { process.id } else { group };
    if process.session() != caller.session() {
        return Err(Errno::EPERM);
    } else if process.id != caller.id && process.family.has_executed.get() {
        return Err(Errno::EACCES);
    }
    // The first process leads a session without having asked to, so it may still ask for the group that it has.
    let is_leader = process.session() == process.id && !(process.is_first() && group == process.id);
    if is_leader || group != process.id && !members(group, cx).any(|member| member.session() == caller.session()) {
        return Err(Errno::EPERM);
    }
    process.family.group.set(group);
    Ok(())
}

pub fn start_session(cx: &Context) -> Result<i32> {
    let process = cx.process();
    if members(process.id, cx).next().is_some() {
        return Err(Errno::EPERM);
    }
    process.family.group.set(process.id);
    process.family.session.replace(Rc::new(Session::new(process.id)));
    Ok(process.id)
}

fn tell_parent(process: &Process, change: Change, cx: &Context) {
    process.family.unreported.set(Some(change));
    let has_ended = matches!(change, Change::Ended(_));
    let Some(parent) = process.parent() else {
        return if has_ended {
            reap(process, cx)
        };
    };
    let (action, signal) =
        (parent.signals.action(SIGCHLD, cx), if has_ended { process.family.exit_signal.get() } else { SIGCHLD });
    if signal != 0 && (signal != SIGCHLD || action.wants_report(has_ended)) {
        let Usage { user, system, .. } = process.account.booked();
        let info = change.info(process, cx).with_signal(signal).with_times([user, system].map(|it| it / CLOCK_TICK));
        _ = signal::send_to_process(&parent, info, cx);
    }
    if has_ended && signal == SIGCHLD && action.wants_no_zombies() {
        reap(process, cx);
    }
    parent.family.children_changed.wake(0, cx);
}

/// The thread that was its parent has ended.
fn reparent(child: &Process, reaper: &Process, cx: &Context) {
    child.family.parent_thread.replace(reaper.leader(cx).as_ref().map_or(Weak::new(), Rc::downgrade));
    if let signal @ 1.. = child.settings.parent_death_signal.get() {
        _ = signal::send_to_process(child, Info::from_caller(signal, SI_USER.cast_signed(), cx), cx);
    }
}

/// Gives a thread's children to one that lives on.
pub(super) fn leave_children(thread: &Thread, cx: &Context) {
    let process = &thread.process;
    for child in process.children().iter().filter(|child| child.is_child_of(thread) && !process.is_exiting.get()) {
        reparent(child, process, cx);
        process.family.children_changed.wake(0, cx);
    }
}

/// The last step of a process other than the first.
pub(super) fn announce_end(process: &Rc<Process>, cx: &Context) {
    let ending = process.status.get();
    process.family.ending.set(Some(ending));
    ptrace::note_process_end(process, cx);
    let is_reaper = |it: &Rc<Process>| it.settings.is_subreaper.get() && !it.is_exiting.get();
    let reaper =
        core::iter::successors(process.parent(), |it| it.parent()).find(is_reaper).unwrap_or_else(|| first_process(cx));
    let children = process.family.children.take();
    let linked: Vec<i32> =
        children.iter().chain([process]).filter(|it| links_group_to_session(it)).map(|it| it.group()).collect();
    for child in children {
        child.family.parent.replace(Rc::downgrade(&reaper));
        child.family.exit_signal.set(SIGCHLD);
        reaper.family.children.write(cx).push(child.clone());
        reparent(&child, &reaper, cx);
        if let Some(ending) = child.ending() {
            tell_parent(&child, Change::Ended(ending), cx);
        }
    }
    for group in linked {
        if is_orphaned(group, cx) && members(group, cx).any(|member| member.is_stopped()) {
            for signal in [SIGHUP, SIGCONT] {
                _ = signal::send_to_group(group, Info::new(signal, SI_KERNEL.cast_signed(), [0, 0], 0), cx);
            }
        }
    }
    tell_parent(process, Change::Ended(ending), cx);
    process.family.changed.wake(POLLIN, cx);
}

/// The default action of a signal that stops. Nothing could continue the first process, or an orphaned group.
pub fn stop(process: &Process, signal: u32, cx: &Context) {
    let is_spared = process.is_first() || signal != SIGSTOP && is_orphaned(process.group(), cx);
    if is_spared || process.is_exiting.get() {
        return;
    }
    ptrace::note_group_stop(process, signal, cx);
    if process.family.is_stopped.replace(true) {
        return;
    }
    process.family.stopping.set(Some(signal));
    process.threads.read(cx).iter().for_each(|thread| thread.signals.ask_for_attention());
    report_stop(process, cx);
}

/// Tells the parent of a stop, unless a thread may still be running the program. That one comes here later.
pub(super) fn report_stop(process: &Process, cx: &Context) {
    let runs = |thread: &Rc<Thread>| thread.sched.runs_elsewhere(cx) && !thread.is_traced();
    if let Some(signal) = process.family.stopping.get().filter(|_| !process.threads.read(cx).iter().any(runs)) {
        process.family.stopping.set(None);
        tell_parent(process, Change::Stopped(signal), cx);
    }
}

pub fn resume(process: &Process, cx: &Context) {
    ptrace::note_continued(process, cx);
    if process.family.is_stopped.replace(false) {
        process.family.stopping.set(None);
        process.threads.read(cx).iter().for_each(|thread| sched::wake(&**thread, cx));
        tell_parent(process, Change::Continued, cx);
    }
}

/// For a process that is to end.
pub(super) fn forget_stop(process: &Process) {
    process.family.is_stopped.set(false);
    process.family.stopping.set(None);
    process.family.unreported.set(None);
}

/// Holds the current thread, in its call, while its process is stopped. Returns whether it did.
pub fn wait_while_stopped(cx: &mut Context) -> bool {
    let thread = cx.thread();
    let is_stopped = || thread.process.is_stopped() && !thread.is_traced();
    let was_stopped = is_stopped();
    while is_stopped() {
        report_stop(&thread.process, cx);
        sched::sleep_uninterruptibly(None, cx);
    }
    was_stopped
}

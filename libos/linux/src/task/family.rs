//! Parents and children, groups and sessions; stopping and continuing.

use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::{
    CLD_CONTINUED, CLD_EXITED, CLD_KILLED, CLD_STOPPED, POLLIN, SI_KERNEL, SI_USER, SIGCHLD, SIGCONT, SIGHUP, SIGSTOP,
};

use super::{Process, Thread, find_process, first_process, processes};
use crate::sched::usage::Usage;
use crate::signal::{self, Info};
use crate::time::CLOCK_TICK;
use crate::wait::WaitQueue;
use crate::{Errno, Result, kernel, sched, task};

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
            Self::Killed(signal) => 128 + signal as u8,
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
    pub fn info(self, child: &Process) -> Info {
        let (code, status) = match self {
            Self::Ended(Ending::Exited(status)) => (CLD_EXITED, status.into()),
            Self::Ended(Ending::Killed(signal)) => (CLD_KILLED, signal),
            Self::Stopped(signal) => (CLD_STOPPED, signal),
            Self::Continued => (CLD_CONTINUED, SIGCONT),
        };
        Info::new(SIGCHLD, code as i32, [child.id as u32, child.credentials().user.real], status.into())
    }
}

#[derive(Default)]
pub struct Session {
    pub id: i32,
}

#[derive(Default)]
pub struct Family {
    /// None for the first process, and those started from outside.
    parent: RefCell<Weak<Process>>,
    /// The thread of its parent's that made it, or that has taken it over.
    pub parent_thread: RefCell<Weak<Thread>>,
    /// Oldest first, until they have been waited for.
    children: RefCell<Vec<Rc<Process>>>,
    group: Cell<i32>,
    pub session: RefCell<Rc<Session>>,
    /// What its parent gets when it ends; 0 for nothing.
    pub exit_signal: Cell<u32>,
    pub has_executed: Cell<bool>,
    /// The last change, until its parent has taken it.
    pub news: Cell<Option<Change>>,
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
        Self { group: Cell::new(id), session: RefCell::new(Rc::new(Session::new(id))), ..Self::default() }
    }

    pub(super) fn of_child(parent: &Rc<Process>, exit_signal: u32) -> Self {
        Self {
            parent: RefCell::new(Rc::downgrade(parent)),
            parent_thread: RefCell::new(Rc::downgrade(&task::thread())),
            group: parent.family.group.clone(),
            session: parent.family.session.clone(),
            exit_signal: Cell::new(exit_signal),
            ..Self::default()
        }
    }
}

impl Session {
    fn new(id: i32) -> Self {
        Self { id }
    }
}

impl Process {
    pub fn parent(&self) -> Option<Rc<Process>> {
        self.family.parent.borrow().upgrade()
    }

    pub fn parent_id(&self) -> i32 {
        self.parent().map_or(0, |parent| parent.id)
    }

    pub fn is_child_of(&self, thread: &Thread) -> bool {
        core::ptr::eq(self.family.parent_thread.borrow().as_ptr(), thread)
    }

    pub fn children(&self) -> Vec<Rc<Process>> {
        self.family.children.borrow().clone()
    }

    pub fn group(&self) -> i32 {
        self.family.group.get()
    }

    pub fn session(&self) -> i32 {
        self.family.session.borrow().id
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
pub(super) fn register(process: &Rc<Process>) {
    kernel().tasks.processes.borrow_mut().insert(process.id, process.clone());
    process.parent().inspect(|parent| parent.family.children.borrow_mut().push(process.clone()));
}

/// Forgets a process that has ended.
pub fn reap(process: &Process) {
    kernel().tasks.processes.borrow_mut().remove(&process.id);
    if let Some(parent) = process.family.parent.take().upgrade() {
        parent.family.children.borrow_mut().retain(|child| child.id != process.id);
    }
    process.last_thread.take();
}

pub fn members(group: i32) -> impl Iterator<Item = Rc<Process>> {
    processes().into_iter().filter(move |process| process.group() == group)
}

/// Whether no member has a parent in another group of the session, which could continue it.
pub fn is_orphaned(group: i32) -> bool {
    !members(group).any(|member| member.ending().is_none() && anchors(&member))
}

fn anchors(process: &Process) -> bool {
    process.parent().is_some_and(|parent| parent.group() != process.group() && parent.session() == process.session())
}

pub fn set_group(id: i32, group: i32) -> Result<()> {
    let caller = task::process();
    let process = find_process(id).ok().filter(|it| it.id == caller.id || it.parent_id() == caller.id);
    let process = process.ok_or(Errno::ESRCH)?;
    let group = if group == 0 { process.id } else { group };
    if process.session() != caller.session() {
        return Err(Errno::EPERM);
    } else if process.id != caller.id && process.family.has_executed.get() {
        return Err(Errno::EACCES);
    }
    // The first process leads a session without having asked to, so it may still ask for the group that it has.
    let is_leader = process.session() == process.id && !(process.is_first() && group == process.id);
    if is_leader || group != process.id && !members(group).any(|member| member.session() == caller.session()) {
        return Err(Errno::EPERM);
    }
    process.family.group.set(group);
    Ok(())
}

pub fn start_session() -> Result<i32> {
    let process = task::process();
    if members(process.id).next().is_some() {
        return Err(Errno::EPERM);
    }
    process.family.group.set(process.id);
    process.family.session.replace(Rc::new(Session::new(process.id)));
    Ok(process.id)
}

fn tell_parent(process: &Process, change: Change) {
    process.family.news.set(Some(change));
    let has_ended = matches!(change, Change::Ended(_));
    let Some(parent) = process.parent() else {
        return if has_ended {
            reap(process)
        };
    };
    let (action, signal) =
        (parent.signals.action(SIGCHLD), if has_ended { process.family.exit_signal.get() } else { SIGCHLD });
    if signal != 0 && (signal != SIGCHLD || action.wants_news(has_ended)) {
        let Usage { user, system, .. } = process.account.booked();
        let info = change.info(process).with_signal(signal).with_times([user, system].map(|it| it / CLOCK_TICK));
        _ = signal::send_to_process(&parent, info);
    }
    if has_ended && signal == SIGCHLD && action.wants_no_zombies() {
        reap(process);
    }
    parent.family.children_changed.wake(0);
}

/// The thread that was its parent has ended.
fn pass_on(child: &Process, heir: &Process) {
    child.family.parent_thread.replace(heir.leader().as_ref().map_or(Weak::new(), Rc::downgrade));
    if let signal @ 1.. = child.settings.parent_death_signal.get() {
        _ = signal::send_to_process(child, Info::from_caller(signal, SI_USER as i32));
    }
}

/// Gives a thread's children to one that lives on.
pub(super) fn leave_children(thread: &Thread) {
    let process = &thread.process;
    for child in process.children().iter().filter(|child| child.is_child_of(thread) && !process.is_exiting.get()) {
        pass_on(child, process);
        process.family.children_changed.wake(0);
    }
}

/// The last step of a process other than the first.
pub(super) fn announce_end(process: &Rc<Process>) {
    let ending = process.status.get();
    process.family.ending.set(Some(ending));
    let is_heir = |it: &Rc<Process>| it.settings.is_subreaper.get() && !it.is_exiting.get();
    let heir = core::iter::successors(process.parent(), |it| it.parent()).find(is_heir).unwrap_or_else(first_process);
    let children = process.family.children.take();
    let anchored: Vec<i32> = children.iter().chain([process]).filter(|it| anchors(it)).map(|it| it.group()).collect();
    for child in children {
        child.family.parent.replace(Rc::downgrade(&heir));
        child.family.exit_signal.set(SIGCHLD);
        heir.family.children.borrow_mut().push(child.clone());
        pass_on(&child, &heir);
        if let Some(ending) = child.ending() {
            tell_parent(&child, Change::Ended(ending));
        }
    }
    for group in anchored {
        if is_orphaned(group) && members(group).any(|member| member.is_stopped()) {
            for signal in [SIGHUP, SIGCONT] {
                _ = signal::send_to_group(group, Info::new(signal, SI_KERNEL as i32, [0, 0], 0));
            }
        }
    }
    tell_parent(process, Change::Ended(ending));
    process.family.changed.wake(POLLIN);
}

/// The default action of a signal that stops. Nothing could continue the first process, or an orphaned group.
pub fn stop(process: &Process, signal: u32) {
    let is_spared = process.is_first() || signal != SIGSTOP && is_orphaned(process.group());
    if is_spared || process.is_exiting.get() || process.family.is_stopped.replace(true) {
        return;
    }
    process.family.stopping.set(Some(signal));
    process.threads.borrow().iter().for_each(|thread| thread.signals.ask_for_attention());
    if !process.threads.borrow().iter().any(|thread| thread.context.runs_elsewhere()) {
        report_stop(process);
    }
}

fn report_stop(process: &Process) {
    process.family.stopping.take().inspect(|&signal| tell_parent(process, Change::Stopped(signal)));
}

pub fn resume(process: &Process) {
    if process.family.is_stopped.replace(false) {
        process.family.stopping.set(None);
        process.threads.borrow().iter().for_each(|thread| sched::wake(thread));
        tell_parent(process, Change::Continued);
    }
}

/// For a process that is to end.
pub(super) fn forget_stop(process: &Process) {
    process.family.is_stopped.set(false);
    process.family.stopping.set(None);
    process.family.news.set(None);
}

/// Holds the current thread, in its call, while its process is stopped. Returns whether it did.
pub fn wait_while_stopped() -> bool {
    let process = task::process();
    let was_stopped = process.is_stopped();
    while process.is_stopped() {
        report_stop(&process);
        sched::sleep_uninterruptibly(None);
    }
    was_stopped
}

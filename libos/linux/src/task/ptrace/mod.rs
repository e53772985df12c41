//! Which process traces which thread, and what it can wait for.
//!
//! A tracee stops itself, at the places in [`stops`]. Its tracer reads and changes the record of that stop, and then
//! releases it.

mod registers;
pub mod stops;

use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::{CAP_SYS_PTRACE, CLD_TRAPPED, SI_KERNEL, SIGCHLD, SIGKILL, SIGSTOP};
use linux_raw_sys::ptrace::PTRACE_O_EXITKILL;

use super::signal::{self, Info};
use super::{Change, Context, Ending, Process, Thread, ThreadState};
use crate::sched::time::{self, Nanos, SECOND};
use crate::sched::{self, Lock};
use crate::{Errno, Result};

pub use registers::General;
pub use stops::Stop;

/// How far a tracee goes before it stops again, apart from signals and events.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Pace {
    #[default]
    Free,
    Calls,
    Steps,
}

/// Why a tracee must stop before it goes back to the program.
#[derive(Clone, Copy)]
enum Summons {
    /// A signal has stopped its process.
    GroupStop(u32),
    Interrupt,
}

/// A thread's part.
#[derive(Default)]
pub struct Tracing {
    is_on: Cell<bool>,
    tracer: Lock<Weak<Process>>,
    pub is_seized: Cell<bool>,
    /// Its tracer could attach to any process, so its programs may gain rights.
    has_privileged_tracer: Cell<bool>,
    /// `PTRACE_O_*`
    pub options: Cell<u32>,
    pub pace: Cell<Pace>,
    /// The system call that it is in, which Linux calls `orig_rax`.
    pub call: Cell<Option<u64>>,
    /// The processor's debug registers, as its tracer has written them. None is ever enabled.
    debug: Cell<[u64; 8]>,
    summons: Cell<Option<Summons>>,
    stop: Lock<Option<Rc<Stop>>>,
    /// Where it went back to the program with a trap flag of ours.
    pub stepped_from: Cell<Option<u64>>,
    is_killed: Cell<bool>,
    /// It has ended, and its tracer has yet to wait for that.
    ending: Cell<Option<Ending>>,
}

/// A process's part.
#[derive(Default)]
pub struct Tracees {
    all: Lock<Vec<Rc<Thread>>>,
    /// Its own first thread, if that was traced and has ended. It is reported when the last one has.
    ended_leader: Lock<Option<Rc<Thread>>>,
}

impl ThreadState {
    #[inline]
    pub fn is_traced(&self) -> bool {
        self.tracing.is_on.get()
    }

    pub fn tracer(&self) -> Option<Rc<Process>> {
        self.tracing.tracer.inspect(Weak::upgrade)
    }

    pub(super) fn is_summoned(&self) -> bool {
        self.tracing.summons.get().is_some()
    }

    pub fn is_in_tracing_stop(&self) -> bool {
        self.tracing.stop.get().is_some_and(|stop| stop.release.get().is_none())
    }

    /// Whether a set-user-id program would give its rights to a tracer who lacks them.
    pub fn has_unprivileged_tracer(&self) -> bool {
        self.is_traced() && !self.tracing.has_privileged_tracer.get()
    }
}

impl Thread {
    fn summon(&self, why: Summons, cx: &Context) {
        self.tracing.summons.set(Some(why));
        self.signals.ask_for_attention();
        sched::wake(self, cx);
    }

    /// `PTRACE_INTERRUPT`
    pub fn interrupt(&self, cx: &Context) {
        self.summon(self.tracing.summons.get().unwrap_or(Summons::Interrupt), cx);
    }

    /// The stop that it is in, if its tracer may look at it.
    pub fn stop(&self) -> Result<Rc<Stop>> {
        let is_held = |stop: &Rc<Stop>| stop.release.get().is_none() && !stop.is_listening.get();
        self.tracing.stop.get().filter(|stop| is_held(stop) && !self.must_leave(stop)).ok_or(Errno::ESRCH)
    }

    /// Lets it go on from its stop, with a signal or 0.
    pub fn release(&self, pace: Pace, signal: u32, cx: &Context) {
        self.tracing.pace.set(pace);
        self.tracing.stop.get().inspect(|stop| stop.release.set(stop.release.get().or(Some(signal))));
        sched::wake(self, cx);
    }

    /// What its tracer has yet to wait for.
    fn unreported(&self) -> Option<Change> {
        let stop = || self.stop().ok().filter(|stop| !stop.is_reported.get()).map(|stop| Change::Stopped(stop.code));
        self.tracing.ending.get().map(Change::Ended).or_else(stop)
    }

    /// As `SIGCHLD` and `waitid` give a change to the tracer.
    pub fn info_for_tracer(&self, change: Change, cx: &Context) -> Info {
        let mut info = change.info(&self.process, cx);
        info.source[0] = self.id.get().cast_unsigned();
        if matches!(change, Change::Stopped(_)) {
            info.code = CLD_TRAPPED.cast_signed();
        }
        info
    }

    fn tell_tracer(&self, change: Change, cx: &Context) {
        let Some(tracer) = self.tracer() else { return };
        if tracer.signals.action(SIGCHLD, cx).wants_report(matches!(change, Change::Ended(_))) {
            let mut info = self.info_for_tracer(change, cx);
            info.value &= if matches!(change, Change::Stopped(_)) { 0x7f } else { 0xff };
            _ = signal::send_to_process(&tracer, info, cx);
        }
        tracer.family.children_changed.wake(0, cx);
    }

    /// It goes on with `signal`, unless that is 0.
    pub fn detach(&self, signal: u32, cx: &Context) {
        if let Some(tracer) = self.tracing.tracer.take().upgrade() {
            tracer.tracees.all.write(cx).retain(|other| !core::ptr::eq(&**other, self));
            tracer.family.children_changed.wake(0, cx);
        }
        self.tracing.is_on.set(false);
        self.tracing.summons.set(None);
        self.tracing.options.set(0);
        self.signals.ask_for_attention();
        self.release(Pace::Free, signal, cx);
    }
}

impl Process {
    fn adopt(self: &Rc<Self>, thread: &Rc<Thread>, seized: Option<u32>, is_privileged: bool, cx: &Context) {
        let tracing = &thread.tracing;
        tracing.is_on.set(true);
        tracing.tracer.replace(Rc::downgrade(self));
        tracing.is_seized.set(seized.is_some());
        tracing.options.set(seized.unwrap_or(0));
        tracing.has_privileged_tracer.set(is_privileged);
        self.tracees.all.write(cx).push(thread.clone());
    }

    pub fn tracee(&self, id: i32, cx: &Context) -> Result<Rc<Thread>> {
        let is_meant = |it: &&Rc<Thread>| it.id.get() == id && self.sandbox.reaches(&it.process.sandbox);
        self.tracees.all.read(cx).iter().find(is_meant).cloned().ok_or(Errno::ESRCH)
    }

    /// The first change among the tracees that are `wanted`. `ECHILD` if none is, and `EAGAIN` if none has changed.
    pub fn changed_tracee(
        &self,
        wanted: impl Fn(&Thread) -> bool,
        wants_ends: bool,
        cx: &Context,
    ) -> Result<(Rc<Thread>, Change)> {
        let all = self.tracees.all.read(cx);
        let mut tracees = all.iter().filter(|it| wanted(it)).peekable();
        tracees.peek().ok_or(Errno::ECHILD)?;
        let changes = tracees.filter_map(|it| Some((it, it.unreported()?)));
        let asked = changes.filter(|(_, change)| wants_ends || matches!(change, Change::Stopped(_)));
        // A process's end comes after those of its threads.
        let first = asked.min_by_key(|(it, change)| matches!(change, Change::Ended(_)) && it.id.get() == it.process.id);
        first.map(|(it, change)| (it.clone(), change)).ok_or(Errno::EAGAIN)
    }

    /// It has waited for the tracee's change.
    pub fn note_reported(&self, thread: &Rc<Thread>, cx: &Context) {
        match thread.stop() {
            Ok(stop) => {
                stop.is_reported.set(true);
                // To the back, so that one which keeps stopping doesn't starve the others.
                let mut all = self.tracees.all.write(cx);
                all.retain(|other| !Rc::ptr_eq(other, thread));
                all.push(thread.clone());
            }
            Err(_) => thread.detach(0, cx),
        }
    }

    pub fn is_traced_by(&self, tracer: &Self, cx: &Context) -> bool {
        self.leader(cx).and_then(|leader| leader.tracer()).is_some_and(|it| it.id == tracer.id)
    }
}

/// `PTRACE_ATTACH`, or `PTRACE_SEIZE` with its options.
pub fn attach(thread: &Rc<Thread>, seized: Option<u32>, cx: &mut Context) -> Result<()> {
    /// A thread in a call that nothing interrupts stops only after that.
    const PATIENCE: Nanos = 5 * SECOND;
    let tracer = cx.process();
    if thread.process.id == tracer.id || thread.is_traced() || thread.signals.is_ending() || !thread.admits_tracer(cx) {
        return Err(Errno::EPERM);
    }
    tracer.adopt(thread, seized, cx.credentials().can(CAP_SYS_PTRACE), cx);
    if seized.is_none() {
        send_stop(thread, cx)?;
    }
    // A thread that was stopped already can be looked at without a wait.
    if thread.process.is_stopped() {
        super::family::report_stop(&thread.process, cx);
        thread.summon(Summons::GroupStop(SIGSTOP), cx);
        let is_underway = || thread.is_summoned() && !thread.signals.is_ending();
        let has_arrived = |_: &mut Context| if is_underway() { Err(Errno::EAGAIN) } else { Ok(()) };
        _ = tracer.family.children_changed.retry(time::after(PATIENCE, cx), cx, has_arrived);
    }
    Ok(())
}

fn send_stop(thread: &Rc<Thread>, cx: &Context) -> Result<()> {
    signal::send_to_thread(thread, Info::new(SIGSTOP, SI_KERNEL.cast_signed(), [0, 0], 0), cx)
}

/// `PTRACE_TRACEME`
pub fn attach_parent(cx: &Context) -> Result<()> {
    let (thread, ours) = (cx.thread(), cx.credentials());
    let parent =
        thread.process.parent().filter(|it| it.sandbox.reaches(&thread.process.sandbox) && !thread.is_traced());
    let parent = parent.ok_or(Errno::EPERM)?;
    let theirs = parent.credentials(cx);
    if ours.capabilities.permitted & !theirs.capabilities.permitted != 0 && !theirs.can(CAP_SYS_PTRACE) {
        return Err(Errno::EPERM);
    }
    parent.adopt(&thread, None, ours.can(CAP_SYS_PTRACE), cx);
    Ok(())
}

/// Gives a new thread or process the current thread's tracer. It stops before its first instruction.
pub fn pass_on(child: &Rc<Thread>, cx: &Context) {
    let parent = cx.thread();
    let (Some(tracer), tracing) = (parent.tracer(), &parent.tracing) else { return };
    tracer.adopt(child, tracing.is_seized.get().then_some(0), tracing.has_privileged_tracer.get(), cx);
    child.tracing.options.set(tracing.options.get());
    if tracing.is_seized.get() { child.interrupt(cx) } else { _ = send_stop(child, cx) }
}

/// A tracee doesn't stop with its process. Its tracer is told, and decides.
pub(super) fn note_group_stop(process: &Process, signal: u32, cx: &Context) {
    let threads = process.threads.read(cx);
    threads.iter().filter(|it| it.is_traced()).for_each(|it| it.summon(Summons::GroupStop(signal), cx));
}

pub(super) fn note_continued(process: &Process, cx: &Context) {
    for thread in process.threads.read(cx).iter().filter(|it| it.is_traced()) {
        thread.tracing.summons.set(None);
        if thread.tracing.is_seized.get() {
            thread.interrupt(cx);
        }
    }
}

/// No tracer holds up a process that is killed.
pub(super) fn note_kill(process: &Process, cx: &Context) {
    for thread in process.threads.read(cx).iter().filter(|it| it.is_traced()) {
        thread.tracing.is_killed.set(true);
        sched::wake(&**thread, cx);
    }
}

fn report_end(thread: &Thread, cx: &Context) {
    let ending = thread.process.status.get();
    thread.tracing.ending.set(Some(ending));
    thread.tell_tracer(Change::Ended(ending), cx);
}

pub(super) fn note_thread_end(thread: &Rc<Thread>, cx: &Context) {
    if thread.is_traced() && thread.id.get() == thread.process.id {
        thread.process.tracees.ended_leader.replace(Some(thread.clone()));
    } else if thread.is_traced() {
        report_end(thread, cx);
    }
}

/// Just before its parent is told. Those that it traces go on, or end with it.
pub(super) fn note_process_end(process: &Process, cx: &Context) {
    for thread in process.tracees.all.take() {
        if thread.tracing.options.get() & PTRACE_O_EXITKILL != 0 && thread.process.ending().is_none() {
            super::end_process(&thread.process, Ending::Killed(SIGKILL), cx);
        }
        let unreported = thread.stop().ok().filter(|stop| !stop.is_reported.get());
        thread.detach(unreported.map_or(0, |stop| stop.signal_to_deliver()), cx);
    }
    if let Some(leader) = process.tracees.ended_leader.take() {
        let is_parents = leader.tracer().is_some_and(|tracer| tracer.id == process.parent_id());
        if is_parents { leader.detach(0, cx) } else { report_end(&leader, cx) }
    }
}

/// Another of its threads executes a program, and takes the first one's id.
pub fn forget_ended_leader(process: &Process, cx: &Context) {
    process.tracees.ended_leader.take().inspect(|leader| leader.detach(0, cx));
}

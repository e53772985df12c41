//! The places where the current thread stops for its tracer.

use alloc::boxed::Box;
use alloc::rc::Rc;
use core::cell::Cell;

use linux_raw_sys::general::{SI_USER, SIGKILL, SIGSTOP, SIGTRAP};
use linux_raw_sys::ptrace::{
    PTRACE_EVENT_EXEC, PTRACE_EVENT_EXIT, PTRACE_EVENT_STOP, PTRACE_EVENTMSG_SYSCALL_ENTRY,
    PTRACE_EVENTMSG_SYSCALL_EXIT, PTRACE_O_TRACESYSGOOD,
};

use super::{Pace, Summons};
use crate::platform::arch::SavedState;
use crate::sched::{self, Lock};
use crate::task::signal::{self, Info};
use crate::task::{Change, Context, Ending, Thread};

/// With it the processor traps after each instruction.
const TRAP_FLAG: u64 = 0x100;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    Signal,
    CallEntry,
    CallExit,
    /// One of `PTRACE_EVENT_*`.
    Event(u32),
    /// Its process has stopped, or a step has led into a handler.
    Other,
}

pub struct Stop {
    pub reason: Reason,
    /// As `wait` gives it: a signal, and an event in the byte above.
    pub(super) code: u32,
    pub info: Cell<Option<Info>>,
    pub message: u64,
    pub(super) state: Lock<Box<SavedState>>,
    pub(super) is_reported: Cell<bool>,
    /// `PTRACE_LISTEN`: it stays here until it is summoned.
    pub is_listening: Cell<bool>,
    /// The signal that it goes on with, or 0.
    pub(super) release: Cell<Option<u32>>,
}

impl Stop {
    pub(super) fn signal_to_deliver(&self) -> u32 {
        if self.reason == Reason::Signal { self.code } else { 0 }
    }
}

impl Thread {
    pub(super) fn must_leave(&self, stop: &Stop) -> bool {
        match stop.reason {
            Reason::Event(PTRACE_EVENT_EXIT) => self.tracing.is_killed.get(),
            _ => self.signals.is_ending() || stop.is_listening.get() && self.is_summoned(),
        }
    }

    pub fn reports(&self, event: u32) -> bool {
        self.tracing.options.get() & 1 << event != 0
    }
}

/// Returns the signal that the tracer has it go on with.
fn stop(
    thread: &Thread,
    reason: Reason,
    code: u32,
    info: Option<Info>,
    message: u64,
    cx: &mut Context,
) -> Option<Info> {
    let mut state = Box::new(SavedState::initial());
    state.save();
    let (is_reported, is_listening, release) = Default::default();
    let (info, state) = (Cell::new(info), Lock::new(state));
    let stop = Rc::new(Stop { reason, code, info, message, state, is_reported, is_listening, release });
    if thread.must_leave(&stop) {
        return None;
    }
    // Any stop answers `PTRACE_INTERRUPT`.
    thread.tracing.summons.update(|summons| summons.filter(|it| !matches!(it, Summons::Interrupt)));
    thread.tracing.stop.replace(Some(stop.clone()));
    thread.tell_tracer(Change::Stopped(code), cx);
    while stop.release.get().is_none() && !thread.must_leave(&stop) {
        sched::sleep_uninterruptibly(None, cx);
    }
    thread.tracing.stop.take();
    stop.state.read(cx).load();
    let signal = stop.release.get().filter(|&signal| signal != 0)?;
    let sender = thread.tracer().map_or([0, 0], |it| [it.id.cast_unsigned(), it.credentials(cx).user.real]);
    Some(stop.info.get().filter(|it| it.signal == signal).unwrap_or(Info::new(
        signal,
        SI_USER.cast_signed(),
        sender,
        0,
    )))
}

/// A stop that is no signal's.
fn notify(thread: &Thread, reason: Reason, code: u32, message: u64, cx: &mut Context) -> Option<Info> {
    let source = [thread.id.get().cast_unsigned(), cx.credentials().user.real];
    stop(thread, reason, code, Some(Info::new(code & 0x7f, code.cast_signed(), source, 0)), message, cx)
}

/// Returns the signal to act on, which the tracer may have changed or dropped.
pub fn at_signal(thread: &Thread, info: Info, cx: &mut Context) -> Option<Info> {
    let chosen = stop(thread, Reason::Signal, info.signal, Some(info), 0, cx)?;
    if chosen.signal == SIGKILL
        || chosen.signal != info.signal && thread.signals.blocked() & signal::bit(chosen.signal) != 0
    {
        _ = signal::send_to_thread(&cx.thread(), chosen, cx);
        return None;
    }
    Some(chosen)
}

/// `reason` is the call's entry or its exit.
pub fn at_call(thread: &Thread, reason: Reason, cx: &mut Context) {
    if thread.tracing.pace.get() == Pace::Calls {
        let mark = if thread.tracing.options.get() & PTRACE_O_TRACESYSGOOD == 0 { 0 } else { 0x80 };
        let message =
            if reason == Reason::CallEntry { PTRACE_EVENTMSG_SYSCALL_ENTRY } else { PTRACE_EVENTMSG_SYSCALL_EXIT };
        if let Some(info) = notify(thread, reason, SIGTRAP | mark, message.into(), cx) {
            _ = signal::send_to_thread(&cx.thread(), info, cx);
        }
    }
}

/// If the tracer has asked for this one of `PTRACE_EVENT_*`.
pub fn at_event(event: u32, message: u64, cx: &mut Context) {
    let thread = cx.thread();
    if thread.reports(event) {
        notify(&thread, Reason::Event(event), SIGTRAP | event << 8, message, cx);
    }
}

pub fn at_new_program(former_id: i32, cx: &mut Context) {
    let thread = cx.thread();
    thread.tracing.debug.take();
    if thread.is_traced() && !thread.reports(PTRACE_EVENT_EXEC) && !thread.tracing.is_seized.get() {
        _ = signal::send_to_thread(&thread, Info::from_caller(SIGTRAP, SI_USER.cast_signed(), cx), cx);
    }
    at_event(PTRACE_EVENT_EXEC, former_id.cast_unsigned().into(), cx);
}

pub fn at_end(cx: &mut Context) {
    let ending = cx.process().status.get();
    if ending != Ending::Killed(SIGKILL) {
        at_event(PTRACE_EVENT_EXIT, Change::Ended(ending).status().into(), cx);
    }
}

pub fn at_handler(thread: &Thread, cx: &mut Context) {
    thread.tracing.call.set(None);
    if thread.tracing.pace.get() == Pace::Steps {
        notify(thread, Reason::Other, SIGTRAP, 0, cx);
    }
}

pub fn if_summoned(thread: &Thread, cx: &mut Context) {
    let signal = match thread.tracing.summons.take() {
        None => return,
        Some(Summons::GroupStop(signal)) => signal,
        Some(Summons::Interrupt) if thread.process.is_stopped() => SIGSTOP,
        Some(Summons::Interrupt) => SIGTRAP,
    };
    if thread.tracing.is_seized.get() {
        notify(thread, Reason::Event(PTRACE_EVENT_STOP), signal | PTRACE_EVENT_STOP << 8, 0, cx);
    } else {
        stop(thread, Reason::Other, signal, None, 0, cx);
    }
}

/// The last step before a tracee goes back to the program, but for the way into a translation.
pub fn leave(thread: &Thread) {
    thread.tracing.call.set(None);
    if thread.tracing.pace.get() == Pace::Steps && thread.frame.registers.get().rflags & TRAP_FLAG == 0 {
        thread.frame.update(|registers| registers.rflags |= TRAP_FLAG);
        thread.tracing.stepped_from.set(Some(thread.frame.registers.get().rip));
    }
}

/// Takes back the flag that [`leave`] has set, and returns whether there was one.
#[inline]
pub fn end_step(thread: &Thread, is_call: bool) -> bool {
    let was_stepping = thread.tracing.stepped_from.take().is_some();
    if was_stepping {
        thread.frame.update(|registers| {
            registers.rflags &= !TRAP_FLAG;
            // `syscall` has copied the flags.
            registers.r11 &= if is_call { !TRAP_FLAG } else { u64::MAX };
        });
    }
    was_stepping
}

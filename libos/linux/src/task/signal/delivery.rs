//! What a thread does about its signals on the way back to the program.

use linux_raw_sys::general::{
    __NR_restart_syscall, SA_NODEFER, SA_RESETHAND, SA_RESTART, SEGV_ACCERR, SEGV_MAPERR, SI_KERNEL, SIGSEGV,
};

use super::{DEFAULT, IGNORE, Info, STOPPING, bit, deliverable, frame, name, set_mask};
use crate::fs::log;
use crate::memory::Access;
use crate::platform::arch;
use crate::platform::convert::Integer;
use crate::task::ptrace::stops;
use crate::task::{Context, Thread, trace};
use crate::{Errno, task};

/// A call that a signal cut short, and its error.
#[derive(Clone, Copy)]
pub struct Interrupted {
    pub number: u32,
    pub error: Errno,
}

impl Interrupted {
    /// What the registers say, which a tracer may have changed.
    pub fn of_tracee(thread: &Thread) -> Option<Self> {
        let errors =
            [Errno::RESTART, Errno::ALWAYS_RESTART, Errno::RESTART_UNLESS_HANDLED, Errno::RESUME, Errno::EINTR];
        let error = errors.into_iter().find(|error| error.to_register() == thread.frame.registers.get().rax)?;
        Some(Self { number: thread.tracing.call.get()?.low_bits(), error })
    }
}

/// Lets `stop` hold a traced thread, whose tracer may take it out of its call or put it back.
fn stop_in_call<T>(thread: &Thread, interrupted: &mut Option<Interrupted>, stop: impl FnOnce() -> T) -> T {
    interrupted.inspect(|call| thread.tracing.call.set(Some(call.number.into())));
    let outcome = stop();
    *interrupted = Interrupted::of_tracee(thread);
    outcome
}

/// The signal to act on in place of this one.
fn after_tracer(thread: &Thread, info: Info, interrupted: &mut Option<Interrupted>, cx: &mut Context) -> Option<Info> {
    if thread.is_traced() {
        stop_in_call(thread, interrupted, || stops::at_signal(thread, info, cx))
    } else {
        Some(info)
    }
}

/// Sets up the handlers that are due. Returns false if the thread is to end instead.
pub fn deliver(thread: &Thread, mut interrupted: Option<Interrupted>, cx: &mut Context) -> bool {
    let (signals, shared) = (&thread.signals, &thread.process.signals);
    if interrupted.is_none() {
        restore_mask(thread, cx);
    }
    if let Some(fault) = signals.fault.take().filter(|_| !signals.is_ending())
        && let Some(info @ Info { signal, .. }) = after_tracer(thread, fault, &mut interrupted, cx)
    {
        let handler = shared.action(signal, cx).handler;
        if signal != fault.signal {
            _ = super::send_to_thread(&cx.thread(), info, cx);
        } else if matches!(handler, DEFAULT | IGNORE)
            || signals.blocked() & bit(signal) != 0
            || !run_handler(thread, info, cx)
        {
            return die_of_fault(thread, signal, cx);
        }
    }
    while !signals.is_ending() {
        if task::wait_while_stopped(cx) {
            continue;
        }
        if thread.is_summoned() {
            stop_in_call(thread, &mut interrupted, || stops::if_summoned(thread, cx));
            continue;
        }
        let among = deliverable(thread);
        let Some(info) = signals.pending.take(among, cx).or_else(|| shared.pending.take(among, cx)) else {
            // No handler ran, so the program never learns of the interruption.
            if let Some(call) = interrupted.take().filter(|call| call.error != Errno::EINTR) {
                restart(thread, call);
            }
            if restore_mask(thread, cx) {
                continue;
            }
            thread.tracing.call.set(None);
            signals.chosen.set(false);
            signals.attention.set(false);
            return true;
        };
        let info = shared.timers.note_taken(info, cx);
        let Some(info) = after_tracer(thread, info, &mut interrupted, cx) else { continue };
        trace::signal(&info, cx);
        let action = shared.action(info.signal, cx);
        if shared.ignores(info.signal, cx) {
            continue;
        } else if action.handler == DEFAULT && STOPPING.contains(&info.signal) {
            task::stop(&thread.process, info.signal, cx);
            continue;
        } else if action.handler == DEFAULT {
            die(info.signal, cx);
            continue;
        }
        match interrupted.take() {
            Some(call) if call.error == Errno::ALWAYS_RESTART => restart(thread, call),
            Some(call) if call.error == Errno::RESTART && action.flags & u64::from(SA_RESTART) != 0 => {
                restart(thread, call);
            }
            Some(_) => thread.frame.set_result(Errno::EINTR.to_register()),
            None => {}
        }
        if !run_handler(thread, info, cx) {
            log!(
                cx,
                "{}: no room on the stack for the handler of {}",
                thread.name.read(cx).escape_ascii(),
                name(info.signal)
            );
            die(SIGSEGV, cx);
        }
    }
    false
}

fn restore_mask(thread: &Thread, cx: &Context) -> bool {
    thread.signals.saved_mask.take().map(|mask| set_mask(thread, mask, cx)).is_some()
}

fn restart(thread: &Thread, call: Interrupted) {
    thread.tracing.call.set(None);
    thread.frame.update(|registers| {
        registers.rax = if call.error == Errno::RESUME { __NR_restart_syscall } else { call.number }.into();
        // With keys, the program may have entered with any address here.
        registers.rip = registers.rip.wrapping_sub(2);
    });
}

/// Returns false if the stack has no room, not even for a handler of the `SIGSEGV` that this earns.
fn run_handler(thread: &Thread, info: Info, cx: &mut Context) -> bool {
    let (signals, shared) = (&thread.signals, &thread.process.signals);
    let action = shared.action(info.signal, cx);
    if frame::push(thread, &action, info, signals.saved_mask.get().unwrap_or(signals.blocked()), cx).is_err() {
        let is_handled = shared.action(SIGSEGV, cx).handler > IGNORE && signals.blocked() & bit(SIGSEGV) == 0;
        return info.signal != SIGSEGV
            && is_handled
            && run_handler(thread, Info::of_fault(SIGSEGV, SI_KERNEL.cast_signed(), 0), cx);
    }
    signals.saved_mask.set(None);
    let itself = if action.flags & u64::from(SA_NODEFER) == 0 { bit(info.signal) } else { 0 };
    set_mask(thread, signals.blocked() | action.mask | itself, cx);
    if action.flags & u64::from(SA_RESETHAND) != 0 {
        shared.actions.current().write(cx).insert(info.signal, super::Action { handler: DEFAULT, ..action });
    }
    stops::at_handler(thread, cx);
    true
}

fn die(signal: u32, cx: &Context) {
    task::end_process(&cx.process(), task::Ending::Killed(signal), cx);
}

/// The tender's report ends in a death by `SIGSEGV`. So for that signal in the first process, the instruction is
/// left to fault once more.
fn die_of_fault(thread: &Thread, signal: u32, cx: &mut Context) -> bool {
    let place = thread.process.memory.describe(thread.frame.registers.get().rip, cx);
    log!(cx, "{} was killed by {} at {place}", thread.name.read(cx).escape_ascii(), name(signal));
    if !thread.process.is_first() || signal != SIGSEGV || thread.frame.trap.get().signal != SIGSEGV.cast_signed() {
        die(signal, cx);
        return false;
    }
    if task::end_other_threads(cx).is_err() {
        return false;
    }
    // One of them may have mapped the page with its last call.
    let trap = thread.frame.trap.get();
    let is_page_fault = matches!(trap.code.cast_unsigned(), SEGV_MAPERR | SEGV_ACCERR);
    if is_page_fault && thread.process.memory.lets_through(trap.address, Access::of_page_fault(trap.error), cx) {
        die(signal, cx);
        return false;
    }
    task::shut_down(cx);
    arch::decline_faults();
    true
}

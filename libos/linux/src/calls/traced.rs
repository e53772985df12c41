//! A system call of a traced thread. Its tracer may change the call and its result, and the filters see the changed one.

use linux_raw_sys::general::{__NR_rt_sigreturn, SIGTRAP, TRAP_BRKPT, TRAP_TRACE};
use linux_raw_sys::ptrace::PTRACE_EVENT_SECCOMP;

use super::{Task, entry, restart};
use crate::Errno;
use crate::platform::convert::Integer;
use crate::task::ptrace::Pace;
use crate::task::ptrace::stops::{self, Reason};
use crate::task::signal::{self, Interrupted};
use crate::task::{Thread, seccomp};

/// None if the tracer has it passed over.
fn chosen_call(thread: &Thread) -> Option<u32> {
    thread.tracing.call.get().filter(|_| !thread.signals.is_ending()).map(Integer::low_bits)
}

fn filter_and_make(thread: &Thread, task: &mut Task) -> Option<Interrupted> {
    let message = |number, task: &Task| seccomp::message_for_tracer(thread, number, task);
    let is_asked = thread.reports(PTRACE_EVENT_SECCOMP);
    let first = message(chosen_call(thread)?, task).filter(|_| is_asked);
    if let Some(message) = first {
        stops::at_event(PTRACE_EVENT_SECCOMP, message.into(), task);
    }
    let (number, result) = (chosen_call(thread)?, thread.frame.registers.get().rax);
    if first.is_none() || message(number, task).is_none() {
        // A handler of `SIGSYS` finds the call's number there.
        thread.frame.set_result(number.into());
        if let Some(refusal) = seccomp::refusal(thread, number, task) {
            thread.frame.set_result(refusal);
            return None;
        }
        thread.frame.set_result(result);
    }
    entry::make_call(thread, number, task)
}

#[cold]
#[inline(never)]
pub fn call(thread: &Thread, task: &mut Task) -> Option<Interrupted> {
    thread.tracing.call.set(Some(thread.frame.registers.get().rax));
    thread.frame.set_result(Errno::ENOSYS.to_register());
    stops::at_call(thread, Reason::CallEntry, task);
    filter_and_make(thread, task);
    if chosen_call(thread) == Some(__NR_rt_sigreturn) {
        thread.tracing.call.set(None);
    }
    // The tracer must find the call's work done, such as a file's last close.
    crate::sched::run_deferred(task);
    if thread.tracing.pace.get() == Pace::Steps && !thread.signals.has_fault() {
        signal::fault(SIGTRAP, TRAP_BRKPT.cast_signed(), thread.frame.registers.get().rip, task);
    }
    stops::at_call(thread, Reason::CallExit, task);
    Interrupted::of_tracee(thread)
}

/// For a call that has failed with `EINTR`.
#[cold]
#[inline(never)]
pub fn interruption(thread: &Thread, number: u32) -> Interrupted {
    let error = restart::error_for_tracee(thread, number);
    thread.frame.set_result(error.to_register());
    Interrupted { number, error }
}

/// Whether a step has trapped in the translation of the instruction that it began at, which may take several.
#[cold]
#[inline(never)]
pub fn is_within_step(thread: &Thread, task: &Task) -> bool {
    let (trap, mut registers) = (thread.frame.trap.get(), thread.frame.registers.get());
    [trap.signal, trap.code] == [SIGTRAP, TRAP_TRACE].map(u32::cast_signed)
        && thread.process.memory.patches.translations.leave(&mut registers, task)
        && thread.tracing.stepped_from.get() == Some(registers.rip)
}

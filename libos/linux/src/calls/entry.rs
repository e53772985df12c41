//! What happens each time the program enters the library OS.

use alloc::rc::Rc;

use linux_raw_sys::general::{
    BUS_ADRERR, ILL_ILLOPN, SEGV_ACCERR, SEGV_MAPERR, SIGBUS, SIGILL, SIGSEGV, SIGSYS, SIGTRAP, TRAP_TRACE,
};
use solo5_abi::linux::TICK_SIGNAL;

use super::{Task, io, parallel, retry, traced};
use crate::memory::Access;
use crate::mm::Fault;
use crate::mm::code::{self, Detour, Obstacle};
use crate::platform::arch::{self, Event, Trap};
use crate::platform::convert::Integer;
use crate::sched::vcpu::{self, kernel_lock};
use crate::task::ptrace::stops;
use crate::task::signal::{self, Interrupted};
use crate::task::{Thread, pause, seccomp};
use crate::{Errno, sched};

/// Returns false when the thread has ended. The lock is held from its first event on, but while the program runs
/// and in the calls that [`parallel`] makes.
#[unsafe(no_mangle)]
extern "C" fn libos_on_event(event: Event) -> bool {
    if matches!(event, Event::Resumed) {
        return true;
    }
    // SAFETY: the stack's other context waits in `run_program`, as `&mut`.
    let mut context = unsafe { sched::Context::at_entry() };
    let task = Task::of_mut(&mut context);
    let mut is_made = false;
    if vcpu::has_others(task) && !matches!(event, Event::Started) {
        is_made = matches!(event, Event::Called) && parallel::attempt(task);
        if is_made && !arch::is_tick_due() {
            return true;
        }
        kernel_lock::acquire(task);
        parallel::book(task);
    }
    let thread = task.thread();
    let mut detour = None;
    let interrupted = match event {
        Event::Started => {
            pause::hold(task);
            None
        }
        Event::Called if is_made => None,
        Event::Called => call(&thread, task),
        Event::Trapped if thread.is_traced() && traced::is_within_step(&thread, task) => return go_back(thread, task),
        Event::Trapped | Event::Resumed => trap(&thread, thread.frame.trap.get(), &mut detour, task),
    };
    if arch::take_tick() {
        tick(&thread, task);
    }
    if (thread.signals.need_attention() || interrupted.is_some()) && !finish_event(&thread, interrupted, task) {
        return false;
    }
    code::leave_patched_site(&thread.process.memory, &thread.frame, task);
    if thread.is_traced() {
        stops::leave(&thread);
    }
    if let Some(detour) = detour {
        enter_translation(&thread, &detour, task);
    }
    go_back(thread, task)
}

#[inline(always)]
fn go_back(thread: Rc<Thread>, task: &Task) -> bool {
    // Its count is guarded by the lock.
    drop(thread);
    sched::leave_kernel(task);
    true
}

#[cold]
#[inline(never)]
fn tick(thread: &Thread, task: &mut Task) {
    sched::on_tick(task);
    // Only now, so that no other thread runs before this one has taken the signals.
    signal::timers::on_tick(&thread.process, task);
}

#[cold]
#[inline(never)]
fn enter_translation(thread: &Thread, detour: &Detour, task: &mut Task) {
    thread.frame.update(|registers| thread.process.memory.patches.translations.enter(detour, registers, task));
}

/// Does the deferred work, and sets up the signal handlers that are due. Returns false if the thread is to end instead.
#[inline(never)]
fn finish_event(thread: &Thread, mut interrupted: Option<Interrupted>, task: &mut Task) -> bool {
    loop {
        sched::run_deferred(task);
        let goes_on = signal::deliver(thread, interrupted.take(), task);
        if !goes_on || !sched::has_deferred(task) && !pause::hold(task) {
            return goes_on;
        }
    }
}

#[inline(always)]
fn call(thread: &Thread, task: &mut Task) -> Option<Interrupted> {
    if thread.is_traced() {
        return traced::call(thread, task);
    }
    let number = thread.frame.registers.get().rax.low_bits::<u32>();
    if let Some(result) = seccomp::refusal(thread, number, task) {
        thread.frame.set_result(result);
        return None;
    }
    make_call(thread, number, task)
}

/// For a call that the filters allow.
#[inline(always)]
pub(super) fn make_call(thread: &Thread, number: u32, task: &mut Task) -> Option<Interrupted> {
    let r = thread.frame.registers.get();
    let (arguments, is_denied) = ([r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9], thread.process.sandbox.denies(number));
    let result = retry::dispatch_with_prefetch(number, &arguments, is_denied, task);
    thread.frame.set_result(result.unwrap_or_else(Errno::to_register));
    io::count_transfer(number, [&thread.process.reads, &thread.process.writes], |it| it.add([1, result.unwrap_or(0)]));
    match result {
        Err(Errno::EINTR) if thread.is_traced() => Some(traced::interruption(thread, number)),
        Err(error @ (Errno::RESTART | Errno::ALWAYS_RESTART | Errno::EINTR)) => Some(Interrupted { number, error }),
        _ => None,
    }
}

#[inline(never)]
fn trap(thread: &Thread, trap: Trap, detour: &mut Option<Detour>, task: &mut Task) -> Option<Interrupted> {
    const PAGE_FAULT: u64 = 14;
    let space = &thread.process.memory;
    let was_stepping = stops::end_step(thread, trap.signal.cast_unsigned() == SIGSYS);
    thread.frame.update(|registers| {
        // `syscall` has left its own address in rcx.
        if space.patches.translations.leave(registers, task) && trap.signal.cast_unsigned() == SIGSYS {
            registers.rcx = registers.rip;
        }
    });
    let rip = thread.frame.registers.get().rip;
    match trap.signal.cast_unsigned() {
        SIGSYS => {
            // A patch could take a tracer's breakpoint for the program's own code.
            if !thread.is_traced() {
                code::count_trap(space, rip, &thread.code_rights(), task);
            }
            return call(thread, task);
        }
        // A step from a patched site has led to our own door.
        SIGTRAP if was_stepping && rip == arch::call_entry() => {
            thread.frame.update(|registers| (registers.rip, registers.r11) = (registers.rcx, registers.rflags));
            return call(thread, task);
        }
        SIGTRAP if was_stepping && trap.code == TRAP_TRACE.cast_signed() && !thread.is_traced() => {}
        _ if trap.signal == TICK_SIGNAL => {}
        SIGSEGV if trap.number == PAGE_FAULT => {
            match code::resolve_page_fault(space, rip, trap.address, Access::of_page_fault(trap.error), task) {
                Ok(way) => *detour = way,
                Err(obstacle) => raise(obstacle, rip, task),
            }
        }
        signal if trap.number == PAGE_FAULT => signal::fault(signal, trap.code, trap.address, task),
        signal @ (SIGSEGV | SIGBUS) => signal::fault(signal, trap.code, 0, task),
        signal => signal::fault(signal, trap.code, rip, task),
    }
    None
}

fn raise(obstacle: Obstacle, rip: u64, task: &Task) {
    let (signal, code, address) = match obstacle {
        // The process has been told to end.
        Obstacle::Fault(Fault::OutOfMemory, _) => return,
        Obstacle::Fault(Fault::Unmapped, address) => (SIGSEGV, SEGV_MAPERR, address),
        Obstacle::Fault(Fault::Forbidden, address) => (SIGSEGV, SEGV_ACCERR, address),
        Obstacle::Fault(Fault::PastEndOfFile, address) => (SIGBUS, BUS_ADRERR, address),
        Obstacle::IllegalInstruction => (SIGILL, ILL_ILLOPN, rip),
    };
    signal::fault(signal, code.cast_signed(), address, task);
}

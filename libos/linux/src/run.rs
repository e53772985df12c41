//! What happens each time the program enters the library OS.

use linux_raw_sys::general::{BUS_ADRERR, SEGV_ACCERR, SEGV_MAPERR, SIGBUS, SIGSEGV, SIGSYS};
use solo5_abi::linux::TICK_SIGNAL;

use crate::arch::{self, Event, Trap};
use crate::memory::{self, Access, Fault};
use crate::signal::{self, Interrupted};
use crate::task::{self, Thread};
use crate::{Errno, calls, code, kernel, sched, seccomp};

/// Returns false when the thread has ended. The lock is held from its first event on, but while the program runs.
pub(crate) extern "C" fn on_event(event: Event) -> bool {
    if !matches!(event, Event::Started) {
        kernel().lock.acquire();
    }
    let thread = task::thread();
    let interrupted = match event {
        Event::Started => None,
        Event::Called => call(&thread),
        Event::Trapped => trap(&thread, thread.frame.trap.get()),
    };
    if arch::take_tick() {
        sched::on_tick(&thread);
        // Only now, so that no other thread runs before this one has taken the signals.
        signal::timers::on_tick(&thread.process);
    }
    if (thread.signals.need_attention() || interrupted.is_some()) && !signal::deliver(&thread, interrupted) {
        return false;
    }
    code::leave_patched_site(&thread);
    // Its count is guarded by the lock.
    drop(thread);
    kernel().lock.release();
    true
}

#[inline]
fn call(thread: &Thread) -> Option<Interrupted> {
    let r = thread.frame.registers.get();
    let number = r.rax as u32;
    if let Some(result) = seccomp::refusal(thread, number) {
        thread.frame.set_result(result);
        return None;
    }
    let result = memory::serve_call(number, &[r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9], |arguments| {
        calls::dispatch(number, arguments, thread.process.sandbox.denies(number))
    });
    thread.frame.set_result(result.unwrap_or_else(Errno::to_register));
    match result {
        Err(error @ (Errno::RESTART | Errno::ALWAYS_RESTART | Errno::EINTR)) => Some(Interrupted { number, error }),
        _ => None,
    }
}

fn trap(thread: &Thread, trap: Trap) -> Option<Interrupted> {
    const PAGE_FAULT: u64 = 14;
    let rip = thread.frame.registers.get().rip;
    match trap.signal as u32 {
        SIGSYS => {
            code::count_trap(thread);
            return call(thread);
        }
        _ if trap.signal == TICK_SIGNAL => {}
        SIGSEGV if trap.number == PAGE_FAULT => {
            match thread.process.memory.resolve_fault(trap.address, Access::of_page_fault(trap.error)) {
                Ok(()) | Err(Fault::OutOfMemory) => {}
                Err(Fault::Unmapped) => signal::fault(SIGSEGV, SEGV_MAPERR as i32, trap.address),
                Err(Fault::Forbidden) => signal::fault(SIGSEGV, SEGV_ACCERR as i32, trap.address),
                Err(Fault::PastEndOfFile) => signal::fault(SIGBUS, BUS_ADRERR as i32, trap.address),
            }
        }
        signal if trap.number == PAGE_FAULT => signal::fault(signal, trap.code, trap.address),
        signal @ (SIGSEGV | SIGBUS) => signal::fault(signal, trap.code, 0),
        signal => signal::fault(signal, trap.code, rip),
    }
    None
}

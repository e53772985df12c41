//! The guest's trap handlers. They make no hypercall: with one core, a tick during one would overwrite the signal's frame.

use core::sync::atomic::Ordering::{Acquire, Relaxed};

use linux_raw_sys::general::{SIGBUS, SIGSEGV};
use solo5_abi::linux::TICK_SIGNAL;

use super::cpu::{Cpu, Handovers, PUBLIC, WAYS, cpu};
use super::{Event, Frame, SignalContext, Trap, core_number};
use crate::platform::USER_END;

/// An honest program is out of our code and the tender's within this many ticks, even if each instruction takes one.
const TICKS_OF_GRACE: u64 = 64;

unsafe extern "C" {
    fn libos_trapped(event: Event, cpu: *const Cpu, vector_state: u64) -> !;
    fn libos_resume(context: &SignalContext) -> !;
    fn libos_copy_fault();
}

enum Action {
    Resume,
    Decline,
    Enter,
}

fn decide(signal: i32, context: &mut SignalContext, from_program: bool) -> Action {
    let (cpu, rip) = (cpu(), context.registers.rip);
    let (dying, is_inside) = (cpu.dying.load(Relaxed), cpu.outside.load(Relaxed) == 0);
    if signal == TICK_SIGNAL {
        let missed = if PUBLIC.ticks[core_number()].swap(true, Relaxed) { cpu.ticks_missed.load(Relaxed) } else { 0 };
        cpu.ticks_missed.store(missed + u64::from(from_program), Relaxed);
        cpu.tick_was_inside.store(is_inside, Relaxed);
        let is_hiding = from_program && missed >= TICKS_OF_GRACE;
        return if rip >= USER_END && !is_hiding || dying { Action::Resume } else { Action::Enter };
    }
    let copy = super::copy_or_fault as *const () as u64..libos_copy_fault as *const () as u64;
    match signal.cast_unsigned() {
        0 => Action::Resume,
        _ if dying => Action::Decline,
        _ if !is_inside => Action::Enter,
        SIGSEGV | SIGBUS if copy.contains(&rip) && !from_program => {
            cpu.copy_fault.store(context.fault_address, Relaxed);
            context.registers.rip = copy.end;
            Action::Resume
        }
        _ => Action::Decline,
    }
}

/// Goes on in the library OS as the thread that was running the program. Returns if another has claimed this core.
fn enter(event: Event, signal: i32, code: i32, context: &SignalContext) {
    let cpu = cpu();
    if cpu.outside.swap(0, Acquire) == 0 {
        return;
    }
    // SAFETY: the program was running, so this is its thread's frame.
    let frame = unsafe { &*(cpu.frame.load(Relaxed) as *const Frame) };
    let is_leaving = context.registers.rsp.wrapping_sub(WAYS.handovers.load(Relaxed)) < size_of::<Handovers>() as u64;
    if let Event::Trapped = event {
        let (number, error, address) = (context.trap_number, context.error, context.fault_address);
        frame.trap.set(Trap { signal, code, number, error, address });
    }
    // One that was on its way out starts on that again, since its handover is about to be overwritten.
    if !(matches!(event, Event::Resumed) && is_leaving) {
        frame.registers.set(context.registers);
    }
    // SAFETY: the host saved this state, and nothing on the signal stack needs dropping.
    unsafe { libos_trapped(event, cpu, context.vector_state) }
}

/// For a process with one core.
///
/// # Safety
/// Only the tender calls it.
pub unsafe extern "C" fn on_trap(signal: i32, code: i32, context: &mut SignalContext, from_program: u32) -> bool {
    match decide(signal, context, from_program != 0) {
        Action::Resume => return true,
        Action::Enter => enter(Event::Trapped, signal, code, context),
        Action::Decline => {}
    }
    false
}

/// For a process with several. It returns only if the fault is the tender's to report.
///
/// # Safety
/// The tender has just handed this over.
pub unsafe fn on_trap_of_core(trap: *mut solo5_abi::cores::Trap) {
    // SAFETY: the caller's promise. The registers are the start of a context.
    let (signal, code, from_program, context) = unsafe {
        (
            (*trap).signal,
            (*trap).code,
            (*trap).from_program != 0,
            &mut *(&raw mut (*trap).registers).cast::<SignalContext>(),
        )
    };
    match decide(signal, context, from_program) {
        Action::Resume if from_program => enter(Event::Resumed, signal, code, context),
        // SAFETY: that code had our rights.
        Action::Resume => unsafe { libos_resume(context) },
        Action::Enter => enter(Event::Trapped, signal, code, context),
        Action::Decline => {}
    }
}

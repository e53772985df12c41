//! Decides what a signal means. Unless it interrupted the core, the guest may have forged its frame.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use linux_raw_sys::general::__NR_clock_gettime;
use solo5_abi::linux::TICK_SIGNAL;
use solo5_abi::nabla::Registers;
use tender_plan::SIGNAL_STACK_SIZE;
use tender_plan::signal::{FAULTS, Frame, SIGSYS, Signal};

use crate::defence::Defence;
use crate::gate::{self, label};
use crate::hypercall::{Refusal, read_clock};
use crate::{fatal, lease, memory, plan, rights, seal};

/// The guest's trap handler, or 0. It only ever runs with the guest's rights, so any address will do.
pub static HANDLER: AtomicU64 = AtomicU64::new(0);

/// What `gate.s` does after a signal.
#[repr(C)]
pub struct Next {
    /// The guest's handler, or 0 to resume.
    handler: u64,
    /// 1 if the library OS's program was running, and so gets only its own rights back after the handler.
    from_program: u64,
}

/// If the handler has `declined`, or there is none, it reports, and ends the running domain's call or else the guest.
///
/// # Safety
/// `place` lies in the signal stack, above this function's own stack.
pub unsafe extern "C" fn on_signal(place: *mut Frame, declined: u32) -> Next {
    // SAFETY: the caller's promise. A frame is all integers.
    let mut frame = unsafe { place.read_unaligned() };
    let outcome = if declined == 0 && is_plausible(&frame) { decide(&mut frame, place as u64) } else { None };
    let handler = outcome.unwrap_or_else(|| fatal::report(&frame));
    // SAFETY: as above.
    unsafe { (&raw mut (*place).registers).write_unaligned(frame.registers) };
    let from_program = handler != 0 && rights::current() == rights::PROGRAM;
    if from_program {
        rights::set(rights::LIBOS);
    }
    Next { handler, from_program: from_program.into() }
}

/// The handler may have more rights than the frame's forger, and loads the vector state with them.
fn is_plausible(Frame { signal, vector_state, .. }: &Frame) -> bool {
    const LEAST_VECTOR_STATE: u64 = 576;
    let is_on_stack = vector_state.wrapping_sub(plan::get().signal_stack) <= SIGNAL_STACK_SIZE - LEAST_VECTOR_STATE;
    is_on_stack && (FAULTS.contains(&signal.number) || signal.number == TICK_SIGNAL) || !Defence::FrameCheck.is_on()
}

fn decide(Frame { registers, signal, .. }: &mut Frame, place: u64) -> Option<u64> {
    let handler = HANDLER.load(Relaxed);
    let is_tick = signal.number == TICK_SIGNAL;
    let wants_lease = signal.is_the_leases() && plan::get().linux.leases != 0;
    if is_tick || wants_lease || gate::interrupted_core() {
        gate::make_resumable(registers);
    }
    if wants_lease {
        lease::on_signal();
        Some(0)
    } else if is_tick {
        lease::catch_up();
        // A handler need not return, and must not drop a fatal signal that way.
        Some(if gate::interrupted_core() || gate::is_taking_signal(registers.rip) { 0 } else { handler })
    } else if !signal.is_raised() {
        None
    } else if gate::interrupted_core() {
        (registers.rip == label!(peek_read)).then(|| registers.rip = label!(peek_done)).map(|()| 0)
    } else if may_serve_vdso(registers, place) && finish_vdso_call(signal, registers).is_ok() {
        Some(0)
    } else {
        // A handler can't know what a 32-bit call means.
        Some(handler).filter(|handler| *handler != 0 && (signal.number != SIGSYS || signal.is_64_bit_call()))
    }
}

/// The library OS knows which memory is its program's.
fn may_serve_vdso(registers: &Registers, frame: u64) -> bool {
    let aims_at_our_stack = (plan::get().signal_stack - 16..frame).contains(&registers.rsi);
    !aims_at_our_stack && rights::current() != rights::PROGRAM
}

/// The vDSO falls back on a system call where the host's clock can't be read from user space.
pub fn finish_vdso_call(signal: &Signal, registers: &mut Registers) -> Result<(), Refusal> {
    if !(seal::vdso().contains(&registers.rip) && signal.is_64_bit_call() && signal.call == __NR_clock_gettime) {
        return Err(Refusal::Invalid);
    }
    memory::store(registers.rsi, read_clock(registers.rdi)?)?;
    registers.rax = 0;
    Ok(())
}

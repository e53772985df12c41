//! Decides what a signal means in a process that has several cores. Here a frame is the host's own, and no guest code can
//! reach it. So it says whose rights were in force, which no word that all cores share could.

use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use solo5_abi::linux::TICK_SIGNAL;
use solo5_abi::nabla::Registers;
use tender_plan::signal::{Frame, SIGSYS};

use crate::cores::{self, SHARED};
use crate::defence::Defence;
use crate::gate::label;
use crate::hypercall::Outcome;
use crate::memory::{self, GuestRange};
use crate::syscall::index;
use crate::{fatal, lease, plan, rights, seal, trap};

/// Where in the saved vector state the key register lies.
static RIGHTS_OFFSET: AtomicU64 = AtomicU64::new(0);
/// The lease's signal has come while another was being taken.
pub static LEASE_WAS_MISSED: AtomicBool = AtomicBool::new(false);

pub fn prepare() {
    const XSAVE: u32 = 0xd;
    const PKRU: u32 = 9;
    if plan::get().keys != 0 {
        RIGHTS_OFFSET.store(core::arch::x86_64::__cpuid_count(XSAVE, PKRU).ebx.into(), Relaxed);
    }
}

/// The key register of the code that was interrupted. Without keys, its stack tells the core from the guest.
fn rights_of(frame: &Frame) -> u32 {
    if plan::get().keys != 0 {
        // SAFETY: the host has saved it there.
        unsafe { ((frame.vector_state + RIGHTS_OFFSET.load(Relaxed)) as *const u32).read() }
    } else if cores::number_at(frame.registers.rsp).is_some() || seal::core_stack().contains(&frame.registers.rsp) {
        0
    } else {
        rights::LIBOS
    }
}

/// Returns if the core was interrupted, and is to go on.
///
/// # Safety
/// The frame and its vector state are `length` bytes, above this function's own stack.
pub unsafe extern "C" fn on_signal(frame: &mut Frame, length: u64) {
    let (rights, signal) = (rights_of(frame), frame.signal);
    let (in_core, from_program) = (rights == 0, rights == rights::PROGRAM);
    let has_lease = plan::get().linux.leases != 0;
    if has_lease && LEASE_WAS_MISSED.load(Relaxed) && !lease::is_released() {
        lease::on_signal();
    }
    if !in_core && !from_program && rights != rights::LIBOS {
        report(*frame, false, true);
    } else if has_lease && signal.is_the_leases() {
        lease::on_signal();
        frame.signal.number = 0;
    } else if signal.number == TICK_SIGNAL {
        lease::catch_up();
    } else if in_core && signal.is_raised() && frame.registers.rip == label!(peek_read) {
        frame.registers.rip = label!(peek_done);
    } else if in_core || !signal.is_raised() || signal.number == SIGSYS && !signal.is_64_bit_call() {
        report(*frame, from_program, in_core);
    } else if !from_program && trap::finish_vdso_call(&signal, &mut frame.registers).is_ok() {
        frame.signal.number = 0;
    }
    if !in_core {
        // SAFETY: the caller's promise.
        unsafe { hand_over(frame, length, from_program) }
    }
}

/// Copies the frame to the trap stack, below what is in use there, and enters the library OS's handler.
///
/// # Safety
/// As [`on_signal`].
unsafe fn hand_over(frame: &mut Frame, length: u64, from_program: bool) -> ! {
    const RED_ZONE: u64 = 128;
    const HANDLERS_ROOM: u64 = 8 << 10;
    let stack = cores::trap_stack(cores::number());
    let depth = Some(frame.registers.rsp.wrapping_sub(stack.start)).filter(|it| *it < stack.length && !from_program);
    let offset = (depth.unwrap_or(stack.length).saturating_sub(RED_ZONE) & !63).saturating_sub(length);
    let (place, start) = (core::ptr::from_mut(frame), stack.start.wrapping_add(offset));
    let Some(copy) = GuestRange { start, length }.writable().ok().filter(|_| offset >= HANDLERS_ROOM) else {
        crate::syscall::exit(255)
    };
    // SAFETY: the caller's promise, and the copy is as long. The first word is only a return address.
    unsafe {
        (*place).vector_state = start + ((*place).vector_state - place as u64);
        place.cast::<u64>().write(from_program.into());
        copy.as_mut_ptr().copy_from(place.cast(), index(length));
    }
    cores::leave_for(SHARED.handler.load(Relaxed), start, start & !15)
}

/// For a frame that the library OS hands back.
pub fn decline(address: u64) -> Outcome {
    // SAFETY: both are all integers. The first word is `Trap::from_program`.
    let (frame, from_program) = unsafe { (memory::load(address)?, memory::load::<u64>(address)? != 0) };
    report(frame, from_program, false)
}

/// The reporter runs with the library OS's rights, so that no thread of the program can take it over. It comes back by
/// the stack that is kept for it, since this core's own may be claimed.
fn report(mut frame: Frame, from_program: bool, interrupted_core: bool) -> ! {
    // Every thread can read its input, and other registers than the program's may hold the secret or the token.
    if !from_program && plan::get().keys != 0 && Defence::ReportWipe.is_on() {
        let Registers { rip, rsp, .. } = frame.registers;
        frame.registers = Registers { rip, rsp, ..Registers::default() };
    }
    // SAFETY: it isn't null, and is only ever called with the library OS's rights.
    let gate = unsafe { core::mem::transmute::<u64, solo5_abi::nabla::Gate>(SHARED.gate.load(Relaxed).max(1)) };
    let input = fatal::describe(&frame, interrupted_core, gate);
    lease::catch_up();
    let stack = cores::trap_stack(cores::true_number());
    cores::leave_for(fatal::reporter(), input, stack.start.wrapping_add(stack.length))
}

//! Decides what a signal means. Unless it interrupted the core, the guest may have forged its frame.

use core::mem::offset_of;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use solo5_abi::linux::TICK_SIGNAL;
use solo5_abi::nabla::Registers;
use tender_plan::SIGNAL_STACK_SIZE;

use crate::defence::Defence;
use crate::gate::{self, label};
use crate::hypercall::{Refusal, read_clock};
use crate::{domain, host, lease, memory, plan, report, rights, seal};

pub const SIGILL: i32 = 4;
pub const SIGTRAP: i32 = 5;
pub const SIGBUS: i32 = 7;
pub const SIGFPE: i32 = 8;
pub const SIGSEGV: i32 = 11;
pub const SIGSYS: i32 = 31;
pub const FAULTS: [i32; 6] = [SIGILL, SIGTRAP, SIGBUS, SIGFPE, SIGSEGV, SIGSYS];

/// The guest's trap handler, or 0. It only ever runs with the guest's rights, so any address will do.
pub static HANDLER: AtomicU64 = AtomicU64::new(0);

/// Linux's `struct rt_sigframe`, as far as we read it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Frame {
    return_address: u64,
    /// The start of the `ucontext`.
    context: [u64; 5],
    pub registers: Registers,
    selectors: u64,
    /// The processor's error code for a page fault.
    pub error: u64,
    exception: [u64; 3],
    vector_state: u64,
    rest: [u64; 9],
    pub signal: Signal,
}

const _: () = assert!(offset_of!(Frame, registers) == 48 && offset_of!(Frame, signal) == 312);

/// The start of Linux's `siginfo_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Signal {
    pub number: i32,
    errno: u32,
    /// Above 0 if the kernel raised it.
    pub code: i32,
    pub address: u64,
    /// This and the next are set for SIGSYS.
    pub call: u32,
    architecture: u32,
}

impl Signal {
    /// Whether the running code caused it. Any other, such as the lease's, is for the whole guest and not a domain.
    pub fn is_raised(&self) -> bool {
        self.code > 0
    }

    pub fn is_the_leases(&self) -> bool {
        const SI_SIGIO: i32 = -5;
        (self.number, self.code) == (SIGBUS, SI_SIGIO)
    }

    pub fn is_64_bit_call(&self) -> bool {
        const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
        self.number == SIGSYS && self.architecture == AUDIT_ARCH_X86_64
    }
}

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
    let Some(handler) = outcome else {
        report::print(&frame);
        if frame.signal.is_raised() {
            domain::fail_call();
        }
        die(&frame)
    };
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
    let wants_lease = signal.is_the_leases() && plan::get().linux.has_lease != 0;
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
    } else if finish_vdso_call(signal, registers, place).is_ok() {
        Some(0)
    } else {
        // A handler can't know what a 32-bit call means.
        Some(handler).filter(|handler| *handler != 0 && (signal.number != SIGSYS || signal.is_64_bit_call()))
    }
}

/// The vDSO falls back on a system call where the host's clock can't be read from user space.
fn finish_vdso_call(signal: &Signal, registers: &mut Registers, frame: u64) -> Result<(), Refusal> {
    const CLOCK_GETTIME: u32 = 228;
    let is_ours = seal::vdso().contains(&registers.rip) && signal.is_64_bit_call() && signal.call == CLOCK_GETTIME;
    let aims_at_our_stack = (plan::get().signal_stack - 16..frame).contains(&registers.rsi);
    // The library OS knows which memory is its program's.
    if !is_ours || aims_at_our_stack || rights::current() == rights::PROGRAM {
        return Err(Refusal::Invalid);
    }
    memory::store(registers.rsi, read_clock(registers.rdi)?)?;
    registers.rax = 0;
    Ok(())
}

/// Dies by the signal, leaving a frame from which a debugger finds the guest's registers in the core dump.
fn die(frame: &Frame) -> ! {
    let plan = plan::get();
    if plan.fault_status != 0 {
        host::exit(plan.fault_status);
    }
    // Above the red zone, and too low for another frame.
    let (base, copy) = (plan.signal_stack, plan.signal_stack + 512);
    _ = memory::store(copy, *frame);
    _ = memory::store(base, gate::__restore_rt);
    let context = copy + offset_of!(Frame, context) as u64;
    // SAFETY: neither returns.
    unsafe {
        if frame.signal.number == SIGSYS { gate::die_by_sigsys(context) } else { gate::die_by_segv(context, base) }
    }
}

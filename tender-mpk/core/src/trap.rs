//! Decides what a signal means. Its frame lies in memory that the guest can write, so nothing in it is trusted.

use core::mem::offset_of;

use solo5_abi::nabla::Registers;

use crate::gate::{self, CONTEXT_REGISTERS};
use crate::hypercall::{Refusal, read_clock};
use crate::state::State;
use crate::{host, memory, plan, report};

pub const SIGILL: u32 = 4;
pub const SIGTRAP: u32 = 5;
pub const SIGBUS: u32 = 7;
pub const SIGFPE: u32 = 8;
pub const SIGSEGV: u32 = 11;
pub const SIGSYS: u32 = 31;
pub const SIGNALS: [u32; 6] = [SIGILL, SIGTRAP, SIGBUS, SIGFPE, SIGSEGV, SIGSYS];

/// The start of Linux's `siginfo_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Signal {
    pub number: u32,
    errno: u32,
    /// Above 0 if the kernel raised it.
    pub code: i32,
    pub address: u64,
    /// This and the next are set for SIGSYS.
    pub call: u32,
    architecture: u32,
}

impl Signal {
    pub fn is_64_bit_call(&self) -> bool {
        const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
        self.number == SIGSYS && self.architecture == AUDIT_ARCH_X86_64
    }
}

/// The start of Linux's `struct sigcontext`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Context {
    pub registers: Registers,
    selectors: u64,
    /// The processor's error code for a page fault.
    pub error: u64,
}

/// Returns the guest's handler, or 0 to resume the guest. If the handler has `declined`, or there is none, it reports.
pub fn serve(state: &State, signal: u64, frame: u64, declined: bool) -> u64 {
    let saved = frame.wrapping_add(CONTEXT_REGISTERS);
    // SAFETY: both are all integers.
    let (signal, mut context): (Signal, Context) =
        unsafe { (memory::load(signal).unwrap_or_default(), memory::load(saved).unwrap_or_default()) };

    if gate::interrupted_core() {
        // It may hold the secret.
        context.registers.r8 = 0;
    } else if signal.code > 0 && !declined {
        // A handler can't resume the guest in 32-bit mode, nor know what a 32-bit call means.
        let foreign_call = signal.number == SIGSYS && !signal.is_64_bit_call();
        if finish_vdso_call(state, &signal, &context.registers, saved).is_ok() {
            return 0;
        } else if state.trap_handler != 0 && !foreign_call {
            return state.trap_handler;
        }
    }
    report::print(state, &signal, &context);
    die(&signal, context)
}

/// The vDSO falls back on a system call where the host's clock can't be read from user space.
fn finish_vdso_call(state: &State, signal: &Signal, registers: &Registers, saved: u64) -> Result<(), Refusal> {
    const CLOCK_GETTIME: u32 = 228;
    let in_vdso = registers.rip.wrapping_sub(state.vdso) < plan::get().vdso_size;
    if !(in_vdso && signal.is_64_bit_call() && signal.call == CLOCK_GETTIME) {
        return Err(Refusal::Invalid);
    }
    memory::store(registers.rsi, read_clock(registers.rdi)?)?;
    memory::store(saved.wrapping_add(offset_of!(Registers, rax) as u64), 0u64)
}

/// Dies by the signal, leaving a frame from which a debugger finds the guest's registers in the core dump.
fn die(signal: &Signal, context: Context) -> ! {
    let plan = plan::get();
    if plan.fault_status != 0 {
        host::exit(plan.fault_status);
    }
    // Above the red zone, and too low for a signal frame.
    let frame = plan.signal_stack + 512;
    _ = memory::store(frame + CONTEXT_REGISTERS, context);
    _ = memory::store(plan.signal_stack, gate::__restore_rt);
    // SAFETY: neither returns.
    unsafe {
        if signal.number == SIGSYS { gate::die_by_sigsys(frame) } else { gate::die_by_segv(frame, plan.signal_stack) }
    }
}

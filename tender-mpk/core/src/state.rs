//! What the core remembers between hypercalls, apart from its disks.

use tender_plan::Plan;

use crate::chacha::Generator;
use crate::seal::Process;

pub struct State {
    pub entropy: Generator,
    /// 0 while the guest has none.
    pub trap_handler: u64,
    pub vdso: u64,
    /// The top of the core's stack.
    pub stack_end: u64,
}

static mut STATE: State = State { entropy: Generator::new([0; 8]), trap_handler: 0, vdso: 0, stack_end: 0 };

pub fn initialise(plan: &Plan, process: &Process) {
    let entropy = Generator::new(plan.seed);
    // SAFETY: no hypercall has run yet.
    unsafe { STATE = State { entropy, trap_handler: 0, vdso: process.vdso, stack_end: process.stack_end } };
}

/// # Safety
/// Only the dispatcher may call it, once for each entry through the gate. An entry that interrupts another never
/// returns to it.
pub unsafe fn get() -> &'static mut State {
    let state = &raw mut STATE;
    // SAFETY: the caller's promise, and the process has one thread.
    unsafe { &mut *state }
}

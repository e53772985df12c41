//! The Rust side of `gate.s`.

use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use solo5_abi::nabla::BootInfo;
use tender_plan::Plan;

use crate::seal::Process;

/// The key register with key 0 open and all others closed.
const GUEST_RIGHTS: u32 = 0x5555_5554;
/// The hypercall by which a signal enters. The guest may make it too, and gains nothing.
pub const TRAP_CALL: u64 = 0x7fff_ffff;
/// Where the registers start in Linux's `ucontext`.
pub const CONTEXT_REGISTERS: u64 = 40;

/// How many times the gate has been entered and not left. It lies under the tender's key, so it can't be forged.
static DEPTH: AtomicU32 = AtomicU32::new(1);
static CORE_STACK: AtomicU64 = AtomicU64::new(0);
/// The filter refuses a call without this in `r8`, which none of the allowed calls reads.
pub static SECRET: AtomicU64 = AtomicU64::new(0);

core::arch::global_asm!(
    include_str!("gate.s"),
    core_stack = sym CORE_STACK,
    depth = sym DEPTH,
    dispatch = sym crate::hypercall::dispatch,
    guest_rights = const GUEST_RIGHTS,
    main = sym crate::main,
    registers = const CONTEXT_REGISTERS,
    secret = sym SECRET,
    trap_call = const TRAP_CALL,
);

unsafe extern "C" {
    pub fn host_call(a: u64, b: u64, c: u64, d: u64, number: u64) -> i64;
    pub fn die_by_segv(context: u64, signal_stack: u64) -> !;
    pub fn die_by_sigsys(context: u64) -> !;
    fn enter(boot_info: u64, entry: u64, stack_top: u64, leave: u64) -> !;
    pub safe static __restore_rt: [u8; 9];
    pub safe static after_host_call: u8;
    safe static gate_keyed: u8;
    safe static gate_plain: u8;
    safe static leave_keyed: u8;
    safe static leave_plain: u8;
    safe static signal_keyed: u8;
    safe static signal_plain: u8;
}

/// `wrpkru` is an illegal instruction on a host without keys, so each routine comes in two forms.
fn choose(plan: &Plan, keyed: *const u8, plain: *const u8) -> u64 {
    (if plan.keys != 0 { keyed } else { plain }) as u64
}

pub fn signal_handler(plan: &Plan) -> u64 {
    choose(plan, &raw const signal_keyed, &raw const signal_plain)
}

/// Whether the signal being served arrived while the core ran.
pub fn interrupted_core() -> bool {
    DEPTH.load(Relaxed) > 1
}

pub fn enter_guest(plan: &Plan, process: &Process) -> ! {
    // SAFETY: the steps have mapped the boot information, and no guest runs yet.
    let boot = unsafe { &mut *(plan.boot_info as *mut BootInfo) };
    boot.gate = choose(plan, &raw const gate_keyed, &raw const gate_plain);
    if process.vdso != 0 && plan.vdso_clock != 0 {
        boot.clock_gettime = process.vdso + plan.vdso_clock;
    }
    let leave = choose(plan, &raw const leave_keyed, &raw const leave_plain);
    // SAFETY: the steps have mapped the guest and its stack, and the process is sealed.
    unsafe { enter(plan.boot_info, plan.entry, plan.stack_top, leave) }
}

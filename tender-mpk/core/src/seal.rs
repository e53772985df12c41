//! From the exec to the filter: the system calls that are never made again.

use core::arch::asm;
use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use linux_raw_sys::auxvec::{AT_EXECFN, AT_RANDOM, AT_SYSINFO_EHDR};
use linux_raw_sys::general::{
    __NR_clone, __NR_mmap, __NR_pkey_mprotect, __NR_rt_sigaction, __NR_seccomp, __NR_sigaltstack, PROT_GROWSDOWN,
    PROT_READ, PROT_WRITE, SA_NODEFER, SA_ONSTACK, SA_RESTORER, SA_SIGINFO,
};
use solo5_abi::linux::{ARENA_REACH, TICK_SIGNAL};
use tender_plan::signal::FAULTS;
use tender_plan::{ANY_RESULT, PROLOGUE_LENGTH, Plan, RIGHTS_KEY, SIGNAL_STACK_SIZE, Span, Step, TENDER_KEY};

use crate::defence::Defence;
use crate::gate::label;
use crate::{fatal, gate, plan, rights, syscall};

const PAGE: u64 = 4096;

unsafe extern "C" {
    safe static __ehdr_start: u8;
    safe static __relocated_start: u8;
    safe static __data_start: u8;
    safe static __data_end: u8;
}

pub fn core_code() -> Range<u64> {
    &raw const __ehdr_start as u64..&raw const __data_start as u64
}

pub fn core_data() -> Range<u64> {
    &raw const __data_start as u64..&raw const __data_end as u64
}

static VDSO: AtomicU64 = AtomicU64::new(0);
static STACK_END: AtomicU64 = AtomicU64::new(0);

pub fn vdso() -> Range<u64> {
    VDSO.load(Relaxed)..VDSO.load(Relaxed) + plan::get().vdso_size
}

/// More than the core ever uses, with the command line.
pub fn core_stack() -> Range<u64> {
    STACK_END.load(Relaxed).saturating_sub(8 << 20)..STACK_END.load(Relaxed)
}

/// Notes where the stack and the vDSO lie, and returns random bits for the filter's secret.
///
/// # Safety
/// `stack` points at the argument count, as it does at `_start`.
pub unsafe fn read_auxiliary_vector(stack: *const u64) -> u64 {
    let mut secret = 0;
    // SAFETY: the arguments, the environment and the auxiliary vector follow, each ending with a zero.
    unsafe {
        let mut at = stack.add(syscall::index(*stack) + 2);
        while *at != 0 {
            at = at.add(1);
        }
        at = at.add(1);
        while let (kind @ 1.., value) = (*at.cast::<u32>(), *at.add(1)) {
            match kind {
                AT_RANDOM => secret = (value as *const u64).read_unaligned(),
                // The program's name is the last string, and the loader's is short.
                AT_EXECFN => STACK_END.store(value.next_multiple_of(PAGE), Relaxed),
                AT_SYSINFO_EHDR => VDSO.store(value, Relaxed),
                _ => {}
            }
            at = at.add(2);
        }
    }
    secret
}

/// The loader sees to it, but can't see what Linux has done.
pub fn check_layout(plan: &Plan) {
    let is_low = |part: &Range<u64>| !part.is_empty() && (1..ARENA_REACH).contains(&part.start);
    if plan.linux.enabled != 0 && [core_code(), core_stack(), vdso()].iter().any(is_low) {
        fatal::refuse_start(
            "the host has put the tender among a Linux program's addresses; set vm.legacy_va_layout to 0",
        );
    }
}

/// # Safety
/// The call must leave alone all memory that the core uses.
unsafe fn make(call: u64, [a, b, c, d, e, f]: [u64; 6], wanted: u64, failure: &[u8]) -> u64 {
    let result: u64;
    // SAFETY: the caller's promise.
    unsafe {
        asm!("syscall", inout("rax") call => result, in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d,
             in("r8") e, in("r9") f, out("rcx") _, out("r11") _, options(nostack));
    }
    match result.wrapping_neg() {
        errno @ 1..PAGE => fatal::give_up([failure, b" (os error", b" "], errno, b")", 1),
        _ if result != wanted && wanted != ANY_RESULT => fatal::give_up([failure, b"", b""], 0, b"", 1),
        _ => result,
    }
}

/// # Safety
/// As [`make`].
unsafe fn require(call: u32, [a, b, c, d]: [u64; 4], failure: &str) {
    // SAFETY: the caller's promise.
    unsafe { make(call.into(), [a, b, c, d, 0, 0], 0, failure.as_bytes()) };
}

pub fn follow(steps: Span<Step>) {
    for step in plan::array(steps) {
        // SAFETY: the loader is trusted, and its mappings replace none.
        let result = unsafe { make(step.call, step.arguments, step.result, plan::array(step.failure)) };
        if step.call == u64::from(__NR_clone) && result == 0 {
            // Its last step is an exec.
            follow(plan::get().fork.init_steps);
        }
    }
}

/// The steps then map the signal stack, set the signal mask and start the ticks.
pub fn own_signals(plan: &Plan) {
    const WHY: &str = "can't install the fault handlers";
    // Without SA_ONSTACK, a guest that aims its stack pointer at the core has the kernel write a frame there.
    // SA_NODEFER and the empty mask spare us `rt_sigreturn`.
    let flags = SA_SIGINFO | SA_RESTORER | SA_NODEFER | if Defence::SignalStack.is_on() { SA_ONSTACK } else { 0 };
    let stack = [plan.signal_stack, 0, SIGNAL_STACK_SIZE];
    let action = [gate::expect_signals(plan), flags.into(), &raw const gate::__restore_rt as u64, 0];
    // SAFETY: the kernel only reads what these point to.
    unsafe {
        require(__NR_sigaltstack, [stack.as_ptr() as u64, 0, 0, 0], WHY);
        for signal in FAULTS.into_iter().chain((plan.linux.enabled != 0).then_some(TICK_SIGNAL)) {
            require(__NR_rt_sigaction, [signal.unsigned_abs().into(), action.as_ptr() as u64, 0, 8], WHY);
        }
    }
}

/// Puts the core's data and stack under its key, as the steps have the rings. Its relocated constants stay readable.
pub fn hide(plan: &Plan) {
    let put = |pages: Range<u64>, rights: u32, key| {
        let arguments = [pages.start, pages.end - pages.start, rights.into(), key];
        // SAFETY: the key is open until the guest starts, and whenever the core runs.
        unsafe { require(__NR_pkey_mprotect, arguments, "can't put the tender under its protection key") }
    };
    if plan.keys != 0 {
        put(&raw const __relocated_start as u64..core_data().start, PROT_READ, 0);
        put(core_data(), PROT_READ | PROT_WRITE, TENDER_KEY);
        put(rights::pages(plan.linux.enabled != 0), PROT_READ | PROT_WRITE, RIGHTS_KEY);
        if plan.cores.count != 0 && Defence::StacksKey.is_on() {
            put(plan.cores.stacks..plan.cores.stacks + plan.cores.stacks_length(), PROT_READ | PROT_WRITE, TENDER_KEY);
        }
        put(core_stack().end - PAGE..core_stack().end, PROT_READ | PROT_WRITE | PROT_GROWSDOWN, TENDER_KEY);
    }
}

/// Only the core knows its own addresses and its secret, so these instructions go before the loader's program.
fn prologue(secret: u64) -> [u64; PROLOGUE_LENGTH] {
    const NUMBER: u64 = 0;
    const ADDRESS: u64 = 8;
    const RDX: u64 = 16 + 2 * 8;
    const R8: u64 = 16 + 4 * 8;
    let load = |offset: u64| 0x20 | offset << 32;
    // A jump says how many instructions it skips.
    let compare = |value: u64, if_equal: u64, if_not: u64| 0x15 | if_equal << 16 | if_not << 24 | value << 32;
    let skip = |count: u64| 0x05 | count << 32;
    let answer = |action: u64| 0x06 | action << 32;
    let (ours, fatal) = (label!(after_host_call), &raw const gate::__restore_rt as u64);
    [
        load(ADDRESS + 4),
        compare(ours >> 32, 0, 12),
        load(ADDRESS),
        compare(fatal, 11, 0),
        compare(label!(after_asking), 1, 0),
        compare(ours, if Defence::Secret.is_on() { 0 } else { 10 }, 8),
        load(R8 + 4),
        compare(secret >> 32, 0, 6),
        load(NUMBER),
        compare(__NR_mmap.into(), 0, 2),
        load(RDX + 4),
        skip(1),
        load(R8),
        compare(secret, 2, 0),
        answer(0x0003_0000), // SECCOMP_RET_TRAP
        answer(0x8000_0000), // SECCOMP_RET_KILL_PROCESS
    ]
}

pub fn install_filter(plan: &Plan, secret: u64) {
    const SECCOMP_SET_MODE_FILTER: u64 = 1;
    gate::keep_secret(secret);
    if !Defence::Filter.is_on() {
        return;
    }
    let instructions = plan::locate(plan.filter);
    let program = [plan.filter.count.into(), instructions as u64];
    // SAFETY: the loader left room for the prologue, and the kernel only reads the program.
    unsafe {
        instructions.cast::<[u64; PROLOGUE_LENGTH]>().write(prologue(secret));
        let arguments = [SECCOMP_SET_MODE_FILTER, 0, program.as_ptr() as u64, 0];
        require(__NR_seccomp, arguments, "the kernel refused the system call filter; see `solo5-nabla doctor`");
    }
}

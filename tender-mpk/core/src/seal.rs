//! From the exec to the filter: the system calls that are never made again.

use core::arch::asm;
use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use solo5_abi::linux::{ARENA_REACH, TICK_NANOSECONDS, TICK_SIGNAL};
use tender_plan::{PROLOGUE_LENGTH, Plan, RIGHTS_KEY, SIGNAL_STACK_SIZE, Step, TENDER_KEY};

use crate::defence::Defence;
use crate::gate::label;
use crate::text::Text;
use crate::{gate, host, plan, rights, trap};

const PAGE: u64 = 4096;

unsafe extern "C" {
    safe static __ehdr_start: u8;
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

/// What the kernel tells a new program.
pub struct Process {
    pub vdso: u64,
    pub stack_end: u64,
    pub secret: u64,
}

impl Process {
    /// # Safety
    /// `stack` points at the argument count, as it does at `_start`.
    pub unsafe fn read(stack: *const u64) -> Self {
        const AT_RANDOM: u64 = 25;
        const AT_EXECFN: u64 = 31;
        const AT_SYSINFO_EHDR: u64 = 33;
        let mut process = Self { vdso: 0, stack_end: 0, secret: 0 };
        // SAFETY: the arguments, the environment and the auxiliary vector follow, each ending with a zero.
        unsafe {
            let mut at = stack.add(host::index(*stack) + 2);
            while *at != 0 {
                at = at.add(1);
            }
            at = at.add(1);
            while *at != 0 {
                match (*at, *at.add(1)) {
                    (AT_RANDOM, bytes) => process.secret = (bytes as *const u64).read_unaligned(),
                    // The program's name is the last string, and the loader's is short.
                    (AT_EXECFN, name) => process.stack_end = name.next_multiple_of(PAGE),
                    (AT_SYSINFO_EHDR, vdso) => process.vdso = vdso,
                    _ => {}
                }
                at = at.add(2);
            }
        }
        process
    }

    pub fn remember(&self) {
        VDSO.store(self.vdso, Relaxed);
        STACK_END.store(self.stack_end, Relaxed);
    }
}

pub fn give_up(why: &str, errno: Option<u64>) -> ! {
    let mut text = Text::new();
    text.add("solo5-nabla: ").add(why);
    if let Some(errno) = errno {
        text.add(" (os error ").decimal(errno).add(")");
    }
    text.add("\n").print();
    host::exit(1)
}

/// # Safety
/// The call must leave alone all memory that the core uses.
unsafe fn make(step: &Step, why: &str) {
    let [a, b, c, d, e, f] = step.arguments;
    let result: u64;
    // SAFETY: the caller's promise.
    unsafe {
        asm!("syscall", inout("rax") step.call => result, in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d,
             in("r8") e, in("r9") f, out("rcx") _, out("r11") _, options(nostack));
    }
    if result != step.result {
        give_up(why, Some(result.wrapping_neg()).filter(|errno| *errno < PAGE));
    }
}

/// # Safety
/// As [`make`].
unsafe fn require(call: u64, [a, b, c, d]: [u64; 4], why: &str) {
    // SAFETY: the caller's promise.
    unsafe { make(&Step { call, arguments: [a, b, c, d, 0, 0], result: 0 }, why) }
}

pub fn follow_steps(plan: &Plan) {
    const PR_SET_NAME: u64 = 15;
    let ours = [core_code().start, core_stack().start, vdso().start];
    if plan.linux.enabled != 0 && ours.iter().any(|address| (1..ARENA_REACH).contains(address)) {
        give_up("the host has put the tender among a Linux program's addresses; set vm.legacy_va_layout to 0", None);
    }
    // SAFETY: the kernel reads the name. The loader is trusted, and its mappings replace none.
    unsafe {
        require(157, [PR_SET_NAME, c"solo5-nabla".as_ptr() as u64, 0, 0], "can't name the process");
        for step in plan::array(plan.steps) {
            make(step, "can't set up the guest's memory; try a smaller --mem, or raise the limit of `ulimit -v`");
        }
    }
}

pub fn own_signals(plan: &Plan) {
    const WHY: &str = "can't install the fault handlers";
    const SIG_SETMASK: u64 = 2;
    const ITIMER_VIRTUAL: u64 = 1;
    // SA_SIGINFO, SA_RESTORER, SA_ONSTACK and SA_NODEFER. Without SA_ONSTACK, a guest that aims its stack pointer at
    // the core has the kernel write a frame there. SA_NODEFER and the empty mask spare us `rt_sigreturn`.
    let flags = 0x4 | 0x0400_0000 | if Defence::SignalStack.is_on() { 0x0800_0000 } else { 0 } | 0x4000_0000;
    let stack = [plan.signal_stack, 0, SIGNAL_STACK_SIZE];
    let action = [gate::expect_signals(plan), flags, &raw const gate::__restore_rt as u64, 0];
    let ticks = plan.linux.enabled != 0;
    let timer = [0, TICK_NANOSECONDS / 1000, 0, TICK_NANOSECONDS / 1000];
    // SAFETY: the kernel only reads what these point to.
    unsafe {
        require(131, [stack.as_ptr() as u64, 0, 0, 0], WHY);
        for signal in trap::FAULTS.into_iter().chain(ticks.then_some(TICK_SIGNAL)) {
            require(13, [signal.unsigned_abs().into(), action.as_ptr() as u64, 0, 8], WHY);
        }
        require(14, [SIG_SETMASK, &raw const plan.linux.blocked_signals as u64, 0, 8], WHY);
        if ticks {
            require(38, [ITIMER_VIRTUAL, timer.as_ptr() as u64, 0, 0], "can't start the timer");
        }
    }
}

/// Puts the core's data and stack under its key. The steps have done so for the rings.
pub fn hide(plan: &Plan, process: &Process) {
    const WHY: &str = "can't put the tender under its protection key";
    const READ_WRITE: u64 = 3;
    const PROT_GROWSDOWN: u64 = 0x0100_0000;
    if plan.keys != 0 {
        let (data, open) = (core_data(), rights::pages(plan.linux.enabled != 0));
        // SAFETY: the key is open until the guest starts, and whenever the core runs.
        unsafe {
            require(329, [data.start, data.end - data.start, READ_WRITE, TENDER_KEY], WHY);
            require(329, [open.start, open.end - open.start, READ_WRITE, RIGHTS_KEY], WHY);
            require(329, [process.stack_end - PAGE, PAGE, READ_WRITE | PROT_GROWSDOWN, TENDER_KEY], WHY);
        }
    }
}

/// libseccomp can't test where a call comes from, so these instructions go before its program.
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
        compare(ours >> 32, 0, 11),
        load(ADDRESS),
        compare(fatal, 10, 0),
        compare(ours, if Defence::Secret.is_on() { 0 } else { 10 }, 8),
        load(R8 + 4),
        compare(secret >> 32, 0, 6),
        load(NUMBER),
        compare(host::MMAP, 0, 2),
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
        require(317, arguments, "the kernel refused the system call filter; see `solo5-nabla doctor`");
    }
}

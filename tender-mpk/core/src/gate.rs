//! The Rust side of `gate.s`.

use core::mem::offset_of;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

use solo5_abi::cores::Cores;
use solo5_abi::domain::Domain;
use solo5_abi::linux::{LinuxInfo, Wall};
use solo5_abi::nabla::{BootInfo, Gate, Registers, status};
use tender_plan::signal::Frame;
use tender_plan::{Plan, SIGNAL_STACK_SIZE};

use crate::cores::{self, Shared};
use crate::defence::Defence;
use crate::hypercall::CALLS;
use crate::rights::{self, OPEN, OpenPages, RightsPage};
use crate::{cores_trap, plan, seal};

/// How many times the core has been entered and not left. It lies under the tender's key, so it can't be forged.
static DEPTH: AtomicU32 = AtomicU32::new(1);
static CORE_STACK: AtomicU64 = AtomicU64::new(0);
/// Whether the gate may use `vzeroall`. The library OS and the shims rely on it to keep the registers' upper halves.
static CLEARS_AT_ONCE: AtomicBool = AtomicBool::new(false);
/// The lowest address of a signal frame, and how far above that the highest is.
static FRAMES: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
/// What the filter demands in argument bits that the kernel ignores: whole, then its lower and its upper half, each in
/// the upper half of a word.
static SECRET: [AtomicU64; 3] = [const { AtomicU64::new(0) }; 3];

core::arch::global_asm!(
    include_str!("gate.s"),
    include_str!("libos_gate.s"),
    include_str!("domain_gate.s"),
    include_str!("cores_gate.s"),
    // Link-time optimisation assembles these files and others as one.
    ".purgem function",
    all_state = const 0xfff9_fdff_u32,
    call_count = const size_of_val(&CALLS) / 8,
    calls = sym CALLS,
    clears_at_once = sym CLEARS_AT_ONCE,
    core_stack = sym CORE_STACK,
    depth = sym DEPTH,
    frames = sym FRAMES,
    handover = const offset_of!(OpenPages, handover),
    invalid = const status::INVALID,
    libos_entry = const offset_of!(RightsPage, libos_entry),
    libos_rights = const rights::LIBOS,
    main = sym crate::main,
    main_rights = const crate::domain::MAIN_RIGHTS,
    on_signal = sym crate::trap::on_signal,
    mmap = const linux_raw_sys::general::__NR_mmap,
    open = sym OPEN,
    program_rights = const rights::PROGRAM,
    registers = const offset_of!(Frame, registers),
    secret = sym SECRET,
    sigreturn = const linux_raw_sys::general::__NR_rt_sigreturn,
    signal = const offset_of!(Frame, signal),
    signal_stack_size = const SIGNAL_STACK_SIZE,
    stack_top = const offset_of!(Domain, stack_top),
    thread_pointer = const offset_of!(Domain, thread_pointer),
    begin_core = sym cores::begin,
    call_stack_top = const cores::CALL_STACK_TOP,
    core_bits = const size_of::<cores::Core>().ilog2(),
    cores = sym cores::CORES,
    cores_entry = const offset_of!(RightsPage, cores_entry),
    eperm = const linux_raw_sys::errno::EPERM,
    frame_size = const offset_of!(Shared, frame_size),
    lease_was_missed = sym cores_trap::LEASE_WAS_MISSED,
    least_room = const 24 << 10,
    on_cores_signal = sym cores_trap::on_signal,
    shared = sym cores::SHARED,
    sigaltstack = const linux_raw_sys::general::__NR_sigaltstack,
    sigbus = const tender_plan::signal::SIGBUS,
    signal_stack_top = const cores::SIGNAL_STACK_TOP,
    stacks = const offset_of!(Shared, stacks),
    stacks_bits = const tender_plan::CORE_STACKS_SIZE.ilog2(),
    stacks_length = const offset_of!(Shared, stacks_length),
    token = const offset_of!(Shared, token),
    token_place = const offset_of!(RightsPage, token_place),
    work_stack_top = const cores::WORK_STACK_TOP,
    weakened = const cfg!(weakened) as u8,
    caller_token = const Defence::CallerToken as u8,
    closing_token = const Defence::ClosingToken as u8,
    fresh_frame = const Defence::FreshFrame as u8,
    own_frame = const Defence::OwnFrame as u8,
    stack_claim = const Defence::StackClaim as u8,
    clear_registers = const Defence::ClearRegisters as u8,
    closing_check = const Defence::ClosingCheck as u8,
    declared_entries = const Defence::DeclaredEntries as u8,
    frame_bounds = const Defence::FrameBounds as u8,
    frame_keys_ignored = const Defence::FrameKeysIgnored as u8,
    frame_wipe = const Defence::FrameWipe as u8,
    libos_entry_check = const Defence::LibosEntryCheck as u8,
    libos_exit_check = const Defence::LibosExitCheck as u8,
    own_stack = const Defence::OwnStack as u8,
    program_barred = const Defence::ProgramBarred as u8,
    reset_state = const Defence::ResetState as u8,
    restore_check = const Defence::RestoreCheck as u8,
    tender_key_check = const Defence::TenderKeyCheck as u8,
);

unsafe extern "C" {
    pub fn host_call(call: &[u64; 7]) -> i64;
    pub safe fn peek(address: u64) -> u16;
    pub fn die_by_segv(context: u64, signal_stack: u64) -> !;
    pub fn die_by_sigsys(context: u64) -> !;
    pub fn enter(argument: u64, entry: u64, stack_top: u64, leave: u64) -> !;
    pub safe static __restore_rt: [u8; 9];
}

/// The address of a label in `gate.s`.
macro_rules! label {
    ($name:ident) => {{
        unsafe extern "C" {
            safe static $name: u8;
        }
        &raw const $name as u64
    }};
}
pub(crate) use label;

/// `wrpkru` is an illegal instruction on a host without keys, so each entry comes in two forms.
pub fn choose(keyed: u64, plain: u64) -> u64 {
    if plan::get().keys != 0 { keyed } else { plain }
}

pub fn keep_secret(secret: u64) {
    SECRET.iter().zip([secret, secret << 32, secret >> 32 << 32]).for_each(|(place, part)| place.store(part, Relaxed));
}

/// Returns the handler for every signal.
pub fn expect_signals(plan: &Plan) -> u64 {
    /// The core runs below the frame.
    const ROOM: u64 = 8 << 10;
    FRAMES[0].store(plan.signal_stack + ROOM, Relaxed);
    FRAMES[1].store(SIGNAL_STACK_SIZE - ROOM - size_of::<Frame>() as u64, Relaxed);
    choose(label!(signal_keyed), label!(signal_plain))
}

/// From here on, the ordinary gate faults, and no frame on the ordinary signal stack is taken.
pub fn close_for_one_core() {
    FRAMES.iter().chain([&CORE_STACK]).for_each(|word| word.store(0, Relaxed));
}

/// Whether the signal being served arrived while the core ran.
pub fn interrupted_core() -> bool {
    DEPTH.load(Relaxed) > 1
}

/// Whether this instruction comes before the core has seen the signal that it was entered for.
pub fn is_taking_signal(rip: u64) -> bool {
    (label!(signal_keyed)..label!(signal_opened)).contains(&rip)
}

/// Takes the secret out of a signal frame, which the guest can read, and steps back to where it is safe to resume.
pub fn make_resumable(registers: &mut Registers) {
    const WRPKRU_LENGTH: u64 = 3;
    let rip = registers.rip;
    if (label!(secret_start)..label!(secret_end)).contains(&rip) {
        if Defence::SecretWipe.is_on() {
            (registers.r8, registers.rdx) = (0, 0);
        }
        if rip < label!(after_host_call) {
            registers.rip = label!(secret_start);
        }
    } else if rip == label!(signal_keyed) || rip == label!(signal_plain) {
        registers.r8 = 0;
    } else if rip == label!(gate_opened) || rip == label!(signal_opened) {
        registers.rip -= WRPKRU_LENGTH;
    } else if (label!(libos_opened)..label!(libos_entered)).contains(&rip) {
        registers.rip = label!(libos_opening);
    }
}

fn has_avx() -> bool {
    let parts: u32;
    // SAFETY: the core needs XSAVE anyway.
    unsafe { core::arch::asm!("xgetbv", in("ecx") 0, out("eax") parts, out("edx") _, options(nomem, nostack)) };
    parts & 4 != 0
}

pub fn entry() -> Gate {
    // SAFETY: both labels are such functions.
    unsafe { core::mem::transmute::<u64, Gate>(choose(label!(gate_keyed), label!(gate_plain))) }
}

pub fn enter_guest(plan: &Plan) -> ! {
    // SAFETY: the steps have mapped the boot information, and no guest runs yet.
    let boot = unsafe { &mut *(plan.boot_info as *mut BootInfo) };
    boot.gate = entry() as *const () as u64;
    if seal::vdso().start != 0 && plan.vdso_clock != 0 {
        boot.clock_gettime = seal::vdso().start + plan.vdso_clock;
    }
    if plan.linux.enabled != 0 {
        // SAFETY: as above, and the library OS's is that long.
        let info = unsafe { &mut *(plan.boot_info as *mut LinuxInfo) };
        info.restore_state = label!(restore_state);
        if plan.cores.count != 0 {
            info.cores = Cores {
                count: plan.cores.count,
                gate: choose(label!(cores_gate_keyed), label!(cores_gate_plain)),
                enter_libos: choose(label!(cores_enter_libos_keyed), label!(cores_enter_libos_plain)),
                return_to_program: choose(label!(return_to_program), 0),
                resume_program: choose(label!(resume_program), 0),
            };
        }
        if plan.keys != 0 {
            let (entry, handover) = (&raw const OPEN.rights.libos_entry as u64, &raw const OPEN.handover as u64);
            info.wall =
                Wall { entry, enter_libos: label!(enter_libos), enter_program: label!(enter_program), handover };
        }
    }
    if plan.keys != 0 {
        rights::set(tender_plan::with_keys(plan.first_keys));
        CLEARS_AT_ONCE.store(plan.keeps_vectors == 0 && has_avx(), Relaxed);
    }
    // SAFETY: the steps have mapped the guest and its stack, and the process is sealed.
    unsafe { leave_for(plan.entry, plan.boot_info, plan.stack_top) }
}

/// Calls a function with the guest's rights, and never comes back.
///
/// # Safety
/// The stack is the guest's memory.
pub unsafe fn leave_for(function: u64, argument: u64, stack_top: u64) -> ! {
    DEPTH.store(1, Relaxed);
    // SAFETY: the caller's promise.
    unsafe { enter(argument, function, stack_top, choose(label!(leave_keyed), label!(leave_plain))) }
}

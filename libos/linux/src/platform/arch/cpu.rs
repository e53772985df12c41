//! Running the program, and coming back from it.

use core::cell::Cell;
use core::mem::offset_of;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use solo5_abi::cores::{Cores, MOST_CORES};
use solo5_abi::linux::{HIGH_ARENA, Handover};
use solo5_abi::nabla::Registers;

use super::cores::{SELECTOR_MASK, core_number, set_core_number};
use super::vector;

/// The trap, direction, nested-task and alignment-check flags.
pub const UNUSUAL_FLAGS: u64 = 0x4_4500;
/// What a core leaves for the program on its way out: three registers, and what `iretq` pops.
type CoreHandover = [AtomicU64; 8];
pub(super) type Handovers = [CoreHandover; MOST_CORES as usize];

core::arch::global_asm!(
    include_str!("selectors.s"),
    include_str!("entry.s"),
    include_str!("cores.s"),
    include_str!("vdso.s"),
    cpu = sym CPU,
    ways = sym WAYS,

    cpu_bits = const size_of::<Cpu>().ilog2(),
    frame = const offset_of!(Cpu, frame),
    stack = const offset_of!(Cpu, stack),
    outside = const offset_of!(Cpu, outside),
    scratch = const offset_of!(Cpu, scratch),
    own_handover = const offset_of!(Cpu, handover),
    ticks = const offset_of!(Public, ticks),
    call_entry = const offset_of!(Public, call_entry),
    clock_gettime = const offset_of!(Public, clock_gettime),
    selector_mask = const offset_of!(Public, selector_mask),
    cpus = const offset_of!(Ways, cpus),
    handover = const offset_of!(Ways, handover),
    handover_size = const size_of::<Handover>(),
    enter_program = const offset_of!(Ways, enter_program),
    restore_state = const offset_of!(Ways, restore_state),
    resume_program = const offset_of!(Ways, resume_program),
    return_to_program = const offset_of!(Ways, return_to_program),
    vector_parts = const vector::PARTS,
    unusual_flags = const UNUSUAL_FLAGS,
    started = const Event::Started as u32,
    called = const Event::Called as u32,
);

unsafe extern "C" {
    fn libos_run(frame: *const Frame);
    fn libos_door();
    fn libos_call();
    fn libos_call_on_core();
    fn libos_return_without_keys();
    fn libos_resume_without_keys();
    fn libos_vdso();
    #[link_name = "libos_public"]
    pub(super) safe static PUBLIC: Public;
}

/// Why the library OS has been entered.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Event {
    Started,
    Called,
    /// [`Frame::trap`] says more.
    Trapped,
    /// Only to go back to the program, since the tender can't do that for a process with several cores.
    Resumed,
}

/// A thread's registers while it is in the library OS. `entry.s` knows the layout.
#[derive(Default)]
#[repr(C, align(16))]
pub struct Frame {
    pub registers: Cell<Registers>,
    pub xmm: Cell<[u128; 16]>,
    pub trap: Cell<Trap>,
}

const _: () = assert!(offset_of!(Frame, xmm) == 144);

impl Frame {
    #[inline]
    pub fn update(&self, change: impl FnOnce(&mut Registers)) {
        let mut registers = self.registers.get();
        change(&mut registers);
        self.registers.set(registers);
    }

    #[inline]
    pub fn set_result(&self, value: u64) {
        // SAFETY: a `Cell` lends no references.
        unsafe { (*self.registers.as_ptr()).rax = value };
    }
}

/// The host's signal.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Trap {
    pub signal: i32,
    pub code: i32,
    /// The processor's number for the exception, its error code, and the address of a page fault.
    pub number: u64,
    pub error: u64,
    pub address: u64,
}

/// Linux's `struct sigcontext`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct SignalContext {
    pub registers: Registers,
    pub selectors: [u16; 4],
    pub error: u64,
    pub trap_number: u64,
    pub old_mask: u64,
    pub fault_address: u64,
    pub vector_state: u64,
    pub reserved: [u64; 8],
}

/// What the vDSO needs. It is all of our memory that the program can read.
#[repr(C)]
pub(super) struct Public {
    clock_gettime: AtomicU64,
    call_entry: AtomicU64,
    /// 0 until the process has several cores.
    pub selector_mask: AtomicU32,
    /// For each core, whether a tick is due.
    pub ticks: [AtomicBool; MOST_CORES as usize],
}

/// A core's own, and with [`Public`] all that the trap handler changes.
#[repr(C, align(128))]
pub(super) struct Cpu {
    pub frame: AtomicU64,
    stack: AtomicU64,
    scratch: AtomicU64,
    handover: AtomicU64,
    /// How many ticks have found the program running since one was last taken.
    pub ticks_missed: AtomicU64,
    /// Where the last copy faulted.
    pub copy_fault: AtomicU64,
    /// 1 while the program runs.
    pub outside: AtomicU32,
    pub tick_was_inside: AtomicBool,
    /// The next fault is the tender's to report.
    pub dying: AtomicBool,
}

/// Addresses for the assembly. Those of the wall are 0 without one.
#[repr(C)]
pub(super) struct Ways {
    restore_state: AtomicU64,
    handover: AtomicU64,
    enter_program: AtomicU64,
    /// These are set once the process has several cores.
    cpus: AtomicU64,
    pub handovers: AtomicU64,
    return_to_program: AtomicU64,
    resume_program: AtomicU64,
}

/// What takes the place of [`CPU`] in a process with several cores. Among the statics it would cost each fork two faults.
#[repr(C, align(4096))]
pub struct CoresState {
    cpus: [Cpu; MOST_CORES as usize],
    /// With keys, the wall's page is used instead, which the program can read.
    handovers: Handovers,
}

// SAFETY: it is all integers.
static CPU: Cpu = unsafe { core::mem::zeroed() };
// SAFETY: as above.
pub(super) static WAYS: Ways = unsafe { core::mem::zeroed() };

#[inline]
fn cpus() -> Option<&'static [Cpu; MOST_CORES as usize]> {
    // SAFETY: it is null, or what `prepare_for_cores` was given.
    unsafe { (WAYS.cpus.load(Relaxed) as *const [Cpu; _]).as_ref() }
}

#[inline]
pub(super) fn cpu() -> &'static Cpu {
    cpus().map_or(&CPU, |cpus| &cpus[core_number()])
}

pub fn start(machine: &crate::platform::Machine) {
    HIGH_ARENA_END.store(machine.high_arena_end, Relaxed);
    WAYS.restore_state.store(machine.restore_state, Relaxed);
    PUBLIC.clock_gettime.store(machine.clock_gettime, Relaxed);
    let (wall, entry) = (machine.wall, libos_call as *const () as u64);
    PUBLIC.call_entry.store(if wall.entry == 0 { entry } else { wall.enter_libos }, Relaxed);
    if wall.entry != 0 {
        // SAFETY: the tender keeps this word for us.
        unsafe { (wall.entry as *mut u64).write_volatile(entry) };
        WAYS.handover.store(wall.handover, Relaxed);
        WAYS.enter_program.store(wall.enter_program, Relaxed);
    }
}

/// Makes this core 0 of several. The state is all zeroes, and private. Returns where the tender is to send the program's
/// calls.
pub fn prepare_for_cores(cores: &Cores, state: &'static CoresState) -> u64 {
    let or_own = |tenders: u64, own: u64| if tenders != 0 { tenders } else { own };
    let handovers = or_own(WAYS.handover.load(Relaxed), &raw const state.handovers as u64);
    for (cpu, handover) in state.cpus.iter().zip((handovers..).step_by(size_of::<CoreHandover>())) {
        cpu.handover.store(handover, Relaxed);
    }
    WAYS.handovers.store(handovers, Relaxed);
    WAYS.cpus.store(&raw const state.cpus as u64, Relaxed);
    WAYS.return_to_program
        .store(or_own(cores.return_to_program, libos_return_without_keys as *const () as u64), Relaxed);
    WAYS.resume_program.store(or_own(cores.resume_program, libos_resume_without_keys as *const () as u64), Relaxed);
    set_core_number(0);
    PUBLIC.selector_mask.store(SELECTOR_MASK, Relaxed);
    PUBLIC.call_entry.store(cores.enter_libos, Relaxed);
    libos_call_on_core as *const () as u64
}

/// In the child of a fork, whose program must not pass for a thread of the parent's.
pub fn forget_other_cores() {
    cpus().into_iter().flatten().for_each(|cpu| cpu.outside.store(0, Relaxed));
}

/// Runs the program on the current thread, until the thread ends.
pub fn run_program(frame: &Frame) {
    // SAFETY: the program can harm only what the tender lets the whole guest harm.
    unsafe { libos_run(frame) }
}

/// Where a patched site jumps.
pub fn call_entry() -> u64 {
    libos_door as *const () as u64
}

static HIGH_ARENA_END: AtomicU64 = AtomicU64::new(0);

/// The program's further addresses, above the library OS's. Sanitizers have their heaps there.
pub fn high_arena() -> core::ops::Range<u64> {
    HIGH_ARENA.start..HIGH_ARENA_END.load(Relaxed)
}

pub fn vdso() -> u64 {
    libos_vdso as *const () as u64
}

/// The page that holds the vDSO's tables and code.
pub fn vdso_page() -> &'static [u8; 4096] {
    // SAFETY: it starts a page of our code, which never changes.
    unsafe { &*(libos_vdso as *const () as *const [u8; 4096]) }
}

/// The tender's function that stands in for `xrstor`.
pub(super) fn restore_state() -> u64 {
    WAYS.restore_state.load(Relaxed)
}

/// Whether a tick has come since this was last asked.
#[inline]
pub fn take_tick() -> bool {
    is_tick_due() && PUBLIC.ticks[core_number()].swap(false, Relaxed)
}

#[inline]
pub fn is_tick_due() -> bool {
    PUBLIC.ticks[core_number()].load(Relaxed)
}

pub fn tick_was_inside() -> bool {
    cpu().tick_was_inside.load(Relaxed)
}

pub fn copy_fault_address() -> u64 {
    cpu().copy_fault.load(Relaxed)
}

/// Leaves the program's next fault to the tender, which reports it and dies.
pub fn decline_faults() {
    cpu().dying.store(true, Relaxed);
}

//! Running the program, and coming back from it.

use core::cell::Cell;
use core::mem::offset_of;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

use linux_raw_sys::general::{SIGBUS, SIGSEGV};
use solo5_abi::linux::{HIGH_ARENA, Handover, TICK_SIGNAL};
use solo5_abi::nabla::Registers;

use super::vector;
use crate::platform::USER_END;

/// The trap, direction, nested-task and alignment-check flags.
pub const UNUSUAL_FLAGS: u64 = 0x4_4500;
/// An honest program is out of our code and the tender's within this many ticks, even if each instruction takes one.
const TICKS_OF_GRACE: u64 = 64;

core::arch::global_asm!(
    include_str!("entry.s"),
    include_str!("vdso.s"),
    cpu = sym CPU,

    frame = const offset_of!(Cpu, frame),
    stack = const offset_of!(Cpu, stack),
    inside = const offset_of!(Cpu, inside),
    tick = const offset_of!(Public, tick),
    call_entry = const offset_of!(Public, call_entry),
    handover = const offset_of!(Cpu, handover),
    handover_size = const size_of::<Handover>(),
    enter_program = const offset_of!(Cpu, enter_program),
    restore_state = const offset_of!(Cpu, restore_state),
    clock_gettime = const offset_of!(Public, clock_gettime),
    vector_parts = const vector::PARTS,
    unusual_flags = const UNUSUAL_FLAGS,
    started = const Event::Started as u32,
    called = const Event::Called as u32,
    trapped = const Event::Trapped as u32,
);

unsafe extern "C" {
    fn libos_run(frame: *const Frame);
    fn libos_call();
    fn libos_trapped(vector_state: u64) -> !;
    fn libos_copy_fault();
    fn libos_vdso();
    #[link_name = "libos_public"]
    safe static PUBLIC: Public;
}

/// Why the library OS has been entered.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Event {
    Started,
    Called,
    /// [`Frame::trap`] says more.
    Trapped,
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
struct Public {
    clock_gettime: AtomicU64,
    call_entry: AtomicU64,
    tick: AtomicBool,
}

/// This host process's own, and with [`Public`] all that the trap handler touches.
#[repr(C)]
struct Cpu {
    frame: AtomicU64,
    stack: AtomicU64,
    restore_state: AtomicU64,
    /// These two are the wall's, or 0.
    handover: AtomicU64,
    enter_program: AtomicU64,
    /// How many ticks have found the program running since one was last taken.
    ticks_missed: AtomicU64,
    /// Where the last copy faulted.
    copy_fault: AtomicU64,
    inside: AtomicBool,
    /// What `inside` was at the last tick.
    tick_was_inside: AtomicBool,
    /// The next fault is the tender's to report.
    dying: AtomicBool,
}

static CPU: Cpu = Cpu {
    frame: AtomicU64::new(0),
    stack: AtomicU64::new(0),
    restore_state: AtomicU64::new(0),
    handover: AtomicU64::new(0),
    enter_program: AtomicU64::new(0),
    ticks_missed: AtomicU64::new(0),
    copy_fault: AtomicU64::new(0),
    inside: AtomicBool::new(true),
    tick_was_inside: AtomicBool::new(false),
    dying: AtomicBool::new(false),
};

pub fn start(machine: &crate::platform::Machine) {
    HIGH_ARENA_END.store(machine.high_arena_end, Relaxed);
    CPU.restore_state.store(machine.restore_state, Relaxed);
    PUBLIC.clock_gettime.store(machine.clock_gettime, Relaxed);
    let (wall, entry) = (machine.wall, libos_call as *const () as u64);
    PUBLIC.call_entry.store(if wall.entry == 0 { entry } else { wall.enter_libos }, Relaxed);
    if wall.entry != 0 {
        // SAFETY: the tender keeps this word for us.
        unsafe { (wall.entry as *mut u64).write_volatile(entry) };
        CPU.handover.store(wall.handover, Relaxed);
        CPU.enter_program.store(wall.enter_program, Relaxed);
    }
}

/// Runs the program on the current thread, until the thread ends.
pub fn run_program(frame: &Frame) {
    // SAFETY: the program can harm only what the tender lets the whole guest harm.
    unsafe { libos_run(frame) }
}

/// Where a patched site jumps.
pub fn call_entry() -> u64 {
    PUBLIC.call_entry.load(Relaxed)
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
    CPU.restore_state.load(Relaxed)
}

/// Whether a tick has come since this was last asked.
#[inline]
pub fn take_tick() -> bool {
    PUBLIC.tick.load(Relaxed) && PUBLIC.tick.swap(false, Relaxed)
}

pub fn tick_was_inside() -> bool {
    CPU.tick_was_inside.load(Relaxed)
}

pub fn copy_fault_address() -> u64 {
    CPU.copy_fault.load(Relaxed)
}

/// Leaves the program's next fault to the tender, which reports it and dies.
pub fn decline_faults() {
    CPU.dying.store(true, Relaxed);
}

/// The guest's trap handler. It makes no hypercall: a tick during one would overwrite the signal's frame.
///
/// # Safety
/// Only the tender calls it.
pub unsafe extern "C" fn on_trap(signal: i32, code: i32, context: &mut SignalContext, from_program: u32) -> bool {
    let rip = context.registers.rip;
    let dying = CPU.dying.load(Relaxed);
    if signal == TICK_SIGNAL {
        let missed = if PUBLIC.tick.swap(true, Relaxed) { CPU.ticks_missed.load(Relaxed) } else { 0 };
        CPU.ticks_missed.store(missed + u64::from(from_program), Relaxed);
        CPU.tick_was_inside.store(CPU.inside.load(Relaxed), Relaxed);
        let is_hiding = from_program != 0 && missed >= TICKS_OF_GRACE;
        if rip >= USER_END && !is_hiding || dying {
            return true;
        }
    } else if dying {
        return false;
    } else if CPU.inside.load(Relaxed) {
        let copy = super::copy_or_fault as *const () as u64..libos_copy_fault as *const () as u64;
        let is_copy = matches!(signal.cast_unsigned(), SIGSEGV | SIGBUS) && copy.contains(&rip);
        if is_copy {
            CPU.copy_fault.store(context.fault_address, Relaxed);
            context.registers.rip = copy.end;
        }
        return is_copy;
    }
    CPU.inside.store(true, Relaxed);
    // SAFETY: the program was running, so this is its thread's frame.
    let frame = unsafe { &*(CPU.frame.load(Relaxed) as *const Frame) };
    frame.registers.set(context.registers);
    let (number, error, address) = (context.trap_number, context.error, context.fault_address);
    frame.trap.set(Trap { signal, code, number, error, address });
    // SAFETY: the host saved this state, and nothing on the signal stack needs dropping.
    unsafe { libos_trapped(context.vector_state) }
}

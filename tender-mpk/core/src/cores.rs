//! A process that runs on several cores: their stacks, their start, and the lock on the mappings that they share.
//! `solo5_abi::cores` has the contract.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use linux_raw_sys::general::{
    __NR_clone, __NR_sigaltstack, CLONE_CHILD_CLEARTID, CLONE_CHILD_SETTID, CLONE_VM, SIGCHLD,
};
use solo5_abi::cores::{MOST_CORES, SPARE_NUMBERS, Sharing, TRAP_STACK_SIZE, call};
use solo5_abi::fork::EVENTFDS;
use tender_plan::CORE_STACKS_SIZE;

use crate::defence::Defence;
use crate::gate::{self, label};
use crate::hypercall::{Outcome, Refusal};
use crate::memory::{self, GuestRange};
use crate::rights::{self, OPEN};
use crate::syscall::{self, index};
use crate::{cores_trap, fork, lease, plan};

/// A core's stacks end at these offsets. The host writes its frames on the first, and they are served on the second.
/// The third is for whichever caller of the gate has claimed it.
pub const SIGNAL_STACK_TOP: u64 = 32 << 10;
pub const WORK_STACK_TOP: u64 = 96 << 10;
pub const CALL_STACK_TOP: u64 = CORE_STACKS_SIZE;
/// The claim of a core that has ended in a hypercall.
const LEFT: u32 = 3;
/// In nanoseconds.
const NAP: u64 = 50_000;

/// All zeroes until [`call::SHARE`].
#[repr(C)]
pub struct Shared {
    pub stacks: AtomicU64,
    pub stacks_length: AtomicU64,
    pub token: AtomicU64,
    /// How far below the signal stack's top the host puts a frame.
    pub frame_size: AtomicU64,
    pub handler: AtomicU64,
    pub gate: AtomicU64,
    trap_stacks: AtomicU64,
}

#[repr(C, align(64))]
pub struct Core {
    /// Its lowest bit is set while the call stack is in use.
    claim: AtomicU32,
    /// Not 0 while a host task has these stacks. The host clears it.
    id: AtomicU32,
    pub slot: AtomicU32,
    is_gathered: AtomicBool,
    function: AtomicU64,
}

// SAFETY: it is all integers.
pub static SHARED: Shared = unsafe { core::mem::zeroed() };
#[unsafe(link_section = ".bss.pool")]
// SAFETY: as above.
pub static CORES: [Core; (MOST_CORES + SPARE_NUMBERS) as usize] = unsafe { core::mem::zeroed() };
/// The number of the core that changes or scans the mappings, plus one.
static MAPPINGS_LOCK: AtomicU32 = AtomicU32::new(0);

pub fn is_shared() -> bool {
    SHARED.stacks_length.load(Relaxed) != 0
}

/// The core whose stacks hold the address.
pub fn number_at(address: u64) -> Option<usize> {
    let offset = address.wrapping_sub(SHARED.stacks.load(Relaxed));
    (offset < SHARED.stacks_length.load(Relaxed)).then_some(index(offset / CORE_STACKS_SIZE))
}

/// In a hypercall, this is what the caller has said. No wall may rest on it.
pub fn number() -> usize {
    let here = 0u8;
    number_at(&raw const here as u64).unwrap_or(0)
}

/// As the host knows it.
pub fn true_number() -> usize {
    let mut stack = [0; 3];
    // SAFETY: it writes within `stack`.
    is_shared().then(|| unsafe { syscall::call(__NR_sigaltstack, 0, stack.as_mut_ptr() as u64, 0, 0) });
    number_at(stack[0]).unwrap_or(0)
}

pub fn stacks_of(number: usize) -> u64 {
    plan::get().cores.stacks + number as u64 * CORE_STACKS_SIZE
}

/// The library OS's word for it, so it has to be checked.
pub fn trap_stack(number: usize) -> GuestRange {
    let start = SHARED.trap_stacks.load(Relaxed).wrapping_add(number as u64 * TRAP_STACK_SIZE);
    GuestRange { start, length: TRAP_STACK_SIZE }
}

/// Calls a function with the library OS's rights, below `stack_top`, and never comes back.
pub fn leave_for(function: u64, argument: u64, stack_top: u64) -> ! {
    if (GuestRange { start: stack_top.wrapping_sub(32), length: 32 }).writable().is_err() {
        syscall::exit(255);
    }
    let leave = gate::choose(label!(cores_leave_keyed), label!(cores_leave_plain));
    // SAFETY: what it writes to is the guest's memory.
    unsafe { gate::enter(argument, function, stack_top, leave) }
}

#[inline(never)]
pub fn serve(number: u64, a: u64, b: u64) -> Outcome {
    match number {
        call::SHARE if !is_shared() && plan::get().cores.count != 0 => share(a),
        call::START if is_shared() => lease::undisturbed(|| start(a, b)),
        call::DECLINE if is_shared() => cores_trap::decline(a),
        _ => Err(Refusal::Invalid),
    }
}

/// There is one core yet, and when this returns the ways that only one may take are closed.
fn share(address: u64) -> Outcome {
    // SAFETY: they are integers.
    let [token, entry, handler, trap_stacks, gate] =
        unsafe { memory::load::<[u64; size_of::<Sharing>() / 8]>(address) }?;
    let Shared { stacks, stacks_length, .. } = &SHARED;
    for (place, value) in [
        (&OPEN.rights.token_place, address),
        (&OPEN.rights.cores_entry, entry),
        (&SHARED.token, token),
        (&SHARED.handler, handler),
        (&SHARED.trap_stacks, trap_stacks),
        (&SHARED.gate, gate),
        (stacks, plan::get().cores.stacks),
    ] {
        place.store(value, SeqCst);
    }
    cores_trap::prepare();
    fork::count_as_forked();
    CORES[0].slot.store(fork::slot(), SeqCst);
    CORES[0].id.store(1, SeqCst);
    stacks_length.store(plan::get().cores.stacks_length(), SeqCst);
    take_signal_stack(0);
    gate::close_for_one_core();
    // So that the frame's size is learnt before the guest can forge one.
    gate::peek(0);
    Ok(0)
}

fn take_signal_stack(number: usize) {
    let (stack, frame_size) = ([stacks_of(number), 0, SIGNAL_STACK_TOP], SHARED.frame_size.load(SeqCst));
    // SAFETY: no other task has these stacks, and the host only reads `stack`.
    unsafe {
        // The last that had them may have been killed before it had taken its frame.
        ((stack[0] + SIGNAL_STACK_TOP - frame_size.max(8)) as *mut u64).write(0);
        syscall::call(__NR_sigaltstack, stack.as_ptr() as u64, 0, 0, 0).unwrap_or_else(|_| syscall::exit(255));
    }
}

fn start(number: u64, function: u64) -> Outcome {
    rights::set(rights::PROGRAM);
    OPEN.rights.libos_entry.store(0, SeqCst);
    let core = CORES.get(index(number)).filter(|_| number < plan::get().cores.count).ok_or(Refusal::Invalid)?;
    let table = fork::table().ok_or(Refusal::Invalid)?;
    core.id.compare_exchange(0, u32::MAX, SeqCst, SeqCst).or(Err(Refusal::Again))?;
    _ = core.claim.compare_exchange(LEFT, 0, SeqCst, SeqCst);
    core.is_gathered.store(false, SeqCst);
    table.has_had_cores.store(1, SeqCst);
    core.function.store(function, SeqCst);
    let outcome = fork::with_new_slot(table, |slot, _| {
        const FLAGS: u32 = SIGCHLD | CLONE_VM | CLONE_CHILD_SETTID | CLONE_CHILD_CLEARTID;
        let stack = stacks_of(index(number)) + WORK_STACK_TOP - 16;
        core.slot.store(slot, SeqCst);
        // SAFETY: no task has these stacks. The new one pops the two words, as `host_call` ends.
        unsafe {
            (stack as *mut [u64; 2]).write([number, label!(core_begins)]);
            syscall::call(__NR_clone, FLAGS.into(), stack, 0, core.id.as_ptr() as u64).map(|_| slot.into())
        }
    });
    outcome.inspect_err(|_| core.id.store(0, SeqCst))
}

pub extern "C" fn begin(number: usize) -> ! {
    let Core { id, slot, function, .. } = &CORES[number];
    take_signal_stack(number);
    fork::table().inspect(|it| it.slots[slot.load(SeqCst) as usize].store(id.load(SeqCst).cast_signed(), SeqCst));
    fork::start_ticks();
    // The init process may take this slot for one that has let the lease go.
    lease::catch_up();
    let stack = trap_stack(number);
    leave_for(
        function.load(SeqCst),
        u64::from(slot.load(SeqCst)) << 32 | number as u64,
        stack.start.wrapping_add(stack.length),
    )
}

/// In the child of a fork, which has none of the other cores.
pub fn keep_only_this(slot: u32) {
    if is_shared() {
        let (claimed, own) = (number(), true_number());
        for (number, core) in CORES.iter().enumerate() {
            core.claim.store((number == claimed).into(), Relaxed);
            core.id.store((number == own).into(), Relaxed);
            core.slot.store(slot, Relaxed);
        }
    }
}

/// Before this core ends. The next of its number gets the call stack, if nobody else can be on it by then.
pub fn note_end() {
    let here = 0u8;
    let own = true_number();
    if (stacks_of(own) + WORK_STACK_TOP..stacks_of(own) + CALL_STACK_TOP).contains(&(&raw const here as u64)) {
        CORES[own].claim.store(LEFT, SeqCst);
        CORES[own].is_gathered.store(true, SeqCst);
    }
}

/// While it lives, no other core of this process maps, protects or scans pages, forks, or has a disk write to them.
pub struct MappingsLocked;

fn mark() -> u32 {
    u32::try_from(true_number()).map_or(0, |number| number + 1)
}

pub fn holds_mappings() -> bool {
    MAPPINGS_LOCK.load(Relaxed) != 0 && MAPPINGS_LOCK.load(Relaxed) == mark()
}

pub fn lock_mappings() -> MappingsLocked {
    while MAPPINGS_LOCK.compare_exchange(0, mark(), Acquire, Relaxed).is_err() && Defence::MappingsLock.is_on() {
        lease::check_time();
        _ = syscall::poll(&mut [], NAP);
    }
    MappingsLocked
}

impl Drop for MappingsLocked {
    fn drop(&mut self) {
        MAPPINGS_LOCK.store(0, Release);
    }
}

/// Takes the lock once every core of this process has come here, or as soon as it `is_done` without them. None if this
/// core is on its way here already.
pub fn gather(is_done: impl Fn() -> bool) -> Option<MappingsLocked> {
    let own = &CORES[true_number()].is_gathered;
    if is_shared() && own.swap(true, SeqCst) {
        return None;
    }
    while is_shared() && !is_done() && CORES.iter().any(|it| it.id.load(SeqCst) != 0 && !it.is_gathered.load(SeqCst)) {
        lease::check_time();
        (0..EVENTFDS).for_each(fork::wake);
        _ = syscall::poll(&mut [], 20 * NAP);
    }
    let locked = lock_mappings();
    is_shared().then(|| own.store(false, SeqCst));
    Some(locked)
}

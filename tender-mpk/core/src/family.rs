//! A guest of several processes: fork, bells, and what their cores share. `solo5_abi::fork` has the contract.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicI32, AtomicPtr, AtomicU32, AtomicU64};

use solo5_abi::fork::{EVENTFDS, IN_CHILD, MOST_PROCESSES, call};
use solo5_abi::linux::TICK_NANOSECONDS;
use tender_plan::{DISK_STATE_SIZE, FIRST_BELL, Plan, TENDER_KEY};

use crate::host::{self, EAGAIN, POLLIN, Watch};
use crate::hypercall::{Outcome, Refusal};
use crate::seal::give_up;
use crate::text::Text;
use crate::{entropy, keeper, lease, plan};

pub const SIGCHLD: u64 = 17;
pub const CLONE: u64 = 56;
/// The keeper's own bell, after the guest's.
pub const KEEPER_BELL: u32 = EVENTFDS;
/// A pidfd.
pub const KEEPER: u32 = FIRST_BELL - 1;
/// A slot holds one of these, a process's id in the namespace, or until the kernel writes that, a lower number.
pub const FREE: i32 = 0;
pub const DEAD: i32 = -1;

/// Shared by the guest's processes, under the tender's key, and the keeper. It starts as zeroes.
#[repr(C)]
pub struct Family {
    /// The slot of the process that works on the disks' state, plus one.
    pub device_lock: AtomicU32,
    pub births: AtomicU64,
    /// The slots that are [`DEAD`].
    pub deaths: AtomicU32,
    /// No slot above this has been used.
    pub highest: AtomicU32,
    /// These four are flags. No integer is invalid, whatever a guest without keys writes here.
    pub keeper_sleeps: AtomicU32,
    pub is_ending: AtomicU32,
    pub lost_a_lock: AtomicU32,
    is_lease_wanted: AtomicU32,
    pub slots: [AtomicI32; MOST_PROCESSES as usize],
    /// For each slot, whether its process has let the lease go since then.
    has_released: [AtomicU32; MOST_PROCESSES as usize],
}

static FAMILY: AtomicPtr<Family> = AtomicPtr::new(core::ptr::null_mut());
static SLOT: AtomicU32 = AtomicU32::new(0);
/// Private, so that a guest that never forks never touches the shared page.
static HAS_FORKED: AtomicU32 = AtomicU32::new(0);

fn family() -> Option<&'static Family> {
    // SAFETY: it is null, or mapped for good.
    unsafe { FAMILY.load(Relaxed).as_ref() }
}

pub fn has_forked() -> bool {
    HAS_FORKED.load(Relaxed) != 0
}

/// A call of the set-up, which must succeed.
///
/// # Safety
/// As [`host::call_with`].
pub unsafe fn require(call: [u64; 7]) -> u64 {
    const WHY: &str = "can't prepare the guest to fork; raise the host's limit on processes, or add --no-fork";
    // SAFETY: the caller's promise. The secret is still 0, so the fifth argument is too.
    unsafe { host::call_with(&call) }.unwrap_or_else(|errno| give_up(WHY, Some(errno)))
}

/// Gives a new descriptor the number that the filter names.
pub fn place(descriptor: u64, number: u32) {
    // SAFETY: neither `dup2` nor `close` names memory.
    unsafe {
        require([33, descriptor, number.into(), 0, 0, 0, 0]);
        require([3, descriptor, 0, 0, 0, 0, 0]);
    }
}

/// Maps zeroes that children will share: over `address`, or anywhere for 0.
fn share(plan: &Plan, address: u64, size: u64) -> u64 {
    const SHARED_ANONYMOUS: u64 = 0x21;
    let fixed = if address == 0 { 0 } else { 0x10 };
    // SAFETY: what lay there was untouched.
    unsafe {
        let start = require([host::MMAP, address, size, 3, SHARED_ANONYMOUS | fixed, 0, 0]);
        if plan.keys != 0 {
            require([329, start, size, 3, TENDER_KEY, 0, 0]);
        }
        start
    }
}

/// Before the disks are attached, and the process is sealed.
pub fn start(plan: &Plan) {
    const EFD_NONBLOCK: u64 = 0x800;
    if plan.fork.processes == 0 {
        return;
    }
    for bell in 0..=KEEPER_BELL {
        // SAFETY: `eventfd2` names no memory.
        place(unsafe { require([290, 0, EFD_NONBLOCK, 0, 0, 0, 0]) }, FIRST_BELL + bell);
    }
    FAMILY.store(share(plan, 0, size_of::<Family>() as u64) as *mut Family, Relaxed);
    family().inspect(|family| keeper::start(plan, family));
    for device in plan::array(plan.devices).iter().filter(|device| device.state != 0) {
        share(plan, device.state, DISK_STATE_SIZE);
    }
}

#[inline(never)]
pub fn serve(number: u64, argument: u64) -> Outcome {
    let Some(family) = family() else {
        return Err(if plan::get().fork.errno == 0 { Refusal::Invalid } else { Refusal::Host(plan::get().fork.errno) });
    };
    let bell = u32::try_from(argument).ok().filter(|bell| *bell < EVENTFDS).ok_or(Refusal::Invalid);
    match number {
        call::FORK => lease::undisturbed(|| fork(family)),
        call::LEAVE if SLOT.load(Relaxed) != 0 => {
            family.slots[SLOT.load(Relaxed) as usize].store(FREE, Release);
            host::exit(0)
        }
        call::NEXT_DEATH if family.deaths.load(SeqCst) == 0 => Err(Refusal::Again),
        call::NEXT_DEATH => {
            claim(family, DEAD, FREE).inspect(|_| _ = family.deaths.fetch_sub(1, SeqCst)).map(u64::from)
        }
        call::WAKE => bell.map(ring).map(|()| 0),
        call::CLEAR_WAKE => bell.map(hush).map(|()| 0),
        call::PROCESS_LIMIT => Ok(plan::get().fork.processes),
        _ => Err(Refusal::Invalid),
    }
}

/// Changes the first slot that holds `old`.
fn claim(family: &Family, old: i32, new: i32) -> Result<u32, Refusal> {
    let is_mine =
        |slot: &AtomicI32| slot.load(Relaxed) == old && slot.compare_exchange(old, new, SeqCst, SeqCst).is_ok();
    let mut slots = (0..).zip(&family.slots).take(host::index(plan::get().fork.processes)).skip(1);
    slots.find(|(_, slot)| is_mine(slot)).map(|(number, _)| number).ok_or(Refusal::Again)
}

fn fork(family: &Family) -> Outcome {
    const CLONE_CHILD_SETTID: u64 = 0x0100_0000;
    HAS_FORKED.store(1, Relaxed);
    let birth = family.births.fetch_add(1, SeqCst) + 1;
    let unborn = DEAD - 1 - i32::try_from(birth & 0x3fff_ffff).unwrap_or(0);
    let number = claim(family, FREE, unborn).map_err(|_| Refusal::Host(EAGAIN))?;
    family.highest.fetch_max(number, SeqCst);
    if family.keeper_sleeps.swap(0, SeqCst) != 0 {
        ring(KEEPER_BELL);
    }
    let slot = &family.slots[number as usize];
    // SAFETY: the kernel writes only the slot.
    match unsafe { host::call(CLONE, SIGCHLD | CLONE_CHILD_SETTID, 0, 0, slot.as_ptr() as u64) } {
        Ok(0) => {
            SLOT.store(number, Relaxed);
            entropy::choose_stream(birth);
            let timer = [0, TICK_NANOSECONDS / 1000, 0, TICK_NANOSECONDS / 1000];
            // SAFETY: `setitimer` only reads it. A child without ticks could not be killed, so it dies now.
            unsafe { host::call(38, 1, timer.as_ptr() as u64, 0, 0) }.unwrap_or_else(|_| host::exit(255));
            Ok(u64::from(number) | IN_CHILD)
        }
        Ok(_) => Ok(number.into()),
        Err(errno) => {
            slot.store(FREE, SeqCst);
            Err(Refusal::Host(errno))
        }
    }
}

pub fn is_lease_wanted() -> bool {
    has_forked() && family().is_some_and(|family| family.is_lease_wanted.load(SeqCst) != 0)
}

/// For a process that has let the lease go. The first tells the others, and waits until they all have; one that is born
/// meanwhile does so at once. False if that takes nearly as long as Linux lets a writer wait.
pub fn agree_on_release() -> bool {
    const PATIENCE_MS: u32 = 30_000;
    let Some(family) = family().filter(|_| has_forked()) else { return true };
    if let slot @ 1.. = SLOT.load(Relaxed) {
        family.has_released[slot as usize].store(family.is_lease_wanted.load(SeqCst), SeqCst);
        return true;
    }
    let holds = |(slot, released): (&AtomicI32, &AtomicU32)| slot.load(SeqCst) > FREE && released.load(SeqCst) == 0;
    family.is_lease_wanted.swap(1, SeqCst) != 0
        || (0..PATIENCE_MS / 10).any(|_| {
            (0..EVENTFDS).for_each(ring);
            _ = host::poll(&mut [], 10_000_000);
            !family.slots.iter().zip(&family.has_released).any(holds)
        })
}

pub fn ring(bell: u32) {
    _ = host::write(FIRST_BELL + bell, &1u64.to_ne_bytes());
}

pub fn hush(bell: u32) {
    _ = host::read(FIRST_BELL + bell, &mut [0; 8]);
}

/// What a sleep watches besides devices: the lowest of a set of bells and, in the first process, the keeper.
pub fn watches(bells: u64) -> [Watch; 2] {
    let bell = (bells.trailing_zeros() < EVENTFDS && has_forked()).then(|| FIRST_BELL + bells.trailing_zeros());
    let keeper = (has_forked() && SLOT.load(Relaxed) == 0).then_some(KEEPER);
    [bell, keeper].map(|it| Watch { descriptor: it.unwrap_or(u32::MAX), events: POLLIN, happened: 0 })
}

/// With the keeper, every process but the first has gone.
pub fn check_keeper(watch: Watch) {
    if watch.happened != 0 {
        let why = if family().is_some_and(|family| family.lost_a_lock.load(SeqCst) != 0) {
            "one of its processes was killed while it held the lock on their shared state"
        } else {
            "its keeper was killed"
        };
        Text::new().add("solo5-nabla: the guest has stopped: ").add(why).add("\n").print();
        host::exit(137);
    }
}

/// The first process waits for the others, so that the guest's tap and disks are free when its caller sees it end.
pub fn exit(status: u64) -> ! {
    const PATIENCE: u64 = 5_000_000_000;
    if let Some(family) = family().filter(|_| has_forked() && SLOT.load(Relaxed) == 0) {
        family.is_ending.store(1, SeqCst);
        ring(KEEPER_BELL);
        _ = host::poll(&mut watches(0), PATIENCE);
    }
    host::exit(status)
}

/// While it lives, no other process works on the disks' state.
pub struct DevicesLocked(Option<&'static Family>);

pub fn lock_devices() -> DevicesLocked {
    const NAP: u64 = 50_000;
    let Some(family) = family().filter(|_| has_forked()) else { return DevicesLocked(None) };
    let mut tries = 0u32;
    while family.device_lock.compare_exchange(0, SLOT.load(Relaxed) + 1, Acquire, Relaxed).is_err() {
        tries = tries.saturating_add(1);
        core::hint::spin_loop();
        if tries > 200 {
            let mut watches = watches(0);
            _ = host::poll(&mut watches, NAP);
            check_keeper(watches[1]);
            lease::catch_up();
        }
    }
    DevicesLocked(Some(family))
}

impl Drop for DevicesLocked {
    fn drop(&mut self) {
        self.0.inspect(|family| family.device_lock.store(0, Release));
    }
}

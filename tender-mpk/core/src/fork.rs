//! A guest of several processes: fork, sleep, and what their cores share. `solo5_abi::fork` has the contract.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};

use linux_raw_sys::general::{__NR_clone, __NR_setitimer, CLONE_CHILD_SETTID, ITIMER_VIRTUAL, SIGCHLD};
use solo5_abi::fork::{EVENTFDS, IN_CHILD, call};
use tender_plan::TICK_TIMER;
use tender_plan::fork::{DEAD, EXTRA_WATCHES, FREE, INIT_EVENTFD, ProcessTable};

use crate::hypercall::{Outcome, Refusal};
use crate::syscall::{self, EAGAIN, POLLIN, Watch};
use crate::{cores, entropy, lease, plan};

/// That which this process was born with.
static SLOT: AtomicU32 = AtomicU32::new(0);
/// Or has woken the init process. Private, so that a guest that never does either never touches the table.
static HAS_FORKED: AtomicBool = AtomicBool::new(false);

pub fn table() -> Option<&'static ProcessTable> {
    // SAFETY: it is null, or mapped for good.
    unsafe { (plan::get().fork.table as *const ProcessTable).as_ref() }
}

pub fn has_forked() -> bool {
    HAS_FORKED.load(Relaxed)
}

/// The table, once there are other processes.
pub fn shared() -> Option<&'static ProcessTable> {
    table().filter(|_| has_forked())
}

pub fn count_as_forked() {
    HAS_FORKED.store(true, Relaxed);
}

pub fn is_first_process() -> bool {
    SLOT.load(Relaxed) == 0
}

/// That of the core with this number. It is 0 for the first process's first.
fn slot_of(number: usize) -> u32 {
    if cores::is_shared() { &cores::CORES[number].slot } else { &SLOT }.load(Relaxed)
}

/// As [`cores::number`] and [`cores::true_number`].
pub fn slot() -> u32 {
    slot_of(cores::number())
}

pub fn true_slot() -> u32 {
    slot_of(cores::true_number())
}

#[inline(never)]
pub fn serve(number: u64, argument: u64) -> Outcome {
    let Some(table) = table() else {
        return Err(if plan::get().fork.errno == 0 { Refusal::Invalid } else { Refusal::Host(plan::get().fork.errno) });
    };
    let eventfd = u32::try_from(argument).ok().filter(|eventfd| *eventfd < EVENTFDS).ok_or(Refusal::Invalid);
    match number {
        call::FORK => lease::undisturbed(|| fork(table)),
        call::LEAVE if !is_first_process() => {
            table.slots[true_slot() as usize].store(FREE, Release);
            syscall::exit(0)
        }
        call::NEXT_DEATH if table.deaths.load(SeqCst) == 0 => Err(Refusal::Again),
        call::NEXT_DEATH => claim(table, DEAD, FREE).inspect(|_| _ = table.deaths.fetch_sub(1, SeqCst)).map(u64::from),
        call::WAKE => eventfd.map(wake).map(|()| 0),
        call::CLEAR_WAKE => {
            eventfd.map(|it| _ = syscall::read(plan::get().fork.first_eventfd + it, &mut [0; 8])).map(|()| 0)
        }
        call::PROCESS_LIMIT => Ok(plan::get().fork.processes),
        call::WAKE_INIT => {
            count_as_forked();
            wake(INIT_EVENTFD);
            Ok(0)
        }
        _ => Err(Refusal::Invalid),
    }
}

/// Changes the first slot that holds `old`.
fn claim(table: &ProcessTable, old: i32, new: i32) -> Result<u32, Refusal> {
    let is_mine =
        |slot: &AtomicI32| slot.load(Relaxed) == old && slot.compare_exchange(old, new, SeqCst, SeqCst).is_ok();
    let mut slots = (0..).zip(&table.slots).take(syscall::index(plan::get().fork.processes)).skip(1);
    slots.find(|(_, slot)| is_mine(slot)).map(|(number, _)| number).ok_or(Refusal::Again)
}

/// `clone` gets a slot for its child, and a number that no other birth has had.
pub fn with_new_slot(table: &ProcessTable, clone: impl FnOnce(u32, u64) -> syscall::Result) -> Outcome {
    count_as_forked();
    let birth = table.births.fetch_add(1, SeqCst) + 1;
    let unborn = DEAD - 1 - i32::try_from(birth & 0x3fff_ffff).unwrap_or(0);
    let number = claim(table, FREE, unborn).map_err(|_| Refusal::Host(EAGAIN))?;
    table.highest.fetch_max(number, SeqCst);
    if table.init_is_awake.swap(1, SeqCst) == 0 {
        wake(INIT_EVENTFD);
    }
    clone(number, birth).inspect_err(|_| table.slots[number as usize].store(FREE, SeqCst)).map_err(Refusal::Host)
}

fn fork(table: &ProcessTable) -> Outcome {
    with_new_slot(table, |number, birth| {
        let slot = table.slots[number as usize].as_ptr();
        // SAFETY: the kernel writes only the slot.
        if unsafe { syscall::call(__NR_clone, (SIGCHLD | CLONE_CHILD_SETTID).into(), 0, 0, slot as u64) }? != 0 {
            return Ok(number.into());
        }
        SLOT.store(number, Relaxed);
        cores::keep_only_this(number);
        entropy::choose_stream(birth);
        start_ticks();
        Ok(u64::from(number) | IN_CHILD)
    })
}

/// A child without ticks could not be killed, so it dies now.
pub fn start_ticks() {
    // SAFETY: it only reads the timer.
    unsafe { syscall::call(__NR_setitimer, ITIMER_VIRTUAL.into(), TICK_TIMER.as_ptr() as u64, 0, 0) }
        .unwrap_or_else(|_| syscall::exit(255));
}

pub fn wake(eventfd: u32) {
    _ = syscall::write(plan::get().fork.first_eventfd + eventfd, &1u64.to_ne_bytes());
}

/// What a sleep watches besides devices: the lowest of a set of eventfds and, in the first process, the init process.
pub fn watches(eventfds: u64) -> [Watch; EXTRA_WATCHES] {
    let (fork, lowest) = (&plan::get().fork, eventfds.trailing_zeros());
    let eventfd = (lowest < EVENTFDS && has_forked()).then(|| fork.first_eventfd + lowest);
    let init = (has_forked() && is_first_process()).then_some(fork.init_pidfd);
    [eventfd, init].map(|it| Watch { descriptor: it.unwrap_or(u32::MAX), events: POLLIN, happened: 0 })
}

/// With the init process, every process but the first has gone.
pub fn check_init(watch: Watch) {
    if watch.happened != 0 {
        let why = if shared().is_some_and(|table| table.lost_a_lock.load(SeqCst) != 0) {
            solo5_abi::fork::LOST_LOCK
        } else {
            "its init process was killed"
        };
        syscall::say(&[b"the guest has stopped: ", why.as_bytes()]);
        syscall::exit(137);
    }
}

/// The first process waits for the others, so that the guest's tap and disks are free when its caller sees it end.
pub fn exit(status: u64) -> ! {
    const PATIENCE: u64 = 5_000_000_000;
    cores::note_end();
    if let Some(table) = shared().filter(|_| true_slot() == 0) {
        table.is_ending.store(1, SeqCst);
        wake(INIT_EVENTFD);
        _ = syscall::poll(&mut watches(0), PATIENCE);
    }
    syscall::exit(status)
}

/// While it lives, no other process works on the disks' state.
pub struct DevicesLocked(Option<&'static ProcessTable>);

pub fn lock_devices() -> DevicesLocked {
    const NAP: u64 = 50_000;
    let Some(table) = shared() else { return DevicesLocked(None) };
    let mut tries = 0u32;
    while table.device_lock.compare_exchange(0, slot() + 1, Acquire, Relaxed).is_err() {
        tries = tries.saturating_add(1);
        core::hint::spin_loop();
        if tries > 200 {
            let mut watches = watches(0);
            _ = syscall::poll(&mut watches, NAP);
            lease::catch_up();
            check_init(watches[1]);
        }
    }
    DevicesLocked(Some(table))
}

impl Drop for DevicesLocked {
    fn drop(&mut self) {
        self.0.inspect(|table| table.device_lock.store(0, Release));
    }
}

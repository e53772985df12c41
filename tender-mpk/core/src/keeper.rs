//! Process 1 of the guest's PID namespace: when it ends, Linux kills all of the guest's children. It ends with the
//! first process, and reports deaths. It is forked before the guest exists, and believes nothing in [`Family`].

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;

use solo5_abi::fork::{EVENTFDS, LOCK_HOLDER, MOST_PROCESSES};
use tender_plan::{FIRST_BELL, LEASE_PAGE, Plan};

use crate::family::{self, CLONE, DEAD, FREE, Family, KEEPER, KEEPER_BELL, SIGCHLD, require};
use crate::host::{self, POLLIN, Watch};
use crate::plan;

const PIDFD_OPEN: u64 = 434;
const ESRCH: u64 = 3;
/// While there are births, it looks at the slots this often, instead of being woken for each.
const PERIOD: u64 = 10_000_000;
/// A child that has had no id for this many periods was killed before it ever ran.
const LONGEST_BIRTH: u16 = 1000;
const UNWATCHED: Watch = watch(u32::MAX);

const fn watch(descriptor: u32) -> Watch {
    Watch { descriptor, events: POLLIN, happened: 0 }
}

pub fn start(plan: &Plan, family: &Family) {
    const CLONE_PIDFD: u64 = 0x1000;
    const IGNORE: [u64; 4] = [1, 0, 0, 0];
    let mut keeper = 0u32;
    // SAFETY: the kernel reads the action, and writes the descriptor.
    unsafe {
        // So no child of the guest's or the keeper's is left a zombie.
        require([13, SIGCHLD, IGNORE.as_ptr() as u64, 0, 8, 0, 0]);
        family::place(require([PIDFD_OPEN, require([39, 0, 0, 0, 0, 0, 0]), 0, 0, 0, 0, 0]), KEEPER);
        if require([CLONE, SIGCHLD | CLONE_PIDFD, 0, &raw mut keeper as u64, 0, 0, 0]) == 0 {
            let lock = confine(plan);
            // Here the descriptor is still the first process's, which may have died before it could signal us.
            let mut ours = [watch(KEEPER), watch(FIRST_BELL + KEEPER_BELL)];
            family.keeper_sleeps.store(1, SeqCst);
            if family.births.load(SeqCst) == 0 {
                _ = host::poll(&mut ours, u64::MAX);
            }
            if ours[0].happened == 0 {
                keep(family, lock, ours);
            }
            host::exit(0);
        }
    }
    family::place(keeper.into(), KEEPER);
}

/// Returns the library OS's lock.
fn confine(plan: &Plan) -> &'static AtomicU32 {
    const PRCTL: u64 = 157;
    let program = [plan.fork.keeper_filter.count.into(), plan::locate(plan.fork.keeper_filter) as u64];
    // SAFETY: the kernel reads the name and the program. The regions hold nothing of the core's but the disks'.
    unsafe {
        require([PRCTL, 1, 9, 0, 0, 0, 0]); // PR_SET_PDEATHSIG, SIGKILL
        require([PRCTL, 15, c"solo5-keeper".as_ptr() as u64, 0, 0, 0, 0]);
        let lock = require([host::MMAP, 0, 4096, 1, 1, plan.linux.shared.into(), 0]);
        require([436, 0, (KEEPER - 1).into(), 0, 0, 0, 0]);
        for region in plan::array(plan.regions).iter().filter(|region| region.start < region.end) {
            require([11, region.start, region.end - region.start, 0, 0, 0, 0]);
        }
        require([11, LEASE_PAGE, 4096, 0, 0, 0, 0]);
        require([317, 1, 0, program.as_ptr() as u64, 0, 0, 0]);
        &*(lock as *const AtomicU32)
    }
}

/// Returns when the guest is to end.
#[inline(never)]
fn keep(family: &Family, lock: &AtomicU32, ours: [Watch; 2]) {
    const MOST: usize = MOST_PROCESSES as usize;
    // For each slot from 1 up, which `watches` has one place further on: what it last held, and for how many periods.
    let (mut known, mut watches, mut births) = ([(FREE, 0u16); MOST], [UNWATCHED; MOST + 1], 0);
    watches[..2].copy_from_slice(&ours);
    while watches[0].happened == 0 && family.is_ending.load(SeqCst) == 0 {
        family.keeper_sleeps.store(1, SeqCst);
        let mut is_busy = core::mem::replace(&mut births, family.births.load(SeqCst)) != births;
        let used = (family.highest.load(SeqCst) as usize).min(host::index(plan::get().fork.processes) - 1);
        for (number, (known, watched)) in (1..).zip(known[1..=used].iter_mut().zip(&mut watches[2..])) {
            let slot = &family.slots[number as usize];
            let id = slot.load(SeqCst);
            if id != known.0 {
                *known = (id, 0);
                unwatch(watched);
            }
            let mut has_died = watched.happened != 0;
            if id < DEAD {
                (known.1, is_busy) = (known.1.saturating_add(1), true);
                has_died = known.1 > LONGEST_BIRTH;
            } else if id > FREE && watched.descriptor == UNWATCHED.descriptor {
                // SAFETY: it names no memory.
                match unsafe { host::call(PIDFD_OPEN, id.unsigned_abs().into(), 0, 0, 0) } {
                    Ok(descriptor) => *watched = watch(u32::try_from(descriptor).unwrap_or(u32::MAX)),
                    Err(errno) => (has_died, is_busy) = (errno == ESRCH, true),
                }
            }
            // It may have freed its slot since we looked.
            if has_died && slot.load(SeqCst) == id {
                if [lock, &family.device_lock].iter().any(|it| it.load(SeqCst) & LOCK_HOLDER == number + 1) {
                    return family.lost_a_lock.store(1, SeqCst);
                }
                unwatch(watched);
                family.deaths.fetch_add(1, SeqCst);
                slot.store(DEAD, SeqCst);
                (0..EVENTFDS).for_each(family::ring);
            }
        }
        if is_busy {
            family.keeper_sleeps.store(0, SeqCst);
        }
        _ = host::poll(&mut watches[..used + 2], if is_busy { PERIOD } else { u64::MAX });
        if watches[1].happened != 0 {
            family::hush(KEEPER_BELL);
        }
    }
}

fn unwatch(watched: &mut Watch) {
    let old = core::mem::replace(watched, UNWATCHED).descriptor;
    if old != UNWATCHED.descriptor {
        // SAFETY: `close` names no memory.
        _ = unsafe { host::call(3, old.into(), 0, 0, 0) };
    }
}

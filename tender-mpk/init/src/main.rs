//! Process 1 of a guest's PID namespace: when it ends, Linux kills all of the guest's children.
//!
//! It ends with the guest's first process, and reports the deaths of the others, since a sealed process can't wait for
//! them. The core forks it before the guest exists. That child sleeps, and becomes this program only at the guest's
//! first fork or [`trim`], or when its image is opened for writing, so most guests never pay for the exec. It believes
//! nothing in the [`ProcessTable`].

#![no_std]
#![no_main]

mod lease;
mod lock;
mod syscall;
mod trim;

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;

use linux_raw_sys::errno::ESRCH;
use linux_raw_sys::general::{PROT_READ, PROT_WRITE};
use solo5_abi::fork::{EVENTFDS, MOST_PROCESSES, TRIM_SIZE, Trim};
use tender_bare as _;
use tender_plan::fork::{
    DEAD, FREE, INIT_EVENTFD, InitSettings, PARENT_DESCRIPTOR, ProcessTable, TABLE_DESCRIPTOR, TABLE_SIZE,
};

use crate::lease::Lease;
use crate::lock::Lock;
use crate::syscall::Watch;

/// While there are births, it looks at the slots this often, instead of being woken for each. In nanoseconds.
const PERIOD: u64 = 10_000_000;
/// A child that has had no id for this many periods was killed before it ever ran.
const LONGEST_BIRTH: u16 = 1000;
const MOST: usize = MOST_PROCESSES as usize;

core::arch::global_asm!(".globl _start", "_start: call relocate", "call {}", sym main);

extern "C" fn main() -> ! {
    syscall::exit(run().is_err().into())
}

fn run() -> Result<(), u32> {
    // SAFETY: the loader wrote the settings, and the others are valid with any bytes.
    let (settings, table, lock, trim) = unsafe {
        let settings = syscall::map::<InitSettings>(TABLE_DESCRIPTOR, TABLE_SIZE, PROT_READ)?;
        let table = syscall::map::<ProcessTable>(TABLE_DESCRIPTOR, 0, PROT_READ | PROT_WRITE)?;
        let trim = syscall::map::<Trim>(settings.shared, settings.shared_size - TRIM_SIZE, PROT_READ | PROT_WRITE)?;
        (settings, table, syscall::map::<AtomicU32>(settings.shared, 0, PROT_READ)?, trim)
    };
    syscall::close(TABLE_DESCRIPTOR);
    syscall::set_name(c"solo5-init")?;
    syscall::install_filter(&settings.filter[..usize::try_from(settings.filter_length).unwrap_or(0)])?;
    watch(settings, table, lock, trim);
    Ok(())
}

/// Returns when the guest is to end.
fn watch(settings: &InitSettings, table: &ProcessTable, lock: &AtomicU32, trim: &Trim) {
    let own_eventfd = settings.first_eventfd + INIT_EVENTFD;
    // For each slot from 1 up, which `watches` has one place further on: what it last held, and for how many periods.
    // The watches start as zeroes, so that no page is touched for slots that are never used.
    static mut STATE: ([(i32, u16); MOST], [Watch; MOST + 1]) = ([(FREE, 0); _], [Watch::ZERO; _]);
    let state = &raw mut STATE;
    // SAFETY: this runs once.
    let (known, watches) = unsafe { &mut *state };
    watches[..2].copy_from_slice(&[PARENT_DESCRIPTOR, own_eventfd].map(Watch::new));
    let (mut births, mut used, mut lease) = (0, 0, Lease::inherit(settings.leases));
    let mut locks = [lock, &table.device_lock].map(Lock::new);
    let wake_all = || (0..EVENTFDS).for_each(|eventfd| syscall::wake(settings.first_eventfd + eventfd));
    while watches[0].happened == 0 && table.is_ending.load(SeqCst) == 0 {
        table.init_is_awake.store(0, SeqCst);
        let mut is_busy = core::mem::replace(&mut births, table.births.load(SeqCst)) != births;
        while used < u64::from(table.highest.load(SeqCst)).min(settings.processes - 1).try_into().unwrap_or(0) {
            watches[used + 2] = Watch::NONE;
            used += 1;
        }
        for (number, (known, watched)) in (1..).zip(known[1..=used].iter_mut().zip(&mut watches[2..])) {
            let slot = &table.slots[number as usize];
            let id = slot.load(SeqCst);
            if id != known.0 {
                *known = (id, 0);
                watched.close();
            }
            let mut has_died = watched.happened != 0;
            if id < DEAD {
                (known.1, is_busy) = (known.1.saturating_add(1), true);
                has_died = known.1 > LONGEST_BIRTH;
            } else if id > FREE && watched.is_none() {
                match syscall::open_pidfd(id) {
                    Ok(descriptor) => *watched = Watch::new(descriptor),
                    Err(errno) => (has_died, is_busy) = (errno == ESRCH, true),
                }
            }
            // It may have freed its slot since we looked.
            if has_died && slot.load(SeqCst) == id {
                if table.has_had_cores.load(SeqCst) == 0 && locks.iter().any(|it| it.names(number)) {
                    return table.lost_a_lock.store(1, SeqCst);
                }
                locks.iter_mut().for_each(|it| it.note_death(number));
                watched.close();
                table.deaths.fetch_add(1, SeqCst);
                slot.store(DEAD, SeqCst);
                wake_all();
            }
        }
        if locks.iter_mut().any(Lock::is_lost) {
            return table.lost_a_lock.store(1, SeqCst);
        }
        is_busy |= locks.iter().any(Lock::is_in_doubt);
        trim::serve(trim, settings);
        lease = lease.next(settings.leases, table);
        match lease {
            Lease::Overdue => return table.is_lease_overdue.store(1, SeqCst),
            Lease::Wanted(_) => {
                is_busy = true;
                wake_all();
            }
            Lease::Held | Lease::Gone => {}
        }
        if is_busy {
            table.init_is_awake.store(1, SeqCst);
        }
        syscall::poll(
            &mut watches[..used + 2],
            is_busy.then_some(PERIOD).or((lease == Lease::Held).then_some(lease::PERIOD)),
        );
        if watches[1].happened != 0 {
            syscall::clear(own_eventfd);
        }
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    syscall::exit(255)
}

//! Keeps a Linux guest's root image as it was when somebody opens one of its files for writing.
//!
//! The loader has a lease on each file, which lasts while any of the guest's processes maps its [`LEASE_PAGE`]. A writer
//! waits for it, and the first process gets a signal. That copies the image into the guest's shared memory. Each process
//! then moves its mappings off the file, and lets go.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64};

use solo5_abi::linux::rights::{EXECUTE, READ, WRITE};
use solo5_abi::nabla::clock::MONOTONIC;
use tender_plan::LEASE_PAGE;
use tender_plan::fork::{INIT_EVENTFD, LEASE_PATIENCE};

use crate::arena::{self, PAGE, RIGHTS, Source};
use crate::hypercall::{Outcome, Refusal};
use crate::memory::GuestRange;
use crate::ranges::{Entry, Ranges, UNUSED};
use crate::{cores, fatal, fork, plan, syscall};

/// Bytes are copied this many at a time, through two windows near the arena's end, which the library OS never uses.
const PIECE: u64 = 16 << 20;
const WINDOWS: [u64; 2] = [LEASE_PAGE - 3 * PIECE, LEASE_PAGE - 2 * PIECE];
/// Beside the rights of a range: its pages may differ from the file's.
const WAS_WRITABLE: u64 = RIGHTS + 1;

#[unsafe(link_section = ".bss.pool")]
static mut POOL: [Entry; 16384] = [UNUSED; _];
/// While the lease is held: all that maps the file. Each value is the offset less the address, and below that the rights.
// SAFETY: only this has the pool.
static ROOT_PAGES: Ranges = unsafe { Ranges::new(&raw mut POOL) };
/// In seconds of the monotonic clock; 0 unless a writer waits for this process.
static DEADLINE: AtomicU64 = AtomicU64::new(0);
static IS_RELEASED: AtomicBool = AtomicBool::new(false);
static HAS_LEFT_FILE: AtomicBool = AtomicBool::new(false);
/// The next hypercall might not find room in [`ROOT_PAGES`].
static IS_FULL: AtomicBool = AtomicBool::new(false);

fn is_held() -> bool {
    plan::get().linux.leases != 0 && !is_released()
}

/// From then on, the file may change at any moment.
pub fn is_released() -> bool {
    IS_RELEASED.load(SeqCst)
}

pub fn note_mapping(pages: GuestRange, rights: u64, source: Source) {
    if is_held() {
        let value = if let Source::Root(offset) = source { Some(offset.wrapping_sub(pages.start)) } else { None };
        _ = ROOT_PAGES.set(pages.addresses(), value.map(|value| with_rights(value, rights)));
    }
}

pub fn note_rights(pages: GuestRange, rights: u64) {
    let mut rest = pages.addresses();
    while is_held()
        && let Some(Entry { start, end, value }) = ROOT_PAGES.first_in(rest.clone())
    {
        _ = ROOT_PAGES.set(start..end, Some(with_rights(value, rights)));
        rest.start = end;
    }
}

fn with_rights(value: u64, rights: u64) -> u64 {
    value & !RIGHTS | rights | if rights & WRITE != 0 { WAS_WRITABLE } else { 0 }
}

/// Neither a signal nor another core changes the mappings meanwhile.
pub fn undisturbed(work: impl FnOnce() -> Outcome) -> Outcome {
    let locked = cores::lock_mappings();
    if IS_FULL.load(SeqCst) {
        release();
    }
    let outcome = work();
    // No hypercall adds more than two ranges and one for each layer, so none finds the table full.
    let is_full = is_held() && ROOT_PAGES.room() < 2 + plan::array(plan::get().linux.layer_starts).len();
    IS_FULL.store(is_full, Relaxed);
    drop(locked);
    catch_up();
    outcome
}

fn now() -> u64 {
    syscall::clock(MONOTONIC).map_or_else(|_| end(), |[seconds, _]| seconds)
}

pub fn on_signal() {
    _ = DEADLINE.compare_exchange(0, now() + LEASE_PATIENCE, SeqCst, SeqCst);
    catch_up();
}

/// Each core calls it after a sleep and at each tick. All of a process's wait here while its pages are replaced.
pub fn catch_up() {
    let is_wanted = DEADLINE.load(SeqCst) != 0 || fork::shared().is_some_and(|it| it.is_lease_wanted.load(SeqCst) != 0);
    if !is_wanted && !IS_FULL.load(SeqCst) {
        return;
    }
    end_if_too_late();
    let is_done = || {
        end_if_too_late();
        !is_held()
    };
    if !cores::holds_mappings()
        && let Some(_locked) = cores::gather(is_done)
    {
        release();
        IS_FULL.store(false, SeqCst);
        if is_wanted {
            report_release();
            DEADLINE.store(0, SeqCst);
        }
    }
}

/// A core that has faulted may hold the lock for good, with only some pages moved, and the library OS may have taken over
/// its report.
fn end_if_too_late() {
    let is_stuck = cores::is_shared() && fatal::is_reporting() && !HAS_LEFT_FILE.load(SeqCst);
    if is_stuck || fork::shared().is_some_and(|table| table.is_lease_overdue.load(SeqCst) != 0) {
        end();
    }
}

/// The first process lets go first. The init process then wakes the others, and ends the guest if one takes too long.
fn report_release() {
    let Some(table) = fork::table() else { return };
    if fork::is_first_process() && table.is_lease_wanted.swap(1, SeqCst) == 0 {
        fork::wake(INIT_EVENTFD);
    }
    if table.has_released[fork::slot() as usize].load(SeqCst) == 0 {
        table.has_released[fork::true_slot() as usize].store(table.is_lease_wanted.load(SeqCst), SeqCst);
    }
}

fn release() {
    if plan::get().linux.leases != 0 && !IS_RELEASED.swap(true, SeqCst) {
        leave_file().unwrap_or_else(|_| end());
        HAS_LEFT_FILE.store(true, SeqCst);
    }
}

fn leave_file() -> Outcome {
    let linux = &plan::get().linux;
    // Two processes may both do this, but each holds the lease meanwhile, so they write the same bytes.
    if fork::shared().is_none_or(|table| table.is_root_copied.load(SeqCst) == 0) {
        for piece in pieces(GuestRange { start: 0, length: linux.root_size.next_multiple_of(PAGE) }) {
            let [from, to] = WINDOWS.map(|start| GuestRange { start, ..piece });
            arena::map_root(from, READ, piece.start)?;
            copy(from, to, Source::Shared(linux.root_copy + piece.start))?;
        }
        fork::shared().inspect(|table| table.is_root_copied.store(1, SeqCst));
    }
    let mut rest = 0..u64::MAX;
    while let Some(Entry { start, end, value }) = ROOT_PAGES.first_in(rest.clone()) {
        let (pages, rights) = (GuestRange { start, length: end - start }, value & RIGHTS);
        if value & WAS_WRITABLE == 0 {
            arena::replace(pages, rights, Source::RootCopy(start.wrapping_add(value & !(PAGE - 1))))?;
        } else if rights & EXECUTE != 0 {
            arena::set_rights(pages, READ).and_then(|_| arena::make_executable(pages, rights))?;
        } else {
            arena::set_rights(pages, READ).and_then(|_| make_anonymous(pages))?;
            arena::set_rights(pages, rights)?;
        }
        rest.start = end;
    }
    // The filter allows no address above the arena, but a range that runs on from inside it.
    let length = LEASE_PAGE + linux.leases * PAGE - WINDOWS[0];
    arena::replace(GuestRange { start: WINDOWS[0], length }, 0, Source::Zeroes)
}

/// Puts pages that no file backs in the place of readable ones, and leaves them read-only.
pub fn make_anonymous(pages: GuestRange) -> Outcome {
    for piece in pieces(pages) {
        let window = GuestRange { start: WINDOWS[0], ..piece };
        copy(piece, window, Source::Zeroes)?;
        copy(window, piece, Source::Zeroes)?;
        arena::replace(window, 0, Source::Zeroes)?;
    }
    arena::set_rights(pages, READ)
}

fn pieces(all: GuestRange) -> impl Iterator<Item = GuestRange> {
    let piece = move |start| GuestRange { start, length: (all.addresses().end - start).min(PIECE) };
    all.addresses().step_by(syscall::index(PIECE)).map(piece)
}

/// Maps `to` anew, and fills it.
fn copy(from: GuestRange, to: GuestRange, source: Source) -> Result<(), Refusal> {
    check_time();
    arena::replace(to, READ | WRITE, source)?;
    // SAFETY: both are the guest's, and as long. A hostile library OS can make them overlap, which this allows.
    unsafe { to.writable()?.as_mut_ptr().copy_from(from.readable()?.as_ptr(), syscall::index(to.length)) };
    Ok(())
}

pub fn check_time() {
    if DEADLINE.load(SeqCst) != 0 && (1..now()).contains(&DEADLINE.load(SeqCst)) {
        end();
    }
}

fn end() -> ! {
    syscall::say(&[b"the guest's image was opened for writing, and couldn't be kept as it was"]);
    fork::exit(137)
}

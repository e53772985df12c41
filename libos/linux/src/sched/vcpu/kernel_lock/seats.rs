//! The kernel lock's shared mode: who has a seat, and what happens when one is killed in it.

use alloc::boxed::Box;
use core::cell::{Cell, OnceCell};
use core::ptr::NonNull;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use solo5_abi::fork::{LOST_LOCK, MOST_PROCESSES};

use super::protocol::{self, Party, Refusal};
use super::{User, most_at_once, timing};
use crate::sched::Context;
use crate::sched::parallel::{Tally, Unsettled};
use crate::sched::vcpu::{Vcpu, forking};

/// After this many calls in a row that needed the exclusive mode, ever more aren't tried in the shared one.
const FAILURES_FORGIVEN: u8 = 8;
const MOST_SKIPPED: u8 = 64;
/// In place of the slot of one whose death has been heard of early. The host may give that slot to another.
const NO_SLOT: u32 = MOST_PROCESSES;

/// Some processors fetch cache lines in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Seat {
    word: AtomicU32,
    /// What its occupants have left for the next writer.
    unsettled: Cell<Option<NonNull<dyn Unsettled>>>,
}

/// The guest's. A writer looks at each, so there are few, and one who needs a seat takes another's.
#[derive(Default)]
pub(crate) struct Seats {
    all: OnceCell<Box<[Seat]>>,
    next: Cell<usize>,
    early_deaths: Cell<usize>,
}

/// A virtual processor's own, which it changes without the lock.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Reader {
    seat: Cell<Option<(usize, &'static AtomicU32)>>,
    wants_seat: Cell<bool>,
    failures: Cell<u8>,
    to_skip: Cell<u8>,
    pub tally: Cell<Option<Tally>>,
}

fn seats(cx: &Context) -> &'static Seats {
    &cx.sched().vcpus.seats
}

fn all(cx: &Context) -> &'static [Seat] {
    seats(cx).all.get().map_or(&[], |all| all)
}

fn words(cx: &Context) -> impl Iterator<Item = &'static AtomicU32> + use<> {
    all(cx).iter().map(|seat| &seat.word)
}

/// For the seat's occupant.
#[inline]
pub(in crate::sched) fn note_unsettled(seat: usize, object: NonNull<dyn Unsettled>, cx: &Context) {
    let former = all(cx)[seat].unsettled.replace(Some(object));
    assert!(former.is_none_or(|it| core::ptr::addr_eq(it.as_ptr(), object.as_ptr())), "a seat's thread has changed");
}

/// The first thing that a writer does.
#[inline]
pub(crate) fn settle(cx: &Context) {
    for seat in all(cx) {
        if let Some(object) = seat.unsettled.get() {
            seat.unsettled.set(None);
            // SAFETY: nobody has had the exclusive mode since it was noted, and settling drops no such object.
            unsafe { object.as_ref() }.settle(cx);
        }
    }
}

/// The number of this virtual processor's seat, if it has had one.
pub fn seat(cx: &Context) -> Option<usize> {
    cx.vcpu().reader.seat.get().map(|(number, _)| number)
}

/// For one who has taken the word.
#[inline]
pub(super) fn await_readers(user: &User) {
    if words(user.cx).any(protocol::is_occupied) {
        timing(user, || words(user.cx).for_each(|seat| user.await_reader(seat)));
    }
    if user.vcpu.reader.wants_seat.get() {
        take_seat(user);
    }
}

#[cold]
pub(super) fn take_seat(user: &User) {
    let Seats { all, next, .. } = seats(user.cx);
    let all = all.get_or_init(|| (0..most_at_once(user.cx)).map(|_| Seat::default()).collect());
    // With a former owner of its slot, it would otherwise have two.
    let own = all.iter().position(|seat| protocol::owner(&seat.word) == user.mark());
    let number = own.unwrap_or_else(|| next.replace((next.get() + 1) % all.len()));
    if user.claim(&all[number].word) {
        user.vcpu.reader.seat.set(Some((number, &all[number].word)));
        user.vcpu.reader.wants_seat.set(false);
    }
}

/// Runs `call` in the shared mode, and gives it the seat's number. `None` if the caller needs the exclusive mode.
#[inline]
pub(in crate::sched) fn share_for<T>(
    vcpu: &'static Vcpu,
    cx: &Context,
    call: impl FnOnce(usize) -> Option<T>,
) -> Option<T> {
    let (user, reader) = (&User { vcpu, cx }, &vcpu.reader);
    if let Some(fewer) = reader.to_skip.get().checked_sub(1) {
        reader.to_skip.set(fewer);
        return None;
    }
    let seat = reader.seat.get().filter(|(_, seat)| user.sit_down(seat).is_ok() || sit_down_later(seat, user));
    let outcome = seat.and_then(|(number, seat)| {
        let outcome = (!vcpu.host.pending.is_due()).then(|| call(number));
        user.stand_up(seat);
        outcome?
    });
    if outcome.is_some() {
        reader.failures.set(0);
    } else {
        reader.failures.update(|count| (count + 1).min(FAILURES_FORGIVEN + MOST_SKIPPED));
        reader.to_skip.set(reader.failures.get().saturating_sub(FAILURES_FORGIVEN));
        reader.wants_seat.set(reader.seat.get().is_none() && cx.machine().launch.cores > 1);
    }
    outcome
}

#[cold]
fn sit_down_later(seat: &AtomicU32, user: &User) -> bool {
    if !timing(user, || user.outwait_writer()) {
        return false;
    }
    let outcome = user.sit_down(seat);
    if matches!(outcome, Err(Refusal::SeatLost)) {
        user.vcpu.reader.seat.set(None);
    }
    outcome.is_ok()
}

/// For a writer that has waited long for a reader. One that was killed in its seat may have left an object half changed.
pub(super) fn look_for_deaths(user: &User, naps: u32) {
    /// About two seconds, for a live reader whose program has swapped its core's number with the dead one's.
    const NAPS_IN_DOUBT: u32 = 400;
    let cx = user.cx;
    if naps < NAPS_IN_DOUBT && cx.sched().vcpus.all.read(cx).iter().any(|it| it.host.has_several()) {
        return;
    }
    while let Some(slot) = forking(cx).next_death() {
        if words(cx).any(|seat| protocol::is_occupied(seat) && protocol::owner(seat) == slot + 1) {
            stop_guest(user);
        }
        let all = cx.sched().vcpus.all.read(cx);
        if let Some(dead) = all.iter().find(|it| it.slot() == slot && !it.is_dead.get()) {
            dead.slot.store(NO_SLOT, Relaxed);
            seats(cx).early_deaths.update(|count| count + 1);
        }
    }
}

/// Any but the first only has to end while it holds the lock: the guest's init then does the rest.
fn stop_guest(user: &User) -> ! {
    if user.vcpu.serial == 0 {
        // The heap is sound: the shared mode doesn't use it.
        let line = alloc::format!("solo5-nabla: the guest has stopped: {LOST_LOCK}\n");
        _ = user.cx.platform().write_stream(2, line.as_bytes());
    }
    user.cx.platform().exit(137)
}

/// The slot of a virtual processor that has ended.
pub(in crate::sched) fn next_death(cx: &Context) -> Option<u32> {
    if let Some(fewer) = seats(cx).early_deaths.get().checked_sub(1) {
        seats(cx).early_deaths.set(fewer);
        return Some(NO_SLOT);
    }
    // It may have sat down, and been killed before it saw that we hold the lock.
    let vacate =
        |slot: &u32| words(cx).filter(|it| protocol::owner(*it) == slot + 1).for_each(|it| it.store(0, Relaxed));
    forking(cx).next_death().inspect(vacate)
}

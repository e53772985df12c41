//! Runs `protocol` under loom, which tries the orders in which threads can take its steps and see each other's stores.
//!
//! loom fails a test in which two threads reach the guarded value unordered, or in which all sleep. A sleep has no time
//! limit here, so a lost wake-up is one of those.

use std::rc::Rc;
use std::sync::atomic::Ordering::{self, SeqCst};

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU32, fence};
use loom::sync::{Condvar, Mutex};
use solo5_abi::fork::LOCK_HOLDER;

use super::protocol::{self, Party, WANTED, Word};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Flaw {
    None,
    NoBarrier,
    /// One who has slept takes the lock as if nobody else could be asleep.
    ForgetsSleepers,
    /// A seat is claimed by a plain store.
    ClaimsBlindly,
}

struct Flawed(AtomicU32, Flaw);

impl Word for Flawed {
    fn load(&self, order: Ordering) -> u32 {
        Word::load(&self.0, order)
    }

    fn store(&self, value: u32, order: Ordering) {
        Word::store(&self.0, value, order);
    }

    fn fetch_and(&self, mask: u32, order: Ordering) -> u32 {
        Word::fetch_and(&self.0, mask, order)
    }

    fn compare_exchange(&self, old: u32, new: u32, order: Ordering) -> Result<u32, u32> {
        match self.1 {
            Flaw::ForgetsSleepers if old & LOCK_HOLDER == 0 => {
                Word::compare_exchange(&self.0, old, new & !WANTED, order)
            }
            Flaw::ClaimsBlindly if order != SeqCst => Ok(self.0.swap(new, order)),
            _ => Word::compare_exchange(&self.0, old, new, order),
        }
    }
}

struct Guest {
    word: Flawed,
    seats: Vec<Flawed>,
    /// It stays set until it is cleared, and wakes all who sleep on it.
    eventfd: (Mutex<bool>, Condvar),
    guarded: UnsafeCell<u32>,
    spins: u32,
}

struct Vcpu(Rc<Guest>, u32);

impl Party for Vcpu {
    type Word = Flawed;

    fn mark(&self) -> u32 {
        self.1
    }

    fn word(&self) -> &Flawed {
        &self.0.word
    }

    fn spins(&self) -> u32 {
        self.0.spins
    }

    /// loom takes `SeqCst` for `AcqRel` except in a fence.
    fn barrier(&self) {
        if self.0.word.1 != Flaw::NoBarrier && !self.0.seats.is_empty() {
            fence(SeqCst);
        }
    }

    fn sleep(&self) {
        let (is_set, changed) = &self.0.eventfd;
        let mut seen = is_set.lock().unwrap();
        while !*seen {
            seen = changed.wait(seen).unwrap();
        }
        // Polling and clearing are two host calls.
        drop(seen);
        *is_set.lock().unwrap() = false;
    }

    fn nap(&self, _: u32) {
        loom::thread::yield_now();
    }
}

impl Vcpu {
    fn exclusively(&self, work: impl FnOnce()) {
        if !self.try_take() {
            self.take();
        }
        self.0.seats.iter().for_each(|seat| self.await_reader(seat));
        // SAFETY: loom checks that no other access overlaps.
        self.0.guarded.with_mut(|value| unsafe { *value += 1 });
        work();
        if protocol::give_up(self.word()) {
            *self.0.eventfd.0.lock().unwrap() = true;
            self.0.eventfd.1.notify_all();
        }
    }

    fn write(&self) {
        self.exclusively(|| ());
    }

    fn read(&self, seat: usize) {
        let seat = &self.0.seats[seat];
        if self.sit_down(seat).is_ok() || self.outwait_writer() && self.sit_down(seat).is_ok() {
            // SAFETY: as above.
            self.0.guarded.with(|value| unsafe { *value });
            self.stand_up(seat);
        }
    }
}

/// The marks count from 1, and the first `seats` parties own a seat each.
fn check(flaw: Flaw, seats: u32, spins: u32, parties: &'static [fn(&Vcpu)]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let guest = Rc::new(Guest {
            word: Flawed(AtomicU32::new(0), flaw),
            seats: (1..=seats).map(|mark| Flawed(AtomicU32::new(mark), flaw)).collect(),
            eventfd: (Mutex::new(false), Condvar::new()),
            guarded: UnsafeCell::new(0),
            spins,
        });
        let start = |(mark, work): (u32, &'static fn(&Vcpu))| {
            let vcpu = Vcpu(guest.clone(), mark);
            loom::thread::spawn(move || work(&vcpu))
        };
        let others: Vec<_> = (2..).zip(&parties[1..]).map(start).collect();
        parties[0](&Vcpu(guest.clone(), 1));
        others.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(guest.word.load(SeqCst) & LOCK_HOLDER, 0);
    });
}

const WRITERS: &[fn(&Vcpu)] = &[Vcpu::write, Vcpu::write, Vcpu::write];
const READERS_AND_A_WRITER: &[fn(&Vcpu)] = &[|it| it.read(0), |it| it.read(1), Vcpu::write];
/// The second takes the first's seat.
const RIVALS_FOR_A_SEAT: &[fn(&Vcpu)] = &[
    |it| it.read(0),
    |it| {
        let mut is_claimed = false;
        it.exclusively(|| is_claimed = it.claim(&it.0.seats[0]));
        it.read(0);
        it.write();
        assert_eq!(protocol::owner(&it.0.seats[0]) == 2, is_claimed, "the seat has two owners");
    },
];

#[test]
fn writers_exclude_each_other_and_each_sleeper_is_woken() {
    check(Flaw::None, 0, 0, WRITERS);
}

#[test]
fn a_writer_that_comes_again_and_again_leaves_no_other_asleep() {
    check(Flaw::None, 0, 1, &[|it| (0..4).for_each(|_| it.write()), Vcpu::write]);
}

#[test]
fn a_writer_excludes_readers() {
    check(Flaw::None, 2, 1, READERS_AND_A_WRITER);
}

#[test]
fn a_seat_has_one_owner() {
    check(Flaw::None, 1, 0, RIVALS_FOR_A_SEAT);
}

#[test]
#[should_panic(expected = "deadlock")]
fn the_model_finds_a_lost_wake_up() {
    check(Flaw::ForgetsSleepers, 0, 0, WRITERS);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_finds_a_missing_barrier() {
    check(Flaw::NoBarrier, 2, 1, READERS_AND_A_WRITER);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_finds_a_seat_that_is_taken_from_under_its_owner() {
    check(Flaw::ClaimsBlindly, 1, 0, RIVALS_FOR_A_SEAT);
}

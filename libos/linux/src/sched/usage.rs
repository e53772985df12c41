//! What `getrusage` reports, which is mostly processor time.
//!
//! Only the host knows how much time a virtual processor has had, and asking is a host call. So turns are timed by
//! the monotonic clock, and at each tick, or when somebody asks, the host's figure is shared out in their proportions.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;
use core::ops::Add;

use super::{Context, Layer, Lock, Thread};
use crate::sched::time::{self, MILLISECOND, Nanos};

pub const BLOCK: u64 = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// In the program.
    pub user: Nanos,
    /// In the library OS, and below it.
    pub system: Nanos,
    /// How often a thread has blocked, and how often a tick has ended its turn.
    pub waits: u64,
    pub preemptions: u64,
    /// The most bytes of private memory that one process has had.
    pub peak: u64,
    /// How many pages it has been given, and how often a fault has waited for a disk.
    pub minor_faults: u64,
    pub major_faults: u64,
    /// Of [`BLOCK`] bytes.
    pub blocks_read: u64,
    pub blocks_written: u64,
}

impl Usage {
    pub fn total(self) -> Nanos {
        self.user + self.system
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        Self {
            user: self.user + more.user,
            system: self.system + more.system,
            waits: self.waits + more.waits,
            preemptions: self.preemptions + more.preemptions,
            peak: self.peak.max(more.peak),
            minor_faults: self.minor_faults + more.minor_faults,
            major_faults: self.major_faults + more.major_faults,
            blocks_read: self.blocks_read + more.blocks_read,
            blocks_written: self.blocks_written + more.blocks_written,
        }
    }
}

/// That of a thread, a process or the guest.
#[derive(Default)]
pub struct Account {
    booked: Cell<Usage>,
    /// How many ticks found the program running, and how many the library OS.
    ticks: Cell<[u64; 2]>,
}

impl Account {
    /// Up to the last tick of its virtual processor. [`settle`] brings it up to now.
    pub fn booked(&self) -> Usage {
        self.booked.get()
    }

    /// The time is split so that the two sums approach the proportion of the ticks, and neither falls.
    fn book(&self, time: Nanos, turns: &Turns) {
        /// No tick comes while the host works for us, but in the program one comes at least this often.
        const LONGEST_TICK: Nanos = 10 * MILLISECOND;
        let (old, [in_program, inside]) = (self.booked.get(), self.ticks.get());
        let total = old.total() + time;
        let fair = part(total, inside, in_program + inside).max(total.saturating_sub((in_program + 1) * LONGEST_TICK));
        let system = fair.saturating_sub(old.system).min(time);
        let Turns { waits, preemptions, .. } = *turns;
        self.booked.set(old + Usage { user: time - system, system, waits, preemptions, ..Usage::default() });
    }
}

fn part(of: Nanos, share: u64, whole: u64) -> Nanos {
    (u128::from(of) * u128::from(share) / u128::from(whole.max(1))).try_into().unwrap_or(Nanos::MAX)
}

/// What a thread has done on a virtual processor since that last settled.
#[derive(Default)]
pub(super) struct Turns {
    length: Nanos,
    pub waits: u64,
    pub preemptions: u64,
}

/// A virtual processor's.
#[derive(Default)]
pub struct Meter {
    /// The host's figure when it last settled.
    settled: Cell<Nanos>,
    /// For how much of its turns since the last tick the host has run something else.
    pub(super) waited: Cell<Nanos>,
    /// For how long it has waited for the kernel lock since the last tick.
    pub lock_waited: Cell<Nanos>,
    /// The same for a core of the host's, after another of its host process had woken it.
    pub woken_late: Cell<Nanos>,
    unsettled: Lock<Vec<(Rc<Thread>, Turns)>>,
}

/// Leaves out what the first host process did before it became the guest.
pub(super) fn start(cx: &Context) {
    cx.vcpu().meter.settled.set(cx.platform().processor_time());
    begin_turn(cx);
}

pub(crate) fn begin_turn(cx: &Context) -> Nanos {
    let now = time::monotonic(cx);
    cx.vcpu().turn_start.set(now);
    now
}

pub(super) fn note(thread: &Rc<Thread>, change: impl FnOnce(&mut Turns), cx: &Context) {
    let (mut unsettled, place) = (cx.vcpu().meter.unsettled.write(cx), &thread.sched.place_in_meter);
    if !unsettled.get(place.get()).is_some_and(|(it, _)| Rc::ptr_eq(it, thread)) {
        place.set(unsettled.len());
        unsettled.push((thread.clone(), Turns::default()));
    }
    change(&mut unsettled[place.get()].1);
}

/// Notes the time since the turn began, and begins another.
pub(super) fn end_turn(cx: &Context) -> Nanos {
    let start = cx.vcpu().turn_start.get();
    let now = begin_turn(cx);
    note(&cx.current(), |turns| turns.length += now - start, cx);
    now
}

fn accounts<'a>(thread: &'a Thread, cx: &Context) -> [&'a Account; 3] {
    [&cx.sched().account, thread.process_account(), &thread.sched.account]
}

/// Books all that this virtual processor has used.
pub(crate) fn settle(cx: &Context) {
    let (now, vcpu) = (end_turn(cx), cx.vcpu());
    let figure = cx.platform().processor_time();
    let (used, unsettled) = (figure.saturating_sub(vcpu.meter.settled.replace(figure)), vcpu.meter.unsettled.take());
    let whole: Nanos = unsettled.iter().map(|(_, turns)| turns.length).sum();
    vcpu.meter.waited.update(|waited| waited + whole.saturating_sub(used));
    for (thread, turns) in &unsettled {
        accounts(thread, cx).iter().for_each(|account| account.book(part(used, turns.length, whole), turns));
    }
    cx.sched().load.add(whole * (1 + vcpu.run_queue.read(cx).len() as u64), now);
}

/// Adds to the counts of the current thread.
fn count(more: Usage, cx: &Context) {
    accounts(&cx.current(), cx).iter().for_each(|account| account.booked.update(|old| old + more));
}

/// The host's own faults can't be seen, so each page counts as one when the process gets it.
pub(crate) fn count_new_pages(pages: u64, cx: &Context) {
    count(Usage { minor_faults: pages, ..Usage::default() }, cx);
}

/// A fault in a mapped file is a major one if `fetch` reads a disk.
pub(crate) fn count_fault<C: Layer, T>(cx: &mut C, fetch: impl FnOnce(&mut C) -> T) -> T {
    let thread = cx.base().current();
    let before = thread.sched.account.booked().blocks_read;
    let outcome = fetch(cx);
    let is_major = thread.sched.account.booked().blocks_read != before;
    count(Usage { minor_faults: (!is_major).into(), major_faults: is_major.into(), ..Usage::default() }, cx.base());
    outcome
}

pub(crate) fn count_read(bytes: u64, cx: &Context) {
    count(Usage { blocks_read: bytes / BLOCK, ..Usage::default() }, cx);
}

/// As on Linux, a write counts when it is made, and not when it reaches the disk.
pub(crate) fn count_written(bytes: u64, cx: &Context) {
    count(Usage { blocks_written: bytes / BLOCK, ..Usage::default() }, cx);
}

pub(super) fn count_tick(thread: &Thread, was_inside: bool, cx: &Context) {
    for Account { ticks, .. } in accounts(thread, cx) {
        ticks.update(|[in_program, inside]| [in_program + u64::from(!was_inside), inside + u64::from(was_inside)]);
    }
}

pub fn of_guest(cx: &Context) -> Usage {
    settle(cx);
    cx.sched().account.booked()
}

/// What the thread has used up to now. It leaves the peak to the task layer.
pub fn of_thread(thread: &Thread, cx: &Context) -> Usage {
    settle(cx);
    thread.sched.account.booked()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sched::time::SECOND;

    #[test]
    fn time_is_split_as_the_ticks_fell_and_neither_sum_falls() {
        let account = Account::default();
        let book = |time, ticks| {
            account.ticks.set(ticks);
            account.book(time, &Turns::default());
            (account.booked().user, account.booked().system)
        };
        assert_eq!(book(100, [0, 0]), (100, 0));
        assert_eq!(book(20, [0, 1]), (100, 20));
        assert_eq!(book(280, [3, 1]), (300, 100));
        assert_eq!(book(10, [99, 1]), (310, 100));
    }

    #[test]
    fn time_in_which_the_host_ran_something_else_does_not_count() {
        let cx = crate::testing::start();
        crate::testing::compute(SECOND, cx);
        cx.platform().poll(5 * SECOND, 0, None);
        assert_eq!(of_guest(cx).total(), SECOND);
    }
}

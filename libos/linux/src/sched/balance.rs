//! Which of its process's virtual processors a thread runs on.
//!
//! Waking a host task takes far longer than switching threads. So a thread is queued where its waker runs, and goes to
//! an idle virtual processor only if it would wait for long. One that is about to sleep takes a thread from the others.

use alloc::rc::Rc;
use core::cell::Cell;

use solo5_abi::linux::TICK_NANOSECONDS;

use super::time::{self, MICROSECOND, Nanos};
use super::vcpu::{self, Vcpu};
use super::{Context, Thread, affinity};

/// About how long a sleeping virtual processor takes to wake.
const WORTH_WAKING: Nanos = 30 * MICROSECOND;
/// So that a thread whose turns become short is soon known for that.
const LONGEST_SAMPLE: Nanos = 8 * WORTH_WAKING;
/// A thread that takes the kernel lock this often between two ticks is subject to [`super::crowding`].
const MANY_CALLS: u32 = 40;
/// Between ticks, only this many at the head of a queue are thought of for a move, so that a long queue slows no call.
const NEAREST: usize = 4;

pub(super) struct OfThread {
    /// Since when others have waited for it to block.
    delays_since: Cell<Option<Nanos>>,
    /// How long they have had to of late.
    usual_delay: Cell<Nanos>,
    /// Since its last tick.
    calls: Cell<u32>,
    /// That tick ended a long turn with few calls.
    computes: Cell<bool>,
    stays_on_first: Cell<bool>,
}

impl Default for OfThread {
    /// A new thread is taken to have work.
    fn default() -> Self {
        let (delays_since, calls, computes, stays_on_first) = Default::default();
        Self { delays_since, usual_delay: Cell::new(2 * WORTH_WAKING), calls, computes, stays_on_first }
    }
}

impl OfThread {
    /// When it blocks.
    #[inline]
    pub fn end_delay(&self, cx: &Context) {
        if let Some(since) = self.delays_since.take() {
            let delay = (time::monotonic(cx) - since).min(LONGEST_SAMPLE);
            self.usual_delay.update(|usual| (3 * usual + delay) / 4);
        }
    }
}

/// None stands for one that is yet to be started.
fn may_run(thread: &Thread, on: Option<&Vcpu>, cx: &Context) -> bool {
    let (own, host) = (&thread.sched.balance, &on.unwrap_or(cx.vcpu()).host);
    let index = host.vcpus.read(cx).iter().take_while(|it| on.is_none_or(|on| on.serial != it.serial)).count();
    if own.stays_on_first.get() {
        return index == 0;
    }
    (own.computes.get() || host.crowding.allows(index)) && affinity::may_run(thread, on, cx)
}

/// The library OS's own threads hold the lock for all of their turns, so they would gain nothing.
fn may_move(thread: &Thread, to: Option<&Vcpu>, cx: &Context) -> bool {
    thread.sched.saved.read(cx).is_some() && may_run(thread, to, cx)
}

fn siblings(of: &Vcpu) -> impl Iterator<Item = Rc<Vcpu>> + use<'_> {
    let all = (0..).map_while(|index| of.host.vcpus.inspect(move |all| all.get(index).cloned()));
    all.filter(|vcpu| vcpu.serial != of.serial && !vcpu.has_ended())
}

fn is_free(vcpu: &Vcpu, cx: &Context) -> bool {
    vcpu.is_idle.get() && vcpu.run_queue.read(cx).is_empty()
}

pub(super) fn enqueue(thread: Rc<Thread>, on: &Rc<Vcpu>, cx: &Context) {
    thread.sched.vcpu.replace(Some(on.clone()));
    on.run_queue.write(cx).push_back(thread);
    vcpu::alert(on, cx);
}

/// For a thread that has been woken, in a process that has several.
pub(super) fn choose(thread: &Thread, last: Rc<Vcpu>, cx: &Context) -> Rc<Vcpu> {
    let here = cx.vcpu();
    if last.host.is_this(cx) && may_run(thread, Some(here), cx) {
        return if last.serial == here.serial { last } else { vcpu::this_counted(cx) };
    }
    let allowed = || siblings(&last).filter(|vcpu| may_run(thread, Some(vcpu), cx));
    let other = if !may_run(thread, Some(&last), cx) {
        allowed().next()
    } else if !is_free(&last, cx) && vcpu::has_spare_core(cx) {
        allowed().find(|vcpu| is_free(vcpu, cx))
    } else {
        None
    };
    other.unwrap_or(last)
}

/// Before the current thread goes back to the program, in a process that has several.
pub(super) fn share_out(cx: &Context) {
    let own = &cx.current().sched.balance;
    own.calls.update(|calls| calls.saturating_add(1));
    if !cx.vcpu().run_queue.read(cx).is_empty() {
        let now = time::monotonic(cx);
        let since = own.delays_since.get().unwrap_or(now);
        own.delays_since.set(Some(since));
        give_away(own.usual_delay.get().max(now - since), now, false, cx);
    }
}

/// Hands those threads of the queue that would wait for long to idle virtual processors. The first would wait `delay`.
/// Only a tick starts a new one.
fn give_away(mut delay: Nanos, now: Nanos, is_tick: bool, cx: &Context) {
    let (here, mut index) = (cx.vcpu(), 0);
    let mut free = siblings(here).find(|vcpu| is_free(vcpu, cx));
    while free.is_some() && index < NEAREST || is_tick {
        let Some(thread) = here.run_queue.read(cx).get(index).cloned() else { return };
        if delay <= WORTH_WAKING || !may_move(&thread, free.as_deref(), cx) {
            (delay, index) = (delay + thread.sched.balance.usual_delay.get(), index + 1);
            continue;
        }
        let target = vcpu::has_spare_core(cx).then(|| free.or_else(|| vcpu::start_core(cx)));
        let Some(target) = target.flatten() else { return };
        here.run_queue.write(cx).remove(index);
        target.needed_at.set(now);
        enqueue(thread, &target, cx);
        free = siblings(here).find(|vcpu| is_free(vcpu, cx));
    }
}

/// For a virtual processor that has nothing to run. Returns whether it has now.
pub(super) fn steal(cx: &Context) -> bool {
    let here = cx.vcpu();
    let loot = siblings(here).find_map(|victim| {
        // One that is idle is about to run the first.
        let mut spare = (0..victim.run_queue.read(cx).len()).skip(victim.is_idle.get().into()).take(NEAREST);
        let index = spare.find(|&index| may_move(&victim.run_queue.read(cx)[index], Some(here), cx))?;
        victim.run_queue.write(cx).remove(index)
    });
    loot.map(|thread| enqueue(thread, &vcpu::this_counted(cx), cx)).is_some()
}

/// At a tick, which has come that far into a turn. The host has run others for `waited` since the last. Returns where
/// the current thread is to go on, unless that is here.
pub(super) fn on_tick(turn: Nanos, waited: Nanos, cx: &Context) -> Option<Rc<Vcpu>> {
    let (here, thread) = (cx.vcpu(), cx.current());
    let (own, now, meter) = (&thread.sched.balance, here.turn_start.get(), &here.meter);
    let waited = meter.lock_waited.take().max(waited) + meter.woken_late.take();
    own.computes.set(own.calls.take() < MANY_CALLS && turn > TICK_NANOSECONDS / 4);
    if here.host.has_several() {
        let is_in_use = |vcpu: &Rc<Vcpu>| !vcpu.is_idle.get() || vcpu.ran_at.get() + TICK_NANOSECONDS > now;
        let in_use = 1 + siblings(here).filter(is_in_use).count();
        if in_use > 1 {
            here.needed_at.set(now);
        }
        let waited = if own.computes.get() { 0 } else { waited };
        here.host.crowding.on_tick(waited, in_use, here.host.vcpus.read(cx).len(), now);
        if !may_run(&thread, Some(here), cx) {
            return siblings(here).find(|vcpu| may_run(&thread, Some(vcpu), cx));
        }
    } else {
        here.host.crowding.on_tick(0, 1, 1, now);
    }
    if turn > WORTH_WAKING {
        give_away(turn, now, true, cx);
    }
    let waiting = |vcpu: &Vcpu| vcpu.run_queue.read(cx).len();
    let least_busy = siblings(here).filter(|vcpu| !vcpu.is_idle.get()).min_by_key(|vcpu| waiting(vcpu));
    least_busy.filter(|it| waiting(it) + 1 < waiting(here) && may_move(&thread, Some(it), cx))
}

/// Moves the current thread to the first virtual processor of its process, for good. The guest ends with that one.
pub fn stay_on_first_vcpu(cx: &mut Context) {
    cx.current().sched.balance.stays_on_first.set(true);
    let first = cx.vcpu().host.first_vcpu(cx);
    if first.serial != cx.vcpu().serial {
        super::go_on_at(&first, cx);
    }
}

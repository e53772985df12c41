//! Which of its process's virtual processors a thread runs on.
//!
//! Waking a host task takes far longer than switching threads. So a thread is queued where its waker runs, and goes to
//! an idle virtual processor only if it would wait for long. One that is about to sleep takes a thread from the others.
//!
//! Threads that mostly wait for the kernel lock are faster together than apart, so they are gathered for a while.

use alloc::rc::Rc;
use core::cell::Cell;

use solo5_abi::linux::TICK_NANOSECONDS;

use super::affinity::may_run;
use super::time::{self, MICROSECOND, MILLISECOND, Nanos};
use super::vcpu::{self, Vcpu};
use super::{Context, Thread};

/// About how long a sleeping virtual processor takes to wake.
const WORTH_WAKING: Nanos = 30 * MICROSECOND;
/// So that a thread whose turns become short is soon known for that.
const LONGEST_SAMPLE: Nanos = 8 * WORTH_WAKING;
/// A tick in which the lock was waited for this long gathers the threads, for that long.
const CROWDED: Nanos = TICK_NANOSECONDS / 3;
const GATHERING: Nanos = 100 * MILLISECOND;

pub(super) struct OfThread {
    /// Since when others have waited for it to block.
    delays_since: Cell<Option<Nanos>>,
    /// How long they have had to of late.
    usual_delay: Cell<Nanos>,
    /// Until then, it stays on its virtual processor.
    stays_until: Cell<Nanos>,
}

#[derive(Default)]
pub struct OfProcess {
    last_gathering: Cell<Nanos>,
}

impl Default for OfThread {
    /// A new thread is taken to have work.
    fn default() -> Self {
        Self { delays_since: Cell::new(None), usual_delay: Cell::new(2 * WORTH_WAKING), stays_until: Cell::new(0) }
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

    fn stays(&self, cx: &Context) -> bool {
        self.stays_until.get() > cx.vcpu().turn_start.get()
    }
}

/// The library OS's own threads hold the lock for all of their turns, so they would gain nothing.
fn may_move(thread: &Thread, to: Option<&Vcpu>, cx: &Context) -> bool {
    thread.sched.saved.read(cx).is_some() && !thread.sched.balance.stays(cx) && may_run(thread, to, cx)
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
    if thread.sched.balance.stays(cx) {
        return last;
    } else if last.host.is_this(cx) && may_run(thread, Some(here), cx) {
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
    if !cx.vcpu().run_queue.read(cx).is_empty() {
        let (own, now) = (&cx.current().sched.balance, time::monotonic(cx));
        let since = own.delays_since.get().unwrap_or(now);
        own.delays_since.set(Some(since));
        give_away(own.usual_delay.get().max(now - since), now, false, cx);
    }
}

/// Hands those threads of the queue that would wait for long to idle virtual processors. The first would wait `delay`.
fn give_away(mut delay: Nanos, now: Nanos, may_start: bool, cx: &Context) {
    let (here, mut index) = (cx.vcpu(), 0);
    let mut free = siblings(here).find(|vcpu| is_free(vcpu, cx));
    while free.is_some() || may_start {
        let Some(thread) = here.run_queue.read(cx).get(index).cloned() else { return };
        if delay <= WORTH_WAKING || !may_move(&thread, None, cx) {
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
        let mut spare = (0..victim.run_queue.read(cx).len()).skip(victim.is_idle.get().into());
        let index = spare.find(|&index| may_move(&victim.run_queue.read(cx)[index], Some(here), cx))?;
        victim.run_queue.write(cx).remove(index)
    });
    loot.map(|thread| enqueue(thread, &vcpu::this_counted(cx), cx)).is_some()
}

/// At a tick, which has come that far into a turn. Returns where the current thread is to go on, unless that is here.
pub(super) fn on_tick(turn: Nanos, cx: &Context) -> Option<Rc<Vcpu>> {
    let (here, thread) = (cx.vcpu(), cx.current());
    let (now, lock_waited) = (here.turn_start.get(), here.meter.lock_waited.take());
    let busy = || siblings(here).filter(|vcpu| !vcpu.is_idle.get());
    if busy().next().is_some() {
        here.needed_at.set(now);
        if thread.sched.balance.stays_until.get() == Nanos::MAX {
            return None;
        } else if !may_run(&thread, Some(here), cx) {
            return busy().find(|vcpu| may_run(&thread, Some(vcpu), cx));
        } else if lock_waited > CROWDED {
            return gather(now, cx);
        }
    }
    if turn > WORTH_WAKING {
        give_away(turn, now, true, cx);
    }
    let waiting = |vcpu: &Vcpu| vcpu.run_queue.read(cx).len();
    busy()
        .min_by_key(|vcpu| waiting(vcpu))
        .filter(|it| waiting(it) + 1 < waiting(here) && may_move(&thread, Some(it), cx))
}

/// Moves this virtual processor's threads to an earlier one. The others first see what that does for them.
fn gather(now: Nanos, cx: &Context) -> Option<Rc<Vcpu>> {
    let (here, last) = (cx.vcpu(), &cx.vcpu().host.balance.last_gathering);
    let threads = || here.run_queue.get().into_iter().chain([cx.current()]);
    threads().for_each(|thread| thread.sched.balance.stays_until.update(|until| until.max(now + GATHERING)));
    let target = siblings(here).find(|vcpu| !vcpu.is_idle.get() && vcpu.serial < here.serial)?;
    if now < last.get() + TICK_NANOSECONDS {
        return None;
    }
    last.set(now);
    here.run_queue.take().into_iter().for_each(|thread| enqueue(thread, &target, cx));
    Some(target)
}

/// Moves the current thread to the first virtual processor of its process, for good. The guest ends with that one.
pub fn stay_on_first_vcpu(cx: &mut Context) {
    cx.current().sched.balance.stays_until.set(Nanos::MAX);
    let first = cx.vcpu().host.first_vcpu(cx);
    if first.serial != cx.vcpu().serial {
        super::go_on_at(&first, cx);
    }
}

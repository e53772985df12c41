//! How virtual processors sleep and wake each other, and which of them watch the devices meanwhile.
//!
//! One that has just run a thread watches. One that was woken for nothing leaves that to the others if they will do it,
//! so a frame wakes the process that serves it, and not its shell and its idle siblings too. Nor does it watch while
//! others have brief work for every core: the last of them to sleep then reads the frames of all.

use core::cell::Cell;

use solo5_abi::fork::{EVENTFDS, WOKEN};

use super::{Vcpu, forking, kernel_lock};
use crate::platform::Handles;
use crate::platform::convert::to_usize;
use crate::sched::Context;
use crate::sched::driver::Interest;
use crate::sched::time::{self, MILLISECOND, Nanos};

/// How often a process that the devices have served may be woken for nothing, before it counts as not waiting for them.
const CREDIT: u8 = 8;
/// An idle core of the host's runs a task this soon after it was woken.
const PROMPT: Nanos = 50 * time::MICROSECOND;

/// Sleepers share eventfds when there are more of them than eventfds.
#[derive(Default)]
pub(super) struct Eventfds {
    sleepers: [Cell<u32>; EVENTFDS as usize],
    /// Those of the sleepers who have been woken. The last of them clears the eventfd.
    woken: [Cell<u32>; EVENTFDS as usize],
    /// All who sleep and haven't been woken, with an eventfd or without.
    asleep: Cell<usize>,
}

#[derive(Default)]
pub(super) struct SleepState {
    sleep: Cell<Option<Sleep>>,
    credit: Cell<u8>,
    /// It has had no tick since it last slept, so it will probably sleep again soon.
    is_brief: Cell<bool>,
    /// When it was last woken, if its host process has several.
    alerted_at: Cell<Option<Nanos>>,
}

#[derive(Clone, Copy)]
struct Sleep {
    /// None if all were set for others, and it sleeps only briefly.
    eventfd: Option<u32>,
    is_woken: bool,
    watches: Option<Interest>,
}

impl Vcpu {
    fn is_awake(&self) -> bool {
        self.sleep_state.sleep.get().is_none_or(|sleep| sleep.is_woken) && !self.has_ended()
    }

    fn watches(&self) -> Option<Interest> {
        self.sleep_state.sleep.get().filter(|sleep| !sleep.is_woken)?.watches
    }
}

/// Wakes it if it sleeps.
#[inline]
pub(crate) fn alert(vcpu: &Vcpu, cx: &Context) {
    if let Some(sleep @ Sleep { is_woken: false, .. }) = vcpu.sleep_state.sleep.get() {
        vcpu.sleep_state.sleep.set(Some(Sleep { is_woken: true, ..sleep }));
        cx.sched().vcpus.eventfds.asleep.update(|count| count - 1);
        vcpu.sleep_state.alerted_at.set(vcpu.host.has_several().then(|| time::monotonic(cx)));
        if let Some(eventfd) = sleep.eventfd {
            cx.sched().vcpus.eventfds.woken[eventfd as usize].update(|count| count + 1);
            cx.local().lock_state.wake_later(eventfd);
        }
    }
}

/// A device has woken one of its threads.
pub(crate) fn note_service(vcpu: &Vcpu) {
    vcpu.sleep_state.credit.set(CREDIT);
}

/// Whether another could be awake without taking a core from one that is.
pub(crate) fn has_spare_core(cx: &Context) -> bool {
    let vcpus = &cx.sched().vcpus;
    vcpus.all.read(cx).len() - vcpus.eventfds.asleep.get() < cx.machine().launch.cores as usize
}

/// Then this process could only take a core from one that is about to look at the devices.
fn are_cores_taken(cx: &Context) -> bool {
    let all = cx.sched().vcpus.all.read(cx);
    let others = all.iter().filter(|it| it.serial != cx.vcpu().serial);
    let last = to_usize(cx.machine().launch.cores.saturating_sub(1).into());
    others.filter(|it| it.is_awake() && it.sleep_state.is_brief.get()).nth(last).is_some()
}

fn others_will_watch(interest: Interest, cx: &Context) -> bool {
    let machine = &cx.machine();
    let credit = cx.vcpu().sleep_state.credit.replace(cx.vcpu().sleep_state.credit.get().saturating_sub(1));
    // A disk's wake-up goes to whoever looks first, so no sleeper can be relied on for it.
    // The keeper's goes to all, and one request to it is always pending.
    let disks = machine.blocks.iter().filter(|disk| disk.name() != libos_launch::keeper::DEVICE);
    let mut rings = disks.map(|disk| disk.handle()).chain(machine.folders.as_ref().map(|it| it.handle()));
    if rings.any(|handle| interest.handles >> handle & 1 != 0) {
        return false;
    }
    let covers = |theirs: Interest| {
        interest.handles & !theirs.handles == 0
            && theirs.deadline.unwrap_or(Nanos::MAX) <= interest.deadline.unwrap_or(Nanos::MAX)
    };
    let will = |vcpu: &Vcpu| vcpu.watches().is_some_and(covers) || credit == 0 && vcpu.is_awake();
    cx.local().lock_state.will_wake()
        || cx.sched().vcpus.all.read(cx).iter().any(|it| it.serial != cx.vcpu().serial && will(it))
}

/// Sleeps without the lock, and returns the handles that are ready. `was_spurious` says that the last wake-up brought
/// no work.
pub(crate) fn sleep(interest: Interest, now: Nanos, was_spurious: bool, cx: &Context) -> Handles {
    let eventfds = &cx.sched().vcpus.eventfds;
    let is_relieved = are_cores_taken(cx) || was_spurious && others_will_watch(interest, cx);
    let watches = (!is_relieved).then_some(interest);
    let own = || Interest {
        handles: 1 << cx.machine().signals,
        deadline: cx.sched().timers.next_set_by(cx.vcpu().serial, cx),
    };
    let Interest { handles, deadline } = watches.unwrap_or_else(own);
    let deadline = time::earliest(deadline, cx.vcpu().retirement(cx));

    let quiet =
        (0..EVENTFDS).filter(|&eventfd| eventfd != kernel_lock::EVENTFD && eventfds.woken[eventfd as usize].get() == 0);
    let eventfd = quiet.min_by_key(|&eventfd| eventfds.sleepers[eventfd as usize].get());
    eventfd.inspect(|&eventfd| eventfds.sleepers[eventfd as usize].update(|count| count + 1));
    cx.vcpu().sleep_state.sleep.set(Some(Sleep { eventfd, is_woken: false, watches }));
    eventfds.asleep.update(|count| count + 1);
    cx.vcpu().sleep_state.is_brief.set(true);
    let longest = if eventfd.is_some() { Nanos::MAX } else { MILLISECOND };

    kernel_lock::release(cx);
    let ready =
        cx.platform().poll(deadline.map_or(longest, |it| it.saturating_sub(now).min(longest)), !handles, eventfd);
    kernel_lock::acquire(cx);

    mark_awake(cx.vcpu(), cx);
    if let Some(alerted_at) = cx.vcpu().sleep_state.alerted_at.take() {
        let late = (time::monotonic(cx) - alerted_at).saturating_sub(PROMPT);
        cx.vcpu().meter.woken_late.update(|sum| sum + late);
    }
    if let Some(eventfd) = eventfd.filter(|&eventfd| ready & WOKEN != 0 && eventfds.woken[eventfd as usize].get() == 0)
    {
        forking(cx).clear_wake(eventfd);
    }
    ready & !WOKEN
}

pub(super) fn mark_awake(vcpu: &Vcpu, cx: &Context) {
    let Some(Sleep { eventfd, is_woken, .. }) = vcpu.sleep_state.sleep.take() else { return };
    let eventfds = &cx.sched().vcpus.eventfds;
    eventfds.asleep.update(|count| count - usize::from(!is_woken));
    if let Some(eventfd) = eventfd {
        eventfds.sleepers[eventfd as usize].update(|count| count - 1);
        eventfds.woken[eventfd as usize].update(|count| count - u32::from(is_woken));
    }
}

/// For a process that has been busy for a whole tick: those that wait for the devices shouldn't wait for its next.
pub(crate) fn wake_device_poller(cx: &Context) {
    cx.vcpu().sleep_state.is_brief.set(false);
    let all = cx.sched().vcpus.all.read(cx);
    if all.iter().all(|vcpu| vcpu.watches().is_none()) {
        all.iter().find(|vcpu| !vcpu.is_awake() && vcpu.sleep_state.credit.get() != 0).inspect(|vcpu| alert(vcpu, cx));
    }
}

/// For a process that leaves. What it did last may have given the devices more to do.
pub(super) fn hand_over_devices(cx: &Context) {
    let all = cx.sched().vcpus.all.read(cx);
    if !all.iter().any(|vcpu| vcpu.is_awake()) {
        alert(&all[0], cx);
    }
}

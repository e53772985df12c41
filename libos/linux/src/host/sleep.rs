//! How host processes sleep and wake each other, and which of them watch the devices meanwhile.
//!
//! One that has just run a thread watches. One that was woken for nothing leaves that to the others if they will do it,
//! so a frame wakes the process that serves it, and not its shell and its idle siblings too.

use core::cell::Cell;

use solo5_abi::fork::{EVENTFDS, WOKEN};

use super::{Host, forking, lock, this};
use crate::driver::Interest;
use crate::kernel;
use crate::kernel::local;
use crate::platform::Handles;
use crate::time::{MILLISECOND, Nanos};

/// How often a process that the devices have served may be woken for nothing, before it counts as not waiting for them.
const CREDIT: u8 = 8;

/// Sleepers share bells when there are more of them than bells.
#[derive(Default)]
pub(super) struct Bells {
    sleepers: [Cell<u32>; EVENTFDS as usize],
    /// Those of the sleepers who have been rung for. The last of them hushes the bell.
    called: [Cell<u32>; EVENTFDS as usize],
}

#[derive(Default)]
pub(super) struct Rest {
    sleep: Cell<Option<Sleep>>,
    credit: Cell<u8>,
}

#[derive(Clone, Copy)]
struct Sleep {
    /// None if all were ringing for others, and it only naps.
    bell: Option<u32>,
    is_called: bool,
    watches: Option<Interest>,
}

impl Host {
    fn is_awake(&self) -> bool {
        self.rest.sleep.get().is_none_or(|sleep| sleep.is_called)
    }

    fn watches(&self) -> Option<Interest> {
        self.rest.sleep.get().filter(|sleep| !sleep.is_called)?.watches
    }
}

/// Wakes the host process if it sleeps.
#[inline]
pub(crate) fn alert(host: &Host) {
    if let Some(sleep @ Sleep { is_called: false, .. }) = host.rest.sleep.get() {
        host.rest.sleep.set(Some(Sleep { is_called: true, ..sleep }));
        if let Some(bell) = sleep.bell {
            kernel().hosts.bells.called[bell as usize].update(|count| count + 1);
            local().standing.ring_later(bell);
        }
    }
}

/// A device has woken one of its threads.
pub(crate) fn note_service(host: &Host) {
    host.rest.credit.set(CREDIT);
}

fn others_will_watch(interest: Interest) -> bool {
    let machine = &kernel().machine;
    let credit = this().rest.credit.replace(this().rest.credit.get().saturating_sub(1));
    // A disk's wake-up goes to whoever looks first, so no sleeper can be relied on for it.
    if machine.blocks.iter().chain(&machine.folders).any(|disk| interest.handles >> disk.handle() & 1 != 0) {
        return false;
    }
    let covers = |theirs: Interest| {
        interest.handles & !theirs.handles == 0
            && theirs.deadline.unwrap_or(Nanos::MAX) <= interest.deadline.unwrap_or(Nanos::MAX)
    };
    let will = |host: &Host| host.watches().is_some_and(covers) || credit == 0 && host.is_awake();
    local().standing.will_ring() || kernel().hosts.all.borrow().iter().any(|it| it.serial != this().serial && will(it))
}

/// Sleeps without the lock, and returns the handles that are ready. `in_vain` says that the last wake-up brought no work.
pub(crate) fn sleep(interest: Interest, now: Nanos, in_vain: bool) -> Handles {
    let (kernel, bells) = (kernel(), &kernel().hosts.bells);
    let watches = (!(in_vain && others_will_watch(interest))).then_some(interest);
    let own = || Interest { handles: 1 << kernel.machine.signals, deadline: kernel.timers.next_set_by(this().serial) };
    let Interest { handles, deadline } = watches.unwrap_or_else(own);

    let quiet = (0..EVENTFDS).filter(|&bell| bell != lock::BELL && bells.called[bell as usize].get() == 0);
    let bell = quiet.min_by_key(|&bell| bells.sleepers[bell as usize].get());
    bell.inspect(|&bell| bells.sleepers[bell as usize].update(|count| count + 1));
    this().rest.sleep.set(Some(Sleep { bell, is_called: false, watches }));
    let longest = if bell.is_some() { Nanos::MAX } else { MILLISECOND };

    kernel.lock.release();
    let ready =
        kernel.platform.poll(deadline.map_or(longest, |it| it.saturating_sub(now).min(longest)), !handles, bell);
    kernel.lock.acquire();

    rise(this());
    if let Some(bell) = bell.filter(|&bell| ready & WOKEN != 0 && bells.called[bell as usize].get() == 0) {
        forking().hush(bell);
    }
    ready & !WOKEN
}

pub(super) fn rise(host: &Host) {
    if let Some(Sleep { bell: Some(bell), is_called, .. }) = host.rest.sleep.take() {
        let bells = &kernel().hosts.bells;
        bells.sleepers[bell as usize].update(|count| count - 1);
        bells.called[bell as usize].update(|count| count - u32::from(is_called));
    }
}

/// For a process that has been busy for a whole tick: those that wait for the devices shouldn't wait for its next.
pub(crate) fn appoint_watcher() {
    let all = kernel().hosts.all.borrow();
    if all.iter().all(|host| host.watches().is_none()) {
        all.iter().find(|host| !host.is_awake() && host.rest.credit.get() != 0).inspect(|host| alert(host));
    }
}

/// For a process that leaves. What it did last may have given the devices more to do.
pub(super) fn hand_over_devices() {
    let all = kernel().hosts.all.borrow();
    if !all.iter().any(|host| host.is_awake()) {
        alert(&all[0]);
    }
}

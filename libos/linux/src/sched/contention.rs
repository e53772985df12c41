//! Nice values between processes.
//!
//! The host takes them all for equals. That is right while each has a processor. When a thread has had to wait for one,
//! those of less weight sleep after each tick, until it has had its share.

use alloc::rc::{Rc, Weak};

use solo5_abi::linux::TICK_NANOSECONDS;

use super::time::{self, Nanos, SECOND};
use super::{Context, Lock, Thread};
use crate::Errno;

/// The other may have been stopped on the host.
const LONGEST_WAIT: Nanos = 5 * SECOND;

/// The weightiest thread that waited for a processor in its last tick.
#[derive(Default)]
pub(super) struct Contention(Lock<Option<Weak<Thread>>>);

fn weight(thread: &Thread) -> u64 {
    thread.sched.priority.get().weight().into()
}

impl Contention {
    /// After a tick of the current thread's, in which the host ran others for that long.
    pub fn give_way(&self, thread: &Rc<Thread>, waited: Nanos, cx: &mut Context) {
        match self.0.get().and_then(|noted| noted.upgrade()) {
            Some(rival) if rival.sched.runs_elsewhere(cx) && weight(&rival) > weight(thread) => {
                wait_for(&rival, TICK_NANOSECONDS * weight(&rival) / weight(thread) - TICK_NANOSECONDS, cx);
            }
            _ if waited > TICK_NANOSECONDS / 4 => drop(self.0.replace(Some(Rc::downgrade(thread)))),
            Some(noted) if Rc::ptr_eq(&noted, thread) => drop(self.0.take()),
            _ => {}
        }
    }
}

/// Sleeps until the rival has had that much more processor time or needs none, or a signal comes.
fn wait_for(rival: &Thread, share: Nanos, cx: &mut Context) {
    let used = || rival.sched.account.booked().total();
    let (even, latest) = (used() + share, time::monotonic(cx) + LONGEST_WAIT);
    while used() < even && rival.sched.runs_elsewhere(cx) && time::monotonic(cx) < latest {
        if super::sleep(time::after(TICK_NANOSECONDS, cx), cx) == Err(Errno::RESTART) {
            break;
        }
    }
}

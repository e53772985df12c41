//! Keeps the guest to `--cpus`, where that is less than its whole cores.
//!
//! Time that any thread has used is a debt of the guest's. A thread that finds one sleeps until it is paid, so those
//! that compute come back in the order in which they ran.

use core::cell::Cell;

use super::Context;
use super::affinity::cpu_count;
use super::time::{self, MILLISECOND, Nanos};

/// A guest may save up its share of this much time, as in a period of Linux's.
const PERIOD: Nanos = 100 * MILLISECOND;
const WHOLE_CPU: u64 = 1000;

#[derive(Default)]
pub(super) struct Quota {
    /// How much of the guest's processor time has been charged.
    charged: Cell<Nanos>,
    /// When that is paid for.
    paid_at: Cell<Nanos>,
}

impl Quota {
    fn charge(&self, used: Nanos, thousandths: u64, now: Nanos) -> Nanos {
        let cost = (used - self.charged.replace(used)).saturating_mul(WHOLE_CPU) / thousandths;
        // Savings lapse only after the charge, since the time may have been used bit by bit, long ago.
        self.paid_at.update(|paid_at| paid_at.saturating_add(cost).max(now.saturating_sub(PERIOD)));
        self.paid_at.get()
    }
}

/// After a tick. Also after a fork, since a brief child ends before its first tick.
pub(crate) fn pay(cx: &mut Context) {
    let thousandths = u64::from(cx.machine().launch.cpu_quota);
    if thousandths == 0 || thousandths >= WHOLE_CPU * u64::from(cpu_count(cx)) {
        return;
    }
    let paid_at = cx.sched().quota.charge(cx.sched().account.booked().total(), thousandths, time::monotonic(cx));
    // A signal that ended the sleep would buy another tick, and Go's runtime sends a hundred in each second.
    while time::monotonic(cx) < paid_at && !cx.current().is_ending() {
        super::sleep_uninterruptibly(Some(paid_at), cx);
    }
}

#[cfg(test)]
mod tests {
    use solo5_abi::linux::TICK_NANOSECONDS;

    use super::*;
    use crate::sched::time::SECOND;

    /// When a thread that starts at `now` has computed for that long.
    fn finish(quota: &Quota, work: Nanos, thousandths: u64, mut now: Nanos) -> Nanos {
        for _ in 0..work / TICK_NANOSECONDS {
            now += TICK_NANOSECONDS;
            now = now.max(quota.charge(quota.charged.get() + TICK_NANOSECONDS, thousandths, now));
        }
        now
    }

    #[test]
    fn work_takes_its_share_and_idling_saves_one_period() {
        let quota = Quota::default();
        assert_eq!(finish(&quota, SECOND, 250, 0), 4 * SECOND);
        let span = finish(&quota, SECOND, 250, 1000 * SECOND) - 1000 * SECOND;
        assert!((4 * SECOND - 2 * PERIOD..4 * SECOND).contains(&span), "{span}");
    }

    #[test]
    fn a_tick_that_took_long_to_gather_costs_no_sleep() {
        assert!(Quota::default().charge(TICK_NANOSECONDS, 10, 60 * SECOND) < 60 * SECOND);
    }
}

//! The load averages: how many threads have been running, or ready to, over the last 1, 5 and 15 minutes.

use core::cell::Cell;

use super::Context;
use crate::sched::time::{Nanos, SECOND};

/// An average counts in parts of this, as `sysinfo` gives it.
pub const ONE: u64 = 1 << 16;
const PERIOD: Nanos = 5 * SECOND;
/// What is left of each average after a period: `ONE` times e to the power of -5/60, -5/300 and -5/900.
const LEFT: [u64; 3] = [60296, 64453, 65173];
/// After this many periods, nothing is left of any.
const MEMORY: u64 = 4096;

#[derive(Default)]
pub struct Load {
    averages: Cell<[u64; 3]>,
    since: Cell<Nanos>,
    /// For how long threads have wanted a processor since then, in sum.
    demand: Cell<Nanos>,
}

impl Load {
    pub(super) fn add(&self, demand: Nanos, now: Nanos) {
        self.demand.update(|sum| sum.saturating_add(demand));
        let periods = now.saturating_sub(self.since.get()) / PERIOD;
        if periods != 0 {
            self.since.update(|since| since + periods * PERIOD);
            let mean = self.demand.take() / (periods * PERIOD / ONE);
            let step = |old: [u64; 3]| core::array::from_fn(|it| (old[it] * LEFT[it] + mean * (ONE - LEFT[it])) / ONE);
            (0..periods.min(MEMORY)).for_each(|_| self.averages.update(step));
        }
    }

    pub(super) fn start(&self, now: Nanos) {
        self.since.set(now);
    }
}

pub fn averages(cx: &Context) -> [u64; 3] {
    super::usage::settle(cx);
    cx.sched().load.averages.get()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_minute_of_two_busy_threads_shows_as_on_linux_and_fades() {
        let load = Load::default();
        (1..=60).for_each(|second| load.add(2 * SECOND, second * SECOND));
        assert_eq!(load.averages.get().map(|it| it * 100 / ONE), [126, 36, 12]);
        load.add(0, 100_000 * SECOND);
        assert_eq!(load.averages.get(), [0; 3]);
    }
}

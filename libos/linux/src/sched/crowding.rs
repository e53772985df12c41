//! On how many of a process's virtual processors its threads that make many calls may run.
//!
//! Such threads are faster together than apart when they mostly wait for the kernel lock, or when the host has no core
//! to spare. So the number is halved after a tick with much waiting, and is raised again from time to time.

use core::cell::Cell;

use solo5_abi::linux::TICK_NANOSECONDS;

use super::time::{MILLISECOND, Nanos};

/// Being kept waiting for this long between two ticks is too much.
const TOO_LONG: Nanos = TICK_NANOSECONDS / 4;
/// How long it keeps to a number. That doubles each time that more prove too many at once.
const FIRST_PAUSE: Nanos = 25 * MILLISECOND;
const LONGEST_PAUSE: Nanos = 32 * FIRST_PAUSE;

#[derive(Default)]
pub struct Crowding {
    /// None for all.
    limit: Cell<Option<usize>>,
    changed_at: Cell<Nanos>,
    pause: Cell<Nanos>,
}

impl Crowding {
    /// For the virtual processor at that place among its process's.
    pub fn allows(&self, index: usize) -> bool {
        self.limit.get().is_none_or(|limit| index < limit)
    }

    /// At a tick of such a thread. `in_use` of the process's `count` have run threads of late.
    pub fn on_tick(&self, waited: Nanos, in_use: usize, count: usize, now: Nanos) {
        let since = now - self.changed_at.get();
        // Threads take a tick or two to follow a change.
        if waited > TOO_LONG && in_use > 1 && self.allows(1) && since > 2 * TICK_NANOSECONDS {
            let has_held = since > self.pause.get().max(4 * FIRST_PAUSE);
            self.pause
                .update(|pause| if has_held { FIRST_PAUSE } else { (2 * pause).clamp(FIRST_PAUSE, LONGEST_PAUSE) });
            self.limit.set(Some(in_use.min(self.limit.get().unwrap_or(in_use)) / 2));
            self.changed_at.set(now);
        } else if let Some(limit) = self.limit.get().filter(|_| since >= self.pause.get()) {
            self.limit.set(Some(limit + limit.div_ceil(4)).filter(|&limit| limit < count));
            self.changed_at.set(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sched::time::SECOND;

    /// The mean number in use over ten seconds, in hundredths, if more than `most` keep each other waiting.
    fn mean_in_use(count: usize, most: usize) -> usize {
        let (crowding, ticks) = (Crowding::default(), 10 * SECOND / TICK_NANOSECONDS);
        let step = |tick| {
            let in_use = (0..count).filter(|&index| crowding.allows(index)).count();
            let waited = if in_use > most { TICK_NANOSECONDS } else { 0 };
            crowding.on_tick(waited, in_use, count, SECOND + tick * TICK_NANOSECONDS);
            in_use
        };
        (0..ticks).map(step).sum::<usize>() * 100 / usize::try_from(ticks).unwrap()
    }

    #[test]
    fn threads_use_about_as_many_as_do_them_good() {
        assert_eq!(mean_in_use(16, 16), 1600);
        assert!((100..105).contains(&mean_in_use(2, 1)));
        assert!((400..800).contains(&mean_in_use(64, 8)));
    }
}
